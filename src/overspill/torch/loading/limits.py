"""Turning settings into numbers, and refusing what cannot work before anything is changed."""

from collections.abc import Sequence
from dataclasses import dataclass

from overspill._base import interrupts
from overspill._base.errors import BudgetError, NoRoomError
from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill._base.sizes import MIB, format_enough, format_size, parse_size
from overspill.memory import spill
from overspill.policy.weights import placement
from overspill.policy.weights.cost import Plan, Profile
from overspill.torch.backends import Backend, CpuBackend, require_ram
from overspill.torch.loading.settings import Settings
from overspill.torch.weights.registry import offloaded
from overspill.torch.weights.storages import WeightStorage

_FOR_WHOLE_PAGES = 8 * MIB


class HostFullError(NoRoomError):
    """What spills does not fit the host."""


@dataclass(frozen=True, slots=True)
class Limits:
    backend: Backend
    budget: int
    host_limit: int
    host_limit_was_given: bool
    free_fast: int
    """Counting what the model takes now, and gives up as it is taken in."""
    freed_ram: int
    is_leased: bool

    @classmethod
    def of(cls, settings: Settings, backend: Backend, sources: Sequence[WeightStorage]) -> "Limits":
        held = [(source, *_held_bytes(source)) for source in sources]
        freed_ram = sum(ram for _, _, ram in held)
        on_gpu = sum(gpu for source, gpu, _ in held if source.device == backend.device)
        free = backend.free_bytes() + (freed_ram if isinstance(backend, CpuBackend) else on_gpu)
        budget = free - backend.activation_room(free)
        if settings.budget is not None:
            budget = parse_size(settings.budget, name="budget", whole=backend.total_bytes())
        ram = read_ram()
        host_limit = int((ram.available + freed_ram) * DEFAULT_PINNED_SHARE)
        if settings.host_limit is not None:
            host_limit = parse_size(settings.host_limit, name="host limit", whole=ram.total)
        if lease := settings.lease:
            weights = sum(source.nbytes for source in sources)
            with interrupts.allowed():
                budget = lease.begin(budget, weights + weights // 16 + _FOR_WHOLE_PAGES)
            host_limit = min(host_limit, lease.host_limit)
        was_given = settings.host_limit is not None
        return cls(backend, budget, host_limit, was_given, free, freed_ram, lease is not None)

    def check_budget(self, profile: Profile) -> None:
        least = placement.least_budget(profile)
        if self.budget >= least:
            return
        kept = placement.kept_bytes(profile)
        limits = "the budget and the quota" if self.is_leased else "the budget"
        raise BudgetError(
            f"A budget of {format_size(self.budget)} is too small: the least that works is "
            f"{format_size(least)}"
            + (f", since keep= holds {format_size(kept)}" if kept else "")
            + f". Raise {limits} to at least {format_enough(least)}"
            + (", or keep less." if kept else ".")
        )

    def check_room(self, profile: Profile, plan: Plan) -> None:
        fast = sum(plan.fast_bytes.values()) + plan.ring_bytes
        if isinstance(self.backend, CpuBackend) and not self.backend.pins:
            spill.require_room(self.backend.folder, placement.total_size(profile))
            purpose = f"A budget of {format_size(self.budget)}"
            require_ram(fast, purpose, "lower the budget", freed=self.freed_ram)
            return
        if fast > self.free_fast:
            raise NoRoomError(
                f"A budget of {format_size(self.budget)} would take {format_size(fast)} of GPU "
                f"memory, but {self.backend.device} has {format_size(self.free_fast)} free. Lower "
                "the budget, or leave it out to use what is free."
            )
        self._check_host(placement.spilled_bytes(profile, plan))

    def _check_host(self, spilled: int) -> None:
        try:
            purpose = "What does not fit the budget"
            require_ram(spilled, purpose, "raise the budget", freed=self.freed_ram)
        except NoRoomError as error:
            raise HostFullError(*error.args) from None
        if spilled <= self.host_limit:
            return
        default = ", three quarters of what is available"
        if read_ram().limited_by_container:
            default += " under the container's memory limit"
        raise HostFullError(
            f"What does not fit the budget needs {format_size(spilled)} of pinned RAM, but the "
            f"host limit is {format_size(self.host_limit)}"
            f"{'' if self.host_limit_was_given else default}. Raise host_limit (--host-limit) to "
            f"{format_enough(spilled)}, or the budget by "
            f"{format_enough(spilled - self.host_limit)}. overspill.load can also leave "
            "unquantized weights on disk."
        )


def _held_bytes(source: WeightStorage) -> tuple[int, int]:
    """The GPU memory and the RAM that are freed when a source is taken in."""
    if source.device.type == "cuda":
        weight = offloaded(source.tensors[0])
        spilled = weight.spilled_bytes if weight else 0
        return source.nbytes - spilled, spilled
    # A mapped file is page cache, which counts as available already.
    in_ram = source.device.type == "cpu" and source.storage.resizable() and not source.compacted
    return 0, source.nbytes if in_ram else 0
