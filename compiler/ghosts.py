"""The format of ghost lists, which kernels and the host share.

A ghost is a row that a rank touches and another rank keeps. A row is all of an accessor's last axes, of which there may
be none, and has its row-major number. A page is 32 consecutive rows.

An inspector fills a hash set with linear probing. Each word is 0, or a page's number plus 1 above a bit for each row.

A kernel finds its ghosts through a perfect hash table (hash and displace), so a look-up has no loop. The table starts
with a seed for each bucket. That leads to the page's entry, which has the place of its first ghost above those bits.
"""

PAGE_SHIFT = 5
PAGE_ROWS = 1 << PAGE_SHIFT
MAX_ROWS = (1 << 32) - 1 << PAGE_SHIFT
MULTIPLIER = 0x9E3779B1  # a hash is the high half of a u32 product, scaled to the table
PROBES = 16  # the set has so many words more than slots
ENTRIES_PER_BUCKET = 4

# An inspector's summary has minus the least and one past the greatest index on each axis, and then the worst of these.
SET_IS_FULL, GAVE_UP = 1, 2


def pages(accessor: str) -> str:
    """An inspector's hash set."""
    return f"{accessor}.pages"


def slots(accessor: str) -> str:
    return f"{accessor}.slots"


def summary(accessor: str) -> str:
    return f"{accessor}.summary"


def _box(name: str, axes: int) -> list[str]:
    return [f"{name}_{kind}{axis}" for axis in range(axes) for kind in ("begin", "extent")]


def home(accessor: str, axes: int) -> list[str]:
    """An inspector's: the begin and the extent, on each axis, of the rows that need no list."""
    return _box(f"{accessor}.home", axes)


def pointers(accessor: str) -> tuple[str, str]:
    """A kernel's, to the ghosts and to their table."""
    return f"{accessor}.ghosts", f"{accessor}.table"


def fields(accessor: str, axes: int) -> list[str]:
    """A kernel's: the near box, then how many ghosts there is room for, and how many buckets the table has."""
    return [*_box(f"{accessor}.near", axes), f"{accessor}.ghost_rows", f"{accessor}.buckets"]
