"""This module reads element types: NumPy's, and the narrow floats of ml_dtypes."""

from typing import Any

import ml_dtypes  # noqa: F401 - It registers their names with NumPy.
import numpy as np

from overspill._base.errors import ArgumentError

DType = np.dtype[Any]

_DLPACK_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_DLPACK_NAMES = {"bfloat16": 4} | {f"float8_{name}": code for code, name in enumerate(_FLOAT8, 7)}
_EXAMPLES = 'Give one such as "float32", "bfloat16", numpy.int64 or torch.float16.'


def dtype_of(given: Any) -> DType:
    named = str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given
    try:
        dtype: DType = np.dtype(object if named is None else named)
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentError(f"{given!r} is not a dtype. {_EXAMPLES}") from None
    if dtype.hasobject or not dtype.itemsize or not dtype.isnative or dtype.subdtype:
        raise ArgumentError(f"A kernel cannot read elements of the dtype {given!r}. {_EXAMPLES}")
    return dtype


def dlpack_code(dtype: DType) -> int | None:
    if dtype.name in _DLPACK_NAMES:
        return _DLPACK_NAMES[dtype.name]
    is_plain = dtype.type.__module__ == "numpy" and dtype.char not in "gG"
    return _DLPACK_KINDS.get(dtype.kind) if is_plain else None
