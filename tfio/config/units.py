"""Values as people type them, and back. Each parser raises `ValueError` saying what it expected."""

from __future__ import annotations

import math
import numbers
import re
from datetime import timedelta

_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e\+?\d{1,2})?"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(i?)(b?)|b|bytes?)?")
_SPAN = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_PREFIXES = "kmgtp"
_LARGEST_BYTES = 1 << 62  # Sizes are stored in SQLite's integers.
_LONGEST_TEXT = 64
_SECONDS = {
    spelling: seconds
    for spellings, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 7 * 86400,
    }.items()
    for spelling in spellings.split()
}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _text(value: object) -> str:
    """A string or number in one spelling; empty for anything else."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return ""
    text = str(value).strip().lower()
    return text if len(text) <= _LONGEST_TEXT else ""


def parse_size(value: object) -> int:
    """Bytes. `GB` is decimal; `GiB`, `Gi` and a bare `G` are binary."""
    found = _SIZE.fullmatch(_text(value))
    if not found:
        raise ValueError('expected a size such as "500GB" or "1.5 GiB"')
    number, prefix, binary, byte = found.groups()
    scale = (1000 if byte and not binary else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    size = int(number) * scale if number.isdecimal() else float(number) * scale
    if size > _LARGEST_BYTES:
        raise ValueError(f"expected at most {spell_size(_LARGEST_BYTES)}")
    if not prefix and size % 1:
        raise ValueError('expected whole bytes, or a unit as in "1.5 GiB"')
    return round(size)


def parse_duration(value: object) -> float:
    """Seconds; "never" is infinity."""
    if isinstance(value, timedelta) and value >= timedelta(0):
        return value.total_seconds()
    if isinstance(value, float) and value >= 0:
        return value
    text = _text(value)
    if text in ("never", "inf"):
        return math.inf
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if isinstance(value, str) and re.search(r"\d\s*M\b", value):
        raise ValueError('"M" could mean minutes or months; write "min", or days as in "30d"')
    spans = _SPAN.findall(text)
    if not spans or _SPAN.sub("", text) or any(unit not in _SECONDS for _, unit in spans):
        raise ValueError('expected a duration such as "30s", "90m", "12h", "7d" or "never"')
    return sum(float(number) * _SECONDS[unit] for number, unit in spans)


def parse_count(value: object) -> int:
    text = _text(value).removesuffix(".0")
    if not text.isdecimal():
        raise ValueError("expected a whole number")
    return int(text)


def parse_truth(value: object) -> bool:
    truth = value if isinstance(value, bool) else _TRUTH.get(_text(value))
    if truth is None:
        raise ValueError("expected true or false")
    return truth


def spell_size(size_bytes: int) -> str:
    """The shortest spelling that parses to exactly this size."""
    spellings = [f"{size_bytes}B" if size_bytes else "0"]
    for power, prefix in enumerate(_PREFIXES.upper(), 1):
        for scale, unit in ((1024**power, f"{prefix}iB"), (1000**power, f"{prefix}B")):
            if size_bytes and size_bytes % scale == 0:
                spellings.insert(0, f"{size_bytes // scale}{unit}")
    return min(spellings, key=len)


def spell_duration(seconds: float) -> str:
    if seconds == math.inf:
        return "never"
    for unit in "dhms":
        if seconds and seconds % _SECONDS[unit] == 0:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{seconds:f}".rstrip("0") + "s" if seconds else "0"
