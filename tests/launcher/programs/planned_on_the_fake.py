"""Twelve 8 MiB weights in 48 MiB, with CPU tensors over the fake driver's pages."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[3]))
from overspill.torch.backends import CpuBackend
from overspill.torch.storage import bytes_at
from overspill.torch.weights import operators
from overspill.torch.weights.discovery import ModuleFinder
from tests.support.driver_api import MIB, Cuda
from tests.support.packing_doubles import wait_at_slots

cuda, cpu = Cuda().start(), torch.device("cpu")
wait_at_slots(setattr, cuda.cuCtxSynchronize)
torch.set_grad_enabled(False)

shapes = [(1024, 2048), (2048, 1024)] * 6
model = torch.nn.Sequential(*(torch.nn.Linear(*shape, bias=False) for shape in shapes))
x = torch.randn(4, 1024)
expected = model(x)
addresses = [cuda.make("cuMemAlloc_v2", 8 * MIB) for _ in model]
for index, address in enumerate(addresses):
    paged = bytes_at(address, 8 * MIB, cpu).view(torch.float32).view(shapes[index][::-1])
    model[index].weight.data = paged.copy_(model[index].weight)
del paged


def spilled_layers():
    return "".join("s" if cuda.is_spilled(address + 7 * MIB) else "." for address in addresses)


assert spilled_layers() == "......ssssss"
stops = []
gc.freeze()  # as model servers do
ModuleFinder("cpu", lambda _: CpuBackend(Path()), lambda: stops.append(1))
assert torch.equal(model(x), expected)
assert "sssss" not in spilled_layers(), "what spills is not spread out"
assert all(torch.equal(model(x), expected) for _ in range(5))
gc.unfreeze()


def grow_activations(*_):
    activations.append(cuda.allocate(16 * MIB))


activations, before = [], cuda.account().spilled_bytes
hook = model[5].register_forward_pre_hook(grow_activations)
assert torch.equal(model(x), expected)
assert cuda.account().spilled_bytes >= before + 28 * MIB, "the weights made no room in mid-call"
hook.remove()
assert all(torch.equal(model(x), expected) for _ in range(5))

with ThreadPoolExecutor(3, initializer=lambda: cuda.cuCtxSetCurrent(cuda.context)) as threads:
    assert all(threads.map(lambda _: torch.equal(model(x), expected), range(9)))


def flip_a_sign(layer, _):
    cuda.add(layer.weight.data_ptr() + 3, 1, amount=128)
    cuda.cuCtxSynchronize()


# A kernel writes to each weight just before its use, and after its prefetch.
hooks = [layer.register_forward_pre_hook(flip_a_sign) for layer in model]
for _ in range(2):
    got, wanted = model(x), x
    for layer in model:
        wanted = torch.nn.functional.linear(wanted, layer.weight.clone())
    assert torch.equal(got, wanted)
assert torch.equal(got, expected)
for hook in hooks:
    hook.remove()
del layer

# Once all fits again, the planner brings the weights back and takes itself out.
model = model[:2]
gc.collect()
for address in addresses[2:] + activations:
    cuda.cuMemFree_v2(address)
for _ in range(200):
    model(x)
assert (stops, cuda.account().spilled_bytes, cuda.account().claimed_bytes) == ([1], 0, 0)
assert not operators.gemm_overrides("cpu").is_applied

# A pass that starts with a lookup, and whose GEMMs are all resident, makes room too.
model = torch.nn.Sequential(torch.nn.Embedding(12288, 1024), *model)
table = bytes_at(cuda.make("cuMemAlloc_v2", 48 * MIB), 48 * MIB, cpu).view(torch.float32)
model[0].weight.data = table.view(-1, 1024).copy_(model[0].weight)
tokens, addresses = torch.arange(4), addresses[:2]
expected = model(tokens)
ModuleFinder("cpu", lambda _: CpuBackend(Path()), lambda: None)
assert all(torch.equal(model(tokens), expected) for _ in range(10))
assert spilled_layers() == ".."
cuda.allocate(40 * MIB)
assert torch.equal(model(tokens), expected)
assert "s" in spilled_layers(), "resident weights made no room"
