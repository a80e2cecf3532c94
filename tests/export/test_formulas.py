"""Formulas printed as C give what `evaluate` gives."""

import ctypes
import itertools
from pathlib import Path

import pytest

from krn.backends.export import formulas
from krn.compiler.formula import python, typed
from krn.dsl.types import I64
from support.exported import STRICT
from support.formulas import WIDE, cases, edges, expected
from support.machine import require_program
from support.processes import output_of


@pytest.mark.slow
def test_every_operator_at_the_extremes(tmp_path):
    every = list(cases())
    lines = [f'#include "{Path(formulas.__file__).with_name("host") / "integers.h"}"']
    for number, (formula, *ranges) in enumerate(every):
        text = formulas.c_text(formula, str, dict(zip("ab", ranges, strict=True)))
        # Where they fit, the names are as narrow as they may be.
        a, b = ("int64_t" if high <= I64.highest else "krn_wide" for _, high in ranges)
        lines.append(f"void f{number}(krn_wide *v) {{ {a} a = v[0]; {b} b = v[1]; (void)a, (void)b; v[0] = {text}; }}")
    (tmp_path / "f.c").write_text("\n".join(lines))
    flags = ["-O1", "-std=c99", "-pedantic", *STRICT, "-shared", "-fPIC"]
    output_of([require_program("cc"), *flags, "f.c", "-o", "f.so"], cwd=tmp_path)
    library = ctypes.CDLL(tmp_path / "f.so")
    for number, (formula, *ranges) in enumerate(every):
        function, text = library[f"f{number}"], python(formula, str, dict(zip("ab", ranges, strict=True)))
        in_python = eval(f"lambda a, b: {text}", {"typed": typed})
        for a, b in itertools.product(*(edges(*own) for own in ranges)):
            values = ctypes.create_string_buffer(b"".join(n.to_bytes(16, "little", signed=True) for n in (a, b)))
            function(values)
            found = int.from_bytes(values[:16], "little", signed=True)
            assert found == expected(formula, a, b) == max(WIDE[0], min(in_python(a, b), WIDE[1])), (formula, a, b)
