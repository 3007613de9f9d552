"""The packed form in NumPy, one value at a time and not by words."""

import numpy as np

from overspill.torch.packing.form import COLUMNS


def _plane_bits(form):
    return [*range(8, form.shift + 3), 15]


def _by_row(halves, form):
    """A tile's heads and tails, each as [row, column, half of the word]."""
    if not form.has_tail:
        return halves.reshape(16, COLUMNS, 2), None
    values = halves.reshape(16, 2, COLUMNS, 2).transpose(0, 2, 1, 3)
    return values[..., 1], values[..., 0]


def _base_for(exponents, form):
    mean = exponents.sum() // max(1, np.count_nonzero(exponents))
    bases = sorted(int(np.clip(mean - below, 0, 2 ** (15 - form.shift) - 8)) for below in (3, 4, 5))
    return max(bases, key=lambda base: np.isin(exponents, range(base, base + 8)).sum())


def pack(raw, form):
    count = len(raw) // form.raw_tile_bytes
    tiles, headers, patches = [], [], []
    for tile in raw[: count * form.raw_tile_bytes].reshape(count, form.raw_tile_bytes):
        halves = tile.view("<u2").astype(np.int64)
        places = np.arange(form.has_tail, len(halves), 1 + form.has_tail)
        exponents = halves[places] % 2**15 >> form.shift
        base = _base_for(exponents, form)
        headers.append(len(patches) * 256 + base)
        outside = places[(exponents < base) | (exponents >= base + 8)]
        patches += [(place % 256, place // 256, halves[place] // 256) for place in outside]

        heads, tails = _by_row(halves, form)
        lowered = heads // 2**15 * 2**15 + (heads - (base << form.shift)) % 2**15
        rows = [lowered[0::2] % 256 + lowered[1::2] % 256 * 256]
        weights = 2 ** np.arange(16).reshape(16, 1, 1)
        rows += [
            ((lowered >> bit & 1) * weights).sum(0, keepdims=True) for bit in _plane_bits(form)
        ]
        tiles.append(np.concatenate(rows + [tails] * form.has_tail).astype("<u2").tobytes())
    parts = (
        *tiles,
        np.array([*headers, len(patches) * 256], "<i8").tobytes(),
        raw[count * form.raw_tile_bytes :].tobytes(),
        np.array(patches, np.uint8).tobytes(),
    )
    return np.frombuffer(b"".join(parts), np.uint8)
