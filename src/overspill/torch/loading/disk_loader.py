"""This module loads a model that outgrows both the budget and the host limit, from its files."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import nn

from overspill._base.errors import NoRoomError
from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill._base.sizes import ALIGNMENT, GRANULE, format_enough, format_size, round_up
from overspill.memory.disk import FileRegion
from overspill.policy.weights import disk_tier
from overspill.policy.weights.cost import WeightAccess
from overspill.policy.weights.disk_tier import EXPERT_HEAT, TABLE_HEAT, DiskCandidate, DiskTierPlan
from overspill.torch.backends import Backend
from overspill.torch.disk_tier.store import DiskTier, DiskTierWeight
from overspill.torch.disk_tier.tensor import DiskTierTensor, replace_parameters
from overspill.torch.loading.file_offsets import FileOffsets, may_stay_on_disk
from overspill.torch.loading.loader import Loader
from overspill.torch.loading.settings import MemoryLimits, OffloadSettings
from overspill.torch.packing.form import FORMS, load_codec, warn_unpacked
from overspill.torch.weights.storages import WeightStorage, find_storages
from overspill.torch.weights.weight import Source

_TILES_SAMPLED = 64
_MARGIN = 1 / 128  # of the raw size, for what the sample misses
_LEAST_SAVING = 1 / 32
_log = logging.getLogger(__name__)


def load_with_disk_tier(
    model: nn.Module,
    settings: OffloadSettings,
    offsets: FileOffsets,
    on_progress: Callable[[], None],
) -> None:
    """Choose the weights that exist only packed or on disk, and page the rest as usual."""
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
        loader = Loader(announced, rest, cleanup, on_progress)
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
    is_one_weight = not others and may_stay_on_disk(tensor) and tensor.nbytes == storage.nbytes
    return offsets.region_of(tensor) if is_one_weight else None


def _item(storage: WeightStorage, is_kept: bool, *, is_in_file: bool) -> DiskCandidate:
    size, is_table = storage.nbytes, storage.access is WeightAccess.LOOKUP
    heat = TABLE_HEAT if is_table else EXPERT_HEAT if storage.expert_count > 1 else 1.0
    return DiskCandidate(
        size, size, heat, 0 if is_table else size, is_kept or not is_in_file, is_kept
    )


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
    share = load_codec().survey(sample, form).packed_bytes / len(sample) + _MARGIN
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
        survey = codec.survey(raw, FORMS[dtype])
        if survey.packed_bytes > size:
            return
        packed = _packed_storage(storage, size, raw.device)
        codec.pack(raw, survey, packed.tensors[0].view(-1).view(torch.uint8))
    paged = loader.load(packed)
    paged.owner = None
    weight.source, weight.packed = Source(paged.extent, dtype), packed.tensors[0]


def _replacement(storage: WeightStorage, weight: DiskTierWeight) -> tuple[int, DiskTierTensor]:
    (old,) = storage.tensors
    return id(old), DiskTierTensor(weight, torch.empty_like(old.data, device="meta"))
