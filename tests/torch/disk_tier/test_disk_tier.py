"""These test models that outgrow both limits, whose weights exist only packed or on disk."""

import contextlib
import copy
import io
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from typer.testing import CliRunner

import overspill
from overspill.cli import make_app
from overspill.memory.disk import ReadAhead
from overspill.policy.speculation import PromptLookup, SpeculationPolicy
from overspill.torch.disk_tier.tensor import disk_tier_weights
from overspill.torch.loading import disk_loader
from overspill.torch.packing import codec
from tests.support import causal_models
from tests.support.packing_doubles import make_packable
from tests.support.zoo import MIB, assert_same, assert_same_calls, nothing_is_offloaded

# It may log an error as it loads. Inside a test, that record would keep the test's models alive.
with contextlib.suppress(ImportError):
    import bitsandbytes  # noqa: F401

SHAPE = {"vocab_size": 4096, "hidden_size": 1024, "num_attention_heads": 8}
ON_DISK, ONLY_PACKED = (24 * MIB, 24 * MIB), (64 * MIB, 70 * MIB)


def dense(**options):
    """Return a model of 128 MiB."""
    config = transformers.LlamaConfig(**SHAPE, intermediate_size=2048, num_hidden_layers=6)
    config.update(options)
    return transformers.LlamaForCausalLM(config)


def experts():
    config = transformers.Qwen3MoeConfig(
        **SHAPE, moe_intermediate_size=256, num_experts=16, num_experts_per_tok=2
    )
    config.num_hidden_layers = 4
    return transformers.Qwen3MoeForCausalLM(config)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {}

    def folder_of(build, device):
        if (build, device) not in folders:
            torch.manual_seed(0)
            model = build().bfloat16()
            for weight in model.parameters() if device == "cpu" else ():
                make_packable(weight)
            folders[build, device] = tmp_path_factory.mktemp("checkpoint")
            model.save_pretrained(folders[build, device], max_shard_size="50MB")
        return folders[build, device]

    return folder_of


@pytest.fixture
def loaded(checkpoints, packing_device):
    def load(limits=ON_DISK, build=dense, folder=None, dtype="auto", **options):
        folder, (budget, host_limit) = folder or checkpoints(build, packing_device), limits
        plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        plain = copy.deepcopy(plain).to(packing_device)
        paged = overspill.load(
            folder, budget, host_limit=host_limit, device=packing_device, dtype=dtype, **options
        )
        assert overspill.stats(paged).slow_bytes <= host_limit
        tokens = torch.tensor([[5, 4095, 6, 5], [0, 9, 7, 8]], device=packing_device)
        return plain, paged, {"input_ids": tokens}

    return load


def tied():
    return dense(tie_word_embeddings=True)


def one_of_each(plain, paged):
    """Return a packed weight and one on disk, each with its plain twin."""
    names = {
        weight.contents.packed is None: weight.contents.name for weight in disk_tier_weights(paged)
    }
    assert len(names) == 2
    return [(paged.get_parameter(name), plain.get_parameter(name)) for name in names.values()]


def read_in_a_pass(paged, tokens):
    before = overspill.stats(paged).disk_read_bytes
    with torch.no_grad():
        paged(tokens)
    return overspill.stats(paged).disk_read_bytes - before


def test_packing_comes_before_the_disk(loaded):
    plain, paged, inputs = loaded(ONLY_PACKED)
    assert_same_calls(plain, paged, inputs)
    stats = overspill.stats(paged)
    assert (stats.packed_bytes > 0, stats.disk_bytes, stats.disk_read_bytes) == (True, 0, 0)


@pytest.mark.parametrize("build", [pytest.param(dense, marks=pytest.mark.slow), tied, experts])
@pytest.mark.parametrize("pack", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_same_bits_from_disk(loaded, build, pack):
    plain, paged, inputs = loaded(build=build, pack=pack)
    assert_same_calls(plain, paged, inputs)
    assert_same(paged.state_dict(), plain.state_dict())
    with torch.inference_mode():
        assert_same(paged(**inputs, logits_to_keep=2), plain(**inputs, logits_to_keep=2))
        options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 1}
        assert_same(paged.generate(**inputs, **options), plain.generate(**inputs, **options))
    stats = overspill.stats(paged)
    assert (stats.packed_bytes > 0, stats.disk_bytes > 0) == (pack, True)
    assert stats.budget_bytes == ON_DISK[0]
    assert (paged.lm_head.weight is paged.model.embed_tokens.weight) == (build is tied)
    del paged
    assert nothing_is_offloaded()


def test_the_choice_is_logged_with_its_reason(loaded, caplog):
    with caplog.at_level("INFO", "overspill"):
        _, paged, _ = loaded(pack=False)
    assert re.search(r"needs the disk tier.* but the host limit is 24 MiB\.\n", caplog.text)
    assert f"{overspill.stats(paged).disk_bytes // MIB} MiB stay on disk" in caplog.text


def test_read_ahead_runs_on_from_one_pass_into_the_next(loaded, monkeypatch):
    _, paged, inputs = loaded(pack=False)
    paged(**inputs)
    reads = []

    def read(self, regions, then, copy, original=ReadAhead.read):
        reads.append((regions, then))
        original(self, regions, then, copy)

    monkeypatch.setattr(ReadAhead, "read", read)
    for _ in range(2):
        paged(**inputs)
    matrices = [(regions[0], then) for regions, then in reads if regions[0].size >= MIB]
    assert len(matrices) > 20
    assert all(then[0] == following for (_, then), (following, _) in pairwise(matrices))


def test_a_table_is_read_by_rows(loaded):
    _, paged, inputs = loaded()
    rest = overspill.stats(paged).disk_bytes - paged.model.embed_tokens.weight.nbytes
    assert read_in_a_pass(paged, inputs["input_ids"]) == rest + 7 * 2048


@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm", "eager"])
def test_only_the_chosen_experts_are_read(loaded, way):
    plain, paged, inputs = loaded((48 * MIB, 24 * MIB), experts)
    for model in (plain, paged):
        model.set_experts_implementation(way)
    assert_same_calls(plain, paged, inputs, calls=2)
    stacked = sum(w.nbytes for w in disk_tier_weights(paged) if w.dim() == 3)
    assert read_in_a_pass(paged, inputs["input_ids"][:1, :1]) == stacked * 2 // 16 + 2048 > MIB


def test_converted_weights_wait_in_a_file_of_their_own(loaded, tmp_path):
    plain, paged, inputs = loaded(dtype="float32", spill_dir=tmp_path / "spill", pack=False)
    assert_same_calls(plain, paged, inputs, calls=2)
    assert list((tmp_path / "spill").iterdir()) == []


def test_what_transformers_wrote_to_a_mapped_weight_is_kept(loaded, monkeypatch):
    def negate(model, *_, original=transformers.LlamaForCausalLM.eval):
        for layer in model.model.layers:
            layer.mlp.up_proj.weight.data.neg_()
        model.model.norm.weight.data.neg_()
        return original(model)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "eval", negate)
    assert_same_calls(*loaded(), calls=1)


def test_any_operator_reads_it(loaded):
    def uses(weight):
        picks = torch.tensor([[9, 3], [3, 10]], device=weight.device)
        return [
            *(weight.sum(0), weight.float(), weight.cpu(), weight.clone(), weight.data * weight),
            *(weight.T.contiguous(), weight.T.reshape(-1), weight[5:9, 3::2] + 1, weight[:0] + 1),
            *(
                weight[picks],
                weight[-picks],
                weight[:, picks],
                weight[4:].index_select(0, picks[0]),
            ),
            *(weight.view(torch.int16).max(), torch.cat(weight.chunk(2), 1), weight[:8] @ weight.T),
            *(torch.zeros_like(weight), torch.tensor(weight[1, :3].tolist()), weight.to(weight)[7]),
            torch.empty_like(weight).copy_(weight),
        ]

    for weight, twin in one_of_each(*loaded()[:2]):
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with mode():
                assert_same(uses(weight), uses(twin))
        assert f"{weight[2, 3]:.9f}" == f"{twin[2, 3]:.9f}"
        assert "size=" in repr(weight)


def test_a_write_is_refused_and_a_replacement_is_carried_out(loaded):
    plain, paged, inputs = loaded()
    writes = [
        "weight.data += 1",
        "weight[3] = 0",
        "weight.T.zero_()",
        "torch.add(twin, 1, out=weight)",
        "torch._foreach_mul_([weight], 2)",
    ]
    for weight, twin in one_of_each(plain, paged):
        for write in writes:
            with torch.no_grad(), pytest.raises(overspill.UnsupportedError, match="written to"):
                exec(write, {"torch": torch, "weight": weight, "twin": twin})
        for export in (type(weight).data_ptr, torch.from_dlpack):
            with pytest.raises(overspill.UnsupportedError, match="has no address"):
                export(weight.detach())
    paged.to(inputs["input_ids"].device)
    assert_same_calls(plain, paged, inputs, calls=1)
    for weight, twin in one_of_each(plain, paged):
        with pytest.warns(overspill.OverspillWarning, match="outside the budget"):
            weight.data, twin.data = weight.data * 2, twin.data * 2
    assert_same_calls(plain, paged, inputs, calls=2)


@pytest.mark.filterwarnings("ignore:Part of the .* stays in ordinary memory")  # the host is full
def test_gradients_pass_through_it(loaded):
    plain, paged, inputs = loaded()
    for model in (plain, paged):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert_same(*([weight.grad for weight in model.parameters()] for model in (paged, plain)))


@pytest.mark.slow
def test_a_lora_trains_on_it(loaded):
    peft = pytest.importorskip("peft")
    *models, inputs = loaded()
    losses = []
    for base in models:
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        for _ in range(2):
            (loss := model(**inputs, labels=inputs["input_ids"]).loss).backward()
            optimizer.step()
        losses.append(loss)
    assert_same(*losses)


def test_it_is_saved_copied_and_released(loaded, tmp_path):
    plain, paged, inputs = loaded()
    with pytest.warns(overspill.OverspillWarning, match="deepcopy"):
        assert_same_calls(plain, copy.deepcopy(paged), inputs, calls=1)
    with pytest.raises(overspill.UnsupportedError, match=r"overspill\.release"):
        paged.save_pretrained(tmp_path)
    torch.save(paged.state_dict(), file := io.BytesIO())
    with pytest.raises(overspill.UnsupportedError, match=r"call overspill\.load"):
        overspill.offload(paged, "1GiB")
    expected = plain.cpu().state_dict()
    assert_same(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), expected)
    output = paged(**inputs)  # whose graph refers to the weights
    assert_same(overspill.release(paged).state_dict(), expected)
    del output
    assert {type(weight) for weight in paged.parameters()} == {torch.nn.Parameter}
    assert nothing_is_offloaded()


def test_its_files_may_be_removed_but_not_changed(loaded, checkpoints, packing_device, tmp_path):
    for path in checkpoints(dense, packing_device).iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    plain, paged, inputs = loaded(folder=tmp_path)
    files = [os.open(path, os.O_WRONLY) for path in tmp_path.glob("*.safetensors")]
    for path in tmp_path.iterdir():
        path.unlink()
    assert_same_calls(plain, paged, inputs, calls=2)
    for file in files:
        os.pwrite(file, b"new", 4 * MIB)
        os.close(file)
    with pytest.raises(overspill.CheckpointError, match="has changed since"):
        paged(**inputs)


def test_kept_weights_have_backing_buffers(loaded):
    plain, paged, inputs = loaded(keep="lm_head")
    for model in (plain, paged):
        model.lm_head.weight.data.neg_()
    assert_same_calls(plain, paged, inputs, calls=2)


def test_limits_that_hold_nothing(loaded):
    with pytest.raises(overspill.NoRoomError, match="even with weights left on disk") as refusal:
        loaded((2 * MIB, 0))
    least = [int(mib) * MIB for mib in re.findall(r"to (\d+)MiB", str(refusal.value))]
    del refusal
    assert nothing_is_offloaded()
    assert_same_calls(*loaded(least), calls=1)


def test_autocast_keeps_no_casts_even_if_no_buffer_spills(loaded, packing_device):
    _, paged, inputs = loaded((48 * MIB, 4 * MIB), dtype="float32", pack=False)
    assert overspill.stats(paged).slow_bytes == 0
    with torch.no_grad(), torch.autocast(packing_device), mock.patch("torch.clear_autocast_cache"):
        paged(**inputs)
        assert torch.clear_autocast_cache.call_count >= 6 * 7


def test_a_sample_that_misleads_leaves_the_weight_on_disk(loaded, monkeypatch):
    monkeypatch.setattr(disk_loader, "_MARGIN", -1 / 16)
    plain, paged, inputs = loaded()
    assert overspill.stats(paged).packed_bytes == 0
    assert_same_calls(plain, paged, inputs, calls=2)


def test_kernels_that_fail_leave_more_on_disk(loaded, monkeypatch):
    monkeypatch.setattr(codec, "scan", lambda *_: 1 / 0)
    with pytest.warns(overspill.OverspillWarning, match="more is read from disk"):
        plain, paged, inputs = loaded(ONLY_PACKED)
    assert_same_calls(plain, paged, inputs, calls=2)


def test_threads_and_streams_share_the_scratch(loaded, packing_device):
    plain, paged, inputs = loaded()

    def call(_):
        stream = torch.cuda.Stream() if packing_device == "cuda" else None
        with torch.inference_mode(), torch.cuda.stream(stream):
            return paged(**inputs).logits.cpu()

    expected = plain(**inputs).logits.cpu()
    for result in ThreadPoolExecutor(3).map(call, range(9)):
        assert_same(result, expected)


def test_load_packs_a_model_that_fits_the_host(loaded, monkeypatch):
    monkeypatch.setattr(
        "overspill.policy.weights.cost.CostModel.unpack_seconds", lambda *_: 0
    )  # so small
    monkeypatch.setattr("overspill.policy.weights.packing._PINNING_COST", 0)
    plain, paged, inputs = loaded((104 * MIB, 1024 * MIB), wide)
    assert_same_calls(plain, paged, inputs)
    assert (overspill.stats(paged).packed_bytes > 0, disk_tier_weights(paged)) == (True, [])


def wide():
    return dense(intermediate_size=8192, num_hidden_layers=2, vocab_size=8192)


@pytest.mark.gpu
def test_a_graph_is_refused(checkpoints):
    paged = overspill.load(checkpoints(dense, "cuda"), ON_DISK[0], host_limit=ON_DISK[1])
    weight, x = disk_tier_weights(paged)[1], torch.ones(2, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(overspill.UnsupportedError, match="cannot capture"):
            weight.sum()


def test_generate_runs_from_disk(loaded, checkpoints, packing_device, tmp_path):
    folder = shutil.copytree(checkpoints(dense, packing_device), tmp_path / "model")
    words = Tokenizer(WordLevel({f"w{number}": number for number in range(4096)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    plain, _, inputs = loaded()
    expected = plain.generate(inputs["input_ids"][:1, :1], max_new_tokens=3, do_sample=False)
    command = ["generate", str(folder), "w5", "--max-new-tokens=3", f"--device={packing_device}"]
    command += ["--budget=24MiB", "--host-limit=24MiB"]
    for option in ("--pack", "--no-pack"):
        result = json.loads(CliRunner().invoke(make_app(), [*command, option, "--json"]).stdout)
        assert result["token_ids"] == expected[0, 1:].tolist()
        assert (result["packed_bytes"] > 0, result["disk_bytes"] > 0) == (option == "--pack", True)


@pytest.mark.parametrize("limits", [ON_DISK, ONLY_PACKED])
def test_the_rows_of_a_decode_step_share_one_read(loaded, limits, replays, monkeypatch):
    plain, paged, inputs = loaded(limits)
    ids, given = inputs["input_ids"][:1], causal_models.options(12, eos_token_id=[], pad_token_id=0)
    one_pass, expected = read_in_a_pass(paged, ids), plain.generate(ids, **given)
    answer = [*expected.sequences[0].tolist(), *[0] * 7]
    monkeypatch.setattr(
        PromptLookup, "propose", lambda _, known, count: answer[len(known) :][:count]
    )
    monkeypatch.setattr(SpeculationPolicy, "count", lambda _, most: most)
    before = overspill.stats(paged).disk_read_bytes
    causal_models.assert_same_answer(overspill.generate(paged, ids, **given), expected)
    assert replays == [8, 8]
    assert overspill.stats(paged).disk_read_bytes - before <= 7 * one_pass
