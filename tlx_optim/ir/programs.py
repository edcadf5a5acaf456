"""Put a clip, a rule and the care of small dtypes together into one program."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

from tlx_optim.ir.code import GRADIENT, HALF_DTYPES, WEIGHT, ancestors
from tlx_optim.ir.lowering import Program, lower
from tlx_optim.ir.rounding import Rounding
from tlx_optim.ir.shapes import ShapedTracer
from tlx_optim.ir.slots import RESIDUAL, SCALES, has_residual, slots_of, small_dtypes
from tlx_optim.ir.trace import Ops, Trace, Tracer, Value
from tlx_optim.ir.unequal_parts import in_unequal_parts
from tlx_optim.ir.update import EMA_UPDATE, WithEMA
from tlx_optim.layers.view import View
from tlx_optim.rule import (
    DecayRule,
    MatrixRule,
    NativeCall,
    Rule,
    hyperparameters,
    results_of,
    rule_name,
)
from tlx_optim.storage import FULL, Storage, WithStorage, offset_name

#: A clip's arithmetic: `transform(ops, gradient, global_norm)` returns the new gradient.
Transform = Callable[[Ops, Value, Value], Value]

_NO_TALLIES = frozenset(["lr", "step", "iterations", EMA_UPDATE])
NO_PAST: Mapping[str, Any] = MappingProxyType({})


class Framing(NamedTuple):
    """How a weight, its gradient and its slots are laid out for the code of a matrix rule."""

    view: View
    #: For each input: the shape that the rule sees, or None if that is the view of the weight.
    own_shapes: tuple[tuple[int, ...] | None, ...]

    @property
    def form(self) -> tuple[Any, ...]:
        """Equal where only the sizes differ."""
        view = self.view
        return view.is_transposed, view.is_transposed_matrix, len(view.shape), self.spans

    @property
    def spans(self) -> tuple[Any, ...]:
        """For each input, whether it runs along each axis; else the shape that it has instead."""
        return tuple(own and _spans(own, self.view.shape) for own in self.own_shapes)


def _spans(own: tuple[int, ...], whole: tuple[int, ...]) -> tuple[Any, ...]:
    fits = len(own) == len(whole) and all(a in (1, b) for a, b in zip(own, whole))
    return tuple(a == b for a, b in zip(own, whole)) if fits else ("shape", *own)


def framing_of(rule: Rule, dtype: str) -> Framing | None:
    view = rule._weight_view()
    return None if view is None else _framing(rule, view, dtype)


@lru_cache(maxsize=1024)
def _framing(rule: Rule, view: View, dtype: str) -> Framing:
    return Framing(view, (None, None, *(x.own_shape for x in slots_of(rule, dtype).values())))


@lru_cache(maxsize=4096)
def rule_for(
    rule: Rule, view: View | None, ema: float | None, storage: Storage, clip: Transform | None
) -> Rule:
    """What updates one weight of a group that has `rule`.

    The view is needed by a matrix rule, and for a stack. `clip` is the one that runs in the update.
    """
    if view is not None:
        view = view.stacked(rule._stacked)
        if isinstance(rule, MatrixRule):
            rule = _for_matrix(rule, view)
        # Element by element, a stack is like any other weight, and has the faster kernels.
        is_elementwise = rule._weight_view() is None
        if is_elementwise and view.members > 1 and (takes_norms(rule) or clips_by_norm(clip)):
            rule = rule._with(_view=view.as_stored())
    rule = rule if ema is None else WithEMA(rule, ema)
    return rule if storage == FULL else WithStorage(rule, storage)


def _for_matrix(shared: MatrixRule, view: View) -> Rule:
    if (forced := shared._forced_kind()) is not None:
        view = view._replace(is_matrix=forced and len(view.shape) > 1)
    elif view.is_matrix is None and shared.rule_for_others() is not None:
        view = view._replace(is_matrix=True)  # Muon gets here only if a group has settled it.
    rule = (None if view.is_matrix else shared.rule_for_others()) or shared
    if not isinstance(rule, Rule):
        raise TypeError(f"rule_for_others() must return a Rule or None, got {rule!r}")
    if not isinstance(rule, MatrixRule):
        return rule
    if isinstance(shared.split, int):
        return rule._with(_view=view.split(shared.split))
    return in_unequal_parts(rule, view, shared.split)


def step_scalars(rule: Rule, t: Any, lr: Any, past: Mapping[str, Any] = NO_PAST) -> dict[str, Any]:
    return rule._scalars(t, lr, past)


def update_program(
    rule: Rule,
    clip: Transform | None,
    dtype: str,
    *,
    simplify: bool,
    with_change: bool = False,
    by_bits: bool = False,
) -> Program:
    """The whole update of one weight. `with_change` puts what it adds in the gradient's place.

    A generator asks for no `simplify`, and rounds by bits. Its loops over small slots are bound by
    their arithmetic and not by memory, so those are simplified even so.
    """
    by_bits = (by_bits or not simplify) and isinstance(rule, WithStorage)
    trace = _update_trace(rule, clip, dtype, with_change, by_bits)
    return lower(trace, simplify=simplify or by_bits)


def form_of(rule: Rule, clip: Transform | None, dtype: str) -> tuple[Any, ...]:
    """Equal for rules that differ in their numbers alone, so that one kernel serves them all."""
    inner, framing = rule._inner(), framing_of(rule, dtype)
    switches = [not x if type(x) is float else x for x in hyperparameters(inner).values()]
    layout = framing and framing.form
    return (
        type(inner),
        *switches,
        *rule.slots(),
        *small_dtypes(rule).values(),
        layout,
        _update_trace(rule, clip, dtype, False, False).form,
    )


@lru_cache(maxsize=256)
def only_adds_to_weight(rule: Rule, dtype: str) -> bool:
    """Whether the change of a weight, and its slots, are the same whatever its value."""
    code = update_program(rule, None, dtype, simplify=True).code
    outputs = dict(code.outputs)
    index, others = outputs.pop(WEIGHT), list(outputs.values())
    while (node := code.nodes[index]).op in ("add", "sub"):
        index, others = node.args[0], [*others, node.args[1]]
    is_weight = node.op == "input" and node.position == WEIGHT
    return is_weight and index not in ancestors(code.nodes, others)


def takes_norms(rule: Rule) -> bool:
    return bool(update_program(rule, None, "float32", simplify=True).code.norms)


def clips_by_norm(clip: Transform | None) -> bool:
    """Whether a clip takes the norm of each gradient."""
    return clip is not None and bool(clip_program(clip).code.norms)


def has_average(rule: Rule) -> bool:
    return average_program(rule, "float32") is not None


@lru_cache(maxsize=256)
def average_program(rule: Rule, dtype: str) -> Program | None:
    """What replaces the weight in `Optimizer.averaged()`, if anything does."""
    tracer, k, w, _, slots = _symbols(rule, None, dtype)
    average = rule.averaged_weight(Ops(tracer), k, _exact(tracer, rule, w, dtype), *slots)
    return None if average is None else lower(tracer.finish({WEIGHT: average}), simplify=True)


@lru_cache(maxsize=1024)
def _update_trace(
    rule: Rule, clip: Transform | None, dtype: str, with_change: bool, by_bits: bool
) -> Trace:
    tracer, k, w, g, slots = _symbols(rule, clip, dtype)
    old = _exact(tracer, rule, w, dtype)
    new, *new_slots = results_of(rule, Ops(tracer), k, old, g, slots)
    results = dict(enumerate(new_slots, 2))
    if isinstance(rule, WithStorage):
        rounding = Rounding(tracer, tracer.input(GRADIENT), by_bits=by_bits)
        for position, stored, scales in _small_inputs(rule, dtype):
            x, offset = results[position], getattr(k, offset_name(position))
            if scales is None:
                results[position] = rounding.rounded(x, stored, offset)
            else:
                pair = tracer.apply(f"encode_{stored}", x, offset)
                results[position] = tracer.apply("codes", pair)
                results[scales] = tracer.apply("scales", pair)
        if dtype in HALF_DTYPES and not has_residual(rule, dtype):
            new = rounding.rounded(new, dtype, getattr(k, offset_name(WEIGHT)))
    change = {GRADIENT: new - old} if with_change else {}
    if has_residual(rule, dtype):
        exact, new = new, tracer.apply("round", new)
        results[2 + len(slots)] = exact - new
    return tracer.finish({WEIGHT: new, **change, **results})


def _small_inputs(rule: Rule, dtype: str) -> list[tuple[int, str, int | None]]:
    """The position and the dtype of each small slot, and the position of any scales."""
    small = small_dtypes(rule)
    positions = {name: at for at, name in enumerate(slots_of(rule, dtype) if small else (), 2)}
    return [(positions[name], x, positions.get(name + SCALES)) for name, x in small.items()]


def _exact(tracer: Tracer, rule: Rule, w: Value, dtype: str) -> Value:
    """The float32 value that a half-precision weight stands for."""
    if not has_residual(rule, dtype):
        return w
    if RESIDUAL in rule.slots():
        raise ValueError(
            f"{rule_name(rule)} has a slot {RESIDUAL!r}, which a {dtype} weight needs for its own "
            "rounding error. Give that slot another name."
        )
    # A residual that does not round back to the weight is from before someone overwrote it.
    exact = w + tracer.input(2 + len(rule.slots()))
    return Ops(tracer).where(tracer.apply("round", exact) == w, exact, w)


def preparation_program(
    rule: Rule, call: NativeCall, clip: Transform | None, *, decay: bool
) -> Program:
    """What must happen before a native kernel is called."""
    tracer, k, w, g, slots = _symbols(rule, clip, "float32")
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


@lru_cache(maxsize=256)
def stack_clip_program(clip: Transform, view: View) -> tuple[Program, Framing]:
    """A clip of each member of a stack. The clipped gradient replaces the first input."""
    tracer = ShapedTracer("float32", view.shape)
    tracer.input(WEIGHT)
    clipped = clip(Ops(tracer), tracer.input(GRADIENT), Value(tracer, ("global_norm",)))
    return lower(tracer.finish({WEIGHT: clipped}), simplify=True), Framing(view, (None, None))


def _symbols(
    rule: Rule, clip: Transform | None, dtype: str
) -> tuple[Tracer, SimpleNamespace, Value, Value, list[Value]]:
    view, step = rule._weight_view(), step_scalars(rule, 1, 1.0)
    if rule.tallies():
        _check_tallies(rule, step)
    if view is None:
        tracer = Tracer(dtype)
        w, g, *slots = [Value(tracer, ("input", place)) for place in range(2 + len(rule.slots()))]
    else:
        tracer = ShapedTracer(dtype, view.shape)
        stored_slots = slots_of(rule, "float32")
        shapes = [None, None, *(stored_slots[name].own_shape for name in rule.slots())]
        w, g, *slots = [tracer.input(*each) for each in enumerate(shapes)]
    for position, stored, scales in _small_inputs(rule, dtype):
        if scales is not None:
            codes = slots[position - 2]
            slots[position - 2] = tracer.apply(f"decode_{stored}", codes, tracer.input(scales))
    k = SimpleNamespace(**{name: Value(tracer, ("scalar", name)) for name in step})
    if clip is not None:
        g = clip(Ops(tracer, sees_parts=False), g, Value(tracer, ("global_norm",)))
    return tracer, k, w, rule._descended(g), slots


def _check_tallies(rule: Rule, step: Mapping[str, Any]) -> None:
    if missing := [name for name in rule.tallies() if name not in step]:
        raise ValueError(f"{rule_name(rule)}'s scalars() must return the new value of {missing}")
    if taken := _NO_TALLIES.intersection(rule._inner().tallies()):
        raise ValueError(f"{rule_name(rule)} cannot have a tally {min(taken)!r}: the name is taken")
