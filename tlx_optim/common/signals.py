"""Make Ctrl-C, and every other signal that Python handles, wait for the end of a block."""

# The module `signal` wraps this one in enums, which would cost more than a small step does.
import _signal
import ctypes
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import compress
from threading import current_thread, main_thread
from types import FrameType
from typing import Any

_SIGNALS = tuple(sorted(_signal.valid_signals()))
_sigaction: Any = ctypes.CDLL(None).sigaction if os.name == "posix" else None
_Action = ctypes.c_char * 512  # More than any system's `struct sigaction`.
#: Whether signals wait now. Python runs handlers on the main thread alone, so only that sets it.
_waiting = False
_NOTHING = nullcontext()


def uninterrupted() -> AbstractContextManager[None]:
    """A block after which signals are handled, so that no handler sees its work half done."""
    return _NOTHING if _waiting or current_thread() is not main_thread() else _Deferral()


class _Deferral:
    """Stands in for each of Python's handlers during a block, and then calls them."""

    __slots__ = ("_actions", "_arrived", "_handlers", "_is_restoring")

    def __enter__(self) -> None:
        global _waiting
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._actions: dict[int, Any] = {}
        self._arrived: dict[int, FrameType | None] = {}
        self._is_restoring = False
        try:
            # Most signals have the default action, which is 0.
            for number in compress(_SIGNALS, map(_signal.getsignal, _SIGNALS)):
                handler = _signal.getsignal(number)
                if callable(handler):
                    # Setting a handler drops what C code, such as faulthandler, has put over it.
                    # For Ctrl-C that is welcome: MindSpore's would end the process before a run
                    # could be saved.
                    if number != _signal.SIGINT and _sigaction:
                        self._actions[number] = _Action()
                        _sigaction(number, None, self._actions[number])
                    self._handlers[number] = handler
                    _signal.signal(number, self)
            _waiting = True
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _waiting or self._is_restoring:
            self._arrived[number] = frame
        else:
            self._handlers[number](number, frame)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        global _waiting
        # First: once a handler is back, any line may raise.
        self._is_restoring, _waiting = True, False
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self:
                    _signal.signal(number, handler)
                    if number in self._actions:
                        _sigaction(number, self._actions[number], None)
        finally:
            self._is_restoring = False
            if self._arrived:
                with ExitStack() as stack:
                    for number, frame in reversed(self._arrived.items()):
                        stack.callback(self._handlers[number], number, frame)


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
