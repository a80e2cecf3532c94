"""A seeded sequence of launches, host writes and reads, which every rank checks against NumPy."""

import random
import warnings
from functools import cache

import numpy as np
from numpy.testing import assert_array_equal

import krn

P = 1009
BORDERS = {"wrap": "wrap", "clamp": "edge", "mirror": "reflect", "zero": "constant"}
SOURCE = "".join(
    f"""kernel stencil_{rule}(r: i64, s: i64, u: read i64[H, W] border {rule}, v: write i64[H, W])
        over (y in 0..H, x in 0..W) {{ v[y, x] = (u[y - r, x] + 2 * u[y + s, x + 1] + 3 * u[y, x - r]) % {P}; }}
    """
    for rule in BORDERS
) + (
    """
    kernel flip(a: read i64[H, W], b: write i64[W, H]) over (y in 0..H, x in 0..W) { b[x, y] = a[y, x]; }
    kernel patch(y0: i64, y1: i64, x0: i64, x1: i64, k: i64, a: readwrite i64[H, W]) over (y in y0..y1, x in x0..x1) {
        a[y, x] = (a[y, x] + k) % 1009; }
    kernel shift(d: i64, u: read i64[H, W], v: write i64[H, W]) over (y in 0..H - d, x in 0..W) {
        v[y + d, W - 1 - x] = u[y, x]; }
    kernel spread(u: read i64[H, W], v: write i64[H, W]) over (y in 0..(H + 1) / 2, x in 0..W) {
        v[2 * y, x] = u[y, x]; }
    kernel guarded(u: read i64[H, W], v: write i64[H, W]) over (y in 0..round_up(H, 2), x in 0..round_up(W, 4))
        group (2, 4) { if y < H && x < W && u[y, x] % 3 == 0 { v[y, x] = u[y, x]; } }
    kernel gather(u: read i64[H, W], v: write i64[H, W]) over (y in 0..H, x in 0..W) { v[y, x] = u[u[y, x] % H, x]; }
    kernel margins(u: read i64[H, W], rows: reduce(+) i64[H], columns: reduce(+) i64[W], top: reduce(max) i64)
        over (y in 0..H, x in 0..W) { rows[y] += u[y, x]; columns[x] += u[y, x]; top = max(top, u[y, x]); }
    kernel outer(rows: read i64[H], columns: read i64[W], top: read i64, v: write i64[H, W])
        over (y in 0..H, x in 0..W) { v[y, x] = (rows[y] + columns[x] + top) % 1009; }
    kernel count(u: read i64[H, W], v: atomic i64[H, W]) over (y in 0..H, x in 0..W) {
        atomic_add(v[u[y, x] % H, x], 1); }
    kernel pick(u: read i64[H, W], odd: push i64[]) over (y in 0..H, x in 0..W) {
        if u[y, x] % 2 == 1 { odd.push(u[y, x]); } }
    kernel carry(u: read i64[N] border wrap, v: write i64[N], total: reduce(+) i64) over (i in 0..N) {
        v[i] = (u[i - 1] + 2 * u[i + 1]) % 1009; total += u[i]; }
    kernel double(items: readwrite i64[N], total: reduce(+) i64) over (i in 0..N) { total += items[i]; items[i] *= 2; }
    """
)


@cache
def module(backend, check):
    return krn.compile(SOURCE, backend=backend, check=check)


class Pair:
    def __init__(self, buffer, model):
        self.buffer, self.model = buffer, model


class Program:
    """Each method whose name starts with `do_` is a kind of step."""

    def __init__(self, seed, comm, modules):
        self.random, self.comm, self.modules = random.Random(seed), comm, modules
        self.rank, self.size = (comm.rank, comm.size)
        self.shape = (self.random.choice([1, 2, 3, 7, 12, 23]), self.random.choice([1, 2, 5, 12, 19]))
        self.pairs = [self.new(self.shape) for _ in range(3)]
        self.turned = self.new(self.shape[::-1])

    def run(self, steps):
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        for _ in range(steps):
            self.random.choice(kinds)()
        for pair in (*self.pairs, self.turned):
            assert_array_equal(pair.buffer.numpy(), pair.model)

    def data(self, shape):
        return np.random.default_rng(self.random.getrandbits(32)).integers(0, P, shape)

    def new(self, shape):
        model, way = self.data(shape), self.random.randrange(4)
        if way == 0:
            return Pair(krn.buffer(model, comm=self.comm), model)
        if way == 1:
            return Pair(krn.full(shape, 7, "i64", comm=self.comm), np.full(shape, 7))
        if way == 2:
            buffer = krn.empty(shape, "i64", comm=self.comm)
            buffer[:1], buffer[1:] = model[:1], model[1:]
            return Pair(buffer, model)
        axis = self.random.randrange(2)
        cuts = [0, *sorted(self.random.randint(0, shape[axis]) for _ in range(self.size - 1)), shape[axis]]
        place = self.random.sample(range(self.size), self.size)[self.rank]
        region = (slice(None),) * axis + (slice(cuts[place], cuts[place + 1]),)
        return Pair(krn.from_parts(shape, region, model[region], comm=self.comm), model)

    def kernel(self, name):
        kernel = self.random.choice(self.modules)[name]
        split = self.random.choice([None] * 8 + [(0,), (1,), (0, 1), ()])
        return kernel if split is None or name in ("double", "carry") else kernel.on(split=split)

    def one(self):
        return self.random.choice(self.pairs)

    def two(self):
        return self.random.sample(self.pairs, 2)

    def bounds(self):
        return [sorted(self.random.randint(0, extent) for _ in range(2)) for extent in self.shape]

    def index(self):
        return tuple(
            self.random.choice([slice(a, b), slice(a, b), slice(a, b, 2), slice(b, a, -1), min(a, extent - 1)])
            for (a, b), extent in zip(self.bounds(), self.shape, strict=True)
        )

    def do_time_loop(self):
        (u, v), rule = self.two(), self.random.choice(list(BORDERS))
        r, s = self.random.choice([(1, 1), (1, 1), (0, 2), (5, 1), (30, 3)])
        kernel, rounds = self.kernel(f"stencil_{rule}"), self.random.choice([1, 1, 5])

        def two_steps():
            kernel(r, s, u.buffer, v.buffer)
            kernel(r, s, v.buffer, u.buffer)

        def stencil(a):
            (height, width), padded = self.shape, np.pad(a, 30, BORDERS[rule])
            at = lambda y, x: padded[30 + y : 30 + y + height, 30 + x : 30 + x + width]  # noqa: E731
            return (at(-r, 0) + 2 * at(s, 1) + 3 * at(0, -r)) % P

        if self.random.randrange(3):
            for _ in range(rounds):
                two_steps()
        else:
            with krn.record() as steps:
                two_steps()
            steps.replay(rounds)
        for _ in range(rounds):
            v.model = stencil(u.model)
            u.model = stencil(v.model)

    do_another_time_loop = do_time_loop

    def same_lengths(self):
        """Two indices that select one shape."""
        axes = []
        for extent in self.shape:
            length = self.random.choice([extent, self.random.randint(1, extent)])
            steps = self.random.choices([n for n in (1, 1, -1, 2, -3) if (length - 1) * abs(n) < extent], k=2)
            lows = [self.random.randrange(extent - (length - 1) * abs(step)) for step in steps]
            spans = [
                range(low, extent, abs(step))[:length][:: step // abs(step)]
                for low, step in zip(lows, steps, strict=True)
            ]
            axes.append([slice(own.start, own.stop if own.stop >= 0 else None, own.step) for own in spans])
        return zip(*axes, strict=True)

    def do_stencil_on_views(self):
        (u, v), (source, target), rule = self.two(), self.same_lengths(), self.random.choice(["wrap", "zero"])
        for _ in range(self.random.choice([1, 3])):
            self.kernel(f"stencil_{rule}")(1, 0, u.buffer.view[source], v.buffer.view[target])
        padded = np.pad(u.model[source], 1, BORDERS[rule])
        v.model[target] = (padded[:-2, 1:-1] + 2 * padded[1:-1, 2:] + 3 * padded[1:-1, :-2]) % P

    def do_lines_of_one_buffer(self):
        a, axis, kernel = self.one(), self.random.randrange(2), self.kernel("carry")
        if self.shape[1 - axis] == 1:
            return
        for t in range(1, min(self.shape[axis], 6)):
            old, new, total = (index[:: 1 - 2 * axis] for index in (np.s_[t - 1, 1:], np.s_[t, 1:], np.s_[t, 0]))
            kernel(a.buffer.view[old], a.buffer.view[new], a.buffer.view[total])
            a.model[new] = (np.roll(a.model[old], 1) + 2 * np.roll(a.model[old], -1)) % P
            a.model[total] += a.model[old].sum()

    def do_assign(self):
        a, b, (source, target) = self.one(), self.one(), self.same_lengths()
        a.buffer[target], a.model[target] = b.buffer.view[source], b.model[source].copy()

    def do_fill_a_view(self):
        a, index, value = self.one(), self.index(), self.random.randrange(P)
        a.buffer.view[index].fill(value)
        a.model[index] = value

    def do_reshape(self):
        a = self.one()
        self.turned = Pair(
            a.buffer.view[::-1].reshaped(self.shape[::-1]), a.model[::-1].reshape(self.shape[::-1]).copy()
        )

    def do_flip(self):
        a, b = self.random.sample([self.one(), self.turned], 2)
        if self.random.randrange(2):
            self.kernel("flip")(a.buffer, b.buffer)
        else:
            b.buffer = self.kernel("flip")(a.buffer)
        b.model = a.model.T.copy()

    def do_patch(self):
        a, (rows, columns), kernel = self.one(), self.bounds(), self.kernel("patch")
        part = a.model[slice(*rows), slice(*columns)]
        for _ in range(self.random.choice([1, 5])):
            kernel(*rows, *columns, 5, a.buffer)
            part[...] = (part + 5) % P

    def do_shift(self):
        (u, v), distance = self.two(), self.random.randint(0, self.shape[0])
        self.kernel("shift")(distance, u.buffer, v.buffer)
        v.model[distance:] = u.model[: self.shape[0] - distance, ::-1]

    def do_spread(self):
        u, v = self.two()
        self.kernel("spread")(u.buffer, v.buffer)
        v.model[::2] = u.model[: (self.shape[0] + 1) // 2]

    def do_guarded(self):
        u, v = self.two()
        self.kernel("guarded")(u.buffer, v.buffer)
        v.model = np.where(u.model % 3 == 0, u.model, v.model)

    def do_guarded_with_an_array(self):
        (u, v), array = self.two(), self.data(self.shape)
        self.kernel("guarded")(array, v.buffer)
        v.model = np.where(array % 3 == 0, array, v.model)
        expected = np.where(u.model % 3 == 0, u.model, array)
        self.kernel("guarded")(u.buffer, array)
        assert_array_equal(array, expected)

    def do_gather(self):
        u, v = self.two()
        self.kernel("gather")(u.buffer, v.buffer)
        v.model = np.take_along_axis(u.model, u.model % self.shape[0], 0)

    def do_reduce(self):
        (u, v), old = self.two(), self.data(self.shape[1])
        columns, margins, outer = krn.buffer(old, comm=self.comm), self.kernel("margins"), self.kernel("outer")
        for _ in range(self.random.choice([1, 4])):
            rows, top = margins(u.buffer, columns=columns)
            outer(rows, columns, top, v.buffer)
            old += u.model.sum(0)
        v.model = (u.model.sum(1)[:, None] + old + u.model.max()) % P

    def do_atomic(self):
        u, v = self.two()
        self.kernel("count")(u.buffer, v.buffer)
        np.add.at(v.model, (u.model % self.shape[0], np.arange(self.shape[1])), 1)

    def do_stack(self):
        u = self.one()
        odd, expected = krn.Stack("i64", u.model.size, comm=self.comm), np.sort(u.model[u.model % 2 == 1])
        self.kernel("pick")(u.buffer, odd)
        assert self.kernel("double")(odd).item() == expected.sum()
        assert_array_equal(np.sort(odd.numpy()), 2 * expected)

    def do_write(self):
        a, index = self.one(), self.index()
        a.buffer[index] = a.model[index] = self.data(a.model[index].shape)

    def do_read(self):
        a, index = self.one(), self.index()
        assert_array_equal(a.buffer[index], a.model[index])

    def do_read_on_one_rank(self):
        a, root = self.one(), self.random.randrange(self.size)
        assert_array_equal(a.buffer.numpy(root=root), a.model if self.rank == root else None)

    def do_view(self):
        a, index = self.one(), tuple(slice(*bounds) for bounds in self.bounds())
        with a.buffer.host("readwrite", index=index) as view:
            assert_array_equal(view.array, a.model[index])
            view.array[::2] = a.model[index][::2] = 3

    def do_fill(self):
        a, value = self.one(), self.random.randrange(P)
        a.buffer.fill(value)
        a.model[...] = value

    def do_local_parts(self):
        a, owned = self.one(), np.zeros(self.shape, np.uint8)
        for region, array in a.buffer.local_parts():
            assert_array_equal(array, a.model[region])
            owned[region] += 1
        everyone = krn.from_parts((self.size, *self.shape), np.s_[self.rank], owned, comm=self.comm)
        assert_array_equal(everyone.numpy().sum(0), 1)

    def do_replace(self):
        self.pairs.pop(0).buffer.free()
        self.pairs.append(self.new(self.shape))


def check_program(seed, comm, backends, check="bounds", steps=25):
    """`comm` has a `rank` and a `size`."""
    warnings.simplefilter("ignore", krn.UnsplitWarning)
    Program(seed, comm, [module(backend, check) for backend in backends]).run(steps)
