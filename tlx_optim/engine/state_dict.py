"""An optimizer's state as plain data and NumPy arrays, and back."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tlx_optim import arguments, lr
from tlx_optim.engine.engine import Engine
from tlx_optim.engine.state import WeightState
from tlx_optim.kernels.code import compute_dtype
from tlx_optim.kernels.programs import RESIDUAL, slot_defaults
from tlx_optim.param_groups import LearningRate, Settings
from tlx_optim.rule import hyperparameters
from tlx_optim.weights import check_weights, label

FORMAT_VERSION = 1

Commit = Callable[[], None]


def export(name: str, engine: Engine) -> dict[str, Any]:
    counters, settings = engine.pull(), engine.settings
    scaling = {"scale": counters.loss_scale, "good_steps": counters.good_steps}
    return {
        "format_version": FORMAT_VERSION,
        "optimizer": name,
        "hyperparameters": hyperparameters(settings.rule),
        "lr": _export_lr(settings.lr),
        "groups": [
            {key: _export_lr(value) if key == "lr" else value for key, value in overrides.items()}
            for overrides in settings.overrides
        ],
        "iterations": counters.iterations,
        "skipped_steps": counters.skipped_steps,
        "loss_scale": scaling if engine.policy.loss_scale else None,
        "weights": [
            _export_weight(engine, state)
            for state in (*engine.store.states.values(), *engine.store.waiting)
        ],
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


def _export_weight(engine: Engine, state: WeightState) -> dict[str, Any]:
    """The slots are those of the rule as it is now, which may have changed since the last step."""
    held, slots = state.slots or state.loaded, {}
    first_values = engine.settings.groups[state.group].rule.slots() if held or state.count else {}
    for name in [*first_values, *([RESIDUAL] if RESIDUAL in held else [])]:
        if name not in held:
            slots[name] = np.full(state.shape, first_values[name], _slot_dtype(engine, state))
        elif state.slots and engine.backend is not None:
            slots[name] = engine.backend.to_numpy(held[name])
        else:
            slots[name] = np.array(held[name])
    return {
        "name": state.name,
        "group": state.group,
        "shape": list(state.shape),
        "count": state.count,
        "slots": slots,
    }


def _slot_dtype(engine: Engine, state: WeightState) -> str:
    if engine.backend is None or state.weight is None:
        return "float64"
    return compute_dtype(engine.backend.dtype(state.weight))


def prepare_load(name: str, engine: Engine, state: Any, held: Sequence[Any] | None) -> Commit:
    """Check everything, and return the function that then loads it.

    `state["weights"][i]` goes to `held[i]`. With None, they go to the weights that the optimizer
    knows, in order, and any more wait for the weights of its next steps.
    """
    engine.require_eager("loading a state")
    _check_header(name, state)
    commits: list[Commit] = []
    settings = _settings(engine.settings, state, commits)
    if engine.stage is not None:
        engine.stage.check_settings(settings)
    saved = [
        _saved_weight(settings, entry, place)
        for place, entry in enumerate(_field(state, "weights", list))
    ]
    counters = _counters(engine, state)
    commits.append(_prepare_weights(engine, settings, saved, held))

    def commit() -> None:
        engine.pull()
        for each in commits:
            each()
        engine.change_settings(settings)
        vars(engine.counters).update(counters)
        engine.push()

    return commit


def _field(data: Any, key: str, kind: Any = object) -> Any:
    if not isinstance(data, Mapping) or key not in data:
        raise ValueError(f"this is not an optimizer's state from tlx_optim: {key!r} is missing")
    if not isinstance(data[key], kind):
        raise ValueError(f"{key!r} of the state cannot be a {type(data[key]).__name__}")
    return data[key]


def _count(data: Any, key: str) -> int:
    return arguments.integer(key, _field(data, key), at_least=0)


def _check_header(name: str, state: Any) -> None:
    version = _count(state, "format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"the state has format version {version}, and this tlx_optim reads version "
            f"{FORMAT_VERSION}. A newer state needs a newer tlx_optim."
        )
    if _field(state, "optimizer") != name:
        raise ValueError(f"cannot load the state of {state['optimizer']!r} into {name}")


def _settings(current: Settings, state: Mapping[str, Any], commits: list[Commit]) -> Settings:
    values, ours = _field(state, "hyperparameters", Mapping), hyperparameters(current.rule)
    if unknown := values.keys() - ours.keys():
        raise ValueError(
            f"the state has hyperparameters that this optimizer lacks: {sorted(map(str, unknown))}"
        )
    groups = _field(state, "groups", list)
    if not groups or not all(isinstance(group, Mapping) for group in groups):
        raise ValueError("'groups' of the state must be a list of dicts, and not empty")
    if len(current.groups) not in (1, len(groups)):
        raise ValueError(
            f"the state has {len(groups)} groups, and this optimizer {len(current.groups)}"
        )
    own = current.overrides if len(current.groups) == len(groups) else [{}] * len(groups)
    overrides = [dict(group) for group in groups]
    for index, (group, mine) in enumerate(zip(overrides, own)):
        if "lr" in group:
            group["lr"] = _lr(f"the lr of group {index}", mine.get("lr", 0.0), group["lr"], commits)
    shared = _lr("lr", current.lr, _field(state, "lr"), commits)
    return Settings.checked(dataclasses.replace(current.rule, **values), shared, overrides)


def _lr(what: str, current: LearningRate, saved: Any, commits: list[Commit]) -> LearningRate:
    """The user's own schedule or function stays, so that the loop that steps it goes on working."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"{what} of the state must be a dict")
    is_schedule = isinstance(current, lr.LRScheduler)
    if "value" in saved and not callable(current):
        return arguments.real(what, saved["value"], at_least=0)
    if "function" in saved and callable(current) and not is_schedule:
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
        "load, and then set opt.lr if you want another."
    )


def _counters(engine: Engine, state: Mapping[str, Any]) -> dict[str, Any]:
    counters: dict[str, Any] = {key: _count(state, key) for key in ("iterations", "skipped_steps")}
    scaling = _field(state, "loss_scale", Mapping | None)
    if scaling is not None and engine.policy.loss_scale:
        counters["loss_scale"] = arguments.real(
            "the loss scale", _field(scaling, "scale"), at_least=1
        )
        counters["good_steps"] = _count(scaling, "good_steps")
    return counters | {"grad_norm": None}


def _saved_weight(settings: Settings, entry: Any, place: int) -> WeightState:
    name, group, count = (
        _field(entry, "name", str | None),
        _count(entry, "group"),
        _count(entry, "count"),
    )
    what = f"{label(name, place)} of the state"
    shape = tuple(
        arguments.integer("shape", size, at_least=0)
        for size in _field(entry, "shape", list | tuple)
    )
    if group >= len(settings.groups):
        raise ValueError(f"{what} is in group {group}, of {len(settings.groups)}")
    slots, needed = _field(entry, "slots", Mapping), settings.groups[group].rule.slots()
    if (count or slots) and not needed.keys() <= slots.keys():
        raise ValueError(f"{what} has the slots {list(slots)}, but needs {list(needed)}")
    if unknown := slots.keys() - {*needed, RESIDUAL}:
        raise ValueError(f"{what} has slots that this optimizer lacks: {sorted(map(str, unknown))}")
    for slot, array in slots.items():
        if not (isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.shape == shape):
            raise ValueError(
                f"the slot {slot!r} of {what} must be a float array of the shape {shape}"
            )
    return WeightState(None, None, shape, name, group, count, loaded=slots)


def _prepare_weights(
    engine: Engine, settings: Settings, saved: list[WeightState], held: Sequence[Any] | None
) -> Commit:
    store = engine.store
    known = list(store.states.values())
    if not saved:
        # The saved run had not started, so every weight goes back to its start.
        held = [state.held for state in known]
        saved = [WeightState(None, None, state.shape, group=state.group) for state in known]
    if held is None:
        held = [state.held for state in known]
        if len(held) > len(saved) or (store.closed and len(held) < len(saved)):
            raise ValueError(f"the state has {len(saved)} weights, and this optimizer {len(held)}")
        named = _by_name(known, saved)
        if named is None and len(settings.groups) != len(engine.settings.groups):
            raise ValueError(
                f"the state lists its weights in {len(settings.groups)} groups, which may not be "
                "their order here. Build the optimizer with the same groups, or with named params."
            )
        held = named or held
    waiting = [
        dataclasses.replace(each, loaded={name: np.array(a) for name, a in each.loaded.items()})
        for each in saved[len(held) :]
    ]
    backend = engine.backend_for(held[0]) if held else None
    targets = [] if backend is None else _targets(engine, backend, held, saved)

    def commit() -> None:
        engine.planner.clear()
        store.waiting = []
        store.add(targets)
        store.waiting = waiting
        if backend is None:
            return
        engine.backend = backend
        for state, source in zip(targets, saved):
            state.group, state.count, state.name = (
                source.group,
                source.count,
                state.name or source.name,
            )
            state.loaded = {}
            rule = settings.groups[state.group].rule
            if source.loaded or state.slots:
                # In place, where there are slots already: a compiled step holds on to them.
                with backend.updating():
                    state.fit_slots(backend, rule)
                for slot, first in slot_defaults(rule, backend.dtype(state.weight)).items():
                    array = source.loaded.get(slot)
                    backend.write(
                        state.slots[slot], np.full(state.shape, first) if array is None else array
                    )

    return commit


def _by_name(known: list[WeightState], saved: list[WeightState]) -> list[Any] | None:
    """The weights in the order of `saved`, where both sides have the same names."""
    by_name = {state.name: state.held for state in known}
    names = [each.name for each in saved]
    if None in by_name or len(by_name) != len(names) or by_name.keys() != set(names):
        return None
    return [by_name[name] for name in names]


def _targets(
    engine: Engine, backend: Any, held: Sequence[Any], saved: list[WeightState]
) -> list[WeightState]:
    store = engine.store
    weights = list(map(backend.unwrap, held))
    labels = [label(each.name, place) for place, each in enumerate(saved)]
    check_weights(backend, weights, labels)
    targets = []
    for each, weight, source, what in zip(held, weights, saved, labels):
        shape, state = backend.shape(weight), store.states.get(id(weight))
        if shape != source.shape:
            raise ValueError(f"{what} has the shape {source.shape} in the state, and {shape} here")
        if state is None and store.closed:
            raise ValueError(f"{what} of the state is not among this optimizer's params")
        if state is not None and len(engine.settings.groups) > 1 and state.group != source.group:
            raise ValueError(
                f"{what} is in group {source.group} in the state, and in {state.group} here"
            )
        targets.append(state or WeightState(each, weight, shape))
    loaded = set(map(id, weights))
    for place, state in enumerate(store.states.values()):
        if id(state.weight) not in loaded and (state.count or len(engine.settings.groups) > 1):
            raise ValueError(
                f"the state has nothing for {label(state.name, place)} of this optimizer"
            )
    return targets
