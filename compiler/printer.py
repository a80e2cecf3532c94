"""The IR as text, for reading between passes and for tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from krn.compiler import ir

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "and": "&", "or": "|", "xor": "^", "shl": "<<",
    "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip


def show(node: ir.Kernel | ir.Block | ir.Expr) -> str:
    printer = _Printer()
    if isinstance(node, ir.Kernel):
        return "\n".join(printer.kernel(node))
    return "\n".join(printer.block(node, "")) if isinstance(node, tuple) else printer.expr(node)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[ir.Var | ir.Label | ir.Memory, str] = {}
        self.uses: Counter[str] = Counter()

    def name(self, node: ir.Var | ir.Label | ir.Memory) -> str:
        if node not in self.names:
            self.names[node] = node.name + (f"'{self.uses[node.name]}" if self.uses[node.name] else "")
            self.uses[node.name] += 1
        return self.names[node]

    def expr(self, expr: ir.Expr, nested: bool = False) -> str:
        match expr:
            case ir.Var():
                return self.name(expr)
            case ir.Const():
                return str(expr.value).lower()
            case ir.Op(name, (a, b)) if name in _INFIX:
                text = f"{self.expr(a, True)} {_INFIX[name]} {self.expr(b, True)}"
                return f"({text})" if nested else text
            case ir.Op():
                name = {"cast": f"{expr.type}", "bitcast": f"bitcast<{expr.type}>"}.get(expr.name, expr.name)
                return f"{name}({self.listed(expr.args)})"

    def listed(self, exprs: tuple[ir.Expr, ...]) -> str:
        return ", ".join(map(self.expr, exprs))

    def place(self, place: ir.Place) -> str:
        path = "".join(f".{step}" if isinstance(step, str) else f"[{self.expr(step)}]" for step in place.path)
        when = "" if place.when == ir.TRUE else f" when {self.expr(place.when)}"
        return f"{self.name(place.memory)}[{self.listed(place.indices)}]{path}{when}"

    def define(self, var: ir.Var) -> str:
        return f"{'var' if var.mutable else 'let'} {self.name(var)}: {var.type} ="

    def box(self, box: tuple[tuple[ir.Expr, ir.Expr] | None, ...]) -> str:
        return ", ".join("..".join(map(self.expr, bounds)) if bounds else ".." for bounds in box)

    def kernel(self, kernel: ir.Kernel) -> Iterator[str]:
        axes = ", ".join(f"{self.name(a.var)} in {self.expr(a.begin)}..{self.expr(a.end)}" for a in kernel.axes)
        yield f"kernel {kernel.name} over ({axes})" + (f" group {kernel.group}" if kernel.group else "")
        yield from self.block(kernel.body, "  ")
        if pipeline := kernel.pipeline:
            for stage in pipeline.all_stages:
                yield f"  stage {stage.name} in {self.box(stage.box)}"
                yield from self.block(stage.body, "    ")
                yield f"  or in {self.box(stage.interior)}"
                yield from self.block(stage.interior_body, "    ")
                for visit in stage.visits:
                    yield f"  then for {self.name(visit.key)} in {visit.listing.name}"
                    yield from self.block(visit.body, "    ")
            yield from (f"  carry {self.name(carry.field)} = {self.name(carry.next)}" for carry in pipeline.carries)
        for accumulator in kernel.accumulators:
            yield f"merge ({self.listed(accumulator.others)}) into ({self.listed(accumulator.totals)})"
            yield from self.block(accumulator.merge, "  ")

    def block(self, block: ir.Block, indent: str) -> Iterator[str]:
        for statement in block:
            yield indent + self.heading(statement)
            if isinstance(statement, ir.For | ir.Loop | ir.Scope):
                yield from self.block(statement.body, indent + "  ")
            elif isinstance(statement, ir.If):
                yield from self.block(statement.then, indent + "  ")
                if statement.otherwise:
                    yield indent + "else"
                    yield from self.block(statement.otherwise, indent + "  ")

    def heading(self, statement: ir.Statement) -> str:
        match statement:
            case ir.Let(var, value):
                return f"{self.define(var)} {self.expr(value)}"
            case ir.Assign(var, value):
                return f"{self.name(var)} = {self.expr(value)}"
            case ir.Allocate(memory):
                return f"private {self.name(memory)}: {memory.element}[{self.listed(memory.extents)}]"
            case ir.Load(var, place):
                return f"{self.define(var)} {self.place(place)}"
            case ir.Store(place, value):
                return f"{self.place(place)} = {self.expr(value)}"
            case ir.Atomic(var, op, place, operands):
                return f"{self.define(var)} atomic_{op}({self.place(place)}; {self.listed(operands)})"
            case ir.Reduce(op, place, value):
                return f"reduce_{op}({self.place(place)}; {self.expr(value)})"
            case ir.If():
                return f"if{' rarely' * statement.rare} {self.expr(statement.condition)}"
            case ir.For(var, begin, end, _, fold):
                note = f" {fold.kind} fold of {self.listed(fold.totals)}" if fold else ""
                if fold and fold.order != ir.Order():
                    note += f" in {fold.order.lanes} lanes" * (fold.order.lanes > 1)
                    note += f" of {fold.order.adjacent} terms" * (fold.order.adjacent > 1)
                    note += f" by runs of {fold.order.runs[0]}" if fold.order.runs else ""
                    note += f" in blocks of {fold.order.block.terms}" if fold.order.block else ""
                return f"for {self.name(var)} in {self.expr(begin)}..{self.expr(end)}{note}"
            case ir.Loop():
                return "loop"
            case ir.Scope() | ir.Exit():
                return f"{type(statement).__name__.lower()} {self.name(statement.label)}"
            case ir.Barrier():
                return "barrier"
            case ir.Collective(var, op, value):
                return f"{self.define(var)} group_{op}({self.expr(value)})"
            case ir.Require(var, site, condition):
                return f"{self.define(var)} require#{site}({self.expr(condition)})"
            case ir.Line(span):
                return f"// line {span.line}"
