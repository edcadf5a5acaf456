"""Reads config data as people type it, with errors that say where the fault is."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from tlx_optim.common.arguments import choice, our_spelling, suggestion

T = TypeVar("T")
#: Converts a value, given its place in the config.
Reader = Callable[[Any, str], Any]

#: Sets of keys by which a config is recognized as another library's.
_FOREIGN = {
    "Keras": ["class_name config", "name clipnorm", "initial_learning_rate"],
    "DeepSpeed": [
        "type params",
        "zero_optimization",
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
    ],
    "Hydra": ["_target_"],
}


def build(
    config: object, where: str, types: Mapping[str, type[T]], read: Reader | None = None
) -> T:
    """Construct what {"type": name, argument: value, ...} describes."""
    with located(where):
        name, arguments = split_off(config, "type", types)
        cls = types[choice("type", name, types)]
    return construct(cls, arguments, where, read)


def construct(cls: type[T], config: Mapping[Any, Any], where: str, read: Reader | None = None) -> T:
    """Call `cls` with the entries of `config`. `where` is that config's place, for errors."""
    parameters = inspect.signature(cls).parameters
    with located(where):
        entries = with_known_keys(config, parameters)
        required = [name for name, p in parameters.items() if p.default is p.empty]
        missing = [repr(name) for name in required if name not in entries]
        if missing:
            raise ValueError(f"{cls.__name__} needs {' and '.join(missing)}")
    arguments = {
        key: read(value, f"{where}.{key}") if read else plain(value)
        for key, value in entries.items()
    }
    with located(where):
        return cls(**arguments)


def split_off(config: object, key: str, names: Iterable[str]) -> tuple[Any, dict[Any, Any]]:
    """Return `config[key]`, which says which of `names` it describes, and the other entries."""
    if not isinstance(config, Mapping):
        raise TypeError(f"expected a dict with the key {key!r}, got {config!r}")
    found = [written for written in config if _folded(written) == key]
    named = config[found[0]] if found else None
    if not isinstance(named, str) or "params" in config:
        given = {*config, *(named if isinstance(named, Mapping) else ())}
        for owner, signs in _FOREIGN.items():
            if any(given >= set(sign.split()) for sign in signs):
                raise ValueError(
                    f"this is {owner}'s schema. Write {{{key!r}: name, argument: value, ...}} with "
                    "tlx_optim's names, or pass the framework's own optimizer to from_native()."
                )
    if not found:
        raise ValueError(
            f"the key {key!r} is missing from {list(config)}. It is one of {', '.join(names)}."
        )
    if len(found) > 1:
        raise ValueError(f"the key {key!r} is given twice")
    others = dict(config)
    return others.pop(found[0]), others


def with_known_keys(config: Mapping[Any, Any], known: Collection[str]) -> dict[str, Any]:
    """The entries, with each key spelled as in `known`. Any other key is an error."""
    spellings = {key.lower(): key for key in known}
    entries = {}
    for written, value in config.items():
        folded = _folded(written)
        if folded not in spellings:
            raise ValueError(f"unknown key {written!r}. {_advice(folded, known)}")
        if spellings[folded] in entries:
            raise ValueError(f"the key {spellings[folded]!r} is given twice")
        entries[spellings[folded]] = value
    return entries


def _advice(key: str, known: Collection[str]) -> str:
    ours = our_spelling(key, known)
    if ours:
        return f"Use {', '.join(map(repr, ours))}."
    # Optimizers say lr, and schedules learning_rate.
    return suggestion("learning_rate" if key == "lr" else key, known)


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
        raise kind(f"{where}: {error}").with_traceback(error.__traceback__) from None


def _folded(key: object) -> str:
    return str(key).strip().lower()
