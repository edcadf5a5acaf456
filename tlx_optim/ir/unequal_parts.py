"""Apply a matrix rule to parts of unequal size, as of a fused projection under grouped queries.

Equal parts are a batch axis, which costs nothing. Unequal ones are sliced out, go through the rule
one by one, and are joined again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tlx_optim.common.aliases import Numbers, Shape
from tlx_optim.common.scalars import Scalar
from tlx_optim.ir.rule import MatrixRule, Slot, results_of, rule_name
from tlx_optim.ir.trace import Ops, StepScalars, Value


@dataclass(frozen=True)
class UnequalParts:
    """A slot with a shape of its own is one vector, which holds each part's values in turn."""

    #: A copy of the rule for the shape of each part.
    rules: tuple[MatrixRule, ...]

    @classmethod
    def of(cls, rule: MatrixRule, shape: Shape, split: tuple[int, ...]) -> UnequalParts:
        """`split` has the parts' sizes, or numbers in proportion to them."""
        rows, *rest = shape
        if rows % sum(split):
            raise ValueError(
                f"the sum of split={split} must be the first axis of {shape}, or divide it"
            )
        shapes = [(size * rows // sum(split), *rest) for size in split]
        rules = tuple(map(rule._for_shape, shapes))
        if len({tuple(each.slots()) for each in rules}) > 1:
            raise ValueError(
                f"{rule_name(rule)} keeps different slots for parts of the shapes {shapes}, so it "
                f"cannot take split={split}"
            )
        return cls(rules)

    def slots(self) -> Mapping[str, float | Slot]:
        slots = dict(self.rules[0].slots())
        for name, slot in slots.items():
            if isinstance(slot, Slot):
                size = sum(math.prod(shape) for shape in self._shapes(name))
                slots[name] = Slot(slot.first_value, (size,))
        return slots

    def scalars(self, t: Scalar, lr: Scalar, *numbers: Scalar) -> Numbers:
        """A rule's scalars may depend on its shape, so each part has its own."""
        scalars = dict(self.rules[0].scalars(t, lr, *numbers))
        for place, rule in enumerate(self.rules):
            own = {"lr": lr, **rule.scalars(t, lr, *numbers)}
            scalars |= {f"{place} {name}": value for name, value in own.items()}
        return scalars

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, slots: Sequence[Value]
    ) -> list[Value]:
        inputs = zip(self._cut(w), self._cut(g), *map(self._cut, slots, self.slots()))
        results = [
            results_of(rule, ops, _scalars_of_part(k, place), own_w, own_g, own_slots)
            for place, (rule, (own_w, own_g, *own_slots)) in enumerate(zip(self.rules, inputs))
        ]
        return list(map(self._joined, zip(*results), [None, *self.slots()]))

    def averaged_weight(self, ops: Ops, k: StepScalars, w: Value, *slots: Value) -> Value | None:
        inputs = zip(self._cut(w), *map(self._cut, slots, self.slots()))
        averages = []
        for place, (rule, own) in enumerate(zip(self.rules, inputs)):
            average = rule.averaged_weight(ops, _scalars_of_part(k, place), *own)
            if average is None:
                return None
            averages.append(average)
        return self._joined(averages)

    def _has_own_shape(self, slot: str | None) -> bool:
        return slot is not None and isinstance(self.rules[0].slots()[slot], Slot)

    def _shapes(self, slot: str | None) -> list[Shape]:
        """Returns the shape that each part sees of a slot, or with None of the weight."""
        declared = [slot and rule.slots()[slot] for rule in self.rules]
        return [
            tuple(each.shape) if isinstance(each, Slot) else rule.shape
            for rule, each in zip(self.rules, declared)
        ]

    def _cut(self, x: Value, slot: str | None = None) -> list[Value]:
        tracer, start, pieces = x._tracer.shaped("split"), 0, []
        for shape in self._shapes(slot):
            stop = start + (math.prod(shape) if self._has_own_shape(slot) else shape[0])
            pieces.append(tracer.rows(x, start, stop).reshape(shape))
            start = stop
        return pieces

    def _joined(self, pieces: Sequence[Value], slot: str | None = None) -> Value:
        if self._has_own_shape(slot):
            pieces = [piece.reshape(-1) for piece in pieces]
        return pieces[0]._tracer.shaped("split").join(pieces)


def _scalars_of_part(k: StepScalars, place: int) -> StepScalars:
    prefix = f"{place} "
    own = {name: value for name, value in vars(k).items() if name.startswith(prefix)}
    return StepScalars(**{name.removeprefix(prefix): value for name, value in own.items()})
