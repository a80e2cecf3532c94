"""IR to IR. `krn.compiler.pipeline` holds the order."""
