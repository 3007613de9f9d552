"""`overspill.release`."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import nn

from overspill._base import interrupts
from overspill._base.errors import NoRoomError, warn
from overspill._base.sizes import format_size
from overspill.memory.space import Buffer
from overspill.torch import module_wrappers
from overspill.torch.backends import CudaBackend, require_ram
from overspill.torch.disk_tier.tensor import replace_parameters, shelved_in
from overspill.torch.loading.views import add_outside_views
from overspill.torch.storage import bytes_of, storage_key
from overspill.torch.weights import buffers
from overspill.torch.weights.pager import WeightPager, pagers_of
from overspill.torch.weights.registry import WEIGHTS, offloaded, weights_of
from overspill.torch.weights.storages import (
    CPU_ALIGNMENT,
    WeightStorage,
    find_storages,
    move_the_rest,
)
from overspill.torch.weights.weight import Weight

_PIECE = 1 << 28


@interrupts.deferred()
def release_model(model: nn.Module) -> None:
    for pager in pagers_of(model):
        pager.drop_copies()
    shelved = shelved_in(model)
    packed = {storage_key(w.contents.packed) for w in shelved if w.contents.packed is not None}
    weights = [weight for weight in weights_of(model) if id(weight.storage()) not in packed]
    _require_room(weights, sum(weight.nbytes for weight in shelved))
    module_wrappers.remove(model)
    with torch.inference_mode(False):
        replace_parameters(model, {id(weight): weight.read().cpu() for weight in shelved})
    del shelved
    restore(model, on_progress=interrupts.deliver)


def restore(
    model: nn.Module,
    only: Callable[[torch.Tensor], bool] = lambda _: True,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Copy paged weights back to ordinary memory. Each home is freed as its storage dies."""
    pagers, origins = pagers_of(model), set()
    for pager in pagers:
        if (device := pager.backend.device).type == "cuda":  # a write may be queued on any stream
            torch.cuda.synchronize(device)
        for source, weight in _movable(model, pager, only):
            on_progress()
            assert weight.origin is not None
            origins.add(weight.origin)
            storage = _copy_of(source, weight.origin, pager.buffers.by_block[weight.block])
            weight.owner = None
            source.point_at(storage)
    if len(origins) == 1 and not weights_of(model):
        move_the_rest(model, origins.pop())
    for pager in pagers:
        pager.drop_copies()
    buffers.free_deferred()


def _movable(
    model: nn.Module, pager: WeightPager, only: Callable[[torch.Tensor], bool]
) -> list[tuple[WeightStorage, Weight]]:
    device = pager.backend.device
    paged = [
        (source, weight)
        for source in find_storages(model, device)
        if (weight := offloaded(source.tensors[0]))
        and weight in pager.weights
        and source.device == device
        and only(source.tensors[0])
    ]
    staying = add_outside_views([source for source, weight in paged if weight.origin == device])
    if staying:
        warn(
            f"{format_size(sum(source.nbytes for source in staying))} of weights stay paged, such "
            f"as {staying[0].names[0]!r}, since another library or a storage refers to them. "
            "Delete that, and release the model again."
        )
    return [(source, weight) for source, weight in paged if source not in staying]


def _copy_of(source: WeightStorage, device: torch.device, buffer: Buffer) -> torch.UntypedStorage:
    skew = source.skew_on(device)
    with torch.inference_mode(False):
        size = source.nbytes + (CPU_ALIGNMENT if skew else 0)
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        if skew:
            storage = storage[skew : skew + source.nbytes]
        for _ in source.copy_to(bytes_of(storage), _PIECE):
            buffer.trim()
    return storage


def _require_room(weights: list[Weight], more_ram: int) -> None:
    needed = Counter({torch.device("cpu"): more_ram})
    for weight in weights:
        device = WEIGHTS[id(weight.storage())][1].backend.device
        from_gpu = device.type == "cuda"
        assert weight.origin is not None
        if weight.origin == device:
            needed[weight.origin] += weight.spilled_bytes
        else:
            unpinned = weight.spilled_bytes if from_gpu and weight.origin.type == "cpu" else 0
            needed[weight.origin] += weight.nbytes - unpinned
    remedy = "delete the model instead, which frees its memory too"
    for device, nbytes in needed.items():
        if device.type == "cpu":
            require_ram(nbytes, "Releasing the model", remedy)
        elif nbytes > (free := CudaBackend(device).free_bytes()):
            raise NoRoomError(
                f"Releasing the model needs {format_size(nbytes)} more on {device}, where it came "
                f"from, but {format_size(free)} is free. Make room there, or {remedy}."
            )
