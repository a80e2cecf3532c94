"""All that is asked of one program."""

import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

import krn
from fuzz import comparison, interpreter, schedules, soundness, steps
from fuzz.arguments import arguments
from fuzz.findings import FindingError, require
from krn.compiler.formula import evaluate
from krn.compiler.instance import Instance
from krn.compiler.modules import check_module
from krn.compiler.program.guards import guards_of
from krn.dsl.limits import deep_recursion
from krn.dsl.loading import source_from_text
from krn.dsl.module import check_source
from krn.runtime.kernels.emitting import sources_of
from support.irregular import eagerly
from support.machine import as_gpu
from support.simulated_ranks import simulate

OPENCL_GPU = "opencl-gpu"  # for nests: a GPU's schedules on any OpenCL device
# `nvrtc` only compiles. `ranks` is the CPU on 2 to 5 simulated ranks, which inspect even small buffers.
TARGETS = ("analysis", "cpu", "opencl", OPENCL_GPU, "cuda", "nvrtc", "ranks")
LEVELS = ("off", "bounds", "full")


def try_program(source, seed, targets, levels=()):
    """Raises `FindingError`, or returns counts of what was tried. Without `levels`, the seed picks them."""
    with blaming("generator"):
        module = check_source(source_from_text(source), Path())
        typed = module.kernel("k", {}, {})
        given = arguments(typed, seed)
        launch = interpreter.run(typed, given)
    with blaming("analysis"):
        try:
            check_module(module)
        except krn.CompileError as error:
            may_be_certain = launch.faults or not launch.items or "race" in error.diagnostics[0].message
            require(may_be_certain, "sound program refused", error)
            return Counter(refused=1)
    counts = Counter(programs=1, faulting=int(bool(launch.faults)), racing=int(launch.has_race()))
    if not levels:
        defined = comparison.levels_for(launch)
        levels = Random(seed).sample(defined, min(len(defined), 1 + ("loose" in source)))
    for target in targets:
        if target == "analysis":
            with blaming(target), deep_recursion():
                _try_analysis(Instance(typed), given, launch, Random(seed), {})
        elif target == "nvrtc":
            with blaming(target):
                compile_with_nvrtc(krn.compile(source, check=levels[0]).k)
        elif target == "ranks":
            with eagerly(lists=seed % 3 > 0):
                if not simulate(2 + seed // 4 % 4, partial(_try_backend, source, given, launch, target, levels, seed))[
                    0
                ]:
                    continue
        elif not _try_backend(source, given, launch, target, levels, seed):
            continue
        counts[target] += 1
    return counts


def try_nest(source, seed, targets, levels=()):
    """As `try_program`, for a source from `nests`."""
    counts = Counter()
    for target in targets:
        with blaming(target), as_gpu("opencl") if target == OPENCL_GPU else nullcontext():
            counts += schedules.try_nest(source, seed, target.partition("-")[0])
    return counts


def try_steps(source, seed, targets=(), levels=()):
    """As `try_program`, for a source from `steps`. It tries only the analysis, on many launches of one instance."""
    random, counts, answers = Random(seed), Counter(programs=1), {}
    with blaming("generator"):
        try:
            typed = check_source(source_from_text(source), Path()).kernel("k", {}, {})
            instance = Instance(typed)
        except krn.CompileError:
            return Counter(refused=1)
    guards = guards_of(instance.signature)
    for known in (steps.scalars(random) for _ in range(steps.LAUNCHES)):
        if all(evaluate(guard.condition, known) for guard in guards) and steps.is_quick(instance.signature, known):
            with blaming("analysis", f"{known}: "), suppress(interpreter.TooLongError):
                given = steps.arguments(typed, known, random)
                launch = interpreter.run(typed, given, max_trips=100)
                _try_analysis(instance, given, launch, random, answers)
                for pair in ("ab", "bc") if launch.items and not launch.has_race() else ():
                    soundness.check_own_elements(instance, known, launch, *pair)
                counts.update(analysis=1, faulting=int(bool(launch.faults)))
    return counts


def compile_with_nvrtc(kernel, **types_and_constants):
    from krn.backends.cuda import nvrtc

    options, specialization = kernel.options, kernel.specialize(**types_and_constants)
    sources = list(sources_of(specialization, "cuda", options.kernel_check, options.fast_math).values())
    for source in sources[kernel.header.is_program :]:  # a program's first has the host's steps
        assert nvrtc.compile_cuda(source)


def _try_analysis(instance, given, launch, random, answers):
    known = {name: int(value) for name, value in given.items() if isinstance(value, int | np.integer)}
    known = {name: value for name, value in known.items() if name not in launch.stacks}
    soundness.check_proofs(instance, known, launch)
    soundness.check_overwritten(instance, known, launch)
    if launch.items:
        soundness.check_conditions(instance, known, launch, answers)
    if launch.items and not launch.has_race():
        for _ in range(3):
            part = soundness.random_part(instance.signature, known, launch, random)
            soundness.check_footprints(instance, known, given, launch, *part)
            if ranges := steps.ranges_around(instance.signature, known, random):
                part = soundness.random_part(instance.signature, known, launch, random, random.choice((0, 2)))
                soundness.check_footprints(instance, known, given, launch, *part, ranges)


def _try_backend(source, given, launch, backend, levels, seed, comm=None):
    in_buffers, views = seed % 2 or comm or krn.size() > 1, Random(seed) if seed % 4 == 3 else None
    defined, first = comparison.levels_for(launch), None
    levels = [level for level in defined if level in levels]
    implied = ("M", "K") * ("shape" in given)
    given = {name: own for name, own in given.items() if name not in implied and "_default" not in name}
    for level in levels:
        with blaming(backend, f"check={level}: "):
            kernel = krn.compile(source, backend="cpu" if comm else backend, check=level).k
            fault, outputs = comparison.launched(kernel, launch.kernel, given, in_buffers, views, comm)
            comparison.check_fault(fault, launch, level)
            if "bounds" in defined and not (fault and (launch.looped_after_fault or not in_buffers)):
                comparison.check_outputs(outputs, launch)
                comparison.check_same_bits(outputs, first := first or outputs)
    return bool(levels)


@contextmanager
def blaming(target, preface=""):
    try:
        yield
    except FindingError as error:
        raise FindingError(f"{target}: {error.kind}", f"{preface}{error.detail}") from None
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{target}: {type(error).__name__} in {Path(last.filename).stem}.{last.name}"
        raise FindingError(kind, preface + "".join(traceback.format_exception(error, limit=-5))[-3000:]) from None
