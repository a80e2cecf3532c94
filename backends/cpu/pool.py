"""The process's native threads, which pool.ll, teams.ll and openmp.ll implement."""

from __future__ import annotations

import ctypes
import os
import struct
from functools import cache
from pathlib import Path

from krn.backends.cpu import native
from krn.backends.cpu.target import Target
from krn.backends.device import Launcher
from krn.backends.errors import BackendError

_FOR_KERNELS = ("krn_claim", "krn_poll", "krn_lock", "krn_unlock", "krn_trade_pages")


def pool_text(target: Target) -> str:
    text = "".join(Path(__file__).with_name(name).read_text("utf-8") for name in ("pool.ll", "teams.ll", "openmp.ll"))
    return text.replace("$PAUSE", "@llvm.x86.sse2.pause()" if target.is_x86 else "@llvm.aarch64.isb(i32 15)")


@cache
def pool_object(target: Target) -> bytes:
    text = pool_text(target) + Path(__file__).with_name("python.ll").read_text("utf-8")
    return native.compile_object(text, target, optimise=False)


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Pool:
    def __init__(self, code: bytes) -> None:
        library = native.Library(code)
        reset = ctypes.PYFUNCTYPE(None)(library.address("krn_reset"))
        reset()
        os.register_at_fork(after_in_child=reset)
        self.set_threads = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(library.address("krn_set_threads"))
        self.borrow_threads = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.address("krn_borrow_threads"))
        prototype = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
        self.run_program = prototype(library.address("krn_run_from_python"))
        self._method = _Method(b"launch", library.address("krn_launch_from_python"), _METH_FASTCALL, None)
        library.share(_FOR_KERNELS)

    def launcher(self, entry: tuple[int, int], no_room: str, owner: object) -> Launcher:
        """Of a kernel's two functions, whose code `owner` keeps loaded. It raises what a signal's handler raised."""
        bound = struct.pack("2P", *entry), None, BackendError, no_room, owner
        launcher: Launcher = _new_builtin(ctypes.addressof(self._method), bound, None)
        return launcher
