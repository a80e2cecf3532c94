"""Updates of a shared buffer under a lock for each page, so that a row takes vector loads and stores.

A thread keeps its lock while it stays in one page. It gives that up before it takes another, so none can deadlock.
"""

from __future__ import annotations

from krn.backends.cpu.llvm.accesses import Address
from krn.backends.cpu.llvm.writer import Writer

_PAGE_BITS = 12


class PageLock:
    """A key is the sum of the numbers of an access's first and last page, or 0 for no lock."""

    def __init__(self, out: Writer) -> None:
        self._out, self._held = out, out.slot("i64")
        out.do(f"store i64 0, ptr {self._held}")
        self._is_shared = out.value("icmp sgt i64 %threads, 1")

    def hold(self, address: Address, count: int) -> None:
        """For this many adjacent elements."""
        out = self._out
        first = out.value(f"ptrtoint ptr {address.base} to i64")
        last = out.value(f"add i64 {first}, {count * address.size - 1}")
        pages = ", ".join(out.value(f"lshr i64 {byte}, {_PAGE_BITS}") for byte in (first, last))
        self._trade(out.value(f"add i64 {pages}"))

    def release(self) -> None:
        self._trade("0")

    def _trade(self, key: str) -> None:
        out = self._out
        with out.only_if(self._is_shared):
            held = out.value(f"load i64, ptr {self._held}")
            with out.only_if(out.value(f"icmp ne i64 {held}, {key}"), rare=True):
                out.call("void", "krn_trade_pages", ("i64", held), ("i64", key))
                out.do(f"store i64 {key}, ptr {self._held}")
