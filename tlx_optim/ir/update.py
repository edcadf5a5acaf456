"""`Update`: what a step does to one weight. It is a rule, a view, an average and a storage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from tlx_optim.common.aliases import Numbers
from tlx_optim.common.scalars import NumberOps, Scalar, maximum, one_minus_power, where
from tlx_optim.ir.rounding import noise_offset
from tlx_optim.ir.rule import (
    MatrixRule,
    Rule,
    Slot,
    hyperparameters,
    lerp,
    results_of,
    returned_dict,
    rule_name,
    spans_weights,
)
from tlx_optim.ir.trace import Ops, StepScalars, Tracer, Value
from tlx_optim.ir.unequal_parts import UnequalParts
from tlx_optim.layers.view import View

#: The slot that holds the moving average of a weight under `ema=`.
EMA = "ema"
#: A number kept for each weight: the optimizer's count of updates when `EMA` was last written.
EMA_UPDATE = "ema_update"

SLOT_DTYPES = ("float32", "bfloat16", "int8")
#: A smaller weight would save little, and is often a norm's or a bias, which are the most delicate.
LEAST_VALUES_FOR_INT8 = 4096
#: Names that a rule cannot give to a number of its own.
_TAKEN_NAMES = frozenset(["lr", "step", "iterations", EMA_UPDATE])
_NO_NUMBERS: Numbers = MappingProxyType({})


class Storage(NamedTuple):
    """The options `slot_dtype` and `residual`."""

    slot_dtype: str = "float32"
    residual: bool = True

    def for_weight(self, size: int, has_cut_blocks: bool) -> Storage:
        """Returns the storage of one weight, which may not be able to take 8-bit slots.

        `has_cut_blocks` says that the weight is sharded in the middle of blocks of 8-bit codes.
        """
        if self.slot_dtype != "int8":
            return self
        if size < LEAST_VALUES_FOR_INT8:
            return self._replace(slot_dtype="float32")
        return self._replace(slot_dtype="bfloat16") if has_cut_blocks else self


FULL = Storage()


class StepContext(NamedTuple):
    """What a weight's scalars may depend on, besides its step count and its learning rate."""

    #: The updates that the optimizer has made.
    iterations: Scalar = 0
    #: The numbers kept for this weight. One that is missing is 0.
    numbers: Numbers = _NO_NUMBERS
    #: The numbers of the whole optimizer before the step. One that is missing has its first value.
    shared: Numbers = _NO_NUMBERS
    #: The norm that a global clip has measured, under the name that the clip's code reads.
    measured: Numbers = _NO_NUMBERS
    #: What `next_shared` has made of this step's sums. Only rules with sums read it.
    summed: Numbers = _NO_NUMBERS


FIRST_STEP = StepContext()


def noise_name(position: int) -> str:
    """Names the scalar that seeds an input's stochastic rounding. No rule's name has a space."""
    return f"noise {position}"


@dataclass(frozen=True)
class Update:
    """`ir/programs.py` turns it into code, with the clip in front and the rounding behind."""

    rule: Rule
    #: How the rule sees the weight. None if that is element by element, as the weight is stored.
    view: View | None = None
    #: The decay of the moving average of the weight, if one is kept.
    ema: float | None = None
    storage: Storage = FULL
    #: Set if a matrix rule's `split` cuts the weight into parts of unequal size.
    parts: UnequalParts | None = None
    #: The names of the numbers that are kept for the weight.
    number_names: tuple[str, ...] = field(init=False, compare=False)
    spans_weights: bool = field(init=False, compare=False)
    #: Whether its scalars are just the rule's. That is the usual case, and a hot path.
    _is_plain: bool = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        of_average = () if self.ema is None else (EMA_UPDATE,)
        object.__setattr__(self, "number_names", (*self.rule.tallies(), *of_average))
        object.__setattr__(self, "spans_weights", spans_weights(self.rule))
        is_plain = not (self.number_names or self.spans_weights) and self.storage == FULL
        object.__setattr__(self, "_is_plain", is_plain)
        if self.view is None and isinstance(self.rule, MatrixRule):
            object.__setattr__(self, "view", View.bare(self.rule.shape))
        if self.ema is not None and EMA in self.rule.slots():
            raise ValueError(
                f"{self.name} has a slot {EMA!r}, which ema= needs for the average of the "
                "weights. Give that slot another name."
            )

    def with_rule(self, rule: Rule) -> Update:
        """Returns this update with a rule that has the same form, and other numbers."""
        new = object.__new__(Update)
        vars(new).update(vars(self), rule=rule)
        vars(new).pop("slots", None)  # Their first values may be among those numbers.
        return new

    @property
    def name(self) -> str:
        return rule_name(self.rule)

    @cached_property
    def slots(self) -> Mapping[str, float | Slot]:
        """The name and first value of each slot: the rule's, and then the average."""
        own = (self.parts or self.rule).slots()
        return own if self.ema is None else {**own, EMA: 0.0}

    @property
    def slots_of_weights(self) -> tuple[str, ...]:
        own = self.rule.slots_of_weights()
        return own if self.ema is None else (*own, EMA)

    @property
    def required_number_names(self) -> list[str]:
        """Those of `number_names` that a saved state must have."""
        return [name for name in self.number_names if name not in self.rule._optional_numbers()]

    @cached_property
    def sum_names(self) -> tuple[str, ...]:
        """The names of the sums over all weights that the rule asks for."""
        tracer, shared = Tracer(), self.rule.shared_numbers()
        names = {**self._rule_scalars(1, 1.0, FIRST_STEP), **shared}
        inputs = map(tracer.input, range(2 + len(self.rule.slots())))
        terms = self.rule.sums(Ops(tracer), tracer.scalars(names), *inputs)
        return tuple(returned_dict(self.rule, "sums", terms))

    def next_shared(self, shared: Numbers, sums: Numbers) -> Numbers:
        results = self.rule.next_shared(NumberOps(), StepScalars(**shared), StepScalars(**sums))
        return returned_dict(self.rule, "next_shared", results)

    def scalars(self, t: Scalar, lr: Scalar, context: StepContext = FIRST_STEP) -> Numbers:
        """Returns every number that the programs read in step `t`, by name."""
        if self._is_plain:
            return {"lr": lr, **(self.parts or self.rule).scalars(t, lr), **context.measured}
        step = self._rule_scalars(t, lr, context)
        if self.spans_weights:
            step.update(self._first_measured)
            step.update(context.shared)
            step.update(context.summed)
        step.update(context.measured)
        if self.ema is not None:
            # A weight with no gradient is not touched, so its average may have steps to catch up
            # on. Before its first step the slot holds 0, and goes all the way to the weight.
            last = context.numbers.get(EMA_UPDATE, 0)
            missed = maximum(context.iterations - last, 0)
            step["ema_catch_up"] = where(last > 0, one_minus_power(self.ema, missed), 1.0)
            step[EMA_UPDATE] = context.iterations + 1
        if self.storage != FULL:
            for position in (0, *range(2, 2 + len(self.slots))):
                step[noise_name(position)] = noise_offset(t, position)
        return step

    def check_names(self) -> None:
        """Raises if the rule's methods disagree on the names of its numbers."""
        step = self._rule_scalars(1, 1.0, FIRST_STEP)
        missing = [name for name in self.rule.tallies() if name not in step]
        if missing:
            raise ValueError(f"{self.name}'s scalars() must return the new value of {missing}")
        measured = self._first_measured if self.spans_weights else {}
        missing = [name for name in self.rule.shared_numbers() if name not in measured]
        if missing:
            raise ValueError(f"{self.name}'s next_shared() must return the new value of {missing}")
        taken = _TAKEN_NAMES.intersection(self.rule.tallies()) | (step.keys() & measured)
        taken |= hyperparameters(self.rule).keys() & self.rule.shared_numbers()
        if taken:
            raise ValueError(
                f"{self.name} cannot keep a number {min(taken)!r}, since a hyperparameter, a "
                "scalar or tlx_optim itself uses that name. Rename the number."
            )

    def apply(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, slots: Sequence[Value]
    ) -> list[Value]:
        """Returns the new weight, and then the new slots."""
        own = self.rule_slots(slots)
        if self.parts:
            new = self.parts.update(ops, k, w, g, own)
        else:
            new = results_of(self.rule, ops, k, w, g, own)
        if self.ema is not None:
            new.append(lerp(lerp(slots[-1], w, k.ema_catch_up), new[0], 1 - self.ema))
        return new

    def average(self, ops: Ops, k: StepScalars, w: Value, slots: Sequence[Value]) -> Value | None:
        """Returns the weight that `Optimizer.averaged()` shows, or None if there is no average."""
        if self.ema is not None:
            return lerp(slots[-1], w, k.ema_catch_up)
        return (self.parts or self.rule).averaged_weight(ops, k, w, *slots)

    def rule_slots(self, slots: Sequence[Value]) -> Sequence[Value]:
        """Returns `slots` without the average."""
        return slots if self.ema is None else slots[:-1]

    def _rule_scalars(self, t: Scalar, lr: Scalar, context: StepContext) -> dict[str, Scalar]:
        rule, scalars = self.rule, (self.parts or self.rule).scalars
        numbers = [context.numbers.get(name, 0.0) for name in rule.tallies()]
        first = rule.shared_numbers()
        shared = {"shared": StepScalars(**{**first, **context.shared})} if first else {}
        return {"lr": lr, **scalars(t, lr, *numbers, **shared)}

    @cached_property
    def _first_measured(self) -> Numbers:
        """Stands in for the result of `next_shared` until a step has its sums."""
        first, sums = self.rule.shared_numbers(), dict.fromkeys(self.sum_names, 1.0)
        return {name: first.get(name, x) for name, x in self.next_shared(first, sums).items()}
