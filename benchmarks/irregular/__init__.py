"""Points, meshes and particles on ranks."""
