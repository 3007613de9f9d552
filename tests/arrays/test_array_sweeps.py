import numpy as np
import pytest

from overspill import ArgumentError, OverspillError, OverspillWarning, UnsupportedError
from tests.support.array_rigs import PAGE, moved, pages

ROW = 100_003  # so that chunks straddle pages


def numbered(space, rows=160):
    array = space.array((rows, ROW), "uint8", page_size=PAGE)
    array.numpy()[:] = np.arange(rows, dtype=np.uint8)[:, None]
    return array


@pytest.mark.parametrize("own_stream", [False, True])
def test_written_chunks_go_back(rig, own_stream):
    stream = rig.backend.new_stream() if own_stream else 0
    with rig.space(4) as space:
        array = numbered(space)
        array[50:70].prefetch()
        for _ in range(2):
            for chunk in array[3:].chunks(7, stream=stream or None):
                assert chunk.shape == (chunk.stop - chunk.start, ROW)
                assert chunk.address % 512 == array[3 + chunk.start].address % 512
                rig.add(chunk, 1, stream)
        assert (np.arange(160) + 2 * (np.arange(160) >= 3) == rig.read(array).T).all()
        assert space.stats().peak_fast_bytes <= 4 * PAGE


def test_chunks_have_their_halo(rig):
    with rig.space(4) as space:
        seen = [
            (chunk.start, chunk.stop, rig.read(chunk)[:, -1].tolist())
            for chunk in numbered(space, 25).chunks(6, writes=False, halo=2)
        ]
    bounds = [(0, 8), (4, 14), (10, 20), (16, 25), (22, 25)]
    assert seen == [(start, stop, list(range(start, stop))) for start, stop in bounds]


def test_two_sweeps_run_side_by_side_and_only_what_is_needed_crosses(any_gpu):
    with any_gpu.space(4) as space:
        source, target = numbered(space), numbered(space)
        sweeps = zip(source.chunks(5, writes=False), target.chunks(5, reads=False), strict=True)
        for chunk, result in sweeps:
            any_gpu.backend.copy(result[0].address, chunk[4].address, ROW)
        expected = np.where(np.arange(160) % 5, 0, np.arange(160) + 4)
        assert (expected == any_gpu.read(target).T).all()
        assert space.stats().staged_bytes == space.stats().sent_bytes == source.nbytes


def test_a_sweep_under_way_neither_waits_nor_maps(fake_gpu):
    def counts():
        return [fake_gpu.backend.count(name) for name in ("host_waits", "memory_calls")]

    with fake_gpu.space(4) as space:
        seen = [(counts(), space.stats().staged_bytes) for _ in numbered(space, 60).chunks(5)]
    assert all(each == seen[0][0] for each, _ in seen)
    assert seen[0][1] > 5 * ROW, "the next chunk is not on its way"


def test_a_second_sweep_fills_the_budget_and_then_nothing_moves(rig):
    with rig.space(12) as space:
        array = numbered(space)
        array.prefetch("host")
        for _ in range(2):
            list(array.chunks(5))
        assert array.resident_bytes == 8 * PAGE
        before = moved(space), space.stats().staged_bytes
        assert [chunk.address for chunk in array.chunks(160)] == [array.address]
        assert (moved(space), space.stats().staged_bytes) == before


def test_the_default_chunks_do_not_depend_on_the_budget(rig):
    def bounds(budget):
        with rig.space(budget) as space:
            return [(chunk.start, chunk.stop) for chunk in pages(space, 10).chunks()]

    assert bounds(9) == bounds(16) == [(row, row + 1) for row in range(10)]


@pytest.mark.parametrize("ends", ["break", "raise"])
def test_a_sweep_that_ends_early_keeps_what_was_written(rig, ends):
    def sweep():
        for chunk in array.chunks(5):
            rig.add(chunk, 100)
            if chunk.start and ends == "raise":
                raise KeyError
            if chunk.start:
                break
        raise KeyError

    with rig.space(4) as space:
        array = numbered(space, 40)
        with pytest.raises(KeyError):
            sweep()
        assert (np.arange(40) + 100 * (np.arange(40) < 10) == array.numpy().T).all()


def test_zipped_sweeps_end_together_though_their_iterators_are_kept(rig):
    with rig.space(4) as space:
        source, target = numbered(space, 60), numbered(space, 60)
        target.prefetch("host")
        olds, news = source.chunks(5, writes=False), target.chunks(5, reads=False)
        for _, new in zip(olds, news, strict=False):
            rig.add(new, 7)
        rig.add(target, 1)
        assert (target.numpy() == 8).all()
        assert list(news) == []


def test_an_inner_sweep_does_not_end_the_outer_one(fake_gpu):
    with fake_gpu.space(4) as space:
        outer, inner = numbered(space, 10), numbered(space, 10)
        outer.prefetch("host")
        for chunk in outer.chunks(5):
            list(inner.chunks(5, writes=False))
            fake_gpu.add(chunk, 1)
        assert (np.arange(10) + 1 == outer.numpy().T).all()


@pytest.mark.parametrize("debug", [False, True])
def test_synchronize_writes_the_present_chunk_back_and_with_ends_the_sweep(any_gpu, debug):
    with any_gpu.space(4, debug=debug) as space:
        (array := numbered(space, 10)).prefetch("host")
        with array.chunks(5) as chunks:
            any_gpu.add(chunk := next(chunks), 10)
            space.synchronize()
            assert any_gpu.read(array)[4:6, -1].tolist() == [14, 5]
            any_gpu.add(chunk, 10)
        assert any_gpu.read(array)[4:6, -1].tolist() == [24, 5]


def test_a_write_through_a_live_view_reaches_the_sweep(any_gpu):
    with any_gpu.space(4) as space:
        array = numbered(space, 10)
        view, chunks = array.numpy(), array.chunks(5)
        with pytest.warns(OverspillWarning, match="NumPy view holds"):
            any_gpu.add(next(chunks), 1)
        view[5] = 50
        for chunk in chunks:
            any_gpu.add(chunk, 1)
        assert view[4:7, -1].tolist() == [5, 51, 7]


def test_a_write_that_an_open_use_declares_reaches_the_sweep(any_gpu):
    with any_gpu.space(4) as space:
        (array := numbered(space, 10)).prefetch("host")
        array.advise(accessed_by="device")
        with space.use(writes=array):
            for chunk in array.chunks(5):
                any_gpu.add(chunk, 1)
                any_gpu.add(array[9], 10)
        assert array.numpy()[8:, -1].tolist() == [9, 30]


@pytest.mark.parametrize("row", [0, 5])
def test_debug_mode_keeps_a_write_to_the_array_during_its_sweep(any_gpu, row):
    with any_gpu.space(4, debug=True) as space:
        (array := numbered(space, 10)).prefetch("host")
        next(chunks := array.chunks(5))
        any_gpu.add(array[row], 1)
        list(chunks)
        assert (np.arange(10) + (np.arange(10) == row) == array.numpy().T).all()


@pytest.mark.parametrize("is_exported", [False, True])
def test_only_an_export_keeps_the_slots_of_a_finished_sweep(fake_gpu, is_exported):
    with fake_gpu.space(4) as space:
        (array := numbered(space, 10)).prefetch("host")
        for chunk in array.chunks(5):
            kept = chunk.__dlpack__() if is_exported else chunk
        other = pages(space, 4)
        assert other.resident_bytes == (4 - is_exported) * PAGE
        del kept


def test_a_chunk_expires_and_another_access_ends_its_sweep(rig):
    with rig.space(4) as space:
        array = numbered(space, 40)
        sweep = array.chunks(5)
        first, second = next(sweep), next(sweep)
        with pytest.raises(OverspillError, match="This chunk is over"):
            first[1].address  # noqa: B018
        with pytest.raises(UnsupportedError, match="A chunk"):
            second.prefetch()
        rig.add(second, 1)
        assert array.numpy()[5, 0] == 6
        with pytest.raises(OverspillError, match="ended by another access"):
            next(sweep)


def test_chunks_too_large_for_the_budget_are_used_in_place(any_gpu):
    with any_gpu.space(1) as space:
        array = numbered(space, 80)
        sweep = array.chunks(40)
        with pytest.warns(OverspillWarning, match="Give chunks.. fewer rows"):
            any_gpu.add(next(sweep), 1)
        any_gpu.add(next(sweep), 1)
        assert (np.arange(80) + 1 == array.numpy().T).all()


def test_debug_mode_catches_a_write_to_a_chunk_that_is_only_read(rig):
    with rig.space(4, debug=True) as space:
        sweep = numbered(space, 20).chunks(5, writes=False)
        rig.add(next(sweep)[2, :1], 1)
        with pytest.raises(OverspillError, match="Drop writes=False"):
            next(sweep)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda a: a.chunks(0), "from 1 up"),
        (lambda a: a.chunks(1.5), "whole number"),
        (lambda a: a.chunks(halo=1), "Add writes=False"),
        (lambda a: a.chunks(halo=-1, writes=False), "from 0 up"),
        (lambda a: a.chunks(reads=False, writes=False), "does nothing"),
        (lambda a: a.chunks(stream="main"), "not a stream"),
        (lambda a: a[:, :5].chunks(), "has gaps"),
        (lambda a: a[0, 0].chunks(), "no axes"),
    ],
)
def test_a_bad_sweep_is_refused_at_once(fake_gpu, attempt, message):
    with fake_gpu.space(1) as space, pytest.raises(ArgumentError, match=message):
        attempt(pages(space, 2))
