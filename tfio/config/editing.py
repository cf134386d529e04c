"""Writes settings files."""

from __future__ import annotations

import codecs
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from tfio.config import sources
from tfio.config.settings import FORMAT_VERSION, RULE_KEYS, TABLES, CacheSettings, FetchSettings
from tfio.errors import ConfigError

_EXAMPLES = {"directory": "/mnt/nvme", "disk_size": "500GiB"}


def template(*, storage_options: bool) -> str:
    """A file that changes nothing until a line is uncommented."""
    lines = [
        "# Settings for tfio. Each key is also a variable, TFIO_<TABLE>_<KEY>, which wins over this file.",
        '# Write sizes as "500GB" or "1.5 GiB", and durations as "90m", "7d" or "never".',
        f"version = {FORMAT_VERSION}",
    ]
    for table, defaults in (("cache", CacheSettings()), ("fetch", FetchSettings())):
        lines += ["", f"[{table}]"]
        for name, key in TABLES[table].items():
            value = _EXAMPLES.get(name) or key.spell(getattr(defaults, name))
            lines += [f"# {key.meaning}", f"# {name} = {tomlkit.item(value).as_string()}", ""]
        lines.pop()
    others = [name for name in RULE_KEYS if storage_options or name != "storage_options"]
    lines += [
        "",
        f"# A rule sets any of {', '.join(others)} for the URLs that start with its prefix.",
        "# [[rule]]",
        '# prefix = "s3://bucket/datasets/"',
        '# stat_max_age = "1h"',
    ]
    return "\n".join(lines) + "\n"


def create(path: Path, *, replace: bool = False) -> None:
    """Writes the template. The user's file is private, since it may come to hold credentials."""
    if path.name == sources.PYPROJECT:
        raise ConfigError(f"{path}: add a [tool.tfio] table to it by hand, or name another file")
    if os.path.lexists(path) and not replace:
        raise FileExistsError(f"{path} exists; --force replaces it")
    private = path == sources.user_file().path
    path.parent.mkdir(parents=True, exist_ok=True)
    _publish(path, template(storage_options=private).encode(), 0o600 if private else 0o666)


def update(path: Path, settings: Mapping[str, Mapping[str, Any]]) -> None:
    """Sets keys by table, and keeps the rest: comments, order, line endings. The file need not exist."""
    saved = path.read_bytes() if path.exists() else b""
    document = tomlkit.parse(sources.read_text(path) if saved else f"version = {FORMAT_VERSION}\n")
    root: Any = document["tool"]["tfio"] if "tool" in document else document
    for table, values in settings.items():
        spelt = {name: TABLES[table][name].spell(value) for name, value in values.items()}
        if table in root:
            root[table].update(spelt)
        elif spelt:
            root.update({table: spelt})
    text = tomlkit.dumps(document)
    if tomlkit.parse(text).unwrap() != document.unwrap():
        raise ConfigError(f"{path}: its layout cannot be edited safely; put the settings in by hand")
    text = text.replace("\n", "\r\n") if b"\r\n" in saved else text
    _publish(path, text.encode("utf-8-sig" if saved.startswith(codecs.BOM_UTF8) else "utf-8"), 0o666)


def _publish(path: Path, content: bytes, new_mode: int) -> None:
    """Replaces a file whole or not at all, through a link, and keeping its permissions."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    mode = 0o600 if path.exists() else new_mode
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
