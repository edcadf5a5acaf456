"""`eval()` puts the averaged weights into the model, and `train()` the trained ones back.

Trainers save and resume in eval mode, so the trained weights wait in `state`.
`torch.distributed.checkpoint` loads only the keys that a new optimizer has, so the mode and the way
back must show in those keys too:

- The mode is the sign of a number that is otherwise never negative.
- With `ema=`, the trained weight stands in the average's place, since the model holds the average.
- Schedule-free AdamW can compute the trained weight from the average and z.

The extra keys make the way back exact.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from tlx_optim.adapters.torch.state import State
from tlx_optim.common.aliases import Tensor
from tlx_optim.ir.update import EMA, EMA_UPDATE
from tlx_optim.rules.schedule_free import ScheduleFreeAdamWRule
from tlx_optim.state.record import Record
from tlx_optim.state.store import Store
from tlx_optim.step.averaging import averages_of, write_averages

_TRAINED, _AVERAGE = "trained_weight", "ema.set_aside"
#: The keys that a weight's state has only in eval mode.
EVAL_KEYS = (_TRAINED, _AVERAGE)


def is_in_eval_mode(entry: object) -> bool:
    """Whether a weight's state says that the model holds its average."""
    if not isinstance(entry, Mapping):
        return False
    mark = _mark(entry)
    return _TRAINED in entry or (mark is not None and math.copysign(1, float(mark)) < 0)


def enter(store: Store, state: State) -> None:
    """Puts the averaged weights into the model, and the trained ones into `state`."""
    backend: Any = store.backend
    with _writing(store):
        for record, average in averages_of(store).items():
            entry = state[record.param]
            if store.options.ema is not None and EMA not in entry:
                continue  # Its average starts at the next step.
            key = _TRAINED if store.options.ema is None else EMA
            trained = _copy(record.param, entry.get(key, record.param))
            write_averages(backend, {record: average})
            if key == EMA:
                entry[_AVERAGE] = entry[EMA]
            entry[key] = trained
            _flip_mark(entry)


def leave(store: Store, state: State) -> None:
    """Puts the trained weights back into the model.

    A weight that was overwritten in eval mode, as by `load_best_model_at_end`, is kept instead.
    """
    backend: Any = store.backend
    to_confirm = {}
    with _writing(store):
        for record in store.records.values():
            entry = state.get(record.param, {})
            if not is_in_eval_mode(entry):
                continue
            _flip_mark(entry)
            if _TRAINED in entry:
                to_confirm[record] = entry.pop(_TRAINED)
            elif _AVERAGE in entry:
                to_confirm[record], entry[EMA] = entry[EMA], entry.pop(_AVERAGE)
            elif EMA in entry:
                trained, entry[EMA] = entry[EMA], _copy(record.param, entry[EMA])
                entry[EMA_UPDATE].fill_(int(store.counters().iterations))
                record.param.copy_(trained)
            else:
                _go_on_from_the_model(store, record, entry)
        store.take_edits()
        averages = averages_of(store)
        for record, trained in to_confirm.items():
            found = record.weight.clone()
            record.param.copy_(trained)
            write_averages(backend, {record: averages[record]})
            if _are_near(store, record.weight, found):
                record.param.copy_(trained)
            else:
                record.weight.copy_(found)
                _go_on_from_the_model(store, record, state[record.param])


def _go_on_from_the_model(store: Store, record: Record, entry: dict[str, Tensor]) -> None:
    """Goes on training as if the weight that the model holds were the average."""
    weight, rule = record.param, store.recipe.update_of(record).rule
    if EMA in entry:
        entry[EMA] = _copy(weight, entry[EMA])
    elif isinstance(rule, ScheduleFreeAdamWRule):
        z = entry["z"].to(weight.device)
        weight.copy_(torch.lerp(weight.to(z.dtype), z, 1 - rule.beta_1))


def _are_near(store: Store, a: Tensor, b: Tensor) -> bool:
    """Allows for rounding, since a run may be resumed on another device."""
    backend: Any = store.backend
    distance, size = (float(backend.global_norm([x], 2)) for x in (a - b, b))
    return not distance > max(1e-6, torch.finfo(a.dtype).eps / 16) * size


def _mark(entry: Mapping[str, Tensor]) -> Tensor | None:
    """Returns the number whose sign tells the mode."""
    return entry.get(EMA_UPDATE, entry.get("weight_sum"))


def _flip_mark(entry: Mapping[str, Tensor]) -> None:
    mark = _mark(entry)
    if mark is not None:
        mark.neg_()


def _copy(weight: Tensor, like: Tensor) -> Tensor:
    return weight.detach().to(like.dtype, copy=True)


@contextmanager
def _writing(store: Store) -> Iterator[None]:
    # Lightning evaluates in inference mode, whose tensors a later step could not write.
    backend: Any = store.backend
    with torch.inference_mode(False), backend.updating():
        yield
        backend.drop_caches(store.weights)
