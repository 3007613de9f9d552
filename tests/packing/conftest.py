import gc

import pytest
from stand_ins import stand_in

from overspill.policy.cost import Machine
from overspill.torch import targets


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def packing_device(request, monkeypatch, isolated):
    if request.param == "fake":
        _use_the_fake(request.getfixturevalue("fake"), monkeypatch)
    yield "cpu" if request.param == "fake" else "cuda"
    gc.collect()


def _use_the_fake(fake, monkeypatch):
    class FakeGpu(targets.Cpu):
        can_pack = pins = True

        def open(self, budget, host_limit):
            return fake.open(budget, host_limit)

        def machine(self, space):
            return Machine.gpu(10e9)

    monkeypatch.setattr(targets, "Cpu", FakeGpu)
    stand_in(monkeypatch.setattr, lambda: fake.call("cuCtxSynchronize"))
