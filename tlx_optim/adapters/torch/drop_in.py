"""The base of the classes of `tlx_optim.torch`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from inspect import signature
from typing import Any, ClassVar, TypeAlias

import torch

from tlx_optim.adapters.torch.naming import (
    SHARED,
    Entries,
    torch_naming,
    values_of,
    warn_of_newer_settings,
)
from tlx_optim.adapters.torch.options import OPTIONS
from tlx_optim.adapters.torch.trainer import TorchAdapter
from tlx_optim.adapters.trainer import IN_BACKWARD, Driver
from tlx_optim.backends.torch.kernels import is_card
from tlx_optim.clip import Clips
from tlx_optim.common import arguments
from tlx_optim.common.arguments import unknown_argument
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import StepOptions
from tlx_optim.state.settings import LR_OR_SCALE, Group
from tlx_optim.weights import named_weights

_OPTIONS = (*OPTIONS, "convention")
_NAMED = (torch.nn.Module, Mapping)
#: Muon's `betas` in `defaults`. A scheduler would take "betas" there for the momentum.
_ADAMW_BETAS = "adamw_betas"
#: The default of each of `CommonArguments`.
_COMMON_DEFAULTS = {
    "maximize": False,
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}

#: What torch's optimizers take, or a model, or a dict of name to weight.
Params: TypeAlias = Iterable[Any] | torch.nn.Module
Rate: TypeAlias = float | torch.Tensor


class DropInOptions(StepOptions, total=False):
    """The keywords that every class takes beyond torch's. `tlx_optim.Optimizer` describes them."""

    grad_clip: Clips


class CommonArguments(DropInOptions, total=False):
    """For a class that torch lacks: `DropInOptions`, and the keywords that most of torch's take."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


class DropIn(TorchAdapter):
    """A `torch.optim.Optimizer` that builds the tlx_optim optimizer which does its updates.

    A subclass either has one of torch's classes as its second base, or names one of ours, as in
    `class Lion(DropIn, kind=tlx_optim.Lion)`. Its constructor calls `self._build(locals())`.
    """

    _kind: ClassVar[type[Optimizer]]
    #: The class of torch's that this one stands in for, if there is one.
    _torch_class: ClassVar[Any] = None
    defaults: Entries
    _all_groups: list[Entries]
    #: Whether a group came as a model or a dict, and so got names that the user did not ask for.
    _has_named_group = False

    def __init_subclass__(cls, kind: type[Optimizer] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if kind is not None:
            cls._kind = kind
        for base in SHARED.keys() & cls.__bases__:
            cls._kind, cls._torch_class = SHARED[base], base

    def _build(self, arguments: Mapping[str, Any]) -> None:
        """Set the optimizer up from the `locals()` of its constructor."""
        naming = self._naming = torch_naming(self._kind)
        values = self._checked_arguments(arguments)
        params = values.pop("params")
        options = {name: values.pop(name) for name in _OPTIONS if name in values}
        # Our hyperparameters that torch's class lacks. They join `defaults` only if they are set.
        known_to_torch = values if self._torch_class is None else self._torch_arguments()
        extras = {key: values.pop(key) for key in list(values) if key not in known_to_torch}
        self._own_defaults = {key: x for key, x in extras.items() if x != naming.implied[key]}
        convention = options.pop("convention", None)
        if convention is not None:
            self._own_defaults["convention"] = convention
        self._views, self._all_groups = {}, []
        is_model = isinstance(params, torch.nn.Module)
        self._set_up([{"params": params}] if is_model else params, values)
        self.param_groups = self.__dict__.pop("_all_groups")
        # A GradScaler then leaves its work to step(), which on a card saves a wait.
        devices = {str(x.device) for group in self.param_groups for x in group["params"]}
        self._step_supports_amp_scaling = bool(values.get("fused")) and any(map(is_card, devices))
        for group in self.param_groups:
            naming.of(group).read(group)
        optimizer = self._kind(backend="torch", **naming.read(self._defaults_of({})), **options)
        with optimizer._store.edit() as edit:
            edit.add_weights(optimizer._store.backend, [], close=True)
        # So that `type(optimizer)(params, **optimizer.defaults)` builds the same optimizer.
        declared = signature(Optimizer).parameters
        keywords = {key: x for key, x in options.items() if x != declared[key].default}
        for key, value in (self._own_defaults | keywords).items():
            self.defaults[_ADAMW_BETAS if key == "betas" else key] = value
        self._link(Driver(optimizer, step_schedules=True), naming)
        self._check_groups()

    def _check_groups(self) -> None:
        super()._check_groups()
        # Loggers read a number such as Prodigy's "d" from a group before its first step too.
        for group in self.param_groups:
            if self._naming.of(group) == self._naming:
                group.update(self._store.shared_numbers() | group)

    def _set_up(self, params: Params, values: Entries) -> None:
        if self._torch_class is None:
            torch.optim.Optimizer.__init__(self, params, values)
        else:
            self._torch_class.__init__(self, params, **values)

    def __getstate__(self) -> Entries:
        own = {"_own_defaults": self._own_defaults, "_has_named_group": self._has_named_group}
        return super().__getstate__() | own

    def state_dict(self) -> Entries:
        packed = super().state_dict()
        warn_of_newer_settings(self._kind, self.param_groups)
        return packed

    def add_param_group(self, param_group: Entries) -> None:
        """Its "params" may also be a model, or a dict of name to weight."""
        shared, is_built = self.defaults, "_driver" in vars(self)
        is_foreign = isinstance(param_group, dict) and self._naming.of(param_group) != self._naming
        if isinstance(param_group, dict):
            param_group.update(_with_tuples(param_group))
            defaults = self._defaults_of(param_group)
            if isinstance(param_group.get("params"), _NAMED):
                param_group = self._in_torchs_form(param_group, defaults)
            if is_built:
                self._group_options.check_new_group(param_group)
            self.defaults = defaults
        try:
            with (
                self._with_or_without_names(param_group) if self._has_named_group else nullcontext()
            ):
                # torch's classes would check a group of another algorithm as one of their own.
                if is_foreign:
                    torch.optim.Optimizer.add_param_group(self, param_group)
                else:
                    super().add_param_group(param_group)
        finally:
            self.defaults = shared
        if "_all_groups" in vars(self):  # Their constructors must not see such a group either.
            self._all_groups.append(
                self.param_groups.pop() if is_foreign else self.param_groups[-1]
            )
        if is_built:
            self._check_groups()

    @contextmanager
    def _with_or_without_names(self, group: Entries) -> Iterator[None]:
        """A block in which torch adds a group, which it does only if all or none have names."""
        if isinstance(group["params"], Iterator):
            group["params"] = list(group["params"])
        has_pairs = isinstance(group["params"], list | tuple) and tuple in map(
            type, group["params"]
        )
        names: Entries = {"param_names": []} if has_pairs or "param_names" in group else {}
        groups = self.param_groups
        self.param_groups = [{"params": each["params"], **names} for each in groups]
        try:
            yield
        finally:
            groups += self.param_groups[len(groups) :]
            self.param_groups = groups

    def _in_torchs_form(self, group: Entries, defaults: Entries) -> Entries:
        """Converts a group such as `tlx_optim.groups` makes, and refuses an unknown key."""
        named = named_weights(group["params"], "a group's params", may_be_empty=True)
        known = [
            *defaults,
            *self._naming.of(group).implied,
            "optimizer",
            "lr_scale",
            "stacked",
            "name",
        ]
        for key in group.keys() - {"params", "initial_lr", *known}:
            raise ValueError(
                unknown_argument(f"a group of tlx_optim.torch.{type(self).__name__}", key, known)
            )
        self._views.update({each.param: each.view for each in named if each.view})
        self._has_named_group = True
        group = group | {"params": [each.param for each in named]}
        if named:  # torch takes pairs only from 2.6 on.
            group["param_names"] = [str(each.name) for each in named]
        if "lr_scale" in group:
            if "lr" in group:
                raise ValueError(LR_OR_SCALE)
            group["lr"] = defaults["lr"] * arguments.real(
                "lr_scale", group.pop("lr_scale"), at_least=0
            )
        return group

    def _defaults_of(self, group: Entries) -> Entries:
        """What a new group starts with. Options are the whole optimizer's, and stay out of it."""
        shared = {k: x for k, x in self.defaults.items() if k not in (*OPTIONS, _ADAMW_BETAS)}
        shared |= self._own_defaults
        naming = self._naming.of(group)
        if naming == self._naming:
            return shared
        values, defaults = self._naming.read(shared), Entries()
        lr = values.pop("lr")
        own = Group.of(replace(self._naming.rule, **values), {"optimizer": group["optimizer"]})
        naming.write(defaults, values_of(lr, own.rule))
        return defaults

    def _torch_arguments(self) -> list[str]:
        """The arguments of torch's class. A later release may have more than we spell out."""
        return list(signature(self._torch_class).parameters)

    def _checked_arguments(self, arguments: Mapping[str, Any]) -> Entries:
        """A constructor's arguments by name, with those of `**options` among them."""
        name, options = type(self).__name__, dict(arguments["options"])
        values = {key: x for key, x in arguments.items() if key not in ("self", "options")}
        if "loss_scale" in options:
            raise TypeError(f"{name} never sees the loss, so has no loss_scale: use a GradScaler")
        if "in_backward" in options:
            raise TypeError(IN_BACKWARD)
        if self._torch_class is None:
            values |= _COMMON_DEFAULTS
        known = [*values, *(self._torch_arguments() if self._torch_class else ()), *_OPTIONS]
        # `defaults` holds a few keys that are no arguments, and may be passed back as keywords.
        if _ADAMW_BETAS in options and "betas" in self._naming.implied:
            adamw_betas = options.pop(_ADAMW_BETAS)
            if values["betas"] == self._naming.implied["betas"]:
                values["betas"] = adamw_betas
        for key, value in options.items():
            if key in known:
                values[key] = value
            elif key not in self._naming.fixed or value is not self._naming.fixed[key]:
                raise TypeError(unknown_argument(name, key, known))
        if callable(values["lr"]):
            raise TypeError(
                "lr is a number or a tensor here, for the schedulers of lr_scheduler. For a "
                "schedule of tlx_optim.lr, pass an optimizer of tlx_optim to tlx_optim.to_native."
            )
        return _with_tuples(values)


def _with_tuples(settings: Mapping[str, Any]) -> Entries:
    """A config library's lists become tuples, which `torch.load(weights_only=True)` accepts."""
    return {key: x if key == "params" else _as_tuple(x) for key, x in settings.items()}


def _as_tuple(value: Any) -> Any:
    is_of_config = arguments.is_list(value) and not isinstance(value, list | tuple)
    return tuple(map(_as_tuple, value)) if is_of_config else value
