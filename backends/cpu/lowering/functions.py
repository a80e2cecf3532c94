"""Replaces the math functions by the statements that compute them."""

from __future__ import annotations

from krn.backends.cpu import vecmath
from krn.backends.cpu.target import Target
from krn.compiler import ir
from krn.compiler.traverse import map_expressions, rewrite, transform


def is_function(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Op) and (expr.name in ir.APPROXIMATE or (expr.name == "mod" and expr.type.is_float))


def expand_functions(body: ir.Block, kernel: ir.Kernel, target: Target) -> ir.Block:
    def expanded(statement: ir.Statement) -> ir.Block:
        before: list[ir.Statement] = []

        def computed(expr: ir.Expr) -> ir.Expr:
            if isinstance(expr, ir.Op) and is_function(expr):
                block, value = vecmath.expand(
                    expr.name, expr.args, expr.type, kernel.fast_math, target.has_mask_registers
                )
                before.extend(block)
                return value
            return expr

        statement = map_expressions(statement, lambda expr: transform(expr, computed))
        return (*before, statement)

    return rewrite(body, expanded)
