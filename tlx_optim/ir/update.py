"""An exponential moving average of the weights, as a rule around any other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tlx_optim.common.scalars import maximum, one_minus_power, where
from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import Slot, Wrapper, lerp, results_of, rule_name

#: The slot, and the tally that tells after which of the optimizer's updates it was last written.
EMA, EMA_UPDATE = "ema", "ema_update"


@dataclass(frozen=True)
class WithEMA(Wrapper):
    """A weight with no gradient is not touched. Its average catches up when it is next read."""

    decay: float

    def __post_init__(self) -> None:
        if EMA in self.rule.slots():
            raise ValueError(
                f"{rule_name(self.rule)} has a slot {EMA!r}, which ema= needs for the average of "
                "the weights. Give that slot another name."
            )

    def slots(self) -> Mapping[str, float | Slot]:
        return {**self.rule.slots(), EMA: 0.0}

    def slots_of_weights(self) -> tuple[str, ...]:
        return *self.rule.slots_of_weights(), EMA

    def tallies(self) -> tuple[str, ...]:
        return *self.rule.tallies(), EMA_UPDATE

    def update(self, ops: Ops, k: Any, w: Value, g: Value, *slots: Value) -> tuple[Value, ...]:
        new, *own = results_of(self.rule, ops, k, w, g, slots[:-1])
        return new, *own, lerp(self.averaged_weight(ops, k, w, *slots), new, 1 - self.decay)

    def averaged_weight(self, ops: Ops, k: Any, w: Value, *slots: Value) -> Value:
        return lerp(slots[-1], w, k.ema_catch_up)

    def _scalars(self, t: Any, lr: Any, past: Mapping[str, Any]) -> dict[str, Any]:
        now, last = past.get("iterations", 0), past.get(EMA_UPDATE, 0)
        # At first the slot holds 0, and goes all the way to the weight.
        catch_up = where(last > 0, one_minus_power(self.decay, maximum(now - last, 0)), 1.0)
        return self.rule._scalars(t, lr, past) | {"ema_catch_up": catch_up, EMA_UPDATE: now + 1}
