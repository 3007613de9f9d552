"""This module hands memory to NumPy, and through DLPack to any framework. Views keep owners."""

import ctypes
from ctypes import c_char_p, c_int32, c_uint8, c_void_p, py_object
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill.arrays.dtypes import dlpack_code
from overspill.arrays.layout import Layout

DL_CPU, DL_CUDA = 1, 2
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """This is the start of a `DLTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
    )


def interface(start: int, layout: Layout, *, writable: bool = True) -> dict[str, Any]:
    """Return what NumPy's array interface and CUDA's have in common."""
    return {
        "version": 3,
        "shape": layout.shape,
        "strides": None if layout.is_contiguous else layout.strides,
        "typestr": layout.dtype.str,
        "data": (start + layout.offset, not writable),
    }


def as_numpy(start: int, layout: Layout, owners: object, *, writable: bool) -> NDArray[Any]:
    raw = layout._replace(dtype=np.dtype(f"V{layout.dtype.itemsize}"))
    fields = interface(start, raw, writable=writable)
    return np.asarray(SimpleNamespace(__array_interface__=fields, owners=owners)).view(layout.dtype)


def as_capsule(
    start: int, layout: Layout, owner: object, device: tuple[int, int], max_version: Any
) -> Any:
    """Correct a capsule of NumPy's, whose deleter is safe on any thread and in an exception."""
    if (code := dlpack_code(layout.dtype)) is None:
        raise BufferError(
            f"DLPack has no type for {layout.dtype}. Export a.view('uint8'), or use a.address."
        )
    size = layout.dtype.itemsize
    like = layout._replace(dtype=np.dtype(f"u{size}" if size <= 8 else f"c{size}"))
    capsule = as_numpy(start, like, owner, writable=True).__dlpack__(max_version=max_version)
    name = _capsule_name(capsule)
    head = _TensorHead.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])
    (head.device_type, head.device_id), head.code = device, code
    return capsule
