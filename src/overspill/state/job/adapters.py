"""What can stand in a state, apart from PyTorch's objects: how each gives and takes its values."""

from __future__ import annotations

import importlib.util
import random
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB
from overspill.arrays.space import Space
from overspill.state.job import spaces
from overspill.state.job.items import Item, dtype_in
from overspill.state.job.schema import PLAIN, RANDOM, Spec, require

CLASS = "(class)"
MOST_PAGED_TWICE = 32 * MIB
"""If more of what is paged must be loaded from copies, those are in temporary files."""

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Holder:
    """A plain value. Others divide theirs into parts, so that one at a time can be loaded."""

    kind = PLAIN
    adopts = False
    """Whether it keeps, and perhaps pages, the tensors that it loads."""
    is_doubtful = False
    """Whether `check` found differences that only its own loading code can judge."""

    def __init__(self, held: Any, key: str) -> None:
        self.held, self.key = held, key
        self.cast: set[int] = set()
        """The ids of the state's parameters that `check` found to have had another dtype."""

    def count(self) -> int:
        return 1

    def name(self, part: int) -> str:
        return self.key

    def values(self, part: int) -> Any:
        return self.held

    def targets(self, part: int) -> Any:
        """Its values, without any whose tensors must never be filled in."""
        return self.values(part)

    def require_complete(self, items: Collection[Item]) -> None:
        """Raise if it has data that is in none of the state's items."""

    def axes(self, name: str, tensor: Any) -> tuple[int, ...]:
        """The order in which to keep a tensor's axes, if not its own."""
        return ()

    def check(self, parts: Sequence[Any]) -> None:
        """Raise unless it can load these values, in which specs stand for items."""

    def is_fixed(self, part: int) -> bool:
        """Whether loading may write to the part's own tensors, so that no others will do."""
        return False

    def from_copies(self, part: int, names: Iterable[str]) -> set[str]:
        """The items that it must load from copies, to cast them or to use the old values."""
        return set()

    def in_files(self, copies: Sequence[Spec], own: Mapping[str, Item]) -> Sequence[Spec]:
        """Those of the copies that would take too much memory."""
        paged = [spec for spec in copies if spec.name in own and own[spec.name].is_paged]
        return paged if sum(spec.nbytes for spec in paged) > MOST_PAGED_TWICE else ()

    def adopt(self, part: int, values: Any) -> Any:
        """Take tensors that are yet to be filled in, and return the values that it then has."""
        self.load(part, values)
        return self.values(part)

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

    def from_copies(self, part: int, names: Iterable[str]) -> set[str]:
        return set() if self.adopts else set(names)

    def load(self, part: int, values: Any) -> None:
        self.held.load_state_dict(values)


class Arrays(Holder):
    kind = "space"
    held: Space

    def __init__(self, held: Space, key: str) -> None:
        super().__init__(held, key)
        self._own = set(held)
        self._referred_to = {name for name in held if spaces.is_referred_to(held, name)}

    def values(self, part: int) -> Any:
        self.held._require_open()
        return {name: self.held[name] for name in self.held}

    def require_complete(self, items: Collection[Item]) -> None:
        spaces.require_names(self.held, items)

    def check(self, parts: Sequence[Any]) -> None:
        for name in sorted(self._own - parts[0].keys()):
            raise self.refuse(f"the array {name!r} is only in this one")
        for name in sorted(self._referred_to):
            array, kept = self.held[name], parts[0][name]
            if (array.dtype, array.shape) != (dtype_in(kept), kept.shape):
                here = f"{array.dtype} {array.shape}"
                raise self.refuse(f"the array {name!r} is {here}, and was {kept.describe()}")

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
                gpus = [each.numpy().tobytes() for each in torch.cuda.get_rng_state_all()]
                states |= {"cuda": gpus[self.held], "gpus": gpus}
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
        if "torch" in values and ("torch" in sys.modules or importlib.util.find_spec("torch")):
            import torch

            torch.set_rng_state(torch.ByteTensor(list(values["torch"])))
            if "cuda" in values and torch.cuda.is_available():
                torch.cuda.init()  # else an earlier `manual_seed` would be applied after this
                gpu = torch.cuda.current_device() if self.held is None else self.held
                states = dict(enumerate(values.get("gpus", [])[: torch.cuda.device_count()]))
                for ordinal, state in (states | {gpu: values["cuda"]}).items():
                    torch.cuda.set_rng_state(torch.ByteTensor(list(state)), ordinal)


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
