import dataclasses
import functools
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.backends import CpuBackend, CudaBackend, FakeBackend, build_fake

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic GEMMs on a GPU
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # a new tensor takes far fewer page faults
os.environ["OVERSPILL_SOCKET"] = "/nonexistent/daemon.sock"  # never the machine's own daemon
if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports it

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # it would go through PyTorch's objects again and again as they are imported
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    return build_fake(tmp_path_factory.mktemp("fake") / "libcuda.so.1")


@pytest.fixture(scope="session")
def old_fake_driver(tmp_path_factory):
    """One from before CUDA 12.5."""
    return build_fake(tmp_path_factory.mktemp("old") / "libcuda.so.1", "-DOLD_DRIVER")


@pytest.fixture(scope="session")
def cuda_h():
    packaged = (Path(entry, "nvidia/cu13/include/cuda.h") for entry in sys.path)
    for header in (*packaged, Path("/usr/local/cuda/include/cuda.h")):
        if header.exists():
            return header
    pytest.skip("needs cuda.h, from nvidia-cuda-runtime or the CUDA toolkit")


@pytest.fixture
def fake(fake_driver):
    backend = FakeBackend(fake_driver)
    yield backend
    backend.close()


@pytest.fixture(params=["cpu", "fake", "old fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    backend = {
        "cpu": CpuBackend,
        "fake": lambda: FakeBackend(request.getfixturevalue("fake_driver")),
        "old fake": lambda: FakeBackend(request.getfixturevalue("old_fake_driver")),
        "gpu": CudaBackend,
    }[request.param]()
    yield backend
    backend.close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """For Triton kernels. One process runs them on a GPU or in the interpreter, never both."""
    if request.param == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs TRITON_INTERPRET=1")
    return request.param


@pytest.fixture(scope="session")
def _mkl_is_ready():
    """A function's first call, if on several threads, can take a less accurate kernel on one.

    https://github.com/pytorch/pytorch/issues/188792
    """
    import torch

    for name in ("cos", "erf", "exp", "log", "log2", "sin", "sqrt", "tanh"):
        for dtype in (torch.float32, torch.float64):
            getattr(torch, name)(torch.ones(1, dtype=dtype))


@pytest.fixture
def several_threads():
    """`make test` gives PyTorch one thread, and this gives its kernels worker threads again."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(max(2, before))
    yield
    torch.set_num_threads(before)


@pytest.fixture
def collects_quickly():
    """Collecting looks only at what the test made. Garbage, once frozen, would stay for good."""
    for name in ("last_exc", "last_traceback", "last_value"):  # these hold a failed test's models
        vars(sys).pop(name, None)
    gc.collect()
    gc.freeze()


@pytest.fixture
def _steady_disk(monkeypatch):
    """Placement follows the measured link, and a disk as fast as RAM makes no move worthwhile."""
    from overspill.torch.backends import CpuBackend

    measure = CpuBackend.machine  # the statistics still need the probe

    def machine(target, space):
        return dataclasses.replace(measure(target, space), link_bytes_per_second=2e9)

    monkeypatch.setattr(CpuBackend, "machine", machine)


@pytest.fixture
def isolated(_mkl_is_ready, _steady_disk, collects_quickly):
    """One test's models must not count in the next one's statistics."""
    import torch

    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True


@pytest.fixture
def replays(monkeypatch, caplog, isolated):
    """The number of rows of each replay that was no check. Tracing starts at the first token."""
    from overspill.generation import decoder
    from overspill.generation.steps.replay import Replay

    rows, run = [], Replay.run

    def counted(self, inputs):
        logits = run(self, inputs)
        if isinstance(inputs[0], list):
            rows.append(len(inputs))
        return logits

    monkeypatch.setattr(Replay, "run", counted)
    monkeypatch.setattr(decoder, "PLAIN_STEPS", 0)
    caplog.set_level("INFO", "overspill.generation")
    return rows


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report what was frozen as leaked


@pytest.fixture
def late_copies(monkeypatch):
    """The CPU copies at once. Here it does so as late as a GPU might, and leaves NaNs till then."""
    import torch

    from overspill.torch import copy_streams

    def copy(self, pairs, stream, real=copy_streams.CopyStream.copy):
        if self.device.type == "cuda":
            return real(self, pairs, stream)
        for destination, _ in pairs:
            destination.fill_(torch.nan if destination.is_floating_point() else 255)

        @torch.no_grad()
        def wait():
            for destination, source in pairs:
                destination.copy_(source)

        return copy_streams.PendingCopy(wait)

    monkeypatch.setattr(copy_streams.CopyStream, "copy", copy)
