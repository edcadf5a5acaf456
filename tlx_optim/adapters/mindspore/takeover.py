"""Read a MindSpore optimizer, for `from_native`. `Origin` says what each function is for."""

from collections.abc import Sequence
from typing import Any

import mindspore
from mindspore import Tensor, nn

from tlx_optim.adapters.origin import TakenWeight, Takeover
from tlx_optim.adapters.takeover import Counterpart, as_written, counterpart_of, refuse
from tlx_optim.backends.mindspore import private
from tlx_optim.common.warn import warn
from tlx_optim.rules.adadelta import Adadelta
from tlx_optim.rules.adafactor import Adafactor
from tlx_optim.rules.adagrad import Adagrad
from tlx_optim.rules.adam import Adam, AdamW
from tlx_optim.rules.adamax import Adamax
from tlx_optim.rules.ftrl import Ftrl
from tlx_optim.rules.lamb import Lamb
from tlx_optim.rules.rmsprop import RMSprop
from tlx_optim.rules.sgd import SGD, Momentum
from tlx_optim.state.rates import PerUpdate
from tlx_optim.state.settings import LearningRate
from tlx_optim.weights import NamedWeight

_BETAS, _MOMENTS = "beta_1=beta1 beta_2=beta2 eps", "mean=moments1 mean_square=moments2"
_ADADELTA = "rho eps=epsilon", "mean_square=accum mean_square_delta=accum_update"
_RMSPROP = "rho=decay momentum eps=epsilon centered", "mean_square=ms mean=mg momentum=moment"
_ADAM = f"{_BETAS} amsgrad=use_amsgrad", "mean=moment1 mean_square=moment2 max_mean_square=vhat"
_FTRL = "lr_power l1_regularization_strength=l1 l2_regularization_strength=l2"
_FACTORS = "mean_square=exp_avg_sq row_mean_square=exp_avg_sq_row column_mean_square=exp_avg_sq_col"
_COUNTERPARTS = {
    nn.SGD: Counterpart(SGD, "momentum dampening nesterov", "momentum=accum"),
    nn.Momentum: Counterpart(Momentum, "momentum nesterov=use_nesterov", "momentum=moments"),
    nn.Adagrad: Counterpart(Adagrad, "", "accumulator=accum"),
    nn.Adadelta: Counterpart(Adadelta, *_ADADELTA),
    nn.RMSProp: Counterpart(RMSprop, *_RMSPROP),
    nn.Adam: Counterpart(Adam, *_ADAM),
    nn.AdamWeightDecay: Counterpart(AdamW, _BETAS, _MOMENTS),
    nn.AdaMax: Counterpart(Adamax, _BETAS, "mean=moment1 peak=moment2"),
    nn.Lamb: Counterpart(Lamb, _BETAS, _MOMENTS),
    nn.FTRL: Counterpart(Ftrl, _FTRL, "accumulator=moments linear"),
    nn.AdaFactor: Counterpart(Adafactor, "beta_2_decay=decay_rate eps d=clip_threshold", _FACTORS),
}
#: MindSpore's Adagrad has this epsilon built into its kernel.
_ADAGRAD_EPS = 1e-8
#: Built into AdaFactor: the largest relative step, and its rise in each step of a warm-up.
_RELATIVE_STEP, _WARMUP_SLOPE = 1e-2, 1e-6


def read(optimizer: nn.Optimizer, model_weights: Sequence[NamedWeight]) -> Takeover:
    counterpart = counterpart_of(optimizer, _COUNTERPARTS)
    arguments = getattr(optimizer, "init_args", {})
    unsupported = {
        "loss_scale": optimizer.loss_scale != 1,
        "grad_centralization": any(getattr(optimizer, "grad_centralization_flags", ())),
        "a schedule as weight_decay": optimizer.dynamic_weight_decay,
        "enable_parallel_optimizer": optimizer.use_parallel,
        "use_nesterov": isinstance(optimizer, nn.Adam) and optimizer.use_nesterov,
        "use_lazy": arguments.get("kwargs", {}).get("use_lazy"),
        "update_slots=False": not arguments.get("update_slots", True),
    }
    if isinstance(optimizer, nn.AdaFactor):
        unsupported |= {
            "beta1 > 0": optimizer.use_first_moment,
            "relative_step=False": not optimizer.relative_step,
            "scale_parameter=False": not optimizer.scale_parameter,
            "compression": optimizer.compression,
            "clip_threshold < 1": _plain(optimizer.clip_threshold) < 1,
        }
    refuse(optimizer, unsupported)
    shared = {k: _plain(getattr(optimizer, v)) for k, v in counterpart.hyperparameters.items()}
    if counterpart.kind is Adagrad:
        shared |= {"initial_accumulator_value": arguments["accum"], "eps": _ADAGRAD_EPS}
    if counterpart.kind is Ftrl:
        shared["initial_accumulator_value"] = arguments["initial_accum"]
    shared["convention"] = "mindspore"
    _warn_of_kernel_faults(optimizer)
    count = progress_of(optimizer)
    kept = {name: key for name, key in counterpart.slots.items() if hasattr(optimizer, key)}
    weights = []
    for place, (weight, lr) in enumerate(zip(optimizer.parameters, _rates(optimizer))):
        values = shared | {"weight_decay": _weight_decay(optimizer, place)}
        slots = {name: getattr(optimizer, key)[place] for name, key in kept.items()}
        weights.append(TakenWeight(weight, values, lr, count, slots))
    return Takeover(counterpart.kind, weights)


def settings_of(optimizer: nn.Optimizer) -> object:
    rates = optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate]
    rates = [x.learning_rate if isinstance(x, private.ConstantRateCell) else x for x in rates]
    names = [*_COUNTERPARTS[type(optimizer)].hyperparameters.values(), "weight_decay", "loss_scale"]
    values = {id(x): x for x in (*rates, *(getattr(optimizer, name) for name in names))}
    return [_plain(x) if isinstance(x, Tensor | float) else key for key, x in values.items()]


def progress_of(optimizer: nn.Optimizer) -> int:
    return int(optimizer.global_step.asnumpy()[0])


def loaded_state_of(optimizer: nn.Optimizer) -> None:
    """MindSpore leaves no trace of a load, apart from the count that `progress_of` returns."""


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    array = value.asnumpy()
    return as_written(array) if array.size == 1 else tuple(map(as_written, array))


def _weight_decay(optimizer: nn.Optimizer, place: int) -> float:
    if isinstance(optimizer, nn.AdaFactor):  # It decays every weight, and ignores its groups.
        return _plain(optimizer.weight_decay) if optimizer.weight_decay_flag else 0.0
    # With no groups, MindSpore does not decay a weight that has "gamma" or "beta" in its name.
    if not optimizer.decay_flags[place]:
        return 0.0
    return _plain(optimizer.weight_decay[place] if optimizer.is_group else optimizer.weight_decay)


def _rates(optimizer: nn.Optimizer) -> list[LearningRate]:
    if isinstance(optimizer, nn.AdaFactor):
        rate = PerUpdate(_warmup, int) if optimizer.warmup_init else _RELATIVE_STEP
        return [rate] * len(optimizer.parameters)
    shared = [optimizer.learning_rate] * len(optimizer.parameters)
    sources = list(optimizer.learning_rate) if optimizer.is_group_lr else shared
    rates = {key: _rate(source) for key, source in {id(each): each for each in sources}.items()}
    return [rates[id(source)] for source in sources]


def _warmup(updates: int) -> float:
    return _WARMUP_SLOPE * (updates + 1)


def _rate(source: Tensor | nn.Cell) -> LearningRate:
    if isinstance(source, private.ConstantRateCell):
        source = source.learning_rate
    if isinstance(source, Tensor):
        return _plain(source)
    return PerUpdate(source, lambda step: Tensor([step], mindspore.int32))


def _warn_of_kernel_faults(optimizer: nn.Optimizer) -> None:
    if optimizer.target != "CPU":
        return
    if isinstance(optimizer, nn.Momentum) and optimizer.use_nesterov:
        fault = "ignores use_nesterov"
    elif isinstance(optimizer, nn.FTRL) and optimizer.l1:
        fault = "gives l1 the wrong sign"
    elif isinstance(optimizer, nn.RMSProp) and not optimizer.centered:
        fault = "adds epsilon outside the root for most elements"
    else:
        return
    warn(
        f"MindSpore's CPU kernel for {type(optimizer).__name__} {fault}. tlx_optim follows "
        "MindSpore's documentation, so the run may differ from the framework's."
    )
