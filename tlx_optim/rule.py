"""The base of every algorithm: hyperparameters, slots, per-step scalars and arithmetic."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

from tlx_optim.common import arguments
from tlx_optim.ir.trace import Ops, Value
from tlx_optim.layers.view import View

R = TypeVar("R", bound="Rule")

CONVENTIONS = ("torch", "keras", "paddle", "mindspore", "optax")

_PRIVATE_FIELDS = ("_stacked", "_view")

#: What other libraries call our arguments.
_OTHER_SPELLINGS = {
    "lr": "learning_rate",
    **{f"beta_{i}": f"betas beta{i}" for i in (1, 2, 3)},
    "eps": "epsilon",
    "beta_2_decay": "beta2_decay",
    "d": "clip_threshold",
    "scale": "adjust_lr_fn",
    "bias_correction": "correct_bias",
    "ema": "use_ema ema_momentum ema_decay",
    "slot_dtype": "mu_dtype optim_bits state_dtype",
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


class Slot(NamedTuple):
    """A slot of a `MatrixRule` that has a shape of its own.

    Args:
        first_value: What each element starts as.
        shape: Its sizes. If each is the weight's or 1, the slot follows the weight into any other
            layout of a checkpoint.
    """

    first_value: float
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    """An optimizer's arithmetic. Subclass it as a frozen dataclass of hyperparameters.

    A subclass defines `update(self, ops, k, w, g, *slots)`, which returns the new weight and then
    the new slots, from the weight `w` and its clipped gradient `g`. `k.lr` is the learning rate,
    and `k.name` each of `scalars`. `ops` has `sqrt`, `abs`, `sign`, `maximum`, `minimum`, `where`,
    `norm` and `epsilon`.

    `update` is traced, not run on tensors, so one definition serves every backend and kernel. It
    can branch on hyperparameters, but not on tensors or on `k`.

    Args:
        convention: Whose arithmetic to follow: one of the class's `conventions`.

    Attributes:
        conventions: Those that the rule can follow, of "torch", "keras", "paddle", "mindspore" and
            "optax". By default only the first.
    """

    convention: str = field(default="torch", kw_only=True)
    #: A group's `stacked`, on that group's copy of the rule.
    _stacked: int | None = field(default=None, init=False, repr=False)
    #: Set on the copy that serves one shape of weight: of a matrix rule, or for a stack.
    _view: View | None = field(default=None, init=False, repr=False)

    #: The frameworks whose own arithmetic this rule can follow.
    conventions: ClassVar[tuple[str, ...]] = ("torch",)

    def slots(self) -> Mapping[str, float | Slot]:
        """The name and first value of each tensor kept per weight, in `update`'s order."""
        return {}

    def slots_of_weights(self) -> tuple[str, ...]:
        """The slots that hold a version of the weight. Where a port adds two weights, they add."""
        return ()

    def exact_slots(self) -> tuple[str, ...]:
        """The slots that rounding would spoil, and that `slot_dtype` leaves as they are.

        It leaves `slots_of_weights` too.
        """
        return ()

    def tallies(self) -> tuple[str, ...]:
        """The names of numbers that are kept per weight, in float64, and start at 0.

        `scalars` gets them after `lr`, and returns their new values under these names.
        """
        return ()

    def scalars(self, t: Any, lr: Any) -> Mapping[str, Any]:
        """Numbers for one step, such as bias corrections, in float64.

        Use only arithmetic operators on `t` and `lr`: in a compiled step they are tensors.

        Args:
            t: The weight's step, from 1.
            lr: Its group's learning rate.

        Returns:
            The numbers by name. `update` reads each as `k.name`.
        """
        return {}

    #: `update(ops, k, w, g, *slots)` returns the new weight, then the new slots.
    update: ClassVar[Callable[..., Any]]

    def averaged_weight(self, ops: Ops, k: Any, w: Value, *slots: Value) -> Value | None:
        """The weight that `Optimizer.averaged()` shows; None if the rule has no average.

        Args:
            ops: The functions that `update` has.
            k: The scalars, as in `update`.
            w: The weight that the model holds.
            *slots: Its slots, in the order of `slots()`.
        """
        return None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.convention not in self.conventions:
            self._set(convention=self._checked_convention())

    def _set(self, **values: Any) -> None:
        """For `__post_init__`, as the dataclass is frozen."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _with(self: R, **private: Any) -> R:
        """A copy with other values in the fields that the constructor does not take."""
        rule = copy.copy(self)
        rule._set(**private)
        return rule

    def _checked_convention(self) -> str:
        convention = arguments.choice("convention", self.convention, CONVENTIONS)
        if convention not in self.conventions:
            raise ValueError(
                f"{rule_name(self)} has no {convention!r} convention, because that framework "
                f"has no such optimizer among its standard ones. "
                f"It has: {', '.join(self.conventions)}."
            )
        return convention

    def _scalars(self, t: Any, lr: Any, past: Mapping[str, Any]) -> dict[str, Any]:
        """`past` has the tallies and the optimizer's "iterations". What it lacks is 0."""
        if not (names := self.tallies()):  # The usual case, for each cohort of each step.
            return {"lr": lr, **self.scalars(t, lr)}
        return {"lr": lr, **self.scalars(t, lr, *[past.get(name, 0.0) for name in names])}

    def _weight_view(self) -> View | None:
        """How the rule sees its weight. None if that is element by element, as it is stored."""
        return self._view

    def _optional_tallies(self) -> tuple[str, ...]:
        """Those that a state may lack, as the count gives them while no hyperparameter changes."""
        return ()

    def _overrides_of_model(self) -> tuple[Any, ...]:
        """The settings that say what a weight is, in place of its layer."""
        return (self._stacked,)

    def _inner(self) -> Rule:
        """The algorithm itself, where this rule only adds to it."""
        return self

    def _native(self) -> NativeCall | None:
        """How a standard optimizer kernel computes this rule exactly, if one does."""
        return None

    def _max_grad_norm(self) -> float:
        """The threshold of a global-norm clip that is part of the algorithm; 0 for none."""
        return 0.0

    def _descended(self, g: Value) -> Value:
        """The gradient that `update` gets, from the clipped one."""
        return g


@dataclass(frozen=True)
class MatrixRule(Rule):
    """A `Rule` that takes matrix products or means along axes, or keeps slots of other shapes.

    It sees each weight in the checkpoint's layout, with `self.shape`, on every framework. A fused
    query, key and value is three weights to it. Its `update` also has `a @ b`, `x.T`,
    `x.reshape(...)`, `x.shape` and `ops.mean(x, axis)`, and its `slots()` may give a `Slot`.

    Args:
        split: Cuts each weight along its first axis into parts, each a weight of its own. It is the
            number of equal parts, or a tuple of their sizes or proportions, such as (4, 1, 1).
    """

    split: int | tuple[int, ...] = field(default=1, kw_only=True)
    _view: View = field(default=View.bare((2, 2)), init=False, repr=False)

    #: Whether the update of a transposed matrix is the transposed update.
    _is_symmetric: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not arguments.is_list(self.split):
            self._set(split=arguments.integer("split", self.split, at_least=1))
            return
        sizes = tuple(arguments.integer("a size in split", x, at_least=1) for x in self.split)  # type: ignore[union-attr]
        if not sizes:
            raise ValueError("split must hold at least one size")
        self._set(split=sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's, with out first. One with no axes has the shape (1,)."""
        return self._view.shape

    def rule_for_others(self) -> Rule | None:
        """The rule of all that is no hidden layer's matrix, if it is not this one.

        That is embeddings, the output layer over a vocabulary, norms, biases and other vectors.
        """
        return None

    def _forced_kind(self) -> bool | None:
        """Whether the user has said that the weights are hidden matrices, or that they are not."""
        return None

    def _overrides_of_model(self) -> tuple[Any, ...]:
        return self._stacked, self._forced_kind()


@dataclass(frozen=True)
class Wrapper(Rule):
    """A rule that adds something to another. By default it passes every call on."""

    rule: Rule

    def slots(self) -> Mapping[str, float | Slot]:
        return self.rule.slots()

    def slots_of_weights(self) -> tuple[str, ...]:
        return self.rule.slots_of_weights()

    def exact_slots(self) -> tuple[str, ...]:
        return self.rule.exact_slots()

    def tallies(self) -> tuple[str, ...]:
        return self.rule.tallies()

    def update(self, ops: Ops, k: Any, w: Value, g: Value, *slots: Value) -> Any:
        return self.rule.update(ops, k, w, g, *slots)

    def averaged_weight(self, ops: Ops, k: Any, w: Value, *slots: Value) -> Value | None:
        return self.rule.averaged_weight(ops, k, w, *slots)

    def _optional_tallies(self) -> tuple[str, ...]:
        return self.rule._optional_tallies()

    def _weight_view(self) -> View | None:
        return self._view or self.rule._weight_view()

    def _descended(self, g: Value) -> Value:
        return self.rule._descended(g)

    def _inner(self) -> Rule:
        return self.rule._inner()


def check_fields(frozen: Any) -> None:
    """Check a dataclass's bool and float fields, and give them exactly those types."""
    for name, check in _checks(type(frozen)):  # type: ignore[arg-type]
        object.__setattr__(frozen, name, check(getattr(frozen, name)))


@cache
def _checks(kind: type) -> list[tuple[str, Callable[[Any], Any]]]:
    checks: dict[str, Any] = {"bool": arguments.flag, "float": arguments.real}
    # An int with no bounds is a user's, and may hold whatever it likes.
    with_bounds = checks | {"int": arguments.integer}
    return [
        (spec.name, partial(check, spec.name, **spec.metadata.get("bounds", {})))
        for spec in dataclasses.fields(kind)
        for known in [with_bounds if "bounds" in spec.metadata else checks]
        if (check := known.get(getattr(spec.type, "__name__", str(spec.type))))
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
class DecoupledRule(DecayRule):
    @property
    def decoupled(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class OptionalDecoupling(DecayRule):
    decoupled_weight_decay: bool = False

    @property
    def decoupled(self) -> bool:
        return self.decoupled_weight_decay or super().decoupled


def bounded(default: Any = dataclasses.MISSING, **bounds: Any) -> Any:
    """A hyperparameter within the bounds that `arguments.real` takes."""
    return field(default=default, metadata={"bounds": bounds})


def average(beta: float, mean: Value, sample: Value) -> Value:
    """One step of an exponential moving average."""
    return beta * mean + (1 - beta) * sample


def lerp(start: Value, end: Value, share: Any) -> Value:
    """Unlike `average`, it has no bias where 1 - share cannot be told exactly in float32."""
    return start + share * (end - start)


def is_positive(x: Any) -> Any:
    """1 for x > 0 and 0 for x = 0, with no branch, so that `x` may be a tensor."""
    return 1 - 0.0**x


def ratio_or_one(ops: Ops, ratio: Value, *norms: Value) -> Value:
    """A trust ratio, which is 1 where one of its norms is 0."""
    for norm in norms:
        ratio = ops.where(norm == 0, 1, ratio)
    return ratio


def required_tallies(rule: Rule) -> list[str]:
    return [name for name in rule.tallies() if name not in rule._optional_tallies()]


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


def results_of(
    rule: Rule, ops: Ops, k: Any, w: Value, g: Value, slots: Sequence[Value]
) -> Sequence[Value]:
    """The new weight and slots."""
    results = rule.update(ops, k, w, g, *slots)
    results = results if isinstance(results, tuple | list) else (results,)
    if len(results) != 1 + len(slots):
        raise ValueError(
            f"{rule_name(rule)}'s update() must return the weight and its {len(slots)} slots, "
            f"but returned {len(results)} values"
        )
    return results


def rule_name(rule: Rule) -> str:
    return type(rule._inner()).__name__.removesuffix("Rule")


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(spec.name for spec in dataclasses.fields(kind) if spec.name not in _PRIVATE_FIELDS)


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
