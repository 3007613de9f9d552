"""This module has the fixture that runs a test of saved arrays on each back end."""

import pytest

from tests.support.array_rigs import rig_on
from tests.support.backends import CpuBackend, CudaBackend, FakeBackend


@pytest.fixture(params=["cpu", "fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def rig(request, fake_driver, collects_quickly):
    backend = {"cpu": CpuBackend, "fake": lambda: FakeBackend(fake_driver), "gpu": CudaBackend}
    with rig_on(backend[request.param]()) as rig:
        yield rig
