"""Shell-style patterns over the names of weights, and the groups that they make."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tlx_optim import arguments
from tlx_optim.aliases import Param, Weights
from tlx_optim.model.weights import named_weights

Pattern = str | Callable[[str, Param], bool]
#: The places of a group's weights, and its settings.
Selection = tuple[Sequence[int], Mapping[str, Any]]


def groups(
    model: Any, patterns: Mapping[Pattern, Mapping[str, Any]], merge: bool = False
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
    """
    if not isinstance(patterns, Mapping):
        raise TypeError(f"patterns must be a dict of pattern to settings, got {patterns!r}")
    weights = {name: weight for name, weight in named_weights(model, "model") if name is not None}
    if not weights:
        raise TypeError("patterns need names: pass a model, or a dict of name to weight")
    selections: list[Selection] = []
    for pattern, settings in patterns.items():
        if not isinstance(settings, Mapping) or "params" in settings:
            raise TypeError(f"the pattern {pattern!r} needs a dict of settings, got {settings!r}")
        selections.append((_selected(pattern, weights), settings))
    if arguments.flag("merge", merge):
        selections = merged(selections)
    built = partition(list(weights.items()), selections)
    return [group | {"params": dict(group["params"])} for group in built]


def _selected(pattern: Pattern, weights: Mapping[str, Param]) -> list[int]:
    if isinstance(pattern, str):
        return matching(pattern, list(weights))
    if not callable(pattern):
        raise TypeError(f"a pattern is text, or a function of (name, weight); got {pattern!r}")
    if places := [place for place, named in enumerate(weights.items()) if pattern(*named)]:
        return places
    raise ValueError(f"the pattern {getattr(pattern, '__name__', pattern)!r} matches no weight")


def merged(selections: Sequence[Selection]) -> list[Selection]:
    """One selection for each set of patterns that some weight matches."""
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


def matching(pattern: str, names: Sequence[str | None]) -> list[int]:
    """The places of the names that `pattern` matches. There must be one."""
    known = {place: name for place, name in enumerate(names) if name is not None}
    if places := [place for place, name in known.items() if matches(name, pattern)]:
        return places
    advice = arguments.suggestion(pattern, known.values())
    raise ValueError(f"the pattern {pattern!r} matches no weight. {advice}")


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
