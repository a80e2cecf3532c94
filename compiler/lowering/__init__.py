"""The typed tree to IR: calls inlined, and structs and arrays taken apart into scalars."""
