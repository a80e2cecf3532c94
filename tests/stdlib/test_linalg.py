"""std.linalg against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import krn

rng = np.random.default_rng(0)


def unit_vectors(count):
    vectors = np.vstack([np.eye(3), -np.eye(3), [[1e-9, 0, -1]], rng.standard_normal((count - 7, 3))])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_products_of_any_shape(backend):
    mod = krn.compile("""import std.linalg;
    kernel k(a: read f32[N, 2, 3], b: read f32[N, 3, 4], v: read f32[N, 3], ab: write f32[N, 2, 4], av: write f32[N, 2],
             flipped: write f32[N, 3, 2], square: write f32[N], unit: write f32[N, 3]) over (i in 0..N) {
        ab[i] = linalg.matmul(a[i], b[i]);
        av[i] = linalg.matvec(a[i], v[i]);
        flipped[i] = linalg.transpose(a[i]);
        square[i] = linalg.trace(linalg.outer(v[i], v[i]));
        unit[i] = linalg.normalize(v[i]);
    }""")
    a, b, v = (rng.random((9, *shape), np.float32) for shape in [(2, 3), (3, 4), (3,)])
    length = np.linalg.norm(v, axis=1)
    expected = [a @ b, np.einsum("ijk,ik->ij", a, v), a.transpose(0, 2, 1), length**2, v / length[:, None]]
    for result, wanted in zip(mod.k(a, b, v), expected, strict=True):
        assert_allclose(result, wanted, rtol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_elimination_pivots(backend, size):
    mod = krn.compile(f"""import std.linalg; const D = {size};
    kernel k(m: read f64[N, D, D], v: read f64[N, D], det: write f64[N],
             inverse: write f64[N, D, D], x: write f64[N, D])
        over (i in 0..N) {{
        det[i] = linalg.determinant(m[i]);
        inverse[i] = linalg.inverse(m[i]);
        x[i] = linalg.solve(m[i], v[i]);
    }}""")
    m, v = rng.standard_normal((30, size, size)), rng.standard_normal((30, size))
    m[0], m[1] = 0, np.eye(size)[::-1]
    det, inverse, x = mod.k(m, v)
    assert_allclose(det, np.linalg.det(m), rtol=1e-10)
    assert_allclose(inverse[1:], np.linalg.inv(m[1:]), rtol=1e-9)
    assert_allclose(x[1:], np.linalg.solve(m[1:], v[1:, :, None])[..., 0], rtol=1e-9)
    assert not np.isfinite(inverse[0]).any()


def test_rotations(backend):
    mod = krn.compile("""import std.linalg;
    kernel k(axis: read f64[N, 3], v: read f64[N, 3], angle: read f64[N], turned: write f64[N, 3],
             matrix: write f64[N, 3, 3], basis: write f64[N, 3, 3], deflected: write f64[N, 3]) over (i in 0..N) {
        turned[i] = linalg.rotate(v[i], axis[i], angle[i]);
        matrix[i] = linalg.rotation(axis[i], angle[i]);
        basis[i] = linalg.basis(axis[i]);
        deflected[i] = linalg.deflect(axis[i], 0.6, angle[i]);
    }""")
    axis, v, angle = unit_vectors(40), rng.standard_normal((40, 3)), rng.uniform(-7, 7, 40)
    turned, matrix, basis, deflected = mod.k(axis, v, angle)
    rotation = Rotation.from_rotvec(axis * angle[:, None])
    assert_allclose(turned, rotation.apply(v), atol=1e-14)
    assert_allclose(matrix, rotation.as_matrix(), atol=1e-14)
    assert_allclose(basis @ basis.transpose(0, 2, 1), [np.eye(3)] * 40, atol=1e-14)
    assert_allclose(np.cross(basis[:, 0], basis[:, 1]), axis, atol=1e-14)
    assert_allclose(deflected, rotation.apply(0.8 * basis[:, 0] + 0.6 * axis), atol=1e-14)
