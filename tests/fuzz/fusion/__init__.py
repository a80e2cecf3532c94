"""Random stencil programs, which must give the same bits and the same fault with and without fusion."""
