"""The one optimizer API."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from tlx_optim.clip import ClipByGlobalNorm, Clips
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Gradient, Loss, Param, Params, Tensor, WeightSource
from tlx_optim.common.arguments import our_spelling, unknown_argument
from tlx_optim.common.signals import uninterrupted
from tlx_optim.common.traced_settings import with_traced
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.compilers import (
    admit,
    inside_compilers,
    outside_compilers,
    refuse_baked_rate,
)
from tlx_optim.interface.registry import backends_in_use, environment_choice, get_backend
from tlx_optim.ir.rule import Rule, check_rule, hyperparameters, rule_name
from tlx_optim.loss_scale import LossScale
from tlx_optim.param_groups import ParamGroup, add_group, add_params
from tlx_optim.state.algorithms import CLASSES, is_ours, register
from tlx_optim.state.recipe import FixedOptions, Recipe, checked_hooks
from tlx_optim.state.restore import prepare_restore, renamed
from tlx_optim.state.settings import LearningRate, Settings
from tlx_optim.state.snapshot import Data, as_tensor, config_of, snapshot
from tlx_optim.state.store import NO_NORM, Counters, Store
from tlx_optim.step.averaging import averaged
from tlx_optim.step.explain import explain
from tlx_optim.step.gradients import Gradients
from tlx_optim.step.pairs import unzip
from tlx_optim.step.stats import stats_of
from tlx_optim.step.taking import StepRequest, take_step
from tlx_optim.weights import NamedWeight, named_weights

#: The keyword arguments that every optimizer takes. `Optimizer` describes them.
OPTIONS = ("params", "backend", "convention", *(x.name for x in dataclasses.fields(FixedOptions)))
_ALL_AT_ONCE = (
    "in_backward=True saves no memory here, since all these gradients exist already: call "
    "opt.step(loss)"
)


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
        convention: Whose arithmetic to follow: "torch", "keras", "paddle", "mindspore", "optax" or
            "mlx". None is the rule's, "torch" by default. It changes the formula, not the defaults.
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

    Example:
        >>> import torch, tlx_optim
        >>> model = torch.nn.Linear(2, 1)
        >>> opt = tlx_optim.AdamW(0.01, grad_clip=tlx_optim.ClipByGlobalNorm(1.0))
        >>> weights = list(model.parameters())
        >>> grads = opt.gradient(lambda: model(torch.ones(2)).square().sum(), weights)
        >>> opt.apply_gradients(zip(grads, weights))
        >>> opt.iterations
        1
    """

    def __init__(
        self,
        rule: Rule,
        lr: LearningRate = 0.001,
        grad_clip: Clips = None,
        *,
        params: WeightSource = None,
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
        name = rule_name(rule) if type(self) is Optimizer else type(self).__name__
        for key in unknown:
            raise TypeError(unknown_argument(name, key, _argument_names(rule)))
        if convention is not None:
            rule = dataclasses.replace(rule, convention=convention)
        lr = with_traced({"lr": lr})["lr"]
        settings, hooks = Settings.checked(rule, lr, [{}]), checked_hooks(grad_clip)
        options = FixedOptions(
            kernel, on_nonfinite, sparse, loss_scale, param_sync_iter, ema, stats,  # type: ignore[arg-type]
            slot_dtype, residual, in_backward, capturable,
        )  # fmt: skip
        backend = environment_choice() if backend is None else backend
        chosen = None if backend is None else options.checked_backend(get_backend(backend))
        recipe = Recipe(settings, hooks, options)
        if options.capturable:
            recipe.check_for_graph(settings)
        self._use_store(Store(name, recipe, chosen))
        admit(type(self))
        if params is not None:
            add_params(self._store, params)
        if self._store.backend is None or not self._store.backend.has_pure_steps:
            self._store.settings.require_numbers()

    def _use_store(self, store: Store) -> None:
        self._store, self._gradients = store, Gradients(store)
        self._live_groups: list[ParamGroup] = []

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls)

    # Gradients, then an update

    @outside_compilers
    def record(self) -> AbstractContextManager[None]:
        """A block in which to compute a loss that is then passed as a tensor.

        TensorFlow and MindSpore need it, and JAX takes only a function. Elsewhere it does nothing.

        Example:
            >>> import torch, tlx_optim
            >>> w = torch.tensor([3.0], requires_grad=True)
            >>> opt = tlx_optim.SGD(0.25, params=[w])
            >>> with opt.record():
            ...     loss = (w * w).sum()
            >>> opt.gradient(loss)
            [tensor([6.])]
        """
        return self._on_each_backend(lambda backend: backend.recording())

    @outside_compilers
    def gradient(self, loss: Loss, weights: WeightSource = None, return_grad: bool = True) -> Any:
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

        Example:
            >>> import torch, tlx_optim
            >>> w = torch.tensor([3.0], requires_grad=True)
            >>> opt = tlx_optim.SGD(0.25, params=[w])
            >>> opt.gradient(lambda: (w * w).sum())
            [tensor([6.])]
        """
        return_grad = arguments.flag("return_grad", return_grad)
        grads = self.value_and_gradient(loss, weights)[1]
        return grads if return_grad else None

    @outside_compilers
    def value_and_gradient(
        self, fn: Loss, weights: WeightSource = None
    ) -> tuple[Tensor, list[Gradient]]:
        """As `gradient`, but it gives the loss too.

        Args:
            fn: A function with no arguments that returns the loss.
            weights: A list, a dict of name to weight, or a model; by default `params`.

        Returns:
            The loss, and the list of gradients.

        Example:
            >>> import torch, tlx_optim
            >>> w = torch.tensor([3.0], requires_grad=True)
            >>> opt = tlx_optim.SGD(0.25, params=[w])
            >>> loss, grads = opt.value_and_gradient(lambda: (w * w).sum())
            >>> loss.item(), grads
            (9.0, [tensor([6.])])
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

        Example:
            >>> import numpy as np, tlx_optim
            >>> w = np.zeros(1)
            >>> opt = tlx_optim.SGD(0.5)
            >>> opt.apply_gradients([(np.ones(1), w)])
            >>> w
            array([-0.5])
        """
        loss = None if closure is None else self._run_closure(inside_compilers(closure))
        pairs = self._gradients.last() if grads_and_vars is None else unzip(grads_and_vars)
        if pairs is None:
            self._gradients.with_sums(self._apply_sums)
            return loss
        if self._store.options.in_backward:
            self._store.warn_once("in_backward", _ALL_AT_ONCE)
        take_step(self._store, StepRequest(*pairs, then=self._gradients.forget_last))
        return loss

    # The stepping style

    @outside_compilers
    def backward(self, loss: Loss) -> Tensor:
        """Add a loss's gradients to those kept for `step`. Needs `params`.

        On torch and Paddle the sums show in `.grad` until the step, with no loss scale, and an edit
        of `.grad` counts. Those of half-precision weights keep float32's precision.

        Args:
            loss: A function or a tensor, as for `gradient`.

        Returns:
            The loss, as a tensor.

        Example:
            >>> import torch, tlx_optim
            >>> w = torch.tensor([3.0], requires_grad=True)
            >>> opt = tlx_optim.SGD(0.25, params=[w])
            >>> for factor in (1, 2):
            ...     loss = opt.backward(lambda: (factor * w).sum())
            >>> opt.find_grad(w)
            tensor([3.])
        """
        return self._gradients.with_sums(self._gradients.accumulate, inside_compilers(loss))

    @outside_compilers
    def step(self, loss: Loss | None = None) -> Tensor | None:
        """Apply and clear what `backward` has summed. Needs `params`.

        If the update raises, the sums are dropped where a retry would count `loss` twice, or would
        meet the same non-finite gradient again. On torch and Paddle, gradients that were in `.grad`
        before the first `backward` are an error.

        Args:
            loss: A function or a tensor, to pass to `backward` first.

        Returns:
            The loss as a tensor, or None if none was passed.

        Example:
            >>> import torch, tlx_optim
            >>> w = torch.tensor([3.0], requires_grad=True)
            >>> opt = tlx_optim.SGD(0.25, params=[w])
            >>> loss = opt.step(lambda: (w * w).sum())
            >>> loss.item(), w.item()
            (9.0, 1.5)
        """
        gradients = self._gradients
        if self._store.options.in_backward and loss is not None:
            return gradients.with_sums(gradients.apply_as_they_come, inside_compilers(loss))
        return gradients.with_sums(
            gradients.step, lambda: None if loss is None else self.backward(loss)
        )

    @outside_compilers
    def zero_grad(self) -> None:
        """Drop the gradients that wait for an update. On torch and Paddle, clear `.grad` too.

        Example:
            >>> import torch, tlx_optim
            >>> w = torch.tensor([3.0], requires_grad=True)
            >>> opt = tlx_optim.SGD(0.25, params=[w])
            >>> loss = opt.backward(w.sum)
            >>> opt.zero_grad()
            >>> opt.find_grad(w) is None
            True
        """
        self._gradients.with_sums(self._gradients.zero)

    @outside_compilers
    def clip_grad_norm(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Scale what `backward` has summed, as `ClipByGlobalNorm` does.

        Args:
            max_norm: The largest joint norm to let through.
            norm_type: The order of the norm: 1, 2 or infinity.

        Returns:
            The joint norm before the clip, as a tensor.

        Example:
            >>> import torch, tlx_optim
            >>> w = torch.tensor([3.0], requires_grad=True)
            >>> opt = tlx_optim.SGD(0.25, params=[w])
            >>> loss = opt.backward(lambda: (w * w).sum())
            >>> opt.clip_grad_norm(1.0).item(), opt.find_grad(w)
            (6.0, tensor([1.0000]))
        """
        max_norm = arguments.real("max_norm", max_norm, above=0, finite=False)
        return self._gradients.with_sums(
            self._gradients.clip, ClipByGlobalNorm(max_norm, norm_type)
        )

    @outside_compilers
    def find_grad(self, weight: Param) -> Gradient:
        """What `backward` has summed for a weight, with no loss scale; or None.

        Args:
            weight: One of `params`.

        Example:
            >>> import torch, tlx_optim
            >>> w = torch.tensor([3.0], requires_grad=True)
            >>> opt = tlx_optim.SGD(0.25, params=[w])
            >>> loss = opt.backward(lambda: (w * w).sum())
            >>> opt.find_grad(w)
            tensor([6.])
        """
        return self._gradients.with_sums(self._gradients.accumulated, weight)

    @property
    def param_groups(self) -> list[ParamGroup]:
        """Each group as a live mapping of "params", "lr", "lr_scale" and the hyperparameters."""
        self._store.take_edits()
        count = len(self._store.settings.groups)
        self._live_groups += [
            ParamGroup(self._store, i) for i in range(len(self._live_groups), count)
        ]
        return self._live_groups[:count]

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Add a group of weights, which start at step 1.

        Args:
            group: A dict of "params" and the settings to override: "lr" or "lr_scale", any
                hyperparameter, and "optimizer" for another algorithm.

        Example:
            >>> import numpy as np, tlx_optim
            >>> opt = tlx_optim.AdamW(weight_decay=0.1, params=[np.zeros((2, 2))])
            >>> opt.add_param_group({"params": [np.zeros(2)], "weight_decay": 0})
            >>> [group["weight_decay"] for group in opt.param_groups]
            [0.1, 0.0]
        """
        add_group(self._store, group)

    # Averages and statistics

    @outside_compilers
    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the model holds its averaged weights: `ema=`'s, or else the rule's.

        It gets its own back bit for bit, after an exception too. A step inside is an error.
        Buffers are neither averaged nor put back: a batch norm keeps the statistics that it took
        with the trained weights, unless you run the model in training mode inside the block.

        Example:
            >>> import numpy as np, tlx_optim
            >>> w = np.zeros(1)
            >>> opt = tlx_optim.SGD(1.0, ema=0.75)
            >>> opt.apply_gradients([(np.ones(1), w)])
            >>> with opt.averaged():
            ...     print(w)
            [-0.25]
            >>> print(w)
            [-1.]
        """
        self._store.take_edits()
        return averaged(self._store)

    @outside_compilers
    def stats(self) -> dict[str, dict[str, float]]:
        """The 2-norms of each weight in the last update. Needs `stats=True`.

        Returns:
            For each weight, by its name or else its position: "weight_norm" before the update,
            "grad_norm" before any clip, and "update_norm".

        Example:
            >>> import numpy as np, tlx_optim
            >>> w = np.zeros(1)
            >>> opt = tlx_optim.SGD(0.5, stats=True, params={"w": w})
            >>> opt.apply_gradients([(np.ones(1), w)])
            >>> opt.stats()
            {'w': {'weight_norm': 0.0, 'grad_norm': 1.0, 'update_norm': 0.5}}
        """
        if not self._store.options.stats:
            raise RuntimeError("nothing is measured unless the optimizer is built with stats=True")
        self._store.require_eager("reading stats()")
        return stats_of(self._store)

    # Settings and counters

    @property
    def lr(self) -> Any:
        """The learning rate, schedule or function that groups share."""
        # It has the type that it was given, so `opt.lr.step()` must pass a type checker.
        self._store.take_edits()
        if not callable(self._store.settings.lr):
            refuse_baked_rate("opt.lr")
        return self._store.settings.lr

    @lr.setter
    @outside_compilers
    def lr(self, lr: LearningRate) -> None:
        with self._store.edit_settings() as edit:
            edit.set_lr(lr)

    @property
    @outside_compilers
    def current_lr(self) -> float:
        """The value of `lr` now, or the first group's if every group has its own."""
        self._store.require_eager("reading current_lr")
        self._store.take_edits()
        return self._store.settings.current_lr()

    @property
    def grad_clip(self) -> Clips:
        """The clip or hook, a list if there are several, or None. It may be set between steps."""
        return self._store.recipe.clipping.as_argument()

    @grad_clip.setter
    def grad_clip(self, grad_clip: Clips) -> None:
        with self._store.edit_settings() as edit:
            edit.set_hooks(checked_hooks(grad_clip))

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

        Example:
            >>> import numpy as np, tlx_optim
            >>> w = np.zeros(1)
            >>> opt = tlx_optim.SGD(0.5, kernel="ops")
            >>> opt.apply_gradients([(np.ones(1), w)])
            >>> print(opt.explain())
            SGD on numpy ..., kernel='ops'
            ops: numpy operations
              for 1 float64 values on cpu: weight 0
        """
        self._store.take_edits()
        return explain(self._store)

    def __getattr__(self, name: str) -> Any:
        if "_store" in vars(self):
            store = self._store
            if name in hyperparameters(store.settings.rule):
                return getattr(store.settings.rule, name)
            if name == "ema":
                return store.options.ema
            if name in store.recipe.first_shared_numbers():
                return self._shared_number(name)
        hint = ". For optax's form, call tlx_optim.to_native(opt)" * (name in ("init", "update"))
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def __setattr__(self, name: str, value: object) -> None:
        if "_store" not in vars(self) or name.startswith("_"):
            super().__setattr__(name, value)
            return
        store, known = self._store, _argument_names(self._store.settings.rule)
        if name in hyperparameters(store.settings.rule):
            with store.edit_settings() as edit:
                edit.set_settings(store.settings.with_shared(**{name: value}))
            return
        if name in OPTIONS:
            raise ValueError(f"{name} is fixed when the optimizer is built")
        if name in store.recipe.first_shared_numbers():
            raise ValueError(f"{name} is state that {store.name} computes, so it cannot be set")
        # A user's subclass may have attributes of its own. On our classes, a new one is a slip.
        if (is_ours(type(self)) and not hasattr(type(self), name)) or our_spelling(name, known):
            raise ValueError(unknown_argument(store.name, name, known))
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        self._store.take_edits()
        settings = {"lr": self._store.settings.lr, **hyperparameters(self._store.settings.rule)}
        listed = ", ".join(f"{key}={value!r}" for key, value in settings.items())
        return f"{self._store.name}({listed})"

    # State

    def get_config(self) -> Data:
        """How to build this optimizer, as JSON data that `tlx_optim.from_config` reads.

        Example:
            >>> import tlx_optim
            >>> config = tlx_optim.AdamW(3e-4, weight_decay=0.1).get_config()
            >>> config["optimizer"], config["lr"], config["weight_decay"]
            ('AdamW', 0.0003, 0.1)
        """
        self._store.take_edits()
        return self._config(self._store.settings)

    def _config(self, settings: Settings) -> Data:
        if type(self) is Optimizer:
            raise ValueError(
                f"a config cannot hold {self._store.name}: give the rule an Optimizer subclass"
            )
        named = CLASSES.get(self._store.name.lower(), type(self))
        if named is not type(self) and (is_ours(named) or is_ours(type(self))):
            owner = "tlx_optim" if is_ours(named) else named.__module__
            raise ValueError(
                f"a config with this class's name would build {owner}.{named.__name__}: give your "
                "own class another name"
            )
        config = config_of(self._store, settings)
        # JSON has no tuples. A user's class may need its own as they are.
        for entries in [config, *config.get("groups", ())] if is_ours(type(self)) else ():
            entries.update({key: _as_lists(x) for key, x in entries.items()})
        return config

    def state_dict(self, *, as_tensors: bool = False) -> Data:
        """Settings, schedule positions, counts and slots, as plain data and NumPy arrays.

        It holds the built-in clips, and only the names of your own hooks. While sums of `backward`
        wait for a step, it is an error.

        Args:
            as_tensors: Whether the slots are the framework's tensors instead, which its own loader
                takes: `torch.load` refuses NumPy arrays.

        Example:
            >>> import numpy as np, tlx_optim
            >>> w = np.zeros(1)
            >>> opt = tlx_optim.SGD(0.5, momentum=0.9)
            >>> opt.apply_gradients([(np.ones(1), w)])
            >>> (entry,) = opt.state_dict()["weights"]
            >>> entry["count"], entry["slots"]
            (1, {'momentum': array([1.])})
        """
        with self._store.lock:
            state, backend = self._snapshot("the state"), self._store.backend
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
        weights: WeightSource = None,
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

        Example:
            >>> import numpy as np, tlx_optim
            >>> w = np.zeros(1)
            >>> opt = tlx_optim.SGD(0.5, momentum=0.9)
            >>> opt.apply_gradients([(np.ones(1), w)])
            >>> resumed = tlx_optim.SGD(params=[w])
            >>> resumed.load_state_dict(opt.state_dict())
            >>> resumed.iterations, resumed.momentum
            (1, 0.9)
        """
        if names is not None and weights is not None:
            raise TypeError("pass names= or weights=, and not both")
        params = None if weights is None else [x.param for x in named_weights(weights, "weights")]
        self._prepare_restore(state if names is None else renamed(state, names), params)()

    def _snapshot(self, what: str) -> Data:
        """Returns `snapshot` of the store, unless that would lose sums. Errors call it `what`."""
        self._gradients.require_no_sums(what)
        return snapshot(self._store)

    def _prepare_restore(self, state: object, params: Params | None) -> Callable[[], None]:
        """Returns `prepare_restore` of the store, made to drop the gradients that wait, too."""
        restore = prepare_restore(self._store, state, params)

        def restore_and_clear() -> None:
            restore()
            self._gradients.clear()

        def commit() -> None:
            with uninterrupted():
                self._gradients.with_sums(restore_and_clear)

        return commit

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

    @outside_compilers
    def _shared_number(self, name: str) -> float:
        self._store.require_eager("reading an optimizer's state")
        self._store.take_edits()
        return self._store.shared_numbers()[name]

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

    def _differentiate(self, loss: Loss, weights: WeightSource) -> tuple[Tensor, list[Gradient]]:
        store = self._store
        if weights is not None:
            return self._gradients.fresh(loss, named_weights(weights, "weights"))
        if not store.closed:
            raise TypeError("pass the weights, or build the optimizer with params=")
        return self._gradients.fresh(
            loss, [NamedWeight(record.name, record.param) for record in store.records.values()]
        )

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        if not callable(closure):
            raise TypeError(f"closure must be a function with no arguments, got {closure!r}")
        with self._on_each_backend(lambda backend: backend.gradients_enabled()):
            return closure()


class FunctionalAdapter:
    """An optimizer as pure functions. Their caller holds the state, and passes it in and out."""

    def _as_optimizer(
        self, state: Any, weights: Mapping[str, Param], trainable: Sequence[str]
    ) -> Optimizer:
        """Returns an optimizer of `weights` with `state`. A load into it is written to `state`.

        `weights` has each tensor under all its names, and `trainable` names those that may train.
        """
        raise NotImplementedError


def _argument_names(rule: Rule) -> list[str]:
    return ["lr", *hyperparameters(rule), "grad_clip", *OPTIONS]


def _as_lists(value: object) -> object:
    return list(map(_as_lists, value)) if type(value) is tuple else value
