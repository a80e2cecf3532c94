"""Programs: from a typed tree to kernels and the host IR that launches them."""
