"""The passes that make a kernel find its own faults. Back ends know nothing of them."""
