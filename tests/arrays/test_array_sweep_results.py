"""However a program reaches an array during its sweep, it gets what plain GPU memory gives."""

import contextlib
import gc
import os
import random
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

import overspill
from overspill import OverspillError
from overspill.arrays.array import _capsule_pointer
from overspill.memory.native import AliasedChunk
from overspill.memory.space import Buffer
from tests.support.array_rigs import PAGE, rig_on
from tests.support.backends import FakeBackend

ROWS, ROW, PROBE = 24, 300_001, 32


def spilled(space, rows=ROWS, row=ROW):
    (array := space.array((rows, row), "uint8", page_size=PAGE)).prefetch("host")
    return array


def probes(array):
    """Return the first byte of each row, without taking a pointer."""
    return array.numpy(writable=False)[:, 0].tolist()


class View:
    """Like a framework's view, this has a pointer that is valid for as long as it lives."""

    def __init__(self, array, protocol="dlpack"):
        if protocol == "dlpack":
            self._owner = array.__dlpack__()
            head = _capsule_pointer(self._owner, b"dltensor")
            self.address = c_uint64.from_address(head).value
        elif protocol == "cuda":
            self._owner = array[...]
            self.address = self._owner.__cuda_array_interface__["data"][0]
        else:
            self.address = array.address


@pytest.mark.parametrize("protocol", ["address", "dlpack", "cuda"])
@pytest.mark.parametrize("taken_at", [None, 0, 9, 21])
def test_the_array_and_its_chunk_are_the_same_bytes(any_gpu, protocol, taken_at):
    with any_gpu.space(4) as space:
        array = spilled(space)
        whole = View(array, protocol) if taken_at is None else None
        expected = np.zeros(ROWS, int)
        for chunk in array.chunks(3):
            pointer, start = View(chunk, protocol), chunk.start
            any_gpu.add_at(pointer.address, PROBE, 1)
            expected[start] += 1
            whole = View(array, protocol) if start == taken_at else whole
            if whole:
                for row in (start, (start + 3) % ROWS, (start - 3) % ROWS):
                    any_gpu.add_at(whole.address + row * ROW, PROBE, 10)
                    expected[row] += 10
                any_gpu.add_at(pointer.address, PROBE, 2)
                expected[start] += 2
                for address in (pointer.address, whole.address + start * ROW):
                    assert any_gpu.backend.read(address, 1)[0] == expected[start]
        assert probes(array) == expected.tolist()
        assert bool(space.stats().staged_bytes) == (taken_at is not None)


@pytest.mark.parametrize("protocol", ["dlpack", "cuda"])
def test_a_view_costs_slots_only_for_its_own_pages_and_its_own_life(any_gpu, protocol):
    def staged_by_a_sweep():
        array.prefetch("host")
        before = space.stats().staged_bytes
        for chunk in array.chunks(1):
            any_gpu.add(chunk[0, :PROBE], 1)
            View(array[0], protocol) if kept else None
        return (space.stats().staged_bytes - before) // PAGE

    with any_gpu.space(8) as space:
        (array := spilled(space, 6, PAGE)).advise(preferred="host")
        kept = View(array[:2], protocol)
        assert staged_by_a_sweep() == 4
        kept = None
        overspill.copy(np.empty(PAGE, np.uint8), array[0])
        assert (staged_by_a_sweep(), probes(array)) == (6, [2] * 6)


def test_a_graph_keeps_the_pointer_of_a_view_that_has_died(fake_gpu):
    with fake_gpu.space(4) as space:
        array, graph = spilled(space), c_void_p()
        fake_gpu.backend.call("cuStreamBeginCapture_v2", None, 0)
        fake_gpu.add_at(View(array).address, PROBE, 1)
        fake_gpu.backend.call("cuStreamEndCapture", None, byref(graph))
        for _ in array.chunks(3):
            fake_gpu.backend.call("cuGraphLaunch", graph, None)
        assert probes(array)[0] == ROWS // 3
        fake_gpu.backend.call("cuGraphDestroy", graph)


def test_a_chunks_pointer_outlasts_the_access_that_ends_its_sweep_and_follows_moves(any_gpu):
    with any_gpu.space(4) as space:
        array = spilled(space)
        address = next(chunks := array[6:].chunks(3)).address
        for place in ("device", "host", "device"):
            any_gpu.add_at(address, PROBE, 1)
            with space.use(writes=array[6]):
                array[6].prefetch(place)
        any_gpu.add_at(address, PROBE, 1)
        assert probes(array)[5:8] == [0, 4, 0]
        chunks.close()


@pytest.mark.parametrize("written", [range(0, ROWS, 3), [0], [21], []])
def test_a_write_to_a_chunk_that_is_only_read_is_kept(any_gpu, written):
    with any_gpu.space(4) as space:
        array = spilled(space)
        for chunk in array.chunks(3, writes=False):
            any_gpu.add(chunk[0, :1], chunk.start in written)
        assert probes(array) == [row in written for row in range(ROWS)]
        assert space.stats().sent_bytes == 3 * ROW * len(written)
        assert space.stats().staged_bytes == array.nbytes


def test_a_declared_read_sees_a_write_to_a_chunk_that_is_only_read(any_gpu):
    with any_gpu.space(4) as space, (array := spilled(space)).chunks(3, writes=False) as chunks:
        chunk, seen = next(chunks), np.empty(1, np.uint8)
        for amount, expected in (1, 1), (255, 0):
            any_gpu.add(chunk[0, :1], amount)
            overspill.copy(seen, array[0, :1])
            assert seen[0] == expected


@pytest.mark.parametrize("budget", [4, 32])
@pytest.mark.parametrize(("rows", "halo"), [(3, 1), (1, 2)])
@pytest.mark.parametrize("protocol", ["address", "dlpack"])
def test_a_write_to_a_chunk_with_a_halo_reaches_the_next_chunk(
    any_gpu, budget, rows, halo, protocol
):
    with any_gpu.space(budget) as space:
        array, expected = spilled(space, row=ROW // 2), np.zeros(ROWS, int)
        array[14].prefetch()
        for amount in (1, 255):  # the second leaves some rows as they were fetched
            for chunk in array.chunks(rows, writes=False, halo=halo):
                pointer = View(chunk, protocol)
                for row in range(len(chunk)):
                    step = amount if chunk.start % 2 else 1
                    any_gpu.add_at(pointer.address + row * array.strides[0], 1, step)
                    expected[chunk.start + row] += step
                space.synchronize() if chunk.start == 5 else None
                del pointer
        assert probes(array) == (expected % 256).tolist()
        assert space.stats().staged_bytes


def test_a_write_to_rows_that_a_later_chunk_has_taken_over_is_kept_and_is_an_error(any_gpu):
    def sweep():
        earlier = None
        for chunk in array.chunks(2, writes=False, halo=1):
            any_gpu.add_at(earlier.address + 3 * ROW, 1, 1) if chunk.start == 3 else None
            earlier = View(chunk)

    with any_gpu.space(4) as space:
        array = spilled(space)
        with pytest.raises(OverspillError, match="may have missed the write"):
            sweep()
        assert probes(array)[3:6] == [0, 1, 0]


@pytest.mark.parametrize(("rows", "halo"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("through", ["earlier", "present", "both"])
@pytest.mark.parametrize("kept", [1, 3])
def test_overlapping_views_are_the_same_bytes_or_a_write_is_an_error(
    any_gpu, rows, halo, through, kept
):
    def write_and_read(array, at):
        views = []
        for index, chunk in enumerate(array.chunks(rows, writes=False, halo=halo)):
            views.append((chunk.start, View(chunk)))
            if index == at:
                both = [view.address + (chunk.start - start) * ROW for start, view in views[-2:]]
                for address in {"earlier": both[:1], "present": both[1:], "both": both}[through]:
                    any_gpu.add_at(address, 1, 1)
                seen = [any_gpu.backend.read(address, 1)[0] for address in both]
            del views[:-kept]
        return seen

    errors, writes = [], 1 + (through == "both")
    for at in range(1, 12):
        with any_gpu.space(8) as space:
            (array := spilled(space))[7].prefetch()  # so resident and staged chunks are neighbours
            array[:6].advise(preferred="host")
            try:
                assert write_and_read(array, at) == [writes] * 2
                assert sum(probes(array)) == writes
            except OverspillError as error:
                errors.append(str(error))
                assert probes(array)[max(0, at * rows - halo)] in (1, writes)
    assert all("may have missed the write" in error for error in errors)
    assert 0 < len(errors) <= (10 if kept == 1 else 1)


@pytest.mark.parametrize("last", range(1, 12))
def test_overlapping_views_are_the_same_bytes_after_their_sweep(any_gpu, last):
    with any_gpu.space(8) as space:
        (array := spilled(space))[7].prefetch()
        views = []
        with array.chunks(2, writes=False, halo=1) as chunks:
            for _, chunk in zip(range(last + 1), chunks, strict=False):
                views = [*views[-1:], (chunk.start, View(chunk))]
        both = [view.address + (chunk.start - start) * ROW for start, view in views]
        for address in both:
            any_gpu.add_at(address, 1, 1)
        assert [any_gpu.backend.read(address, 1)[0] for address in both] == [2, 2]
        assert probes(array)[chunk.start] == 2


@pytest.mark.parametrize("halo", [0, 1])
def test_sweeps_of_the_same_rows_see_each_others_writes(any_gpu, halo):
    with any_gpu.space(8) as space:
        array = spilled(space)
        sweeps = array.chunks(3, writes=False), array.chunks(3, writes=False, halo=halo)
        for one, other in zip(*sweeps, strict=True):
            any_gpu.add(one[0, :1], 1)
            any_gpu.add(other[one.start - other.start, :1], 2)
        assert probes(array) == [3, 0, 0] * (ROWS // 3)


def _copied(array):
    overspill.copy(result := np.empty(array.shape, np.uint8), array)
    return result[:, 0].tolist()


@pytest.mark.parametrize("protocol", ["dlpack", "cuda"])
@pytest.mark.parametrize("kept", [1, ROWS // 2])
@pytest.mark.parametrize("options", [{}, {"writes": False}, {"writes": False, "halo": 1}])
def test_a_chunks_view_stays_a_view_of_the_array(any_gpu, protocol, kept, options):
    def add_through_views():
        for start, view in views:
            any_gpu.add_at(view.address, 1, 1)
            expected[start] += 1

    with any_gpu.space(4) as space:
        array, expected = spilled(space), [0] * ROWS
        views = [(each.start, View(each, protocol)) for each in array.chunks(2, **options)][-kept:]
        for look in (_copied, probes) if protocol == "cuda" else (probes, _copied):
            add_through_views()
            assert look(array) == expected
        for _ in array.chunks(3):
            add_through_views()
        assert probes(array) == expected


@pytest.mark.parametrize("then", ["dies", "pointer", "sweep", "checkpoint", "no room"])
def test_a_write_through_the_last_view_after_its_loop_is_kept(any_gpu, then, tmp_path):
    with any_gpu.space(4) as space:
        array = spilled(space)
        for chunk in array.chunks(3):
            view = View(chunk)
        any_gpu.add_at(view.address, 1, 1)
        if then == "dies":
            del view
        elif then == "pointer":
            any_gpu.add(array[21, :1], 1)
            assert any_gpu.backend.read(view.address, 1)[0] == 2
        elif then == "sweep":
            for chunk in array.chunks(3):
                any_gpu.add(chunk[0, :1], 1)
        elif then == "checkpoint":
            overspill.checkpoint(tmp_path, {"array": array})
            assert overspill.restore(tmp_path)["array"][21, 0] == 1
        else:
            (other := spilled(space, 4, PAGE)).prefetch()
            assert other.resident_bytes == 4 * PAGE
            any_gpu.add_at(view.address, 1, 1)
        assert probes(array)[21] == 1 + (then in ("pointer", "sweep", "no room"))


def test_the_last_view_of_a_loop_shows_what_is_restored(any_gpu, tmp_path):
    with any_gpu.space(4) as space:
        overspill.checkpoint(tmp_path, {"array": (array := spilled(space))})
        for chunk in array.chunks(3):
            any_gpu.add_at((view := View(chunk)).address, 1, 1)
        overspill.restore(tmp_path, {"array": array})
        assert any_gpu.backend.read(view.address, 1)[0] == 0
        del view
        assert probes(array) == [0] * ROWS


def test_earlier_views_and_a_pointer_that_is_taken_in_mid_sweep_are_the_same_bytes(any_gpu):
    with any_gpu.space(4) as space:
        array, views = spilled(space), []
        for chunk in array.chunks(1):
            views = [*views[-2:], View(chunk)]
            whole = View(array) if chunk.start >= 8 else None
            for view in views:
                any_gpu.add_at(view.address, 1, 1)
            any_gpu.add_at(whole.address + (chunk.start - 1) * ROW, 1, 10) if whole else None
        assert probes(array) == [3] * 7 + [13] * 15 + [12, 1]


@pytest.mark.parametrize("options", [{}, {"writes": False, "halo": 1}])
def test_an_ordinary_loop_with_views_maps_nothing_and_stages_every_chunk(fake_gpu, options):
    def counts():
        return fake_gpu.backend.count("memory_calls"), space.stats().staged_bytes

    with fake_gpu.space(16) as space:
        (array := spilled(space, 8, PAGE // 2)).advise(preferred="host")
        seen = []
        for _ in range(4):
            for chunk in array.chunks(1, **options):
                view = View(chunk)
                fake_gpu.add_at(view.address, 1, not options)
            seen.append(counts())
        assert seen[3][0] - seen[1][0] == 2, "a sweep makes one event, and maps nothing"
        assert seen[3][1] == 4 * seen[0][1] >= 4 * array.nbytes


def test_a_view_that_outlived_its_sweep_stops_a_capture_before_any_loss(fake_gpu):
    with fake_gpu.space(4) as space:
        array, graph = spilled(space), c_void_p()
        for chunk in array.chunks(3):
            view = View(chunk)
        fake_gpu.add_at(view.address, 1, 1)
        fake_gpu.backend.call("cuStreamBeginCapture_v2", None, 0)
        with pytest.raises(OverspillError, match="Delete that view before"):
            View(array)
        fake_gpu.backend.call("cuStreamEndCapture", None, byref(graph))
        fake_gpu.backend.call("cuGraphDestroy", graph)
        assert probes(array)[21] == 1


def use_on_other_streams(rig, named, reads):
    streams = [rig.backend.new_stream() for _ in range(3)]
    with rig.space(4) as space:
        array = spilled(space)
        array.numpy()[:, :PROBE] = 5
        array[:6].prefetch()
        for chunk in array.chunks(1, reads=reads, stream=streams[0] if named else None):
            pointer = View(chunk, "address" if named else ("dlpack", "cuda")[chunk.start % 2])
            for _ in range(8):
                rig.add_at(pointer.address, PROBE, 1, streams[1 + chunk.start % 2])
        assert probes(array) == [8 + 5 * reads] * ROWS
        assert space.stats().sent_bytes > array.nbytes // 2


@pytest.mark.parametrize("reads", [True, False])
@pytest.mark.parametrize("named", [False, True])
def test_chunks_may_be_used_on_streams_that_were_not_named(any_gpu, named, reads):
    use_on_other_streams(any_gpu, named, reads)


def test_an_old_driver_orders_a_sweep_with_every_stream_too(old_fake_driver):
    with rig_on(FakeBackend(old_fake_driver)) as rig:
        use_on_other_streams(rig, named=False, reads=True)


def test_a_chunk_may_be_used_in_another_context(fake_gpu):
    cuda, context = fake_gpu.backend.cuda, c_void_p()
    with fake_gpu.space(4) as space:
        array = spilled(space)
        for chunk in array.chunks(3, reads=False):
            if chunk.start == 6:
                assert cuda.cuCtxCreate_v2(byref(context), 0, 0) == 0
            for _ in range(8 * (chunk.start >= 6)):
                cuda.cuMemsetD8Async(c_uint64(chunk.address), 3, c_size_t(1), None)
        assert probes(array)[::3] == [0, 0] + [3] * 6
        cuda.cuCtxDestroy_v2(context)


def test_a_chunk_keeps_its_slot_while_a_view_of_it_lives(any_gpu):
    with any_gpu.space(4) as space:
        array, earlier = spilled(space), None
        for chunk in array.chunks(1):
            any_gpu.add_at(earlier.address, 1, 1) if earlier else None
            earlier = View(chunk)
        assert probes(array) == [1] * (ROWS - 1) + [0]
        array.numpy()[:, 0] = range(ROWS)
        views = [View(chunk) for chunk in array.chunks(1, writes=False)]
        list(spilled(space).chunks(1))
        assert [any_gpu.backend.read(view.address, 1)[0] for view in views] == list(range(ROWS))


@pytest.mark.parametrize("seed", range(12))
def test_a_random_sweep_gets_the_right_bytes(any_gpu, seed):
    chance = random.Random(seed)
    reads, writes = chance.choice([(True, True), (True, False), (False, True)])
    row = chance.choice([70_001, ROW, PAGE // 2])
    with any_gpu.space(chance.choice([12, 16])) as space:
        array, expected = spilled(space, 16, row), np.arange(16)
        array.numpy()[:, 0] = expected
        array.advise(read_mostly=chance.random() < 0.5)
        array[chance.randrange(16)].prefetch()
        for chunk in array[1:].chunks(chance.randint(1, 3), reads=reads, writes=writes):
            expected[1 + chunk.start : 1 + chunk.stop] *= reads
            pointer = View(chunk, chance.choice(["address", "dlpack", "cuda"]))
            for act in chance.choices(["chunk", "array", "sync", "move"], [12, 1, 1, 2], k=3):
                at = chance.randrange(len(chunk) if act == "chunk" else 16)
                if act == "chunk":
                    any_gpu.add_at(pointer.address + at * row, 1, 1)
                    expected[1 + chunk.start + at] += 1
                elif act == "array":
                    any_gpu.add_at(View(array[at]).address, 1, 7)
                    expected[at] += 7
                elif act == "sync":
                    space.synchronize()
                else:
                    array[at].prefetch(chance.choice(["device", "host"]))
        assert probes(array) == expected.tolist()


def test_a_failure_while_a_pointer_leaves_in_mid_sweep_loses_nothing(fake_gpu):
    fake, failures = fake_gpu.backend, 0
    with fake_gpu.space(4) as space:
        array = spilled(space, 2, PAGE // 2 + 1)
        array.advise(preferred="host")
        offset, size = array[1]._layout.offset, array[1].nbytes
        for call in range(60):
            with array[1:].chunks(1) as chunks:
                fake_gpu.add_at(address := next(chunks).address, 1, 1)
                fake.call("cuCtxSynchronize")
                slots = array._memory.region.slot_owners[0]._stager.slots
                try:
                    with fake.failing(call):
                        slots.alias(
                            array._memory, [AliasedChunk(address, offset, size, size)], True
                        )
                except OverspillError:
                    failures += 1
                    fake_gpu.add_at(address, 1, 1)
                else:
                    fake_gpu.add_at(address, 1, 1)
                    break
            assert probes(array) == [0, 2 * failures]
        assert failures > 6
        assert probes(array) == [0, 2 * failures + 2]


@pytest.mark.parametrize("is_done", [False, True])
def test_a_sweep_goes_on_after_an_export_was_interrupted(fake_gpu, monkeypatch, is_done):
    def interrupted(*arguments):
        alias(*arguments) if is_done else None
        raise KeyboardInterrupt

    alias = Buffer.alias
    with fake_gpu.space(4) as space:
        array = spilled(space)
        for chunk in array.chunks(3):
            address = chunk.address
            if chunk.start == 3:
                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
                    patch.setattr(Buffer, "alias", interrupted)
                    View(array)
                fake_gpu.add(array[3], 1)
            fake_gpu.add_at(address, 1, 1)
        assert probes(array)[::3] == [1, 2] + [1] * 6


def test_spaces_arrays_and_sweeps_can_be_made_and_freed_for_ever(fake_gpu):
    def work(space):
        array = spilled(space, 8)
        array.advise(read_mostly=True)
        for options in ({}, {"writes": False}, {"reads": False}):
            list(array.chunks(2, **options))
        array.prefetch("host")
        for chunk in array.chunks(2):
            views = View(chunk), View(array)
        array.prefetch()
        return array.numpy(writable=False), views

    def taken():
        gc.collect()
        fake, descriptors = fake_gpu.backend, len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        return fake.count("live_objects"), fake.live_bytes(), descriptors

    before, steady = taken(), []
    for _ in range(2):
        with contextlib.closing(fake_gpu.space(6)) as space:
            for _ in range(3):
                work(space)
                steady.append(taken())
        del space
        assert taken() == before
    assert steady[1] == steady[2] == steady[5]
