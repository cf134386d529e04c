"""TensorFlow's file patterns, respelt for `fnmatch`, which has no backslash, `[^...]` or named classes."""

from __future__ import annotations

import re
import string

_CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "blank": " \t",
    "digit": string.digits,
    "lower": string.ascii_lowercase,
    "punct": string.punctuation,
    "space": string.whitespace,
    "upper": string.ascii_uppercase,
    "xdigit": string.hexdigits,
}
_TOKEN = re.compile(r"\*+|\?|\[([!^]?+)((?>\[:\w+:\]|\\.|.)(?>\[:\w+:\]|\\.|[^\]])*+)\]|\\?(.)", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_NOTHING = "[b-a]"


def respell(name: str) -> str:
    """One name of a pattern. `**` is no different from `*`."""
    return _TOKEN.sub(_token, name)


def _token(found: re.Match[str]) -> str:
    negation, members, literal = found.groups()
    if literal is not None:
        return f"[{literal}]" if literal in "*?[" else literal
    if members is None:
        return found[0][0]
    allowed: set[str] = set()
    for kind, first, last in _MEMBER.findall(members):
        allowed.update(
            _CLASSES.get(kind, "") if kind else map(chr, range(ord(first), ord(last or first) + 1))
        )
    allowed.discard("/")
    if not allowed:
        return "?" if negation else _NOTHING
    if allowed <= {"!", "-"} and not negation:
        return "[-!]" if len(allowed) == 2 else allowed.pop()
    # Within brackets, "]" stands for itself only when first, "-" when last, and "!" when not first.
    order = {"]": 0, "!": 2, "-": 3}
    return "[" + "!" * bool(negation) + "".join(sorted(allowed, key=lambda c: (order.get(c, 1), c))) + "]"
