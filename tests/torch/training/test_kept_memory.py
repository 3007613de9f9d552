"""A write through a kept view or pointer has its unpaged effect, and what stays put is reported."""

import gc
import warnings
import weakref
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

import overspill
from overspill import OverspillWarning
from overspill.torch.weights import pointers
from tests.support.training_loops import llama, next_token_loss, squared_output, stack, train, twins
from tests.support.views import WAYS, graph
from tests.support.zoo import MIB, assert_same

short = partial(squared_output, rows=128)


def assert_alike(run, device, *, spills=True):
    plain, paged = twins(stack(4), device, 2 * MIB)
    results = []
    for model in (plain, paged):
        torch.manual_seed(1)
        results.append((run(model), [param.grad for param in model.parameters()]))
    assert_same(*results)
    assert overspill.stats(paged).sent_bytes > 0 or not spills


def write_to_an_activation(keep, model):
    writes = []
    model[0].register_forward_hook(lambda _, __, output: writes.append(keep(output)))
    loss = squared_output(model, rows=512)
    writes[0]()
    loss.backward()


def write_to_a_gradient(keep, model):
    weight = model[9].weight
    weight.grad = torch.ones_like(weight)
    write = keep(weight.grad)
    short(model).backward()
    write()


@pytest.mark.parametrize("keep", WAYS)
@pytest.mark.parametrize("write", [write_to_an_activation, write_to_a_gradient])
def test_a_write_to_what_autograd_keeps(device, write, keep):
    assert_alike(partial(write, keep), device)


@pytest.mark.gpu
@pytest.mark.parametrize("write", [write_to_an_activation, write_to_a_gradient])
def test_a_write_by_a_replayed_graph(write):
    assert_alike(partial(write, graph), "cuda", spills=write is write_to_a_gradient)


def test_nothing_that_a_graph_may_hold_is_moved(device, monkeypatch):
    def capture(tensor):
        monkeypatch.setattr(pointers, "captures", pointers.captures + 1)
        storages.append(weakref.ref(tensor.untyped_storage()))

    (_, paged), storages = twins(stack(4), device, 2 * MIB), []
    paged[9].weight.grad = torch.ones_like(paged[9].weight)
    capture(paged[9].weight.grad)
    with paged[0].register_forward_hook(lambda _, __, output: capture(output)):
        loss = squared_output(paged, rows=512)
    assert storages[1]() is not None
    loss.backward()
    squared_output(paged, rows=512).backward()
    assert storages[0]() is not None
    assert overspill.stats(paged).sent_bytes > 0


@pytest.mark.parametrize("keep", WAYS)
def test_a_write_to_a_gradient_that_a_hook_kept(device, keep):
    def run(model):
        writes = []
        model[9].weight.register_post_accumulate_grad_hook(lambda p: writes.append(keep(p.grad)))
        short(model).backward()
        writes[0]()

    assert_alike(run, device)


class Keeper(torch.optim.Optimizer):
    """It takes hold of its state as it makes it, and writes through that in each step."""

    def __init__(self, params, keep):
        super().__init__(params, {"lr": 1.0})
        self.keep, self.writes = keep, []

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if not (state := self.state[param]):
                state["sum"] = torch.zeros_like(param)
                self.writes.append(self.keep(state["sum"]))
            state["sum"] += param.grad
        for write in self.writes:
            write()


@pytest.mark.parametrize("keep", WAYS)
def test_an_optimizer_that_keeps_hold_of_its_state(device, keep):
    assert_alike(lambda model: train(model, short, Keeper(model.parameters(), keep), 2), device)


def test_state_in_memory_of_another_library_stays_there(device):
    def run(model):
        optimizer, owned = Keeper([model[0].weight], None), torch.zeros(512, 512, device=device)
        optimizer.state[model[0].weight]["sum"] = torch.from_dlpack(owned)
        train(model, short, optimizer, 2)
        return owned

    assert_alike(run, device)


@pytest.mark.parametrize("rows", [2, 512], ids=["small", "large"])
@pytest.mark.parametrize("when", ["in the call", "after it"])
def test_new_data_for_a_saved_tensor(device, rows, when):
    """Autograd follows that for an input that it saved, and not for an output."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                x.sin()
            ctx.save_for_backward(x, y := x * x)
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * sum(ctx.saved_tensors)

    def replace(*_):
        while kept:
            tensor = kept.pop()
            tensor.data = tensor.data.flip(0)

    def middle(_, __, first):
        kept.extend([first, second := first.sin().exp(), third := Square.apply(second)])
        kept.extend([fourth := Square.apply(third), last := (fourth / 9).pow_(second.detach())])
        return last

    def run(model):
        model[0].register_forward_hook(middle)
        if when == "in the call":
            model[3].register_forward_hook(replace)
        loss = squared_output(model, rows)
        replace()
        loss.backward()

    kept = []
    assert_alike(run, device)


def test_a_graph_that_is_dropped_is_freed(device):
    def middle(_, __, output):
        small = output[:2].exp().clone().pow_(output[2:4].abs())
        torch._foreach_exp_(parts := [output[:2] * 1, output[:2] * 2])
        alive.extend(weakref.ref(each) for each in (output, small, *parts))

    (_, paged), alive = twins(stack(2), device), []
    paged[0].register_forward_hook(middle)
    short(paged)
    assert [each() for each in alive] == [None] * 4


def keep_activations(model):
    kept = []
    for layer in model[::3]:
        layer.register_forward_hook(lambda _, __, output: kept.append(output))
    return {}


def keep_gradients(model):
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: param.grad.data_ptr() and None)
    return {}


def keep_state(model):
    return {"optimizer": Keeper(model.parameters(), lambda state: state.data_ptr().bit_length)}


def add_weights(model):
    model.extend(stack(6).to(model[0].weight.device))
    return {}


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (keep_activations, "MiB of the saved activations"),
        (keep_gradients, "MiB of the gradients"),
        (keep_state, "6.01 MiB of the optimizer's state"),
        (add_weights, "6.01 MiB of the weights"),
    ],
)
def test_what_stays_outside_the_budget_is_reported_once(device, monkeypatch, prepare, message):
    monkeypatch.setattr("overspill.torch.auxiliary_pool.LEAST_REPORTED", 2 * MIB)
    _, paged = twins(stack(), device, 2 * MIB)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", OverspillWarning)
        train(paged, steps=2, **prepare(paged))
    assert [message in str(w.message) for w in seen if w.category is OverspillWarning] == [True]


@pytest.mark.gpu
def test_activations_that_pass_no_hook_are_reported():
    _, paged = twins(stack(), "cuda")
    with pytest.warns(OverspillWarning, match="MiB of the activations and working"):
        train(paged, lambda model: model.forward(torch.randn(8192, 512, device="cuda")).sum())


def test_training_and_generating_by_turns_leaks_nothing(device):
    def census():
        gc.collect()
        stats = overspill.stats(paged)
        kinds = Counter(map(type, gc.get_objects()))
        ours = {kind: n for kind, n in kinds.items() if "overspill" in str(kind.__module__)}
        files = len(list(Path("/dev/fd").iterdir()))
        return ours, kinds[torch.Tensor], stats.fast_bytes + stats.slow_bytes, files

    _, paged = twins(llama(head_dim=512, pad_token_id=0), device)
    optimizer, counts = torch.optim.SGD(paged.parameters(), momentum=0.9), []
    for _ in range(5):
        train(paged.train(), partial(next_token_loss, length=16), optimizer, steps=1)
        paged.eval().generate(torch.ones(5, 52, dtype=torch.long, device=device), max_new_tokens=2)
        counts.append(census())
    assert overspill.stats(paged).cache_bytes > 0
    assert counts[-1] == counts[-3]
