"""The manual's examples run, its reports are real, and its links lead somewhere."""

import re
import shlex
import sys
from importlib.util import find_spec

import pytest

import krn
from support.exported import STRICT, build
from support.machine import ROOT, missing, require_program
from support.processes import output_of

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda own: own.name)


@pages_with("python")
def test_python_examples(page, backend, tmp_path):
    script = "\n".join(blocks(page, "python"))
    if "import torch" in script and not find_spec("torch"):
        missing("no PyTorch (pip install torch)")
    output_of([sys.executable, "-c", script], cwd=tmp_path)


@pages_with("krn")
def test_krn_examples(page):
    assert all(krn.compile(source).kernels for source in blocks(page, "krn"))


@pages_with("console")
def test_commands(page, tmp_path):
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    for line in "".join(blocks(page, "console")).splitlines():
        output_of([sys.executable, "-m", *shlex.split(line.removeprefix("$ "))], cwd=tmp_path)


def test_the_c_example(tmp_path):
    build(ROOT / "samples/wave/wave.krn", "--target", "cpu", "-o", tmp_path)
    (tmp_path / "app.c").write_text(*blocks(ROOT / "docs/export.md", "c"))
    output_of([require_program("cc"), *STRICT, "app.c", "wave.c", "wave_kernels.o", "-pthread", "-lm"], cwd=tmp_path)
    assert output_of([tmp_path / "a.out"]) == ""


@pytest.mark.parametrize("sample", sorted(ROOT.glob("samples/faults/*.py")), ids=lambda path: path.stem)
def test_each_fault_samples_report_is_in_the_manual(sample):
    output = output_of([sys.executable, sample], succeeds=False).replace(f"{ROOT}/", "")
    assert output[output.index("fault[") :] in blocks(ROOT / "docs/checks.md", "text")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (path or page.name)).read_text("utf-8"))
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings]
