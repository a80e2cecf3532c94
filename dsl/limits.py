"""The stated limits on what a source may hold, and room to recurse through anything within them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_SOURCE_BYTES = 4 << 20
MAX_NESTING = 200  # of expressions, of blocks, of structs and of calls
MAX_EXPRESSIONS = 250_000  # in a kernel or a function, where each call counts as its function's body
MAX_STATEMENTS = (
    10_000  # in a program, outside its `over` blocks, where each program that it launches counts as its body
)
MAX_ARMS = 1024  # of a chain of `else if` or `?:`; LLVM's time grows faster than their number
MAX_VALUE_BYTES = 64 << 10  # a fixed array or a struct
MAX_AXES = 6
MAX_IMPORT_DEPTH = 64
MAX_LITERAL_BITS = 4096
MAX_DIAGNOSTICS = 100

_FRAMES = 40_000
_lock = threading.Lock()
_limits_to_restore: list[int] = []


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Raise Python's recursion limit for a while. Uses may nest, and may overlap between threads."""
    with _lock:
        _limits_to_restore.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_FRAMES, _limits_to_restore[-1]))
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_limits_to_restore.pop())
