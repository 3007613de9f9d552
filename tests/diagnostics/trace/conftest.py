import pytest

from tests.support.running import Runner


@pytest.fixture
def here(tmp_path):
    return Runner(tmp_path)


@pytest.fixture
def on_fake(tmp_path, fake_driver):
    return Runner(tmp_path, fake_driver)


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_cuda(request, tmp_path):
    return request.getfixturevalue("on_fake") if request.param == "fake" else Runner(tmp_path)
