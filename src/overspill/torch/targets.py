"""What differs between running on a GPU and on the CPU."""

from __future__ import annotations

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar

import torch

from overspill._base.errors import NoRoomError, warn
from overspill._base.ram import read_ram
from overspill._base.sizes import GIB, GRANULE, MIB, format_enough, format_size
from overspill.memory import link, spill
from overspill.memory.space import Space
from overspill.policy.weights.cost import Machine
from overspill.torch import compat
from overspill.torch.copy_streams import GpuLane, Lane
from overspill.torch.loading.settings import Settings
from overspill.torch.storage import bytes_at, stream_at
from overspill.torch.weights import operators, write_overrides

_AS_IT_IS = nullcontext()


def target_for(settings: Settings) -> Target:
    if settings.device.type == "cuda":
        return Gpu(settings.device)
    return Cpu(spill.choose_folder(settings.spill_dir))


class Target(ABC):
    device: torch.device
    memory_name: str
    copy_piece: int
    """How much of a weight is copied in at a time."""
    can_stage = True
    can_pack = False
    pins = False
    """Whether the slow tier is pinned RAM."""
    _link_speeds: ClassVar[dict[object, float]] = {}

    @property
    def stages_copies(self) -> bool:
        """Whether a staged weight is a copy, which a write to the weight would leave stale."""
        return self.pins and self.can_stage

    @abstractmethod
    def total_bytes(self) -> int: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def activation_room(self, free: int) -> int:
        """What a default budget leaves free."""

    @abstractmethod
    def open(self, budget: int, host_limit: int) -> Space: ...

    @abstractmethod
    def machine(self, space: Space) -> Machine:
        """The cost model, with the link measured within the space's limits."""

    @abstractmethod
    def home(self, address: int, nbytes: int) -> torch.Tensor:
        """A tensor of bytes over part of a buffer."""

    def when_left(self, home: torch.Tensor, callback: Callable[[], object]) -> None:  # noqa: B027
        """On the CPU, call back once its storage has moved elsewhere, as in `share_memory_`."""

    def stream(self) -> int:
        return 0

    def is_capturing(self) -> bool:
        return False

    def current(self) -> AbstractContextManager[object]:
        """Makes it the device that kernels are launched on."""
        return _AS_IT_IS

    def wait_for(self, stream: int | None) -> None:  # noqa: B027 - the CPU has no streams
        """Order what is queued next after what was queued on another stream, if there was one."""

    def lane(self) -> Lane:
        return Lane()

    def allocated_bytes(self) -> tuple[int, int]:
        """By PyTorch, now and at most, where it keeps count."""
        return 0, 0

    def allocator_retries(self) -> int:
        """How often PyTorch has had to empty its cache to serve a request."""
        return 0

    def forget_peak(self) -> None:  # noqa: B027 - nothing is counted on the CPU
        pass

    def spare_bytes(self) -> int:
        """What is free without emptying PyTorch's cache."""
        return self.free_bytes()

    def waiter(self) -> Callable[[], None]:
        """What any thread can call to wait for the work now queued on the current stream."""
        return lambda: None

    def pin(self, memory: torch.Tensor) -> Callable[[], object]:
        """Let copies from it run in the background. Return what undoes that."""
        return lambda: None

    def _measure_link(self, space: Space, link_name: object) -> float:
        size = link.probe_size(space.budget, space.host_limit)
        if (link_name, size) not in self._link_speeds:
            with self.open(size, size) as probe:
                self._link_speeds[link_name, size] = link.measure_link(probe)
        space.link_bytes_per_second = self._link_speeds[link_name, size]
        return space.link_bytes_per_second


class _Owner:
    """It lives for as long as a storage keeps the memory that it was made with."""


class Cpu(Target):
    memory_name = "RAM"
    copy_piece = 8 * MIB

    def __init__(self, folder: Path) -> None:
        self.device = torch.device("cpu")
        self.folder = folder

    def total_bytes(self) -> int:
        return read_ram().total

    def free_bytes(self) -> int:
        return read_ram().available

    def activation_room(self, free: int) -> int:
        return free // 4

    def open(self, budget: int, host_limit: int) -> Space:
        return Space.on_cpu(self.folder, budget)

    def machine(self, space: Space) -> Machine:
        return Machine.cpu(self._measure_link(space, self.folder))

    def home(self, address: int, nbytes: int) -> torch.Tensor:
        home = bytes_at(address, nbytes, self.device, owner := _Owner())
        vars(home)["owner"] = owner
        return home

    def when_left(self, home: torch.Tensor, callback: Callable[[], object]) -> None:
        weakref.finalize(vars(home)["owner"], callback).atexit = False


class Gpu(Target):
    memory_name = "GPU memory"
    copy_piece = 256 * MIB
    can_pack = pins = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lender: compat.Lender | None = None

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1]

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def activation_room(self, free: int) -> int:
        return min(free // 2, max(3 * GIB // 2, self.total_bytes() // 8))

    def open(self, budget: int, host_limit: int) -> Space:
        return Space.on_gpu(self.device.index, budget, host_limit)

    def machine(self, space: Space) -> Machine:
        return Machine.gpu(self._measure_link(space, self.device))

    def stream(self) -> int:
        return compat.current_stream(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def current(self) -> AbstractContextManager[object]:
        is_current = torch.cuda.current_device() == self.device.index
        return _AS_IT_IS if is_current else torch.cuda.device(self.device)

    def wait_for(self, stream: int | None) -> None:
        if stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(stream_at(stream, self.device))

    def lane(self) -> Lane:
        return GpuLane(self.device)

    def allocated_bytes(self) -> tuple[int, int]:
        counts = torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]
        return counts["current"], counts["peak"]

    def allocator_retries(self) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(self.device)["num_alloc_retries"])

    def forget_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def spare_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def waiter(self) -> Callable[[], None]:
        event: torch.cuda.Event = torch.cuda.current_stream(self.device).record_event()
        return event.synchronize

    def pin(self, memory: torch.Tensor) -> Callable[[], object]:
        runtime, process = torch.cuda.cudart(), os.getpid()
        with self.current():
            torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
        return lambda: os.getpid() == process and runtime.cudaHostUnregister(memory.data_ptr())

    def home(self, address: int, nbytes: int) -> torch.Tensor:
        if self._lender is None:
            return bytes_at(address, nbytes, self.device)
        return self._lender.bytes_at(address, nbytes, self.device)

    def check_staging(self) -> None:
        """Raise unless the private calls that staging needs under `overspill run` still work."""
        operators.check_overrides()
        if self.stream() != torch.cuda.current_stream(self.device).cuda_stream:
            raise RuntimeError("the current stream cannot be found")
        view = torch.zeros(2, device="cpu")[1:]
        if compat.address_for_reading(view) != view.data_ptr():
            raise RuntimeError("a tensor's address cannot be found")
        compat.backward_pass()

    def check_pytorch(self) -> None:
        """Try the private calls that staging needs, and do without it if one has changed."""
        with self.open(GRANULE, 0) as space:
            try:
                self.check_staging()
                self._check_write_tracking(space.allocate(GRANULE, GRANULE).address)
                self._lender = compat.Lender()
            except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
                self.can_stage = self.can_pack = False
                warn(
                    f"Staging does not work with PyTorch {torch.__version__} as it is set up here "
                    f"({str(error).splitlines()[0]}). Spilled weights are read in place: results "
                    "are the same, but long prompts are much slower. Use PyTorch's native CUDA "
                    "allocator, and report this if you already do."
                )

    def _check_write_tracking(self, address: int) -> None:
        probe = compat.Lender().bytes_at(address, 1, self.device)
        with write_overrides.overrides_on(self.device.type):
            for expose in (lambda: probe.data.add_(1), probe.data_ptr, probe.__dlpack__):
                compat.mark_unwritten(probe)
                stood = compat.address_for_reading(probe) and compat.is_unwritten(probe)
                expose()
                if not stood or compat.is_unwritten(probe) or probe.data_ptr() != address:
                    raise RuntimeError("the copy-on-write flag does not follow writes")


class Relay:
    """Orders the users of one piece of memory, whatever streams they are on."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._stream: int | None = None

    def take(self) -> None:
        """What the current stream is given next comes after the last user's work."""
        if self._stream != (stream := self._target.stream()):
            self._target.wait_for(self._stream)
            self._stream = stream


def require_ram(nbytes: int, purpose: str, remedy: str, *, freed: int = 0) -> None:
    """Raise unless `nbytes` of RAM can be had, once `freed` bytes have been let go."""
    ram = read_ram()
    if nbytes > ram.available + freed:
        where = "under the container's memory limit" if ram.limited_by_container else "here"
        more = format_enough(nbytes - ram.available - freed)
        raise NoRoomError(
            f"{purpose} needs {format_size(nbytes)} of RAM, but "
            f"{format_size(ram.available + freed)} is available {where}. "
            f"Make {more} more available, or {remedy}."
        )


def return_freed_memory(device: torch.device) -> None:
    """Allocators keep what was freed. Hand it back to the system."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return_freed_ram()


def return_freed_ram() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
