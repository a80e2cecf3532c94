"""Cells, run by IPython."""

import inspect

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import krn

CELL = """
struct Pair { a: f32, b: f32 }
// Doubles each element.
kernel twice(x: read f64[N], y: write f64[N]) over (i in 0..N) { y[i] = 2.0 * x[i]; print("50% {done} $x"); }
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path), colors="nocolor")
    shell.run_cell("%load_ext krn\nimport numpy as np").raise_error()
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def test_a_cell_defines_its_kernels_and_types(shell, capsys):
    shell.run_cell(f"%%krn{CELL}").raise_error()
    assert shell.run_cell("twice(np.array([4.0])).tolist()").result == [8]
    assert "50% {done} $x" in capsys.readouterr().out
    twice = shell.user_ns["twice"]
    assert twice.__doc__ == "Doubles each element."
    assert list(inspect.signature(twice).parameters)[:2] == ["x", "y"]
    assert shell.user_ns["Pair"].names == ("a", "b")


def test_a_named_module_with_options_and_an_import(shell, tmp_path):
    (tmp_path / "lib.krn").write_text("const GAIN = 3;")
    cell = '%%krn mod --check full --backend cpu\nimport "lib.krn"; kernel k(y: write i32) { y = lib.GAIN; }'
    shell.run_cell(cell).raise_error()
    assert "k" not in shell.user_ns
    assert (shell.user_ns["mod"].k(), shell.user_ns["mod"].options.check) == (3, "full")


def test_a_mistake_is_shown_at_its_line_without_a_traceback(shell, capsys):
    error = shell.run_cell("%%krn\nkernel k(y: write i32) {\n    y = z;\n}").error_in_exec
    assert isinstance(error, krn.CompileError)
    shown = capsys.readouterr().out
    assert "<cell>:3:9" in shown
    assert "Traceback" not in shown


@pytest.mark.parametrize(("line", "message"), [("--check all", "check must be"), ("1st", "1st"), ("--fast=1", "fast")])
def test_a_bad_first_line(shell, line, message):
    assert message in str(shell.run_cell(f"%%krn {line}{CELL}").error_in_exec)


def test_a_cell_defines_its_programs(shell):
    cell = "%%krn\nprogram total(x: read f64[N], out: write f64) { out = sum(x[i] for i in 0..N); }"
    shell.run_cell(cell).raise_error()
    assert shell.run_cell("total(np.arange(4.0))").result == 6
