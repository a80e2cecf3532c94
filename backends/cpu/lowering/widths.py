"""How many work-items run together."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from krn.backends.cpu.lowering.cost import own_cost
from krn.backends.cpu.target import Target
from krn.compiler import ir
from krn.compiler.linear import linear
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.operands import Product
from krn.compiler.nest.strides import Stride, Strides, buffer_accesses, weighted
from krn.compiler.traverse import MemoryAccess, expressions_of, subexpressions, walk
from krn.dsl.types import BOOL, I64

MAX_WIDTH = 64
_ROWS_AT_ONCE = 4  # more would evict one another, where their distance is a power of two
_ROW_BITS = 1024
_RAGGED_ROW_BITS = 256  # rows whose lengths differ are mostly short
_MAX_BLOCK_ROWS, _MAX_BLOCK_COST, _FUNCTION_COST = 12, 100, 40
_MAX_COPIED_COST = 1500  # a longer body is compiled once only


@dataclass(frozen=True)
class Widths:
    masked: int  # where some lanes may have no work-item
    whole: int | None  # where all have one, if that gets code of its own
    bits: int  # of the values that matter most

    @property
    def widest(self) -> int:
        return self.whole or self.masked


def choose_widths(body: ir.Block, var: ir.Var, target: Target) -> Widths:
    """`var` steps from lane to lane."""
    bits = _dominant_bits(body)
    register = 8 * target.vector_bytes // bits
    masked = max(4, register if target.has_mask_registers else min(register, target.vector_bytes // 4))
    cost = own_cost(body)
    if _has_shared_counter(body, var):
        # Each vector takes the counter's line from another core, which costs as much as hundreds of operations.
        return (
            Widths(masked, min(MAX_WIDTH, masked * 8), bits)
            if cost < 200
            else Widths(min(MAX_WIDTH, masked * 2), None, bits)
        )
    if Stride.ROW in _patterns_in_loops(body, var, ir.Store):
        return Widths(min(masked, _ROWS_AT_ONCE), None, bits)
    if cost > _MAX_COPIED_COST:
        return Widths(masked, None, bits)
    # A short loop waits for each step's sum, and for each row's page, unless it has more to do beside them.
    steps = [own_cost(each.body) for each in walk(body) if isinstance(each, ir.For) and not has_loop(each.body)]
    is_light = cost < 30 or (cost < 200 and max(steps, default=cost) < 30)
    vectors = 4 if is_light and Stride.UNIT in _patterns_in_loops(body, var, ir.Load) else 2 if cost < 200 else 1
    if cost < 100 and _loads_behind_its_store(body, var):
        vectors = 4
    return Widths(masked, max(masked, min(MAX_WIDTH, register * vectors)), bits)


def overlapping_width(body: ir.Block, widths: Widths, target: Target) -> int:
    """Such a loop costs more to step, and its data is in the cache."""
    loads = sum(isinstance(each, ir.Load) for each in walk(body))
    stores = sum(isinstance(each, ir.Store) for each in walk(body))
    is_light = loads * stores <= 12 and own_cost(body) < 60 and not has_loop(body) and not target.has_mask_registers
    return min(MAX_WIDTH, max(widths.widest, 4 * widths.masked)) if is_light else widths.widest


def row_lanes(fold: ir.Fold) -> int:
    """This fixes the order of a float sum, so it is the same for every processor."""
    return (_RAGGED_ROW_BITS if fold.ragged else _ROW_BITS) // max(32, *(total.type.bits for total in fold.totals))


def block_shape(product: Product, target: Target, in_dots: bool) -> tuple[int, int]:
    """The rows and columns of accumulators that stay in registers. A row takes two."""
    accumulators = len(product.accumulators)
    register = min(8 * target.vector_bytes // max(own.type.bits for own in product.accumulators), MAX_WIDTH // 2)
    cost = 1 if in_dots else own_cost(product.update) + _FUNCTION_COST * _calls_functions(product.update)
    spare = 4 if cost <= accumulators * len(product.columns.values) else 6
    rows = min((target.vector_registers - spare) // (2 * accumulators), _MAX_BLOCK_ROWS, _MAX_BLOCK_COST // cost)
    return max(1, rows), 2 * register


def _calls_functions(block: ir.Block) -> bool:
    nodes = (node for statement in block for expr in expressions_of(statement) for node in subexpressions(expr))
    return any(isinstance(node, ir.Op) and node.name in ir.APPROXIMATE for node in nodes)


def _has_shared_counter(body: ir.Block, var: ir.Var) -> bool:
    """Whether the lanes add to one integer in a buffer, as pushing onto a stack does."""
    atomics = [each for each, _ in buffer_accesses(body) if isinstance(each, ir.Atomic) and each.op == "add"]
    counters = [each.place for each in atomics if each.var.type.is_integer]
    return bool(counters) and Stride.ZERO in map(Strides(body, var).of, counters)


def _loads_behind_its_store(body: ir.Block, var: ir.Var) -> bool:
    """As a red-black sweep does. A load that straddles the last store cannot be forwarded, and waits for the cache."""
    strides = Strides(body, var)
    along = [each for each, _ in buffer_accesses(body) if strides.of(each.place) == Stride.UNIT]
    stores = [each.place for each in along if isinstance(each, ir.Store)]
    for load in (each.place for each in along if isinstance(each, ir.Load)):
        for store in (own for own in stores if own.memory is load.memory and own.indices[:-1] == load.indices[:-1]):
            gap = linear(strides.inlined(store.indices[-1])) - linear(strides.inlined(load.indices[-1]))
            if not gap.terms and gap.constant > 0:
                return True
    return False


def _patterns_in_loops(body: ir.Block, var: ir.Var, kind: type[ir.Load | ir.Store]) -> set[Stride]:
    places = [each.place for each, weight in buffer_accesses(body) if weight > 1 and isinstance(each, kind)]
    return set(map(Strides(body, var).of, places)) if places else set()


def _dominant_bits(body: ir.Block) -> int:
    """The widest size that a fair share of the work has. Arithmetic on indices is mostly scalar, and does not count."""
    uses: Counter[int] = Counter()
    for statement, weight in weighted(body):
        nodes = (node for expr in expressions_of(statement) for node in subexpressions(expr))
        types = [node.type for node in nodes if isinstance(node, ir.Op) and node.type not in (I64, BOOL)]
        if isinstance(statement, MemoryAccess):
            types.append(statement.var.type if isinstance(statement, ir.Load | ir.Atomic) else statement.value.type)
        for type_ in types:
            uses[type_.bits] += weight
    return max((bits for bits, weight in uses.items() if 4 * weight >= uses.total()), default=32)
