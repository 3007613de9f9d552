import ctypes.util
import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import overspill
from overspill import ArgumentError, OverspillError, UnsupportedError
from overspill.arrays import copying, external
from overspill.memory import gpu
from tests.support.array_rigs import PAGE, moved, pages
from tests.support.backends import CC, ROOT


def noise(shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def test_a_copy_reaches_both_tiers_and_moves_nothing(rig):
    with rig.space(3) as space:
        first, second = pages(space, 4), pages(space, 4)
        data, back = noise(first.shape), np.empty((3, PAGE), np.uint8)
        overspill.copy(first, data)
        rig.add(first, 1)
        overspill.copy(second[:3], first[1:])
        overspill.copy(back, second[:3])
        assert (back == data[1:] + np.uint8(1)).all()
        assert moved(space) == (0, 0)


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_copy_between_gpus_with_no_peer_access_is_only_queued(fake_gpu, monkeypatch, own_stream):
    monkeypatch.setattr(copying, "_BOUNCE_BYTES", 300_000)  # Each buffer is used many times.
    fake = fake_gpu.backend
    stream = fake.new_stream() if own_stream else 0
    with fake_gpu.space(2) as here, fake_gpu.space(2, device="cuda:1") as there:
        source, far, back = pages(here, 3), pages(there, 3), pages(here, 3)
        overspill.copy(source, data := noise(source.shape))
        waits = fake.count("host_waits")
        with fake.setting("stuck", 1):
            fake_gpu.add(source, 1, stream)
            overspill.copy(far, source, stream=stream or None)
            fake_gpu.add(source, 1, stream)
            overspill.copy(back, far, stream=stream or None)
            fake_gpu.add(back, 2, stream)
        assert fake.count("host_waits") == waits
        assert (far.numpy() == data + np.uint8(1)).all()
        assert (back.numpy() == data + np.uint8(3)).all()


@pytest.mark.parametrize("other", ["f8", "V8", [("x", "f4"), ("y", "f4")]])
def test_a_structure_is_copied_only_to_its_like(fake_gpu, other):
    pair = np.dtype([("a", "i4"), ("b", "i4")])
    with fake_gpu.space(2) as space:
        ours, theirs = space.array(4, pair), space.array(4, other)
        foreign = SimpleNamespace(__cuda_array_interface__=ours.__cuda_array_interface__)
        for ends in (ours, np.zeros(4, other)), (theirs, ours), (theirs, foreign):
            with pytest.raises(ArgumentError, match="nothing is converted"):
                overspill.copy(*ends)
        overspill.copy(foreign, np.ones(4, pair))
        assert ours.numpy().tolist() == [(1, 1)] * 4


def test_bfloat16_is_copied_from_the_bare_bytes_of_cudas_interface(fake_gpu):
    with fake_gpu.space(2) as space:
        source, target = space.array(4, "bfloat16"), space.array(4, "bfloat16")
        source.numpy()[:] = 3
        interface = source.__cuda_array_interface__
        overspill.copy(target, SimpleNamespace(__cuda_array_interface__=interface))
        assert (target.numpy() == 3).all()


def test_a_stream_of_neither_gpu_is_refused(fake_gpu):
    with fake_gpu.space(2, device="cuda:1") as space:
        array = pages(space, 2)
        with pytest.raises(ArgumentError, match="neither GPU"):
            overspill.copy(array[0], array[1], stream=fake_gpu.backend.new_stream())


def test_another_librarys_array_is_copied_after_its_stream(any_gpu):
    with any_gpu.space(2) as space:
        theirs, ours, stream = pages(space, 1), pages(space, 1), any_gpu.backend.new_stream()
        interface = theirs.__cuda_array_interface__ | {"stream": stream}
        any_gpu.add(theirs, 6, stream)
        overspill.copy(ours, type("Foreign", (), {"__cuda_array_interface__": interface}))
        assert (ours.numpy() == 6).all()


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        (lambda a: (a[0], a[1, 1:]), "nothing is converted"),
        (lambda a: (a[0], a[1].view("int8")), "nothing is converted"),
        (lambda a: (a[0, 1:], a[0, :-1]), "overlap"),
        (lambda a: (a[0, ::2], a[1, ::2]), "no gaps"),
        (lambda a: (a[0, :2], np.zeros(2, np.uint8)[::-1]), "no gaps"),
        (lambda a: (a[0, :2], [1, 2]), "not a list"),
        (lambda a: (np.frombuffer(b"ab", np.uint8), a[0, :2]), "read-only"),
    ],
)
def test_a_bad_copy_is_refused(fake_gpu, ends, message):
    with fake_gpu.space(2) as space, pytest.raises(ArgumentError, match=message):
        overspill.copy(*ends(pages(space, 2)))


@pytest.fixture
def exported():
    fd = os.memfd_create("exported")
    os.pwrite(fd, b"\1" * 4096, 0)
    yield fd
    os.close(fd)


def test_imported_memory_is_shared_and_its_descriptor_stays_the_callers(fake_gpu, exported):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    array = overspill.import_memory(exported, 4096, "cuda:0")
    assert (array.shape, array.dtype, array.device) == ((4096,), np.uint8, "cuda:0")
    fake_gpu.add(array[:2], 1)
    with fake_gpu.space(1, device="cuda:1") as space:
        overspill.copy(far := space.array(1024, "int32"), array.view("int32"))
        assert far.numpy().tobytes() == os.pread(exported, 4096, 0) == b"\2\2" + b"\1" * 4094
    with pytest.raises(UnsupportedError, match="imported memory"):
        array.numpy()
    del array, far
    assert len(os.listdir("/proc/self/fd")) == before  # noqa: PTH208


def test_a_bad_import_is_refused(fake_gpu, exported):
    for arguments, message in [
        ((exported, 8192, 0), "whole allocationSize"),
        ((exported, 0, 0), "allocationSize"),
        ((exported, 4096, "cpu"), "belongs to a GPU"),
        ((-1, 4096, 0), "no open file descriptor"),
        (("3", 4096, 0), "no open file descriptor"),
    ]:
        with pytest.raises(OverspillError, match=message):
            overspill.import_memory(*arguments)


def test_the_descriptions_are_laid_out_as_in_cuda_h(cuda_h):
    handle, buffer = "CUDA_EXTERNAL_MEMORY_HANDLE_DESC", "CUDA_EXTERNAL_MEMORY_BUFFER_DESC"
    ours, theirs = external.HandleDescription, external.BufferDescription
    facts = {
        f"sizeof({handle})": ctypes.sizeof(ours),
        f"sizeof({buffer})": ctypes.sizeof(theirs),
        f"offsetof({handle}, handle.fd)": ours.fd.offset,
        f"offsetof({handle}, size)": ours.size.offset,
        f"offsetof({handle}, flags)": ours.flags.offset,
        f"offsetof({buffer}, size)": theirs.size.offset,
        "CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD": external._OPAQUE_FD,
        "CUDA_EXTERNAL_MEMORY_DEDICATED": 1,
        "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": copying._DEVICE_ORDINAL,
        "CU_MEMHOSTALLOC_PORTABLE": gpu._PORTABLE,
    }
    lines = (f'_Static_assert({fact} == {value}, "");' for fact, value in facts.items())
    source = "\n".join(["#include <stddef.h>", f'#include "{cuda_h}"', *lines])
    subprocess.run([*CC, "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)


@pytest.mark.gpu
def test_the_example_takes_a_frame_from_vulkan():
    if not (importlib.util.find_spec("vulkan") and ctypes.util.find_library("vulkan")):
        pytest.skip("needs Vulkan's loader, and the package vulkan")
    printed = subprocess.check_output([sys.executable, ROOT / "examples/vulkan_frame.py"])
    assert b"2,073,600 pixels went from Vulkan" in printed
