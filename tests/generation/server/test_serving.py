"""Who may call the server, and what happens when many do, go away or fail."""

import asyncio
import contextlib
import http.client
import json
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

import overspill
from overspill.generation.embeddings import embed, read_pooling
from overspill.generation.models import TextCheckpoint, TextModel, load_models
from overspill.generation.prompts import Prompter
from overspill.generation.server.endpoint import LARGEST_BODY
from overspill.generation.server.scheduler import Scheduler
from overspill.torch.loading.settings import OffloadSettings, choose_device
from overspill.torch.weights.registry import weights_of
from tests.support import text_models
from tests.support.daemons import Machine
from tests.support.text_models import alone, build, byte_tokenizer, serving, text_model
from tests.torch.loading.checkpoints import change_json

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER = byte_tokenizer()


def connect(client):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port))


def call(client, path, body=None, **headers):
    with connect(client) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        return (response := connection.getresponse()).status, response.read().decode()


def metric(client, name, **labels):
    families = text_string_to_metric_families(call(client, "/metrics")[1])
    samples = (s for each in families for s in each.samples if s.name == f"overspill_{name}")
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def expected_text(module, prompt, count, tokenizer=TOKENIZER, **options):
    return tokenizer.decode(alone(module, prompt, count, **options)[0], skip_special_tokens=True)


def on_the_cpu(*sources):
    return load_models(sources, None, OffloadSettings(device=choose_device("cpu"), budget="8MiB"))


def test_web_pages_and_malformed_requests_are_refused():
    with serving(text_model("m", build())) as client:
        own = f"127.0.0.1:{client.base_url.port}"
        post, nested = "/v1/completions", '{"prompt": ' + "[" * 100_000
        for status, path, body, headers in [
            (403, post, "{}", {"Origin": "http://page.invalid"}),
            (403, post, "{}", {"Origin": "null"}),
            (403, post, "{}", {"Origin": "http://127.0.0.1:1"}),
            (403, "/metrics", None, {"Sec-Fetch-Site": "cross-site"}),
            (403, post, "{}", {"Host": "page.invalid", "Origin": "http://page.invalid"}),
            (400, post, "{", {}),
            (400, post, "[]", {}),
            (400, post, nested, {}),
            (400, post, b'{"model": "m", "prompt": "\xff"}', {}),
            (400, post, r'{"model": "m", "prompt": "\ud800"}', {}),
            (413, post, "", {"Content-Length": str(LARGEST_BODY + 1)}),
            (413, post, iter([b" " * LARGEST_BODY, b"{}"]), {}),
            (404, "/v1/images", None, {}),
            (405, post, None, {}),
        ]:
            got, text = call(client, path, body, **headers)
            assert (got, *json.loads(text)["error"]) == (status, "message", "type", "param", "code")
        for host in (own, "localhost:1", "[::1]:1"):
            assert call(client, "/health", Host=host, Origin=f"http://{host}")[0] == 200


def test_half_a_body_is_refused_after_a_pause(monkeypatch):
    monkeypatch.setattr("overspill.generation.server.endpoint.LONGEST_PAUSE_SECONDS", 0.05)
    with serving(text_model("m", build())) as client:
        status, text = call(client, "/v1/completions", "{", **{"Content-Length": "9"})
    assert (status, "paused" in text) == (408, True)


def test_a_key_is_needed_for_all_but_health():
    with serving(text_model("m", build()), key="secret") as client:
        assert client.models.retrieve("m").id == "m"
        for key in ("secre", "secrets"):
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key=key).completions.create(model="m", prompt="a")
        assert [call(client, path)[0] for path in ("/health", "/metrics")] == [200, 401]
        assert call(client, "/metrics", Authorization="Bearer é")[0] == 401
        assert call(client, "/metrics", Authorization="bearer secret", Host="a.invalid")[0] == 200


def test_a_bad_address_is_refused_before_any_model_is_read(run, monkeypatch):
    monkeypatch.delenv("OVERSPILL_API_KEY", raising=False)
    assert "needs a key" in run("serve", "none", "--host", "0.0.0.0")[2]
    assert "no spaces" in run("serve", "none", "--api-key", "")[2]
    with serving(text_model("m", build())) as client:
        status, _, errors = run("serve", "none", "--port", client.base_url.port)
    assert (status, "already in use" in errors) == (2, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_a_client_that_goes_away_frees_its_work(stream):
    models, may_go = [text_model(name, build()) for name in "ab"], threading.Event()
    passes = []

    def hold(*_):
        passes.append(may_go.wait())

    models[0].module.register_forward_pre_hook(hold)
    with serving(*models, most_requests=2) as client, contextlib.ExitStack() as stack:
        stack.callback(may_go.set)
        with connect(client) as running, connect(client) as waiting:
            for connection, name, state in ((running, "a", "running"), (waiting, "b", "waiting")):
                body = {"model": name, "prompt": "a", "max_tokens": 200, "stream": stream}
                connection.request("POST", "/v1/completions", json.dumps(body))
                wait_until(lambda state=state: metric(client, f"requests_{state}") == 1)
            with pytest.raises(openai.RateLimitError):
                client.completions.create(model="a", prompt="a")
        wait_until(lambda: metric(client, "requests_total", status="499") == 2)
        assert metric(client, "requests_waiting") == 0
        may_go.set()
        wait_until(lambda: metric(client, "requests_running") == 0)
        assert metric(client, "generated_tokens_total") == len(passes) <= 1
        assert client.completions.create(model="a", prompt="a").usage.completion_tokens == 16


@pytest.mark.parametrize(("size", "status"), [(1 << 60, 503), (-1, 500)])
def test_a_failure_ends_only_its_own_request(monkeypatch, collects_quickly, size, status):
    model, plain = text_model("m", build()), build()
    update = transformers.DynamicLayer.update

    def fail(self, keys, *args, **kwargs):
        if self.get_seq_length() + keys.shape[2] > 40:
            torch.empty(size, dtype=torch.uint8)
        return update(self, keys, *args, **kwargs)

    def ask(length):
        try:
            chunks = client.completions.create(model="m", prompt=[9] * length, stream=True)
            return "".join(chunk.choices[0].text for chunk in chunks)
        except openai.APIError as failure:
            return getattr(failure, "status_code", "in the stream"), failure.type

    monkeypatch.setattr(transformers.DynamicLayer, "update", fail)
    with serving(model) as client, ThreadPoolExecutor(4) as pool:
        results = [*pool.map(ask, [5, 50, 30, 20]), ask(5)]
    good = [expected_text(plain, [9] * length, 16) for length in (5, 20)]
    failures = [(status, "server_error"), ("in the stream", "server_error")]
    assert results == [good[0], *failures, good[1], good[0]]


def test_models_take_turns_and_neither_starves():
    async def scenario():
        scheduler, started, ends = Scheduler(), [], {}

        async def request(name):
            def work(emit, _):
                emit(name)
                ends[name].wait()

            async for result in scheduler.run(name[0], work):
                started.append(result)

        async def step(arriving="", ending=""):
            for name in arriving.split():
                ends[name] = threading.Event()
                tasks[name] = asyncio.create_task(request(name))
            for name in ending.split():
                ends[name].set()
                await tasks.pop(name)
            await asyncio.sleep(0)
            while len(running := {*started} & {*tasks}) < scheduler.running:
                await asyncio.sleep(0.001)
            return " ".join(sorted(running))

        tasks = {}
        try:
            assert await step("a1 a2 b1 a3 b2") == "a1 a2"
            assert await step(ending="a1") == "a2"
            assert await step(ending="a2") == "b1 b2"
            assert await step("b3 " + " ".join(f"a{n}" for n in range(10, 18))) == "b1 b2"
            assert await step(ending="b1 b2") == "a10 a11 a12 a13 a14 a15 a16 a3"
            assert await step("a4", "a10 a11 a12 a13 a14 a15 a16 a3") == "a17"
            assert await step(ending="a17") == "b3"
            assert await step(ending="b3") == "a4"
            assert await step(ending="a4") == ""
        finally:
            for end in ends.values():
                end.set()
            scheduler.close()

    asyncio.run(scenario())


def test_the_model_that_is_asked_for_takes_over_the_budget(tmp_path, device, isolated):
    # Such a weight nearly fills its page, so the two models share no block.
    size = {"hidden_size": 64, "intermediate_size": 16000, "eos_token_id": None}
    names = [text_models.save(tmp_path / kind, kind, **size) for kind in ("llama", "qwen2")]
    plain = [transformers.AutoModelForCausalLM.from_pretrained(n).to(device) for n in names]
    expected = [expected_text(each, [9, 8], 14) for each in plain]
    settings = OffloadSettings(device=choose_device(device), budget="18MiB", pack=False)
    models = load_models([*map(TextCheckpoint, names)], None, settings)
    for name in names:
        (tmp_path / name / "model.safetensors").unlink()

    def ask(index):
        return client.completions.create(model=names[index], prompt=[9, 8], max_tokens=14)

    with serving(*models) as client, ThreadPoolExecutor(3) as pool:
        for index in (0, 1, 0):
            assert {each.choices[0].text for each in pool.map(ask, [index] * 3)} == {
                expected[index]
            }
            spilled = [sum(w.spilled_bytes for w in weights_of(each.module)) for each in models]
            assert spilled[index] < spilled[1 - index]
    assert overspill.stats(models[0].module).peak_fast_bytes <= 18 << 20


def test_an_encoder_is_pooled_as_sentence_transformers_says(tmp_path):
    config = transformers.RobertaConfig(
        vocab_size=258, hidden_size=24, num_hidden_layers=1, intermediate_size=8
    )
    (plain := transformers.RobertaModel(config).eval()).save_pretrained(tmp_path)
    change_json(tmp_path / "config.json", architectures=["RobertaForMaskedLM"])  # as some have
    TOKENIZER.save_pretrained(tmp_path)
    (tmp_path / "pool").mkdir()
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (tmp_path / "pool/config.json").write_text(json.dumps(flags))
    modules = [{"type": "models.Transformer", "path": ""}, {"type": "m.Pooling", "path": "pool"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    source = TextCheckpoint(name := str(tmp_path), may_only_embed=True)
    with serving(*on_the_cpu(source)) as client:
        assert client.embeddings.create(model=name, input=[5] * 510).usage.prompt_tokens == 510
        with pytest.raises(openai.BadRequestError, match="context of 510"):
            client.embeddings.create(model=name, input=[5] * 511)
        (item,) = client.embeddings.create(model=name, input=[5, 6, 7]).data
        with pytest.raises(openai.BadRequestError, match="generates no text"):
            client.completions.create(model=name, prompt="a")
        with pytest.raises(openai.BadRequestError, match="24 dimensions"):
            client.embeddings.create(model=name, input="a", dimensions=8)
    with torch.no_grad():
        first = plain(torch.tensor([[5, 6, 7]]))[0][0, 0]
    assert item.embedding == torch.nn.functional.normalize(first, dim=0).tolist()
    (tmp_path / "modules.json").write_text(json.dumps([*modules, {"type": "Dense", "path": "d"}]))
    with pytest.raises(overspill.ArgumentError, match="cls and Dense"):
        read_pooling(source.checkpoint.location).mode()


def test_a_bare_decoder_is_pooled_by_its_last_token():
    module = build().model
    with torch.no_grad():
        last = module(torch.tensor([[5, 6, 7]]))[0][0, -1].float()
    assert torch.equal(embed(module, [5, 6, 7], None), torch.nn.functional.normalize(last, dim=0))


def test_the_context_has_another_name_in_mpt():
    assert Prompter(TOKENIZER, transformers.MptConfig(max_seq_len=99)).context == 99


def test_a_checkpoints_generation_config_is_followed(tmp_path):
    name, prompt = text_models.save(tmp_path), [*range(40, 60)] * 2
    tokens, _ = alone(transformers.AutoModelForCausalLM.from_pretrained(name), prompt, 12)
    last = next(n for n in range(3, 12) if tokens[n] < 94 and tokens[n] not in tokens[:n])  # ASCII
    defaults = {"stop_strings": [TOKENIZER.decode(tokens[last])], "forced_eos_token_id": 256}
    defaults |= {"cache_implementation": "dynamic", "prompt_lookup_num_tokens": 3}
    change_json(tmp_path / "generation_config.json", _from_model_config=False, **defaults)
    with serving(*on_the_cpu(TextCheckpoint(name))) as client:
        cut, stopped = (
            client.completions.create(model=name, prompt=prompt, max_tokens=n).choices[0]
            for n in (2, 16)
        )
    assert (cut.finish_reason, stopped.finish_reason) == ("length", "stop")
    assert stopped.text == TOKENIZER.decode(tokens[: last + 1], skip_special_tokens=True)


@pytest.mark.slow
def test_32_clients_of_a_real_model_get_what_each_would_alone(device, replays):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    except OSError:
        pytest.skip(f"needs {REAL_MODEL} from the Hugging Face Hub")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # few CPUs are quick with bf16
    module = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=dtype).to(device)
    prompts = ["Paris is", "Once upon", "def", "Memory"]
    sampled = {"temperature": 0.8, "chunk": None, "do_sample": True}
    expected = [
        expected_text(module, tokenizer.encode(prompt), 2, tokenizer, seed=seed, **sampled)
        for seed, prompt in enumerate(prompts)
    ]
    overspill.offload(module, "448MiB" if device == "cpu" else "128MiB")

    def ask(number):
        seed, leaves = number % 4, number % 5 == 4
        request = {"model": "real", "prompt": prompts[seed], "temperature": 0.8, "seed": seed}
        if number % 2 and not leaves:
            return client.completions.create(**request, max_tokens=2).choices[0].text
        limit = 4000 if leaves else 2
        with client.completions.create(**request, max_tokens=limit, stream=True) as chunks:
            texts = (chunk.choices[0].text for chunk in chunks)
            return expected[seed].startswith(next(texts)) if leaves else "".join(texts)

    model = TextModel("real", module, Prompter(tokenizer, module.config))
    with serving(model) as client, ThreadPoolExecutor(32) as pool:
        results = list(pool.map(ask, range(32)))
        wait_until(lambda: metric(client, "requests_running") == 0)
        assert metric(client, "requests_total", status="499") == 6
        assert metric(client, "generated_tokens_total") < 26 * 2 + 6 * 20
    assert results == [n % 5 == 4 or expected[n % 4] for n in range(32)]
    assert max(replays) > 2


@pytest.fixture
def lines(monkeypatch):
    """Return a queue of what the command says. Its signal handlers are undone afterwards."""
    monkeypatch.setattr("overspill.cli.serve.say", (said := queue.Queue()).put)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    yield said
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_the_command_lets_an_answer_finish_on_sigterm(run, tmp_path, monkeypatch, lines):
    name = text_models.save(tmp_path, eos_token_id=None)
    monkeypatch.setenv("OVERSPILL_API_KEY", "secret")

    def ask():
        with text_models.client_for(lines.get(timeout=60).split()[-1], "secret") as client:
            try:
                assert call(client, "/v1/models")[0] == 401
                options = {"stream": True, "stream_options": {"include_usage": True}}
                chunks = client.completions.create(model=name, prompt="a", max_tokens=99, **options)
            finally:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            return list(chunks)[-1].usage.completion_tokens

    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(ask)
        status, *_ = run("serve", name, "--port=0", "--budget=8MiB", "--device=cpu")
    assert (status, asked.result()) == (0, 99)


def test_the_command_joins_the_daemon_with_its_quota(run, tmp_path, monkeypatch, lines):
    name = text_models.save(tmp_path, eos_token_id=None)

    def ask():
        with text_models.client_for(lines.get(timeout=60).split()[-1], "none") as client:
            try:
                answer = client.completions.create(model=name, prompt="a", max_tokens=3)
                return answer.usage.completion_tokens, machine.tenants()["served"]["quota_bytes"]
            finally:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    with contextlib.closing(Machine(tmp_path, "cpu", None)) as machine:
        monkeypatch.setenv("OVERSPILL_SOCKET", str(machine.start().socket))
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(ask)
            options = "--port=0", "--quota=8MiB", "--name=served", "--device=cpu"
            status, *_ = run("serve", name, *options)
    assert (status, asked.result()) == (0, (3, 8 << 20))
