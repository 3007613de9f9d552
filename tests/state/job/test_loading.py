"""`restore` gives what `torch.load` and `load_state_dict` give."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import overspill
from overspill import ArgumentError
from overspill.state.job import torch_adapters
from overspill.torch.compat import state_dicts

pytestmark = pytest.mark.usefixtures("isolated")


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.seen = []


class Derives(Layer):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_post_hook(lambda m, _: m.seen.append(m.weight.sum().item()))


class HasExtraState(Layer):
    def __init__(self):
        super().__init__()
        self.extra = torch.rand(2)

    def get_extra_state(self):
        return {"extra": self.extra}

    def set_extra_state(self, state):
        self.seen.append([self.extra.tolist(), state["extra"].tolist()])
        self.extra = state["extra"]


class Blends(Layer):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = (state[f"{prefix}weight"] + self.weight) / 2
        super()._load_from_state_dict(state, prefix, *rest)


class ResetsFirst(Layer):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_pre_hook(lambda m, *_: nn.init.zeros_(m.weight))


class Versioned(Layer):
    def __init__(self):
        super().__init__()
        self._version = int(torch.randint(2, 99, ()))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen.append(metadata)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Resizes(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.rand(int(torch.randint(1, 99, ()))))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table = torch.empty_like(state[f"{prefix}table"])
        super()._load_from_state_dict(state, prefix, *rest)


class WritesAhead(nn.Sequential):
    def __init__(self):
        super().__init__(Layer(), Layer())
        self[0].register_load_state_dict_post_hook(self.clear)

    def clear(self, *_):
        self[1].weight.data.zero_()


def outcome(model):
    tensors = {name: each.tolist() for name, each in model.named_parameters()}
    tensors |= {name: each.tolist() for name, each in model.named_buffers()}
    return tensors, [getattr(module, "seen", None) for module in model.modules()]


@pytest.mark.parametrize("budget", [None, "16MiB"])
def test_a_models_own_loading_code_runs_as_under_pytorch(device, tmp_path, budget, monkeypatch):
    def build(kind, seed):
        torch.manual_seed(seed)
        return nn.Sequential(Layer(), kind(), nn.BatchNorm1d(4)).to(device)

    monkeypatch.setattr(torch_adapters, "MAX_PAGED_COPY_BYTES", 0 if device == "cpu" else 1 << 20)
    for kind in (Derives, HasExtraState, Blends, ResetsFirst, Versioned, Resizes, WritesAhead):
        saved, expected, mine = build(kind, 0), build(kind, 1), build(kind, 1)
        expected.load_state_dict(copy.deepcopy(saved.state_dict()))
        overspill.checkpoint(tmp_path, {"model": saved})
        mine = overspill.offload(mine, budget, device=device) if budget else mine
        overspill.restore(tmp_path, {"model": mine})
        assert outcome(mine) == outcome(expected), kind


def test_an_override_a_lazy_module_and_a_renaming_hook_take_what_was_saved(tmp_path):
    class Overrides(Layer):
        def load_state_dict(self, state):
            super().load_state_dict({name: -each for name, each in state.items()})

    def rename(_, state, *__):
        state.update({f"0.{name}": state.pop(name) for name in list(state)})

    overspill.checkpoint(tmp_path, {"model": (saved := Layer())})
    (renamed := nn.Sequential(Layer())).register_load_state_dict_pre_hook(rename)
    for model, sign in ((Overrides(), -1), (nn.LazyLinear(4), 1), (renamed, 1)):
        overspill.restore(tmp_path, {"model": model})
        assert torch.equal(next(model.parameters()), sign * saved.weight)


def test_what_a_models_own_code_does_not_take_is_refused_and_undone(tmp_path):
    overspill.checkpoint(tmp_path, {"a": torch.ones(2), "model": Layer()})
    for model, message in [
        (nn.Linear(4, 4, bias=False), "'bias' is only in that one"),
        (nn.Linear(5, 4), "size mismatch for weight"),
    ]:
        model.register_load_state_dict_pre_hook(lambda *_: None)
        before, mine = outcome(model), torch.zeros(2)
        with pytest.raises(ArgumentError, match=message):
            overspill.restore(tmp_path, {"a": mine, "model": model})
        assert (outcome(model), mine.any()) == (before, False)


def test_a_key_that_only_saving_knows_must_come_back(tmp_path):
    class Quantized(Layer):
        def __init__(self, bits):
            super().__init__()
            self.scale, self.bits = torch.rand(2), bits

        def _save_to_state_dict(self, state, prefix, keep_vars):
            super()._save_to_state_dict(state, prefix, keep_vars)
            state.update({"weight.scale": self.scale, "weight.bits": torch.tensor(self.bits)})

    overspill.checkpoint(tmp_path, {"model": (saved := Quantized(4))})
    assert torch.equal(
        overspill.restore(tmp_path, {"model": Quantized(4)})["model"].scale, saved.scale
    )
    with pytest.raises(ArgumentError, match=r"does not take 'weight\.bits'"):
        overspill.restore(tmp_path, {"model": Quantized(8)})


def test_copies_for_an_offloaded_models_hook_are_not_held_in_memory(device, tmp_path, monkeypatch):
    def note(_, state, *__):
        mappings = Path("/proc/self/smaps").read_text()
        for tensor in state.values():
            entry = re.search(
                rf"^{tensor.data_ptr():x}-\w+ rw-s(?s:.*?)Rss: +(\d+)", mappings, re.M
            )
            resident.append(entry and entry[1])

    monkeypatch.setattr(torch_adapters, "MAX_PAGED_COPY_BYTES", 1 << 20)
    (saved, mine), resident = (nn.Linear(1024, 1024, device=device) for _ in "ab"), []
    overspill.offload(mine, "16MiB", device=device).register_load_state_dict_pre_hook(note)
    overspill.checkpoint(tmp_path, {"model": saved})
    overspill.restore(tmp_path, {"model": mine})
    assert resident == ["0", "0"]
    assert torch.equal(mine.weight, saved.weight)


def test_no_writable_pointer_to_a_weight_is_taken(device, tmp_path, monkeypatch):
    saved, mine = (nn.Linear(4, 4, device=device) for _ in "ab")
    monkeypatch.setattr(torch.Tensor, "data_ptr", None)
    overspill.checkpoint(tmp_path, {"model": saved})
    overspill.restore(tmp_path, {"model": mine})
    assert torch.equal(mine.weight, saved.weight)


def test_an_object_is_handed_copies_and_the_versions_of_its_modules(device, tmp_path):
    class Totals:
        def __init__(self):
            self.total, self.model = torch.rand(3, device=device), Versioned()

        def state_dict(self):
            return {"total": self.total, "models": [self.model.state_dict()]}

        def load_state_dict(self, state):
            self.total.zero_().add_(state["total"])
            self.model.load_state_dict(state["models"][0])

    overspill.checkpoint(tmp_path, {"totals": (saved := Totals())})
    mine = overspill.restore(tmp_path, {"totals": Totals()})["totals"]
    assert torch.equal(mine.total, saved.total)
    assert mine.model.seen == [{"version": saved.model._version}]


def test_an_optimizers_hooks_run_once_on_what_was_saved(device, tmp_path):
    def optimizer(count):
        parameters = [nn.Parameter(torch.ones(2, 3, device=device)) for _ in range(count)]
        return torch.optim.SGD(parameters), parameters[0]

    def grow(_, state):
        state["param_groups"][0]["params"].append(1)

    (saved, parameter), (mine, twin), seen = optimizer(1), optimizer(1), []
    kept = saved.state[parameter] = {"basis": torch.rand(3, 3, device=device).T}
    overspill.checkpoint(tmp_path, {"optimizer": saved})
    mine.register_load_state_dict_post_hook(lambda _: seen.append(mine.state[twin]["basis"] + 0))
    overspill.restore(tmp_path, {"optimizer": mine})
    torch.testing.assert_close(seen, [kept["basis"]], check_stride=True)
    larger, twin = optimizer(2)
    larger.register_load_state_dict_pre_hook(grow)
    overspill.restore(tmp_path, {"optimizer": larger})
    torch.testing.assert_close(larger.state[twin], kept)


def test_tensors_keep_their_strides_and_their_alignment(device, tmp_path):
    def rand(*shape):
        return torch.rand(shape, device=device)

    def layouts(tensors):
        return [(each.tolist(), each.stride(), each.storage_offset()) for each in tensors]

    last = {"memory_format": torch.channels_last}
    tensors = [rand(2, 3, 4, 5).to(**last), rand(2, 1, 4, 5).to(**last), rand(4, 6)[:, 1::2]]
    tensors += [rand(3, 1).expand(2, 3, 4), rand(9).unfold(0, 3, 2), rand(9)[3:], rand(3, 2)]
    overspill.checkpoint(tmp_path, {"a": tensors})
    assert layouts(overspill.restore(tmp_path)["a"]) == layouts(tensors)
    mine = [torch.zeros(each.shape, device=device) for each in tensors]
    mine[-1] = rand(2, 3).T.clone()
    overspill.restore(tmp_path, {"a": mine})
    assert layouts(mine) == layouts(tensors)


def test_values_that_overlapped_do_so_again(device, tmp_path):
    def views(flat):
        return {"part": flat[2:8].view(2, 3).T, "flat": flat, "again": flat}

    overspill.checkpoint(tmp_path, saved := views(torch.arange(9.0, device=device)))
    saved["flat"] += 1
    for given in (None, views(torch.zeros(9, device=device))):
        (restored := overspill.restore(tmp_path, given))["flat"] += 1
        torch.testing.assert_close(restored, saved, check_stride=True)
    torch.testing.assert_close(given, saved)


def test_a_bare_parameter_keeps_its_gradient(device, tmp_path):
    (parameter := nn.Parameter(torch.rand(3, device=device))).square().sum().backward()
    overspill.checkpoint(tmp_path, {"p": parameter})
    assert torch.equal(overspill.restore(tmp_path)["p"].grad, parameter.grad)


def test_a_cache_keeps_what_its_class_adds_and_needs_what_its_layers_do(tmp_path):
    class Recurrent(transformers.DynamicCache):
        def __init__(self):
            super().__init__(config=transformers.LlamaConfig(num_hidden_layers=1))
            self.states = []

    (saved := Recurrent()).states.append(torch.rand(3))
    overspill.checkpoint(tmp_path, {"cache": saved})
    restored = overspill.restore(tmp_path, {"cache": Recurrent()})["cache"]
    torch.testing.assert_close(restored.states, saved.states)
    (later := Recurrent()).layers[0].position = 0
    with pytest.raises(ArgumentError, match="layer 0 has position"):
        overspill.restore(tmp_path, {"cache": later})


def test_a_module_whose_hooks_cannot_be_seen_counts_as_having_some():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    assert state_dicts.custom_loader_prefixes(model) == ()
    assert not state_dicts.has_post_load_code(model)
    del model[1]._load_state_dict_pre_hooks, model[1]._load_state_dict_post_hooks
    assert state_dicts.custom_loader_prefixes(model) == ("1.",)
    assert state_dicts.has_post_load_code(model)
