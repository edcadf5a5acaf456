"""Read an optimizer of torch.optim."""

from collections.abc import Mapping
from typing import Any

from torch import optim

import tlx_optim as ours
from tlx_optim.aliases import Weights
from tlx_optim.interop.takeover import Counterpart, TakenWeight, Takeover, counterpart_of, refuse
from tlx_optim.step.settings import LearningRate

_MOMENTS = "mean=exp_avg mean_square=exp_avg_sq"
_ADAM = "eps amsgrad", f"{_MOMENTS} max_mean_square=max_exp_avg_sq"
_RMS_SLOTS = "mean_square=square_avg mean=grad_avg momentum=momentum_buffer"
_ADADELTA_SLOTS = "mean_square=square_avg mean_square_delta=acc_delta"
_COUNTERPARTS = {
    optim.SGD: Counterpart(ours.SGD, "momentum dampening nesterov", "momentum=momentum_buffer"),
    optim.Adagrad: Counterpart(ours.Adagrad, "eps initial_accumulator_value", "accumulator=sum"),
    optim.Adadelta: Counterpart(ours.Adadelta, "eps rho", _ADADELTA_SLOTS),
    optim.RMSprop: Counterpart(ours.RMSprop, "eps rho=alpha momentum centered", _RMS_SLOTS),
    optim.Adam: Counterpart(ours.Adam, *_ADAM),
    optim.AdamW: Counterpart(ours.AdamW, *_ADAM),
    optim.Adamax: Counterpart(ours.Adamax, "eps", "mean=exp_avg peak=exp_inf"),
    optim.NAdam: Counterpart(ours.Nadam, "eps", _MOMENTS),
}
_READ_BY_NAME = ("lr", "betas", "weight_decay", "decoupled_weight_decay", "momentum_decay")
#: These choose a kernel, and leave the arithmetic as it is.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")


class ScheduledRate:
    """The rate that a torch scheduler, which the user goes on stepping, writes to its groups."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.groups: list[int] = []

    def __call__(self) -> float:
        rate, *others = {float(self._optimizer.param_groups[i]["lr"]) for i in self.groups}
        if others:
            raise RuntimeError(
                f"the torch groups {self.groups} shared one learning rate at the takeover, and "
                "their scheduler has now parted them. Set each group's lr in opt.param_groups."
            )
        return rate


def read(optimizer: Any, model_weights: Weights) -> Takeover:
    counterpart = counterpart_of(optimizer, _COUNTERPARTS)
    decoupled = {
        bool(group.get("decoupled_weight_decay", type(optimizer) is optim.AdamW))
        for group in optimizer.param_groups
        if group["weight_decay"]
    }
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    unsupported = {
        "a step hook": hooks,
        "decoupled_weight_decay in only some groups": len(decoupled) > 1,
        "decoupled_weight_decay": True in decoupled and counterpart.kind is ours.Nadam,
    }
    refuse(optimizer, unsupported)
    weights = []
    for index, (group, lr) in enumerate(zip(optimizer.param_groups, _rates(optimizer))):
        hyperparameters = _hyperparameters(optimizer, counterpart, group)
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            slots = {k: state[v] for k, v in counterpart.slots.items() if state.get(v) is not None}
            # SGD keeps no count. All that it needs to know is whether it has made a step.
            count = int(state.get("step", bool(slots)))
            weights.append(TakenWeight(weight, hyperparameters, lr, count, slots, group=index))
    return Takeover(ours.AdamW if True in decoupled else counterpart.kind, weights)


def _hyperparameters(
    optimizer: Any, counterpart: Counterpart, group: Mapping[str, Any]
) -> dict[str, Any]:
    known = {*counterpart.hyperparameters.values(), *_READ_BY_NAME, *_KERNEL_CHOICES}
    unsupported = {key: group.get(key) for key in optimizer.defaults if key not in known} | {
        "a momentum_decay other than 0.004": group.get("momentum_decay", 0.004) != 0.004,
        "the scheduler's cycle_momentum": "max_momentum" in group,
    }
    refuse(optimizer, unsupported)
    found = {name: group[key] for name, key in counterpart.hyperparameters.items()}
    found["weight_decay"] = float(group["weight_decay"])
    if "betas" in optimizer.defaults:
        found["beta_1"], found["beta_2"] = map(float, group["betas"])
    return found


def _rates(optimizer: Any) -> list[LearningRate]:
    """A scheduler leaves "initial_lr" in each group. Groups that it treats alike share a rate."""
    scheduled: dict[tuple[float, float], ScheduledRate] = {}
    rates: list[LearningRate] = []
    for index, group in enumerate(optimizer.param_groups):
        if "initial_lr" not in group:
            rates.append(float(group["lr"]))
            continue
        key = float(group["initial_lr"]), float(group["lr"])
        rates.append(scheduled.setdefault(key, ScheduledRate(optimizer)))
        scheduled[key].groups.append(index)
    return rates
