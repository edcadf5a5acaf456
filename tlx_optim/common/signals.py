"""Make Ctrl-C, and every other signal that Python handles, wait for the end of a block."""

# The module `signal` wraps this one in enums, which would cost more than a small step does.
import _signal
import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import compress
from threading import current_thread, main_thread
from types import FrameType
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
_sigaction: Any = ctypes.CDLL(None).sigaction if os.name == "posix" else None
_SIGACTION_BYTES = 512  # More than any system's `struct sigaction`.
#: Whether signals wait now. Python runs handlers on the main thread alone, so only that sets it.
_waiting = False


def uninterrupted() -> AbstractContextManager[None]:
    """A block after which signals are handled, so that no handler sees its work half done."""
    return nullcontext() if _waiting or current_thread() is not main_thread() else _deferring()


@contextmanager
def _deferring() -> Iterator[None]:
    global _waiting
    handled = compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
    handlers: dict[int, Callable[..., Any]] = {each: _signal.getsignal(each) for each in handled}
    arrived: dict[int, FrameType | None] = {}
    restoring = False
    # Setting a handler drops what C code, such as faulthandler, has put over it. For Ctrl-C that
    # is welcome: MindSpore's would end the process before a run could be saved.
    kept = handlers.keys() - {_signal.SIGINT} if _sigaction else ()
    actions = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in kept}
    for number, action in actions.items():
        _sigaction(number, None, action)

    def defer(number: int, frame: FrameType | None) -> None:
        if _waiting or restoring:
            arrived[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, defer)
        _waiting = True
        yield
    finally:
        # First: once a handler is back, any line may raise.
        restoring, _waiting = True, False
        try:
            for number, handler in handlers.items():
                if _signal.getsignal(number) is defer:
                    _signal.signal(number, handler)
                    if number in actions:
                        _sigaction(number, actions[number], None)
        finally:
            restoring = False
            if arrived:
                with ExitStack() as stack:
                    for number, frame in reversed(arrived.items()):
                        stack.callback(handlers[number], number, frame)


def interruptibly(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function from an `uninterrupted` block, before it has changed anything."""
    global _waiting
    if not _waiting or current_thread() is not main_thread():
        return function(*args)
    try:
        _waiting = False
        return function(*args)
    finally:
        _waiting = True
