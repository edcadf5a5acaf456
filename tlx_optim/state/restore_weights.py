"""Give each weight of a checked state its place, its view and its slots."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Params
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import HALF_DTYPES, compute_dtype
from tlx_optim.ir.packing import packed
from tlx_optim.ir.slots import RESIDUAL, every_slot_of, slots_of
from tlx_optim.layers.view import View
from tlx_optim.rule import MatrixRule, Rule
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.record import whole_shape
from tlx_optim.state.settings import Settings
from tlx_optim.state.store import Record
from tlx_optim.step.stepper import Stepper
from tlx_optim.weights import check_weights, label

Commit = Callable[[], None]


def prepare_weights(
    stepper: Stepper,
    settings: Settings,
    ema: float | None,
    saved: list[Record],
    counts: list[int],
    tallies: Sequence[Mapping[str, float]],
    params: Params,
) -> Commit:
    store = stepper.store
    waiting = [
        replace(each, loaded={name: np.array(a) for name, a in each.loaded.items()})
        for each in saved[len(params) :]
    ]
    backend: Any = stepper.backend_for(params[0]) if params else store.backend
    targets = _targets(stepper, backend, params, saved) if params else []
    stepper.plans.unshare_slots(backend)
    commits = [
        _prepare_one(stepper, backend, settings.groups[source.group].rule, ema, target, source, n)
        for target, source, n in zip(targets, saved, counts)
    ]
    indices = [record.index for record in (*targets, *waiting)]

    def commit() -> None:
        for each in commits:
            each()
        store.add(targets)
        store.backend, store.waiting = backend, waiting
        size = len(store.records) + len(waiting)
        all_counts = store.counts.get(size + len(saved))
        all_counts[indices] = counts
        store.counts.set(all_counts[:size])
        for name in {*store.tallies, *chain.from_iterable(tallies)}:
            store.tallies[name].put(indices, [each.get(name, 0.0) for each in tallies], size)
        store.clear_stats()

    return commit


def _prepare_one(
    stepper: Stepper,
    backend: Backend,
    shared: Rule,
    ema: float | None,
    target: Record,
    source: Record,
    count: int,
) -> Commit:
    what, view = (
        label(source.name, source.index),
        kept_view(stepper.recipe, shared, target, source, count > 0),
    )
    rule = replace(target, view=view).rule(shared, ema, stepper.recipe.policy.storage)
    if (
        stepper.recipe.traced_rules
        and rule._weight_view() != target.rule(shared, ema)._weight_view()
    ):
        raise RuntimeError(
            f"the saved run saw {what} in another layout than this compiled step does: load "
            "before the first step"
        )
    wanted, loaded = slots_of(rule, backend.dtype(target.weight), source.shape), source.loaded
    is_seen_alike = rule._weight_view() == source.rule(shared, ema)._weight_view()
    if isinstance(shared, MatrixRule) and not is_seen_alike:
        loaded = {name: x for name, x in loaded.items() if name == RESIDUAL}
    if RESIDUAL in loaded and backend.dtype(target.weight) not in HALF_DTYPES:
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
    with uninterrupted(), backend.updating():
        emptied = replace(target, slots=kept, loaded={})
        slots = emptied.fitted_slots(backend, rule, what) if loaded or kept else {}

    wide = compute_dtype(backend.dtype(target.weight))

    def commit() -> None:
        target.group, target.name, target.view = source.group, target.name or source.name, view
        target.set_slots(backend, slots)
        for name, slot in every_slot_of(rule, source.shape).items():
            if name in slots:
                first = np.broadcast_to(np.array(slot.first_value, wide), slot.shape)
                for key, array in packed(name, np.asarray(loaded.get(name, first)), wanted):
                    backend.write(slots[key], array)

    return commit


def kept_view(
    recipe: Recipe, shared: Rule, target: Record, source: Record, has_begun: bool
) -> View | None:
    """A resumed run keeps its choices: which weights are matrices, and which are stacks.

    A weight that has had no update takes what its model says.
    """
    if target.view is None:
        return source.view
    if not has_begun:
        return target.view
    if source.view is None:
        took_one_norm = target.view.stack and recipe.tells_members_apart(shared)
        return View.bare(source.shape) if took_one_norm and shared._stacked is None else target.view
    # A saved view has its group's settings in it. The model's leaves them free to change.
    is_same = source.rule(shared, None) == target.rule(shared, None)
    is_same &= source.view.stack == target.view.stack and target.view.is_matrix is not None
    return target.view if is_same else source.view


def _targets(
    stepper: Stepper, backend: Backend, params: Params, saved: list[Record]
) -> list[Record]:
    store, grouped = stepper.store, len(stepper.recipe.settings.groups) > 1
    weights = list(map(backend.unwrap, params))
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
            raise ValueError(
                f"the state has nothing for {label(record.name, record.index)} of this optimizer"
            )
    return targets
