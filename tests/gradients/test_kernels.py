"""Each kernel's tangent against central differences, and its adjoint against its tangent."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import krn
from krn.compiler.gradients.kernels.gathers import adjoint

SOURCE = Path(__file__).with_name("kernels.krn").read_text("utf-8")
SIZES = {"N": 9, "M": 6, "K": 4, "H": 5, "W": 7}
DTYPES = {
    "f64": "f8",
    "c128": "c16",
    "i64": "i8",
    "Body": np.dtype([("pos", "f8", 3), ("id", "i4"), ("mass", "f8")], align=True),
    "Soft": np.dtype([("top", "f8"), ("total", "f8")], align=True),
}
STARTS = {"max": -np.inf, "min": np.inf, "*": 1, "merge": (-np.inf, 0.0)}
PARAMETER = re.compile(r"(\w+): (?:(read|write|readwrite|atomic|reduce)(?:\(([\w+*]+).*?\))? )?(\w+)(?:\[(.*?)\])?")
PRELUDE = SOURCE[: SOURCE.index("// Straight lines")]
KERNELS = {
    found[1]: (text, found[2])
    for text in SOURCE.split("\n\n")
    if (found := re.search(r"kernel (\w+)\((.*?)\)\s+over", text, re.DOTALL))
}


def floats_in(array):
    """Views that together have all of them."""
    if array.dtype.names:
        return [view for name in array.dtype.names for view in floats_in(array[name])]
    return {"f": [array], "c": [array.real, array.imag]}.get(array.dtype.kind, [])


def inner(first, second):
    pairs = (
        (a, b) for x, y in zip(first, second, strict=True) for a, b in zip(floats_in(x), floats_in(y), strict=True)
    )
    return sum((a * b).sum() for a, b in pairs)


class Case:
    def __init__(self, name):
        text, header = KERNELS[name]
        kernel = getattr(krn.compile(PRELUDE + text), name)
        self.kernel, self.rng, self.modes, self.values = kernel, np.random.default_rng(1), {}, {}
        for name, mode, op, element, dims in PARAMETER.findall(header):
            shape = eval(f"({dims.replace('/', '//')},)", dict(SIZES)) if dims else ()
            self.modes[name], self.values[name] = mode, np.zeros(shape, DTYPES[element])
            if mode in ("write", "reduce"):
                self.values[name][...] = STARTS.get(op, 0)
            else:
                self.values[name] = self.random(self.values[name], 0.2, 0.9, integers=5)
        self.inputs = [name for name, mode in self.modes.items() if mode not in ("write", "reduce")]
        floats = [name for name, value in self.values.items() if floats_in(value)]
        self.names = [name for name in floats if name in self.inputs and self.modes[name] != "atomic"]
        self.outputs = [name for name in floats if self.modes[name] not in ("", "read")]

    def random(self, like, low=-1, high=1, integers=1):
        array = self.rng.integers(0, integers, like.shape).astype(like.dtype)
        for view in floats_in(array):
            view[...] = self.rng.uniform(low, high, view.shape)
        return array

    def passed(self, values, prefix=""):
        return {prefix + name: own if self.modes[name] else own[()] for name, own in values.items()}

    def moved(self, tangents, step):
        values = {name: own.copy() for name, own in self.values.items()}
        for name, tangent in tangents.items():
            for view, change in zip(floats_in(values[name]), floats_in(tangent), strict=True):
                view += step * change
        self.kernel(**self.passed(values))
        return [values[name] for name in self.outputs]

    def results(self, mode, names, seeds):
        inputs = self.passed({name: self.values[name] for name in self.inputs})
        found = getattr(self.kernel, mode)(*names)(**inputs, **self.passed(seeds, "d_"))
        return list(map(np.asarray, found if isinstance(found, tuple) else [found]))

    def check(self):
        names = self.names
        tangents = {name: self.random(self.values[name]) for name in names}
        seeds = {name: self.random(self.values[name]) for name in self.outputs}
        forward = self.results("jvp", names, tangents)
        for found, above, below in zip(forward, self.moved(tangents, 1e-6), self.moved(tangents, -1e-6), strict=True):
            for own, a, b in zip(*map(floats_in, (found, above, below)), strict=True):
                np.testing.assert_allclose(own, (a - b) / 2e-6, rtol=2e-5, atol=1e-7)
        backward = self.results("vjp", names, seeds)
        assert inner(backward, tangents.values()) == pytest.approx(inner(forward, seeds.values()), rel=1e-10)


CHOSEN = [
    pytest.param(name, marks=[pytest.mark.slow] * ("// slow" in text))
    for name, (text, _) in KERNELS.items()
    if "// always" in text or "// slow" in text or "KRN_TEST_ALL" in os.environ
]


@pytest.mark.parametrize("name", CHOSEN)
def test_against_differences(name, monkeypatch):
    monkeypatch.setattr(adjoint, "_STRIP", 20)  # so that small arrays take several
    Case(name).check()
