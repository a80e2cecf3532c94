"""From Python arguments to checked types, values and arrays."""
