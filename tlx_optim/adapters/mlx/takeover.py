"""Read an MLX optimizer, for `from_native`. `Origin` says what each function is for."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
from mlx import optimizers as optim
from mlx.utils import tree_flatten

from tlx_optim.adapters.origin import TakenWeight, Takeover
from tlx_optim.adapters.takeover import Counterpart, as_written, counterpart_of, refuse
from tlx_optim.backends.mlx.private import schedules_of
from tlx_optim.interface.registry import get_backend
from tlx_optim.rules.adadelta import Adadelta
from tlx_optim.rules.adafactor import Adafactor
from tlx_optim.rules.adagrad import Adagrad
from tlx_optim.rules.adam import Adam, AdamW
from tlx_optim.rules.adamax import Adamax
from tlx_optim.rules.lion import Lion
from tlx_optim.rules.muon import Muon
from tlx_optim.rules.rmsprop import RMSprop
from tlx_optim.rules.sgd import SGD
from tlx_optim.state.rates import FunctionOfCount
from tlx_optim.state.settings import LearningRate
from tlx_optim.weights import NamedWeight

_MOMENTS = "mean=m mean_square=v"
_FACTORS = "mean_square=exp_avg_sq row_mean_square=exp_avg_sq_row column_mean_square=exp_avg_sq_col"
_COUNTERPARTS = {
    optim.SGD: Counterpart(SGD, "momentum weight_decay dampening nesterov", "momentum=v"),
    optim.RMSprop: Counterpart(RMSprop, "rho=alpha eps", "mean_square=v"),
    optim.Adagrad: Counterpart(Adagrad, "eps", "accumulator=v"),
    optim.AdaDelta: Counterpart(Adadelta, "rho eps", "mean_square=v mean_square_delta=u"),
    optim.Adam: Counterpart(Adam, "eps bias_correction", _MOMENTS),
    optim.AdamW: Counterpart(AdamW, "eps bias_correction weight_decay", _MOMENTS),
    optim.Adamax: Counterpart(Adamax, "eps", "mean=m peak=v"),
    optim.Lion: Counterpart(Lion, "weight_decay", "mean=m"),
    optim.Adafactor: Counterpart(
        Adafactor, "d=clip_threshold beta_2_decay=decay_rate weight_decay", _FACTORS
    ),
    optim.Muon: Counterpart(Muon, "momentum weight_decay nesterov ns_steps", "momentum=v"),
}
#: The most of Adafactor's relative step, and what each step adds to it under `warmup_init`.
_RELATIVE_STEP, _WARMUP_SLOPE = 1e-2, 1e-6


def read(optimizer: optim.Optimizer, model_weights: Sequence[NamedWeight]) -> Takeover:
    parts, backend = _parts(optimizer), get_backend("mlx")
    if not all(each.name and backend.is_tensor(each.param) for each in model_weights):
        raise TypeError("MLX keeps its state by name, so pass the model, or a dict of its arrays")
    counterparts = [counterpart_of(part, _COUNTERPARTS) for part in parts]
    values = list(map(_hyperparameters, parts, counterparts))
    rates, counts = list(map(_rate, parts)), progress_of(optimizer)
    states = [_state_by_weight(part, {each.name for each in model_weights}) for part in parts]
    filters, taken = getattr(optimizer, "filters", [lambda *_: True]), []
    for name, param, _ in model_weights:
        having = [index for index, state in enumerate(states) if name in state]
        if having or backend.is_trainable(param):
            array = backend.read(param)
            owners = having or [index for index, takes in enumerate(filters) if takes(name, array)]
            taken.append((owners[0], name, param))
    if not taken:
        raise ValueError("the model has no weight that is trained")
    # The first group is the one that can have both its optimizer's rate and an `lr_scale`.
    taken.sort(key=lambda item: (counterparts[item[0]].kind is not Muon, item[0]))
    kind, weights = counterparts[taken[0][0]].kind, []
    for index, name, param in taken:
        own, state, shape = counterparts[index], states[index].get(name, {}), param.shape
        slots = {ours: state[key] for ours, key in own.slots.items() if key in state}
        # MLX scales a kernel's step by its last two axes, which only its own layout shows.
        is_kernel = own.kind is Muon and len(shape) > 2
        scale = max(1, shape[-2] / shape[-1]) ** 0.5 if is_kernel else 1.0
        other = None if own.kind is kind else own.kind.__name__
        settings = values[index], rates[index], counts[index]
        weights.append(TakenWeight(param, *settings, slots, scale, index, other))
    return Takeover(kind, weights)


def settings_of(optimizer: optim.Optimizer) -> object:
    def of_part(part: optim.Optimizer) -> object:
        public = [x for name, x in vars(part).items() if not name.startswith("_")]
        rate = schedules_of(part).get("learning_rate") or float(part.state.get("learning_rate", 0))
        return [tuple(x) if isinstance(x, list) else x for x in public], rate

    return list(map(of_part, _parts(optimizer)))


def progress_of(optimizer: optim.Optimizer) -> list[int]:
    return [part.step.item() for part in _parts(optimizer)]


def loaded_state_of(optimizer: optim.Optimizer) -> object:
    return _parts(optimizer)[0].state


def _parts(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    return optimizer.optimizers if type(optimizer) is optim.MultiOptimizer else [optimizer]


def _hyperparameters(optimizer: optim.Optimizer, counterpart: Counterpart) -> dict[str, Any]:
    found = {name: getattr(optimizer, key) for name, key in counterpart.hyperparameters.items()}
    if hasattr(optimizer, "betas"):
        found["beta_1"], found["beta_2"] = optimizer.betas
    if counterpart.kind is Adafactor:
        unsupported = {
            "beta_1": optimizer.beta_1 is not None,
            "relative_step=False": not optimizer.relative_step,
            "scale_parameter=False": not optimizer.scale_parameter,
            "clip_threshold < 1": optimizer.clip_threshold < 1,
        }
        refuse(optimizer, unsupported)
        found["eps"] = tuple(optimizer.eps)
    elif counterpart.kind is Adagrad:
        found["initial_accumulator_value"] = 0.0
    elif counterpart.kind is Muon:
        found["scale"] = "original"
    return {"weight_decay": 0.0, "convention": "mlx"} | found


def _rate(optimizer: optim.Optimizer) -> LearningRate:
    schedule = schedules_of(optimizer).get("learning_rate")
    if isinstance(optimizer, optim.Adafactor):  # With a relative step, it ignores its rate.
        if not optimizer.warmup_init:
            return _RELATIVE_STEP
        schedule = _warmup
    if schedule is None:
        return as_written(optimizer.learning_rate.astype(mx.float32))
    return FunctionOfCount(schedule, "mlx", "uint64")


def _warmup(step: mx.array) -> mx.array:
    return _WARMUP_SLOPE * (step + 1)


def _state_by_weight(optimizer: optim.Optimizer, names: set[Any]) -> Mapping[Any, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for path, slot in tree_flatten(optimizer.state):
        name, _, key = path.rpartition(".")
        if name and name not in names:
            raise ValueError(f"the optimizer has state for {name!r}, which is not in the model")
        found.setdefault(name, {})[key] = slot
    return found
