"""`overspill bench link`: what the host link carries, between the pages that paging uses."""

import contextlib
import ctypes
import time
from collections.abc import Callable
from ctypes import c_uint, c_uint64, c_void_p
from dataclasses import dataclass

from overspill._base.errors import ArgumentError
from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill._base.sizes import GRANULE, format_size
from overspill.memory.driver import Driver
from overspill.memory.space import OwnedSpace

_ROUNDS, _IN_A_ROW = 5, 4
_NON_BLOCKING, _MULTIPROCESSORS = 1, 16
_THREADS, _BLOCKS_PER_MULTIPROCESSOR = 256, 8
# Its store never happens, but the compiler cannot know, and so keeps the loads.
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


@dataclass(frozen=True, slots=True)
class LinkSpeeds:
    """In bytes a second."""

    to_gpu: float
    to_host: float
    both_ways: float
    """The two directions added up."""
    in_place: float


def checked_size(size: int) -> int:
    """In whole pages."""
    if size < GRANULE:
        raise ArgumentError("The size is too small to measure with. Give at least 2MiB.")
    if 2 * size > (most := int(read_ram().available * DEFAULT_PINNED_SHARE)):
        raise ArgumentError(
            f"Twice the size is pinned, and RAM allows {format_size(most)}. Give a smaller --size."
        )
    return size - size % GRANULE


def measure(driver: Driver, ordinal: int, size: int) -> LinkSpeeds:
    """It takes twice `size` of GPU memory, and as much pinned RAM."""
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

        def to_gpu() -> None:
            driver.call("cuMemcpyAsync", fast, slow, size, up)

        def to_host() -> None:
            driver.call("cuMemcpyAsync", slow + size, fast + size, size, down)

        def read() -> None:
            driver.call("cuLaunchKernel", kernel, *shape, up, parameters, 0)

        def speed(*works: Callable[[], None]) -> float:
            seconds = min(_seconds(driver, works * _IN_A_ROW) for _ in range(_ROUNDS))
            return size * len(works) * _IN_A_ROW / seconds

        return LinkSpeeds(speed(to_gpu), speed(to_host), speed(to_gpu, to_host), speed(read))


def _seconds(driver: Driver, works: tuple[Callable[[], None], ...]) -> float:
    driver.call("cuCtxSynchronize")
    start = time.perf_counter()
    for work in works:
        work()
    driver.call("cuCtxSynchronize")
    return time.perf_counter() - start
