"""Which tensor of a file belongs to which tensor of a model."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.text import listed

_HINT = 'Pair them with names={"name in the file": "name in the model"}.'
T = TypeVar("T")
Entries = Sequence[Entry]


class Match(NamedTuple):
    saved: Entry
    wanted: Entry
    by: str


@dataclass(eq=False)
class _Layer:
    name: str
    kind: str | None
    entries: list[Entry] = field(default_factory=list)


_Pairs = list[tuple[_Layer, _Layer]]


def match(
    saved: Entries, wanted: Entries, containers: tuple[str, str], names: Mapping[str, str] | None
) -> list[Match]:
    """Pair the tensors up, in the model's order. One that is left over is an error."""
    matches = pair_up(saved, wanted, containers, names)
    unused, unfilled = (
        [entry.name for entry in side if not entry.is_optional]
        for side in unmatched(saved, wanted, matches)
    )
    if unused or unfilled:
        faults = [f"the file has no value for {listed(unfilled)}"] if unfilled else []
        faults += [f"the model has no place for {listed(unused)}"] if unused else []
        raise ValueError(", and ".join(faults) + (f". {_HINT}" if unused and unfilled else ""))
    return matches


def pair_up(
    saved: Entries, wanted: Entries, containers: tuple[str, str], names: Mapping[str, str] | None
) -> list[Match]:
    """The pairs that can be made: by `names`, else by name, else by order."""
    names = _checked(names)
    matches = _pinned_tensors(saved, wanted, names)
    pinned = {item.saved.name for item in matches}
    prefixes = {old: new for old, new in names.items() if old not in pinned}
    rest = unmatched(saved, wanted, matches)
    if containers == ("model", "model"):
        matches += _match_layers(_layers(rest[0]), _layers(rest[1]), prefixes)
    else:
        matches += _match_bare(*rest, prefixes, by_position="list" in containers)
    position = {entry.name: index for index, entry in enumerate(wanted)}
    return sorted(matches, key=lambda item: position[item.wanted.name])


def _checked(names: Mapping[str, str] | None) -> Mapping[str, str]:
    if names is None:
        return {}
    if not isinstance(names, Mapping) or not all(
        isinstance(name, str) for pair in names.items() for name in pair
    ):
        raise TypeError(f"names must map names in the file to names in the model, got {names!r}")
    return names


def unmatched(
    saved: Entries, wanted: Entries, matches: Sequence[Match]
) -> tuple[list[Entry], list[Entry]]:
    used, filled = {m.saved.name for m in matches}, {m.wanted.name for m in matches}
    return [e for e in saved if e.name not in used], [e for e in wanted if e.name not in filled]


def _pinned_tensors(saved: Entries, wanted: Entries, names: Mapping[str, str]) -> list[Match]:
    in_model = {entry.name: entry for entry in wanted}
    matches = []
    for entry in saved:
        if entry.name in names:
            if names[entry.name] not in in_model:
                raise ValueError(
                    f"names= sends {entry.name!r} to {names[entry.name]!r}, but the model's "
                    f"tensors are {listed(list(in_model))}"
                )
            matches.append(Match(entry, in_model[names[entry.name]], "names="))
    _check_distinct(item.wanted.name for item in matches)
    return matches


def _check_distinct(targets: Iterable[str]) -> None:
    for target, count in Counter(targets).items():
        if count > 1:
            raise ValueError(f"names= sends {count} things of the file to {target!r}")


def _renamed(
    saved: Sequence[str], wanted: Sequence[str], prefixes: Mapping[str, str]
) -> dict[str, str]:
    """The model's name for each saved name under one of `prefixes`. The longest prefix wins."""
    in_model, renamed, used = set(wanted), {}, set()
    for name in saved:
        under = [old for old in prefixes if not old or f"{name}.".startswith(f"{old}.")]
        if under:
            old = max(under, key=len)
            new = f"{prefixes[old]}.{name[len(old) :].lstrip('.')}".strip(".")
            if new in in_model:
                renamed[name] = new
                used.add(old)
    for old, new in prefixes.items():
        if old not in used:
            raise ValueError(
                f"names= sends {old!r} to {new!r}, which pairs nothing up. The file has "
                f"{listed(saved)}, and the model {listed(wanted)}"
            )
    _check_distinct(renamed.values())
    return renamed


def _match_bare(
    saved: list[Entry], wanted: list[Entry], prefixes: Mapping[str, str], *, by_position: bool
) -> list[Match]:
    in_model = {entry.name: entry for entry in wanted}
    renamed = _renamed([entry.name for entry in saved], list(in_model), prefixes)
    matches = [Match(e, in_model[renamed[e.name]], "names=") for e in saved if e.name in renamed]
    saved, wanted = unmatched(saved, wanted, matches)
    if by_position:
        return matches + [Match(ours, theirs, "order") for ours, theirs in zip(saved, wanted)]
    return matches + [Match(*pair, "name") for pair in _unique(saved, wanted, lambda e: e.name)]


def _layers(entries: Entries) -> list[_Layer]:
    layers: dict[tuple[str, str | None], _Layer] = {}
    for entry in entries:
        key = (entry.layer, entry.kind)
        layers.setdefault(key, _Layer(*key)).entries.append(entry)
    return list(layers.values())


def _match_layers(
    saved: list[_Layer], wanted: list[_Layer], prefixes: Mapping[str, str]
) -> list[Match]:
    renamed = _renamed([x.name for x in saved], [x.name for x in wanted], prefixes)
    pinned = _by_name([x for x in saved if x.name in renamed], wanted, renamed)
    saved, wanted = _without(saved, wanted, pinned)
    shifted = _shifted_sequences(saved, wanted)
    named = _by_name([x for x in saved if _sequence(x.name) not in shifted], wanted, {})
    ways = {"names=": pinned, "name": named, "order": _by_order(saved, wanted, named)}
    return [x for by, pairs in ways.items() for pair in pairs for x in _match_roles(*pair, by)]


def _by_name(saved: list[_Layer], wanted: list[_Layer], renamed: Mapping[str, str]) -> _Pairs:
    # A known layer with extra tensors counts as two layers of one name, so the kind goes first.
    name = {layer: layer.name for layer in wanted}
    name |= {layer: renamed.get(layer.name, layer.name) for layer in saved}
    pairs = _unique(saved, wanted, lambda layer: (name[layer], layer.kind))
    return pairs + _unique(*_without(saved, wanted, pairs), name.__getitem__)


def _sequence(name: str) -> str | None:
    """The container that numbers this layer: "blocks" for "blocks.2.conv"."""
    parts = name.split(".")
    return next((".".join(parts[:i]) for i, part in enumerate(parts) if part.isdigit()), None)


def _shifted_sequences(saved: list[_Layer], wanted: list[_Layer]) -> set[str]:
    """Containers whose numbers mean different layers on the two sides.

    An activation takes a number in one framework and is an argument in another, so the layers "2"
    of two models have nothing to do with each other unless all the numbers agree.
    """
    differing = {(x.name, x.kind) for x in saved} ^ {(x.name, x.kind) for x in wanted}
    return {container for name, _ in differing if (container := _sequence(name)) is not None}


def _by_order(saved: list[_Layer], wanted: list[_Layer], named: _Pairs) -> _Pairs:
    """Pair the layers that no name has paired, where there is only one sensible way."""
    ours, theirs = _without(saved, wanted, named)
    aligned = set(zip(saved, wanted))
    if [x.kind for x in saved] == [x.kind for x in wanted] and aligned.issuperset(named):
        return list(zip(ours, theirs))

    # The models list their layers in different orders, so only a layer with no twin can be placed.
    open_kinds = {x.kind for x in ours} & {x.kind for x in theirs}
    rank = _ranks(saved) | _ranks(wanted)
    # With "fc1, fc2" against "fc0, fc1", even the name that agrees is in doubt.
    doubtful = {a.kind for a, b in named if a.kind in open_kinds and rank[a] != rank[b]}
    pairs = _unique(ours, theirs, lambda x: (x.kind, frozenset(e.shape for e in x.entries)))
    pairs += _unique(*_without(ours, theirs, pairs), lambda x: x.kind)
    pairs = [pair for pair in pairs if pair[0].kind not in doubtful]
    ours, theirs = _without(ours, theirs, pairs)
    if ours and len(ours) == len(theirs) and open_kinds:
        raise ValueError(
            f"cannot tell which of the file's layers {listed([x.name for x in ours])} is which "
            f"of the model's {listed([x.name for x in theirs])}: their names differ, and the "
            f"two models list their layers in different orders. {_HINT}"
        )
    return pairs


def _ranks(layers: list[_Layer]) -> dict[_Layer, int]:
    """Each layer's place among those of its kind."""
    counters: dict[str | None, Iterator[int]] = defaultdict(itertools.count)
    return {layer: next(counters[layer.kind]) for layer in layers}


def _match_roles(saved: _Layer, wanted: _Layer, by: str) -> list[Match]:
    if saved.kind and wanted.kind and saved.kind != wanted.kind:
        raise ValueError(
            f"{saved.name!r} is a {saved.kind} layer in the file, but {wanted.name!r} is a "
            f"{wanted.kind} layer in the model"
        )
    matches = [Match(*p, by) for p in _unique(saved.entries, wanted.entries, lambda e: e.role)]
    ours, theirs = unmatched(saved.entries, wanted.entries, matches)
    # An unknown layer's roles are only its attribute names, which frameworks spell differently.
    if len(ours) == len(theirs) == 1 and not (saved.kind and wanted.kind):
        matches.append(Match(ours[0], theirs[0], "order"))
    return matches


def _unique(
    saved: Sequence[T], wanted: Sequence[T], key: Callable[[T], Hashable]
) -> list[tuple[T, T]]:
    """The pairs whose key occurs exactly once on each side."""
    sides: dict[Hashable, tuple[list[T], list[T]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((saved, wanted)):
        for item in items:
            sides[key(item)][side].append(item)
    return [(a[0], b[0]) for a, b in sides.values() if len(a) == len(b) == 1]


def _without(
    saved: list[_Layer], wanted: list[_Layer], pairs: _Pairs
) -> tuple[list[_Layer], list[_Layer]]:
    taken = {layer for pair in pairs for layer in pair}
    return [x for x in saved if x not in taken], [x for x in wanted if x not in taken]
