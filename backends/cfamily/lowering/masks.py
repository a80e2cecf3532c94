"""Short tests of whether any of a thread's points is active.

    (r0 && c0) || (r0 && c1) || (r1 && c0) || (r1 && c1)    becomes    (r0 || r1) && (c0 || c1)

A C compiler does not find that. It runs out of predicate registers, and branches between a stencil's loads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from krn.compiler import build, ir

_Term = frozenset[int]  # the numbers of conditions that all hold


class Masks:
    def __init__(self, active: Sequence[ir.Expr], some_active: bool) -> None:
        self._numbers: dict[ir.Expr, int] = {}  # one order for all tests, so that they share their parts
        factors = self._factors(active)
        self._known = set(factors) if some_active else set()

    def any_of(self, masks: Collection[ir.Expr]) -> ir.Expr:
        return build.all_of(factor for factor in self._factors(masks) if factor not in self._known)

    def _factors(self, masks: Iterable[ir.Expr]) -> list[ir.Expr]:
        numbers = self._numbers
        terms = {frozenset(numbers.setdefault(each, len(numbers)) for each in build.conjuncts(mask)) for mask in masks}
        return _factored({term for term in terms if not any(other < term for other in terms)}, list(numbers))


def _factored(terms: Collection[_Term], conditions: Sequence[ir.Expr]) -> list[ir.Expr]:
    """Conditions that all hold just if some term does."""
    if not terms:
        return [ir.FALSE]
    if common := frozenset.intersection(*terms):
        return [*(conditions[each] for each in sorted(common)), *_factored({t - common for t in terms}, conditions)]
    if not all(terms):
        return []
    axis: set[int] = set()  # conditions of which no term has two, as those of one axis are
    for number in sorted(frozenset.union(*terms)):
        if not any(number in term and term & axis for term in terms):
            axis.add(number)
    heads = defaultdict[frozenset[_Term], list[ir.Expr]](list)
    for number in sorted(axis):
        heads[frozenset(term - {number} for term in terms if number in term)].append(conditions[number])
    products = [[build.any_of(own), *_factored(tails, conditions)] for tails, own in heads.items()]
    if others := [term for term in terms if not term & axis]:
        products.append(_factored(others, conditions))
    return products[0] if len(products) == 1 else [build.any_of(map(build.all_of, products))]
