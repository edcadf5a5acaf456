"""Reads config data as people type it, with errors that say where the fault is."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from tlx_optim.arguments import choice, suggestion

T = TypeVar("T")


def build(
    config: Any, where: str, types: Mapping[str, type[T]], read: Callable[[Any, str], Any]
) -> T:
    """Construct what {"type": name, argument: value, ...} describes. `read` converts each value."""
    with located(where):
        cls = types[choice("type", named(config, "type", types), types)]
        parameters = inspect.signature(cls).parameters
        entries = with_known_keys(config, ["type", *parameters], {"lr": "learning_rate"})
        del entries["type"]
        required = [name for name, p in parameters.items() if p.default is p.empty]
        if missing := [repr(name) for name in required if name not in entries]:
            raise ValueError(f"{cls.__name__} needs {' and '.join(missing)}")
    arguments = {key: read(value, f"{where}.{key}") for key, value in entries.items()}
    with located(where):
        return cls(**arguments)


def named(config: Any, key: str, names: Iterable[str]) -> Any:
    """The entry that says which of `names` a config describes."""
    if not isinstance(config, Mapping):
        raise TypeError(f'expected a dict with the key "{key}", got {config!r}')
    for written, value in config.items():
        if _folded(written) == key:
            return value
    raise ValueError(
        f'the key "{key}" is missing from {list(config)}. It is one of {", ".join(names)}.'
    )


def with_known_keys(
    config: Mapping[Any, Any], known: Iterable[str], hints: Mapping[str, str]
) -> dict[str, Any]:
    """The entries under their proper spellings. `hints` maps likely wrong names to right ones."""
    spellings = {key.lower(): key for key in known}
    entries = {}
    for written, value in config.items():
        folded = _folded(written)
        if folded not in spellings:
            meant = hints[folded] if hints.get(folded) in spellings.values() else folded
            raise ValueError(f"unknown key {written!r}. {suggestion(meant, spellings.values())}")
        if spellings[folded] in entries:
            raise ValueError(f"the key {spellings[folded]!r} is given twice")
        entries[spellings[folded]] = value
    return entries


def plain(value: Any) -> Any:
    """The number or truth value that a text such as "1e-3" spells; else `value` itself."""
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return {"true": True, "false": False}.get(_folded(value), value)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put a place in the config before the message of an error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{where}: {error}") from None


def _folded(key: Any) -> str:
    return str(key).strip().lower()
