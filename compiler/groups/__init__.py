"""Work-groups on a processor, where one thread runs a whole group."""
