"""Choosing tensors by name."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Sequence


def select(names: Collection[str], include: Sequence[str] = (), exclude: Sequence[str] = ()) -> set[str]:
    """Each pattern is a name or a glob, whose `*` also matches `/`. One that matches nothing is an error."""

    def matching(patterns: Sequence[str]) -> set[str]:
        found: set[str] = set()
        for pattern in patterns:
            matches = re.compile(fnmatch.translate(pattern)).match
            some = [pattern] if pattern in names else list(filter(matches, names))
            if not some:
                raise ValueError(f"no name matches {pattern!r}; a pattern must match all of a name")
            found.update(some)
        return found

    return (matching(include) if include else set(names)) - matching(exclude)
