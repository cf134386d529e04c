"""One budget for what all open files hold on to between reads."""

from __future__ import annotations

import resource
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from tfio_cache.blockfile import BlockFile

T = TypeVar("T")

_MOST_DESCRIPTORS = 4096


class Holdings(Generic[T]):
    """Each file keeps its items in its own dictionary, by block index; beyond `limit` the oldest go.

    Safe across threads and forks without a lock: each step is one atomic dictionary operation.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._order: OrderedDict[tuple[int, int], dict[int, T]] = OrderedDict()

    def add(self, owner: dict[int, T], index: int, item: T) -> None:
        self._order[id(owner), index] = owner
        owner[index] = item
        while len(self._order) > self.limit:
            with suppress(KeyError):
                (_, oldest), its_owner = self._order.popitem(last=False)
                del its_owner[oldest]

    def discard(self, owner: dict[int, T], index: int) -> None:
        owner.pop(index, None)
        self._order.pop((id(owner), index), None)

    def discard_all(self, owner: dict[int, T]) -> None:
        for index in list(owner):
            self.discard(owner, index)

    def discard_if(self, unwanted: Callable[[T], bool]) -> None:
        # Listing the items would allocate, and so let the collector close a file in the middle.
        for key in list(self._order):
            owner, index = self._order.get(key, {}), key[1]
            item = owner.get(index)
            if item is not None and unwanted(item):
                self.discard(owner, index)


def _descriptor_budget() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_DESCRIPTORS if soft == resource.RLIM_INFINITY else min(soft // 4, _MOST_DESCRIPTORS)


DESCRIPTORS: Holdings[BlockFile] = Holdings(_descriptor_budget())
"""Blocks kept open, as opening costs more than a small read. An evicted one takes disk until closed."""
