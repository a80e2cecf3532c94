"""The processors that `--cpu` can name."""

from __future__ import annotations

from krn.backends.cpu.target import Target, host_target
from krn.backends.errors import LaunchError

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_V2 = "sse4.2 popcnt"
_V3 = f"{_V2} avx avx2 f16c fma bmi bmi2"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_VNNI = f"{_V4} avx512vnni"
# LLVM knows these by name, but has no call that lists a named processor's features.
_FAMILIES = [
    (_X86, "", "x86-64"),
    (_X86, _V2, "x86-64-v2 nehalem westmere"),
    (_X86, f"{_V2} avx", "sandybridge ivybridge"),
    (_X86, _V3, "x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake znver1 znver2 znver3"),
    (_X86, _V4, "x86-64-v4 skylake-avx512"),
    (_X86, _VNNI, "cascadelake icelake-client icelake-server tigerlake sapphirerapids emeraldrapids graniterapids"),
    (_X86, _VNNI, "znver4 znver5"),
    (_ARM, "neon", "aarch64 cortex-a72 a64fx"),
    (_ARM, "neon dotprod", "cortex-a76 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2"),
]
PROCESSORS = {
    name: Target(triple, "generic" if name == "aarch64" else name, ",".join(f"+{own}" for own in features.split()))
    for triple, features, names in _FAMILIES
    for name in names.split()
}


def target_for(name: str) -> Target:
    if name == "native":
        return host_target()
    if name not in PROCESSORS:
        raise LaunchError(f"--cpu must be native or one of {', '.join(PROCESSORS)}, not {name!r}")
    return PROCESSORS[name]


def c_test(target: Target) -> str:
    """A C expression: whether the processor that it runs on can run code for the target."""
    known = f"{_V4} avx512vbmi avx512vbmi2 avx512vpopcntdq avx512bitalg avx512vnni gfni".split()
    known.remove("f16c")  # older compilers cannot test for it, and all processors with AVX2 have it
    return " && ".join(f'__builtin_cpu_supports("{own}")' for own in known if target.has(own)) or "1"
