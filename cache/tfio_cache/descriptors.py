"""One budget for the block files that open files keep open, since opening costs more than a small read."""

from __future__ import annotations

import resource
from collections import OrderedDict
from contextlib import suppress

from tfio_cache.blockfile import BlockFile

_MOST = 4096


class Descriptors:
    """Safe across threads and forks without a lock: each step is one atomic dictionary operation."""

    def __init__(self) -> None:
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit = _MOST if soft == resource.RLIM_INFINITY else min(soft // 4, _MOST)
        self._order: OrderedDict[tuple[int, int], dict[int, BlockFile]] = OrderedDict()

    def add(self, owner: dict[int, BlockFile], index: int, block: BlockFile) -> None:
        self._order[id(owner), index] = owner
        owner[index] = block
        while len(self._order) > self.limit:
            with suppress(KeyError):
                (_, oldest), its_owner = self._order.popitem(last=False)
                del its_owner[oldest]

    def discard(self, owner: dict[int, BlockFile], index: int) -> None:
        owner.pop(index, None)
        self._order.pop((id(owner), index), None)

    def close_deleted(self, names: set[str] | None = None) -> None:
        """An open block takes disk space even once evicted. Without `names`, asks the system which are."""
        for (_, index), owner in list(self._order.items()):
            block = owner.get(index)
            if block is not None and (block.deleted() if names is None else block.name in names):
                self.discard(owner, index)


DESCRIPTORS = Descriptors()
