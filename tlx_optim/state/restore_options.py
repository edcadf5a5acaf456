"""The clips and options with which a loaded run goes on. Nothing is changed here."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tlx_optim.clip import BUILT_IN_CLIPS, CLIPS_BY_NAME
from tlx_optim.common.config_reading import build
from tlx_optim.common.fields import Fields
from tlx_optim.common.warn import warn
from tlx_optim.loss_scale import LossScale
from tlx_optim.state.recipe import FixedOptions, Hooks, Recipe
from tlx_optim.state.settings import Settings
from tlx_optim.state.snapshot import SAVED_OPTIONS


def loaded_options(
    recipe: Recipe, settings: Settings, state: Fields, has_trainer: bool
) -> tuple[FixedOptions, Hooks]:
    """Returns the saved run's options and clips, together with any that only this optimizer has."""
    changes, hooks = _option_changes(recipe.options, state, has_trainer), _hooks(recipe, state)
    differences = changes | ({"grad_clip": list(hooks)} if hooks != recipe.clipping.hooks else {})
    if not differences:
        return recipe.options, hooks
    listed = ", ".join(f"{name}={value!r}" for name, value in differences.items())
    if recipe.traced:
        raise RuntimeError(
            f"the state has {listed}, but a compiled step holds this optimizer as it was built. "
            "Load before the first step, or build the optimizer as the saved run had it."
        )
    try:
        options = dataclasses.replace(recipe.options, **changes)
        Recipe(settings, hooks, options)  # It checks that they go together.
    except ValueError as error:
        raise ValueError(
            f"the saved run had {listed}, which this optimizer cannot take on: {error} To drop a "
            "saved option, set its key in the state_dict() to None before you load that."
        ) from None
    return options, hooks


def _option_changes(own: FixedOptions, state: Fields, has_trainer: bool) -> dict[str, Any]:
    """Options are fixed once an optimizer is built, so one that the user has passed stays."""
    saved = {name: state.value.get(name) for name in SAVED_OPTIONS}
    changes = {}
    if state.value.get("ema") not in (None, own.ema):
        changes["ema"] = state.get("ema")  # The saved averages were taken with this decay.
    scaling = state.get("loss_scale", Mapping | None)
    if scaling is not None and own.loss_scale is None:
        if has_trainer:
            warn(
                "the saved run scaled its loss, which is now the trainer's job: for float16, turn "
                "on the trainer's own loss scaling"
            )
        else:
            names = [field.name for field in dataclasses.fields(LossScale)]
            changes["loss_scale"] = LossScale(**{x: scaling[x] for x in names if x in scaling})
    for name, value in saved.items():
        if value is not None and getattr(own, name) == getattr(FixedOptions, name) != value:
            changes[name] = value
    return changes


def _hooks(recipe: Recipe, state: Fields) -> Hooks:
    """The saved clips, with this optimizer's own hooks in the places of the saved run's."""
    own = recipe.clipping.hooks
    if not state.value.get("grad_clip"):
        return own
    entries = [entry.value for entry in state.each("grad_clip")]
    saved = [None if "function" in x else build(x, "grad_clip", CLIPS_BY_NAME) for x in entries]
    users_hooks = [hook for hook in own if type(hook) not in BUILT_IN_CLIPS]
    if len(users_hooks) == saved.count(None):
        return tuple(users_hooks.pop(0) if clip is None else clip for clip in saved)
    # With more hooks than were saved, only this optimizer knows their order.
    if len(users_hooks) > saved.count(None) and all(clip in own for clip in saved if clip):
        return own
    raise ValueError(
        f"the saved run had grad_clip={_described(entries, saved)}, and this optimizer has "
        f"{list(own)}. Your own hooks are code, which is not saved: build the optimizer with the "
        "saved run's grad_clip=. To change it, set opt.grad_clip after the load. Until then, "
        "tlx_optim.GradClip(list) can stand in for a hook."
    )


def _described(entries: Sequence[Mapping[str, Any]], clips: Sequence[Any]) -> str:
    parts = [repr(x) if x else f"your hook {entry['function']}" for entry, x in zip(entries, clips)]
    return f"[{', '.join(parts)}]"
