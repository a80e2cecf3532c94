"""The wave on many ranks: split by krn, and by hand."""
