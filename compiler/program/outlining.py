"""Turns each `over` block into a kernel and its launch, and has a callee load the arguments that lie in cells.

The result is a program of launches whose arguments and control flow the host knows.
"""

from __future__ import annotations

from dataclasses import fields, replace

from krn.compiler.program import trees
from krn.compiler.program.inlining import stray_span
from krn.compiler.program.integers import is_stable
from krn.compiler.program.modes import with_modes
from krn.compiler.program.names import Names
from krn.compiler.program.trees import Named, integer_value, name_of
from krn.dsl import tree
from krn.dsl.mistakes import mistake
from krn.dsl.traverse import Part, uses, walk
from krn.dsl.types import I64, Array

_MAX_DEFINITION_PARTS = 32


def outline(block: tree.Block, names: Names, device: set[tree.Variable]) -> tree.Block:
    return _Outliner(block, names, device).block(block, in_loop=False)


class _Outliner:
    def __init__(self, block: tree.Block, names: Names, device: set[tree.Variable]) -> None:
        self.names, self.device = names, device
        stages = [own for own in trees.statements_in(block) if isinstance(own, tree.Over | tree.Launch | tree.Fetch)]
        shared = dict.fromkeys(name for stage in stages for name in trees.free_names(stage))
        self.cells = {own: names.cell(own) for own in shared if isinstance(own, tree.Variable) and own in device}
        self.definitions: dict[Named, tree.Expr] = {}  # of the `let`s that kernels see through
        self.kernels: dict[object, tree.Kernel] = {}

    def block(self, block: tree.Block, in_loop: bool) -> tree.Block:
        out: list[tree.Statement] = []
        for node in block:
            match node:
                case tree.Over() if (fills := self.as_fills(node)) and (len(fills) == 1 or not in_loop):
                    out += fills
                case tree.Over():
                    kernel = tree.Kernel(node.span, node.name, (), (), node.domain, node.group, ())
                    out.append(self.closed(tree.Launch(node.span, kernel, (), ()), node.body))
                case tree.Launch():
                    out.append(self.launch(node))
                case tree.Fetch(cell=tree.Variable() as variable):
                    out.append(replace(node, cell=self.cells[variable]))
                case tree.Let():
                    self.define(node)
                    out.append(node)
                case _:
                    repeats = in_loop or not isinstance(node, tree.If)
                    out.append(trees.with_blocks(node, [self.block(own, repeats) for own in trees.blocks_of(node)]))
        return tuple(out)

    def define(self, node: tree.Let) -> None:
        """With `N / 2` in place of `n`, what a kernel does to buffers of both lengths can be proved once for all."""
        variable, names = node.variable, self.names
        if node.value and not variable.mutable and variable not in names.symbols and variable not in names.parameters:
            parts = list(walk(value := trees.substitute(node.value, self.definitions)))
            if len(parts) <= _MAX_DEFINITION_PARTS and is_stable(value) and all(map(_is_quasi_affine, parts)):
                self.definitions[variable] = value

    def as_fills(self, node: tree.Over) -> list[tree.Fill]:
        """If it only sets cells to constants."""
        fills = []
        for own in () if node.domain else node.body:
            match own:
                case tree.Let(_, variable) | tree.Assign(_, tree.Name(variable=variable), _, None):
                    cell = self.cells.get(variable)
                case tree.Assign(_, tree.Element(_, _, cell, ()), _, None):
                    pass
                case _:
                    return []
            value = trees.initial_value(own) if isinstance(own, tree.Let) else own.value
            if not cell or cell not in self.names.cells or cell.dims or not isinstance(value, tree.Constant):
                return []
            fills.append(tree.Fill(own.span, cell, value))
        return fills

    def launch(self, node: tree.Launch) -> tree.Launch:
        kernel, kept, lets = node.callee, dict[Named, tree.Expr | tree.Region](), list[tree.Let]()
        assert isinstance(kernel, tree.Kernel)
        for parameter, argument in zip(kernel.parameters, node.arguments, strict=True):
            if (
                isinstance(parameter, tree.Variable)
                and isinstance(argument, tree.Name)
                and argument.variable in self.device
            ):
                lets.append(tree.Let(parameter.span, parameter, argument))
            else:
                kept[parameter] = argument
        windows = [own.window for own in kernel.parameters if isinstance(own, tree.Accessor)]
        for let in lets:
            if uses(windows, {let.variable}):
                message = f"a window of `{kernel.name}` uses `{let.variable.name}`, so that cannot be computed here"
                raise mistake(message, node.span, "pass a parameter or a constant, or make it an integer")
        if not lets:
            return node
        rest = tree.Launch(node.span, replace(kernel, parameters=tuple(kept)), tuple(kept.values()), node.symbols)
        return self.closed(rest, (*node.prologue, *lets))

    def with_cells(self, block: tree.Block) -> tree.Block:
        """A variable is loaded before the statements, and stored after them. An array stays in its cell."""
        cells = {own: self.cells[own] for own in trees.variables_in(block) if own in self.cells}
        arrays = {own: cells.pop(own) for own in list(cells) if isinstance(own.type, Array)}
        body, seen = list[tree.Statement](), set[Named]()
        for node in trees.substitute(block, dict[Named, Named](arrays.items())):
            if isinstance(node, tree.Assign) and isinstance(node.target, tree.Name) and not node.op:
                seen.update(trees.names_in(node.value))
                if node.target.variable in cells and node.target.variable not in seen:
                    node = tree.Let(node.span, node.target.variable, node.value)
            seen.update(trees.names_in(node))
            body.append(node)
        defined, changed = trees.defined_in(body), trees.changed_in(body)
        places = {own: trees.contents(cell, own.type) for own, cell in cells.items()}
        loads = (tree.Let(own.span, own, place) for own, place in places.items() if own not in defined)
        stores = (
            tree.Assign(own.span, place, name_of(own)) for own, place in places.items() if own in defined | changed
        )
        return (*loads, *body, *stores)

    def closed(self, launch: tree.Launch, first: tree.Block) -> tree.Launch:
        """The kernel starts with these statements, and gains a parameter for each name that they or its domain use."""
        kernel = launch.callee
        assert isinstance(kernel, tree.Kernel)
        domain, first = trees.substitute((kernel.domain, self.with_cells(first)), self.definitions)
        own = {*kernel.parameters, *kernel.symbols}
        accessors = [name for name in trees.free_names(first) if isinstance(name, tree.Accessor)]
        for accessor in accessors:
            if accessor.dims == (None,) and accessor.mode != "push":
                raise stray_span(accessor)
        dims = {accessor: trees.substitute(accessor.dims, self.definitions) for accessor in accessors}
        used = trees.free_names((list(dims.values()), domain, first))
        variables = [name for name in used if isinstance(name, tree.Variable) and name not in own]
        taken = {name.name for name in own} | {axis.variable.name for axis in domain}
        copies: dict[Named, Named] = {}
        captured: list[Named] = [*variables, *accessors]
        for name in captured:
            taken.add(text := trees.unused_name(name.name, taken))
            if isinstance(name, tree.Variable):
                copies[name] = replace(name, name=text, mutable=False)
            else:
                copies[name] = replace(name, name=text, dims=trees.substitute(dims[name], copies))
        symbols = [variable for variable in variables if variable in self.names.symbols]
        values = [variable for variable in variables if variable not in self.names.symbols]
        domain, first, added, new_symbols = trees.substitute(
            (domain, first, tuple[Named, ...]([*accessors, *values]), tuple(symbols)), copies
        )
        kernel = replace(
            kernel, parameters=kernel.parameters + added, symbols=kernel.symbols + new_symbols, domain=domain
        )
        key = id(kernel.body) if kernel.body else None, _shape_of(replace(kernel, body=first), {})
        if key not in self.kernels:
            inferred = [name for name in added if isinstance(name, tree.Accessor)]
            self.kernels[key] = with_modes(replace(kernel, body=first + kernel.body), inferred)
        arguments: tuple[tree.Expr | tree.Region, ...]
        arguments = *(tree.Region(launch.span, name) for name in accessors), *map(name_of, values)
        return tree.Launch(
            launch.span, self.kernels[key], launch.arguments + arguments, (*launch.symbols, *map(name_of, symbols))
        )


def _is_quasi_affine(part: Part) -> bool:
    if isinstance(part, tree.Chain):
        is_scaled = isinstance(part.first, tree.Constant) and len(part.links) == 1 and part.links[0].op == "mul"
        return is_scaled or all(
            link.op in ("add", "sub") or (link.op in ("mul", "div") and (integer_value(link.operand) or 0) > 0)
            for link in part.links
        )
    return isinstance(part, tree.Constant | tree.Name | tree.Variable | tree.Link) and part.type == I64


def _shape_of(node: object, numbers: dict[object, int]) -> object:
    """Equal for copies of one piece of source, whose variables and accessors differ only in identity."""
    if isinstance(node, tuple):
        return tuple([_shape_of(item, numbers) for item in node])
    if isinstance(node, Named):
        if node in numbers:
            return numbers[node]
        numbers[node] = len(numbers)
    if isinstance(node, tree.Node | tree.Range | tree.Reduction) and not isinstance(node, tree.Function):
        return type(node), *[_shape_of(getattr(node, own.name), numbers) for own in fields(node)]
    return repr(node) if isinstance(node, float) else node
