"""This module finds a transformers checkpoint, checks that it is whole, and has it read."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import transformers

from overspill._base.errors import CheckpointError
from overspill._base.sizes import MIB
from overspill.torch.compat.loading import download

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_HEADER = 100 * MIB  # the format's own limit
_AGAIN = "Download or copy it again."
_DO_IT_YOURSELF = "load the model yourself and give it to overspill.offload."


class ModelCheckpoint:
    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        """Download the checkpoint if need be."""
        self.name = name = os.path.expanduser(name_or_folder)  # noqa: PTH111 - it may be a Hub name
        self._revision = revision
        if Path(name).is_file():
            raise CheckpointError(f"{name} is a file. Give the folder that holds config.json.")
        if self._fetch("config.json") is None:
            raise CheckpointError(
                f"{name} has no config.json. Give a folder written by save_pretrained, or the name "
                "of a transformers model on the Hugging Face Hub."
            )
        try:
            self.config: Any = transformers.AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
        except Exception as error:  # its validators raise classes of their own
            raise CheckpointError(
                f"Cannot use the config.json of {name}: {_first_line(error)} Check the file, or "
                + _DO_IT_YOURSELF
            ) from error
        self.shards = [self._whole_shard(file) for file in self._shard_names()]

    def model_class(self) -> Any:
        for architecture in self.config.architectures or ():
            if found := getattr(transformers, architecture, None):
                return found
        has_head = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return transformers.AutoModelForCausalLM if has_head else transformers.AutoModel

    def read(self, **options: Any) -> Any:
        """Call `from_pretrained`, but refuse weights that are missing or have the wrong shape."""
        options.update(use_safetensors=True, ignore_mismatched_sizes=True, output_loading_info=True)
        read = self.model_class().from_pretrained
        model, report = read(self.name, revision=self._revision, **options)
        if mismatched := sorted(report["mismatched_keys"]):
            name, found, wanted = mismatched[0]
            raise CheckpointError(
                f"In {self.name}, {name} has the shape {tuple(found)}, but config.json asks for "
                f"{tuple(wanted)}. Use the config.json that was saved with the weights."
            )
        if missing := sorted(report["missing_keys"]):
            raise CheckpointError(
                f"{self.name} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
                f"Download it again or, to start those at random, {_DO_IT_YOURSELF}"
            )
        return model

    def _fetch(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            return Path(found) if (found := download(self.name, file, self._revision)) else None
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{self.name} is not a folder, and could not be fetched from the Hugging Face Hub: "
                f"{_first_line(error)} Check the name, the network and your access to the model."
            ) from error

    def _shard_names(self) -> list[str]:
        if self._fetch(_SINGLE):
            return [_SINGLE]
        if (index := self._fetch(_INDEX)) is None:
            raise CheckpointError(
                f"{self.name} has no {_SINGLE}. If its weights are in another format, "
                + _DO_IT_YOURSELF
            )
        try:
            return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{index} is damaged: {_first_line(error)} {_AGAIN}") from error

    def _whole_shard(self, file: str) -> Path:
        if (path := self._fetch(file)) is None:
            raise CheckpointError(f"{self.name} lacks {file}, which its index names. {_AGAIN}")
        try:
            with safetensors.safe_open(path, framework="pt"):
                return path
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error}. Check its permissions.") from error
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} {_diagnose(path, error)}") from error


def _diagnose(shard: Path, error: Exception) -> str:
    """Say what is wrong with a file that safetensors has refused."""
    size = shard.stat().st_size
    with shard.open("rb") as file, suppress(ValueError, LookupError, TypeError, AttributeError):
        if (start := file.read(8)) == b"version ":
            return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
        if (header := int.from_bytes(start, "little")) <= _LARGEST_HEADER:
            needed = 8 + header
            if size >= needed:
                entries = json.loads(file.read(header)).values()
                needed += max(entry["data_offsets"][1] for entry in entries if "dtype" in entry)
            if size < needed:
                return f"is truncated: it has {size:,} bytes and needs {needed:,} or more. {_AGAIN}"
    return f"is damaged ({error}). {_AGAIN}"


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."
