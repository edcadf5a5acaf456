"""Names of layers: how frameworks spell them, and the arguments `names=` and `skip=`."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.common import arguments
from tlx_optim.patterns import matches

_PROJECTION = r"\.(?:proj|lin|dense)"
_SYNONYMS = {
    **{name: rf"(?:{name[0]}|{name})(?:{_PROJECTION})?" for name in ("query", "key", "value")},
    "output": rf"(?:o|out|output){_PROJECTION}|out|attention\.output",
    "weight": "kernel|gamma",
    "bias": "beta",
}


@lru_cache(maxsize=2**16)
def spelling(name: str) -> str:
    """Returns a form of a name that is the same for "layer1.0.q_proj" and "Layer1_0/query"."""
    name = re.sub(r"[._/-]+|(?<=[a-z])(?=\d)", ".", name.lower()).strip(".")
    for word, pattern in _SYNONYMS.items():
        name = re.sub(rf"(^|\.)(?:{pattern})$", rf"\1{word}", name)
    return name


def stem(name: str) -> str:
    """Returns the last part of a name without its numbers: "fc" for "head.fc2", "" for "3"."""
    return re.sub(r"[\d.]", "", spelling(name.rpartition(".")[2]))


def words(name: str, left_out: Collection[int] = ()) -> tuple[str, ...]:
    """Returns the parts of a dotted name that are no numbers, less those at `left_out`."""
    parts = (part for place, part in enumerate(name.split(".")) if place not in left_out)
    return tuple(spelling(part) for part in parts if part and not part.isdigit())


class Numbered(NamedTuple):
    """For the name "blocks.2.conv": the container "blocks", the position "2", and True."""

    container: str
    position: str
    is_nested: bool


def sequence(name: str) -> Numbered | None:
    """Splits a dotted name at its first number. Returns None if it has no number."""
    parts = name.split(".")
    for index, part in enumerate(parts):
        if part.isdigit():
            return Numbered(".".join(parts[:index]), part, index + 1 < len(parts))
    return None


def checked_names(names: Mapping[str, str] | None) -> Mapping[str, str]:
    if names is None:
        return {}
    if not isinstance(names, Mapping) or not all(
        isinstance(name, str) for pair in names.items() for name in pair
    ):
        raise TypeError(f"names must map names in the file to names in the model, got {names!r}")
    return names


def checked_skip(skip: Sequence[str] | None) -> Sequence[str]:
    if skip is None:
        return ()
    if not isinstance(skip, list | tuple | set) or not all(isinstance(x, str) for x in skip):
        raise TypeError(f'skip must be a list of name patterns, such as ["head"], got {skip!r}')
    return list(skip)


def skipped(patterns: Sequence[str], *sides: Sequence[Entry]) -> list[set[str]]:
    """Returns each side's tensors that a pattern names, or whose layer or container it names.

    A tied tensor goes by any of its names.
    """
    result: list[set[str]] = [set() for _ in sides]
    for pattern in patterns:
        found = [{entry.name for entry in side if _selects(pattern, entry)} for side in sides]
        if not any(found):
            known = dict.fromkeys(x.labelled(x.layer or x.name) for side in sides for x in side)
            raise ValueError(
                f"the skip pattern {pattern!r} matches nothing in the file or the model. "
                + arguments.suggestion(pattern, known)
            )
        result = [before | more for before, more in zip(result, found)]
    return result


def _selects(pattern: str, entry: Entry) -> bool:
    names = (name.split(".") for name in (entry.name, entry.labelled(entry.name), *entry.keys))
    return any(matches(".".join(x[: i + 1]), pattern) for x in names for i in range(len(x)))
