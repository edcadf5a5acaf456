"""The one optimizer API."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from tlx_optim.clip import ClipByGlobalNorm, Clips
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Gradient, Param, Params, Tensor
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.compilers import (
    admit,
    inside_compilers,
    outside_compilers,
    refuse_baked_rate,
)
from tlx_optim.interface.registry import backends_in_use, environment_choice, get_backend
from tlx_optim.loss_scale import LossScale
from tlx_optim.param_groups import ParamGroup, add_group, add_params
from tlx_optim.rule import (
    Rule,
    check_rule,
    hyperparameters,
    our_spelling,
    rule_name,
    unknown_argument,
)
from tlx_optim.state.algorithms import CLASSES, is_ours, register
from tlx_optim.state.recipe import Policy, Recipe
from tlx_optim.state.restore import prepare_load, renamed
from tlx_optim.state.settings import LearningRate, Settings
from tlx_optim.state.snapshot import as_tensor, config_of, state_of
from tlx_optim.state.store import NO_NORM, Counters, Store
from tlx_optim.step.averaging import averaged
from tlx_optim.step.clipping import checked_hooks
from tlx_optim.step.explain import explain
from tlx_optim.step.fronts import Fronts
from tlx_optim.step.gradients import Gradients
from tlx_optim.step.graph import check_recipe
from tlx_optim.step.pairs import unzip
from tlx_optim.step.stats import stats_of
from tlx_optim.step.stepper import Stepper
from tlx_optim.weights import named_weights

#: The keyword arguments that every optimizer takes. `Optimizer` describes them.
OPTIONS = ("params", "backend", "convention", *(x.name for x in dataclasses.fields(Policy)))
#: Those that users' subclasses may have had as attributes of their own before we did.
_LATER_OPTIONS = ("ema", "stats", "slot_dtype", "residual", "in_backward", "capturable")
_ALL_AT_ONCE = (
    "in_backward=True saves no memory here, since all these gradients exist already: call "
    "opt.step(loss)"
)


class _UnlessHyperparameter:
    """A method whose name a user's rule may have given to a hyperparameter before we had it."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, optimizer: Optimizer | None, owner: type) -> Any:
        name = self._method.__name__
        if optimizer is not None and name in hyperparameters(optimizer._recipe.settings.rule):
            return getattr(optimizer._recipe.settings.rule, name)
        return self._method.__get__(optimizer, owner)


class Optimizer:
    """Applies a `Rule` to the weights of any framework. It is the base of every optimizer.

    The rule's hyperparameters are attributes, and may be set between steps, as may `lr` and
    `grad_clip`. The built-in optimizers all have the hyperparameter `maximize`: with True, each
    gradient is negated, after the clip and before the weight decay.

    Args:
        rule: The algorithm and its hyperparameters. A built-in optimizer makes its own.
        lr: A number, a schedule, or a function with no arguments. It is read on every update;
            reading never advances a schedule.
        grad_clip: A clip or a hook, or a list of them, which run in order over all groups. See
            `GradClip`. A bare function gets the weights and edits their `.grad`, on torch and
            Paddle.
        params: Weights, a dict of name to weight, a model, or a list of groups: dicts of "params"
            and the settings to override. Needed for groups, and for `backward` and `step`. With it,
            other weights are refused.
        backend: The framework's name. Without it `TL_BACKEND` decides, or else the weights' type.
        kernel: "auto", or the path to insist on: "generated" for one pass over memory, "native" for
            the framework's optimizer kernels, or "ops" for its ordinary operations.
        convention: Whose arithmetic to follow: "torch", "keras", "paddle", "mindspore" or "optax".
            None is the rule's, "torch" by default. It changes the formula, not the defaults.
        on_nonfinite: What a NaN or an infinity in a gradient does: "propagate" to the weights,
            "skip" the step, or "raise" a `NonFiniteGradientError`.
        sparse: "dense" treats a sparse gradient as its dense form; "rows" updates its rows only.
        loss_scale: "dynamic" or a `LossScale`, for float16 training.
        param_sync_iter: On Jittor under MPI, the updates between broadcasts of the weights (10000).
        ema: The decay of a moving average of the weights, such as 0.999, for `averaged()`.
        stats: Whether to measure each update, for `stats()`.
        slot_dtype: How slots are stored: "float32", or in less memory "bfloat16" or "int8".
        residual: With False, half-precision weights are rounded stochastically, and keep no float32
            residual.
        in_backward: On torch and Paddle, `step(loss)` updates each weight once its gradient is
            ready, and frees that. A backward pass that fails leaves a partial update.
        capturable: On torch, keep the counts and rates on the device, for a CUDA graph. All the
            weights must be on one device.
        **unknown: Any other keyword is a TypeError, which gives our name for another library's.
    """

    def __init__(
        self,
        rule: Rule,
        lr: LearningRate = 0.001,
        grad_clip: Clips = None,
        *,
        params: Any = None,
        backend: str | None = None,
        kernel: str = "auto",
        convention: str | None = None,
        on_nonfinite: str = "propagate",
        sparse: str = "dense",
        loss_scale: LossScale | str | None = None,
        param_sync_iter: int | None = None,
        ema: float | None = None,
        stats: bool = False,
        slot_dtype: str = "float32",
        residual: bool = True,
        in_backward: bool = False,
        capturable: bool = False,
        **unknown: Any,
    ) -> None:
        check_rule(rule)
        self._name = rule_name(rule) if type(self) is Optimizer else type(self).__name__
        for key in unknown:
            raise TypeError(unknown_argument(self._name, key, _argument_names(rule)))
        if convention is not None:
            rule = dataclasses.replace(rule, convention=convention)
        settings, hooks = Settings.checked(rule, lr, [{}]), checked_hooks(grad_clip)
        policy = Policy(
            kernel, on_nonfinite, sparse, loss_scale, param_sync_iter, ema, stats,  # type: ignore[arg-type]
            slot_dtype, residual, in_backward, capturable,
        )  # fmt: skip
        name = environment_choice() if backend is None else backend
        chosen = None if name is None else policy.checked_backend(get_backend(name))
        self._recipe = Recipe(settings, hooks, policy)
        if policy.capturable:
            check_recipe(self._recipe, settings)
        self._start(chosen)
        admit(type(self))
        if params is not None:
            add_params(self._stepper, params)

    def _start(self, backend: Backend | None) -> None:
        """Take a new state, with no weights."""
        loss_scale = self._recipe.policy.loss_scale
        self._store = Store(backend, loss_scale.initial_scale if loss_scale else 1.0)
        self._stepper = Stepper(self._recipe, self._store)
        self._views: list[ParamGroup] = []
        self._fronts = Fronts(self._store)
        self._gradients = Gradients(self._stepper, self._fronts)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls)

    # Gradients, then an update

    @outside_compilers
    def record(self) -> AbstractContextManager[None]:
        """A block in which to compute a loss that is then passed as a tensor.

        TensorFlow and MindSpore need it, and JAX takes only a function. Elsewhere it does nothing.
        """
        return self._on_each_backend(lambda backend: backend.recording())

    @outside_compilers
    def gradient(self, loss: Any, weights: Any = None, return_grad: bool = True) -> Any:
        """Differentiate a loss. No `.grad` is changed.

        Args:
            loss: A function with no arguments that returns a tensor of one element, or that tensor.
                For a tensor, see `record`.
            weights: A list, a dict of name to weight, or a model; by default `params`.
            return_grad: With False the gradients are only kept, for an `apply_gradients()` with no
                pairs.

        Returns:
            A list of fresh gradients in the order of `weights`, with None for an unused or frozen
            weight. None with `return_grad=False`.
        """
        return_grad = arguments.flag("return_grad", return_grad)
        grads = self.value_and_gradient(loss, weights)[1]
        return grads if return_grad else None

    @outside_compilers
    def value_and_gradient(self, fn: Any, weights: Any = None) -> tuple[Tensor, list[Gradient]]:
        """As `gradient`, but it gives the loss too.

        Args:
            fn: A function with no arguments that returns the loss.
            weights: A list, a dict of name to weight, or a model; by default `params`.

        Returns:
            The loss, and the list of gradients.
        """
        return self._differentiate(inside_compilers(fn), weights)

    @outside_compilers
    def apply_gradients(
        self, grads_and_vars: Iterable[Any] | None = None, closure: Callable[[], Any] | None = None
    ) -> Any:
        """Update each weight from its gradient, and leave the gradients as they are.

        A call that raises changes nothing.

        Args:
            grads_and_vars: Pairs of (gradient, weight). A None gradient or a frozen weight gets no
                update and no decay. By default those of the last `gradient()`, or else those of
                `backward()`.
            closure: A function with no arguments, which runs first, with gradients enabled.

        Returns:
            What `closure` returned, or None.
        """
        loss = None if closure is None else self._run_closure(inside_compilers(closure))
        pairs = self._gradients.last() if grads_and_vars is None else unzip(grads_and_vars)
        self._fronts.take_edits()
        if pairs is not None:
            if self._recipe.policy.in_backward:
                self._stepper.doubts.warn_once("in_backward", _ALL_AT_ONCE)
            self._stepper.step(*pairs, then=self._gradients.forget_last)
        else:
            self._gradients.with_sums(self._apply_sums)
        self._fronts.show()
        return loss

    # The stepping style

    @outside_compilers
    def backward(self, loss: Any) -> Any:
        """Add a loss's gradients to those kept for `step`. Needs `params`.

        On torch and Paddle the sums show in `.grad` until the step, with no loss scale, and an edit
        of `.grad` counts. Those of half-precision weights keep float32's precision.

        Args:
            loss: A function or a tensor, as for `gradient`.

        Returns:
            The loss, as a tensor.
        """
        return self._gradients.with_sums(self._gradients.accumulate, inside_compilers(loss))

    @outside_compilers
    def step(self, loss: Any = None) -> Any:
        """Apply and clear what `backward` has summed. Needs `params`.

        If the update raises, the sums are dropped where a retry would count `loss` twice, or would
        meet the same non-finite gradient again. On torch and Paddle, gradients that were in `.grad`
        before the first `backward` are an error.

        Args:
            loss: A function or a tensor, to pass to `backward` first.

        Returns:
            The loss as a tensor, or None if none was passed.
        """
        gradients = self._gradients
        if self._recipe.policy.in_backward and loss is not None:
            with self._fronts.changing():
                return gradients.with_sums(gradients.apply_as_they_come, inside_compilers(loss))
        value = gradients.with_sums(
            gradients.step, lambda: None if loss is None else self.backward(loss)
        )
        self._fronts.show()
        return value

    @outside_compilers
    def zero_grad(self) -> None:
        """Drop the gradients that wait for an update. On torch and Paddle, clear `.grad` too."""
        self._gradients.with_sums(self._gradients.zero)

    @outside_compilers
    def clip_grad_norm(self, max_norm: float, norm_type: float = 2) -> Any:
        """Scale what `backward` has summed, as `ClipByGlobalNorm` does.

        Args:
            max_norm: The largest joint norm to let through.
            norm_type: The order of the norm: 1, 2 or infinity.

        Returns:
            The joint norm before the clip, as a tensor.
        """
        max_norm = arguments.real("max_norm", max_norm, above=0, finite=False)
        norm = self._gradients.with_sums(
            self._gradients.clip, ClipByGlobalNorm(max_norm, norm_type)
        )
        if self._store.trace() is None:
            self._store.cells.grad_norm.set(norm)
        return norm

    @outside_compilers
    def find_grad(self, weight: Param) -> Gradient:
        """What `backward` has summed for a weight, with no loss scale; or None.

        Args:
            weight: One of `params`.
        """
        return self._gradients.with_sums(self._gradients.accumulated, weight)

    @property
    def param_groups(self) -> list[ParamGroup]:
        """Each group as a live mapping of "params", "lr", "lr_scale" and the hyperparameters."""
        self._fronts.take_edits()
        count = len(self._recipe.settings.groups)
        self._views += [ParamGroup(self._stepper, i) for i in range(len(self._views), count)]
        return self._views[:count]

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Add a group of weights, which start at step 1.

        Args:
            group: A dict of "params" and the settings to override: "lr" or "lr_scale", any
                hyperparameter, and "optimizer" for another algorithm.
        """
        with self._fronts.changing():
            add_group(self._stepper, group)

    # Averages and statistics

    @_UnlessHyperparameter
    @outside_compilers
    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the model holds its averaged weights: `ema=`'s, or else the rule's.

        It gets its own back bit for bit, after an exception too. A step inside is an error.
        Buffers are neither averaged nor put back: a batch norm keeps the statistics that it took
        with the trained weights, unless you run the model in training mode inside the block.
        """
        self._fronts.take_edits()
        return averaged(self._recipe, self._store)

    @_UnlessHyperparameter
    @outside_compilers
    def stats(self) -> dict[str, dict[str, float]]:
        """The 2-norms of each weight in the last update. Needs `stats=True`.

        Returns:
            For each weight, by its name or else its position: "weight_norm" before the update,
            "grad_norm" before any clip, and "update_norm".
        """
        if not self._recipe.policy.stats:
            raise RuntimeError("nothing is measured unless the optimizer is built with stats=True")
        self._store.require_eager("reading stats()")
        return stats_of(self._store)

    # Settings and counters

    @property
    def lr(self) -> LearningRate:
        """The learning rate, schedule or function that groups share."""
        self._fronts.take_edits()
        if not callable(lr := self._recipe.settings.lr):
            refuse_baked_rate("opt.lr")
        return lr

    @lr.setter
    @outside_compilers
    def lr(self, lr: LearningRate) -> None:
        with self._fronts.changing():
            self._set_settings(self._recipe.settings.with_shared_lr(lr))
            self._store.stopped_rates.pop(None, None)

    @property
    @outside_compilers
    def current_lr(self) -> float:
        """The value of `lr` now, or the first group's if every group has its own."""
        self._store.require_eager("reading current_lr")
        self._fronts.take_edits()
        return self._recipe.settings.current_lr()

    @property
    def grad_clip(self) -> Clips:
        """The clip or hook, a list if there are several, or None. It may be set between steps."""
        hooks = self._recipe.clipping.hooks
        return list(hooks) if len(hooks) > 1 else next(iter(hooks), None)

    @grad_clip.setter
    def grad_clip(self, grad_clip: Clips) -> None:
        self._store.require_eager("changing grad_clip")
        self._recipe.set_hooks(checked_hooks(grad_clip))

    @property
    def iterations(self) -> int:
        """The updates made so far."""
        return int(self._counters().iterations)

    @property
    def skipped_steps(self) -> int:
        """The updates left out because a gradient was not finite."""
        return int(self._counters().skipped_steps)

    @property
    def grad_norm(self) -> float | None:
        """The norm that the last global clip measured, before clipping; None if there was none."""
        norm = float(self._counters().grad_norm)
        return None if norm == NO_NORM else norm

    @property
    def current_loss_scale(self) -> float:
        """What the loss is multiplied by now; 1 with no `loss_scale`."""
        return float(self._counters().loss_scale)

    def explain(self) -> str:
        """The backend, the device, and which kernel serves which weights and why.

        Under a matrix rule, or with stacks, it also lists each weight's rule and its shape as that
        rule sees it.
        """
        self._fronts.take_edits()
        # In a backward pass, each weight has a plan of its own.
        last = (
            None if self._recipe.policy.in_backward else next(iter(self._stepper.plans.plans), None)
        )
        return explain(self._name, self._recipe, self._store, last)

    def __getattr__(self, name: str) -> Any:
        if "_recipe" in vars(self) and name in hyperparameters(self._recipe.settings.rule):
            return getattr(self._recipe.settings.rule, name)
        if "_recipe" in vars(self) and name == "ema":
            return self._recipe.policy.ema
        hint = ". For optax's form, call tlx_optim.to_native(opt)" * (name in ("init", "update"))
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        if "_recipe" in vars(self):
            settings = self._recipe.settings
            if name in hyperparameters(settings.rule):
                with self._fronts.changing():
                    self._set_settings(self._recipe.settings.with_shared(**{name: value}))
                return
            ours = is_ours(type(self))
            if name in OPTIONS and (ours or name not in _LATER_OPTIONS):
                raise ValueError(f"{name} is fixed when the optimizer is built")
            # A subclass may have attributes of its own. On ours, a new one is a slip.
            is_new = ours and not name.startswith("_") and not hasattr(type(self), name)
            if is_new or our_spelling(name, _argument_names(settings.rule)):
                raise ValueError(unknown_argument(self._name, name, _argument_names(settings.rule)))
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        self._fronts.take_edits()
        settings = {"lr": self._recipe.settings.lr, **hyperparameters(self._recipe.settings.rule)}
        return f"{self._name}({', '.join(f'{key}={value!r}' for key, value in settings.items())})"

    # State

    def get_config(self) -> dict[str, Any]:
        """How to build this optimizer, as JSON data that `tlx_optim.from_config` reads."""
        self._fronts.take_edits()
        return self._config(self._recipe.settings)

    def _config(self, settings: Settings) -> dict[str, Any]:
        if type(self) is Optimizer:
            raise ValueError(
                f"a config cannot hold {self._name}: give the rule an Optimizer subclass"
            )
        named = CLASSES.get(self._name.lower(), type(self))
        if named is not type(self) and (is_ours(named) or is_ours(type(self))):
            owner = "tlx_optim" if is_ours(named) else named.__module__
            raise ValueError(
                f"a config with this class's name would build {owner}.{named.__name__}: give your "
                "own class another name"
            )
        config = config_of(self._name, settings, self._recipe, self._store)
        # JSON has no tuples. A user's class may need its own as they are.
        for entries in [config, *config.get("groups", ())] if is_ours(type(self)) else ():
            entries.update({key: list(x) for key, x in entries.items() if type(x) is tuple})
        return config

    def state_dict(self, *, as_tensors: bool = False) -> dict[str, Any]:
        """Settings, schedule positions, counts and slots, as plain data and NumPy arrays.

        It holds the built-in clips, and only the names of your own hooks. While sums of `backward`
        wait for a step, it is an error.

        Args:
            as_tensors: Whether the slots are the framework's tensors instead, which its own loader
                takes: `torch.load` refuses NumPy arrays.
        """
        with self._store.lock:
            self._gradients.require_no_sums("the state")
            state, backend = self._deferred_state(), self._store.backend
            for entry in state["weights"]:
                entry["slots"] = {name: slot.read() for name, slot in entry["slots"].items()}
            self._store.require_no_step_since(state["iterations"])
        if arguments.flag("as_tensors", as_tensors):
            for entry in filter(lambda entry: entry["slots"], state["weights"]):
                if backend is None:
                    raise ValueError("as_tensors needs a framework: pass backend= or params=")
                entry["slots"] = {k: as_tensor(backend, v) for k, v in entry["slots"].items()}
        return state

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        *,
        names: Mapping[str, str] | None = None,
        weights: Any = None,
    ) -> None:
        """Go on from a saved state. One that is refused changes nothing.

        Weights are matched by name, even under a wrapper's prefix such as "module.". Weights with
        no names are matched by order. Where that could swap two of them, it is an error.

        Args:
            state: The `state_dict()` of the same algorithm, on any backend. Its hyperparameters
                and clips replace this optimizer's.
            names: Maps the name of a weight in the state to its name here.
            weights: This optimizer's weights in the order of `state["weights"]`, in place of any
                other matching.
        """
        if names is not None and weights is not None:
            raise TypeError("pass names= or weights=, and not both")
        params = None if weights is None else [x for _, x in named_weights(weights, "weights")]
        self._prepare_load(state if names is None else renamed(state, names), params)()

    def _deferred_state(self) -> dict[str, Any]:
        self._fronts.take_edits()
        state = state_of(self._name, self._recipe, self._store)
        if self._stepper.stopped_groups() or any(x._is_scheduled() for x in self._fronts.all()):
            state["lr_scheduler"] = True
        return state

    def _prepare_load(self, state: Mapping[str, Any], params: Params | None) -> Callable[[], None]:
        self._fronts.take_edits()
        load = prepare_load(self._name, self._stepper, state, params, self._fronts.all())

        def commit() -> None:
            with self._store.lock:
                load()
                self._fronts.show(loaded=True)
            self._gradients.clear()

        def commit_alone() -> None:
            with uninterrupted():
                self._gradients.with_sums(commit)

        return commit_alone

    def _apply_sums(self) -> None:
        if not self._gradients.has_accumulated():
            raise RuntimeError(
                "there are no gradients to apply: pass (gradient, weight) pairs, or call "
                "gradient() first"
            )
        self._gradients.apply_accumulated()

    @outside_compilers
    def _counters(self) -> Counters:
        self._store.require_eager("reading an optimizer's state")
        return self._store.counters()

    def _set_settings(self, settings: Settings) -> None:
        self._store.require_eager("changing an optimizer's settings")
        self._recipe.set_settings(settings)

    @contextmanager
    def _on_each_backend(
        self, context: Callable[[Backend], AbstractContextManager[Any]]
    ) -> Iterator[None]:
        """Before the first weight is seen, any framework that is imported may be the one."""
        backend = self._store.backend
        with ExitStack() as stack:
            for each in backends_in_use() if backend is None else [backend]:
                stack.enter_context(context(each))
            yield

    def _differentiate(self, loss: Any, weights: Any) -> tuple[Tensor, list[Gradient]]:
        store = self._store
        if weights is not None:
            return self._gradients.fresh(loss, named_weights(weights, "weights"))
        if not store.closed:
            raise TypeError("pass the weights, or build the optimizer with params=")
        return self._gradients.fresh(
            loss, [(record.name, record.param) for record in store.records.values()]
        )

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        if not callable(closure):
            raise TypeError(f"closure must be a function with no arguments, got {closure!r}")
        with self._on_each_backend(lambda backend: backend.gradients_enabled()):
            return closure()


def _argument_names(rule: Rule) -> list[str]:
    return ["lr", *hyperparameters(rule), "grad_clip", *OPTIONS]
