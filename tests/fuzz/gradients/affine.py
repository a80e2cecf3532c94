"""Random kernels of affine indices, guards and sums, such as stencils, products, convolutions and row kernels.

Their adjoints are gathers and folds, where those of most other random kernels are scatters.
"""

import re

from fuzz.context import COMPLEXES, FLOATS, Accessor, Variable
from fuzz.expressions import typed
from fuzz.gradients.statements import Writer
from fuzz.indices import AFFINE
from fuzz.pieces import Piece, joined, statement, text

# An index and its axis's length. `a` and `b` are variables below `A` and `B`, and `o` is 0, 1 or 2 at each use.
_PLAIN = (
    *[("a", "A")] * 14, *[("a + o", "A + 2")] * 3, *[("a + b", "A + B")] * 2, ("A - 1 - a", "A"), ("o", "3"),
    ("2 * a + o", "2 * A + 1"), ("a - b + B", "A + B"), ("2 * a + b", "2 * A + B"), ("a * B + b", "A * B"),
    ("3 * a + 2 * b", "3 * A + 2 * B"), ("(a + o) / 2", "A / 2 + 2"), ("a % 3", "3"), ("(a + o - 1) % A", "A"),
    ("min(a + o, A - 1)", "A"), ("max(a - o, 0)", "A"), ("(a + b) % A", "A"),
)  # fmt: skip
_BORDERED = (
    *[("a + o - 1", "A")] * 6, *[("a + b - o", "A")] * 3, ("a", "A"), ("a - b", "A"), ("2 * a - o", "A"),
    ("o - a", "A"), ("a + 3 * o - 2", "B"), ("a + K", "A"), ("a / 2 - o", "A"), ("3 * o - 1", "A"),
)  # fmt: skip
# `a` is an outer variable, and the new one lies below `A` too.
_SLANTED = (
    "0..a + 1",
    "a..A",
    "0..a",
    "max(0, a - 1)..min(A, a + 2)",
    "a..min(A, a + K)",
    "0..A - a",
    "a / 2..A",
    "0..A",
)


class AffineWriter(Writer):
    def __init__(self, context):
        super().__init__(context)
        self.indexings = {}  # for each accessor and axis: the index, and the bounds of its variables

    def bounded_variables(self, scope):
        return [own for own in scope.variables if own.below]

    def value(self, scope, type_, depth):
        """With more sums and loads."""
        c = self.c
        if depth > 0 and scope.loops < 2 and type_ in FLOATS + COMPLEXES and c.chance(0.2 / (1 + scope.loops)):
            ranges, inner = self.filtered_ranges(scope, c.pick(1, 1, 1, 2), 0)
            return typed(
                type_, "sum($ * $ for $)", self.loaded(inner, type_, 0), self.value(inner, type_, depth - 1), ranges
            )
        is_loaded = depth <= 0 and c.chance(0.3)
        return self.loaded(scope, type_, 0) if is_loaded else super().value(scope, type_, depth)

    def affine(self, scope, depth=2):
        names = [own.name for own in self.bounded_variables(scope)] or ["K"]
        template = self.c.pick("a", "a", "a", "(a + 1)", "(a + b)", "(2 * a)", "K", "i64(2)", "(a % 2)")
        return Piece(re.sub(r"\b[ab]\b", lambda _: self.c.pick(*names), template), (), AFFINE, "i64(0)")

    def range(self, scope):
        c, outer = self.c, self.bounded_variables(scope)
        if outer and c.chance(0.3, "triangles"):
            own = c.pick(*outer)
            return text(_filled(c.pick(*_SLANTED), a=own.name, A=own.below)), own.below
        size = c.pick("K", "K", "M", "M", "3")
        return text(c.pick(*["0..$"] * 8, "1..$", "0..$ step 2", "$ - 1..-1 step -1"), size), size

    def new_accessor(self, scope, stem, element, mode, row=()):
        c, variables = self.c, self.bounded_variables(scope)
        count = min(c.pick(0, 1, 1, 1, 1, 2, 2, 2, 2), 2 * len(variables))
        is_bordered = bool(count) and c.chance(0.6, "borders")
        firsts = c.random.sample(variables * 2 if c.chance(0.1) or count > len(variables) else variables, count)
        if count and scope.loops and variables[-1] not in firsts and c.chance(0.8):
            firsts[c.random.randrange(count)] = variables[-1]
        forms, dims = [], []
        for first in firsts:
            (index, length), bounds = c.pick(*_BORDERED if is_bordered else _PLAIN), {"A": first.below}
            bounds["B"] = c.pick(*variables).below
            forms.append((index, bounds))
            dims.append(_filled(length, **bounds))
        fills = [f"fill({element}(0.5))"] * (mode == "read" and not hasattr(element, "fields"))
        borders = [self.border(count + len(row), *fills)] if is_bordered else []
        accessor = c.add_accessor(Accessor(c.name(stem), element, (*dims, *map(str, row)), mode), *borders)
        self.indexings[accessor] = forms
        return accessor

    def element(self, scope, accessor):
        """Or None, if the scope has no variables that fit."""
        c, indices = self.c, []
        for index, bounds in self.indexings[accessor]:
            names = {
                letter: [own.name for own in scope.variables if own.below == bounds[letter.upper()]]
                for letter in re.findall(r"\b[ab]\b", index)
            }
            if not all(names.values()):
                return None
            chosen = {letter: c.pick(*own) for letter, own in names.items()}
            indices.append(_filled(index, o=str(c.pick(0, 1, 2)), **chosen, **bounds))
        return text(accessor.name + f"[{', '.join(indices)}]" * bool(indices))

    def access(self, scope, stem, element, mode, row=()):
        known = [own for own in self.indexings if (own.element, own.mode) == (element, mode)]
        known = [own for own in known if own.dims[len(self.indexings[own]) :] == tuple(map(str, row))]
        old = self.c.reuse(known, 0.6)
        found = old and self.element(scope, old)
        return found or self.element(scope, self.new_accessor(scope, stem, element, mode, row))

    def load(self, scope, element, depth, stem="a", row=()):
        changed = [own for own in self.c.accessors if own.own and (own.mode, own.element) == ("readwrite", element)]
        if changed and not row and self.c.chance(0.25):
            return self.subscript(scope, self.c.pick(*changed), 0)
        return self.access(scope, stem, element, "read", row)

    def guarded(self, scope, element, depth):
        if not (variables := self.bounded_variables(scope)):
            return None
        c, own = self.c, self.c.pick(*variables)
        index = text(f"{own.name} {c.pick('+', '-')} $", c.pick(1, 2, c.pick(*variables).name))
        accessor = c.add_accessor(Accessor(c.name("a"), element, (own.below,)))
        return self.within(scope, index, own.below), text(f"{accessor.name}[$]", index)

    def shared_target(self, scope, mode, element, stem):
        return self.access(scope, stem, element, mode)

    def statement(self, scope, size):
        return self.c.choose(
            (5, lambda: self.declare(scope)),
            (3, lambda: self.store(scope)),
            (scope.loops < 2 and 2, lambda: self.accumulate(scope), "loops"),
            (not scope.loops and 3, lambda: self.fill_row(scope), "rows"),
            (size and 2, lambda: self.branch(scope, size), "branches"),
            (3, lambda: self.add_up(scope), "reductions"),
            (not scope.loops and 1, lambda: statement("if $ { return; }", self.guard(scope)), "exits"),
        )

    def accumulate(self, scope):
        total = Variable(self.c.name("v"), self.c.or_complex(self.c.number()))
        bounds, inner = self.ranges(scope, 1)
        update = statement(f"{total.name} {self.c.pick('+', '-')}= $;", self.value(inner, total.type, self.depth()))
        update = statement("if $ {\n$}", self.guard(inner), update) if self.c.chance(0.3, "branches") else update
        template = f"var {total.name} = $;\nfor $ {{\n$}}"
        return statement(template, self.value(scope, total.type, 0), bounds, update), scope.having(total)

    def fill_row(self, scope):
        c, type_ = self.c, self.c.or_complex(self.c.number())
        bounds, inner = self.ranges(scope, 1)
        counter, mode = inner.variables[-1], c.pick("write", "write", "readwrite")
        row = self.own_accessor("row", type_, (counter.below,), mode)
        place = text(f"{row.name}[$]", joined(", ", [*row.own, counter.name]))
        return statement("for $ {\n$}", bounds, self.update(inner, place, type_, mode == "readwrite"))

    def add_up(self, scope):
        if scope.loops or self.c.chance(0.5):
            return self.contribute(scope)
        bounds, inner = self.ranges(scope, 1)
        return statement("for $ {\n$}", bounds, self.contribute(inner))


def _filled(template, **words):
    return re.sub(r"\b[abABo]\b", lambda found: words[found[0]], template)
