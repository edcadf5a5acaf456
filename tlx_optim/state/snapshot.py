"""An optimizer as plain data: its config says how to build it, and its state where it is."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tlx_optim import lr
from tlx_optim.clip import BUILT_IN_CLIPS, TracedClip, without_infinities
from tlx_optim.common.aliases import Tensor
from tlx_optim.common.deferred import Deferred
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import compute_dtype
from tlx_optim.ir.packing import HELD_AS, bits_of_bfloat16, from_bits
from tlx_optim.ir.slots import RESIDUAL, SCALES, every_slot_of
from tlx_optim.layers.view import View
from tlx_optim.rule import MatrixRule, hyperparameters
from tlx_optim.state.rates import PerUpdate
from tlx_optim.state.recipe import Policy, Recipe
from tlx_optim.state.record import whole_shape
from tlx_optim.state.settings import LearningRate, Settings, lr_value
from tlx_optim.state.store import Record, Store

FORMAT_VERSION = 1
#: The options that change a run's results, and so go with its state. `ema` and `loss_scale` do too.
SAVED_POLICIES = ("on_nonfinite", "sparse")


def config_of(name: str, settings: Settings, recipe: Recipe, store: Store) -> dict[str, Any]:
    config = {"optimizer": name, "lr": _lr_config("lr", settings.lr)}
    config |= without_infinities(hyperparameters(settings.rule))
    if clips := list(map(_clip_config, recipe.clipping.hooks)):
        config["grad_clip"] = clips if len(clips) > 1 else clips[0]
    defaults, policy = dataclasses.asdict(Policy()), dataclasses.asdict(recipe.policy)
    config |= {key: value for key, value in policy.items() if value != defaults[key]}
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


def _clip_config(hook: Callable[..., Any]) -> dict[str, Any]:
    if isinstance(hook, TracedClip) and type(hook) in BUILT_IN_CLIPS:
        return hook._config()
    raise ValueError(f"a config cannot hold grad_clip={hook!r}, which is your own code")


def state_of(name: str, recipe: Recipe, store: Store) -> dict[str, Any]:
    """Its slots are `Deferred`, and must be read before the next step."""
    store.require_whole("reading an optimizer's state")
    counters = store.counters()
    records = [*store.records.values(), *store.waiting]
    counts = store.counts.get(len(records)).tolist()
    tallies = {name: each.get(len(records)).tolist() for name, each in store.tallies.items()}
    scaling = {"scale": float(counters.loss_scale), "good_steps": int(counters.good_steps)}
    scaling |= dataclasses.asdict(recipe.policy.loss_scale) if recipe.policy.loss_scale else {}
    return {
        "format_version": FORMAT_VERSION,
        "optimizer": name,
        **settings_of(recipe.settings),
        "iterations": int(counters.iterations),
        "skipped_steps": int(counters.skipped_steps),
        "loss_scale": scaling if recipe.policy.loss_scale else None,
        **({} if recipe.policy.ema is None else {"ema": recipe.policy.ema}),
        **options_of(recipe),
        "weights": [_export_weight(recipe, store, *each, tallies) for each in zip(records, counts)],
        **({"order_varied": store.order_varied} if store.order_varied else {}),
    }


def options_of(recipe: Recipe) -> dict[str, Any]:
    """The clips and the saved options, less those that have their defaults."""
    options = {
        name: getattr(recipe.policy, name)
        for name in SAVED_POLICIES
        if getattr(recipe.policy, name) != getattr(Policy, name)
    }
    if recipe.clipping.hooks:
        options["grad_clip"] = [
            _clip_config(hook) if type(hook) in BUILT_IN_CLIPS else _named_function(hook)
            for hook in recipe.clipping.hooks
        ]
    return options


def _named_function(function: Callable[..., Any]) -> dict[str, Any]:
    return {"function": getattr(function, "__name__", type(function).__name__)}


def settings_of(settings: Settings) -> dict[str, Any]:
    return {
        "hyperparameters": hyperparameters(settings.rule),
        "lr": _export_lr(settings.lr),
        "groups": [
            {key: _export_lr(value) if key == "lr" else value for key, value in overrides.items()}
            for overrides in settings.overrides
        ],
    }


def _export_lr(source: LearningRate) -> dict[str, Any]:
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


def _export_weight(
    recipe: Recipe, store: Store, record: Record, count: int, tallies: Mapping[str, list[float]]
) -> dict[str, Any]:
    """The slots are those of the rule as it is now, which may have changed since the last step."""
    backend: Any = store.backend
    rule = recipe.rule_of(record)
    dtype = "float64" if backend is None or record.weight is None else backend.dtype(record.weight)
    kept, declared = record.slots or record.loaded, every_slot_of(rule, record.shape)
    slots = {}
    for name in [*(rule.slots() if kept or count else ()), *kept.keys() & {RESIDUAL}]:
        if name not in kept:
            slot, wide = declared[name], np.dtype(compute_dtype(dtype))
            read = partial(np.full, slot.shape, slot.first_value, wide)
            slots[name] = Deferred(slot.shape, wide, read)
        elif record.slots and backend is not None:
            keys = [key for key in (name, name + SCALES) if key in kept]
            slots |= {key: _deferred(backend, kept[key], key) for key in keys}
        else:
            slots[name] = Deferred(kept[name].shape, kept[name].dtype, kept[name].copy)
    shape = record.shape if kept or record.weight is None else backend.shape(record.weight)
    entry: dict[str, Any] = {"name": record.name, "group": record.group, "shape": list(shape)}
    if names := rule.tallies():
        entry["tallies"] = {x: tallies[x][record.index] if x in tallies else 0.0 for x in names}
    if names := rule.slots_of_weights():
        entry["slots_of_weights"] = list(names)
    if (record.view or count or slots) and (view := view_to_save(recipe, record)):
        entry["view"] = view.as_data()
        if shaped := [
            x for x, slot in declared.items() if x in slots and slot.own_shape is not None
        ]:
            entry["slot_shapes"] = {name: list(declared[name].shape) for name in shaped}
    return entry | {"count": count, "slots": slots}


def view_to_save(recipe: Recipe, record: Record) -> View | None:
    """How a weight is seen, with its group's settings, if its update may depend on that."""
    shared = recipe.settings.groups[record.group].rule
    if not record.needs_view(shared):
        return None
    rule = recipe.rule_of(record)
    is_matrix_rule = isinstance(rule._inner(), MatrixRule)
    return rule._weight_view() if is_matrix_rule else record.view_under(shared)


def _deferred(backend: Backend, slot: Tensor, name: str) -> Deferred:
    shape, dtype = whole_shape(backend, slot, name), backend.dtype(slot)
    if dtype != "bfloat16":
        return Deferred(shape, np.dtype(dtype), lambda: backend.to_numpy(slot).reshape(shape))
    return Deferred(
        shape, np.dtype(HELD_AS[dtype]), lambda: bits_of_bfloat16(backend.to_numpy(slot))
    )


def as_tensor(backend: Backend, slot: np.ndarray) -> Tensor:
    if slot.dtype.name != HELD_AS["bfloat16"]:
        return backend.from_numpy(slot)
    return backend.cast(backend.from_numpy(from_bits(slot)), "bfloat16")
