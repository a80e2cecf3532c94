"""What to tell someone who writes krn as if it were Python, C, CUDA, GLSL or Rust."""

from __future__ import annotations

import re
from collections.abc import Sequence


def _each(names: str, hint: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), hint)


def _written(names: str, text: str) -> dict[str, str]:
    return _each(names, f"write `{text}`")


_CALLED_ELSEWHERE = {
    "f16": "half float16", "bf16": "bfloat16", "f32": "float float32 real", "f64": "double float64",
    "c64": "complex64 cfloat", "c128": "complex complex128 cdouble", "i8": "char int8", "i16": "short int16",
    "i32": "int int32", "i64": "long int64 isize", "u8": "uchar byte uint8", "u16": "ushort uint16",
    "u32": "uint unsigned uint32", "u64": "ulong usize size_t uint64", "true": "True", "false": "False",
    "pi": "M_PI", "inf": "INFINITY infinity", "abs": "fabs fabsf", "min": "fmin fminf minimum",
    "max": "fmax fmaxf maximum", "clamp": "clip", "mix": "lerp", "log": "ln", "pow": "power", "round": "rint",
    "sign": "sgn signum", "lgamma": "gammaln loggamma", "rsqrt": "inversesqrt", "asin": "arcsin", "acos": "arccos",
    "atan": "arctan", "atan2": "arctan2", "print": "printf println", "barrier": "__syncthreads syncthreads",
    "arg": "angle phase", "conj": "conjugate",
}  # fmt: skip
# The nearest built-in to many of these is another function.
_NAMES = {
    **{other: f"did you mean `{own}`?" for own, others in _CALLED_ELSEWHERE.items() for other in others.split()},
    **{name: f"add `import std.{name};`" for name in ("random", "linalg", "grid", "fft", "scan", "blas")},
    **_each("rand randn uniform", "random numbers come from `import std.random;`"),
    **_each("np numpy math torch std", "built-ins need no prefix: write `sin(x)` or `pi`"),
    **_each("threadIdx blockIdx blockDim gridDim get_global_id", "a work-item's position is `i` in `over (i in 0..N)`"),
    **_each("vec2 vec3 vec4 float2 float3 float4 mat3 mat4", "a vector is a fixed array: `f32[3]`, or `[x, y, z]`"),
    **_each("length size", "`len(a)` counts elements, and `norm(v)` measures a vector"),
    **_each("mean average", "divide a `sum` by the count"),
    "swap": "a program swaps buffers, outside its `over` blocks; values trade places with `(a, b) = (b, a);`",
    **_written("where select", "c ? a : b"),
    **_written("imag", "z.im"),
    **_written("polar rect", "r * exp(1.0j * angle)"),
    **_written("mod fmod", "a % b"),
    **_written("gamma tgamma", "exp(lgamma(x))"),
    **_written("fract frac", "x - floor(x)"),
    **_written("asinh arcsinh", "log(x + hypot(x, 1.0))"),
    **_written("acosh arccosh", "log(x + sqrt(x * x - 1.0))"),
    **_written("atanh arctanh", "(log1p(x) - log1p(-x)) / 2.0"),
    **_written("sinc", "x == 0.0 ? 1.0 : sin(x) / x"),
    **_written("exp10", "10.0 ** x"),
    **_written("square sqr", "x ** 2"),
    **_written("sigmoid", "1.0 / (1.0 + exp(-x))"),
    **_written("relu", "max(x, 0.0)"),
    **_written("normalize", "v / norm(v)"),
    **_written("isfinite", "abs(x) < inf"),
    **_written("tau", "2.0 * pi"),
}

_CHOICE = "a choice is written `c ? a : b`"
_LOOP = "a range is written `k in 0..N`, and does not include its end"
_CAST = "a cast is written as a call: `f32(x)`"
# The first that matches counts. Each is sought in the statement so far, with a `§` before the unexpected token.
_SYNTAX = (
    (r"§ and$", "write `&&`"),
    (r"§ or$", "write `||`"),
    (r"\bnot §", "write `!`, as in `!(a < b)`"),
    (r"§ elif$|^elif .*§", "write `else if`"),
    (r"^§ (def|func|function|void)$", "a function is written `fn name(x: f32) -> f32 { ... }`"),
    (r"^§ (let|var)$", "outside a body, a name is declared with `const`"),
    (r"^import \w+ §", 'write `import std.random;` or `import "physics.krn";`'),
    (r"\*\* § =$", "write `x = x ** n`"),
    (r"\+ § \+$|- - § [;)]$", "write `k += 1` or `k -= 1`"),
    (r"^for § \($|\.\. § =$|\bin (?!.*\.\.).*§ [{),]$", _LOOP),
    (r"\bover §", "a domain is written `over (i in 0..N)`"),
    (r"^(if|while|else) .*§ =$", "a comparison is written `==`"),
    (r"^(if|while|else) .*§ \w+$", "its body needs braces"),
    (r"^let mut §", "a name that changes is declared with `var`"),
    (r"^(let|var) \w+ § ,$", "several names go in brackets: `let (a, b) = f();`"),
    (r"^return .*§ ,$", "several results go in brackets: `return (a, b);`"),
    (r"^\w+ § :$", "declare it with `let` or `var`; a struct is written `Name(field = value)`"),
    (r"§ as$|\( ([iuf]\d+|int|float|double) \) § [\w.]+$", _CAST),
    (r"\[ [^]]*§ :$", "a span is written `a[begin..end]`"),
    (r"§ @$", "a product of matrices is written `sum(a[i, k] * b[k, j] for k in 0..K)`"),
    (r"^(let|var|const|return) .*\w § \{$", "a struct is written `Name(field = value)`"),
    (r"^(let|var|const) \w+ : § \[$", "a fixed array's type is written `f32[3]`"),
    (r"^(kernel|program|fn|buffer) .*\] § \[$", "axes share one pair of brackets: `f32[H, W]`"),
    (r"^(kernel|program|fn) .*: § in$", "the modes are `read`, `write`, `readwrite`, `reduce`, `atomic` and `push`"),
    (r"^(kernel|program|fn) .*[(,] \w+ § [\w),]+$", "a parameter is written `x: f32`, or `a: read f32[N]`"),
    (r"^(kernel|program) .*§ ->$", "its results are parameters, such as `total: write f32`"),
    (r"\bborder § [-\d.]+$", "a constant border is written `border fill(1.0)`"),
    (r"= .*§ if$|^return .*§ if$|= § if$", _CHOICE),
)


def for_name(name: str) -> str:
    """Of a name that nothing defines."""
    return _NAMES.get(name, "")


def for_syntax(before: Sequence[str], unexpected: str) -> str:
    """`before` has the tokens of the statement or the definition so far."""
    text = " ".join([*before, "§", unexpected])
    return next((hint for pattern, hint in _SYNTAX if re.search(pattern, text)), "")
