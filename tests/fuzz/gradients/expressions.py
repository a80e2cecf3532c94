"""Random float expressions that have a derivative nearly everywhere, and values of a moderate size."""

import re

from fuzz.context import COMPLEXES, FLOATS, HALVES
from fuzz.expressions import Expressions, typed
from fuzz.indices import AFFINE
from fuzz.pieces import Piece, text
from fuzz.values import element_of
from krn.dsl.types import I32, Array, Complex

PRELUDE = {
    "soft(": "fn soft<T>(x: T) -> T { return x / (1.5 + abs(x)); }\n",
    "compound": "fn compound<T>(a: T, b: T) -> T { return a + b + a * b; }\n",
    "Jet": "struct Jet { value: f64, rate: f64 }\n"
    "fn times(a: Jet, b: Jet) -> Jet { return Jet(a.value * b.value, a.value * b.rate + a.rate * b.value); }\n",
}
# In a template, `P` is positive, `U` lies between -1 and 1, and `Z` is a complex number to the right of the origin.
_WITHIN = {
    "P": ("(abs($) + 0.5)", "($ ** 2 + 0.25)", "(1.5 + sin($))"),
    "U": ("(0.9 * sin($))", "(0.9 * tanh($))", "clamp($, -0.5, 0.5)"),
    "Z": ("($ + 4.0)", "($ - 3.0j)"),
}
_ARITHMETIC = ("($ + #)", "($ - #)", "(# - $)", "(-$)", "($ * $)", "($ * #)", "($ * # + #)", "($ * $ - $ * #)")
_POWERS = ("(# / P)", "($ / 3.0)", "($ ** 2)", "($ ** 3)", "(P ** -2)", "($ ** 0)", "(P ** -1.5)", "(P ** 0.5)")
_FUNCTIONS = (
    "sqrt(P)", "rsqrt(P)", "cbrt(P)", "cbrt(-P)", "pow(P, U)", "pow(2.0, U)", "pow($, 3.0)", "hypot($, P)",
    "exp(U)", "exp(-P)", "exp2(U)", "expm1(U)", "log(P)", "log2(P)", "log10(P)", "log1p(U)", "erf($)", "erfc($)",
    "lgamma(P)", "lgamma(0.4 * U - 1.5)", "sin($)", "cos($)", "tan(U)", "asin(U)", "acos(U)", "atan($)", "atan2($, P)",
    "atan2(P, #)", "sinh(U)", "cosh(U)", "tanh($)", "fma($, #, #)", "mix($, #, #)", "hypot(P, #)",
)  # fmt: skip
_KINKS = ("abs($)", "min($, #)", "max($, #)", "max(#, $)", "max($, 0.0)", "clamp($, -0.5, 1.0)", "clamp($, #, P)")
_JUMPS = ("floor($)", "ceil($)", "round($)", "trunc($)", "sign($)", "($ % 0.7)", "($ % P)", "copysign(P, $ + 0.1)")
_COMPLEX = (
    "conj($)", "($ * conj($))", "(# / Z)", "($ ** 2)", "($ ** 3)", "(Z ** -1)", "exp(0.25 * $)", "log(Z)", "sqrt(Z)",
    "pow(Z, 0.25 * $)", "(Z ** 0.5)",
)  # fmt: skip
# `$` is one value. Where that is not positive, what is not chosen has no derivative.
_GUARDED = ("($ > 0.1 ? sqrt($) : 0.0)", "($ <= 0.1 ? $ : log($))", "(abs($) > 0.1 ? 1.0 / $ : 1.0)")


class Differentiable(Expressions):
    def literal(self, type_):
        if type_ in FLOATS + COMPLEXES:
            imaginary = ("1.0j", "(0.5 - 0.5j)") * 2 * (type_ in COMPLEXES)
            return self.c.pick("0.0", "1.0", "(-1.0)", "0.5", "2.0", "0.3", "(-1.5)", *imaginary)
        return self.c.pick("0", "1", "2", "3") if type_.is_integer else super().literal(type_)

    def form(self, scope, type_, depth, *templates):
        template = re.sub("[PUZ]", lambda found: self.c.pick(*_WITHIN[found[0]]), self.c.pick(*templates))
        return super().form(scope, type_, depth, template)

    def forms(self, scope, type_, depth, templates):
        return lambda: self.form(scope, type_, depth, *templates)

    def like(self, scope, type_, element, depth):
        """A value of the type's shape, with other elements."""
        return self.value(scope, Array(element, type_.shape) if isinstance(type_, Array) else element, depth)

    def value(self, scope, type_, depth):
        value = super().value(scope, type_, depth)
        is_stopped = element_of(type_) in FLOATS + COMPLEXES and self.c.chance(0.1, "stops")
        return typed(type_, "stop_gradient($)", value) if is_stopped else value

    def float_operation(self, scope, type_, depth):
        c, element = self.c, element_of(type_)

        def converted():
            if type_ == element and c.chance(0.3):
                return typed(type_, f"(0.25 * {type_}($))", self.affine(scope, 1))
            return typed(type_, f"{element}($)", self.like(scope, type_, c.scalar(), depth))

        def of_complex():
            source = c.scalar(COMPLEXES)
            template = c.pick("$.re", "$.im", "abs($)", "arg($ + 0.1j)")
            return typed(type_, f"{element}({template})", self.like(scope, type_, source, depth))

        def of_vectors():
            template = c.pick("dot($, $)", "norm($ + 0.1)", "cross($, $)[1]", "sum($)", "prod($)", "min($)", "max($)")
            vectors = [self.value(scope, Array(type_, (3,)), depth) for _ in range(template.count("$"))]
            return typed(type_, template, *vectors)

        def guarded(*templates):
            template, value = c.pick(*templates), self.value(scope, type_, 0)
            return typed(type_, template, *[value] * template.count("$"))

        return c.choose(
            (7, self.forms(scope, type_, depth, _ARITHMETIC)),
            (1.5, self.forms(scope, type_, depth, _POWERS)),
            (7, self.forms(scope, type_, depth, _FUNCTIONS), "builtins"),
            (4, self.forms(scope, type_, depth, _KINKS), "kinks"),
            (0.7, self.forms(scope, type_, depth, _JUMPS), "kinks"),
            (1, converted),
            (4, of_complex, "complex"),
            (type_ == element and 2, of_vectors, "arrays"),
            (1, lambda: guarded(*_GUARDED), "singular"),
            (0.5, lambda: guarded("max(sqrt($ + 0.1), 0.3)", "min(-0.3, log($ + 0.1))"), "singular"),
        )

    def complex_operation(self, scope, type_, depth):
        c, element = self.c, element_of(type_)

        def mixed():
            operands = [self.like(scope, type_, own, depth) for own in (element, element.part)]
            return typed(type_, f"($ {c.pick(*'+-*')} $)", *c.random.sample(operands, 2))

        def converted():
            return typed(type_, f"{element}($)", self.like(scope, type_, c.pick(*COMPLEXES, c.scalar()), depth))

        return c.choose(
            (5, self.forms(scope, type_, depth, _ARITHMETIC)),
            (6, self.forms(scope, type_, depth, _COMPLEX)),
            (2, mixed),
            (1, converted),
        )

    def term(self, scope, type_, op, depth):
        value = self.value(scope, type_, depth)
        if op in ("prod", "*") and self.c.chance(0.6):  # the others may be zero
            return text("(1.0 + $)", self.bounded(value, type_))
        return value

    def bounded(self, value, type_):
        if isinstance(element_of(type_), Complex):
            return text("($ * 0.1)" if isinstance(type_, Array) else "soft($)", value)
        return text(self.c.pick("sin($)", "tanh($)"), value)

    def fold(self, scope, type_, depth):
        c, element = self.c, element_of(type_)
        if element not in FLOATS + COMPLEXES:
            return super().fold(scope, type_, depth)
        ranges, inner = self.filtered_ranges(scope, c.pick(1, 1, 1, 2), depth)
        by_function = ["compound", "times"][: 2 - (type_ in COMPLEXES)] * (type_ == element and type_ not in HALVES)
        op = c.pick("sum", "sum", "sum", "prod", *["min", "max"] * (element in FLOATS), *by_function)
        term = self.term(inner, type_, op, depth)
        if op == "compound":
            first, term = self.value(scope, type_, 0), self.bounded(term, type_)
            return typed(type_, "fold(compound, $, 0.25 * $ for $)", first, term, ranges)
        if op == "times":
            template = f"{type_}(fold(times, Jet(1.0, 0.0), Jet(1.0 + sin(f64($)), f64($)) for $).rate)"
            return typed(type_, template, term, self.value(inner, type_, 0), ranges)
        return typed(
            type_,
            {"min": "min(min($ for $), 2.5)", "max": "max(max($ for $), -2.5)"}.get(op, f"{op}($ for $)"),
            term,
            ranges,
        )

    def affine(self, scope, depth=2):
        """Floats and their searches may decide an index too, or the length of a loop."""
        c = self.c
        if depth > 0 and c.chance(0.04, "gathers"):
            if scope.loops < 2 and c.chance(0.5, "folds"):
                return Piece("$", (self.search(scope, 0),), AFFINE, "i64(0)")
            return Piece("i64(2.3 * tanh($))", (self.value(scope, c.number(), 0),), AFFINE, "i64(0)")
        if depth > 0 and c.chance(0.2, "gathers") and (load := self.load(scope, I32, 0, "at")):
            return Piece("i64($)", (load,), AFFINE, "i64(0)")
        return super().affine(scope, depth)
