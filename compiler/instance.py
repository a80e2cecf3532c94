"""A kernel whose types and constants are fixed: the compiler's one entry point."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from krn.compiler import companions, ir, pipeline
from krn.compiler.arguments import Arguments
from krn.compiler.checks.full import full_sites
from krn.compiler.formula import Values, evaluate
from krn.compiler.lowering.kernel import lower
from krn.compiler.signature import Box, Footprint, Site, ValueParameter, Variant
from krn.compiler.traverse import walk
from krn.dsl import tree
from krn.dsl.limits import deep_recursion
from krn.dsl.module import Module
from krn.dsl.types import Scalar


def check_module(module: Module) -> None:
    pass


class Instance:
    def __init__(self, kernel: tree.Kernel) -> None:
        self._tree = kernel
        with deep_recursion():
            lowered, signature = lower(kernel)
            self._kernel = pipeline.prepare(lowered)
            stacks = [accessor.name for accessor in signature.accessors if accessor.mode == "push"]
            self._full_sites = full_sites(self._kernel, signature.sites, stacks)
        values = [p for p in signature.parameters if isinstance(p, ValueParameter)]
        shaping = {p.name for p in values if isinstance(p.type, Scalar) and p.type.is_integer} | set(signature.symbols)
        self.signature = replace(signature, sites=tuple(self._full_sites.sites), shaping=frozenset(shaping))

    def unproved(self, values: Values) -> frozenset[int]:
        return frozenset(each.site for each in walk(self._kernel.body) if isinstance(each, ir.Require))

    def footprints(self, values: Values, part: Box, windows: Mapping[str, Box] | None = None) -> dict[str, Footprint]:
        result = {}
        for accessor in self.signature.accessors:
            if accessor.mode != "push":
                whole = (tuple((0, evaluate(dim, values)) for dim in accessor.dims),)
                result[accessor.name] = Footprint(whole * (accessor.mode != "write"), whole * (accessor.mode != "read"))
        return result

    def own_elements(self, values: Values, first: str, second: str) -> bool:
        return False

    def explain(self, values: Values) -> list[tuple[Site, bool, str]]:
        return []

    def inspector(self, accessor: str) -> Instance:
        inputs = next(each.window_inputs for each in self.signature.accessors if each.name == accessor)
        return Instance(companions.inspector(self._tree, self._accessor(accessor), inputs))

    def merger(self, accessor: str) -> Instance:
        return Instance(companions.merger(self._tree, self._accessor(accessor)))

    def _accessor(self, name: str) -> tree.Accessor:
        return next(each for each in self._tree.parameters if isinstance(each, tree.Accessor) and each.name == name)

    def build(self, variant: Variant) -> tuple[ir.Kernel, Arguments]:
        with deep_recursion():
            return pipeline.specialize(self._kernel, self.signature, self._full_sites, variant)
