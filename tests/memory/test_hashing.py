import contextlib
import hashlib
import subprocess
from pathlib import Path

import numpy as np
import pytest

from overspill.memory import hashing
from overspill.memory.hashing import PAGE
from overspill.state.job.items import ArrayItem
from overspill.state.job.pages import DeviceIO
from tests.support import state_rigs

rig = state_rigs.rig
SEED = bytes(range(32))


def by_the_manual(page):
    key = np.frombuffer(hashlib.shake_128(SEED).digest(PAGE + 32), "<u4")
    words = np.frombuffer(page + bytes(-len(page) % 16), "<u4")
    keyed = [(words + key[2 * lane :][: len(words)]).astype(np.uint64) for lane in range(4)]
    return [int((each[::2] * each[1::2]).sum()) for each in keyed]


def digests_of(array, seed=SEED):
    with contextlib.closing(DeviceIO(seed)) as io:
        return io.scan({"a": ArrayItem(array, "a")})["a"]


def test_each_back_end_computes_the_documented_hash(rig):
    data = np.random.default_rng(0).bytes(10 * PAGE)
    with rig.space(1) as space:
        array = space.array(len(data), "uint8")
        array.numpy()[:] = np.frombuffer(data, np.uint8)
        array[:1].prefetch()
        for size in (*range(50), 4095, 4097, PAGE - 1, PAGE + 13, len(data)):
            pages = (data[:size][at : at + PAGE] for at in range(0, size, PAGE))
            assert digests_of(array[:size]).tolist() == [by_the_manual(page) for page in pages]


def test_a_kernels_write_a_flipped_bit_and_swapped_words_are_found(rig):
    random = np.random.default_rng(1)
    with rig.space(1) as space:
        array = space.array((12, PAGE), "uint8")
        array[6:].numpy()[:] = random.integers(256, size=(6, PAGE))  # the others stay zeros
        before = digests_of(array)
        view = array.numpy()
        view[1, -1] ^= 0x80
        view[7, random.integers(PAGE)] ^= 1
        words = view.view(np.uint32)
        words[8, [0, 1]] = words[8, [1, 0]]  # the two that are multiplied together
        words[9, [5, 60000]] = words[9, [60000, 5]]
        del view, words
        rig.add(array[4, 99:100], 1, rig.backend.new_stream())
        differs = digests_of(array) != before
        assert np.flatnonzero(differs.any(axis=1)).tolist() == [1, 4, 7, 8, 9]
        assert differs[[1, 4, 7, 8, 9]].all(), "each lane must find each by itself"


def test_many_pages_take_several_launches_or_threads(rig, monkeypatch):
    with rig.space(2) as space:
        array = space.array(7 * PAGE // 4, "int32")
        array.numpy()[:] = np.arange(array.size)
        expected = digests_of(array)
        monkeypatch.setattr(hashing, "_PAGES_PER_LAUNCH", 3)
        monkeypatch.setattr(hashing, "_PAGES_PER_THREAD", 2)
        assert (digests_of(array) == expected).all()
        assert (digests_of(array, None) != expected).all()


def test_the_kernel_assembles(tmp_path):
    ptxas = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/ptxas"
    source = Path(hashing.__file__).with_name("hash.ptx")
    subprocess.run([ptxas, "-Werror", "-arch=sm_75", source, "-o", tmp_path / "out"], check=True)
