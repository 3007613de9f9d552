"""No page is unmapped while another thread can launch on it."""

import contextlib
import ctypes
import queue
import subprocess
import threading
from ctypes import c_int, c_size_t, c_uint64, c_void_p

import pytest

from overspill import OverspillError, OverspillWarning
from overspill.memory import native
from overspill.policy.quotas.lease import Grant
from overspill.quota.lease import QuotaLease
from tests.support.array_rigs import PAGE, moved, pages, resident
from tests.support.backends import CC

_CALLS = r"""
#include <pthread.h>
#include <stddef.h>
#include <time.h>

_Atomic int inside, goes_on;

static long now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

void *spin(void *unused) {
    for (inside = 1; goes_on;) continue;
    return unused;
}

void spin_in_a_native_thread(pthread_t *thread) { pthread_create(thread, NULL, spin, NULL); }

static void *spin_briefly(void *unused) {
    for (long end = now_us() + 60000; now_us() < end;) continue;
    inside = 0;
    return unused;
}

void spin_briefly_in_a_native_thread(void) {
    pthread_t thread;
    inside = 1;
    pthread_create(&thread, NULL, spin_briefly, NULL);
    pthread_detach(thread);
}

/* One native call that launches all the time, as a framework's operator may. */
void fill(int (*set)(size_t, unsigned char, size_t, void *), size_t address, size_t size) {
    inside = 1;
    for (size_t at = 0; at < size; at++) {
        for (long end = now_us() + 10; now_us() < end;) continue;
        set(address + at, 1, 1, NULL);
    }
}
"""


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    path = tmp_path_factory.mktemp("calls") / "calls.so"
    command = [*CC, "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", path]
    subprocess.run(command, input=_CALLS, text=True, check=True)
    return ctypes.CDLL(str(path))


@contextlib.contextmanager
def inside_call(calls, work):
    inside, goes_on = (c_int.in_dll(calls, name) for name in ("inside", "goes_on"))
    inside.value, goes_on.value = 0, 1
    (thread := threading.Thread(target=work)).start()
    try:
        while not inside.value:
            thread.join(0.001)
        yield
    finally:
        goes_on.value = 0
        thread.join()


def test_a_move_waits_for_a_thread_that_is_launching(any_gpu, calls):
    def fill():
        any_gpu.backend.cuda.cuCtxSetCurrent(any_gpu.backend._context)
        calls.fill(any_gpu.backend.cuda.cuMemsetD8Async, c_uint64(address), c_size_t(2000))

    with any_gpu.space(4) as space:
        array = pages(space, 4)
        for row in range(4):
            address = array[row].address
            with inside_call(calls, fill):
                array.prefetch("host")
            array.prefetch()
        assert moved(space) == (16, 16)
        assert (any_gpu.read(array)[:, :2000] == 1).all()


def test_a_busy_thread_puts_moves_off_and_nothing_is_lost(fake_gpu, calls, monkeypatch):
    monkeypatch.setattr(native, "_REQUIRED_SECONDS", 0.01)
    with fake_gpu.space(2) as space:
        fake_gpu.add(array := pages(space, 4), 1)
        core, buffer = space._pager.space, array._memory.region.buffer
        with inside_call(calls, lambda: calls.spin(None)):
            with pytest.warns(OverspillWarning, match="another thread"), space.use(reads=array[1]):
                fake_gpu.add(array[1], 1)
            with pytest.raises(OverspillError, match="Let that call return"):
                array.numpy()
            assert not core.move_pages({buffer: 0}, lambda: True)
        assert resident(array) == [0, 2]
        assert array.numpy()[:, 0].tolist() == [1, 2, 1, 1]


def test_a_lease_pays_later_what_a_busy_thread_put_off(fake_gpu, calls, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: None)
    for name in ("_run", "_ask"):
        monkeypatch.setattr(QuotaLease, name, lambda *_: None)
    with fake_gpu.space(2) as space:
        fake_gpu.add(array := pages(space, 2), 1)
        (lease := QuotaLease("", has_gate=False)).attach(space._pager.space)
        lease._most, lease._grant = 2 * PAGE, Grant(budget=PAGE)
        with inside_call(calls, lambda: calls.spin(None)):
            lease.follow_grant(lambda: True, lambda: None)
        assert resident(array) == [0, 1]
        lease.follow_grant(lambda: True, lambda: None)
        assert resident(array) == [0]
    lease._connection.close()


def test_a_busy_thread_does_not_delay_an_array_that_it_cannot_reach(fake_gpu, calls):
    with fake_gpu.space(2) as space, inside_call(calls, lambda: calls.spin(None)):
        (array := pages(space, 4))[1].prefetch()
        assert 1 in resident(array)


@contextlib.contextmanager
def spinning_library_thread(calls):
    spinner = c_void_p()
    with inside_call(calls, lambda: calls.spin_in_a_native_thread(ctypes.byref(spinner))):
        yield
    ctypes.CDLL(None).pthread_join(spinner, None)


def test_a_thread_that_python_does_not_know_puts_moves_off(any_gpu, calls):
    with any_gpu.space(2) as space:
        any_gpu.add(array := pages(space, 4), 1)
        with spinning_library_thread(calls), pytest.warns(OverspillWarning) as caught:
            array[1::2].prefetch()
        assert "another thread" in str(caught[0].message)
        assert resident(array) == [0, 2]
        array.prefetch("host")
        assert resident(array) == []


def test_a_move_outwaits_a_librarys_thread_that_spins_for_a_while(any_gpu, calls):
    with any_gpu.space(2) as space:
        any_gpu.add(array := pages(space, 4), 1)
        calls.spin_briefly_in_a_native_thread()
        array[1::2].prefetch()
        assert resident(array) == [1, 3]
        assert not c_int.in_dll(calls, "inside").value


def test_idle_threads_and_our_own_do_not_keep_pages_from_moving(any_gpu):
    def poll():
        while not is_done.wait(0.001):
            pass

    is_done, jobs = threading.Event(), queue.Queue()
    with any_gpu.space(2) as space, any_gpu.space(1, device="cpu") as on_cpu:
        any_gpu.add(array := pages(space, 4), 1)
        list((swept := pages(on_cpu, 4)).chunks(1))
        try:
            for work in (poll, jobs.get, *[is_done.wait] * 50):
                threading.Thread(target=work).start()
            array[1::2].prefetch()
        finally:
            is_done.set()
            jobs.put(None)
        assert resident(array) == [1, 3]
        del swept
