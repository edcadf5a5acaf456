"""The model of a schedule-free run, which is not the point at which the run trains.

Such a file holds the training point, so that the run can resume. The rule's `averaged_weight`
makes the model from that and the slots.
"""

import dataclasses
from functools import partial

import numpy as np

from tlx_optim import lr
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Json, tensor_key
from tlx_optim.ir.programs import has_average
from tlx_optim.ir.rule import Rule
from tlx_optim.ir.slots import RESIDUAL
from tlx_optim.ir.update import EMA, Update
from tlx_optim.optimizer import Optimizer
from tlx_optim.port.allow import Risk
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.steps import retyped
from tlx_optim.state.algorithms import default_rule, optimizer_class
from tlx_optim.state.settings import Group

_NOTE = "these are the run's averaged weights, which are its model, and not its training point"


def with_averaged_weights(file: WeightFile) -> WeightFile:
    """Returns the file with each weight's average as its value, if the run's rule keeps one.

    Otherwise it returns `file` itself. The average of `ema=` does not count.
    """
    state, tracked = file.metadata.optimizer or {}, file.metadata.tracked
    trained = [x for x in file.metadata.entries if tracked.get(x.name, {}).get("count")]
    rules, unknown = {}, set()
    for group in {tracked[entry.name]["group"] for entry in trained}:
        rule = _rule_of(state, group)
        if rule is None:
            unknown.add(group)
        elif has_average(Update(rule)):
            rules[group] = rule

    def average(entry: Entry) -> np.ndarray:
        try:
            return _average(file, entry, rules[tracked[entry.name]["group"]])
        except (AttributeError, LookupError, OverflowError, TypeError) as error:
            raise ValueError(f"its optimizer's state is malformed ({error!s:.200})") from error

    averaged = [entry for entry in trained if tracked[entry.name]["group"] in rules]
    risks = list(file.risks)
    if any(x["count"] and x["group"] in unknown and x.get("has_average") for x in tracked.values()):
        risks.append(
            Risk(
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
    arrays = dict(file.arrays)
    arrays.update((tensor_key(entry.name), partial(average, entry)) for entry in averaged)
    return dataclasses.replace(file.with_arrays(arrays), risks=risks, notes=notes)


def _rule_of(state: Json, group: int) -> Rule | None:
    """Returns the rule of a saved group, or None if this process has no class that builds it."""
    try:
        shared = default_rule(optimizer_class(state["optimizer"]))
        own = {key: x for key, x in state["groups"][group].items() if key != "lr"}
        return Group.of(dataclasses.replace(shared, **state["hyperparameters"]), own).rule
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _rate(state: Json, group: int) -> float:
    """Returns a group's learning rate, which an average may read; 0 if it came from a function."""
    own = state["groups"][group]
    saved = own.get("lr", state["lr"])
    rate = saved.get("value", 0.0)
    if saved.get("schedule"):
        schedule = lr.from_config(saved["schedule"])
        schedule.load_state_dict(saved["state"])
        rate = schedule()
    return float(rate * own.get("lr_scale", 1.0))


def _average(file: WeightFile, entry: Entry, rule: Rule) -> np.ndarray:
    """Returns one weight's average, as a NumPy optimizer that loads its state computes it."""
    state, record = file.metadata.optimizer or {}, file.metadata.tracked[entry.name]
    slots = {name: file.slot(entry, name) for name in record["slots"] if name != EMA}
    dtype = "float64" if entry.dtype == "float64" else "float32"
    weight = np.array(file.tensor(entry), dtype, order="C")
    weight += slots.pop(RESIDUAL, 0)
    own = {"name": None, "group": 0, "shape": list(weight.shape), "slots": slots}
    rate = _rate(state, record["group"])
    optimizer = Optimizer(rule, rate, params=[weight], backend="numpy", kernel="ops")
    loaded = {"iterations": state["iterations"], "weights": [record | own]}
    optimizer.load_state_dict(optimizer.state_dict() | loaded)
    with optimizer.averaged():
        return retyped(weight.copy(), entry, entry)
