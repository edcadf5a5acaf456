"""The classes of `tlx_optim.torch`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from inspect import Parameter, Signature, signature
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer, lr_scheduler, swa_utils  # noqa: F401 (for tlx_optim.torch)

import tlx_optim as ours
from tlx_optim.adapters.torch.naming import (
    BETAS,
    SHARED,
    torch_naming,
    values_of,
    warn_of_newer_settings,
)
from tlx_optim.adapters.torch.options import OPTIONS
from tlx_optim.adapters.torch.trainer import TorchFront
from tlx_optim.adapters.trainer import IN_BACKWARD, Driver
from tlx_optim.backends.torch.kernels import is_card
from tlx_optim.common import arguments, versions
from tlx_optim.layers.view import WeightName
from tlx_optim.rule import unknown_argument
from tlx_optim.state.settings import LR_OR_SCALE, Group
from tlx_optim.weights import named_weights

_OPTIONS = (*OPTIONS, "convention")
_NAMED = (torch.nn.Module, Mapping)
#: Muon's `betas` in `defaults`. A scheduler would take "betas" there for the momentum.
_ADAMW_BETAS = "adamw_betas"
_HINTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


class _DropIn(TorchFront):
    """A subclass of a class of torch's has its constructor. Any other names ours, as `kind=`."""

    _kind: ClassVar[type[ours.Optimizer]]
    _signature: ClassVar[Signature]
    #: Our hyperparameters that torch's class lacks, and their defaults.
    _extras: ClassVar[dict[str, Any]]
    defaults: dict[str, Any]
    _all_groups: list[dict[str, Any]]
    #: Whether a group came as a model or a dict, and so got names that the user did not ask for.
    _has_named_group = False

    def __init_subclass__(cls, kind: type[ours.Optimizer] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        theirs = next((base for base in cls.__bases__ if base in SHARED), None)
        if theirs is None and kind is None:
            return
        cls._kind = kind or SHARED[theirs]  # type: ignore[index]
        parameters = [
            *(signature(theirs).parameters.values() if theirs else _torch_style(cls._kind))
        ]
        options = signature(ours.Optimizer).parameters
        extra = [options[name].replace(kind=Parameter.KEYWORD_ONLY) for name in _OPTIONS]
        taken = {each.name for each in parameters} | set(_OPTIONS)
        cls._extras = {k: v for k, v in torch_naming(cls._kind).implied.items() if k not in taken}
        extra += [Parameter(k, Parameter.KEYWORD_ONLY, default=v) for k, v in cls._extras.items()]
        cls._signature = Signature([*parameters, *extra])

        def __init__(self: _DropIn, *args: Any, **kwargs: Any) -> None:
            self._build(theirs, args, kwargs)

        own = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
        __init__.__signature__ = Signature([own, *cls._signature.parameters.values()])  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign, assignment]

    def _build(self, theirs: Any, args: Any, kwargs: dict[str, Any]) -> None:
        values = self._arguments(args, kwargs)
        params, options = values.pop("params"), {name: values.pop(name) for name in _OPTIONS}
        extras = {key: values.pop(key) for key in self._extras}
        self._own_defaults = {key: x for key, x in extras.items() if x != self._extras[key]}
        if (convention := options.pop("convention")) is not None:
            self._own_defaults["convention"] = convention
        naming = self._naming = torch_naming(self._kind)
        self._views, self._all_groups = {}, []
        is_model = isinstance(params, torch.nn.Module)
        self._set_up(theirs, [{"params": params}] if is_model else params, values)
        self.param_groups = self.__dict__.pop("_all_groups")
        # A GradScaler then leaves its work to step(), which on a card spares it a wait.
        devices = {str(x.device) for group in self.param_groups for x in group["params"]}
        self._step_supports_amp_scaling = bool(values.get("fused")) and any(map(is_card, devices))
        for group in self.param_groups:
            naming.of(group).read(group)
        optimizer = self._kind(backend="torch", **naming.read(self._defaults_of({})), **options)
        optimizer._store.closed = True
        # So that `type(optimizer)(params, **optimizer.defaults)` builds the same optimizer.
        keywords = {k: x for k, x in options.items() if x != self._signature.parameters[k].default}
        for key, value in (self._own_defaults | keywords).items():
            self.defaults[_ADAMW_BETAS if key == "betas" else key] = value
        self._link(Driver(optimizer, step_schedules=True), naming)
        self._check_groups()

    def _set_up(self, theirs: Any, params: Any, values: dict[str, Any]) -> None:
        if theirs is None:
            Optimizer.__init__(self, params, values)
        else:
            theirs.__init__(self, params, **values)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_own_defaults": self._own_defaults, "_has_named_group": self._has_named_group}
        return super().__getstate__() | own

    def state_dict(self) -> dict[str, Any]:
        packed = super().state_dict()
        warn_of_newer_settings(self._kind, self.param_groups)
        return packed

    def add_param_group(self, param_group: dict[str, Any]) -> None:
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
                # torch's classes would take a group with another algorithm for one of their own.
                if is_foreign:
                    Optimizer.add_param_group(self, param_group)
                else:
                    super().add_param_group(param_group)
        finally:
            self.defaults = shared
        if "_all_groups" in vars(self):  # So would their constructors.
            self._all_groups.append(
                self.param_groups.pop() if is_foreign else self.param_groups[-1]
            )
        if is_built:
            self._check_groups()

    @contextmanager
    def _with_or_without_names(self, group: dict[str, Any]) -> Iterator[None]:
        """A block in which torch adds a group, which it does only if all or none have names."""
        if isinstance(group["params"], Iterator):
            group["params"] = list(group["params"])
        has_pairs = isinstance(group["params"], list | tuple) and tuple in map(
            type, group["params"]
        )
        names: dict[str, Any] = {"param_names": []} if has_pairs or "param_names" in group else {}
        groups = self.param_groups
        self.param_groups = [{"params": each["params"], **names} for each in groups]
        try:
            yield
        finally:
            groups += self.param_groups[len(groups) :]
            self.param_groups = groups

    def _in_torchs_form(self, group: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        """One such as `tlx_optim.groups` makes. It has no keys of a user's, so none is ignored."""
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
        self._views.update({x: name.view for name, x in named if isinstance(name, WeightName)})
        self._has_named_group = True
        group = group | {"params": [weight for _, weight in named]}
        if named:  # torch takes pairs only from 2.6 on.
            group["param_names"] = [str(name) for name, _ in named]
        if "lr_scale" in group:
            if "lr" in group:
                raise ValueError(LR_OR_SCALE)
            group["lr"] = defaults["lr"] * arguments.real(
                "lr_scale", group.pop("lr_scale"), at_least=0
            )
        return group

    def _defaults_of(self, group: dict[str, Any]) -> dict[str, Any]:
        """What a new group starts with. Options are the whole optimizer's, and stay out of it."""
        shared = {k: x for k, x in self.defaults.items() if k not in (*OPTIONS, _ADAMW_BETAS)}
        shared |= self._own_defaults
        if (naming := self._naming.of(group)) == self._naming:
            return shared
        values, defaults = self._naming.read(shared), dict[str, Any]()
        lr = values.pop("lr")
        own = Group.of(replace(self._naming.rule, **values), {"optimizer": group["optimizer"]})
        naming.write(defaults, values_of(lr, own.rule))
        return defaults

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        name, known = type(self).__name__, self._signature.parameters
        if "loss_scale" in kwargs:
            raise TypeError(f"{name} never sees the loss, so has no loss_scale: use a GradScaler")
        if "in_backward" in kwargs:
            raise TypeError(IN_BACKWARD)
        # What `defaults` holds beyond the signature.
        fixed = torch_naming(self._kind).fixed
        kwargs = {k: x for k, x in kwargs.items() if k in known or fixed.get(k, self) is not x}
        if _ADAMW_BETAS in kwargs and "betas" in self._extras:
            kwargs.setdefault("betas", kwargs.pop(_ADAMW_BETAS))
        for key in kwargs.keys() - known.keys():
            raise TypeError(unknown_argument(name, key, known))
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if callable(bound.arguments["lr"]):
            raise TypeError(
                "lr is a number or a tensor here, for the schedulers of lr_scheduler. For a "
                "schedule of tlx_optim.lr, pass an optimizer of tlx_optim to tlx_optim.to_native."
            )
        return _with_tuples(bound.arguments)


def _with_tuples(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config library's lists become tuples, which `torch.load(weights_only=True)` accepts."""
    return {
        key: tuple(x)
        if key != "params" and arguments.is_list(x) and not isinstance(x, list | tuple)
        else x
        for key, x in settings.items()
    }


def _torch_style(kind: type[ours.Optimizer]) -> Iterable[Parameter]:
    """The signature of one of our classes, with `params` first and the betas as one tuple."""
    own = signature(kind).parameters
    yield Parameter("params", Parameter.POSITIONAL_OR_KEYWORD)
    for name, parameter in own.items():
        if name == BETAS[0]:
            yield Parameter(
                "betas", parameter.kind, default=tuple(own[x].default for x in BETAS if x in own)
            )
        elif name not in (*BETAS, *_OPTIONS) and parameter.kind != Parameter.VAR_KEYWORD:
            yield parameter.replace(annotation=Parameter.empty)
    yield from (Parameter(name, Parameter.KEYWORD_ONLY, default=x) for name, x in _HINTS.items())


def missing(name: str) -> AttributeError:
    advice = f": use torch.optim.{name}" if name in torch.optim.__all__ else ""
    return AttributeError(f"tlx_optim.torch has no {name!r}{advice}")


class SGD(_DropIn, torch.optim.SGD):
    """`torch.optim.SGD`, on tlx_optim's kernels."""


class Adagrad(_DropIn, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, on tlx_optim's kernels."""


class Adadelta(_DropIn, torch.optim.Adadelta):
    """`torch.optim.Adadelta`, on tlx_optim's kernels."""


class RMSprop(_DropIn, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, on tlx_optim's kernels."""


class Adam(_DropIn, torch.optim.Adam):
    """`torch.optim.Adam`, on tlx_optim's kernels."""


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, on tlx_optim's kernels."""


class Adamax(_DropIn, torch.optim.Adamax):
    """`torch.optim.Adamax`, on tlx_optim's kernels."""


class NAdam(_DropIn, torch.optim.NAdam):
    """`torch.optim.NAdam`, on tlx_optim's kernels."""


class RAdam(_DropIn, torch.optim.RAdam):
    """`torch.optim.RAdam`, on tlx_optim's kernels."""


class Adafactor(_DropIn, torch.optim.Adafactor):
    """`torch.optim.Adafactor`, on tlx_optim's kernels."""


class _AbsentMuon(Optimizer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            f"{versions.shortfall('tlx_optim.torch.Muon', 'torch', '2.9')}. With torch's defaults, "
            'it is tlx_optim.to_native(tlx_optim.Muon(weight_decay=0.1, scale="original", '
            "params=model))"
        )


class Muon(_DropIn, getattr(torch.optim, "Muon", _AbsentMuon)):  # type: ignore[misc]
    """`torch.optim.Muon` in float32, which also takes weights that have other than two axes.

    Pass the model as `params`, or groups with `use_muon`. All that is no hidden matrix then gets
    AdamW, with `betas` and `adamw_eps`.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        is_adamw = isinstance(param_group, dict) and param_group.get("use_muon") is False
        if is_adamw and "eps" in param_group:  # Elsewhere that is the iteration's.
            param_group.setdefault("adamw_eps", param_group["eps"])
        super().add_param_group(param_group)

    def _set_up(self, theirs: Any, params: Any, values: dict[str, Any]) -> None:
        # torch's constructor checks the arguments, but would refuse those weights.
        Optimizer.__init__(self, params, theirs([torch.empty(0, 0)], **values).defaults)


class Lion(_DropIn, kind=ours.Lion):
    """`tlx_optim.Lion` as a `torch.optim.Optimizer`."""


class ScheduleFreeAdamW(_DropIn, kind=ours.ScheduleFreeAdamW):
    """`tlx_optim.ScheduleFreeAdamW` as a `torch.optim.Optimizer`. Evaluate after `eval()`."""


class Momentum(_DropIn, kind=ours.Momentum):
    """`tlx_optim.Momentum` as a `torch.optim.Optimizer`."""


class Ftrl(_DropIn, kind=ours.Ftrl):
    """`tlx_optim.Ftrl` as a `torch.optim.Optimizer`."""


class Adan(_DropIn, kind=ours.Adan):
    """`tlx_optim.Adan` as a `torch.optim.Optimizer`."""


class AdanBelief(_DropIn, kind=ours.AdanBelief):
    """`tlx_optim.AdanBelief` as a `torch.optim.Optimizer`."""


class Lamb(_DropIn, kind=ours.Lamb):
    """`tlx_optim.Lamb` as a `torch.optim.Optimizer`."""


class LARS(_DropIn, kind=ours.LARS):
    """`tlx_optim.LARS` as a `torch.optim.Optimizer`."""
