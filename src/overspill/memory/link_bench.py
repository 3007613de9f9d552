"""This module measures PCIe or NVLink-C2C bandwidth between the kinds of page that paging uses."""

import contextlib
import ctypes
import os
import time
from ctypes import c_uint, c_uint64, c_void_p
from typing import Any

from overspill._base.errors import ArgumentError, NoRoomError, OverspillError, UnsupportedError
from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill._base.sizes import GRANULE, format_size
from overspill.machine.selection.default import default_gpu_selection
from overspill.memory.driver import Driver
from overspill.memory.space import OwnedSpace

_Call = tuple[Any, ...]  # It holds a driver function's name and its arguments.

_ROUNDS, _IN_A_ROW = 5, 4
_NON_BLOCKING, _MULTIPROCESSORS = 1, 16
_THREADS, _BLOCKS_PER_MULTIPROCESSOR = 256, 8
# This kernel reads a buffer. Its store never happens, but it makes the compiler keep the loads.
_READ = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry read(.param .u64 address, .param .u64 size, .param .u32 unlikely) {
    .reg .u64 %start, %at, %end, %step;
    .reg .u32 %a, %b, %c, %d, %sum;
    .reg .pred %stop;
    ld.param.u64 %start, [address];
    ld.param.u64 %end, [size];
    add.u64 %end, %end, %start;
    mov.u32 %a, %ctaid.x;
    mov.u32 %b, %ntid.x;
    mov.u32 %c, %tid.x;
    mov.u32 %d, %nctaid.x;
    mad.lo.u32 %a, %a, %b, %c;
    mad.wide.u32 %at, %a, 16, %start;
    mul.lo.u32 %d, %d, %b;
    mul.wide.u32 %step, %d, 16;
    mov.u32 %sum, 0;
again:
    setp.ge.u64 %stop, %at, %end;
    @%stop bra done;
    ld.global.v4.u32 {%a, %b, %c, %d}, [%at];
    xor.b32 %a, %a, %b;
    xor.b32 %c, %c, %d;
    xor.b32 %a, %a, %c;
    or.b32 %sum, %sum, %a;
    add.u64 %at, %at, %step;
    bra again;
done:
    ld.param.u32 %a, [unlikely];
    setp.ne.u32 %stop, %sum, %a;
    @%stop ret;
    st.global.u32 [%start], %sum;
    ret;
}
"""


def measure_link(gpu: str, size: int) -> tuple[int, str, int, dict[str, float]]:
    """Return the GPU's ordinal and UUID, the size in whole pages, and each test's bytes a second.

    `gpu` is a CUDA ordinal or the start of a UUID. This takes twice `size` on the GPU and in RAM.
    """
    if size < GRANULE:
        raise ArgumentError("The size is too small to measure with. Give at least 2MiB.")
    if 2 * size > (most := int(read_ram().available * DEFAULT_PINNED_SHARE)):
        raise ArgumentError(
            f"Twice the size is pinned, and RAM allows {format_size(most)}. Give a smaller --size."
        )
    if gpu.isdigit() and (selection := default_gpu_selection(os.environ, "overspill")):
        os.environ.update(selection.environment)
    try:
        driver = Driver()
    except OverspillError as error:
        problem = f"There is no link to measure: {error}."
        raise UnsupportedError(f"{problem} Run overspill doctor.") from None
    uuids, size = driver.uuids(), size - size % GRANULE
    ordinal = _ordinal_of(gpu, uuids)
    try:
        return ordinal, uuids[ordinal], size, _measure(driver, ordinal, size)
    except NoRoomError as error:
        raise NoRoomError(f"The copies do not fit: {error}. Give a smaller --size.") from None


def _ordinal_of(gpu: str, uuids: list[str]) -> int:
    digits = gpu.strip().lower().removeprefix("gpu-").removeprefix("mig-")
    found = [n for n in range(len(uuids)) if gpu.strip() in (str(n), f"cuda:{n}")]
    if len(digits) > 3 or digits != gpu.strip().lower():
        found += [n for n, uuid in enumerate(uuids) if uuid[4:].startswith(digits)]
    if len(found) != 1:
        known = ", ".join(f"{ordinal} ({uuid})" for ordinal, uuid in enumerate(uuids))
        raise ArgumentError(f"{gpu!r} names no one GPU. CUDA sees {known}.")
    return found[0]


def _measure(driver: Driver, ordinal: int, size: int) -> dict[str, float]:
    with contextlib.ExitStack() as undo:
        space = undo.enter_context(OwnedSpace.on_gpu(ordinal, 2 * size, 2 * size, driver.path))
        device = undo.enter_context(driver.primary_context(ordinal))
        up, down = streams = [driver.make("cuStreamCreate", _NON_BLOCKING) for _ in range(2)]
        for stream in streams:
            undo.callback(driver.call, "cuStreamDestroy_v2", stream)
        module = driver.make("cuModuleLoadData", _READ)
        undo.callback(driver.call, "cuModuleUnload", module)
        undo.callback(driver.call, "cuCtxSynchronize")

        fast, slow = (space.allocate(2 * size, resident).address for resident in (2 * size, 0))
        for address in (fast, slow):
            driver.call("cuMemsetD8Async", address, 0x5A, 2 * size, up)
        kernel = driver.make("cuModuleGetFunction", module, b"read")
        values = c_uint64(slow), c_uint64(size), c_uint(1)
        parameters = (c_void_p * len(values))(*map(ctypes.addressof, values))
        blocks = driver.ask("cuDeviceGetAttribute", _MULTIPROCESSORS, device)
        shape = (blocks * _BLOCKS_PER_MULTIPROCESSOR, 1, 1, _THREADS, 1, 1, 0)
        to_gpu: _Call = ("cuMemcpyAsync", fast, slow, size, up)
        to_host = ("cuMemcpyAsync", slow + size, fast + size, size, down)
        read = ("cuLaunchKernel", kernel, *shape, up, parameters, 0)
        both = [to_gpu, to_host]
        tests = {"to_gpu": [to_gpu], "to_host": [to_host], "both_ways": both, "in_place": [read]}
        return {name: _best_rate(driver, calls * _IN_A_ROW, size) for name, calls in tests.items()}


def _best_rate(driver: Driver, calls: list[_Call], size: int) -> float:
    """Return the bytes a second of the fastest round, where each driver call moves `size`."""
    seconds = []
    for _ in range(_ROUNDS):
        driver.call("cuCtxSynchronize")
        start = time.perf_counter()
        for call in calls:
            driver.call(*call)
        driver.call("cuCtxSynchronize")
        seconds.append(time.perf_counter() - start)
    return size * len(calls) / min(seconds)
