"""Prints one launch as C, be it a kernel's whole function or a step of a program. See host/launch.h."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from krn.backends.export.scopes import Scope, is_integer, texts
from krn.backends.export.tables import Tables
from krn.backends.export.text import braced, indented
from krn.backends.export.variants import variants_of
from krn.compiler import arguments
from krn.compiler.formula import Formula
from krn.compiler.instance import Instance
from krn.compiler.program.launches import Address, LaunchForm
from krn.compiler.signature import ValueParameter
from krn.dsl.layout import offset_of, size_of


def launch_lines(
    tables: Tables,
    instance: Instance,
    scope: Scope,
    operands: Sequence[str],
    addresses: Mapping[str, Address],
    note: Sequence[str] = (),
    loops: Sequence[Formula] = (),
) -> list[str]:
    """The scope has the kernel's scalars, whose guards hold, and `IS_ALIASED`. An operand is a `krn_buffer *`.

    A program's launch has a `note` for its reports, with the values of `loops` between its pieces.
    """
    signature, kernel = instance.signature, tables.kernel(instance)
    form = LaunchForm(signature, kernel.conditions, tables.base, addresses, tables.is_checked)
    variants = variants_of(form, scope.ranges, instance.trusted_sites())
    built = [(formula, *tables.variant(kernel, variant)) for formula, variant in variants]
    choices = [f"    {scope.test(formula)} ? &{symbol} :" for formula, symbol, _ in built[:-1]]
    local_bytes = ("max", *dict.fromkeys(layout.dynamic_local_bytes for _, _, layout in built))
    slopes = (own.slopes[axis] for number, own in enumerate(signature.bounds) for axis in range(number))
    recalled = [*(bound for axis in signature.domain for bound in axis), *slopes, *loops]
    tables.max_recalled = max(tables.max_recalled, len(recalled))

    block = arguments.block_of(signature, form.addressed)
    lines = [f"static const char *const note[] = {texts(note)};"] if note else []
    lines += [
        f"static const krn_origin origin = {{&{kernel.symbol}, {len(recalled)}, {'note' if note else 'NULL'}}};",
        f"uint64_t block[{size_of(block) // 8}] = {{0}};",
        *(f"block[{word}] = (uint64_t){scope.text(own)};" for word, own in enumerate(form.fields, 1) if own != 0),
    ]
    for value in (own for own in signature.parameters if isinstance(own, ValueParameter)):
        source = f"&(uint64_t){{(uint64_t){scope.text(value.name)}}}" if is_integer(value.type) else None
        target = f"(char *)block + {offset_of(block, value.name)}"
        lines.append(f"memcpy({target}, {source or scope.addresses[value.name]}, {size_of(value.type)});")
    lines += [
        *("const krn_variant *variant =", *choices, f"    &{built[-1][1]};"),
        "const krn_call call = {",
        f"    &origin, variant, block, sizeof block, (krn_buffer *const[]){braced(operands)},",
        f"    {scope.values(recalled)}, krn_clamped({scope.text(local_bytes)}),",
        "};",
        "KRN_TRY(krn_launch(ctx, &call));",
    ]
    return [f"if (!{scope.test(form.is_empty)}) {{", *indented(lines), "}"]
