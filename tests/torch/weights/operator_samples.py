"""This checks that overrides leave operators as they were, on PyTorch's own samples.

It is a program of its own, since importing the samples changes PyTorch's global settings.
Usage: python operator_samples.py DEVICE SAMPLES_OF_EACH DTYPE...
"""

import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from overspill.torch.weights.interception import interception

UNDEFINED = ("empty", "resize", "lstsq")  # their results depend on whatever was in memory
SAMPLES = int(sys.argv[2])


def outcomes(op, device, dtype):
    results = []
    torch.manual_seed(0)
    needs_grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    samples = op.sample_inputs(device, dtype, requires_grad=needs_grad)
    for sample, _ in zip(samples, range(SAMPLES), strict=False):
        try:
            result = op(sample.input, *sample.args, **sample.kwargs)
            outputs = [t for t in tree_leaves(result) if getattr(t, "requires_grad", False)]
            if outputs and device == "cpu":  # many of a GPU's gradients are summed in any order
                sum(each.abs().sum() for each in outputs).backward()
            grads = [getattr(t, "grad", None) for t in tree_leaves([sample.input, sample.args])]
            results.append(tree_map(describe, [result, grads]))
        except (RuntimeError, TypeError) as error:
            results.append(type(error).__name__)
    return results


def describe(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = value.detach().to_dense().resolve_conj().resolve_neg()
    data = dense.new_empty(dense.numel()).copy_(dense.flatten()).view(torch.uint8).cpu()
    strides = value.stride() if value.layout is torch.strided else ()
    return f"{value.dtype} {value.shape} {strides} {hash(data.numpy().tobytes())}"


def check(device, dtype):
    ops = [op for op in op_db if dtype in op.supported_dtypes(device)]
    ops = [op for op in ops if not any(word in op.name for word in (*UNDEFINED, "jiterator"))]
    if device == "cuda":  # these compile kernels or load libraries, which takes minutes
        ops = [op for op in ops if not op.name.startswith(("special", "fft", "linalg"))][::4]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = {op.full_name: outcomes(op, device, dtype) for op in ops}
        with interception(device):
            got = {op.full_name: outcomes(op, device, dtype) for op in ops}
        differing = [op for op in ops if got[op.full_name] != expected[op.full_name]]
        steady = [op for op in differing if outcomes(op, device, dtype) == expected[op.full_name]]
    assert len(ops) > 50
    assert not steady, [op.full_name for op in steady]


for name in sys.argv[3:]:
    check(sys.argv[1], getattr(torch, name))
