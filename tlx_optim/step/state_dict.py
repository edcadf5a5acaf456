"""An optimizer's state as plain data and arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from tlx_optim import lr
from tlx_optim.ir.programs import RESIDUAL, slots_of
from tlx_optim.rule import hyperparameters
from tlx_optim.step.recipe import Recipe
from tlx_optim.step.settings import LearningRate
from tlx_optim.step.state import Record, Store

FORMAT_VERSION = 1


def export(name: str, recipe: Recipe, store: Store) -> dict[str, Any]:
    store.require_whole("reading an optimizer's state")
    counters, settings = store.counters(), recipe.settings
    records = [*store.records.values(), *store.waiting]
    counts = store.counts.get(len(records)).tolist()
    scaling = {"scale": float(counters.loss_scale), "good_steps": int(counters.good_steps)}
    return {
        "format_version": FORMAT_VERSION,
        "optimizer": name,
        "hyperparameters": hyperparameters(settings.rule),
        "lr": _export_lr(settings.lr),
        "groups": [
            {key: _export_lr(value) if key == "lr" else value for key, value in overrides.items()}
            for overrides in settings.overrides
        ],
        "iterations": int(counters.iterations),
        "skipped_steps": int(counters.skipped_steps),
        "loss_scale": scaling if recipe.policy.loss_scale else None,
        "weights": [_export_weight(recipe, store, *each) for each in zip(records, counts)],
        **({"order_varied": True} if store.order_varied else {}),
    }


def _export_lr(source: LearningRate) -> dict[str, Any]:
    if not isinstance(source, lr.LRScheduler):
        return (
            {"function": getattr(source, "__name__", type(source).__name__)}
            if callable(source)
            else {"value": source}
        )
    try:
        config = source.get_config()
    except ValueError:
        # It holds code. Whoever loads it builds it again, and gets its position from here.
        config = None
    return {"schedule": config, "state": source.state_dict()}


def _export_weight(recipe: Recipe, store: Store, record: Record, count: int) -> dict[str, Any]:
    """The slots are those of the rule as it is now, which may have changed since the last step."""
    backend, rule = store.backend, recipe.settings.groups[record.group].rule
    dtype = "float64" if backend is None or record.weight is None else backend.dtype(record.weight)
    kept, declared = record.slots or record.loaded, slots_of(rule, dtype, record.shape)
    slots = {}
    for name in [*(rule.slots() if kept or count else ()), *kept.keys() & {RESIDUAL}]:
        if name not in kept:
            slot = declared[name]
            slots[name] = np.full(slot.shape, slot.first_value, slot.dtype)
        elif record.slots and backend is not None:
            slots[name] = backend.to_numpy(kept[name])
        else:
            slots[name] = np.array(kept[name])
    entry = {"name": record.name, "group": record.group, "shape": list(record.shape)}
    return entry | {"count": count, "slots": slots}
