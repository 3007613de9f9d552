"""An offloaded model gives the bits of the unpaged one, whatever its shape."""

import pytest
import torch
from torch import nn

import overspill
from tests.support import zoo
from tests.support.zoo import MIB, assert_same, assert_same_calls, pair

pytestmark = pytest.mark.usefixtures("several_threads")


@pytest.mark.parametrize(
    "build",
    [
        zoo.decoder,
        zoo.encoder_decoder,
        zoo.vision_transformer,
        zoo.convolutional_net,
        zoo.diffusion_model,
    ],
)
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
def test_model_families(build, dtype, device):
    def build_in_dtype():
        model, inputs = build()
        return model.to(dtype), {
            name: value.to(dtype) if value.is_floating_point() else value
            for name, value in inputs.items()
        }

    plain, paged, inputs = pair(build_in_dtype, device, budget=10 * MIB)
    assert_same_calls(plain, paged, inputs)
    if device == "cuda" or dtype == torch.float32:  # else a ring would not pay for its room
        assert overspill.stats(paged).staged_bytes > 0


@pytest.mark.parametrize("build", [zoo.experts, zoo.fused_encoder_layer])
def test_fused_layers(build, device):
    assert_same_calls(*pair(build, device, budget=16 * MIB))


@pytest.mark.parametrize("build", [zoo.decoder, zoo.encoder_decoder])
def test_generation(build, device):
    plain, paged, inputs = pair(build, device)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    got, expected = (model.generate(inputs["input_ids"], **options) for model in (paged, plain))
    assert_same((got.sequences, got.logits), (expected.sequences, expected.logits))


def test_tied_weights_stay_tied(device):
    plain, paged, inputs = pair(lambda: zoo.decoder(tie_word_embeddings=True), device)
    assert paged.lm_head.weight is paged.model.embed_tokens.weight
    assert_same_calls(plain, paged, inputs)


class Odd(nn.Module):
    """Every way to hold and read a weight but the usual one."""

    def __init__(self):
        super().__init__()
        self.child = nn.Linear(1024, 1024)
        self.transposed = nn.Parameter(torch.randn(1024, 1024).t())
        self.strided = nn.Parameter(torch.randn(1024, 2050)[:, 1:-1:2])
        self.fused = nn.Parameter(torch.randn(3, 1024, 512))
        self.shares_storage = nn.Parameter(self.child.weight.data.t())
        self.empty = nn.Parameter(torch.zeros(0, 4))
        self.register_buffer("table", torch.randn(1024, 1024), persistent=False)
        self.register_buffer("calls", torch.tensor(0))
        self.recurrent = nn.GRU(1024, 256)

    def forward(self, x):
        self.calls += 1
        x = (x @ self.child.weight).tanh()  # a parent reads it
        x = (x @ self.transposed @ self.strided @ self.shares_storage).tanh()
        x = (self.table @ x.t()).t().tanh() * self.table[3]
        parts = [x @ part for part in self.fused]
        return parts, x.expand(3, -1, -1) @ self.fused, self.table.mv(x[0]), self.recurrent(x)


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("starts_on_device", [False, True])
def test_odd_weights(device, starts_on_device):
    def build():
        torch.manual_seed(0)
        with torch.device(device if starts_on_device else "cpu"):
            return Odd()

    plain, paged = build().to(device), overspill.offload(build(), 16 * MIB, device=device)
    assert [p.stride() for p in paged.parameters()] == [p.stride() for p in plain.parameters()]
    assert_same_calls(plain, paged, {"x": torch.randn(4, 1024, device=device)})
    assert paged.calls == 4


def test_one_weight_larger_than_the_whole_budget(device):
    plain, paged, inputs = pair(lambda: zoo.mlp(layers=1, width=2048), device, budget=6 * MIB)
    assert_same_calls(plain, paged, inputs)
    assert overspill.stats(paged).fast_bytes == 6 * MIB


def test_a_weight_read_outside_any_forward(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    x = inputs["input"]
    with torch.no_grad():
        for _ in range(3):
            for left, right in zip(paged[::2], plain[::2], strict=True):
                assert_same(x @ left.weight, x @ right.weight)
                assert_same(left.weight.sum(0), right.weight.sum(0))
        assert_same(paged.forward(x), plain(x))


def test_a_changed_order_costs_only_time(device):
    class Shuffled(nn.Sequential):
        def forward(self, input, order):
            for index in order:
                input = self[index](input)
            return input

    plain, paged, inputs = pair(lambda: (Shuffled(*zoo.mlp()[0][::2]), zoo.mlp()[1]), device)
    with torch.no_grad():
        for _ in range(20):
            order = [0, *torch.randint(8, (12,)).tolist()]
            assert_same(paged(**inputs, order=order), plain(**inputs, order=order))


def test_a_misaligned_weight_keeps_its_alignment():
    """A memory-mapped checkpoint has such weights. Eight bytes change a GEMM's bits on the CPU."""
    model, inputs = zoo.mlp(layers=4)
    for weight in model.parameters():
        storage = torch.empty(weight.numel() + 2).untyped_storage()[8:]
        weight.data = torch.empty(0).set_(storage, 0, weight.shape).copy_(weight.data)
    with torch.no_grad():
        expected = model(inputs["input"][:1])
        for step in (
            lambda: overspill.offload(model, 8 * MIB, device="cpu"),
            lambda: overspill.release(model),
        ):
            assert {weight.data_ptr() % 64 for weight in step().parameters()} == {8}
            assert_same(model(inputs["input"][:1]), expected)


def test_bitsandbytes_4_bit_weights_are_paged(device):
    bnb = pytest.importorskip("bitsandbytes")

    def build():
        torch.manual_seed(0)
        layers = [bnb.nn.Linear4bit(2048, 2048, compute_dtype=torch.bfloat16) for _ in range(6)]
        return nn.Sequential(*layers)

    plain, paged = build().to(device), overspill.offload(build(), 4 * MIB, device=device)
    assert overspill.stats(paged).slow_bytes >= 8 * MIB
    for rows in (1, 8):  # each has a kernel of its own
        x = torch.randn(rows, 2048, dtype=torch.bfloat16, device=device)
        assert_same_calls(plain, paged, {"input": x})


def test_torchao_weights_are_paged(device):
    quantization = pytest.importorskip("torchao.quantization")

    def build():
        model, inputs = zoo.mlp(layers=4, width=2048)
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return model, inputs

    plain, paged, inputs = pair(build, device, budget=6 * MIB)
    assert overspill.stats(paged).slow_bytes >= 10 * MIB
    assert_same_calls(plain, paged, inputs)
    assert overspill.release(paged)[0].weight.device.type == "cpu"
