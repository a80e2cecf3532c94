"""CUDA C."""

from __future__ import annotations

from krn.backends.cfamily.compiling import source_of
from krn.backends.cfamily.dialect import Dialect
from krn.backends.cfamily.grid import CUDA_GPU
from krn.compiler import ir

_ATOMIC_NAMES = {"add": "Add", "and": "And", "or": "Or", "xor": "Xor", "exchange": "Exch"}

CUDA = Dialect(
    name="cuda",
    types={
        "i8": "signed char", "i16": "short", "i32": "int", "i64": "long long",
        "u8": "unsigned char", "u16": "unsigned short", "u32": "unsigned int", "u64": "unsigned long long",
        "f16": "unsigned short", "bf16": "unsigned short", "f32": "float", "f64": "double",
    },
    vectors={"i32": "int", "u32": "uint", "i64": "longlong", "u64": "ulonglong", "f32": "float", "f64": "double"},
    vector_literal="make_{0}({1})",
    long_suffix="LL",
    operations={
        "min": "min({0}, {1})", "max": "max({0}, {1})",
        "popcount:i32": "__popc({0})", "popcount:u32": "((u32)__popc({0}))",
        "popcount:i64": "((i64)__popcll({0}))", "popcount:u64": "((u64)__popcll({0}))",
        "clz:i32": "__clz({0})", "clz:u32": "((u32)__clz({0}))",
        "clz:i64": "((i64)__clzll({0}))", "clz:u64": "((u64)__clzll({0}))",
        "mulhi:i32": "__mulhi({0}, {1})", "mulhi:u32": "__umulhi({0}, {1})",
        "mulhi:i64": "__mul64hi({0}, {1})", "mulhi:u64": "__umul64hi({0}, {1})",
        "bitcast:f32": "__uint_as_float({0})", "bitcast:u32": "__float_as_uint({0})",
        "bitcast:f64": "__longlong_as_double({0})", "bitcast:u64": "((u64)__double_as_longlong({0}))",
    },
    fast_operations={},  # a compiler option
    float_suffix="f",
    infinity="__uint_as_float(0x7f800000u)",
    nan="__uint_as_float(0x7fc00000u)",
    atomics={
        **{f"{op}:32": f"atomic{name}({{0}}, {{1}})" for op, name in _ATOMIC_NAMES.items()},
        **{f"{op}:64": f"({{type}})atomic{name}((u64*){{0}}, {{1}})" for op, name in _ATOMIC_NAMES.items()},
        **{f"{op}:{bits}": f"atomic{op.title()}({{0}}, {{1}})" for op in ("min", "max") for bits in (32, 64)},
        "cas:32": "atomicCAS({0}, {1}, {2})", "cas:64": "({type})atomicCAS((u64*){0}, {1}, {2})",
        "load:u32": "(*(volatile u32*){0})", "load:u64": "(*(volatile u64*){0})",
        "add:f64": "atomicAdd({0}, {1})", "flushing add:f32": "atomicAdd({0}, {1})",
        "exchange:f32": "atomicExch({0}, {1})",
    },
    pointers={"buffer": "", "local": ""},
    function="static __device__ __forceinline__",
    table="static __device__ const",
    local_array="__shared__",
    restrict="__restrict__",
    barrier="__syncthreads()",
    warp_barrier="__syncwarp({0})",
    thread="threadIdx.x",
    block="blockIdx.x",
    blocks="gridDim.x",
    shuffles=True,
    parameter_bytes=4096,
    static_local_bytes=40 * 1024,  # of 48 KiB; collectives take a little
)  # fmt: skip


def emit(kernel: ir.Kernel) -> str:
    return source_of(kernel, CUDA_GPU, CUDA).text
