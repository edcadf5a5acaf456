"""How an optimizer steps: its settings, its clips, and the options that it was built with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from tlx_optim.clip import BUILT_IN_CLIPS, ClipByGlobalNorm, ClipGradByNorm, ClipGradByValue, Clips
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.compilers import require_met
from tlx_optim.ir.programs import has_average, takes_norms
from tlx_optim.ir.rule import MatrixRule, Rule, returned_dict, rule_name, spans_weights
from tlx_optim.ir.update import FULL, SLOT_DTYPES, Storage, Update
from tlx_optim.kernels.base import PATHS
from tlx_optim.loss_scale import LossScale, checked_loss_scale
from tlx_optim.state.rates import GraphRate, check_graph_rate
from tlx_optim.state.record import Record
from tlx_optim.state.settings import Arithmetic, Group, LearningRate, Settings, lr_value

#: What `grad_clip=` holds: clips, `GradClip`s and bare functions, in the order that they run.
Hooks = tuple[Callable[..., Any], ...]
_RULE = attrgetter("rule")


@dataclass
class FixedOptions:
    """The keywords of `Optimizer` that cannot be set once it is built."""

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
        every = self.param_sync_iter
        if every is not None:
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


def checked_hooks(grad_clip: Clips) -> Hooks:
    if grad_clip is None:
        return ()
    listed = isinstance(grad_clip, Iterable) and not isinstance(grad_clip, str)
    hooks: tuple[Any, ...] = tuple(grad_clip) if listed else (grad_clip,)  # type: ignore[arg-type]
    for hook in hooks:
        if isinstance(hook, type):
            raise TypeError(f"grad_clip takes an instance, not the class {hook.__name__}")
        if not callable(hook):
            raise TypeError(
                f"grad_clip takes a clip such as ClipByGlobalNorm(1.0), or a list of them; "
                f"got {hook!r}"
            )
    return hooks


class Clipping:
    """The hooks of one update. A built-in clip that comes last is folded into the kernels."""

    def __init__(self, hooks: Hooks, max_grad_norm: float, has_sums: bool) -> None:
        self.hooks, self.inputs = hooks, (max_grad_norm, has_sums)
        #: The hooks that run before the kernels, and make new gradients.
        self.early: list[Any] = list(hooks)
        if max_grad_norm:
            self.early.append(ClipByGlobalNorm(max_grad_norm))
        last = type(self.early[-1]) if self.early else None
        # ClipGradByNorm needs each gradient's norm first, so it runs before a rule's sums.
        can_fold = last in BUILT_IN_CLIPS and not (has_sums and last is ClipGradByNorm)
        self.folded = self.early.pop() if can_fold else None
        self.transform = self.folded._transform if self.folded else None

    def as_argument(self) -> Clips:
        """Returns the hooks as `grad_clip=` takes them: None, one hook, or a list."""
        return list(self.hooks) if len(self.hooks) > 1 else next(iter(self.hooks), None)


class Recipe:
    """An optimizer's settings, clips and options.

    Once a compiled step holds them, each change that the step would miss is refused.
    """

    #: Whether `from_native` has turned the rates that weights carry into those of groups.
    groups_have_weight_rates = False

    def __init__(self, settings: Settings, hooks: Hooks, options: FixedOptions) -> None:
        self.settings, self.options = settings, options
        self._check_in_backward(hooks, settings)
        self.clipping = Clipping(hooks, *_clipping_inputs(settings))
        #: Whether some group's rule takes sums over all weights, or keeps shared numbers.
        self.has_sums = self.clipping.inputs[1]
        #: Replaced by every change that may give a group other slots.
        self.form = object()
        #: The last result of `rates`, while that is known to hold because no function gave one.
        self.fixed_rates: list[float] | None = None
        self._edits = 0
        #: The arithmetic of each group that a compiled step holds.
        self.traced: dict[int, Arithmetic] = {}
        self.graph_rates: dict[int, GraphRate] = {}
        #: Whether a compiled step holds the rates themselves, or their formulas.
        self.has_fixed_rates = False

    def __reduce__(self) -> tuple[object, ...]:
        # No compiled step refers to the copy, so it starts untraced.
        return Recipe, (self.settings, self.clipping.hooks, self.options)

    def update_of(self, record: Record) -> Update:
        options, group = self.options, self.settings.groups[record.group]
        return record.update_in(group, options.ema, options.storage, self.clipping.transform)

    def rates(self, value_of: Callable[[LearningRate], float] = lr_value) -> list[float]:
        """Each group's learning rate now. A function that groups share is called once."""
        if self.fixed_rates is not None:
            return self.fixed_rates
        edits, shared, rates, called = self._edits, self.settings.lr, [], {}
        for own, _ in self.settings.groups:
            lr = own.get("lr", shared)
            if callable(lr):
                if id(lr) not in called:
                    called[id(lr)] = value_of(lr)
                lr = called[id(lr)]
            rates.append(lr * own.get("lr_scale", 1.0))
        if not called:
            self.fixed_rates = rates
            if self._edits != edits:  # A signal handler has set a rate meanwhile.
                self.fixed_rates = None
        return rates

    def keeps_average(self) -> bool:
        rules = (group.rule for group in self.settings.groups)
        return self.options.ema is not None or any(has_average(Update(rule)) for rule in rules)

    def tells_members_apart(self, rule: Rule) -> bool:
        """Whether a group with this rule updates a stack differently from one large weight."""
        if ClipGradByNorm in map(type, self.clipping.hooks):
            return True
        if isinstance(rule, MatrixRule):
            return rule._forced_kind() is not False
        return takes_norms(Update(rule))

    def first_shared_numbers(self) -> dict[str, float]:
        return dict(self._summing_rules()[0].shared_numbers()) if self.has_sums else {}

    def summing_rule(self) -> Rule:
        """Returns the rule that turns the sums over all weights into the next shared numbers."""
        first, *others = self._summing_rules()
        settings = returned_dict(first, "shared_settings", first.shared_settings())
        for other in others:
            if type(other) is not type(first):
                raise ValueError(
                    f"{rule_name(first)} and {rule_name(other)} both keep numbers for the whole "
                    "optimizer, so they cannot be groups of one. Build an optimizer for each."
                )
            for name, value in other.shared_settings().items():
                if value != settings[name]:
                    raise ValueError(
                        f"{rule_name(first)} has one {name} for all weights, but its groups have "
                        f"{settings[name]} and {value}. Give all groups the same value."
                    )
        return first

    def _summing_rules(self) -> list[Rule]:
        return [group.rule for group in self.settings.groups if spans_weights(group.rule)]

    def check(self, settings: Settings) -> None:
        """Raises if the optimizer cannot take on `settings`."""
        self._check_in_backward(self.clipping.hooks, settings)
        if self.has_fixed_rates:
            if _as_traced(settings) != _as_traced(self.settings):
                raise RuntimeError(
                    "these settings are not those that this optimizer's update was traced with. "
                    "Load before the first update, or build the optimizer as the saved run had it."
                )
            return
        for index in self.traced:
            group = settings.groups[index] if index < len(settings.groups) else None
            self._check_traced_group(index, group, settings.lr)

    def check_for_graph(self, settings: Settings) -> None:
        """Raises if a step with `settings` needs Python, which a graph does not run."""
        step = "a step with capturable=True" if self.options.capturable else "a compiled step"
        if self.options.on_nonfinite == "raise":
            raise ValueError(
                f'{step} cannot raise from inside its graph: use on_nonfinite="skip" and read '
                "opt.skipped_steps"
            )
        if self.options.kernel not in ("auto", "ops"):
            raise ValueError(
                f"kernel={self.options.kernel!r} does not exist inside {step}, where the "
                'rule becomes part of your graph: use kernel="auto"'
            )
        for source in settings.lr_sources():
            check_graph_rate(source)

    def set_settings(self, settings: Settings, keeps_form: bool = False) -> None:
        """`keeps_form` vouches that the rules differ only in numbers that switch nothing."""
        if self.traced or self.has_fixed_rates or self.options.in_backward:
            self.check(settings)
        old = self.settings
        if not keeps_form and (settings.rule is not old.rule or settings.groups is not old.groups):
            self.form, inputs = object(), _clipping_inputs(settings)
            if inputs != self.clipping.inputs:
                self.clipping, self.has_sums = Clipping(self.clipping.hooks, *inputs), inputs[1]
        self.settings, self.fixed_rates = settings, None
        self._edits += 1
        for index, rate in self.graph_rates.items():
            rate.follow(settings.groups[index], settings.lr)

    def set_group(self, index: int, group: Group) -> None:
        if index in self.traced:
            self._check_traced_group(index, group, self.settings.lr)
        self.settings.groups[index], self.fixed_rates, self.form = group, None, object()
        self._edits += 1
        if index in self.graph_rates:
            self.graph_rates[index].follow(group, self.settings.lr)

    def set_hooks(self, hooks: Hooks) -> None:
        if self.traced:
            raise RuntimeError("grad_clip cannot change once a compiled step holds it")
        self._check_in_backward(hooks, self.settings)
        self.clipping = Clipping(hooks, *self.clipping.inputs)

    def note_traced(self, groups: Iterable[int], *, fixes_rates: bool = False) -> None:
        """Records that a compiled step now holds the arithmetic of these groups."""
        self.traced |= {index: self.settings.groups[index].arithmetic for index in groups}
        self.has_fixed_rates |= fixes_rates

    def graph_rate(self, index: int, backend: Backend, like: Tensor) -> GraphRate:
        if index not in self.graph_rates:
            rate = GraphRate(backend, like)
            rate.follow(self.settings.groups[index], self.settings.lr)
            self.graph_rates[index] = rate
        return self.graph_rates[index]

    def _check_in_backward(self, hooks: Hooks, settings: Settings) -> None:
        if not self.options.in_backward:
            return
        if settings.rule._max_grad_norm():
            raise _needs_all("max_grad_norm")
        for group in settings.groups:
            if spans_weights(group.rule):
                raise _needs_all(rule_name(group.rule))
        for hook in hooks:
            if type(hook) not in (ClipGradByValue, ClipGradByNorm):
                raise _needs_all(f"grad_clip={hook!r}")

    def _check_traced_group(self, index: int, group: Group | None, shared: LearningRate) -> None:
        if group is None or group.arithmetic != self.traced[index]:
            note = " With capturable=True, every step is one." if self.options.capturable else ""
            raise RuntimeError(
                "this optimizer runs in a compiled step, which holds its hyperparameters as "
                f"they were when it was traced. Only learning rates can change now.{note}"
            )
        check_graph_rate(group.overrides.get("lr", shared), self.graph_rates[index])


def _clipping_inputs(settings: Settings) -> tuple[float, bool]:
    has_sums = any(map(spans_weights, map(_RULE, settings.groups)))
    return settings.rule._max_grad_norm(), has_sums


def _as_traced(settings: Settings) -> object:
    return settings.scaled_sources(), [group.arithmetic for group in settings.groups]
