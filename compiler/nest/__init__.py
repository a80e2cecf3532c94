"""Loop nests: the form in which a kernel is scheduled, and the steps that every back end shares."""
