"""Shell-style patterns over the names of weights, and the groups that they make."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tlx_optim.aliases import Weights
from tlx_optim.arguments import suggestion
from tlx_optim.model.weights import named_weights

#: The places of a group's weights, and its settings.
Selection = tuple[Sequence[int], Mapping[str, Any]]


def groups(model: Any, patterns: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Groups for `params=`, from shell-style patterns over the names of the model's weights.

    A weight takes the settings of the last pattern that matches it. Those that none matches come
    first, in a group with no overrides. `model` may also be a dict of name to weight.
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
        selections.append((matching(pattern, list(weights)), settings))
    built = partition(list(weights.items()), selections)
    return [group | {"params": dict(group["params"])} for group in built]


def matches(name: str, pattern: str) -> bool:
    """A name also matches itself, though it may hold brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def matching(pattern: str, names: Sequence[str | None]) -> list[int]:
    """The places of the names that `pattern` matches. There must be one."""
    known = {place: name for place, name in enumerate(names) if name is not None}
    if places := [place for place, name in known.items() if matches(name, pattern)]:
        return places
    advice = suggestion(pattern, known.values())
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
