"""Any text gives a module or a `CompileError` with a position, and a file as people save it gives the same result."""

import os
import re
from random import Random

import numpy as np
import pytest
from programs.corpus import PROGRAMS

import krn
from krn.dsl import limits
from support.machine import ROOT

ORIGINALS = [path for path in (*PROGRAMS, *sorted(ROOT.glob("samples/*/*.krn"))) if "errors" not in path.parts]
TOKEN = re.compile(r"\w+|\s+|.", re.S)
ODD = [
    "0",
    "-1",
    "1e999",
    "0x",
    "9" * 30,
    "1.",
    "..",
    "\0",
    "é",
    '"',
    "/*",
    "[]",
    "()",
    "inf",
    "\\",
    "\u2028",
    "<",
    "T",
]
MUTANTS = int(os.environ.get("KRN_TEST_MUTANTS", 400))


def mutant(seed):
    random = Random(seed)
    path = random.choice(ORIGINALS)
    tokens = TOKEN.findall(re.sub(r"//.*", "", path.read_text("utf-8")))
    words = [at for at, token in enumerate(tokens) if token.strip()]
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at, other = random.choice(words), tokens[random.choice(words)]
        alike = [tokens[k] for k in words if tokens[k].isalnum() == tokens[at].isalnum()] or [""]
        choices = ["", other, f"{tokens[at]} {other}", random.choice(ODD), *random.choices(alike, k=6)]
        tokens[at] = random.choice(choices)
    return "".join(tokens)


@pytest.mark.parametrize("share", range(4))
def test_mutated_sources(share):
    refused = 0
    for seed in range(share, MUTANTS, 4):
        source = mutant(seed)
        try:
            krn.compile(source)
        except krn.CompileError as error:
            refused += 1
            assert error.line >= 1 and error.column >= 1 and f":{error.line}:{error.column}" in str(error), seed
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{source}") from error
    assert 0 < refused < MUTANTS // 4


def body(statements):
    return f"kernel k(x: read f32[N], y: write f32[N]) over (i in 0..N) {{ {statements} }}"


DEEP = limits.MAX_NESTING + 1


@pytest.mark.parametrize(
    "source",
    [
        body(f"y[i] = {'(-' * 5000}x[i]{')' * 5000};"),
        body(f"{'if x[i] > 0.0 { ' * 5000}y[i] = 1.0;{' }' * 5000}"),
        body("var a: f32[1000000];"),
        " " * (limits.MAX_SOURCE_BYTES + 1),
        "struct S0 { a: u8 }" + "".join(f"struct S{k + 1} {{ a: S{k} }}" for k in range(DEEP)),
        f"const A = {'9' * 5000};",
        "fn g0() -> f32 { return 1.0; }"
        + "".join(f"fn g{k + 1}() -> f32 {{ return g{k}() + g{k}(); }}" for k in range(30)),
        body(" else ".join(["if x[i] > 0.0 { y[i] = 1.0; }"] * (limits.MAX_ARMS + 1))),
        body(f"y[i] = {'x[i] > 0.0 ? 1.0 : ' * (limits.MAX_ARMS + 1)}0.0;"),
    ],
    ids=["expression", "block", "array", "size", "struct", "literal", "calls", "else if", "choices"],
)
def test_limits_are_named(source):
    with pytest.raises(krn.CompileError, match=r"limit|at most|more than|too "):
        krn.compile(source)


def test_instances_count_towards_the_size(monkeypatch):
    monkeypatch.setattr("krn.dsl.checker.growth.MAX_EXPRESSIONS", 2000)
    calls = "".join(f"fn g{k}(c: const i64) {{ g{k + 1}(2 * c); g{k + 1}(2 * c + 1); }}" for k in range(30))
    with pytest.raises(krn.CompileError, match="limit"):
        krn.compile(calls + "fn g30(c: const i64) {}")


def test_a_long_chain_of_choices_runs(backend):
    choices = "".join(f"x[i] < {k}.5 ? {k}.0 * x[i] : " for k in range(150))
    assert krn.compile(body(f"y[i] = {choices}-1.0;")).k(np.float32([0, 7, 149, 150])).tolist() == [0, 49, 149**2, -1]


@pytest.mark.slow
def test_much_private_memory_runs_or_is_refused(backend):
    arrays = "".join(f"var a{k}: f64[8192]; a{k}[i] = 1.0; total += a{k}[i64(x[i])];" for k in range(140))
    kernel = krn.compile(body(f"var total: f64; {arrays} y[i] = f32(total);")).k
    try:
        assert kernel(np.float32([0, 0])).tolist() == [140, 0]
    except (krn.LaunchError, krn.BackendError) as error:
        assert backend != "cpu" and (isinstance(error, krn.BackendError) or "bytes for its variables" in str(error))


def test_import_depth_is_limited(tmp_path):
    for k in range(limits.MAX_IMPORT_DEPTH + 2):
        (tmp_path / f"m{k}.krn").write_text(f'import "m{k + 1}.krn";')
    with pytest.raises(krn.CompileError, match=str(limits.MAX_IMPORT_DEPTH)):
        krn.load(tmp_path / "m0.krn")


@pytest.mark.slow
def test_long_kernels_and_expressions_run(backend):
    x = np.arange(40, dtype="f4")
    assert krn.compile(body(f"y[i] = {' + '.join(['x[i]'] * 1500)};")).k(x).tolist() == list(1500 * x)
    lines = "\n".join(f"let v{k + 1} = v{k} + x[i];" for k in range(2000))
    assert krn.compile(body(f"let v0 = 0.0;\n{lines}\ny[i] = v2000;")).k(x).tolist() == list(2000 * x)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
    ],
    ids=["BOM", "CRLF", "CR", "tabs"],
)
def test_files_as_people_save_them(saved, tmp_path):
    path = tmp_path / "mes données" / "café 1.krn"
    path.parent.mkdir()
    path.write_bytes(saved("// é\nkernel k(y: write i32[2], at: i64) {\n    y[at] = 7; // set\n}\n"))
    kernel = krn.load(path).k
    assert kernel(at=1).tolist() == [0, 7]
    with pytest.raises(krn.KernelFault, match="café 1.krn:3:".replace(".", r"\.")):
        kernel(at=2)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_file_that_is_not_utf8_says_so(encoding, tmp_path):
    (tmp_path / "k.krn").write_text("// café\nkernel k() {}", encoding)
    with pytest.raises(krn.CompileError, match="UTF-8"):
        krn.load(tmp_path / "k.krn")
