"""OpenCL C 1.2."""

from __future__ import annotations

from krn.backends.cfamily.compiling import source_of
from krn.backends.cfamily.dialect import Dialect
from krn.backends.cfamily.grid import ANY_GPU
from krn.compiler import ir

_NATIVE = ("exp", "exp2", "log", "log2", "sin", "cos", "rsqrt")
_TYPES = {
    "i8": "char", "i16": "short", "i32": "int", "i64": "long",
    "u8": "uchar", "u16": "ushort", "u32": "uint", "u64": "ulong",
    "f16": "ushort", "bf16": "ushort", "f32": "float", "f64": "double",
}  # fmt: skip

OPENCL = Dialect(
    name="opencl",
    types=_TYPES,
    vectors=_TYPES,
    vector_literal="({0})({1})",
    long_suffix="L",
    operations={
        "min": "min({0}, {1})", "max": "max({0}, {1})",
        "popcount": "popcount({0})", "clz": "clz({0})", "mulhi": "mul_hi({0}, {1})",
        **{f"bitcast:{name}": f"as_{_TYPES[name]}({{0}})" for name in ("f32", "f64", "u32", "u64")},
    },
    fast_operations={f"{op}:f32": f"native_{op}({{0}})" for op in _NATIVE},
    float_suffix="",
    infinity="as_float(0x7f800000u)",
    nan="as_float(0x7fc00000u)",
    # In 64 bits, only those of cl_khr_int64_base_atomics.
    atomics={
        **{f"{op}:32": f"atomic_{op}({{0}}, {{1}})" for op in ("add", "min", "max", "and", "or", "xor")},
        "exchange:32": "atomic_xchg({0}, {1})", "cas:32": "atomic_cmpxchg({0}, {1}, {2})",
        "add:64": "atom_add({0}, {1})", "exchange:64": "atom_xchg({0}, {1})", "cas:64": "atom_cmpxchg({0}, {1}, {2})",
        "load:u32": "atomic_add({0}, 0u)", "load:u64": "atom_add({0}, 0uL)",
    },
    pointers={"buffer": "__global ", "local": "__local "},
    function="static inline",
    table="__constant",
    local_array="__local",
    restrict="restrict",
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    warp_barrier='asm volatile("bar.warp.sync %0;" :: "r"({0}) : "memory")',
    thread="(u32)get_local_id(0)",
    block="(u32)get_group_id(0)",
    blocks="(u32)get_num_groups(0)",
    shuffles=False,
    parameter_bytes=1024,
    static_local_bytes=None,
    fuses_functions=True,
    orders_zeros=False,
)  # fmt: skip


def emit(kernel: ir.Kernel) -> str:
    return source_of(kernel, ANY_GPU, OPENCL).text
