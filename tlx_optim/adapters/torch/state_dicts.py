"""Make a state dict in torch's form fit the optimizer that loads it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch

from tlx_optim.adapters.torch.eval_mode import EVAL_KEYS
from tlx_optim.adapters.torch.groups import Groups
from tlx_optim.adapters.torch.options import OPTION_KEYS
from tlx_optim.common.aliases import Weights
from tlx_optim.common.fields import Fields
from tlx_optim.ir.rule import MatrixRule
from tlx_optim.ir.slots import every_slot_of
from tlx_optim.ir.update import EMA, EMA_UPDATE
from tlx_optim.layers.view import View
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.record import Record
from tlx_optim.state.restore_weights import comparable_names, kept_view
from tlx_optim.state.snapshot import view_to_save

#: The key under which a state dict holds how each weight was seen, where that matters.
SAVED_VIEWS = "tlx_optim_views"
#: A group's key, which says that its stacks were seen as such. It serves where only the groups and
#: the slots are kept, and tells those states from torch's own and from those of 0.2.0.
SEES_STACKS = "sees_stacks"
#: Keys that describe a group's weights. A load keeps them if the saved group lacks them.
_OF_WEIGHTS = ("use_muon", "stacked")
_NAMES = "param_names"
_BY_ORDER = 'To load by order, delete "param_names" from each group of the state.'


def fitted_groups(saved: Groups, groups: Groups) -> Groups:
    """The saved groups, with their weights in the order of `groups` wherever both have names.

    torch goes by order alone, and then takes on the saved names.
    """
    if [len(group["params"]) for group in saved] != [len(group["params"]) for group in groups]:
        return saved  # torch refuses them.
    old_names, new_names = _comparable_names(saved, groups)
    everywhere = {name for names in new_names for name in names}
    fitted = []
    for old, group, before, now in zip(saved, groups, old_names, new_names):
        new = {key: value for key, value in old.items() if key not in OPTION_KEYS}
        new = {key: group[key] for key in _OF_WEIGHTS if key in group} | new
        new |= {key: group[key] for key in (*OPTION_KEYS, _NAMES) if key in group}
        # torch.distributed.checkpoint has names for ids, and has matched them already.
        if before and now and before != now and not isinstance(old["params"][0], str):
            for name in set(before) & everywhere - set(now):
                raise ValueError(f"{name!r} is in another group than in the state. {_BY_ORDER}")
            new["params"] = [old["params"][i] for i in _places(before, now, group["params"])]
        fitted.append(new)
    return fitted


def _comparable_names(saved: Groups, groups: Groups) -> list[list[list[str]]]:
    """Returns `comparable_names` of both sides, with a list for each group."""
    sides: list[list[list[str]]] = [
        [x[_NAMES] if len(x.get(_NAMES, ())) == len(x["params"]) else [] for x in side]
        for side in (saved, groups)
    ]
    spelled = map(iter, comparable_names(*(list(chain.from_iterable(side)) for side in sides)))
    return [[list(islice(names, len(x))) for x in side] for side, names in zip(sides, spelled)]


def _places(saved: list[str], names: list[str], weights: Weights) -> list[int]:
    """The place of each weight among `saved`. Renamed ones go by order, if their shapes differ."""
    known = {name: place for place, name in enumerate(saved)}
    if len(known) < len(saved) or len(set(names)) < len(names):
        known = {}
    renamed = {place: name for place, name in enumerate(names) if name not in known}
    left = sorted(set(range(len(saved))) - {known.get(name) for name in names})
    if len({weights[place].shape for place in renamed}) < len(renamed):
        raise ValueError(
            f"the state has the names {[saved[place] for place in left[:3]]}, where this "
            f"optimizer has {list(renamed.values())[:3]}, and some of these weights have one "
            f'shape. Give "param_names" in the state the new names. {_BY_ORDER}'
        )
    others = iter(left)
    return [known[name] if name in known else next(others) for name in names]


def saved_views(recipe: Recipe, records: Sequence[Record]) -> dict[int, Any]:
    """Returns each weight's view. If none says more than a shape, a state dict stays torch's."""
    if all(x.view is None or x.view == View.bare(x.shape) for x in records):
        return {}
    views = {place: view_to_save(recipe, x) for place, x in enumerate(records) if x.slots}
    return {place: view.as_data() for place, view in views.items() if view}


def groups_with_stacks(recipe: Recipe, records: Sequence[Record]) -> set[int]:
    """Returns the groups in which the model has shown a stack, and the update depends on that."""
    groups = {record.group for record in records if record.view and record.view.stack}
    return {i for i in groups if recipe.tells_members_apart(recipe.settings.groups[i].rule)}


def loaded_view(
    recipe: Recipe, record: Record, slots: Mapping[str, Any], saved: object, saw_stacks: bool
) -> View | None:
    """How the saved run saw a weight. A state that does not record it shows it by its slots."""
    group = recipe.settings.groups[record.group]
    if saved is not None:
        view = View.read(Fields(saved, f"the view of {record.label}"))
        if view.model_shape != record.shape:
            return record.view  # The slots do not fit either, and their error says so.
        return kept_view(recipe, group, record, replace(record, view=view), has_begun=True)
    own = record.view
    if not saw_stacks:
        own = kept_view(recipe, group, record, replace(record, view=None), has_begun=True)
    if not (slots and isinstance(group.rule, MatrixRule)):
        return own
    own = own or View.bare(record.shape)
    for view in (own, own._replace(is_matrix=not own.is_matrix), View.bare(record.shape)):
        wanted = every_slot_of(replace(record, view=view).update_in(group), record.shape)
        shapes = {name: getattr(slot, "shape", None) for name, slot in slots.items()}
        if all(name in wanted and x in (None, wanted[name].shape) for name, x in shapes.items()):
            return view
    return record.view


def without_stale_average(
    state: Mapping[Any, Any], weights: Mapping[Any, Any], has_steps: bool
) -> Mapping[Any, Any]:
    """Returns `state` without the average of `ema=`, if torch.optim has trained on since.

    torch.optim keeps the average as a key that it does not know, and never updates it.

    Args:
        state: Each weight's entry.
        weights: The weight for each key of `state`.
        has_steps: Whether torch's class counts its steps. Its SGD and Muon do not.
    """
    entries = {key: state[key] for key in weights if EMA_UPDATE in (state.get(key) or ())}
    if not entries:
        return state
    last = max(abs(float(entry[EMA_UPDATE])) for entry in entries.values())
    steps = max(float(entry.get("step", 0)) for entry in entries.values()) if has_steps else 0
    # We write this number in float64, and torch's load casts it to the weight's dtype.
    if any(
        getattr(x[EMA_UPDATE], "dtype", torch.float64) != torch.float64 for x in entries.values()
    ):
        is_stale = steps != last
    else:
        is_stale = steps > last and all(weights[key].dtype == torch.float64 for key in entries)
    if not is_stale:
        return state
    stale = {EMA, EMA_UPDATE, *EVAL_KEYS}
    fresh = {
        key: {k: x for k, x in entry.items() if k not in stale} for key, entry in entries.items()
    }
    return {**state, **fresh}
