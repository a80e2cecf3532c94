"""Runs the corpus. See corpus.py for how a program states what it expects."""

import numpy as np
import pytest
from fuzz import comparison, interpreter, values
from fuzz.trial import compile_with_nvrtc
from programs.corpus import FOLDER, PROGRAMS, errors_in, runs_in

import krn
from krn.dsl.layout import dtype_of

RUNS = [run for path in PROGRAMS for run in runs_in(path)]
ONE_RUN_A_KERNEL = list({(run.path, run.kernel): run for run in RUNS}.values())


def name_of(path):
    return str(path.relative_to(FOLDER))


def assert_outputs(run, outputs, stacks):
    for name, expected in run.want.items():
        found = values.from_numpy(outputs[name])
        expected = values.from_numpy(np.array(expected, outputs[name].dtype))
        assert repr(tuple(sorted(found)) if name in stacks else found) == repr(expected), name
    for name, expected in run.near.items():
        tolerance = 32 * np.finfo(outputs[name].dtype).eps
        np.testing.assert_allclose(outputs[name], expected, rtol=tolerance, err_msg=name)


def stacks_of(typed):
    return [each.name for each in typed.parameters if getattr(each, "mode", "") == "push"]


def test_every_program_expects_something():
    assert [path for path in PROGRAMS if not runs_in(path) and not errors_in(path)] == []
    assert [str(run) for run in RUNS if not (run.want or run.near or run.fault or run.prints)] == []


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_run(run, backend, capsys):
    typed, fixed, arguments = run.prepared()
    kernel = krn.load(run.path, check=run.check)[run.kernel]
    fault, outputs = comparison.launched(kernel, typed, arguments | fixed, in_buffers=bool(run.fault))
    assert bool(fault) == bool(run.fault), fault
    if fault:
        text = run.path.read_text("utf-8").splitlines()[fault.line - 1][fault.column - 1 :]
        reported = fault.to_dict() | {"at": text[: len(run.fault.get("at", ""))]}
        assert {key: reported[key] for key in run.fault} == run.fault
    assert_outputs(run, outputs, stacks_of(typed))
    assert capsys.readouterr().out.splitlines() == run.prints


@pytest.mark.parametrize(
    "run", [run for run in RUNS if run.check != "full" and run.path.parent.name != "programs"], ids=str
)
def test_the_reference_interpreter_agrees(run):
    typed, _, arguments = run.prepared()
    if run.fault.get("kernel", "").startswith("spin"):
        with pytest.raises(interpreter.TooLongError):
            interpreter.run(typed, arguments)
        return
    launch = interpreter.run(typed, arguments)
    assert bool(launch.faults) == bool(run.fault) or run.check == "off"
    if run.fault:
        item = min(launch.faults)
        reported = {"item": item, "count": len(launch.faults), "kind": launch.faults[item][0].kind}
        assert reported == reported | {key: run.fault[key] for key in reported if key in run.fault}
    outputs = {
        name: values.to_numpy(memory.cells.values(), arguments[name].dtype).reshape(memory.shape)
        for name, memory in launch.buffers.items()
    }
    for accessor in filter(lambda each: each.name in launch.stacks, typed.parameters):
        slots = list(launch.stacks[accessor.name].memory.cells.values())
        outputs[accessor.name] = values.to_numpy(slots, dtype_of(accessor.element))
    assert_outputs(run, outputs, launch.stacks)


@pytest.mark.parametrize("run", ONE_RUN_A_KERNEL, ids=str)
def test_nvrtc_compiles(run, nvrtc):
    compile_with_nvrtc(krn.load(run.path, check=run.check)[run.kernel], **run.prepared()[1])


@pytest.mark.parametrize("path", list(filter(errors_in, PROGRAMS)), ids=name_of)
def test_errors(path):
    expected = errors_in(path)
    with pytest.raises(krn.CompileError) as caught:
        krn.load(path)
    found = {each.line: f"{each.message}; {each.hint}" for each in reversed(caught.value.diagnostics)}
    shown = {line: expected[line] if expected.get(line, "\0") in text else text for line, text in found.items()}
    assert shown == expected
