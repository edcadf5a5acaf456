"""Load a state dict: check all of it and make its slots, and only then change anything."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tlx_optim import arguments, lr
from tlx_optim.aliases import Param, Params
from tlx_optim.backends.registry import find_backend, models_of
from tlx_optim.deferred import Deferred
from tlx_optim.fields import Fields
from tlx_optim.ir.blocks import TOP_CODES, block_count
from tlx_optim.ir.packing import HELD_AS, unpacked
from tlx_optim.ir.slots import SCALES, every_slot_of
from tlx_optim.model.view import View
from tlx_optim.model.weights import label
from tlx_optim.rule import hyperparameters, required_tallies
from tlx_optim.step.doubts import BY_ORDER, share_a_shape, warn
from tlx_optim.step.export import FORMAT_VERSION
from tlx_optim.step.recipe import Policy, Recipe
from tlx_optim.step.restore_weights import Commit, prepare_weights
from tlx_optim.step.settings import LearningRate, Settings
from tlx_optim.step.state import Counters, Record, Store
from tlx_optim.step.stepper import Stepper


def prepare_load(
    name: str, stepper: Stepper, data: Any, params: Params | None, *, scheduled: bool
) -> Commit:
    """Check everything, and return the function that then loads it.

    `data["weights"][i]` goes to `params[i]`. With None, they go to the weights that the optimizer
    knows, and any more wait for the weights of its next steps. An optimizer of one group takes on
    the groups of the state, unless it is `scheduled` by a framework's scheduler.
    """
    recipe, store = stepper.recipe, stepper.store
    store.require_own_weights("loading a state")
    state = Fields(data, "this state of a tlx_optim optimizer")
    _check_header(name, state)
    commits: list[Commit] = []
    settings = _settings(recipe.settings, state, commits, scheduled)
    recipe.check(settings)
    entries = state.each("weights")
    saved_ema, policy = state.value.get("ema"), _policy(recipe, state)
    saved = [_saved_weight(settings, saved_ema, x, place) for place, x in enumerate(entries)]
    tallies = [_tallies(settings, saved_ema, *each) for each in zip(saved, entries)]
    counts = [entry.integer("count") for entry in entries]
    counters = _counters(stepper, state)
    order_varied = state.value.get("order_varied") is True and params is None
    if not saved:
        # The saved run had not started, so every weight goes back to its start.
        params, counts, tallies = store.params, [0] * len(store.records), [{}] * len(store.records)
        saved = [dataclasses.replace(x, slots={}, loaded={}) for x in store.records.values()]
    if params is None:
        params = _matched(store, saved, len(recipe.settings.groups), settings, order_varied)
    commits.append(prepare_weights(stepper, settings, policy.ema, saved, counts, tallies, params))

    def commit() -> None:
        for each in commits:
            each()
        recipe.set_settings(settings)
        recipe.policy = policy
        store.set_counters(counters)
        store.order_varied |= order_varied and not store.closed
        store.damage = None
        stepper.plans.clear()

    return commit


def _check_header(name: str, state: Fields) -> None:
    if (version := state.integer("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"the state has format version {version}, and this tlx_optim reads version "
            f"{FORMAT_VERSION}. A newer state needs a newer tlx_optim."
        )
    if state.get("optimizer") != name:
        raise ValueError(f"cannot load the state of {state.get('optimizer')!r} into {name}")


def _policy(recipe: Recipe, state: Fields) -> Policy:
    """A saved average goes on, as any setting does. One that the saved run lacked starts now."""
    if state.value.get("ema") in (None, recipe.policy.ema):
        return recipe.policy
    if recipe.traced_rules:
        raise RuntimeError(
            f"the state has ema={state.get('ema')!r}, but a compiled step holds this optimizer "
            f"with ema={recipe.policy.ema}"
        )
    return dataclasses.replace(recipe.policy, ema=state.get("ema"))


def _settings(current: Settings, state: Fields, commits: list[Commit], scheduled: bool) -> Settings:
    values, ours = state.get("hyperparameters", Mapping), hyperparameters(current.rule)
    if unknown := values.keys() - ours.keys():
        raise ValueError(
            f"the state has hyperparameters that this optimizer lacks: {sorted(map(str, unknown))}"
        )
    if not (groups := [group.value for group in state.each("groups")]):
        raise state.fault("groups", "a list that is not empty")
    if len(current.groups) != len(groups) and (scheduled or len(current.groups) > 1):
        raise ValueError(
            f"the state has {len(groups)} groups, and this optimizer {len(current.groups)}"
        )
    own = current.overrides if len(current.groups) == len(groups) else [{}] * len(groups)
    overrides = [dict(group) for group in groups]
    read = partial(_lr, commits=commits, scheduled=scheduled)
    for index, (group, mine) in enumerate(zip(overrides, own)):
        if "lr" in group:
            now = mine.get("lr", 0.0 if callable(current.lr) else current.lr)
            group["lr"] = read(f"the lr of group {index}", now, group["lr"])
    shared = read("lr", current.lr, state.get("lr"))
    return Settings.checked(dataclasses.replace(current.rule, **values), shared, overrides)


def _lr(
    what: str, current: LearningRate, saved: Any, commits: list[Commit], scheduled: bool
) -> LearningRate:
    """The user's own schedule or function stays, so that the loop that steps it goes on working."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"{what} of the state must be a dict")
    is_schedule = isinstance(current, lr.LRScheduler)
    if "value" in saved and not callable(current):
        return arguments.real(what, saved["value"], at_least=0)
    if "function" in saved and callable(current) and not is_schedule:
        return current
    if "function" in saved and scheduled and not callable(current):
        warn(f"{what} was a function, which is not saved. It is {current:g} until you set it.")
        return current
    if "state" in saved and isinstance(current, lr.LRScheduler):
        copy.copy(current).load_state_dict(saved["state"])
        commits.append(lambda: current.load_state_dict(saved["state"]))
        return current
    if "state" in saved and saved.get("schedule") and not callable(current):
        schedule = lr.from_config(saved["schedule"])
        schedule.load_state_dict(saved["state"])
        return schedule
    was = "a number" if "value" in saved else "a function" if "function" in saved else "a schedule"
    now = "a schedule" if is_schedule else "a function" if callable(current) else "a number"
    raise ValueError(
        f"{what} was {was} in the saved run, and is {now} here. Build the optimizer as it was, "
        "load, and then set opt.lr if you want another. A schedule of tlx_optim.lr goes on from "
        "the saved step if it is given last_epoch=opt.iterations - 1."
    )


def _counters(stepper: Stepper, state: Fields) -> Counters:
    now = stepper.store.counters()
    scale, good_steps = now.loss_scale, now.good_steps
    if (saved := state.get("loss_scale", Mapping | None)) is not None:
        if stepper.recipe.policy.loss_scale:
            scaling = Fields(saved, "loss_scale")
            scale = arguments.real("the loss scale", scaling.get("scale"), at_least=1)
            good_steps = scaling.integer("good_steps")
        else:
            warn("the saved run's loss scale is dropped: pass loss_scale= to go on with it")
    return Counters(state.integer("iterations"), state.integer("skipped_steps"), scale, good_steps)


def _saved_weight(settings: Settings, ema: float | None, entry: Fields, place: int) -> Record:
    name, group, shape = entry.get("name", str | None), entry.integer("group"), entry.sizes("shape")
    what = f"{label(name, place)} of the state"
    if group >= len(settings.groups):
        raise ValueError(f"{what} is in group {group}, of {len(settings.groups)}")
    slots, view = _unpacked_slots(entry.get("slots", Mapping), what), None
    # Without its view, there is no telling what the slots of a matrix rule mean.
    if "view" in entry.value or (slots and settings.groups[group].rule._weight_view()):
        view = View.read(Fields(entry.get("view"), f"the view of {what}"))
    record = Record(None, None, shape, place, name, group, loaded=slots, view=view)
    rule = record.rule(settings.groups[group].rule, ema)
    if (entry.integer("count") or slots) and not rule.slots().keys() <= slots.keys():
        raise ValueError(f"{what} has the slots {list(slots)}, but needs {list(rule.slots())}")
    declared = every_slot_of(rule, shape)
    if unknown := slots.keys() - declared.keys():
        raise ValueError(f"{what} has slots that this optimizer lacks: {sorted(map(str, unknown))}")
    for slot, array in slots.items():
        wanted = declared[slot].shape
        is_array = isinstance(array, np.ndarray | Deferred)
        if not (is_array and array.dtype.kind == "f" and array.shape == wanted):
            raise ValueError(
                f"the slot {slot!r} of {what} must be a float array of the shape {wanted}"
            )
    return record


def _unpacked_slots(given: Mapping[Any, Any], what: str) -> dict[Any, Any]:
    """Small ones are unpacked only when they are read."""
    slots = {}
    for name, value in given.items():
        owner = None if isinstance(value, np.ndarray | Deferred) else find_backend(value)
        slots[name] = owner.to_numpy(value) if owner and owner.is_tensor(value) else value
    for name, array in list(slots.items()):
        if isinstance(array, np.ndarray | Deferred) and array.dtype.name in HELD_AS.values():
            scales, dtype = None, np.dtype("float32")
            if array.dtype.name in TOP_CODES:
                scales, shape = (
                    slots.pop(f"{name}{SCALES}", None),
                    (block_count(math.prod(array.shape)),),
                )
                if getattr(scales, "shape", None) != shape or (dtype := scales.dtype).kind != "f":
                    raise ValueError(
                        f"the slot {name!r} of {what} has 8-bit codes, so '{name}{SCALES}' must "
                        f"be a float array of the shape {shape}"
                    )
            slots[name] = Deferred(array.shape, dtype, partial(_unpacked, array, scales))
    return slots


def _unpacked(array: Any, scales: Any) -> np.ndarray:
    return unpacked(np.asarray(array), partial(np.asarray, scales))


def _tallies(
    settings: Settings, ema: float | None, record: Record, entry: Fields
) -> dict[str, float]:
    rule = record.rule(settings.groups[record.group].rule, ema)
    if "tallies" not in entry.value and not (entry.integer("count") and required_tallies(rule)):
        return {}
    saved = Fields(entry.get("tallies"), f"the tallies of {label(record.name, record.index)}")
    saved.value = dict.fromkeys(rule._optional_tallies(), 0.0) | dict(saved.value)
    return {name: arguments.real(name, saved.get(name)) for name in rule.tallies()}


def _matched(
    store: Store, saved: list[Record], groups: int, settings: Settings, order_varied: bool
) -> list[Param]:
    """The weights in the order of `saved`: by name if both sides have the same names."""
    known = list(store.records.values())
    if len(known) > len(saved) or (store.closed and len(known) < len(saved)):
        raise ValueError(f"the state has {len(saved)} weights, and this optimizer {len(known)}")
    by_name, names = {x.name: x.param for x in known}, [x.name for x in saved]
    if None not in by_name and len(by_name) == len(names) and by_name.keys() == set(names):
        return [by_name[name] for name in names]
    if store.backend and len(known) == len(saved) > 0 and None not in names:
        models = models_of(store.backend, known[0].param)
        if params := models.by_earlier_names(list(map(str, names)), store.params):
            return params
    if len(settings.groups) != groups:
        raise ValueError(
            f"the state lists its weights in {len(settings.groups)} groups, which may not be "
            "their order here. Build the optimizer with the same groups, or with named params."
        )
    named = [(a.name, b.name) for a, b in zip(saved, known) if a.name and b.name]
    if renamed := [f"{a!r} to {b!r}" for a, b in named if a != b]:
        warn(
            "the weights have other names here, so the state goes by order: "
            f"{', '.join(renamed[:3])}{', ...' * (len(renamed) > 3)}. "
            "Give params= the names of the saved run."
        )
    elif (order_varied or store.order_varied) and share_a_shape(saved):
        warn(BY_ORDER.format("steps have listed them in more than one way"))
    elif 0 < len(known) < len(saved) and share_a_shape(saved):
        warn(BY_ORDER.format(f"this optimizer has met only {len(known)} of {len(saved)}"))
    return store.params
