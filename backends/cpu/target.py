"""The processor that code is made for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # LLVM's: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_amd(self) -> bool:
        return self.cpu.startswith("znver")

    @property
    def has_mask_registers(self) -> bool:
        return self.has("avx512bw") and self.has("avx512vl")

    @property
    def has_slow_gathers(self) -> bool:
        """Single loads beat them, though they beat a branch for each lane."""
        return self.is_amd and not self.has_mask_registers

    @property
    def has_slow_masked_stores(self) -> bool:
        return self.is_amd and not self.has_mask_registers

    @property
    def lacks_wide_conversions(self) -> bool:
        """Of vectors, between floats and 64-bit integers."""
        return self.is_x86 and not self.has_mask_registers

    @property
    def converts_f16(self) -> bool:
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    @property
    def second_cache_bytes(self) -> int:
        """Of one core. By the kind of processor, so that all machines that share a disk cache agree."""
        if self.cpu.endswith(("rapids", "rapids-d", "forest")):
            return 2 << 20
        return 1 << 20 if self.has_mask_registers or not self.is_x86 else 512 << 10

    @property
    def has_fast_third_cache(self) -> bool:
        """A few cores share it, and each reads it at about half the rate of its second. Intel's servers do not."""
        return self.is_amd or not self.has_mask_registers

    @property
    def vector_bytes(self) -> int:
        if self.has_mask_registers:
            return 64
        return 32 if self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has_mask_registers else 32


@cache
def host_target() -> Target:
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    # LLVM cannot list the features of Apple's processors, but knows them by name.
    features = "" if triple.startswith("arm64-apple") else llvm.get_host_cpu_features().flatten()
    return Target(triple, llvm.get_host_cpu_name(), features)
