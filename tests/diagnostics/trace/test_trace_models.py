"""These tests check what a trace shows of PyTorch models, and `overspill generate --trace`."""

import copy
import json
import signal
import sys
from collections import Counter

import pytest
import tokenizers
import torch
import transformers
import typer
from torch import nn

import overspill
from overspill import cli
from overspill._base.sizes import MIB
from overspill.diagnostics.trace.file import read
from overspill.diagnostics.trace.recording import Recording
from overspill.diagnostics.trace.report.costs import SpaceCosts
from overspill.diagnostics.trace.report.page import render
from overspill.memory.native import core
from overspill.memory.tracing import JOURNAL, NameKind, UseFlags
from overspill.torch.weights import operators
from tests.support import zoo
from tests.support.running import OVERSPILL

pytestmark = pytest.mark.usefixtures("isolated")


@pytest.fixture
def finish():
    """Traces this process. The function releases a model, and returns its space."""
    recording = Recording()
    core().ovs_trace_open(recording.environment()[JOURNAL].encode(), None)

    def finish(model):
        overspill.release(model)
        (space,) = recording.trace([]).spaces
        return space

    yield finish
    core().ovs_trace_open(None, None)
    recording.close()


def layers(count, width=1024):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


@torch.no_grad()
def test_each_gemm_is_one_use_and_no_bit_changes(finish, device):
    model, x = layers(32, 512), torch.randn(2, 512, device=device)
    expected = copy.deepcopy(model).to(device)(x)
    overspill.offload(model, "12MiB", device=device, pack=False)
    for _ in range(4):
        assert torch.equal(model(x), expected)
    if device == "cuda":
        torch.cuda.synchronize()
    stats, space = overspill.stats(model), finish(model)
    assert [use.name for use in space.uses] == [f"{layer}.weight" for layer in range(32)] * 4
    assert {use.size for use in space.uses} == {MIB}
    last = space.uses[-32:]
    assert sum(use.spilled for use in last) == stats.slow_bytes > 0
    assert all(UseFlags.STAGED in use.how for use in last if use.spilled)
    crossed = sum(fetch.crossed for fetch in space.fetches)
    assert 0 < crossed == pytest.approx(stats.staged_bytes, abs=stats.slot_bytes)


@torch.no_grad()
def test_a_model_that_fits_is_watched_only_for_a_trace(request):
    model = overspill.offload(layers(2, 64), "16MiB", device="cpu")
    assert not operators.gemm_overrides("cpu").is_applied
    overspill.release(model)
    finish = request.getfixturevalue("finish")
    overspill.offload(model, "16MiB", device="cpu")(torch.ones(1, 64))
    assert [use.spilled for use in finish(model).uses] == [0, 0]
    del model
    assert zoo.nothing_is_offloaded()
    assert not operators.gemm_overrides("cpu").is_applied


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4096, 256)
        self.indexed, self.grouped, self.sliced = (
            nn.Parameter(torch.ones(8, 256, 64)) for _ in range(3)
        )

    def forward(self, tokens):
        x = self.table(tokens)
        ends = torch.tensor([0, 0, 0, 3, 3, 3, 3, 3], dtype=torch.int32)
        grouped = torch._grouped_mm(x, self.grouped, ends)
        return self.indexed[tokens % 8], grouped, x[:0] @ self.sliced[1], x @ self.sliced[2]


@torch.no_grad()
def test_only_the_rows_and_experts_that_are_read_count(finish):
    model = overspill.offload(Sparse(), "4MiB", device="cpu")
    model(torch.tensor([1, 1, 4000]))
    used, expert = Counter(), 256 * 64 * 4
    for use in (space := finish(model)).uses:
        used[use.name] += use.size
    assert used == {
        "table.weight": 2048,
        "indexed": 2 * expert,
        "grouped": expert,
        "sliced": expert,
    }
    assert space.names["table.weight"][1] == 4 * MIB


def test_training_is_named(finish, device):
    model = overspill.offload(layers(3), "8MiB", device=device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(2):
        model(torch.ones(2, 1024, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    costs = SpaceCosts(finish(model)).by_name
    for name in ("gradients", "optimizer's state"):
        assert (costs[name].kind, costs[name].staged > 0) == (NameKind.TRAINING, True)


def test_generate_hands_each_option_to_its_child(monkeypatch):
    command = typer.main.get_command(cli.make_app()).commands["generate"]
    given = ["--trace=t.json"]
    for option in command.params:
        if option.opts[0].startswith("--") and option.name != "trace":
            flag = (option.secondary_opts or option.opts)[0]
            given.append(flag if option.is_flag else f"{flag}=7000000")
    given += ["--", "model", "--a prompt"]
    handed = []
    monkeypatch.setattr(
        sys.modules["overspill.cli.generate"],
        "_trace",
        lambda arguments, _: sys.exit(handed.extend(arguments)),
    )
    with pytest.raises(SystemExit):
        command.main(given)
    ours, childs = (command.make_context("", words).params for words in (given, handed[1:]))
    assert childs == ours | {"trace": None}


def test_generate_writes_its_trace_even_if_it_is_killed(here):
    (here.folder / "torch.py").write_text("import os; os.kill(os.getpid(), 9)")
    here.environment["PYTHONPATH"] = str(here.folder)
    done = here.plain([*OVERSPILL, "generate", "model", "w5", "--trace", "t.json"])
    assert done.returncode == -signal.SIGKILL
    assert "the trace in t.json is empty" in done.stderr
    assert read(here.folder / "t.json").command[-2:] == ["model", "w5"]


@torch.no_grad()
def test_a_loaded_model_and_its_cache_are_named(finish, device, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=256, intermediate_size=64, num_hidden_layers=2, head_dim=64
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    model = overspill.load(tmp_path, "4MiB", device=device)
    model.generate(torch.ones(1, 160, dtype=torch.long, device=device), max_new_tokens=2)
    space = finish(model)
    kinds = {use.name: space.names[use.name][0] for use in space.uses}
    assert (kinds["lm_head.weight"], kinds["KV cache, layer 1"]) == (
        NameKind.WEIGHT,
        NameKind.CACHE,
    )


@pytest.mark.gpu
def test_generate(here):
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(2048)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    for part in (tokenizer, zoo.decoder(eos_token_id=None)[0]):
        part.save_pretrained(here.folder / "model")
    options = ["--budget=16MiB", "--max-new-tokens=4", "--device=cuda", "--json"]
    done = here.plain([*OVERSPILL, "generate", "model", "w5", *options, "--trace", "t.json"])
    assert done.returncode == 0, done.stderr
    assert done.stderr.endswith("overspill: the trace is in t.json\n")
    assert len(json.loads(done.stdout)["token_ids"]) == 4
    trace = read(here.folder / "t.json")
    (space,) = trace.spaces
    assert sum(use.name.startswith("lm_head.weight") for use in space.uses) >= 4
    assert space.fetches
    assert "model.layers.*.mlp" in render(trace)
