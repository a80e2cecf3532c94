"""A derivative whose types and constants are fixed. To the runtime and the export it is a program like any other."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from krn.compiler.gradients.activity import Activity
from krn.compiler.gradients.aliases import without_aliases
from krn.compiler.gradients.checkpoints import Checkpointing
from krn.compiler.gradients.cotangents import Cotangents
from krn.compiler.gradients.draft import Draft, renamed, variables_set
from krn.compiler.gradients.faults import Faults
from krn.compiler.gradients.forward import Tangents
from krn.compiler.gradients.jumps import normalised, unrolled
from krn.compiler.gradients.moves import moved, stored, whole
from krn.compiler.gradients.pruning import Pruner
from krn.compiler.gradients.request import INPUTS, OUTPUTS, Request, has_floats, names_for
from krn.compiler.gradients.routines import without_stand_ins
from krn.compiler.gradients.rules import with_stand_ins
from krn.compiler.gradients.scopes import finished
from krn.compiler.gradients.stacks import without_pushes
from krn.compiler.gradients.stages import as_program
from krn.compiler.gradients.tape import Frame, Tape
from krn.compiler.instance import Instance, shared_instance
from krn.compiler.program import host
from krn.compiler.program.guards import shape_guards
from krn.compiler.program.instance import ProgramInstance
from krn.compiler.signature import AccessorParameter, Signature, ValueParameter
from krn.dsl import tree
from krn.dsl.header import KernelHeader
from krn.dsl.limits import deep_recursion
from krn.dsl.types import Array, Complex, Scalar, Type

Parameter = ValueParameter | AccessorParameter


class DerivativeInstance(ProgramInstance):
    def __init__(self, primal: tree.Kernel | tree.Program, header: KernelHeader, request: Request) -> None:
        """Raises `CompileError`. The header is the primal's, and the named inputs and the seeds have floats."""
        with deep_recursion():
            program, self.kernels = _Builder(primal, header, request).built()
        self.program, self.signature = replace(program, keyword=header.keyword), program.signature


def _type_of(parameter: Parameter) -> Type:
    return parameter.type if isinstance(parameter, ValueParameter) else parameter.element


class _Builder:
    def __init__(self, primal: tree.Kernel | tree.Program, header: KernelHeader, request: Request) -> None:
        if isinstance(primal, tree.Kernel):
            program, launch = as_program(primal)
            primal = replace(program, body=(launch,))
        instance_of, (primal, rules) = cache(shared_instance), with_stand_ins(primal)
        self.request, self.names = request, names_for(header, request)
        self.primal = ProgramInstance(primal, instance_of)
        self.parameters = {own.name: own for own in self.primal.signature.parameters}
        self.outputs = [own for own in self.primal.signature.accessors if own.mode in OUTPUTS]
        tables = self.names.seeds, self.names.values, self.names.results
        self.draft = Draft(self.primal, rules, instance_of, (name for own in tables for name in own.values()))
        self.signature = self._signature()
        for own in (*self.signature.accessors, *(replace(it, name=self.inner(it.name)) for it in self.outputs)):
            self.draft.buffer(own.name, own.element, own.dims, name=own.name)
        self.draft.labels |= {self.inner(own.name): own.name for own in self.outputs}

    def inner(self, name: str) -> str:
        """The buffer that the primal works on in the place of a parameter."""
        return self.names.values.get(name, name)

    def _accessor(self, like: str, name: str, mode: str) -> AccessorParameter:
        own = self.parameters[like]
        if isinstance(own, AccessorParameter):
            element, dims, span = own.element, own.dims, own.span
        else:
            element, dims = (own.type.element, own.type.shape) if isinstance(own.type, Array) else (own.type, ())
            span = self.primal.signature.span
        return AccessorParameter(name, "read" if mode == "read" else "write", element, dims, (), None, None, (), span)

    def _signature(self) -> Signature:
        request, names, found = self.request, self.names, list[Parameter]()
        for name, own in self.parameters.items():
            if isinstance(own, ValueParameter) or own.mode in INPUTS:
                found.append(
                    own if isinstance(own, ValueParameter) or own.mode == "push" else self._accessor(name, name, "read")
                )
        for name in request.seeds:
            is_value = name in request.numbers or isinstance(self.parameters[name], ValueParameter)
            seed = ValueParameter(names.seeds[name], _type_of(self.parameters[name]))
            found.append(seed if is_value else self._accessor(name, seed.name, "read"))
        found += [self._accessor(name, own, "write") for name, own in names.values.items() if request.value]
        results = ((name, own) for name, own in names.results.items() if has_floats(_type_of(self.parameters[name])))
        found += [self._accessor(name, own, "write") for name, own in results]
        return replace(self.primal.signature, parameters=tuple(found))

    def built(self) -> tuple[host.Program, tuple[Instance, ...]]:
        draft = self.draft
        body = normalised(draft, without_aliases(draft, renamed(draft.body, self.names.values)))
        if any(own.mode == "push" for own in self.signature.accessors):
            varied = Activity(draft).varied(body, frozenset(map(self.inner, self.request.names)))
            body = without_pushes(draft, body, varied)
        body = unrolled(body) if self.request.mode == "vjp" else body
        first, again = self._reverse(body) if self.request.mode == "vjp" else (self._forward(body), ())
        results = frozenset(own.name for own in self.signature.accessors if own.mode == "write")
        again, needed = Pruner(draft).block(again, results)
        first, needed = Pruner(draft, Faults(draft, self.signature, body)).block(first, needed, later=again)
        # A variable that one branch sets for its reverse looks as if it might be read before that.
        unset = (host.Set(name, 0) for name in sorted(needed.intersection(variables_set((*first, *again)))))
        shapes = (guard for own in self.outputs for guard in shape_guards(own.name, own.dims, own.span))
        body = without_stand_ins(draft, (*unset, *first, *again))
        return finished(draft, body, self.signature, (*shapes, *self.primal.program.checks))

    def _start(self) -> host.Block:
        """Gives the primal's outputs their first contents."""
        out: list[host.Statement] = []
        for own in self.outputs:
            inner = self.inner(own.name)
            out += () if self.request.value else self.draft.allocation(inner)
            is_given = own.mode in INPUTS
            out.append(
                moved(self.draft, "copy", whole(own.name), whole(inner)) if is_given else host.Fill(inner, own.identity)
            )
        return tuple(out)

    def _forward(self, body: host.Block) -> host.Block:
        draft, request, names, start = self.draft, self.request, self.names, list[host.Statement]()
        results = {self.inner(name): own for name, own in names.results.items() if own in draft.dims}
        tangents = Tangents(draft, results)
        for name in request.seeds:
            seed, inner = names.seeds[name], self.inner(name)
            if name in request.numbers and isinstance(own := self.parameters[name], AccessorParameter):
                start += () if inner in results else draft.allocation(tangents.of(inner))
                start.append(stored(draft, seed, own.element, whole(tangents.of(inner))))
            elif inner in results:
                start.append(moved(draft, "copy", whole(seed), whole(results[inner])))
            else:
                tangents.names[name] = seed
        varied, wanted = frozenset(map(self.inner, request.seeds)), frozenset(results)
        body = tangents.block(body, varied, wanted, wanted, (frozenset(), frozenset()))
        others = (
            tangents.names.get(self.inner(own.name)) for own in self.outputs if self.inner(own.name) not in results
        )
        return *self._start(), *(node for own in others if own for node in draft.allocation(own)), *start, *body

    def _reverse(self, body: host.Block) -> tuple[host.Block, host.Block]:
        draft, request, names = self.draft, self.request, self.names
        results = {self.inner(name): own for name, own in names.results.items()}
        cotangents = Cotangents(draft, results)
        seeds = self._seeds(cotangents)
        originals = {self.inner(own.name): own.name for own in self.outputs if own.mode in INPUTS}
        forth, back = Checkpointing(draft, cotangents).block(body, frozenset(results), Frame(Tape(draft)), originals)
        back += cotangents.brought_to(results)
        inners = [self.inner(own.name) for own in self.outputs]
        others = (cotangents.names[own] for own in inners if own in cotangents.names and own not in results)
        forth, back = (
            (*self._start(), *forth),
            (*(node for own in others for node in draft.allocation(own)), *seeds, *back),
        )
        # A replay must not overwrite what the caller gets.
        replayed = draft.writes(Pruner(draft).block(back, frozenset(results.values()))[0]) if request.value else set()
        spares = {own: draft.like(own, draft.label(own)) for own in inners if own in replayed}
        allocations = (node for own in spares.values() for node in draft.allocation(own))
        copies = (moved(draft, "copy", whole(spare), whole(own)) for own, spare in spares.items())
        return (*allocations, *renamed(forth, spares), *copies), renamed(back, spares)

    def _seeds(self, cotangents: Cotangents) -> host.Block:
        request, out = self.request, list[host.Statement]()
        for name in request.seeds:
            seed, inner = self.names.seeds[name], self.inner(name)
            cotangents.state[inner] = cotangents.of(inner) if name in request.numbers else seed
            if name in request.numbers:
                out.append(stored(self.draft, seed, self.draft.elements[inner], whole(cotangents.of(inner))))
        scalars = [own for own in self.outputs if own.mode not in INPUTS and not own.dims and has_floats(own.element)]
        scalars = [own for own in scalars if isinstance(own.element, Scalar | Complex)]
        if not request.seeds and len(scalars) == 1:
            cotangents.state[scalars[0].name] = one = cotangents.of(scalars[0].name)
            out.append(host.Fill(one, (1.0, 0.0) if isinstance(scalars[0].element, Complex) else 1.0))
        return tuple(out)
