"""Random legal schedules. Each must give the bits and the fault of the unscheduled nest."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from random import Random
from unittest.mock import patch

import numpy as np

import krn
from fuzz import nests
from fuzz.findings import FindingError, require
from krn.compiler import ir
from krn.compiler.nest import normal_form, normalising, order, sides, strategies
from krn.compiler.nest.effects import loops_in
from krn.compiler.nest.model import WHOLE
from krn.compiler.nest.scheduler import STEPS, Scheduler
from krn.compiler.traverse import walk
from krn.dsl.layout import dtype_of
from krn.dsl.limits import deep_recursion
from krn.dsl.types import NUMERICS
from krn.runtime.compiled.checked import CheckedSource
from krn.runtime.compiled.specialization import Specialization

_ON_THE_CPU = 5  # random schedules for each kernel
TEAMS = [("thread", size) for size in (2, 4, 16, 32, 64, 256)]


@contextmanager
def forced(choose):
    """Launches take their steps from `choose(device, kernel, sizes)`, for kernels that are compiled inside."""

    def schedule(specialization, device, variant, sizes):
        with deep_recursion():
            return choose(device, specialization._built(variant)[0], sizes)

    with patch.object(Specialization, "_schedule", schedule):
        yield


@contextmanager
def short_runs():
    """So that small launches reach every level of a fold's order. The source must be one that no other test has."""

    def with_orders(block, order_of):
        def shortened(fold):
            own = order_of(fold)
            return replace(own, runs=(1,)) if fold.kind == "row" else own

        return order.with_orders(block, shortened)

    # A module that is first imported inside would keep the short lengths for good.
    for name in ("krn.backends.cpu.policy", "krn.backends.cfamily.compiling"):
        import_module(name)
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(order, RUN=4, PRODUCT_RUN=8, GROUP=3))
        stack.enter_context(patch.object(normal_form, "with_orders", with_orders))
        yield


class RandomPolicy:
    def __init__(self, seed):
        self.random, self.steps = Random(seed), ()

    def __call__(self, device, kernel, sizes):
        self.has_blocks = hasattr(device, "machine") and not device.machine.serial
        self.scheduler = scheduler = Scheduler(kernel, device.fold_order, sizes)
        self.is_cpu = device.name == "cpu"
        if self.random.random() < 0.4:
            normalising.normalise(scheduler, strip=self.random.choice([3, 16]))
            with patch.object(strategies, "_MIN_MIRRORED_SIDE", 0):
                strategies.halve_symmetric_products(scheduler, min_terms=0)
        for _ in range(self.random.randrange(12)):
            self.restructure(self.random.choice(scheduler.nest.stages))
        for stage in scheduler.nest.stages:
            self.lay_out(stage.name)
        self.steps = scheduler.steps
        return self.steps

    def attempt(self, name, *arguments):
        return self.scheduler.attempt(STEPS[name], *arguments)

    def restructure(self, stage):
        choice, name = self.random.choice, stage.name
        axes = [axis.name for axis in self.scheduler.nest.around(name)[0].axes]
        steps = [("compute_root", name), ("reorder", name, self.random.sample(axes, len(axes)))]
        steps += [("unflatten", name, axis, choice([True, False])) for axis in axes[:1]]
        steps += [("serialize", name, axis) for axis in axes[-1:]]
        steps += [("mirror", name, *self.random.sample(axes, 2))] * 2 if len(axes) > 1 else []
        steps += [("fuse_rows", name, own.name) for own in self.scheduler.nest.stages if own.name.endswith(".steps")]
        for loop in (own.var.name for own in loops_in(stage.body)):
            steps += [
                (step, name, loop) for step in ("distribute", "parallelize", "privatize", "fission", "interchange")
            ]
            steps += [
                ("strip_mine", name, loop, choice([1, 4, 7, 16])),
                ("bound", name, loop, choice([4, 16, 64, 1024])),
            ]
        for outer in loops_in(stage.body):
            steps += [("extract", name, outer.var.name, inner.var.name) for inner in loops_in(outer.body)] * 2
        self.attempt(*choice(steps))

    def lay_out(self, name):
        random, choice, scheduler = self.random, self.random.choice, self.scheduler
        products = sides.products_in(scheduler, scheduler.nest.stage(name))
        if products and random.random() < 0.85:
            loop, *both = choice(products).names
            self.attempt("stage_operands", name, loop, *random.sample(both, 2), choice([4, 8, 16]))
            if random.random() < 0.7:
                self.attempt("tensorize", name, "dot-product" if self.is_cpu else "matrix", choice([2, 3, 4]))
        if self.is_cpu and (axes := scheduler.nest.stage(name).axes) and random.random() < 0.3:
            along = choice(axes).name
            if self.attempt("peel", name, along):
                self.attempt("bind", name, along, "vector", 0)
        for step in (("peel", name), ("collapse", name, choice([True, False])), ("transpose", name)):
            if random.random() < 0.35:
                self.attempt(*step)
        stage = scheduler.nest.stage(name)
        is_tiled = stage.staging or stage.transposes or len(scheduler.nest.stages) > 1 or random.random() < 0.5
        for axis in stage.axes if is_tiled else ():
            if not axis.ordered and (stage.staging or stage.transposes or random.random() < 0.7):
                self.attempt("split", name, axis.name, choice([1, 2, 4, 8, 16, 32, 5, 12, WHOLE]))
        loops = [each.var.name for each in walk(stage.body) if isinstance(each, ir.For)]
        axes = [axis.name for axis in stage.axes]
        for target in random.sample(loops, random.randrange(len(loops) + 1)) if random.random() < 0.5 else ():
            self.attempt("bind", name, target, choice(["vector", "vector", "thread"]), 0)
        for role, counts in (("vector", [0]), ("thread", [0, 2, 8]), ("unroll", [1, 2, 4])):
            if axes and random.random() < 0.5:
                self.attempt("bind", name, choice(axes), role, choice(counts))
        if self.is_cpu and loops and random.random() < 0.5:
            self.attempt("limit", name, choice(loops), 64)
        if self.has_blocks:
            self.fill_block(name, axes, loops)

    def fill_block(self, name, axes, loops):
        random, choice = self.random, self.random.choice
        for loop in (loop for loop in loops if random.random() < 0.5):
            self.attempt("bind", name, loop, *choice([("unroll", 3), ("unroll", 32), *TEAMS]))
            if random.random() < 0.5:
                self.attempt("limit", name, loop, choice([16, 64, 1024]))
        for axis in (axis for axis in axes if random.random() < 0.5):
            self.attempt("bind", name, axis, "thread", choice([2, 3, 4, 8, 16]))
            if not loops or self.scheduler.nest.stage(name).staging:  # copies of loops take long to compile
                self.attempt("bind", name, axis, "unroll", choice([1, 1, 2, 4]))
        if random.random() < 0.15:
            self.attempt("broadcast", name)


def launched(source, given, backend, choose):
    given, fault = deepcopy(given), None
    with forced(choose):
        try:
            krn.compile(source, backend=backend).k(**given)
            krn.sync()
        except krn.KernelFault as error:
            fault = error.kind, error.item, error.count, str(error)
    return fault, given


def try_nest(source, seed, backend):
    """Under the device's own policy, and under random ones. Raises `FindingError`."""
    source = f"{source}// short runs\n" if seed % 4 else source
    dtype = next(dtype_of(type_) for name, type_ in NUMERICS.items() if f"read {name}[S, S]" in source)
    given, policy = nests.arguments(seed, dtype), RandomPolicy(seed)

    def own_policy(device, kernel, sizes):
        """For larger sizes than the launch has, so that it takes the steps for large launches."""
        larger = replace(sizes, scalars=tuple((name, size * 32) for name, size in sizes.scalars))
        larger = replace(larger, part=tuple(size * 32 for size in sizes.part))
        policy.steps = device.schedule(kernel, larger if seed % 3 else sizes).steps
        return policy.steps

    instances, make = {}, CheckedSource.instance

    def one_instance(checked, name, *fixed):
        """Each launch needs a module of its own, but not another analysis."""
        return instances.get(name) or instances.setdefault(name, make(checked, name, *fixed))

    with short_runs() if seed % 4 else ExitStack(), patch.object(CheckedSource, "instance", one_instance):
        try:
            fault, expected = launched(source, given, backend, lambda *_: ())
        except krn.CompileError:
            return Counter(refused=1)
        counts = Counter({backend: 1, "faulting": int(bool(fault))})
        tried = {()}
        for choose in (*[policy] * (_ON_THE_CPU if backend == "cpu" else 1), own_policy):
            own_fault, found = launched(source, given, backend, choose)
            require(own_fault == fault, "another fault", f"{own_fault} for {fault} under {policy.steps}")
            for name, array in expected.items():
                for at in map(
                    tuple, np.argwhere((array != found[name]) & ((array == array) | (found[name] == found[name])))
                ):
                    detail = f"{name}{list(map(int, at))} is {found[name][at]}, not {array[at]}, under {policy.steps}"
                    raise FindingError("other bits", detail)
            counts.update({step[0] for step in policy.steps}, schedules=int(policy.steps not in tried))
            tried.add(policy.steps)
    return counts
