"""This rig gives spaces and one kernel on each of the three back ends."""

import ctypes
import functools
import gc
from contextlib import contextmanager
from ctypes import byref, c_uint, c_uint64, c_void_p
from unittest import mock

import numpy as np

import overspill
from overspill.arrays import copying, devices
from overspill.memory.driver import Driver
from tests.support.backends import MIB

PAGE = 2 * MIB

# The fake driver runs this kernel whatever it is given.
_ADD = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry add(.param .u64 start, .param .u64 size, .param .u32 amount) {
    .reg .u64 %at, %size, %index;
    .reg .u32 %block, %thread, %byte, %amount;
    .reg .pred %is_past;
    ld.param.u64 %at, [start];
    ld.param.u64 %size, [size];
    ld.param.u32 %amount, [amount];
    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %thread, %block, 256, %thread;
    cvt.u64.u32 %index, %thread;
    setp.ge.u64 %is_past, %index, %size;
    @%is_past ret;
    add.u64 %at, %at, %index;
    ld.global.u8 %byte, [%at];
    add.u32 %byte, %byte, %amount;
    st.global.u8 [%at], %byte;
    ret;
}
"""


class Rig:
    """What it does to an array is undeclared, as a kernel's access is."""

    def __init__(self, backend):
        self.backend = backend
        self.device = "cuda:0" if backend.pins else "cpu"
        self._module, self._kernel = c_void_p(), c_void_p()
        if backend.pins:
            backend.call("cuModuleLoadData", byref(self._module), _ADD)
            backend.call("cuModuleGetFunction", byref(self._kernel), self._module, b"add")

    def space(self, pages, **options):
        return overspill.Space(pages * PAGE, **{"device": self.device} | options)

    def add(self, array, amount, stream=0):
        """Add to each byte. On a GPU it is only queued."""
        if not self.backend.pins:
            np.from_dlpack(array).view(np.uint8)[...] += np.uint8(amount)
        elif array.nbytes:
            self.add_at(array.address, array.nbytes, amount, stream)

    def add_at(self, address, size, amount, stream=0):
        values = (c_uint64(address), c_uint64(size), c_uint(amount))
        parameters = (c_void_p * 3)(*map(ctypes.addressof, values))
        shape = (-(-size // 256), 1, 1, 256, 1, 1, 0)
        arguments = (self._kernel, *shape, c_void_p(stream), parameters, None)
        self.backend.call("cuLaunchKernel", *arguments)

    def read(self, array):
        """Read page by page, since a copy cannot cross tiers."""
        start, end = array.address, array.address + array.nbytes
        first = array._memory.address
        cuts = [start, *(at for at in range(first, end, PAGE) if at > start), end]
        parts = (self.backend.read(at, cuts[n + 1] - at) for n, at in enumerate(cuts[:-1]))
        return np.frombuffer(b"".join(parts), array.dtype).reshape(array.shape)

    def close(self):
        if self.backend.pins:
            self.backend.call("cuCtxSynchronize")
            self.backend.call("cuModuleUnload", self._module)


@contextmanager
def rig_on(backend):
    """On the fake driver, it ends by checking that nothing leaked."""
    driver = functools.partial(Driver, backend.driver) if backend.pins else Driver
    with mock.patch.object(devices, "Driver", driver):
        devices.driver.cache_clear()
        rig = Rig(backend)
        try:
            yield rig
        finally:
            rig.close()
            copying.copier.cache_clear()
            gc.collect()
            devices.driver.cache_clear()
    backend.close()


def pages(space, count, name=None):
    """Return an array of bytes with a row to a page."""
    return space.array((count, PAGE), "uint8", name=name, page_size=PAGE)


def resident(array):
    return [row for row in range(len(array)) if array[row].resident_bytes]


def moved(space):
    """Return how many pages were promoted, and how many evicted."""
    stats = space.stats()
    return stats.promoted_bytes // PAGE, stats.demoted_bytes // PAGE
