"""Read a Paddle optimizer, for `from_native`. `Origin` says what each function is for."""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paddle import Tensor, nn, regularizer
from paddle import optimizer as optim

from tlx_optim.adapters.origin import TakenWeight, Takeover
from tlx_optim.adapters.takeover import Counterpart, counterpart_of, refuse
from tlx_optim.backends.paddle.models import lr_scale
from tlx_optim.backends.paddle.private import Attributes
from tlx_optim.clip import ClipByGlobalNorm, ClipGradByNorm, ClipGradByValue, GradClip
from tlx_optim.common.aliases import Weight, Weights
from tlx_optim.ir.slots import RESIDUAL
from tlx_optim.rules.adadelta import Adadelta
from tlx_optim.rules.adagrad import Adagrad
from tlx_optim.rules.adam import Adam, AdamW
from tlx_optim.rules.adamax import Adamax
from tlx_optim.rules.lamb import Lamb
from tlx_optim.rules.nadam import Nadam
from tlx_optim.rules.radam import RAdam
from tlx_optim.rules.rmsprop import RMSprop
from tlx_optim.rules.sgd import SGD, Momentum
from tlx_optim.weights import NamedWeight

_BETAS, _MOMENTS = "eps=epsilon beta_1=beta1 beta_2=beta2", "mean=moment1 mean_square=moment2"
_ADAM = f"{_BETAS} amsgrad", f"{_MOMENTS} max_mean_square=moment2_max"
_ADAGRAD = "eps=epsilon initial_accumulator_value", "accumulator=moment"
_ADADELTA = "eps=epsilon rho", "mean_square=_avg_squared_grad mean_square_delta=_avg_squared_update"
_RMSPROP = "eps=epsilon rho momentum centered", "mean_square mean=mean_grad momentum"
_MOMENTUM = "momentum nesterov=use_nesterov", "momentum=velocity"
_COUNTERPARTS = {
    optim.SGD: Counterpart(SGD),
    optim.Momentum: Counterpart(Momentum, *_MOMENTUM),
    optim.Adagrad: Counterpart(Adagrad, *_ADAGRAD),
    optim.Adadelta: Counterpart(Adadelta, *_ADADELTA),
    optim.RMSProp: Counterpart(RMSprop, *_RMSPROP),
    optim.Adam: Counterpart(Adam, *_ADAM),
    optim.AdamW: Counterpart(AdamW, *_ADAM),
    optim.Adamax: Counterpart(Adamax, _BETAS, "mean=moment peak=inf_norm"),
    optim.NAdam: Counterpart(Nadam, _BETAS, _MOMENTS),
    optim.RAdam: Counterpart(RAdam, _BETAS, _MOMENTS),
    optim.Lamb: Counterpart(Lamb, _BETAS, _MOMENTS),
}
#: Paddle keeps powers of a beta in place of a count: the slot, the beta, and its first exponent.
_POWERS = ("beta2_pow_acc", "beta_2", 1), ("beta1_pow_acc", "beta_1", 1), ("beta2_pow", "beta_2", 0)

_PLAIN = float, int, Tensor


class _Group:
    """A Paddle group's settings. The optimizer's attributes hold those of the last group to run."""

    def __init__(self, optimizer: optim.Optimizer, entries: Mapping[str, Any] | None) -> None:
        self._kind, self._hidden, self._entries = type(optimizer), Attributes(optimizer), entries
        self.weights = self._hidden.param_groups if entries is None else entries["params"]
        self.clip = self._hidden.grad_clip if entries is None else entries["grad_clip"]

    def get(self, key: str, default: object = None) -> Any:
        if self._entries is not None and key in self._hidden.default_dict:
            return self._entries.get(key, self._hidden.default_dict[key])
        # Only a class that takes no such argument may lack it.
        if key in inspect.signature(self._kind).parameters:
            return getattr(self._hidden, key)
        return getattr(self._hidden, key, default)


def read(optimizer: optim.Optimizer, model_weights: Sequence[NamedWeight]) -> Takeover:
    counterpart, hidden = counterpart_of(optimizer, _COUNTERPARTS), Attributes(optimizer)
    if not hidden.param_groups:
        raise ValueError("from_native needs a Paddle optimizer that was built with parameters=")
    listed = hidden.param_groups if isinstance(hidden.param_groups[0], dict) else [None]
    groups = [_Group(optimizer, entries) for entries in listed]
    accumulators = _accumulators(optimizer, [each for group in groups for each in group.weights])
    weights = []
    for index, group in enumerate(groups):
        shared = _hyperparameters(optimizer, counterpart, group)
        for weight in group.weights:
            own = accumulators[weight.name]
            slots = {name: own[key] for name, key in counterpart.slots.items() if key in own}
            master = hidden.master_weights.get(weight.name)
            if master is not None:
                slots[RESIDUAL] = np.array(master) - weight.astype("float32").numpy()
            values = shared | {"weight_decay": _weight_decay(optimizer, group, weight)}
            lr, count = hidden.learning_rate, _count(own, shared)
            weights.append(TakenWeight(weight, values, lr, count, slots, lr_scale(weight), index))
    return Takeover(counterpart.kind, weights, _clip(optimizer, groups))


def settings_of(optimizer: optim.Optimizer) -> object:
    hidden = Attributes(optimizer)
    groups = [each for each in hidden.param_groups if isinstance(each, dict)]
    weights = [x for group in groups for x in group["params"]] or hidden.param_groups
    values = [x for each in (vars(optimizer), *groups) for x in each.values()]
    parts = nn.clip.ClipGradBase, regularizer.WeightDecayRegularizer
    values += [getattr(x, "regularizer", None) for x in weights]
    values += [x for part in values if isinstance(part, parts) for x in vars(part).values()]
    return (
        # A beta may be a tensor, which its owner sets between steps.
        [x.tolist() if isinstance(x, Tensor) else x for x in values if isinstance(x, _PLAIN)],
        [id(hidden.learning_rate), id(hidden.grad_clip), id(optimizer.regularization)],
        [
            (lr_scale(x), id(getattr(x, "regularizer", 0)), getattr(x, "need_clip", 1))
            for x in weights
        ],
    )


def progress_of(optimizer: optim.Optimizer) -> object:
    """Returns Paddle's `LayerHelper`, which each step replaces. Not every class keeps a count."""
    return optimizer.helper


def loaded_state_of(optimizer: optim.Optimizer) -> object:
    return Attributes(optimizer).accumulators_holder


def _hyperparameters(
    optimizer: optim.Optimizer, counterpart: Counterpart, group: _Group
) -> dict[str, Any]:
    unsupported = {
        "lazy_mode": group.get("lazy_mode"),
        "lr_ratio": group.get("lr_ratio"),
        "rescale_grad": group.get("rescale_grad", 1) != 1,
        "a momentum_decay other than 0.004": group.get("momentum_decay", 0.004) != 0.004,
    }
    refuse(optimizer, unsupported)
    found = {name: group.get(key) for name, key in counterpart.hyperparameters.items()}
    found = {k: v if isinstance(v, bool) else float(v) for k, v in found.items()}
    # With always_adapt, Paddle's Lamb is the usual one.
    convention = "torch" if group.get("always_adapt") else "paddle"
    return found | {"convention": convention}


def _weight_decay(optimizer: optim.Optimizer, group: _Group, weight: Weight) -> float:
    # A weight's own regularizer comes before the optimizer's. Groups set theirs in this way too.
    penalty = getattr(weight, "regularizer", None) or optimizer.regularization
    if isinstance(optimizer, optim.AdamW | optim.Lamb):
        refuse(optimizer, {f"the regularizer of {weight.name}": penalty})
    if isinstance(optimizer, optim.AdamW):
        decays = group.get("apply_decay_param_fun")
        return float(group.get("weight_decay")) if decays is None or decays(weight.name) else 0.0
    if isinstance(optimizer, optim.Lamb):
        excluded = group.get("exclude_from_weight_decay_fn")
        return 0.0 if excluded and excluded(weight) else float(group.get("lamb_weight_decay"))
    if penalty is None:
        return float(group.get("regularization_coeff", 0.0))
    unknown = type(penalty) is not regularizer.L2Decay
    refuse(optimizer, {f"the regularizer {type(penalty).__name__} of {weight.name}": unknown})
    return float(Attributes(penalty).coeff)


def _accumulators(optimizer: optim.Optimizer, weights: Weights) -> dict[str, dict[str, Tensor]]:
    """Each weight's slots, by the weight's name and then by Paddle's name for the slot."""
    hidden, owners = Attributes(optimizer), {weight.name: weight.name for weight in weights}
    owners |= {master.name: name for name, master in hidden.master_weights.items()}
    prefix = "" if hidden.name is None else f"{hidden.name}_"
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    # What set_state_dict() loads before the first step waits here, as "<weight>_<slot>_<number>".
    pattern = re.compile(rf"({'|'.join(map(re.escape, sorted(owners)[::-1]))})_(.+)_\d+")
    for key, value in hidden.accumulators_holder.items():
        match = pattern.fullmatch(key)
        if not match:
            raise ValueError(f"the optimizer's loaded state has {key!r}, which fits no weight")
        found[owners[match[1]]][match[2].removeprefix(prefix)] = value
    for slot, by_owner in hidden.accumulators.items():
        for owner, value in by_owner.items():
            found[owners[owner]][slot.removeprefix(prefix)] = value
    return found


def _count(accumulators: Mapping[str, Tensor], hyperparameters: Mapping[str, Any]) -> int:
    """Returns the step count that a power of a beta implies.

    Once the power has run down to 0 the result is too low, but the count has no effect by then.
    """
    for key, beta, first in _POWERS:
        if key in accumulators and hyperparameters[beta]:
            power = np.array(accumulators[key]).reshape(-1)[:1]
            if power.size:
                smallest, base = np.finfo(power.dtype).tiny, power.dtype.type(hyperparameters[beta])
                return round(math.log(max(power[0], smallest), base)) - first
    return int(bool(accumulators))


def _clip(optimizer: optim.Optimizer, groups: Sequence[_Group]) -> GradClip | None:
    clip, *others = {_our_clip(optimizer, group.clip) for group in groups}
    excluded = any(
        not (getattr(weight, "need_clip", True) or weight.stop_gradient)
        for group in groups
        for weight in group.weights
    )
    unsupported = {
        "a grad_clip that differs between groups": others,
        "need_clip=False": clip and excluded,
        "a ClipGradByGlobalNorm that measures each group on its own": len(groups) > 1
        and isinstance(clip, ClipByGlobalNorm),
    }
    refuse(optimizer, unsupported)
    return clip


def _our_clip(optimizer: optim.Optimizer, clip: nn.clip.ClipGradBase) -> GradClip | None:
    if type(clip) is nn.ClipGradByValue:
        return ClipGradByValue(clip.min, clip.max)
    if type(clip) is nn.ClipGradByNorm:
        return ClipGradByNorm(clip.clip_norm)
    if type(clip) is nn.ClipGradByGlobalNorm:
        return ClipByGlobalNorm(clip.clip_norm)
    refuse(optimizer, {f"the grad_clip {type(clip).__name__}": clip is not None})
    return None
