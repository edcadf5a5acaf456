"""`paddle.jit.to_static` breaks its graph at the optimizer, unless `full_graph=True`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from paddle.base.dygraph.base import in_to_static_mode, to_static_mode_guard
from paddle.jit import marker

T = TypeVar("T")

#: Programs, each with a check for when it is complete.
_final_checks: list[tuple[Any, Callable[[], None]]] = []

swap_frame_hook = paddle.framework.core.set_eval_frame


def shield(function: Any) -> None:
    marker.force_dynamic(function)
    marker.not_to_static(function)
    paddle.framework.core.eval_frame_skip_file_prefix((function.__code__.co_filename,))


def is_tracing() -> bool:
    return not paddle.in_dynamic_mode() and in_to_static_mode()


def current_program() -> int | None:
    """What identifies the program being built, if there is one."""
    program = paddle.static.default_main_program() if is_tracing() else None
    while _final_checks and _final_checks[0][0] is not program:
        _final_checks.pop(0)[1]()
    return None if program is None else id(program)


def at_trace_end(check: Callable[[], None]) -> None:
    """Paddle does not tell when a program is complete, so the optimizer's next call finds out."""
    _final_checks.append((paddle.static.default_main_program(), check))


def eagerly(action: Callable[[], T]) -> T:
    waiting = _final_checks[:]
    _final_checks.clear()
    try:
        with to_static_mode_guard(False), paddle.base.dygraph.guard():
            return action()
    finally:
        _final_checks[:] = waiting
