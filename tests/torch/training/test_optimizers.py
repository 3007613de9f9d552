"""Any optimizer is found, has its state paged, and takes the same steps."""

import contextlib
import copy
import inspect
import io
import itertools
from functools import partial

import pytest
import torch
import transformers
from torch import nn, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import overspill
from overspill.memory.heap import Heap
from tests.support.training_loops import (
    BUDGET,
    assert_trains_alike,
    squared_output,
    stack,
    train,
    twins,
)
from tests.support.zoo import MIB, assert_same, nothing_is_offloaded

NEEDS = {
    optim.SGD: {"lr": 0.1, "momentum": 0.9, "nesterov": True},
    optim.Adam: {"amsgrad": True},
    optim.Muon: {"ns_steps": 1},  # its bfloat16 GEMMs are slow on many CPUs
}
EVERY = [
    pytest.param(
        partial(kind, **NEEDS.get(kind, {}), **way),
        id=f"{name} {' '.join(way)}",
        marks=[pytest.mark.slow]
        * (kind not in (optim.AdamW, optim.SGD) if way else name == "Muon"),
    )
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and kind not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)
    for way in ({}, {"foreach": True}, {"fused": True})
    if way.keys() <= inspect.signature(kind).parameters.keys()
]


def with_optimizer(make, **options):
    return lambda model: train(model, optimizer=make(model.parameters()), **options)


@pytest.mark.parametrize("make", EVERY)
def test_each_of_pytorchs(device, make):
    if make.func is optim.Adagrad and "fused" in make.keywords and device == "cuda":
        pytest.skip("PyTorch fuses Adagrad on the CPU only")
    plain, paged = twins(stack(4, bias=False), device, 4 * MIB)
    short = partial(squared_output, rows=64)
    stats = assert_trains_alike(plain, paged, with_optimizer(make, loss_of=short))
    assert stats.optimizer_bytes >= 4 * MIB or make.func is optim.Adafactor


def test_one_that_evaluates_the_loss_itself(device):
    def run(model):
        optimizer, rows = optim.LBFGS(model.parameters(), max_iter=3), torch.ones(64, 512)

        def closure():
            optimizer.zero_grad()
            (loss := (model(rows.to(device)) - 1).square().sum()).backward()
            return loss

        return [optimizer.step(closure) for _ in range(2)], model.state_dict()

    plain, paged = twins(stack(3), device, 4 * MIB)
    assert assert_trains_alike(plain.eval(), paged.eval(), run).optimizer_bytes > BUDGET


def test_sparse_gradients(device):
    def run(model):
        optimizer = optim.SparseAdam(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            model(torch.arange(step, 900, 7, device=device)).square().sum().backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_trains_alike(*twins(nn.Embedding(4096, 512, sparse=True), device, 4 * MIB), run)


def test_one_from_elsewhere_sees_all_its_parameters_at_once(device):
    class Normalized(transformers.Adafactor):
        def step(self):
            params = self.param_groups[0]["params"]
            nn.utils.clip_grad_norm_(params, 1 / len(params))
            super().step()

    make = partial(Normalized, lr=1e-3, beta1=0.9, relative_step=False)
    stats = assert_trains_alike(*twins(stack(), device), with_optimizer(make))
    assert stats.optimizer_bytes >= 6 * MIB


def test_groups_hooks_a_closure_and_parameters_of_another_model(device):
    def run(model):
        torch.manual_seed(2)
        other, calls = nn.Linear(512, 512).to(device), []
        model[3].requires_grad_(False)
        groups = [{"params": [*model[:6].parameters(), other.weight], "lr": 0.01}]
        optimizer = optim.AdamW([*groups, {"params": model[6:].parameters()}])
        optimizer.register_step_pre_hook(lambda self, *_: calls.append(len(self.param_groups)))

        def closure():
            optimizer.zero_grad()
            (loss := other(model(torch.randn(99, 512, device=device))).sum()).backward()
            return loss

        losses = [optimizer.step(closure) for _ in range(3)]
        assert (calls, len(optimizer.state)) == ([2, 2, 2], 11)
        return losses, model.state_dict(), other.weight, optimizer.state_dict()["state"]

    assert_trains_alike(*twins(stack(), device), run)


@pytest.mark.parametrize("make", [optim.AdamW, partial(optim.SGD, momentum=0.9)])
def test_hooks_closures_and_schedulers_see_the_real_one_once_in_each_step(device, make):
    def run(model):
        def hook(name, given, args, kwargs):
            assert given is args[0] is optimizer
            assert (type(args), args[1:], kwargs) == (tuple, (closure,), {})
            calls.append((name, len(given.param_groups), len(given.state)))

        def closure():
            hook("closure", optimizer, (optimizer, closure), {})
            optimizer.zero_grad()
            squared_output(model, rows=16).backward()

        torch.manual_seed(1)
        optimizer, calls = make(model.parameters()), []
        schedule = optim.lr_scheduler.StepLR(optimizer, 1)
        with contextlib.ExitStack() as hooks:
            for step in range(3):
                for where, register in enumerate(
                    (
                        register_optimizer_step_pre_hook,
                        optimizer.register_step_pre_hook,
                        optimizer.register_step_post_hook,
                        register_optimizer_step_post_hook,
                    )
                ):
                    hooks.enter_context(register(partial(hook, (step, where))))
                optimizer.step(closure)
                schedule.step()
        return calls, model.state_dict()

    plain, paged = twins(stack(), device, 4 * MIB)
    expected, got = run(plain), run(paged)
    assert got[0] == expected[0]
    assert_same(got[1], expected[1])
    assert overspill.stats(paged).returned_bytes > 12 * MIB  # it was still stepped in chunks


def test_one_that_had_state_before_the_model_was_offloaded(device):
    plain = stack().to(device)
    paged = copy.deepcopy(plain)
    optimizers = {model: optim.Adam(model.parameters()) for model in (plain, paged)}
    for model, optimizer in optimizers.items():
        train(model, optimizer=optimizer, steps=1)
    for budget in (BUDGET, 3 * BUDGET):
        overspill.offload(paged, budget, device=device)
        stats = assert_trains_alike(plain, paged, lambda m: train(m, optimizer=optimizers[m]))
        assert stats.optimizer_bytes >= 12 * MIB
    overspill.release(paged)
    assert_same(*(train(model, optimizer=optimizers[model]) for model in (paged, plain)))
    del paged, model, optimizer
    optimizers.clear()
    assert nothing_is_offloaded()


@pytest.mark.parametrize("fused", [False, True])
def test_saving_and_resuming(device, fused):
    plain, paged = twins(stack(), device)
    optimizers = [optim.AdamW(model.parameters(), fused=fused) for model in (plain, paged)]
    for model, optimizer in zip((plain, paged), optimizers, strict=True):
        train(model, optimizer=optimizer)
    torch.save((paged.state_dict(), optimizers[1].state_dict()), file := io.BytesIO())
    assert file.tell() < 19 * MIB

    weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    resumed = overspill.offload(stack(), BUDGET, device=device)
    resumed.load_state_dict(weights)
    (optimizer := optim.AdamW(resumed.parameters(), fused=fused)).load_state_dict(state)
    assert overspill.stats(resumed).optimizer_bytes == 12 * MIB
    assert_same(train(resumed, optimizer=optimizer), train(plain, optimizer=optimizers[0]))


def test_an_error_in_a_step_loses_nothing_that_was_stepped(device):
    def run(model):
        train(model, optimizer=(optimizer := optim.RMSprop(model.parameters(), foreach=False)))
        optimizer.state[model[9].weight]["square_avg"] = torch.zeros(3, device=device)
        with pytest.raises(RuntimeError, match="size"):
            optimizer.step()
        return model.state_dict(), [state["square_avg"] for state in optimizer.state.values()]

    assert_trains_alike(*twins(stack(), device), run)


def test_a_loss_scaler_skips_the_same_steps(device):
    def run(model):
        torch.manual_seed(1)
        optimizer = optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(device)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(squared_output(model) * (torch.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[model[0].weight]["step"] == 2
        return model.state_dict()

    assert_trains_alike(*twins(stack(), device), run)


def test_a_subclass_is_shown_its_real_parameters(device):
    class Scaled(optim.SGD):
        def _init_group(self, group, *lists):
            for param in group["params"]:
                param.grad *= self.scales[param]
            return super()._init_group(group, *lists)

    def make(params):
        optimizer = Scaled(params := list(params), lr=0.1, momentum=0.9)
        optimizer.scales = {param: 1 + index for index, param in enumerate(params)}
        return optimizer

    assert_trains_alike(*twins(stack(), device, 4 * MIB), with_optimizer(make))


@pytest.mark.parametrize("after", [0, 1, 2])
def test_ctrl_c_while_state_gets_its_backing_buffers_loses_none_of_it(device, monkeypatch, after):
    def interrupt(*arguments, allocate=Heap.allocate, calls=itertools.count()):  # noqa: B008
        if next(calls) == after:
            raise KeyboardInterrupt
        return allocate(*arguments)

    model = stack().to(device)
    train(model, optimizer=(optimizer := optim.Adam(model.parameters(), betas=(0.999, 0.999))))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    overspill.offload(model, BUDGET, device=device)
    monkeypatch.setattr(Heap, "allocate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    for index, state in optimizer.state_dict()["state"].items():
        ratio = state["exp_avg"].norm() / before[index]["exp_avg"].norm()
        assert 0.5 < ratio < 2  # stepped once more, or not


def test_two_that_share_a_model(device):
    def run(model):
        torch.manual_seed(1)
        optimizers = [optim.Adam(model[:9].parameters()), optim.RMSprop(model[9:].parameters())]
        for rows in (300, 300, 600):
            model.zero_grad()
            squared_output(model, rows).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model.state_dict()

    assert assert_trains_alike(*twins(stack(), device), run).optimizer_bytes == 9 * MIB
