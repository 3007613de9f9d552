"""Any operator that only reads a weight gets it prefetched, and no other is given a slot."""

import copy
import itertools
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import overspill
from overspill.torch.weights.interception import interception
from overspill.torch.weights.registry import weights_of
from overspill.torch.weights.schema_overrides import schema_overrides
from tests.support.layer_stacks import (
    LAYERS,
    WIDTH,
    Layer,
    assert_prefetched,
    matrix,
    models,
    settled_pass,
)
from tests.support.zoo import MIB, assert_same, assert_same_calls, pair

_names = itertools.count()


@pytest.fixture
def define():
    """Define an operator as a C++ extension would, with nothing that checks its schema."""
    library = torch.library.Library(f"overspill_test_{next(_names)}", "DEF")

    def define(kernel, schema="(Tensor x, Tensor w) -> Tensor"):
        library.define(f"op{schema}")
        library.impl("op", kernel, "CompositeExplicitAutograd")
        return getattr(torch.ops, library.ns).op

    yield define
    library._destroy()


def by_pointer(x, w):
    """No other operator sees the weight here."""
    w.data_ptr()
    return x @ torch.empty_like(w).copy_(w)


def scaled_mm(x, w):
    one = torch.ones((), device=x.device)
    return torch._scaled_mm(x.to(w.dtype), w.t(), one, one, out_dtype=torch.bfloat16)[:, :WIDTH]


CALLS = {
    "scaled_mm": (scaled_mm, torch.float8_e4m3fn),
    "int_mm": (lambda x, w: torch._int_mm((x * 9).char(), w.t())[:, :WIDTH] / 999, torch.int8),
    "mv": (lambda x, w: x + torch.mv(w, x[0]), torch.float32),
    "cast": (lambda x, w: x @ w.float()[:WIDTH], torch.bfloat16),
    "reduction": (lambda x, w: x + w.sum(0), torch.float32),
    "elementwise": (lambda x, w: x @ w.sin(), torch.float32),
    "times a number": (lambda x, w: x @ (w * 0.01)[:WIDTH], torch.int8),
    "times a tensor": (lambda x, w: x @ (w * x[0]), torch.float32),
    "masked": (lambda x, w: x @ (w & 15)[:WIDTH].float() / 99, torch.int8),
    "shifted": (lambda x, w: x @ (w >> (x[0] > 0).int()).float() / 99, torch.int32),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_aten_operator(packing_device, name):
    rows = 32 if packing_device == "cuda" else 2  # 8-bit GEMMs are slow on many CPUs
    assert_prefetched(*models(packing_device, *CALLS[name], rows=rows))


@pytest.mark.parametrize("name", ["mv", "cast"])
def test_on_the_cpu_back_end(name):
    staged, zero_copy = settled_pass(*models("cpu", *CALLS[name]))
    assert (staged > 16 * MIB, zero_copy) == (True, 0)


def test_a_custom_operator(packing_device, define):
    assert_prefetched(*models(packing_device, define(by_pointer), torch.float32))


def test_a_custom_operator_with_two_weights_and_no_result(packing_device, define):
    def kernel(x, w, scales, out):
        out.copy_(by_pointer(by_pointer(x, w), scales))

    op = define(kernel, "(Tensor x, Tensor w, Tensor scales, Tensor(a!) out) -> ()")

    def call(x, *weights):
        op(x, *weights, out := torch.empty_like(x))
        return out

    assert_prefetched(*models(packing_device, call, torch.float32, torch.float32))


def test_an_operator_that_is_defined_later_and_then_again(packing_device):
    name, ops = f"overspill_test_{next(_names)}::op", []
    plain, paged, inputs = models(packing_device, lambda *args: ops[-1](*args), torch.float32)
    for factor in (1, 2):
        schema = "(Tensor x, Tensor w) -> Tensor"
        kernel = partial(lambda factor, x, w: by_pointer(x, w) * factor, factor)
        ops.append(torch.library.custom_op(name, kernel, mutates_args=(), schema=schema))
        assert_prefetched(plain, paged, inputs)


def test_an_operator_that_is_defined_again_to_write(packing_device):
    name, ops = f"overspill_test_{next(_names)}::op", []
    plain, paged, inputs = models(packing_device, lambda *args: ops[-1](*args), torch.float32)
    schema = "(Tensor x, Tensor w) -> Tensor"
    ops.append(torch.library.custom_op(name, by_pointer, mutates_args=(), schema=schema))
    assert_prefetched(plain, paged, inputs)
    schema = "(Tensor x, Tensor(a!) w) -> Tensor"
    ops.append(torch.library.custom_op(name, UNSOUND["writes"], mutates_args=["w"], schema=schema))
    with torch.no_grad():
        for _ in range(3):
            assert_same(paged(**inputs), plain(**inputs))
    assert_same(list(paged.parameters()), list(plain.parameters()))


def test_a_custom_operator_sees_the_weights_class_and_attributes(packing_device, define):
    def kernel(x, w):
        assert isinstance(w, nn.Parameter)
        return by_pointer(x, w) * w.factor

    plain, paged, inputs = models(packing_device, define(kernel), torch.float32)
    for model in (plain, paged):
        for number, weight in enumerate(model.parameters()):
            weight.factor = number + 1
    assert_prefetched(plain, paged, inputs)


def test_autocast_that_is_turned_on_later(packing_device):
    def call(x, w):
        return functional.linear(x.double().float(), w)  # a cast that sees no weight is removed

    plain, paged, inputs = models(packing_device, call, torch.float32)
    assert_prefetched(plain, paged, inputs)
    assert "aten::_to_copy" not in schema_overrides(packing_device)._removers
    with torch.autocast(packing_device, torch.bfloat16):
        staged, zero_copy = settled_pass(plain, paged, inputs)
    assert (staged, zero_copy) == (overspill.stats(paged).slow_bytes, 0)


NUMBERS = (True, 3, -300, 2**63 + 1, 0.1, 1e300, 2 - 1j)
ON_NUMBERS = (torch.mul, torch.div, torch.sub, torch.bitwise_and, torch.remainder, torch.xlogy)


def test_numbers_keep_their_type_promotion_and_precision(device):
    def outcomes():
        dtypes = (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64)
        for function, number, dtype in itertools.product(ON_NUMBERS, NUMBERS, dtypes):
            values = torch.arange(1, 9, device=device).to(dtype)
            for operands in ((values, number), (number, values), (values[2], number)):
                try:
                    result = function(*operands)
                    yield result.dtype, repr(result.tolist())
                except (RuntimeError, TypeError, OverflowError, ValueError) as error:
                    yield type(error)

    expected = list(outcomes())
    with interception(device):
        assert "aten::mul.Tensor" in schema_overrides(device)._removers
        assert list(outcomes()) == expected


KEPT = []
UNSOUND = {
    "writes": lambda x, w: x @ w.mul_(0.5),
    "reorders": lambda x, w: x @ w.copy_(w.roll(1, 0)),
    "keeps": lambda x, w: (KEPT.append(w.t()), by_pointer(x, w))[1],
    "returns a view": lambda x, w: w[: len(x)],
}


@pytest.mark.parametrize("name", UNSOUND)
def test_an_operator_that_breaks_its_schema_gets_the_weight_itself(packing_device, define, name):
    op = define(UNSOUND[name])
    plain, paged, inputs = models(packing_device, lambda x, w: op(x, w) + x, torch.float32)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", overspill.OverspillWarning)
        for _ in range(4):
            assert_same(paged(**inputs), plain(**inputs))
    assert_same(list(paged.parameters()), list(plain.parameters()))
    assert_same([x := inputs["input"], *KEPT[-2 * LAYERS : -LAYERS]], [x, *KEPT[-LAYERS:]])
    KEPT.clear()


@pytest.mark.filterwarnings("ignore::overspill.OverspillWarning")
@pytest.mark.parametrize("deed", [lambda w: w.mul_(0.5), lambda w: w[7].neg_(), KEPT.append])
@pytest.mark.parametrize("layer", range(3))
def test_an_operator_that_breaks_its_schema_only_later(packing_device, define, deed, layer):
    calls = []

    def kernel(x, w):
        if calls and calls.pop():
            deed(w)
        return by_pointer(x, w)

    plain, paged, inputs = models(packing_device, define(kernel), torch.float32)
    assert_prefetched(plain, paged, inputs)
    for model in (plain, paged):
        calls += [True] + [False] * layer
        model(**inputs)
    assert_same_calls(plain, paged, inputs)
    assert_same(list(paged.parameters()), list(plain.parameters()))
    assert_same([x := inputs["input"], *KEPT[1:]], [x, *KEPT[:1]])
    KEPT.clear()


@pytest.mark.filterwarnings("ignore::overspill.OverspillWarning")
def test_a_view_of_a_slot_that_is_kept_is_refused(packing_device, define):
    op = define(lambda x, w: (KEPT and KEPT.append(w.t()), by_pointer(x, w))[1])
    plain, paged, inputs = models(packing_device, op, torch.float32, share=0.3)
    assert_prefetched(plain, paged, inputs)
    KEPT.append(None)
    with pytest.raises(overspill.OverspillError, match=r"kept a view of the weight '\d+.w0'"):
        paged(**inputs)
    assert_same_calls(plain, paged, inputs)
    KEPT.clear()


@pytest.mark.filterwarnings("ignore::overspill.OverspillWarning")
def test_a_write_before_an_error_reaches_the_weight(packing_device, define):
    doomed = []
    op = define(lambda x, w: (w.neg_(), 1 / 0) if doomed else by_pointer(x, w))
    plain, paged, inputs = models(packing_device, op, torch.float32, share=0.3)
    assert_prefetched(plain, paged, inputs)
    weights = {weight.name: weight for weight in weights_of(paged)}
    index = next(index for index in range(LAYERS) if weights[f"{index}.w0"].spilled_bytes)
    doomed.append(True)
    for model in (plain, paged):
        with pytest.raises(ZeroDivisionError):
            model[index](**inputs)
    doomed.clear()
    assert_same(list(paged.parameters()), list(plain.parameters()))
    assert_same_calls(plain, paged, inputs)


@pytest.mark.filterwarnings("ignore::overspill.OverspillWarning", "ignore:.*an autograd kernel")
@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("kernel", [lambda x, w: x + w.sum(0), lambda x, w: x @ w.t()])
def test_autograd_within_an_operator_sees_the_weight(packing_device, define, kernel, is_trained):
    plain, paged, inputs = models(packing_device, define(kernel), torch.float32)
    with torch.no_grad():
        assert_same_calls(plain, paged, inputs)
    gradients = []
    for model in (plain, paged):
        x = inputs["input"].clone().requires_grad_()
        trained = model.requires_grad_().parameters() if is_trained else ()
        gradients.append(torch.autograd.grad(model(x).sum(), [x, *trained]))
    assert_same(*gradients)


def test_an_operator_may_cache_by_version(packing_device, define):
    def kernel(x, w):
        if getattr(w, "cached", (None,))[0] != w._version:
            w.cached = w._version, torch.empty_like(w).copy_(w).max().item()
        return by_pointer(x, w) * w.cached[1]

    plain, paged, inputs = models(packing_device, define(kernel), torch.float32)
    for _ in range(3):
        assert_prefetched(plain, paged, inputs)
        for weight in (*plain.parameters(), *paged.parameters()):
            weight.mul_(2)


def test_an_operator_may_cache_by_id_and_on_the_weight(packing_device, define):
    largest = {}

    def kernel(x, w):
        w.calls = getattr(w, "calls", 0) + 1
        if id(w) not in largest:
            largest[id(w)] = torch.empty_like(w).copy_(w).max().item()
        return by_pointer(x, w) * largest[id(w)]

    plain, paged, inputs = models(packing_device, define(kernel), torch.float32)
    assert_prefetched(plain, paged, inputs)
    before = [weight.calls for weight in paged.parameters()]
    paged(**inputs)
    assert [weight.calls - 1 for weight in paged.parameters()] == before


def test_a_view_that_is_returned_only_sometimes_is_of_the_weight(packing_device, define):
    views = []
    op = define(lambda x, w: w[3:, 5:] if views else by_pointer(x, w))

    def call(x, w):
        if views:
            views.append(op(x, w))
            return x
        return op(x, w)

    plain, paged, inputs = models(packing_device, call, torch.float32)
    assert_prefetched(plain, paged, inputs)
    views.append(None)
    paged(**inputs)
    assert_same(views[1:], [weight[3:, 5:] for weight in plain.parameters()])
    views[-1].zero_()
    assert not paged[-1].w0[3:, 5:].any()
    views.clear()  # PyTorch keeps the kernel for good


@pytest.mark.gpu
def test_an_operator_that_caches_by_address_gets_the_weight_itself(define):
    cache = {}

    def kernel(x, w):
        return by_pointer(x, w) + cache.setdefault(w.data_ptr(), w[0].clone())

    plain, paged, inputs = models("cuda", define(kernel), torch.float32)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", overspill.OverspillWarning)
        results = [paged(**inputs) for _ in range(3)]
        assert_same(results, [plain(**inputs)] * 3)


def test_threads_that_read_a_weight_at_once_leave_it_in_its_buffer(packing_device, define):
    op = define(lambda x, w: x + w.data_ptr() * 0)
    plain, paged, inputs = models(packing_device, op, torch.float32, share=0.9)
    assert_same_calls(plain, paged, inputs)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: paged(**inputs), range(60)))
    assert_same(results, [plain(**inputs)] * 60)
    assert overspill.stats(paged).exposed_bytes == 0


def test_an_output_that_is_the_weight_is_a_write(packing_device):
    plain, paged, inputs = models(packing_device, functional.linear, torch.float32)
    for _ in range(2):
        assert_same_calls(plain, paged, inputs)
        for weight in (*plain.parameters(), *paged.parameters()):
            torch.sin(weight, out=weight)
    assert overspill.stats(paged).exposed_bytes == LAYERS * 4 * MIB


def test_zero_copy_reads_are_counted_by_operator_and_warned_of_once(packing_device, define):
    op = define(UNSOUND["keeps"])
    plain, paged, inputs = models(packing_device, op, torch.float32)
    name = op.default.name()
    with pytest.warns(overspill.OverspillWarning, match=f"^{name} reads .* zero-copy") as caught:
        staged, zero_copy = settled_pass(plain, paged, inputs)
    assert len(caught) == 1
    assert (staged, zero_copy) == (0, overspill.stats(paged).slow_bytes)
    assert [*overspill.stats(paged).zero_copy_operators] == [name]
    KEPT.clear()


SPARSE = {
    "aten::index_select": lambda w, rows: torch.index_select(w, 0, rows),
    "aten::embedding": lambda w, rows: functional.embedding(rows, w),
    "aten::gather": lambda w, rows: torch.gather(w, 0, rows[:, None].expand(-1, WIDTH)),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_read_stays_zero_copy(packing_device, name):
    def call(x, w):
        return x + SPARSE[name](w, torch.arange(len(x), device=x.device))

    plain, paged, inputs = models(packing_device, call, torch.float32)
    staged, zero_copy = settled_pass(plain, paged, inputs)
    assert staged == 0
    assert zero_copy == overspill.stats(paged).slow_bytes * 32 // WIDTH
    assert [*overspill.stats(paged).zero_copy_operators] == [name]


@pytest.fixture
def bnb():
    """Its import may log an exception, whose traceback would keep a test's models alive."""
    return pytest.importorskip("bitsandbytes")


def test_lora_on_a_4_bit_base_prefetches_in_the_backward_pass_too(bnb, packing_device):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = bnb.nn.Linear4bit(2048, 2048, False, torch.float32, quant_type="nf4")
            self.base.to(packing_device)
            self.adapter = nn.Parameter(torch.randn(2048, device=packing_device))

        def forward(self, x):
            return self.base(x * self.adapter)

    plain = nn.Sequential(*(Adapted() for _ in range(10)))
    paged = overspill.offload(
        copy.deepcopy(plain), 16 * MIB, device=packing_device, only_weights=True
    )
    x = torch.randn(8, 2048, device=packing_device)
    for _ in range(4):
        losses = [model(x).square().sum() for model in (plain, paged)]
        before = overspill.stats(paged)
        for loss in losses:
            loss.backward()
        assert_same([each.adapter.grad for each in paged], [each.adapter.grad for each in plain])
    after = overspill.stats(paged)
    assert after.staged_bytes - before.staged_bytes > 6 * MIB
    assert (after.zero_copy_bytes, after.exposed_bytes) == (before.zero_copy_bytes, 0)


def test_pytorchs_samples_give_the_same_results_and_gradients(device):
    program = Path(__file__).with_name("operator_samples.py")
    command = [sys.executable, program, device, "1", "float32"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_repeated_call_follows_each_change_of_its_arguments(packing_device, define):
    op = define(
        lambda x, w, scales: by_pointer(x, w) * (1 if scales is None else scales[:WIDTH]),
        "(Tensor x, Tensor w, Tensor? scales) -> Tensor",
    )
    ways = [
        lambda x, w, scales: op(x, w, scales),
        lambda x, w, scales: op(x, w.t(), scales),
        lambda x, w, scales: op(x, w, scales[7:]),
        lambda x, w, scales: op(x, w, None),
        lambda x, w, scales: op(w[: len(x)], w, -scales),
    ]

    def build():
        weights = ({"w": matrix(), "scales": torch.randn(64 * WIDTH)} for _ in range(LAYERS))
        layers = (Layer(lambda *args: ways[0](*args), **each) for each in weights)
        return nn.Sequential(*layers), {"input": torch.randn(2, WIDTH)}

    plain, paged, inputs = pair(build, packing_device, 32 * MIB, pack=False)
    assert_prefetched(plain, paged, inputs)
    assert all(weight.spilled_bytes == 0 for weight in weights_of(paged) if "scales" in weight.name)
    while ways:
        assert_same_calls(plain, paged, inputs, calls=2)
        ways.pop(0)
