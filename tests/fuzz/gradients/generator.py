"""Whole sources: a kernel or a program named `k`."""

from random import Random

from fuzz import generator
from fuzz.context import HALVES, Context
from fuzz.gradients import expressions
from fuzz.gradients.affine import AffineWriter
from fuzz.gradients.programs import ProgramWriter
from fuzz.gradients.statements import Writer
from krn.dsl.types import F32, F64, I32

FEATURES = {  # with the share of sources that have each
    "arrays": 0.25, "structs": 0.2, "functions": 0.3, "branches": 0.6, "loops": 0.55, "exits": 0.5, "folds": 0.5,
    "borders": 0.55, "windows": 0.1, "spans": 0.15, "reductions": 0.45, "gathers": 0.45, "triangles": 0.35,
    "builtins": 0.7, "kinks": 0.55, "values": 0.6, "rows": 0.35, "complex": 0.15, "stops": 0.15, "singular": 0.1,
    "wraps": 0.04, "risks": 0.03, "atomics": 0.03, "groups": 0.03,
}  # fmt: skip


def program(seed):
    """Of three seeds in a row, one gives any kernel, one an affine kernel and one a program."""
    random = Random(seed)
    features = frozenset(name for name, odds in FEATURES.items() if random.random() < odds)
    types = random.choice([(F64,)] * 10 + [(F32,)] * 6 + [(F32, F64)] * 2 + [(F32, random.choice(HALVES)), HALVES[:1]])
    if seed % 3 == 1:
        features = features - {"functions", "groups", "risks", "wraps", "windows"} | {"folds"}
        source = generator.kernel(AffineWriter(_Floats(random, features, types)), (0, 1, 1, 2, 2, 3, 4))
    elif seed % 3 == 2:
        source = ProgramWriter(Context(random, features - {"risks", "wraps"}, types)).source()
    else:
        source = generator.kernel(Writer(_Floats(random, features, types)), (0, 1, 1, 2, 3, 4, 6))
    return generator.with_prelude(source, generator.PRELUDE | expressions.PRELUDE)


class _Floats(Context):
    def struct_field(self):
        return I32 if self.chance(0.1) else self.type()
