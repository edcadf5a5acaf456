"""The model of a schedule-free run, which is not the point at which the run trains.

Such a file holds the training point, so that the run can resume. The rule's `averaged_weight`
makes the model from that and the slots.
"""

import dataclasses
from typing import Any

import numpy as np

from tlx_optim import lr
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.file import Derived, Source
from tlx_optim.checkpoint.metadata import slot_key, tensor_key
from tlx_optim.ir.programs import has_average
from tlx_optim.ir.slots import RESIDUAL
from tlx_optim.ir.update import EMA
from tlx_optim.optimizer import Optimizer
from tlx_optim.port.allow import Doubt
from tlx_optim.port.precision import retyped
from tlx_optim.rule import Rule
from tlx_optim.state.algorithms import default_rule, optimizer_class
from tlx_optim.state.settings import Group

_NOTE = "these are the run's averaged weights, which are its model, and not its training point"


def with_averaged_weights(file: Source) -> Source:
    """`file` itself, unless its rule keeps an average. That of `ema=` does not count."""
    state, tracked = file.metadata.optimizer or {}, file.metadata.tracked
    trained = [x for x in file.metadata.entries if tracked.get(x.name, {}).get("count")]
    rules, unknown = {}, set()
    for group in {tracked[entry.name]["group"] for entry in trained}:
        if (rule := _rule_of(state, group)) is None:
            unknown.add(group)
        elif has_average(rule):
            rules[group] = rule
    averaged = {tensor_key(x.name): x for x in trained if tracked[x.name]["group"] in rules}

    def array(key: str) -> np.ndarray:
        if key not in averaged:
            return file.array(key)
        entry = averaged[key]
        try:
            return _average(file, entry, rules[tracked[entry.name]["group"]])
        except (AttributeError, LookupError, OverflowError, TypeError) as error:
            raise ValueError(f"its optimizer's state is malformed ({error!s:.200})") from error

    doubts = list(file.doubts)
    if any(x["count"] and x["group"] in unknown and _may_average(x) for x in tracked.values()):
        doubts.append(
            Doubt(
                "average",
                f"the run's optimizer {state['optimizer']!r:.200} is not known here, so these "
                "weights are its training point, and its model may be their average",
                "Import its subclass of Optimizer first, or load with the optimizer and call "
                "averaged()",
            )
        )
    elif not averaged:
        return file
    notes = [*file.notes, _NOTE] if averaged else file.notes
    return Derived(file.metadata, array, file.verify, doubts, file.warnings, notes)


def _may_average(record: dict[str, Any]) -> bool:
    """Formats 1 and 2 do not say it, but an average needs a second version of the weight."""
    return bool(record.get("has_average") or set(record.get("slots_of_weights", ())) - {EMA})


def _rule_of(state: dict[str, Any], group: int) -> Rule | None:
    """None if this process has no class that builds it."""
    try:
        shared = default_rule(optimizer_class(state["optimizer"]))
        own = {key: x for key, x in state["groups"][group].items() if key != "lr"}
        return Group.of(dataclasses.replace(shared, **state["hyperparameters"]), own).rule
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _rate(state: dict[str, Any], group: int) -> float:
    """The group's learning rate, which an average may read; 0 where the file lacks its code."""
    own = state["groups"][group]
    saved = own.get("lr", state["lr"])
    rate = saved.get("value", 0.0)
    if saved.get("schedule"):
        schedule = lr.from_config(saved["schedule"])
        schedule.load_state_dict(saved["state"])
        rate = schedule()
    return float(rate * own.get("lr_scale", 1.0))


def _average(file: Source, entry: Entry, rule: Rule) -> np.ndarray:
    """A NumPy optimizer takes this one weight and its state, and shows the average."""
    state: Any = file.metadata.optimizer
    record, shaped = file.metadata.tracked[entry.name], file.metadata.slot_shapes(entry)
    slots = {x: file.array(slot_key(entry.name, x)) for x in record["slots"] if x != EMA}
    slots = {name: x if name in shaped else entry.to_native(x) for name, x in slots.items()}
    dtype = "float64" if entry.dtype == "float64" else "float32"
    weight = np.array(entry.to_native(file.array(tensor_key(entry.name))), dtype, order="C")
    weight += slots.pop(RESIDUAL, 0)
    own = {"name": None, "group": 0, "shape": list(weight.shape), "slots": slots}
    rate = _rate(state, record["group"])
    optimizer = Optimizer(rule, rate, params=[weight], backend="numpy", kernel="ops")
    loaded = {"iterations": state["iterations"], "weights": [record | own]}
    optimizer.load_state_dict(optimizer.state_dict() | loaded)
    with optimizer.averaged():
        return entry.to_stored(retyped(weight.copy(), entry, entry))
