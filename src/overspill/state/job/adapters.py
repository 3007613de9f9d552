"""A state adapter gets and sets the state of one kind of object. These ones need no PyTorch."""

import contextlib
import gc
import importlib.util
import random
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB
from overspill.arrays.array import Array
from overspill.arrays.layout import Layout
from overspill.arrays.pager import ArrayMemory
from overspill.memory.hashing import PAGE
from overspill.state.job.items import ArrayItem, Items, NumpyItem, StateItem, decode_dtype
from overspill.state.job.pages import DeviceIO
from overspill.state.job.schema import PLAIN, RANDOM, ItemSpec, expect

CLASS = "(class)"
MAX_PAGED_COPY_BYTES = 32 * MIB  # Beyond this, copies of paged tensors go to temporary files.

_UNNAMED = "an array of the shape"  # `Space.array` starts an unnamed array's label with this.
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class StateAdapter:
    """This is the adapter of a plain value, and gives the other adapters their defaults.

    An object's state has one or more parts, so that they can be loaded one at a time.
    """

    kind = PLAIN
    keeps_tensors = False  # If true, the object keeps, and perhaps pages, what it loads.
    loads_in_place = False  # If true, part 0 is loaded into its own tensors, which must stay.
    may_reject = False  # If true, `check` found differences that only its loading code can judge.

    def __init__(self, value: Any, key: str) -> None:
        self.value, self.key = value, key
        self.cast: set[int] = set()  # These are the ids of parameters saved in another dtype.

    def part_names(self) -> list[str]:
        return [self.key]

    def state(self, part: int) -> Any:
        return self.value

    def targets(self, part: int) -> Any:
        """Return the part's state without any tensors that must never be filled in."""
        return self.state(part)

    def axes(self, name: str, tensor: Any) -> tuple[int, ...]:
        """Return the order in which to save a tensor's axes, if that is not its own."""
        return ()

    def check(self, parts: Sequence[Any]) -> None:
        """Raise unless the object can load this state, in which specs stand for the items."""

    def needs_copies(self, part: int, names: Iterable[str]) -> set[str]:
        """Return the items to load from copies, to cast them or to let code see the old values."""
        return set()

    def file_backed(self, copies: list[ItemSpec], own: Items) -> list[ItemSpec]:
        """Return the copies that would take too much memory, and so go to temporary files."""
        paged = [spec for spec in copies if spec.name in own and own[spec.name].is_paged()]
        return paged if sum(spec.nbytes for spec in paged) > MAX_PAGED_COPY_BYTES else []

    def grow(self, parts: int) -> None:
        """Add parts until there are so many, if the object can."""

    def allocate(self, spec: ItemSpec) -> Any:
        """Return a tensor or array for the item, or None if an ordinary one will do."""

    def take_over(self, part: int, state: Any) -> Any:
        """Take over tensors that are yet to be filled in, and return the state that results."""
        self.load(part, state)
        return self.state(part)

    def load(self, part: int, state: Any) -> None:
        self.value = state

    def mismatch(self, difference: str) -> ArgumentError:
        return ArgumentError(
            f"The {self.kind} {self.key!r} is not like the one that was saved: {difference}. Make "
            "it as that one was made."
        )


class ObjectAdapter(StateAdapter):
    """This adapts anything with `state_dict` and `load_state_dict`, such as a scheduler."""

    kind = "object"
    loads_in_place = True

    def state(self, part: int) -> Any:
        return self.value.state_dict()

    def needs_copies(self, part: int, names: Iterable[str]) -> set[str]:
        return set(names)

    def load(self, part: int, state: Any) -> None:
        self.value.load_state_dict(state)


class SpaceAdapter(StateAdapter):
    """This adapts an `overspill.Space`, whose state is its named arrays."""

    kind = "space"
    loads_in_place = True

    def __init__(self, space: Any, key: str) -> None:
        super().__init__(space, key)
        self._names = set(space)
        self._referenced = {name for name in space if _is_referenced(space, name)}

    def state(self, part: int) -> Any:
        self.value._require_open()
        return {name: self.value[name] for name in self.value}

    def check(self, parts: Sequence[Any]) -> None:
        for name in sorted(self._names - parts[0].keys()):
            raise self.mismatch(f"the array {name!r} is only in this one")
        for name in sorted(self._referenced):
            array, saved = self.value[name], parts[0][name]
            if (array.dtype, array.shape) != (decode_dtype(saved), saved.shape):
                here = f"{array.dtype} {array.shape}"
                raise self.mismatch(f"the array {name!r} is {here}, and was {saved.describe()}")

    def allocate(self, spec: ItemSpec) -> Any:
        array = self.value.array(spec.shape, decode_dtype(spec), page_size=spec.page_size or None)
        self.value._rename(array, spec.name.removeprefix(self.key and f"{self.key}."))
        return array

    def load(self, part: int, state: Any) -> None:
        for name in set(self.value) - self._names - state.keys():
            del self.value[name]  # The source deleted it during the migration.
        for name, array in state.items():
            if name not in self.value or self.value[name] is not array:  # It has two names.
                self.value._rename(array, name)

    def require_no_loss(self, items: Collection[StateItem]) -> None:
        """Raise if the space has an array with data that is not among the state's items."""
        if self._unsaved_array(items):
            gc.collect()  # The program may have dropped it.
            if label := self._unsaved_array(items):
                raise ArgumentError(
                    f"The space has {label} with data but no name, which would be lost. Make it "
                    "with name=, or give it a key of its own in the state. If it is scratch, drop "
                    "it first or make it in another space."
                )

    def _unsaved_array(self, items: Collection[StateItem]) -> str | None:
        """Return the label of such an array. One of zeros holds nothing that a new one lacks."""
        with (pager := self.value._pager):
            unnamed = [each for each in pager.residency.regions if each.label.startswith(_UNNAMED)]
            starts = [item.footprint().start for item in items] if unnamed else []
            for region in unnamed:
                address, size = region.buffer.address, region.buffer.size
                if any(address <= start < address + size for start in starts):
                    continue
                layout = Layout.packed((size,), np.dtype("uint8"))
                array = ArrayItem(Array(ArrayMemory(pager.device, address), layout), "array")
                zeros = NumpyItem(np.zeros(PAGE, np.uint8), "zeros")
                with contextlib.closing(DeviceIO()) as io:
                    digests = io.scan({"array": array, "zeros": zeros})
                if (digests["array"] != digests["zeros"]).any():
                    return str(region.label)
        return None


class GeneratorAdapter(StateAdapter):
    """This adapts a random number generator of Python, NumPy or PyTorch."""

    kind = "generator"

    def state(self, part: int) -> Any:
        rng = self.value
        if isinstance(rng, random.Random):
            return {CLASS: "random.Random", "state": rng.getstate()}
        if isinstance(rng, np.random.Generator):
            kind, state = "numpy.random.Generator", dict(rng.bit_generator.state)
        elif isinstance(rng, np.random.RandomState):
            kind, state = "numpy.random.RandomState", dict(rng.get_state(legacy=False))
        else:
            return {CLASS: f"torch.Generator({rng.device.type})", "state": rng.get_state()}
        return {CLASS: f"{kind}({state['bit_generator']})", "state": _arrays_to_bytes(state)}

    def check(self, parts: Sequence[Any]) -> None:
        if (ours := self.state(0)[CLASS]) != (saved := parts[0][CLASS]):
            raise self.mismatch(f"it is {ours}, and was {saved}")

    def load(self, part: int, state: Any) -> None:
        state = _bytes_to_arrays(state["state"])
        if isinstance(self.value, np.random.Generator):
            self.value.bit_generator.state = state
        elif isinstance(self.value, random.Random):
            self.value.setstate(state)
        else:
            self.value.set_state(state)


class GlobalRngAdapter(StateAdapter):
    """This adapts the process's own generators. Its value is the job's GPU, once CUDA is in use."""

    kind = RANDOM

    def state(self, part: int) -> Any:
        state = {"python": random.getstate(), "numpy": _arrays_to_bytes(_numpy_state())}
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state().numpy().tobytes()
            if self.value is not None:
                gpus = [each.numpy().tobytes() for each in torch.cuda.get_rng_state_all()]
                state |= {"cuda": gpus[self.value], "gpus": gpus}
        return state

    def check(self, parts: Sequence[Any]) -> None:
        expect({"python", "numpy"} <= parts[0].keys(), "the random state")
        kind = parts[0]["numpy"]["bit_generator"]
        if kind not in (*_BIT_GENERATORS, _numpy_state()["bit_generator"]):
            raise ArgumentError(
                f"NumPy's random state was saved from a {kind!r:.80}. Give "
                "numpy.random.set_bit_generator one of those first."
            )

    def load(self, part: int, state: Any) -> None:
        random.setstate(state["python"])
        if (kind := state["numpy"]["bit_generator"]) != _numpy_state()["bit_generator"]:
            np.random.set_bit_generator(getattr(np.random, kind)())  # type: ignore[attr-defined]
        np.random.set_state(_bytes_to_arrays(state["numpy"]))
        if "torch" in state and ("torch" in sys.modules or importlib.util.find_spec("torch")):
            import torch

            torch.set_rng_state(torch.ByteTensor(list(state["torch"])))
            if "cuda" in state and torch.cuda.is_available():
                torch.cuda.init()  # Otherwise an earlier `manual_seed` would be applied after this.
                gpu = torch.cuda.current_device() if self.value is None else self.value
                gpus = dict(enumerate(state.get("gpus", [])[: torch.cuda.device_count()]))
                for ordinal, saved in (gpus | {gpu: state["cuda"]}).items():
                    torch.cuda.set_rng_state(torch.ByteTensor(list(saved)), ordinal)


def is_space(value: object) -> bool:
    """Recognise a `Space` by its members, because that class is in a layer above this one."""
    return hasattr(type(value), "_rename") and hasattr(value, "_pager")


def _is_referenced(space: Any, name: str) -> bool:
    """Return whether the program has the array or a view of it, and would miss its replacement."""
    expected = 2  # The owner has one reference, and the argument of `getrefcount` is another.
    return max(sys.getrefcount(space[name]), sys.getrefcount(space[name]._memory)) > expected


def _numpy_state() -> Any:
    return np.random.get_state(legacy=False)


def _arrays_to_bytes(state: Any) -> Any:
    """Replace each array in a NumPy random state by its dtype and bytes, so that it is no item."""
    if isinstance(state, dict):
        return {name: _arrays_to_bytes(each) for name, each in state.items()}
    return (state.dtype.name, state.tobytes()) if isinstance(state, np.ndarray) else state


def _bytes_to_arrays(state: Any) -> Any:
    match state:
        case dict():
            return {name: _bytes_to_arrays(each) for name, each in state.items()}
        case (str(dtype), bytes(data)):
            return np.frombuffer(data, dtype).copy()
    return state
