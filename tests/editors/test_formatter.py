"""The formatter's layout, its promises on any spacing, and `krn fmt`."""

import random
import textwrap

import pytest
from typer.testing import CliRunner

from krn.cli.main import application
from krn.dsl.formatter import WIDTH, format_source
from krn.dsl.loading import source_from_text
from krn.dsl.parser import parse
from krn.dsl.tokens import tokenize
from support.machine import ROOT

SOURCES = sorted(path for folder in ("stdlib", "samples") for path in (ROOT / folder).rglob("*.krn"))
MESSY, TIDY = (
    b"kernel k(x:write f32[N])over(i in 0..N){x[i]=1.;}",
    b"""\
kernel k(x: write f32[N]) over (i in 0..N) { x[i] = 1.; }
""",
)


def formatted(text):
    return format_source(source_from_text(text))


def words(text):
    return [token.text for token in tokenize(source_from_text(text))]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        ("\n\n// only this   \n\n", "// only this\n"),
        ("const A=-1- -2*~B;const B=A<1?-A:(A);", "const A = -1 - -2 * ~B;\nconst B = A < 1 ? -A : (A);\n"),
        ("fn f < T , U > (a:inout T)->T [2]{}", "fn f<T, U>(a: inout T) -> T[2] {}\n"),
        (
            "kernel k(a:read f32[H,W]@[y-1 .. y+2,..]border(clamp,wrap),s:reduce(+)f32)over(y in 0..H)group(8){}",
            "kernel k(a: read f32[H, W] @ [y - 1..y + 2, ..] border (clamp, wrap), s: reduce(+) f32) "
            "over (y in 0..H) group (8) {}\n",
        ),
        (
            "fn f(step:i64){for k in step..0 step-step{group(step-1);}}",
            "fn f(step: i64) {\n    for k in step..0 step -step { group(step - 1); }\n}\n",
        ),
        ("const A=sum(-k**-2 for k in 0..9 if-k<3);", "const A = sum(-k ** -2 for k in 0..9 if -k < 3);\n"),
        (
            "program step < T >(u:readwrite T[N]){buffer border:T[N]border wrap;over(i in 0..N)group(8){}"
            "over(u[.. ,1..2]);}",
            "program step<T>(u: readwrite T[N]) {\n    buffer border: T[N] border wrap;\n"
            "    over (i in 0..N) group (8) {}\n    over(u[.., 1..2]);\n}\n",
        ),
        (
            "fn f(a:read f32[N]border fill (-inf),e:f32=-1)->(f32,i64){let(a,_)=g();(a,b)=(b,a);return(a,-1);}",
            "fn f(a: read f32[N] border fill(-inf), e: f32 = -1) -> (f32, i64) {\n    let (a, _) = g();\n"
            "    (a, b) = (b, a);\n    return (a, -1);\n}\n",
        ),
        ("const A = x[1. .. .5];", "const A = x[1. ...5];\n"),
        (
            "fn f()\n{\n\n\tif a\n{x;}\nelse\n{y;z;}\n\n\n\nreturn;// done\n\n}\nid I;",
            "fn f() {\n    if a {\n        x;\n    } else {\n        y;\n        z;\n    }\n\n    return;  // done\n}\n"
            "\nid I;\n",
        ),
        (
            "struct S{// first\na:f32,/* b */b:f32,\n//last\n}",
            "struct S {  // first\n    a: f32, /* b */ b: f32,\n    //last\n}\n",
        ),
        ("const A=f(1,\n2)+\ng(\n3,\n);", "const A = f(1,\n            2) +\n    g(\n        3,\n    );\n"),
    ],
)
def test_layout(before, after):
    assert formatted(before) == after


def test_long_lines_are_wrapped():
    parameters = ", ".join(f"array{k}: read f32[N]" for k in range(12))
    terms = " + ".join(f"array{k}[i] * {k}.0" for k in range(12))
    table = ", ".join(map(str, range(5000)))
    text = f"const T = [{table}]; kernel k({parameters}) over (i in 0..N) {{ let total = {terms}; }}"
    result = formatted(text)
    assert max(map(len, result.splitlines())) <= WIDTH
    assert "\n        + array" in result
    assert words(result) == words(text)
    assert formatted(result) == result


def test_deep_nesting_ends():
    text = f"const A = {'f(1, ' * 90}2{')' * 90};"
    assert formatted(formatted(text)) == formatted(text)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_any_spacing_keeps_the_tokens_and_settles_at_once(path):
    text, rng = path.read_text("utf-8"), random.Random(0)
    assert formatted(text) == text
    gaps = [" ", "\t ", "\n", "\n\n\n", " /* a */ ", " // b\n", "\n/* c\n * d */\n"]
    for calm in (3, 30, 1000):
        weights = [calm, *[1] * (len(gaps) - 1)]
        pieces = (word + "\n" * word.startswith("//") + rng.choices(gaps, weights)[0] for word in words(text))
        messy = "".join(pieces)
        result = formatted(messy)
        assert words(result) == words(messy)
        assert parse(source_from_text(result)).items == parse(source_from_text(text)).items
        assert formatted(result) == result


def test_a_comment_stays_with_its_line():
    text = textwrap.dedent("""\
        const A = 1;  // of A
        // Of k.
        kernel k() {}

        // Of nothing.

        kernel j() {}
    """)
    assert formatted(text) == text


def fmt(*arguments, **settings):
    return CliRunner().invoke(application(), ["fmt", *map(str, arguments)], **settings)


def test_check_changes_nothing_and_then_a_directory_is_formatted(tmp_path):
    (tmp_path / ".hidden").mkdir()
    path, hidden = tmp_path / "a.krn", tmp_path / ".hidden" / "b.krn"
    for file in (path, hidden):
        file.write_bytes(MESSY)
    checked = fmt("--check", path)
    assert (checked.exit_code, path.read_bytes()) == (1, MESSY)
    assert "a.krn" in checked.output
    assert f"+{TIDY.decode()}" in fmt("--diff", path).output
    assert fmt(tmp_path).exit_code == 0
    assert (path.read_bytes(), hidden.read_bytes()) == (TIDY, MESSY)
    assert fmt("--check", tmp_path).exit_code == 0


def test_a_file_keeps_its_bom_line_ends_mode_and_link(tmp_path):
    path, link = tmp_path / "a.krn", tmp_path / "link.krn"
    path.write_bytes("\ufeff// é\r\n".encode() + MESSY)
    path.chmod(0o640)
    link.symlink_to(path)
    assert fmt(link).exit_code == 0
    assert path.read_bytes() == "\ufeff// é\r\n".encode() + TIDY.replace(b"\n", b"\r\n")
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("bad", [b"kernel k( {", b"// caf\xe9\nid  I;"])
def test_a_bad_file_is_reported_and_kept_and_the_rest_are_formatted(tmp_path, bad):
    (tmp_path / "a.krn").write_bytes(bad)
    (tmp_path / "b.krn").write_bytes(MESSY)
    result = fmt(tmp_path)
    assert result.exit_code == 1
    assert "a.krn:1:" in result.stderr
    assert [(tmp_path / name).read_bytes() for name in ("a.krn", "b.krn")] == [bad, TIDY]


def test_standard_input_and_a_missing_file(tmp_path):
    assert fmt("-", input=MESSY).stdout_bytes == TIDY
    assert fmt(tmp_path / "none.krn").exit_code == 2
