"""Find the weight that each entry of a snapshot belongs to, and give it its view and its slots."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tlx_optim.common.aliases import Param, Params
from tlx_optim.common.deferred import Deferred
from tlx_optim.common.fields import Fields
from tlx_optim.common.signals import uninterrupted
from tlx_optim.common.threads import run_in_threads
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import models_of
from tlx_optim.ir.code import HALF_DTYPES, compute_dtype
from tlx_optim.ir.packing import packed
from tlx_optim.ir.rule import MatrixRule
from tlx_optim.ir.slots import RESIDUAL, SCALES, every_slot_of, slots_of
from tlx_optim.layers.description import without_wrappers
from tlx_optim.layers.view import View
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.record import Record, share_a_shape, whole_shape
from tlx_optim.state.settings import Group, Settings
from tlx_optim.state.store import Progress, Store
from tlx_optim.weights import check_weights, label

BY_ORDER = (
    "the saved state can be matched to weights only by their order, which is in doubt: {}, and "
    "some have the same shape. Pass the weights in the order that the saved run first met them, as "
    "in load_state_dict(state, weights=[...]). Or build both optimizers with params=, or use "
    "tlx_optim.save and load."
)


class SavedWeight(NamedTuple):
    """One entry of a snapshot. Its record has the slots as `loaded`."""

    record: Record
    updates: int
    numbers: Mapping[str, float]


def comparable_names(saved: Sequence[str], own: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns both lists in a spelling in which they hold the same names, if there is one.

    That is as they are; or without the parts that wrappers such as DDP add; or also without the
    prefix that all names of a list share. If there is none, only the wrappers' parts are dropped.
    """
    given = list(saved), list(own)
    unwrapped = list(map(without_wrappers, saved)), list(map(without_wrappers, own))
    shortened = _without_prefix(unwrapped[0]), _without_prefix(unwrapped[1])
    for old, new in (given, unwrapped, shortened):
        if sorted(old) == sorted(new):
            return old, new
    return unwrapped


def _without_prefix(names: list[str]) -> list[str]:
    length = os.path.commonprefix(names).rfind(".") + 1
    return [name[length:] for name in names]


def matched_params(
    store: Store, saved: list[Record], settings: Settings, state: Fields
) -> list[Param]:
    """Returns the weights in the order of `saved`: by name, or by order if that can swap none."""
    known = list(store.records.values())
    if len(known) > len(saved) or (store.closed and len(known) < len(saved)):
        raise ValueError(f"the state has {len(saved)} weights, and this optimizer {len(known)}")
    names, own_names = ([x.name for x in side if x.name is not None] for side in (saved, known))
    if store.backend and len(names) == len(saved) == len(known) > 0:
        keys, own_keys = comparable_names(names, own_names)
        by_name = dict(zip(own_keys, store.params))
        if len(by_name) == len(keys) and by_name.keys() == set(keys):
            return [by_name[key] for key in keys]
        params = models_of(store.backend, known[0].param).by_earlier_names(names, store.params)
        if params:
            return params
    _check_order(store, saved, settings, state)
    return store.params


def _check_order(store: Store, saved: list[Record], settings: Settings, state: Fields) -> None:
    known = list(store.records.values())
    if len(settings.groups) != len(store.settings.groups):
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


def prepare_weights(
    store: Store, recipe: Recipe, saved: list[SavedWeight], params: Params
) -> Callable[[], Progress]:
    """Returns a function that loads the slots, and gives the weights' saved counts and numbers.

    `recipe` is the one that the optimizer will have. Entries past `params` wait for their weights.
    """
    sources = [each.record for each in saved]
    waiting = [
        replace(each, loaded={name: np.array(array) for name, array in each.loaded.items()})
        for each in sources[len(params) :]
    ]
    backend, targets, loads = store.backend, [], []
    if params:
        backend = store.backend_for(params[0])
        targets = _targets(store, backend, params, sources)
        store.unshare_slots(backend)
        with uninterrupted():
            loads = [_prepare_slots(store, recipe, backend, *x) for x in zip(targets, saved)]

    def commit() -> Progress:
        run_in_threads([fill for load in loads for fill in load()])
        store.add(targets)
        store.backend, store.waiting = backend, waiting
        progress, size = store.progress(), len(store.records) + len(waiting)
        for record, (_, updates, numbers) in zip([*targets, *waiting], saved):
            progress.counts[record.index] = updates
            for name in {*progress.numbers, *numbers}:
                progress.numbers[name][record.index] = numbers.get(name, 0.0)
        return progress._replace(counts=progress.counts[:size])

    return commit


def _prepare_slots(
    store: Store, recipe: Recipe, backend: Backend, target: Record, saved: SavedWeight
) -> Callable[[], list[Callable[[], None]]]:
    """Returns a function that loads one weight's slots, or gives the calls that will fill them."""
    source, ema, dtype = saved.record, recipe.options.ema, backend.dtype(target.weight)
    group, what = recipe.settings.groups[source.group], source.label
    view = kept_view(store.recipe, group, target, source, saved.updates > 0)
    viewed = target if view is target.view else replace(target, view=view)
    update = viewed.update_in(group, ema, recipe.options.storage)
    if store.recipe.traced and update.view != target.update_in(group).view:
        raise RuntimeError(
            f"the saved run saw {what} in another layout than this compiled step does: load "
            "before the first step"
        )
    wanted, loaded = slots_of(update, dtype, source.shape), source.loaded
    if isinstance(group.rule, MatrixRule) and update.view != source.update_in(group).view:
        loaded = {name: array for name, array in loaded.items() if name == RESIDUAL}
    if RESIDUAL in loaded and dtype not in HALF_DTYPES:
        raise ValueError(
            f"{what} was in half precision, and has no place here for its residual, which holds "
            "the rest of its value. tlx_optim.save and load add that to a wider weight. To drop "
            f"it, delete the state's slots named {RESIDUAL!r}."
        )
    # Slots that exist are written in place, as a compiled step holds on to them. But the weight
    # may have been resized, and the state made to fit.
    kept = {
        name: slot
        for name, slot in target.slots.items()
        if name in wanted and whole_shape(backend, slot, name) == wanted[name].shape
    }
    with backend.updating():
        emptied = replace(target, slots=kept, loaded={})
        slots = emptied.fitted_slots(backend, update, what) if loaded or kept else {}

    def commit() -> list[Callable[[], None]]:
        target.group, target.name, target.view = source.group, target.name or source.name, view
        target.set_slots(backend, slots)
        fills = []
        for name in slots:
            if name.endswith(SCALES):
                continue
            filler = None if name + SCALES in wanted else getattr(loaded.get(name), "filler", None)
            fill = filler and filler(partial(backend.memory_to_write, slots[name]))
            if fill:
                fills.append(fill)
                continue
            if name in loaded:
                values = _values(backend, loaded[name], wanted[name].dtype)
            else:
                slot = every_slot_of(update, source.shape)[name]
                first = np.array(slot.first_value, compute_dtype(dtype))
                values = np.broadcast_to(first, slot.shape)
            for key, array in packed(name, values, wanted):
                backend.write(slots[key], array)
            del values, array  # They must not be held while the next slot is read.
        return fills

    return commit


def _values(backend: Backend, saved: np.ndarray | Deferred, dtype: str) -> np.ndarray:
    """Reads a saved slot for one of `dtype`. From bfloat16 to bfloat16 it is not widened."""
    bfloat16 = backend.numpy_bfloat16
    if dtype == "bfloat16" and bfloat16 is not None and isinstance(saved, Deferred) and saved.peek:
        array = saved.peek()
        return array.view(bfloat16) if array.dtype == np.uint16 else array
    return np.asarray(saved)


def kept_view(
    recipe: Recipe, group: Group, target: Record, source: Record, has_begun: bool
) -> View | None:
    """Returns the view with which the weight `target` goes on from the saved `source`.

    A checkpoint records which weights were treated as matrices and as stacks, and a resumed run
    keeps that choice. A weight that has had no update takes what its model says.
    """
    if target.view is None:
        return source.view
    if not has_begun:
        return target.view
    if source.view is None:
        took_one_norm = target.view.stack and recipe.tells_members_apart(group.rule)
        return View.bare(source.shape) if took_one_norm and group.stacked is None else target.view
    # A saved view has its group's settings in it. The model's leaves them free to change.
    is_same = source.update_in(group) == target.update_in(group)
    is_same &= source.view.stack == target.view.stack and target.view.is_matrix is not None
    return target.view if is_same else source.view


def _targets(store: Store, backend: Backend, params: Params, saved: list[Record]) -> list[Record]:
    """Returns the record of each of `params`. A weight that the store lacks gets a new one."""
    grouped = len(store.settings.groups) > 1
    weights = backend.unwrap_each(params)
    labels = [label(each.name, place) for place, each in enumerate(saved)]
    check_weights(backend, weights, labels)
    targets, index = [], len(store.records)
    for param, weight, source, what in zip(params, weights, saved, labels):
        shape, record = backend.shape(weight), store.records.get(id(weight))
        if shape != source.shape:
            raise ValueError(f"{what} has the shape {source.shape} in the state, and {shape} here")
        if record is None:
            if store.closed:
                raise ValueError(f"{what} of the state is not among this optimizer's params")
            record, index = Record(param, weight, shape, index), index + 1
        elif grouped and record.group != source.group:
            raise ValueError(
                f"{what} is in group {source.group} in the state, and in {record.group} here"
            )
        targets.append(record)
    loaded = set(targets)
    for record, count in zip(store.records.values(), store.counts.get(len(store.records))):
        if record not in loaded and (count or grouped):
            raise ValueError(f"the state has nothing for {record.label} of this optimizer")
    return targets
