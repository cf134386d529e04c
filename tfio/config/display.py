"""A configuration as it may be shown: each value with its source, and no secret."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tfio.config.resolved import Config
from tfio.config.settings import RULE_KEYS, TABLES
from tfio.fs.entry import redact

MASK = "****"
# Back ends name their secrets in too many ways to list, so it is the harmless options that are listed.
_HARMLESS = {
    "account_name",
    "addressing_style",
    "endpoint",
    "endpoint_url",
    "host",
    "port",
    "profile",
    "project",
    "region_name",
    "signature_version",
}


class Shown(NamedTuple):
    key: str
    value: Any
    """As TOML would hold it; None if unset."""
    source: str


def describe(config: Config) -> Iterator[Shown]:
    for table, keys in TABLES.items():
        for name, key in keys.items():
            value = getattr(getattr(config, table), name)
            given = config.layer.tables[table].get(name)
            yield Shown(
                f"{table}.{name}",
                None if value is None else key.spell(value),
                given.source if given else "default",
            )
    for prefix, settings in sorted(config.layer.rules.items()):
        for name, (value, source) in settings.items():
            for path, shown in (
                _masked(name, value) if isinstance(value, Mapping) else [(name, RULE_KEYS[name].spell(value))]
            ):
                yield Shown(f"rule[{redact(prefix)}].{path}", shown, source)


def _masked(path: str, options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _masked(f"{path}.{name}", value)
        elif isinstance(value, bool) or (name in _HARMLESS and isinstance(value, int)):
            yield f"{path}.{name}", value
        else:
            harmless = name in _HARMLESS and isinstance(value, str) and "@" not in value
            yield f"{path}.{name}", redact(value) if harmless else MASK
