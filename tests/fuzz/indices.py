"""Random indices, guards and loads: what the analysis of bounds and footprints has to reason about."""

from fuzz.context import INTEGERS, Accessor
from fuzz.pieces import Piece, joined, text
from krn.dsl.types import BOOL, I32, I64

AFFINE = "affine"
_RULES = ("clamp", "wrap", "mirror", "zero")


class Indices:
    def __init__(self, context):
        self.c = context

    def affine(self, scope, depth=2):
        """An i64 that is mostly small, and mostly within isl's reach."""
        c = self.c

        def form(*templates):
            template = c.pick(*templates)
            parts = [self.affine(scope, depth - 1) for _ in range(template.count("$"))]
            template = template.replace("#", str(c.pick(1, 2, 2, 3, 4, 5, 7))).replace("@", str(c.pick(*INTEGERS)))
            return Piece(template, parts, AFFINE, "i64(0)")

        def leaf(*names):
            return Piece(c.pick(*names), (), AFFINE, "i64(0)") if names else None

        def parameter():
            return None if scope.in_function else leaf(f"i64({c.value_parameter(c.pick(I64, I32, I32), 'n')})")

        def chosen():
            return Piece("($ ? $ : $)", (self.guard(scope, 0), *[self.affine(scope, 0) for _ in "ab"]), AFFINE)

        def loaded():
            load = self.load(scope, c.pick(I32, *INTEGERS), depth - 1, "at")
            return load and Piece("i64($)", (load,), AFFINE, "i64(0)")

        return c.choose(
            (6, lambda: leaf(*[variable.name for variable in scope.variables if variable.affine])),
            (1, lambda: leaf(*scope.sizes)),
            (0.5, lambda: leaf(f"i64({c.random.randint(-2, 6)})")),
            (1, parameter, "values"),
            (depth and 6, lambda: form("($ + #)", "($ - #)", "($ + 1)", "($ - 1)", "($ + $)", "($ - $)", "(# * $)")),
            (depth and 3, lambda: form("($ / #)", "($ % #)", "min($, $)", "max($, $)", "abs($)", "(-$)", "($ / -#)")),
            (depth and 1, lambda: form("($ >> 1)", "($ << 1)", "($ & #)", "($ ^ #)", "($ % -#)", "($ * $)")),
            (depth and 0.5, lambda: form("($ / max($, 1))", "($ % max($, 1))", "round_up($, #)", "($ | #)")),
            (depth and 3, lambda: form("i64(@($))", "i64(@($) - #)", "i64(@($) * 37)", "i64(@($) + 120)"), "wraps"),
            (depth and 0.5, lambda: form("($ * 0x4000000000000001)", "($ + 0x7ffffffffffffffe)", "($ << 32)"), "wraps"),
            (depth and 0.5, chosen),
            (depth and 1.5, loaded, "gathers"),
        )

    def guard(self, scope, depth=1):
        left, right = self.affine(scope, depth), self.affine(scope, depth)
        return Piece(f"($ {self.c.pick('<', '<=', '>', '>=', '==', '!=')} $)", (left, right), BOOL, "true")

    def index(self, scope, extent, depth):
        """One that is within `extent` unless that is 0, or the program takes risks."""
        c = self.c

        def exact():
            names = [variable.name for variable in scope.variables if variable.below == extent]
            return (
                text(c.pick("$", "$", "$", "$", "$", f"{extent} - 1 - $", "$ / 2"), c.pick(*names)) if names else None
            )

        def forced():
            return text(c.pick(f"$ % {extent}", f"clamp($, 0, {extent} - 1)"), self.affine(scope, depth))

        def wild():
            return text(f"{c.scalar(INTEGERS)}($)" if c.chance(0.4) else "$", self.affine(scope, depth))

        constant = extent.isdigit() and (lambda: text(str(c.random.randrange(int(extent)))))
        return c.choose((10, exact), (2, forced), (constant and 3, constant), (1.5, wild, "risks"))

    def subscript(self, scope, accessor, depth, axes=None):
        c = self.c
        if accessor.own is not None:
            indices = [*accessor.own, *[self.index(scope, dim, depth) for dim in accessor.dims[len(accessor.own) :]]]
        elif accessor.near:
            indices = [self._near(scope, at, reach, depth) for at, reach in accessor.near]
        else:
            indices = [self.index(scope, dim, depth) for dim in accessor.dims]
            if accessor.bordered:
                indices = [self._past_border(scope, index, depth) if c.chance(0.8) else index for index in indices]
        indices = indices[:axes]
        return text(f"{accessor.name}[$]", joined(", ", indices)) if indices else text(accessor.name)

    def _past_border(self, scope, index, depth):
        c = self.c
        if c.chance(0.7):
            return text(
                f"i64($) {c.pick('+', '-')} $", index, self.affine(scope, 0) if c.chance(0.3) else c.pick(1, 1, 2, 5)
            )
        return text(f"{c.scalar(INTEGERS)}($)" if c.chance(0.5, "wraps") else "$", self.affine(scope, depth))

    def _near(self, scope, at, reach, depth):
        if self.c.chance(0.2, "risks"):
            return text(f"{at} + $ % 5 - 2", self.affine(scope, depth))
        if reach and self.c.chance(0.4):
            return text(f"{at} + clamp($, -{reach}, {reach})", self.affine(scope, depth))
        return text(f"{at} + {self.c.random.randint(-reach, reach)}" if reach else at)

    def new_input(self, scope, element, stem, row=()):
        c = self.c
        domain = [axis.below for axis in c.axes]
        inner = [variable.below for variable in scope.variables if variable.below][-2:]
        dims = c.pick(
            domain, domain, domain, inner, inner, ["M"], domain[-1:], domain[::-1], ["M", *domain[-1:]], ["5"]
        )
        if scope.loops and inner and c.chance(0.6):
            dims = c.pick([*domain[:1], inner[-1]], [inner[-1], *domain[-1:]], inner[-1:])
        dims = [dim if dim in ("D", "H", "K", "M", "W", *domain) or dim.isdigit() else "M" for dim in dims]
        clauses, near = [], None
        if bordered := bool(dims) and c.chance(0.6, "borders"):
            fill = str(self.constant(element)) if stem == "a" else f"{element}(1)"
            clauses.append(self.border(len(dims) + len(row), f"fill({fill})"))
        if dims and dims == domain and not row and c.chance(0.6, "windows"):
            near = [(axis.name, c.pick(0, 1, 1, 2) if bordered else 0) for axis in c.axes]
            box = ", ".join(f"{at} - {reach}..{at} + {reach + 1}" for at, reach in near)
            clauses.insert(0, c.pick(f" @ [{box}]", f" @ neighborhood({', '.join(str(reach) for _, reach in near)})"))
        accessor = Accessor(c.name(stem), element, (*dims, *map(str, row)), "read", bordered, near)
        return c.add_accessor(accessor, *clauses)

    def border(self, axes, *more):
        rules = [self.c.pick(*_RULES, *more) for _ in range(axes)]
        return f" border {rules[0]}" if self.c.chance(0.7) else f" border ({', '.join(rules)})"

    def readable(self, scope, element, stem="a", row=()):
        """An accessor whose name starts with `stem`, if that promises small values."""
        known = [
            accessor
            for accessor in (*(() if scope.in_function else self.c.accessors), *scope.accessors)
            if accessor.element == element
            and accessor.mode in ("read", "readwrite")
            and (stem == "a" or accessor.name.startswith(stem))
            and not accessor.name.startswith(("loose", "small_updated"))
            and (not row or (accessor.dims[-len(row) :] == tuple(map(str, row)) and not accessor.near))
            and len(accessor.dims) - len(row) >= len(accessor.own or ())
        ]
        if scope.in_function:
            return self.c.reuse(known, 1)
        return self.c.reuse(known, 0.6) or self.new_input(scope, element, stem, row)

    def load(self, scope, element, depth, stem="a", row=()):
        accessor = self.readable(scope, element, stem, row)
        return accessor and self.subscript(scope, accessor, max(depth, 0), len(accessor.dims) - len(row))

    def within(self, scope, index, extent):
        """A guard for `index`. With risks, it may be one off."""
        c = self.c
        low, high = (
            c.pick("$ >= 0", "0 <= $", "$ > -1", "!($ < 0)"),
            c.pick("$ < #", "# > $", "$ + 1 <= #", "$ <= # - 1"),
        )
        if c.chance(0.3, "risks"):
            low, high = c.pick(("$ >= -1", high), (low, "$ <= #"), ("$ != -1", high), (low, "$ != #"))
        return text(f"{low} && {high}".replace("#", extent), index, index)

    def guarded(self, scope, element, depth):
        """A test, and a load that it protects."""
        accessor = self.readable(scope, element)
        if not accessor or accessor.own is not None or accessor.near or not accessor.dims:
            return None
        indices = [self.affine(scope, min(max(depth, 1), 2)) for _ in accessor.dims]
        tests = [self.within(scope, index, extent) for index, extent in zip(indices, accessor.dims, strict=True)]
        return joined(" && ", tests), text(f"{accessor.name}[$]", joined(", ", indices))

    def range(self, scope):
        """A short range, and what bounds its variable, if that is known."""
        c = self.c
        size = c.pick(*scope.sizes, "K" if "K" in scope.sizes else "3", "3", "2", "4") if not scope.loops else "3"
        size = size if "W" not in size or len(c.axes) < 2 else "5"
        start = self.affine(scope, 1)
        step = c.pick("1", "2", "3", "-1", "-2", "0", text("$ % 5 - 2", self.affine(scope, 0)))
        return c.choose(
            (6, lambda: (text(f"0..{size}"), size)),
            (2, lambda: (text(c.pick("-1..2", "-2..3", "1..4", "0..0", "2..-1 step -1", "0..7 step 3")), None)),
            (2, lambda: (text(f"0..min($, {size})", start), size)),
            (1, lambda: (text(f"max($ % 8, 0)..{size}", start), size)),
            (1, lambda: (text("$ % 9..$ % 9 step $", start, self.affine(scope, 1), step), None)),
            (1, lambda: (text("$ % 64..$ % 64 + $ % 4", start, start, self.affine(scope, 1)), None)),
            (0.3, lambda: (text("0x7ffffffffffffff8 + $ % 4..0x7fffffffffffffff step 3", start), None), "wraps"),
        )
