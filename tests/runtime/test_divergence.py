"""Host data that differs between ranks is found, whichever way it comes in."""

import numpy as np
import pytest

import krn
from krn.runtime.ranks.checksums import checksum
from support.simulated_ranks import simulate

SOURCE = """
kernel scale(a: f64, x: read f64[N], y: write f64[N]) over (i in 0..N) { y[i] = a * x[i]; }
kernel add(x: read f64[N], y: readwrite f64[N]) over (i in 0..N) { y[i] += x[i]; }
kernel total(x: read f64[N], s: reduce(+) f64) over (i in 0..N) { s += x[i]; }
kernel spread(a: read f64, y: write f64[N]) over (i in 0..N) { y[i] = a; }
kernel row(table: read f64[2, N], y: write f64[N]) over (i in 0..N) { y[i] = table[0, i]; }
"""


def through_a_view(mod, b, x):
    with b.host() as view:
        view.array[:] = x


def through_a_collection(mod, b, x):
    table = krn.Collection("f64")
    table.extend(x)
    for _ in range(3):
        mod.scale(1.0, table, b)


WAYS = {
    "buffer": lambda mod, b, x: krn.buffer(x, comm=b.comm),
    "full": lambda mod, b, x: krn.full(3, x[-1], "f64", comm=b.comm),
    "fill": lambda mod, b, x: b.fill(x[-1]),
    "item": lambda mod, b, x: b.__setitem__(0, x[-1]),
    "slice": lambda mod, b, x: b.__setitem__(np.s_[::2], x[1::2]),
    "step": lambda mod, b, x: b.__setitem__(np.s_[:: -1 if x[-1] else 1], np.arange(8)),
    "view": through_a_view,
    "collection": through_a_collection,
    "scalar": lambda mod, b, x: mod.scale(x[-1], b),
    "array": lambda mod, b, x: mod.scale(1.0, x, b),
    "updated array": lambda mod, b, x: mod.add(b, x.copy()),
    "reduced array": lambda mod, b, x: mod.total(b, np.array(x[-1])),
    "array without axes": lambda mod, b, x: mod.spread(x[-1], b),
    "part of an array": lambda mod, b, x: mod.row(np.stack([x, x]), b),
}


@pytest.mark.parametrize("repeats", [0, 5])
@pytest.mark.parametrize("way", WAYS)
def test_different_data_is_an_error(way, repeats):
    def program(communicator):
        mod, b, x = krn.compile(SOURCE), krn.zeros(8, "f64", comm=communicator), np.zeros(8)
        for _ in range(repeats):
            WAYS[way](mod, b, x)
        b.numpy()
        x[-1] = communicator.rank == 2
        with pytest.raises(krn.DivergenceError):
            WAYS[way](mod, b, x)
            b.numpy()

    simulate(3, program)


def test_what_no_rank_loads_may_differ():
    def program(communicator):
        mod, b = krn.compile(SOURCE), krn.zeros(8, "f64", comm=communicator)
        for _ in range(5):
            mod.row(np.repeat([[2.0], [communicator.rank]], 8, 1), b)
            output = np.full(8, float(communicator.rank))
            mod.scale(3.0, b, output)
        return output.tolist()

    assert simulate(2, program) == [[6] * 8] * 2


@pytest.mark.parametrize("shape", [(5, 3), (700, 301)])
def test_a_checksum_follows_the_values_alone(shape):
    data = np.random.default_rng(0).random(shape)
    padded = np.full(shape, 1.0, np.dtype([("a", "u1"), ("b", "f8")], align=True))
    littered = np.full(padded.nbytes, 9, np.uint8).view(padded.dtype).reshape(shape)
    littered["a"] = littered["b"] = 1
    assert checksum(data) == checksum(np.asfortranarray(data)) == checksum(data.astype(">f8"))
    assert checksum(padded) == checksum(littered)
    others = [data, -data, data[::-1], data[:, ::-1], np.roll(data, 1021)]
    for index in (0, data.size // 2, -1):
        others.append(data.copy())
        others[-1].flat[index] = np.nextafter(data.flat[index], 2)
    assert len(set(map(checksum, others))) == len(others)
