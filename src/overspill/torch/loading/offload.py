"""`overspill.offload`."""

from collections.abc import Callable

import torch
from torch import nn

from overspill._base import interrupts
from overspill._base.errors import UnsupportedError, warn
from overspill.memory.stats import Stats
from overspill.torch.disk_tier.tensor import shelved_in
from overspill.torch.loading.loader import Intake
from overspill.torch.loading.release import restore
from overspill.torch.loading.settings import Settings
from overspill.torch.loading.views import add_outside_views
from overspill.torch.weights.pager import pagers_of
from overspill.torch.weights.storages import find_storages, require_data


@interrupts.deferred()
def offload_model(
    model: nn.Module, settings: Settings, on_progress: Callable[[], None] = lambda: None
) -> None:
    require_data(model)
    if shelved_in(model):
        raise UnsupportedError(
            "This model was loaded with weights packed alone or left on disk, and they cannot be "
            "placed anew. Delete it, and call overspill.load with the new settings."
        )
    if steps_aside(settings.device):
        model.to(settings.device)
        return
    for pager in pagers_of(model):
        pager.drop_copies()
    _quantize_pending(model, settings.device)
    sources = find_storages(model, settings.device)
    staying = add_outside_views([s for s in sources if s.device == settings.device])
    sources = [source for source in sources if source not in staying]
    with Intake(sources, settings, on_progress) as intake:
        try:
            intake.finish(model, sources)
        except BaseException:
            restore(model, only=intake.newly_paged)
            raise


def steps_aside(device: torch.device) -> bool:
    integrated = device.type == "cuda" and torch.cuda.get_device_properties(device).is_integrated
    if integrated:
        warn(
            f"{torch.cuda.get_device_name(device)} shares one memory with the CPU, so there is "
            "nothing to page to. The model goes to it whole, and the budget does not apply."
        )
    return bool(integrated)


def _quantize_pending(model: nn.Module, device: torch.device) -> None:
    """bitsandbytes quantizes a new 4-bit weight when it is first moved, which `offload` is."""
    for weight in model.parameters():
        if getattr(weight, "bnb_quantized", None) is False:
            origin = weight.device
            weight.to(device)
            weight.data = weight.data.to(origin)


def stats_of(model: nn.Module) -> Stats:
    on_disk = {weight.contents.shelf.space for weight in shelved_in(model)}
    return Stats.of({pager.space for pager in pagers_of(model)} | on_disk)
