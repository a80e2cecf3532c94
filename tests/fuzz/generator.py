"""Whole random programs, each with one kernel named `k`."""

import re
from itertools import starmap
from random import Random

from fuzz.context import Accessor, Function, Scope, Variable, new_context
from fuzz.pieces import joined, optional, text
from fuzz.statements import Statements
from fuzz.values import element_of
from krn.dsl.types import I64

PRELUDE = {
    "tame(": "fn tame<T>(x: T) -> T { return isnan(x) ? 2.0 : x; }\n",
    "plus": "fn plus<T>(a: T, b: T = 1) -> T { return a + b; }\n",
    "traded(": "fn traded<A, B>(a: A, b: B) -> (B, A) { return (b, a); }\n",
    "merged": "struct Tally { total: u32, top: u8 }\n"
    "fn merged(a: Tally, b: Tally) -> Tally { return Tally(a.total + b.total, max(a.top, b.top)); }\n",
}
_GROUPS = {1: ((1,), (4,), (7,), (8,), (16,), (20,), (32,)), 2: ((2, 2), (1, 8), (3, 5), (2, 16)), 3: ((2, 1, 4),)}
# `@` is an earlier axis. Each stays within 0..$.
_SLANTED = (
    "@..$", "@ + 1..$", "0..min(@ + 1, $)", "0..$ - @", "0..$ - 3 * @", "K * @..$", "@ / 2..$ - @", "min(@, 2)..$",
    "max(@ - 2, 0)..min(@ + 3, $)", "K * @..min(K * (@ + 1), $)", "max(0, $ - 1 - @ - K)..$ - @",
    "max(0, 2 * @ - 1)..min($ - 1, 2 * @ + K) + 1", "clamp(@ - 1, 0, $)..clamp(5 - @ * (K - 3), 0, $)",
)  # fmt: skip


def program(seed):
    return with_prelude(kernel(Statements(new_context(Random(seed))), (0, 0, 1, 2, 4, 6, 9, 14)), PRELUDE)


def with_prelude(source, prelude):
    """`prelude` has each definition under a text that shows its use."""
    return text("$$", joined("", [optional(code) for use, code in prelude.items() if use in str(source)]), source)


def add_definitions(writer):
    c = writer.c
    for _ in range(c.pick(1, 2) if "structs" in c.features else 0):
        c.add_struct()
    for _ in range(c.pick(1, 2, 3) if "functions" in c.features else 0):
        _add_function(c, writer)


def kernel(writer, lengths):
    """With one of these numbers of statements, and the definitions that it uses."""
    c = writer.c
    add_definitions(writer)
    header = _domain(c)
    positions = [
        Variable(f"{kind}_id({axis})", I64, affine=True, below=str(size) if kind == "local" else None)
        for axis, size in enumerate(c.group)
        for kind in ("local", "group")
    ]
    sizes = (*[axis.below for axis in c.axes], "M", "K")
    scope = Scope((*positions, *c.axes), sizes=sizes)
    block, after = writer.block(scope, c.pick(*lengths))
    stores = writer.observed(after, after.variables[len(scope.variables) :][-4:]), writer.store(after)
    dims = *"DHW"[3 - len(c.axes) :], c.pick("M", "M", "M + 1"), c.pick("K", "K", "2 * K + 1")
    symbols = optional(f"shape: read u8[{', '.join(dims)}],\n")
    itself = text("kernel k(\n$$)$ {\n$$$}\n", joined("", c.parameters), symbols, header, block, *stores)
    return text("$$", joined("", c.definitions), itself)


def _domain(c):
    count = c.pick(1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 0)
    names, extents = "zyx"[3 - count :], "DHW"[3 - count :]
    if count and "groups" in c.features:
        c.group = c.pick(*_GROUPS[count])
        extents = [f"round_up({extent}, {size})" for extent, size in zip(extents, c.group, strict=True)]
    c.axes = tuple(Variable(name, I64, affine=True, below=extent) for name, extent in zip(names, extents, strict=True))
    bounds = ["0..$"] * 8 + ([] if c.group else ["1..$", "1..$ - 1", "0..$ / 2"])

    def range_(number, axis):
        own = c.pick(*_SLANTED) if number and not c.group and c.chance(0.7, "triangles") else c.pick(*bounds)
        own = (
            re.sub("@", lambda _: c.pick(*names[:number]), own)
            if c.chance(0.3)
            else own.replace("@", names[number - 1])
        )
        return f"{axis.name} in {own.replace('$', axis.below)}"

    ranges = ", ".join(starmap(range_, enumerate(c.axes)))
    return (f" over ({ranges})" if count else "") + (f" group ({', '.join(map(str, c.group))})" if c.group else "")


def _add_function(c, writer):
    name, result = c.name("fn"), c.type() if c.chance(0.8) else None
    variables = [Variable(c.name("q"), c.type(), mutable=c.chance(0.25)) for _ in range(c.pick(1, 2))]
    variables.append(Variable(c.name("q"), result) if result else Variable(c.name("q"), c.type(), mutable=True))
    variables += [Variable(c.name("j"), I64, affine=True)] * c.chance(0.5)
    accessors = [Accessor(c.name("table"), element_of(c.type()), (c.pick("R", "R", "(R + 1)"),))] * c.chance(0.4)
    scope = Scope(tuple(variables), tuple(accessors), ("R",) * len(accessors), result, in_function=True)
    block, after = writer.block(scope, c.pick(0, 1, 3, 5) + (not result))
    written = [f"{each.name}: {'inout ' * each.mutable}{each.type}" for each in variables]
    written += [f"{each.name}: read {each.element}[{each.dims[0]}]" for each in accessors]
    end = text("return $;\n", writer.value(after, result, 2)) if result else ""
    head = f"fn {name}({', '.join(written)})" + (f" -> {result}" if result else "")
    c.definitions.append(optional(head + " {\n$$}\n", block, end))
    c.functions.append(Function(name, (*variables, *accessors), result))
