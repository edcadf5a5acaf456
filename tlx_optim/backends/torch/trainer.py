"""Our optimizer as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from tlx_optim.interop.trainer import (
    OWN_STATE,
    Driver,
    own_state,
    refuse_second_schedule,
    to_native_step,
)
from tlx_optim.rule import hyperparameters
from tlx_optim.step.settings import Group, Settings, checked_lr

_BETAS = ("beta_1", "beta_2", "beta_3")


class TorchOptimizer(torch.optim.Optimizer):
    """`param_groups` are plain dicts, as schedulers expect. Each step passes their edits on."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        #: Each group's settings as they were last shown. What differs from these is an edit.
        self._shown: list[dict[str, Any]] = []
        settings = driver.optimizer._recipe.settings
        defaults = _torch_style(driver.optimizer.current_lr, settings.rule)
        super().__init__([{"params": g["params"]} for g in driver.optimizer.param_groups], defaults)
        self._show()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        to_native_step(self)
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._shown:
            super().add_param_group(param_group)
            return
        self._take_edits()
        self._driver.optimizer.add_param_group(self._our_style(param_group))
        self._show()

    @property
    def state(self) -> Mapping[Any, dict[str, Any]]:
        """A view of each weight's count and slots."""
        stepper = self._driver.optimizer._stepper
        counted = zip(stepper.lend_slots(), stepper.store.counts.get().tolist())
        return MappingProxyType({x.param: {"step": n, **x.slots} for x, n in counted if n})

    @state.setter
    def state(self, state: Any) -> None:
        if self._shown:
            raise RuntimeError("the state is the tlx_optim optimizer's: use load_state_dict()")

    def state_dict(self) -> dict[str, Any]:
        """Only tensors and plain data, so that `torch.load(weights_only=True)` reads it."""
        self._take_edits()
        self._show()
        own = self._driver.optimizer.state_dict(as_tensors=True)
        state = {place: entry.pop("slots") for place, entry in enumerate(own["weights"])}
        return super().state_dict() | {"state": state, OWN_STATE: own}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        own, state = own_state(state_dict, "torch.optim"), state_dict["state"]
        weights = [{**entry, "slots": state.get(i, {})} for i, entry in enumerate(own["weights"])]
        commit = self._driver.optimizer._prepare_load({**own, "weights": weights}, None)
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        commit()
        self._show()

    def __getstate__(self) -> dict[str, Any]:
        kept = ("defaults", "param_groups", "_driver", "_shown")
        return {name: getattr(self, name) for name in kept}

    def _update(self) -> None:
        self._take_edits()
        self._driver.update([weight.grad for weight in self._driver.weights()])
        self._show()

    def _show(self) -> None:
        optimizer = self._driver.optimizer
        settings = optimizer._recipe.settings
        for group in optimizer.param_groups[len(self.param_groups) :]:
            super().add_param_group({"params": group["params"]})
        self._shown = [
            _torch_style(rate, group.rule) for rate, group in zip(settings.rates(), settings.groups)
        ]
        for group, shown in zip(self.param_groups, self._shown):
            group.update(shown)

    def _take_edits(self) -> None:
        edits = [
            self._our_style({key: group[key] for key in shown if group[key] != shown[key]})
            for group, shown in zip(self.param_groups, self._shown)
        ]
        if any(edits):
            optimizer = self._driver.optimizer
            optimizer._set_settings(_edited(optimizer._recipe.settings, edits))
            # Now, since what comes next may raise.
            for group, shown in zip(self.param_groups, self._shown):
                shown.update({key: group[key] for key in shown})

    def _our_style(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        ours = dict(entries)
        if "betas" in ours and "betas" in self.defaults:
            if len(betas := ours.pop("betas")) != len(self.defaults["betas"]):
                raise ValueError(f"betas must be {len(self.defaults['betas'])} numbers: {betas}")
            ours.update(zip(_BETAS, map(float, betas)))
        if isinstance(ours.get("lr"), torch.Tensor):
            ours["lr"] = float(ours["lr"])
        return ours


def _torch_style(lr: float, rule: Any) -> dict[str, Any]:
    entries = {"lr": lr, **hyperparameters(rule)}
    if betas := tuple(entries.pop(name) for name in _BETAS if name in entries):
        entries["betas"] = betas
    return entries


def _edited(settings: Settings, edits: list[dict[str, Any]]) -> Settings:
    """The first group that follows the shared rate as it is sets that rate for those like it."""
    sources, overrides = settings.lr_sources(), settings.overrides
    plain = (edit for edit, own in zip(edits, overrides) if not own.keys() & {"lr", "lr_scale"})
    shared = next(plain, {}).get("lr", settings.lr)
    groups = []
    for (own, rule), edit, source in zip(settings.groups, edits, sources):
        if "lr" in edit:
            refuse_second_schedule(source)
        changes = {key: value for key, value in edit.items() if key != "lr"}
        if not callable(source):
            scale = own.get("lr_scale", 1.0)
            if (wanted := edit.get("lr", source * scale)) != own.get("lr", shared) * scale:
                own = {key: value for key, value in own.items() if key != "lr_scale"}
                changes["lr"] = wanted
        groups.append(Group(own, rule).edited(changes))
    return Settings(settings.rule, checked_lr(shared), groups)


wrap = TorchOptimizer
