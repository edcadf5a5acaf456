"""Read a saved state or a checkpoint's metadata without trusting it."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any, get_args

_SEQUENCE = list | tuple


class Fields:
    """A dict whose fields are checked as they are read. A fault is a ValueError."""

    def __init__(self, value: object, where: str) -> None:
        if type(value) is not dict and not isinstance(value, Mapping):
            raise ValueError(f"{where} must be a dict, got {value!r:.60}")
        self.value, self.where = value, where

    def fault(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{key} must be {expected} in {self.where}, got {self.get(key)!r:.60}")

    def get(self, key: str, kind: Any = object) -> Any:
        if key not in self.value:
            raise ValueError(f"{key!r} is missing from {self.where}")
        value = self.value[key]
        if not isinstance(value, kind) or (type(value) is bool and _wants_a_number(kind)):
            raise self.fault(key, f"of type {(get_args(kind) or (kind,))[0].__name__}")
        return value

    def choice(self, key: str, options: tuple[str | None, ...]) -> Any:
        if self.get(key) not in options:
            raise self.fault(key, f"one of {options}")
        return self.value[key]

    def integer(self, key: str, *, at_least: int = 0) -> int:
        if not _is_count(self.get(key), at_least):
            raise self.fault(key, f"at least {at_least}, whole and below 2**63")
        return int(self.value[key])

    def sizes(self, key: str, *, most: int = 64) -> tuple[int, ...]:
        sizes = self.get(key, _SEQUENCE)
        if len(sizes) > most or not all(map(_is_count, sizes)):
            raise self.fault(key, f"at most {most} sizes")
        return tuple(map(int, sizes))

    def items(self, key: str, kind: type) -> tuple[Any, ...]:
        items = self.get(key, _SEQUENCE)
        for item in items:
            if not isinstance(item, kind):
                raise self.fault(key, f"a list of {kind.__name__}")
        return tuple(items)

    def each(self, key: str) -> list[Fields]:
        return [Fields(item, f"{key}[{i}]") for i, item in enumerate(self.get(key, list))]


def _wants_a_number(kind: Any) -> bool:
    return kind is not bool and int in (get_args(kind) or (kind,))


def _is_count(value: Any, at_least: int = 0) -> bool:
    if type(value) is int:  # Asking `Real` is slow, and a file has thousands of sizes.
        return at_least <= value < 2**63
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and at_least <= value < 2**63 and value == int(value)
