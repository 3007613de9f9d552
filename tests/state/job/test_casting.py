"""`restore` and `receive` cast to the model's dtype, as `load_state_dict` does."""

import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import overspill
from overspill import ArgumentError
from overspill.state.job import torch_adapters

pytestmark = pytest.mark.usefixtures("isolated")


def job(dtype, device="cpu", budget=None, width=8):
    layers = (nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))
    model = nn.Sequential(*layers).to(device, dtype)
    model = overspill.offload(model, budget, device=device) if budget else model
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def trained(state):
    weight = state["model"][0].weight
    inputs = torch.arange(4 * len(weight)).sin().view(4, -1).to(weight)
    state["model"](inputs).square().mean().backward()
    state["optimizer"].step()
    return state


def loaded(state, saved):
    for key, each in state.items():
        each.load_state_dict(copy.deepcopy(saved[key].state_dict()))
    for ours, theirs in zip(*(each["model"].parameters() for each in (state, saved)), strict=True):
        ours.grad = theirs.grad.to(ours.dtype)
    return state


def assert_same(*states):
    def tensors(state):
        gradients = [each.grad for each in state["model"].parameters()]
        return state["model"].state_dict(), state["optimizer"].state_dict()["state"], gradients

    torch.testing.assert_close(*map(tensors, states), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    ("kept", "dtype", "budget"),
    [
        (torch.float32, torch.bfloat16, None),
        (torch.float32, torch.bfloat16, "16MiB"),
        (torch.bfloat16, torch.float32, "16MiB"),
    ],
)
def test_a_job_goes_on_in_another_dtype(device, tmp_path, monkeypatch, kept, dtype, budget):
    monkeypatch.setattr(torch_adapters, "MAX_PAGED_COPY_BYTES", 0)
    overspill.checkpoint(tmp_path, saved := trained(job(kept, device)))
    expected, mine = loaded(job(dtype, device), saved), job(dtype, device, budget)
    overspill.restore(tmp_path, mine)
    assert_same(mine, expected)
    assert_same(trained(mine), trained(expected))


def test_it_is_cast_with_hooks_alone_or_with_no_record_of_the_dtypes(tmp_path, monkeypatch):
    overspill.checkpoint(tmp_path, saved := trained(job(torch.bfloat16)))
    expected, mine = loaded(job(torch.float16), saved), job(torch.float16)
    mine["model"].register_load_state_dict_pre_hook(lambda *_: None)
    for key, each in mine.items():
        overspill.restore(tmp_path, {key: each})
    assert_same(mine, expected)
    with monkeypatch.context() as patch:
        patch.setattr(torch_adapters, "_DTYPES", "(unknown)")
        overspill.checkpoint(tmp_path, saved)
    overspill.restore(tmp_path, mine := job(torch.float16))
    assert_same(mine, expected)


def test_receive_casts(tmp_path):
    address = f"{tmp_path.parent}/cast{threading.get_native_id()}.sock"
    saved, mine = trained(job(torch.float32)), job(torch.bfloat16)
    with ThreadPoolExecutor(1) as pool, overspill.Migration(address) as migration:
        pool.submit(overspill.receive, address, mine)
        migration.stop_and_copy(saved)
    assert_same(mine, loaded(job(torch.bfloat16), saved))


def test_what_is_cast_for_an_offloaded_job_is_not_held_in_memory(device, tmp_path, monkeypatch):
    def note(*_):
        mappings = Path("/proc/self/smaps").read_text()
        found = re.findall(r" rw-s .*\nSize: +4096 kB(?s:.*?)Rss: +(\d+)", mappings)
        resident.append(found)

    monkeypatch.setattr(torch_adapters, "MAX_PAGED_COPY_BYTES", 1 << 20)
    saved, resident = job(torch.float32, device, width=1024), []
    trained(saved)["optimizer"].zero_grad()
    overspill.checkpoint(tmp_path, saved)
    mine = job(torch.bfloat16, device, "16MiB", width=1024)
    mine["optimizer"].register_load_state_dict_post_hook(note)
    overspill.restore(tmp_path, mine)
    assert resident[0].count("0") >= 6  # two weights, and two moments for each
    assert overspill.stats(mine["model"]).optimizer_bytes >= 8 << 20
    ours, theirs = (each["optimizer"].state_dict()["state"][0] for each in (mine, saved))
    assert torch.equal(ours["exp_avg"], theirs["exp_avg"].bfloat16())


@pytest.mark.parametrize("tie", [lambda w: w, lambda w: nn.Parameter(w.detach().T)])
def test_tied_weights_are_cast_only_from_contents_that_agree(tmp_path, tie):
    untied, tied = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in "ab")
    tied[1].weight = tie(tied.bfloat16()[0].weight)
    overspill.checkpoint(tmp_path, {"m": untied})
    with pytest.raises(ArgumentError, match="share memory here"):
        overspill.restore(tmp_path, {"m": tied})
    untied[1].weight = nn.Parameter(tie(untied[0].weight).detach().clone())
    overspill.checkpoint(tmp_path, {"m": untied})
    overspill.restore(tmp_path, {"m": tied})
    torch.testing.assert_close(tied.state_dict(), untied.bfloat16().state_dict(), rtol=0, atol=0)
