"""An optimizer as plain data: its config says how to build it, and its snapshot where it is now."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tlx_optim import lr
from tlx_optim.clip import BUILT_IN_CLIPS, TracedClip, without_infinities
from tlx_optim.common.aliases import Tensor
from tlx_optim.common.deferred import Deferred
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import compute_dtype
from tlx_optim.ir.packing import HELD_AS, from_bits
from tlx_optim.ir.rule import MatrixRule, hyperparameters
from tlx_optim.ir.slots import RESIDUAL, SCALES, every_slot_of
from tlx_optim.layers.view import View
from tlx_optim.state.algorithms import is_ours
from tlx_optim.state.rates import PerUpdate
from tlx_optim.state.recipe import FixedOptions, Recipe
from tlx_optim.state.record import Record, whole_shape
from tlx_optim.state.settings import LearningRate, Settings, lr_value
from tlx_optim.state.store import Progress, Store

#: Dicts, lists, text and numbers.
Data = dict[str, Any]

FORMAT_VERSION = 1
#: The options that change a run's results, and so go with its state. `ema` and `loss_scale` do too.
SAVED_OPTIONS = ("on_nonfinite", "sparse")


def config_of(store: Store, settings: Settings) -> Data:
    config = {"optimizer": store.name, "lr": _lr_config("lr", settings.lr)}
    config |= without_infinities(hyperparameters(settings.rule))
    clips = list(map(_clip_config, store.recipe.clipping.hooks))
    if clips:
        config["grad_clip"] = clips if len(clips) > 1 else clips[0]
    defaults, options = dataclasses.asdict(FixedOptions()), dataclasses.asdict(store.options)
    config |= {key: value for key, value in options.items() if value != defaults[key]}
    if settings.overrides != [{}]:
        config["groups"] = groups = [{"params": [], **each} for each in settings.overrides]
        names = [record.name for record in store.records.values()]
        by_name = None not in names and len(set(names)) == len(names)
        for record in store.records.values():
            groups[record.group]["params"].append(record.name if by_name else record.index)
        for index, group in enumerate(groups):
            if "lr" in group:
                group["lr"] = _lr_config(f"the lr of group {index}", group["lr"])
    return config


def _lr_config(what: str, source: LearningRate) -> Any:
    if isinstance(source, lr.LRScheduler):
        return source.get_config()
    if callable(source):
        raise ValueError(f"a config cannot hold {what}, which is the function {source!r}")
    return source


def _clip_config(hook: Callable[..., Any]) -> Data:
    if isinstance(hook, TracedClip) and type(hook) in BUILT_IN_CLIPS:
        return hook._config()
    raise ValueError(f"a config cannot hold grad_clip={hook!r}, which is your own code")


def snapshot(store: Store) -> Data:
    """Returns the state as `Optimizer.state_dict` does, but with each slot `Deferred`.

    The caller holds the store's lock until it has read those.
    """
    store.take_edits()
    store.require_whole("reading an optimizer's state")
    store.settings.require_numbers()
    progress, scaling = store.progress(), store.options.loss_scale
    counters, records = progress.counters, [*store.records.values(), *store.waiting]
    state = {
        "format_version": FORMAT_VERSION,
        "optimizer": store.name,
        **settings_of(store.settings),
        "iterations": int(counters.iterations),
        "skipped_steps": int(counters.skipped_steps),
        "loss_scale": None,
        **options_of(store.recipe),
        "weights": [_weight_entry(store, record, progress) for record in records],
    }
    if scaling:
        now = {"scale": float(counters.loss_scale), "good_steps": int(counters.good_steps)}
        state["loss_scale"] = now | dataclasses.asdict(scaling)
    if progress.shared:
        state["shared_numbers"] = dict(progress.shared)
    if store.order_varied:
        state["order_varied"] = store.order_varied
    if store.stopped_groups() or any(adapter._is_scheduled() for adapter in store.adapters()):
        state["lr_scheduler"] = True
    return state


def options_of(recipe: Recipe) -> Data:
    """Returns the clips and the options that go with a state, less those with their defaults."""
    options = {
        name: getattr(recipe.options, name)
        for name in SAVED_OPTIONS
        if getattr(recipe.options, name) != getattr(FixedOptions, name)
    }
    if recipe.options.ema is not None:
        options["ema"] = recipe.options.ema
    if recipe.clipping.hooks:
        options["grad_clip"] = [
            _clip_config(hook) if type(hook) in BUILT_IN_CLIPS else _named_function(hook)
            for hook in recipe.clipping.hooks
        ]
    return options


def _named_function(function: Callable[..., Any]) -> Data:
    return {"function": getattr(function, "__name__", type(function).__name__)}


def settings_of(settings: Settings) -> Data:
    values = hyperparameters(settings.rule)
    return {
        "hyperparameters": without_infinities(values) if is_ours(type(settings.rule)) else values,
        "lr": _lr_state(settings.lr),
        "groups": [
            {key: _lr_state(value) if key == "lr" else value for key, value in overrides.items()}
            for overrides in settings.overrides
        ],
    }


def _lr_state(source: LearningRate) -> Data:
    if not callable(source):
        return {"value": source}
    if not isinstance(source, lr.LRScheduler):
        # The rate that a torch scheduler has set, in an optimizer that `from_native` took over.
        is_set = hasattr(source, "schedule") and not isinstance(source, PerUpdate)
        return _named_function(source) | ({"value": lr_value(source)} if is_set else {})
    try:
        config = source.get_config()
    except ValueError:
        # It holds code. Whoever loads it builds it again, and gets its position from here.
        config = None
    return {"schedule": config, "state": source.state_dict()}


def _weight_entry(store: Store, record: Record, progress: Progress) -> Data:
    update, count = store.recipe.update_of(record), int(progress.counts[record.index])
    slots, shape = _slots_to_save(store, record, has_begun=count > 0), record.shape
    if store.backend and record.weight is not None and not (record.slots or record.loaded):
        shape = store.backend.shape(record.weight)  # With no state, it is free to be resized.
    entry: Data = {"name": record.name, "group": record.group, "shape": list(shape)}
    if update.number_names:
        entry["tallies"] = {
            x: float(progress.numbers[x][record.index]) for x in update.number_names
        }
    if update.slots_of_weights:
        entry["slots_of_weights"] = list(update.slots_of_weights)
    view = view_to_save(store.recipe, record) if record.view or count or slots else None
    if view:
        entry["view"] = view.as_data()
        own_shapes = {
            name: list(slot.shape)
            for name, slot in every_slot_of(update, record.shape).items()
            if name in slots and slot.own_shape is not None
        }
        if own_shapes:
            entry["slot_shapes"] = own_shapes
    return entry | {"count": count, "slots": slots}


def _slots_to_save(store: Store, record: Record, has_begun: bool) -> dict[str, Deferred]:
    """Returns the slots of the rule as it is now, which may have changed since the last step."""
    backend, update = store.backend, store.recipe.update_of(record)
    kept = record.slots or record.loaded
    dtype = "float64" if backend is None or record.weight is None else backend.dtype(record.weight)
    names = list(update.slots) if kept or has_begun else []
    slots = {}
    for name in names + [RESIDUAL] * (RESIDUAL in kept):
        if name not in kept:
            slot, wide = every_slot_of(update, record.shape)[name], np.dtype(compute_dtype(dtype))
            read = partial(np.full, slot.shape, slot.first_value, wide)
            slots[name] = Deferred(slot.shape, wide, read)
        elif record.slots and backend is not None:
            keys = [key for key in (name, name + SCALES) if key in kept]
            slots |= {key: _deferred(backend, kept[key], key) for key in keys}
        else:
            slots[name] = Deferred(kept[name].shape, kept[name].dtype, kept[name].copy)
    return slots


def view_to_save(recipe: Recipe, record: Record) -> View | None:
    """Returns how a weight is seen under its group's settings, if its update may depend on that."""
    group = recipe.settings.groups[record.group]
    if not record.needs_view(group):
        return None
    update = recipe.update_of(record)
    return update.view if isinstance(update.rule, MatrixRule) else record.view_in(group)


def _deferred(backend: Backend, slot: Tensor, name: str) -> Deferred:
    shape, dtype = whole_shape(backend, slot, name), backend.dtype(slot)

    def peek() -> np.ndarray:
        return backend.peek(slot).reshape(shape)

    if dtype == "bfloat16":
        return Deferred(shape, np.dtype(HELD_AS[dtype]), lambda: peek().copy(), peek)
    return Deferred(shape, np.dtype(dtype), lambda: backend.to_numpy(slot).reshape(shape), peek)


def as_tensor(backend: Backend, slot: np.ndarray) -> Tensor:
    if slot.dtype.name != HELD_AS["bfloat16"]:
        return backend.from_numpy(slot)
    return backend.cast(backend.from_numpy(from_bits(slot)), "bfloat16")
