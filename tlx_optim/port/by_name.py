"""Matches a file's tensors with a model's by `names=`, by their names and by their order."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Sizes
from tlx_optim.port import feature_maps, risks, settings
from tlx_optim.port.conversion import convert
from tlx_optim.port.mapping import Matching
from tlx_optim.port.matches import (
    HINT,
    GivenNames,
    LayerPairs,
    Match,
    Sides,
    match_roles,
    namesakes,
    unique,
    unmatched,
    unpaired,
)
from tlx_optim.port.names import sequence, spelling, stem, words
from tlx_optim.port.pieces import Layer, Piece, in_order_made, layers_of, pieces_of, whole


def match_by_name(sides: Sides, names: Mapping[str, str]) -> Matching:
    """Matches all that can be matched. Only a mistake in `names` raises an error."""
    saved, wanted = _pieces(sides, names)
    # A buffer that nothing in the model could take must not disturb the order.
    sizes = {piece.sizes for piece in wanted if not piece.kind}
    needed = [x for x in saved if not x.is_loose_buffer or x.sizes in sizes]
    matcher = _Matcher(needed, wanted, sides, names)
    matcher.given.check()
    matches, of_norms = feature_maps.with_norms_reordered(matcher.matches, sides.same_framework)
    matching = Matching.of(matches, saved, wanted, sides)
    matching.problems = matcher.problems
    of_settings, matching.notes = settings.judge(settings.differences(matches), sides.saved)
    matching.risks = [*of_norms, *risks.without_a_probe(matches, saved, sides), *of_settings]
    return matching


def _pieces(sides: Sides, names: Mapping[str, str]) -> tuple[list[Piece], list[Piece]]:
    """Returns the pieces of both sides: the parts of each tensor, unless it must move whole.

    A layer moves whole if the user has declared the layout of one of its tensors, or if its own
    framework takes it back and only one side says what its parts are.
    """
    saved, wanted = sides.saved.entries, sides.wanted.entries
    if not sides.are_models:
        return list(map(whole, saved)), list(map(whole, wanted))
    uncut_in_file, uncut_in_model = set[str](), {x.name for x in wanted if x.declared}
    has_unknown = any(not (x.kind or x.parts) for x in (*saved, *wanted))
    by_owner: dict[str, list[Match]] = defaultdict(list)
    if uncut_in_model or (sides.same_framework and has_unknown):
        as_stored = _Matcher(list(map(whole, saved)), list(map(whole, wanted)), sides, names)
        for match in as_stored.matches:
            by_owner[match.wanted.owner_name].append(match)
    for matches in by_owner.values():
        needs_whole = any(_must_move_whole(match, sides) for match in matches)
        if needs_whole and all(_can_move_whole(match, sides) for match in matches):
            uncut_in_file.update(match.saved.name for match in matches)
            uncut_in_model.update(match.wanted.name for match in matches)
    return pieces_of(saved, uncut_in_file), pieces_of(wanted, uncut_in_model)


def _must_move_whole(match: Match, sides: Sides) -> bool:
    saved, wanted = match.saved, match.wanted
    only_one_has_parts = bool(saved.parts) != bool(wanted.parts) and not (saved.kind or wanted.kind)
    return wanted.declared or (sides.same_framework and only_one_has_parts)


def _can_move_whole(match: Match, sides: Sides) -> bool:
    kinds = {piece.parts[0].kind for piece in (match.saved, match.wanted) if piece.parts}
    return (match.wanted.declared or len(kinds) < 2) and not convert(match, sides).problem


class _Matcher:
    """Makes the matches that it can, in the model's order, and lists why it could not make more."""

    def __init__(
        self, saved: list[Piece], wanted: list[Piece], sides: Sides, names: Mapping[str, str]
    ) -> None:
        self._sides = sides
        self.given = GivenNames(names, saved, wanted)
        self.problems: list[str] = []
        rest = unmatched(saved, wanted, self.given.tensors)
        found = self._layers(*map(layers_of, rest)) if sides.are_models else self._bare(*rest)
        place = {piece.name: index for index, piece in enumerate(wanted)}
        self.matches = sorted(self.given.tensors + found, key=lambda x: place[x.wanted.name])

    def _bare(self, saved: list[Piece], wanted: list[Piece]) -> list[Match]:
        """Matches weights that have no layers: those of a list by order, and others by name."""
        in_model = {piece.name: piece for piece in wanted}
        new = self.given.renamed({x.name: x.name for x in saved}, {x: x for x in in_model})
        matches = [Match(x, in_model[new[x.name]], "names=") for x in saved if x.name in new]
        if "list" not in (self._sides.saved.container, self._sides.wanted.container):
            for key in (lambda x: x.name, lambda x: spelling(x.name)):
                pairs = unique(*unmatched(saved, wanted, matches), key)
                matches += [Match(*pair, "name") for pair in pairs]
        elif self._sides.saved.is_ordered:
            matches += [Match(*pair, "order") for pair in zip(*unmatched(saved, wanted, matches))]
        else:
            self.problems.append(
                "it does not keep the order of its tensors. Pass a dict or a model"
            )
        return matches

    def _layers(self, saved: list[Layer], wanted: list[Layer]) -> list[Match]:
        given = self.given.layers(saved, wanted)
        saved, wanted = unpaired(saved, wanted, given)
        named = self._by_name(saved, wanted)
        ways = {"names=": given, "name": named, "order": self._by_order(saved, wanted, named)}
        matches = []
        for by, pairs in ways.items():
            for old, new in pairs:
                if old.kind and new.kind and old.kind != new.kind:
                    self.problems.append(
                        f"{old.label!r} is a {old.kind} layer in the file, but {new.label!r} is a "
                        f"{new.kind} layer in the model"
                    )
                else:
                    matches += match_roles(old, new, by)
        return matches

    def _by_name(self, saved: list[Layer], wanted: list[Layer]) -> LayerPairs:
        shifted = _shifted_containers(saved, wanted)

        def has_a_name(layer: Layer) -> bool:
            # A place in a graph means the same only to the framework that sorted the graph.
            if layer.is_in_graph and layer.label != layer.name and not self._sides.same_framework:
                return False
            numbered = sequence(layer.name)
            return numbered is None or numbered.container not in shifted

        saved, wanted = list(filter(has_a_name, saved)), list(filter(has_a_name, wanted))
        pairs = namesakes(saved, wanted, lambda layer: layer.name)
        return pairs + namesakes(*unpaired(saved, wanted, pairs), lambda x: spelling(x.name))

    def _by_order(self, saved: list[Layer], wanted: list[Layer], named: LayerPairs) -> LayerPairs:
        """Pairs the layers that no name has paired, where there is only one sensible way."""
        is_ordered = self._sides.saved.is_ordered
        if is_ordered and len(saved) == len(wanted):
            for pairs in _alignments(saved, wanted):
                if set(pairs).issuperset(named):
                    taken = {layer for layer, _ in named}
                    return [pair for pair in pairs if pair[0] not in taken]
        pairs = _one_of_a_kind(saved, wanted, named)
        unused, unfilled = unpaired(saved, wanted, named + pairs)
        if len(unused) == len(unfilled) and {x.kind for x in unused} & {x.kind for x in unfilled}:
            cause = "the two models list their layers in different orders"
            self.problems.append(
                f"cannot tell which of the file's layers {listed([x.label for x in unused])} is "
                f"which of the model's {listed([x.label for x in unfilled])}: their names differ, "
                f"and {cause if is_ordered else 'the file does not keep their order'}. {HINT}"
            )
        return pairs


def _shifted_containers(saved: list[Layer], wanted: list[Layer]) -> set[str]:
    """Returns the containers whose numbers mean different layers on the two sides.

    An activation takes a number in one framework and is an argument in another, so the layers "2"
    of two models have nothing to do with each other unless all the numbers agree.
    """
    in_file, in_model = _kinds_by_position(saved), _kinds_by_position(wanted)
    shifted = set()
    for container in in_file.keys() & in_model.keys():
        old, new = in_file[container], in_model[container]
        if old.keys() != new.keys() or any(old[x] and new[x] and old[x] != new[x] for x in old):
            shifted.add(container)
    return shifted


def _kinds_by_position(layers: list[Layer]) -> dict[str, dict[str, str | None]]:
    """Returns the kind of layer at each position of each numbered container; None for a block."""
    containers: dict[str, dict[str, str | None]] = defaultdict(dict)
    for layer in layers:
        if numbered := sequence(layer.name):
            kind = None if numbered.is_nested else layer.kind
            containers[numbered.container][numbered.position] = kind
    return containers


def _alignments(saved: list[Layer], wanted: list[Layer]) -> Iterator[LayerPairs]:
    """Yields the ways to read both sides as one list of layers, the likeliest first."""
    layers, as_listed = (*saved, *wanted), list(zip(saved, wanted))
    has_a_graph = any(x.is_in_graph for x in layers)
    # A chain of layers is listed as it runs, and so is a graph.
    has_a_chain = any(
        all(x.owner.isdigit() and not x.is_in_graph for x in side) for side in (saved, wanted)
    )
    ways = [as_listed]
    if has_a_graph and not has_a_chain:
        ways.insert(0, list(zip(in_order_made(saved), in_order_made(wanted))))
    # Unnamed layers are listed as they run, and attributes as they were written down.
    is_mixed = any(x.label != x.name for x in layers) and any(words(x.owner) for x in layers)
    if has_a_graph or is_mixed:
        ways.append(list(zip(sorted(saved, key=_signature), sorted(wanted, key=_signature))))
    yield from (way for way in ways if all(_signature(a) == _signature(b) for a, b in way))
    # Layers whose shapes differ are paired too: the error then names the shapes, or a declared
    # layout makes up for them.
    is_shuffled = sorted(map(_signature, saved)) == sorted(map(_signature, wanted))
    if all(a.kind == b.kind for a, b in as_listed) and not is_shuffled:
        yield as_listed


def _signature(layer: Layer) -> tuple[str, list[Sizes]]:
    weights = [x for x in layer.pieces if layer.kind and x.role.endswith("weight")]
    return layer.kind or "", sorted(x.shape for x in weights) or list(layer.sizes)


def _one_of_a_kind(saved: list[Layer], wanted: list[Layer], named: LayerPairs) -> LayerPairs:
    """Where the two orders differ, pairs each layer that no other on its side looks like."""
    unused, unfilled = unpaired(saved, wanted, named)
    keys: list[Callable[[Layer], Hashable]] = [
        lambda x: (x.kind, frozenset(piece.shape for piece in x.pieces)),
        lambda x: (x.kind, x.sizes),
        lambda x: x.kind,
    ]
    pairs: LayerPairs = []
    for key in keys:
        pairs += unique(*unpaired(unused, unfilled, pairs), key)
    # With "fc1, fc2" against "fc0, fc1", even the name that agrees may mean another layer.
    rank = _ranks(saved) | _ranks(wanted)
    stems = {stem(x.name) for x in (*unused, *unfilled)}
    renumbered = {a.kind for a, b in named if rank[a] != rank[b] and stem(a.name) in stems}
    return [pair for pair in pairs if pair[0].kind not in renumbered]


def _ranks(layers: Sequence[Layer]) -> dict[Layer, int]:
    """Returns each layer's place among those of its kind."""
    counters: dict[str | None, Iterator[int]] = defaultdict(itertools.count)
    return {layer: next(counters[layer.kind]) for layer in layers}
