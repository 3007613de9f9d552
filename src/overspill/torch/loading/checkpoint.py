"""Finding a transformers checkpoint, and checking that it is whole before it is read."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import transformers
from transformers.utils.hub import cached_file

from overspill._base.errors import CheckpointError
from overspill._base.sizes import MIB

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_HEADER = 100 * MIB  # the format's own limit
_AGAIN = "Download or copy it again."


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    revision: str | None
    config: Any
    shards: tuple[Path, ...]

    @classmethod
    def find(cls, name_or_folder: str | os.PathLike[str], revision: str | None) -> Checkpoint:
        """Download it if need be."""
        name = os.path.expanduser(name_or_folder)  # noqa: PTH111 - a Hub name is not a path
        if Path(name).is_file():
            raise CheckpointError(f"{name} is a file. Give the folder that holds config.json.")
        if _fetch(name, "config.json", revision) is None:
            raise CheckpointError(
                f"{name} has no config.json. Give a folder written by save_pretrained, or the name "
                "of a transformers model on the Hugging Face Hub."
            )
        try:
            config = transformers.AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
        except Exception as error:  # its validators raise classes of their own
            raise CheckpointError(
                f"Cannot use the config.json of {name}: {_first_line(error)} Check the file, or "
                "load the model yourself and give it to overspill.offload."
            ) from error
        shards = _find_shards(name, revision)
        for shard in shards:
            _check_whole(shard)
        return cls(name, revision, config, shards)

    def model_class(self) -> Any:
        for architecture in self.config.architectures or ():
            if found := getattr(transformers, architecture, None):
                return found
        has_head = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return transformers.AutoModelForCausalLM if has_head else transformers.AutoModel


def _fetch(name: str, file: str, revision: str | None) -> Path | None:
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    try:
        found = cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face Hub: "
            f"{_first_line(error)} Check the name, the network and your access to the model."
        ) from error
    return None if found is None else Path(found)


def _find_shards(name: str, revision: str | None) -> tuple[Path, ...]:
    if single := _fetch(name, _SINGLE, revision):
        return (single,)
    index = _fetch(name, _INDEX, revision)
    if index is None:
        raise CheckpointError(
            f"{name} has no {_SINGLE}. If its weights are in another format, load the model "
            "yourself and give it to overspill.offload."
        )
    try:
        files = sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is damaged: {_first_line(error)} {_AGAIN}") from error
    shards = []
    for file in files:
        shard = _fetch(name, str(file), revision)
        if shard is None:
            raise CheckpointError(f"{name} lacks {file}, which its index names. {_AGAIN}")
        shards.append(shard)
    return tuple(shards)


def _check_whole(shard: Path) -> None:
    try:
        with safetensors.safe_open(shard, framework="pt"):
            return
    except OSError as error:
        raise CheckpointError(f"Cannot read {shard}: {error}. Check its permissions.") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{shard} {_diagnose(shard) or f'is damaged ({error}). {_AGAIN}'}"
        ) from error


def _diagnose(shard: Path) -> str | None:
    size = shard.stat().st_size
    with shard.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
        header = int.from_bytes(start, "little")
        if header > _LARGEST_HEADER:
            return None
        needed = 8 + header
        if size >= needed:
            try:
                entries = json.loads(file.read(header)).values()
                needed += max(entry["data_offsets"][1] for entry in entries if "dtype" in entry)
            except (ValueError, LookupError, TypeError, AttributeError):
                return None
    if size >= needed:
        return None
    return f"is truncated: it has {size:,} bytes and needs at least {needed:,}. {_AGAIN}"


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."
