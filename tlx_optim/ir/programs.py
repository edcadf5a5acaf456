"""Trace a clip and an `Update` together, and turn them into the programs that kernels run."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from tlx_optim.common.aliases import Shape
from tlx_optim.common.traced_settings import TracedSetting
from tlx_optim.ir.code import GRADIENT, HALF_DTYPES, WEIGHT, Code, ancestors
from tlx_optim.ir.lowering import Program, lower
from tlx_optim.ir.passes import measured_tensors, measuring
from tlx_optim.ir.rounding import Rounding
from tlx_optim.ir.rule import (
    DecayRule,
    MatrixRule,
    NativeCall,
    Rule,
    hyperparameters,
    is_built_in,
    spans_weights,
)
from tlx_optim.ir.shapes import ShapedTracer
from tlx_optim.ir.slots import RESIDUAL, SCALES, has_residual, slots_of, small_dtypes
from tlx_optim.ir.templates import TraceTemplate, template_of
from tlx_optim.ir.trace import Ops, StepScalars, Trace, Tracer, Value
from tlx_optim.ir.unequal_parts import UnequalParts
from tlx_optim.ir.update import FULL, Storage, Update, noise_name
from tlx_optim.layers.view import View

#: A clip's arithmetic: `transform(ops, gradient, joint_norm)` returns the new gradient.
Transform = Callable[[Ops, Value, Value], Value]
#: The name under which a step gives its programs the norm of all gradients together.
JOINT_NORM = "joint norm"
_MOST_TEMPLATES = 64


class Batching(NamedTuple):
    """How weights, gradients and slots are arranged into the batch that a matrix rule reads."""

    view: View
    #: For each input: the shape that the rule sees, or None if that is the view of the weight.
    own_shapes: tuple[Shape | None, ...]

    @property
    def form(self) -> Hashable:
        """Equal for two batchings that differ in their sizes alone."""
        view = self.view
        return view.is_transposed, view.is_transposed_matrix, len(view.shape), self.spans

    @property
    def spans(self) -> tuple[tuple[object, ...], ...]:
        """For each input with a shape of its own, whether it runs along each axis of the weight.

        An input that does not broadcast to the weight has ("shape", *sizes) instead.
        """
        return tuple(_spans(own, self.view.shape) if own else () for own in self.own_shapes)


def _spans(own: Shape, whole: Shape) -> tuple[object, ...]:
    fits = len(own) == len(whole) and all(a in (1, b) for a, b in zip(own, whole))
    return tuple(a == b for a, b in zip(own, whole)) if fits else ("shape", *own)


def batching_of(update: Update, dtype: str) -> Batching | None:
    return None if update.view is None else _batching(update, update.view, dtype)


@lru_cache(maxsize=1024)
def _batching(update: Update, view: View, dtype: str) -> Batching:
    return Batching(view, (None, None, *(x.own_shape for x in slots_of(update, dtype).values())))


@lru_cache(maxsize=4096)
def update_for(
    rule: Rule, view: View | None, ema: float | None, storage: Storage, clip: Transform | None
) -> Update:
    """Returns the update of one weight in a group that has `rule`.

    A matrix rule and a stack need the weight's `view`. `clip` is the one that runs in the kernel.
    """
    if view is not None and isinstance(rule, MatrixRule):
        view, chosen = _rule_for_matrix(rule, view)
        if isinstance(chosen, MatrixRule):
            return _split_update(chosen, view, rule.split, ema, storage)
        rule = chosen
    # Element by element, a stack is like any other weight, and has the faster kernels.
    if view and view.members > 1 and (takes_norms(Update(rule)) or clips_by_norm(clip)):
        return Update(rule, view.as_stored(), ema, storage)
    return Update(rule, None, ema, storage)


def _rule_for_matrix(rule: MatrixRule, view: View) -> tuple[View, Rule]:
    """Settles whether the weight is a hidden matrix, and returns the rule that then serves it."""
    forced, for_others = rule._forced_kind(), rule.rule_for_others()
    if not isinstance(for_others, Rule | None):
        raise TypeError(f"rule_for_others() must return a Rule or None, got {for_others!r}")
    if spans_weights(rule) or (for_others and spans_weights(for_others)):
        raise TypeError("a MatrixRule and its rule_for_others() cannot take sums over all weights")
    if forced is not None:
        view = view._replace(is_matrix=forced and len(view.shape) > 1)
    elif view.is_matrix is None and for_others is not None:
        # It counts as a matrix. Muon has already refused any weight for which that is unclear.
        view = view._replace(is_matrix=True)
    return view, rule if view.is_matrix or for_others is None else for_others


def _split_update(
    rule: MatrixRule, view: View, split: int | tuple[int, ...], ema: float | None, storage: Storage
) -> Update:
    if isinstance(split, tuple) and len(set(split)) > 1 and view.cuts == 1:
        parts = UnequalParts.of(rule, view.shape, split)
        return Update(parts.rules[0], view, ema, storage, parts)
    view = view.split(len(split) if isinstance(split, tuple) else split)
    return Update(rule._for_shape(view.shape), view, ema, storage)


def update_program(
    update: Update,
    clip: Transform | None,
    dtype: str,
    *,
    simplify: bool,
    with_change: bool = False,
    by_bits: bool = False,
) -> Program:
    """Returns the whole update of one weight.

    Args:
        update: What happens to the weight.
        clip: What happens to its gradient first.
        dtype: The weight's.
        simplify: Whether to leave out the terms that a hyperparameter of 0 or 1 switches off. A
            kernel generator passes False, so that one kernel serves all hyperparameters. Its loops
            over small slots are bound by arithmetic, so those are simplified even so.
        with_change: Whether the program also outputs the weight's change, in the gradient's place.
        by_bits: Whether to round to bfloat16 by bit operations. A generator always does.
    """
    by_bits = _rounds_by_bits(update, simplify, by_bits)
    trace = _update_trace(update, clip, dtype, with_change, by_bits)
    return lower(trace, simplify=simplify or by_bits)


def programs_like(
    update: Update, clip: Transform | None, dtype: str, *, simplify: bool, by_bits: bool = False
) -> tuple[Program, Callable[[Update], tuple[float, ...]]]:
    """Returns `update_program`, and what gives its constants for any update of the same form."""
    program = update_program(update, clip, dtype, simplify=simplify, by_bits=by_bits)
    inputs = clip, dtype, False, _rounds_by_bits(update, simplify, by_bits)
    if not _has_templates(update):
        return program, lambda other: _remembered_trace(other, *inputs).constants
    constants = _matched(update, *inputs)[0].constants
    return program, lambda other: constants(other.rule)


def _rounds_by_bits(update: Update, simplify: bool, by_bits: bool) -> bool:
    return (by_bits or not simplify) and update.storage != FULL


@lru_cache(maxsize=256)
def sums_program(update: Update, clip: Transform | None, dtype: str) -> Program | None:
    """Returns the program that measures one weight's share of the rule's sums, if it has any.

    The sum of x is the 1-norm of x + |x| less the 1-norm of x, so the code has two norms for each
    sum. Every kernel can take norms over all weights already, across ranks too.
    """
    if not (update.spans_weights and update.sum_names):
        return None
    tracer, k, w, g, slots = _symbols(
        Update(update.rule, None, update.ema, update.storage), clip, dtype
    )
    ops, w = Ops(tracer), _exact(tracer, update, w, dtype)
    terms = update.rule.sums(ops, k, w, g, *update.rule_slots(slots)).values()
    parts = [part for term in terms for part in (term + abs(term), term)]
    # No input has these positions. They only hold the terms until `measuring` takes their norms.
    outputs = dict(enumerate(parts, 2 + len(slots_of(update, dtype))))
    mistake = TypeError(
        f"{update.name}'s sums() must work element by element, with no ops.norm. Return tensors "
        "shaped like the weight, such as g * g. The optimizer sums them."
    )
    try:
        program = lower(tracer.finish(outputs), simplify=True)
    except TypeError:
        raise mistake from None
    if program.code.norms:
        raise mistake
    return program._replace(code=measuring(program.code, tuple(outputs)))


def summed_tensors(code: Code) -> list[Code]:
    """Returns, for each sum of a `sums_program`, code that outputs its terms as the gradient."""
    return measured_tensors(code)[1::2]


def form_of(update: Update, clip: Transform | None, dtype: str) -> Any:
    """Equal for updates that differ in their numbers alone, so that one kernel serves them all."""
    if _has_templates(update):
        return _matched(update, clip, dtype, False, False)[0]
    switches = [not x if type(x) is float else x for x in hyperparameters(update.rule).values()]
    batching = batching_of(update, dtype)
    sums = sums_program(update, clip, dtype) if update.spans_weights else None
    return (
        type(update.rule),
        *switches,
        *update.slots,
        *small_dtypes(update).values(),
        batching and batching.form,
        _update_trace(update, clip, dtype, False, False).form,
        sums and sums.code,
    )


@lru_cache(maxsize=256)
def only_adds_to_weight(update: Update, dtype: str) -> bool:
    """Whether the change of a weight, and its new slots, are the same whatever its value."""
    code = update_program(update, None, dtype, simplify=True).code
    outputs = dict(code.outputs)
    index, others = outputs.pop(WEIGHT), list(outputs.values())
    while code.nodes[index].op in ("add", "sub"):
        index, added = code.nodes[index].args
        others.append(added)
    is_weight = (code.nodes[index].op, code.nodes[index].position) == ("input", WEIGHT)
    return is_weight and not update.spans_weights and index not in ancestors(code.nodes, others)


def takes_norms(update: Update) -> bool:
    return bool(update_program(update, None, "float32", simplify=True).code.norms)


def clips_by_norm(clip: Transform | None) -> bool:
    """Whether a clip takes the norm of each gradient."""
    return clip is not None and bool(clip_program(clip).code.norms)


def has_average(update: Update) -> bool:
    return average_program(update, "float32") is not None


@lru_cache(maxsize=256)
def average_program(update: Update, dtype: str) -> Program | None:
    """Returns the program that overwrites a weight with its average, if it has one."""
    tracer, k, w, _, slots = _symbols(update, None, dtype)
    average = update.average(Ops(tracer), k, _exact(tracer, update, w, dtype), slots)
    return None if average is None else lower(tracer.finish({WEIGHT: average}), simplify=True)


def _update_trace(
    update: Update, clip: Transform | None, dtype: str, with_change: bool, by_bits: bool
) -> Trace:
    if not _has_templates(update):
        return _remembered_trace(update, clip, dtype, with_change, by_bits)
    template, constants = _matched(update, clip, dtype, with_change, by_bits)
    return Trace(template.form, constants)


def _has_templates(update: Update) -> bool:
    """Whether one trace serves many values of the hyperparameters.

    A user's rule may do anything with its floats, so it is traced again for each value. So are
    matrix rules, rules with sums and 8-bit slots, whose plans read more of a rule than this trace,
    and a rule whose settings are symbols already.
    """
    is_plain = update.view is None and not update.spans_weights
    is_plain = is_plain and TracedSetting not in map(type, vars(update.rule).values())
    return is_plain and update.storage.slot_dtype != "int8" and is_built_in(update.rule)


def _matched(
    update: Update, clip: Transform | None, dtype: str, with_change: bool, by_bits: bool
) -> tuple[TraceTemplate, tuple[float, ...]]:
    """Returns the template that suits the update, and the update's constants."""
    rule, inputs = update.rule, (clip, dtype, with_change, by_bits)
    known = _templates(type(rule), update.ema, update.storage, inputs)  # type: ignore[arg-type]
    for template in known:
        constants = template.constants(rule)
        if constants is not None:
            return template, constants
    template = template_of(rule, lambda symbolic: _trace(update, *inputs, symbolic))
    known.insert(0, template)
    del known[_MOST_TEMPLATES:]
    return template, template.constants(rule)


@lru_cache(maxsize=256)
def _templates(*key: object) -> list[TraceTemplate]:
    """The list of those made so far, the latest first."""
    return []


def _trace(
    update: Update,
    clip: Transform | None,
    dtype: str,
    with_change: bool,
    by_bits: bool,
    symbolic: Rule | None = None,
) -> Trace:
    tracer, k, w, g, slots = _symbols(update, clip, dtype)
    old = _exact(tracer, update, w, dtype)
    applied = update if symbolic is None else replace(update, rule=symbolic)
    new, *new_slots = applied.apply(Ops(tracer), k, old, g, slots)
    results = dict(enumerate(new_slots, 2))
    if update.storage != FULL:
        rounding = Rounding(tracer, tracer.input(GRADIENT), by_bits=by_bits)
        for position, stored, scales in _small_inputs(update, dtype):
            x, offset = results[position], getattr(k, noise_name(position))
            if scales is None:
                results[position] = rounding.rounded(x, stored, offset)
            else:
                pair = tracer.apply(f"encode_{stored}", x, offset)
                results[position] = tracer.apply("codes", pair)
                results[scales] = tracer.apply("scales", pair)
        if dtype in HALF_DTYPES and not has_residual(update, dtype):
            new = rounding.rounded(new, dtype, getattr(k, noise_name(WEIGHT)))
    change = {GRADIENT: new - old} if with_change else {}
    if has_residual(update, dtype):
        exact, new = new, tracer.apply("round", new)
        results[2 + len(slots)] = exact - new
    return tracer.finish({WEIGHT: new, **change, **results})


_remembered_trace = lru_cache(maxsize=1024)(_trace)


def _small_inputs(update: Update, dtype: str) -> list[tuple[int, str, int | None]]:
    """Returns the position and the dtype of each small slot, and the position of any scales."""
    small = small_dtypes(update)
    if not small:
        return []
    positions = {name: position for position, name in enumerate(slots_of(update, dtype), 2)}
    return [(positions[name], x, positions.get(name + SCALES)) for name, x in small.items()]


def _exact(tracer: Tracer, update: Update, w: Value, dtype: str) -> Value:
    """Returns the float32 value that a half-precision weight and its residual stand for."""
    if not has_residual(update, dtype):
        return w
    if RESIDUAL in update.slots:
        raise ValueError(
            f"{update.name} has a slot {RESIDUAL!r}, which a {dtype} weight needs for its own "
            "rounding error. Give that slot another name."
        )
    # Ignore the residual if other code has overwritten the weight since the last step.
    exact = w + tracer.input(2 + len(update.slots))
    return Ops(tracer).where(tracer.apply("round", exact) == w, exact, w)


def preparation_program(
    rule: Rule, call: NativeCall, clip: Transform | None, *, decay: bool
) -> Program:
    """Returns what must happen before a framework's own kernel is called."""
    tracer, k, w, g, slots = _symbols(Update(rule), clip, "float32")
    if decay and isinstance(rule, DecayRule):
        w, g = rule.decay(k, w, g)
    if call.prepare is not None:
        g, *slots = call.prepare(Ops(tracer), k, g, *slots)
    return lower(tracer.finish(dict(enumerate([w, g, *slots]))), simplify=True)


@lru_cache(maxsize=64)
def clip_program(clip: Transform) -> Program:
    tracer = Tracer()
    clipped = _clipped(tracer, clip, tracer.input(GRADIENT))
    return lower(tracer.finish({GRADIENT: clipped}), simplify=True)


@lru_cache(maxsize=256)
def stack_clip_program(clip: Transform, view: View) -> tuple[Program, Batching]:
    """A clip of each member of a stack. The clipped gradient replaces the first input."""
    tracer = ShapedTracer("float32", view.shape)
    tracer.input(WEIGHT)
    clipped = clip(Ops(tracer), tracer.input(GRADIENT), tracer.device_scalar(JOINT_NORM))
    return lower(tracer.finish({WEIGHT: clipped}), simplify=True), Batching(view, (None, None))


def _clipped(tracer: Tracer, clip: Transform, g: Value) -> Value:
    return clip(Ops(tracer, sees_parts=False), g, tracer.device_scalar(JOINT_NORM))


def _symbols(
    update: Update, clip: Transform | None, dtype: str
) -> tuple[Tracer, StepScalars, Value, Value, list[Value]]:
    """Returns a new tracer, with the scalars, the weight, the clipped gradient and the slots."""
    if update.number_names or update.spans_weights:
        update.check_names()
    if update.view is None:
        tracer = Tracer(dtype)
        w, g, *slots = map(tracer.input, range(2 + len(update.slots)))
    else:
        tracer = ShapedTracer(dtype, update.view.shape)
        stored_slots = slots_of(update, "float32")
        shapes = [None, None, *(stored_slots[name].own_shape for name in update.slots)]
        w, g, *slots = [tracer.input(position, shape) for position, shape in enumerate(shapes)]
    for position, stored, scales in _small_inputs(update, dtype):
        if scales is not None:
            codes = slots[position - 2]
            slots[position - 2] = tracer.apply(f"decode_{stored}", codes, tracer.input(scales))
    k = tracer.scalars(update.scalars(1, 1.0))
    if clip is not None:
        g = _clipped(tracer, clip, g)
    return tracer, k, w, update.rule._descended(g), slots
