"""This is `overspill.import_memory`, for GPU memory that Vulkan exported as a file descriptor."""

import contextlib
import ctypes
import os
from ctypes import byref, c_int, c_uint, c_uint64
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError, OverspillError
from overspill._base.sizes import Size, parse_size
from overspill.arrays.array import Array
from overspill.arrays.devices import ArrayDevice, ordinal_of
from overspill.arrays.layout import Layout
from overspill.arrays.pager import ArrayMemory

_OPAQUE_FD = 1
_FLAGS_AND_RESERVED = (("flags", c_uint), ("reserved", c_uint * 16))


class HandleDescription(ctypes.Structure):
    """This is `CUDA_EXTERNAL_MEMORY_HANDLE_DESC`, whose union is two pointers long."""

    _fields_ = (
        ("type", c_int),
        ("before_union", c_int),
        ("fd", c_int),
        ("rest_of_union", c_int * 3),
        ("size", c_uint64),
        *_FLAGS_AND_RESERVED,
    )


class BufferDescription(ctypes.Structure):
    """This is `CUDA_EXTERNAL_MEMORY_BUFFER_DESC`."""

    _fields_ = (("offset", c_uint64), ("size", c_uint64), *_FLAGS_AND_RESERVED)


def import_memory(fd: int, size: Size, device: Any, *, dedicated: bool = False) -> Array:
    """Map GPU memory that Vulkan exported, and return it as an array of bytes.

    It is never paged, and counts against no budget.

    Args:
        fd: From `vkGetMemoryFdKHR`, of the opaque type. It stays the caller's to close.
        size: The whole `allocationSize`.
        device: The GPU that Vulkan allocated on, best named by its UUID.
        dedicated: Whether it is a dedicated allocation.
    """
    if (nbytes := parse_size(size, name="size")) <= 0:
        raise ArgumentError(f"Cannot import {size!r}. Give Vulkan's allocationSize.")
    if not (gpu := (found := ArrayDevice(ordinal_of(device))).gpu):
        raise ArgumentError("Exported memory belongs to a GPU. Name the one that Vulkan used.")
    own = _duplicate(fd)  # CUDA takes it over, if the import succeeds.
    handle = HandleDescription(type=_OPAQUE_FD, fd=own, size=nbytes, flags=bool(dedicated))
    try:
        memory = gpu.own("cuImportExternalMemory", "cuDestroyExternalMemory", byref(handle))
    except OverspillError as error:
        os.close(own)
        gpu.close()
        raise OverspillError(
            f"{found.name} refuses the memory ({error}). It must be an opaque file descriptor from "
            "the same GPU, by UUID, with its whole allocationSize, and dedicated=True if the "
            "allocation is a dedicated one."
        ) from None
    buffer = byref(BufferDescription(size=nbytes))
    address = gpu.own("cuExternalMemoryGetMappedBuffer", "cuMemFree_v2", memory, buffer)
    return Array(ArrayMemory(found, address), Layout.packed((nbytes,), np.dtype(np.uint8)))


def _duplicate(fd: Any) -> int:
    if not isinstance(fd, bool):
        with contextlib.suppress(OSError, TypeError, OverflowError):
            return os.dup(fd)
    raise ArgumentError(f"{fd!r:.80} is no open file descriptor. Give one from vkGetMemoryFdKHR.")
