"""Put the averaged weights into the model for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tlx_optim.common.aliases import Numbers, Tensor
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import WEIGHT
from tlx_optim.ir.programs import average_program, batching_of, has_average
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
                    for record, write_average in average_writers(store).items():
                        trained.append((record.weight, backend.copy(backend.read(record.weight))))
                        write_average()
                    backend.drop_caches(store.weights)
        yield
    finally:
        with uninterrupted(), store.edit(sync=False) as edit:
            if backend and trained:
                with backend.updating():
                    for weight, value in reversed(trained):  # Weights may share memory.
                        backend.assign(weight, value)
                    backend.drop_caches(store.weights)
            edit.pause(False)
            # No Python runs in a compiled step, so all that it can do is to skip.
            has_stepped = store.counters().skipped_steps != counters.skipped_steps
            store.set_counters(counters)
    if has_stepped:
        raise RuntimeError(f"{while_averaged('a step')} The compiled update was skipped.")


def average_writers(store: Store) -> dict[Record, Callable[[], None]]:
    """Returns, for each weight that has an average, a function that writes it to the weight."""
    writers: dict[Record, Callable[[], None]] = {}
    progress, rates = store.progress(), store.recipe.rates()
    iterations = float(progress.counters.iterations)
    for record in store.records.values():
        update, count = store.recipe.update_of(record), int(progress.counts[record.index])
        if store.backend and count and 0 not in record.shape and has_average(update):
            numbers = {name: float(each[record.index]) for name, each in progress.numbers.items()}
            context = StepContext(iterations, numbers, progress.shared)
            step = update.scalars(count + 1, rates[record.group] * record.lr_scale, context)
            writers[record] = partial(_write_average, store.backend, record, update, step)
    return writers


def _write_average(backend: Backend, record: Record, update: Update, step: Numbers) -> None:
    weight, dtype, kernels = record.weight, backend.dtype(record.weight), kernels_of(backend)
    program, batching = average_program(update, dtype), batching_of(update, dtype)
    assert program is not None
    slots = record.fitted_slots(backend, update, record.label)
    columns = [[each] for each in (weight, weight, *slots.values())]
    if batching:
        stack = kernels.stack(backend.device(weight))
        stack.execute([Job(program.code, columns, program.scalars(step), batching)])
    elif WEIGHT in dict(program.code.outputs):
        kernels.execute(program.code, columns, program.scalars(step))
