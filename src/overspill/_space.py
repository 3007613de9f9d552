"""This module defines the public `Space`, which joins arrays with their checkpoints."""

import contextlib
import difflib
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Self

from overspill._base import sizes
from overspill._base.errors import ArgumentError, NoRoomError, OverspillError
from overspill._base.sizes import Size, format_size, parse_size
from overspill.arrays import access
from overspill.arrays.array import Array
from overspill.arrays.dtypes import dtype_of
from overspill.arrays.layout import Layout, shape_of
from overspill.arrays.pager import ArrayPager, PagedMemory
from overspill.arrays.region import AccessWindow
from overspill.memory import tracing
from overspill.memory.stats import Stats
from overspill.policy.paging.prefetch import LARGEST_PAGE
from overspill.quota.tenancy import TenantOptions
from overspill.state.results import CheckpointInfo

_LARGEST_ARRAY = 1 << 46
_LONGEST_NAME = 1024


class Space(contextlib.AbstractContextManager["Space"]):
    """A space holds arrays on one device, which together take at most `budget` of fast memory.

    Args:
        budget: Such as `"8GiB"`, `"50%"` of the device, or a byte count. By default three quarters
            of what is free.
        device: `"cuda:N"`, a GPU's UUID or `"cpu"`. By default the current GPU, else the CPU.
        host_limit: The most RAM to pin. By default three quarters of what is available.
        spill_dir: Where the CPU back end keeps its file. By default the user's cache folder.
        quota: Makes the space a tenant of `overspill daemon`, which guarantees it so much. The
            budget then follows the daemon's grant, and `budget` is only its most.
        name: The tenant's name, by default the program's.
        debug: Whether to raise on writes that were not declared. It is slow.
    """

    def __init__(
        self,
        budget: Size | None = None,
        *,
        device: Any = None,
        host_limit: Size | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        quota: Size | None = None,
        name: str | None = None,
        debug: bool = False,
    ) -> None:
        tenant_options = TenantOptions(quota, name)
        if not isinstance(debug, bool):
            raise ArgumentError(f"debug= takes True or False, not {debug!r:.80}.")
        self._pager = ArrayPager(budget, device, host_limit, spill_dir, tenant_options, debug)
        self._named: dict[str, Array] = {}
        self._close = weakref.finalize(self, self._pager.defer, self._pager.close)
        self._close.atexit = False

    @property
    def device(self) -> str:
        """The device is `"cuda:N"` or `"cpu"`."""
        return self._pager.device.name

    def array(
        self,
        shape: int | Iterable[int],
        dtype: Any,
        *,
        name: str | None = None,
        page_size: Size | None = None,
    ) -> Array:
        """Make an array of zeros. What fits in the free part of the budget is resident.

        Args:
            dtype: NumPy's, PyTorch's, or a name such as `"bfloat16"`.
            name: For warnings, traces and `space[name]`. The space then keeps the array, until
                `del space[name]`.
            page_size: How much moves at a time: a multiple of 2 MiB, up to 128 MiB. By default
                about a sixteenth of the array or of the budget, and at most 64 MiB.
        """
        layout, pager = Layout.packed(shape_of(shape), dtype_of(dtype)), self._pager
        label = f"the array {name!r}" if name else f"an array of the shape {layout.shape}"
        if max(layout.nbytes, *layout.strides, 0) > _LARGEST_ARRAY:
            most = format_size(_LARGEST_ARRAY)
            raise NoRoomError(f"No array is larger than {most}. Split {label}.")
        page = sizes.page_size(min(layout.nbytes, pager.most_budget))
        page = page if page_size is None else _page_size(page_size)
        self._require_open()
        with pager:
            self._check_name(name)
            region = pager.allocate(layout.nbytes, page, label)
            memory = PagedMemory(pager, region)
            tracing.name(memory.address, region.buffer.size, name or f"array{layout.shape}")
            if gpu := pager.device.gpu:
                gpu.zero_runs(memory.address, region.runs(0, region.buffer.size), 0)
                gpu.finish(0)
            pager.audit.watch(region)
            array = Array(memory, layout, name)
            if name is not None:
                self._named[name] = array
        return array

    def use(
        self, reads: Array | Iterable[Array] = (), writes: Array | Iterable[Array] = ()
    ) -> contextlib.AbstractContextManager[None]:
        """Declare what the kernels launched in a `with` block touch, and page that in.

        Other pages are evicted for it. What does not fit even so is used in place. If all is
        resident, nothing waits for the GPU.
        """
        windows = self._windows(reads, writes=False) + self._windows(writes, writes=True)
        self._require_open()
        return access.use(self._pager, windows)

    def synchronize(self) -> None:
        """Wait for all the work that is queued on the device, and let NumPy's views see it."""
        self._require_open()
        with (pager := self._pager):
            pager.space.drain()
            for region in list(pager.residency.regions):
                for owner in list(region.slot_owners):
                    owner.write_back()
                pager.residency.update_host_copies(region)
            digests = pager.audit.digests
            pager.audit.check(page for each in digests for page in each.pages_at(digests[each]))

    def checkpoint(
        self, path: str | os.PathLike[str], *, keep: int | None = None, full: bool = False
    ) -> CheckpointInfo:
        """Add a checkpoint of the named arrays to a folder, as `overspill.checkpoint` does."""
        from overspill.state.checkpoint.saving import save
        from overspill.state.job.job import JobState

        return save(path, JobState({"space": self}, with_random=False), keep, full=full)

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        budget: Size | None = None,
        *,
        number: int | None = None,
        **options: Any,
    ) -> Self:
        """Make a space with the arrays of a folder's last checkpoint, or that of `number`.

        The budget and the other options are those of `Space`, and need not be what they were.
        """
        from overspill.state.checkpoint.restoring import restore_space

        with contextlib.ExitStack() as undo:
            restore_space(path, undo.push(space := cls(budget, **options)), number)
            undo.pop_all()
        return space

    def stats(self) -> Stats:
        return Stats.of([self._pager.space] if self._pager.space.is_open else [])

    def close(self) -> None:
        """Let go of the named arrays. Each array's memory lasts until its last view is gone."""
        try:
            if self._close.alive and self._pager.audit.is_on:
                self.synchronize()
        finally:
            self._named.clear()
            if self._close.detach():
                self._pager.defer(self._pager.close, waits=True)

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Array:
        if name not in self._named:
            nearest = difflib.get_close_matches(str(name), self._named, n=1, cutoff=0)
            hint = f"The nearest is {nearest[0]!r}." if nearest else "It has no named arrays."
            raise KeyError(f"The space has no array named {name!r}. {hint}")
        return self._named[name]

    def __delitem__(self, name: str) -> None:
        self[name]._name = None
        del self._named[name]

    def __iter__(self) -> Iterator[str]:
        """Iterate over the names, oldest first."""
        return iter(list(self._named))

    def __contains__(self, name: object) -> bool:
        return name in self._named

    def __repr__(self) -> str:
        return f"Space({format_size(self._pager.space.budget.limit)!r}, device={self.device!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A space cannot be pickled or copied.")

    def _rename(self, array: Array, name: str) -> None:
        self._named[name], array._name = array, name
        if isinstance(memory := array._memory, PagedMemory):
            memory.region.label = f"the array {name!r}"

    def _require_open(self) -> None:
        if not self._close.alive:
            raise OverspillError("This space is closed. Make another.")

    def _check_name(self, name: object) -> None:
        if name is not None and not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME):
            raise ArgumentError(
                f"name= takes a string of 1 to {_LONGEST_NAME} characters, not {name!r:.80}."
            )
        if name in self._named:
            raise ArgumentError(
                f"The space has an array named {name!r} already. Choose another name, or first "
                f"`del space[{name!r}]`."
            )

    def _windows(self, given: Any, *, writes: bool) -> list[AccessWindow]:
        is_list = not (isinstance(given, (Array, str)) or hasattr(given, "shape"))
        windows = []
        for array in given if is_list and isinstance(given, Iterable) else [given]:
            if not isinstance(array, Array):
                raise ArgumentError(
                    f"use() takes this space's arrays or slices of them, not a "
                    f"{type(array).__name__}. Name the array that it is a view of."
                )
            if not isinstance(memory := array._memory, PagedMemory):
                continue  # A chunk, or imported memory, is on the device already.
            if memory.pager is not self._pager:
                raise ArgumentError(f"{array!r} belongs to another space. Declare it there.")
            windows.append(memory.window(array._layout, writes=writes))
        return windows


def _page_size(given: Size) -> int:
    page = parse_size(given, name="page size")
    if page % sizes.GRANULE or not 0 < page <= LARGEST_PAGE:
        most = format_size(LARGEST_PAGE)
        raise ArgumentError(f"A page cannot be {given!r}. Give a multiple of 2MiB, up to {most}.")
    return page
