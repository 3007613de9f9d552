"""`overspill.load` opens the kinds of checkpoint that `from_pretrained` opens."""

import contextlib
import importlib.util
import os
import shutil
from dataclasses import replace

import pytest
import tokenizers
import torch
import transformers

import overspill
from overspill.generation.embeddings import read_pooling
from overspill.torch.disk_tier.tensor import disk_tier_weights
from overspill.torch.loading import load, quantized
from overspill.torch.loading.checkpoint import ModelCheckpoint
from overspill.torch.loading.location import Location
from tests.support.zoo import MIB, assert_same, assert_same_calls, nothing_is_offloaded
from tests.torch.loading.checkpoints import (
    BUDGET,
    SHAPE,
    TOKENS,
    assert_is_like,
    assert_opens,
    change_json,
    change_tensors,
    give_own_code,
    llama,
    without,
)

# It may log an error as it loads. Inside a test, that record would keep the test's models alive.
with contextlib.suppress(ImportError):
    import bitsandbytes  # noqa: F401

CAUSAL = transformers.AutoModelForCausalLM


@pytest.fixture
def folder(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_options_pass_through(tmp_path, device):
    llama().save_pretrained(tmp_path / "inner", variant="small", max_shard_size="2MB")
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "torch_dtype": torch.bfloat16}
    paged = assert_opens(tmp_path, device, subfolder="inner", variant="small", **options)
    assert (paged.config._attn_implementation, paged.config.rms_norm_eps) == ("eager", 0.5)
    assert paged.dtype == torch.bfloat16


def test_the_caller_names_the_class(folder, device):
    bare = overspill.load(folder, BUDGET, device=device, model_class=transformers.AutoModel)
    assert_is_like(bare, transformers.LlamaModel.from_pretrained(folder).to(device), device)

    classifier = transformers.LlamaForSequenceClassification
    with pytest.raises(overspill.CheckpointError, match=r"score\.weight.*allow_missing=True"):
        overspill.load(folder, BUDGET, device=device, model_class=classifier)
    torch.manual_seed(1)
    plain = classifier.from_pretrained(folder, num_labels=3).to(device)
    torch.manual_seed(1)
    options = {"model_class": classifier, "allow_missing": True, "num_labels": 3}
    assert_is_like(overspill.load(folder, BUDGET, device=device, **options), plain, device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "auto"}, "does not take device_map="),
        ({"weights_only": False}, "reads only tensors"),
        ({"trust_remote_code": "no"}, "True or False"),
        ({"model_class": "AutoModel"}, "takes a class"),
        ({"allow_missing": "no"}, "True or False"),
        ({"bugdet": "1GiB"}, "takes bugdet="),
    ],
)
def test_wrong_options_are_named(options, message, folder):
    with pytest.raises(overspill.ArgumentError, match=message):
        overspill.load(folder, BUDGET, device="cpu", **options)


def test_remote_code_runs_only_if_trusted(folder, tmp_path, device, monkeypatch):
    mark = give_own_code(folder, tmp_path, monkeypatch)
    with pytest.raises(overspill.CheckpointError, match="give trust_remote_code=True"):
        overspill.load(folder, BUDGET, device=device)
    assert not mark.exists()
    assert type(assert_opens(folder, device, trust_remote_code=True)).__name__ == "OwnForCausalLM"


def save_pickled(model, folder, tensors=None, **options):
    model.config.save_pretrained(folder)
    torch.save(tensors or model.state_dict(), folder / "pytorch_model.bin", **options)


@pytest.mark.parametrize("kind", ["tied", "one storage", "before zip"])
def test_a_bin_file(kind, tmp_path, device):
    model = llama(tie_word_embeddings=kind == "tied")
    if kind == "one storage":  # as DeepSpeed and FSDP save them
        flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        torch.nn.utils.vector_to_parameters(flat, model.parameters())
    save_pickled(model, tmp_path, _use_new_zipfile_serialization=kind != "before zip")
    paged, plain = overspill.load(tmp_path, BUDGET, device=device), CAUSAL.from_pretrained(tmp_path)
    assert_is_like(paged, plain.to(device), device)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_bin_file_runs_no_code_and_must_be_whole(tmp_path):
    save_pickled(llama(), tmp_path, {"lm_head.weight": MakesAFolder(tmp_path / "ran")})
    with pytest.raises(overspill.CheckpointError, match="objects other than tensors"):
        overspill.load(tmp_path, BUDGET, device="cpu")
    assert not (tmp_path / "ran").exists()
    os.truncate(tmp_path / "pytorch_model.bin", 200)
    with pytest.raises(overspill.CheckpointError, match="is truncated"):
        overspill.load(tmp_path, BUDGET, device="cpu")


def test_a_bin_file_may_stay_on_disk(tmp_path, packing_device):
    save_pickled(llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=2), tmp_path)
    plain = CAUSAL.from_pretrained(tmp_path).to(packing_device)
    options = {"host_limit": 8 * MIB, "pack": False}
    paged = overspill.load(tmp_path, 16 * MIB, device=packing_device, **options)
    assert disk_tier_weights(paged)
    assert_same_calls(plain, paged, {"input_ids": TOKENS.to(packing_device)}, 2)


def test_converted_weights_wait_in_a_file_when_ram_is_short(tmp_path, monkeypatch):
    save_pickled(llama(intermediate_size=2048), tmp_path)
    readings, spilled = [ram := load.read_ram()], []
    short = replace(ram, available=0)
    monkeypatch.setattr(load, "read_ram", lambda: readings.pop() if readings else short)
    offload_model = load.offload_model

    def offload(model, *arguments):
        spilled.append(not model.model.layers[0].mlp.up_proj.weight.untyped_storage().resizable())
        offload_model(model, *arguments)

    monkeypatch.setattr(load, "offload_model", offload)
    assert_opens(tmp_path, "cpu", dtype="bfloat16")
    assert spilled == [True]


@pytest.mark.parametrize("stored", ["twice", "twice and unlike", "as the head", "with extras"])
def test_a_tied_weight_however_it_is_stored(stored, tmp_path, device):
    def change(tensors):
        table = tensors["model.embed_tokens.weight"]
        if stored == "with extras":
            return tensors | {"mtp.weight": torch.ones(1024, 1024)}
        tensors["lm_head.weight"] = table + (stored == "twice and unlike")
        return without("embed_tokens")(tensors) if stored == "as the head" else tensors

    llama(tie_word_embeddings=True, vocab_size=4000).save_pretrained(tmp_path)
    change_tensors(tmp_path / "model.safetensors", change)
    paged = assert_opens(tmp_path, device)
    is_tied = paged.lm_head.weight is paged.model.embed_tokens.weight
    assert is_tied == (stored != "twice and unlike")


def test_weights_that_are_stored_as_one_tensor(tmp_path, device):
    config = transformers.NomicBertConfig(**SHAPE)
    transformers.NomicBertModel(config).save_pretrained(tmp_path)
    assert b"Wqkv" in (tmp_path / "model.safetensors").read_bytes()[:9999]
    assert_opens(tmp_path, device, transformers.AutoModel)


def test_a_weight_that_only_pre_training_reads_may_be_missing(tmp_path, device):
    config = transformers.Wav2Vec2Config(**SHAPE, conv_dim=[16] * 7, num_conv_pos_embeddings=8)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path)
    change_tensors(tmp_path / "model.safetensors", without("masked_spec_embed"))
    plain = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path).to(device)
    paged = overspill.load(tmp_path, BUDGET, device=device)
    for model in (plain, paged):
        model.wav2vec2.masked_spec_embed.data.zero_()
    assert_is_like(paged, plain, device, input_values=torch.randn(1, 800))


@pytest.mark.parametrize(
    ("model_class", "left_out", "is_refused"),
    [
        ("BertModel", "pooler", False),
        ("BertForSequenceClassification", "pooler", True),
        ("ResNetModel", "num_batches_tracked", False),
        ("ResNetModel", "running_mean", True),
    ],
)
def test_only_what_results_depend_on_must_be_stored(model_class, left_out, is_refused, tmp_path):
    model_class = getattr(transformers, model_class)
    config = model_class.config_class(**SHAPE, depths=[1], hidden_sizes=[16])
    model_class(config).save_pretrained(tmp_path)
    change_tensors(tmp_path / "model.safetensors", without(left_out))
    if is_refused:
        with pytest.raises(overspill.CheckpointError, match=f"{left_out}.* files are whole"):
            overspill.load(tmp_path, BUDGET, device="cpu")
    else:
        assert type(overspill.load(tmp_path, BUDGET, device="cpu")) is model_class


@pytest.mark.parametrize("saved", ["BertModel", "BertForMaskedLM", "LlamaModel"])
def test_sentence_transformers_may_name_a_head_that_it_did_not_store(saved, tmp_path):
    model_class = getattr(transformers, saved)
    model_class(model_class.config_class(**SHAPE)).save_pretrained(tmp_path)
    named = "LlamaForCausalLM" if saved == "LlamaModel" else "BertForMaskedLM"
    change_json(tmp_path / "config.json", architectures=[named])
    (tmp_path / "modules.json").write_text("[]")
    assert type(overspill.load(tmp_path, BUDGET, device="cpu")) is model_class


def save_adapter(base, folder, reader=CAUSAL, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    peft.get_peft_model(reader.from_pretrained(base), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("beside_its_model", [False, True])
def test_an_adapter(beside_its_model, folder, tmp_path, device):
    adapter = save_adapter(folder, folder if beside_its_model else tmp_path / "tuned")
    paged = assert_opens(adapter, device)
    assert paged.active_adapters() == ["default"]


def test_an_adapter_brings_its_head(folder, tmp_path, device):
    reader = transformers.AutoModelForSequenceClassification
    adapter = save_adapter(folder, tmp_path / "tuned", reader, task_type="SEQ_CLS")
    torch.manual_seed(0)
    plain, report = reader.from_pretrained(adapter, output_loading_info=True)
    torch.manual_seed(0)
    if report["missing_keys"]:  # transformers 5.17 leaves the head at random
        with pytest.raises(overspill.UnsupportedError, match="pip install -U transformers"):
            overspill.load(adapter, BUDGET, device=device)
    else:
        assert_is_like(overspill.load(adapter, BUDGET, device=device), plain.to(device), device)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda base, _: shutil.rmtree(base), "is an adapter for .*base_model_name_or_path"),
        (lambda base, _: change_tensors(base / "model.safetensors", without("up_")), "up_proj"),
        (lambda _, a: change_tensors(a / "adapter_model.safetensors", without("_B")), "lora_B"),
        (lambda _, a: os.truncate(a / "adapter_model.safetensors", 99), "truncated"),
        (lambda _, a: (a / "adapter_config.json").write_text("[1]"), "adapter_config.json"),
    ],
)
def test_a_damaged_adapter_is_named(damage, message, folder, tmp_path):
    damage(folder, adapter := save_adapter(folder, tmp_path / "tuned"))
    with pytest.raises(overspill.CheckpointError, match=message):
        overspill.load(adapter, BUDGET, device="cpu")


def test_an_adapter_has_its_models_tokenizer(folder, tmp_path):
    adapter = save_adapter(folder, tmp_path / "tuned")
    with pytest.raises(overspill.CheckpointError, match=r"tokenizer\.save_pretrained"):
        ModelCheckpoint(adapter).tokenizer()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "hi": 1}, unk_token="a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    assert ModelCheckpoint(adapter).tokenizer()("hi").input_ids == [1]


def quantization(method, monkeypatch):
    if method == "torchao":
        config = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2)
        return transformers.TorchAoConfig(config)
    layers = pytest.importorskip("bitsandbytes.nn.modules")
    # With AVX512-BF16, a layer's first call on the CPU would replace its weight by a repacked one.
    monkeypatch.setattr(layers, "has_avx512bf16", lambda: False, raising=False)
    return transformers.BitsAndBytesConfig(**{method: True}, bnb_4bit_use_double_quant=True)


METHODS = ["load_in_4bit", pytest.param("load_in_8bit", marks=pytest.mark.slow), "torchao"]


@pytest.mark.parametrize("when", ["on loading", "before saving"])
@pytest.mark.parametrize("method", METHODS)
def test_a_quantized_model(method, when, folder, tmp_path, device, monkeypatch):
    if (method, when, device) == ("load_in_8bit", "on loading", "cpu"):
        pytest.skip("8-bit GEMMs are slow on the CPU, so only the saved model is tested there")
    options = {"quantization_config": quantization(method, monkeypatch)}
    if when == "before saving":
        CAUSAL.from_pretrained(folder, device_map=device, **options).save_pretrained(tmp_path / "q")
        folder, options = tmp_path / "q", {}
    plain = CAUSAL.from_pretrained(folder, device_map=device, **options)
    assert_is_like(overspill.load(folder, BUDGET, device=device, **options), plain, device)


def test_an_adapter_on_a_model_that_is_quantized_on_loading(folder, tmp_path, device, monkeypatch):
    adapter = save_adapter(folder, tmp_path / "tuned")
    options = {"quantization_config": quantization("load_in_4bit", monkeypatch)}
    plain = CAUSAL.from_pretrained(adapter, device_map=device, **options)
    assert_is_like(overspill.load(adapter, BUDGET, device=device, **options), plain, device)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_weights_leave_the_gpu_once_quantized(method, tmp_path, monkeypatch):
    llama(hidden_size=512, intermediate_size=1024, num_hidden_layers=32).save_pretrained(tmp_path)
    peaks, offload_model = [], load.offload_model

    def offload(model, *arguments):
        peaks.append(torch.cuda.max_memory_allocated() - before)
        offload_model(model, *arguments)

    monkeypatch.setattr(load, "offload_model", offload)
    options = {"quantization_config": quantization(method, monkeypatch)}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    paged = overspill.load(tmp_path, 4 * BUDGET, device="cuda", **options)
    assert peaks[0] < 20 * MIB  # it has 80 Mi values
    overspill.release(paged)
    assert {each.device.type for each in (*paged.parameters(), *paged.buffers())} == {"cpu"}


@pytest.mark.parametrize(("method", "onto"), [("awq", "cuda"), ("fp8", "cpu"), (None, "cuda")])
def test_where_a_quantized_model_is_read(method, onto):
    devices = []
    quantized.read(lambda _, d: devices.append(d) or torch.nn.ReLU(), method, torch.device("cuda"))
    assert devices == [torch.device(onto)]


@pytest.mark.parametrize(
    ("package", "config", "line"),
    [
        ("gptqmodel", {"quant_method": "awq", "bits": 4}, "pip install gptqmodel$"),
        ("aqlm", {"quant_method": "aqlm"}, r"pip install 'aqlm\[gpu,cpu\]'$"),
        ("compressed_tensors", {"quant_method": "compressed-tensors"}, "pip install '?compressed-"),
    ],
)
def test_a_missing_package_is_named(package, config, line, folder):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    change_json(folder / "config.json", quantization_config=config)
    with pytest.raises(overspill.UnsupportedError, match=line):
        overspill.load(folder, BUDGET, device="cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_method_that_needs_a_gpu_says_so(folder):
    change_json(folder / "config.json", quantization_config={"quant_method": "higgs"})
    with pytest.raises(overspill.UnsupportedError, match="only supported on GPU"):
        overspill.load(folder, BUDGET)


def test_an_unknown_quantization_is_refused(folder):
    change_json(folder / "config.json", quantization_config={"quant_method": "new"})
    change_tensors(folder / "model.safetensors", lambda t: t | {"lm_head.scale": torch.ones(1)})
    with pytest.raises(overspill.UnsupportedError, match="quantized by 'new'"):
        overspill.load(folder, BUDGET, device="cpu")
    assert nothing_is_offloaded()


def save_gguf(path):
    gguf = pytest.importorskip("gguf")
    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1),
    )
    writer.add_block_count(1)
    writer.add_vocab_size(512)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    for name, weight in llama().state_dict().items():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.dim() > 1 else "F32"]
        name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_file(tmp_path, device):
    save_gguf(file := tmp_path / "tiny.gguf")
    plain = CAUSAL.from_pretrained(tmp_path, gguf_file=file.name).to(device)
    assert_is_like(overspill.load(file, BUDGET, device=device), plain, device)
    named = Location.of(tmp_path, {"gguf_file": file.name})
    assert Location.of(file, {}) == Location.of(tmp_path, {}) == named
    (tmp_path / "other.gguf").write_bytes(file.read_bytes()[:99_999])
    with pytest.raises(overspill.CheckpointError, match="2 GGUF files"):
        overspill.load(tmp_path, BUDGET, device=device)
    assert read_pooling(ModelCheckpoint(file).location) is None  # as `serve` asks
    with pytest.raises(overspill.CheckpointError, match="Cannot"):
        overspill.load(tmp_path / "other.gguf", BUDGET, device=device)
    with pytest.raises(overspill.CheckpointError, match="no file"):
        overspill.load(tmp_path, BUDGET, device=device, gguf_file="absent.gguf")


def test_a_gguf_file_on_the_hub_is_named_by_its_path():
    location = Location.of("owner/model/q4/model.gguf", {})
    assert (location.name, location.options["gguf_file"]) == ("owner/model", "q4/model.gguf")


@pytest.fixture
def pipeline_folder(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(4, block_out_channels=[128], layers_per_block=1, **blocks)
    decoder = diffusers.VQModel(block_out_channels=[32])
    diffusers.LDMPipeline(decoder, unet, diffusers.DDIMScheduler()).save_pretrained(tmp_path)
    return tmp_path


def test_a_diffusers_pipeline(pipeline_folder, device):
    import diffusers

    paged = overspill.load(pipeline_folder, BUDGET, device=device, keep="unet.conv_in")
    plain = diffusers.DiffusionPipeline.from_pretrained(pipeline_folder).to(device)
    options = {"num_inference_steps": 2, "output_type": "np"}
    images = [pipe(generator=torch.manual_seed(0), **options).images for pipe in (paged, plain)]
    assert_same(*map(torch.from_numpy, images))
    assert overspill.stats(paged).slow_bytes > 0

    options = {"subfolder": "unet", "dtype": "bfloat16"}
    unet = overspill.load(pipeline_folder, BUDGET, device=device, **options)
    assert_same(unet.state_dict(), plain.unet.to(torch.bfloat16).state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: os.truncate(file, 99_999), "unet.* is truncated"),
        (lambda file: change_tensors(file, without("conv_out")), r"lacks 2 .* unet\.conv_out"),
    ],
)
def test_a_damaged_pipeline_is_named(damage, message, pipeline_folder):
    damage(pipeline_folder / "unet/diffusion_pytorch_model.safetensors")
    with pytest.raises(overspill.CheckpointError, match=message):
        overspill.load(pipeline_folder, BUDGET, device="cpu")
