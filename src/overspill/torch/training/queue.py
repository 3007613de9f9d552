"""A queue that keeps nothing alive."""

import weakref
from collections import OrderedDict
from typing import Generic, TypeVar

Item = TypeVar("Item")


class WeakQueue(Generic[Item]):
    """It is never iterated, since an item may die at any moment."""

    def __init__(self) -> None:
        self._items: OrderedDict[int, weakref.ref[Item]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: Item, *, as_oldest: bool = False) -> None:
        items, key = self._items, id(item)
        items[key] = weakref.ref(item, lambda _: items.pop(key, None))
        items.move_to_end(key, last=not as_oldest)

    def discard(self, item: Item) -> None:
        self._items.pop(id(item), None)

    def pop(self, *, newest: bool = False) -> Item | None:
        try:
            while (item := self._items.popitem(newest)[1]()) is None:
                pass
        except KeyError:
            return None
        return item
