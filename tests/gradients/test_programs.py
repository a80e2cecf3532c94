"""Derivatives of whole programs, against differences and against each other."""

import os
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import krn
from krn.cli.main import main
from support.simulated_ranks import simulate

SOURCE = Path(__file__).with_name("programs.krn")
NAMES = [line.split()[1].partition("(")[0] for line in SOURCE.read_text().splitlines() if line.startswith("program")]
SAMPLE = "changed_rows", "counters", "damped", "clamped_rows", "half_rows"
SIZES = {"N": 6, "T": 11}


@cache
def programs(backend):
    return krn.load(SOURCE, backend=backend)


def made_up(program, random):
    """Its inputs by name, and the shapes of its float outputs."""
    found = program.describe(
        **{name: SIZES[name] for name in program.header.symbols},
        **({"steps": 11} if any(own.name == "steps" for own in program.header.parameters) else {}),
    )
    inputs, outputs = {}, {}
    for own in program.header.parameters:
        shape = found.shapes.get(own.name, (3,) if "[" in own.type_text else ())
        if own.kind not in ("write", "reduce"):
            whole = 11 if own.name == "steps" else random.integers(0, SIZES["N"], shape)
            inputs[own.name] = random.uniform(0.2, 0.9, shape) if own.base.is_float else whole
        if own.kind not in ("value", "read") and own.base.is_float:
            outputs[own.name] = shape
    return inputs, outputs


def as_list(results):
    return list(results) if isinstance(results, tuple) else [] if results is None else [results]


def outputs_of(program, inputs, symbols):
    given = {name: np.copy(own) if np.ndim(own) else own for name, own in inputs.items()}
    made = iter(as_list(program(**given, **symbols)))
    changed = (own for own in program.header.parameters if own.kind not in ("value", "read"))
    return {own.name: given[own.name] if own.name in given else next(made) for own in changed}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES if os.environ.get("KRN_TEST_ALL") else SAMPLE)
def test_both_modes_agree_with_differences(backend, name):
    program, random = programs(backend)[name], np.random.default_rng(1)
    inputs, outputs = made_up(program, random)
    symbols, before = (
        {own: SIZES[own] for own in program.header.symbols},
        {name: np.copy(own) for name, own in inputs.items()},
    )
    tangents = {
        name: random.normal(size=np.shape(own)) for name, own in inputs.items() if np.asarray(own).dtype == float
    }
    seeds = {name: random.normal(size=shape) for name, shape in outputs.items()}

    def moved(step):
        return outputs_of(
            program, inputs | {name: inputs[name] + step * own for name, own in tangents.items()}, symbols
        )

    ahead, behind, exact = moved(1e-6), moved(-1e-6), outputs_of(program, inputs, symbols)
    found = as_list(program.jvp(*tangents)(**inputs, **symbols, **{f"d_{name}": own for name, own in tangents.items()}))
    for output, tangent in zip(outputs, found, strict=True):
        assert_allclose(tangent, (ahead[output] - behind[output]) / 2e-6, rtol=1e-5, atol=1e-7)
    gradient = program.vjp(*tangents, value=True)
    values, gradients = gradient(**inputs, **symbols, **{f"d_{name}": own for name, own in seeds.items()})
    forward = sum(np.vdot(*pair) for pair in zip(found, seeds.values(), strict=True))
    assert forward != 0
    assert_allclose(
        sum(np.vdot(*pair) for pair in zip(as_list(gradients), tangents.values(), strict=True)), forward, rtol=1e-10
    )
    for value, expected in zip(as_list(values), exact.values(), strict=True):
        assert_array_equal(value, expected)
    for own in inputs:
        assert_array_equal(inputs[own], before[own])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES if os.environ.get("KRN_TEST_ALL") else SAMPLE[:1])
def test_ranks_give_the_same_gradient(name):
    program, random = programs("cpu")[name], np.random.default_rng(1)
    inputs, outputs = made_up(program, random)
    gradient = program.vjp(*(name for name, own in inputs.items() if np.asarray(own).dtype == float))
    given = inputs | {f"d_{name}": random.normal(size=shape) for name, shape in outputs.items()}
    values = {own.name for own in program.header.parameters if own.kind == "value"}

    def on_ranks(comm):
        buffers = {
            name: krn.buffer(own, comm=comm) for name, own in given.items() if np.ndim(own) and name not in values
        }
        return [own.numpy() for own in as_list(gradient(**given | buffers))]

    # A scatter to indices from data adds in any order.
    tolerance = 1e-13 if "at" in inputs else 0
    for found, expected in zip(simulate(3, on_ranks)[1], as_list(gradient(**given)), strict=True):
        assert_allclose(found, expected, rtol=tolerance)


@pytest.mark.parametrize("name", ["swept_rows", "clamped_rows", "bordered_rows", "half_rows"])
def test_a_turn_keeps_to_its_rows(name, capsys):
    """Or else the time grows as the square of the turns."""
    with pytest.raises(SystemExit):
        main(["explain", str(SOURCE), name, "--vjp", "x", "N=6", "T=11"])
    in_loops = re.findall(r"(?m)^ +\d+ {4,}((?:launch|allocate) .*)", capsys.readouterr().out)
    assert len(in_loops) > 2
    assert not [own for own in in_loops if re.search(r"^allocate .*\bT\b|\b0\.\.[(2* ]*T\b", own)]
