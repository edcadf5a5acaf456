"""The base of every schedule: its clock, its state and its config."""

import copy
import inspect
import numbers
import weakref
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, cast

from tlx_optim.common.aliases import Number, Tensor
from tlx_optim.common.arguments import flag, integer, real
from tlx_optim.common.scalars import Scalar, Traced
from tlx_optim.common.traced_settings import is_jax_array
from tlx_optim.interface.compilers import outside_compilers, refuse_baked_rate, require_eager
from tlx_optim.interface.registry import find_backend
from tlx_optim.lr.checks import scalar

#: step() calls each of these first. A backend adds one to refuse a step() that would run once for
#: each replica.
step_guards: list[Callable[[], None]] = []


class NoClosedFormError(RuntimeError):
    """A schedule's value depends on its history, so the step alone does not give it."""


class LRScheduler:
    """A learning rate as a function of the step, and the base of every schedule.

    `s()` is the value now, `s.step()` advances it, and `s.at(i)` is the value at step i. Steps
    count from 0, in whatever unit you call `step()`: batches or epochs.

    A subclass overrides `get_lr()`, and sets its own attributes before it calls
    `super().__init__()`, which computes the first value.

    Args:
        learning_rate: The value that the schedule scales: its first, if it has no warm-up.
        last_epoch: The step before the first, so that `last_epoch=k` starts at step k + 1.
        verbose: Whether to print the value after each `step()`.

    Attributes:
        base_lr: `learning_rate`, as a float.
        last_epoch: The step now.

    Example:
        >>> from tlx_optim import lr
        >>> class Halving(lr.LRScheduler):
        ...     def get_lr(self):
        ...         return self.base_lr / 2**self.last_epoch
        >>> schedule = Halving(0.1)
        >>> schedule.step()
        >>> schedule(), schedule.at(2)
        (0.05, 0.025)
    """

    _watchers: tuple[weakref.WeakMethod, ...] = ()

    def __init__(
        self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        if is_jax_array(learning_rate):
            raise TypeError(
                "learning_rate must be a number, and not an array of JAX. To trace the rate, use "
                'a schedule of optax, or give this one 1.0 and each group the rate as "lr_scale"'
            )
        self.base_lr = real("learning_rate", learning_rate, at_least=0)
        self.verbose = flag("verbose", verbose)
        self._first_step = integer("last_epoch", last_epoch, at_least=-1) + 1
        self.last_epoch = self._first_step
        self.last_lr = self.base_lr
        self.last_lr = self._evaluate()

    @property
    def last_lr(self) -> float:
        """The value now. It cannot be read inside a compiled step, which would keep it for ever."""
        refuse_baked_rate("a schedule's value")
        if "last_lr" not in self.__dict__:
            raise AttributeError("this schedule has no last_lr yet", name="last_lr")
        return self.__dict__["last_lr"]

    @last_lr.setter
    def last_lr(self, value: float) -> None:
        # The watchers are called here and not in step(), which a subclass may replace.
        self.__dict__["last_lr"] = value
        for ref in self._watchers:
            method = ref()
            if method is not None:
                method()

    def get_lr(self) -> float:
        """The value at step `self.last_epoch`."""
        return cast(float, self._formula(self.last_epoch))

    def __call__(self) -> float:
        # MindSpore's compiler would turn the property's error into one about a missing attribute.
        return attrgetter("last_lr")(self)

    @outside_compilers
    def step(self, epoch: int | None = None) -> None:
        """Advance the schedule. Call it outside a compiled function.

        Args:
            epoch: The step to go to; by default the next.

        Example:
            >>> from tlx_optim import lr
            >>> schedule = lr.ExponentialDecay(1.0, gamma=0.5)
            >>> schedule.step()
            >>> schedule()
            0.5
        """
        step, before = self._next_step(epoch), (self.last_epoch, self.__dict__["last_lr"])
        try:
            self.last_epoch = step
            self.last_lr = self._evaluate()
        except BaseException:
            self.last_epoch, self.last_lr = before
            raise
        self._stepped()

    def at(self, step: Number) -> Number:
        """The value at any step. The schedule stays where it is.

        Args:
            step: A whole number from 0, or any framework's scalar tensor, also in a graph.

        Returns:
            A float for a number. For a tensor, a tensor of the device's widest dtype.

        Raises:
            RuntimeError: If the value depends on earlier ones, as that of `ReduceOnPlateau` does.
            TypeError: If `step` is a tensor, and the schedule has a `get_lr()` of its own.

        Example:
            >>> from tlx_optim import lr
            >>> schedule = lr.ExponentialDecay(1.0, gamma=0.5)
            >>> schedule.at(3), schedule()
            (0.125, 1.0)
        """
        if not isinstance(step, numbers.Real):
            return _as_written(self, step)
        moved = copy.copy(self)
        moved.last_epoch = integer("step", step, at_least=0)
        # A get_lr() that builds on the last value would give a wrong answer here: make it fail.
        del moved.__dict__["last_lr"]
        try:
            return moved._evaluate()
        except AttributeError as error:
            if error.name != "last_lr":
                raise
            raise NoClosedFormError(
                f"{type(self).__name__} depends on its earlier values, not on the step alone, so "
                "it can be stepped, saved and loaded, but not read ahead, plotted or nested. "
                "To combine it with another schedule, pass lr=lambda: first() * second()."
            ) from None

    def state_dict(self) -> dict[str, Any]:
        """The position, as JSON data. The arguments are in `get_config()`.

        Example:
            >>> from tlx_optim import lr
            >>> lr.Constant(0.1).state_dict()
            {'kind': 'Constant', 'last_epoch': 0, 'last_lr': 0.1}
        """
        return {"kind": self._kind(), "last_epoch": self.last_epoch, "last_lr": self.last_lr}

    @outside_compilers
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. A state that is refused changes nothing.

        Args:
            state: The `state_dict()` of a schedule of the same kind. Its arguments may have been
                others: the value is computed anew from this one's, where the step alone gives it.

        Example:
            >>> from tlx_optim import lr
            >>> first, second = lr.Linear(1.0, 0.0, steps=4), lr.Linear(1.0, 0.0, steps=4)
            >>> first.step()
            >>> second.load_state_dict(first.state_dict())
            >>> second()
            0.75
        """
        require_eager("loading a schedule's state")
        if not isinstance(state, Mapping):
            raise TypeError(f"a schedule's state must be a dict, got {type(state).__name__}")
        own = self.state_dict()
        if state.get("kind", own["kind"]) != own["kind"]:
            raise ValueError(f"cannot load the state of {state['kind']} into {own['kind']}")
        if state.keys() != own.keys():
            raise ValueError(
                f"the state of {own['kind']} has the keys {list(own)}, got {list(state)}"
            )
        for name, value in self._checked_state(state).items():
            setattr(self, name, value)

    def get_config(self) -> dict[str, Any]:
        """The type and the arguments, as JSON data that `tlx_optim.lr.from_config` reads.

        Example:
            >>> from tlx_optim import lr
            >>> lr.StepDecay(0.1, step_size=30).get_config()
            {'type': 'StepDecay', 'learning_rate': 0.1, 'step_size': 30, 'gamma': 0.1}
        """
        kind = type(self).__name__
        if not self._is_built_in():
            raise ValueError(
                f"a config cannot hold {kind}, a schedule class that is not part of tlx_optim.lr. "
                "Build it in code; its state_dict() holds its position."
            )
        arguments = self._arguments().items()
        return {"type": kind} | {key: _as_json(f"{kind}'s {key}", v) for key, v in arguments}

    def __repr__(self) -> str:
        if not self._is_built_in():
            return super().__repr__()
        arguments = ", ".join(f"{key}={value!r}" for key, value in self._arguments().items())
        return f"{type(self).__name__}({arguments})"

    def __getstate__(self) -> dict[str, Any]:
        state = self.__dict__.copy()
        state.pop("_watchers", None)
        return state

    def _watch(self, method: Callable[[], None]) -> None:
        """Call a bound method whenever the value is set, for as long as its object lives."""
        others = [ref for ref in self._watchers if ref() not in (None, method)]
        self._watchers = (*others, weakref.WeakMethod(method))

    def _next_step(self, epoch: int | None) -> int:
        require_eager("a schedule's step()")
        for guard in step_guards:
            guard()
        return self.last_epoch + 1 if epoch is None else integer("epoch", epoch, at_least=0)

    def _stepped(self) -> None:
        if self.verbose:
            print(f"{type(self).__name__}: step {self.last_epoch}, learning rate {self.last_lr:g}")

    def _formula(self, step: Scalar) -> Scalar:
        """A built-in schedule's closed form, written with `tlx_optim.common.scalars`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr()")

    def _at_tensor(self, step: Number) -> Number:
        traced = step if isinstance(step, Traced) else _traced(step)
        if type(self).get_lr is not LRScheduler.get_lr or "get_lr" in vars(self):
            raise TypeError(
                f"{type(self).__name__} computes its value in Python, so it cannot be traced and "
                "its at() takes no tensor. Step it, or call at(int(step)), outside compiled code."
            )
        with traced.backend.updating():
            value = traced.operand(self._formula(traced))
        return traced.wrap(value) if traced is step else traced.backend.for_users(value)

    def _evaluate(self) -> float:
        name = f"the value of {type(self).__name__} at step {self.last_epoch}"
        return real(name, scalar(name, self.get_lr()), at_least=0)

    def _checked_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes to set for `state`."""
        step = integer("last_epoch", state["last_epoch"], at_least=0)
        value = real("last_lr", state["last_lr"], at_least=0)
        try:
            # Not the saved value: a run may resume with other arguments, such as a later end.
            return {"last_epoch": step, "last_lr": self.at(step)}
        except NoClosedFormError:
            return {"last_epoch": step, "last_lr": value}

    def _kind(self) -> str:
        """The name in a state: the class's, and those of the schedules inside this one."""
        inner = [part._kind() for part in self._inner_schedules() if isinstance(part, LRScheduler)]
        return type(self).__name__ + (f"({', '.join(inner)})" if inner else "")

    def _inner_schedules(self) -> Sequence["float | LRScheduler"]:
        """The numbers and schedules that this one is built from."""
        return ()

    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("tlx_optim.lr.")

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments, which built-in schedules keep under the same names."""
        known = {"learning_rate": self.base_lr, **vars(self), "last_epoch": self._first_step - 1}
        return {
            name: known[name]
            for name, parameter in inspect.signature(type(self)).parameters.items()
            if name not in ("last_epoch", "verbose") or known[name] != parameter.default
        }


def as_part(name: str, part: object) -> float | LRScheduler:
    """Check a number or a schedule that goes inside another schedule."""
    if isinstance(part, LRScheduler):
        try:
            part.at(0)
        except NoClosedFormError as error:
            raise ValueError(f"{name}: {error}") from None
        return part
    if callable(part):
        raise TypeError(
            f"{name} must be a number or a tlx_optim.lr.LRScheduler, got {part!r}. "
            "LambdaDecay(1.0, fn) makes a schedule of a function of the step."
        )
    return real(name, part, at_least=0)


def value_at(part: float | LRScheduler, step: Scalar) -> Number:
    return part.at(step) if isinstance(part, LRScheduler) else part


# AutoGraph and Paddle would rewrite all that at() calls, though none of it branches on a tensor.
# Paddle leaves a lambda alone. outside_compilers would not do: it breaks torch's graph.
_as_written: Any = lambda schedule, step: schedule._at_tensor(step)  # noqa: E731
_as_written.autograph_info__ = None


def _traced(step: Tensor) -> Traced:
    """A tensor that holds a step, as a number that formulas can compute with."""
    host = find_backend(step)
    step = step if host is None else host.unwrap(step)
    if host is None or not host.is_tensor(step):
        raise TypeError(f"step must be a number or a tensor, got {type(step).__name__} {step!r}")
    backend = host.graph_ops()
    dtype, shape = backend.dtype(step), backend.shape(step)
    if shape not in ((), (1,)) or not ("int" in dtype or "float" in dtype):
        raise TypeError(f"step must be a single number, got a {dtype} tensor of shape {shape}")
    return Traced(backend.cast(backend.read(step), backend.widest_dtype(step)), backend, step)


def _as_json(name: str, value: object) -> object:
    if isinstance(value, LRScheduler):
        return value.get_config()
    if isinstance(value, list | tuple):
        return [_as_json(name, item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"a config cannot hold {name}, {getattr(value, '__name__', repr(value))}. "
        "Build this schedule in code; its state_dict() holds its position."
    )
