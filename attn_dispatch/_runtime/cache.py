"""Bounded caches of choices. A change of plugins, devices or measured times empties them all."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from attn_dispatch._runtime import torch_private
from attn_dispatch._select import registry

T = TypeVar("T")

# Half of it holds a video schedule, which may have its own windows for 50 steps of 60 layers.
CAPACITY = 8192
_SHORTCUTS_PER_KEY = 4


class Cache(Generic[T]):
    """Drops what has gone unused, half a cache at a time, so that a hit costs one look-up."""

    def __init__(self) -> None:
        self.recent: dict[Hashable, T] = {}
        """A hot path may read this directly, and call `get` after a miss."""
        self._older: dict[Hashable, T] = {}
        registry.on_change.append(self.clear)

    def __len__(self) -> int:
        return len(self.recent) + len(self._older)

    def get(self, key: Hashable) -> T | None:
        found = self.recent.get(key)
        if found is None:
            with registry.lock:
                if (found := self._older.pop(key, None)) is not None:
                    self.put(key, found)
        return found

    def put(self, key: Hashable, value: T) -> None:
        with registry.lock:
            if key not in self.recent and len(self.recent) >= CAPACITY // 2:
                self._older = dict(self.recent)
                self.recent.clear()
            self.recent[key] = value

    def clear(self) -> None:
        self.recent.clear()
        self._older.clear()


class Shortcuts(Cache[tuple[tuple[Callable[..., bool], T], ...]]):
    """A rough key finds a few entries, and guards on the tensors tell which one fits."""

    def add(self, key: Hashable, tensors: Sequence[Tensor], entry: T) -> None:
        entries = ((torch_private.guard(tensors), entry), *(self.get(key) or ()))
        self.put(key, entries[:_SHORTCUTS_PER_KEY])
