"""Conversions and arithmetic on all 65,536 values, against NumPy and ml_dtypes."""

from functools import cache

import numpy as np
import pytest
from fuzz.trial import compile_with_nvrtc
from scipy.special import erf

import krn
from krn.backends.cpu.device import CpuDevice
from krn.backends.cpu.emit import emit
from krn.backends.cpu.native import compile_object
from krn.backends.cpu.target import host_target
from krn.backends.export.processors import PROCESSORS
from krn.compiler.signature import Variant
from krn.dsl import arithmetic
from krn.dsl.halves import shortest
from krn.dsl.types import SCALARS
from krn.runtime.arrays.dtypes import type_of
from krn.runtime.arrays.host import converted
from krn.runtime.devices import host
from support.halves import all_values, assert_same, assert_within_an_ulp, both_halves

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EXACT = {
    "a + b": np.add,
    "a - b": np.subtract,
    "a * b": np.multiply,
    "a / b": np.divide,
    "a * b + a": lambda a, b: a * b + a,
    "sqrt(a)": lambda a, _: np.sqrt(a),
    "-abs(a)": lambda a, _: -abs(a),
    "floor(a)": lambda a, _: np.floor(a),
    "round(a)": lambda a, _: np.rint(a),
    "a ** 2": lambda a, _: a * a,
    "min(a, b)": lambda a, b: arithmetic.least(a.astype("f4"), b.astype("f4")).astype(a.dtype),
    "copysign(a, b)": np.copysign,
    "a < b ? a : b": lambda a, b: np.where(a < b, a, b),
    "T(a == b || isinf(a))": lambda a, b: ((a == b) | np.isinf(a)).astype(a.dtype),
    "T(i32(a))": lambda a, _: (
        np.trunc(np.nan_to_num(a.astype("f8")).clip(-(2**31), 2**31 - 1)).astype("i4").astype(a.dtype)
    ),
}
APPROXIMATE = {
    "exp(a)": np.exp,
    "log(a)": np.log,
    "tanh(a)": np.tanh,
    "erf(a)": erf,
    "rsqrt(a)": lambda a: 1 / np.sqrt(a),
}
STORES = "".join(f"y[{row}, i] = {text};" for row, text in enumerate(EXACT | APPROXIMATE))
SOURCE = f"""
kernel operations<T>(x: read T[N], others: read T[N], y: write T[{len(EXACT | APPROXIMATE)}, N]) over (i in 0..N) {{
    let a = x[i];
    let b = others[i];
    {STORES}
}}
kernel conversions<T>(
    x: read T[N], singles: read f32[N], doubles: read f64[N], signed: read i64[N], unsigned: read u64[N],
    up: write f32[N], down: write T[6, N],
) over (i in 0..N) {{
    up[i] = f32(x[i]);
    down[0, i] = T(singles[i]);
    down[1, i] = T(doubles[i]);
    down[2, i] = T(signed[i]);
    down[3, i] = T(unsigned[i]);
    down[4, i] = T(i32(signed[i]));
    down[5, i] = T(bf16(f16(x[i])));
}}
"""
module = cache(lambda: krn.compile(SOURCE))


@both_halves
def test_operations(backend, dtype):
    a = np.tile(all_values(dtype), 2)
    b = np.concatenate([np.random.default_rng(0).permutation(all_values(dtype)), np.roll(all_values(dtype), 3)])
    rows = iter(module().operations(a, b))
    for text, function in EXACT.items():
        assert_same(next(rows), function(a, b), text)
    for text, function in APPROXIMATE.items():
        assert_within_an_ulp(next(rows), function(a.astype("f8")), text)


@cache
def around_ties(dtype):
    """In each type, the numbers midway between halves and their neighbours, with the halves that they round to."""
    lower = all_values(dtype)[: np.array(np.inf, dtype).view("u2")]
    upper, below = (lower.view("u2") + 1).view(dtype), lower.astype("f8")
    ties = below + np.append(np.diff(below), below[-1] - below[-2]) / 2
    even = np.where(lower.view("u2") & 1, upper, lower)
    cases = {}
    for name in ("f4", "f8", "i8", "u8", "i4"):
        is_held = ties >= 0 if name[0] == "f" else (ties % 1 == 0) & (ties < np.iinfo(name).max)
        own = ties[is_held].astype(name)
        sides = [np.nextafter(own, 0), np.nextafter(own, np.inf)] if name[0] == "f" else [own - 1, own + 1]
        given, expected = (
            np.concatenate([own, *sides]),
            np.concatenate([each[is_held] for each in (even, lower, upper)]),
        )
        if name[0] != "u":
            given, expected = np.concatenate([given, -given]), np.concatenate([expected, -expected])
        ends = [np.inf, -np.inf, np.nan, np.finfo(name).max, 1e-45] if name[0] == "f" else [0, np.iinfo(name).max]
        ends = np.array(ends, name)
        cases[name] = np.concatenate([ends, given]), np.concatenate([ends.astype(dtype), expected])
    return cases


def check_conversions(dtype):
    cases, size = around_ties(dtype), len(around_ties(dtype)["f4"][0])
    given, expected = ({name: np.resize(pair[side], size) for name, pair in cases.items()} for side in (0, 1))
    x = np.resize(all_values(dtype), size)
    up, down = module().conversions(x, *(given[name] for name in ("f4", "f8", "i8", "u8")))
    assert_same(up, x.astype("f4"))
    assert_same(expected["f4"], given["f4"].astype(dtype))
    for row, name in enumerate(("f4", "f8", "i8", "u8")):
        assert_same(down[row], expected[name], name)
    fits = given["i8"] == given["i8"].astype("i4")
    assert_same(down[4][fits], expected["i8"][fits])
    assert_same(down[5], x.astype("f4").astype("f2").astype("f4").astype("bfloat16").astype("f4").astype(dtype))


@both_halves
def test_conversions_round_once(backend, dtype):
    check_conversions(dtype)


@both_halves
def test_conversions_on_a_processor_without_instructions_for_them(dtype, monkeypatch):
    if not host_target().is_x86:
        pytest.skip("every ARM has them")
    plain = CpuDevice(PROCESSORS["x86-64"])
    monkeypatch.setattr(host(), "_chosen_target", plain.target)
    monkeypatch.setitem(vars(host()), "fingerprint", plain.fingerprint)
    monkeypatch.setitem(globals(), "module", lambda: krn.compile(SOURCE))
    check_conversions(dtype)


@both_halves
def test_the_host_and_constants_round_alike(dtype):
    type_ = type_of(dtype)
    for name, (given, expected) in around_ties(dtype).items():
        assert_same(converted(given, dtype), expected, name)
        some = [arithmetic.convert(number, type_) for number in given[::61].tolist()]
        assert_same(np.array(some).astype(dtype), expected[::61], name)
    for pattern, value in list(enumerate(all_values(dtype).astype("f8").tolist()))[::7]:
        if value == value:
            assert arithmetic.bitcast(value, type_, SCALARS["u16"]) == pattern
            assert repr(arithmetic.bitcast(pattern, SCALARS["u16"], type_)) == repr(value)
            assert arithmetic.convert(shortest(value, type_), type_) == value


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_other_processors_need_no_library(name, nvrtc):
    compile_with_nvrtc(module().conversions, T=name)
    instance = module().conversions.specialize(T=name).instance
    kernel, _ = instance.build(Variant(instance.unproved(None), small=True))
    for target in map(PROCESSORS.get, ("x86-64-v4", "neoverse-v2")):
        code = compile_object(emit(kernel, target), target)
        assert b"__trunc" not in code and b"__extend" not in code
