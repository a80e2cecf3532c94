"""`pow` with a constant exponent needs no call, and keeps its accuracy and its special cases."""

import numpy as np
import pytest

import krn
from krn.compiler import ir
from krn.compiler.signature import Variant
from krn.compiler.traverse import expressions_of, subexpressions, walk

CHEAP = [-8, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3, 7, 15.5, 16]


def kernel_for(exponents, type_):
    powers = ", ".join(f"pow(x[i], {exponent})" for exponent in exponents)
    header = f"kernel k(x: read {type_}[N], y: write {type_}[N, {len(exponents)}]) over (i in 0..N)"
    return krn.compile(f"{header} {{ y[i] = [{powers}]; }}").k


@pytest.mark.parametrize(("exponents", "calls"), [(CHEAP, 0), ([-9, -2.5, 0.3, 17, "inf", "nan"], 6)])
def test_which_exponents_need_a_call(exponents, calls):
    built, _ = kernel_for(exponents, "f32").specialize().instance.build(Variant())
    nodes = [node for each in walk(built.body) for expr in expressions_of(each) for node in subexpressions(expr)]
    assert sum(isinstance(node, ir.Op) and node.name == "pow" for node in nodes) == calls


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_accuracy_and_special_cases(backend, dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    any_bits = random.integers(0, 256, 20_000 * info.bits // 8, "u1").view(dtype)
    special = np.array([0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype)
    x = np.concatenate([special, -special, any_bits[np.isfinite(any_bits)], random.uniform(0, 4, 20_000).astype(dtype)])
    found = kernel_for(CHEAP, f"f{info.bits}")(x)
    with np.errstate(all="ignore"):
        exact = np.power(x[:, None].astype(np.longdouble), np.array(CHEAP, np.longdouble))
        rounded = exact.astype(dtype)
        ulps = np.abs(found - exact) / np.spacing(np.minimum(np.abs(rounded), info.max / 2))
    numbers = ~np.isnan(rounded)
    assert np.array_equal(np.isnan(found), ~numbers)
    assert np.array_equal(np.signbit(found[numbers]), np.signbit(rounded[numbers]))
    assert np.all((found == rounded) | (ulps <= 16), where=numbers)
