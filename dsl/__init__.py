"""Text to a typed tree: grammar, names, types and diagnostics."""
