"""Seeded sequences of launches with indices from data, which change in between. One rank's results are the model."""

import random
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from unittest import mock

import numpy as np
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import krn
from krn.runtime.memory import ghosts, rows
from krn.runtime.planning import indirect, moves, rooms

# A parameter's name says what it is given; see `Irregular`. All values are whole, so no sum rounds.
SOURCE = """
struct Body { at: i32, flag: u8, load: f32[2], mass: f64 }
struct Wave { phase: c64, gain: bf16, parts: c128[2], tone: f16 }

kernel gather(a: read i64[M], i1: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = a[i1[i]]; }
kernel both(a: read i64[M], b: read i64[M], i1: read i64[N], i2: read i64[N], y: write i64[N]) over (i in 0..N) {
    y[i] = a[i1[i]] - b[i2[i]] + a[i % M] + b[i1[i]]; }
kernel two_tables(a: read i64[M], link: read i64[M], i1: read i64[N], y: write i64[N]) over (i in 0..N) {
    y[i] = a[link[link[i1[i]]]] + link[i1[i]]; }
kernel bordered(a: read i64[M] border wrap, b: read i64[M] border zero, i1: read i64[N], y: write i64[N])
    over (i in 0..N) {
    y[i] = a[i1[i] - 2] + b[i1[i] + 3]; }
kernel masked(a: read i64[M], i1: read i64[N], x: read i64[N], y: readwrite i64[N]) over (i in 0..N) {
    if x[i] % 3 == 0 { return; }
    if a[i1[i]] % 2 == 0 { y[i] = a[M - 1 - i1[i]]; } }
kernel chase(a: read i64[M], link: read i64[M], i1: read i64[N], y: write i64[N]) over (i in 0..N) {
    var j = i1[i];
    var laps = 0;
    while j % 4 != 0 && laps < 5 { j = link[j]; laps += 1; }
    y[i] = a[j]; }
kernel search(a: read i64[M], i1: read i64[N], x: read i64[N], y: write i64[N]) over (i in 0..N) {
    var j = i1[i];
    while j > 0 && (j + x[i]) % 5 != 0 { j -= 1; }
    y[i] = a[j]; }
kernel csr(starts: read i64[M + 1], i1: read i64[N], x: read i64[N], a: read i64[M], b: write i64[M]) over (r in 0..M) {
    b[r] = sum(x[k] * a[i1[k]] for k in starts[r]..starts[r + 1]) % 1009; }
kernel windowed(starts: read i64[S], x: readwrite i64[N] @ [starts[r]..starts[r + 1]]) over (r in 0..S - 1) {
    for k in starts[r] + 1..starts[r + 1] {
        var j = k;
        while j > starts[r] && x[j - 1] > x[j] { let t = x[j]; x[j] = x[j - 1]; x[j - 1] = t; j -= 1; } } }
kernel expand(starts: read i64[M + 1], a: read i64[M], y: write i64[N]) over (r in 0..M) {
    for k in starts[r]..starts[r + 1] { y[k] = a[r] + k; } }
kernel cells(p: read f32[N, 2], starts: read i64[S], order: read i64[N], x: read i64[N], y: write i64[N])
    over (i in 0..N) {
    var total = 0;
    for d in -1..2 {
        let c = (i64(p[i, 0] * 0.5) + d) % (S - 1);
        for k in starts[c]..starts[c + 1] {
            let j = order[k];
            if j == i || abs(p[j, 1] - p[i, 1]) > 3.0 { continue; }
            total += x[j]; } }
    y[i] = total % 1009; }
kernel push(p: readwrite f32[N, 2], u: read i64[H, W], v: reduce(+) i64[H, W]) over (i in 0..N) {
    p[i, 0] += 2.0;
    let row = i64(p[i, 0] * 0.5) % H;
    v[row, i64(p[i, 1]) % W] += u[(row + 1) % H, i64(p[i, 1]) % W] % 7; }
kernel embed(u: read i64[H, W], i1: read i64[N], y: write i64[N]) over (i in 0..N) {
    y[i] = sum(u[i1[i] % H, d] for d in 0..W) % 1009; }
kernel shuffle_rows(u: read i64[H, W], link: read i64[M], v: write i64[H, W]) over (r in 0..H, d in 0..W) {
    v[r, d] = u[link[r % M] % H, d]; }
kernel add_rows(i1: read i64[N], v: reduce(max) i64[H, W]) over (i in 0..N, d in 0..W) {
    v[i1[i] % H, d] = max(v[i1[i] % H, d], (i * 37 + d) % 1009); }
kernel deposit(i1: read i64[N], i2: read i64[N], x: read i64[N], b: reduce(+) i64[M]) over (i in 0..N) {
    b[i1[i]] += x[i]; b[i2[i]] -= x[i]; b[i % M] += 1; }
kernel count(i1: read i64[N], b: readwrite i64[M]) over (i in 0..N) { b[i1[i]] += 1; }
kernel permute(order: read i64[N], x: read i64[N], y: write i64[N]) over (i in 0..N) { y[order[i]] = x[i]; }
kernel permute_rows(order: read i64[N], p: read f32[N, 2], q: write f32[N, 2]) over (i in 0..N) { q[order[i]] = p[i]; }
kernel permute_some(order: read i64[N], p: read f32[N, 2], q: readwrite f32[N, 2]) over (i in 0..N) {
    if p[i, 1] > 2.0 { q[order[i], 1] = q[order[i], 0] + 1.0; } }
kernel columns(order: read i64[N], q: readwrite f32[N, 2]) over (i in 0..N) {
    q[order[i / 2], 1] += q[order[N - 1 - i], 0] % 3.0; }
kernel colour(t: i64, i1: read i64[N], y: readwrite i64[N]) over (i in 0..N) {
    let j = i1[i] * N / 64 % N;
    if i % 2 == t % 2 && j % 2 != t % 2 { y[i] = (y[i] + y[j]) % 1009; } }
kernel structs(bodies: readwrite Body[N], order: read i64[N]) over (i in 0..N) {
    let j = bodies[bodies[i].at].at;
    bodies[j].load[i % 2] += f32(bodies[j].mass);
    bodies[order[i]].flag = u8(i % 200); }
kernel record_step(t: i64, a: read i64[M], i1: read i64[N], h: readwrite i64[T, N]) over (i in 0..N) {
    h[t % T, i] = a[i1[i]] + t; }
kernel step_indices(t: i64, a: read i64[M], i1: read i64[N], y: write i64[N]) over (i in 0..N) {
    y[i] = a[(i1[i] + t) % M]; }
kernel ring(t: i64, order: read i64[N], h: readwrite i64[T, N]) over (i in 0..N) {
    h[(t + 1) % T, i] = h[t % T, order[i]]; }
kernel scrambled(t: i64, x: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = x[(i * i + t) % N]; }
kernel one_point(i1: read i64[N], a: read i64[M], b: readwrite i64[M]) { b[i1[0]] = a[i1[N - 1]]; }
kernel total(a: read i64[M], i1: read i64[N], b: reduce(+) i64[M]) over (i in 0..N) { b[0] += a[i1[i]] % 5; }
kernel walls(v: readwrite i64[H, W]) over (d in 0..W) { v[0, d] = v[1, d] + 1; v[H - 1, d] = v[H - 2, d] + 2; }
kernel periodic(t: i64, u: read i64[H, W], v: write i64[H, W]) over (r in 0..H, d in 0..W) {
    v[(r + t) % H, d] = (u[(r + H - 1) % H, d] + u[r, (d + 1) % W] + u[0, d] + u[r, d]) % 1009; }
kernel eliminate(t: i64, v: readwrite i64[H, W]) over (r in t % H + 1..H, d in 1..W) {
    v[r, d] = (v[r, d] + v[r, 0] * v[t % H, d]) % 1009; }
kernel mirror(x: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = (x[i] + x[N - 1 - i]) % 1009; }
kernel advance(t: i64, M: i64, i1: readwrite i64[N]) over (i in 0..N) { i1[i] = (i1[i] + t) % M; }

kernel halves(e: read bf16[N], f: read f16[M] border fill(3), g: readwrite bf16[M], y: write i64[N]) over (i in 0..N) {
    y[i] = i64(f[i64(e[i]) - 1]); g[i64(e[i]) % M] = max(g[i64(e[i]) % M], bf16(i % 9)); }
kernel add_halves(i1: read i64[N], f: reduce(+) f16[M], g: reduce(min) bf16[M] border mirror) over (i in 0..N) {
    f[i1[i]] += f16(i % 3 - 1); g[i1[i] + 2] = min(g[i1[i] + 2], bf16(i % 9)); }
kernel count_halves(order: read i64[N], e: readwrite bf16[N]) over (i in 0..N) {
    e[order[i / 2]] += bf16(i % 2 * 2 - 1); }
kernel turn(w: c64, z: read c64[N], c: read c128[M] border fill(2.0j), y: write i64[N]) over (i in 0..N) {
    let own = c[i64((z[i] * w).re)];
    y[i] = i64(own.re + 3.0 * own.im); }
kernel add_complex(z: read c64[N], c: reduce(+) c128[M] border wrap) over (i in 0..N) {
    c[i64(z[i].re) - 1] += c128(z[i]); c[i64(z[i].re) + 1] -= 1.0j; }
kernel count_complex(i1: read i64[N], c: readwrite c128[M]) over (i in 0..N) { c[i1[i]] += c128(1.0, f64(i)); }
kernel atomic_parts(i1: read i64[N], c: atomic c128[M]) over (i in 0..N) { atomic_add(c[i1[i]].im, 2.0); }
kernel atomic_greatest(i1: read i64[N], c: atomic c128[M]) over (i in 0..N) { atomic_max(c[i1[i]].im, f64(i)); }
kernel store_parts(order: read i64[N], z: readwrite c64[N]) over (i in 0..N) {
    z[order[i]].re = f32(i); z[order[N - 1 - i]].im = f32(i % 7); }
kernel mixed_parts(i1: read i64[N], c: readwrite c128[M]) over (i in 0..N) { c[i1[i]].im += c[M - 1 - i1[i]].re; }
kernel permute_complex(order: read i64[N], x: read i64[N], z: write c64[N]) over (i in 0..N) {
    z[order[i]] = c64(f32(i), f32(x[i])); }
kernel mix_waves(order: read i64[N], waves: readwrite Wave[N]) over (i in 0..N) {
    let j = order[i / 2];
    waves[j].parts[i % 2] += c128(f64(waves[j].tone), 1.0);
    waves[j].gain = max(waves[j].gain, bf16(i % 200));
    waves[order[N - 1 - i]].phase = c64(f32(i), 1.0); }
kernel cloud(p: read f32[N, 2], u: read i64[H, W] border (fill(5), wrap), v: reduce(+) i64[H, W] border (wrap, clamp))
    over (i in 0..N) {
    let (r, d) = (i64(p[i, 0] * 0.25), i64(p[i, 1]));
    for down in -1..1 { for right in 0..2 { v[r + down, d + right] += u[r - down, d - right] % 7; } } }
kernel spill(i1: read i64[N], a: reduce(+) i64[M] border zero, b: reduce(max) i64[M] border clamp) over (i in 0..N) {
    a[i1[i] + 2] += 1; a[i1[i] - 2] -= 1; b[i1[i] - 3] = max(b[i1[i] - 3], 990 + i); }
kernel scatter_round(t: i64, u: read i64[H, W], v: reduce(+) i64[H, W] border wrap) over (r in 0..H, d in 0..W) {
    v[r - 1, d] += u[r, d]; v[r + t % 3, d + 1] -= u[r, d]; v[r, d - 1] += 1; }
kernel round_complex(c: reduce(+) c128[M] border wrap, f: reduce(+) f16[M] border wrap) over (j in 0..M) {
    c[j - 1] += c128(f64(j), 1.0); c[j] -= 2.0; c[j + 2] += 1.0j; f[j - 1] += f16(j % 2); f[j + 1] -= f16(j % 2); }
kernel shift_round(x: read i64[N], y: reduce(+) i64[N] border wrap) over (i in 0..N) { y[i + 1] += x[i]; }
kernel both_ends(t: i64, c: reduce(+) c128[M] border wrap, b: reduce(+) i64[M]) over (j in 0..M) {
    c[-1] += 1.0j; c[0] += f64(j); b[0] += t; b[M - 1] += j; }
kernel far_rows(t: i64, u: read i64[H, W] border fill(7), v: write i64[H, W]) over (r in 0..H, d in 0..W) {
    v[r, d] = (u[r - 1, d + 1] + u[t % H - 1, d] + u[H - 1, d - 1]) % 1009; }

program alternate(t: i64, a: readwrite i64[M], i1: readwrite i64[N], i2: readwrite i64[N], y: readwrite i64[N]) {
    for step in 0..t % 6 {
        gather(a, i1, y);
        over (i in 0..N) { a[i2[i]] += y[i] % 3; }
        swap(i1, i2);
        if step == 3 { advance(1, M, i1); }
    }
}
program listen(t: i64, a: readwrite i64[M], b: readwrite i64[M], i1: read i64[N], i2: read i64[N], x: readwrite i64[N],
    h: readwrite i64[T, N]) {
    buffer seen: i64[N];
    for step in 0..8 + t % 3 {
        over (i in 0..N) { h[step % T, i] = a[i1[i]] - b[i2[i]]; }
        over (i in 0..N) { seen[i] = b[i2[i]]; }
        over (i in 0..N) { x[i] = (x[i] + a[i2[i]]) % 1009; }
        if step % 4 != 3 { over (j in 0..M) { b[j] = (a[j] + a[(j + 1) % M] + step) % 1009; } }
        if step % 5 == 4 { over (i in 0..N) { b[i2[i]] += seen[i] % 3; } }
        if step % 3 != 1 { swap(a, b); }
    }
}
program history(a: read i64[M], i1: read i64[N], order: read i64[N], h: readwrite i64[T, N]) {
    gather(a, i1, h[0]);
    for t in 1..T { gather(h[t - 1], order, h[t]); }
}
"""
_VALUES = "t", "w"


@contextmanager
def eagerly(lists=False):
    """Small buffers are treated as large ones are. With `lists`, ghosts are listed even where they are most."""
    with ExitStack() as stack:
        for planning in (indirect, moves, rooms):
            stack.enter_context(mock.patch.object(planning, "FEW_BYTES", 0))
        stack.enter_context(mock.patch.object(ghosts, "FEW_BYTES", 256))  # so that some trips have more
        stack.enter_context(mock.patch.multiple(rows, _LONG_RUN=3, _SHORT_FROM=8))
        if lists:
            stack.enter_context(mock.patch.multiple(indirect, _MOST=2, _MOST_OF_A_BOX=0.99, _EXCESS=0))
        yield


@cache
def module(backend, check):
    return krn.compile(SOURCE, backend=backend, check=check)


class Irregular:
    def __init__(self, seed, comm, modules, names):
        self.random, self.numbers, self.comm = random.Random(seed), np.random.default_rng(seed), comm
        self.modules, self.model = modules, module("cpu", "bounds")
        self.n, self.m = self.random.choice([2, 9, 70, 300]), self.random.choice([1, 6, 64, 200])
        self.grid = self.random.choice([4, 13, 40]), self.random.choice([1, 3, 20])
        self.names = self.random.sample(names, min(len(names), 5))
        self.arrays, self.buffers, self.t = {}, {}, 0

    def indices(self, count, limit):
        near = np.arange(count) * limit // count
        return self.random.choice([
            lambda: self.numbers.integers(0, limit, count),
            lambda: (near + self.numbers.integers(-2, 3, count)) % limit,
            lambda: np.where(self.numbers.random(count) < 0.05, self.numbers.integers(0, limit, count), near),
            lambda: np.full(count, self.random.randrange(limit)),
            lambda: near[::-1].copy(),
        ])()  # fmt: skip

    def contents(self, name):
        n, m, values = self.n, self.m, self.numbers.integers
        if name in ("i1", "i2", "link"):
            return self.indices(m if name == "link" else n, m)
        if name == "order":
            return np.argsort(self.indices(n, n), kind="stable")
        if name == "starts":
            return np.concatenate([[0], np.sort(self.indices(m, n + 1))])
        if name in ("p", "q"):
            return np.stack([2 * self.indices(n, m), values(0, 9, n)], 1).astype("f4")
        if name == "bodies":
            bodies = np.zeros(n, self.model.Body)
            bodies["at"], bodies["mass"] = self.indices(n, n), values(1, 5, n)
            return bodies
        if name == "waves":
            waves = np.zeros(n, self.model.Wave)
            waves["tone"], waves["parts"] = values(0, 9, n), values(0, 9, (n, 2)) * 1j
            return waves
        if name in ("e", "f", "g"):
            return self.indices(n if name == "e" else m, m).astype("f2" if name == "f" else bfloat16)
        if name in ("z", "c"):
            count, dtype = (n, "c8") if name == "z" else (m, "c16")
            return (self.indices(count, m) + 1j * values(0, 3, count)).astype(dtype)
        return values(0, 1009, {"a": m, "b": m, "x": n, "y": n, "u": self.grid, "v": self.grid, "h": (6, n)}[name])

    def replace(self, name):
        array = self.arrays[name] = self.contents(name)
        way, size, rank = self.random.randrange(5), self.comm.size, self.comm.rank
        if way == 0:
            cuts = [0, *sorted(self.random.randint(0, len(array)) for _ in range(size - 1)), len(array)]
            place = self.random.sample(range(size), size)[rank]
            region = (slice(cuts[place], cuts[place + 1]), *[slice(None)] * (array.ndim - 1))
            self.buffers[name] = krn.from_parts(array.shape, region, array[region], comm=self.comm)
        elif way == 1:
            step = self.random.choice([1, -1, 2])
            whole = krn.zeros((3, abs(step) * len(array), *array.shape[1:]), array.dtype, comm=self.comm)
            self.buffers[name] = whole.view[1, ::step]
            self.buffers[name][...] = array
        elif way == 2 and len(array) > 1:
            self.buffers[name] = krn.empty(array.shape, array.dtype, comm=self.comm)
            self.buffers[name][:1], self.buffers[name][1:] = array[:1], array[1:]
        else:
            self.buffers[name] = krn.buffer(array, comm=self.comm)

    def change(self, name):
        array, buffer, new, way = self.arrays[name], self.buffers[name], self.contents(name), self.random.randrange(7)
        is_free = name not in ("starts", "order")  # any mix of its valid contents is valid
        at = self.random.randrange(len(array))
        if way == 0 and is_free:
            buffer[at : at + 1] = array[at : at + 1] = new[at : at + 1]
        elif way == 1 and is_free and not array.dtype.names:
            buffer.view[at::2].fill(new.flat[0].item())
            array[at::2] = new.flat[0]
        elif way == 2:
            with buffer.host("write") as view:
                view.array[...] = array[...] = new
        elif way == 3:
            buffer[...], array[...] = krn.buffer(new, comm=self.comm), new
        elif way == 4:
            self.replace(name)
        elif way == 5 and name == "i1":
            self.random.choice(self.modules).advance(3, self.m, buffer)
            array[...] = (array + 3) % self.m
        else:
            buffer[...] = array[...] = new

    def given(self, parameters, operands):
        values = {"t": self.t, "w": 1 + self.t % 3 * 1j}
        return {own: values[own] if own in values else operands[own] for own in parameters}

    def launch(self):
        name = self.random.choice(self.names)
        kernel, model = self.random.choice(self.modules)[name], self.model[name]
        header = SOURCE.partition(f" {name}(")[2].partition("{")[0]
        parameters = [word.rstrip(":") for word in header.split() if word.endswith(":")]
        used = [own for own in parameters if own not in _VALUES]
        for own in [own for own in used if own not in self.arrays]:
            self.replace(own)
        if not kernel.header.is_program and name != "one_point" and self.random.randrange(8) == 0:
            kernel = kernel.on(split=self.random.choice([(0,), ()]))
        on_host = [own for own in used[:-1] if self.random.randrange(8) == 0 and f"{own}: read " in header]
        is_recorded, is_stepping = not on_host and self.random.randrange(6) == 0, self.random.randrange(2)
        for _ in range(self.random.choice([1, 2, 7])):
            self.t += is_stepping
            given = self.given(parameters, self.buffers | {own: self.arrays[own] for own in on_host})
            if is_recorded:
                with krn.record() as steps:
                    kernel(**given)
                steps.replay(2)
            else:
                kernel(**given)
            for _ in range(1 + is_recorded):
                model(**self.given(parameters, self.arrays))
            if self.random.randrange(4) == 0:
                self.change(self.random.choice(used))
        for own in used:
            assert_array_equal(self.buffers[own].numpy(), self.arrays[own], f"{own} after {name}")
        if (
            "i1" in used
            and not kernel.header.is_program
            and kernel.options.check != "off"
            and self.random.randrange(5) == 0
        ):
            self.go_wild(kernel, model, parameters)

    def go_wild(self, kernel, model, parameters):
        at, faults = self.random.randrange(self.n), []
        self.buffers["i1"][at] = self.arrays["i1"][at] = self.random.choice([-1, self.m, 1 << 40, -(1 << 63)])
        for launch, operands in ((kernel, self.buffers), (model, self.arrays)):
            try:
                launch(**self.given(parameters, operands))
                self.buffers["i1"].numpy()
            except krn.KernelFault as fault:
                faults.append((fault.kind, fault.name, fault.index, fault.item, fault.count, fault.line))
        assert len(faults) in (0, 2) and faults[:1] == faults[1:], faults
        for own in (own for own in parameters if own not in _VALUES):
            assert_array_equal(self.buffers[own].numpy(), self.arrays[own], f"{own} after a wild index")
        self.replace("i1")


def kernel_names():
    words = SOURCE.split()
    names = [name.partition("(")[0] for kind, name in pairwise(words) if kind in ("kernel", "program")]
    return [name for name in names if name != "advance"]


def check_irregular(seed, comm, backends, check="bounds", launches=10, names=None):
    """`comm` has a `rank` and a `size`."""
    warnings.simplefilter("ignore", krn.UnsplitWarning)
    program = Irregular(seed, comm, [module(backend, check) for backend in backends], names or kernel_names())
    for _ in range(launches):
        program.launch()
