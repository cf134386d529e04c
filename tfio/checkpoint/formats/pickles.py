"""Parses a pickle into inert values. Nothing that it names is imported or called.

`pickle.Unpickler` with a strict `find_class` would still let a few bytes allocate gigabytes, or overflow the
stack by hashing a deeply nested key.
"""

from __future__ import annotations

import pickletools
import struct
from typing import Any

_NAMES = {ord(opcode.code): opcode.name for opcode in pickletools.opcodes}
_BYTE, _SHORT, _INT, _UINT, _LONG = map(struct.Struct, ("B", "<H", "<i", "<I", "<Q"))
_NUMBERS = {"BININT2": _SHORT, "BININT": _INT, "BINFLOAT": struct.Struct(">d")}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_COUNTED = {
    "BINUNICODE": (_UINT, str),
    "SHORT_BINUNICODE": (_BYTE, str),
    "BINUNICODE8": (_LONG, str),
    "SHORT_BINSTRING": (_BYTE, str),
    "BINSTRING": (_UINT, str),
    "SHORT_BINBYTES": (_BYTE, bytes),
    "BINBYTES": (_UINT, bytes),
    "BINBYTES8": (_LONG, bytes),
    "BYTEARRAY8": (_LONG, bytes),
    "LONG1": (_BYTE, int),
    "LONG4": (_UINT, int),
}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAX_INTEGER_BYTES = 1024


class PickleError(ValueError):
    """The pickle is malformed."""


class Global:
    """A class or function, by its dotted name."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


class Pairs:
    """A dict, as keys and values in turn: a key may be anything, and is never hashed."""

    __slots__ = ("items",)

    def __init__(self) -> None:
        self.items: list[Any] = []


class Call(Pairs):
    """What calling `name` would have made, and the state, items and elements that it was then given."""

    __slots__ = ("args", "elements", "name", "state")

    def __init__(self, function: object, args: object) -> None:
        if type(args) is not tuple:
            raise PickleError("the arguments of a call are not a tuple")
        self.name: str = function.name if isinstance(function, Global | Call) else "unknown"
        self.args: tuple[Any, ...] = args
        self.state: Any = None
        self.items = []
        self.elements: list[Any] = []


class Reference:
    """A persistent ID: something that is stored outside the pickle."""

    __slots__ = ("key",)

    def __init__(self, key: Any) -> None:
        self.key = key


def parse_pickle(data: bytes) -> Any:
    """Reads protocols 2 to 5. Sets become lists. The result may hold cycles."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    at = 0
    try:
        while True:
            name = _NAMES[data[at]]
            at += 1
            # The commonest come first: a large state dict has millions of them.
            if name == "LONG_BINPUT":
                memo[_UINT.unpack_from(data, at)[0]] = stack[-1]
                at += 4
            elif name == "BINGET":
                stack.append(memo[data[at]])
                at += 1
            elif name == "BININT1":
                stack.append(data[at])
                at += 1
            elif name == "MARK":
                marks.append(len(stack))
            elif name == "TUPLE":
                start = marks.pop()
                stack[start:] = [tuple(stack[start:])]
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name == "REDUCE" or name == "NEWOBJ":
                args = stack.pop()
                stack[-1] = Call(stack[-1], args)
            elif name in _TUPLES:
                stack[-_TUPLES[name] :] = [tuple(stack[-_TUPLES[name] :])]
            elif name in _COUNTED:
                value, at = _counted(data, at, *_COUNTED[name])
                stack.append(value)
            elif name in _NUMBERS:
                stack.append(_NUMBERS[name].unpack_from(data, at)[0])
                at += _NUMBERS[name].size
            elif name == "BINPERSID":
                stack[-1] = Reference(stack[-1])
            elif name == "STOP":
                return stack.pop()
            else:
                at = _step(name, data, at, stack, marks, memo)
    except (LookupError, AttributeError, struct.error, ValueError) as error:
        cause = f": {error}" if isinstance(error, PickleError) else ""
        raise PickleError(f"it is malformed near byte {at} of {len(data)}{cause}") from None


def _counted(data: bytes, at: int, length: struct.Struct, kind: type) -> tuple[Any, int]:
    start = at + length.size
    end = start + length.unpack_from(data, at)[0]
    if end > len(data) or (kind is int and end - start > _MAX_INTEGER_BYTES):
        raise PickleError(f"a value claims {end - start} bytes")
    raw = data[start:end]
    if kind is str:
        return raw.decode(errors="surrogateescape"), end
    return raw if kind is bytes else int.from_bytes(raw, "little", signed=True), end


def _step(name: str, data: bytes, at: int, stack: list[Any], marks: list[int], memo: dict[int, Any]) -> int:
    """Carries out one of the rarer instructions, and returns the offset of the next."""

    def take(start: int) -> list[Any]:
        taken = stack[start:]
        del stack[start:]
        return taken

    match name:
        case "BINPUT":
            memo[data[at]] = stack[-1]
            return at + 1
        case "LONG_BINGET":
            stack.append(memo[_UINT.unpack_from(data, at)[0]])
            return at + 4
        case "MEMOIZE":
            memo[len(memo)] = stack[-1]
        case "EMPTY_DICT":
            stack.append(Pairs())
        case "EMPTY_LIST" | "EMPTY_SET":
            stack.append([])
        case "SETITEM" | "SETITEMS":
            items = take(-2 if name == "SETITEM" else marks.pop())
            if len(items) % 2:
                raise PickleError("a key has no value")
            stack[-1].items.extend(items)
        case "APPEND" | "APPENDS" | "ADDITEMS":
            elements = take(-1 if name == "APPEND" else marks.pop())
            (stack[-1].elements if isinstance(stack[-1], Call) else stack[-1]).extend(elements)
        case "FROZENSET":
            stack.append(take(marks.pop()))
        case "BUILD":
            state = stack.pop()
            stack[-1].state = state
        case "NEWOBJ_EX":
            function, args, _ = take(-3)
            stack.append(Call(function, args))
        case "GLOBAL":
            end = data.index(b"\n", data.index(b"\n", at) + 1)
            stack.append(Global(data[at:end].decode().replace("\n", ".")[:200]))
            return end + 1
        case "STACK_GLOBAL":
            module, attribute = take(-2)
            if not (isinstance(module, str) and isinstance(attribute, str)):
                raise PickleError("a name is not text")
            stack.append(Global(f"{module[:100]}.{attribute[:100]}"))
        case "POP":
            stack.pop()
        case "POP_MARK":
            take(marks.pop())
        case "PROTO":
            return at + 1
        case "FRAME":
            return at + 8
        case _:
            raise PickleError(f"the instruction {name} is not one that protocols 2 to 5 write for data")
    return at
