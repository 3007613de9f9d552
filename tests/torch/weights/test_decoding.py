"""`overspill.generate` over weights that are staged, packed, gathered or quantized."""

import copy

import pytest
import torch
from torch import nn

import overspill
from overspill.generation.steps.graphs import GraphReplay
from overspill.policy.speculation import PromptLookup, SpeculationPolicy
from tests.support.causal_models import assert_same_answer, build, options, prompt
from tests.support.packing_doubles import make_packable
from tests.support.step_doubles import use_graph_double
from tests.support.zoo import MIB, assert_same_calls


def pair(kind, device, share, convert=lambda model: model, **config):
    def built():
        with torch.device(device):
            model = build(kind, device, initializer_range=0.03, **config)
        for weight in model.parameters() if device == "cpu" else ():
            make_packable(weight)
        return convert(model)

    plain = built()
    size = sum(each.nbytes for each in plain.parameters())
    return plain, overspill.offload(built(), int(size * share), device=device)


@pytest.fixture
def graphs(packing_device, monkeypatch):
    """A list that grows with each capture."""
    made, capture = [], GraphReplay._capture
    monkeypatch.setattr(GraphReplay, "_capture", lambda *args: made.append(0) or capture(*args))
    if packing_device == "cpu":
        use_graph_double(monkeypatch.setattr)
    return made


def dense(device, share):
    width = 2048 if device == "cuda" else 512
    shape = {"hidden_size": width, "intermediate_size": 8 * width, "head_dim": 64}
    return pair("llama", device, share, num_hidden_layers=6, **shape)


@pytest.mark.parametrize("share", [0.45, pytest.param(0.85, marks=pytest.mark.slow)])
def test_packed_weights_serve_each_row_and_follow_a_write(
    packing_device, share, graphs, replays, monkeypatch
):
    (plain, paged), ids = dense(packing_device, share), prompt(4, packing_device)

    def writing(model):
        def process(tokens, scores):
            if tokens.shape[1] == 11:
                model.model.layers[1].mlp.up_proj.weight.mul_(2)
            return scores

        return options(11, logits_processor=[process], prompt_lookup_num_tokens=None)

    assert overspill.stats(paged).packed_bytes > 0
    monkeypatch.setattr(PromptLookup, "propose", lambda _, tokens, count: [0] * count)
    monkeypatch.setattr(SpeculationPolicy, "count", lambda *_: 1)
    expected = plain.generate(ids, **writing(plain))
    assert_same_answer(overspill.generate(paged, ids, **writing(paged)), expected)
    assert replays == [2] * 8
    assert overspill.stats(paged).staged_bytes > 0 or share > 0.6


def test_a_steady_answer_captures_nothing_more(packing_device, graphs, replays):
    (plain, paged), ids, seen = dense(packing_device, 0.5), prompt(4, packing_device), []
    watch = [lambda _, scores: (seen.append(len(graphs)), scores)[1]]
    got = overspill.generate(
        paged, ids, prompt_lookup_num_tokens=0, **options(12, logits_processor=watch)
    )
    assert_same_answer(got, plain.generate(ids, **options(12)))
    assert 0 < seen[5] == seen[-1]


class _TakesAnAddress(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if x.data_ptr() else None


def test_a_call_that_reads_several_spilled_weights_runs_between_graphs(
    packing_device, graphs, replays
):
    def opaque(model):
        for layer in model.model.layers:
            layer.mlp = _TakesAnAddress(layer.mlp).eval()
        return model

    shape = {"hidden_size": 512, "intermediate_size": 4096}
    (plain, paged), ids = (
        pair("llama", packing_device, 0.6, opaque, **shape),
        prompt(4, packing_device),
    )
    got = overspill.generate(paged, ids, prompt_lookup_num_tokens=0, **options(7))
    assert_same_answer(got, plain.generate(ids, **options(7)))
    assert len(replays) == 4


def experts(device):
    shape = {"hidden_size": 512, "moe_intermediate_size": 1024 if device == "cuda" else 512}
    return pair("qwen3_moe", device, 0.4, num_experts=16, num_experts_per_tok=2, **shape)


@pytest.mark.parametrize("way", ["batched_mm", "grouped_mm"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_experts_are_packed_and_gathered_with_the_same_bits(packing_device, way, tokens):
    plain, paged = experts(packing_device)
    for model in (plain, paged):
        model.set_experts_implementation(way)
    inputs = {"input_ids": prompt(tokens, packing_device)}
    assert_same_calls(plain, paged, inputs, calls=6)
    stats = overspill.stats(paged)
    assert stats.packed_bytes > 40 * MIB
    assert stats.peak_fast_bytes <= stats.budget_bytes
    assert 0 < stats.expert_hit_rate < 1
    assert_same_calls(plain, paged, {"input_ids": prompt(100, packing_device)}, calls=1)
    for model in (plain, paged):
        model.model.layers[0].mlp.experts.down_proj.data.mul_(2)
    assert_same_calls(plain, paged, inputs, calls=3)


def test_graphs_gather_packed_experts(packing_device, graphs, replays, caplog):
    (plain, paged), ids = experts(packing_device), prompt(4, packing_device)
    for model in (plain, paged):
        model.set_experts_implementation("batched_mm")
    got = overspill.generate(paged, ids, prompt_lookup_num_tokens=0, **options(14))
    assert_same_answer(got, plain.generate(ids, **options(14)))
    assert len(replays) == 11
    assert "stays out" not in caplog.text
    assert overspill.stats(paged).packed_bytes > 0


def _nf4(linear):
    bnb = pytest.importorskip("bitsandbytes").nn
    shape = linear.in_features, linear.out_features
    layer = bnb.Linear4bit(*shape, False, torch.bfloat16, quant_type="nf4", device="meta")
    weight = bnb.Params4bit(linear.weight.data, False, quant_type="nf4", module=layer)
    layer.weight = weight.to(linear.weight.device)
    return layer


def _int8(linear):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(holder := nn.Sequential(linear), quantization.Int8WeightOnlyConfig())
    return holder[0]


class _InTriton(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter(linear.weight.t().contiguous(), False)

    def forward(self, x):
        from tests.torch.weights.triton_kernels import matmul

        rows = nn.functional.pad(x[0], (0, 0, 0, 32 - x.shape[1]))
        result = torch.empty_like(rows, dtype=torch.float32)
        matmul[1, len(self.weight) // 32](rows, self.weight, result, len(self.weight))
        return result[None, : x.shape[1]].to(x.dtype)


@pytest.mark.parametrize("convert", [_nf4, _int8, _InTriton])
def test_quantized_weights_are_replayed_for_several_rows(
    device, convert, replays, monkeypatch, caplog
):
    if convert is not _int8 and device == "cpu":
        pytest.skip("needs a GPU, since the CPU's kernels are slow or repack the weights")

    def converted(model):
        for layer in model.model.layers:
            for name in ("gate_proj", "up_proj", "down_proj"):
                setattr(layer.mlp, name, convert(copy.deepcopy(getattr(layer.mlp, name))))
        return model.eval()

    width = 4096 if device == "cuda" else 1024
    shape = {"hidden_size": width, "intermediate_size": width, "head_dim": 16}
    plain, paged = pair("llama", device, 0.6, converted, num_hidden_layers=4, **shape)
    monkeypatch.setattr(PromptLookup, "propose", lambda _, tokens, count: [0] * count)
    monkeypatch.setattr(SpeculationPolicy, "count", lambda *_: 1)
    ids = prompt(4, device)
    assert_same_answer(
        overspill.generate(paged, ids, **options(6)), plain.generate(ids, **options(6))
    )
    assert replays, caplog.text
    assert device == "cpu" or "stays out" not in caplog.text
