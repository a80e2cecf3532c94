"""The size of the tiles in kernels/tiles.krn."""

GROUP, RUN = 128, 15
TILE = GROUP * RUN


def tiles_for(length: int) -> int:
    return -(-length // TILE)
