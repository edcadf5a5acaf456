"""Shell-style patterns over the names of weights, and the groups that they make."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from tlx_optim.common import arguments
from tlx_optim.common.aliases import Param, Weights, WeightSource
from tlx_optim.weights import ModelWeights, named_weights

Pattern = str | Callable[[str, Param], bool]
#: The places of a group's weights, and its settings.
Selection = tuple[Sequence[int], Mapping[str, Any]]


class Names:
    """The names of some weights, indexed so that a pattern for each layer takes linear time."""

    def __init__(self, names: Sequence[str | None]) -> None:
        self.count, self.are_complete = len(names), None not in names
        #: Where each name stands in the list.
        self.places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            if name is not None:
                self.places.setdefault(name, []).append(place)

    def matching(self, pattern: str) -> list[int]:
        """Returns the places of the names that `pattern` matches, and raises if there is none."""
        found = {pattern, *(x for x in self._candidates(pattern) if fnmatchcase(x, pattern))}
        places = sorted(place for name in found for place in self.places.get(name, ()))
        if places:
            return places
        advice = arguments.suggestion(pattern, self.places)
        raise ValueError(f"the pattern {pattern!r} matches no weight. {advice}")

    def _candidates(self, pattern: str) -> Collection[str]:
        """Returns the names that have the rarest run of plain characters in the pattern."""
        plain = re.split(r"[*?]", pattern.partition("[")[0])
        runs = [run for text in plain for run in _runs(text)]
        return min((self._by_run.get(run, ()) for run in runs), key=len, default=self.places)

    @cached_property
    def _by_run(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.places:
            for run in _runs(name):
                index[run].append(name)
        return index


def _runs(text: str) -> set[str]:
    """Every run of three, four and six characters. They tell one layer's number from another's."""
    return {text[i : i + size] for size in (3, 4, 6) for i in range(len(text) - size + 1)}


def groups(
    model: WeightSource, patterns: Mapping[Pattern, Mapping[str, Any]], merge: bool = False
) -> list[dict[str, Any]]:
    """Make groups for `params=` from patterns over the names of weights.

    Args:
        model: A framework's model, or a dict of name to weight.
        patterns: Maps each pattern to the settings of its weights. A pattern is shell-style text,
            such as `"*.bias"`, or a function of (name, weight). One that matches nothing is an
            error.
        merge: Whether a weight takes the settings of every pattern that matches it, in order, and
            not only those of the last.

    Returns:
        The groups. Weights that no pattern matches come first, in a group with no overrides.

    Example:
        >>> import numpy as np, tlx_optim
        >>> model = {"fc.weight": np.ones((2, 2)), "fc.bias": np.zeros(2)}
        >>> groups = tlx_optim.groups(model, {"*.bias": {"weight_decay": 0}})
        >>> opt = tlx_optim.AdamW(weight_decay=0.1, params=groups)
        >>> [group["weight_decay"] for group in opt.param_groups]
        [0.1, 0.0]
    """
    if not isinstance(patterns, Mapping):
        raise TypeError(f"patterns must be a dict of pattern to settings, got {patterns!r}")
    named = {each.name: each for each in named_weights(model, "model") if each.name is not None}
    weights = {name: each.param for name, each in named.items()}
    if not weights:
        raise TypeError("patterns need names: pass a model, or a dict of name to weight")
    selections: list[Selection] = []
    names = Names(list(weights))
    for pattern, settings in patterns.items():
        if not isinstance(settings, Mapping) or "params" in settings:
            raise TypeError(f"the pattern {pattern!r} needs a dict of settings, got {settings!r}")
        selections.append((_selected(pattern, weights, names), settings))
    if arguments.flag("merge", merge):
        selections = merged(selections)
    built = partition(list(named.values()), selections)
    return [group | {"params": ModelWeights(group["params"])} for group in built]


def _selected(pattern: Pattern, weights: Mapping[str, Param], names: Names) -> list[int]:
    if isinstance(pattern, str):
        return names.matching(pattern)
    if not callable(pattern):
        raise TypeError(f"a pattern is text, or a function of (name, weight); got {pattern!r}")
    places = [place for place, named in enumerate(weights.items()) if pattern(*named)]
    if places:
        return places
    raise ValueError(f"the pattern {getattr(pattern, '__name__', pattern)!r} matches no weight")


def merged(selections: Sequence[Selection]) -> list[Selection]:
    """Returns one selection for each set of patterns that some weight matches."""
    matched: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for index, (places, _) in enumerate(selections):
        for place in places:
            matched[place] += (index,)
    alike = defaultdict(list)
    for place in sorted(matched):
        alike[matched[place]].append(place)
    return [
        (alike[indices], {key: x for i in indices for key, x in selections[i][1].items()})
        for indices in sorted(alike)
    ]


def matches(name: str, pattern: str) -> bool:
    """A name also matches itself, though it may hold brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def partition(weights: Weights, selections: Sequence[Selection]) -> list[dict[str, Any]]:
    """Give each weight to the last selection that has it. Those that none has go first.

    A selection that loses all its weights is left out. One that had none keeps its place.
    """
    every: list[Selection] = [(range(len(weights)), {}), *selections]
    owners = {place: index for index, (places, _) in enumerate(every) for place in places}
    built = []
    for index, (places, settings) in enumerate(every):
        own = [weights[place] for place in dict.fromkeys(places) if owners[place] == index]
        if own or not places:
            built.append({"params": own, **settings})
    return built
