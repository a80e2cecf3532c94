"""One structured IR, its analyses and its passes."""
