"""Which piece of a file belongs to which of a model, by `names=`, by name and by order."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tlx_optim.common.text import listed
from tlx_optim.port.matches import HINT, Match, match_roles, unique, unmatched
from tlx_optim.port.names import check_distinct, renamed, sequence, spelling, stem, words
from tlx_optim.port.pieces import Layer, Piece, layers_of

Pieces = Sequence[Piece]
Pairs = list[tuple[Layer, Layer]]


@dataclass(frozen=True)
class Rules:
    containers: tuple[str, str] = ("model", "model")
    same_framework: bool = True
    #: Whether the file lists its tensors as its model did.
    is_ordered: bool = True
    #: Exact names and the order as listed. What these rules matched in a release, they still match.
    literal: bool = False


def pair_up(saved: Pieces, wanted: Pieces, names: Mapping[str, str], rules: Rules) -> list[Match]:
    """The pairs that can be made, in the model's order."""
    matches, prefixes = pinned_tensors(saved, wanted, names)
    rest = unmatched(saved, wanted, matches)
    if rules.containers == ("model", "model"):
        matches += _match_layers(layers_of(rest[0]), layers_of(rest[1]), prefixes, rules)
    else:
        matches += _match_bare(*rest, prefixes, rules)
    position = {piece.name: index for index, piece in enumerate(wanted)}
    return sorted(matches, key=lambda item: position[item.wanted.name])


def pinned_tensors(
    saved: Pieces, wanted: Pieces, names: Mapping[str, str]
) -> tuple[list[Match], dict[str, str]]:
    """What `names` says of single tensors, and the rest of it."""
    ours, theirs = _by_tensor(saved), _by_tensor(wanted)
    theirs = {x[0].labelled(name): x for name, x in theirs.items()} | theirs
    matches = []
    for old, new in names.items():
        if old in ours and len(theirs.get(new, ())) != len(ours[old]):
            raise ValueError(
                f"names= sends {old!r} to {new!r}, but the model's tensors are "
                f"{listed([x.name for x in wanted])}"
            )
        matches += [Match(*pair, "names=") for pair in zip(ours.get(old, ()), theirs.get(new, ()))]
    check_distinct(item.wanted.name for item in matches)
    return matches, {old: new for old, new in names.items() if old not in ours}


def _by_tensor(pieces: Pieces) -> dict[str, list[Piece]]:
    """A fused tensor's pieces go by its name together, and by their own alone."""
    tensors: dict[str, list[Piece]] = {}
    for piece in pieces:
        tensors.setdefault(piece.entry.name, []).append(piece)
    return tensors | {piece.name: [piece] for piece in pieces}


def pinned_layers(saved: list[Layer], wanted: list[Layer], prefixes: Mapping[str, str]) -> Pairs:
    new = renamed({x.name: x.label for x in saved}, {x.name: x.label for x in wanted}, prefixes)
    name = {x: x.name for x in wanted} | {x: new[x.name] for x in saved if x.name in new}
    return _by_name([x for x in saved if x in name], wanted, name.__getitem__)


def _match_bare(
    saved: list[Piece], wanted: list[Piece], prefixes: Mapping[str, str], rules: Rules
) -> list[Match]:
    in_model = {piece.name: piece for piece in wanted}
    new = renamed({x.name: x.name for x in saved}, {name: name for name in in_model}, prefixes)
    matches = [Match(x, in_model[new[x.name]], "names=") for x in saved if x.name in new]
    if "list" in rules.containers:
        if not rules.is_ordered:
            raise ValueError("it does not keep the order of its tensors. Pass a dict or a model")
        return matches + [Match(*x, "order") for x in zip(*unmatched(saved, wanted, matches))]
    for key in (lambda x: x.name, lambda x: spelling(x.name)):
        matches += [Match(*x, "name") for x in unique(*unmatched(saved, wanted, matches), key)]
    return matches


def _match_layers(
    saved: list[Layer], wanted: list[Layer], prefixes: Mapping[str, str], rules: Rules
) -> list[Match]:
    pinned = pinned_layers(saved, wanted, prefixes)
    saved, wanted = without(saved, wanted, pinned)
    shifted = _shifted_sequences(saved, wanted, rules.literal)

    def has_a_name(layer: Layer) -> bool:
        # A place in a graph means the same only to the framework that sorted the graph.
        is_placed = _is_listed_as_graph(layer) and layer.label != layer.name
        if is_placed and not (rules.same_framework or rules.literal):
            return False
        return (found := sequence(layer.name)) is None or found[0] not in shifted

    ours, theirs = list(filter(has_a_name, saved)), list(filter(has_a_name, wanted))
    named = _by_name(ours, theirs, lambda layer: layer.name)
    if not rules.literal:
        named += _by_name(*without(ours, theirs, named), lambda layer: spelling(layer.name))
    ways = {"names=": pinned, "name": named, "order": _by_order(saved, wanted, named, rules)}
    return [x for by, pairs in ways.items() for pair in pairs for x in match_roles(*pair, by)]


def _by_name(saved: list[Layer], wanted: list[Layer], name: Callable[[Layer], str]) -> Pairs:
    # A known layer with extra tensors counts as two layers of one name, so the kind goes first.
    pairs = unique(saved, wanted, lambda layer: (name(layer), layer.kind))
    return pairs + unique(*without(saved, wanted, pairs), name)


def _shifted_sequences(saved: list[Layer], wanted: list[Layer], literal: bool) -> set[str]:
    """Containers whose numbers mean different layers on the two sides.

    An activation takes a number in one framework and is an argument in another, so the layers "2"
    of two models have nothing to do with each other unless all the numbers agree.
    """
    if literal:
        differing = {(x.name, x.kind) for x in saved} ^ {(x.name, x.kind) for x in wanted}
        return {found[0] for name, _ in differing if (found := sequence(name))}
    sides = [_positions(side) for side in (saved, wanted)]
    return {
        container
        for container in sides[0].keys() & sides[1].keys()
        if (ours := sides[0][container]).keys() != (theirs := sides[1][container]).keys()
        or any(a and (b := theirs[place]) and a != b for place, a in ours.items())
    }


def _positions(layers: list[Layer]) -> dict[str, dict[str, str | None]]:
    """For each numbered container, the kind of layer at each position; None where that is open."""
    containers: dict[str, dict[str, str | None]] = defaultdict(dict)
    for layer in layers:
        if found := sequence(layer.name):
            container, place, is_nested = found
            containers[container][place] = None if is_nested else layer.kind
    return containers


def _by_order(saved: list[Layer], wanted: list[Layer], named: Pairs, rules: Rules) -> Pairs:
    """Pair the layers that no name has paired, where there is only one sensible way."""
    for pairs in _alignments(saved, wanted, rules):
        if set(pairs).issuperset(named):
            taken = {layer for layer, _ in named}
            return [pair for pair in pairs if pair[0] not in taken]

    # The models list their layers in different orders, so only a layer with no twin can be placed.
    ours, theirs = without(saved, wanted, named)
    open_kinds = {x.kind for x in ours} & {x.kind for x in theirs}
    rank = _ranks(saved) | _ranks(wanted)
    # With "fc1, fc2" against "fc0, fc1", even the name that agrees is in doubt.
    moved = [a for a, b in named if a.kind in open_kinds and rank[a] != rank[b]]
    stems = {stem(x.name) for x in (*ours, *theirs)}
    doubtful = {x.kind for x in moved if rules.literal or stem(x.name) in stems}
    keys: list[Callable[[Layer], Hashable]] = [
        lambda x: (x.kind, frozenset(piece.shape for piece in x.pieces)),
        lambda x: (x.kind, x.sizes),
        lambda x: x.kind,
    ]
    pairs = []
    for key in keys:
        pairs += unique(*without(ours, theirs, pairs), key)
    pairs = [pair for pair in pairs if pair[0].kind not in doubtful]
    ours, theirs = without(ours, theirs, pairs)
    if ours and len(ours) == len(theirs) and open_kinds:
        cause = "the two models list their layers in different orders"
        raise ValueError(
            f"cannot tell which of the file's layers {listed([x.label for x in ours])} is which "
            f"of the model's {listed([x.label for x in theirs])}: their names differ, and "
            f"{cause if rules.is_ordered else 'the file does not keep their order'}. {HINT}"
        )
    return pairs


def _alignments(saved: list[Layer], wanted: list[Layer], rules: Rules) -> Iterator[Pairs]:
    """The ways in which both sides can be read as one list of layers, the likelier first."""
    if not rules.is_ordered or len(saved) != len(wanted):
        return
    # A chain of layers is listed as it runs, and so is a graph.
    is_chain = any(
        all(x.owner.isdigit() and not _is_listed_as_graph(x) for x in side)
        for side in (saved, wanted)
    )
    has_a_graph = any(map(_is_listed_as_graph, (*saved, *wanted))) and not rules.literal
    ways = [list(zip(as_made(saved), as_made(wanted)))] if has_a_graph and not is_chain else []
    ways.append(listed_pairs := list(zip(saved, wanted)))
    # Unnamed layers are listed as they run, and attributes as they were written down.
    layers = (*saved, *wanted)
    is_mixed = any(x.label != x.name for x in layers) and any(words(x.owner) for x in layers)
    if has_a_graph or (is_mixed and not rules.literal):
        ways.append(list(zip(*(sorted(side, key=_signature) for side in (saved, wanted)))))
    yield from (way for way in ways if all(_signature(a) == _signature(b) for a, b in way))
    # Another shape is then named as such. A declared layout may also make up for it.
    is_shuffled = sorted(map(_signature, saved)) == sorted(map(_signature, wanted))
    if all(a.kind == b.kind for a, b in listed_pairs) and (rules.literal or not is_shuffled):
        yield listed_pairs


def _signature(layer: Layer) -> tuple[str, list[tuple[int, ...]]]:
    weights = [x for x in layer.pieces if layer.kind and x.role.endswith("weight")]
    return layer.kind or "", sorted(x.shape for x in weights) or list(layer.sizes)


def as_made(layers: list[Layer]) -> list[Layer]:
    """Kind by kind, in the order of their making."""
    moved = [x for x in layers if _is_listed_as_graph(x)]
    made = iter(sorted(moved, key=lambda x: min(piece.made or 0 for piece in x.pieces)))
    ordered = [next(made) if _is_listed_as_graph(x) else x for x in layers]
    return sorted(ordered, key=lambda x: x.kind or "")


def _is_listed_as_graph(layer: Layer) -> bool:
    return layer.pieces[0].made is not None


def _ranks(layers: list[Layer]) -> dict[Layer, int]:
    """Each layer's place among those of its kind."""
    counters: dict[str | None, Iterator[int]] = defaultdict(itertools.count)
    return {layer: next(counters[layer.kind]) for layer in layers}


def without(
    saved: list[Layer], wanted: list[Layer], pairs: Pairs
) -> tuple[list[Layer], list[Layer]]:
    taken = {layer for pair in pairs for layer in pair}
    return [x for x in saved if x not in taken], [x for x in wanted if x not in taken]
