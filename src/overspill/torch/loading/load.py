"""In `overspill.load`, transformers reads a checkpoint and each weight is paged as it arrives."""

import logging
import threading
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules import module as hooks

from overspill._base import interrupts
from overspill._base.errors import ArgumentError
from overspill.memory.disk import MappedFiles
from overspill.torch.compat.loading import load_synchronously, tied_weights
from overspill.torch.loading.checkpoint import ModelCheckpoint
from overspill.torch.loading.disk_loader import FileOffsets, load_with_disk_tier
from overspill.torch.loading.loader import Loader
from overspill.torch.loading.offload import is_integrated, offload_model
from overspill.torch.loading.settings import HostFullError, OffloadSettings
from overspill.torch.patches import Patch
from overspill.torch.weights.storages import WeightStorage, find_storages, is_pageable

_MOST_GROWTH = 4  # a weight may arrive in a wider type than was announced
_log = logging.getLogger(__name__)


def load_model(
    checkpoint: ModelCheckpoint, settings: OffloadSettings, dtype: torch.dtype | str = "auto"
) -> Any:
    if dtype != "auto" and not isinstance(getattr(torch, str(dtype), dtype), torch.dtype):
        raise ArgumentError(f'The dtype {dtype!r} is unknown. Use "auto" or one like "bfloat16".')
    if is_integrated(settings.device):
        return checkpoint.read(dtype=dtype, device_map={"": settings.device})
    files = MappedFiles(checkpoint.shards)
    if getattr(checkpoint.config, "quantization_config", None):
        # A quantizer builds its own tensors, of sizes that are not known ahead. They stay views
        # of the mapped checkpoint until they are offloaded.
        model = checkpoint.read(dtype=dtype, device_map={"": "cpu"})
        files.spare_written()
        offload_model(model, settings, files.drop_pages)
        return model
    with interrupts.deferred(), ExitStack() as cleanup:
        receiver = _WeightReceiver(settings, files, cleanup)
        with Patch(receiver.listen):
            model = checkpoint.read(dtype=dtype)
        if isinstance(target := receiver.target(model), Loader):
            target.finish(model)
        else:
            load_with_disk_tier(model, settings, target)
    return model


class _WeightReceiver:
    """A receiver watches transformers build a model without data, and then set each parameter."""

    def __init__(self, settings: OffloadSettings, files: MappedFiles, cleanup: ExitStack) -> None:
        self._settings, self._files, self._cleanup = settings, files, cleanup
        self._thread = threading.get_ident()
        self._model: nn.Module | None = None
        self._names: dict[nn.Module, str] = {}
        self._target: Loader | FileOffsets | None = None

    def listen(self, undo: ExitStack) -> None:
        load_synchronously(undo)
        undo.enter_context(hooks.register_module_module_registration_hook(self._on_module))
        undo.enter_context(hooks.register_module_parameter_registration_hook(self._on_parameter))

    def target(self, model: nn.Module) -> Loader | FileOffsets:
        """Return where weights go. If the host is too small, they wait in files until the end."""
        if self._target is None:
            self._names = {module: name for name, module in model.named_modules()}
            storages, settings = self._announced(model), self._settings
            try:
                self._target = Loader(storages, settings, self._cleanup, self._files.drop_pages)
            except HostFullError as error:
                self._cleanup.close()
                _log.info("The model needs the disk tier. %s.", str(error).partition(". ")[0])
                most_bytes = _MOST_GROWTH * sum(storage.nbytes for storage in storages)
                self._target = FileOffsets(self._files, settings.spill_dir, most_bytes)
        return self._target

    def _announced(self, model: nn.Module) -> list[WeightStorage]:
        """Return the storages that the model will have once its tied weights are tied."""
        storages = {each.names[0]: each for each in find_storages(model, self._settings.device)}
        for alias, name in tied_weights(model).items():
            if alias in storages and name in storages and alias != name:
                storages[name].add(alias, storages.pop(alias).owner, storages[name].tensors[0])
        return list(storages.values())

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """Find the outermost model. One that it contains may be built, and be seen, before it."""
        if threading.get_ident() != self._thread or self._target is not None or child is None:
            return
        if self._model is None:
            self._model = parent if isinstance(parent, transformers.PreTrainedModel) else None
        elif any(self._model is module for module in child.modules()):
            self._model = parent

    def _on_parameter(self, module: nn.Module, name: str, value: nn.Parameter | None) -> None:
        if threading.get_ident() != self._thread or self._model is None or value is None:
            return
        interrupts.deliver()
        had_no_data = getattr(getattr(module, name, None), "is_meta", False)
        if not had_no_data or value.is_meta or not is_pageable(value):
            return
        if isinstance(target := self.target(self._model), FileOffsets):
            target.receive(value)
        elif module in self._names and not target.is_loaded(value):
            storage = WeightStorage.for_tensor(module, value, self._settings.device)
            storage.add(f"{self._names[module]}.{name}".lstrip("."), module, value)
            target.load(storage)
