"""These test reading ahead from files."""

import errno
import fcntl
import mmap
import os
import random
import resource
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from overspill import CheckpointError, NoRoomError
from overspill.memory.disk import DirectFile, FileRegion, MappedFiles, ReadAhead
from overspill.torch.loading.disk_loader import FileOffsets
from tests.support.spill_files import limited

DATA = random.Random(0).randbytes(300_001)
SPANS = st.lists(st.tuples(st.integers(0, len(DATA) - 1), st.integers(1, 150_000)), max_size=4)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("files") / "data").write_bytes(DATA)
    return path


class Reader:
    """Like a GPU, it makes each copy only when someone waits for it."""

    def __init__(self, path):
        self.file, self.memory = DirectFile(path, "data"), mmap.mmap(-1, 16 * 8192)
        self.ahead = ReadAhead(memoryview(self.memory))

    def read(self, spans, then=()):
        copies = []

        def copy(piece, arrived):
            def wait():
                if not made:
                    made.append(bytes(arrived))
                return made[0]

            made = []
            for earlier in copies[-16:]:  # a stream keeps its order
                earlier()
            copies.append(wait)
            return wait

        regions = ([FileRegion(self.file, *span) for span in each] for each in (spans, then))
        self.ahead.read(*regions, copy)
        return b"".join(wait() for wait in copies)


@given(st.lists(st.tuples(SPANS, SPANS), max_size=5))
def test_the_right_bytes_whatever_was_expected(path, reads):
    reader = Reader(path)
    for read in reads:
        spans, then = ([(at, min(size, len(DATA) - at)) for at, size in each] for each in read)
        assert reader.read(spans, then) == b"".join(DATA[at : at + size] for at, size in spans)


def test_what_is_expected_is_read_before_it_is_asked_for(path, monkeypatch):
    reader, done = Reader(path), []
    read = reader.file.read_into
    monkeypatch.setattr(reader.file, "read_into", lambda *given: done.append(read(*given)))
    reader.read([(0, 10)], then=[(8192, 5 * 8192)])
    while len(done) < 6:
        time.sleep(0.001)
    assert reader.read([(8192, 5 * 8192)]) == DATA[8192 : 6 * 8192]
    assert len(done) == 6


def test_consecutive_rows_are_one_read(path):
    table = FileRegion(DirectFile(path, "data"), 100, 1000)
    assert [part[1:] for part in table.rows([0, 1, 2, 5, 7, 8], 10)] == [
        (100, 30),
        (150, 10),
        (170, 20),
    ]


def test_a_file_system_without_direct_reads(path, monkeypatch):
    def buffered_only(fd, *rest, preadv=os.preadv):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(fd, *rest)

    monkeypatch.setattr(os, "preadv", buffered_only)
    assert Reader(path).read([(5, 100_000)]) == DATA[5:100_005]


def test_a_failed_read_is_named_and_can_be_tried_again(path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    reader = Reader(path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", fail)
        with pytest.raises(CheckpointError, match="from data: Input/output error"):
            reader.read([(0, 50_000)])
    assert reader.read([(0, 50_000)]) == DATA[:50_000]


def test_reads_go_on_once_the_main_thread_has_returned(path, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert Reader(path).read([(7, 200_000)], then=[(0, 9)]) == DATA[7:200_007]


def test_converted_weights_need_no_longer_a_file_than_they_fill():
    offsets = FileOffsets(MappedFiles([]), None, 1 << 30)
    *weights, third = (torch.nn.Parameter(torch.full([1024, 1024], n)) for n in (1.0, 2.0, 0.0))
    with limited(resource.RLIMIT_FSIZE, 9 << 20):
        for weight in weights:
            offsets.receive(weight)
        with pytest.raises(NoRoomError, match=r"failed after 8.*File too large.*spill_dir"):
            offsets.receive(third)
    assert [offsets.region_of(weight).offset for weight in weights] == [0, 4 << 20]
    assert [weight.unique().item() for weight in weights] == [1, 2]
