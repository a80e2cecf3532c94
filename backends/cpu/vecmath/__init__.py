"""Math functions as IR, so that they are vectorised like any other code and every lane gets the same bits.

Each stays within OpenCL's full-profile error limit over its whole range. The formulas count on every rounding:
they must be emitted without fast-math flags, also in a kernel that has `fast_math`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from krn.backends.cpu.vecmath import algebraic, exponential, inverse_trig, logarithm, power, special, trig
from krn.backends.cpu.vecmath.algebraic import RSQRT_ESTIMATE
from krn.backends.cpu.vecmath.script import Script, Term
from krn.compiler import ir
from krn.dsl.types import Scalar

__all__ = ["RSQRT_ESTIMATE", "expand"]

_FUNCTIONS: dict[str, Callable[..., Term]] = {
    "rsqrt": algebraic.rsqrt,
    "hypot": algebraic.hypot,
    "mod": algebraic.mod,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "erfc": special.erfc,
    "lgamma": special.lgamma,
    "cbrt": special.cbrt,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "pow": power.power,
    "sin": trig.sin,
    "cos": trig.cos,
    "tan": trig.tan,
    "asin": inverse_trig.asin,
    "acos": inverse_trig.acos,
    "atan": inverse_trig.atan,
    "atan2": inverse_trig.atan2,
}


def expand(
    name: str, args: Sequence[ir.Expr], type_: Scalar, fast_math: bool, has_estimate: bool = False
) -> tuple[ir.Block, ir.Expr]:
    """The statements that compute `name(*args)`, and its value after them.

    `has_estimate` says that the target has the operation `RSQRT_ESTIMATE`.
    """
    script = Script(fast_math, has_estimate)
    result = _FUNCTIONS[name](*(script.let(argument) for argument in args))
    assert result.type == type_
    return script.block(), result.expr
