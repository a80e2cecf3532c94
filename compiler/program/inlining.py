"""Inlines the programs that a program launches, and gives a name to each value that a launch or a buffer must keep.

In the result:

- Each launch is of a kernel, and gives all its symbols. Its values are constants or immutable variables.
- Dimensions, subscripts and symbols are stable formulas, and a subscript has its begin.
- A variable that a launch or an `over` block may change has become a cell.
- A `return` is in no loop that could be one kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from krn.compiler.program import trees
from krn.compiler.program.integers import as_formula, is_stable, named
from krn.compiler.program.names import Names
from krn.compiler.program.returns import with_returns_hoisted, without_returns
from krn.compiler.program.trees import Named, name_of, number, operation
from krn.dsl import tree
from krn.dsl.checker.conversions import cast_node
from krn.dsl.checker.symbols import equations
from krn.dsl.errors import CompileError
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span
from krn.dsl.traverse import Part, Tree, rewrite, walk
from krn.dsl.types import I64, RANGE


def inline(program: tree.Program) -> tuple[tree.Block, Names]:
    values = {own for own in program.parameters if isinstance(own, tree.Variable)}
    names = Names(set(program.symbols), values)
    frame = _Frame(program, names)
    frame.copies.update({own: own for own in (*program.parameters, *program.symbols)})
    return with_returns_hoisted(frame.block(program.body)), names


class _Frame:
    """One copy of a program's body."""

    def __init__(self, program: tree.Program, names: Names) -> None:
        self.program, self.names = program, names
        names.programs[program] = None
        self.copies: dict[Named, Named] = {}
        self.spans: dict[tree.Accessor, tree.Slice] = {}
        for variable in _in_memory(program.body):
            self.copies[variable] = names.cell(variable)

    def copy(self, root: Tree) -> Tree:
        return rewrite(root, self._change)

    def _change(self, part: Part) -> Part | None:
        match part:
            case tree.Name() if isinstance(cell := self.copies.get(part.variable), tree.Accessor):
                return tree.Element(part.span, part.type, cell, ())
            case tree.Let() if isinstance(cell := self.copies.get(part.variable), tree.Accessor):
                return trees.initialisation(cell, self.copy(trees.initial_value(part)), part.span)
            case tree.Length(view=tree.Whole(accessor=accessor)):
                if (view := self.spans.get(self.copy(accessor))) and isinstance(view.bounds, tree.Construct):
                    return operation("sub", view.bounds.parts[1][1], view.bounds.parts[0][1])
                return self.copy(accessor).dims[part.axis]
            case tree.Variable():
                return self.copies.setdefault(part, replace(part))
            case tree.Accessor():
                return self.copies.get(part) or self.copies.setdefault(part, replace(part, dims=self.copy(part.dims)))
        return None

    def block(self, block: tree.Block, in_kernel: bool = False) -> tree.Block:
        out: list[tree.Statement] = []
        for statement in block:
            self.statement(statement, out, in_kernel)
            if out and isinstance(out[-1], tree.Jump):
                break
        return tuple(out)

    def statement(self, node: tree.Statement, out: list[tree.Statement], in_kernel: bool) -> None:
        match node:
            case tree.LetView(_, accessor, tree.Whole(_, base)):
                self.copies[accessor] = self.copy(base)
            case tree.LetView(span, accessor, tree.Slice(base=tree.Whole() | tree.Slice()) as view) if not in_kernel:
                out.append(self.span(self.copy(accessor), self.copy(view), span, out))
            case tree.LetView():
                out.append(copied := self.copy(node))
                self.names.bases[copied.accessor] = _accessor(trees.root_of(copied.view))
            case tree.If():
                out += self.branch(node, in_kernel)
            case tree.For():
                out.append(tree.For(node.span, self.copy(node.range), self.block(node.body, in_kernel)))
            case tree.While():
                out.append(tree.While(node.span, self.copy(node.condition), self.block(node.body, in_kernel)))
            case tree.Buffer(span, accessor):
                dims = tuple(_stable(self.copy(dim), f"{accessor.name}_length", out) for dim in accessor.dims if dim)
                self.copies[accessor] = accessor = replace(accessor, dims=dims)
                out.append(tree.Buffer(span, accessor))
            case tree.Over():
                domain = formula_domain(self.copy(node.domain), out)
                out.append(replace(node, domain=domain, body=self.block(node.body, in_kernel=True)))
            case tree.Launch():
                self.launch(node, out)
            case _:
                out.append(self.copy(node))

    def branch(self, node: tree.If, in_kernel: bool) -> tree.Block:
        """Without the arms that a constant rules out, since their launches need not fit."""
        arms, otherwise = [], node.otherwise
        for condition, body in node.arms:
            if not isinstance(condition, tree.Constant):
                arms.append((self.copy(condition), self.block(body, in_kernel)))
            elif condition.value:
                otherwise = body
                break
        rest = self.block(otherwise, in_kernel)
        return (tree.If(node.span, tuple(arms), rest),) if arms else rest

    def span(self, accessor: tree.Accessor, view: tree.Slice, span: Span, out: list[tree.Statement]) -> tree.LetView:
        """With stable bounds, so that each kernel that uses it can slice it again."""
        base = view.base
        if isinstance(base, tree.Slice):
            out.append(inner := self.span(replace(accessor), base, span, out))
            base = tree.Whole(base.span, inner.accessor)
        leading = tuple(_stable(cast_node(own, I64), "index", out) for own in view.leading)
        bounds = view.bounds
        if isinstance(bounds, tree.Construct):
            ends = dict(bounds.parts)
        else:
            bounds = named(bounds, accessor.name, out)
            ends = {name: tree.Field(bounds.span, I64, bounds, name) for name, _ in RANGE.fields}
        parts = tuple((name, _stable(ends[name], name, out)) for name, _ in RANGE.fields)
        self.spans[accessor] = tree.Slice(view.span, base, leading, tree.Construct(bounds.span, RANGE, parts))
        self.names.bases[accessor] = _accessor(trees.root_of(base))
        return tree.LetView(span, accessor, self.spans[accessor])

    def region(self, node: tree.Region, out: list[tree.Statement]) -> tree.Region:
        base = self.unspanned(_accessor(self.copy(node.base)), out)
        if not any(own.begin for own in node.subscripts):
            return tree.Region(node.span, base, shape=tuple(_stable(self.copy(n), "length", out) for n in node.shape))
        subscripts = []
        for own, dim in zip(self.copy(node.subscripts), base.dims, strict=True):
            ends = (own.begin, own.end) if own.begin else (number(0, own.span), dim)
            subscripts.append(tree.Subscript(own.span, *(end and _stable(end, "index", out) for end in ends)))
        return tree.Region(node.span, base, tuple(subscripts))

    def unspanned(self, accessor: tree.Accessor, out: list[tree.Statement]) -> tree.Accessor:
        """An alias in place of a span."""
        if accessor.dims != (None,) or accessor.mode == "push":
            return accessor
        if not (view := self.spans.get(accessor)):
            raise stray_span(accessor)
        assert isinstance(view.bounds, tree.Construct)
        subscripts = [tree.Subscript(own.span, own) for own in view.leading]
        subscripts.append(tree.Subscript(view.span, *(end for _, end in view.bounds.parts)))
        region = tree.Region(view.span, self.unspanned(_accessor(trees.root_of(view.base)), out), tuple(subscripts))
        return self.alias(replace(accessor, dims=dims_of(region)), region, self.program.name, out)

    def alias(
        self,
        accessor: tree.Accessor,
        region: tree.Region,
        callee: str,
        out: list[tree.Statement],
        apart: tuple[tree.Accessor, ...] = (),
    ) -> tree.Accessor:
        self.names.bases[accessor] = _accessor(region.base)
        if self.is_slice(region):
            self.names.slices.add(accessor)
        out.append(tree.Alias(region.span, accessor, region, callee, apart))
        return accessor

    def is_slice(self, region: tree.Region) -> bool:
        return bool(region.subscripts) or region.base in self.names.slices

    def launch(self, node: tree.Launch, out: list[tree.Statement]) -> None:
        callee, arguments = node.callee, list[tree.Expr | tree.Region]()
        for parameter, argument in zip(callee.parameters, node.arguments, strict=True):
            if isinstance(argument, tree.Region):
                arguments.append(self.region(argument, out))
            else:
                value = self.copy(argument)
                is_fixed = isinstance(value, tree.Constant) or (
                    isinstance(value, tree.Name) and not value.variable.mutable
                )
                arguments.append(value if is_fixed else named(value, parameter.name, out))
        lengths: dict[tree.Variable, tree.Expr | None] = {}
        for parameter, argument in zip(callee.parameters, arguments, strict=True):
            if isinstance(parameter, tree.Accessor) and isinstance(argument, tree.Region):
                for dim, length in zip(parameter.dims, dims_of(argument), strict=True):
                    if isinstance(dim, tree.Name):
                        lengths.setdefault(dim.variable, length)
        for symbol, given in zip(callee.symbols, node.symbols, strict=True):
            if given:
                lengths[symbol] = _stable(self.copy(given), symbol.name, out)
        passed = dict(zip(callee.parameters, arguments, strict=True))
        for equation in equations(callee.parameters, set(callee.symbols) - set(lengths)):
            region = passed[equation.accessor]
            length = dims_of(region)[equation.axis] if isinstance(region, tree.Region) else None
            assert length
            known = {own: value for own, value in (*passed.items(), *lengths.items()) if isinstance(value, tree.Expr)}
            solution = trees.substitute(equation.solution(length), known)
            lengths[equation.symbol] = _stable(solution, equation.symbol.name, out)
        launch = tree.Launch(node.span, callee, tuple(arguments), tuple(lengths[own] for own in callee.symbols))
        if isinstance(callee, tree.Program):
            _Frame(callee, self.names).call(launch, out)
        else:
            out.append(launch)

    def call(self, launch: tree.Launch, out: list[tree.Statement]) -> None:
        """A slice has no memory of its own, so one that is swapped or reshaped is copied in, and back at the end."""
        program, after = self.program, list[tree.Statement]()
        given = dict(zip((*program.parameters, *program.symbols), (*launch.arguments, *launch.symbols), strict=True))
        for variable, value in given.items():
            if isinstance(variable, tree.Variable):
                assert isinstance(value, tree.Expr)
                out.append(let := tree.Let(launch.span, self.copy(variable), value))
                (self.names.symbols if variable in program.symbols else self.names.parameters).add(let.variable)
        regions = {own: region for own, region in given.items() if isinstance(region, tree.Region)}
        copied = [own for own, region in regions.items() if self.is_slice(region) and _is_moved(program, own)]
        aliases: dict[Named, tree.Accessor] = {}
        for parameter, region in regions.items():
            apart = tuple(alias for own, alias in aliases.items() if own in copied or parameter in copied)
            aliases[parameter] = self.alias(_accessor(self.copy(parameter)), region, program.name, out, apart)
        for parameter in copied:
            self.copies[parameter] = temporary = replace(aliases[parameter], mode="readwrite")
            out.append(tree.Buffer(launch.span, temporary))
            out += [_copying(program, aliases[parameter], temporary)] * (aliases[parameter].mode != "write")
            after += [_copying(program, temporary, aliases[parameter])] * (aliases[parameter].mode != "read")
        out += *without_returns(self.block(program.body), program.span), *after


def _accessor(name: Named | None) -> tree.Accessor:
    assert isinstance(name, tree.Accessor)
    return name


def stray_span(accessor: tree.Accessor) -> CompileError:
    message = f"the slots of `{accessor.name}` can be used only up to the next launch, fold or `assert`"
    return mistake(message, accessor.span, "fill them where they are allocated")


def _stable(node: tree.Expr, name: str, out: list[tree.Statement]) -> tree.Expr:
    return node if is_stable(node) else named(node, name, out)


def formula_domain(domain: tuple[tree.Range, ...], out: list[tree.Statement]) -> tuple[tree.Range, ...]:
    axes = [axis.variable for axis in domain]
    return tuple(
        tree.Range(axis.variable, as_formula(axis.begin, "begin", out, axes), as_formula(axis.end, "end", out, axes))
        for axis in domain
    )


def dims_of(region: tree.Region) -> tuple[tree.Expr | None, ...]:
    if not region.subscripts:
        return region.shape or _accessor(region.base).dims
    return tuple(operation("sub", own.end, own.begin) for own in region.subscripts if own.begin and own.end)


def _in_memory(block: tree.Block) -> Iterator[tree.Variable]:
    found: dict[Named, None] = {}
    for statement in trees.statements_in(block):
        if isinstance(statement, tree.Over):
            changed = trees.changed_in(statement)
            found |= dict.fromkeys(name for name in trees.free_names(statement) if name in changed)
        elif isinstance(statement, tree.Launch):
            found |= dict.fromkeys(own.base for own in statement.arguments if isinstance(own, tree.Region))
    return (name for name in found if isinstance(name, tree.Variable))


def _is_moved(program: tree.Program, parameter: Named) -> bool:
    """Swapped or reshaped, by the program itself. One that it launches makes its own copies."""
    names = {parameter}
    for part in walk(program.body):
        if isinstance(part, tree.LetView) and trees.root_of(part.view) in names:
            names.add(part.accessor)
        elif (isinstance(part, tree.Swap) and names & {part.first, part.second}) or (
            isinstance(part, tree.Region) and part.shape and part.base in names
        ):
            return True
    return False


def _copying(program: tree.Program, source: tree.Accessor, target: tree.Accessor) -> tree.Statement:
    span = target.span
    domain = tuple(
        tree.Range(tree.Variable(span, name, I64), number(0, span), dim)
        for name, dim in zip("ijklmn", target.dims, strict=False)
        if dim
    )
    indices = tuple(name_of(axis.variable) for axis in domain)
    place, value = (tree.Element(span, own.element, own, indices) for own in (target, source))
    store = tree.Assign(span, place, value)
    return tree.Over(span, program.name, domain, None, (store,)) if domain else store
