"""Applies a mapping's entries to the names and shapes of a file and a model. No value is read."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Sizes
from tlx_optim.port.allow import Risk
from tlx_optim.port.replay import folding, moves
from tlx_optim.port.replay.moves import Move, Source
from tlx_optim.port.replay.patterns import Bracket, Name, Pattern, size_of, within
from tlx_optim.port.replay.templates import Indexed, Template, Tensors
from tlx_optim.port.replay.weight_mapping import StoredEntry
from tlx_optim.port.risks import of_cut_rows


class Instance(NamedTuple):
    """An entry at one value of its indices."""

    entry: StoredEntry
    model: tuple[Indexed, ...]
    file: tuple[Indexed, ...]


@dataclass
class Resolved:
    """The moves that fill each tensor of a model, by its name."""

    moves: dict[str, list[Move]] = field(default_factory=dict)
    shapes: dict[str, Sizes] = field(default_factory=dict)
    #: The entries that fill each tensor.
    entries: dict[str, list[StoredEntry]] = field(default_factory=dict)
    risks: list[Risk] = field(default_factory=list)
    #: The named sizes that no shape gave, and which kept the values of the proof.
    assumed: dict[str, int] = field(default_factory=dict)


def instances(entries: Sequence[StoredEntry], side: Tensors, is_model: bool) -> Iterator[Instance]:
    """Yields each entry at each value of its indices that a tensor of one side has."""
    for entry in entries:
        found = {
            frozenset(indices.items()): indices
            for name in (entry.model if is_model else entry.file)
            for indices in side.instances(name)
        }
        for indices in found.values():
            with failing_in(entry):
                if any(name.indices - indices.keys() for name in (*entry.model, *entry.file)):
                    raise ValueError("the file's names do not give all of its indices")
            model, file = (tuple(x.at(indices) for x in each) for each in (entry.model, entry.file))
            yield Instance(entry, model, file)


@contextmanager
def failing_in(entry: StoredEntry) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"the mapping's entry {entry.title!r:.400} does not fit: {error}"
        ) from None


def entry_naming(entries: Sequence[StoredEntry], name: str) -> StoredEntry | None:
    """Returns the first entry whose file side would take a tensor of this name."""
    alone = Tensors({name: ()})

    def fits(template: Template) -> bool:
        return any(True for _ in alone.named_by(template))

    return next((entry for entry in entries if any(map(fits, entry.file))), None)


class Resolver:
    """Works out the moves of instances.

    Args:
        file: The shape of each of the file's tensors.
        model: The same for the model; None if its shapes are to follow from the file's.
        stated: The sizes that the user has given, which hold at any shape.
        in_command: Whether messages are to name a command's options.
    """

    def __init__(
        self,
        file: Mapping[str, Sizes],
        model: Mapping[str, Sizes] | None,
        stated: Mapping[str, int],
        in_command: bool = False,
    ) -> None:
        self._file, self._model, self._stated, self._in_command = file, model, stated, in_command
        self._solutions: dict[object, dict[str, int]] = {}

    def resolve(self, found: Sequence[Instance], skipped: Collection[str] = ()) -> Resolved:
        """Checks that each tensor which `found` names is filled once, and all of each is used.

        The model's tensors in `skipped` get no moves.
        """
        result, risks = Resolved(), dict[Risk, None]()
        sizes = self._all_sizes(found, result.assumed)
        shapes = self._model if self._model is not None else self._model_shapes(found, sizes)
        _check_members(found, shapes, self._file)
        for instance, own in zip(found, sizes):
            for name in (x.name for x in instance.model if x.name not in skipped):
                result.shapes[name] = shapes[name]
                result.moves.setdefault(name, [])
                result.entries.setdefault(name, []).append(instance.entry)
            for name, move in self._moves(instance, own, shapes):
                if name not in skipped:
                    result.moves[name].append(move)
            risks |= dict.fromkeys([*_of_cuts(instance, own), *_of_small_rope(instance.entry, own)])
        result.risks = list(risks)
        return result

    def _all_sizes(
        self, found: Sequence[Instance], assumed: dict[str, int]
    ) -> list[dict[str, int]]:
        """A named size that the shapes of some entries give also serves the other entries."""
        first = [self._sizes(instance, {}) for instance in found]
        seen = defaultdict(set)
        for (entry, _, _), sizes in zip(found, first):
            for name in entry.pattern.named_sizes if entry.pattern else ():
                seen[name].update([sizes[name]] if name in sizes else [])
        shared = {name: min(values) for name, values in seen.items() if len(values) == 1}
        result, missing = [], dict[str, Instance]()
        for instance, sizes in zip(found, first):
            entry, more = instance.entry, shared
            if _unknown(entry.pattern, sizes):
                known = shared | sizes
                is_as_proven = all(known.get(x, size) == size for x, size in entry.proven_sizes)
                if is_as_proven and self._shapes(instance)[0] in entry.proven_shapes:
                    more = dict(entry.proven_sizes) | shared
                    assumed |= {x: size for x, size in entry.proven_sizes if x not in known}
                sizes = self._sizes(instance, {x: more[x] for x in more if x not in sizes})
            for name in _unknown(entry.pattern, sizes):
                missing.setdefault(name, instance)
            result.append(sizes)
        if missing:
            raise ValueError(self._asking_for(missing))
        return result

    def _asking_for(self, missing: Mapping[str, Instance]) -> str:
        instance = next(iter(missing.values()))
        was = [f"{x} = {size}" for x, size in instance.entry.proven_sizes if x in missing]
        proven = f" It was proven with {', '.join(was)}, at other shapes." if was else ""
        argument = f"sizes={{{', '.join(f'{json.dumps(name)}: ...' for name in missing)}}}"
        if self._in_command:
            argument = " ".join(f"--size {name}=..." for name in missing)
        return (
            f"the shapes do not give {listed(list(missing))}, for the mapping's entry "
            f"{str(instance.entry)!r:.600}.{proven} Pass {argument}"
        )

    def _shapes(self, instance: Instance) -> tuple[tuple[Sizes, ...], tuple[Sizes | None, ...]]:
        """Returns the shapes that the two sides of the instance's pattern stand for."""
        file = tuple(_shape(member, self._file, "file") for member in instance.file)
        if instance.entry.fold:
            folding.check_shapes(instance.entry.fold, instance.entry.axis, file)
        model = (
            None if self._model is None else _shape(member, self._model, "model")
            for member in instance.model
        )
        return file[:1] if instance.entry.fold else file, tuple(model)

    def _sizes(self, instance: Instance, more: Mapping[str, int]) -> dict[str, int]:
        pattern = instance.entry.pattern
        with failing_in(instance.entry):
            file, model = self._shapes(instance)
            try:
                if pattern is None:
                    if model[0] not in (None, file[0]):
                        raise ValueError("with no pattern, they must be equal")
                    return {}
                key = id(pattern), file, model, tuple(more.items())
                if key not in self._solutions:
                    self._solutions[key] = pattern.solved((*file, *model), {**more, **self._stated})
                return self._solutions[key]
            except ValueError as error:
                sides = zip(("file", "model"), (instance.file, instance.model), (file, model))
                shapes = [
                    f"the {side}'s {str(member)!r:.200} has the shape {shape}"
                    for side, members, each in sides
                    for member, shape in zip(members[:4], each)
                    if shape is not None
                ]
                used = (*pattern.axes, *pattern.named_sizes) if pattern else ()
                shapes += [f"{x} is {n}" for x, n in {**more, **self._stated}.items() if x in used]
                cause = f'in "{pattern}", {error}' if pattern else error
                raise ValueError(f"{', '.join(shapes)}, but {cause}") from None

    def _model_shapes(
        self, found: Sequence[Instance], sizes: Sequence[Mapping[str, int]]
    ) -> dict[str, Sizes]:
        """Returns the shapes that the instances make. A stack ends with its last member."""
        shapes: dict[str, Sizes] = {}
        counts: dict[str, int] = defaultdict(int)
        for instance, own in zip(found, sizes):
            pattern = instance.entry.pattern
            for index, (name, subscript) in enumerate(instance.model):
                shape = list(self._shapes(instance)[0][0])
                if pattern:
                    shape = [size_of(term, own) for term in pattern.model[index]]
                for axis, place in enumerate(subscript):
                    if place is not None:
                        shape.insert(axis, place + 1)
                before = shapes.setdefault(name, tuple(shape))
                stacked = [axis for axis, place in enumerate(subscript) if place is not None]
                shapes[name] = tuple(map(max, shape, before))
                counts[name] += 1
                is_alike = len(shape) == len(before) and all(
                    a == b or axis in stacked for axis, (a, b) in enumerate(zip(shape, before))
                )
                with failing_in(instance.entry):
                    if not is_alike:
                        raise ValueError(f"the members of {name!r:.200} differ in their shapes")
        for instance in found:
            for name, subscript in instance.model:
                sizes_of_stack = [
                    x for x, place in zip(shapes[name], subscript) if place is not None
                ]
                with failing_in(instance.entry):
                    if np.prod(sizes_of_stack, dtype=object) > counts[name]:
                        raise ValueError(f"the file lacks some members of {name!r:.200}")
        return shapes

    def _moves(
        self, instance: Instance, sizes: Mapping[str, int], shapes: Mapping[str, Sizes]
    ) -> Iterator[tuple[str, Move]]:
        entry, model, file = instance
        sources = [Source((member.name,)) for member in file]
        if entry.fold:
            names = tuple(member.name for member in file)
            sources, file = [Source(names, entry.fold, entry.axis)], file[:1]
        regions = [moves.member(self._file[name], subscript) for name, subscript in file]
        regions += [moves.member(shapes[name], subscript) for name, subscript in model]
        if entry.pattern is None:
            for move in moves.of_regions(sources[0], *regions):
                yield model[0].name, move._replace(add=entry.add)
        else:
            for source, target, *ends, runs in entry.pattern.copies(regions, sizes):
                yield (
                    model[target].name,
                    Move.of(sources[source], ends[0], ends[1], runs, entry.add),
                )


def _unknown(pattern: Pattern | None, sizes: Mapping[str, int]) -> list[str]:
    """Returns the sizes to ask for: the named ones if there are any, or else the axes."""
    axes = [name for name in pattern.axes if name not in sizes] if pattern else []
    if not (pattern and axes):
        return []
    named = [name for name in pattern.named_sizes if name not in sizes]
    return named or [name for name in axes if name.endswith("size")] or axes


def _shape(member: Indexed, shapes: Mapping[str, Sizes], side: str) -> Sizes:
    if member.name not in shapes:
        raise ValueError(f"the {side} has no {member.name!r:.200}")
    shape, subscript = shapes[member.name], member.subscript
    if len(subscript) > len(shape) or any((x or 0) >= size for x, size in zip(subscript, shape)):
        raise ValueError(f"the {side} has no {str(member)!r:.200}, as that has the shape {shape}")
    return moves.member(shape, subscript).shape if subscript else shape


def _check_members(
    found: Sequence[Instance], model: Mapping[str, Sizes], file: Mapping[str, Sizes]
) -> None:
    """Raises a ValueError if a member of a stack is left over, or one of a model's comes twice."""
    for is_model, shapes in ((True, model), (False, file)):
        claims: dict[str, list[tuple[Indexed, StoredEntry]]] = defaultdict(list)
        for instance in found:
            for member in instance.model if is_model else instance.file:
                claims[member.name].append((member, instance.entry))
        for name, each in claims.items():
            axes = {i for x, _ in each for i, place in enumerate(x.subscript) if place is not None}
            shape = [size if axis in axes else 1 for axis, size in enumerate(shapes[name])]
            owners = np.full(shape, -1)
            for index, (member, entry) in enumerate(each):
                selected = moves.as_index(member.subscript)
                if is_model and owners[selected].max() >= 0:
                    other = each[owners[selected].max()][1]
                    raise ValueError(
                        f"two entries of the mapping fill the model's {str(member)!r:.200}: "
                        f"{other.title!r:.400} and {entry.title!r:.400}"
                    )
                owners[selected] = index
            if owners.min() < 0:
                first = enumerate(np.argwhere(owners < 0)[0].tolist()[: max(axes) + 1])
                left = str(Indexed(name, tuple(x if axis in axes else None for axis, x in first)))
                fault = "nothing fills the model's" if is_model else "the model has no place for"
                with failing_in(each[0][1]):
                    raise ValueError(f"{fault} {left!r:.200}")


def _of_small_rope(entry: StoredEntry, sizes: Mapping[str, int]) -> Iterator[Risk]:
    """For 4 values, halves to pairs is the same reordering as pairs to halves."""
    proven = (size for name, size in entry.proven_sizes if name.startswith(("head", "rotary")))
    if sizes.get("half", 2) != 2 and min(proven, default=0) == 4:
        finding = (
            "the mapping was proven with a RoPE that turns 4 values of each head, which does not "
            "show which model has halves and which has pairs"
        )
        yield Risk("order", finding, "Prove it with larger heads, of which RoPE turns at least 8")


def _of_cuts(instance: Instance, sizes: Mapping[str, int]) -> Iterator[Risk]:
    """A named cut or padding takes any size, and so would hide a table that is too short."""
    pattern = instance.entry.pattern
    for term in within(pattern.dims) if pattern and pattern.one_sided else ():
        if pattern and isinstance(term, Bracket) and term.is_sum:
            names = [x.text for x in term.items if isinstance(x, Name)]
            lost = sum(sizes[name] for name in names if name in pattern.one_sided)
            size = size_of(term, sizes)
            yield from of_cut_rows(size - lost, size, instance.model[0].name)
