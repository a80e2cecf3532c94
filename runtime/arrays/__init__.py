"""Values, element types and arrays on the host, and what other libraries tell of theirs."""
