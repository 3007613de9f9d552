"""These test doubles let a whole model be captured and replayed on the fake driver.

Its kernels are host functions on a stream, which the fake runs as late as it may.
"""

import ctypes
from contextlib import contextmanager
from ctypes import byref, c_int, c_ulonglong, c_void_p

import numpy as np
import torch

from overspill.memory.pipeline import Pipeline
from overspill.torch import backends
from overspill.torch.packing import codec

_HostFunction = ctypes.CFUNCTYPE(None, c_void_p)
_ACQUIRE = Pipeline.acquire


def _array(address, nbytes, dtype):
    return np.frombuffer((ctypes.c_ubyte * nbytes).from_address(address), dtype)


class FakeGraphs:
    """`linear`, `capture` and `synchronize` stand for PyTorch's."""

    def __init__(self, fake, patch):
        self._fake, self._stream, self._kept = fake, c_void_p(fake.new_stream()), []
        self._redirected = {}
        self._library = torch.library.Library("overspill_graph_test", "FRAGMENT")
        if not hasattr(torch.ops.overspill_graph_test, "linear"):
            self._library.define("linear(Tensor x, Tensor w) -> Tensor")
        self._library.impl("linear", self._linear, "CPU")
        self.linear = torch.ops.overspill_graph_test.linear
        patch(Pipeline, "acquire", _ACQUIRE)
        patch(codec, "unpack", self._unpack)
        patch(codec, "redirect", self._redirect)
        patch(codec, "check", lambda device: None)
        patch(backends.CpuBackend, "stream", staticmethod(lambda: self._stream.value))
        patch(backends.CpuBackend, "is_capturing", staticmethod(self._is_capturing))
        patch(torch.cuda, "CUDAGraph", self._graph_class())

    def close(self):
        self.synchronize()
        self._library._destroy()

    def synchronize(self):
        self._fake.call("cuCtxSynchronize")

    @contextmanager
    def capture(self, graph):
        self.synchronize()
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    def _is_capturing(self):
        self._fake.call("cuStreamIsCapturing", self._stream, byref(status := c_int()))
        return bool(status.value)

    def _launch(self, kernel):
        self._kept.append(function := _HostFunction(lambda _: kernel()))
        self._fake.call("cuLaunchHostFunc", self._stream, function, None)

    def _linear(self, x, w):
        """This is no GEMM, but each of the weight's values shows in the result."""
        values, result = _array(w.data_ptr(), w.nbytes, np.uint16), torch.empty_like(x)
        source, target = x.view(torch.int16).numpy(), result.view(torch.int16).numpy()

        def kernel():
            sums = values.reshape(-1, x.shape[-1]).sum(0, dtype=np.uint16) >> 8
            target[:] = (source + sums.astype(np.int16)) & 0xFF | 0x3F00

        self._launch(kernel)
        return result

    def _unpack(self, packed, form, raw, raw_bytes, device, stream):
        """The test double of `pack` keeps the high bytes. A redirected copy starts with a mark."""

        def kernel():
            high_bytes, target = (
                _array(packed, raw_bytes // 2, np.uint8),
                _array(raw, raw_bytes, np.uint16),
            )
            if origin := self._redirected.get(high_bytes[:16].tobytes()):
                target[:] = _array(origin, raw_bytes, np.uint16)
            else:
                np.left_shift(high_bytes, 8, out=target, dtype=np.uint16)

        self._launch(kernel)

    def _redirect(self, packed, form, raw, raw_bytes):
        packed.numpy()[:16] = np.frombuffer(mark := b"redirect" + raw.to_bytes(8), np.uint8)
        self._redirected[mark] = raw

    def _graph_class(self):
        fake, stream = self._fake, self._stream

        class Graph:
            def capture_begin(self):
                fake.call("cuStreamBeginCapture_v2", stream, 0)

            def capture_end(self):
                self.graph, self.executable = c_void_p(), c_void_p()
                fake.call("cuStreamEndCapture", stream, byref(self.graph))
                flags = c_ulonglong(0)
                fake.call("cuGraphInstantiateWithFlags", byref(self.executable), self.graph, flags)

            def replay(self):
                fake.call("cuGraphLaunch", self.executable, stream)

            def raw_cuda_graph_exec(self):
                return self.executable.value

            def reset(self):
                fake.call("cuGraphDestroy", self.graph)

        return Graph
