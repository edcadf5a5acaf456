"""All that a step does besides reading its state: settings, clips and fixed choices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tlx_optim.clip import ClipGradByNorm, ClipGradByValue
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.compilers import require_met
from tlx_optim.ir.programs import takes_norms
from tlx_optim.kernels.base import PATHS
from tlx_optim.loss_scale import LossScale, checked_loss_scale
from tlx_optim.rule import MatrixRule, Rule
from tlx_optim.state.rates import GraphRate, check_graph_rate
from tlx_optim.state.settings import Group, LearningRate, Settings
from tlx_optim.state.store import Record
from tlx_optim.step.clipping import Clipping
from tlx_optim.storage import FULL, SLOT_DTYPES, Storage


@dataclass
class Policy:
    """The choices that are fixed when an optimizer is built."""

    kernel: str = "auto"
    on_nonfinite: str = "propagate"
    sparse: str = "dense"
    loss_scale: LossScale | None = None
    #: None leaves it to the backend.
    param_sync_iter: int | None = None
    ema: float | None = None
    stats: bool = False
    slot_dtype: str = "float32"
    residual: bool = True
    in_backward: bool = False
    capturable: bool = False

    def __post_init__(self) -> None:
        for name in ("stats", "residual", "in_backward", "capturable"):
            setattr(self, name, arguments.flag(name, getattr(self, name)))
        if isinstance(self.ema, bool):
            raise TypeError(f"ema must be a decay, such as 0.999, or None; got {self.ema}")
        if self.ema is not None:
            self.ema = arguments.real("ema", self.ema, at_least=0, below=1)
        if (every := self.param_sync_iter) is not None:
            self.param_sync_iter = arguments.integer("param_sync_iter", every, at_least=1)
        for name, options in [
            ("kernel", ("auto", *PATHS)),
            ("on_nonfinite", ("propagate", "skip", "raise")),
            ("sparse", ("dense", "rows")),
            ("slot_dtype", SLOT_DTYPES),
        ]:
            setattr(self, name, arguments.choice(name, getattr(self, name), options))
        self.loss_scale = checked_loss_scale(self.loss_scale)
        if self.loss_scale and self.on_nonfinite == "raise":
            raise ValueError(
                "loss_scale finds its scale by skipping steps that overflow: it cannot go with "
                'on_nonfinite="raise"'
            )
        if self.slot_dtype == "int8" and self.sparse == "rows":
            raise ValueError(
                'the blocks of slot_dtype="int8" run across rows, so it cannot go with '
                'sparse="rows": use slot_dtype="bfloat16"'
            )
        if self.in_backward and self.checks_finite:
            raise _needs_all(
                "loss_scale" if self.loss_scale else f"on_nonfinite={self.on_nonfinite!r}"
            )
        if self.in_backward and self.capturable:
            raise ValueError("in_backward=True runs Python for each weight, so is not capturable")

    def checked_backend(self, backend: Backend) -> Backend:
        require_met(backend.name)
        if self.in_backward and not backend.hands_over_gradients:
            raise ValueError(
                f"in_backward=True is for torch and Paddle: {backend.name} gives no gradient "
                "before its backward pass has ended"
            )
        if self.capturable and not backend.has_captures:
            raise ValueError(f"capturable=True is for torch's CUDA graphs, not for {backend.name}")
        if self.storage != FULL and not backend.matrices:
            raise ValueError(
                f"the {backend.name} backend has no stochastic rounding: leave slot_dtype and "
                "residual out. It does load the state of a run that had them."
            )
        if self.param_sync_iter is not None and not backend.broadcasts_weights:
            raise ValueError(
                f"param_sync_iter is for Jittor under MPI: on {backend.name} the optimizer never "
                "broadcasts the weights. Leave it out."
            )
        return backend

    @property
    def storage(self) -> Storage:
        return Storage(self.slot_dtype, self.residual)

    @property
    def checks_finite(self) -> bool:
        return self.on_nonfinite != "propagate" or self.loss_scale is not None


def _needs_all(what: str) -> ValueError:
    return ValueError(
        f"{what} needs all the gradients before the first update, and in_backward=True frees each "
        "as soon as it has been applied. Leave one of the two out."
    )


class Recipe:
    #: Whether `from_native` has turned the rates that weights carry into those of groups.
    groups_have_weight_rates = False

    def __init__(
        self, settings: Settings, hooks: Sequence[Callable[..., Any]], policy: Policy
    ) -> None:
        self.settings, self.policy = settings, policy
        self.clipping = self._clipping(hooks, settings)
        #: The rule of each group that a compiled step holds.
        self.traced_rules: dict[int, Rule] = {}
        self.graph_rates: dict[int, GraphRate] = {}
        #: Whether a compiled step holds the rates themselves, or their formulas.
        self.has_fixed_rates = False

    def __reduce__(self) -> tuple[Any, ...]:
        # No graph holds a copy.
        return Recipe, (self.settings, self.clipping.hooks, self.policy)

    def rule_of(self, record: Record) -> Rule:
        policy, shared = self.policy, self.settings.groups[record.group].rule
        return record.rule(shared, policy.ema, policy.storage, self.clipping.transform)

    def tells_members_apart(self, shared: Rule) -> bool:
        """Whether a stack in a group with this rule trains otherwise than one weight would."""
        if ClipGradByNorm in map(type, self.clipping.hooks):
            return True
        if isinstance(shared, MatrixRule):
            return shared._forced_kind() is not False
        return takes_norms(shared)

    def check(self, settings: Settings) -> None:
        if self.policy.in_backward:
            self._clipping(self.clipping.hooks, settings)
        if self.has_fixed_rates:
            if _fixed(settings) != _fixed(self.settings):
                raise RuntimeError(
                    "these settings are not those that this optimizer's update was traced with. "
                    "Load before the first update, or build the optimizer as the saved run had it."
                )
            return
        for index in self.traced_rules:
            self._check_group(index, next(iter(settings.groups[index:][:1]), None), settings.lr)

    def set_settings(self, settings: Settings) -> None:
        self.check(settings)
        if settings.rule._max_grad_norm() != self.settings.rule._max_grad_norm():
            self.clipping = self._clipping(self.clipping.hooks, settings)
        self.settings = settings
        for index, rate in self.graph_rates.items():
            rate.follow(settings.groups[index], settings.lr)

    def set_group(self, index: int, group: Group) -> None:
        if index in self.traced_rules:
            self._check_group(index, group, self.settings.lr)
        self.settings.groups[index] = group
        if index in self.graph_rates:
            self.graph_rates[index].follow(group, self.settings.lr)

    def set_hooks(self, hooks: Sequence[Callable[..., Any]]) -> None:
        if self.traced_rules:
            raise RuntimeError("grad_clip cannot change once a compiled step holds it")
        self.clipping = self._clipping(hooks, self.settings)

    def graph_rate(self, index: int, backend: Backend, like: Tensor) -> GraphRate:
        if index not in self.graph_rates:
            rate = GraphRate(backend, like)
            rate.follow(self.settings.groups[index], self.settings.lr)
            self.graph_rates[index] = rate
        return self.graph_rates[index]

    def _clipping(self, hooks: Sequence[Callable[..., Any]], settings: Settings) -> Clipping:
        if self.policy.in_backward:
            if settings.rule._max_grad_norm():
                raise _needs_all("max_grad_norm")
            for hook in hooks:
                if type(hook) not in (ClipGradByValue, ClipGradByNorm):
                    raise _needs_all(f"grad_clip={hook!r}")
        return Clipping(hooks, settings.rule._max_grad_norm())

    def _check_group(self, index: int, group: Group | None, shared: LearningRate) -> None:
        if group is None or group.rule != self.traced_rules[index]:
            raise RuntimeError(
                "this optimizer runs in a compiled step, which holds its hyperparameters as "
                "they were when it was traced. Only learning rates can change now."
                + " With capturable=True, every step is one."
                * self.policy.capturable
            )
        check_graph_rate(group.overrides.get("lr", shared), self.graph_rates[index])


def _fixed(settings: Settings) -> Any:
    return settings.scaled_sources(), [group.rule for group in settings.groups]
