"""Gives a name to everything in a parsed PyTorch pickle, and sorts it into tensors, values and the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tfio.checkpoint.formats.pickles import Call, Global, Pairs, PickleError
from tfio.checkpoint.table import MAX_DEPTH, Table

_PLAIN = {type(None), bool, int, float, str, bytes}
_TENSORS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_DICTS = {"collections.OrderedDict", "collections.defaultdict"}
_AS_THEIR_ARGUMENT = {"torch.Size", "collections.Counter", "builtins.set", "__builtin__.set"}


def flatten(root: Any, pickle_bytes: int, table: Table) -> dict[str, Call]:
    """Fills in the table's metadata and opaque objects, and returns the call that would make each tensor."""
    walk = _Walk(pickle_bytes, table)
    walk.visit("", root)
    return walk.tensors


class _Walk:
    def __init__(self, pickle_bytes: int, table: Table) -> None:
        self.tensors: dict[str, Call] = {}
        self._table = table
        self._uses: Counter[str] = Counter()
        self._enclosing: set[int] = set()
        self._depth = 0
        # A pickle can refer to one container many times, so a few bytes can unfold without end.
        self._budget = (4 << 20) + 128 * pickle_bytes

    def visit(self, path: str, value: Any) -> None:
        self._spend(len(path) + 32)
        if type(value) in _PLAIN:
            self._table.metadata[self._claim(path or "value")] = value
        elif type(value) is Call and value.name in _TENSORS:
            self.tensors[self._claim(path or "tensor")] = value
        elif id(value) in self._enclosing:
            self._opaque(path, "reference to an object that holds it")
        else:
            self._enclosing.add(id(value))
            self._descend(self._enter, path, value)
            self._enclosing.remove(id(value))

    def _descend(self, enter: Callable[[str, Any], None], path: str, value: Any) -> None:
        if self._depth == MAX_DEPTH:
            raise PickleError(f"it is nested deeper than the limit of {MAX_DEPTH}")
        self._depth += 1
        enter(path, value)
        self._depth -= 1

    def _enter(self, path: str, value: Any) -> None:
        if isinstance(value, Call):
            self._enter_call(path, value)
        elif isinstance(value, Pairs):
            self._children(path, _pairs(value))
        elif not isinstance(value, list | tuple):
            self._opaque(path, value.name if isinstance(value, Global) else "storage")
        elif all(type(element) in _PLAIN for element in value):
            self._spend(len(value))
            self._table.metadata[self._claim(path or "value")] = value
        else:
            self._children(path, enumerate(value))

    def _enter_call(self, path: str, call: Call) -> None:
        name, args = call.name, call.args
        if args and (name in _PARAMETERS or name in _AS_THEIR_ARGUMENT):
            self.visit(path, args[0])
        elif name == "torch._tensor._rebuild_from_type_v2" and len(args) > 2:
            self.visit(path, Call(args[0], args[2]))
        elif name == "_codecs.encode" and args[1:3] == ("latin1",) and type(args[0]) is str:
            self._spend(len(args[0]))
            self.visit(path, args[0].encode("latin1", "replace"))  # How protocol 2 spells bytes.
        elif call.items or name in _DICTS:
            self._children(path, _pairs(call))
        elif call.elements:
            self._enter(path, call.elements)
        else:
            self._opaque(path, name)
            self._module(path + "/" if path else "", call)

    def _module(self, prefix: str, module: Any) -> None:
        """A pickled `nn.Module` stays opaque, but its tensors can be named as in its `state_dict`."""
        self._spend(len(prefix))
        for group, members in _pairs(module.state if isinstance(module, Call) else None):
            self._spend(len(prefix) + 1)
            if group in ("_parameters", "_buffers", "_modules"):
                for key, member in _pairs(members):
                    self._spend(32)
                    if group == "_modules":
                        self._descend(self._module, f"{prefix}{_key_text(key)}.", member)
                    elif member is not None:
                        self.visit(prefix + _key_text(key), member)

    def _children(self, path: str, children: Iterable[tuple[Any, Any]]) -> None:
        for key, child in children:
            self.visit(f"{path}/{_key_text(key)}" if path else _key_text(key), child)

    def _opaque(self, path: str, description: str) -> None:
        self._table.opaque[self._claim(path or "object")] = description

    def _claim(self, name: str) -> str:
        """Two paths can be spelt alike, as with the keys 1 and "1"; the later gets a number."""
        unique = name
        while self._uses[unique]:
            self._uses[name] += 1
            unique = f"{name}~{self._uses[name]}"
        self._uses[unique] = 1
        return unique

    def _spend(self, amount: int) -> None:
        self._budget -= amount
        if self._budget < 0:
            raise PickleError("it unfolds to over 128 times its size")


def _pairs(value: Any) -> Iterable[tuple[Any, Any]]:
    items = iter(value.items if isinstance(value, Pairs) else ())
    return zip(items, items, strict=True)


def _key_text(key: Any) -> str:
    if type(key) in _PLAIN or (
        type(key) is tuple and len(key) <= 16 and all(type(part) in _PLAIN for part in key)
    ):
        return str(key)
    return f"<{getattr(key, 'name', type(key).__name__)}>"
