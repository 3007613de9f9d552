import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import overspill
from overspill import ArgumentError
from overspill.memory.hashing import PAGE
from overspill.torch import compat
from tests.support.state_jobs import Generation, Training

pytestmark = pytest.mark.usefixtures("isolated")


def goes_on_alike(job, other, folder, before=3, after=3):
    for _ in range(before):
        job.step()
    overspill.checkpoint(folder, job.state())
    expected = [job.step() for _ in range(after)]
    other = other()
    other.take(overspill.restore(folder, other.state()))
    restored = overspill.stats(other.model)
    assert [other.step() for _ in range(after)] == expected
    return restored


@pytest.mark.parametrize(("first", "second"), [("12MiB", None), (None, "16MiB")])
def test_training_goes_on_to_the_same_losses_under_another_budget(device, tmp_path, first, second):
    job = Training(device, 0, first)
    stats = goes_on_alike(job, lambda: Training(device, 1, second), tmp_path)
    assert stats.optimizer_bytes >= (16 << 20 if second else 0)
    assert stats.peak_fast_bytes <= 16 << 20


@pytest.mark.parametrize("config", [{}, {"sliding_window": 150}])
def test_a_generation_goes_on_to_the_same_tokens_with_its_cache_paged(device, tmp_path, config):
    job = Generation(device, 0, "8MiB", 200, **config)
    stats = goes_on_alike(job, lambda: Generation(device, 1, "6MiB", **config), tmp_path)
    assert stats.cache_bytes > 8 << 20


def test_a_cache_that_grew_is_only_appended_to(device, tmp_path):
    job = Generation(device, 0, prompt=100)
    job.step()
    overspill.checkpoint(tmp_path, job.state())
    job.step()
    assert overspill.checkpoint(tmp_path, job.state()).written_bytes <= 4 * PAGE


def test_caches_of_other_kinds_go_on_alike(device, tmp_path):
    def with_cache(seed, make):
        job = Generation(device, seed)
        job.cache = make(job.model.config)
        return job

    kinds = (lambda _: transformers.DynamicCache(), lambda c: transformers.StaticCache(c, 64))
    for number, make in enumerate(kinds):
        goes_on_alike(with_cache(0, make), lambda m=make: with_cache(1, m), tmp_path / str(number))


def test_a_job_rolls_back_in_place(device, tmp_path):
    for kind in (Training, Generation):
        job = kind(device, 0)
        goes_on_alike(job, lambda job=job: job, tmp_path / kind.__name__, before=0)


def test_state_keeps_a_dtype_that_pytorch_would_cast(device, tmp_path):
    def optimizer():
        return torch.optim.SGD([nn.Parameter(torch.ones(3, device=device).bfloat16())])

    first, second = optimizer(), optimizer()
    first.state[first.param_groups[0]["params"][0]]["exact"] = exact = torch.rand(3, device=device)
    overspill.checkpoint(tmp_path, {"optimizer": first})
    overspill.restore(tmp_path, {"optimizer": second})
    torch.testing.assert_close(second.state_dict()["state"][0]["exact"], exact, rtol=0, atol=0)


def test_tensors_of_any_layout_come_back(device, tmp_path):
    whole = torch.arange(60, device=device, dtype=torch.int8)
    tensors = [whole[3:], whole.view(6, 10).T, whole[:1].expand(9), whole[:0], whole[7], whole > 5]
    generator = torch.Generator(device)
    overspill.checkpoint(tmp_path, {"tensors": tensors, "rng": generator, "dtype": torch.half})
    expected = torch.rand(2, generator=generator, device=device)
    state = overspill.restore(tmp_path, {"rng": generator})
    torch.testing.assert_close(state["tensors"], tensors, rtol=0, atol=0)
    assert torch.equal(torch.rand(2, generator=generator, device=device), expected)
    assert state["dtype"] is torch.half


def test_a_strided_tensor_comes_back_batch_by_batch(device, tmp_path, monkeypatch):
    monkeypatch.setattr("overspill.state.job.pages.BATCH_BYTES", PAGE)
    tensor = torch.randint(999, (1021, 515), dtype=torch.int16, device=device).T
    overspill.checkpoint(tmp_path, {"a": tensor})
    overspill.restore(tmp_path, {"a": (mine := torch.zeros_like(tensor))})
    assert torch.equal(mine, tensor)


def test_a_tensor_that_is_made_anew_is_of_the_same_kind(tmp_path):
    kept = [torch.ones(1, requires_grad=True), torch.Size([2])]
    kept += [nn.Parameter(torch.ones(1), requires_grad) for requires_grad in (False, True)]
    overspill.checkpoint(tmp_path, {"a": kept})
    assert repr(overspill.restore(tmp_path)["a"]) == repr(kept)


def test_a_value_that_shares_memory_with_a_model_gets_its_own(device, tmp_path):
    first, second = (nn.Linear(2, 2, device=device) for _ in range(2))
    best = nn.Linear(2, 2, device=device).state_dict()
    overspill.checkpoint(tmp_path, {"best": best, "model": first})
    restored = overspill.restore(tmp_path, {"best": second.state_dict(), "model": second})
    torch.testing.assert_close(restored["best"], best, rtol=0, atol=0)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tie", [lambda w: w, lambda w: nn.Parameter(w.detach().T)])
@pytest.mark.parametrize("as_state", [lambda m: {"m": m}, lambda m: {"a": m[0], "b": m[1]}])
def test_tied_weights_take_only_contents_that_agree(device, tmp_path, tie, as_state):
    untied, tied = (nn.Sequential(*(nn.Linear(3, 3, device=device) for _ in "ab")) for _ in "ab")
    tied[1].weight = tie(tied[0].weight)
    before = {name: tensor.clone() for name, tensor in tied.state_dict().items()}
    overspill.checkpoint(tmp_path, as_state(untied))
    with pytest.raises(ArgumentError, match=r"weight' and '.*weight' share memory here"):
        overspill.restore(tmp_path, as_state(tied))
    torch.testing.assert_close(dict(tied.state_dict()), before, rtol=0, atol=0)
    untied[1].weight = nn.Parameter(tie(untied[0].weight).detach().clone())
    overspill.checkpoint(tmp_path, as_state(untied))
    overspill.restore(tmp_path, as_state(tied))
    torch.testing.assert_close(tied.state_dict(), untied.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_the_gpus_random_state_comes_back_before_cuda_has_started(tmp_path):
    overspill.checkpoint(tmp_path, {"a": torch.rand(3, device="cuda")})
    script = f"""if True:
        import overspill, torch
        torch.manual_seed(99)
        assert not torch.cuda.is_initialized()
        overspill.restore({str(tmp_path)!r})
        assert torch.rand(3, device="cuda").tolist() == {torch.rand(3, device="cuda").tolist()}"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_optimizer_or_cache_that_was_made_otherwise_is_refused(tmp_path):
    def state(width=3, window=10):
        config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=window)
        optimizer = torch.optim.Adam([nn.Parameter(torch.ones(width))])
        return {"optimizer": optimizer, "cache": transformers.DynamicCache(config=config)}

    overspill.checkpoint(tmp_path, state())
    with pytest.raises(ArgumentError, match=r"parameter 0 has the shape \[4\], and had \[3\]"):
        overspill.restore(tmp_path, state(width=4))
    with pytest.raises(ArgumentError, match="layer 0 has sliding_window=20, and had 10"):
        overspill.restore(tmp_path, state(window=20))


def test_only_a_write_tells_the_pager_that_a_weight_changed(tmp_path):
    """Else each checkpoint would cost the packed copies, and a restore would leave them stale."""
    model = nn.Linear(4, 4)
    overspill.checkpoint(tmp_path, {"model": model})
    model.bias.data += 1
    for parameter in model.parameters():
        compat.mark_clean(parameter)
    overspill.checkpoint(tmp_path, {"model": model})
    overspill.restore(tmp_path, {"model": model}, number=1)
    assert [compat.is_clean(p) for p in model.parameters()] == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Training, Generation])
def test_it_restores_on_the_other_back_end(tmp_path, kind):
    job = kind("cuda", 0, "16MiB")
    for _ in range(3):
        job.step()
    overspill.checkpoint(tmp_path, job.state())
    for device in ("cpu", "cuda"):
        other = kind(device, 1, "16MiB")
        other.take(overspill.restore(tmp_path, other.state(), number=1))
        assert overspill.checkpoint(tmp_path, other.state()).written_bytes == 0
        other.step()


def test_an_unlike_job_is_refused_before_anything_is_loaded(tmp_path):
    def state(width=3, bias=True, kind=torch.optim.Adam, trained=2, layers=1):
        model = nn.Linear(3, width, bias)
        config = transformers.LlamaConfig(num_hidden_layers=layers)
        optimizer = kind(list(model.parameters())[:trained])
        return {
            "model": model,
            "optimizer": optimizer,
            "cache": transformers.DynamicCache(config=config),
        }

    overspill.checkpoint(tmp_path, state())
    for change, message in [
        ({"width": 4}, r"'weight' is float32 \(4, 3\), and was float32 \(3, 3\)"),
        ({"bias": False}, "'bias' is only in that one"),
        ({"kind": torch.optim.SGD}, "it is SGD, and was Adam"),
        ({"trained": 1}, r"have \[1\] parameters, and had \[2\]"),
        ({"layers": 2}, "it has 2 layers"),
    ]:
        mine = state(**change)
        before = mine["model"].weight.clone()
        with pytest.raises(ArgumentError, match=message):
            overspill.restore(tmp_path, mine)
        assert torch.equal(mine["model"].weight, before)


@pytest.mark.parametrize(
    "value", [torch.ones(2, device="meta"), torch.ones(2).to_sparse(), [nn.Linear(1, 1)]]
)
def test_what_has_no_plain_bytes_is_refused(tmp_path, value):
    with pytest.raises(ArgumentError, match="Cannot save 'a"):
        overspill.checkpoint(tmp_path, {"a": value})
