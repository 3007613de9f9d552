import pytest

from tests.support.daemons import Machine


@pytest.fixture
def machine_of(request, tmp_path):
    def make(kind):
        driver = request.getfixturevalue("fake_driver") if kind == "fake" else None
        machine = Machine(tmp_path, kind, driver)
        request.addfinalizer(machine.close)
        return machine

    return make


@pytest.fixture
def on_cpu(machine_of):
    return machine_of("cpu")


@pytest.fixture
def on_fake(machine_of):
    return machine_of("fake")


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def gated(request, machine_of):
    """Its tenants run behind the interposer."""
    return machine_of(request.param)


@pytest.fixture(params=["cpu", "fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request, machine_of):
    return machine_of(request.param)
