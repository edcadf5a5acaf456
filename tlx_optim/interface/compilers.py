"""Hide the optimizer's own Python from the frameworks' compilers.

A compiler would bake the learning rate and the step counts into its graph, or compile again for
each new value. So the optimizer's methods are marked `@outside_compilers`. A compiler that reads
bytecode breaks its graph at such a function, which then runs as it does eagerly. One that builds a
whole graph gets the update from `step.graph`.

The backend of a framework with a compiler has a module `compiled`, with some of these functions:

- `hide(function)` tells the compiler not to read one marked function. It may append to the
  function's `stand_ins` a pair: a test that is true only while the compiler reads, and a function
  for the compiler to read instead.
- `swap_frame_hook(hook)` sets the hook by which the compiler sees Python frames, and returns the
  one that it replaces.
- `admit(kind)` lets compiled functions take optimizers of that class as arguments.
- `is_dynamo_compiling()` is true only for torch's compiler, which checks on each call that the
  Python values that it has read are the same.
- `is_tracing()` says whether Python is running only to build a graph.
"""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

from tlx_optim.common.aliases import Loss, Tensor
from tlx_optim.interface.registry import WITH_COMPILERS

Function = TypeVar("Function", bound=Callable[..., Any])
SwapHook = Callable[[object], object]

#: The frameworks whose compilers have not been told of the marked functions yet.
_waiting = set(WITH_COMPILERS)
_set_up_errors: dict[str, Exception] = {}
_compilers: list[ModuleType] = []
_hook_swappers: list[SwapHook] = []
_reading_tests: list[Callable[[], bool]] = []
_hidden: list[Callable[..., Any]] = []


class _Paused(threading.local):
    #: The frame hook that a marked function has taken away, and the function that sets it.
    hook: tuple[SwapHook, object] | None = None


_paused = _Paused()


def _set_up_compilers() -> None:
    """Tell the compilers of the frameworks imported so far which functions not to read."""
    for name in [name for name in _waiting if sys.modules.get(name) is not None]:
        _waiting.discard(name)
        try:
            compiled = importlib.import_module(f"tlx_optim.backends.{name}.compiled")
            for function in _hidden if hasattr(compiled, "hide") else ():
                compiled.hide(function)
        except Exception as error:
            # An old or a stand-in framework may have nothing to do with this run.
            _set_up_errors[name] = error
            continue
        except BaseException:
            _waiting.add(name)
            raise
        _compilers.append(compiled)
        if hasattr(compiled, "swap_frame_hook"):
            _hook_swappers.append(compiled.swap_frame_hook)
        if hasattr(compiled, "is_dynamo_compiling"):
            _reading_tests.append(compiled.is_dynamo_compiling)


def admit(kind: type) -> None:
    """Let compiled functions take optimizers of this class as arguments."""
    _set_up_compilers()
    for each in _compilers:
        if hasattr(each, "admit"):
            each.admit(kind)


def require_met(name: str) -> None:
    """Raise unless the optimizer could be hidden from the compiler of the framework `name`."""
    if _set_up_errors.pop(name, None):
        _waiting.add(name)
    _set_up_compilers()
    if name in _set_up_errors:
        raise RuntimeError(
            f"tlx_optim cannot work with this version of {name}"
        ) from _set_up_errors[name]


def outside_compilers(function: Function) -> Function:
    """Mark a function that no compiler may read. It must be defined as the package is imported."""
    imported = sys.modules.keys()
    stand_ins: list[tuple[Callable[[], bool], Callable[..., Any]]] = []

    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        for is_being_read, stand_in in stand_ins:
            if is_being_read():
                return stand_in(*args, **kwargs)
        if not imported.isdisjoint(_waiting):
            _set_up_compilers()
        for swap in _hook_swappers:
            if (hook := swap(None)) is not None:
                outer, _paused.hook = _paused.hook, (swap, hook)
                try:
                    return function(*args, **kwargs)
                finally:
                    _paused.hook = outer
                    swap(hook)
        return function(*args, **kwargs)

    marked.stand_ins = stand_ins  # type: ignore[attr-defined]
    _hidden.append(marked)
    return cast(Function, marked)


def inside_compilers(loss: Loss) -> Loss:
    """Wrap a user's loss function so that the paused compiler sees it, and compiles the model."""
    if _paused.hook is None or not callable(loss):
        return loss
    return functools.partial(_call_with_hook, *_paused.hook, loss)


def _call_with_hook(swap: SwapHook, hook: object, function: Callable[[], Tensor]) -> Tensor:
    before = swap(hook)
    try:
        return function()
    finally:
        swap(before)


def _is_tracing() -> bool:
    if not sys.modules.keys().isdisjoint(_waiting):
        _set_up_compilers()
    return any(each.is_tracing() for each in _compilers if hasattr(each, "is_tracing"))


def require_eager(action: str) -> None:
    """Raise inside a compiled step. `action` is what the user did, as in "reading stats()"."""
    if _is_tracing():
        raise RuntimeError(only_once(action))


def refuse_baked_rate(what: str) -> None:
    """Raise if a compiler would keep for ever a rate that the user reads as a Python number."""
    for is_reading in _reading_tests:
        if is_reading():
            return
    if _is_tracing():
        raise RuntimeError(
            f"{what} inside a compiled step would be read once, and keep that value for ever. "
            "Pass the rate to the function as a tensor, or call schedule.at(step) with a tensor."
        )


def only_once(action: str) -> str:
    """The message of `require_eager`."""
    return (
        f"{action} inside a compiled step would happen once, while the step is traced, and never "
        "again. Do it outside the step."
    )
