"""All sources of settings, merged."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tfio.config import sources
from tfio.config.directory import default_directory
from tfio.config.layers import CODE, Layer, Origin, Setting
from tfio.config.settings import CacheSettings, FetchSettings, UrlSettings


class Config:
    """Settings given here, over those from `TFIO_*` variables and files as they are now.

        Config(cache={"disk_size": "500GiB"}, rule=[{"prefix": "s3://bucket/", "stat_max_age": "1h"}])

    The same tables may come as one mapping. Immutable; a pickled copy has the same settings wherever it is
    loaded, except that an unset cache directory is chosen anew for that host.
    """

    cache: CacheSettings
    fetch: FetchSettings
    rules: tuple[str, ...]
    """The rules' canonical prefixes."""
    layer: Layer
    """Each setting that is not a default, with its source."""
    _plain: UrlSettings
    _rules: list[tuple[int, dict[str, UrlSettings]]]
    """The settings by prefix, grouped by the prefix's length, longest first."""

    def __init__(self, settings: Mapping[str, Any] | None = None, /, **tables: Any) -> None:
        self._adopt(_given(settings, tables).over(sources.read_all(sources.project_file())))

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> Config:
        """The configuration that results if `TFIO_CONFIG` names this file."""
        return _from_layer(sources.read_all(sources.named_file(path)))

    def replace(self, settings: Mapping[str, Any] | None = None, /, **tables: Any) -> Config:
        """This configuration with some settings changed."""
        return _from_layer(_given(settings, tables).over(self.layer))

    def shared_among(self, processes: int) -> Config:
        """This configuration with its per-process budgets divided."""
        return self.replace(
            cache={"memory_size": self.cache.memory_size // processes},
            fetch={
                "connections": max(1, self.fetch.connections // processes),
                "readahead": self.fetch.readahead // processes,
            },
        )

    def for_url(self, url: str) -> UrlSettings:
        """Each setting comes from the longest prefix of the canonical URL whose rule has it."""
        if self._rules:
            url += "/"  # A folder's rule covers the folder itself.
            for length, rules in self._rules:
                if found := rules.get(url[:length]):
                    return found
        return self._plain

    def _adopt(self, layer: Layer) -> None:
        given = _values(layer.tables["cache"])
        cache = CacheSettings(**{"directory": given.get("directory") or default_directory(), **given})
        vars(self).update(
            layer=layer,
            rules=tuple(layer.rules),
            cache=cache,
            fetch=FetchSettings(**_values(layer.tables["fetch"])),
            _plain=UrlSettings(cache.block_size, cache.max_age, cache.stat_max_age),
            _rules=[],
        )
        for prefix in sorted(layer.rules, key=len):
            shorter = (rules.get(prefix[:length]) for length, rules in self._rules)
            settings = replace(next(filter(None, shorter), self._plain), **_values(layer.rules[prefix]))
            if not self._rules or self._rules[0][0] != len(prefix):
                self._rules.insert(0, (len(prefix), {}))
            self._rules[0][1][prefix] = settings

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Config cannot be changed; its replace() gives a changed copy")

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_layer, (self.layer,)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Config):
            return NotImplemented
        return (self.cache, self.fetch, self._rules) == (other.cache, other.fetch, other._rules)

    def __hash__(self) -> int:
        return hash((self.cache, self.fetch))

    def __repr__(self) -> str:
        # Rules may hold secrets. The address keeps two configurations apart for fsspec, which keys on repr.
        rules = f", {len(self.rules)} rules at {id(self):#x}" if self._rules else ""
        return f"<Config {self.cache}, {self.fetch}{rules}>"


ConfigLike = Config | Mapping[str, Any] | None


def _given(settings: Mapping[str, Any] | None, tables: Mapping[str, Any]) -> Layer:
    code = Origin(CODE)
    return code.layer(tables).over(code.layer({} if settings is None else settings))


def _values(settings: Mapping[str, Setting]) -> dict[str, Any]:
    return {name: setting.value for name, setting in settings.items()}


def _from_layer(layer: Layer) -> Config:
    config = Config.__new__(Config)
    config._adopt(layer)
    return config


@functools.cache
def default_config() -> Config:
    """The settings from the environment and files, read once per process."""
    return Config()


def as_config(config: ConfigLike) -> Config:
    if config is None:
        return default_config()
    return config if isinstance(config, Config) else default_config().replace(config)
