"""A short, fixed run of the fuzzer. `python -m fuzz`, in tests/, makes long ones."""

import sys

import pytest

from fuzz import generator, nests, pieces, schedules, steps, trial
from support import machine
from support.processes import run


def tried(seeds, target):
    return sum(trial.try_program(pieces.source_of(generator.program(seed)), seed, [target])[target] for seed in seeds)


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 100])
def test_the_analysis_is_sound(first):
    assert tried(range(first, first + 60), "analysis") > 50


@pytest.mark.slow
def test_formulas_and_footprints_hold_for_many_launches_of_a_kernel():
    assert sum(trial.try_steps(steps.source(seed), seed)["analysis"] for seed in range(40)) > 300


@pytest.mark.slow
def test_back_ends_agree_with_the_interpreter(backend):
    assert tried(range(1000, 1060 if backend == "cpu" else 1020), backend) > 15


@pytest.mark.slow
def test_random_schedules_keep_the_bits_and_the_fault_on_the_cpu():
    assert sum(schedules.try_nest(nests.source(seed), seed, "cpu")["cpu"] for seed in range(10)) > 7


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        (  # a loop that both writes and assigns stays with what needs its result
            "for j in 0..M { var s = 0.0; for k in 0..L { s = a[k, j] - s; z[i, j, 0, k] = s; }"
            " y[i, j, 0] = s + v[j]; }",
            [("fission", "body", "j")],
        ),
        (  # an empty stage is dropped, and not another of its name
            "for e in 0..M { z[i, 0, 0, e] = v[e]; } for k in 0..L { z[i, 1, 0, k] = a[i, k]; }",
            [("distribute", "body", "k"), ("strip_mine", "k", "k", 4), ("distribute", "k.steps", "k")],
        ),
    ],
)
def test_what_the_fuzzer_has_found(body, steps):
    source = nests.head_for("f32") + f" over (i in 0..N) {{ {body} }}"
    plain, found = (
        schedules.launched(source, nests.arguments(5, "f4"), "cpu", lambda *_, own=own: own)[1]
        for own in ((), tuple(steps))
    )
    assert plain["z"].any() and all(plain[name].tobytes() == found[name].tobytes() for name in "yz")


@pytest.mark.slow
def test_random_gpu_schedules_keep_them_too_and_have_no_race():
    """Under Oclgrind, since PoCL miscompiles some barriers. Oclgrind cannot run all that its optimiser makes."""
    machine.require_backend("opencl")
    oclgrind = [machine.require_program("oclgrind"), "--data-races", "--build-options", "-O0"]
    options = ["--nests", "--targets", trial.OPENCL_GPU, "--count", "4", "--jobs", "0", "--no-shrink"]
    done = run([*oclgrind, sys.executable, "-m", "fuzz", *options], cwd=machine.ROOT / "tests")
    assert done.returncode == 0 and "opencl: 4" in done.stdout, done.stdout + done.stderr
    assert "Kernel:" not in done.stderr, done.stderr  # as each of its findings has


@pytest.mark.slow
def test_nvrtc_compiles_random_programs(nvrtc):
    assert tried(range(2000, 2020), "nvrtc") > 15
