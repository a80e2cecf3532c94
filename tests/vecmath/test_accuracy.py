"""Every math function against a more precise reference, on every back end."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn

# OpenCL's full-profile limits, in units in the last place.
LIMITS = {
    "rsqrt": 2, "exp": 3, "exp2": 3, "expm1": 3, "log": 3, "log2": 3, "log10": 3, "log1p": 2, "pow": 16,
    "sin": 4, "cos": 4, "tan": 5, "asin": 4, "acos": 4, "atan": 5, "atan2": 6,
    "sinh": 4, "cosh": 4, "tanh": 5, "erf": 16, "erfc": 16, "cbrt": 2, "hypot": 4,
    "lgamma": 16,  # OpenCL sets none
}  # fmt: skip
BINARY = {"pow", "atan2", "hypot", "mod"}
REFERENCES = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.array([long_erf(value) for value in x]),
    "erfc": lambda x: np.array([long_erfc(value) for value in x]),
    "lgamma": lambda x: np.array([long_lgamma(value) for value in x]),
}
FLOATS = [np.float32, np.float64]

needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is too short here")


def long_erf(x):
    if x == 0 or not abs(x) < 7:
        return x if x == 0 else np.sign(x)
    with mpmath.workprec(80):
        return np.longdouble(mpmath.nstr(mpmath.erf(float(x)), 24))


def long_erfc(x):
    if not abs(x) < 28:
        return 1 - np.sign(x)
    with mpmath.workprec(80):
        return np.longdouble(mpmath.nstr(mpmath.erfc(float(x)), 24))


def long_lgamma(x):
    if not np.isfinite(x) or (x <= 0 and x == np.floor(x)):
        return abs(x) + np.inf
    with mpmath.workprec(80):
        return np.longdouble(mpmath.nstr(mpmath.loggamma(float(x)).real, 24))


def special_values(dtype):
    info = np.finfo(dtype)
    edges = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 1.5, 2, 3, 1 / info.eps + 1, info.max, np.inf]
    edges = np.array([*edges, np.nextafter(dtype(1), dtype(0)), 1 + info.eps, np.nan], dtype)
    return np.concatenate([edges, -edges])


def spread(rng, dtype, count):
    """Any bits at all, moderate sizes, and the places where formulas change, overflow or cancel."""
    info, word = np.finfo(dtype), np.dtype(f"u{np.dtype(dtype).itemsize}")
    sign = rng.choice([-1, 1], count)
    groups = [
        rng.integers(0, np.iinfo(word).max, count, word).view(dtype),
        sign * 2.0 ** rng.uniform(-30, 50, count),
        sign * 2.0 ** rng.uniform(info.minexp - info.nmant, info.minexp + 2, count),
        sign * (1 + rng.uniform(-1, 1, count) * 2.0 ** -rng.uniform(0, info.nmant, count)),
        rng.uniform(-1, 1, count),
        rng.uniform(-7, 7, count),
        rng.uniform(-1.25, 1.25, count) * info.maxexp,
        np.round(2.0 ** rng.uniform(0, 50, count)) * (np.pi / 2),
    ]
    return np.concatenate([group.astype(dtype) for group in groups])


def arguments(name, dtype, count):
    rng, special = np.random.default_rng(1), special_values(dtype)
    x = spread(rng, dtype, count)
    if name not in BINARY:
        # The floats of each type that lie nearest to a multiple of pi/2.
        hardest = np.ldexp(16367173, 72) if dtype == np.float32 else np.ldexp(6381956970095103, 797)
        return [np.concatenate([special, x, [dtype(hardest)]])]
    with np.errstate(all="ignore"):
        if name == "pow":
            related = rng.uniform(-1.2, 1.2, len(x)) * np.finfo(dtype).maxexp / np.log2(abs(x))
            related[::3] = np.round(related[::3])
        else:
            related = x * rng.uniform(-3, 3, len(x))
        seconds = [np.tile(special, len(special)), rng.permutation(x), related.astype(dtype)]
    return [np.concatenate([np.repeat(special, len(special)), x, x]), np.concatenate(seconds)]


def reference(name, operands):
    function = REFERENCES.get(name) or getattr(np, name)
    with np.errstate(all="ignore"):
        return function(*(operand.astype(np.longdouble) for operand in operands))


def ulp_errors(result, exact):
    """Infinite where a NaN or the sign of a zero is wrong. An infinity counts as the next float after the largest."""
    info = np.finfo(result.dtype)
    beyond = np.ldexp(np.longdouble(1), info.maxexp)
    with np.errstate(all="ignore"):
        got, wanted = np.clip(result.astype(np.longdouble), -beyond, beyond), np.clip(exact, -beyond, beyond)
        exponent = np.clip(np.frexp(np.maximum(abs(wanted), info.tiny))[1], None, info.maxexp)
        errors = abs(got - wanted) / np.ldexp(np.longdouble(1), exponent - 1 - info.nmant)
    wrong = np.isnan(result) | (np.signbit(result) != np.signbit(exact)) | (np.isinf(exact) & ~np.isinf(result))
    return np.where(np.isnan(exact), np.where(np.isnan(result), 0, np.inf), np.where(wrong, np.inf, errors))


def evaluate(name, operands, **options):
    call = "x[i] % y[i]" if name == "mod" else f"{name}(x[i], y[i])" if name in BINARY else f"{name}(x[i])"
    source = f"kernel k<T>(x: read T[N], y: read T[N], out: write T[N]) over (i in 0..N) {{ out[i] = {call}; }}"
    return krn.compile(source, **options).k(operands[0], operands[-1])


@needs_long_double
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", LIMITS)
def test_error_is_within_the_limit_over_the_whole_range(backend, name, dtype):
    operands = arguments(name, dtype, 300 if name in ("erf", "erfc", "lgamma") else 4000)
    if name == "erfc":
        operands[0][-600:] = np.linspace(0, 10.2 if dtype == np.float32 else 27.4, 600)
    result, exact = evaluate(name, operands, backend=backend), reference(name, operands)
    if (backend, name) == ("opencl", "log1p"):
        # PoCL gives +0 for the least negative denormal, which is within OpenCL's limit.
        result = np.where((result == 0) & (exact < 0), -result, result)
    errors = ulp_errors(result, exact)
    if name == "lgamma":  # Near its zeros below -2, the error is that of the terms that cancel.
        cancels = (operands[0] > -20) & (operands[0] < -2) & np.isfinite(exact)
        with np.errstate(all="ignore"):
            terms = np.maximum(abs(exact), np.maximum(reference(name, [abs(operands[0])]), 1))
            errors = np.where(cancels, abs(result - exact) / np.spacing(terms.astype(dtype)), errors)
    worst = errors.argmax()
    assert errors[worst] <= LIMITS[name], [operand[worst] for operand in operands]


@pytest.mark.parametrize("dtype", FLOATS)
def test_remainder_is_numpys(backend, dtype):
    operands = arguments("mod", dtype, 4000)
    with np.errstate(all="ignore"):
        expected = np.mod(*operands)
    result = evaluate("mod", operands, backend=backend)
    assert_array_equal(result, expected)
    assert_array_equal(np.signbit(result[result == 0]), np.signbit(expected[result == 0]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["rsqrt", "log", "pow", "sin", "hypot", "mod", "lgamma"])
def test_a_result_does_not_depend_on_its_neighbours(name, dtype):
    operands = arguments(name, dtype, 100)
    order = np.random.default_rng(2).permutation(len(operands[0]))[:-3]
    shuffled = evaluate(name, [operand[order] for operand in operands], backend="cpu")
    assert_array_equal(shuffled, evaluate(name, operands, backend="cpu")[order])


@pytest.mark.parametrize("dtype", FLOATS)
def test_results_that_are_floats_are_exact_on_the_cpu(dtype):
    def on_cpu(name, *operands):
        return evaluate(name, [np.array(operand, dtype) for operand in operands], backend="cpu").tolist()

    counts = list(range(11))
    assert on_cpu("log10", [10**k for k in counts]) == counts
    assert on_cpu("log2", [2**k for k in counts]) == counts
    assert on_cpu("exp2", counts) == [2**k for k in counts]
    assert on_cpu("exp", [0]) == on_cpu("cos", [0]) == on_cpu("erf", [9]) == on_cpu("tanh", [30]) == [1]
    assert on_cpu("cbrt", [k**3 for k in range(-200, 200)]) == list(range(-200, 200))
    assert on_cpu("erfc", [0, -9]) + on_cpu("lgamma", [1, 2]) == [1, 2, 0, 0]
    pairs = [(x, y) for x in range(-300, 300) for y in range(24) if abs(x**y) < 2**24]
    assert on_cpu("pow", *zip(*pairs, strict=True)) == [x**y for x, y in pairs]


@pytest.mark.parametrize("name", ["pow", "hypot", "exp", "log", "sin"])
def test_fast_math_is_still_close(backend, name):
    operands = list(np.random.default_rng(3).uniform(1.5, 3, (1 + (name in BINARY), 100)).astype("f4"))
    result = evaluate(name, operands, backend=backend, fast_math=True)
    assert abs(result / reference(name, operands) - 1).max() < 1e-3


def test_a_build_with_fast_math_leaves_no_trace_in_a_later_one(backend):
    source = "kernel fading(x: read f32[N], y: write f32[N]) over (i in 0..N) { y[i] = exp(x[i]); }"
    x = np.array([-90], "f4")  # the result is a denormal
    krn.compile(source, fast_math=True).fading(x)
    assert krn.compile(source).fading(x)[0] == pytest.approx(np.exp(-90), rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_result_is_rounded_before_it_is_used(backend, dtype):
    calls = [f"{name}(x[i], x[i])" if name in BINARY else f"{name}(x[i])" for name in LIMITS]
    source = "kernel k<T>(x: read T[N], y: write T[N, {}]) over (i in 0..N) {{ y[i] = [{}]; }}"
    x = np.random.default_rng(4).uniform(0.1, 0.9, 300).astype(dtype)
    alone, added = (
        krn.compile(source.format(len(calls), ", ".join(own + end for own in calls))).k(x) for end in ("", " + x[i]")
    )
    assert_array_equal(added, alone + x[:, None])


def test_rsqrt_has_the_same_bits_where_its_argument_is_known_to_be_normal(backend):
    source = """kernel k(x: read f32[N], small: f32, y: write f32[N, 3]) over (i in 0..N) {
        let a = x[i];
        y[i] = [rsqrt(fma(a, a, 0.25)), rsqrt(fma(a, a, small)), rsqrt(fma(a, a, 1e-40))];
    }"""
    x = np.concatenate([[0], arguments("rsqrt", np.float32, 100)[0]], dtype="f4")
    y = krn.compile(source).k(x, 0.25)
    assert_array_equal(y[:, 0], y[:, 1])
    assert y[0, 2] == pytest.approx(1e20, rel=1e-4)
