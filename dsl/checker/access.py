"""What each mode of accessor allows, and indexing one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from krn.dsl import tree
from krn.dsl.checker.conversions import integer
from krn.dsl.checker.operators import SYMBOLS
from krn.dsl.checker.scope import Body
from krn.dsl.checker.untyped import Operand, Untyped, describe, shaped
from krn.dsl.errors import CompileError
from krn.dsl.mistakes import counted, mistake
from krn.dsl.source import Span
from krn.dsl.types import Id

_LOADS = ("read", "readwrite", "local")
_STORES = ("write", "readwrite", "local")
# For a function's parameter of each mode, the modes that its argument may have.
PASSES_AS = {
    "read": _LOADS,
    "write": _STORES,
    "readwrite": ("readwrite", "local"),
    "atomic": ("atomic", "local"),
    "reduce": ("reduce",),
    "push": ("push",),
}


def root_of(place: Operand) -> Operand:
    while isinstance(place, tree.Field | tree.Index):
        place = place.base
    return place


def is_shared(root: Operand, body: Body) -> bool:
    """Whether it is in a program's `var` or `readwrite` buffer, whose mode in an `over` block is inferred."""
    if isinstance(root, tree.Name):
        return body.is_over_block and root.variable.mutable and root.variable in body.launch_values
    return body.is_over_block and isinstance(root, tree.Element) and root.accessor.mode == "readwrite"


def mode_of(accessor: tree.Accessor) -> str:
    if accessor.reduction is None:
        return accessor.mode
    op = accessor.reduction.op
    return f"reduce({SYMBOLS.get(op, op) if isinstance(op, str) else op.name})"


def against_mode(action: str, accessor: tree.Accessor, span: Span) -> CompileError:
    use = accessor.name + ("[j]" if accessor.dims else "")
    hint = "declare it `readwrite`"
    if accessor.mode == "atomic":
        hint = f"use `atomic_load({use})`, `atomic_exchange({use}, v)` or another atomic"
    elif accessor.mode == "push":
        hint = f"use `{accessor.name}.push(v)` or `{accessor.name}.alloc(n)`"
    elif accessor.reduction:
        op = accessor.reduction.op
        name = op if isinstance(op, str) else op.name
        symbol = SYMBOLS.get(name, name) if isinstance(op, str) else name
        update = f"{use} {symbol}= v" if symbol in "+*&|^" else f"{use} = {name}({use}, v)"
        hint = f"its only use is `{update};`"
    return mistake(f"cannot {action} `{accessor.name}`, whose mode is `{mode_of(accessor)}`", span, hint)


def require_load(value: Operand) -> None:
    root = root_of(value)
    if isinstance(root, tree.Element) and root.accessor.mode not in _LOADS:
        raise against_mode("read", root.accessor, root.span)


def require_store(place: Operand, action: str = "assign to") -> None:
    root = root_of(place)
    if isinstance(root, tree.Element):
        if root.accessor.mode not in _STORES:
            raise against_mode("write to", root.accessor, root.span)
    elif not isinstance(root, tree.Name) or not root.variable.mutable:
        text = root.span.text
        if text.isidentifier():
            hint = "only a `var` or an `inout` parameter can change"
            raise mistake(f"cannot {action} `{text}`, which is not mutable", root.span, hint)
        raise mistake(f"cannot {action} this expression", place.span, "it is no variable, element or field")


def accessor_of(view: tree.View) -> tree.Accessor:
    """The accessor that a view comes from, with the axes and the mode of the view."""
    match view:
        case tree.Whole(_, accessor):
            return accessor
        case tree.Row(_, accessor, indices):
            skipped = len(indices)
            return replace(accessor, dims=accessor.dims[skipped:], by=accessor.by[skipped:], borders=(), window=None)
        case tree.Slice(_, base, _, _):
            return replace(accessor_of(base), dims=(None,), by=(None,), borders=(), window=None)
        case tree.Alloc(span, stack, _):
            return tree.Accessor(span, stack.name, "readwrite", stack.element, (None,), (None,))


def named(view: tree.View, name: str, span: Span) -> tree.Accessor:
    return replace(accessor_of(view), span=span, name=name, borders=(), window=None)


def index_for(accessor: tree.Accessor, axis: int, index: Operand) -> tree.Expr:
    wanted = accessor.by[axis]
    given = None if isinstance(index, Untyped) else index.type
    if wanted and not isinstance(index, Untyped) and given == wanted:
        return index
    if wanted:
        hint = "" if isinstance(given, Id) else f"convert it with `{wanted}(...)`"
        raise mistake(f"`{accessor.name}` is indexed by {wanted}, not by {describe(index)}", index.span, hint)
    if isinstance(given, Id):
        hint = f"declare the axis with `by {given}`, or convert the id with `i64(...)`"
        raise mistake(f"{given} indexes only its own axis, which `{accessor.name}` lacks", index.span, hint)
    return integer(index, "an index")


def constant_dims(dims: Sequence[tree.Expr | None]) -> tuple[int, ...] | None:
    sizes = [dim.value for dim in dims if isinstance(dim, tree.Constant) and isinstance(dim.value, int)]
    return tuple(sizes) if len(sizes) == len(dims) and all(sizes) else None


def element(accessor: tree.Accessor, indices: Sequence[Operand], span: Span) -> tree.Element:
    if accessor.mode == "push":
        raise against_mode("index", accessor, span)
    rest = constant_dims(accessor.dims[len(indices) :])
    if len(indices) > len(accessor.dims) or rest is None:
        raise wrong_index_count(accessor, len(indices), span)
    typed = [index_for(accessor, axis, index) for axis, index in enumerate(indices)]
    return tree.Element(span, shaped(accessor.element, rest, span), accessor, tuple(typed))


def element_or_row(accessor: tree.Accessor, indices: Sequence[Operand], span: Span) -> tree.Element | tree.Row:
    """A row of constant length is a fixed array."""
    if accessor.mode == "push" or constant_dims(accessor.dims[len(indices) :]) is not None:
        return element(accessor, indices, span)
    return tree.Row(span, accessor, tuple(index_for(accessor, axis, index) for axis, index in enumerate(indices)))


def as_view(meaning: object) -> tree.View | None:
    """A row that could be a fixed array can be a view too."""
    if isinstance(meaning, tree.Element) and 0 < len(meaning.indices) < len(meaning.accessor.dims):
        return tree.Row(meaning.span, meaning.accessor, meaning.indices)
    return meaning if isinstance(meaning, tree.View) else None


def wrong_index_count(accessor: tree.Accessor, given: int, span: Span) -> CompileError:
    axes = len(accessor.dims)
    use = f"{accessor.name}[{', '.join('ijklmn'[:axes])}]" if axes else accessor.name
    message = (
        f"`{accessor.name}` has {counted(axes, 'axis', 'axes')}, but is given {counted(given, 'index', 'indices')}"
    )
    return mistake(message, span, f"use it as `{use}`")
