"""A view of a weight stays one, though `offload` and `release` move the weight."""

import contextlib
import functools
import gc
import types

import pytest
import torch

import overspill
from overspill.torch.live_objects import live_objects
from tests.support import zoo
from tests.support.zoo import assert_same


@pytest.fixture(autouse=True)
def _unfrozen(_isolated):
    """Finding frozen objects takes seconds, so only the test of that has any."""
    gc.unfreeze()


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


@pytest.mark.parametrize(
    "export", [torch.from_dlpack, pytest.param(as_numpy, marks=pytest.mark.slow)]
)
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


def from_numpy(layer):
    array = layer.weight.detach().numpy().copy()
    layer.weight.data = torch.from_numpy(array)
    arrays = {"weight": (array,)}  # the collector does not track these
    return lambda: arrays["weight"][0].fill(0)


def by_dlpack_of_itself(layer):
    return torch.from_dlpack(layer.weight.requires_grad_(False)).zero_


def by_cupy_of_itself(layer):
    view = pytest.importorskip("cupy").asarray(layer.weight.requires_grad_(False))
    return lambda: view.fill(0)


def by_storage(layer):
    storage = layer.weight.untyped_storage()
    return lambda: storage.fill_(0)


@pytest.mark.parametrize(
    ("where", "share"),
    [
        *(("cpu", share) for share in (from_numpy, by_dlpack_of_itself, by_storage)),
        *(
            pytest.param("cuda", share, marks=pytest.mark.gpu)
            for share in (by_dlpack_of_itself, by_cupy_of_itself, by_storage)
        ),
    ],
)
def test_other_ways_to_share_a_weights_memory(where, share):
    model, _ = on(where)
    zero = share(model[2])
    with pytest.warns(overspill.OverspillWarning, match="'2.weight' will stay"):
        overspill.offload(model, "6MiB", device=where)
    zero()
    assert not model[2].weight.any()


@pytest.mark.slow
def test_what_autograd_or_an_object_of_yours_holds_does_not_keep_a_weight_in_place(device):
    model, x = on(device)
    model.append(torch.nn.BatchNorm1d(1024, device=device)).requires_grad_(False)
    holder = types.SimpleNamespace(view=model[0].weight.data, other=torch.nn.LazyLinear(1))
    for move in (functools.partial(overspill.offload, device=device), overspill.release):
        loss = model(x.requires_grad_()).sum()
        move(model)
        model[0].weight += 1
        assert_same(holder.view, model[0].weight)
    del loss
    assert zoo.nothing_is_offloaded()


def test_listing_the_heap_holds_no_tuple_that_is_being_built():
    with contextlib.ExitStack() as stack:
        built = tuple(stack.enter_context(live_objects()) if n == 1 else n for n in range(30))
    assert len(built) == 30
