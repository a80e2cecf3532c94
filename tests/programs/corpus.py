"""Reads the expectations that each program of the corpus has in its comments.

// run: gather(src=[5, 6], at=[1, 0])     a launch; outputs may be left out, and a stack is given as its capacity
// check: full                            the level, if not `bounds`
// want: out=[6, 5]                       contents afterwards, to the bit; a stack's in sorted order
// near: out=[6.0, 5.0]                   or within rounding errors
// fault: kind="assert", at="assert(x"    fields of the `KernelFault`, and the text at its position
// prints: 1 2                            a line of output
let x = y;  // error: unknown name        a diagnostic on this line, whose message or hint holds the text
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from fuzz import values
from fuzz.interpreter import evaluate

from krn.dsl import tree
from krn.dsl.checker.symbols import equations
from krn.dsl.layout import dtype_of
from krn.dsl.loading import read_source
from krn.dsl.module import check_source
from krn.dsl.types import I64, NUMERICS

FOLDER = Path(__file__).parent
PROGRAMS = sorted(FOLDER.glob("*/*.krn"))


@dataclass
class Run:
    path: Path
    line: int
    kernel: str
    given: dict
    check: str = "bounds"
    want: dict = field(default_factory=dict)
    near: dict = field(default_factory=dict)
    fault: dict = field(default_factory=dict)
    prints: list = field(default_factory=list)

    def __str__(self):
        return f"{self.path.relative_to(FOLDER)}:{self.line}:{self.kernel}"

    def prepared(self):
        """The typed kernel, its types and constants, and all its other arguments."""
        module = check_source(read_source(self.path), self.path.parent)
        header = module.kernels[self.kernel]
        types = {name: self.given[name] for name in header.type_parameters}
        given = header.defaults | self.given
        constants = {each.name: given[each.name] for each in header.parameters if each.kind == "const"}
        typed = module.kernel(self.kernel, {name: NUMERICS[text] for name, text in types.items()}, constants)
        return typed, types | constants, _completed(typed, given)


def _completed(kernel, given):
    arguments = {symbol.name: given.get(symbol.name) for symbol in kernel.symbols}
    for parameter in filter(lambda parameter: parameter.name in given, kernel.parameters):
        value = given[parameter.name]
        if isinstance(parameter, tree.Variable):
            value = np.array(value, dtype_of(parameter.type).base)[()]
        elif parameter.mode != "push":
            value = np.array(value, dtype_of(parameter.element))
            for dim, extent in zip(parameter.dims, value.shape, strict=True):
                if isinstance(dim, tree.Name) and dim.variable in kernel.symbols:
                    arguments[dim.variable.name] = extent
        arguments[parameter.name] = value
    for equation in equations(kernel.parameters, [each for each in kernel.symbols if arguments[each.name] is None]):
        length = tree.Constant(kernel.span, I64, arguments[equation.accessor.name].shape[equation.axis])
        arguments[equation.symbol.name] = evaluate(equation.solution(length), {})
    variables = [each for each in (*kernel.symbols, *kernel.parameters) if isinstance(each, tree.Variable)]
    sizes = {each: int(arguments[each.name]) for each in variables if getattr(each.type, "is_integer", False)}
    for output in filter(lambda parameter: parameter.name not in given, kernel.parameters):
        arguments[output.name] = np.zeros([evaluate(dim, sizes) for dim in output.dims], dtype_of(output.element))
        if output.reduction:
            arguments[output.name][...] = values.from_tree(output.reduction.identity, output.element)
    return arguments


def _keywords(text):
    return eval(f"dict({text})", {"nan": math.nan, "inf": math.inf, "true": True, "false": False, "np": np})


def runs_in(path):
    runs = []
    for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
        if not (found := re.fullmatch(r"// (run|check|want|near|fault|prints): (.*)", line)):
            continue
        key, text = found.groups()
        if key == "run":
            name, _, rest = text.partition("(")
            runs.append(Run(path, number, name, _keywords(rest[:-1])))
        elif key == "check":
            runs[-1].check = text
        elif key == "prints":
            runs[-1].prints.append(text)
        else:
            getattr(runs[-1], key).update(_keywords(text))
    return runs


def errors_in(path):
    lines = enumerate(path.read_text("utf-8").splitlines(), 1)
    return {number: line.partition("// error: ")[2] for number, line in lines if "// error: " in line}
