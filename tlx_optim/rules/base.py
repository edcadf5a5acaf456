"""What the constructors of the built-in optimizers share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, ParamSpec, TypedDict

from tlx_optim.common.traced_settings import with_traced
from tlx_optim.ir.rule import Rule
from tlx_optim.loss_scale import LossScale
from tlx_optim.state.settings import refuse_weights_as_lr

P = ParamSpec("P")


class StepOptions(TypedDict, total=False):
    """Those of `Options` that the classes of `tlx_optim.torch` take too."""

    kernel: Literal["auto", "generated", "native", "ops"]
    convention: Literal["torch", "keras", "paddle", "mindspore", "optax", "mlx"] | None
    on_nonfinite: Literal["propagate", "skip", "raise"]
    sparse: Literal["dense", "rows"]
    ema: float | None
    stats: bool
    slot_dtype: Literal["float32", "bfloat16", "int8"]
    residual: bool


class Options(StepOptions, total=False):
    """The keyword arguments of `Optimizer`, which describes them and has their defaults."""

    params: Any
    backend: str | None
    loss_scale: LossScale | str | None
    param_sync_iter: int | None
    in_backward: bool
    capturable: bool


def rule_from(rule_type: type[Rule], arguments: Mapping[str, Any]) -> Rule:
    """Build a rule from those of a constructor's `locals()` that are named like its fields."""
    names = [field.name for field in dataclasses.fields(rule_type)]
    return rule_type(**with_traced({name: arguments[name] for name in names if name in arguments}))


def lr_comes_first(init: Callable[P, None]) -> Callable[P, None]:
    """Explain `Adam(model.parameters(), lr=0.1)`, of which Python only says that lr comes twice."""

    @functools.wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        if len(args) > 1:
            refuse_weights_as_lr(args[1])
        init(*args, **kwargs)

    return checked
