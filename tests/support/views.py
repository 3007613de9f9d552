"""Ways of keeping hold of a tensor's memory. Each returns what zeroes its first row later."""

import ctypes
from types import SimpleNamespace

import pytest
import torch


def _first_row(tensor):
    return tensor[(0,) * (tensor.dim() - 1)]


def _tensor(tensor):
    return lambda: _first_row(tensor.data).zero_()


def _view(tensor):
    return _first_row(tensor.data).zero_


def _storage(tensor):
    storage, offset, width = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape[-1]
    dtype, device = tensor.dtype, tensor.device
    return lambda: torch.empty(0, dtype=dtype, device=device).set_(storage, offset, [width]).zero_()


def _dlpack(tensor):
    view = torch.from_dlpack(tensor.detach() if tensor.requires_grad else tensor)
    return lambda: _first_row(view).zero_()


def _pointer(tensor):
    address, nbytes = tensor.data_ptr(), tensor.shape[-1] * tensor.itemsize
    if tensor.is_cpu:
        return lambda: ctypes.memset(address, 0, nbytes)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = SimpleNamespace(__cuda_array_interface__=interface)
    return lambda: torch.as_tensor(memory, device="cuda").zero_()


def _array(tensor):
    tensor = tensor.detach() if tensor.requires_grad else tensor
    array = tensor.numpy() if tensor.is_cpu else pytest.importorskip("cupy").asarray(tensor)
    return lambda: array[(0,) * (array.ndim - 1)].fill(0)


def graph(tensor):
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        _first_row(tensor.data).zero_()
    return captured.replay


WAYS = [
    pytest.param(way, id=way.__name__.strip("_"))
    for way in (_tensor, _view, _storage, _dlpack, _pointer, _array)
]
