import pytest
import torch


@pytest.fixture(autouse=True)
def _deterministic(isolated, late_copies):
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
