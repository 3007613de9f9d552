import gc

import pytest

from overspill.policy.weights.cost import CostModel
from overspill.torch import backends
from tests.support.packing_doubles import build_cpu_allocator, use_test_doubles


@pytest.fixture(autouse=True)
def _isolated(isolated):
    pass


@pytest.fixture(scope="session")
def cpu_allocator(tmp_path_factory):
    return build_cpu_allocator(tmp_path_factory.mktemp("allocator"))


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def packing_device(request, monkeypatch, isolated):
    if request.param == "fake":
        _use_the_fake(*map(request.getfixturevalue, ("fake", "cpu_allocator")), monkeypatch)
    yield "cpu" if request.param == "fake" else "cuda"
    gc.collect()


def _use_the_fake(fake, allocate_at, monkeypatch):
    class FakeGpu(backends.CpuBackend):
        can_pack = pins = True

        def open(self, budget, host_limit):
            return fake.open(budget, host_limit)

        def bytes_over(self, address, nbytes):
            return allocate_at(address, nbytes)

        when_moved = backends.Backend.when_moved

        def machine(self, space):
            return CostModel.gpu(10e9)

    monkeypatch.setattr(backends, "CpuBackend", FakeGpu)
    use_test_doubles(monkeypatch.setattr, lambda: fake.call("cuCtxSynchronize"))
