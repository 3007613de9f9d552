"""This module binds the C core. `native/core/overspill.h` documents each call."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from overspill._base import package
from overspill._base.errors import NoRoomError, OverspillError, UnsupportedError

FAST, SLOW, BOTH = 0, 1, 2
CORE, INTERPOSER = "liboverspill.so", "libinterposer.so"


class BusyError(OverspillError):
    """Work in flight did not finish in time. Nothing was changed, and trying again may work."""


class ThreadBusyError(BusyError):
    """Another thread might have launched work on a page while it was unmapped, so none was."""


class FastTierFullError(NoRoomError):
    pass


class Counters(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint64)
        for name in (
            "fast_bytes",
            "slow_bytes",
            "peak_fast_bytes",
            "ring_bytes",
            "pool_bytes",
            "promoted_bytes",
            "demoted_bytes",
            "staged_bytes",
            "staging_ns",
            "stall_ns",
        )
    )


class Change(ctypes.Structure):
    _fields_ = (("buffer", c_void_p), ("page", c_uint64), ("tier", c_int32))


class AliasedChunk(ctypes.Structure):
    _fields_ = tuple((name, c_uint64) for name in ("address", "offset", "size", "owned"))


class Threads(ctypes.Structure):
    _fields_ = (
        ("patience_ms", c_uint64),
        ("contexts", POINTER(c_uint64)),
        ("context_count", ctypes.c_size_t),
    )


class HashKernel(ctypes.Structure):
    _fields_ = tuple((name, c_uint64) for name in ("function", "key", "spans", "digests"))


class Event(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint64) for name in ("what", "address", "size", "value", "start_ns", "duration_ns")
    )


_ERRORS = {
    2: FastTierFullError,
    3: NoRoomError,
    4: BusyError,
    5: UnsupportedError,
    7: ThreadBusyError,
}

STATUS = object()
_HANDLE, _OUT, _THREADS = c_void_p, POINTER(c_void_p), POINTER(Threads)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ovs_error": (c_char_p,),
    "ovs_open_cuda": (STATUS, c_char_p, c_int, c_uint64, c_uint64, _OUT),
    "ovs_load_interposed_driver": (STATUS, c_char_p),
    "ovs_open_interposed": (STATUS, c_int, c_uint64, _OUT),
    "ovs_open_cpu": (STATUS, c_int, c_uint64, _OUT),
    "ovs_close": (STATUS, _OUT),
    "ovs_read_counters": (None, _HANDLE, POINTER(Counters)),
    "ovs_peek_counters": (None, _HANDLE, POINTER(Counters)),
    "ovs_set_drain_timeout": (None, _HANDLE, c_uint64),
    "ovs_set_budget": (None, _HANDLE, c_uint64),
    "ovs_drain": (STATUS, _HANDLE),
    "ovs_drain_context": (STATUS, _HANDLE, c_uint64),
    "ovs_folder_is_ram": (c_bool, c_char_p),
    "ovs_alloc": (STATUS, _HANDLE, c_uint64, c_uint64, c_uint64, _OUT),
    "ovs_reserve": (STATUS, _HANDLE, c_uint64, c_uint64, _OUT),
    "ovs_grow": (STATUS, _HANDLE, c_uint64, c_uint64),
    "ovs_free": (STATUS, _OUT),
    "ovs_address": (c_uint64, _HANDLE),
    "ovs_page_tier": (c_int32, _HANDLE, c_uint64),
    "ovs_move_quiesced": (STATUS, _HANDLE, POINTER(Change), ctypes.c_size_t, c_bool, _THREADS),
    "ovs_await_moves": (STATUS, _HANDLE),
    "ovs_set_margin": (None, _HANDLE, c_uint64),
    "ovs_map_in_margin": (STATUS, _HANDLE, c_uint64),
    "ovs_alias": (STATUS, _HANDLE, _HANDLE, POINTER(AliasedChunk), ctypes.c_size_t, _THREADS),
    "ovs_pool_add": (STATUS, _HANDLE, c_uint64),
    "ovs_pool_trim": (STATUS, _HANDLE, c_uint64),
    "ovs_keep_copy_windows": (None, _HANDLE),
    "ovs_expose": (STATUS, _HANDLE, c_uint64, c_bool, POINTER(c_uint64)),
    "ovs_enable_peer_access": (STATUS, _HANDLE, c_int),
    "ovs_trace_open": (STATUS, c_char_p, c_char_p),
    "ovs_is_tracing": (c_bool,),
    "ovs_trace": (None, _HANDLE, Event, c_char_p),
    "ovs_range_push": (None, c_char_p),
    "ovs_range_pop": (None,),
    "ovs_set_stray_limit": (None, _HANDLE, c_uint64),
    "ovs_trim": (STATUS, _HANDLE),
    "ovs_ring_resize": (STATUS, _HANDLE, c_uint64, POINTER(c_uint64)),
    "ovs_ring_begin": (STATUS, _HANDLE, c_void_p, c_bool),
    # The pipeline checks these statuses itself, which spares each GEMM a call of Python.
    "ovs_ring_fetch": (c_int, _HANDLE, c_uint64, c_uint64, _OUT),
    "ovs_ring_acquire": (c_int, _HANDLE, c_void_p, POINTER(c_uint64)),
    "ovs_ring_release": (c_int, _OUT),
    "ovs_hash": (None, c_void_p, c_void_p, ctypes.c_size_t, c_void_p),
    "ovs_set_hasher": (None, _HANDLE, HashKernel),
    "ovs_allocator_set_next": (None, c_uint64),
}


@functools.cache
def core() -> ctypes.CDLL:
    return bind(ctypes.CDLL(library_path(CORE)), _SIGNATURES)


@functools.cache
def exclusive_core() -> ctypes.CDLL:
    """Return the core with calls that keep the GIL, so that no other Python thread runs."""
    return bind(ctypes.PyDLL(library_path(CORE)), _SIGNATURES)


def allocator_functions() -> tuple[int, int]:
    """Return the addresses of a malloc and a free, which hand out the address that was set."""
    functions = core().ovs_allocator_malloc, core().ovs_allocator_free
    allocate, free = (ctypes.cast(function, c_void_p).value for function in functions)
    assert allocate is not None
    assert free is not None
    return allocate, free


def library_path(name: str) -> str:
    for folder in package.__path__:
        if (path := Path(folder, name)).exists():
            return str(path)
    raise UnsupportedError("Overspill's C core is not built. Run `pip install .` in the checkout.")


def check(status: int) -> None:
    if status:
        raise _ERRORS.get(status, OverspillError)(core().ovs_error().decode(errors="replace"))


def bind(library: ctypes.CDLL, signatures: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """Each signature starts with the result. A `STATUS` that is not success is raised."""
    for name, (result, *parameters) in signatures.items():
        function = getattr(library, name)
        function.restype = check if result is STATUS else result
        function.argtypes = parameters
    return library
