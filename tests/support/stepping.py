"""Seeded loops of launches whose integers, views and shapes change from step to step, checked against NumPy.

A run gives a transcript, which must not depend on the ranks nor on what the runtime remembers of earlier launches.
"""

import random
import warnings
from functools import cache

import numpy as np
from numpy.testing import assert_array_equal

import krn
from krn.runtime.kernels.kernel import Kernel
from krn.runtime.process import LOCK

P = 1009
SOURCE = """
kernel source(t: i64, w: read i64[T], a: readwrite i64[H, W]) over (y in 0..H, x in 0..W) {
    a[y, x] = (a[y, x] + w[t]) % 1009; }
kernel grouped(t: i64, b: read i64[H, W], a: write i64[H, W]) over (y in 0..round_up(H, 2), x in 0..W) group (2, 1) {
    if y < H { a[y, x] = (b[y, x] + b[t, x]) % 1009; } }
kernel eliminate(t: i64, a: readwrite i64[H, W]) over (y in t + 1..H, x in t + 1..W) {
    a[y, x] = (a[y, x] + a[y, t] * a[t, x]) % 1009; }
kernel triangle(t: i64, b: read i64[H, W], a: readwrite i64[H, W]) over (y in t..H, x in t..y + 1) {
    if x < W { a[y, x] = (a[y, x] + b[y, t]) % 1009; } }
kernel row(t: i64, a: readwrite i64[H, W]) over (x in 0..W) { a[t, x] = (a[t - 1, (x + 1) % W] + t) % 1009; }
kernel column(t: i64, b: read i64[H, W], a: write i64[H, W]) over (y in 0..H) { a[y, t] = b[H - 1 - y, W - 1 - t]; }
kernel roll(t: i64, b: read i64[H, W] border wrap, a: write i64[H, W]) over (y in 0..H, x in 0..W) {
    a[y, x] = (b[y - t, x] + b[y + 1, x + t]) % 1009; }
kernel band(t: i64, end: i64, b: read i64[H, W] border clamp, a: write i64[H, W]) over (y in t..end, x in 0..W) {
    a[y, x] = (b[y - 1, x] + b[y + 1, x]) % 1009; }
kernel sums(t: i64, b: read i64[H, W], top: reduce(max) i64, columns: reduce(+) f32[W], total: reduce(+) f32)
    over (y in t..H, x in 0..W) { top = max(top, b[y, x]); columns[x] += f32(b[y, x]) / 7.0; total += 0.1; }
kernel log(t: i64, b: read i64[H, W], a: reduce(+) i64[H, W]) over (y in 0..H, x in 0..W) { a[t, x] += b[y, x] % 2; }
kernel carry(b: read i64[N] border wrap, a: write i64[N]) over (i in 0..N) { a[i] = (b[i - 1] + 2 * b[i + 1]) % 1009; }
kernel count(b: read i64[N], a: reduce(+) i64) over (i in 0..N) { a += b[i] % 3; }
kernel scale(b: read i64[H, W], a: write i64[H, W]) over (y in 0..H, x in 0..W) { a[y, x] = 3 * b[y, x] % 1009; }
kernel ragged(t: i64, at: read i64[H], b: read i64[H, W] @ [at[y]..at[y] + t + 1, ..], a: write i64[H, W])
    over (y in 0..H, x in 0..W) { a[y, x] = (b[min(at[y] + t, H - 1), x] + at[H - 1 - y]) % 1009; }
"""


@cache
def module(backend, check):
    return krn.compile(SOURCE, backend=backend, check=check)


class NoSuchStepError(Exception):
    pass


class Pair:
    def __init__(self, buffer, model, has_holes=False):
        self.buffer, self.model, self.has_holes = buffer, model, has_holes


class Loops:
    """Each `do_` method is step `t` of the model, and raises `IndexError` if its `launch_` method must fault."""

    def __init__(self, seed, communicator, modules, forgets):
        self.random, self.communicator, self.modules, self.forgets = random.Random(seed), communicator, modules, forgets
        self.height, self.width = self.shape = self.random.choice([(12, 10), (30, 5), (7, 26), (16, 16)])
        self.transcript, self.kernels = [], {}
        self.pairs = [self.new() for _ in range(3)]
        self.weights, self.places = self.data(20), np.sort(self.data(self.height) % self.height)

    def data(self, shape):
        return np.random.default_rng(self.random.getrandbits(32)).integers(0, P, shape)

    def new(self):
        model, way = self.data(self.shape), self.random.randrange(5)
        if way == 0:
            return Pair(krn.full(self.shape, 7, "i64", comm=self.communicator), np.full(self.shape, 7))
        if way == 1:
            pair = Pair(krn.empty(self.shape, "i64", comm=self.communicator), np.zeros_like(model), has_holes=True)
            pair.buffer[:2] = pair.model[:2] = model[:2]
            return pair
        if way == 2:
            cuts = np.linspace(0, self.width, self.communicator.size + 1).astype(int)[::-1]
            region = np.s_[:, cuts[self.communicator.rank + 1] : cuts[self.communicator.rank]]
            return Pair(krn.from_parts(self.shape, region, model[region], comm=self.communicator), model)
        return Pair(krn.buffer(model, comm=self.communicator), model)

    def table(self, values, kind):
        """The ranks' arrays need not have one layout."""
        if kind == "buffer":
            return krn.buffer(values, comm=self.communicator)
        return np.repeat(values, 2)[::2] if kind == "strided" and self.communicator.rank != 1 else values

    def launch(self, name, *arguments):
        known = self.module[name]
        if self.forgets(self.communicator.rank) or (name, self.module) not in self.kernels:
            sites = known.specialize().sites
            for key in [key for key in sites if key.communicator is self.communicator]:
                del sites[key]
            self.kernels[name, self.module] = Kernel(known._binder, known.options)
        if self.forgets(None):
            self.communicator.steps.clear()
            known.specialize().stepping.clear()
        self.kernels[name, self.module](*arguments)

    def steps(self):
        count, way = self.random.randint(5, 40), self.random.randrange(5)
        limit = self.random.choice([*self.shape, min(self.shape), min(self.shape), max(self.shape) + 2])
        first = self.random.choice([0, 1, 1, -1])
        if way == 0:
            return [self.random.randrange(first, limit) for _ in range(count)]
        values = range(first, limit, 1 + (way == 1))[:: -1 if way == 2 else 1]
        return [values[step % len(values)] for step in range(count)]

    def run(self, loops):
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        favourites = self.random.sample(kinds, 3)
        for _ in range(loops):
            self.module, kind = self.random.choice(self.modules), self.random.choice(["buffer", "dense", "strided"])
            self.w, self.at = self.table(self.weights, kind), self.table(self.places, kind)
            self.totals = [krn.zeros(shape, "f32", comm=self.communicator) for shape in (self.width, ())]
            body = [
                [kind, *self.random.sample(self.pairs, 2)]
                for kind in self.random.sample(favourites, self.random.randint(1, 3))
            ]
            swaps, interrupts = self.random.random() < 0.3, self.random.choice([0, 0, 0.15])
            for t in self.steps():
                for launch in body:
                    self.step(t, *launch)
                    launch[1:] = launch[:0:-1] if swaps else launch[1:]
                if self.random.random() < interrupts:
                    self.interrupt()
            self.transcript += [total.numpy().tobytes() for total in self.totals]
            for pair in self.pairs:
                assert_array_equal(pair.buffer.numpy(), pair.model, str([own[0].__name__ for own in body]))
            if self.random.random() < 0.4:
                self.pairs[self.random.randrange(3)] = self.new()
        return self.transcript

    def step(self, t, kind, a, b):
        expected = a.model.copy()
        try:
            kind(t, expected, b.model)
            must_fault = False
        except IndexError:
            must_fault = True
        except NoSuchStepError:
            return
        try:
            getattr(self, kind.__name__.replace("do_", "launch_"))(t, a.buffer, b.buffer)
            if must_fault or a.has_holes or b.has_holes:
                with LOCK:
                    self.communicator.settle()
        except krn.KernelFault as fault:
            assert must_fault or (fault.kind == "uninitialized" and (a.has_holes or b.has_holes)), fault
            self.transcript.append((kind.__name__, t, fault.kind, fault.item, fault.index, fault.count))
            a.buffer[...], a.has_holes = a.model, False
            for total in self.totals:
                total.fill(0)
        else:
            assert not must_fault, (kind.__name__, t)
            a.model = expected

    def interrupt(self):
        pair, way, at = self.random.choice(self.pairs), self.random.randrange(5), self.random.randrange(self.height)
        if way == 0:
            assert_array_equal(pair.buffer.numpy(root=0), pair.model if self.communicator.rank == 0 else None)
        elif way == 1:
            pair.buffer[at] = pair.model[at] = self.data(self.width)
        elif way == 2:
            pair.buffer.view[at:, 1].fill(5)
            pair.model[at:, 1] = 5
        elif way == 3:
            self.w[at % 20] = self.weights[at % 20] = at
        elif self.communicator.rank == 0:
            for region, part in pair.buffer.local_parts():
                assert_array_equal(part, pair.model[region])

    def inside(self, t, axis, first=0):
        if not first <= t < self.shape[axis]:
            raise IndexError

    def do_source(self, t, a, b):
        a[...] = (a + self.weights[t if t >= 0 else 99]) % P

    def launch_source(self, t, a, b):
        self.launch("source", t, self.w, a)

    def do_grouped(self, t, a, b):
        self.inside(t, 0)
        a[...] = (b + b[t]) % P

    def launch_grouped(self, t, a, b):
        self.launch("grouped", t, b, a)

    def do_eliminate(self, t, a, b):
        if t + 1 < min(self.shape):
            self.inside(t, 0)
            a[t + 1 :, t + 1 :] = (a[t + 1 :, t + 1 :] + np.outer(a[t + 1 :, t], a[t, t + 1 :])) % P

    def launch_eliminate(self, t, a, b):
        self.launch("eliminate", t, a)

    def do_triangle(self, t, a, b):
        if t < min(self.shape):
            self.inside(t, 0)
            y, x = np.indices(self.shape)
            a[...] = np.where((t <= x) & (x <= y), (a + b[:, t, None]) % P, a)

    def launch_triangle(self, t, a, b):
        self.launch("triangle", t, b, a)

    def do_row(self, t, a, b):
        self.inside(t, 0, first=1)
        a[t] = (np.roll(a[t - 1], -1) + t) % P

    def launch_row(self, t, a, b):
        self.launch("row", t, a)

    def do_column(self, t, a, b):
        self.inside(t, 1)
        a[:, t] = b[::-1, -1 - t]

    def launch_column(self, t, a, b):
        self.launch("column", t, b, a)

    def do_roll(self, t, a, b):
        a[...] = (np.roll(b, t, 0) + np.roll(b, (-1, -t), (0, 1))) % P

    def launch_roll(self, t, a, b):
        self.launch("roll", t, b, a)

    def do_band(self, t, a, b):
        self.inside(t, 0), self.inside(t + t % 3, 0)
        padded, rows = np.pad(b, 1, "edge")[:, 1:-1], slice(t, t + t % 3 + 1)
        a[rows] = (padded[:-2] + padded[2:])[rows] % P

    def launch_band(self, t, a, b):
        self.launch("band", t, t + t % 3 + 1, b, a)

    def do_sums(self, t, a, b):
        if t < self.height:
            self.inside(t, 0)
            a[0, 0] = max(a[0, 0], b[t:].max())

    def launch_sums(self, t, a, b):
        self.launch("sums", t, b, a.view[0, 0], *self.totals)

    def do_log(self, t, a, b):
        self.inside(t, 0)
        a[t] += (b % 2).sum(0)

    def launch_log(self, t, a, b):
        self.launch("log", t, b, a)

    def do_carry(self, t, a, b):
        if not 0 < t < self.height:
            raise NoSuchStepError
        a[t] = (np.roll(a[t - 1], 1) + 2 * np.roll(a[t - 1], -1)) % P

    def launch_carry(self, t, a, b):
        self.launch("carry", a.view[t - 1], a.view[t])

    def do_carry_backwards(self, t, a, b):
        if not 0 <= t < self.width:
            raise NoSuchStepError
        a[::-2, t] = (np.roll(b[::2, -1 - t], 1) + 2 * np.roll(b[::2, -1 - t], -1)) % P

    def launch_carry_backwards(self, t, a, b):
        self.launch("carry", b.view[::2, -1 - t], a.view[::-2, t])

    def do_count(self, t, a, b):
        a[t % self.height, 0] += (a[t % self.height, 1:] % 3).sum()

    def launch_count(self, t, a, b):
        self.launch("count", a.view[t % self.height, 1:], a.view[t % self.height, 0])

    def do_slide(self, t, a, b):
        if not 0 <= t <= self.height - 3:
            raise NoSuchStepError
        a[t : t + 3, 1:] = 3 * b[-3:, :-1] % P

    def launch_slide(self, t, a, b):
        self.launch("scale", b.view[-3:, :-1], a.view[t : t + 3, 1:])

    def do_shrink(self, t, a, b):
        a[t:] = 3 * b[t:] % P

    def launch_shrink(self, t, a, b):
        self.launch("scale", b.view[t:], a.view[t:])

    def do_ragged(self, t, a, b):
        if t < 0:
            raise NoSuchStepError
        a[...] = (b[np.minimum(self.places + t, self.height - 1)] + self.places[::-1, None]) % P

    def launch_ragged(self, t, a, b):
        self.launch("ragged", t, self.at, b, a)


def run_loops(seed, communicator, backends=("cpu",), forgets="nothing", check="bounds", loops=4):
    """`forgets` is "nothing", "all" before each launch, or "some" of what one rank has cached."""
    warnings.simplefilter("ignore", krn.UnsplitWarning)
    own = random.Random(f"{seed} {communicator.rank}")
    rules = {"nothing": lambda _: False, "all": lambda _: True, "some": lambda rank: rank and own.random() < 0.2}
    return Loops(seed, communicator, [module(backend, check) for backend in backends], rules[forgets]).run(loops)
