"""Refuse steps that would be wrong or lose state, and warn once of those that are seldom meant."""

from collections.abc import Iterable, Sequence

from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import models_of
from tlx_optim.ir.rule import rule_name
from tlx_optim.ir.slots import small_dtypes
from tlx_optim.ir.update import Update
from tlx_optim.kernels.base import Broken
from tlx_optim.lr.base import LRScheduler
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.record import Record, share_a_shape
from tlx_optim.state.restore_weights import BY_ORDER
from tlx_optim.state.store import Store, while_averaged
from tlx_optim.step.pairs import Pairs
from tlx_optim.step.plan import Bucket

#: The steps in a row that may change nothing, with no warning.
_PATIENCE = 100


def require_ready(store: Store) -> None:
    """Raises if the optimizer cannot take any step now."""
    if store.correction:
        store.settle()
    if store.damage:
        raise RuntimeError(store.damage)
    if store.handed_over:
        store.require_eager("a step")
    if store.is_paused:
        raise RuntimeError(while_averaged("a step"))
    if store.stopped_rates:
        require_rates(store)


def require_rates(store: Store) -> None:
    """Raises if a loaded run's rate would stay for ever where its schedule stopped."""
    groups, overrides = store.stopped_groups(), store.settings.overrides
    if not groups:
        store.stopped_rates = {}
        return
    remedy = (
        "Set opt.lr after the load, and before any to_native: to a schedule that has "
        "last_epoch=opt.iterations - 1, or to a number if the rate is to stay constant. In a "
        'torch optimizer, attach the scheduler or set each group\'s "lr"'
    )
    if all("lr" in overrides[index] for index in groups):
        remedy = (
            f"The groups {groups} have rates of their own. In opt.param_groups, set each one's "
            '"lr", or delete that key and set "lr_scale" to make it follow opt.lr'
        )
    if store.handed_over:
        remedy = (
            "Load again, into a transformation that has a schedule: one of optax, or one of "
            "tlx_optim.lr whose last_epoch is the saved step less 1"
        )
    raise RuntimeError(
        "in the saved run a torch scheduler or a function set the learning rate. It is code, "
        f"so it was not saved, and the rate would stay where it is for ever. {remedy}. If the "
        "scheduler also cycled the momentum, as OneCycleLR does, go on setting that each step."
    )


def check_new_pairs(backend: Backend, store: Store, pairs: Pairs) -> None:
    """Checks a list of pairs that no earlier step has had."""
    if pairs.frozen and not pairs.active:
        message = "every weight that has a gradient is frozen, so nothing is updated"
        if all(pairs.listed[place].index >= len(store.records) for place in pairs.frozen):
            raise ValueError(
                f"{message}. Pass the weights themselves: .data and .detach() give frozen "
                "tensors. For weights that are meant to be frozen, pass None as the gradient."
            )
        store.warn_once("frozen", message)
    new = [record for record in pairs.listed if record.index >= len(store.records)]
    if store.closed or not new:
        return
    longer = max(new, store.waiting, key=len)
    if len(store.waiting) not in (0, len(new)) and share_a_shape(longer):
        reason = f"it has {len(store.waiting)} weights where this step lists {len(new)}"
        raise ValueError(BY_ORDER.format(reason))
    listed = set(pairs.listed)
    absent = [x for x in store.records.values() if x.slots and x not in listed]
    if store.copied and {x.shape for x in absent} & {x.shape for x in new}:
        raise ValueError(
            f"this copy of an optimizer holds no state for {len(new)} of these weights, which "
            "would start afresh. Copy or pickle the whole model in the same call, or load the "
            "state_dict() into a new optimizer. If they are new, call add_param_group() first."
        )
    if absent and backend.has_addresses:
        extent = backend.extent
        taken = {extent(x.weight) for x in absent} - {None}
        if any(extent(x.weight) in taken for x in new if 0 not in x.shape):
            raise ValueError(
                "a new weight has the memory of one that this optimizer has state for, and "
                "would start afresh. Pass the same objects on every step, not new views of "
                "them. If it is meant to start afresh, call add_param_group() with it first."
            )


def warn_of_broken_paths(store: Store, buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        for reason in bucket.passed_over.values():
            if isinstance(reason, Broken):
                message = f'{reason}. The step takes the slower path kernel="{bucket.path}".'
                store.warn_once("broken path", message)


def warn_of_unused_slot_dtype(store: Store) -> None:
    storage, groups = store.options.storage, store.settings.groups
    if storage.slot_dtype == "float32" or "slot_dtype" in store.warned:
        return
    if not any(small_dtypes(Update(group.rule, storage=storage)) for group in groups):
        store.warn_once(
            "slot_dtype",
            f"slot_dtype={storage.slot_dtype!r} saves nothing: with these settings, "
            f"{rule_name(groups[0].rule)} has no slot that could be rounded",
        )


def warn_of_idle_steps(store: Store, rates: Sequence[float], pairs: Pairs) -> None:
    unstepped = 0 in rates and any(
        not rate and isinstance(source, LRScheduler) and source.last_epoch == source._first_step
        for rate, source in zip(rates, store.settings.lr_sources())
    )
    store.idle_steps = store.idle_steps + 1 if unstepped or not pairs.active else 0
    if store.idle_steps == _PATIENCE:
        cause = "no trainable weight has had a gradient"
        if unstepped:
            cause = "a schedule is still at its first value, 0. Call its step() after each update"
        store.warn_once("idle", f"{_PATIENCE} steps in a row have trained nothing: {cause}.")


def check_weight_settings(backend: Backend, recipe: Recipe, records: Iterable[Record]) -> None:
    """Refuses what a framework attaches to a weight for its own optimizers, and we do not apply."""
    clips = recipe.clipping.early or recipe.clipping.folded
    for record in records:
        own = models_of(backend, record.param).weight_settings(record.param)
        if own.is_overwritten:
            raise ValueError(
                f"{record.label} has overwrite_with_gradient, which only Keras "
                "applies. Step with tlx_optim.to_native(opt).apply_gradients."
            )
        if clips and not own.is_clipped:
            raise ValueError(
                f"{record.label} has need_clip=False, but grad_clip spans "
                "all weights. Clip the other gradients with a tlx_optim.GradClip of your own."
            )
        if own.regularizer is not None:
            rule = recipe.settings.groups[record.group].rule
            added = 0.0 if getattr(rule, "decoupled", True) else getattr(rule, "weight_decay", 0.0)
            if own.l2_penalty != added:  # Else the weight's group does that already.
                raise ValueError(
                    f"{record.label} has a regularizer, {own.regularizer}, "
                    "which is not applied here. Put it in a group with its own weight_decay "
                    "instead."
                )
