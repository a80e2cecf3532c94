"""`krn lsp` over standard input and output, driven as an editor drives it. `‸` marks the cursor."""

import itertools
import json
import subprocess
import sys

import pytest

SOURCE = """\
import std.random;
import "physics.krn";
struct Body { mass: f32, state: physics.State }
// Smooths *and* gathers.
kernel smooth(u: read f32[N] border clamp, at: read i32[N], bodies: read Body[N], out: write f32[N]) over (i in 0..N) {
    var rng = random.stream(1, i);
    let /* 🙂 */ near = u[i - 1] + u[i + 1];
    let body = bodies[at[i]];
    {
        let near = 2.0 * near;
        out[i] = physics.force(near) * body.state.speed + sum(f32(k) for k in 0..3) + random.uniform(rng);
    }
}
"""
PHYSICS = "struct State { speed: f32 }\n// Hooke's law.\nfn force(x: f32) -> f32 { return -x; }\n"


class Editor:
    def __init__(self, process, folder):
        self.process, self.folder, self.numbers = process, folder, itertools.count(1)
        self.uri = (folder / "main file.krn").as_uri()

    def send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def receive(self, is_wanted):
        while True:
            headers = dict(
                line.decode().split(":") for line in iter(lambda: self.process.stdout.readline().strip(), b"")
            )
            message = json.loads(self.process.stdout.read(int(headers["Content-Length"])))
            assert "error" not in message and message.get("method") != "window/showMessage", message
            if is_wanted(message):
                return message

    def request(self, method, params):
        number = next(self.numbers)
        self.send(id=number, method=method, params=params)
        return self.receive(lambda message: message.get("id") == number)["result"]

    def change(self, text):
        version = next(self.numbers)
        params = {"textDocument": {"uri": self.uri, "version": version}, "contentChanges": [{"text": text}]}
        self.send(method="textDocument/didChange", params=params)
        return version

    def diagnostics(self, text):
        version = self.change(text)
        return self.receive(lambda message: message.get("params", {}).get("version") == version)["params"][
            "diagnostics"
        ]

    def ask(self, what, marked, text=SOURCE):
        """`marked` is a part of the text, or all of it."""
        before, _, after = text.replace(marked.replace("‸", ""), marked, 1).partition("‸")
        self.change(before + after)
        position = {"line": before.count("\n"), "character": len(before.rpartition("\n")[2].encode("utf-16-le")) // 2}
        return self.request(f"textDocument/{what}", {"textDocument": {"uri": self.uri}, "position": position})

    def hover(self, marked):
        return self.ask("hover", marked)["contents"]["value"]

    def complete(self, text):
        return {item["label"] for item in self.ask("completion", text, text.replace("‸", ""))["items"]}


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "physics.krn").write_text(PHYSICS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "krn", "lsp"], **pipes) as process:
        try:
            editor = Editor(process, folder)
            editor.request("initialize", {"processId": None, "rootUri": folder.as_uri(), "capabilities": {}})
            editor.send(method="initialized", params={})
            opened = {"uri": editor.uri, "languageId": "krn", "version": 0, "text": SOURCE}
            editor.send(method="textDocument/didOpen", params={"textDocument": opened})
            yield editor
            editor.request("shutdown", None)
            editor.send(method="exit")
            assert process.wait(30) == 0
        finally:
            process.kill()


def start(found):
    return found["range"]["start"]["line"], found["range"]["start"]["character"]


def test_diagnostics_come_and_go(editor):
    (found,) = editor.diagnostics("\ufeff" + SOURCE.replace("= u[i - 1]", "= outt").replace("\n", "\r\n"))
    assert start(found) == (6, 24)
    assert "did you mean `out`" in found["message"]
    (found,) = editor.diagnostics(SOURCE.replace("out[i] =", "out[0] ="))
    assert "race" in found["message"]
    assert len(editor.diagnostics("kernel k( {\nfn f() { let = 1; }")) == 2
    assert editor.diagnostics(SOURCE) == []


def test_a_mistake_in_an_import_is_shown_at_the_import(editor):
    (editor.folder / "bad.krn").write_text("\nconst A = B;")
    (found,) = editor.diagnostics('import std.grid;\nimport "bad.krn";')
    (related,) = found["relatedInformation"]
    assert (start(found), start(related["location"])) == ((1, 0), (1, 10))
    assert related["location"]["uri"].endswith("/bad.krn")


def test_hover_gives_types_and_comments(editor):
    assert "`near` has the type `f32`" in editor.hover("2.0 * ne‸ar")
    assert "`random.Stream`" in editor.hover("var r‸ng")
    assert "`i64`" in editor.hover("out[‸i]")
    assert "Hooke's law." in editor.hover("physics.for‸ce")
    assert r"Smooths \*and\* gathers." in editor.hover("kernel smo‸oth")
    assert editor.ask("hover", "// Smoo‸ths") is None


def test_hover_gives_footprints_and_checks(editor):
    assert "work-item (512) reads `u[511" in editor.hover("smooth(‸u:")
    checked, proved = editor.hover("= bod‸ies["), editor.hover("[a‸t[i]]")
    assert "**checked**" in checked and "**proved**" not in checked
    assert "**proved**" in proved and "**checked**" not in proved
    assert "reads `bodies[0..1024]`" in checked


@pytest.mark.parametrize(
    ("marked", "file", "place"),
    [
        ("2.0 * ‸near", "main%20file.krn", (6, 17)),
        ("force(near‸)", "main%20file.krn", (9, 12)),
        ("f32(‸k)", "main%20file.krn", (10, 73)),
        ("0..‸N", "main%20file.krn", (4, 26)),
        ("read B‸ody", "main%20file.krn", (2, 7)),
        ("state.sp‸eed", "physics.krn", (0, 15)),
        ("physics.f‸orce", "physics.krn", (2, 3)),
        ('import "phy‸sics', "physics.krn", (0, 0)),
        ("import std.ra‸ndom", "random.krn", (0, 0)),
    ],
)
def test_go_to_definition_also_in_a_broken_file(editor, marked, file, place):
    for text in (SOURCE, SOURCE + "fn f( {"):
        found = editor.ask("definition", marked, text)
        assert (found["uri"].rpartition("/")[2], start(found)) == (file, place)


def test_completion_while_typing(editor):
    head = SOURCE.partition("    {\n")[0]
    names = editor.complete(f"{head} {{ let inner = 1; }} out[i] = ne‸")
    assert names >= {"near", "u", "N", "i", "random", "sqrt", "f32", "while"}
    assert not names & {"inner", "smooth", "mass"}
    assert editor.complete(f"{head} random.‸") >= {"uniform", "Stream"}
    assert editor.complete(f"{head} bodies[at[i]].‸ }}") == {"mass", "state"}
    assert editor.complete(f"{head} sqrt(body.state.s‸") == {"speed"}
    assert "counter" in editor.complete(f"{head} rng.‸")
    assert editor.complete("import std.‸") == {"blas", "fft", "grid", "linalg", "random", "scan"}
    assert editor.complete("kernel k(s: push f32[]) { s.‸") == {"push", "alloc"}
    assert editor.complete("kernel k(u: read f32[N] border ‸") == {"clamp", "wrap", "mirror", "zero", "fill"}
    assert editor.complete("// ra‸") == set()


def test_any_beginning_of_a_file_gets_answers(editor):
    for length in range(0, len(SOURCE), 7):
        for what in ("definition", "hover", "completion"):
            answer = editor.ask(what, SOURCE[:length] + "‸", SOURCE[:length])
        assert "items" in answer


def test_formatting_and_symbols(editor):
    params = {"textDocument": {"uri": editor.uri}, "options": {"tabSize": 4, "insertSpaces": True}}
    editor.change("id  I ;\r\nconst A=1;")
    (edit,) = editor.request("textDocument/formatting", params)
    assert edit["newText"] == "id I;\nconst A = 1;\n"
    assert edit["range"] == {"start": {"line": 0, "character": 0}, "end": {"line": 1, "character": 10}}
    assert [symbol["name"] for symbol in editor.request("textDocument/documentSymbol", params)] == ["I", "A"]
    editor.change("const A=")
    assert editor.request("textDocument/formatting", params) is None


PROGRAM = """\
kernel halve(x: readwrite f32[N], program: f32) over (i in 0..N) { x[i] *= program; }
program settle(u: readwrite f32[M], at: read i64[M], steps: i64) {
    buffer next: f32[M] border wrap;
    let halve = f32(steps);
    over (i in 0..M) { next[i] = u[at[i]]; }
    over (i in 0..M) { u[i] = next[i - 1]; }
    halve(u, program = halve);
}
"""


@pytest.mark.parametrize(
    ("marked", "place"),
    [
        ("= ne‸xt[i - 1]", (2, 11)),
        ("u[‸i] =", (5, 10)),
        ("    ha‸lve(u", (0, 7)),
        ("= ha‸lve)", (3, 8)),
        ("u, pro‸gram =", (0, 34)),
        ("next: f32[‸M]", (1, 32)),
    ],
)
def test_definitions_in_a_program(editor, marked, place):
    assert start(editor.ask("definition", marked, PROGRAM)) == place


def test_a_program_is_checked_outlined_and_explained(editor):
    assert editor.diagnostics(PROGRAM) == []
    symbols = editor.request("textDocument/documentSymbol", {"textDocument": {"uri": editor.uri}})
    assert [(own["name"], own["detail"]) for own in symbols] == [("halve", "kernel"), ("settle", "program")]
    assert "**checked**" in editor.ask("hover", "= ‸u[at", PROGRAM)["contents"]["value"]
    assert "reads `next[511]`" in editor.ask("hover", "= ne‸xt[i - 1]", PROGRAM)["contents"]["value"]
    (found,) = editor.diagnostics(PROGRAM.replace("halve(u,", "halve(at,"))
    assert start(found) == (6, 10)


def test_only_a_programs_statement_completes_to_a_launch(editor):
    source = "kernel fill(x: write f32) {{ {} }}\nprogram p(y: write f32) {{ buffer own: f32; {} }}"
    assert {"fill", "swap", "own", "buffer"} <= editor.complete(source.format("", "‸"))
    assert not {"fill", "swap"} & (
        editor.complete(source.format("‸", "")) | editor.complete(source.format("", "y = ‸"))
    )


def test_several_results_and_defaults(editor):
    source = """fn ends(row: read f64[K], pad: f64 = 0.5) -> (f64, f64) { return (row[0] - pad, row[K - 1]); }
kernel k(a: read f64[H, W], y: write f64[H], gain: f64 = 2.0) over (i in 0..H) {
    let (low, high) = ends(a[i], pad = gain);
    var total = 0.0;
    total += high - low;
    y[i] = total;
}"""
    assert editor.diagnostics(source) == []
    assert start(editor.ask("definition", "+= hi‸gh", source)) == (2, 14)
    assert start(editor.ask("definition", "], pa‸d = gain", source)) == (0, 26)
    assert "gain: f64 = 2.0" in editor.ask("hover", "= ga‸in)", source)["contents"]["value"]
    for marked in ("var to‸tal", "(lo‸w,"):
        assert "has the type `f64`" in editor.ask("hover", marked, source)["contents"]["value"]
