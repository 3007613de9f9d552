"""A view of a weight stays one, though `offload` and `release` move the weight."""

import functools
import gc

import pytest
import torch
import zoo
from zoo import assert_same

import overspill


def on(device):
    model, inputs = zoo.mlp(layers=4)
    return model.to(device), inputs["input"].to(device)


def test_pytorchs_views_move_with_their_weights_even_after_gc_freeze(device):
    model, x = on(device)
    state, row = model.state_dict(), model[2].weight.data[5]
    with_a_graph = model(x)
    gc.freeze()
    for move in (
        functools.partial(overspill.offload, budget="6MiB", device=device),
        overspill.release,
    ):
        move(model)
        state["0.weight"].mul_(2)
        model[2].weight.data += 1
        assert_same(model.state_dict(), state)
        assert_same(row, model[2].weight[5])
    assert with_a_graph.requires_grad
    assert zoo.nothing_is_offloaded()


def as_numpy(tensor):
    return pytest.importorskip("cupy").asarray(tensor) if tensor.is_cuda else tensor.numpy()


@pytest.mark.parametrize("export", [torch.from_dlpack, as_numpy])
def test_a_weight_that_another_library_views_stays_where_it_is(device, export):
    model, _ = on(device)
    view = export(model[2].weight.detach())
    with pytest.warns(overspill.OverspillWarning, match=r"'2.weight' will stay .* \(4 MiB\)"):
        overspill.offload(model, "6MiB", device=device)
    assert overspill.stats(model).slow_bytes > 0
    view[...] = 3
    assert model[2].weight.eq(3).all()

    view = export(model[4].weight.detach())
    with pytest.warns(overspill.OverspillWarning, match="4 MiB of weights stay paged.*'4.weight'"):
        overspill.release(model)
    view[...] = 5
    assert model[4].weight.eq(5).all()
    del view
    overspill.release(model)
    assert zoo.nothing_is_offloaded()
