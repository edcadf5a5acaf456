"""Make Ctrl-C, and every other signal that Python handles, wait for the end of a block."""

from __future__ import annotations

# The module `signal` wraps this one in enums, which would cost more than a small step does.
import _signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Handlers run after the block, so one that raises or saves never meets half of it."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python runs handlers on the main thread alone.
        return
    handled = compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
    handlers: dict[int, Callable[..., Any]] = {each: _signal.getsignal(each) for each in handled}
    arrived: dict[int, Any] = {}
    inside = True

    def defer(number: int, frame: Any) -> None:
        if inside:
            arrived[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, defer)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                if _signal.getsignal(number) is defer:
                    _signal.signal(number, handler)
        finally:
            inside = False
            if arrived:
                with ExitStack() as stack:
                    for number, frame in reversed(arrived.items()):
                        stack.callback(handlers[number], number, frame)
