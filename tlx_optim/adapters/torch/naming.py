"""What our settings and slots are called in a torch optimizer's `param_groups` and `state`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from inspect import getmodule, signature
from typing import Any

import numpy as np
import torch

from tlx_optim.common import versions
from tlx_optim.common.aliases import Number
from tlx_optim.common.warn import warn
from tlx_optim.ir.rule import Rule, hyperparameters, is_built_in, rule_name, without_idle_options
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.adadelta import Adadelta
from tlx_optim.rules.adafactor import Adafactor
from tlx_optim.rules.adagrad import Adagrad
from tlx_optim.rules.adam import Adam, AdamW
from tlx_optim.rules.adamax import Adamax
from tlx_optim.rules.muon import Muon, MuonRule
from tlx_optim.rules.nadam import Nadam
from tlx_optim.rules.radam import RAdam
from tlx_optim.rules.rmsprop import RMSprop
from tlx_optim.rules.sgd import SGD, SGDRule
from tlx_optim.state.algorithms import default_rule, optimizer_class

#: A parameter group, a weight's state or a whole state dict, in torch's form.
Entries = dict[str, Any]

#: The classes that both libraries have.
SHARED: dict[type, type[Optimizer]] = {
    torch.optim.SGD: SGD,
    torch.optim.Adagrad: Adagrad,
    torch.optim.Adadelta: Adadelta,
    torch.optim.RMSprop: RMSprop,
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.Adamax: Adamax,
    torch.optim.NAdam: Nadam,
    torch.optim.RAdam: RAdam,
    torch.optim.Adafactor: Adafactor,
}
if hasattr(torch.optim, "Muon"):
    SHARED[torch.optim.Muon] = Muon
BETAS = ("beta_1", "beta_2", "beta_3")
_ROUNDING = 1e-12
_ARRAYS = torch.Tensor, np.ndarray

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
_OWN_SLOTS: dict[type, dict[str, str]] = {
    RMSprop: {"mean_square": "square_avg", "mean": "grad_avg"},
    Adadelta: {"mean_square": "square_avg"},
    Adafactor: {
        "mean_square": "variance",
        "row_mean_square": "row_var",
        "column_mean_square": "col_var",
    },
}
_OWN_KEYS: dict[type, dict[str, str]] = {
    RMSprop: {"rho": "alpha"},
    Adafactor: {"beta_2_decay": "beta2_decay"},
    Muon: {"ns_eps": "eps", "eps": "adamw_eps", "scale": "adjust_lr_fn"},
}
#: Values that torch spells in another way, as (ours, torch's). Ours is written as the first.
_SPELLINGS = {
    "adjust_lr_fn": [
        ("adamw", "match_rms_adamw"),
        ("original", "original"),
        ("original", None),
        ("spectral", "spectral_unclamped"),
    ]
}
#: A setting that torch's class follows from some release on. Earlier ones load it and ignore it.
_NEWER_SETTINGS: dict[type, tuple[str, object, str]] = {
    Adam: ("decoupled_weight_decay", True, "2.7"),
    Muon: ("adjust_lr_fn", "spectral_unclamped", "2.14"),
}
#: Hyperparameters that torch.optim lacks. A group may leave them out while they have our defaults.
_EXTRAS = ("bias_correction", "split", "use_muon", "ns_dtype")
_OWN_EXTRAS: dict[type, tuple[str, ...]] = {Muon: ("beta_1", "beta_2", "eps", "maximize")}
#: Before torch 2.7 the class alone decides that, whatever a group says.
ADAM_CAN_DECOUPLE = "decoupled_weight_decay" in signature(torch.optim.Adam).parameters
if not ADAM_CAN_DECOUPLE:
    _OWN_EXTRAS[Adam] = ("decoupled_weight_decay",)


class Naming:
    """Translates between one rule's hyperparameters and slots, and the keys in torch's dicts.

    With `like_torch` the keys are those of torch.optim, such as "exp_avg". Otherwise they are our
    own names. Either way the betas are one tuple, which is what torch's schedulers look for.
    """

    def __init__(self, kind: type, rule: Rule, *, like_torch: bool) -> None:
        self.like_torch, self.rule = like_torch, rule
        self.is_built_in = is_built_in(rule)
        self._is_torchs = like_torch and kind in SHARED.values()
        values = hyperparameters(rule)
        renamed = _OWN_KEYS.get(kind, {}) if like_torch else {}
        self._betas = [name for name in BETAS if name in values]
        self._keys = {x: renamed.get(x, x) for x in ["lr", *values] if x not in BETAS}
        if is_built_in(rule):
            own_class = getattr(getmodule(type(rule)), rule_name(rule))
            all_defaults = hyperparameters(default_rule(own_class))
        else:
            all_defaults = {spec.name: spec.default for spec in fields(rule)}
        optional = {name for name, default in all_defaults.items() if default is None}
        self._flags = [x for x in values if type(values[x]) is bool and x not in optional]
        self._slots = _SLOTS | _OWN_SLOTS.get(kind, {}) if like_torch else {}
        extras = [*_EXTRAS, *_OWN_EXTRAS.get(kind, ()) * like_torch]
        defaults = {
            name: x for name, x in all_defaults.items() if name in extras and is_built_in(rule)
        }
        #: Keys that a group may leave out, and what they then are.
        self.implied = {self._keys[x]: value for x, value in defaults.items() if x not in BETAS}
        if BETAS[0] in defaults:
            self.implied["betas"] = tuple(defaults[name] for name in self._betas)
        if like_torch:
            self.implied["convention"] = "torch"
            if kind is Muon:  # torch's own iterates in bfloat16.
                self.implied["ns_dtype"] = "auto"
        #: Keys of torch's that may have only one value here.
        self.fixed = {"differentiable": False}
        if kind is AdamW:
            self.fixed["decoupled_weight_decay"] = True
        #: Every key that bears on a group's update.
        self.settings = {"optimizer", "stacked", *self._keys.values(), *self.fixed}
        self.settings |= {"betas"} if self._betas else set()
        #: The keys that hold one float, and our names for them.
        self.numbers = {key: x for x, key in self._keys.items() if type(values.get(x)) is float}
        self.numbers["lr"] = "lr"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Naming) and type(other.rule) is type(self.rule)

    def __hash__(self) -> int:
        return hash(type(self.rule))

    def of(self, group: Mapping[str, Any]) -> "Naming":
        """Returns the naming of a group, which may have another algorithm."""
        if "optimizer" not in group:
            return self
        own = _naming(optimizer_class(group["optimizer"]), self.like_torch)
        return self if own == self else own

    def has_step(self, rule: Rule) -> bool:
        """Whether the state of a weight with this rule has a "step". Two of torch's have none."""
        return not (self._is_torchs and type(rule) in (SGDRule, MuonRule))

    def slot(self, name: str) -> str:
        return self._slots.get(name, name)

    def slots_in(self, entry: Mapping[str, Any]) -> Entries:
        """The slots in a weight's state, under our names."""
        return {name: entry[key] for name, key in self._slots.items() if entry.get(key) is not None}

    def read(self, group: Mapping[str, Any]) -> Entries:
        """A whole group's rate and hyperparameters, as plain values under our names."""
        for key, value in self.fixed.items():
            if bool(group.get(key, value)) is not value:
                raise ValueError(f"tlx_optim has no {key}={not value}: use torch.optim for that")
        entries = self.implied | dict(group)
        try:
            values = {name: _as_ours(key, entries[key]) for name, key in self._keys.items()}
            betas = self.read_betas(entries["betas"]) if self._betas else {}
        except KeyError as error:
            raise ValueError(
                f"a group has no {error}, so it is not one of {rule_name(self.rule)}'s. The state "
                "of another optimizer, or of a package other than torch.optim, cannot be loaded."
            ) from None
        values["lr"] = plain_rate(values["lr"])
        return without_idle_options(values | betas | {x: bool(values[x]) for x in self._flags})

    def read_betas(self, betas: Sequence[Number]) -> Entries:
        if len(betas) != len(self._betas):
            raise ValueError(f"betas must be {len(self._betas)} numbers: {betas}")
        return {x: y if type(y) is float else _plain(y) for x, y in zip(self._betas, betas)}

    def write(
        self, group: Entries, values: Mapping[str, Any], names: Iterable[str] | None = None
    ) -> None:
        """Put those of `values` that `names` lists into `group`, or else all."""
        for name in values if names is None else names:
            key, value = self._keys.get(name, "betas"), values[name]
            if name in self._betas:
                value = tuple(values[beta] for beta in self._betas)
            if isinstance(group.get(key), torch.Tensor) and key != "betas":
                group[key].fill_(value)  # As torch's schedulers do: the user may hold the tensor.
            elif key in _SPELLINGS:
                if key not in group or _as_ours(key, group[key]) != value:
                    group[key] = next(theirs for x, theirs in _SPELLINGS[key] if x == value)
            elif key in group or self.implied.get(key, self) != value:
                group[key] = value


@cache
def _naming(kind: type, like_torch: bool) -> Naming:
    return Naming(kind, default_rule(kind), like_torch=like_torch)


def torch_naming(kind: type) -> Naming:
    return _naming(kind, True)


def warn_of_newer_settings(kind: type, groups: Iterable[Mapping[str, Any]]) -> None:
    if kind not in _NEWER_SETTINGS:
        return
    key, value, release = _NEWER_SETTINGS[kind]
    if any(x.get(key) == value for x in groups) and not versions.is_at_least("torch", release):
        feature = f"torch.optim.{kind.__name__} would ignore {key}={value!r} in this state: that"
        warn(f"{versions.shortfall(feature, 'torch', release)}. Load it with tlx_optim.torch.")


def _as_ours(key: str, value: Any) -> Any:
    if key not in _SPELLINGS:
        return tuple(value) if type(value) is list else _plain(value)
    known = [own for own, theirs in _SPELLINGS[key] if theirs == value]
    if known:
        return known[0]
    raise ValueError(f"{key} must be one of {[x for _, x in _SPELLINGS[key]]}, got {value!r}")


def values_of(lr: float, rule: Rule) -> Entries:
    return {"lr": lr, **hyperparameters(rule)}


def plain_rate(value: Number) -> Number:
    """Returns a group's "lr" as a float. A decay such as `LinearLR` may round to just below 0."""
    rate = _plain(value)
    return 0.0 if isinstance(rate, float) and -_ROUNDING < rate < 0 else rate


def _plain(value: Any) -> Any:
    if type(value) is float or not isinstance(value, _ARRAYS):
        return value
    return value.item() if math.prod(value.shape) == 1 else tuple(map(_plain, value))
