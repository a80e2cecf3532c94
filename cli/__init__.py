"""The `krn` program. Each command is the function `command` in the module of its name."""
