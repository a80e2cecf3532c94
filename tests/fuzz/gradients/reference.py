"""The Jacobian of a kernel or a program at one input, from the interpreter's dual numbers."""

from itertools import count

import numpy as np

from fuzz import values
from fuzz.gradients.arguments import has_floats, is_input, is_output
from fuzz.interpreter import Launch, TooLongError
from fuzz.interpreter.duals import Dual, Duals, error_of, parts_of, rows_of
from fuzz.interpreter.kernels import run_bound
from fuzz.interpreter.memory import Memory, View
from fuzz.interpreter.programs import RefusedError, indices, run_source
from krn.dsl import tree


def _reals(value):
    """Its floats, in the order of memory. A complex number is two, which gives PyTorch's convention."""
    numbers = (number for number in values.flat(value) if isinstance(number, float | complex))
    return [part for number in numbers for part in parts_of(number)[: 1 + isinstance(number, complex)]]


def vector_of(arrays):
    return np.array([part for array in arrays for part in _reals(values.from_numpy(np.asarray(array)))], float)


class Reference:
    """A row for each float of `outputs`, and a column for each float of the inputs named.

    `values` and `jacobian` are within `value_errors` and `errors` of what a right implementation computes. `sizes` is
    the Jacobian without cancellation.
    """

    @np.errstate(all="ignore")
    def __init__(self, typed, arguments, names, limit):
        """Raises `TooLongError` if it would take more than about `limit` operations."""
        self.arguments, duals = arguments, Duals(limit)
        if sum(own.size for own in arguments.arrays.values()) > limit / 8:
            raise TooLongError
        given = self._given(typed, names)
        self.faults, self.has_race = _run(typed, given, duals)
        self.outputs = {}  # with the rows of each
        results = []
        for own in filter(lambda own: is_output(own) and has_floats(own), typed.parameters):
            memory, first = given[own.name], len(results)
            results += _reals(tuple(memory.cells[index] for index in indices(memory.shape)))
            self.outputs[own.name] = slice(first, len(results))
        rows = np.zeros((len(results), 3, self.columns))
        for row, result in zip(rows, results, strict=True):
            row[...] = 0 if (own := rows_of(result)) is None else own
        self.jacobian, self.sizes, self.errors = rows.transpose(1, 0, 2)
        self.values, self.value_errors = np.array(results, float), np.array(list(map(error_of, results)))
        self.is_finite = bool(np.isfinite(rows).all() and np.isfinite(self.value_errors).all())
        self.is_sure, self.operations = duals.is_sure, duals.operations

    def _given(self, typed, names):
        arrays, column = self.arguments.arrays, count()
        self.columns = len(vector_of(arrays[name] for name in names))

        def variable(number):
            if isinstance(number, complex):
                return values.complex_of(variable(number.real), variable(number.imag))
            if not isinstance(number, float):
                return number
            rows = np.zeros((3, self.columns))
            rows[:2, next(column)] = 1
            return Dual(number, 0.0, rows)

        given = dict(self.arguments.symbols)
        for own in typed.parameters:
            if isinstance(own, tree.Variable):
                given[own.name] = values.from_numpy(arrays[own.name])
            else:
                given[own.name] = memory = Memory.of(own.name, arrays[own.name])
                if not is_input(own):
                    start = values.from_tree(own.reduction.identity, own.element) if own.reduction else None
                    memory.cells = dict.fromkeys(memory.cells, values.zero(own.element) if start is None else start)
        for name in names:
            if isinstance(memory := given[name], Memory):
                memory.cells = {index: values.each(variable, cell) for index, cell in memory.cells.items()}
            else:
                given[name] = values.each(variable, given[name])
        return given


def _run(typed, given, arithmetic):
    """Whether it faults, and whether it has a race."""
    if isinstance(typed, tree.Program):
        try:
            run_source(typed, given, arithmetic)
        except RefusedError:
            return True, False
        return False, False
    launch = Launch(typed, {}, arithmetic=arithmetic)
    for own in (*typed.symbols, *typed.parameters):
        value = given[own.name]
        launch.bindings[own] = View(value, value.shape, own) if isinstance(own, tree.Accessor) else value
    run_bound(launch)
    return bool(launch.faults), launch.has_race() or launch.read_unwritten
