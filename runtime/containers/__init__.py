"""Buffers, stacks and collections, as users see them."""
