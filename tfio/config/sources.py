"""Finds and reads the settings outside the program: variables and files."""

from __future__ import annotations

import logging
import os
import re
import stat
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_config_path

from tfio.config.layers import Layer, Origin, nearest
from tfio.config.settings import TABLES
from tfio.errors import ConfigError

log = logging.getLogger("tfio.config")

FILE_NAME = "tfio.toml"
PYPROJECT = "pyproject.toml"
VARIABLES = {f"TFIO_{table}_{name}".upper(): (table, name) for table in TABLES for name in TABLES[table]}
_OTHER_VARIABLES = ("TFIO_CONFIG", "TFIO_TRACE")
_LARGEST_FILE_BYTES = 1 << 20
_warned: set[Path] = set()


class SettingsFile(NamedTuple):
    path: Path
    named: bool
    """Whether the user pointed to it. One that was merely found is trusted less."""

    def read(self) -> Layer:
        origin = Origin(str(self.path), str(self.path.parent), trusted=self.named)
        document = _parse(self.path)
        if self.path.name == PYPROJECT or "tool" in document:
            if (table := _tool_table(document)) is None:
                raise origin.error("has no [tool.tfio] table")
            if self.path.name != PYPROJECT and len(document) > 1:
                raise origin.error("has settings both inside and outside [tool.tfio]")
            return origin.layer(table)
        return origin.layer(document)


def named_file(path: str | os.PathLike[str]) -> SettingsFile:
    return SettingsFile(Path(os.path.expanduser(path)).absolute(), named=True)


def user_file() -> SettingsFile:
    """It need not exist."""
    return SettingsFile(user_config_path("tfio") / FILE_NAME, named=True)


def project_file() -> SettingsFile | None:
    """The file that `TFIO_CONFIG` names, or else the nearest one in the working folder or above it."""
    if named := os.environ.get("TFIO_CONFIG", "").strip():
        return named_file(named)
    try:
        here = Path.cwd()
        owners = (os.geteuid(), 0, here.stat().st_uid)
    except OSError:
        return None
    for path in (folder / name for folder in (here, *here.parents) for name in (FILE_NAME, PYPROJECT)):
        if not os.path.isfile(path) or (path.name == PYPROJECT and not _mentions_tfio(path)):
            continue
        # Anyone can leave a file in /tmp or /scratch, above other people's working folders.
        shared = os.stat(path.parent).st_mode & (stat.S_IWOTH | stat.S_IWGRP)
        if not shared or os.lstat(path).st_uid in owners:
            return SettingsFile(path, named=path == user_file().path)
        if path not in _warned:
            _warned.add(path)
            log.warning("ignoring %s, which another user owns; to use it, set TFIO_CONFIG to it", path)
    return None


def files_in_use(project: SettingsFile | None) -> list[SettingsFile]:
    """The one that wins comes first."""
    user = user_file()
    return [*filter(None, [project]), *([user] if user != project and os.path.isfile(user.path) else [])]


def read_all(project: SettingsFile | None) -> Layer:
    layer = _read_variables()
    for file in files_in_use(project):
        layer = layer.over(file.read())
    return layer


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with each line ending in a line feed."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the settings: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    if len(text) > _LARGEST_FILE_BYTES:
        raise ConfigError(f"{path}: is larger than 1 MiB, the limit for a settings file")
    return text


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: is not valid TOML: {error}{_hint(text, str(error))}") from None


def _hint(text: str, complaint: str) -> str:
    """The likely cause, where the parser's complaint does not name it."""
    if place := re.search(r"line (\d+), column (\d+)", complaint):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii() and not character.isprintable():
            return f"; there is an invisible character there, U+{ord(character):04X}"
    if complaint.startswith(("Invalid value", "Expected newline")):
        return '; sizes, durations and paths go in straight quotes, as in block_size = "16MiB"'
    return ""


def _tool_table(document: dict[str, Any]) -> object:
    tool = document.get("tool")
    return tool.get("tfio") if isinstance(tool, dict) else None


def _mentions_tfio(pyproject: Path) -> bool:
    """A broken pyproject.toml is no concern of ours, unless it seems to hold our table."""
    try:
        return _tool_table(_parse(pyproject)) is not None
    except ConfigError:
        if not os.access(pyproject, os.R_OK):
            return False
        with open(pyproject, "rb") as file:
            return b"tool.tfio" in file.read(_LARGEST_FILE_BYTES)


def _read_variables() -> Layer:
    layer = Layer()
    for variable in [name for name in os.environ if name.startswith("TFIO_")]:
        value = os.environ[variable].strip()
        if not value or variable in _OTHER_VARIABLES or variable.startswith("TFIO_TEST_"):
            continue
        if variable in VARIABLES:
            table, name = VARIABLES[variable]
            layer = Origin(variable).layer({table: {name: value}}).over(layer)
        elif _meant_for_us(variable):
            suggestion = nearest(variable, [*VARIABLES, *_OTHER_VARIABLES])
            raise ConfigError(f"unknown variable {variable}; did you mean {suggestion}?")
    return layer


def _meant_for_us(variable: str) -> bool:
    """tensorflow-io uses the same prefix, as does Kubernetes for a service called tfio."""
    from difflib import get_close_matches

    rest = variable.removeprefix("TFIO_").lower()
    known = [*(f"{table}_{name}" for table, name in VARIABLES.values()), "config"]
    known += [name for _, name in VARIABLES.values()]
    return rest.startswith((*TABLES, "rule", "config")) or bool(get_close_matches(rest, known, cutoff=0.8))
