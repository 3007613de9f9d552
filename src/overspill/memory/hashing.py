"""This module hashes pages where they are, because user space sees no dirty bits on a GPU."""

import ctypes
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from overspill.memory.gpu import Gpu
from overspill.memory.native import HashKernel, core

PAGE = 256 << 10
ALIGNMENT = 16  # The GPU kernel needs a page to start at a multiple of this.
SEED_BYTES, DIGEST_WORDS = 32, 4

Spans = NDArray[np.uint64]  # It has a row for each page, with its address and its size.
Digests = NDArray[np.uint64]

_KEY_BYTES = PAGE + 32
_THREADS_PER_PAGE, _PAGES_PER_LAUNCH = 256, 1 << 16
_PAGES_PER_THREAD, _MAX_THREADS = 32, 16


def page_count(nbytes: int) -> int:
    return -(-nbytes // PAGE)


def spans_of(ranges: Sequence[tuple[int, int]]) -> Spans:
    """Return the pages of each range, which is an address and a size, one range after another."""
    addresses, sizes = np.array(ranges, np.int64).reshape(-1, 2).T
    counts = -(-sizes // PAGE)
    ends = counts.cumsum()
    spans = np.empty((counts.sum(), 2), np.uint64)
    spans[:, 0] = (addresses - PAGE * (ends - counts)).repeat(counts) + PAGE * np.arange(len(spans))
    spans[:, 1] = PAGE
    is_ragged = sizes % PAGE > 0
    spans[ends[is_ragged] - 1, 1] = sizes[is_ragged] % PAGE
    return spans


def differing(ours: Digests, theirs: Digests) -> NDArray[np.bool_]:
    """Return which rows differ. Reading four flags as one word is ten times faster than `any`."""
    return np.not_equal(ours, theirs, order="C").view(np.uint32)[:, 0].astype(bool)


class Hasher:
    """A Hasher has one key. Unequal pages of one size collide under at most one key in 2^128."""

    def __init__(self, seed: bytes | None = None) -> None:
        self.seed = seed or os.urandom(SEED_BYTES)
        self._key = np.frombuffer(hashlib.shake_128(self.seed).digest(_KEY_BYTES), np.uint32)
        self._kernels: dict[int, GpuPageHasher] = {}

    def digests(self, spans: Spans, gpu: Gpu | None = None) -> Digests:
        """Hash the pages. On a GPU, whatever writes to them must have finished."""
        digests = np.zeros((len(spans), DIGEST_WORDS), np.uint64)
        step = _PAGES_PER_THREAD if gpu is None else _PAGES_PER_LAUNCH
        parts = [(spans[n : n + step], digests[n : n + step]) for n in range(0, len(spans), step)]
        if gpu is None and len(parts) > 1:
            with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as threads:
                list(threads.map(lambda part: self._on_cpu(*part), parts))
        else:
            for part in parts:
                (self._on_cpu if gpu is None else self.kernel(gpu).run)(*part)
        return digests

    def kernel(self, gpu: Gpu) -> "GpuPageHasher":
        if gpu.ordinal not in self._kernels:
            self._kernels[gpu.ordinal] = GpuPageHasher(Gpu(gpu.driver, gpu.ordinal), self._key)
        return self._kernels[gpu.ordinal]

    def close(self) -> None:
        while self._kernels:
            self._kernels.popitem()[1].gpu.close()

    def _on_cpu(self, spans: Spans, digests: Digests) -> None:
        core().ovs_hash(self._key.ctypes.data, spans.ctypes.data, len(spans), digests.ctypes.data)


class GpuPageHasher:
    """This is the hashing kernel, loaded on one GPU with its key and its scratch memory."""

    def __init__(self, gpu: Gpu, key: NDArray[np.uint32]) -> None:
        self.gpu, function = gpu, c_uint64()
        text = Path(__file__).with_name("hash.ptx").read_bytes()
        module = gpu.own("cuModuleLoadData", "cuModuleUnload", text)
        gpu.call("cuModuleGetFunction", byref(function), module, b"overspill_hash")
        sizes = (key.nbytes, 16 * _PAGES_PER_LAUNCH, 8 * DIGEST_WORDS * _PAGES_PER_LAUNCH)
        self.parts = HashKernel(function.value, *map(gpu.allocate, sizes))
        gpu.copy(self.parts.key, key.ctypes.data, key.nbytes, 0)
        gpu.finish(0)

    def queue(self, spans: int, count: int, digests: int, stream: int) -> None:
        """Queue the hashing of `count` pages. A kernel must be able to reach both addresses."""
        arguments = [c_uint64(each) for each in (self.parts.key, spans, digests)]
        parameters = (c_void_p * 3)(*map(ctypes.addressof, arguments))
        shape = (count, 1, 1, _THREADS_PER_PAGE, 1, 1)
        self.gpu.call("cuMemsetD8Async", digests, 0, 8 * DIGEST_WORDS * count, stream)
        self.gpu.call("cuLaunchKernel", self.parts.function, *shape, 0, stream, parameters, 0)

    def run(self, spans: Spans, digests: Digests) -> None:
        gpu, parts = self.gpu, self.parts
        gpu.copy(parts.spans, spans.ctypes.data, spans.nbytes, 0)
        self.queue(parts.spans, len(spans), parts.digests, 0)
        gpu.copy(digests.ctypes.data, parts.digests, digests.nbytes, 0)
        gpu.finish(0)
