"""Compares derivatives with a `Reference`, within the bounds that it has for their rounding errors."""

import re
from collections import Counter

import numpy as np

from fuzz.findings import require
from fuzz.gradients.reference import vector_of
from fuzz.interpreter.duals import epsilon
from krn.dsl.types import NUMERICS

_MARGIN = 4
_TIGHT = 1e-2  # a tolerance, as a share of the largest derivative


class Comparison:
    def __init__(self, source, names):
        types = [getattr(own, "part", own) for name, own in NUMERICS.items() if re.search(rf"\b{name}\b", source)]
        self.unit, self.names = max(epsilon(own) for own in types if own.is_float), names

    def tolerance(self, errors, sizes, direction):
        """Where a rule is written another way, the error of a large term may reach a small one."""
        return _MARGIN * (errors @ abs(direction) + self.unit * (sizes @ abs(direction)).max(initial=0)) + self.unit**2

    def cotangent(self, reference, seeded):
        """Without any seed, the only output has 1."""
        vector = np.zeros(len(reference.values))
        vector[:1] = not seeded
        for name in seeded:
            vector[reference.outputs[name]] = vector_of([reference.arguments.direction(name)])
        return vector

    @np.errstate(all="ignore")
    def check(self, reference, outcome):
        where, modes = f"at input {reference.arguments}", [mode for mode in ("vjp", "jvp") if mode in outcome]
        for mode in modes if reference.is_sure else ():
            kind = "fault missed" if reference.faults else "false fault"
            require((outcome[mode] is None) == reference.faults, f"{kind} in {mode}", where)
        if reference.faults or not reference.is_finite or any(outcome[mode] is None for mode in modes):
            return
        matrices = reference.jacobian, reference.errors, reference.sizes
        d_y, d_x = (
            self.cotangent(reference, outcome["seeded"]),
            vector_of(map(reference.arguments.direction, self.names)),
        )
        for mode, direction, (jacobian, *bounds) in (("vjp", d_y, [own.T for own in matrices]), ("jvp", d_x, matrices)):
            if mode in outcome and reference.is_sure:
                _compare(mode, outcome[mode], jacobian @ direction, self.tolerance(*bounds, direction), where)
        if "values" in outcome and reference.is_sure:
            floats = {name: outcome["values"][name] for name in reference.outputs}
            _compare("value", floats, reference.values, _MARGIN * reference.value_errors, where)
        if "jvp" in outcome:
            back, forth = vector_of(outcome["vjp"].values()) @ d_x, vector_of(outcome["jvp"].values()) @ d_y
            tolerance = 2 * abs(d_y) @ self.tolerance(*matrices[1:], d_x)
            # Where rounding decides a branch, both may have taken another than the reference, with larger terms.
            tolerance += 0 if reference.is_sure else self.unit**0.5 * (abs(back) + 1)
            is_close = abs(back - forth) <= tolerance or not (reference.is_sure or np.isfinite(back - forth))
            require(is_close, "dot-product test", f"vjp gives {back} and jvp {forth}, {where}")

    def counts(self, references, seeded):
        """The source by its best input, and the inputs that were compared."""
        kinds = [
            "faulting",
            "without a derivative",
            "decided by rounding",
            "zero gradient",
            "loose",
            "nonzero gradient",
        ]

        def rank(reference):
            failed = reference.faults, not reference.is_finite, not reference.is_sure
            if any(failed):
                return failed.index(True)
            d_y = self.cotangent(reference, seeded)
            largest = abs(reference.jacobian.T @ d_y).max(initial=0)
            tolerance = self.tolerance(reference.errors.T, reference.sizes.T, d_y).max(initial=0)
            return 3 if not largest else 4 if tolerance > max(_TIGHT, 40 * self.unit) * largest else 5

        ranks = list(map(rank, references))
        return Counter({kinds[max(ranks, default=0)]: 1, "inputs compared": sum(own >= 3 for own in ranks)})


def _compare(mode, arrays, expected, tolerance, where):
    found = vector_of(arrays.values())
    require(found.shape == expected.shape, f"{mode} has another shape", where)
    is_right = (abs(found - expected) <= tolerance) | (found == expected) | (np.isnan(found) & np.isnan(expected))
    for at in np.flatnonzero(~is_right)[:1]:
        labels = [f"{name}#{k}" for name, array in arrays.items() for k in range(len(vector_of([array])))]
        detail = f"{labels[at]} is {found[at]}, not {expected[at]} +- {tolerance[at]:.1e}"
        kind = f"wrong {mode}" if np.isfinite(found[at]) else f"{mode} is not finite"
        require(False, kind, f"{detail}, one of {(~is_right).sum()} among {len(found)}, {where}")
