"""Read a torch optimizer, for `from_native`. `Origin` says what each function is for."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, finfo
from torch.optim import Optimizer

from tlx_optim.adapters.origin import TakenWeight, Takeover
from tlx_optim.adapters.takeover import counterpart_of, refuse
from tlx_optim.adapters.torch.naming import ADAM_CAN_DECOUPLE, SHARED, plain_rate, torch_naming
from tlx_optim.backends.torch import private
from tlx_optim.rules.adafactor import Adafactor
from tlx_optim.rules.adam import Adam, AdamW
from tlx_optim.state.settings import LearningRate
from tlx_optim.weights import NamedWeight


class ScheduledRate:
    """The rate that a torch scheduler, which the user goes on stepping, writes to its groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        #: The optimizer stands for its scheduler, which it does not know.
        self.schedule = optimizer
        self.groups: list[int] = []

    def __call__(self) -> float:
        rate, *others = {plain_rate(self.schedule.param_groups[i]["lr"]) for i in self.groups}
        if others:
            raise RuntimeError(
                f"the torch groups {self.groups} shared one learning rate when from_native was "
                "called, and their scheduler now gives them different ones. Set each group's lr in "
                "opt.param_groups."
            )
        return rate


def read(optimizer: Optimizer, model_weights: Sequence[NamedWeight]) -> Takeover:
    kind, groups = counterpart_of(optimizer, SHARED), optimizer.param_groups
    unsupported = {
        "a step hook": _has_hooks(optimizer),
        "differentiable": any(group.get("differentiable") for group in groups),
        "the scheduler's cycle_momentum": any("max_momentum" in group for group in groups),
    }
    refuse(optimizer, unsupported)
    if issubclass(kind, Adam):
        if not ADAM_CAN_DECOUPLE:
            groups = [group | {"decoupled_weight_decay": kind is AdamW} for group in groups]
        decoupled = [group.get("decoupled_weight_decay", kind is AdamW) for group in groups]
        kind = AdamW if all(decoupled) else Adam
    naming, weights = torch_naming(kind), []
    for index, (group, lr) in enumerate(zip(groups, _rates(optimizer))):
        hyperparameters = naming.read(group)
        del hyperparameters["lr"]
        if kind is Adafactor:
            hyperparameters["eps"] = _adafactor_eps(optimizer, group)
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            slots = naming.slots_in(state)
            # SGD keeps no count. All that it needs to know is whether it has made a step.
            count = int(state.get("step", bool(slots)))
            numbers = {"mu_product": float(state.get("mu_product", 0))}
            weights.append(
                TakenWeight(weight, hyperparameters, lr, count, slots, group=index, numbers=numbers)
            )
    return Takeover(kind, weights)


def settings_of(optimizer: Optimizer) -> object:
    def plain(value: object) -> object:
        if isinstance(value, tuple | list):
            return list(map(plain, value))
        return value.item() if isinstance(value, Tensor) else value

    return _has_hooks(optimizer), [
        (
            list(map(id, group["params"])),
            "initial_lr" in group,
            # A scheduler's rate is followed already.
            [
                plain(group.get(k))
                for k in optimizer.defaults
                if k != "lr" or "initial_lr" not in group
            ],
        )
        for group in optimizer.param_groups
    ]


def progress_of(optimizer: Optimizer) -> int:
    """SGD keeps no count, so a hook counts the steps from the first call on."""
    for hook in private.step_hooks(optimizer):
        if isinstance(hook, _StepCounter):
            return hook.steps
    optimizer.register_step_post_hook(_StepCounter())
    return 0


def stand_in_for(optimizer: Optimizer) -> Optimizer | None:
    """Returns a copy without the state if a setting is a tensor, which the user may change."""
    values = private.tree_leaves(
        [group.get(k) for group in optimizer.param_groups for k in optimizer.defaults]
    )
    if not any(isinstance(value, Tensor) for value in values):
        return None
    stand_in = object.__new__(type(optimizer))
    stand_in.__setstate__(optimizer.__getstate__() | {"state": defaultdict(dict)})
    return stand_in


def loaded_state_of(optimizer: Optimizer) -> object:
    return optimizer.state


class _StepCounter:
    steps = 0

    def __call__(self, *_: object) -> None:
        self.steps += 1


def _adafactor_eps(optimizer: Optimizer, group: dict[str, Any]) -> tuple[float | None, ...]:
    """Spells out eps[0]=None, which for torch is the epsilon of the weight's own dtype."""
    least, *rest = group["eps"]
    dtypes = {weight.dtype for weight in group["params"]}
    if least is None and dtypes:
        # torch takes the dtype of whichever weight is the first with a gradient.
        refuse(optimizer, {"eps[0]=None in a group of several dtypes": len(dtypes) > 1})
        limits = finfo(dtypes.pop())
        least = limits.eps if limits.bits < 32 else None
    return least, *rest


def _has_hooks(optimizer: Optimizer) -> bool:
    return not all(isinstance(hook, _StepCounter) for hook in private.step_hooks(optimizer))


def _rates(optimizer: Optimizer) -> list[LearningRate]:
    """A scheduler leaves "initial_lr" in each group. Groups that it treats alike share a rate."""
    scheduled: dict[tuple[float, float], ScheduledRate] = {}
    rates: list[LearningRate] = []
    for index, group in enumerate(optimizer.param_groups):
        if "initial_lr" not in group:
            rates.append(plain_rate(group["lr"]))
            continue
        key = float(group["initial_lr"]), float(group["lr"])
        rates.append(scheduled.setdefault(key, ScheduledRate(optimizer)))
        scheduled[key].groups.append(index)
    return rates
