"""Collects IR statements and sites in the order of evaluation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod

from krn.compiler import build, ir
from krn.compiler.intervals import floor_of
from krn.compiler.signature import Site
from krn.compiler.traverse import has_more_nodes
from krn.dsl.types import BOOL, Scalar

# Past these sizes an expression gets a name: it would be repeated, or grow too deep to recurse over.
_SHARED_NODES = 7
_MAX_NODES = 40


def _has_minus(value: ir.Expr) -> bool:
    return value.value < 0 if isinstance(value, ir.Const) else isinstance(value, ir.Op) and value.name == "neg"


class ProductPart(ir.Op):
    """A part of a complex product: the sum or the difference of two real ones."""


class Draft:
    """A block that is still being written. A nested draft is a gap that can be filled later."""

    def __init__(self) -> None:
        self.items: list[ir.Statement | Draft] = []

    @property
    def block(self) -> ir.Block:
        return tuple(
            statement for item in self.items for statement in (item.block if isinstance(item, Draft) else (item,))
        )


class Writer:
    def __init__(self) -> None:
        self.draft = Draft()
        self.sites: list[Site] = []
        self.products: dict[ir.Expr, int] = {}  # the `product_sign` of float variables and constants
        self.floors: dict[ir.Var, float] = {}  # see `floor_of`
        self._vanishing: set[ir.Var] = set()

    def emit(self, *statements: ir.Statement) -> None:
        self.draft.items += statements

    @contextmanager
    def into(self, draft: Draft | None = None) -> Iterator[Draft]:
        outer, self.draft = self.draft, draft or Draft()
        yield self.draft
        self.draft = outer

    def gap(self) -> Draft:
        draft = Draft()
        self.draft.items.append(draft)
        return draft

    def let(self, name: str, value: ir.Expr, mutable: bool = False) -> ir.Var:
        var = ir.Var(name, value.type, mutable)
        self.emit(ir.Let(var, value))
        self.note_product(var, value)
        if value.type.is_float and not mutable:
            self.floors[var] = floor_of(value, self.floors)
            if self.vanishes(value):
                self._vanishing.add(var)
        return var

    def vanishes(self, value: ir.Expr) -> bool:
        """True only for a float that is zero or NaN, as the real part of `2.0j * x` is."""
        match value:
            case ir.Op("mul", args):
                return any(map(self.vanishes, args))
            case ir.Op("add" | "sub" | "neg", args):
                return all(map(self.vanishes, args))
            case ir.Op("div", (dividend, _)):
                return self.vanishes(dividend)
        return (
            value.value == 0 if isinstance(value, ir.Const) else isinstance(value, ir.Var) and value in self._vanishing
        )

    def note_product(self, var: ir.Var, value: ir.Expr) -> None:
        if var.type.is_float and (sign := self.product_sign(value)):
            self.products[var] = sign

    def product_sign(self, value: ir.Expr) -> int:
        """1 for a product, -1 for one that is written with a minus, as `-a * b`, and 0 for all else."""
        if not isinstance(value, ir.Op):
            return self.products.get(value, 0)
        if isinstance(value, ProductPart):
            return 1
        if value.name == "mul":
            return prod(self.product_sign(arg) or (-1 if _has_minus(arg) else 1) for arg in value.args)
        return -self.product_sign(value.args[0]) if value.name == "neg" else 0

    def named(self, name: str, value: ir.Expr) -> ir.Expr:
        return self.let(name, value) if isinstance(value, ir.Op) else value

    def shared(self, value: ir.Expr) -> ir.Expr:
        """A form of the value that is cheap to use several times."""
        return self.named("t", value) if value.type.is_float or has_more_nodes(value, _SHARED_NODES) else value

    def bounded(self, value: ir.Expr) -> ir.Expr:
        return self.let("t", value) if has_more_nodes(value, _MAX_NODES) else value

    def load(self, name: str, type_: Scalar, place: ir.Place) -> ir.Var:
        var = ir.Var(name, type_)
        self.emit(ir.Load(var, place))
        return var

    def atomic(self, op: str, type_: Scalar, place: ir.Place, *operands: ir.Expr) -> ir.Var:
        var = ir.Var("old", type_)
        self.emit(ir.Atomic(var, op, place, operands))
        return var

    @contextmanager
    def when(self, condition: ir.Expr, rare: bool = False) -> Iterator[None]:
        with self.into() as body:
            yield
        self.emit(ir.If(condition, body.block, rare=rare))

    @contextmanager
    def counting(self, end: ir.Expr) -> Iterator[ir.Var]:
        var = ir.Var("k", end.type)
        with self.into() as body:
            yield var
        self.emit(ir.For(var, build.const(0, end.type), end, body.block))

    @contextmanager
    def repeating(self, always_ends: bool = False) -> Iterator[ir.Exit]:
        """A loop, and the statement that leaves it."""
        label = ir.Label("loop_end")
        with self.into() as body:
            yield ir.Exit(label)
        self.emit(ir.Scope(label, (ir.Loop(body.block, always_ends=always_ends),)))

    def site(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites) - 1

    def require(self, site: Site, condition: ir.Expr, evidence: Sequence[ir.Expr] = ()) -> tuple[ir.Expr, int]:
        """Whether the condition holds, and the site's number."""
        number = self.site(replace(site, evidence=tuple(value.type for value in evidence)))
        if condition == ir.TRUE:
            return condition, number
        holds = ir.Var("ok", BOOL)
        self.emit(ir.Require(holds, number, condition, tuple(evidence)))
        return holds, number
