"""Every global change to PyTorch and transformers is undone when the last model goes."""

import gc
import subprocess
import sys
from contextlib import ExitStack
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.optim import optimizer as optimizer_module
from transformers import cache_utils

import overspill
from overspill.torch.patches import override_kernels
from tests.support.training_loops import llama, next_token_loss, stack, train
from tests.support.zoo import MIB, assert_same

CACHE_OWNERS = {"DynamicCache", "DynamicLayer", "ForkingPickler"}


def global_state():
    """Return all that Overspill may change, by its owner's name and its own."""
    owners = (
        *(torch.Tensor, torch.nn.Parameter, torch.nn.Module, torch.cuda.CUDAGraph),
        *(torch.UntypedStorage, torch.TypedStorage, torch._C._autograd),
        *(torch.optim.Optimizer, torch.optim.AdamW),
        *(cache_utils.Cache, cache_utils.DynamicCache, cache_utils.DynamicLayer),
    )
    tables = {owner.__name__: vars(owner) for owner in owners}
    for module in (optimizer_module, torch.nn.modules.module):
        hooks = {n: t for n, t in vars(module).items() if n.startswith("_global_") and "hooks" in n}
        tables |= hooks
    tables["ForkingPickler"] = ForkingPickler._extra_reducers
    tables["step"] = dict(enumerate(c.cell_contents for c in torch.optim.AdamW.step.__closure__))
    tables["kernels"] = {op: torch._C._dispatch_dump(f"aten::{op}") for op in ("mm", "addmm")}
    return {(owner, name): each for owner, table in tables.items() for name, each in table.items()}


def changed_since(before):
    gc.collect()
    now = global_state()
    return {key[0] for key in now | before if now.get(key, ...) != before.get(key, ...)}


def train_and_generate(model):
    optimizer = torch.optim.AdamW(model.parameters())
    train(model.train(), lambda each: next_token_loss(each, 16), optimizer, steps=2)
    with torch.no_grad():
        prompt = torch.ones(5, 52, dtype=torch.long)
        output = model.eval().generate(prompt, max_new_tokens=2, return_dict_in_generate=True)
    return optimizer, output.past_key_values


def results(optimizer, cache):
    layers = [(each.keys.view(-1), each.values.view(-1)) for each in cache.layers]
    return layers, optimizer.state_dict()["state"]


def check_in_this_process():
    def build():
        torch.manual_seed(0)
        return llama(head_dim=512, pad_token_id=0)

    expected = results(*train_and_generate(build()))  # PyTorch patches some things itself
    before = global_state()
    for is_released in (True, False):
        model = overspill.offload(build(), 8 * MIB, device="cpu")
        optimizer, cache = train_and_generate(model)
        assert changed_since(before) > CACHE_OWNERS | {"Tensor", "Optimizer", "step", "kernels"}
        if is_released:
            overspill.release(model)
            assert changed_since(before) == CACHE_OWNERS
        del model
        assert_same(results(optimizer, cache), expected)
        del cache
        if not is_released:  # its parameters are the dead model's weights
            del optimizer
        assert changed_since(before) == set()


def test_nothing_is_left_changed():
    code = f"from {__name__} import check_in_this_process as check; check()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_last_model_may_die_inside_another_optimizers_step():
    models, plain = [overspill.offload(stack(1), 4 * MIB, device="cpu")], stack(1)
    register = optimizer_module.register_optimizer_step_pre_hook
    with register(lambda *_: models.clear()), register(lambda *_: None):
        train(plain, steps=1)
    assert not models


@pytest.mark.parametrize("first_to_go", [0, 1])
def test_overrides_of_one_kernel_may_be_undone_in_any_order(first_to_go):
    before, stacks = torch._C._dispatch_dump("aten::frac"), [ExitStack(), ExitStack()]
    for stack_ in stacks:
        override_kernels(["frac"], lambda _, frac: lambda *args: frac(*args), "CPU", stack_)
    for index in (first_to_go, 1 - first_to_go):
        stacks[index].close()
        assert torch.tensor(2.5).frac() == 0.5
    assert torch._C._dispatch_dump("aten::frac") == before
