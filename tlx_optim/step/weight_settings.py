"""Apply or refuse what a framework attaches to a weight for its own optimizers."""

from collections.abc import Iterable

from tlx_optim.common import arguments
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import models_of
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.store import Record
from tlx_optim.weights import label


def take_weight_rates(backend: Backend, recipe: Recipe, records: Iterable[Record]) -> bool:
    """Give each record the factor on the rate that its weight carries. True if one has changed."""
    has_changed = False
    for record in () if recipe.groups_have_weight_rates else records:
        scale = models_of(backend, record.param).weight_settings(record.param).lr_scale
        if scale == recipe.settings.groups[record.group].overrides.get("lr_scale"):
            scale = 1.0  # The group was made to stand for it.
        if scale != record.lr_scale:
            what = f"the learning_rate of {label(record.name, record.index)}"
            record.lr_scale, has_changed = arguments.real(what, scale, at_least=0), True
    return has_changed


def check_weight_settings(backend: Backend, recipe: Recipe, records: Iterable[Record]) -> None:
    clips = recipe.clipping.early or recipe.clipping.folded
    for record in records:
        own = models_of(backend, record.param).weight_settings(record.param)
        if own.is_overwritten:
            raise ValueError(
                f"{label(record.name, record.index)} has overwrite_with_gradient, which only Keras "
                "applies. Step with tlx_optim.to_native(opt).apply_gradients."
            )
        if clips and not own.is_clipped:
            raise ValueError(
                f"{label(record.name, record.index)} has need_clip=False, but grad_clip spans "
                "all weights. Clip the other gradients with a tlx_optim.GradClip of your own."
            )
        if own.regularizer is not None:
            rule = recipe.settings.groups[record.group].rule
            added = 0.0 if getattr(rule, "decoupled", True) else getattr(rule, "weight_decay", 0.0)
            if own.l2_penalty != added:  # Else the weight's group does that already.
                raise ValueError(
                    f"{label(record.name, record.index)} has a regularizer, {own.regularizer}, "
                    "which is not applied here. Put it in a group with its own weight_decay "
                    "instead."
                )


def constrained(backend: Backend, records: Iterable[Record]) -> list[Record]:
    """Those whose weights have a constraint of Keras's or TensorFlow's."""
    return [x for x in records if models_of(backend, x.param).weight_settings(x.param).constraint]


def apply_constraints(records: Iterable[Record]) -> None:
    for record in records:
        if (constraint := record.param.constraint) is not None:
            record.param.assign(constraint(record.param))
