"""Put the averaged weights into the model for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tlx_optim.common.aliases import Tensor
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import WEIGHT
from tlx_optim.ir.programs import average_program, framing_of, has_average, step_scalars
from tlx_optim.kernels.choice import kernels_of
from tlx_optim.rule import Rule
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.store import Record, Store, while_averaged
from tlx_optim.weights import label


def keeps_average(recipe: Recipe) -> bool:
    groups = recipe.settings.groups
    return recipe.policy.ema is not None or any(has_average(group.rule) for group in groups)


@contextmanager
def averaged(recipe: Recipe, store: Store) -> Iterator[None]:
    store.require_whole("calling averaged()")
    if not keeps_average(recipe):
        raise RuntimeError(
            "this optimizer keeps no average of the weights: build it with ema=, such as 0.999"
        )
    if store.waiting:
        raise RuntimeError(
            "the optimizer has not yet met the weights of the state that it loaded: build it with "
            "params="
        )
    backend: Any = store.backend
    counters, own = store.counters(), list[tuple[Tensor, Tensor]]()
    try:
        with uninterrupted():
            store.is_paused = True
            store.paused.set(1.0)
            if store.records:
                _replace(backend, recipe, store, own)
        yield
    finally:
        with uninterrupted():
            if own:
                with backend.updating():
                    for weight, value in reversed(own):  # Weights may share memory.
                        backend.assign(weight, value)
                    backend.drop_caches(store.weights)
            store.paused.set(0.0)
            store.is_paused = False
            # No Python runs in a compiled step, so all that it can do is to skip.
            has_stepped = store.counters().skipped_steps != counters.skipped_steps
            store.set_counters(counters)
    if has_stepped:
        raise RuntimeError(f"{while_averaged('a step')} The compiled update was skipped.")


def _replace(
    backend: Backend, recipe: Recipe, store: Store, own: list[tuple[Tensor, Tensor]]
) -> None:
    """Each weight joins `own`, with a copy of its value, before it is overwritten."""
    with backend.updating():
        for record, write_average in average_writers(recipe, store).items():
            own.append((record.weight, backend.copy(backend.read(record.weight))))
            write_average()
        backend.drop_caches(store.weights)


def average_writers(recipe: Recipe, store: Store) -> dict[Record, Callable[[], None]]:
    """For each weight that has an average, a function that overwrites the weight with it."""
    backend: Any = store.backend
    writers: dict[Record, Callable[[], None]] = {}
    size = len(store.records)
    counts, rates = store.counts.get(size).tolist(), recipe.settings.rates()
    tallies = {name: each.get(size).tolist() for name, each in store.tallies.items()}
    iterations = float(store.counters().iterations)
    for record in store.records.values():
        rule, index = recipe.rule_of(record), record.index
        if counts[index] and 0 not in record.shape and has_average(rule):
            past = {name: each[index] for name, each in tallies.items()}
            rate, past["iterations"] = rates[record.group] * record.lr_scale, iterations
            step = step_scalars(rule, counts[index] + 1, rate, past)
            writers[record] = partial(_write_average, backend, record, rule, step)
    return writers


def _write_average(backend: Backend, record: Record, rule: Rule, step: dict[str, Any]) -> None:
    weight, dtype, kernels = record.weight, backend.dtype(record.weight), kernels_of(backend)
    program: Any = average_program(rule, dtype)
    slots = record.fitted_slots(backend, rule, label(record.name, record.index))
    columns = [[each] for each in (weight, weight, *slots.values())]
    if framing := framing_of(rule, dtype):
        stack = kernels.stack(backend.device(weight), backend.is_sharded(weight))
        stack.execute(program.code, columns, program.scalars(step), None, framing)
    elif WEIGHT in dict(program.code.outputs):
        kernels.execute(program.code, columns, program.scalars(step), None)
