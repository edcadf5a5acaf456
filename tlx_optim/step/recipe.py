"""All that a step does besides reading its state: settings, clips and fixed choices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tlx_optim import arguments
from tlx_optim.aliases import Tensor
from tlx_optim.backends.base import Backend
from tlx_optim.backends.compilers import require_met
from tlx_optim.kernels.base import PATHS
from tlx_optim.loss_scale import LossScale, checked_loss_scale
from tlx_optim.lr.base import LRScheduler
from tlx_optim.rule import Rule
from tlx_optim.step.clipping import Clipping
from tlx_optim.step.settings import Group, LearningRate, Settings, lr_value
from tlx_optim.step.state import Cell


@dataclass
class Policy:
    """The choices that are fixed when an optimizer is built."""

    kernel: str = "auto"
    on_nonfinite: str = "propagate"
    sparse: str = "dense"
    loss_scale: LossScale | None = None
    #: None leaves it to the backend.
    param_sync_iter: int | None = None

    def __post_init__(self) -> None:
        if (every := self.param_sync_iter) is not None:
            self.param_sync_iter = arguments.integer("param_sync_iter", every, at_least=1)
        for name, options in [
            ("kernel", ("auto", *PATHS)),
            ("on_nonfinite", ("propagate", "skip", "raise")),
            ("sparse", ("dense", "rows")),
        ]:
            setattr(self, name, arguments.choice(name, getattr(self, name), options))
        self.loss_scale = checked_loss_scale(self.loss_scale)
        if self.loss_scale and self.on_nonfinite == "raise":
            raise ValueError(
                "loss_scale finds its scale by skipping steps that overflow: it cannot go with "
                'on_nonfinite="raise"'
            )

    def checked_backend(self, backend: Backend) -> Backend:
        require_met(backend.name)
        if self.param_sync_iter is not None and not backend.replicas.broadcasts_weights:
            raise ValueError(
                f"param_sync_iter is for Jittor under MPI: on {backend.name} the optimizer never "
                "broadcasts the weights. Leave it out."
            )
        return backend

    @property
    def checks_finite(self) -> bool:
        return self.on_nonfinite != "propagate" or self.loss_scale is not None


class _GraphRate:
    """A group's learning rate as an input of a graph, which runs no Python to ask for it."""

    def __init__(self, backend: Backend, like: Tensor) -> None:
        self.cell = Cell(0.0)
        self.cell.move_to(backend, like)

    def follow(self, group: Group, shared: LearningRate) -> None:
        self._source = group.overrides.get("lr", shared)
        self._scale = group.overrides.get("lr_scale", 1.0)
        if isinstance(self._source, LRScheduler):
            self._source._watch(self._refresh)
        if _can_be_followed(self._source):
            self._refresh()

    def _refresh(self) -> None:
        self.cell.set(lr_value(self._source) * self._scale)


def _can_be_followed(source: LearningRate) -> bool:
    """A schedule tells of a new `last_lr`. One that computes its value when called cannot."""
    return not callable(source) or type(source).__call__ is LRScheduler.__call__


def check_graph_rate(source: LearningRate) -> None:
    if not _can_be_followed(source):
        raise TypeError(
            f"a compiled step would call lr={source!r} once and keep that value for ever. Use "
            "a schedule from tlx_optim.lr, or set opt.lr between the calls."
        )


class Recipe:
    def __init__(
        self, settings: Settings, hooks: Sequence[Callable[..., Any]], policy: Policy
    ) -> None:
        self.settings, self.policy = settings, policy
        self.clipping = Clipping(hooks, settings.rule._max_grad_norm())
        #: The rule of each group that a compiled step holds.
        self.traced_rules: dict[int, Rule] = {}
        self._graph_rates: dict[int, _GraphRate] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # No graph holds a copy.
        return Recipe, (self.settings, self.clipping.hooks, self.policy)

    def check(self, settings: Settings) -> None:
        for index in self.traced_rules:
            self._check_group(index, next(iter(settings.groups[index:][:1]), None), settings.lr)

    def set_settings(self, settings: Settings) -> None:
        self.check(settings)
        if settings.rule._max_grad_norm() != self.settings.rule._max_grad_norm():
            self.clipping = Clipping(self.clipping.hooks, settings.rule._max_grad_norm())
        self.settings = settings
        for index, rate in self._graph_rates.items():
            rate.follow(settings.groups[index], settings.lr)

    def set_group(self, index: int, group: Group) -> None:
        if index in self.traced_rules:
            self._check_group(index, group, self.settings.lr)
        self.settings.groups[index] = group
        if index in self._graph_rates:
            self._graph_rates[index].follow(group, self.settings.lr)

    def set_hooks(self, hooks: Sequence[Callable[..., Any]]) -> None:
        if self.traced_rules:
            raise RuntimeError("grad_clip cannot change once a compiled step holds it")
        self.clipping = Clipping(hooks, self.settings.rule._max_grad_norm())

    def graph_rate(self, index: int, backend: Backend, like: Tensor) -> Cell:
        if index not in self._graph_rates:
            rate = _GraphRate(backend, like)
            rate.follow(self.settings.groups[index], self.settings.lr)
            self._graph_rates[index] = rate
        return self._graph_rates[index].cell

    def _check_group(self, index: int, group: Group | None, shared: LearningRate) -> None:
        if group is None or group.rule != self.traced_rules[index]:
            raise RuntimeError(
                "this optimizer runs in a compiled step, which holds its hyperparameters as "
                "they were when it was traced. Only learning rates can change now."
            )
        check_graph_rate(group.overrides.get("lr", shared))
