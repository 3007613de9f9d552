"""A CUDA graph captures the pipeline's prefetches. The fake driver checks their fork and join."""

import random
from contextlib import contextmanager
from ctypes import byref, c_ulonglong, c_void_p

import pytest

from overspill._base.errors import OverspillError
from overspill.memory.address_space import Extent
from overspill.memory.pipeline import Pipeline
from tests.support.backends import MIB, CudaBackend

SIZE, READS = 3 * MIB // 2, 8


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "fake":
        yield request.getfixturevalue("fake")
    else:
        yield (backend := CudaBackend())
        backend.close()


class Rig:
    """A pass copies each of a spilled buffer's extents to a result, through a ring of a few."""

    def __init__(self, gpu, space):
        self.gpu, self.space = gpu, space
        self.source = space.allocate(READS * SIZE, 0, 2 * MIB)
        self.results = space.allocate(4 * READS * SIZE, 4 * READS * SIZE)
        self.extents = [Extent(self.source, index * SIZE, SIZE) for index in range(READS)]
        space.resize_ring(4 * MIB)
        self.pipeline = Pipeline(space)

    def fill(self, seed, stream=0):
        self.data = random.Random(seed).randbytes(self.source.size)
        self.gpu.write(self.source.address, self.data, stream)

    def forward(self, result, stream, reads=READS):
        self.pipeline.begin_pass(self.extents, stream)
        for extent in self.extents[:reads]:
            to = self.results.address + result * self.source.size + extent.offset
            self.gpu.copy(to, self.pipeline.acquire(extent, stream), SIZE, stream)
            self.pipeline.release()

    def is_right(self, result, reads=READS):
        got = self.gpu.read(self.results.address + result * self.source.size, reads * SIZE)
        return got == self.data[: reads * SIZE]

    @contextmanager
    def captured(self, result, reads=READS):
        gpu, stream, graph, executable = self.gpu, self.gpu.new_stream(), c_void_p(), c_void_p()
        self.pipeline.begin_capture()
        gpu.call("cuStreamBeginCapture_v2", c_void_p(stream), 0)
        self.forward(result, stream, reads)
        self.space.counters()  # this would query the captured events
        self.staged = self.pipeline.end_capture(stream)
        gpu.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
        gpu.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_ulonglong(0))
        self.space.kept_ring = 4 * MIB

        def replay(on):
            self.pipeline.replay(lambda: gpu.call("cuGraphLaunch", executable, c_void_p(on)), on)

        yield replay
        gpu.call("cuCtxSynchronize")
        gpu.call("cuGraphExecDestroy", executable)
        gpu.call("cuGraphDestroy", graph)


@pytest.fixture
def rig(gpu):
    with gpu.open(96 * MIB) as space:
        yield Rig(gpu, space)


@pytest.mark.parametrize("reads", [READS, 3, 0])
def test_each_replay_fetches_what_was_written_before_it(rig, reads):
    stream = rig.gpu.new_stream()
    with rig.captured(0, reads) as replay:
        assert rig.staged >= max(1, reads) * SIZE
        assert rig.space.counters().staged_bytes == 0
        for seed in range(4):
            rig.fill(seed, stream)
            replay(stream)
            assert rig.is_right(0, reads or 1) == bool(reads)


@pytest.mark.parametrize("seed", range(6))
def test_graphs_and_eager_passes_share_the_ring_on_any_streams(rig, seed):
    chance, streams = random.Random(seed), [rig.gpu.new_stream() for _ in range(3)]
    rig.forward(2, streams[0], 2)  # its last prefetches are in flight at the capture
    with rig.captured(0) as first, rig.captured(1) as second:
        for turn in range(3):
            rig.space.drain()
            rig.fill(turn)
            rig.space.drain()
            work = [first, second, lambda s: rig.forward(2, s), lambda s: rig.forward(3, s, 5)]
            for run in chance.sample(work, 4):
                run(chance.choice(streams))
            assert [rig.is_right(0), rig.is_right(1), rig.is_right(2), rig.is_right(3, 5)] == [
                1
            ] * 4


def test_a_graph_stays_right_as_its_source_and_its_ring_move(rig):
    stream, space, address = rig.gpu.new_stream(), rig.space, rig.space.ring_address
    with rig.captured(0) as replay:
        moves = [(4 * MIB, 8 * MIB), (rig.source.size, 0), (0, 2 * MIB), (0, 4 * MIB)]
        for seed, (resident, ring) in enumerate(moves):
            assert space.place({rig.source: resident}, ring, lambda: True)
            counters = space.counters()
            assert space.ring_address == address
            assert space.ring_bytes == (4 * MIB if ring >= 4 * MIB else 0)
            assert counters.fast_bytes == rig.results.size + resident + space.ring_bytes
            rig.fill(seed, stream)
            replay(stream)
            assert rig.is_right(0)


def test_a_ring_that_fails_to_move_stays_whole(fake):
    with fake.open(96 * MIB) as space:
        rig, stream, failures = Rig(fake, space), fake.new_stream(), 0
        with rig.captured(0) as replay:
            for call in range(12):
                try:
                    with fake.failing(call):
                        space.resize_ring(0)
                except OverspillError:
                    failures += 1
                assert fake.live_bytes()[0] == space.counters().fast_bytes
                rig.fill(call, stream)
                replay(stream)
                assert rig.is_right(0)
                space.resize_ring(4 * MIB)
        assert failures > 4


def test_an_operator_holds_two_slots_while_others_are_fetched(rig):
    rig.fill(0)
    stream, pipeline, pairs = rig.gpu.new_stream(), rig.pipeline, iter(rig.extents)
    rig.space.drain()
    pipeline.begin_pass(rig.extents, stream)
    for pair in zip(pairs, pairs, strict=True):
        addresses = [pipeline.acquire(extent, stream) for extent in pair]
        for extent, address in zip(pair, addresses, strict=True):
            assert address != extent.address
            rig.gpu.copy(rig.results.address + extent.offset, address, SIZE, stream)
        pipeline.release(), pipeline.release()
    assert rig.is_right(0)
    assert rig.space.counters().staged_bytes == READS * SIZE
