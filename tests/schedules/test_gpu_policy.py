"""Which schedules the main kernels get on a card like the H100. It takes no GPU."""

import re
from pathlib import Path

import pytest

import krn
from krn.backends.cfamily import policy
from krn.backends.cfamily.compiling import source_of
from krn.backends.cfamily.grid import CUDA_GPU, CUDA_SERVER, NVIDIA_OPENCL, cuda_machine
from krn.backends.cuda.emit import CUDA
from krn.backends.cuda.nvrtc import compile_cuda
from krn.backends.opencl.emit import OPENCL
from krn.compiler.nest.describing import describe
from krn.compiler.signature import Variant
from support.sizes import sizes_of

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PRODUCT = {"M": 4000, "N": 4000, "K": 1000}
ROWS = {"M": 16000, "N": 4000}
IMAGES = {"B": 64, "C": 128, "H": 56, "W": 56}


def scheduled(kernel, machine=CUDA_SERVER, **sizes):
    launch_shape = kernel.describe(**sizes)
    built = launch_shape.instance.build(Variant(launch_shape.checked, small=True, apart=launch_shape.apart))[0]
    return built, policy.schedule(built, sizes_of(launch_shape.signature, launch_shape.values), machine)


def chosen(kernel, **sizes):
    scheduler = scheduled(kernel, **sizes)[1]
    return "\n".join(describe(scheduler.nest)), scheduler.notes


def loaded(name):
    return pytest.fixture(scope="module", name=name)(lambda: krn.load(BENCHMARKS / name / f"{name}.krn"))


_broad, _spellings, _kernels = map(loaded, ("broad", "spellings", "kernels"))


@pytest.mark.parametrize(
    ("name", "sizes", "parts"),
    [
        ("triad", {"N": 2**28}, ["256 threads along i; 4 lanes along i"]),
        ("histogram", {"N": 2**28}, ["16 lanes along i"]),
        ("wave", {"H": 16384, "W": 16384}, ["4 lanes along x; 4 copies along y; borders apart"]),
        ("transpose", {"H": 16384, "W": 16384}, ["loads pass through transposed tiles"]),
        ("matmul", dict.fromkeys("MNK", 4096), ["i (tiles of 128), j (tiles of 128)", "8 copies along j"]),
        ("nbody", {"N": 32768}, ["common loads are fetched once for a tile"]),
        ("spmv", {"N": 2**22, "M": 2**22, "Z": 2**26}, ["4 threads along k; 64 threads along i"]),
    ],
)
def test_the_standard_kernels(kernels, name, sizes, parts):
    text = chosen(kernels[name], **sizes)[0]
    assert [part for part in parts if part not in text] == [], text


@pytest.mark.parametrize(
    ("name", "sizes", "parts"),
    [
        ("gemv", {"M": 16000, "N": 5001}, ["body over i: 64 threads along k"]),
        ("both_ways", {"N": 12000}, ["k over i: 64 threads along k", "k'.runs over i, k'.run: 128 threads along i"]),
        ("gram", {"N": 4000, "K": 1000}, ["k over i, j: product over k of i by j", "body over i, j"]),
        ("long_product", {"M": 64, "N": 64, "K": 10**6}, ["k.runs over i, j, k.run: product over k"]),
        ("gathered_product", PRODUCT | {"V": 5000}, ["product over k", "only if a check has failed"]),
        ("cosine", PRODUCT, ["k over i: 64 threads along k", "k' over j: 64 threads along k'", "product over k''"]),
        ("nearest", {"N": 500000, "D": 64, "K": 256}, ["product over d of i by k.tiles"]),
        ("softmax", ROWS, ["256 threads along k; 256 threads along k'; 256 threads along j; k has at most 4096"]),
        ("softmax", {"M": 10**6, "N": 30}, ["8 threads along k;", "32 threads along i"]),
        ("layer_norm", ROWS, ["j (whole)", "k over i: 256 threads along k", "body over i, j: 256 threads along j"]),
        ("channel_moments", IMAGES, ["b.front over c, b.terms: 16 threads along j"]),
        ("strided_conv", IMAGES | {"F": 256, "R": 3}, ["product over c of f by b, i, j"]),
        ("channels_last_conv", IMAGES | {"F": 128}, ["product over p of b, i, j by f"]),
        ("column_sums", ROWS, ["i.runs over j, i.run: 128 threads along j"]),
        ("running_sum", ROWS, ["j.steps over i: 32 threads along i", "32 threads along j.tiles"]),
        ("channels_last", IMAGES, ["loads pass through transposed tiles"]),
        ("wide_laplacian", dict.fromkeys("DHW", 512), ["z (tiles of 8), y (tiles of 4), x (tiles of 32)"]),
    ],
)
def test_the_broad_kernels(broad, name, sizes, parts):
    text, notes = chosen(broad[name], **sizes)
    assert [part for part in parts if part not in text] == [], text
    assert not [note for note in notes if "matrix units" not in note]


@pytest.mark.parametrize(
    ("family", "sizes", "part"),
    [
        ("product", PRODUCT, "product over"),
        ("sweep", ROWS, ".steps over i: 32 threads along i"),
        ("columns", ROWS, "threads along j"),
    ],
)
def test_every_spelling_gets_its_familys_schedule(spellings, family, sizes, part):
    names = [name for name in spellings if name.startswith(family)]
    assert len(names) > 3
    assert [name for name in names if part not in chosen(spellings[name], **sizes)[0]] == []


def test_an_extracted_fold_can_be_spread_over_its_terms():
    kernel = krn.compile(
        "kernel k(a: read f32[L, M], at: read i32[L], y: write i64[N, M]) over (i in 0..N, j in 0..M) {"
        "y[i, j] = argmax(prod(min(a[at[r], j] for r in 0..L) for q in 0..L) for p in 0..30); }"
    ).k
    assert "q.front over j, q.terms, q.terms'" in chosen(kernel, N=1000, M=32, L=1000)[0]


@pytest.fixture(scope="module")
def matrices():
    return krn.load(Path(__file__).with_name("matrices.krn"))


@pytest.mark.parametrize(
    ("types", "card", "architecture", "instruction"),
    [
        (("f64", "f64"), (8, 0), "sm_80", "mma.sync"),
        (("f64", "f64"), (9, 0), "sm_90a", "mma.sync"),
        (("bf16", "f32"), (9, 0), "sm_90a", "wgmma"),
        (("f16", "f32"), (12, 0), "sm_120", "mma.sync"),
        (("u8", "i32"), (8, 6), "sm_86", "mma.sync"),
    ],
)
def test_each_card_gets_its_matrix_instructions(nvrtc, matrices, types, card, architecture, instruction):
    text = generated(matrices.plain, cuda_machine(*card), CUDA, T=types[0], S=types[1], M=1000, N=1000, K=500).text
    assert instruction in text and compile_cuda(text, architecture)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("plain", {"M": 1, "N": 1, "K": 5}),
        ("plain", {"M": 64, "N": 64, "K": 10**6}),
        ("layer", PRODUCT | {"B": 8}),
        ("upper", {"M": 4000}),
        ("gathered", PRODUCT | {"V": 5000}),
        ("channels_first", IMAGES | {"F": 256}),
        ("best_match", PRODUCT),
        ("reduced", PRODUCT),
    ],
)
def test_a_sum_of_halves_takes_the_matrix_units_at_any_size(matrices, name, sizes):
    text, notes = chosen(matrices[name], T="bf16", S="f32", **sizes)
    assert "matrix instructions" in text and not notes


@pytest.mark.parametrize(
    ("element", "value", "machine", "reason"),
    [
        ("f32", "sum(a[i, k] * b[k, j] for k in 0..N)", CUDA_SERVER, "they would round factors that are not halves"),
        ("f16", "sum(f32(a[i, k]) * f32(b[k, j]) for k in 0..N if k < i + j)", CUDA_SERVER, "they round in their own"),
        ("f16", "sum(f32(a[i, k] * b[k, j]) for k in 0..N)", CUDA_SERVER, "do more than add a product"),
        ("f16", "sum(f32(a[i, k]) * f32(b[k, j]) for k in 0..N)", NVIDIA_OPENCL, "CUDA devices from Ampere on"),
        ("i16", "sum(i32(a[i, k]) * i32(b[k, j]) for k in 0..N)", CUDA_SERVER, "may not fit in 8 bits"),
        ("f64", "sum(a[i, k] * b[k, j] for k in 0..N)", cuda_machine(8, 9), "no faster in f64"),
    ],
)
def test_a_note_says_why_a_product_takes_no_matrix_units(element, value, machine, reason):
    head = f"kernel k(a: read {element}[N, N], b: read {element}[N, N], c: write f32[N, N])"
    kernel = krn.compile(f"{head} over (i in 0..N, j in 0..N) {{ c[i, j] = f32({value}); }}").k
    (note,) = scheduled(kernel, machine, N=1000)[1].notes
    assert "uses no matrix units" in note and reason in note


def generated(kernel, machine, dialect, **sizes):
    built, scheduler = scheduled(kernel, machine, **sizes)
    return source_of(built, machine, dialect, scheduler.steps)


@pytest.mark.parametrize(("name", "length"), [("triad", 2**28), ("dot", 2**28), ("nbody", 2**15)])
def test_code_for_all_sizes_takes_vectors_to_be_long(kernels, name, length):
    built, scheduler = scheduled(kernels[name], CUDA_GPU, N=length)
    assert source_of(built, CUDA_GPU, CUDA).text == source_of(built, CUDA_GPU, CUDA, scheduler.steps).text


def test_a_stencil_hides_none_of_its_counts_from_the_compiler(kernels):
    assert "krn_opaque" not in generated(kernels.heat, CUDA_SERVER, CUDA, D=512, H=512, W=512).text


def test_the_terms_of_a_vector_share_the_rare_path_of_their_sum(kernels):
    text = generated(kernels.dot, CUDA_SERVER, CUDA, N=2**28).text
    assert text.count("if (KRN_RARELY(") == 4  # aligned or not, and a whole vector or its parts


def test_nvidias_opencl_gets_the_register_limit_of_cuda(kernels):
    from krn.backends.opencl.queue import register_limit

    def limit(kernel, **sizes):
        return register_limit(generated(kernel, NVIDIA_OPENCL, OPENCL, **sizes).info["entries"])

    assert limit(kernels.wave, H=16384, W=16384) == 128
    assert limit(kernels.dot, N=2**28) is None


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("over (i in 0..N) { y[i] = x[at[i]]; }", "x is gathered: its index is not affine in i"),
        ("{ var s = 0.0; for k in 0..N { s = s * x[k] + 1.0; y[k] = s; } }", "loop k stays serial: it carries s"),
        ("over (i in 0..N) { atomic_add(n[at[i]], 1); }", "n is updated atomically"),
        ("over (i in 0..N) { y[i] = a[i, 0]; }", "a is not coalesced: adjacent values of i are a row apart"),
        (
            "over (i in 0..N) { for k in 0..M { y[i] += a[i, k]; atomic_add(n[i], 1); } }",
            "loop k walks along a row in one thread: its work-item has an atomic, a push or a print",
        ),
    ],
)
def test_a_cliff_has_a_note(body, note):
    head = "kernel k(x: read f32[N], a: read f32[N, M], at: read i32[N], y: readwrite f32[N], n: atomic i32[N])"
    assert note in chosen(krn.compile(f"{head} {body}").k, N=10**6, M=1000)[1]


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = sum(x[j] for j in ROW); var c = 0.0; for j in ROW { c = 0.5 * c + x[j]; } z[i] = c;",
        "y[i] = sum(x[k] * sum(x[j] for j in start[k]..start[k + 1]) for k in 0..N); z[i] = 0.0;",
        "let top = max(x[j] for j in ROW); y[i] = top; z[i] = sum(exp(x[j] - top) for j in ROW);",
    ],
    ids=["phases", "nested", "two folds"],
)
def test_no_copy_of_a_loop_runs_to_a_wild_bound(body):
    head = "kernel k(x: read f32[M], start: read i64[N + 1], y: write f32[N], z: write f32[N]) over (i in 0..N)"
    code = krn.compile(f"{head} {{ {body.replace('ROW', 'start[i]..start[i + 1]')} }}").k.emit("cuda")
    loops = re.findall(r"for \(.*", code)
    assert any("end" in loop for loop in loops)
    assert not [loop for loop in loops if re.search(r"< start_at|max\(krn_opaque_i64\(start_at", loop)]
