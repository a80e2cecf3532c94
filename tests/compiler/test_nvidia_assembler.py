"""NVIDIA's assembler miscompiles some PTX, so no spelling may lead to it."""

import re

import pytest

import krn

SPELLINGS = [
    "x < 0 ? -x : x",
    "x <= 0 ? 0 - x : x",
    "abs(x)",
    "max(x, -x)",
    "-min(x, -x)",
    "(x ^ (x >> TOP)) - (x >> TOP)",
    "(x + (x >> TOP)) ^ (x >> TOP)",
    "(x ^ (x >> 63)) - (x >> 63)",
    "(x ^ (x >> 200)) - (x >> 200)",
    "sum((x ^ (x >> n)) - (x >> n) for n in TOP - 1..TOP + 1)",
    "x * (x < 0 ? -1 : 1)",
    "i64(x) >= 0 ? x : ~x + 1",
    "S(min(U(x), 0 - U(x)))",
    "U(x) >> TOP != 0 ? -x : x",
    "x & (S(1) << TOP) != 0 ? -x : x",
    "x - y < 0 ? y - x : x - y",
]


def ptx_of(source, architecture):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={architecture}".encode()])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


@pytest.mark.parametrize("architecture", ["compute_90", "compute_120"])  # which have different optimisers
@pytest.mark.parametrize("bits", [16, 32, 64])
def test_no_spelling_becomes_an_integer_abs(nvrtc, bits, architecture):
    """Its result is taken never to be negative."""
    lines = (f"{{ let x = a[{k}, 0]; let y = a[{k}, 1]; out[{k}] = {text}; }}" for k, text in enumerate(SPELLINGS))
    source = f"const TOP = {bits - 1}; kernel k<S, U>(a: read S[N, 2], out: write S[N]) {{ {' '.join(lines)} }}"
    ptx = ptx_of(krn.compile(source).k.emit("cuda", S=f"i{bits}", U=f"u{bits}"), architecture)
    assert "st.global" in ptx and not re.findall(r"\babs\.s\d+", ptx)


@pytest.mark.parametrize("architecture", ["compute_90", "compute_120"])
@pytest.mark.parametrize(("a", "b"), [("K", "W"), ("i32(p)", "i32(q)"), ("i32(pair.p)", "i32(pair.q)")])
def test_low_halves_of_arguments_are_not_chosen_in_64_bits(nvrtc, a, b, architecture):
    """The assembler may keep only 16 bits of the choice, and fill up with whatever the register held."""
    choices = [f"let f = max({a}, {b});", f"let f = {a} < {b} ? {a} : {b};", f"var f = {a}; if f < {b} {{ f = {b}; }}"]
    for choice in choices:
        source = f"""struct Pair {{ p: i64, q: i64 }}
        kernel k(x: read f32[K], p: i64, q: i64, pair: Pair, y: write f32[W]) over (i in 0..W) {{
            {choice}
            var s = 0.0;
            for m in i64(f)..i64({a}) + i64({b}) {{ for j in 0..K {{ s = s * 0.5 + x[j]; }} }}
            y[i] = s;
        }}"""
        ptx = ptx_of(krn.compile(source).k.emit("cuda"), architecture)
        arguments = re.findall(r"ld\.param\.[bsu]64\s+(%rd\d+)", ptx)
        chosen = re.findall(r"selp\.b64\s+%rd\d+, (%rd\d+), (%rd\d+)", ptx)
        assert arguments and not [pair for pair in chosen if set(pair) <= set(arguments)]
