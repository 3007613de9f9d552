"""This module loads a model that outgrows both the budget and the host limit, from its files."""

import logging
import mmap
import os
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from overspill._base.errors import NoRoomError
from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill._base.sizes import ALIGNMENT, GRANULE, format_enough, format_size, round_up
from overspill.memory import spill
from overspill.memory.disk import DirectFile, FileRegion, MappedFiles
from overspill.policy.weights import disk_tier
from overspill.policy.weights.cost import WeightAccess
from overspill.policy.weights.disk_tier import EXPERT_HEAT, TABLE_HEAT, DiskCandidate, DiskTierPlan
from overspill.torch.backends import Backend
from overspill.torch.disk_tier.store import DiskTier, DiskTierWeight
from overspill.torch.disk_tier.tensor import DiskTierTensor, replace_parameters
from overspill.torch.loading.loader import Loader
from overspill.torch.loading.settings import MemoryLimits, OffloadSettings
from overspill.torch.packing.form import FORMS, load_codec, warn_unpacked
from overspill.torch.weights.storages import WeightStorage, find_storages
from overspill.torch.weights.weight import Source

_TILES_SAMPLED = 64
_MARGIN = 1 / 128  # of the raw size, for what the sample misses
_LEAST_SAVING = 1 / 32
_log = logging.getLogger(__name__)


def _may_stay_on_disk(tensor: torch.Tensor) -> bool:
    is_matrix = type(tensor) is nn.Parameter and tensor.dim() > 1 and tensor.is_floating_point()
    is_large = is_matrix and tensor.nbytes >= disk_tier.SMALLEST_ON_DISK
    return is_large and tensor.is_cpu and tensor.is_contiguous()


class FileOffsets:
    """This finds a tensor's region by its address, since transformers gives views of mapped files.

    What transformers has converted, such as experts stacked into one tensor, goes to a spill file.
    """

    def __init__(
        self, shards: MappedFiles, spill_dir: str | os.PathLike[str] | None, most_bytes: int
    ) -> None:
        self.shards, self._spill_dir, self._most_bytes = shards, spill_dir, most_bytes
        self._files = {key: DirectFile(path, str(path)) for key, path in shards.paths.items()}
        self._mapped: dict[int, FileRegion] = {}  # by the address of its start
        self._spill: _ConvertedWeights | None = None

    def receive(self, tensor: torch.Tensor) -> None:
        """Keep a weight that has just arrived from taking RAM."""
        if _may_stay_on_disk(tensor) and self.region_of(tensor) is None:
            self.put_in_files([tensor], only_clean=False)

    def put_in_files(self, tensors: Iterable[torch.Tensor], *, only_clean: bool = True) -> None:
        """Give each weight a region. A mapping that was written to no longer matches its file."""
        self._mapped = {
            start: FileRegion(self._files[path], offset, end - start)
            for start, end, path, offset in self.shards.mappings(only_clean=only_clean)
        }
        for tensor in tensors:
            if _may_stay_on_disk(tensor) and self.region_of(tensor) is None:
                if self._spill is None:
                    folder = spill.choose_folder(self._spill_dir)
                    self._spill = _ConvertedWeights(folder, self._most_bytes)
                self._spill.append(tensor)

    def region_of(self, tensor: torch.Tensor) -> FileRegion | None:
        address, spilled = tensor.data_ptr(), self._spill.mapped if self._spill else {}
        for start, region in (self._mapped | spilled).items():
            if 0 <= address - start <= region.size - tensor.nbytes:
                return region.part(address - start, tensor.nbytes)
        return None

    def free_all_but(self, needed: Collection[FileRegion]) -> None:
        if self._spill:
            self._spill.free_all_but(needed)


class _ConvertedWeights:
    """This is a sparse spill file, mapped once, to which tensors are moved."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._file = spill.create_file(folder)
        fd = self._file.fileno()
        self._memory = mmap.mmap(fd, _lengthen(fd, most_bytes))
        name = f"the spill file in {folder}"
        self._reader = DirectFile(Path(f"/proc/self/fd/{fd}"), name, may_change=True)
        start = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
        self.mapped = {start: FileRegion(self._reader, 0, len(self._memory))}
        self._regions: set[FileRegion] = set()
        self._end = 0

    def append(self, tensor: torch.Tensor) -> None:
        offset, size = self._end, tensor.nbytes
        if offset + size > self._most_bytes:
            return
        try:
            os.posix_fallocate(self._file.fileno(), offset, size)  # or a full disk would be SIGBUS
        except OSError as error:
            raise NoRoomError(
                f"Weights that are converted as they load go to a file in {self._folder}, which "
                f"failed after {format_size(offset)}: {error.strerror}. {spill.MAKE_ROOM}"
            ) from None
        view = torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)
        tensor.data = view.view(tensor.dtype).view(tensor.shape).copy_(tensor.data)
        self._regions.add(FileRegion(self._reader, offset, size))
        self._end = round_up(offset + size, mmap.PAGESIZE)

    def free_all_but(self, needed: Collection[FileRegion]) -> None:
        for region in self._regions.difference(needed):
            with suppress(OSError):  # not every file system can punch holes
                self._memory.madvise(mmap.MADV_REMOVE, region.offset, region.size)
        self._file.close()


def _lengthen(fd: int, most: int) -> int:
    """Make a file as long as `ulimit -f` and its file system allow, and return its length."""

    def is_refused(size: int) -> bool:
        with suppress(OSError):
            os.ftruncate(fd, size)
            return False
        return True

    return bisect_left(range(1, most + 1), True, key=is_refused)


def load_with_disk_tier(model: nn.Module, settings: OffloadSettings, offsets: FileOffsets) -> None:
    """Choose the weights that exist only packed or on disk, and page the rest as usual."""
    offsets.shards.spare_written()
    offsets.put_in_files(model.parameters())
    storages = find_storages(model, settings.device)
    limits = MemoryLimits(settings, storages)
    host_limit = min(limits.host_limit, int(read_ram().available * DEFAULT_PINNED_SHARE))
    regions = {i: found for i, each in enumerate(storages) if (found := _region(each, offsets))}
    kept = settings.kept(storages)
    items = [_item(each, kept[i], is_in_file=i in regions) for i, each in enumerate(storages)]
    if settings.pack:
        items = _with_packed_sizes(items, storages, limits.backend)
    plan = _choose(items, limits.budget, host_limit)

    tier = DiskTier(limits.backend, plan)
    if settings.lease:
        settings.lease.unpaged_bytes = plan.scratch_bytes
    weights = {
        i: DiskTierWeight(tier, storages[i].names[0], regions[i].size, Source(regions[i]))
        for i in sorted(plan.packed | plan.on_disk)
    }
    announced = [
        _packed_storage(each, items[i].packed_size, "meta") if i in plan.packed else each
        for i, each in enumerate(storages)
        if i not in plan.on_disk
    ]
    budget, host_limit = limits.budget - plan.scratch_bytes, host_limit - plan.buffer_bytes
    rest = replace(settings, budget=budget, host_limit=host_limit, pack=False)
    with ExitStack() as cleanup:
        loader = Loader(announced, rest, cleanup, offsets.shards.drop_pages)
        tier.expect([regions[i] for i in sorted(plan.packed)])
        for i in sorted(plan.packed):
            _pack(weights[i], storages[i], items[i].packed_size, loader)
        replace_parameters(model, dict(_replacement(storages[i], weights[i]) for i in weights))
        loader.finish(model)

    on_disk = {i: regions[i] for i, weight in weights.items() if weight.packed is None}
    tier.expect([region for i, region in on_disk.items() if items[i].heat == 1])
    offsets.free_all_but(on_disk.values())
    counters = tier.space.budget.counters
    counters.disk_bytes = sum(region.size for region in on_disk.values())
    counters.packed_bytes = sum(weight.nbytes for weight in weights.values()) - counters.disk_bytes
    counters.disk_read_bytes = 0
    _log.info(
        "To fit, %s of weights exist only packed, and %s stay on disk: first those that a token "
        "reads least of. Scratch takes %s of the budget, and read-ahead %s of the host limit.",
        *map(format_size, (counters.packed_bytes, counters.disk_bytes)),
        *map(format_size, (plan.scratch_bytes, plan.buffer_bytes)),
    )


def _region(storage: WeightStorage, offsets: FileOffsets) -> FileRegion | None:
    tensor, *others = storage.tensors
    is_one_weight = not others and _may_stay_on_disk(tensor) and tensor.nbytes == storage.nbytes
    return offsets.region_of(tensor) if is_one_weight else None


def _item(storage: WeightStorage, is_kept: bool, *, is_in_file: bool) -> DiskCandidate:
    size, is_table = storage.nbytes, storage.access is WeightAccess.LOOKUP
    heat = TABLE_HEAT if is_table else EXPERT_HEAT if storage.expert_count > 1 else 1.0
    scratch, needs_buffer = 0 if is_table else size, is_kept or not is_in_file
    return DiskCandidate(size, size, heat, scratch, needs_buffer, is_kept)


def _with_packed_sizes(
    items: list[DiskCandidate], storages: Sequence[WeightStorage], backend: Backend
) -> list[DiskCandidate]:
    """Only dense matrices are packed, since a weight is unpacked whole however little is read."""
    try:
        with backend.current():
            return [
                item._replace(packed_size=_estimate_packed_size(each.tensors[0].data, backend))
                if item.heat == 1 and not item.needs_buffer and each.tensors[0].dtype in FORMS
                else item
                for item, each in zip(items, storages, strict=True)
            ]
    except Exception as error:  # Triton may be missing, or lack a compiler
        warn_unpacked(error, "is read from disk")
        return items


def _estimate_packed_size(weight: torch.Tensor, backend: Backend) -> int:
    """Go by a sample, since the exact size would take one more pass over the checkpoint."""
    form, raw = FORMS[weight.dtype], weight.view(-1).view(torch.uint8)
    count = len(raw) // form.raw_tile_bytes
    tiles = raw[: count * form.raw_tile_bytes].view(count, -1)
    sample = tiles[:: max(1, count // _TILES_SAMPLED)].flatten().to(backend.device)
    share = load_codec().scan(sample, form).packed_bytes / len(sample) + _MARGIN
    size = round_up(int(tiles.numel() * share) + len(raw) - tiles.numel(), ALIGNMENT)
    return size if size <= len(raw) * (1 - _LEAST_SAVING) else len(raw)


def _choose(items: Sequence[DiskCandidate], budget: int, host_limit: int) -> DiskTierPlan:
    if plan := disk_tier.choose(items, budget, host_limit):
        return plan
    enough_host = max(host_limit, disk_tier.LEAST_BUFFER)
    budgets = range(budget, budget + 4 * sum(item.size for item in items), GRANULE)
    least = bisect_left(budgets, True, key=lambda b: bool(disk_tier.choose(items, b, enough_host)))
    remedies = [f"the budget to {format_enough(budget + least * GRANULE)}"] if least else []
    if enough_host > host_limit:
        remedies.append(f"host_limit (--host-limit) to {format_enough(enough_host)}")
    raise NoRoomError(
        f"A budget of {format_size(budget)} and a host limit of {format_size(host_limit)} are too "
        "small, even with weights left on disk: they must hold the small and the kept weights, "
        f"and the matrix that is being read. Raise {', and '.join(remedies)}."
    )


def _packed_storage(raw: WeightStorage, size: int, device: torch.device | str) -> WeightStorage:
    """Return an empty storage for packed bytes. It is a matrix, so that the planner stages it."""
    packed = torch.empty(1, size // 2, dtype=torch.bfloat16, device=device)
    return WeightStorage(raw.owner, names=raw.names, tensors=[packed], access=WeightAccess.GEMM)


def _pack(weight: DiskTierWeight, storage: WeightStorage, size: int, loader: Loader) -> None:
    """Pack a weight. One that turns out larger than its sample suggested stays on disk."""
    codec, dtype = load_codec(), storage.tensors[0].dtype
    with weight.tier.locked():
        raw = weight.read_bytes(0, weight.nbytes, in_scratch=True)
        scan = codec.scan(raw, FORMS[dtype])
        if scan.packed_bytes > size:
            return
        packed = _packed_storage(storage, size, raw.device)
        codec.pack(raw, scan, packed.tensors[0].view(-1).view(torch.uint8))
    paged = loader.load(packed)
    paged.owner = None
    weight.source, weight.packed = Source(paged.extent, dtype), packed.tensors[0]


def _replacement(storage: WeightStorage, weight: DiskTierWeight) -> tuple[int, DiskTierTensor]:
    (old,) = storage.tensors
    return id(old), DiskTierTensor(weight, torch.empty_like(old.data, device="meta"))
