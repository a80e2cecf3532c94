"""Holds a source's `vjp` and `jvp` to the interpreter's Jacobian and to each other, at several inputs."""

import math
import re
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np

import krn
from fuzz import schedules
from fuzz.findings import FindingError, require
from fuzz.fusion.forcing import forced, tiles_for
from fuzz.gradients.arguments import Arguments, has_floats, is_input, is_output, some_of
from fuzz.gradients.comparison import Comparison
from fuzz.gradients.reference import Reference, vector_of
from fuzz.interpreter import TooLongError
from fuzz.quick import unoptimised
from fuzz.trial import OPENCL_GPU, blaming
from krn.compiler.gradients.kernels.gathers import adjoint as gathers
from krn.dsl import tree
from krn.dsl.limits import deep_recursion
from krn.dsl.loading import source_from_text
from krn.dsl.module import check_source
from krn.dsl.types import Struct
from support import exported
from support.irregular import eagerly
from support.machine import as_gpu
from support.simulated_ranks import simulate

# `ranks` is the CPU on 2 to 5 simulated ranks. An export has only the `vjp`.
TARGETS = ("cpu", "opencl", OPENCL_GPU, "cuda", "ranks", "export-cpu", "export-opencl", "export-cuda")
_OPERATIONS = 6000  # that the interpreter may spend on one input, about
_COOPERATIVE = r"\b(atomic_\w+|group_(sum|min|max|scan)|barrier|bitcast)\("
# Indices from data, shared updates and products, whose rounding the language leaves open.
_UNORDERED = r"\b(at|order|offsets|argmin|argmax|atomic_\w+)\d*[\[(]|i64\(2.3|var j|updated|\*="


@dataclass
class Case:
    source: str
    seed: int
    typed: object
    names: list  # the inputs with derivatives
    seeded: list  # the outputs that get a `d_` argument
    references: list

    def inputs(self, arguments):
        arrays = {own.name: arguments.arrays[own.name] for own in self.typed.parameters if is_input(own)}
        return arrays | arguments.symbols


def try_program(source, seed, targets, levels=()):
    """As `fuzz.trial.try_program`. It counts the sources by how much their comparison shows."""
    with blaming("generator"), deep_recursion():
        case = _case(source, seed)
    if not case:
        return Counter({"without floats": 1})
    with blaming("compiler"):
        try:
            krn.compile(source)
        except krn.CompileError as error:
            require(re.search("out of bounds|outside|race", str(error)), "sound program refused", error)
            return Counter(unsound=1)
    level = levels[seed % len(levels)] if levels else "bounds"
    case.references = [own for own in case.references if not (own.has_race or (own.faults and level == "off"))]
    counts, comparison = Counter(), Comparison(source, case.names)
    for target in targets:
        with (
            blaming(target, f"by {case.names}, from {case.seeded}: "),
            warnings.catch_warnings(action="ignore", category=krn.UnsplitWarning),
            as_gpu("opencl") if target == OPENCL_GPU else nullcontext(),
            _compiling(seed, target),
        ):
            try:
                by_rank = _run(case, target, level)
            except krn.CompileError as error:
                reason = re.sub(r"`[^`]*`", "...", error.diagnostics[0].message)
                if not _may_be_refused(source, error):
                    raise FindingError(f"refused: {reason}", str(error)) from None
                return Counter({f"refused ({reason})": 1})
            for outcomes in by_rank:
                for reference, outcome in zip(case.references, outcomes, strict=True):
                    comparison.check(reference, outcome)
        counts[target] += 1
    return counts + comparison.counts(case.references, case.seeded) + Counter([type(case.typed).__name__.lower() + "s"])


def _may_be_refused(source, error):
    """Also an update in place through a permutation, which krn must take for one that work-items share."""
    return re.search(_COOPERATIVE, source) or re.search(r"(?s)work-items may share.*\border\d", str(error))


@contextmanager
def _compiling(seed, target):
    """Schedules and LLVM's optimiser take most of the time, and are fuzzed elsewhere. So only some seeds get them."""
    effort = Random(f"effort {seed}").randrange(8)
    with (
        schedules.forced(lambda *_: ()) if effort < 4 and target in ("cpu", "ranks") else nullcontext(),
        forced(*tiles_for(seed)) if effort in (4, 5) else nullcontext(),
        unoptimised() if effort < 7 else nullcontext(),
        patch.object(gathers, "_STRIP", 20) if seed % 2 else nullcontext(),  # so that small arrays take several
    ):
        yield


def _case(source, seed):
    typed = check_source(source_from_text(source), Path()).kernel("k", {}, {})
    floats = list(filter(has_floats, typed.parameters))
    names = some_of([own.name for own in floats if is_input(own)], seed, "names")
    seeded = some_of([own.name for own in floats if is_output(own)], seed, "seeds")
    if not (names and seeded):
        return None

    def at(turn, steps, limit=math.inf):
        return Reference(typed, Arguments(typed, seed, turn, steps, long), names, limit)

    random, long = Random(seed), None
    references = [at(0, 2)]
    if random.random() < 0.3 and typed.symbols and references[0].operations < _OPERATIONS / 6:
        try:
            long = random.choice(typed.symbols).name
            references = [at(0, 2, 2 * _OPERATIONS)]
        except TooLongError:
            long = None
    if (share := _OPERATIONS / (references[0].operations + 1)) > 0.5:
        references.append(at(1, random.choice([0, 1, 3, 4])))
    if isinstance(typed, tree.Program) and "steps" in source.partition("program k(")[2].partition(") {")[2]:
        references.append(at(2, random.randint(5, int(min(max(2 * share, 7), 50)))))
    elif share > 2:
        references.append(at(2, 2))
    return Case(source, seed, typed, names, seeded, references)


def _run(case, target, level):
    """For each rank and input: the gradients, the tangents and the values, or None for a fault."""
    backend = "cpu" if target == "ranks" else target.removeprefix("export-").partition("-")[0]
    if target.startswith("export"):
        return [_exported(case, backend, level.replace("full", "bounds"))]
    if target != "ranks":
        return [_called(case, backend, level)]
    with eagerly(lists=case.seed % 3 > 0):
        by_rank = simulate(2 + case.seed // 4 % 4, partial(_called, case, backend, level))
    if not re.search(_UNORDERED, case.source):
        for alone, split in zip(_called(case, backend, level), by_rank[0], strict=True):
            for mode in (mode for mode in ("vjp", "jvp") if alone.get(mode) and split.get(mode)):
                bits = [vector_of(own[mode].values()) for own in (alone, split)]
                require(np.array_equal(*bits, equal_nan=True), f"{mode} has other bits than on one rank")
    return by_rank


def _called(case, backend, level, communicator=None):
    primal, has_values = krn.compile(case.source, backend=backend, check=level).k, case.seed % 4 == 0
    vjp, jvp = primal.vjp(*case.names, value=has_values), primal.jvp(*case.names)
    outputs = [own for own in case.typed.parameters if is_output(own)]
    values = {own.name for own in case.typed.parameters if isinstance(own, tree.Variable)}
    values |= {f"d_{name}" for name in values}

    def call(function, arguments, directions, in_buffers):
        arrays = case.inputs(arguments) | {f"d_{name}": arguments.direction(name) for name in directions}
        kept = {name: own for name, own in arrays.items() if isinstance(own, np.ndarray) and name not in values}
        given = deepcopy(arrays) | {name: arrays[name][()] for name in values & arrays.keys()}
        given |= {name: krn.buffer(own, comm=communicator) for name, own in kept.items() if in_buffers}
        try:
            result = _on_the_host(function(**given))
            communicator.settle() if communicator else krn.sync()
        except krn.KernelFault:
            return None
        for name, array in kept.items():
            require(np.array_equal(_on_the_host(given[name]), array), "an argument changed", name)
        return result

    def by_name(names, result):
        return dict(zip(names, result if len(names) > 1 else [result], strict=True))

    outcomes = []
    for turn, reference in enumerate(case.references):
        at = partial(call, arguments=reference.arguments, in_buffers=communicator or (case.seed + turn) % 2)
        back, forth, outcome = at(vjp, directions=case.seeded), at(jvp, directions=case.names), {}
        if back is not None:
            outcome |= {"values": by_name([own.name for own in outputs], back[0])} if has_values else {}
            outcome |= {"vjp": by_name(case.names, back[1] if has_values else back), "seeded": case.seeded}
        outcome |= {} if forth is None else {"jvp": by_name([own.name for own in outputs if has_floats(own)], forth)}
        outcomes.append({"vjp": None, "jvp": None} | outcome)
    return outcomes


def _on_the_host(result):
    if isinstance(result, tuple):
        return tuple(map(_on_the_host, result))
    return result.numpy() if isinstance(result, krn.Buffer) else result


def _exported(case, backend, level):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "source.krn")).write_text(case.source)
        derivative, outcomes = krn.load(path, backend=backend).k.vjp(*case.names), []
        seeds, results = derivative.names.seeds, derivative.names.results
        first, *others = (own for own in case.typed.parameters if own.name in seeds)
        is_loss = not (others or first.dims or is_input(first) or type(first.element) is Struct)
        signature = derivative.kernel(() if is_loss else seeds).specialize().signature
        words = "k", "--vjp", f"k:{','.join(case.names)}", "--check", level
        with exported.Library(path, backend, Path(folder), *words) as library:
            for arguments in (own.arguments for own in case.references):
                given = case.inputs(arguments) | {own: arguments.direction(name) for name, own in seeds.items()}
                given |= {own: arguments.direction(name) for name, own in results.items()}  # which it must overwrite
                status, found = library.run(signature, given, "sim_launch_k_vjp")
                require(status in (exported.OK, exported.FAULT), "not launched", library.error)
                gradients = None if status else {name: found[own] for name, own in results.items()}
                outcomes.append({"vjp": gradients, "seeded": [] if is_loss else list(seeds)})
    return outcomes
