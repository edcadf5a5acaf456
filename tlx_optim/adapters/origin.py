"""The framework's optimizer that `from_native` has taken over.

Its schedulers and callbacks still point at it, so the settings that they change there are passed on
to our optimizer. If it takes a step of its own, it has become a separate run, and is no longer
followed. Loading a state into it is an error, and so is a step that cannot be told from a load.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from tlx_optim.clip import GradClip
from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.ir.rule import without_idle_options
from tlx_optim.optimizer import Optimizer
from tlx_optim.state.rates import PerUpdate
from tlx_optim.state.settings import Group, LearningRate, Settings
from tlx_optim.state.store import Adapter, Edit
from tlx_optim.weights import NamedWeight


@dataclass(frozen=True)
class TakenWeight:
    """What the framework's optimizer holds for one weight, under our names."""

    param: Param
    hyperparameters: Mapping[str, Any]
    lr: LearningRate
    count: int
    #: Tensors or arrays. Those that the rule does not keep are ignored.
    slots: Mapping[str, Tensor]
    lr_scale: float = 1.0
    #: The framework's groups stay apart, even where their settings are the same.
    group: int = 0
    #: The class that `hyperparameters` are for, if this weight's group has another algorithm.
    optimizer: str | None = None
    #: The numbers that the rule keeps for each weight. Those that are left out are 0.
    numbers: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Takeover:
    """A framework's optimizer, described in our terms."""

    kind: Callable[..., Optimizer]
    weights: Sequence[TakenWeight]
    grad_clip: GradClip | None = None
    #: The decay of an average of the weights, which is then among each weight's slots.
    ema: float | None = None


class Origin(Adapter):
    """Follows the settings of the framework's optimizer, through a framework's `takeover` module.

    Each function of that module, the `reader`, takes the framework's optimizer:

    - `read` describes it as a `Takeover`.
    - `settings_of` returns a value that changes whenever the result of `read` would.
    - `progress_of` returns a value that changes with each step.
    - `loaded_state_of` returns an object that each load replaces. If it returns None, a load
      shows in `progress_of` instead.
    - `stand_in_for` is optional. Its result is followed once the optimizer has been dropped.
    """

    def __init__(
        self, reader: ModuleType, native: object, model_weights: Sequence[NamedWeight]
    ) -> None:
        # A weak reference, so that dropping the framework's optimizer frees its slots.
        self._reader, self._native = reader, weakref.ref(native)
        self._model_weights = model_weights
        self._stand_in = reader.stand_in_for(native) if hasattr(reader, "stand_in_for") else None

    def _followed(self) -> object:
        native = self._native()
        return self._stand_in if native is None else native

    def read(self) -> Takeover:
        takeover = self._reader.read(self._followed(), self._model_weights)
        weights = [
            replace(each, hyperparameters=without_idle_options(each.hyperparameters))
            for each in takeover.weights
        ]
        return replace(takeover, weights=weights)

    def attach_to(self, ours: Optimizer, takeover: Takeover) -> None:
        self._store = ours._store
        self._progress = self._reader.progress_of(self._native())
        # Keyed weakly, so that the state goes with its optimizer.
        self._loaded_state = weakref.WeakKeyDictionary[object, object]()
        self._loaded_state[self._native()] = self._reader.loaded_state_of(self._native())
        self._note(takeover)
        with self._store.edit() as edit:
            edit.leave_weight_rates_to_groups()
        self._store.attach(self, owned=True)

    def _note(self, takeover: Takeover) -> None:
        self._fixed, self._values = _fixed(takeover), list(map(_values, takeover.weights))
        self._seen = self._reader.settings_of(self._followed())

    def _take_edits(self, edit: Edit) -> None:
        native = self._followed()
        if native is None or (native is not self._stand_in and self._is_another_run(native)):
            return
        if self._reader.settings_of(native) == self._seen:
            return
        takeover, backend = self.read(), self._store.backend
        assert backend is not None
        if _fixed(takeover) != self._fixed:
            raise _cannot_follow(native, "its weights, its clip, its EMA or the kind of its decay")
        edits: dict[int, dict[str, Any]] = {}
        for weight, old in zip(takeover.weights, self._values):
            record = self._store.records.get(id(backend.unwrap(weight.param)))
            if record:
                changes = {k: v for k, v in _values(weight).items() if not _is_same(v, old[k])}
                if edits.setdefault(record.group, changes) != changes:
                    raise _cannot_follow(native, "a setting for only some weights of one group")
        edit.set_settings(self._edited(self._store.settings, edits))
        self._note(takeover)

    def _is_another_run(self, native: object) -> bool:
        """Whether it has taken a step of its own. Raises if it may have loaded a state."""
        has_moved, name = self._reader.progress_of(native) != self._progress, type(native).__name__
        before = self._loaded_state[native]
        if (has_moved and before is None) or self._reader.loaded_state_of(native) is not before:
            raise RuntimeError(
                f"the {name} that from_native took over has since loaded a state or taken a step, "
                "which this optimizer does not have. To go on from there, call from_native again."
            )
        if has_moved:
            self._stand_in = None
            self._store.warn_once(
                "origin",
                f"the {name} that from_native took over has since taken a step of its own, "
                "so it is a separate run, whose settings are no longer followed. To go on from "
                "it, call from_native again.",
            )
        return has_moved

    def _edited(self, settings: Settings, edits: Mapping[int, dict[str, Any]]) -> Settings:
        shared, groups = edits[0].get("lr", settings.lr), []
        for index, (overrides, rule) in enumerate(settings.groups):
            edit = dict(edits.get(index, {}))
            lr = edit.pop("lr", overrides.get("lr", settings.lr))
            if isinstance(lr, PerUpdate):
                lr.follows = self._store.cells.iterations
            own = {key: value for key, value in overrides.items() if key != "lr"}
            groups.append(Group(own, rule).edited(edit if lr == shared else edit | {"lr": lr}))
        return Settings(settings.rule, shared, groups)


def _fixed(takeover: Takeover) -> object:
    """Returns the parts of a description that cannot be changed on our optimizer."""
    weights = [(id(x.param), x.group, x.optimizer) for x in takeover.weights]
    return takeover.kind, takeover.grad_clip, takeover.ema, weights


def _values(weight: TakenWeight) -> dict[str, Any]:
    return {"lr": weight.lr, "lr_scale": weight.lr_scale, **weight.hyperparameters}


def _is_same(new: object, old: object) -> bool:
    """Compares schedules without their wrappers, since each `read` makes new wrappers."""
    return bool(getattr(new, "schedule", new) == getattr(old, "schedule", old))


def _cannot_follow(native: object, what: str) -> RuntimeError:
    return RuntimeError(
        f"the {type(native).__name__} that from_native took over has since changed {what}, which "
        "cannot be followed. Undo that, and make the change on the tlx_optim optimizer."
    )
