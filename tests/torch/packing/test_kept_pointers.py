"""A write through a pointer that has left PyTorch is seen by the very next read."""

import ctypes
import importlib.util

import pytest
import torch
from torch.utils.dlpack import to_dlpack

import overspill
from overspill.torch.weights import write_overrides
from tests.support import zoo
from tests.support.packed_models import packed_pair, staged_in_a_call, warmed_up
from tests.support.zoo import MIB, assert_same, assert_same_calls, pair


def filling(address, weight):
    nbytes, is_cuda = weight.nbytes, weight.is_cuda

    def fill(value):
        if not is_cuda:
            return ctypes.memset(address, value, nbytes)
        words = address, value, nbytes, torch.cuda.current_stream().cuda_stream
        return ctypes.CDLL("libcuda.so.1").cuMemsetD8Async(*map(ctypes.c_uint64, words))

    return fill


def by_address(weight):
    return filling(weight.data_ptr(), weight)


def by_storage(weight):
    return filling(weight.untyped_storage().data_ptr(), weight)


def by_dlpack(weight):
    return torch.from_dlpack(weight.detach().view(torch.uint8)).fill_


def by_capsule(weight):
    return torch.from_dlpack(to_dlpack(weight.detach().view(torch.uint8))).fill_


def by_address_and_then_an_operator(weight):
    fill = by_address(weight)
    weight.data.mul_(1)
    return fill


def by_cupy(weight):
    import cupy

    return cupy.asarray(weight.detach().view(torch.uint8)).fill


def by_graph(weight):
    value, graph = torch.zeros((), dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weight.data.view(torch.uint8).copy_(value)
    return lambda byte: (value.fill_(byte), graph.replay())


def ways_on(device):
    ways = [by_address, by_storage, by_dlpack, by_capsule, by_address_and_then_an_operator]
    if device == "cuda":
        ways += [by_graph, *([by_cupy] if importlib.util.find_spec("cupy") else [])]
    return ways


def writers(model, device):
    """One for each of the last layers, which a call reads after any hook on an earlier one."""
    layers = list(model[::2])[::-1]
    return [way(layer.weight) for way, layer in zip(ways_on(device), layers, strict=False)]


@pytest.mark.parametrize("taken", ["before packing", "after packing"])
def test_a_packed_copy_is_not_served_after_a_write(packing_device, taken):
    build = packed_pair if taken == "before packing" else warmed_up
    plain, paged, inputs = build(packing_device, rows=1)
    fills = [writers(model, packing_device) for model in (plain, paged)]
    assert_same_calls(plain, paged, inputs, calls=3)
    with torch.no_grad():
        for pair_of_fills in zip(*fills, strict=True):
            for fill in pair_of_fills:
                fill(0x38)
        x = inputs["input"]
        assert_same(*([layer(x) for layer in model[::2]] for model in (paged, plain)))
    stats = overspill.stats(paged)
    assert stats.exposed_bytes == len(fills[1]) * paged[0].weight.nbytes
    assert "data_ptr" in stats.exposed_reason


def test_a_write_in_the_middle_of_a_call(packing_device):
    plain, paged, inputs = pair(zoo.mlp, packing_device, budget=16 * MIB, pack=False)
    assert_same_calls(plain, paged, inputs)
    for model in (plain, paged):
        for fill, layer in zip(writers(model, packing_device), model[::2][::-1], strict=False):
            values = iter(range(0x30, 0x3C))
            layer.register_forward_pre_hook(lambda *_, f=fill, v=values: [f(next(v)), None][1])
    with torch.no_grad():
        for _ in range(4):
            before = overspill.stats(paged)
            assert_same(paged(**inputs), plain(**inputs))
    staged = overspill.stats(paged).staged_bytes - before.staged_bytes
    assert 0 < staged <= before.slow_bytes, "a copy was fetched ahead only to be dropped"


def step_with(optimizer, **options):
    def step(model, _):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer(model.parameters(), lr=1e-3, **options).step()
        model.zero_grad()

    return step


def edit(model, _):
    with torch.no_grad():
        for weight in model.parameters():
            weight.data += 0.01
            weight.mul_(0.9).sub_(0.1, alpha=0.1).div_(3)
            weight[3] = 0.5
            weight[4].copy_(0.1)


def load_state_dict(model, _):
    model.load_state_dict({name: value / 2 for name, value in model.state_dict().items()})


def save(model, folder):
    from safetensors.torch import save_model

    torch.save(model.state_dict(), folder / "state.pt")
    save_model(model, folder / "state.safetensors")


def checkpoint_and_restore(model, folder):
    overspill.checkpoint(folder / str(id(model)), {"model": model})
    edit(model, folder)
    overspill.restore(folder / str(id(model)), {"model": model})


ORDINARY_USES = [
    edit,
    load_state_dict,
    save,
    checkpoint_and_restore,
    step_with(torch.optim.SGD, momentum=0.9),
    *(step_with(torch.optim.AdamW, **{how: True}) for how in ("foreach", "fused")),
]


def test_pytorchs_own_writes_and_saving_expose_nothing(packing_device, tmp_path):
    plain, paged, inputs = pair(zoo.mlp, packing_device, budget=16 * MIB, pack=False)
    for use in ORDINARY_USES:
        assert_same_calls(plain, paged, inputs, calls=1)
        use(plain, tmp_path), use(paged, tmp_path)
        assert_same_calls(plain, paged, inputs, calls=1)
        stats = overspill.stats(paged)
        assert (stats.exposed_bytes, stats.exposed_reason) == (0, None), use


@pytest.mark.gpu
@pytest.mark.parametrize(
    "build",
    [zoo.decoder, zoo.encoder_decoder, zoo.vision_transformer, zoo.fused_encoder_layer],
)
def test_calling_and_saving_a_model_exposes_nothing(build, tmp_path):
    plain, paged, inputs = pair(build, "cuda")
    assert_same_calls(plain, paged, inputs)
    getattr(paged, "save_pretrained", id)(tmp_path)
    assert overspill.stats(paged).exposed_reason is None


def test_offloading_again_makes_the_weights_private_again(packing_device):
    plain, paged, inputs = packed_pair(packing_device, rows=1)
    for weight in paged.parameters():
        weight.data_ptr()
    assert_same_calls(plain, paged, inputs, calls=3)
    stats = overspill.stats(paged)
    assert stats.packed_bytes == 0
    assert staged_in_a_call(plain, paged, inputs) <= stats.slow_bytes
    overspill.offload(paged, stats.budget_bytes, device=packing_device)
    assert_same_calls(plain, paged, inputs, calls=3)
    stats = overspill.stats(paged)
    assert stats.exposed_bytes == 0 < stats.packed_bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(), (33,)], ids=str)
def test_the_overrides_change_no_result_of_other_tensors(device, dtype, shape):
    def results():
        torch.manual_seed(0)
        for number in (3, 0.1, True, 2**40 + 1, torch.tensor(0.3, device=device)):
            for name in ("add_", "sub_", "mul_", "div_", "fill_", "copy_"):
                tensor = (torch.randn(shape, device=device) * 100).to(dtype)
                try:
                    yield getattr(tensor, name)(number).tolist(), tensor._version
                except RuntimeError as error:
                    yield str(error)
        sparse = torch.eye(2, device=device).to_sparse()
        yield sparse.copy_(sparse * 2).mul_(3).to_dense().tolist()

    expected = list(results())
    with write_overrides.overrides_on(device):
        assert list(results()) == expected


def test_the_overrides_leave_compiled_code_whole(device):
    def work(x):
        y = (x * 2).add_(x.shape[0]).mul_(0.1)
        y[0].copy_(x[1])
        return y

    compiled = torch.compile(work, dynamic=True, backend="aot_eager", fullgraph=True)
    with write_overrides.overrides_on(device):
        for size in (3, 5):
            x = torch.randn(size, device=device)
            assert_same(compiled(x), work(x))
    torch.compiler.reset()
