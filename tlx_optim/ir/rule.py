"""The base of every algorithm: hyperparameters, slots, per-step scalars and arithmetic."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

from tlx_optim.common import arguments
from tlx_optim.common.aliases import Numbers, Shape
from tlx_optim.common.scalars import NumberOps, Scalar
from tlx_optim.common.traced_settings import TracedSetting
from tlx_optim.ir.trace import Ops, StepScalars, Value

T = TypeVar("T")

CONVENTIONS = ("torch", "keras", "paddle", "mindspore", "optax", "mlx")

#: These are keys of a group, or methods of an optimizer or a rule. No hyperparameter can have them.
_TAKEN_NAMES = frozenset(["optimizer", "stacked", "averaged", "stats", "sums", "shared_numbers"])


class Slot(NamedTuple):
    """A slot of a `MatrixRule` that has a shape of its own.

    Args:
        first_value: What each element starts as.
        shape: Its sizes. If each is the weight's or 1, the slot follows the weight into any other
            layout of a checkpoint.

    Example:
        >>> import tlx_optim
        >>> class RowsRule(tlx_optim.MatrixRule):
        ...     def slots(self):
        ...         return {"row_squares": tlx_optim.Slot(0.0, shape=(self.shape[0], 1))}
    """

    first_value: float
    shape: Shape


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
        conventions: Those that the rule can follow, of "torch", "keras", "paddle", "mindspore",
            "optax" and "mlx". By default only the first.

    Example:
        >>> from dataclasses import dataclass
        >>> import numpy as np, tlx_optim
        >>> @dataclass(frozen=True)
        ... class SignumRule(tlx_optim.Rule):
        ...     momentum: float = 0.9
        ...     def slots(self):
        ...         return {"mean": 0.0}
        ...     def update(self, ops, k, w, g, m):
        ...         m = self.momentum * m + (1 - self.momentum) * g
        ...         return w - k.lr * ops.sign(m), m
        >>> w = np.zeros(2)
        >>> tlx_optim.Optimizer(SignumRule(), lr=0.5).apply_gradients([(np.array([4.0, -4.0]), w)])
        >>> w.tolist()
        [-0.5, 0.5]
    """

    convention: str = field(default="torch", kw_only=True)

    #: The frameworks whose own arithmetic this rule can follow.
    conventions: ClassVar[tuple[str, ...]] = ("torch",)

    def slots(self) -> Mapping[str, float | Slot]:
        """Returns the name and first value of each tensor kept per weight, in `update`'s order."""
        return {}

    def slots_of_weights(self) -> tuple[str, ...]:
        """Returns the names of the slots that hold a version of the weight, such as an average.

        Where a port adds two weights, it adds these slots too.
        """
        return ()

    def exact_slots(self) -> tuple[str, ...]:
        """Returns the names of the slots that `slot_dtype` must not round.

        It never rounds `slots_of_weights` either.
        """
        return ()

    def tallies(self) -> tuple[str, ...]:
        """Returns the names of numbers that are kept per weight, in float64, and start at 0.

        `scalars` gets them after `lr`, and returns their new values under these names.
        """
        return ()

    def scalars(self, t: Any, lr: Any, *numbers: Any, **shared: Any) -> Numbers:
        """Returns numbers for one step by name, such as bias corrections, in float64.

        `update` reads each as `k.name`. Use only arithmetic operators on the arguments: in a
        compiled step they are tensors.

        Args:
            t: The weight's step, from 1.
            lr: Its group's learning rate.
            *numbers: The values of `tallies`, if the rule has any.
            **shared: If the rule has `shared_numbers`, the keyword `shared` has them as attributes,
                with the values from before the step.
        """
        return {}

    #: `update(ops, k, w, g, *slots)` returns the new weight, then the new slots.
    update: ClassVar[Callable[..., Any]]

    def sums(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, *slots: Any, **_: Any
    ) -> Mapping[str, Value]:
        """Returns tensors by name. Each is summed over all values of all weights, before `update`.

        The sums span every group that has this rule, and every rank's shards. `ops`, `k`, `w`, `g`
        and `slots` are as in `update`, but `k` has the shared numbers from before the step. The
        arithmetic must be element by element. `_` is empty: it lets a subclass name its slots.
        """
        return {}

    def shared_numbers(self) -> Mapping[str, float]:
        """Returns the name and first value of each number that is kept for the whole optimizer.

        They are saved with its state, and can be read as its attributes.
        """
        return {}

    def next_shared(self, ops: NumberOps, shared: StepScalars, sums: StepScalars) -> Numbers:
        """Returns the new `shared_numbers`, and any other numbers that `update` reads as `k.name`.

        It runs once in each step, and by default passes the numbers and the sums on.

        Args:
            ops: Has `sqrt`, `abs`, `maximum`, `minimum` and `where`. Use only these and arithmetic
                operators: in a compiled step the numbers are tensors.
            shared: The shared numbers from before the step, as attributes.
            sums: The result of each of `sums`, as attributes.
        """
        return vars(shared) | vars(sums)

    def shared_settings(self) -> Mapping[str, object]:
        """Returns each setting that `next_shared` reads, by name. All groups must agree on them."""
        return {}

    def averaged_weight(self, ops: Ops, k: StepScalars, w: Value, *slots: Value) -> Value | None:
        """Returns the weight that `Optimizer.averaged()` shows, or None if the rule has no average.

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

    def _checked_convention(self) -> str:
        convention = arguments.choice("convention", self.convention, CONVENTIONS)
        if convention not in self.conventions:
            raise ValueError(
                f"{rule_name(self)} has no {convention!r} convention, because that framework "
                f"has no such optimizer among its standard ones. "
                f"It has: {', '.join(self.conventions)}."
            )
        return convention

    def _optional_numbers(self) -> tuple[str, ...]:
        """Returns the `tallies` that a saved state may lack, since the step count implies them."""
        return ()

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
    `x.reshape(...)`, `x.shape`, `ops.mean(x, axis)`, `ops.matmul`, `ops.add_identity` and
    `ops.cast`, and its `slots()` may give a `Slot`.

    Args:
        split: Cuts each weight along its first axis into parts, each a weight of its own. It is the
            number of equal parts, or a tuple of their sizes or proportions, such as (4, 1, 1).

    Example:
        >>> import numpy as np, tlx_optim
        >>> class CenteredRule(tlx_optim.MatrixRule):
        ...     def update(self, ops, k, w, g):
        ...         return w - k.lr * (g - ops.mean(g, axis=1))
        >>> w = np.zeros((1, 2))
        >>> tlx_optim.Optimizer(CenteredRule(), 1.0).apply_gradients([(np.array([[1.0, 3.0]]), w)])
        >>> w.tolist()
        [[1.0, -1.0]]
    """

    split: int | tuple[int, ...] = field(default=1, kw_only=True)
    #: Set on the copy of the rule that serves weights of one shape.
    _shape: Shape = field(default=(2, 2), init=False, repr=False)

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
    def shape(self) -> Shape:
        """The weight's shape, with its outputs first. A weight with no axes has the shape (1,)."""
        return self._shape

    def rule_for_others(self) -> Rule | None:
        """Returns the rule for each weight that is no hidden layer's matrix, or None for this rule.

        Those are embeddings, the output layer over a vocabulary, norms, biases and other vectors.
        """
        return None

    def _forced_kind(self) -> bool | None:
        """Whether the user has said that the weights are hidden matrices, or that they are not."""
        return None

    def _for_shape(self, shape: Shape) -> MatrixRule:
        rule = copy.copy(self)
        rule._set(_shape=shape)
        return rule


def check_fields(frozen: Any, names: Collection[str] = ()) -> None:
    """Check a dataclass's bool and float fields, or just `names`, and give them those types."""
    checks = _checks(type(frozen))  # type: ignore[arg-type]
    for name in filter(checks.__contains__, names) if names else checks:
        kind, least, most, check = checks[name]
        value = getattr(frozen, name)
        is_fine = type(value) is kind and least <= value <= most  # type: ignore[operator]
        if not (is_fine or type(value) is TracedSetting):
            object.__setattr__(frozen, name, check(value))


@cache
def _checks(kind: type) -> dict[str, tuple[type, float, float, Callable[[Any], Any]]]:
    """For each field: the type and the range of the values that need no check, and the check."""
    checks: dict[str, tuple[type, float, float, Callable[[Any], Any]]] = {}
    for spec in dataclasses.fields(kind):
        by_type: dict[type, Callable[..., Any]] = {bool: arguments.flag, float: arguments.real}
        if "bounds" in spec.metadata:  # An int with no bounds is a user's, and may hold anything.
            by_type[int] = arguments.integer
        bounds = spec.metadata.get("bounds", {})
        for exact, check in by_type.items():
            if exact.__name__ == getattr(spec.type, "__name__", str(spec.type)):
                limits = arguments.finite_range(**bounds)
                checks[spec.name] = exact, *limits, partial(check, spec.name, **bounds)
    return checks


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

    def decay(self, k: StepScalars, w: Value, g: Value) -> tuple[Value, Value]:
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


def is_positive(x: Scalar) -> Scalar:
    """1 for x > 0 and 0 for x = 0, with no branch, so that `x` may be a tensor."""
    return 1 - 0.0**x


def ratio_or_one(ops: Ops, ratio: Value, *norms: Value) -> Value:
    """A trust ratio, which is 1 where one of its norms is 0."""
    for norm in norms:
        ratio = ops.where(norm == 0, 1, ratio)
    return ratio


def spans_weights(rule: Rule) -> bool:
    """Whether a weight's update depends on the others, through sums or through shared numbers."""
    kind = type(rule)
    return kind.sums is not Rule.sums or kind.shared_numbers is not Rule.shared_numbers


def is_built_in(rule: Rule) -> bool:
    """Whether its class is ours. A user's subclass may have changed the arithmetic."""
    return type(rule).__module__.startswith("tlx_optim.rules.")


def with_values(rule: Rule, values: Mapping[str, Any]) -> Rule:
    """Returns `dataclasses.replace` of the rule. A scheduler may need that on every step."""
    if not is_built_in(rule):
        return dataclasses.replace(rule, **values)
    new = object.__new__(type(rule))
    vars(new).update(vars(rule), **values)
    if "convention" in values or type(rule).__post_init__ is not Rule.__post_init__:
        new.__post_init__()
    else:
        check_fields(new, values)
    return new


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
    for name in _TAKEN_NAMES.intersection(hyperparameters(rule)):
        raise TypeError(
            f"{type(rule).__name__} has a hyperparameter {name!r}, but tlx_optim uses that name "
            "already. Rename the field."
        )


def results_of(
    rule: Rule, ops: Ops, k: StepScalars, w: Value, g: Value, slots: Sequence[Value]
) -> list[Value]:
    """Calls the rule's `update`, and returns the new weight and slots."""
    results = rule.update(ops, k, w, g, *slots)
    results = results if isinstance(results, tuple | list) else (results,)
    if len(results) != 1 + len(slots):
        raise ValueError(
            f"{rule_name(rule)}'s update() must return the weight and its {len(slots)} slots, "
            f"but returned {len(results)} values"
        )
    return list(results)


def returned_dict(rule: Rule, method: str, result: T) -> T:
    """Returns the `result` of a rule's method, once it has checked that this is a dict."""
    if not isinstance(result, Mapping):
        raise TypeError(
            f"{rule_name(rule)}'s {method}() must return a dict, not {type(result).__name__}"
        )
    return result


def rule_name(rule: Rule) -> str:
    return type(rule).__name__.removesuffix("Rule")


@cache
def field_names(kind: Any) -> tuple[str, ...]:
    return tuple(spec.name for spec in dataclasses.fields(kind) if spec.name != "_shape")


def hyperparameters(rule: Rule) -> dict[str, Any]:
    return {name: getattr(rule, name) for name in field_names(type(rule))}  # type: ignore[arg-type]


def without_idle_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Switches `nesterov` and `dampening` off if there is no momentum.

    Frameworks accept and ignore them in that case, and our rules refuse them.
    """
    idle = () if values.get("momentum") else ("nesterov", "dampening")
    return {name: type(value)(0) if name in idle else value for name, value in values.items()}
