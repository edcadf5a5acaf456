"""What our settings and slots are called in a torch optimizer's `param_groups` and `state`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import tlx_optim as ours
from tlx_optim.rule import Rule, hyperparameters, without_idle_options

#: The classes that both libraries have.
SHARED: dict[type, type[ours.Optimizer]] = {
    torch.optim.SGD: ours.SGD,
    torch.optim.Adagrad: ours.Adagrad,
    torch.optim.Adadelta: ours.Adadelta,
    torch.optim.RMSprop: ours.RMSprop,
    torch.optim.Adam: ours.Adam,
    torch.optim.AdamW: ours.AdamW,
    torch.optim.Adamax: ours.Adamax,
    torch.optim.NAdam: ours.Nadam,
}
BETAS = ("beta_1", "beta_2", "beta_3")
_ROUNDING = 1e-12

_SLOTS = {
    "mean": "exp_avg",
    "mean_square": "exp_avg_sq",
    "max_mean_square": "max_exp_avg_sq",
    "mean_difference": "exp_avg_diff",
    "mean_square_delta": "acc_delta",
    "momentum": "momentum_buffer",
    "peak": "exp_inf",
    "accumulator": "sum",
}
_OWN_SLOTS = {
    ours.RMSprop: {"mean_square": "square_avg", "mean": "grad_avg"},
    ours.Adadelta: {"mean_square": "square_avg"},
}
_OWN_KEYS = {ours.RMSprop: {"rho": "alpha"}}


class Naming:
    """The names of torch.optim if `like_torch`, and else ours. The betas are always one tuple."""

    def __init__(self, kind: Any, rule: Rule, *, like_torch: bool) -> None:
        self.like_torch = like_torch
        names = ["lr", *hyperparameters(rule)]
        renamed = _OWN_KEYS.get(kind, {}) if like_torch else {}
        self._betas = [name for name in BETAS if name in names]
        self._keys = {name: renamed.get(name, name) for name in names if name not in BETAS}
        self._flags = [name for name, x in hyperparameters(rule).items() if type(x) is bool]
        self._slots = _SLOTS | _OWN_SLOTS.get(kind, {}) if like_torch else {}
        #: Whether each weight's state has a "step". That of torch's SGD has none.
        self.has_step = not (like_torch and kind is ours.SGD)
        #: Keys that a group may leave out, and what they then are.
        self._implied = {"convention": "torch"} if like_torch else {}
        #: Keys of torch's that may have only one value here.
        self._fixed = {"differentiable": False}
        if kind is ours.AdamW:
            self._fixed["decoupled_weight_decay"] = True
        #: Every key that `read` looks at, but for "lr".
        self.hyperparameter_keys = list({*self._keys.values(), "betas", *self._fixed} - {"lr"})

    def slot(self, name: str) -> str:
        return self._slots.get(name, name)

    def slots_in(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """The slots in a weight's state, under our names."""
        return {name: entry[key] for name, key in self._slots.items() if entry.get(key) is not None}

    def read(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A whole group's rate and hyperparameters, as plain values under our names."""
        for key, value in self._fixed.items():
            if bool(group.get(key, value)) is not value:
                raise ValueError(f"tlx_optim has no {key}={not value}: use torch.optim for that")
        entries = self._implied | dict(group)
        try:
            values = {name: _plain(entries[key]) for name, key in self._keys.items()}
            betas = self.read_betas(entries["betas"]) if self._betas else {}
        except KeyError as error:
            raise ValueError(f"a group has no {error}: is it another optimizer's?") from None
        values["lr"] = plain_rate(values["lr"])
        return without_idle_options(values | betas | {x: bool(values[x]) for x in self._flags})

    def read_betas(self, betas: Any) -> dict[str, Any]:
        if len(betas) != len(self._betas):
            raise ValueError(f"betas must be {len(self._betas)} numbers: {betas}")
        return dict(zip(self._betas, map(_plain, betas)))

    def write(self, group: dict[str, Any], values: Mapping[str, Any], names: Any = None) -> None:
        """Put those of `values` that `names` lists into `group`, or else all."""
        for name in values if names is None else names:
            key, value = self._keys.get(name), values[name]
            if key is None:
                group["betas"] = tuple(values[beta] for beta in self._betas)
            elif isinstance(group.get(key), torch.Tensor):
                group[key].fill_(value)  # As torch's schedulers do: the user may hold the tensor.
            elif key in group or self._implied.get(key, self) != value:
                group[key] = value


def torch_naming(kind: Any) -> Naming:
    return Naming(kind, kind(backend="torch")._recipe.settings.rule, like_torch=True)


def values_of(lr: float, rule: Rule) -> dict[str, Any]:
    return {"lr": lr, **hyperparameters(rule)}


def plain_rate(value: Any) -> Any:
    """A decay to 0, such as `LinearLR`'s, may end just below it by rounding."""
    rate = _plain(value)
    return 0.0 if isinstance(rate, float) and -_ROUNDING < rate < 0 else rate


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor | np.ndarray) else value
