"""Formulas as LLVM instructions give what `evaluate` gives."""

import ctypes
import itertools

from krn.backends.cpu.host_formulas import DECLARATIONS, Formulas
from krn.backends.cpu.native import Library, compile_object
from krn.dsl.arithmetic import wrap
from krn.dsl.types import I64
from krn.runtime.devices import host
from support.formulas import ANY, cases, edges, expected


def test_every_operator_at_the_extremes():
    """Native code takes exact operators only of small values, and saturates where their results are not."""
    every = [
        (formula, a, b)
        for formula, a, b in cases()
        if formula[0] == "typed" or (a != ANY and str(1 << 62) not in str(formula) and formula[0] != "select")
    ]
    lines = [DECLARATIONS]
    for number, (formula, *_) in enumerate(every):
        code = Formulas()
        result = code.evaluate(formula, "%{}".format)
        lines += [f"define i64 @f{number}(i64 %a, i64 %b) {{", *code.lines, f"ret i64 {result}", "}"]
    library = Library(compile_object("\n".join(lines), host().target, optimise=False))
    for number, (formula, *ranges) in enumerate(every):
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(library.address(f"f{number}"))
        for a, b in itertools.product(*(edges(*own) for own in ranges)):
            exact = expected(formula, a, b)
            wanted = wrap(exact, I64) if formula[0] == "typed" else max(I64.lowest, min(exact, I64.highest))
            assert function(wrap(a, I64), wrap(b, I64)) == wanted, (formula, a, b)
