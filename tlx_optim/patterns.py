"""Groups from patterns."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from tlx_optim import arguments
from tlx_optim.model.weights import named_weights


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
    winners: dict[str, str | None] = dict.fromkeys(weights)
    for pattern, settings in patterns.items():
        if not isinstance(settings, Mapping) or "params" in settings:
            raise TypeError(f"the pattern {pattern!r} needs a dict of settings, got {settings!r}")
        matches = [name for name in weights if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(
                f"the pattern {pattern!r} matches no weight. "
                f"{arguments.suggestion(pattern, weights)}"
            )
        winners.update(dict.fromkeys(matches, pattern))
    built = [
        {
            "params": {name: weights[name] for name in weights if winners[name] == pattern},
            **settings,
        }
        for pattern, settings in [(None, {}), *patterns.items()]
    ]
    return [group for group in built if group["params"]]
