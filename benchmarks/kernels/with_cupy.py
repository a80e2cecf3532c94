"""CuPy: its own routine where it has one, else an ElementwiseKernel."""

from functools import partial

import cupy as cp

from benchmarks.harness.suite import Unavailable
from benchmarks.kernels.data import with_array_module
from benchmarks.kernels.trial import trial

saxpy = cp.ElementwiseKernel("float32 a, float32 x", "float32 y", "y += a * x;", "saxpy")
triad = cp.ElementwiseKernel("float32 s, float32 b, float32 c", "float32 a", "a = b + s * c;", "triad")

_wave = cp.ElementwiseKernel(
    "float32 c, int32 h, int32 w, raw float32 u",
    "float32 up",
    """
    const int at = i, y = at / w, x = at - y * w;
    const float around = u[y > 0 ? at - w : at] + u[y < h - 1 ? at + w : at]
        + u[x > 0 ? at - 1 : at] + u[x < w - 1 ? at + 1 : at];
    up = 2.0f * u[at] - up + c * (around - 4.0f * u[at]);
    """,
    "wave",
)

_heat = cp.ElementwiseKernel(
    "float32 c, int32 d, int32 h, int32 w, raw float32 u",
    "float32 v",
    """
    const int at = i, x = at % w, y = at / w % h, z = at / (w * h);
    if (z > 0 && z < d - 1 && y > 0 && y < h - 1 && x > 0 && x < w - 1) {
        const float around = u[at - w * h] + u[at + w * h] + u[at - w] + u[at + w] + u[at - 1] + u[at + 1];
        v = u[at] + c * (around - 6.0f * u[at]);
    }
    """,
    "heat",
)

_convolution = cp.ElementwiseKernel(
    "int32 h, int32 w, raw float32 image, raw float32 weights",
    "float32 out",
    """
    const int at = i, y = at / w, x = at - y * w;
    float s = 0.0f;
    for (int dy = -2; dy <= 2; ++dy)
        for (int dx = -2; dx <= 2; ++dx)
            if (y + dy >= 0 && y + dy < h && x + dx >= 0 && x + dx < w)
                s += weights[5 * dy + dx + 12] * image[at + dy * w + dx];
    out = s;
    """,
    "convolution",
)

_nbody = cp.ElementwiseKernel(
    "int32 count, raw float32 pos, raw float32 mass",
    "raw float32 acc",
    """
    const int at = 3 * i;
    const float x = pos[at], y = pos[at + 1], z = pos[at + 2];
    float ax = 0.0f, ay = 0.0f, az = 0.0f;
    for (int j = 0; j < count; ++j) {
        const float dx = pos[3 * j] - x, dy = pos[3 * j + 1] - y, dz = pos[3 * j + 2] - z;
        const float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
        const float scale = mass[j] * inverse * inverse * inverse;
        ax += dx * scale; ay += dy * scale; az += dz * scale;
    }
    acc[at] = ax; acc[at + 1] = ay; acc[at + 2] = az;
    """,
    "nbody",
)

_mandelbrot = cp.ElementwiseKernel(
    "int32 limit, int32 h, int32 w",
    "int32 steps",
    """
    const int at = i, y = at / w, x = at - y * w;
    const float cr = -2.0f + 3.0f * x / w, ci = -1.5f + 3.0f * y / h;
    float zr = 0.0f, zi = 0.0f;
    int count = 0;
    for (; count < limit && zr * zr + zi * zi <= 4.0f; ++count) {
        const float next = zr * zr - zi * zi + cr;
        zi = 2.0f * zr * zi + ci;
        zr = next;
    }
    steps = count;
    """,
    "mandelbrot",
)

black_scholes = cp.ElementwiseKernel(
    "float32 rate, float32 volatility, float32 spot, float32 strike, float32 years",
    "float32 call, float32 put",
    """
    const float spread = volatility * sqrtf(years);
    const float d1 = (logf(spot / strike) + (rate + 0.5f * volatility * volatility) * years) / spread;
    const float discounted = strike * expf(-rate * years);
    const float price = spot * (0.5f + 0.5f * erff(d1 * 0.70710678f))
        - discounted * (0.5f + 0.5f * erff((d1 - spread) * 0.70710678f));
    call = price;
    put = price - spot + discounted;
    """,
    "black_scholes",
)


def copy(x, y):
    cp.copyto(y, x)


def wave(c, u, up):
    _wave(c, *u.shape, u.ravel(), up.ravel())


def heat(c, u, v):
    _heat(c, *u.shape, u.ravel(), v.ravel())


def convolution(image, weights, out):
    _convolution(*image.shape, image.ravel(), weights.ravel(), out.ravel())


def transpose(a, b):
    cp.copyto(b, a.T)


def nbody(pos, mass, acc):
    _nbody(len(mass), pos.ravel(), mass, acc.ravel(), size=len(mass))


def mandelbrot(limit, steps):
    _mandelbrot(limit, *steps.shape, steps.ravel())


def start(settings):
    if not cp.cuda.is_available():
        raise Unavailable("CuPy sees no GPU")
    return f"CuPy {cp.__version__}, {cp.cuda.runtime.getDeviceProperties(0)['name'].decode()}"


def prepare(case, settings):
    def bind(name, *arguments):
        return partial(globals()[name], *arguments)

    cp.get_default_memory_pool().free_all_blocks()
    return trial(case, settings, bind, partial(with_array_module, cp), cp.asnumpy, cp.cuda.Device().synchronize)
