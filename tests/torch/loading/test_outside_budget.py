"""No weight leaves the budget in silence."""

import copy
import warnings

import pytest
import torch
from torch import nn

import overspill
from tests.support import zoo
from tests.support.zoo import MIB, assert_same, pair


class Compressed(nn.Module):
    """As in compressed-tensors, it replaces a small packed weight with a large one at first use."""

    def __init__(self):
        super().__init__()
        codes = torch.randint(16, (512, 512), dtype=torch.uint8)
        self.packed = nn.Parameter(codes, requires_grad=False)

    def forward(self, x):
        if hasattr(self, "packed"):
            self.weight = nn.Parameter((self.packed - 8.0) / 100, requires_grad=False)
            del self.packed
        return x @ self.weight


def test_weights_that_expand_at_first_use_are_reported_with_their_size(device):
    def build():
        return nn.Sequential(*(Compressed() for _ in range(24))), {"input": torch.randn(2, 512)}

    plain, paged, inputs = pair(build, device, 4 * MIB)
    with pytest.warns(overspill.OverspillWarning) as warned:
        assert_same(paged(**inputs), plain(**inputs))
    assert "24 MiB of the weights is in ordinary memory" in str(warned[-1].message)
    overspill.offload(paged, 4 * MIB, device=device)
    zoo.assert_same_calls(plain, paged, inputs)


@pytest.mark.parametrize(
    ("part", "size"),
    [
        (lambda model: model, "32"),
        (lambda model: model.state_dict(), "32"),
        (lambda model: torch.optim.SGD(model[:4].parameters()), "8"),
        (lambda model: model[2], "4"),
    ],
    ids=["model", "state_dict", "optimizer", "layer"],
)
def test_a_deep_copy_is_reported_once_with_its_size(device, monkeypatch, part, size):
    monkeypatch.setattr("overspill.torch.weights.outside_budget._copied_bytes", 0)
    _, paged, _ = pair(zoo.mlp, device)
    with pytest.warns(overspill.OverspillWarning, match=rf"putting {size}(\.0\d)? MiB") as warned:
        copy.deepcopy(part(paged))
    assert len(warned) == 1


def test_small_copies_add_up_and_a_cycle_does_no_harm():
    _, paged, _ = pair(lambda: zoo.mlp(width=512), "cpu", 4 * MIB)
    for layer in paged:
        layer.config = {}
        layer.config["itself"] = layer.config
    with pytest.warns(overspill.OverspillWarning, match="deepcopy"):
        copies = [copy.deepcopy(layer) for layer in paged]
    assert copies[0].config["itself"] is copies[0].config


def test_a_copy_for_an_average_can_join_the_budget(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    with warnings.catch_warnings(action="ignore"):
        average = torch.optim.swa_utils.AveragedModel(paged)
    overspill.offload([paged, average], zoo.BUDGET, device=device)
    average.update_parameters(paged)
    zoo.assert_same_calls(plain, average, inputs)


def test_pytorch_is_as_it_was_once_the_last_model_is_released():
    def methods():
        kinds = (torch.Tensor, nn.Parameter, torch.UntypedStorage)
        return [vars(kind).get(name) for kind in kinds for name in ("__deepcopy__", "data_ptr")]

    before = methods()
    _, paged, _ = pair(zoo.mlp, "cpu")
    assert methods() != before
    overspill.release(paged)
    assert methods() == before
