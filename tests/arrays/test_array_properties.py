"""Whatever is declared in whatever order, the bytes are right and the budget holds."""

import contextlib
import random
import warnings

import numpy as np
import pytest

import overspill
from overspill import OverspillWarning
from tests.support.array_rigs import PAGE

ROWS, ROW = 24, 350_000
PROBE = 64  # only each row's first bytes are written, which keeps this quick


class Program:
    def __init__(self, rig, space, seed):
        self.rig, self.space, self.random = rig, space, random.Random(seed)
        self.arrays = [space.array((ROWS, ROW), "uint8", page_size=PAGE) for _ in range(2)]
        self.expected = np.zeros((2, ROWS), np.uint8)
        self.streams = [0, rig.backend.new_stream()]
        self.views = []

    def step(self):
        which, start = self.random.randrange(2), self.random.randrange(ROWS)
        rows = slice(start, self.random.randint(start + 1, ROWS))
        acts = (self.launch, self.write, self.look, self.forget, self.sweep, self.copy)
        act = self.random.choice((*acts, self.prefetch, self.advise))
        act(self.arrays[which][rows], self.expected[which][rows])

    def launch(self, array, expected):
        self.space.synchronize()  # the streams are not ordered
        stream = self.random.choice(self.streams)
        with self.space.use(writes=array):
            for row in array:
                self.rig.add(row[:PROBE], 1, stream)
        expected += 1

    def write(self, array, expected):
        array.numpy()[:, :PROBE] += 3
        expected += 3

    def look(self, array, expected):
        self.views.append((array.numpy(writable=self.random.random() < 0.3), expected))
        for view, its_expected in self.views:
            assert (its_expected == view[:, :PROBE].T).all()

    def forget(self, *_):
        self.views.clear()

    def sweep(self, array, expected):
        self.space.synchronize()
        stream, last = self.random.choice(self.streams), self.random.randrange(2 * len(array))
        with contextlib.closing(array.chunks(self.random.randint(1, 3), stream=stream)) as sweep:
            for chunk in sweep:
                for row in chunk:
                    self.rig.add(row[:PROBE], 5, stream)
                expected[chunk.start : chunk.stop] += 5
                if chunk.stop > last:
                    break

    def copy(self, array, expected):
        self.space.synchronize()
        overspill.copy(array[0, :PROBE], np.full(PROBE, 9, np.uint8))
        expected[0] = 9

    def prefetch(self, array, _):
        array.prefetch(self.random.choice(["device", "device", "host"]))

    def advise(self, array, _):
        choose = self.random.choice
        array.advise(
            read_mostly=choose([True, True, False, None]),
            preferred=choose(["device", "host", "any", None]),
            accessed_by=choose([None, "host", "device", []]),
        )


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program_gets_the_right_bytes(rig, seed):
    budget = 2 + seed
    with rig.space(budget) as space, warnings.catch_warnings():
        warnings.simplefilter("ignore", OverspillWarning)
        program = Program(rig, space, seed)
        for _ in range(80):
            program.step()
        for array, expected in zip(program.arrays, program.expected, strict=True):
            assert [rig.read(row[:PROBE]).tolist() for row in array] == [
                [value] * PROBE for value in expected
            ]
            assert (expected == array.numpy(writable=False)[:, :PROBE].T).all()
        assert space.stats().peak_fast_bytes <= budget * PAGE
