"""`paddle.jit.to_static` breaks its graph at the optimizer, unless `full_graph=True`."""

from typing import Any

import paddle
from paddle.base.dygraph.base import in_to_static_mode
from paddle.jit import marker

swap_frame_hook = paddle.framework.core.set_eval_frame


def shield(function: Any) -> None:
    marker.force_dynamic(function)
    marker.not_to_static(function)
    paddle.framework.core.eval_frame_skip_file_prefix((function.__code__.co_filename,))


def is_tracing() -> bool:
    return not paddle.in_dynamic_mode() and in_to_static_mode()
