"""After a fork on the CPU back end, each process sees only its own writes."""

import ctypes
import mmap
import multiprocessing
import os
import resource
import signal
import subprocess
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import overspill
from overspill.memory import spill
from overspill.memory.address_space import Extent
from overspill.memory.pipeline import Pipeline
from tests.support.backends import MIB, CpuBackend
from tests.support.spill_files import eventually, limited, new_spill_file

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("several_threads")]


def start(task):
    """Fork. The function returned lets the child run `task`, and gives what that returned."""
    ours, theirs = multiprocessing.Pipe()
    if not (child := os.fork()):
        try:
            ours.close()
            torch.set_num_threads(1)  # OpenMP's threads are gone
            theirs.recv()
            theirs.send(task())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    theirs.close()

    def finish():
        with ours:
            ours.send(None)
            try:
                return ours.recv()
            finally:
                os.waitpid(child, 0)

    return finish


def words(buffer):
    return np.ctypeslib.as_array((ctypes.c_int64 * (buffer.size // 8)).from_address(buffer.address))


def filled(space, size, value, fast_bytes=0):
    words(buffer := space.allocate(size, fast_bytes))[:] = value
    return buffer


def values(buffer):
    return {int(words(buffer).min()), int(words(buffer).max())}


def mappings(buffer):
    """The permissions of each, and its sizes in bytes by name."""
    found, is_inside = [], False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, value, *unit = line.split()
        if not name.endswith(":"):
            if is_inside := 0 <= int(name.split("-")[0], 16) - buffer.address < buffer.size:
                found.append({"permissions": value})
        elif is_inside and unit == ["kB"]:
            found[-1][name[:-1]] = int(value) * 1024
    return found


def in_ram(buffer, kind="Rss"):
    return sum(mapping[kind] for mapping in mappings(buffer))


def await_write_back(buffer):
    eventually(lambda: in_ram(buffer, "Anonymous") <= 2 * MIB)


@pytest.fixture
def space():
    with new_spill_file() as file, CpuBackend().open(8 * MIB) as space:
        space.set_stray_limit(2 * MIB)
        space.file = file()
        yield space


def test_each_child_keeps_what_it_was_forked_with(space):
    buffer, children = filled(space, 16 * MIB, 0, 4 * MIB), []

    def look_then_write():
        seen = values(buffer)
        words(buffer)[:] = -1
        return seen, values(buffer)

    for value in (1, 2, 3):
        children.append(start(look_then_write))
        words(buffer)[:] = value
        space.move(buffer.changes_to(value % 2 * 8 * MIB))
        buffer.trim()
        await_write_back(buffer)
    for value in (1, 0, 2):
        assert children[value]() == ({value}, {-1})
        assert values(filled(space, 16 * MIB, 9)) == {9}
    assert values(buffer) == {3}


def test_a_grandchild_outlives_its_parent_and_closes_its_descriptors(space):
    buffer, (ours, theirs) = filled(space, 8 * MIB, 1), multiprocessing.Pipe()

    def become_a_daemon():
        words(buffer)[:1000] = 2
        if not os.fork():
            os.closerange(3, theirs.fileno())
            os.closerange(theirs.fileno() + 1, 4096)
            theirs.send("ready")
            theirs.recv()
            theirs.send(values(buffer))
            os._exit(0)
        words(buffer)[:] = 3

    with ours, theirs:
        start(become_a_daemon)()
        ours.recv()
        buffer.free()
        assert values(filled(space, 8 * MIB, 4)) == {4}
        ours.send(None)
        assert ours.recv() == {1, 2}
    eventually(lambda: space.file.disk_bytes() <= 9 * MIB)


@pytest.mark.parametrize("closes", [False, True])
def test_a_child_outlives_its_parent(closes):
    ours, theirs = multiprocessing.Pipe()

    def parent():
        buffer = filled(space := CpuBackend().open(2 * MIB), 8 * MIB, 1)
        if not os.fork():
            theirs.recv()
            theirs.send(values(buffer))
            os._exit(0)
        words(buffer)[:] = 2
        if closes:
            space.close()

    with ours, theirs:
        start(parent)()
        ours.send(None)
        assert ours.recv() == {1}


def test_a_fork_copies_nothing_and_reading_stays_within_the_budget(space):
    buffer = filled(space, 32 * MIB, 1)
    buffer.trim()
    children = [start(lambda: values(buffer)) for _ in range(3)]
    assert values(buffer) == {1}
    eventually(lambda: in_ram(buffer) <= 4 * MIB)
    assert space.file.disk_bytes() <= 33 * MIB
    assert [child() for child in children] == [{1}] * 3


def test_pages_that_a_child_has_in_ram_leave_the_parent_too(space):
    buffer, (ours, theirs) = filled(space, 16 * MIB, 1), multiprocessing.Pipe()
    buffer.trim()
    if not (child := os.fork()):
        theirs.send(values(buffer))
        signal.pause()
    try:
        assert ours.recv() == values(buffer) == {1}
        eventually(lambda: in_ram(buffer) <= 4 * MIB)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_epochs_of_workers_fill_neither_ram_nor_the_disk(space):
    buffer = filled(space, 16 * MIB, 0)
    persistent = start(lambda: values(buffer))
    for epoch in range(8):
        workers = [start(lambda: values(buffer)) for _ in range(2)]
        words(buffer)[:] += 1
        eventually(lambda: in_ram(buffer) <= 4 * MIB)
        assert [worker() for worker in workers] == [{epoch}] * 2
    assert space.file.length() <= 4 * 16 * MIB
    assert persistent() == {0}
    eventually(lambda: space.file.disk_bytes() <= 17 * MIB)


def test_other_threads_lose_no_write_while_pages_are_written_back(space):
    buffer, done, rounds = filled(space, 16 * MIB, 0), threading.Event(), [0, 0]

    def count(thread):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not done.is_set():
            words(buffer)[thread::256] += 1
            rounds[thread] += 1

    threads = [threading.Thread(target=count, args=(thread,)) for thread in (0, 1)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(8):
            child, before = start(lambda: None), min(rounds)
            eventually(lambda before=before: min(rounds) > before + 1)
            await_write_back(buffer)
            child()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert [set(words(buffer)[thread::256].tolist()) for thread in (0, 1)] == [{n} for n in rounds]


@pytest.mark.parametrize("flags", [0, os.O_DIRECT])
def test_the_kernel_can_write_to_pages_after_a_fork(space, flags):
    buffer = filled(space, 16 * MIB, 0)
    with spill.create_file(space.file.folder) as source:
        source.write(expected := np.arange(buffer.size // 8).tobytes())
        source.flush()
        fd = os.open(f"/proc/self/fd/{source.fileno()}", os.O_RDONLY | flags)
    child = start(lambda: values(buffer))
    with os.fdopen(fd, "rb", buffering=0) as file:
        assert file.readinto(words(buffer)) == buffer.size
    await_write_back(buffer)
    assert words(buffer).tobytes() == expected
    assert child() == {0}


def test_setgid_still_reaches_every_thread_after_a_pause(space):
    buffer = filled(space, 8 * MIB, 0)
    start(lambda: None)()
    words(buffer)[:] = 1
    await_write_back(buffer)
    os.setgid(os.getgid())  # it waits for all of them


@pytest.mark.parametrize("options", [{}, {"preexec_fn": lambda: None}])
def test_a_subprocess_leaves_no_cost_behind(space, options):
    buffer = filled(space, 8 * MIB, 1)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **options):
        words(buffer)[:10] = 2
        space.resize_ring(2 * MIB)
        (pipeline := Pipeline(space)).begin_pass([Extent(buffer, 0, MIB)], 0)
        pipeline.end_pass()
        assert {mapping["permissions"] for mapping in mappings(buffer)} == {"rw-s"}
        assert space.file.disk_bytes() <= 9 * MIB
    assert values(buffer) == {1, 2}


def test_without_room_for_a_second_copy_it_says_so_and_loses_nothing(space, capfd):
    buffer = filled(space, 8 * MIB, 1)
    child, said = start(lambda: values(buffer)), []
    with limited(resource.RLIMIT_FSIZE, 8 * MIB):
        words(buffer)[:] = 2
        eventually(lambda: said.append(capfd.readouterr().err) or "\n" in "".join(said))
    assert "outside the budget (File too large). Keep room" in "".join(said)
    buffer.trim()
    assert (values(buffer), child()) == ({2}, {1})


def test_a_child_that_cannot_have_its_own_copy_cannot_write_to_its_parents(space, capfd):
    buffer = space.allocate(256 * MIB, 0)
    data = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
    with limited(resource.RLIMIT_DATA, data + 64 * MIB), Path("/dev/zero").open("rb") as zeros:
        words(buffer)[:10] = 1
        child = start(lambda: ctypes.CDLL(None).read(zeros.fileno(), address(buffer), 8))
    assert child() == -1
    assert words(buffer)[0] == 1
    assert "Raise ulimit -d" in capfd.readouterr().err


def address(buffer):
    return ctypes.c_void_p(buffer.address)


def test_an_array_is_copied_on_write():
    with overspill.Space("2MiB", device="cpu") as space:
        (view := space.array(8 * MIB, "uint8").numpy())[:] = 1

        def add():
            view[:] += 10
            return int(view.min()), int(view.max())

        child = start(add)
        view[:] += 1
        assert child() == (11, 11)
        assert (view == 2).all()


# Models


@contextmanager
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Job:
    def __init__(self, is_paged):
        torch.manual_seed(0)
        layers = [nn.Linear(768, 768), nn.BatchNorm1d(768), nn.Linear(768, 768)]
        self.model, self.is_paged = nn.Sequential(*layers), is_paged
        self.offload()
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def offload(self):
        if self.is_paged:
            overspill.offload(self.model, "4MiB", device="cpu")

    def step(self):
        self.optimizer.zero_grad(set_to_none=False)
        self.model(torch.linspace(-1, 1, 32 * 768).view(32, 768)).cos().mean().backward()
        self.optimizer.step()
        return self.state()

    def state(self):
        tensors = [*self.model.state_dict().values(), *(p.grad for p in self.model.parameters())]
        tensors += [each for state in self.optimizer.state.values() for each in state.values()]
        return [hash(tensor.numpy().tobytes()) for tensor in tensors]


def train_on_both_sides(job, folder):
    child = start(lambda: [job.state(), job.step()])
    return job.step(), child(), job.step()


def offload_release_and_restore_in_the_child(job, folder):
    overspill.checkpoint(folder, {"model": job.model})
    job.step()

    def task():
        overspill.restore(folder, {"model": job.model})
        job.offload()
        grandchild = start(job.step)
        states = [job.step(), grandchild()]
        overspill.release(job.model)
        return [*states, job.step()]

    return start(task)(), job.state()


def release_in_the_parent(job, folder):
    child = start(job.step)
    overspill.release(job.model)
    job.offload()
    return job.step(), child()


def train_with_a_data_loader(job, folder):
    loader = torch.utils.data.DataLoader(range(2), num_workers=2, multiprocessing_context="fork")
    return [job.step() for _ in range(2) for _ in loader]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.usefixtures("isolated")
@pytest.mark.parametrize(
    "program",
    [
        train_on_both_sides,
        offload_release_and_restore_in_the_child,
        release_in_the_parent,
        train_with_a_data_loader,
    ],
)
def test_training_across_a_fork_gives_what_it_gives_unpaged(program, tmp_path):
    results = []
    with one_thread():
        for is_paged in (False, True):
            job = Job(is_paged)
            job.step(), job.step()
            assert bool(overspill.stats(job.model).optimizer_bytes) == is_paged
            results.append(program(job, tmp_path / str(is_paged)))
    assert results[0] == results[1]


@pytest.mark.usefixtures("isolated")
@pytest.mark.parametrize("then", [Job.step, Job.offload, lambda job: overspill.release(job.model)])
def test_what_is_put_in_shared_memory_stays_shared(then):
    results = []
    warns = pytest.warns(overspill.OverspillWarning, match="shared memory|of the weights is in")
    with one_thread(), warns:
        for is_paged in (False, True):
            job = Job(is_paged)
            job.step(), job.step()
            job.model.share_memory()
            for state in job.optimizer.state.values():
                for tensor in state.values():
                    tensor.share_memory_()
            then(job)
            results.append((start(job.step)(), job.state(), job.step()))
    assert results[0] == results[1]
