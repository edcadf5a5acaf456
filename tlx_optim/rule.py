"""The base of every algorithm: hyperparameters, slots, per-step scalars and arithmetic."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, ClassVar

from tlx_optim import arguments
from tlx_optim.ir.trace import Ops, Value

CONVENTIONS = ("torch", "keras", "paddle", "mindspore")

#: What other libraries call our arguments.
_OTHER_SPELLINGS = {
    "lr": "learning_rate",
    **{f"beta_{i}": f"betas beta{i}" for i in (1, 2, 3)},
    "eps": "epsilon",
    "rho": "alpha decay",
    "nesterov": "use_nesterov",
    "amsgrad": "use_amsgrad",
    "initial_accumulator_value": "accum initial_accum initial_accumulator",
    "l1_regularization_strength": "l1",
    "l2_regularization_strength": "l2",
    "lr_power": "learning_rate_power",
    "weight_decay": "lamb_weight_decay",
    "trust_coefficient": "trust_coeff",
    "params": "parameters",
    "grad_clip": "clipnorm clipvalue global_clipnorm",
    "kernel": "foreach fused use_multi_tensor",
}


@dataclass(frozen=True)
class Rule:
    """An optimizer's arithmetic. Subclass it as a frozen dataclass of hyperparameters.

    `update` is traced, not run on tensors, so one definition serves every backend and kernel.
    """

    convention: str = field(default="torch", kw_only=True)

    #: The frameworks whose own arithmetic this rule can follow.
    conventions: ClassVar[tuple[str, ...]] = ("torch",)

    def slots(self) -> Mapping[str, float]:
        """The name and first value of each tensor kept per weight, in `update`'s order."""
        return {}

    def scalars(self, t: Any, lr: Any) -> Mapping[str, Any]:
        """Numbers for step `t` (from 1), in float64. `update` reads them as `k.name`.

        Use only arithmetic operators on `t` and `lr`: in a compiled step they are tensors.
        """
        return {}

    #: `update(ops, k, w, g, *slots)` returns the new weight, then the new slots.
    update: ClassVar[Callable[..., Any]]

    def __post_init__(self) -> None:
        check_fields(self)
        if self.convention not in self.conventions:
            object.__setattr__(self, "convention", self._checked_convention())

    def _checked_convention(self) -> str:
        convention = arguments.choice("convention", self.convention, CONVENTIONS)
        if convention not in self.conventions:
            raise ValueError(
                f"{rule_name(self)} has no {convention!r} convention, because that framework "
                f"has no such optimizer. It has: {', '.join(self.conventions)}."
            )
        return convention

    def _native(self) -> NativeCall | None:
        """How a standard optimizer kernel computes this rule exactly, if one does."""
        return None

    def _max_grad_norm(self) -> float:
        """The threshold of a global-norm clip that is part of the algorithm; 0 for none."""
        return 0.0

    def _descended(self, g: Value) -> Value:
        """The gradient that `update` gets, from the clipped one."""
        return g


def check_fields(frozen: Any) -> None:
    """Check a dataclass's bool and float fields, and give them exactly those types."""
    for name, check in _checks(type(frozen)):  # type: ignore[arg-type]
        object.__setattr__(frozen, name, check(getattr(frozen, name)))


@cache
def _checks(kind: type) -> list[tuple[str, Callable[[Any], Any]]]:
    checks: dict[str, Any] = {"bool": arguments.flag, "float": arguments.real}
    return [
        (spec.name, partial(check, spec.name, **spec.metadata.get("bounds", {})))
        for spec in dataclasses.fields(kind)
        if (check := checks.get(getattr(spec.type, "__name__", str(spec.type))))
    ]


@dataclass(frozen=True)
class NativeCall:
    """A rule as a call of a standard kernel, made after the clip and the weight decay."""

    kernel: str
    arguments: Callable[[Any], Mapping[str, Any]]
    #: `prepare(ops, k, g, *slots)` returns the gradient and slots that the kernel must be given.
    prepare: Callable[..., tuple[Value, ...]] | None = None
    #: The kernel wants a first slot that the rule does not keep.
    scratch_slot: bool = False


@dataclass(frozen=True, kw_only=True)
class DecayRule(Rule):
    """A rule with weight decay: added to the gradient, or decoupled and taken before the step."""

    weight_decay: float = field(default=0.0, metadata={"bounds": {"at_least": 0}})
    maximize: bool = False

    conventions: ClassVar[tuple[str, ...]] = CONVENTIONS

    @property
    def decoupled(self) -> bool:
        return self.convention == "keras"

    def decay(self, k: Any, w: Value, g: Value) -> tuple[Value, Value]:
        if self.decoupled:
            return w * (1 - k.lr * self.weight_decay), g
        return w, g + self.weight_decay * w

    def _descended(self, g: Value) -> Value:
        return -g if self.maximize else g


@dataclass(frozen=True, kw_only=True)
class OptionalDecoupling(DecayRule):
    decoupled_weight_decay: bool = False

    @property
    def decoupled(self) -> bool:
        return self.decoupled_weight_decay or super().decoupled


def bounded(default: float, **bounds: Any) -> Any:
    """A hyperparameter within the bounds that `arguments.real` takes."""
    return field(default=default, metadata={"bounds": bounds})


def average(beta: float, mean: Value, sample: Value) -> Value:
    """One step of an exponential moving average."""
    return beta * mean + (1 - beta) * sample


def is_positive(x: Any) -> Any:
    """1 for x > 0 and 0 for x = 0, with no branch, so that `x` may be a tensor."""
    return 1 - 0.0**x


def ratio_or_one(ops: Ops, ratio: Value, *norms: Value) -> Value:
    """A trust ratio, which is 1 where one of its norms is 0."""
    for norm in norms:
        ratio = ops.where(norm == 0, 1, ratio)
    return ratio


def check_rule(rule: Any) -> None:
    if not isinstance(rule, Rule) or not hasattr(rule, "update"):
        raise TypeError(f"rule must be an instance of a Rule with an update(), got {rule!r}")
    # Rules that compare equal share a traced program, and only fields are compared.
    stray = vars(rule).keys() - hyperparameters(rule).keys()
    if stray or not all(isinstance(value, Hashable) for value in vars(rule).values()):
        raise TypeError(
            f"{type(rule).__name__} must be a @dataclass(frozen=True) that keeps all its settings "
            "in fields, as numbers, strings or tuples"
        )


def rule_name(rule: Rule) -> str:
    return type(rule).__name__.removesuffix("Rule")


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(spec.name for spec in dataclasses.fields(kind))


def hyperparameters(rule: Rule) -> dict[str, Any]:
    return {name: getattr(rule, name) for name in _field_names(type(rule))}  # type: ignore[arg-type]


def without_idle_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Frameworks accept these with no momentum, where they do nothing. We call that an error."""
    idle = () if values.get("momentum") else ("nesterov", "dampening")
    return {name: type(value)(0) if name in idle else value for name, value in values.items()}


def our_spelling(name: str, known: Iterable[str]) -> list[str]:
    """Our names for another library's argument `name`."""
    return [k for k, others in _OTHER_SPELLINGS.items() if name in others.split() and k in known]


def unknown_argument(owner: str, name: str, known: Iterable[str]) -> str:
    known = list(known)
    ours = our_spelling(name, known)
    advice = f"Use {', '.join(ours)}." if ours else arguments.suggestion(str(name), known)
    return f"{owner} has no {name!r}. {advice}"
