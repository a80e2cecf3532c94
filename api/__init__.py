"""krn: write the obvious kernel once. It is memory-safe, fast, and gives the same answer on any number of ranks.

Importing any `krn.x` runs this file, so each name below is loaded when it is first used.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from krn.public import *  # noqa: F403

__all__ = [  # noqa: F405
    "BackendError", "Buffer", "Collection", "CompileError", "DivergenceError", "HostView", "Kernel", "KernelFault",
    "KrnError", "LaunchError", "Module", "Recording", "Stack", "UnsplitWarning", "UsageError", "buffer", "compile",
    "configure", "devices", "empty", "from_parts", "full", "load", "rank", "read_hdf5", "read_npy", "record", "size",
    "stats", "sync", "write_hdf5", "write_vtk", "zeros",
]  # fmt: skip


def __dir__() -> list[str]:
    return [*__all__, "stdlib"]  # not `torch`, which tools that list attributes would then import


def __getattr__(name: str) -> Any:
    if name in ("stdlib", "torch"):
        return import_module(f"krn.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("krn")
    if name not in __all__:
        raise AttributeError(f"module 'krn' has no attribute {name!r}")
    globals()[name] = getattr(import_module("krn.public"), name)
    return globals()[name]


def load_ipython_extension(shell: Any) -> None:
    """For `%load_ext krn`."""
    import_module("krn.notebook").register(shell)
