"""Keep the frameworks' compilers from reading the optimizer's own Python.

They would bake the learning rate and the step counts into their graph, or compile again for each
new value. Compilers that read bytecode break their graph at a shielded function, which then runs
as it does eagerly. Those that build one whole graph get the update from `step.graph`.

Each framework's backend has a module `compiled` with some of these:

- `shield(function)` tells the compiler of one shielded function. It may add to its `stand_ins` a
  test that is true only for the compiler, and a function for that to read instead.
- `swap_frame_hook(hook)` sets the hook by which it sees Python frames, and returns the last one.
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

from tlx_optim.interface.registry import WITH_COMPILERS

Function = TypeVar("Function", bound=Callable[..., Any])
SwapHook = Callable[[Any], Any]

_unmet = set(WITH_COMPILERS)
_faults: dict[str, Exception] = {}
_frameworks: list[ModuleType] = []
_hook_swappers: list[SwapHook] = []
_reading_tests: list[Callable[[], bool]] = []
_shielded: list[Callable[..., Any]] = []


class _Paused(threading.local):
    #: The frame hook that a shielded function has taken away, and the function that sets it.
    hook: tuple[SwapHook, Any] | None = None


_paused = _Paused()


def meet_frameworks() -> None:
    """Introduce the shielded functions to the compilers of the frameworks imported so far."""
    for name in [name for name in _unmet if sys.modules.get(name) is not None]:
        _unmet.discard(name)
        try:
            compiled = importlib.import_module(f"tlx_optim.backends.{name}.compiled")
            for function in _shielded if hasattr(compiled, "shield") else ():
                compiled.shield(function)
        except Exception as error:
            # An old or a stand-in framework may have nothing to do with this run.
            _faults[name] = error
            continue
        except BaseException:
            _unmet.add(name)
            raise
        _frameworks.append(compiled)
        if hasattr(compiled, "swap_frame_hook"):
            _hook_swappers.append(compiled.swap_frame_hook)
        if hasattr(compiled, "is_dynamo_compiling"):
            _reading_tests.append(compiled.is_dynamo_compiling)


def admit(kind: type) -> None:
    meet_frameworks()
    for each in _frameworks:
        if hasattr(each, "admit"):
            each.admit(kind)


def require_met(name: str) -> None:
    """For a framework that is about to be used: its compiler must not see the optimizer."""
    if _faults.pop(name, None):
        _unmet.add(name)
    meet_frameworks()
    if name in _faults:
        raise RuntimeError(f"tlx_optim cannot work with this version of {name}") from _faults[name]


def outside_compilers(function: Function) -> Function:
    """Shield a function of this package. It must be defined when the package is imported."""
    imported = sys.modules.keys()
    stand_ins: list[tuple[Callable[[], bool], Callable[..., Any]]] = []

    @functools.wraps(function)
    def shielded(*args: Any, **kwargs: Any) -> Any:
        for is_being_read, stand_in in stand_ins:
            if is_being_read():
                return stand_in(*args, **kwargs)
        if not imported.isdisjoint(_unmet):
            meet_frameworks()
        for swap in _hook_swappers:
            if (hook := swap(None)) is not None:
                outer, _paused.hook = _paused.hook, (swap, hook)
                try:
                    return function(*args, **kwargs)
                finally:
                    _paused.hook = outer
                    swap(hook)
        return function(*args, **kwargs)

    shielded.stand_ins = stand_ins  # type: ignore[attr-defined]
    _shielded.append(shielded)
    return cast(Function, shielded)


def inside_compilers(loss: Any) -> Any:
    """Hand a user's function back to the compiler that is paused, so that the model is compiled."""
    if _paused.hook is None or not callable(loss):
        return loss
    return functools.partial(_call_with_hook, *_paused.hook, loss)


def _call_with_hook(swap: SwapHook, hook: Any, function: Callable[[], Any]) -> Any:
    before = swap(hook)
    try:
        return function()
    finally:
        swap(before)


def _is_tracing() -> bool:
    if not sys.modules.keys().isdisjoint(_unmet):
        meet_frameworks()
    return any(each.is_tracing() for each in _frameworks if hasattr(each, "is_tracing"))


def require_eager(action: str) -> None:
    if _is_tracing():
        raise RuntimeError(only_once(action))


def refuse_baked_rate(what: str) -> None:
    """For a learning rate that the user's own code reads as a Python number."""
    for is_reading in _reading_tests:
        if is_reading():
            return
    if _is_tracing():
        raise RuntimeError(
            f"{what} inside a compiled step would be read once, and keep that value for ever. "
            "Pass the rate to the function as a tensor, or call schedule.at(step) with a tensor."
        )


def only_once(action: str) -> str:
    return (
        f"{action} inside a compiled step would happen once, while the step is traced, and never "
        "again. Do it outside the step."
    )
