"""Taking in a model that outgrows both the budget and the host limit, from its files."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from overspill._base.errors import NoRoomError
from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill._base.sizes import ALIGNMENT, GRANULE, format_enough, format_size, round_up
from overspill.policy.weights import disk_tier
from overspill.policy.weights.cost import Access
from overspill.policy.weights.disk_tier import EXPERT_HEAT, SMALLEST, TABLE_HEAT, Item, Shelving
from overspill.torch.backends import Backend, backend_for
from overspill.torch.disk_tier.store import Contents, Shelf
from overspill.torch.disk_tier.tensor import Shelved, replace_parameters
from overspill.torch.loading.file_offsets import Origins
from overspill.torch.loading.limits import Limits
from overspill.torch.loading.loader import Intake
from overspill.torch.loading.settings import Settings
from overspill.torch.packing.form import FORMS, load_codec, warn_unpacked
from overspill.torch.storage import storage_key
from overspill.torch.weights.registry import WEIGHTS
from overspill.torch.weights.storages import WeightStorage, find_storages

_TILES_SAMPLED = 64
_MARGIN = 1 / 128  # of the raw size, for what the sample misses
_LEAST_SAVING = 1 / 32


def may_be_shelved(tensor: torch.Tensor) -> bool:
    is_matrix = tensor.dim() > 1 and tensor.is_floating_point() and tensor.nbytes >= SMALLEST
    return type(tensor) is nn.Parameter and is_matrix and tensor.is_cpu and tensor.is_contiguous()


def shelve(
    model: nn.Module, settings: Settings, origins: Origins, on_progress: Callable[[], None]
) -> None:
    origins.settle(filter(may_be_shelved, model.parameters()))
    backend, sources = (
        backend_for(settings.device, settings.spill_dir),
        find_storages(model, settings.device),
    )
    limits = Limits.of(settings, backend, sources)
    host_limit = min(limits.host_limit, int(read_ram().available * DEFAULT_PINNED_SHARE))
    regions = [origins.region_of(s.tensors[0]) if _is_one_weight(s) else None for s in sources]
    items = [
        _item(source, is_kept=is_kept, is_on_file=region is not None)
        for source, is_kept, region in zip(sources, settings.kept(sources), regions, strict=True)
    ]
    if settings.pack:
        items = _with_packed_sizes(items, sources, backend)
    chosen = _choose(items, limits.budget, host_limit)
    shelf = Shelf(backend, chosen)
    if settings.lease:
        settings.lease.aside = chosen.scratch_bytes
    homeless = chosen.packed | chosen.on_file
    shelved = {
        index: Contents(shelf, sources[index].names[0], sources[index].tensors[0].dtype, region)
        for index, region in enumerate(regions)
        if region and index in homeless
    }
    announced = [
        _packed_source(source, _packed_tensor(items[index].packed_size, torch.device("meta")))
        if index in chosen.packed
        else source
        for index, source in enumerate(sources)
        if index not in chosen.on_file
    ]
    rest = replace(
        settings,
        budget=limits.budget - chosen.scratch_bytes,
        host_limit=host_limit - chosen.buffer_bytes,
        pack=False,
    )
    with Intake(announced, rest, on_progress) as intake:
        shelf.expect([shelved[index].region for index in sorted(chosen.packed)])
        for index in sorted(chosen.packed):
            _pack(shelved[index], sources[index], items[index].packed_size, intake)
        replace_parameters(model, dict(_stand_in(sources[i], shelved[i]) for i in shelved))
        intake.finish(model)
    on_file = {i: contents.region for i, contents in shelved.items() if contents.packed is None}
    shelf.expect([region for index, region in on_file.items() if items[index].heat == 1])
    shelf.space.budget.counters.disk_bytes = sum(region.size for region in on_file.values())
    shelf.space.budget.counters.packed_bytes = sum(
        items[index].size for index in shelved.keys() - on_file.keys()
    )
    shelf.space.budget.counters.disk_read_bytes = 0
    origins.free_all_but(on_file.values())


def _is_one_weight(source: WeightStorage) -> bool:
    tensor, *others = source.tensors
    return not others and may_be_shelved(tensor) and tensor.nbytes == source.nbytes


def _item(source: WeightStorage, *, is_kept: bool, is_on_file: bool) -> Item:
    is_table = source.access is Access.LOOKUP
    heat = TABLE_HEAT if is_table else EXPERT_HEAT if source.expert_count > 1 else 1.0
    size = source.nbytes
    return Item(size, size, heat, 0 if is_table else size, is_kept or not is_on_file, is_kept)


def _with_packed_sizes(
    items: list[Item], sources: Sequence[WeightStorage], backend: Backend
) -> list[Item]:
    """Only dense matrices, since a weight is unpacked whole however little of it is read."""
    try:
        with backend.current():
            return [
                item._replace(packed_size=_estimate(source.tensors[0].data, backend))
                if item.heat == 1 and not item.needs_home and source.tensors[0].dtype in FORMS
                else item
                for item, source in zip(items, sources, strict=True)
            ]
    except Exception as error:  # Triton may be missing, or lack a compiler
        warn_unpacked(error, "is read from disk")
        return items


def _estimate(weight: torch.Tensor, backend: Backend) -> int:
    """From a sample, since the exact size would take one more pass over the checkpoint."""
    form, raw = FORMS[weight.dtype], weight.view(-1).view(torch.uint8)
    count = len(raw) // form.raw_tile_bytes
    tiles = raw[: count * form.raw_tile_bytes].view(count, -1)
    sample = tiles[:: max(1, count // _TILES_SAMPLED)].flatten().to(backend.device)
    share = load_codec().survey(sample, form).packed_bytes / len(sample) + _MARGIN
    size = round_up(int(tiles.numel() * share) + len(raw) - tiles.numel(), ALIGNMENT)
    return size if size <= len(raw) * (1 - _LEAST_SAVING) else len(raw)


def _choose(items: Sequence[Item], budget: int, host_limit: int) -> Shelving:
    if chosen := disk_tier.choose(items, budget, host_limit):
        return chosen
    enough_host = max(host_limit, disk_tier.LEAST_BUFFER)
    budgets = range(budget, budget + 4 * sum(item.size for item in items), GRANULE)
    least = bisect_left(budgets, True, key=lambda b: bool(disk_tier.choose(items, b, enough_host)))
    remedies = []
    if least:
        remedies.append(f"the budget to {format_enough(budget + least * GRANULE)}")
    if enough_host > host_limit:
        remedies.append(f"host_limit (--host-limit) to {format_enough(enough_host)}")
    raise NoRoomError(
        f"A budget of {format_size(budget)} and a host limit of {format_size(host_limit)} are too "
        "small, even with weights left on disk: they must hold the small and the kept weights, "
        f"and a matrix on its way. Raise {', and '.join(remedies)}."
    )


def _packed_tensor(size: int, device: torch.device) -> torch.Tensor:
    """In the shape of a matrix, so that the planner expects to stage it."""
    return torch.empty(1, size // 2, dtype=torch.bfloat16, device=device)


def _packed_source(source: WeightStorage, packed: torch.Tensor) -> WeightStorage:
    return WeightStorage(
        source.owner, names=list(source.names), tensors=[packed], access=Access.GEMM
    )


def _pack(contents: Contents, source: WeightStorage, room: int, intake: Intake) -> None:
    """One that turns out larger than its sample suggested stays in its file."""
    shelf, codec = contents.shelf, load_codec()
    raw = shelf.scratch[: contents.region.size]
    with shelf.turn():
        shelf.read_whole(contents.region, raw)
        survey = codec.survey(raw, FORMS[contents.dtype])
        if survey.packed_bytes > room:
            return
        packed = _packed_tensor(room, shelf.backend.device)
        codec.pack(raw, survey, packed.view(-1).view(torch.uint8))
    intake.take(_packed_source(source, packed))
    WEIGHTS[storage_key(packed)][0].owner = None
    contents.packed = packed


def _stand_in(source: WeightStorage, contents: Contents) -> tuple[int, Shelved]:
    (weight,) = source.tensors
    return id(weight), Shelved(contents, torch.empty_like(weight.data, device="meta"))
