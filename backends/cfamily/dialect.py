"""The table that tells one C dialect from the other. Each back end's `emit` module fills one in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    name: str  # `cuda` or `opencl`
    types: Mapping[str, str]  # the C type behind each of the language's
    vectors: Mapping[str, str]  # for a scalar type, the vector type's name without its length
    vector_literal: str
    long_suffix: str
    # Format strings for operations, under "op:type" or else "op". For `bitcast` the type is the result's.
    operations: Mapping[str, str]
    fast_operations: Mapping[str, str]  # those that `fast_math` replaces
    float_suffix: str  # of a math function's name on f32
    infinity: str
    nan: str
    # The hardware's own atomics, under "op:type" or else "op:bits" for integers. Others are built on `cas`.
    atomics: Mapping[str, str]
    pointers: Mapping[str, str]  # a pointer's qualifier for "buffer" and "local"
    function: str
    table: str
    local_array: str
    restrict: str
    barrier: str
    warp_barrier: str  # takes a mask of lanes; only for a `Machine` with shuffles
    thread: str
    block: str
    blocks: str
    shuffles: bool  # whether the threads of a warp can exchange values, on every device
    parameter_bytes: int  # that every device takes
    static_local_bytes: int | None  # past this, arrays of fixed size must lie in dynamic local memory
    fuses_functions: bool = False  # a library function's last product may be fused with an addition that follows
    orders_zeros: bool = True  # `fmin` and `fmax` put -0.0 below 0.0
    line_directives: bool = False
