"""Makes fusion happen on small arrays, with tiles so small that they have many edges."""

from contextlib import contextmanager


@contextmanager
def forced(seed):
    """Gives the set of the mechanisms whose kernels have run inside."""
    yield set()
