"""The spill file, and that spilled pages really leave RAM."""

import ctypes
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from overspill import ArgumentError, NoRoomError
from overspill.memory import spill
from overspill.memory.address_space import Extent
from overspill.memory.pipeline import Pipeline
from tests.support.backends import MIB, CpuBackend
from tests.support.spill_files import eventually, limited, new_spill_file


def cached_bytes(buffer):
    """What the page cache holds of a buffer, whether or not it is mapped."""
    pages = ctypes.create_string_buffer(buffer.size // mmap.PAGESIZE)
    address, size = ctypes.c_void_p(buffer.address), ctypes.c_size_t(buffer.size)
    assert ctypes.CDLL(None).mincore(address, size, pages) == 0
    return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE


def written(space, size, fast_bytes):
    buffer = space.allocate(size, fast_bytes)
    ctypes.memset(buffer.address, 7, size)
    buffer.trim()
    return buffer


def test_a_move_populates_and_drops_the_page_cache_too():
    with CpuBackend().open(32 * MIB) as space:
        buffer = written(space, 32 * MIB, 8 * MIB)
        for fast_bytes in (8 * MIB, 32 * MIB, 0):
            space.move(buffer.changes_to(fast_bytes))
            assert cached_bytes(buffer) == fast_bytes


def test_staging_holds_no_more_than_the_ring():
    with CpuBackend().open(8 * MIB) as space:
        buffer = written(space, 32 * MIB, 0)
        space.resize_ring(8 * MIB)
        extents = [Extent(buffer, offset, 3 * MIB) for offset in range(0, 30 * MIB, 3 * MIB)]
        pipeline = Pipeline(space)
        pipeline.begin_pass(extents, 0)
        for extent in extents:
            assert ctypes.string_at(pipeline.acquire(extent, 0), extent.size) == b"\7" * extent.size
            assert extent.size <= cached_bytes(buffer) <= 8 * MIB
            pipeline.release()
        assert cached_bytes(buffer) == 0


def test_pages_touched_behind_our_back_are_swept_out():
    with CpuBackend().open(2 * MIB) as space:
        buffer = written(space, 64 * MIB, 0)
        space.set_stray_limit(4 * MIB)
        ctypes.memset(buffer.address, 9, buffer.size)
        deadline = time.monotonic() + 30
        while cached_bytes(buffer) > 8 * MIB and time.monotonic() < deadline:
            time.sleep(0.01)
        assert cached_bytes(buffer) <= 8 * MIB
        assert ctypes.string_at(buffer.address, buffer.size) == b"\x09" * buffer.size


def test_freed_parts_of_the_file_are_used_again_and_read_as_zeros():
    choose, live = random.Random(0), {}
    with (
        new_spill_file() as file,
        CpuBackend().open(2 * MIB) as space,
        limited(resource.RLIMIT_FSIZE, 96 * MIB),
    ):
        for value in range(1, 200):
            if len(live) == 4:
                buffer = live.pop(mark := choose.choice(list(live)))
                assert ends_of_granules(buffer) == {mark}
                buffer.free()
            live[value] = buffer = space.reserve(1 << 36, 2 * MIB)
            buffer.grow(choose.randint(1, 6) * 2 * MIB, 0)
            assert ends_of_granules(buffer) == {0}
            for end in range(2 * MIB, buffer.size + 1, 2 * MIB):
                ctypes.memset(buffer.address + end - 1, value, 1)
        for buffer in live.values():
            buffer.free()
        assert file().disk_bytes() < MIB


def ends_of_granules(buffer):
    ends = range(2 * MIB, buffer.size + 1, 2 * MIB)
    return {ctypes.string_at(buffer.address + end - 1, 1)[0] for end in ends}


def test_a_buffer_that_could_not_grow_takes_nothing_and_can_grow_later():
    with CpuBackend().open(2 * MIB) as space, limited(resource.RLIMIT_FSIZE, 16 * MIB):
        buffer, other = space.reserve(64 * MIB, 2 * MIB), space.allocate(8 * MIB, 0)
        with pytest.raises(NoRoomError, match="File too large"):
            buffer.grow(12 * MIB, 0)
        other.free()
        buffer.grow(16 * MIB, 0)
        assert ends_of_granules(buffer) == {0}


def test_buffers_that_grow_in_turn_need_few_mappings():
    def mappings():
        return Path("/proc/self/maps").read_text().count(str(spill.choose_folder(None).resolve()))

    with CpuBackend().open(2 * MIB) as space:
        buffers, before = [space.reserve(1 << 30, 2 * MIB) for _ in range(2)], mappings()
        for pages in range(1, 129):
            for buffer in buffers:
                buffer.grow(pages * 2 * MIB, 0)
        assert mappings() - before <= 2 * 20


def test_spaces_leave_no_descriptor_thread_or_mapping_behind():
    def use_a_space():
        with CpuBackend().open(4 * MIB) as space:
            space.resize_ring(2 * MIB)
            space.reserve(1 << 40, 2 * MIB).grow(4 * MIB, 0)
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
        maps = Path("/proc/self/maps").read_text()
        return len(os.listdir("/proc/self/fd")), maps.count("overspill")  # noqa: PTH208

    threads, first = len(os.listdir("/proc/self/task")), use_a_space()  # noqa: PTH208
    assert all(
        now <= then for _ in range(5) for now, then in zip(use_a_space(), first, strict=True)
    )
    eventually(lambda: len(os.listdir("/proc/self/task")) <= threads)  # noqa: PTH208


def test_the_file_is_private_and_gone_after_kill_9():
    folder = spill.choose_folder(None) / f"test-{os.getpid()}"
    script = (
        "import sys, pathlib; from overspill.memory.space import OwnedSpace\n"
        "space = OwnedSpace.on_cpu(pathlib.Path(sys.argv[1]), 2**21); space.allocate(2**23, 0)\n"
        "print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        descriptors = Path(f"/proc/{child.pid}/fd").iterdir()
        (file,) = [fd.stat() for fd in descriptors if fd.readlink().parent == folder.resolve()]
        child.send_signal(signal.SIGKILL)
    assert (file.st_mode & 0o777, file.st_nlink, file.st_size) == (0o600, 0, 8 * MIB)
    assert folder.stat().st_mode & 0o777 == 0o700
    assert list(folder.iterdir()) == []
    folder.rmdir()


def test_a_folder_in_ram_is_refused_by_name():
    with pytest.raises(ArgumentError, match=r"/dev/shm/new.*tmpfs.*--spill-dir"):
        spill.choose_folder("/dev/shm/new")
    assert not Path("/dev/shm/new").exists()


def test_a_file_is_no_folder():
    with pytest.raises(ArgumentError, match="not a folder"):
        spill.choose_folder(Path(__file__) / "below")


def test_the_default_folder_is_the_users_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path(__file__).parent))
    assert spill.choose_folder(None) == Path(__file__).parent / "overspill"


def test_too_little_disk_is_refused():
    with pytest.raises(NoRoomError, match=r"spill file needs.*free.*--spill-dir"):
        spill.require_room(spill.choose_folder(None), 1 << 60)
