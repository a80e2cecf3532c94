"""Random expressions whose value the language fixes to the bit.

So no inexact product meets a sum, as it may be fused; a float sum adds whole numbers; and the sign of a NaN is
never seen. `inexact` alone does all that.
"""

import math

from fuzz.context import COMPLEXES, FLOATS, HALVES, INTEGERS, Accessor, Variable
from fuzz.indices import Indices
from fuzz.pieces import Piece, joined, text
from fuzz.values import element_of
from krn.dsl.types import BOOL, F16, F32, I8, I64, U8, U32, Array, Struct

_FLOATS = (
    "0.0",
    "-0.0",
    "1.0",
    "-1.0",
    "0.5",
    "2.0",
    "2.5",
    "0.1",
    "-3.0",
    "1e10",
    "1e-40",
    "3e38",
    "inf",
    "-inf",
    "pi",
)
_MATH = (
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log1p",
    "sin",
    "cos",
    "tan",
    "atan",
    "tanh",
    "erf",
    "rsqrt",
    "asin",
    "cbrt",
    "erfc",
    "lgamma",
)


def simplest(type_):
    if isinstance(type_, Array):
        return f"[{', '.join([simplest(type_.indexed(1))] * type_.shape[0])}]"
    if isinstance(type_, Struct):
        return f"{type_}({', '.join(simplest(field) for _, field in type_.fields)})"
    return "true" if type_ == BOOL else f"{type_}(1)"


def typed(type_, template, *parts):
    return Piece(template, parts, type_, simplest(type_))


def holds(whole, type_):
    if isinstance(whole, Array) and whole != type_:
        return holds(whole.indexed(1), type_)
    return whole == type_ or (isinstance(whole, Struct) and any(holds(field, type_) for _, field in whole.fields))


class Expressions(Indices):
    def value(self, scope, type_, depth):
        c = self.c
        depth = max(depth, 0)

        def conditional():
            arms = [self.value(scope, type_, depth - 1) for _ in "ab"]
            return typed(type_, "($ ? $ : $)", self.value(scope, BOOL, depth - 1), *arms)

        def by_element():
            tests = self.value(scope, Array(BOOL, type_.shape), depth - 1)
            arms = [self.value(scope, c.pick(type_, type_, type_.element), depth - 1) for _ in "ab"]
            return typed(type_, "($ ? $ : $)", tests, *arms)

        def guarded():
            found = not isinstance(type_, Array) and self.guarded(scope, type_, depth - 1)
            return typed(type_, "($ ? $ : $)", *found, self.value(scope, type_, 0)) if found else None

        def parameter():
            return None if scope.in_function else typed(type_, c.value_parameter(type_))

        return c.choose(
            (5, lambda: self.variable(scope, type_, depth)),
            (4, lambda: self.loaded(scope, type_, depth)),
            (0.6, lambda: self.constant(type_)),
            (0.6, parameter, "values"),
            (depth and 16, lambda: self.operation(scope, type_, depth - 1)),
            (depth and 1.5, conditional, "branches"),
            (depth and isinstance(type_, Array) and 3, by_element),
            (depth and 1.5, guarded, "branches"),
            (depth and 4, lambda: self.call(scope, type_, depth - 1)),
            (depth and scope.loops < 2 and 2.5, lambda: self.fold(scope, type_, depth - 1), "folds"),
        )

    def literal(self, type_):
        c = self.c
        if type_ == BOOL:
            return c.pick("true", "false")
        if type_ in COMPLEXES:
            return c.pick(*_FLOATS, "1.0j", "-2j", "(0.1 - 0.5j)")
        if type_.is_float:
            return c.pick(*(own for own in _FLOATS if type_ != F16 or own not in ("1e10", "3e38")), "65504.0")
        edges = (type_.lowest, type_.highest, type_.bits, type_.bits - 1, 1 << c.random.randrange(type_.bits - 1))
        return str(
            c.pick(0, 1, 1, 2, 3, 7, 10, -type_.is_signed, *edges, c.random.randint(type_.lowest, type_.highest))
        )

    def constant(self, type_):
        if isinstance(type_, Array | Struct):
            return self.construct(type_, self.constant)
        return typed(type_, f"{type_}({self.literal(type_)})")

    def construct(self, type_, make):
        if isinstance(type_, Array):
            return typed(type_, "[$]", joined(", ", [make(type_.indexed(1)) for _ in range(type_.shape[0])]))
        fields = self.c.random.sample(type_.fields, len(type_.fields))
        return typed(type_, f"{type_}($)", joined(", ", [text(f"{name} = $", make(field)) for name, field in fields]))

    def part(self, scope, base, whole, type_, depth):
        while whole != type_:
            if isinstance(whole, Array):
                base, whole = text("$[$]", base, self.index(scope, str(whole.shape[0]), depth)), whole.indexed(1)
            else:
                name, whole = self.c.pick(*[field for field in whole.fields if holds(field[1], type_)])
                base = text(f"$.{name}", base)
        return base

    def variable(self, scope, type_, depth, mutable=False):
        known = [each for each in scope.variables if holds(each.type, type_) and each.mutable >= mutable]
        if not (variable := self.c.reuse(known, 1)):
            return None
        place = self.part(scope, text(variable.name), variable.type, type_, min(depth, 1))
        return place if mutable else typed(type_, "$", place)

    def loaded(self, scope, type_, depth):
        structs = *self.c.structs, *COMPLEXES * ("complex" in self.c.features)
        wholes = [struct for struct in structs if holds(struct, type_)]
        whole = self.c.pick(*wholes) if wholes and self.c.chance(0.4) else type_
        load = self.load(scope, element_of(whole), min(depth, 2), row=getattr(whole, "shape", ()))
        return load and typed(type_, "$", self.part(scope, load, whole, type_, min(depth, 1)))

    def operation(self, scope, type_, depth):
        element = element_of(type_)
        if isinstance(type_, Array) and element == BOOL and self.c.chance(0.7):
            operands = self.c.pick(type_, Array(self.c.number(), type_.shape), Array(self.c.number(), type_.shape))
            forms = ("($ && #)", "(# || $)", "(!$)") if operands == type_ else ("($ < #)", "(# >= $)", "($ != #)")
            piece = self.form(scope, operands, depth, *forms)
            return typed(type_, piece.template, *piece.parts)
        if element in COMPLEXES and self.c.chance(0.8):
            return self.complex_operation(scope, type_, depth)
        if isinstance(element, Struct) or (isinstance(type_, Array) and (element == BOOL or self.c.chance(0.3))):
            return self.construct(type_, lambda part: self.value(scope, part, depth - 1))
        if element == BOOL:
            return self.test(scope, depth)
        return (self.float_operation if element.is_float else self.integer_operation)(scope, type_, depth)

    def form(self, scope, type_, depth, *templates):
        """In a template `$` is a value of the type, and `#` is one that may also be a scalar, or a bare literal."""
        template, element, parts = self.c.pick(*templates), element_of(type_), []
        for mark in [character for character in template if character in "$#"]:
            if mark == "#" and self.c.chance(0.3):
                parts.append(self.literal(element))
            else:
                parts.append(self.value(scope, element if mark == "#" and self.c.chance(0.4) else type_, depth))
        return typed(type_, template.replace("#", "$"), *parts)

    def cast(self, scope, type_, depth):
        source = self.c.pick(self.c.scalar(), self.c.pick(BOOL, *INTEGERS, *FLOATS))
        if isinstance(type_, Array):
            return typed(type_, f"{type_.element}($)", self.value(scope, Array(source, type_.shape), depth))
        return typed(
            type_, f"{type_}($)", self.affine(scope) if self.c.chance(0.3) else self.value(scope, source, depth)
        )

    def integer_operation(self, scope, type_, depth):
        c, element = self.c, element_of(type_)

        def form(*templates):
            return lambda: self.form(scope, type_, depth, *templates)

        def shift():
            count = self.value(scope, c.scalar(INTEGERS), depth)
            count = c.pick(count, text("($ & 7)", count), text("($ % 70)", count), c.random.randint(0, element.bits))
            return typed(type_, f"($ {c.pick('<<', '>>')} $)", self.value(scope, type_, depth), count)

        def by_constant():
            divisor = self.literal(element)
            return None if divisor == "0" else form(f"($ / {divisor})", f"($ % {divisor})")()

        def widened():
            narrow = [each for each in INTEGERS if element.lowest <= each.lowest and each.highest < element.highest]
            operands = narrow and [self.value(scope, c.pick(*narrow), depth), self.value(scope, type_, depth)]
            return typed(type_, f"($ {c.pick(*'+-*&')} $)", *c.random.sample(operands, 2)) if narrow else None

        def reinterpreted():
            source = c.pick(*[each for each in INTEGERS + FLOATS if each.bits == element.bits])
            operand = self.value(scope, source, depth)
            return typed(type_, f"bitcast({type_}, $)", self.tame(operand) if source.is_float else operand)

        def dot():
            return typed(type_, "dot($, $)", *[self.value(scope, Array(element, (3,)), depth) for _ in "ab"])

        is_scalar = type_ == element
        return c.choose(
            (7, form("($ + #)", "($ - #)", "(# - $)", "($ * #)", "($ * # + #)", "(-$)", "($ + # - #)")),
            (3, form("($ & #)", "($ | #)", "($ ^ #)", "(~$)")),
            (1.5, form("($ / ($ | 1))", "($ % ($ | 1))", "($ / max($, 1))", "($ % max($, 1))")),
            (1.5, by_constant),
            (0.7, form("($ / $)", "($ % $)"), "risks"),
            (2, shift),
            (0.7, form("($ ** 2)", "($ ** 3)", "(-$ ** 2)", "($ ** 0)", "($ ** 11)")),
            (3, lambda: self.cast(scope, type_, depth)),
            (0.7, widened),
            (3, form("abs($)", "min($, #)", "max($, #)", "clamp($, 2, 100)", "popcount($)", "clz($)"), "builtins"),
            (0.7, form("mulhi($, #)", "sign($)", *["plus($)"] * is_scalar), "builtins"),
            (is_scalar and 0.7, reinterpreted, "builtins"),
            (is_scalar and 0.5, dot, "arrays"),
            (getattr(type_, "shape", ()) == (3,) and 2, form("cross($, $)")),
        )

    def tame(self, value):
        return text("tame($)", value)

    def float_operation(self, scope, type_, depth):
        c = self.c

        def form(*templates):
            return lambda: self.form(scope, type_, depth, *templates)

        def fused():
            factors = [self.whole(scope, element_of(type_), depth) for _ in "ab"]
            addend = self.value(scope, type_, depth)
            if c.chance(0.5):
                return typed(type_, f"($ * $ {c.pick('+', '-')} $)", *factors, addend)
            return typed(type_, f"($ {c.pick('+', '-')} $ * $)", addend, *factors)

        def dot():
            rows = [text("[$, $]", *[self.whole(scope, type_, depth) for _ in "ab"]) for _ in "ab"]
            return typed(type_, "(dot($, $) + 0)", *rows)

        def signed():
            return typed(
                type_, "copysign($, $)", self.value(scope, type_, depth), self.tame(self.value(scope, type_, 0))
            )

        return c.choose(
            (6, form("($ + #)", "($ - #)", "(# - $)", "(-$)", "($ / $)", "($ + # - #)")),
            (2, form("abs($ * #)", "($ * # / 3.0)", "abs($ / #)")),
            (0.5, form("abs($ ** 2)", "abs($ ** 3)", "abs($ ** -2)", "abs($ ** -1)")),
            (3, fused),
            (0.5, form("($ % #)")),
            (3, lambda: self.cast(scope, type_, depth)),
            (2, form("abs($)", "floor($)", "ceil($)", "round($)", "trunc($)", "sqrt($)", "fma($, #, #)"), "builtins"),
            (2, form("min($, #)", "max($, #)", "clamp($, -1.0, 2.5)", "sign($)", "mix($, #, #)"), "builtins"),
            (type_ in FLOATS and 0.3, signed, "builtins"),
            (type_ in FLOATS and 0.5, dot, "arrays"),
        )

    def complex_operation(self, scope, type_, depth):
        c, element = self.c, element_of(type_)

        def of(other):
            return self.value(scope, Array(other, type_.shape) if type_ != element else other, depth)

        def fused():
            sums = "($ * $ + $)", "($ * $ - $)", "($ - $ * $)", "($ * $ - $ * $)", "($ ** 2 + $)"
            template = c.pick(*sums, "($ / 2.0j + 0)", "($ / (1.0 - 1.0j) + 0)", "(dot([$, $], [$, $]) + 0)")
            return typed(type_, template, *[self.whole(scope, element, depth) for _ in range(template.count("$"))])

        mixed = c.pick("($ + $)", "($ - $)", "conj($ * $)")
        return c.choose(
            (5, lambda: self.form(scope, type_, depth, "($ + #)", "($ - #)", "(# - $)", "(-$)", "conj($)")),
            (3, lambda: self.form(scope, type_, depth, "conj($ * #)", "conj($ ** 2)", "(-($ * #))")),
            (2, lambda: typed(type_, mixed, *c.random.sample([of(element), of(element.part)], 2))),
            (2, lambda: typed(type_, f"{element}($)", of(c.pick(*COMPLEXES, c.scalar())))),
            (type_ == element and 2, fused),
            (type_ == element and 0.5, lambda: typed(type_, "sum($)", self.value(scope, Array(type_, (3,)), depth))),
        )

    def whole(self, scope, type_, depth):
        """A float that is a small whole number, or a complex number of two such."""
        load = self.c.chance(0.75) and self.load(scope, type_, min(depth, 1), "small")
        piece = load or text(f"{type_}($ / 8)", self.value(scope, I8, depth - 1))
        return Piece("$", (piece,), ("whole", type_), simplest(type_))

    def term(self, scope, type_, op, depth):
        """What may be combined with others in any order."""
        if op in ("prod", "*") and type_ in FLOATS + COMPLEXES:
            units = self.c.pick("1.0j : -1.0", "1.0 : -1.0j") if type_ in COMPLEXES else "-1.0 : 1.0"
            return text(f"{type_}($ ? {units})", self.value(scope, BOOL, depth))
        if type_ in COMPLEXES:
            template = self.c.pick("$", "$ * $", "conj($) * $", "$ * $.re", "$ - $")
            return text(template, *[self.whole(scope, type_, depth) for _ in range(template.count("$"))])
        if type_ not in FLOATS:
            return self.value(scope, type_, depth)
        if op in ("min", "max"):
            return self.tame(self.value(scope, type_, depth))
        if type_ == F32 and self.c.chance(0.3, "halves"):
            half = self.c.pick(*HALVES)
            return text("f32($) * f32($)", *[self.whole(scope, half, depth) for _ in "ab"])
        template = self.c.pick("$", "$ * $", "$ * $", "$ - $", "abs($ - $)")
        return text(template, *[self.whole(scope, type_, depth) for _ in range(template.count("$"))])

    def terms(self, scope, type_, depth):
        """As `term`, for a sum of fixed arrays."""
        if not isinstance(type_, Array):
            return self.term(scope, type_, "sum", depth)
        return self.construct(type_, lambda part: self.terms(scope, part, depth - 1))

    def test(self, scope, depth):
        c = self.c

        def compare():
            piece = self.form(scope, c.number(), depth, f"($ {c.pick('<', '<=', '>', '>=', '==', '!=')} #)")
            return typed(BOOL, piece.template, *piece.parts)

        def compare_complex():
            piece = self.form(scope, c.pick(*COMPLEXES), depth, "($ == #)", "($ != #)", "isnan($)", "isinf($)")
            return typed(BOOL, piece.template, *piece.parts)

        def guarded():
            found = self.guarded(scope, c.number(), depth)
            return found and typed(BOOL, c.pick("($ && $ > 0)", "(!($) || $ < 3)"), *found)

        return c.choose(
            (6, compare),
            (4, lambda: self.guard(scope)),
            (
                3,
                lambda: self.form(scope, BOOL, depth, "($ && $)", "($ || $)", "(!$)", "($ ^ $)", "($ == $)", "($ & $)"),
            ),
            (0.5, lambda: self.cast(scope, BOOL, depth)),
            (0.5, lambda: typed(BOOL, c.pick("isnan($)", "isinf($)"), self.value(scope, c.scalar(FLOATS), depth))),
            (0.7, guarded),
            (1.5, compare_complex, "complex"),
        )

    def ranges(self, scope, count):
        written = []
        for _ in range(count):
            name, (bounds, below) = self.c.name("k"), self.range(scope)
            written.append(text(f"{name} in $", bounds))
            variable = Variable(name, I64, affine=True, below=below)
            scope = scope.having(variable, loops=scope.loops + 1, uniform=False)
        return joined(", ", written), scope

    def fold(self, scope, type_, depth):
        c, element = self.c, element_of(type_)
        if type_ in COMPLEXES:  # the sign of a product's zero part depends on the order
            ranges, inner = self.filtered_ranges(scope, c.pick(1, 1, 1, 2), depth)
            template = c.pick(*["sum($ for $)"] * 3, "(prod($ for $) + 0)", f"fold(plus, {type_}(0), $ for $)")
            return typed(
                type_, template, self.term(inner, type_, "prod" if "prod" in template else "sum", depth), ranges
            )
        if element in FLOATS + COMPLEXES and element != type_:
            ranges, inner = self.filtered_ranges(scope, 1, depth)
            return typed(type_, "sum($ for $)", self.terms(inner, type_, depth), ranges)
        if isinstance(element, Struct):
            return None
        if type_ == element and c.chance(0.5 if type_ == I64 else 0.1):
            return self.search(scope, depth) if type_ == I64 else self.fold_of_array(scope, type_, depth)
        by_function = ["fold"] * (element not in HALVES)  # which would round each sum
        ops = ("sum", "sum", "sum", "min", "max", *by_function, "prod")
        op = c.pick("any", "all") if element == BOOL else c.pick(*ops)
        ranges, inner = self.filtered_ranges(scope, c.pick(1, 1, 1, 2), depth)
        term = self.term(inner, type_, op, depth)
        if op == "fold" and type_ == U32:
            top = self.value(inner, U8, depth - 1)
            return typed(type_, "fold(merged, Tally(0, 0), Tally($, $) for $).total", term, top, ranges)
        if op == "fold":
            return typed(type_, "fold(plus, $, $ for $)", self.term(scope, type_, op, 0), term, ranges)
        return typed(type_, f"{op}($ for $)", term, ranges)

    def filtered_ranges(self, scope, count, depth):
        ranges, inner = self.ranges(scope.having(pure=True), count)
        return text("$ if $", ranges, self.value(inner, BOOL, depth)) if self.c.chance(0.3) else ranges, inner

    def search(self, scope, depth):
        ranges, inner = self.filtered_ranges(scope, 1, depth)
        return typed(
            I64, f"{self.c.pick('argmin', 'argmax')}($ for $)", self.value(inner, self.c.number(), depth), ranges
        )

    def fold_of_array(self, scope, type_, depth):
        ops = ("any", "all") if type_ == BOOL else ("min", "max", *("sum", "prod") * type_.is_integer)
        array = self.value(scope, Array(type_, self.c.pick((3,), (2, 2))), depth)
        return typed(type_, f"{self.c.pick(*ops)}($)", array)

    def call(self, scope, type_, depth):
        known = [function for function in self.c.functions if function.result == type_]
        if not known:
            return None
        function, arguments, changed = self.c.pick(*known), [], set()
        for parameter in function.parameters:
            if isinstance(parameter, Accessor):
                argument = self.passed(scope, parameter)
            elif parameter.mutable:
                free = [each for each in scope.variables if each.mutable and each.name not in changed]
                variable = None if scope.pure else self.c.reuse([v for v in free if holds(v.type, parameter.type)], 1)
                argument = variable and self.part(scope, text(variable.name), variable.type, parameter.type, 0)
                changed.add(variable and variable.name)
            else:
                argument = self.affine(scope) if parameter.affine else self.value(scope, parameter.type, depth)
            if argument is None:
                return None
            arguments.append(argument)
        call = text(f"{function.name}($)", joined(", ", arguments))
        return typed(type_, "$", call) if type_ else call

    def passed(self, scope, parameter):
        accessor = self.readable(scope, parameter.element)
        if not accessor or accessor.own is not None or accessor.near or not accessor.dims:
            return None
        if len(accessor.dims) == 1 and not self.c.chance(0.5, "spans"):
            return text(accessor.name)
        if len(accessor.dims) > 1 and self.c.chance(0.5):
            return self.subscript(scope, accessor, 1, len(accessor.dims) - 1)
        return self.span(scope, accessor)

    def span(self, scope, accessor):
        *leading, last = accessor.dims
        begin, length = self.affine(scope, 1), self.affine(scope, 1)
        if self.c.chance(0.3, "risks"):
            bounds = text("$..$ + $ % 4", begin, begin, length)
        else:
            bounds = text(f"$ % max({last}, 1)..min($ % max({last}, 1) + 1 + $ % 4, {last})", begin, begin, length)
        return text(f"{accessor.name}[$]", joined(", ", [*[self.index(scope, dim, 1) for dim in leading], bounds]))

    def inexact(self, scope, type_, depth):
        """A float that may differ between back ends, but not between check levels."""
        c = self.c
        if depth <= 0:
            return self.value(scope, type_, 0)
        if scope.loops < 2 and c.chance(0.2):
            ranges, inner = self.ranges(scope.having(pure=True), 1)
            return typed(type_, "sum($ for $)", self.inexact(inner, type_, depth - 1), ranges)
        template = c.pick(
            "($ * $ + $)",
            "($ - $ * $)",
            "($ * $)",
            "($ + $)",
            c.pick("exp($)", "log($)", "sqrt($)", "($ / $)") if type_ in COMPLEXES else f"{c.pick(*_MATH)}($)",
            c.pick("pow($, $)", "($ ** -1.5)"),
        )
        fewer = math.ceil(template.count("$") / 2)
        return typed(type_, template, *[self.inexact(scope, type_, depth - fewer) for _ in range(template.count("$"))])
