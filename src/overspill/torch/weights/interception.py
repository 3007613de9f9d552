"""This module turns on all that sees weights being read, for as long as any weight spills."""

import functools
from contextlib import ExitStack

from overspill.torch.patches import Patch, on_each_import
from overspill.torch.weights import operators
from overspill.torch.weights.schema_overrides import schema_overrides
from overspill.torch.weights.triton_launches import TritonLaunches

_launches = TritonLaunches()


def _wrap_launches(undo: ExitStack) -> None:
    undo.callback(_launches.unwrap)
    _launches.wrap_new()
    on_each_import(_launches.wrap_new, undo)  # a kernel's first launch may come before any pass


_LAUNCHES = Patch(_wrap_launches)


@functools.cache
def interception(device_type: str) -> Patch:
    def apply(undo: ExitStack) -> None:
        undo.enter_context(operators.gemm_overrides(device_type))
        undo.enter_context(_LAUNCHES)
        undo.callback(schema_overrides(device_type).remove_all)
        schema_overrides(device_type).register_all()

    return Patch(apply)


def between_passes(device_type: str, may_miss_reads: bool) -> None:
    """Follow what the program has imported and called since the last pass."""
    if interception(device_type).is_applied:
        _launches.wrap_new()
        schema_overrides(device_type).between_passes(may_miss_reads)
