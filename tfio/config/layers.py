"""Checks what one source of settings says, and turns it into plain values."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfio.config import units
from tfio.config.settings import FORMAT_VERSION, RULE_KEYS, TABLES, Key
from tfio.errors import ConfigError
from tfio.fs.entry import redact
from tfio.fs.urls import normalize

CODE = "code"
_DOTTED = [f"{table}.{name}" for table, keys in TABLES.items() for name in keys]
_SURELY_BYTES = 1024


class Setting(NamedTuple):
    value: Any
    source: str
    """A file's path, a variable's name, "code" or "default"."""


@dataclass
class Layer:
    tables: dict[str, dict[str, Setting]] = field(default_factory=lambda: {table: {} for table in TABLES})
    rules: dict[str, dict[str, Setting]] = field(default_factory=dict, repr=False)
    """By canonical prefix."""

    def over(self, lower: Layer) -> Layer:
        """Both layers together; where both set a key, this one wins."""
        return Layer(_merged(lower.tables, self.tables), _merged(lower.rules, self.rules))


def _merged(*groups: dict[str, dict[str, Setting]]) -> dict[str, dict[str, Setting]]:
    merged: dict[str, dict[str, Setting]] = {}
    for group in groups:
        for name, settings in group.items():
            merged.setdefault(name, {}).update(settings)
    return merged


@dataclass(frozen=True)
class Origin:
    """Where settings come from. Its methods raise `ConfigError` naming that place."""

    source: str
    folder: str = ""
    """What relative paths start from; by default, the working folder."""
    trusted: bool = True
    """False for a file that was merely found."""

    def error(self, problem: str) -> ConfigError:
        return ConfigError(problem if self.source == CODE else f"{self.source}: {problem}")

    def layer(self, document: object) -> Layer:
        """A value of None means unset, as Hydra's `null` does."""
        layer = Layer()
        tables = self._table("the configuration", document)
        self._check_version(tables.pop("version", FORMAT_VERSION))
        for table, content in tables.items():
            if table == "rule":
                self._add_rules(layer, content)
            elif table not in TABLES:
                raise self._unknown(table, [*TABLES, "rule", "version", *_DOTTED])
            else:
                for name, value in self._table(table, content).items():
                    if name not in TABLES[table]:
                        raise self._unknown(f"{table}.{name}", _DOTTED)
                    layer.tables[table][name] = self._setting(f"{table}.{name}", TABLES[table][name], value)
        return layer

    def _check_version(self, version: object) -> None:
        if str(version) != str(FORMAT_VERSION):
            raise self.error(
                f"version is {version!r}, but this tfio reads settings of version {FORMAT_VERSION}"
            )

    def _table(self, name: str, content: object) -> dict[str, Any]:
        if not isinstance(content, Mapping):
            raise self.error(f"{name} must be a table (a mapping), not {type(content).__name__}")
        return {str(key): value for key, value in content.items() if value is not None}

    def _unknown(self, name: str, valid: Iterable[str]) -> ConfigError:
        return self.error(f"unknown key {name!r}; did you mean {nearest(name, valid)!r}?")

    def _setting(self, name: str, key: Key, value: object) -> Setting:
        try:
            parsed = key.parse(value)
            if key.spell is units.spell_size and self.source != CODE:
                _check_unit(value, parsed)
            return Setting(self._absolute(parsed) if name == "cache.directory" else parsed, self.source)
        except ValueError as error:
            shown = f" = {redact(repr(value))[:80]}" if isinstance(value, str | int | float) else ""
            raise self.error(f"{name}{'' if key.spell is dict else shown}: {error}") from None

    def _absolute(self, path: str) -> str:
        if not path.isprintable():
            raise ValueError("holds a control character; in TOML, a backslash starts an escape")
        # Variables are not expanded: a found file could copy a secret into a folder's name.
        if variable := re.search(r"\$\{?\w+\}?", path):
            raise ValueError(f"{variable[0]} is not expanded here; write the path out, or start it with ~")
        path = os.path.expanduser(path)
        return path if os.path.isabs(path) else os.path.join(self.folder or os.getcwd(), path)

    def _add_rules(self, layer: Layer, rules: object) -> None:
        if not isinstance(rules, Sequence) or isinstance(rules, str):
            raise self.error("rule must be a list of tables; in TOML, start each with [[rule]]")
        for number, rule in enumerate(rules, 1):
            content = self._table(f"rule {number}", rule)
            for name in content:
                if name != "prefix" and name not in RULE_KEYS:
                    suggestion = nearest(name, ["prefix", *RULE_KEYS])
                    raise self.error(f"rule {number}: unknown key {name!r}; did you mean {suggestion!r}?")
            if "storage_options" in content and not self.trusted:
                raise self.error(
                    f"rule {number}: storage_options could redirect your credentials, so a file that was "
                    "merely found may not set it; name the file with --config or TFIO_CONFIG, or move the "
                    "rule to your user file"
                )
            try:
                prefix = self._prefix(content.pop("prefix", None))
            except ValueError as error:
                raise self.error(f"rule {number}: prefix: {error}") from None
            settings = layer.rules.setdefault(prefix, {})
            for name, value in content.items():
                if name in settings:
                    raise self.error(f"rule {number}: an earlier rule sets {name} for {redact(prefix)} too")
                settings[name] = self._setting(f"rule {number}: {name}", RULE_KEYS[name], value)

    def _prefix(self, value: object) -> str:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not (text := text.strip()):
            raise ValueError('expected the start of a URL or path, such as "s3://bucket/datasets/"')
        if "*" in text:
            raise ValueError("wildcards do not work here; give the start of the URLs, without *")
        protocol, prefix = normalize(text if "://" in text else self._absolute(text))
        rest = prefix.partition("://")[2]
        # A bucket or host is matched whole: options for example.com must not go to example.com.evil.
        whole = text.endswith("/") if protocol == "file" else bool(rest) and "/" not in rest
        return prefix.removesuffix("/") + "/" if whole else prefix


def _check_unit(typed: object, size_bytes: int) -> None:
    """`disk_size = 500` would empty the cache, and surely means something else."""
    if 0 < size_bytes < _SURELY_BYTES and str(typed).strip()[-1].isdigit():
        raise ValueError(f'needs a unit, as in "{size_bytes}MiB" or "{size_bytes}B"')


def nearest(name: str, valid: Iterable[str]) -> str:
    """The valid spelling most like `name`. A known key in the wrong table is matched by its last part."""
    from difflib import SequenceMatcher

    def likeness(candidate: str) -> float:
        pairs = ((name, candidate), (name.rpartition(".")[2], candidate.rpartition(".")[2]))
        return sum(SequenceMatcher(None, a.lower()[:100], b.lower()).ratio() for a, b in pairs)

    return max(valid, key=likeness)
