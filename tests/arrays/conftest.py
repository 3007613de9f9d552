import pytest

from tests.support.array_rigs import rig_on
from tests.support.backends import CpuBackend, CudaBackend, FakeBackend

_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def _collects_quickly(collects_quickly):
    pass


def _rig(kind, fake_driver):
    backend = {"cpu": CpuBackend, "fake": lambda: FakeBackend(fake_driver), "gpu": CudaBackend}
    with rig_on(backend[kind]()) as rig:
        yield rig


@pytest.fixture(params=["cpu", "fake", _GPU])
def rig(request, fake_driver):
    yield from _rig(request.param, fake_driver)


@pytest.fixture(params=["fake", _GPU])
def any_gpu(request, fake_driver):
    yield from _rig(request.param, fake_driver)


@pytest.fixture
def fake_gpu(fake_driver):
    yield from _rig("fake", fake_driver)
