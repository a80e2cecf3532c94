"""Buffers, launches and ranks."""
