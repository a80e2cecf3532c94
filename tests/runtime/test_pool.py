"""Released device memory is used again, and little of it lies idle."""

import numpy as np
import pytest

from krn.backends.cfamily.pool import Pool

MIB = 1 << 20


class Driver:
    def __init__(self, max_bytes=8 << 30):
        self.sizes, self.made = {}, 0
        self.pool = Pool(max_bytes, lambda blocks: [self.sizes.pop(block) for block in blocks])

    def allocate(self, size):
        if (found := self.pool.take(size)) is None:
            self.made += 1
            found = self.pool.room_for(size), self.made
            self.sizes[self.made] = found[0]
            self.pool.note_new(found[0])
        assert size <= found[0] == self.sizes[found[1]] <= 2 * size
        return found

    @property
    def held(self):
        return sum(self.sizes.values())


@pytest.mark.parametrize("order", [sorted, lambda sizes: sorted(sizes, reverse=True), list])
def test_changing_sizes_hold_a_few_times_the_largest(order):
    driver = Driver()
    for size in order(np.random.default_rng(0).integers(MIB, 32 * MIB, 300).tolist()):
        driver.pool.give(*driver.allocate(size))
        assert driver.held <= 3 * 32 * MIB
    assert driver.made < 150


def test_a_steady_loop_stops_asking_the_driver():
    driver, counts = Driver(), []
    for _ in range(4):
        for sizes in ([100 * MIB, 100 * MIB, 512], [30 * MIB, 7 * MIB, 4096]):
            blocks = [driver.allocate(size) for size in sizes]
            assert len(set(blocks)) == len(sizes)
            for block in blocks:
                driver.pool.give(*block)
        counts.append(driver.made)
    assert counts == [6] * 4


def test_idle_memory_keeps_to_its_limit():
    driver = Driver(max_bytes=10 * MIB)
    for block in [driver.allocate(size * MIB) for size in (4, 4, 4, 11)]:
        driver.pool.give(*block)
    assert driver.held == 8 * MIB
    driver.pool.empty()
    assert driver.held == 0
