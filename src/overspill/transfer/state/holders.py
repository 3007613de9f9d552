"""What can stand in a state, apart from PyTorch's objects: how each gives and takes its values."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from overspill._errors import ArgumentError
from overspill.arrays.space import Space
from overspill.transfer.state.items import dtype_in
from overspill.transfer.state.outline import PLAIN, RANDOM, Spec, require

CLASS = "(class)"

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Holder:
    """A plain value. Others divide theirs into parts, so that one at a time can be loaded."""

    kind = PLAIN
    adopts = False
    """Whether it keeps, and perhaps pages, the tensors that it loads."""

    def __init__(self, held: Any, key: str) -> None:
        self.held, self.key = held, key

    def count(self) -> int:
        return 1

    def name(self, part: int) -> str:
        return self.key

    def values(self, part: int) -> Any:
        return self.held

    def axes(self, name: str, tensor: Any) -> tuple[int, ...]:
        """The order in which to keep a tensor's axes, if not its own."""
        return ()

    def check(self, parts: Sequence[Any]) -> None:
        """Raise unless it can load these values, in which specs stand for items."""

    def is_fixed(self, part: int) -> bool:
        """Whether loading may write to the part's own tensors, so that no others will do."""
        return False

    def extend(self, count: int) -> None:
        """Come to have so many parts."""

    def make(self, spec: Spec) -> Any:
        """An item's tensor or array, if it should not be an ordinary one."""

    def load(self, part: int, values: Any) -> None:
        self.held = values

    def refuse(self, difference: str) -> ArgumentError:
        return ArgumentError(
            f"The {self.kind} {self.key!r} is not like the one that was kept: {difference}. Make "
            "it as that one was made."
        )


class Stateful(Holder):
    """Such as a scheduler or a gradient scaler."""

    kind = "object"

    def values(self, part: int) -> Any:
        return self.held.state_dict()

    def is_fixed(self, part: int) -> bool:
        return not self.adopts

    def load(self, part: int, values: Any) -> None:
        self.held.load_state_dict(values)


class Arrays(Holder):
    kind = "space"
    held: Space

    def __init__(self, held: Space, key: str) -> None:
        super().__init__(held, key)
        self._own = set(held)

    def values(self, part: int) -> Any:
        self.held._require_open()
        return {name: self.held[name] for name in self.held}

    def is_fixed(self, part: int) -> bool:
        return True

    def make(self, spec: Spec) -> Any:
        name = spec.name.removeprefix(f"{self.key}." if self.key else "")
        array = self.held.array(spec.shape, dtype_in(spec), page_size=spec.page_size or None)
        self.held._rename(array, name)
        return array

    def load(self, part: int, values: Any) -> None:
        for name in set(self.held) - self._own - values.keys():  # it went while it was moving
            del self.held[name]
        for name, array in values.items():
            if name not in self.held or self.held[name] is not array:  # it is under two names
                self.held._rename(array, name)


class Generator(Holder):
    kind = "generator"

    def values(self, part: int) -> Any:
        held = self.held
        if isinstance(held, random.Random):
            return {CLASS: "random.Random", "state": held.getstate()}
        if isinstance(held, np.random.Generator):
            kind, state = "numpy.random.Generator", dict(held.bit_generator.state)
        elif isinstance(held, np.random.RandomState):
            kind, state = "numpy.random.RandomState", dict(held.get_state(legacy=False))
        else:
            return {CLASS: f"torch.Generator({held.device.type})", "state": held.get_state()}
        return {CLASS: f"{kind}({state['bit_generator']})", "state": _packed(state)}

    def check(self, parts: Sequence[Any]) -> None:
        if (ours := self.values(0)[CLASS]) != (theirs := parts[0][CLASS]):
            raise self.refuse(f"it is {ours}, and was {theirs}")

    def load(self, part: int, values: Any) -> None:
        state = _unpacked(values["state"])
        if isinstance(self.held, np.random.Generator):
            self.held.bit_generator.state = state
        elif isinstance(self.held, random.Random):
            self.held.setstate(state)
        else:
            self.held.set_state(state)


class Random(Holder):
    """The process's own generators. It holds the job's GPU, if PyTorch has started on one."""

    kind = RANDOM

    def values(self, part: int) -> Any:
        states = {"python": random.getstate(), "numpy": _packed(np.random.get_state(legacy=False))}
        if torch := sys.modules.get("torch"):
            states["torch"] = torch.get_rng_state().numpy().tobytes()
            if self.held is not None:
                states["cuda"] = torch.cuda.get_rng_state(self.held).numpy().tobytes()
        return states

    def check(self, parts: Sequence[Any]) -> None:
        require({"python", "numpy"} <= parts[0].keys(), "the random state")
        if (kind := parts[0]["numpy"]["bit_generator"]) not in (*_BIT_GENERATORS, _bit_generator()):
            raise ArgumentError(
                f"NumPy's random state was kept from a {kind!r:.80}. Give "
                "numpy.random.set_bit_generator one of those first."
            )

    def load(self, part: int, values: Any) -> None:
        random.setstate(values["python"])
        if (kind := values["numpy"]["bit_generator"]) != _bit_generator():
            np.random.set_bit_generator(getattr(np.random, kind)())  # type: ignore[attr-defined]
        np.random.set_state(_unpacked(values["numpy"]))
        if (torch := sys.modules.get("torch")) and "torch" in values:
            torch.set_rng_state(torch.ByteTensor(list(values["torch"])))
            if "cuda" in values and torch.cuda.is_available():
                torch.cuda.init()  # else an earlier `manual_seed` would be applied after this
                gpu = torch.cuda.current_device() if self.held is None else self.held
                torch.cuda.set_rng_state(torch.ByteTensor(list(values["cuda"])), gpu)


def _bit_generator() -> str:
    return str(np.random.get_state(legacy=False)["bit_generator"])


def _packed(state: Any) -> Any:
    """A state of NumPy's, with a dtype and bytes in place of each array, which would be an item."""
    if isinstance(state, dict):
        return {name: _packed(each) for name, each in state.items()}
    return (state.dtype.name, state.tobytes()) if isinstance(state, np.ndarray) else state


def _unpacked(state: Any) -> Any:
    match state:
        case dict():
            return {name: _unpacked(each) for name, each in state.items()}
        case (str(dtype), bytes(data)):
            return np.frombuffer(data, dtype).copy()
    return state


def holder_of(value: Any, key: str) -> Holder:
    if isinstance(value, Space):
        return Arrays(value, key)
    is_generator = isinstance(value, random.Random | np.random.Generator | np.random.RandomState)
    if is_generator and not isinstance(value, random.SystemRandom):  # which has no state
        return Generator(value, key)
    is_stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return Stateful(value, key) if is_stateful else Holder(value, key)
