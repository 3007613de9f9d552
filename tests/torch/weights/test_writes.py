"""A write to a weight is seen by the very next read."""

import pytest
import torch
import transformers

import overspill
from tests.support import zoo
from tests.support.zoo import assert_same, assert_same_calls, pair


def load_state_dict(model):
    model.load_state_dict({name: value * 0.5 for name, value in model.state_dict().items()})


def add_to_data(model):
    for weight in model.parameters():
        weight.data += 0.01


def write_one_row(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight[3] = 0.5


@pytest.mark.parametrize("write", [load_state_dict, add_to_data, write_one_row])
def test_a_write_between_calls(device, write):
    plain, paged, inputs = pair(zoo.decoder, device)
    assert_same_calls(plain, paged, inputs)
    for _ in range(2):
        write(plain), write(paged)
        assert_same_calls(plain, paged, inputs, calls=1)


@pytest.mark.parametrize("layers", [slice(None, None, 2), slice(14, 15), slice(6, 11, 4)])
def test_a_write_within_a_call_after_the_fetch(device, layers):
    plain, paged, inputs = pair(zoo.mlp, device, budget=16 * zoo.MIB)
    assert_same_calls(plain, paged, inputs)
    for model in (plain, paged):
        for layer in model[layers]:
            layer.register_forward_pre_hook(lambda layer, _: add_to_data(layer))
    with torch.no_grad():
        for _ in range(3):
            assert_same(paged(**inputs), plain(**inputs))


@pytest.mark.gpu
def test_a_write_by_a_replayed_graph():
    plain, paged, inputs = pair(zoo.mlp, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add_to_data(paged)
    assert_same_calls(plain, paged, inputs)
    for _ in range(3):
        add_to_data(plain)
        torch.cuda._sleep(20_000_000)
        graph.replay()
        assert_same_calls(plain, paged, inputs, calls=1)


@pytest.mark.gpu
def test_a_write_on_another_stream_that_the_model_waits_for_late():
    plain, paged, inputs = pair(zoo.mlp, "cuda", budget=16 * zoo.MIB)
    assert_same_calls(plain, paged, inputs)
    add_to_data(plain[2:])
    side = torch.cuda.Stream()
    paged[2].register_forward_pre_hook(lambda *_: torch.cuda.current_stream().wait_stream(side))
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        add_to_data(paged[2:])
    assert_same_calls(plain, paged, inputs, calls=1)


def test_a_view_kept_as_an_attribute_follows_its_weight(device):
    model = zoo.mlp()[0].to(device)
    model.view = model[0].weight.detach().t()
    overspill.offload(model, zoo.BUDGET, device=device)
    add_to_data(model)
    assert_same(model.view, model[0].weight.t())


def test_loading_and_merging_a_lora(device, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(zoo.decoder()[0], config).save_pretrained(tmp_path)
    plain, paged, inputs = pair(zoo.decoder, device)
    assert_same_calls(plain, paged, inputs)
    spilled = overspill.stats(paged).slow_bytes

    plain, paged = (peft.PeftModel.from_pretrained(model, tmp_path) for model in (plain, paged))
    assert_same_calls(plain, paged, inputs)
    plain.merge_adapter(), paged.merge_adapter()
    assert_same_calls(plain, paged, inputs)
    with plain.disable_adapter(), paged.disable_adapter():  # each layer unmerges in mid-call
        assert_same_calls(plain, paged, inputs)
    plain, paged = plain.merge_and_unload(), paged.merge_and_unload()
    assert_same_calls(plain, paged, inputs)
    assert overspill.stats(paged).slow_bytes >= spilled - 4 * zoo.MIB


def test_state_dict_and_save_pretrained(device, tmp_path):
    plain, paged, _ = pair(lambda: zoo.decoder(tie_word_embeddings=True), device)
    assert_same(paged.state_dict(), plain.state_dict())
    paged.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert_same(saved.state_dict(), plain.state_dict())
    torch.save(paged.state_dict(), tmp_path / "state.pt")
    assert_same(torch.load(tmp_path / "state.pt"), plain.state_dict())


def test_a_replaced_weight_is_used_and_reported(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    assert_same_calls(plain, paged, inputs)
    plain[4].weight.data = plain[4].weight.data * 2
    with pytest.warns(overspill.OverspillWarning, match=r"'4.weight' was replaced.*4 MiB.*offload"):
        paged[4].weight.data = paged[4].weight.data * 2
    assert_same_calls(plain, paged, inputs)


@pytest.mark.gpu
def test_a_resized_storage_is_not_read_from_its_old_buffer():
    plain, paged, inputs = pair(zoo.mlp, "cuda", budget=16 * zoo.MIB)
    assert_same_calls(plain, paged, inputs)
    for weight in paged.parameters():
        weight.untyped_storage().resize_(2 * weight.nbytes)
    add_to_data(plain), add_to_data(paged)
    assert_same_calls(plain, paged, inputs)
