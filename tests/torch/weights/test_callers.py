"""An offloaded model gives the same bits, however it is called."""

import copy
import inspect
import os
import pickle
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

import overspill
from overspill.torch.weights import autocast
from overspill.torch.weights.interception import interception
from overspill.torch.weights.passes import current_pass
from tests.support import zoo
from tests.support.zoo import MIB, assert_same, assert_same_calls, pair

pytestmark = pytest.mark.usefixtures("several_threads")


def test_two_models_in_one_process(device):
    first, second = pair(zoo.decoder, device), pair(zoo.mlp, device, budget=16 * MIB)
    for _ in range(3):
        assert_same_calls(*first, calls=1)
        assert_same_calls(*second, calls=1)
    assert overspill.stats().budget_bytes == zoo.BUDGET + 16 * MIB
    overspill.release(first[1])
    before = overspill.stats(second[1]).staged_bytes
    assert_same_calls(*second)
    assert overspill.stats(second[1]).staged_bytes > before


def test_autocast(device):
    plain, paged, inputs = pair(zoo.decoder, device)
    with torch.autocast(device, torch.bfloat16):
        assert_same_calls(plain, paged, inputs)


def test_autocast_keeps_no_cast_of_every_weight(device, monkeypatch):
    _, paged, inputs = pair(zoo.mlp, device)
    with torch.autocast(device, torch.bfloat16):
        paged(**inputs).sum().backward()  # training that is over must not count
    casts, limit_cache = [], autocast.limit_cache

    def spy(weight, other):
        casts.append(weakref.ref(weight.untyped_storage()))
        limit_cache(weight, other)

    monkeypatch.setattr(autocast, "limit_cache", spy)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        paged(**inputs)
        assert [cast() for cast in casts] == [None] * 8


def test_inference_mode(device):
    plain, paged, inputs = pair(zoo.decoder, device)
    with torch.inference_mode():
        assert_same_calls(plain, paged, inputs)
    assert_same(paged(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("made_inside", [False, True])
def test_offloading_in_and_around_inference_mode(device, made_inside):
    with torch.inference_mode(made_inside):
        model, inputs = zoo.mlp()
        plain = copy.deepcopy(model).to(device)
    with torch.inference_mode(not made_inside):
        overspill.offload(model, zoo.BUDGET, device=device)
    assert_same_calls(plain, model, {"input": inputs["input"].to(device)})
    assert model[0].weight.is_inference() == made_inside


@pytest.mark.gpu
def test_a_caller_on_its_own_streams():
    plain, paged, _ = pair(lambda: zoo.mlp(layers=16), "cuda")
    x = torch.randn(4096, 1024, device="cuda")
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with torch.no_grad():
        expected = plain(x)
        torch.cuda.synchronize()
        results = []
        for stream in streams * 4:  # the calls overlap on the GPU
            with torch.cuda.stream(stream):
                torch.cuda._sleep(2_000_000)
                results.append(paged(x))
        torch.cuda.synchronize()
    assert_same(results, [expected] * 8)


def test_several_threads(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(torch.no_grad()(lambda _: paged(**inputs)), range(24)))
    assert_same(results, [plain(**inputs)] * 24)


@pytest.mark.parametrize("inside_a_kernel", [False, True])
def test_an_exception_in_mid_forward(device, inside_a_kernel):
    plain, paged, inputs = pair(zoo.mlp, device)
    assert_same_calls(plain, paged, inputs)

    def spoil(module, args):
        if not inside_a_kernel:
            raise RuntimeError("mat1 is unwelcome")
        return args[0][:, :5]

    for layer in paged[::2]:
        with layer.register_forward_pre_hook(spoil), pytest.raises(RuntimeError, match="mat1"):
            paged(**inputs)
        before = overspill.stats(paged).staged_bytes
        assert_same_calls(plain, paged, inputs, calls=1)
        assert overspill.stats(paged).staged_bytes > before


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")
def test_torch_compile(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    compiled = [torch.compile(model, fullgraph=True) for model in (plain, paged)]
    assert_same_calls(*compiled, inputs)
    assert overspill.stats(paged).staged_bytes > 0
    torch.compiler.reset()


def test_a_compiled_function_is_one_call():
    seen = []

    def spy(graph, _):
        return lambda *args: (seen.extend([current_pass(), current_pass()]), graph(*args))[1]

    double = torch.compile(lambda x: x * 2, backend=spy)
    double(torch.ones(1)), double(torch.ones(1))
    assert seen[0] == seen[1] != seen[2] == seen[3]
    torch.compiler.reset()


def test_a_model_may_be_collected_inside_an_override(device, monkeypatch):
    plain, paged, inputs = pair(zoo.mlp, device)
    doomed = [paged]
    del paged
    monkeypatch.setattr(autocast, "limit_cache", lambda *_: doomed.clear())
    assert_same(plain(**inputs), plain(**inputs))
    assert zoo.nothing_is_offloaded()


def test_torch_compile_does_not_trace_the_overrides(device):
    plain, paged, inputs = pair(zoo.mlp, device)

    def run(model, x):
        x = torch.compiler.disable(torch.mm, recursive=False)(x, model[14].weight)
        return model(x)

    with torch.no_grad():
        got = torch.compile(run, backend="eager")(paged, inputs["input"])
        assert_same(got, run(plain, inputs["input"]))
    torch.compiler.reset()


def test_the_python_dispatcher_forgets_an_override_that_was_removed(device):
    """`torch.compile` traces under it. A kernel that it remembered would be a null pointer."""
    with enable_python_dispatcher(), interception(device):
        expected = torch.ones(2, device=device).double()
    with enable_python_dispatcher():
        assert_same(torch.ones(2, device=device).double(), expected)


@pytest.mark.gpu
def test_torch_compile_with_cuda_graphs():
    plain, paged, inputs = pair(zoo.mlp, "cuda")
    compiled = [torch.compile(model, mode="reduce-overhead") for model in (plain, paged)]
    with torch.no_grad():
        for _ in range(5):
            assert_same(*(model(**inputs).clone() for model in compiled))
    torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:A CUDA graph reads more")
def test_cuda_graph_capture():
    plain, paged, inputs = pair(zoo.mlp, "cuda")
    assert_same_calls(plain, paged, inputs)
    doomed = pair(zoo.mlp, "cuda")[1]
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            del doomed  # freeing it now would invalidate the capture
            result = paged(**inputs)
        for _ in range(3):
            for model in (plain, paged):
                for weight in model.parameters():
                    weight.data *= 1.25
            graph.replay()
            assert_same(result, plain(**inputs))
            assert_same_calls(plain, paged, inputs, calls=1)
    assert overspill.stats().budget_bytes == zoo.BUDGET


@pytest.mark.parametrize("build", [zoo.decoder, zoo.convolutional_net])
def test_gradients_and_steps(build, device):
    plain, paged, inputs = pair(build, device, budget=16 * MIB)
    losses = []
    for model in (plain, paged):
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01)
        losses.append([])
        for _ in range(4):
            optimizer.zero_grad()
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                loss = model(**inputs)[0].square().mean()
            loss.backward()
            optimizer.step()
            losses[-1].append(loss)
    assert_same(losses[1], losses[0])
    assert_same(*([weight.grad for weight in model.parameters()] for model in (paged, plain)))
    assert_same(paged.state_dict(), plain.state_dict())


def test_gradients_with_checkpointing_and_autocast(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    for model in (plain, paged):
        with torch.autocast(device, torch.bfloat16):
            x = checkpoint_sequential(model, 2, inputs["input"], use_reentrant=False)
            with torch.no_grad():
                model(x)
            loss = model(x).float().sum()  # a second use, through autocast's cache
        loss.backward()
    assert_same(*([weight.grad for weight in model.parameters()] for model in (paged, plain)))


def test_a_dispatch_mode_sees_what_it_saw_before(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    seen = []
    for model in (plain, paged):
        with FlopCounterMode(display=False) as counter:
            seen.append((model(**inputs), counter.get_total_flops()))
    assert_same(seen[1], seen[0])
    assert seen[1][1] == seen[0][1] > 0


def test_copies_are_ordinary_models(device):
    plain, paged, inputs = pair(zoo.mlp, device)
    with pytest.warns(
        overspill.OverspillWarning, match=r"putting 3\d.* MiB of offloaded"
    ) as warned:
        twins = copy.deepcopy(paged), pickle.loads(pickle.dumps(paged))
    assert len(warned) == 1
    for twin in twins:
        assert overspill.stats(twin).budget_bytes == 0
        assert_same(twin(**inputs), plain(**inputs))
    assert_same_calls(plain, paged, inputs)


def test_a_forked_child_and_its_parent_do_not_free_each_others_weights():
    models = [overspill.offload(nn.Embedding(4096, 1024), 4 * MIB, device="cpu") for _ in range(2)]
    rows = torch.tensor([5, 4000])
    expected = [model(rows).tolist() for model in models]
    wait, go = os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        same = [model(rows).tolist() for model in models] == expected
        models.clear()
        os._exit(0 if same else 1)
    overspill.release(models[1])
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert models[0](rows).tolist() == expected[0]


@pytest.mark.slow
def test_ctrl_c_anywhere_in_a_call_leaves_staging_whole(device, monkeypatch):
    """Python runs a signal's handler as a function starts, or as one returns.

    Try each such place on its first two visits, and on its last.
    """
    plain, paged, inputs = pair(zoo.mlp, device)
    assert_same_calls(plain, paged, inputs)
    package = os.path.dirname(overspill.__file__)  # noqa: PTH120
    # Calls that are cut short make the first layers look hot, and a plan for that stages nothing.
    monkeypatch.setattr("overspill.policy.weights.placement.worth_moving", lambda *_: False)

    def interrupt_at(count):
        def profile(frame, event, _):
            ours = event in ("call", "c_return") and frame.f_code.co_filename.startswith(package)
            resumed = frame.f_code.co_flags & inspect.CO_GENERATOR  # perhaps only to be closed
            if ours and not resumed:
                places.append((frame.f_code, frame.f_lasti, frame.f_back.f_lasti))
                if len(places) == count:
                    raise KeyboardInterrupt

        places = []
        sys.setprofile(profile)
        try:
            with torch.no_grad():
                paged(**inputs)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return places

    visits = {}
    for count, place in enumerate(interrupt_at(0), 1):
        visits.setdefault(place, []).append(count)
    for count in sorted({n for each in visits.values() for n in (*each[:2], each[-1])}):
        interrupt_at(count)
        before = overspill.stats(paged)
        assert_same_calls(plain, paged, inputs, calls=1)
        assert overspill.stats(paged).staged_bytes - before.staged_bytes >= before.slow_bytes
    assert len(visits) > 100
    overspill.release(paged)
    assert zoo.nothing_is_offloaded()
