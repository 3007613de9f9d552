"""What every back end promises."""

import random

import pytest

from overspill import NoRoomError, OverspillError
from overspill.memory.address_space import Extent
from overspill.memory.link import measure_link
from overspill.memory.native import FAST, SLOW, BusyError
from overspill.memory.pipeline import Pipeline
from overspill.memory.space import PageMove
from tests.support.backends import MIB


def filled(backend, space, size, fast_bytes, seed=0):
    buffer = space.allocate(size, fast_bytes)
    data = random.Random(seed).randbytes(size)
    backend.write(buffer.address, data)
    return buffer, data


def test_a_buffer_keeps_its_address_and_bytes_through_moves(backend):
    with backend.open(8 * MIB) as space:
        buffer, data = filled(backend, space, 8 * MIB, 2 * MIB)
        assert buffer.tiers == [FAST, SLOW, SLOW, SLOW]
        for fast_bytes in (8 * MIB, 0, 4 * MIB):
            space.move(buffer.changes_to(fast_bytes))  # the write is still queued the first time
            assert space.counters().fast_bytes == fast_bytes == buffer.size - buffer.slow_bytes
            assert backend.read(buffer.address, buffer.size) == data
        counters = space.counters()
        assert (counters.promoted_bytes, counters.demoted_bytes) == (10 * MIB, 8 * MIB)
        assert counters.peak_fast_bytes == 8 * MIB


def test_a_buffer_grows_in_place_and_spills_once_the_budget_is_full(backend):
    with backend.open(4 * MIB) as space:
        buffer, data = space.reserve(1024 * MIB, 2 * MIB), random.Random(0).randbytes(8 * MIB)
        assert (space.counters().fast_bytes, space.counters().slow_bytes) == (0, 0)
        buffer.grow(1, 8 * MIB)
        backend.write(buffer.address, data[: 2 * MIB])
        buffer.grow(8 * MIB, 8 * MIB)
        backend.write(buffer.address + 2 * MIB, data[2 * MIB :])
        assert buffer.tiers == [FAST, FAST, SLOW, SLOW]
        with pytest.raises(NoRoomError, match="addresses"):
            buffer.grow(1025 * MIB, 0)
        space.move(buffer.changes_to(2 * MIB))
        assert backend.read(buffer.address, buffer.size) == data
        buffer.free()
        assert space.counters().fast_bytes == 0


def test_the_last_page_may_be_short(backend):
    with backend.open(66 * MIB) as space:
        buffer, data = filled(backend, space, 66 * MIB, 0)
        assert buffer.page_sizes == [4 * MIB] * 16 + [2 * MIB]
        space.move(buffer.changes_to(buffer.size))
        assert backend.read(buffer.address, buffer.size) == data


def test_the_budget_refuses_and_changes_nothing(backend):
    with backend.open(4 * MIB) as space:
        buffer, data = filled(backend, space, 6 * MIB, 2 * MIB)
        for attempt in (
            lambda: space.allocate(6 * MIB, 4 * MIB),
            lambda: space.move(buffer.changes_to(6 * MIB)),
            lambda: space.resize_ring(4 * MIB),
        ):
            with pytest.raises(NoRoomError, match="budget"):
                attempt()
            counters = space.counters()
            assert (counters.fast_bytes, counters.slow_bytes) == (2 * MIB, 4 * MIB)
        assert backend.read(buffer.address, buffer.size) == data


def test_a_bad_batch_is_refused(backend):
    with backend.open(8 * MIB) as space:
        buffer = space.allocate(4 * MIB, 0)
        for batch in ([PageMove(buffer, 2, FAST)], [PageMove(buffer, 0, FAST)] * 2):
            with pytest.raises(OverspillError, match="page"):
                space.move(batch)
        assert space.counters().fast_bytes == 0


def test_pages_made_ahead_are_used(backend):
    with backend.open(2 * MIB, host_limit=4 * MIB) as space:
        space.create_ahead(6 * MIB, 2 * MIB)
        assert space.counters().pool_bytes == 4 * MIB
        space.allocate(6 * MIB, 2 * MIB)
        assert (space.counters().pool_bytes, space.counters().slow_bytes) == (0, 4 * MIB)


def test_rearranging_stays_within_both_limits(backend):
    with backend.open(10 * MIB, host_limit=8 * MIB) as space:
        first, first_data = filled(backend, space, 8 * MIB, 8 * MIB, seed=1)
        second, second_data = filled(backend, space, 8 * MIB, 0, seed=2)
        space.resize_ring(2 * MIB)
        space.place({first: 0, second: 8 * MIB}, 2 * MIB, lambda: True)
        assert (first.slow_bytes, second.slow_bytes, space.ring_bytes) == (8 * MIB, 0, 2 * MIB)
        assert space.counters().pool_bytes == 0
        assert backend.read(first.address, first.size) == first_data
        assert backend.read(second.address, second.size) == second_data


@pytest.mark.parametrize("seed", range(4))
def test_staging_gives_the_right_bytes_whatever_the_forecast(backend, seed):
    """Slots of odd sizes wrap round the ring, on two streams, in a partly wrong order."""
    chance = random.Random(seed)
    streams = [backend.new_stream(), backend.new_stream()]
    with backend.open(128 * MIB) as space:
        buffer, data = filled(backend, space, 16 * MIB, 2 * MIB, seed)
        results = space.allocate(96 * MIB, 96 * MIB)
        space.resize_ring(6 * MIB)
        extents = [
            Extent(buffer, chance.randrange(12 * MIB), chance.randrange(1, 3 * MIB))
            for _ in range(30)
        ]
        order = [e if chance.random() < 0.8 else chance.choice(extents) for e in extents]
        pipeline = Pipeline(space)
        pipeline.begin_pass(extents, 0)
        for index, extent in enumerate(order):
            stream = chance.choice(streams)
            address = pipeline.acquire(extent, stream)
            assert address % 512 == (buffer.address + extent.offset) % 512
            assert (address == buffer.address + extent.offset) == (not space.ring_address)
            backend.copy(results.address + index * 3 * MIB, address, extent.size, stream)
            pipeline.release()
        pipeline.end_pass()
        for index, (_, offset, size) in enumerate(order):
            got = backend.read(results.address + index * 3 * MIB, size)
            assert got == data[offset : offset + size], index
        assert space.counters().staged_bytes > 16 * MIB


@pytest.mark.parametrize("every_stream", [False, True])
def test_a_fetch_sees_writes_queued_before_it_began(backend, every_stream):
    user, other = backend.new_stream(), backend.new_stream()
    with backend.open(8 * MIB) as space:
        buffer, result = space.allocate(2 * MIB, 0), space.allocate(2 * MIB, 2 * MIB)
        space.resize_ring(2 * MIB)
        pipeline, extent = Pipeline(space), Extent(buffer, 0, 64)
        for value in range(20):
            for _ in range(8):
                backend.write(buffer.address, bytes([255]) * 64, other if every_stream else user)
            backend.write(buffer.address, bytes([value]) * 64, other if every_stream else user)
            pipeline.begin_pass([extent], user, every_stream=every_stream)
            backend.copy(result.address, pipeline.acquire(extent, user), 64, user)
            pipeline.release()
            assert backend.read(result.address, 64) == bytes([value]) * 64


def test_what_is_staged_cannot_be_freed_under_its_slot(backend):
    with backend.open(4 * MIB) as space:
        buffer = space.allocate(2 * MIB, 0)
        space.resize_ring(4 * MIB)
        pipeline = Pipeline(space)
        pipeline.begin_pass([Extent(buffer, 0, MIB)], 0)
        for attempt in (buffer.free, lambda: space.resize_ring(0)):
            with pytest.raises(BusyError):
                attempt()
        pipeline.end_pass()
        buffer.free()
        assert space.counters().slow_bytes == 0


def test_the_link_has_a_speed(backend):
    with backend.open(8 * MIB) as space:
        assert 1e6 < measure_link(space) < 1e13


@pytest.mark.parametrize("size", [2 * MIB, 6 * MIB])
def test_the_measured_speed_is_that_of_the_drivers_clock(fake, size):
    with fake.open(size) as space:
        assert measure_link(space) == pytest.approx(MIB / fake.count("us_for_a_mib") * 1e6, 1e-3)


def test_freeing_and_closing_twice_is_harmless(backend):
    space = backend.open(4 * MIB)
    first, second = space.allocate(2 * MIB, 0), space.allocate(2 * MIB, 0)
    first.free(), first.free()
    assert space.counters().slow_bytes == second.size
    space.close(), space.close(), second.free()
    with pytest.raises(OverspillError, match="freed"):
        second.refresh_page(0)
