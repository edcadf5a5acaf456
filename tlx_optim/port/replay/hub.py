"""Gives a file's tensors the names of a live model, which its files on the hub may not have.

The keys may have gained or lost a prefix, or be spelled as an old release spelled them. And
transformers renames and stacks some tensors as it loads them, which a mapping's "hub" entries say.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.roles import PARAMETRIZED
from tlx_optim.port.replay import moves
from tlx_optim.port.replay.moves import Move, Source
from tlx_optim.port.replay.resolving import Resolver, instances
from tlx_optim.port.replay.templates import Template, Tensors, split
from tlx_optim.port.replay.weight_mapping import StoredEntry

#: The other endings that a key may have.
_SPELLINGS = {"gamma": "weight", "beta": "bias"} | PARAMETRIZED["weight_norm"]
_SPELLINGS |= {old: new for new, old in PARAMETRIZED["weight_norm"].items()}


@dataclass(frozen=True)
class Renamed:
    """The tensors that a file holds or can make, each with the moves that make it from keys."""

    shapes: dict[str, Sizes]
    moves: dict[str, list[Move]]

    def keys_of(self, names: Iterable[str]) -> set[str]:
        return {move.source.names[0] for name in names for move in self.moves.get(name, ())}

    def from_keys(self, each: Sequence[Move]) -> list[Move]:
        """Returns moves that take from the file's keys what `each` takes from these tensors."""
        by_source = defaultdict(list)
        for move in each:
            by_source[move.source].append(move)
        result = []
        for source, outer in by_source.items():
            keys = tuple(map(self.key_of, source.names))
            if all(keys):
                result += [move._replace(source=source._replace(names=keys)) for move in outer]
            elif source.fold:
                raise ValueError(f"the file holds {listed(source.names)} in parts, so no fold fits")
            else:
                result += moves.composed(outer, self.moves[source.names[0]])
        return result

    def key_of(self, name: str) -> str:
        """Returns the key that holds a tensor's values in their order, or "" if none does."""
        each = self.moves[name]
        if len(each) == 1 and moves.simplified(each) == moves.whole(
            each[0].source, self.shapes[name]
        ):
            return each[0].source.names[0]
        return ""


def as_they_are(shapes: Mapping[str, Sizes], names: Mapping[str, str] = {}) -> Renamed:
    """Returns the tensors of a file under their keys, or the names that `names` has for those."""
    return Renamed(
        {names.get(key, key): shape for key, shape in shapes.items()},
        {names.get(key, key): moves.whole(Source((key,)), x) for key, x in shapes.items()},
    )


def lined_up(
    shapes: Mapping[str, Sizes], live: Sequence[Template], hub: Sequence[StoredEntry]
) -> Renamed:
    """Returns a file's tensors with the prefix and the spelling that `live` or `hub` has."""
    known = [*live, *(name for entry in hub for name in entry.file)]
    return as_they_are(shapes, _names(list(shapes), known))


def converted(
    file: Renamed, hub: Sequence[StoredEntry], sizes: Mapping[str, int], in_command: bool = False
) -> Renamed | None:
    """Applies the `hub` entries. Returns None if the file has the names that they would make."""
    found = list(instances(hub, Tensors(file.shapes), is_model=False))
    if all(member.name in file.shapes for each in found for member in each.model):
        return None
    as_it_is = file.shapes.keys() - {member.name for each in found for member in each.file}
    # A tied weight has an entry for each of its keys, and the first that the file has will do.
    first = {each.model: each for each in reversed(found)}
    chosen = [x for x in found if first[x.model] is x and x.model[0].name not in as_it_is]
    made = Resolver(file.shapes, None, sizes, in_command).resolve(chosen)
    kept = file.shapes.keys() - {member.name for each in chosen for member in each.file}
    return Renamed(
        {name: shape for name, shape in file.shapes.items() if name in kept} | made.shapes,
        {name: each for name, each in file.moves.items() if name in kept}
        | {name: file.from_keys(each) for name, each in made.moves.items()},
    )


def _names(keys: Sequence[str], known: Sequence[Template]) -> dict[str, str]:
    """Returns the name of each key, with the one change of prefix that makes most names known."""
    texts = {template.texts for template in known}

    def name(key: str, drop: str, add: str) -> str | None:
        for each in (add + key.removeprefix(drop), key) if key.startswith(drop) else (key,):
            endings = (x for x in _SPELLINGS if each.endswith(f".{x}"))
            for option in (each, *(each.removesuffix(x) + _SPELLINGS[x] for x in endings)):
                if split(option)[0] in texts:
                    return option
        return None

    # Blocks differ only in their numbers, so one key of each kind is enough to choose by.
    samples = list({split(key)[0]: key for key in keys}.values())
    drops, adds = _prefixes(samples), _prefixes(each[0] for each in texts)
    changes = [("", ""), *((x, "") for x in drops), *(("", x) for x in adds)]
    scores = {x: len({name(key, *x) for key in samples} - {None}) for x in changes}
    best = [change for change in changes if scores[change] == max(scores.values())]
    change = best[0] if len(best) == 1 else ("", "")
    names = {key: name(key, *change) or key for key in keys}
    return names if len(set(names.values())) == len(keys) else {key: key for key in keys}


def _prefixes(names: Iterable[str]) -> list[str]:
    """Returns the first one, two and three words of the names, as far as they are no numbers."""
    found = (re.match(rf"([^.\d][^.]*\.){{{n}}}", name) for name in names for n in (1, 2, 3))
    return sorted({match[0] for match in found if match})
