"""Writes the entries of many blocks or experts once, with an index in place of their numbers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from tlx_optim.port.replay.templates import Number, Template, Tensors
from tlx_optim.port.replay.weight_mapping import StoredEntry

#: Which name of an entry, and which of its numbers.
Place = tuple[int, int]


def with_indices(
    literal: Sequence[StoredEntry], file: Tensors, model: Tensors, by_file: bool
) -> list[StoredEntry]:
    """Returns entries that stand for just the `literal` ones, on these two sides.

    Args:
        literal: Entries with no index.
        file: The file's tensors.
        model: The model's tensors.
        by_file: Whether a replay will go by the names that a file has, and not by a model's.
    """

    def count(entry: StoredEntry) -> int:
        """Returns how many instances the entry has here."""
        names, side = (entry.file, file) if by_file or not entry.model else (entry.model, model)
        return len({frozenset(x.items()) for name in names for x in side.instances(name)})

    def merged(entries: Sequence[StoredEntry]) -> Iterator[StoredEntry]:
        varying = _varying(entries)
        lone = [places for places in varying if not _is_in_every_name(places, entries[0])]
        if not lone:
            shapes = dict.fromkeys(x for entry in entries for x in entry.proven_shapes)
            entry = replace(_indexed(entries[0], varying), proven_shapes=tuple(shapes))
            if len(entries) == 1 or count(entry) == len(entries):
                yield entry
                return
        # One number stays as it is: one that has no partner, or else the least likely index.
        choices = (_parted(entries, places[0]) for places in lone or reversed(varying))
        for part in min(choices, key=len):
            yield from merged(part)

    alike = defaultdict(list)
    for entry in literal:
        alike[replace(_with(entry, lambda _: Number(0)), proven_shapes=())].append(entry)
    result = [entry for entries in alike.values() for entry in merged(entries)]
    shown = {_signature(entry, places) for entry in result for places in _index_places(entry)}
    for number, entry in enumerate(result):
        # A first block that is unlike the rest has one number, which other entries show to vary.
        for places in _constant_places(entry, shown):
            wider = _indexed(result[number], [places])
            if count(wider) == count(entry):
                result[number] = wider
    return result


def _names(entry: StoredEntry) -> tuple[Template, ...]:
    return (*entry.model, *entry.file)


def _numbers(entry: StoredEntry) -> dict[Place, Number]:
    return {
        (i, j): x for i, name in enumerate(_names(entry)) for j, x in enumerate(name.all_numbers)
    }


def _with(entry: StoredEntry, number_at: Callable[[Place], Number]) -> StoredEntry:
    numbers = map(number_at, _numbers(entry))
    names = [name.with_numbers(numbers) for name in _names(entry)]
    count = len(entry.model)
    return replace(entry, model=tuple(names[:count]), file=tuple(names[count:]))


def _varying(entries: Sequence[StoredEntry]) -> list[list[Place]]:
    """Groups the places whose numbers differ between the entries, and all by the same amounts."""
    rows, groups = list(map(_numbers, entries)), defaultdict(list)
    for place, first in rows[0].items():
        steps = tuple(row[place].offset - first.offset for row in rows)
        if any(steps):
            groups[steps].append(place)
    return list(groups.values())


def _is_in_every_name(places: Sequence[Place], entry: StoredEntry) -> bool:
    return len({name for name, _ in places}) == len(_names(entry))


def _parted(entries: Sequence[StoredEntry], place: Place) -> list[list[StoredEntry]]:
    parts = defaultdict(list)
    for entry in entries:
        parts[_numbers(entry)[place]].append(entry)
    return list(parts.values())


def _indexed(entry: StoredEntry, groups: Sequence[Sequence[Place]]) -> StoredEntry:
    """Puts an index at the places of each group, and names all indices in their order."""
    numbers = _numbers(entry)
    for group, places in enumerate(groups):
        least = min(numbers[place].offset for place in places)
        numbers |= {x: Number(numbers[x].offset - least, str(group)) for x in places}
    order = list(dict.fromkeys(number.letter for number in numbers.values() if number.letter))
    letters = {x: "ijk"[n] if n < 3 else f"i{n}" for n, x in enumerate(order)} | {"": ""}
    return _with(entry, lambda x: numbers[x]._replace(letter=letters[numbers[x].letter]))


def _index_places(entry: StoredEntry) -> list[list[Place]]:
    groups = defaultdict(list)
    for place, number in _numbers(entry).items():
        groups[number.letter].append(place)
    return [places for index, places in groups.items() if index]


def _signature(entry: StoredEntry, places: Sequence[Place]) -> frozenset[object]:
    """Returns the side, the start of the name and the offset at each place of one index."""
    numbers, names = _numbers(entry), _names(entry)
    least = min(numbers[place].offset for place in places)
    return frozenset(
        (i < len(entry.model), names[i].texts[: j + 1], numbers[i, j].offset - least)
        for i, j in places
    )


def _constant_places(entry: StoredEntry, shown: set[frozenset[object]]) -> Iterator[list[Place]]:
    """Yields the places, one in each name, of a number that other entries have as an index."""
    names, numbers = _names(entry), _numbers(entry)
    for ours, theirs in product(range(len(names[0].numbers)), range(len(names[-1].numbers))):
        places = [(i, ours if i < len(entry.model) else theirs) for i in range(len(names))]
        is_constant = all(x in numbers and not numbers[x].letter for x in places)
        if is_constant and _signature(entry, places) in shown:
            yield places
