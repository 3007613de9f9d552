import copy
import gc
import os
from ctypes import c_long

import numpy as np
import pytest

import overspill
from overspill import ArgumentError, BudgetError, NoRoomError, OverspillError, Space
from tests.support.array_rigs import PAGE, pages, resident


def test_an_array_larger_than_the_budget_starts_as_zeros_and_takes_writes(rig):
    with rig.space(2) as space:
        array = pages(space, 6)
        assert resident(array) == [0, 3]
        assert not rig.read(array).any()
        rig.add(array, 7)
        assert (array.numpy() == 7).all()
        assert overspill.stats(space).peak_fast_bytes == 2 * PAGE


def test_arrays_are_found_by_name(rig):
    with rig.space(2) as space:
        weights = pages(space, 1, "weights")
        pages(space, 1, "<b>é\n")
        assert space["weights"] is weights
        assert list(space) == ["weights", "<b>é\n"]
        with pytest.raises(KeyError, match="nearest is 'weights'"):
            space["wieghts"]
        with pytest.raises(ArgumentError, match="del space"):
            pages(space, 1, "weights")
        del space["<b>é\n"]
        assert "<b>é\n" not in space
        assert space.stats().fast_bytes == PAGE


@pytest.mark.parametrize("view", [lambda a: a[1], lambda a: a.numpy()[1], lambda a: a.__dlpack__()])
def test_a_view_keeps_its_memory_alive_and_no_longer(rig, view):
    before = overspill.stats().slow_bytes + overspill.stats().fast_bytes
    with rig.space(1) as space:
        array = pages(space, 2, "a")
        address = array[1].address
        rig.add(array, 3)
        kept = view(array)
    del space, array
    gc.collect()
    assert rig.backend.read(address, 4) == b"\3\3\3\3"
    del kept
    assert overspill.stats().slow_bytes + overspill.stats().fast_bytes == before


@pytest.mark.parametrize("shape", [(), 0, (0, 5), (5, 0)])
def test_arrays_with_no_axes_or_no_elements_work(rig, shape):
    with rig.space(1) as space:
        array = space.array(shape, "float32")
        array.prefetch()
        array.advise(read_mostly=True)
        with space.use(writes=array):
            rig.add(array.reshape(-1), 0)
        np.testing.assert_array_equal(array.numpy(), np.zeros(shape, np.float32), strict=True)
        assert sum(chunk.size for chunk in array.reshape(array.size).chunks()) == array.size


def test_the_page_size_follows_the_array_unless_it_is_given():
    with Space("1GiB", device="cpu") as space:
        assert space.array(100, "uint8").page_size == PAGE
        assert space.array(128 << 20, "uint8").page_size == 4 * PAGE
        assert space.array(128 << 20, "uint8", page_size="32MiB").page_size == 16 * PAGE


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shape": (-1, 2)}, ArgumentError, "not a shape"),
        ({"shape": 2.5}, ArgumentError, "not a shape"),
        ({"shape": "12"}, ArgumentError, "not a shape"),
        ({"shape": (1 << 40, 1 << 40)}, NoRoomError, "No array is larger"),
        ({"shape": 1 << 45}, NoRoomError, "disk|host_limit"),
        ({"name": ""}, ArgumentError, "name="),
        ({"name": 3}, ArgumentError, "name="),
        ({"page_size": "3MiB"}, ArgumentError, "multiple of 2MiB"),
        ({"page_size": "1GiB"}, ArgumentError, "up to 128"),
    ],
)
def test_a_bad_array_is_refused_and_takes_nothing(rig, arguments, error, message):
    with rig.space(2) as space:
        with pytest.raises(error, match=message):
            space.array(**{"shape": 4, "dtype": "uint8"} | arguments)
        assert space.stats().fast_bytes == space.stats().slow_bytes == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"budget": "1MiB"}, BudgetError, "at least 2MiB"),
        ({"budget": "lots"}, ArgumentError, "budget"),
        ({"host_limit": -1}, ArgumentError, "host limit"),
        ({"device": "tpu"}, ArgumentError, "not a device"),
        ({"device": "cuda:7"}, ArgumentError, "CUDA sees cuda:0"),
        ({"debug": "yes"}, ArgumentError, "True or False"),
    ],
)
def test_a_bad_space_is_refused(fake_gpu, arguments, error, message):
    with pytest.raises(error, match=message):
        Space(**arguments)


def test_a_gpu_is_named_by_its_number_or_uuid(fake_gpu):
    from overspill.arrays.devices import driver

    for given in (1, "1", " CUDA:1", driver().uuids()[1]):
        with Space("4MiB", device=given) as space:
            assert space.device == space.array(1, "uint8").device == "cuda:1"


def test_the_host_limit_says_what_would_do(any_gpu):
    with any_gpu.space(2, host_limit=2 * PAGE) as space:
        with pytest.raises(NoRoomError, match=r"Raise host_limit to 6MiB, or the budget by 2MiB"):
            pages(space, 5)
        array = pages(space, 4)
        any_gpu.add(array, 1)
        with pytest.raises(NoRoomError, match="Raise host_limit to 8MiB"):
            array.numpy()
        assert (any_gpu.read(array) == 1).all()


def test_an_array_may_be_larger_than_the_card(fake_gpu):
    with fake_gpu.backend.setting("card_bytes", 8 * PAGE, c_long), fake_gpu.space(64) as space:
        array = pages(space, 12)
        for row in range(12):
            with space.use(writes=array[row]):
                assert array[row].resident_bytes
                fake_gpu.add(array[row], row)
        assert list(array.numpy()[:, -1]) == list(range(12))


def test_a_closed_space_makes_nothing_but_its_arrays_work(rig):
    with rig.space(1) as space:
        array = pages(space, 2)
    with pytest.raises(OverspillError, match="closed"):
        pages(space, 1)
    for chunk in array.chunks(2, writes=True) if rig.device == "cpu" else [array]:
        rig.add(chunk, 1)
    assert array.numpy().all()


def test_neither_is_copied_by_accident(rig):
    with rig.space(1) as space:
        for thing in (space, pages(space, 1)):
            with pytest.raises(TypeError, match="cannot be pickled or copied"):
                copy.deepcopy(thing)


def test_a_forked_child_is_told_and_harms_nothing():
    with Space("2MiB", device="cpu") as space:
        array = pages(space, 2)
        array.numpy()[:] = 9
        if not (child := os.fork()):
            try:
                array.prefetch()
            except OverspillError as error:
                del array
                os._exit("after a fork" not in str(error))
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert (array.numpy() == 9).all()
