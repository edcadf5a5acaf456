"""Apply a matrix rule to parts of unequal size, as of a fused projection under grouped queries.

Equal parts are a batch axis, which costs nothing. Unequal ones are sliced out, go through the rule
one by one, and are joined again.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from tlx_optim.ir.trace import Ops, Value
from tlx_optim.layers.view import View
from tlx_optim.rule import MatrixRule, Rule, Slot, Wrapper, results_of, rule_name


def in_unequal_parts(rule: MatrixRule, view: View, split: tuple[int, ...]) -> Rule:
    """`split` has the parts' sizes, or numbers in proportion to them."""
    if len(set(split)) == 1 or view.cuts > 1:
        return rule._with(_view=view.split(len(split)))
    rows, *rest = view.shape
    if rows % sum(split):
        raise ValueError(
            f"the sum of split={split} must be the first axis of {view.shape}, or divide it"
        )
    shapes = [(size * rows // sum(split), *rest) for size in split]
    parts = tuple(rule._with(_view=View.bare(shape)) for shape in shapes)
    if len({tuple(part.slots()) for part in parts}) > 1:
        raise ValueError(
            f"{rule_name(rule)} keeps different slots for parts of the shapes {shapes}, so it "
            f"cannot take split={split}"
        )
    return _UnequalParts(parts[0], parts)._with(_view=view)


@dataclass(frozen=True)
class _UnequalParts(Wrapper):
    """A slot with a shape of its own is one vector, which holds each part's values in turn."""

    parts: tuple[MatrixRule, ...]

    def slots(self) -> Mapping[str, float | Slot]:
        slots = dict(self.rule.slots())
        for name, slot in slots.items():
            if isinstance(slot, Slot):
                slots[name] = Slot(slot.first_value, (sum(map(math.prod, self._shapes(name))),))
        return slots

    def update(self, ops: Ops, k: Any, w: Value, g: Value, *slots: Value) -> list[Value]:
        inputs = zip(self._cut(w), self._cut(g), *map(self._cut, slots, self.slots()))
        results = [
            results_of(part, ops, self._scalars_of(k, place), own_w, own_g, own_slots)
            for place, (part, (own_w, own_g, *own_slots)) in enumerate(zip(self.parts, inputs))
        ]
        return list(map(self._joined, zip(*results), [None, *self.slots()]))

    def averaged_weight(self, ops: Ops, k: Any, w: Value, *slots: Value) -> Value | None:
        inputs = zip(self._cut(w), *map(self._cut, slots, self.slots()))
        averages: list[Any] = [
            part.averaged_weight(ops, self._scalars_of(k, place), *own)
            for place, (part, own) in enumerate(zip(self.parts, inputs))
        ]
        return None if averages[0] is None else self._joined(averages)

    def _scalars(self, t: Any, lr: Any, past: Mapping[str, Any]) -> dict[str, Any]:
        """A rule's scalars may depend on its shape, so each part has its own."""
        scalars = self.rule._scalars(t, lr, past)
        for place, part in enumerate(self.parts):
            scalars |= {f"{place} {name}": x for name, x in part._scalars(t, lr, past).items()}
        return scalars

    def _scalars_of(self, k: Any, place: int) -> SimpleNamespace:
        names = self.parts[place]._scalars(1, 1.0, {})
        return SimpleNamespace(**{name: getattr(k, f"{place} {name}") for name in names})

    def _has_own_shape(self, slot: str | None) -> bool:
        return slot is not None and isinstance(self.rule.slots()[slot], Slot)

    def _shapes(self, slot: Any) -> list[tuple[int, ...]]:
        """The shape that each part sees of a slot, or with None of the weight."""
        if self._has_own_shape(slot):
            return [tuple(part.slots()[slot].shape) for part in self.parts]  # type: ignore[union-attr]
        return [part.shape for part in self.parts]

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
