"""Placement, limits, refusals and undoing, through the public functions."""

import copy
import shutil
import weakref

import pytest
import torch
from torch import nn

import overspill
from overspill._base.ram import Ram
from overspill.torch import backends, compat
from overspill.torch.loading import settings
from overspill.torch.loading.loader import Loader
from overspill.torch.weights.registry import weights_of
from tests.support import zoo
from tests.support.zoo import MIB, assert_same, assert_same_calls, nothing_is_offloaded, pair


def spilled_names(model):
    return {weight.name for weight in weights_of(model) if weight.extent.buffer.slow_bytes}


def overrides_gemms(device):
    table = torch._C._dispatch_dump("aten::mm").splitlines()
    return any(row.startswith(f"{device.upper()} (inactive)") for row in table)


def test_a_model_that_fits_is_not_watched(device):
    model, inputs = zoo.mlp()
    plain = copy.deepcopy(model).to(device)
    overspill.offload(model, device=device)
    assert_same_calls(plain, model, {"input": inputs["input"].to(device)})
    stats = overspill.stats(model)
    assert (stats.slow_bytes, stats.slot_bytes, stats.link_bytes_per_second) == (0, 0, None)
    assert not overrides_gemms(device)


def test_the_steady_state_fetches_each_spilled_byte_once(device):
    plain, paged, inputs = pair(lambda: zoo.mlp(layers=16), device, budget=32 * MIB)
    assert_same_calls(plain, paged, inputs)
    before = overspill.stats(paged)
    assert_same_calls(plain, paged, inputs, calls=80)
    after = overspill.stats(paged)
    assert after.staged_bytes - before.staged_bytes == 80 * after.slow_bytes
    assert after.promoted_bytes == after.demoted_bytes == 0
    assert after.fast_bytes + after.slow_bytes - after.slot_bytes == 66 * MIB
    assert 0 < after.link_use <= 1
    assert after.stall_seconds > 0


def test_the_planner_learns_what_is_used(device):
    """Nothing tells it that the first layers are dead, or that the table is only looked up."""

    class Partly(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(4096, 1024))
            self.unused, self.used = zoo.mlp()[0], zoo.mlp(layers=4)[0]

        def forward(self, rows):
            return self.used(nn.functional.embedding(rows, self.table))

    plain, paged, inputs = pair(lambda: (Partly(), {"rows": torch.arange(3)}), device, 20 * MIB)
    assert any(name.startswith("used") for name in spilled_names(paged))
    assert_same_calls(plain, paged, inputs)
    assert not any(name.startswith("used") for name in spilled_names(paged))
    assert "table" in spilled_names(paged)
    assert overspill.stats(paged).promoted_bytes > 0


def test_the_first_plan_is_logged_with_its_reason(device, caplog):
    with caplog.at_level("INFO", "overspill"):
        _, paged, _ = pair(zoo.mlp, device, budget=16 * MIB)
    spilled = overspill.stats(paged).slow_bytes // MIB
    assert f"Of 34 MiB of weights, {spilled} MiB spill, since the budget is 16 MiB" in caplog.text


def test_keep(device):
    plain, paged, inputs = pair(zoo.mlp, device, budget=16 * MIB, keep=["2", "12.w*"])
    assert_same_calls(plain, paged, inputs)
    assert not spilled_names(paged) & {"2.weight", "12.weight"}
    assert len(spilled_names(paged)) >= 5


@pytest.mark.parametrize("origin", ["cpu", "device"])
def test_release_undoes_it_all(device, origin):
    model, inputs = zoo.decoder(tie_word_embeddings=True)
    model.to(origin := "cpu" if origin == "cpu" else device).eval()
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    overspill.offload(model, zoo.BUDGET, device=device)(inputs["input_ids"].to(device))
    assert overrides_gemms(device)
    assert overspill.release(model) is model
    assert overspill.stats().budget_bytes == 0
    assert not overrides_gemms(device)
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert_same(model.state_dict(), plain.state_dict())
    assert_same(*(m(inputs["input_ids"].to(origin)).logits for m in (model, plain)))
    assert overspill.release(model) is model


def test_offloading_again_applies_the_new_budget(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    assert_same_calls(plain, paged, inputs)
    overspill.offload(paged, 20 * MIB, device=device)
    assert overspill.stats().budget_bytes == 20 * MIB
    assert_same_calls(plain, paged, inputs)
    assert overspill.release(paged)[0].weight.device.type == "cpu"


def test_memory_lives_as_long_as_any_view_of_it(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    assert_same_calls(plain, paged, inputs)
    view = paged[6].weight.detach()[1:]
    del paged
    stats = overspill.stats()
    assert stats.fast_bytes + stats.slow_bytes - stats.slot_bytes == 4 * MIB
    assert_same(view, plain[6].weight[1:])
    del view
    assert nothing_is_offloaded()
    assert not overrides_gemms(device)


def test_an_interruption_leaves_the_model_as_it_was(device, monkeypatch):
    model, inputs = zoo.mlp()
    expected, load, count = model(**inputs), Loader.load, iter(range(100))

    def interrupted(self, storage):
        if next(count) == 11:
            raise KeyboardInterrupt
        load(self, storage)

    monkeypatch.setattr(Loader, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        overspill.offload(model, zoo.BUDGET, device=device)
    assert nothing_is_offloaded()
    assert_same(model(**inputs), expected)


def test_an_interrupted_second_offload_leaves_every_weight_paged(device, monkeypatch):
    plain, paged, inputs = pair(zoo.mlp, device)
    countdown = iter(range(9, -1, -1))
    monkeypatch.setattr(Loader, "_copied", lambda *_: 1 / next(countdown))
    with pytest.raises(ZeroDivisionError):
        overspill.offload(paged, 16 * MIB, device=device)
    assert len(weights_of(paged)) == 16
    assert_same_calls(plain, paged, inputs)


def test_a_buffer_that_is_a_view_gives_up_its_old_memory(device):
    model = nn.Module()
    model.register_buffer("table", view := torch.randn(2048, 1024).t())
    old, expected = weakref.ref(view.untyped_storage()), view.clone().to(device)
    overspill.offload(model, 4 * MIB, device=device)
    assert (old(), model.table is view) == (None, True)
    assert_same(model.table, expected)


@pytest.mark.parametrize("how", ["attribute", "sparse"])
def test_what_is_not_paged_is_reported(how):
    model = nn.Linear(4, 4)
    if how == "sparse":
        model.register_buffer("extra", torch.eye(1024).to_sparse())
    else:
        model.extra = torch.eye(1024)
    with pytest.warns(overspill.OverspillWarning, match="'extra' will stay in ordinary memory"):
        overspill.offload(model, device="cpu")


def assert_refused(error, message, model=None, **options):
    model = zoo.mlp()[0] if model is None else model
    before = [(weight.data_ptr(), weight.device) for weight in model.parameters()]
    with pytest.raises(error, match=message):
        overspill.offload(model, **{"budget": zoo.BUDGET, "device": "cpu", **options})
    assert [(weight.data_ptr(), weight.device) for weight in model.parameters()] == before
    assert nothing_is_offloaded()


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (overspill.ArgumentError, "ambiguous", {"budget": "1,5GB"}),
        (overspill.ArgumentError, "host limit 'lots' is not a size", {"host_limit": "lots"}),
        (overspill.BudgetError, "8 bytes is too small.*at least 2MiB", {"budget": 8}),
        (overspill.BudgetError, "keep= holds 34 MiB.*at least 34MiB", {"keep": "*"}),
        (overspill.ArgumentError, "no such weight.*'2.weight'", {"keep": "2.wieght"}),
        (overspill.ArgumentError, "takes names", {"keep": [nn.Linear(1, 1)]}),
        (overspill.ArgumentError, "/dev/shm.*tmpfs", {"spill_dir": "/dev/shm"}),
        (overspill.ArgumentError, "not a path", {"spill_dir": 1}),
        (overspill.ArgumentError, "not a path", {"spill_dir": "a\0"}),
        (overspill.ArgumentError, "Cannot page on the device 'mps'", {"device": "mps"}),
        (overspill.ArgumentError, "Cannot page on the device 'gpu'", {"device": "gpu"}),
        (overspill.ArgumentError, "There is no cuda:99", {"device": 99}),
    ],
)
def test_bad_arguments(error, message, options):
    assert_refused(error, message, **options)


def test_what_is_not_a_model_with_data():
    assert_refused(overspill.ArgumentError, "meta device.*overspill.load", zoo.mlp()[0].to("meta"))
    with pytest.raises(overspill.ArgumentError, match="lazy"):
        overspill.offload(nn.LazyLinear(3))
    with pytest.raises(overspill.ArgumentError, match=r"not a str.*overspill\.load"):
        overspill.offload("gpt2")


def test_a_model_without_weights(device):
    assert overspill.offload(nn.ReLU(), "1MiB", device=device)(torch.ones(1, device=device)) == 1
    assert nothing_is_offloaded()


def test_too_little_disk(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=33 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_refused(overspill.NoRoomError, "spill file needs 34 MiB.*33 MiB free")


def test_too_little_ram_in_a_container(device, monkeypatch):
    for module in (settings, backends):
        monkeypatch.setattr(module, "read_ram", lambda: Ram(64 * MIB, 4 * MIB, True))
    model = zoo.mlp()[0]
    for weight in model.parameters():  # as a mapped checkpoint, which frees nothing
        weight.data = torch.from_numpy(weight.data.numpy().copy())
    assert_refused(overspill.NoRoomError, "container's memory limit", model, device=device)


@pytest.mark.gpu
def test_too_low_a_host_limit():
    message = "host limit is 8 MiB. Raise host_limit.* to 22MiB"
    assert_refused(overspill.NoRoomError, message, device="cuda", host_limit="8MiB")
    assert_same_calls(*pair(zoo.mlp, "cuda", host_limit="22MiB"))


@pytest.mark.gpu
def test_the_budget_bounds_what_the_gpu_gives_up():
    torch.cuda.empty_cache()  # or the model would lie in larger blocks that earlier tests freed
    model = zoo.mlp(layers=16, width=4096)[0].cuda()
    overspill.release(overspill.offload(zoo.mlp()[0], zoo.BUDGET))  # loads the kernels it needs
    torch.cuda.empty_cache()
    free_without_the_model = torch.cuda.mem_get_info()[0] + 16 * 64 * MIB
    overspill.offload(model, "256MiB")
    assert 240 * MIB <= free_without_the_model - torch.cuda.mem_get_info()[0] <= 264 * MIB


@pytest.mark.gpu
def test_a_changed_private_call_means_zero_copy_reads(monkeypatch):
    monkeypatch.setattr(compat, "_private", object())
    with pytest.warns(overspill.OverspillWarning, match="read zero-copy"):
        plain, paged, inputs = pair(zoo.decoder, "cuda")
    assert_same_calls(plain, paged, inputs)
    assert overspill.stats(paged).staged_bytes == 0
