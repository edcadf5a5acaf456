"""Put a clip, a rule and the care of half precision together into one program."""

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from tlx_optim.ir.code import GRADIENT, HALF_DTYPES, WEIGHT, compute_dtype
from tlx_optim.ir.lowering import Program, lower
from tlx_optim.ir.trace import Ops, Trace, Tracer, Value
from tlx_optim.rule import DecayRule, NativeCall, Rule, hyperparameters, rule_name

#: A clip's arithmetic: `transform(ops, gradient, global_norm)` returns the new gradient.
Transform = Callable[[Ops, Value, Value], Value]

#: The slot of a half-precision weight that holds what rounding took from its float32 value.
RESIDUAL = "residual"


class Slot(NamedTuple):
    """A tensor that is kept for a weight. Whatever makes, checks or reads one asks `slots_of`."""

    first_value: float
    shape: tuple[int, ...]
    dtype: str


def slots_of(rule: Rule, dtype: str, shape: tuple[int, ...] = ()) -> dict[str, Slot]:
    """The slots of a weight, in the order that programs take them."""
    first_values = dict(rule.slots()) | ({RESIDUAL: 0.0} if dtype in HALF_DTYPES else {})
    return {name: Slot(value, shape, compute_dtype(dtype)) for name, value in first_values.items()}


def step_scalars(rule: Rule, t: Any, lr: Any) -> dict[str, Any]:
    return {"lr": lr, **rule.scalars(t, lr)}


def update_program(rule: Rule, clip: Transform | None, dtype: str, *, simplify: bool) -> Program:
    """The whole update of one weight."""
    return lower(_update_trace(rule, clip, dtype), simplify=simplify)


def form_of(rule: Rule, clip: Transform | None, dtype: str) -> tuple[Any, ...]:
    """Equal for rules that differ in their numbers alone, so that one kernel serves them all."""
    switches = [not x if type(x) is float else x for x in hyperparameters(rule).values()]
    return type(rule), *switches, *rule.slots(), _update_trace(rule, clip, dtype).form


def takes_norms(rule: Rule) -> bool:
    return bool(update_program(rule, None, "float32", simplify=True).code.norms)


@lru_cache(maxsize=256)
def _update_trace(rule: Rule, clip: Transform | None, dtype: str) -> Trace:
    tracer = Tracer()
    k, w, g, slots = _symbols(tracer, rule, clip)
    half = dtype in HALF_DTYPES
    if half and RESIDUAL in rule.slots():
        raise ValueError(
            f"{rule_name(rule)} has a slot {RESIDUAL!r}, which a {dtype} weight needs for its own "
            "rounding error. Give that slot another name."
        )
    if half:
        # A residual that does not round back to the weight is from before someone overwrote it.
        exact = w + Value(tracer, ("input", 2 + len(slots)))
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
    tracer = Tracer()
    k, w, g, slots = _symbols(tracer, rule, clip)
    if decay and isinstance(rule, DecayRule):
        w, g = rule.decay(k, w, g)
    if call.prepare is not None:
        g, *slots = call.prepare(Ops(tracer), k, g, *slots)
    return lower(tracer.finish(dict(enumerate([w, g, *slots]))), simplify=True)


@lru_cache(maxsize=64)
def clip_program(clip: Transform) -> Program:
    tracer = Tracer()
    clipped = clip(Ops(tracer), Value(tracer, ("input", GRADIENT)), Value(tracer, ("global_norm",)))
    return lower(tracer.finish({GRADIENT: clipped}), simplify=True)


def _symbols(
    tracer: Tracer, rule: Rule, clip: Transform | None
) -> tuple[SimpleNamespace, Value, Value, list[Value]]:
    k = SimpleNamespace(**{x: Value(tracer, ("scalar", x)) for x in step_scalars(rule, 1, 1.0)})
    w, g, *slots = [Value(tracer, ("input", place)) for place in range(2 + len(rule.slots()))]
    if clip is not None:
        g = clip(Ops(tracer), g, Value(tracer, ("global_norm",)))
    return k, w, rule._descended(g), slots
