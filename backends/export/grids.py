"""Prints a kernel's `Dispatch` as C. See host/grid.h."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from krn.backends.cfamily.dispatch import Branch, Dispatch, Enqueue, Let, Repeat, Steps, resident
from krn.backends.export.formulas import c_test, c_text
from krn.backends.export.text import indented
from krn.compiler.formula import Formula


def dispatch_function(symbol: str, info: dict[str, Any]) -> str:
    dispatch, names = Dispatch(info), dict[str, str]()

    def local(name: str) -> str:
        return names.setdefault(name, f"v{len(names)}")

    def text(formula: Formula) -> str:
        return c_text(formula, local, dispatch.ranges)

    def let(name: str, value: str) -> str:
        return f"KRN_LET({local(name)}, {value});"

    def lines(steps: Steps) -> Iterator[str]:
        for step in steps:
            match step:
                case Let(name, value):
                    yield let(name, text(value))
                case Branch(condition, then, otherwise):
                    yield from (f"if {c_test(condition, local, dispatch.ranges)} {{", *indented(lines(then)))
                    yield from ("} else {", *indented(lines(otherwise)), "}") if otherwise else "}"
                case Repeat(name, end, size, body):
                    start = local(name)
                    yield f"for (krn_wide {start} = 0; {start} < {text(end)}; {start} += {text(size)}) {{"
                    yield from (*indented(lines(body)), "}")
                case Enqueue(number, blocks, grid):
                    values = f"(const krn_wide[2 + 4 * KRN_GRID_AXES]){{{', '.join(map(text, grid))}}}"
                    yield f"KRN_TRY(krn_launch_entry(ctx, dispatch, {number}, {text(blocks)}, {values}));"

    body = []
    for field, offset, letter, _ in info["fields"]:
        type_ = f"{'u' * letter.isupper()}int{8 * struct.calcsize('<' + letter)}_t"
        body.append(let(field, f"KRN_GET({type_}, dispatch->call->block, {offset})"))
    if dispatch.scratch_bytes:
        body.append(f"KRN_TRY(krn_add_scratch(ctx, dispatch, {text(dispatch.scratch_bytes)}));")
    for number, entry in enumerate(info["entries"]):
        if entry["grid"]["max_blocks"] and not entry["merges"]:
            name = local(resident(number))
            body += [f"int64_t {name} = 0;", f"KRN_TRY(krn_prepare(ctx, dispatch, {number}, &{name}));"]
    body += ["(void)ctx, (void)dispatch;", *lines(dispatch.steps), "return KRN_OK;"]
    return "\n".join([f"static int {symbol}(krn_context *ctx, krn_dispatch *dispatch) {{", *indented(body), "}"])
