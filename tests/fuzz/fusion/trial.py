"""Runs one program with and without fusion, on a few cases."""

import re
import tempfile
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import krn
from fuzz.findings import require
from fuzz.fusion.cases import case, may_be_huge
from fuzz.fusion.forcing import forced, tiles_for
from fuzz.fusion.generator import RECORDED
from fuzz.quick import unoptimised
from fuzz.trial import OPENCL_GPU, blaming
from support.exported import Twins
from support.machine import as_gpu
from support.simulated_ranks import simulate

# `ranks` is the CPU on 2 to 5 simulated ranks.
TARGETS = ("cpu", "opencl", OPENCL_GPU, "cuda", "ranks", "export-cpu", "export-opencl", "export-cuda")
CASES = 4  # for each program: a run costs far less than compiling it


def try_program(text, seed, targets, levels=()):
    """As `fuzz.trial.try_program`. It also counts the programs in which each mechanism of fusion ran."""
    with blaming("compiler"):
        try:
            signature = krn.compile(text, fuse=False).p.specialize().signature
        except krn.CompileError as error:
            is_certain = any(word in str(error) for word in ("out of bounds", "overlap", "race"))
            require(is_certain, "sound program refused", error)
            return Counter(refused=1)
    # Where no tiles are forced, some programs get arrays for which the device chooses its own.
    is_huge = tiles_for(seed) == (0, 0) and seed % 3 == 0 and may_be_huge(signature)
    cases = [case(signature, seed, turn, is_huge and not turn) for turn in range(CASES)]
    counts = Counter(programs=1, huge=int(is_huge))
    level = levels[seed % len(levels)] if levels else "bounds"
    for target in targets:
        backend = "cpu" if target == "ranks" else target.removeprefix("export-").partition("-")[0]
        with (
            blaming(target),
            warnings.catch_warnings(action="ignore", category=krn.UnsplitWarning),
            as_gpu("opencl") if target == OPENCL_GPU else nullcontext(),
        ):
            counts += _try_target(text, seed, cases, target, backend, level)
    return counts


def _try_target(text, seed, cases, target, backend, level):
    if backend != "cpu" or target == "ranks" or cases[0].values["sizes"].size >= 1 << 20:
        cases = [own.in_any_order() for own in cases]
    if is_exported := target.startswith("export"):
        cases = [replace(own, empty=(), aliases=(), in_buffers=False) for own in cases]
    is_recorded = RECORDED in text and not is_exported
    # Without checks, a program that faults has no meaning.
    options = {"backend": backend, "check": "bounds" if level == "off" else level}
    with unoptimised() if cases[0].values["sizes"].size < 1 << 20 else nullcontext():
        expected = _outcomes(text, cases, is_recorded, **options, fuse=False)
    pairs = [pair for pair in zip(cases, expected, strict=True) if level != "off" or "fault" not in pair[1]]
    cases, run = [own for own, _ in pairs], partial(_outcomes, backend=backend, check=level, fuse=True)
    with forced(*tiles_for(seed)) as mechanisms, unoptimised() if seed % 3 else nullcontext():
        if is_exported:
            by_rank = [_exported(text, cases, backend, level.replace("full", "bounds"))]
        elif target == "ranks":
            by_rank = simulate(2 + seed % 4, partial(run, text, cases, is_recorded))
        else:
            by_rank = [run(text, cases, is_recorded)]
    for outcomes in by_rank:
        for (own, wanted), found in zip(pairs, outcomes, strict=True):
            _compare(found, wanted, f"with {sorted(mechanisms)} in tiles {tiles_for(seed)} on {own}")
    counts = Counter([target, *(f"{target} {name}" for name in mechanisms), *[f"{target} fused"] * bool(mechanisms)])
    return counts + Counter({"runs": len(pairs), "faulting runs": sum("fault" in wanted for _, wanted in pairs)})


def _in_parts(array):
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _compare(found, expected, where):
    faults = f"{found.get('fault')} for {expected.get('fault')}, {where}"
    require(found.keys() == expected.keys(), "fault missed" if "fault" in expected else "false fault", faults)
    if "fault" in expected:
        require(found["fault"] in (None, expected["fault"]), "wrong fault", faults)
        return
    found, expected = ({name: _in_parts(own) for name, own in each.items()} for each in (found, expected))
    for name, wanted in expected.items():
        bits = [
            np.where(own != own, 0, own).astype(own.dtype).view(f"u{own.itemsize}") for own in (found[name], wanted)
        ]
        wrong = np.argwhere((bits[0] != bits[1]) | ((found[name] != found[name]) != (wanted != wanted)))
        if len(wrong):
            first = tuple(wrong[0].tolist())
            box = f"{len(wrong)} elements in {wrong.min(0)}..{wrong.max(0)}"
            require(
                False, "wrong result", f"{name}{first} is {found[name][first]}, not {wanted[first]}; {box}; {where}"
            )


def _outcomes(text, cases, is_recorded, communicator=None, **options):
    """For each case, each array's contents, or else what tells one fault from another."""
    module, outcomes = krn.compile(text, **options), []
    for own in cases:
        given = (replace(own, in_buffers=True) if is_recorded else own).arguments(communicator)
        try:
            _replay(text, module, given) if is_recorded else module.p(**given)
            krn.sync()
            arrays = {name: own.numpy() if isinstance(own, krn.Buffer) else own for name, own in given.items()}
            outcomes.append({name: own for name, own in arrays.items() if isinstance(own, np.ndarray)})
        except krn.KernelFault as fault:
            names = ("kind", "kernel", "name", "index", "shape", "item", "count", "line", "column", "loops")
            outcomes.append({"fault": [getattr(fault, name) for name in names]})
        except krn.LaunchError as error:
            outcomes.append({"fault": str(error)})
    return outcomes


def _replay(text, module, given):
    with krn.record() as recording:
        for kernel, arguments in re.findall(r"^ +(k\d+)\((.*)\);$", text, re.MULTILINE):
            module[kernel](*(given[name] for name in arguments.split(", ")))
    recording.replay(given["steps"])


def _exported(text, cases, backend, level):
    with tempfile.TemporaryDirectory() as folder, Twins(text, backend, Path(folder), level, only="p") as both:
        found = [both.compare("p", **own.values) for own in cases]  # with a run from Python, whose fusion is counted
    return [{"fault": None} if status else outputs for status, _, outputs in found]
