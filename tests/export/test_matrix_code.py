"""Exported CUDA takes a card's matrix units, and so has Python's bits."""

import re

import numpy as np
import pytest

from krn.runtime.devices import choose
from support.exported import MISMATCH, OK, Twins, build
from support.halves import DTYPES
from support.machine import require_backend

PRODUCT = """
kernel of_{T}(a: read {T}[M, K], b: read {T}[K, N], c: write {S}[M, N]) over (i in 0..M, j in 0..N) {{
    c[i, j] = sum({S}(a[i, k]) * {S}(b[k, j]) for k in 0..K);
}}"""
SUMS = {"bf16": "f32", "f64": "f64", "i8": "i32"}
HOST = {"bf16": DTYPES["bf16"], "f32": "f4", "f64": "f8", "i8": "i1", "i32": "i4"}


def test_each_build_holds_the_instructions_that_it_can(tmp_path):
    (path := tmp_path / "sim.krn").write_text(re.sub(r"\b[MNK]\b", "4096", PRODUCT.format(T="f16", S="f32")))
    build(path, "--target", "cuda", "-o", tmp_path)
    plain, *others = re.findall(r"(?ms)^namespace.*?^} // namespace", (tmp_path / "sim_kernels.cu").read_text())
    assert "mma" not in plain and "KRN_BUILD" not in plain
    found = {("wgmma" in own, "mma.sync" in own, re.search(r"#if \((\d+) <= KRN_BUILD", own)[1]) for own in others}
    assert found == {(False, True, "800"), (True, False, "9999")}


@pytest.mark.parametrize("architecture", ["native", "sm_90a", "compute_80", "compute_75"])
@pytest.mark.parametrize("factor", SUMS)
def test_the_same_bits_on_cuda(tmp_path, factor, architecture):
    require_backend("cuda")
    units = choose("cuda").machine.matrices
    if not units or (architecture == "sm_90a" and not units.has_warpgroups):
        pytest.skip("it is for another card")
    rng, name = np.random.default_rng(0), f"of_{factor}"
    with Twins(PRODUCT.format(T=factor, S=SUMS[factor]), "cuda", tmp_path, architecture=architecture) as twins:
        for m, n, k in [(256, 272, 208), (131, 259, 2205), (1, 1, 5)]:
            a, b = ((30 * rng.normal(size=shape)).astype(HOST[factor]) for shape in ((m, k), (k, n)))
            given = {"a": a, "b": b, "c": np.zeros((m, n), HOST[SUMS[factor]])}
            if (factor, architecture) == ("bf16", "compute_75"):
                status, text, _ = twins.exported(name, **given)
                assert status == MISMATCH and "compiled for an older card; give nvcc -arch=sm_" in text
            else:
                assert twins.compare(name, **given)[0] == OK
