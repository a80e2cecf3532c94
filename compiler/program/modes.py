"""Gives each buffer of an `over` block the mode that a user would have declared."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from krn.compiler import pipeline
from krn.compiler.formula import Formula
from krn.compiler.ir import UPDATE_OPERATORS
from krn.compiler.lowering.kernel import lower
from krn.compiler.passes.updates import can_reduce, updates_in
from krn.compiler.program import trees
from krn.compiler.program.facts import Facts
from krn.compiler.program.integers import formula_of, is_formula
from krn.compiler.program.trees import Named
from krn.dsl import tree
from krn.dsl.arithmetic import element_identity
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span
from krn.dsl.traverse import Part, rewrite, rewrite_inside
from krn.dsl.types import I64, Complex, Mode, Scalar

_PLAIN = ("read", "write", "readwrite")


def with_modes(kernel: tree.Kernel, accessors: list[tree.Accessor]) -> tree.Kernel:
    """For those of its parameters. A mode such as `reduce` or `push` stays as it is."""
    uses = _Uses(kernel.body).found
    modes = {own: _mode(own, uses[own], kernel.span) for own in accessors if own.mode in _PLAIN}
    stored = [own for own, mode in modes.items() if own.borders and mode != "read"]
    declared = {
        own: replace(own, mode=mode, borders=() if own in stored else own.borders) for own, mode in modes.items()
    }
    kernel = _redeclared(replace(kernel, body=_with_bordered_loads(kernel, stored)), declared)
    operators = {
        declared[own]: op
        for own in declared
        if len(uses[own]) == 1 and (op := min(uses[own])) in UPDATE_OPERATORS and can_reduce(own.element, op)
    }
    if not operators or not kernel.domain:
        return kernel
    shared = {memory.name for memory in updates_in(pipeline.prepare(lower(kernel)[0]).body)}
    return _with_reductions(kernel, {own: op for own, op in operators.items() if own.name in shared})


def _redeclared(kernel: tree.Kernel, changes: dict[tree.Accessor, tree.Accessor]) -> tree.Kernel:
    parameters, body = trees.substitute((kernel.parameters, kernel.body), dict[Named, Named](changes.items()))
    return replace(kernel, parameters=parameters, body=body)


def _mode(accessor: tree.Accessor, uses: set[str], span: Span) -> Mode:
    if uses == {"atomic"}:
        return "atomic"
    if "atomic" in uses:
        hint = "use `atomic_load` and `atomic_exchange` too, or a second block"
        raise mistake(f"this block uses `{accessor.name}` both with and without atomics", span, hint)
    if not uses:
        return "write" if accessor.mode == "write" else "read"
    return "read" if uses == {"read"} else "write" if uses == {"write"} else "readwrite"


def _update_of(node: tree.Assign) -> tuple[str, tree.Expr] | None:
    """Its operator and its term, if `reduce` takes its form."""
    value = node.value
    if node.op == "sub":
        return "add", tree.Builtin(value.span, value.type, "neg", (value,))
    if node.op in UPDATE_OPERATORS:
        return node.op, value
    if node.reread is not None and isinstance(value, tree.Builtin):
        return value.name, value.operands[1 - node.reread]
    return None


class _Uses:
    """For each accessor: modes, and the operators of its updates. A span's uses are those of its buffer."""

    def __init__(self, block: tree.Block) -> None:
        self.found: dict[Named | None, set[str]] = defaultdict(set)
        rewrite(block, self.visit)

    def visit(self, part: Part) -> Part | None:
        match part:
            case tree.Element():
                self.found[part.accessor].add("read")
                return None
            case tree.LetView():
                self.found[part.accessor] = self.found[trees.root_of(part.view)]
                return None
            case tree.Assign() if update := _update_of(part):
                self.place(part.target, update[0])
                rewrite(update[1], self.visit)
            case tree.Assign():
                self.place(part.target, "readwrite" if part.op else "write")
                rewrite(part.value, self.visit)
            case tree.Atomic():
                self.place(part.target, "atomic")
                rewrite(part.operands, self.visit)
            case tree.Call() | tree.Invoke():
                for parameter, argument in zip(part.function.parameters, part.arguments, strict=True):
                    if isinstance(parameter, tree.Accessor) or parameter.mutable:
                        self.place(argument, parameter.mode if isinstance(parameter, tree.Accessor) else "readwrite")
                    else:
                        rewrite(argument, self.visit)
            case _:
                return None
        return part

    def place(self, place: tree.Expr | tree.View, use: str) -> None:
        self.found[trees.root_of(place)].add(use)
        while isinstance(place, tree.Field | tree.Index):
            rewrite(place.indices if isinstance(place, tree.Index) else (), self.visit)
            place = place.base
        rewrite_inside(place, self.visit)


def _with_reductions(kernel: tree.Kernel, operators: dict[tree.Accessor, str]) -> tree.Kernel:
    reduced = set[Named | None](operators)

    def change(part: Part) -> Part | None:
        if isinstance(part, tree.LetView) and trees.root_of(part.view) in reduced:
            reduced.add(part.accessor)
        elif isinstance(part, tree.Assign) and trees.root_of(part.target) in reduced and (update := _update_of(part)):
            return tree.Contribute(part.span, part.target, update[1])
        return None

    changes = {
        own: replace(own, mode="reduce", reduction=tree.Reduction(op, element_identity(op, own.element)))
        for own, op in operators.items()
        if isinstance(own.element, Scalar | Complex)
    }
    return _redeclared(replace(kernel, body=rewrite(kernel.body, change)), changes)


def _with_bordered_loads(kernel: tree.Kernel, stored: list[tree.Accessor]) -> tree.Block:
    """A store has no border, so those buffers' loads go through a view that has it, unless they are surely inside."""
    views = {own: replace(own, mode="read") for own in stored}

    def with_views(block: tree.Block) -> tree.Block:
        """A row or another name of such a buffer gets a view too."""
        out = list[tree.Statement]()
        for node in block:
            out.append(trees.with_blocks(node, list(map(with_views, trees.blocks_of(node)))))
            match node:
                case tree.LetView(span, own, tree.Whole(_, outer) | tree.Row(_, outer)) if outer in views:
                    views[own] = replace(own, mode="read", borders=views[outer].borders)
                    out.append(tree.LetView(span, views[own], tree.Whole(span, own)))
        return tuple(out)

    def place(node: tree.Expr | tree.View) -> Part:
        if isinstance(node, tree.Field | tree.Index):
            indices = {"indices": rewrite(node.indices, change)} if isinstance(node, tree.Index) else {}
            return replace(node, base=place(node.base), **indices)  # type: ignore[arg-type]
        return rewrite_inside(node, change)

    def change(part: Part) -> Part | None:
        match part:
            case tree.Element() if part.accessor in views and not (
                part.accessor in stored and _is_inside(part, kernel)
            ):
                return replace(part, accessor=views[part.accessor], indices=rewrite(part.indices, change))
            case tree.Assign() | tree.Atomic():
                return replace(rewrite_inside(part, change), target=place(part.target))  # type: ignore[arg-type]
            case tree.Call() | tree.Invoke():
                arguments = [
                    replace(rewrite_inside(given, change), accessor=views[given.accessor])
                    if isinstance(given, tree.Whole | tree.Row)
                    and given.accessor in views
                    and not trees.may_change(own)
                    else place(given)
                    if trees.may_change(own)
                    else rewrite(given, change)
                    for own, given in zip(part.function.parameters, part.arguments, strict=True)
                ]
                return replace(part, arguments=tuple(arguments))  # type: ignore[arg-type]
        return None

    if not views:
        return kernel.body
    lets = [tree.LetView(own.span, view, tree.Whole(own.span, own)) for own, view in views.items()]
    return (*lets, *rewrite(with_views(kernel.body), change))


def _is_inside(element: tree.Element, kernel: tree.Kernel) -> bool:
    def formula(node: tree.Expr) -> Formula:
        return formula_of(node, lambda variable: str(id(variable)))

    if not all(map(is_formula, element.indices)):
        return False
    facts = Facts({str(id(symbol)): (0, I64.highest) for symbol in kernel.symbols})
    for axis in kernel.domain:
        facts = facts.in_loop(str(id(axis.variable)), formula(axis.begin), formula(axis.end), 1)
    pairs = (
        (formula(index), formula(dim))
        for index, dim in zip(element.indices, element.accessor.dims, strict=False)
        if dim
    )
    return all(facts.simplified(("and", ("ge", index, 0), ("lt", index, dim))) == 1 for index, dim in pairs)
