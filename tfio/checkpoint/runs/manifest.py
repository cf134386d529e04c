"""The names in a run's folder, and the manifest whose creation commits a step."""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfio.checkpoint.runs.documents import seal

MAX_STEP = (1 << 63) - 1
MANIFEST_SUFFIX = ".tfio.json"
RETENTION_NAME = "retention.tfio.json"
MARKER_NAME = ".tfio-attempt"
"""The first file of an attempt's folder, and the last to be deleted: it shows that tfio made the folder."""

_STEP = r"step-([0-9]{8}|[1-9][0-9]{8,18})"
STEP_NAME = re.compile(_STEP)
MANIFEST_NAME = re.compile(_STEP + re.escape(MANIFEST_SUFFIX))
ATTEMPT_NAME = re.compile(_STEP + r"\.[0-9a-f]{12}")


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def manifest_name(step: int) -> str:
    return step_name(step) + MANIFEST_SUFFIX


def new_attempt_name(step: int) -> str:
    return f"{step_name(step)}.{secrets.token_hex(6)}"  # Not `random`, which training scripts seed.


class StoredFile(NamedTuple):
    name: str
    """Relative, with `/` between its parts."""
    size: int
    crc32c: int | None = None


@dataclass(frozen=True)
class Manifest:
    """Holds no absolute path, so that a run can be moved."""

    step: int
    folder: str
    time: float
    metrics: dict[str, float]
    files: tuple[StoredFile, ...]
    """Relative to `folder`."""
    has_state: bool
    """True if `save` wrote the files, and False if another writer did."""

    def encode(self) -> bytes:
        metrics = {name: x if math.isfinite(x) else str(x) for name, x in self.metrics.items()}
        files = [file._asdict() for file in self.files]
        return seal("manifest", {**vars(self), "metrics": metrics, "files": files})

    @staticmethod
    def decode(content: Any, step: int) -> Manifest:
        """Whatever it returns is safe to delete by: every path stays inside a folder of this step."""
        if content["step"] != step:
            raise ValueError(f"its name says step {step}, but it holds step {content['step']}")
        folder = ATTEMPT_NAME.fullmatch(content["folder"])
        if not folder or int(folder[1]) != step:
            raise ValueError(f"it points to {content['folder']!r}, which is not a folder of step {step}")
        files = tuple(StoredFile(f["name"], int(f["size"]), f["crc32c"]) for f in content["files"])
        for file in files:
            if not stays_inside(file.name):
                raise ValueError(f"it points to {file.name!r}, which is outside its folder")
        if not isinstance(has_state := content["has_state"], bool):
            raise TypeError(f"has_state is {has_state!r}")
        metrics = {name: float(value) for name, value in content["metrics"].items()}
        return Manifest(step, folder[0], float(content["time"]), metrics, files, has_state)


def stays_inside(name: str) -> bool:
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def checked_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Takes numbers, and arrays or tensors of one element."""
    checked = {}
    for name, value in (metrics or {}).items():
        try:
            number = value.item() if hasattr(value, "item") else value
            if not isinstance(name, str) or isinstance(number, str | bytes):
                raise TypeError
            checked[name] = float(number)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"a metric is a name with one number, not {name!r} with {value!r:.80}") from None
    return checked
