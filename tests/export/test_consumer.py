"""A project outside the tree uses an export, in C and in C++."""

import platform
import shutil
import sys
from pathlib import Path

import pytest

from support.exported import STRICT, build, nvcc
from support.machine import require_program
from support.processes import output_of

RESULTS = "total 140, 4 hits, 1 dropped, offset 10, sums 52 68\n"


@pytest.fixture
def project(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("consumer"), tmp_path / "my projet é"))


def cmake(source, folder, *targets, **settings):
    program = require_program("cmake")
    output = output_of([program, "-S", source, "-B", folder, *(f"-D{key}={value}" for key, value in settings.items())])
    assert "Warning" not in output
    output = output_of([program, "--build", folder, *(word for own in targets for word in ("--target", own))])
    assert "warning" not in output


def install(project, backend, check, mode):
    exported, prefix = project / "exported", project / "prefix"
    build(project / "sim.krn", "--target", backend, "--check", check, "-o", exported)
    cmake(exported, project / "library", "install", CMAKE_BUILD_TYPE=mode, CMAKE_INSTALL_PREFIX=prefix)
    shutil.rmtree(exported)
    return prefix


@pytest.mark.slow
@pytest.mark.parametrize("check", ["off", "bounds"])
@pytest.mark.parametrize("library_mode", ["Debug", "Release"])
def test_an_installed_library_serves_programs_in_any_mode(project, backend, check, library_mode):
    prefix = install(project, backend, check, library_mode)
    for mode in ("Debug", "Release"):
        cmake(project, project / "b", CMAKE_BUILD_TYPE=mode, CMAKE_PREFIX_PATH=prefix, BACKEND=backend)
        for program in (project / "b" / "in_c", project / "b" / "in_cxx"):
            assert output_of([program]) == RESULTS
            if check == "bounds":
                report = output_of([program], succeeds=False, env={"FAULT": 1})
                assert "fault[out-of-bounds]: kernel gather read src[16], but src has shape (16,)" in report


@pytest.mark.slow
def test_cuda_builds_without_a_gpu(project):
    nvcc()
    cmake(project, project / "b", CMAKE_PREFIX_PATH=install(project, "cuda", "bounds", "Release"), BACKEND="cuda")
    assert (project / "b" / "in_cxx").exists()


@pytest.mark.slow
def test_the_output_folder_is_a_package(project):
    build(
        project / "sim.krn",
        "--target",
        "cpu",
        "--cpu",
        "x86-64" if "x86" in platform.machine() else "aarch64",
        "-o",
        project / "o",
    )
    cmake(project, project / "b", CMAKE_PREFIX_PATH=project / "o", BACKEND="cpu")
    assert output_of([project / "b" / "in_cxx"]) == RESULTS


@pytest.mark.slow
def test_a_header_from_another_build_is_refused(project):
    prefix, source = install(project, "cpu", "bounds", "Release"), project / "sim.krn"
    source.write_text(source.read_text().replace("cell: i32", "cell: i64").replace("i32(i)", "i"))
    build(source, "--target", "cpu", "-o", project / "other")
    shutil.copy(project / "other" / "sim.h", prefix / "include")
    cmake(project, project / "b", "in_c", CMAKE_PREFIX_PATH=prefix, BACKEND="cpu")
    assert "sim.h does not match the library" in output_of([project / "b" / "in_c"], succeeds=False)


@pytest.mark.slow
def test_krn_add_kernels_rebuilds_when_an_import_changes(project):
    folder = output_of([sys.executable, "-m", "krn", "--cmake-dir"]).strip()
    cmake(project, project / "b", "in_c", krn_DIR=folder, KRN_EXECUTABLE=require_program("krn"), BACKEND="cpu")
    assert output_of([project / "b" / "in_c"]) == RESULTS
    (project / "parts.krn").write_text("fn bias(x: f32) -> f32 { return x + 2.0; }")
    cmake(project, project / "b", "in_c")
    assert output_of([project / "b" / "in_c"]).startswith("total 148,")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "opencl", "cuda"])
def test_the_output_is_deterministic_and_names_its_source(project, target):
    def files(folder, check, seed):
        words = ["build", "sim.krn", "--target", target, "--check", check, "-o", folder]
        output_of([sys.executable, "-m", "krn", *words], cwd=project, env={"PYTHONHASHSEED": seed})
        return {path.name: path.read_bytes() for path in (project / folder).iterdir()}

    first = files("a", "bounds", 1)
    assert first == files("b", "bounds", 2)
    assert first["sim.h"] == files("c", "off", 3)["sim.h"]
    if target == "cpu":
        table = output_of([require_program("readelf"), "--debug-dump=decodedline", project / "a" / "sim_kernels.o"])
        assert ["sim.krn", "20"] in [line.split()[:2] for line in table.splitlines()]
    else:
        assert b"#line 20" in next(text for name, text in first.items() if "kernels" in name)


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_names_and_messages_stay_text(tmp_path, target):
    source = tmp_path / 'a "b" ??-*/$(c)\\.krn'.replace("/", "")
    source.write_text(
        """struct context { int: i32, int_: i32, class: f32, Δt: f32, NULL: u8, min: u8 }
        // Ends a comment */ and joins a line ??/ \\
        kernel sync(ctx: context, block: write i32[errno], printf: i32) over (i in 0..errno) {
            assert(printf > ctx.int, "%n */ ??/ é");
            block[i] = ctx.int_;
        }
        kernel é() { print("%s"); }
        kernel e() { print("%d"); }""",
        "utf-8",
    )
    build(source, "--target", target, "--name", "sim", "-o", tmp_path)
    sources = [path.name for path in tmp_path.glob("*.c")]
    output_of([require_program("cc"), "-std=c99", "-pedantic", "-O2", *STRICT, "-c", *sources], cwd=tmp_path)
    output_of([require_program("c++"), "-pedantic", *STRICT, "-fsyntax-only", "-x", "c++", "sim.h"], cwd=tmp_path)
    assert "uint8_t min;" in (tmp_path / "sim.h").read_text()


@pytest.mark.slow
def test_the_users_own_files_stay(project, capsys):
    before = (project / "CMakeLists.txt").read_text()
    build(project / "sim.krn", "--target", "cpu", "-o", project)
    assert (project / "CMakeLists.txt").read_text() == before
    build(project / "sim.krn", "--target", "cpu", "--name", "main", "-o", project, status=2)
    assert "main.c is not krn's" in capsys.readouterr().err


@pytest.mark.parametrize("processor", ["x86-64-v2", "znver3", "sapphirerapids", "neoverse-v2"])
def test_other_processors(project, processor):
    build(project / "sim.krn", "--target", "cpu", "--cpu", processor, "-o", project / "o")
    machine = output_of([require_program("readelf"), "--file-header", project / "o" / "sim_kernels.o"])
    assert ("AArch64" if processor == "neoverse-v2" else "X86-64") in machine
