"""Read a Keras optimizer."""

from typing import Any

import keras
from keras import optimizers

import tlx_optim as ours
from tlx_optim.aliases import Weights
from tlx_optim.backends.tensorflow.schedules import KerasSchedule
from tlx_optim.interop.origin import TakenWeight, Takeover
from tlx_optim.interop.takeover import Counterpart, as_written, counterpart_of, refuse
from tlx_optim.step.doubts import warn
from tlx_optim.step.settings import LearningRate

_BETAS, _MOMENTS = "eps=epsilon beta_1 beta_2", "mean=_momentums mean_square=_velocities"
_ADAM = f"{_BETAS} amsgrad", f"{_MOMENTS} max_mean_square=_velocity_hats"
_ADAGRAD = "eps=epsilon initial_accumulator_value", "accumulator=_accumulators"
_ADADELTA_SLOTS = "mean_square=_accumulated_grads mean_square_delta=_accumulated_delta_vars"
_RMS_SLOTS = "mean_square=_velocities mean=_average_gradients momentum=_momentums"
_FTRL = """lr_power=learning_rate_power initial_accumulator_value l1_regularization_strength beta
    l2_regularization_strength l2_shrinkage_regularization_strength"""
_COUNTERPARTS = {
    optimizers.SGD: Counterpart(ours.SGD, "momentum nesterov", "momentum=momentums"),
    optimizers.Adagrad: Counterpart(ours.Adagrad, *_ADAGRAD),
    optimizers.Adadelta: Counterpart(ours.Adadelta, "eps=epsilon rho", _ADADELTA_SLOTS),
    optimizers.RMSprop: Counterpart(ours.RMSprop, "eps=epsilon rho momentum centered", _RMS_SLOTS),
    optimizers.Adam: Counterpart(ours.Adam, *_ADAM),
    optimizers.AdamW: Counterpart(ours.AdamW, *_ADAM),
    optimizers.Adamax: Counterpart(ours.Adamax, _BETAS, "mean=_m peak=_u"),
    optimizers.Nadam: Counterpart(ours.Nadam, _BETAS, _MOMENTS),
    optimizers.Lamb: Counterpart(ours.Lamb, _BETAS, _MOMENTS),
    optimizers.Ftrl: Counterpart(ours.Ftrl, _FTRL, "accumulator=_accumulators linear=_linears"),
}


def read(optimizer: Any, model_weights: Weights) -> Takeover:
    if isinstance(optimizer, optimizers.LossScaleOptimizer):
        raise TypeError(
            "from_native cannot carry over a LossScaleOptimizer: pass its inner_optimizer, with "
            "loss_scale=tlx_optim.LossScale(...)"
        )
    counterpart = counterpart_of(optimizer, _counterparts_with(type(optimizer)))
    variables = list(optimizer._trainable_variables) or [w for w in model_weights if w.trainable]
    if not variables:
        raise ValueError("the model has no trainable weights")
    options = ("use_ema", "gradient_accumulation_steps", "loss_scale_factor")
    used = {name: getattr(optimizer, name) for name in options}
    for name in ("constraint", "overwrite_with_gradient"):
        used[f"a weight's {name}"] = any(getattr(each, name, None) for each in variables)
    refuse(optimizer, used)
    if counterpart.kind is not ours.SGD and any(x.name == "embeddings" for x in variables):
        warn(
            f"where an id repeats in a batch, Keras's {type(optimizer).__name__} on TensorFlow "
            "squares each of its gradients, and tlx_optim their sum. The embeddings may part."
        )
    shared = {name: getattr(optimizer, key) for name, key in counterpart.hyperparameters.items()}
    shared["convention"] = "keras"
    lr, count = _learning_rate(optimizer), progress_of(optimizer)
    weights = []
    for place, variable in enumerate(variables):
        values = shared | {"weight_decay": _weight_decay(optimizer, variable)}
        slots = _slots(optimizer, counterpart, place)
        weights.append(TakenWeight(variable, values, lr, count, slots))
    return Takeover(counterpart.kind, weights, _clip(optimizer))


def settings_of(optimizer: Any) -> Any:
    plain = [x for x in vars(optimizer).values() if isinstance(x, float | int | None)]
    source = optimizer._learning_rate
    return plain, id(source) if callable(source) else _learning_rate(optimizer)


def progress_of(optimizer: Any) -> int:
    return int(keras.ops.convert_to_numpy(optimizer.iterations))


def loaded_state_of(optimizer: Any) -> None:
    """A load shows in the count."""


def _counterparts_with(kind: type) -> dict[type, Counterpart]:
    """On its torch backend, Keras hands out a subclass of its own with the same name."""
    own = kind.__module__.startswith("keras.")
    return {
        kind if own and known.__name__ == kind.__name__ else known: counterpart
        for known, counterpart in _COUNTERPARTS.items()
    }


def _learning_rate(optimizer: Any) -> LearningRate:
    source = optimizer._learning_rate
    if isinstance(source, optimizers.schedules.LearningRateSchedule):
        return KerasSchedule(source)
    return source if callable(source) else as_written(keras.ops.convert_to_numpy(source))


def _weight_decay(optimizer: Any, variable: Any) -> float:
    # Newer versions of Keras settle the exclusions when the optimizer is built.
    if optimizer.built or not hasattr(optimizer, "_is_excluded_from_weight_decay"):
        decays = optimizer._use_weight_decay(variable)
    else:
        decays = not optimizer._is_excluded_from_weight_decay(variable)
    return (optimizer.weight_decay or 0.0) if decays else 0.0


def _slots(optimizer: Any, counterpart: Counterpart, place: int) -> dict[str, Any]:
    # Keras's SGD keeps the step that it adds, where ours keeps the one that it subtracts.
    return {
        name: -each[place] if counterpart.kind is ours.SGD else each[place]
        for name, key in counterpart.slots.items()
        if (each := getattr(optimizer, key, None))
    }


def _clip(optimizer: Any) -> ours.GradClip | None:
    if (optimizer.clipnorm or 0) > 0:
        return ours.ClipGradByNorm(optimizer.clipnorm)
    if (optimizer.global_clipnorm or 0) > 0:
        return ours.ClipByGlobalNorm(optimizer.global_clipnorm)
    if (optimizer.clipvalue or 0) > 0:
        return ours.ClipGradByValue(-optimizer.clipvalue, optimizer.clipvalue)
    return None
