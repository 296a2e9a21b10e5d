"""Reads the program's objects without running any of its code.

`isinstance`, `getattr`, `vars`, hashing and iteration can all call a method that the user wrote, which may raise, be
slow or have effects. These functions read only what the interpreter has stored.
"""

from __future__ import annotations

import weakref
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_class_name = vars(type)["__name__"].__get__
class_bases = vars(type)["__mro__"].__get__
class_attributes = vars(type)["__dict__"].__get__


def is_a(value: object, kind: type) -> bool:
    return type.__subclasscheck__(kind, type(value))


def type_name(value: object) -> str:
    return str.__str__(_class_name(type(value)))


def _stored(value: object, name: str) -> Any:
    """Through a slot that the interpreter made, passing over any property of that name."""
    for base in class_bases(type(value)):
        slot = class_attributes(base).get(name)
        if type(slot) is GetSetDescriptorType or type(slot) is MemberDescriptorType:
            try:
                return slot.__get__(value)
            except AttributeError:
                break
    return None


def attributes(value: object) -> dict[str, Any]:
    """The instance's own dictionary, not a copy; an empty one if it has none."""
    found = _stored(value, "__dict__")
    return found if type(found) is dict or is_a(found, dict) else {}


def attribute(value: object, name: str) -> Any:
    """What the instance stores under that name, or None."""
    found = dict.get(attributes(value), name)
    return _stored(value, name) if found is None else found


def entries(value: Any) -> list[tuple[Any, Any]]:
    """Of a dict; none for anything else."""
    return list(dict.items(value)) if is_a(value, dict) else []


def items(value: Any) -> list[Any]:
    """Of a list or a tuple, or the values of a dict; none for anything else."""
    if type(value) is list or is_a(value, list):
        return list.copy(value)
    if is_a(value, tuple):
        return list(tuple.__iter__(value))
    return [item for _, item in entries(value)]


class WeakIdentityMap(Generic[Key, Value]):
    """Like weakref.WeakKeyDictionary, but it never hashes or compares a key."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Key], Value]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Key, default: Value) -> Value:
        entry = self._entries.get(id(key))
        return default if entry is None else entry[1]

    def set(self, key: Key, value: Value) -> None:
        number, known = id(key), self._entries
        reference = known[number][0] if number in known else weakref.ref(key, lambda _: known.pop(number, None))
        known[number] = reference, value

    def items(self) -> list[tuple[Key, Value]]:
        live = list(self._entries.values())
        return [(key, value) for reference, value in live if (key := reference()) is not None]
