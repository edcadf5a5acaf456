"""Put a clip, a rule and the care of half precision together into one program."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from tlx_optim.kernels.code import GRADIENT, HALF_DTYPES, WEIGHT, Program
from tlx_optim.kernels.trace import Ops, Tracer, Value
from tlx_optim.rule import DecayRule, NativeCall, Rule, rule_name

#: A clip's arithmetic: `transform(ops, gradient, global_norm)` returns the new gradient.
Transform = Callable[[Ops, Value, Value], Value]

#: The slot of a half-precision weight that holds what rounding took from its float32 value.
RESIDUAL = "residual"


def slot_defaults(rule: Rule, dtype: str) -> dict[str, float]:
    """The slots of a weight of `dtype`, in the order that programs take them."""
    return dict(rule.slots()) | ({RESIDUAL: 0.0} if dtype in HALF_DTYPES else {})


def step_scalars(rule: Rule, t: Any, lr: Any) -> dict[str, Any]:
    return {"lr": lr, **rule.scalars(t, lr)}


@lru_cache(maxsize=256)
def update_program(rule: Rule, clip: Transform | None, dtype: str, *, simplify: bool) -> Program:
    """The whole update of one weight."""
    tracer = Tracer(simplify=simplify)
    k, w, g, slots = _symbols(tracer, rule, clip)
    half = dtype in HALF_DTYPES
    if half:
        # A residual that does not round back to the weight is from before someone overwrote it.
        exact = w + tracer.input(2 + len(slots))
        w = Ops(tracer).where(tracer.apply("round", exact) == w, exact, w)
    results = rule.update(Ops(tracer), k, w, g, *slots)
    w, *new_slots = results if isinstance(results, tuple | list) else (results,)
    if len(new_slots) != len(slots):
        raise ValueError(
            f"{rule_name(rule)}'s update() must return the weight and its {len(slots)} slots, "
            f"but returned {1 + len(new_slots)} values"
        )
    if half:
        rounded = tracer.apply("round", w)
        w, new_slots = rounded, [*new_slots, w - rounded]
    return tracer.finish({WEIGHT: w, **dict(enumerate(new_slots, 2))})


def preparation_program(
    rule: Rule, call: NativeCall, clip: Transform | None, *, decay: bool
) -> Program:
    """What must happen before a native kernel is called."""
    tracer = Tracer(simplify=True)
    k, w, g, slots = _symbols(tracer, rule, clip)
    if decay and isinstance(rule, DecayRule):
        w, g = rule.decay(k, w, g)
    if call.prepare is not None:
        g, *slots = call.prepare(Ops(tracer), k, g, *slots)
    return tracer.finish(dict(enumerate([w, g, *slots])))


@lru_cache(maxsize=64)
def clip_program(clip: Transform) -> Program:
    tracer = Tracer(simplify=True)
    clipped = clip(Ops(tracer), tracer.input(GRADIENT), tracer.global_norm())
    return tracer.finish({GRADIENT: clipped})


def _symbols(
    tracer: Tracer, rule: Rule, clip: Transform | None
) -> tuple[SimpleNamespace, Value, Value, list[Value]]:
    k = SimpleNamespace(**{name: tracer.scalar(name) for name in step_scalars(rule, 1, 1.0)})
    w, g, *slots = (tracer.input(position) for position in range(2 + len(rule.slots())))
    if clip is not None:
        g = clip(Ops(tracer), g, tracer.global_norm())
    return k, w, g, slots
