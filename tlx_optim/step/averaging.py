"""Put the averaged weights into the model for a while."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from tlx_optim.common.aliases import Tensor
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import WEIGHT
from tlx_optim.ir.programs import average_program, batching_of
from tlx_optim.ir.update import StepContext, Update
from tlx_optim.kernels.choice import kernels_of
from tlx_optim.kernels.stacked import Job
from tlx_optim.state.record import Record
from tlx_optim.state.store import Store, while_averaged


@contextmanager
def averaged(store: Store) -> Iterator[None]:
    store.require_whole("calling averaged()")
    if not store.recipe.keeps_average():
        raise RuntimeError(
            "this optimizer keeps no average of the weights: build it with ema=, such as 0.999"
        )
    if store.waiting:
        raise RuntimeError(
            "the optimizer has not yet met the weights of the state that it loaded: build it with "
            "params="
        )
    backend, counters = store.backend, store.counters()
    trained: list[tuple[Tensor, Tensor]] = []
    try:
        with uninterrupted(), store.edit(sync=False) as edit:
            edit.pause(True)
            if backend and store.records:
                with backend.updating():
                    averages = averages_of(store)
                    weights = [record.weight for record in averages]
                    if weights:
                        trained += zip(weights, backend.copies(list(map(backend.read, weights))))
                    write_averages(backend, averages)
                    backend.drop_caches(store.weights)
        yield
    finally:
        with uninterrupted(), store.edit(sync=False) as edit:
            if backend and trained:
                with backend.updating():
                    for weight, value in trained:
                        backend.assign(weight, value)
                    backend.drop_caches(store.weights)
            edit.pause(False)
            # No Python runs in a compiled step, so all that it can do is to skip.
            has_stepped = store.counters().skipped_steps != counters.skipped_steps
            store.set_counters(counters)
    if has_stepped:
        raise RuntimeError(f"{while_averaged('a step')} The compiled update was skipped.")


class Average(NamedTuple):
    """How a weight's average is computed. Weights that have the same are written in one call."""

    update: Update
    dtype: str
    device: str
    scalars: tuple[float, ...]


def averages_of(store: Store) -> dict[Record, Average]:
    """Returns an entry for each weight that has an average."""
    backend: Any = store.backend
    progress, rates = store.progress(), store.recipe.rates()
    iterations, counts = float(progress.counters.iterations), progress.counts.tolist()
    columns = [each.tolist() for each in progress.numbers.values()]

    @cache
    def average(
        update: Update, dtype: str, device: str, count: int, rate: float, *numbers: float
    ) -> Average | None:
        program = average_program(update, dtype)
        if program is None:
            return None
        context = StepContext(iterations, dict(zip(progress.numbers, numbers)), progress.shared)
        scalars = program.scalars(update.scalars(count + 1, rate, context))
        return Average(update, dtype, device, tuple(scalars))

    found = {}
    for record in store.records.values():
        weight, count = record.weight, int(counts[record.index])
        if count and 0 not in record.shape:
            kind = store.recipe.update_of(record), backend.dtype(weight), backend.device(weight)
            numbers = [each[record.index] for each in columns]
            found[record] = average(*kind, count, rates[record.group] * record.lr_scale, *numbers)
    return {record: each for record, each in found.items() if each is not None}


def write_averages(backend: Backend, averages: Mapping[Record, Average]) -> None:
    """Overwrites these weights with their averages."""
    alike, kernels = defaultdict(list), kernels_of(backend)
    for record, average in averages.items():
        weight = record.weight
        slots = record.fitted_slots(backend, average.update, record.label)
        alike[average, type(weight)].append((weight, weight, *slots.values()))
    for ((update, dtype, device, scalars), _), rows in alike.items():
        program, batching = average_program(update, dtype), batching_of(update, dtype)
        assert program is not None
        if batching:
            jobs = [Job(program.code, [[x] for x in row], scalars, batching) for row in rows]
            kernels.stack(device).execute(jobs)
        elif WEIGHT in dict(program.code.outputs):
            kernels.execute(program.code, list(map(list, zip(*rows))), scalars)
