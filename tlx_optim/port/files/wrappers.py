"""Finds the model's weights among what a training script saved with them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tlx_optim.common.text import listed
from tlx_optim.port.files.stored import Array, Refusal

_NOT_WEIGHTS = re.compile(
    r"optim|(^|_)opt($|_)|sched|scaler|callbacks|loops|hyper_?param|rng|random", re.I
)
_MAX_DEPTH = 4
MOST_ENTRIES = 500_000


def unwrapped(saved: Any) -> tuple[dict[str, Array], list[str]]:
    """Returns the one dict of arrays in `saved`, and a warning if that leaves something behind."""
    if not isinstance(saved, Mapping):
        what = "one tensor" if isinstance(saved, Array) else f"a {type(saved).__name__}"
        raise Refusal(f"it holds {what}, and not a dict of named weights")
    found = dict(_candidates(saved, ()))
    # Loose tensors beside a dict of weights are a loss or a step, unless they are named as weights.
    if len(found) > 1 and not any(re.search(r"\.|weight|bias", key) for key in found.get((), "")):
        found.pop((), None)
    if not found:
        raise Refusal(f"it holds no weights of a model, only {listed(list(map(str, saved)))}")
    if len(found) > 1:
        raise several_sets(["/".join(x) or "/" for x in found])
    [(path, arrays)] = found.items()
    left = []
    for step in path:
        left += [str(key) for key in saved if key != step]
        saved = saved[step]
    left += [str(key) for key in saved if key not in arrays]
    return arrays, [left_behind(left)] if left else []


def several_sets(names: list[str]) -> Refusal:
    remedy = "Save the one that you want to a file of its own"
    return Refusal(f"it holds several sets of weights, {listed(names)}. {remedy}")


def left_behind(names: list[str]) -> str:
    return f"only the model's weights were read from the file, and not {listed(names)}"


def _candidates(
    saved: Mapping[Any, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], dict[str, Array]]]:
    named = {key: value for key, value in saved.items() if isinstance(key, str)}
    if arrays := {key: value for key, value in named.items() if isinstance(value, Array)}:
        yield path, arrays
    for key, value in named.items():
        if isinstance(value, Mapping) and len(path) < _MAX_DEPTH and not _NOT_WEIGHTS.search(key):
            yield from _candidates(value, (*path, key))


def converted(saved: object, convert: Callable[[Any], object]) -> object:
    """Applies `convert` to all in `saved` that is no dict, as deep as weights are looked for."""
    entries = 0

    def visit(value: object, depth: int) -> object:
        nonlocal entries
        if not (isinstance(value, Mapping) and depth):
            return convert(value)
        entries += len(value)
        if entries > MOST_ENTRIES:
            raise Refusal(
                f"its dicts hold themselves, or more than the limit of {MOST_ENTRIES:,} entries"
            )
        return {key: visit(item, depth - 1) for key, item in value.items()}

    return visit(saved, _MAX_DEPTH + 1)
