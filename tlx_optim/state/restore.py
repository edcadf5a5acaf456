"""Load a snapshot: check all of it and make its slots, and only then change anything."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tlx_optim import lr
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Params
from tlx_optim.common.deferred import Deferred
from tlx_optim.common.fields import Fields
from tlx_optim.interface.registry import find_backend
from tlx_optim.ir.blocks import TOP_CODES, block_count
from tlx_optim.ir.packing import HELD_AS, dtype_name, unpacked
from tlx_optim.ir.rule import MatrixRule, hyperparameters
from tlx_optim.ir.slots import SCALES, every_slot_of
from tlx_optim.layers.view import View
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.record import Record
from tlx_optim.state.restore_options import loaded_options
from tlx_optim.state.restore_weights import SavedWeight, matched_params, prepare_weights
from tlx_optim.state.settings import LearningRate, Settings
from tlx_optim.state.snapshot import FORMAT_VERSION
from tlx_optim.state.store import Counters, Store
from tlx_optim.weights import label

#: Makes changes that have been checked already.
Commit = Callable[[], None]
_SMALL = frozenset(HELD_AS.values())


def prepare_restore(store: Store, data: object, params: Params | None) -> Commit:
    """Checks a snapshot, and returns the function that then loads it.

    `data["weights"][i]` goes to `params[i]`. With None, they go to the weights that the optimizer
    knows, and any more wait for the weights of its next steps. An optimizer of one group takes on
    the groups of the snapshot, unless a framework's scheduler relies on their number.
    """
    store.take_edits()
    store.require_own_weights("loading a state")
    recipe, adapters = store.recipe, store.adapters()
    state = Fields(data, "the optimizer's state dict")
    _check_header(store.name, state)
    schedule_loads: list[Commit] = []
    keeps_groups = any(adapter._takes_schedulers for adapter in adapters)
    settings, stopped = _settings(recipe.settings, state, schedule_loads, keeps_groups)
    recipe.check(settings)
    if stopped and recipe.traced and not recipe.options.capturable:
        raise RuntimeError(
            "in the saved run a torch scheduler or a function set the learning rate, and this "
            "compiled step would keep its last value. Load before the first step, then set opt.lr."
        )
    entries = state.each("weights")
    has_trainer = any(adapter._takes_gradients for adapter in adapters)
    options, hooks = loaded_options(recipe, settings, state, has_trainer)
    loaded_recipe = Recipe(settings, hooks, options)
    saved = [_saved_weight(settings, state.value.get("ema"), x, i) for i, x in enumerate(entries)]
    counters, shared = _counters(store, loaded_recipe, state), _shared_numbers(loaded_recipe, state)
    if not saved:  # The saved run had not started, so every weight goes back to its start.
        emptied = [dataclasses.replace(x, slots={}, loaded={}) for x in store.records.values()]
        params, saved = store.params, [SavedWeight(record, 0, {}) for record in emptied]
    if params is None:
        params = matched_params(store, [each.record for each in saved], settings, state)
    load_weights = prepare_weights(store, loaded_recipe, saved, params)

    def commit() -> None:
        with store.edit(loaded=True) as edit:
            for load_schedule in schedule_loads:
                load_schedule()
            progress = load_weights()
            recipe.set_settings(settings)
            edit.set_options(options)
            if hooks != recipe.clipping.hooks:
                recipe.set_hooks(hooks)
            edit.set_progress(progress._replace(counters=counters, shared=shared))
            is_scheduled = any(adapter._is_scheduled() for adapter in adapters)
            edit.set_stopped_rates({} if is_scheduled else stopped)
            edit.finish_load()

    return commit


def _check_header(name: str, state: Fields) -> None:
    version = state.integer("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"the state has format version {version}, and this tlx_optim reads version "
            f"{FORMAT_VERSION}. A newer state needs a newer tlx_optim."
        )
    if state.get("optimizer") != name:
        raise ValueError(f"cannot load the state of {state.get('optimizer')!r} into {name}")


def _settings(
    current: Settings, state: Fields, commits: list[Commit], keeps_groups: bool
) -> tuple[Settings, dict[int | None, float]]:
    """Returns the saved settings, and the rates that nothing moves now: see `stopped_rates`."""
    values, ours = state.get("hyperparameters", Mapping), hyperparameters(current.rule)
    unknown = values.keys() - ours.keys()
    if unknown:
        raise ValueError(
            f"the state has hyperparameters that this optimizer lacks: {sorted(map(str, unknown))}"
        )
    groups = [group.value for group in state.each("groups")]
    if not groups:
        raise state.fault("groups", "a list that is not empty")
    if len(current.groups) != len(groups) and (keeps_groups or len(current.groups) > 1):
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
        if was_code and isinstance(now, lr.LRScheduler):
            step = state.integer("iterations")
            raise ValueError(
                f"{what} was set by a function or a torch scheduler in the saved run, which is at "
                f"step {step}, and the schedule here is at step {now.last_epoch}. Build it with "
                f"last_epoch={step - 1}."
            )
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
    """Returns the rate to go on with. The user's own schedule stays, since their loop steps it."""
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
    fits = "that schedule of tlx_optim.lr" if "state" in saved else was
    fits += ", or with a number, which that replaces" if saved.get("schedule") else ""
    raise ValueError(
        f"{what} was {was} in the saved run, and is {now} here. Build the optimizer with {fits}. "
        "For another, set opt.lr after the load: a schedule of tlx_optim.lr goes on from the saved "
        "step if it is given last_epoch=opt.iterations - 1. In optax's form opt.lr is fixed, so "
        "give the loaded state to another transformation, which may have a schedule of optax."
    )


def _counters(store: Store, recipe: Recipe, state: Fields) -> Counters:
    now = store.counters()
    scale, good_steps = now.loss_scale, now.good_steps
    saved = state.get("loss_scale", Mapping | None)
    if recipe.options.loss_scale and saved is not None:
        scaling = Fields(saved, "loss_scale")
        scale = arguments.real("the loss scale", scaling.get("scale"), at_least=1)
        good_steps = scaling.integer("good_steps")
    return Counters(state.integer("iterations"), state.integer("skipped_steps"), scale, good_steps)


def _shared_numbers(recipe: Recipe, state: Fields) -> dict[str, float]:
    names = recipe.first_shared_numbers()
    saved = Fields(state.get("shared_numbers") if names else {}, "shared_numbers")
    return {name: float(saved.get(name, float | int)) for name in names}


def _saved_weight(settings: Settings, ema: float | None, entry: Fields, place: int) -> SavedWeight:
    name, index, shape = entry.get("name", str | None), entry.integer("group"), entry.sizes("shape")
    what, count = f"{label(name, place)} of the state", entry.integer("count")
    if index >= len(settings.groups):
        raise ValueError(f"{what} is in group {index}, of {len(settings.groups)}")
    group, view = settings.groups[index], None
    slots = _unpacked_slots(entry.get("slots", Mapping), what)
    # Without its view, there is no telling what the slots of a matrix rule mean.
    if "view" in entry.value or (slots and isinstance(group.rule, MatrixRule)):
        view = View.read(Fields(entry.get("view"), f"the view of {what}"))
    record = Record(None, None, shape, place, name, index, loaded=slots, view=view)
    update = record.update_in(group, ema)
    if (count or slots) and not update.slots.keys() <= slots.keys():
        raise ValueError(f"{what} has the slots {list(slots)}, but needs {list(update.slots)}")
    declared = every_slot_of(update, shape)
    unknown = slots.keys() - declared.keys()
    if unknown:
        raise ValueError(f"{what} has slots that this optimizer lacks: {sorted(map(str, unknown))}")
    for slot, array in slots.items():
        wanted = declared[slot].shape
        is_array = isinstance(array, np.ndarray | Deferred)
        if not (is_array and array.dtype.kind == "f" and array.shape == wanted):
            raise ValueError(
                f"the slot {slot!r} of {what} must be a float array of the shape {wanted}"
            )
    if "tallies" not in entry.value and not (count and update.required_number_names):
        return SavedWeight(record, count, {})
    saved = Fields(entry.get("tallies"), f"the tallies of {record.label}")
    saved.value = dict.fromkeys(update.rule._optional_numbers(), 0.0) | dict(saved.value)
    numbers = {key: arguments.real(key, saved.get(key)) for key in update.number_names}
    return SavedWeight(record, count, numbers)


def _unpacked_slots(given: Mapping[Any, Any], what: str) -> dict[Any, Any]:
    """Returns the slots as arrays. A small one is unpacked only when it is read."""
    slots = {}
    for name, value in given.items():
        owner = None if isinstance(value, np.ndarray | Deferred) else find_backend(value)
        slots[name] = owner.to_numpy(value) if owner and owner.is_tensor(value) else value
    for name, array in list(slots.items()):
        if isinstance(array, np.ndarray | Deferred) and dtype_name(array.dtype) in _SMALL:
            scales, dtype = None, np.dtype("float32")
            if dtype_name(array.dtype) in TOP_CODES:
                scales = slots.pop(f"{name}{SCALES}", None)
                shape = (block_count(math.prod(array.shape)),)
                if getattr(scales, "shape", None) != shape or scales.dtype.kind != "f":
                    raise ValueError(
                        f"the slot {name!r} of {what} has 8-bit codes, so '{name}{SCALES}' must "
                        f"be a float array of the shape {shape}"
                    )
                dtype = scales.dtype
            bits = partial(np.asarray, array) if scales is None else None
            slots[name] = Deferred(array.shape, dtype, partial(_unpacked, array, scales), bits)
    return slots


def _unpacked(array: Any, scales: Any) -> np.ndarray:
    return unpacked(np.asarray(array), partial(np.asarray, scales))


def renamed(data: Any, names: Mapping[str, str]) -> dict[str, Any]:
    """Returns a snapshot whose weights have other names."""
    if not isinstance(names, Mapping):
        raise TypeError(f"names must map names in the state to names here, got {names!r}")
    entries = Fields(data, "the optimizer's state dict").each("weights")
    saved = [entry.get("name", str | None) for entry in entries]
    for name in names.keys() - set(saved):
        advice = arguments.suggestion(name, list(filter(None, saved)))
        raise ValueError(f"names= has {name!r}, which is no weight of the state. {advice}")
    weights = [{**x.value, "name": names.get(name, name)} for x, name in zip(entries, saved)]
    return {**data, "weights": weights}
