import pytest

from tests.support.running import Runner


@pytest.fixture
def run_on_fake(tmp_path, fake_driver):
    return Runner(tmp_path, fake_driver)


@pytest.fixture
def run_on_gpu(tmp_path):
    return Runner(tmp_path)


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    return request.getfixturevalue(f"run_on_{request.param}")
