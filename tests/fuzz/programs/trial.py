"""Tries one random program. An even seed's is checked against the interpreter, and an odd one's against its twin."""

import tempfile
import warnings
from collections import Counter
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np

import krn
from fuzz.findings import require
from fuzz.interpreter.memory import Memory
from fuzz.interpreter.programs import RefusedError, run_source
from fuzz.programs import integers, twins
from fuzz.programs.lowered import Lowered
from fuzz.trial import blaming
from krn.dsl.limits import deep_recursion
from krn.dsl.loading import source_from_text
from krn.dsl.module import check_source
from support.exported import Twins
from support.simulated_ranks import simulate

# `analysis` interprets the host IR. `ranks` is the CPU on 1 to 9 simulated ranks.
TARGETS = ("analysis", "cpu", "opencl", "cuda", "ranks", "export-cpu", "export-opencl", "export-cuda")


def source(seed):
    return twins.Pair(seed).source if seed % 2 else integers.generate(seed)


def try_program(text, seed, targets, levels=()):
    """As `fuzz.trial.try_program`."""
    family = twins if seed % 2 else integers
    arguments = partial(twins.arguments, type_=twins.Pair(seed).type) if seed % 2 else integers.arguments
    cases, counts = [arguments(2 * seed + turn) for turn in range(2)], Counter(programs=1)
    with blaming("compiler"):
        try:
            krn.compile(text)
        except krn.CompileError as error:
            require(any(word in str(error) for word in ("out of bounds", "by zero")), "sound program refused", error)
            return Counter(refused=1)
    for target in targets:
        backend = "cpu" if target in ("ranks", "analysis") else target.removeprefix("export-")
        level = levels[seed // 2 % len(levels)] if levels else "bounds"
        with blaming(target), warnings.catch_warnings(action="ignore", category=krn.UnsplitWarning):
            if target == "analysis" and family is twins:
                continue
            expected = _by_twin(text, seed, cases, backend) if family is twins else _interpreted(text, cases)
            # Without checks, a program that faults has no meaning.
            pairs = [pair for pair in zip(cases, expected, strict=True) if level != "off" or "fault" not in pair[1]]
            found = _run(text, seed, [given for given, _ in pairs], target, backend, level)
            for (_, wanted), outcomes in zip(pairs, found, strict=True):
                for outcome in outcomes:
                    _compare(outcome, wanted)
                counts["faulting"] += "fault" in wanted
                counts[target] += 1
    return counts


def _compare(found, expected):
    require(
        found.keys() == expected.keys(), "fault missed" if "fault" in expected else "false fault", found.get("fault")
    )
    for name, wanted in expected.items():
        if name == "fault":
            require(wanted is None or found[name] in (None, wanted), "wrong fault", f"{found[name]} for {wanted}")
        else:
            bits = (np.where(own != own, np.nan, own).astype(own.dtype).tobytes() for own in (found[name], wanted))
            require(next(bits) == next(bits), "wrong result", f"in {name}")


def _outcome(text, launch, given):
    """Each accessor's contents, or else what tells one fault from another."""
    try:
        launch(given)
        krn.sync()
        arrays = {name: own.numpy() if isinstance(own, krn.Buffer) else own for name, own in given.items()}
    except krn.KernelFault as fault:
        at = text.split("\n")[fault.line - 1][fault.column - 1 :]
        return {
            "fault": (fault.kind, fault.name, fault.index, fault.shape, fault.item, fault.count, at, fault.loops or {})
        }
    except krn.LaunchError as error:
        return {"fault": str(error)}
    return {name: own for name, own in arrays.items() if isinstance(own, np.ndarray)}


def _by_twin(text, seed, cases, backend):
    pair, module = twins.Pair(seed), krn.compile(text, backend=backend)
    return [_outcome(text, lambda own: pair.run_twin(module, own), deepcopy(given)) for given in cases]


def _interpreted(text, cases, is_lowered=False):
    typed, outcomes = check_source(source_from_text(text), Path()).kernel("p", {}, {}), []
    run = Lowered(typed).run if is_lowered else lambda given: run_source(typed, given)
    for given in cases:
        memories = {name: Memory.of(name, own) for name, own in given.items() if isinstance(own, np.ndarray)}
        try:
            with deep_recursion():
                run(given | memories | {"N": len(given["a"])})
            outcomes.append(
                {name: np.array([own.cells[at] for at in sorted(own.cells)]) for name, own in memories.items()}
            )
        except RefusedError:
            outcomes.append({"fault": None})
    return outcomes


def _run(text, seed, cases, target, backend, level):
    """For each case, the outcome on each rank."""
    if target == "analysis":
        return [[own] for own in _interpreted(text, cases, is_lowered=True)]
    if target.startswith("export"):
        with (
            tempfile.TemporaryDirectory() as folder,
            Twins(text, backend, Path(folder), level.replace("full", "bounds"), only="p") as both,
        ):
            return [
                [{"fault": None} if status else outputs]
                for status, _, outputs in (both.compare("p", **own) for own in cases)
            ]

    def on_rank(communicator=None):
        program, outcomes = krn.compile(text, backend=backend, check=level).p, []
        for turn, given in enumerate(deepcopy(cases)):
            arrays = {
                name: own for name, own in given.items() if isinstance(own, np.ndarray) and (communicator or turn)
            }
            given |= {name: krn.buffer(own, comm=communicator) for name, own in arrays.items()}
            outcomes.append(_outcome(text, lambda own: program(**own), given))
        return outcomes

    return list(zip(*simulate(1 + seed // 2 % 9, on_rank) if target == "ranks" else [on_rank()], strict=True))
