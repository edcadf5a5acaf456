"""Read a Keras optimizer, for `from_native`. `Origin` says what each function is for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import keras
from keras import optimizers

from tlx_optim.adapters.keras.schedules import KerasSchedule
from tlx_optim.adapters.origin import TakenWeight, Takeover
from tlx_optim.adapters.takeover import Counterpart, as_written, counterpart_of, refuse
from tlx_optim.backends.keras import private
from tlx_optim.clip import ClipByGlobalNorm, ClipGradByNorm, ClipGradByValue, GradClip
from tlx_optim.common.aliases import Tensor
from tlx_optim.common.warn import warn
from tlx_optim.ir.update import EMA, EMA_UPDATE
from tlx_optim.rules.adadelta import Adadelta
from tlx_optim.rules.adafactor import Adafactor
from tlx_optim.rules.adagrad import Adagrad
from tlx_optim.rules.adam import Adam, AdamW
from tlx_optim.rules.adamax import Adamax
from tlx_optim.rules.ftrl import Ftrl
from tlx_optim.rules.lamb import Lamb
from tlx_optim.rules.lion import Lion
from tlx_optim.rules.muon import Muon
from tlx_optim.rules.nadam import Nadam
from tlx_optim.rules.rmsprop import RMSprop
from tlx_optim.rules.schedule_free import ScheduleFreeAdamW
from tlx_optim.rules.sgd import SGD
from tlx_optim.state.settings import LearningRate
from tlx_optim.weights import NamedWeight

_BETAS, _MOMENTS = "eps=epsilon beta_1 beta_2", "mean=_momentums mean_square=_velocities"
_ADAM = f"{_BETAS} amsgrad", f"{_MOMENTS} max_mean_square=_velocity_hats"
_ADAGRAD = "eps=epsilon initial_accumulator_value", "accumulator=_accumulators"
_ADADELTA_SLOTS = "mean_square=_accumulated_grads mean_square_delta=_accumulated_delta_vars"
_RMS_SLOTS = "mean_square=_velocities mean=_average_gradients momentum=_momentums"
_FTRL = """lr_power=learning_rate_power initial_accumulator_value l1_regularization_strength beta
    l2_regularization_strength l2_shrinkage_regularization_strength"""
_FACTORS = "mean_square=_v row_mean_square=_r column_mean_square=_c"
_MUON_ADAM = "eps=epsilon beta_1=adam_beta_1 beta_2=adam_beta_2"
_MUON_SLOTS = "momentum=momentums mean=momentums mean_square=adam_velocities"
_COUNTERPARTS = {
    optimizers.SGD: Counterpart(SGD, "momentum nesterov", "momentum=momentums"),
    optimizers.Adagrad: Counterpart(Adagrad, *_ADAGRAD),
    optimizers.Adadelta: Counterpart(Adadelta, "eps=epsilon rho", _ADADELTA_SLOTS),
    optimizers.RMSprop: Counterpart(RMSprop, "eps=epsilon rho momentum centered", _RMS_SLOTS),
    optimizers.Adam: Counterpart(Adam, *_ADAM),
    optimizers.AdamW: Counterpart(AdamW, *_ADAM),
    optimizers.Adamax: Counterpart(Adamax, _BETAS, "mean=_m peak=_u"),
    optimizers.Nadam: Counterpart(Nadam, _BETAS, _MOMENTS),
    optimizers.Lamb: Counterpart(Lamb, _BETAS, _MOMENTS),
    optimizers.Ftrl: Counterpart(Ftrl, _FTRL, "accumulator=_accumulators linear=_linears"),
    optimizers.Lion: Counterpart(Lion, "beta_1 beta_2", "mean=_momentums"),
    optimizers.Adafactor: Counterpart(Adafactor, "beta_2_decay d=clip_threshold", _FACTORS),
}
# Older versions of Keras lack these.
if hasattr(optimizers, "Muon"):
    _COUNTERPARTS[optimizers.Muon] = Counterpart(Muon, _MUON_ADAM, _MUON_SLOTS)
if hasattr(optimizers, "ScheduleFreeAdamW"):
    _COUNTERPARTS[optimizers.ScheduleFreeAdamW] = Counterpart(
        ScheduleFreeAdamW, f"{_BETAS} warmup_steps", "z=_momentums mean_square=_velocities"
    )
#: The root mean square that our Muon gives an update.
_MUON_RMS = 0.2


def read(optimizer: optimizers.Optimizer, model_weights: Sequence[NamedWeight]) -> Takeover:
    if isinstance(optimizer, optimizers.LossScaleOptimizer):
        raise TypeError(
            "from_native cannot carry over a LossScaleOptimizer: pass its inner_optimizer, with "
            "loss_scale=tlx_optim.LossScale(...)"
        )
    counterpart = counterpart_of(optimizer, _counterparts_with(type(optimizer)))
    trainable = (each.param for each in model_weights if each.param.trainable)
    variables = private.trained_variables(optimizer) or list(trainable)
    if not variables:
        raise ValueError("the model has no trainable weights")
    options = ("gradient_accumulation_steps", "loss_scale_factor")
    used = {name: getattr(optimizer, name) for name in options}
    for name in ("constraint", "overwrite_with_gradient"):
        used[f"a weight's {name}"] = any(getattr(each, name, None) for each in variables)
    if counterpart.kind is Adafactor:
        used["clip_threshold < 1"] = optimizer.clip_threshold < 1
    if counterpart.kind is Muon:
        used["the arithmetic from before Keras had rms_rate"] = not hasattr(optimizer, "rms_rate")
    refuse(optimizer, used)
    takes_squares = counterpart.kind not in (SGD, Lion)
    is_sparse = keras.backend.backend() == "tensorflow"
    if takes_squares and is_sparse and any(x.name == "embeddings" for x in variables):
        warn(
            f"where an id repeats in a batch, Keras's {type(optimizer).__name__} on TensorFlow "
            "squares each of its gradients, and tlx_optim their sum. Embeddings may differ."
        )
    shared = {name: getattr(optimizer, key) for name, key in counterpart.hyperparameters.items()}
    shared["convention"] = "keras"
    if counterpart.kind is Adafactor:
        shared["eps"] = optimizer.epsilon_1, optimizer.epsilon_2
    if counterpart.kind is ScheduleFreeAdamW and _ignores_beta_1():
        if shared["beta_1"] != 1:
            warn(
                "Keras's ScheduleFreeAdamW ignores beta_1 on this backend, and computes as with "
                "beta_1=1. The run goes on with that value."
            )
        shared["beta_1"] = 1.0
    lr, count, ema = _learning_rate(optimizer), progress_of(optimizer), _ema(optimizer)
    # Keras's schedule-free average gives each step the weight 1.
    numbers = {"weight_sum": count, EMA_UPDATE: count}
    weights = []
    for place, variable in enumerate(variables):
        values = shared | {"weight_decay": _decay(optimizer, variable, optimizer.weight_decay)}
        slots = _slots(optimizer, counterpart, place)
        if ema is not None:
            slots[EMA] = private.moving_averages(optimizer)[place]
        taken = TakenWeight(variable, values, lr, count, slots, numbers=numbers)
        weights.append(_of_muon(optimizer, taken) if counterpart.kind is Muon else taken)
    return Takeover(counterpart.kind, weights, _clip(optimizer), ema)


def settings_of(optimizer: optimizers.Optimizer) -> object:
    plain = [x for x in vars(optimizer).values() if isinstance(x, float | int | None)]
    source = private.rate_as_given(optimizer)
    return plain, id(source) if callable(source) else _learning_rate(optimizer)


def progress_of(optimizer: optimizers.Optimizer) -> int:
    return int(keras.ops.convert_to_numpy(optimizer.iterations))


def loaded_state_of(optimizer: optimizers.Optimizer) -> None:
    """Keras leaves no trace of a load, apart from the count that `progress_of` returns."""


def _counterparts_with(kind: type) -> dict[type, Counterpart]:
    """On its torch backend, Keras hands out a subclass of its own with the same name."""
    own = kind.__module__.startswith("keras.")
    return {
        kind if own and known.__name__ == kind.__name__ else known: counterpart
        for known, counterpart in _COUNTERPARTS.items()
    }


def _learning_rate(optimizer: optimizers.Optimizer) -> LearningRate:
    source = private.rate_as_given(optimizer)
    if isinstance(source, optimizers.schedules.LearningRateSchedule):
        return KerasSchedule(source)
    return source if callable(source) else as_written(keras.ops.convert_to_numpy(source))


@cache
def _ignores_beta_1() -> bool:
    """Whether Keras's schedule-free step mistakes the new z for the old, as it does in place.

    beta_1 then has no effect. This takes a trial step to find out, since a later Keras may fix it.
    """
    ends = []
    for beta_1 in (0.5, 1.0):
        variable = keras.Variable(0.0, dtype="float32", name="probe")
        probe = optimizers.ScheduleFreeAdamW(beta_1=beta_1, name="probe")
        probe.build([variable])
        probe.iterations.assign(1)  # The first step is the same for every beta_1.
        probe.update_step(keras.ops.ones((), "float32"), variable, 1.0)
        ends.append(float(keras.ops.convert_to_numpy(variable)))
    return abs(ends[0] / ends[1] - 1) < 1e-3


def _ema(optimizer: optimizers.Optimizer) -> float | None:
    if not optimizer.use_ema:
        return None
    unsupported = {
        "ema_overwrite_frequency": optimizer.ema_overwrite_frequency,
        "ema_momentum=1": optimizer.ema_momentum == 1,
    }
    refuse(optimizer, unsupported)
    if not (progress_of(optimizer) and private.moving_averages(optimizer)):
        raise ValueError(
            "from_native cannot carry over use_ema before Keras has begun its average: that starts "
            "from the weights after the first step, and ours from those before it. Leave use_ema "
            f"out, and pass ema={optimizer.ema_momentum} to from_native."
        )
    return optimizer.ema_momentum


def _of_muon(optimizer: optimizers.Optimizer, taken: TakenWeight) -> TakenWeight:
    """Keras's Muon gives some weights to its Adam, and scales the steps but not the decay."""
    variable, values = taken.param, dict(taken.hyperparameters)
    to_adam = private.muon_leaves_to_adam(optimizer, variable)
    if to_adam:
        values["weight_decay"] = _decay(optimizer, variable, optimizer.adam_weight_decay)
    if optimizer.built:  # A later change of the exclusions moves only the decay.
        to_adam = "mean_square" in taken.slots
    if to_adam:
        option, scale = "adam_lr_ratio", optimizer.adam_lr_ratio
    else:
        values |= {name: getattr(optimizer, name) for name in ("momentum", "nesterov", "ns_steps")}
        values["ns_coefficients"] = optimizer.muon_a, optimizer.muon_b, optimizer.muon_c
        rms = max(variable.shape) ** -0.5 if optimizer.rms_rate is None else optimizer.rms_rate
        option, scale = "rms_rate", rms / _MUON_RMS
    if values["weight_decay"]:
        refuse(optimizer, {f"{option}=0 with weight decay": not scale})
        values["weight_decay"] /= scale
    kind = "AdamW" if to_adam else None
    return replace(taken, hyperparameters=values, lr_scale=scale, optimizer=kind)


def _decay(optimizer: optimizers.Optimizer, variable: keras.Variable, rate: float | None) -> float:
    return (rate or 0.0) if private.decays(optimizer, variable) else 0.0


def _slots(
    optimizer: optimizers.Optimizer, counterpart: Counterpart, place: int
) -> dict[str, Tensor]:
    # Keras's SGD keeps the step that it adds, where ours keeps the one that it subtracts.
    lists = {name: getattr(optimizer, key, None) for name, key in counterpart.slots.items()}
    slots = {name: x[place] for name, x in lists.items() if x and x[place] is not None}
    return {name: -slot for name, slot in slots.items()} if counterpart.kind is SGD else slots


def _clip(optimizer: optimizers.Optimizer) -> GradClip | None:
    if (optimizer.clipnorm or 0) > 0:
        return ClipGradByNorm(optimizer.clipnorm)
    if (optimizer.global_clipnorm or 0) > 0:
        return ClipByGlobalNorm(optimizer.global_clipnorm)
    if (optimizer.clipvalue or 0) > 0:
        return ClipGradByValue(-optimizer.clipvalue, optimizer.clipvalue)
    return None
