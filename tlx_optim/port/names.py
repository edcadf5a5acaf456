"""Names of layers: how frameworks spell them, and what users say with `names=` and `skip=`."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.common import arguments
from tlx_optim.common.text import listed
from tlx_optim.patterns import matches

_PROJECTION = r"\.(?:proj|lin|dense)"
_SYNONYMS = {
    **{name: rf"(?:{name[0]}|{name})(?:{_PROJECTION})?" for name in ("query", "key", "value")},
    "output": rf"(?:o|out|output){_PROJECTION}|attention\.output",
    "weight": "kernel|gamma",
    "bias": "beta",
}


@lru_cache(maxsize=2**16)
def spelling(name: str) -> str:
    """The same for "layer1.0.q_proj" and "Layer1_0/query"."""
    name = re.sub(r"[._/-]+|(?<=[a-z])(?=\d)", ".", name.lower()).strip(".")
    for word, pattern in _SYNONYMS.items():
        name = re.sub(rf"(^|\.)(?:{pattern})$", rf"\1{word}", name)
    return name


def stem(name: str) -> str:
    """The last part of a name, less its numbers. A mere position has none."""
    return re.sub(r"[\d.]", "", spelling(name.rpartition(".")[2]))


def words(name: str, chained: Collection[int] = ()) -> tuple[str, ...]:
    """The parts of a name that are more than a position. A step of a chain is only that."""
    parts = (part for place, part in enumerate(name.split(".")) if place not in chained)
    return tuple(spelling(part) for part in parts if part and not part.isdigit())


def sequence(name: str) -> tuple[str, str, bool] | None:
    """For "blocks.2.conv": the container "blocks", the position "2", and that more follows."""
    parts = name.split(".")
    numbered = (i for i, part in enumerate(parts) if part.isdigit())
    return next(((".".join(parts[:i]), parts[i], i + 1 < len(parts)) for i in numbered), None)


def checked_names(names: Mapping[str, str] | None) -> Mapping[str, str]:
    if names is None:
        return {}
    if not isinstance(names, Mapping) or not all(
        isinstance(name, str) for pair in names.items() for name in pair
    ):
        raise TypeError(f"names must map names in the file to names in the model, got {names!r}")
    return names


def renamed(
    saved: Mapping[str, str], wanted: Mapping[str, str], prefixes: Mapping[str, str]
) -> dict[str, str]:
    """The model's name for each saved name under one of `prefixes`. The longest prefix wins.

    Both sides map their names to their labels, which users may give too.
    """
    in_model = {spelling(alias): name for name, label in wanted.items() for alias in (label, name)}
    result, used = {}, set()
    for name, label in saved.items() if prefixes else ():
        under = [(old, x) for old in prefixes for x in (name, label) if _is_under(x, old)]
        if under:
            old, alias = max(under, key=lambda pair: len(pair[0]))
            new = f"{prefixes[old]}.{alias[len(old) :].lstrip('.')}".strip(".")
            if new in wanted or spelling(new) in in_model:
                result[name] = new if new in wanted else in_model[spelling(new)]
                used.add(old)
    for old, new in prefixes.items():
        if old not in used:
            raise ValueError(
                f"names= sends {old!r} to {new!r}, which pairs nothing up. The file has "
                f"{listed(list(saved.values()))}, and the model {listed(list(wanted.values()))}"
            )
    check_distinct(result.values())
    return result


def check_distinct(targets: Iterable[str]) -> None:
    for target, count in Counter(targets).items():
        if count > 1:
            raise ValueError(f"names= sends {count} things of the file to {target!r}")


def checked_skip(skip: Sequence[str] | None) -> Sequence[str]:
    if skip is None:
        return ()
    if not isinstance(skip, list | tuple | set) or not all(isinstance(x, str) for x in skip):
        raise TypeError(f'skip must be a list of name patterns, such as ["head"], got {skip!r}')
    return list(skip)


def skipped(patterns: Sequence[str], *sides: Sequence[Entry]) -> list[set[str]]:
    """On each side, the tensors that a pattern names, or whose layer or container it names.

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


def _is_under(name: str, container: str) -> bool:
    return not container or f"{name}.".startswith(f"{container}.")
