"""`overspill.load`: let transformers read the checkpoint, and take each weight as it arrives."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules import module as registry

from overspill._base import interrupts
from overspill._base.errors import ArgumentError, CheckpointError
from overspill.memory.mappings import mappings_of
from overspill.torch.loading.checkpoint import Checkpoint
from overspill.torch.loading.disk_loader import may_be_shelved, shelve
from overspill.torch.loading.file_offsets import Origins
from overspill.torch.loading.limits import HostFullError
from overspill.torch.loading.loader import Intake
from overspill.torch.loading.offload import offload_model, steps_aside
from overspill.torch.loading.settings import Settings
from overspill.torch.weights.storages import (
    WeightStorage,
    find_storages,
    is_pageable,
    needs_compacting,
)

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # else threads convert every weight ahead, into RAM
_MOST_GROWTH = 4  # a weight may arrive in a wider type than was announced


def load_model(checkpoint: Checkpoint, settings: Settings, dtype: torch.dtype | str) -> Any:
    if dtype != "auto" and not isinstance(getattr(torch, str(dtype), dtype), torch.dtype):
        raise ArgumentError(f'The dtype {dtype!r} is unknown. Use "auto" or one like "bfloat16".')

    def read(**options: Any) -> Any:
        model, report = checkpoint.model_class().from_pretrained(
            checkpoint.name,
            revision=checkpoint.revision,
            dtype=dtype,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
        if mismatched := sorted(report["mismatched_keys"]):
            name, found, wanted = mismatched[0]
            raise CheckpointError(
                f"In {checkpoint.name}, {name} has the shape {tuple(found)}, but config.json asks "
                f"for {tuple(wanted)}. Use the config.json that was saved with the weights."
            )
        if missing := sorted(report["missing_keys"]):
            raise CheckpointError(
                f"{checkpoint.name} lacks {len(missing)} of the model's weights, such as "
                f"{missing[0]}. Download it again or, to start those at random, load the model "
                "yourself and give it to overspill.offload."
            )
        return model

    if steps_aside(settings.device):
        return read(device_map={"": settings.device})
    if getattr(checkpoint.config, "quantization_config", None):
        # A quantizer builds its own tensors, of sizes that are not known ahead. They stay views
        # of the mapped checkpoint until they are taken.
        mappings = _Mappings(checkpoint)
        model = read(device_map={"": "cpu"})
        mappings.spare_written()
        offload_model(model, settings, mappings.drop)
        return model
    with interrupts.deferred(), ExitStack() as stack:
        receiver = _Receiver(checkpoint, settings, stack)
        with receiver.listening():
            model = read()
        receiver.finish(model)
    return model


class _Receiver:
    """transformers builds the model without data, then sets its parameters one by one."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, stack: ExitStack) -> None:
        self._settings = settings
        self._stack = stack
        self._shards = checkpoint.shards
        self._mappings = _Mappings(checkpoint)
        self._thread = threading.get_ident()
        self._model: nn.Module | None = None
        self._names: dict[nn.Module, str] = {}
        self._intake: Intake | Origins | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = os.environ.get(_ONE_AT_A_TIME)
        os.environ[_ONE_AT_A_TIME] = "1"
        try:
            with (
                registry.register_module_module_registration_hook(self._on_module),
                registry.register_module_parameter_registration_hook(self._on_parameter),
            ):
                yield
        finally:
            if before is None:
                os.environ.pop(_ONE_AT_A_TIME, None)
            else:
                os.environ[_ONE_AT_A_TIME] = before

    def finish(self, model: nn.Module) -> None:
        taker = self._taker(model)
        if isinstance(taker, Intake):
            taker.finish(model)
        else:
            self._mappings.spare_written()
            shelve(model, self._settings, taker, self._mappings.drop)

    def _taker(self, model: nn.Module) -> Intake | Origins:
        """Weights that outgrow the host too wait in their files until all have arrived."""
        if self._intake is None:
            sources, settings = self._announced(model), self._settings
            self._names = {module: name for name, module in model.named_modules()}
            try:
                intake = Intake(sources, settings, self._mappings.drop)
                self._intake = self._stack.enter_context(intake)
            except HostFullError:
                most = _MOST_GROWTH * sum(source.nbytes for source in sources)
                self._intake = Origins(self._shards, settings.spill_dir, most)
        return self._intake

    def _announced(self, model: nn.Module) -> list[WeightStorage]:
        """The sources that the model will have once its tied weights are tied."""
        sources = {s.names[0]: s for s in find_storages(model, self._settings.device)}
        for alias, name in getattr(model, "all_tied_weights_keys", {}).items():
            if alias in sources and name in sources and alias != name:
                sources[name].add(alias, sources.pop(alias).owner, sources[name].tensors[0])
        return list(sources.values())

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """Find the outermost model. One that it contains may be built, and be seen, before it."""
        if threading.get_ident() != self._thread or self._intake is not None or child is None:
            return
        outer = self._model is None or any(self._model is module for module in child.modules())
        if outer and (self._model is not None or isinstance(parent, transformers.PreTrainedModel)):
            self._model = parent

    def _on_parameter(self, module: nn.Module, name: str, value: nn.Parameter | None) -> None:
        if threading.get_ident() != self._thread or self._model is None or value is None:
            return
        interrupts.deliver()
        placeholder = getattr(module, name, None)
        arrives = (
            isinstance(placeholder, torch.Tensor) and placeholder.is_meta and not value.is_meta
        )
        if not arrives or not is_pageable(value):
            return
        intake = self._taker(self._model)
        if isinstance(intake, Origins):
            if may_be_shelved(value):
                intake.receive(value)
        elif module in self._names and not intake.holds(value):
            source = WeightStorage(module, compacted=needs_compacting(value, self._settings.device))
            source.add(f"{self._names[module]}.{name}".lstrip("."), module, value)
            intake.take(source)


class _Mappings:
    """Keeps the mapped checkpoint from piling up in the process's resident memory."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._paths = {os.fsencode(shard.resolve()) for shard in checkpoint.shards}
        # Another model may have mapped the same files, and written to its private pages.
        self._spared = mappings_of(self._paths)

    def spare_written(self) -> None:
        """For weights that are taken only after the loader is done, and may have changed them."""
        self._spared |= mappings_of(self._paths) - mappings_of(self._paths, unwritten=True)

    def drop(self) -> None:
        for start, end, *_ in mappings_of(self._paths) - self._spared:
            address, size = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
