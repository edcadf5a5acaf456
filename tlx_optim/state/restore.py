"""Load a state dict: check all of it and make its slots, and only then change anything."""

import copy
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tlx_optim import lr
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Param, Params
from tlx_optim.common.deferred import Deferred
from tlx_optim.common.fields import Fields
from tlx_optim.interface.registry import find_backend, models_of
from tlx_optim.ir.blocks import TOP_CODES, block_count
from tlx_optim.ir.packing import HELD_AS, unpacked
from tlx_optim.ir.slots import SCALES, every_slot_of
from tlx_optim.layers.description import without_wrappers
from tlx_optim.layers.view import View
from tlx_optim.rule import hyperparameters, required_tallies
from tlx_optim.state.recipe import Policy
from tlx_optim.state.restore_options import loaded_options
from tlx_optim.state.restore_weights import Commit, prepare_weights
from tlx_optim.state.settings import LearningRate, Settings
from tlx_optim.state.snapshot import FORMAT_VERSION
from tlx_optim.state.store import Counters, Record, Store
from tlx_optim.step.checks import BY_ORDER, share_a_shape
from tlx_optim.step.fronts import Front
from tlx_optim.step.stepper import Stepper
from tlx_optim.weights import label


def prepare_load(
    name: str, stepper: Stepper, data: Any, params: Params | None, fronts: Sequence[Front]
) -> Commit:
    """Check everything, and return the function that then loads it.

    `data["weights"][i]` goes to `params[i]`. With None, they go to the weights that the optimizer
    knows, and any more wait for the weights of its next steps. An optimizer of one group takes on
    the groups of the state, unless a framework's scheduler relies on their number.
    """
    recipe, store = stepper.recipe, stepper.store
    store.require_own_weights("loading a state")
    state = Fields(data, "this state of a tlx_optim optimizer")
    _check_header(name, state)
    commits: list[Commit] = []
    scheduled = any(front._has_scheduler for front in fronts)
    settings, stopped = _settings(recipe.settings, state, commits, scheduled)
    recipe.check(settings)
    if stopped and recipe.traced_rules and not recipe.policy.capturable:
        raise RuntimeError(
            "in the saved run a torch scheduler or a function set the learning rate, and this "
            "compiled step would keep its last value. Load before the first step, then set opt.lr."
        )
    entries = state.each("weights")
    has_trainer = any(front._takes_gradients() for front in fronts)
    policy, hooks = loaded_options(recipe, settings, state, has_trainer)
    saved_ema = state.value.get("ema")
    saved = [_saved_weight(settings, saved_ema, x, place) for place, x in enumerate(entries)]
    tallies = [_tallies(settings, saved_ema, *each) for each in zip(saved, entries)]
    counts = [entry.integer("count") for entry in entries]
    counters = _counters(store, policy, state)
    if not saved:
        # The saved run had not started, so every weight goes back to its start.
        params, counts, tallies = store.params, [0] * len(store.records), [{}] * len(store.records)
        saved = [dataclasses.replace(x, slots={}, loaded={}) for x in store.records.values()]
    if params is None:
        params = _matched(store, saved, len(recipe.settings.groups), settings, state)
    commits.append(prepare_weights(stepper, settings, policy.ema, saved, counts, tallies, params))

    def commit() -> None:
        for each in commits:
            each()
        recipe.set_settings(settings)
        recipe.policy = policy
        if hooks != recipe.clipping.hooks:
            recipe.set_hooks(hooks)
        store.set_counters(counters)
        store.stopped_rates = {} if any(front._is_scheduled() for front in fronts) else stopped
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


def _settings(
    current: Settings, state: Fields, commits: list[Commit], scheduled: bool
) -> tuple[Settings, dict[int | None, float]]:
    """With the rates that will not move any more, as `Store.stopped_rates` has them."""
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
    stopped: dict[int | None, float] = {}

    def read(index: int | None, now: LearningRate, saved: Any) -> LearningRate:
        what = "lr" if index is None else f"the lr of group {index}"
        if not isinstance(saved, Mapping):
            raise ValueError(f"{what} of the state must be a dict")
        was_code = "function" in saved or ("value" in saved and "lr_scheduler" in state.value)
        if was_code and _goes_on_by_itself(now, state.integer("iterations")):
            return now
        rate = _lr(what, now, saved, commits)
        if was_code and not callable(rate):
            stopped[index] = rate
        return rate

    for index, (group, mine) in enumerate(zip(overrides, own)):
        if "lr" in group:
            now = mine.get("lr", 0.0 if callable(current.lr) else current.lr)
            group["lr"] = read(index, now, group["lr"])
    shared = read(None, current.lr, state.get("lr"))
    rule = dataclasses.replace(current.rule, **values)
    return Settings.checked(rule, shared, overrides), stopped


def _goes_on_by_itself(source: LearningRate, iterations: int) -> bool:
    """Whether it is a function, or a schedule that the user has put at the saved step."""
    if isinstance(source, lr.LRScheduler):
        return source.last_epoch == iterations
    return callable(source)


def _lr(
    what: str, current: LearningRate, saved: Mapping[str, Any], commits: list[Commit]
) -> LearningRate:
    """The user's own schedule or function stays, so that the loop that steps it goes on working."""
    is_schedule = isinstance(current, lr.LRScheduler)
    if "value" in saved and not callable(current):
        return arguments.real(what, saved["value"], at_least=0)
    if "function" in saved and not callable(current):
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


def _counters(store: Store, policy: Policy, state: Fields) -> Counters:
    now = store.counters()
    scale, good_steps = now.loss_scale, now.good_steps
    if policy.loss_scale and (saved := state.get("loss_scale", Mapping | None)) is not None:
        scaling = Fields(saved, "loss_scale")
        scale = arguments.real("the loss scale", scaling.get("scale"), at_least=1)
        good_steps = scaling.integer("good_steps")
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


def renamed(data: Any, names: Mapping[str, str]) -> dict[str, Any]:
    """A state whose weights have other names."""
    if not isinstance(names, Mapping):
        raise TypeError(f"names must map names in the state to names here, got {names!r}")
    entries = Fields(data, "this state of a tlx_optim optimizer").each("weights")
    saved = [entry.get("name", str | None) for entry in entries]
    for name in names.keys() - set(saved):
        advice = arguments.suggestion(name, list(filter(None, saved)))
        raise ValueError(f"names= has {name!r}, which is no weight of the state. {advice}")
    weights = [{**x.value, "name": names.get(name, name)} for x, name in zip(entries, saved)]
    return {**data, "weights": weights}


def _unwrapped(names: Sequence[str]) -> list[str]:
    """Without the parts that wrappers add, and those that all the names start with."""
    parts = [without_wrappers(name).split(".") for name in names]
    shared = len(os.path.commonprefix(parts))
    return [".".join(each[shared:]) for each in parts]


def _matched(
    store: Store, saved: list[Record], groups: int, settings: Settings, state: Fields
) -> list[Param]:
    """The weights in the order of `saved`: by name, or else by order if that can swap none."""
    known = list(store.records.values())
    if len(known) > len(saved) or (store.closed and len(known) < len(saved)):
        raise ValueError(f"the state has {len(saved)} weights, and this optimizer {len(known)}")
    own: list[Any] = [x.name for x in known]
    names: list[Any] = [x.name for x in saved]
    if len(own) == len(names) and None not in (*own, *names):
        for own_keys, keys in [(own, names), (_unwrapped(own), _unwrapped(names))]:
            by_name = dict(zip(own_keys, store.params))
            if len(by_name) == len(keys) and by_name.keys() == set(keys):
                return [by_name[key] for key in keys]
    if store.backend and len(known) == len(saved) > 0 and None not in names:
        models = models_of(store.backend, known[0].param)
        if params := models.by_earlier_names(list(map(str, names)), store.params):
            return params
    if len(settings.groups) != groups:
        raise ValueError(
            f"the state lists its weights in {len(settings.groups)} groups, which may not be "
            "their order here. Build the optimizer with the same groups, or with named params."
        )
    differing = [(a, b) for a, b in zip(saved, known) if a.name and b.name and a.name != b.name]
    if share_a_shape([a for a, _ in differing]):
        pairs = ", ".join(f"{a.name!r} with {b.name!r}" for a, b in differing[:3])
        raise ValueError(
            f"the weights have other names here than in the state, and their order would pair "
            f"{pairs}{', ...' * (len(differing) > 3)}, which may be wrong. Pass "
            "load_state_dict(state, names={saved_name: name_here}), or build the optimizer with "
            "the saved names."
        )
    # Equal tokens show that the state is this optimizer's own.
    if state.value.get("order_varied") != store.order_varied and share_a_shape(saved):
        raise ValueError(BY_ORDER.format("steps have listed them in more than one order"))
    if 0 < len(known) < len(saved) and share_a_shape(saved):
        raise ValueError(
            BY_ORDER.format(f"this optimizer has met only {len(known)} of {len(saved)}")
        )
    return store.params
