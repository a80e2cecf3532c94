"""The size of the tiles in kernels/tiles.krn."""

TILE = 128 * 15


def tiles_for(length: int) -> int:
    return -(-length // TILE)
