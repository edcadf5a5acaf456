"""The parts of MindSpore that we need and that it does not make public."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mindspore

try:
    from mindspore._c_expression import run_backward
    from mindspore.graph.api import _pynative_executor as _executor
except ImportError as error:
    raise RuntimeError(
        f"MindSpore {mindspore.__version__} lacks a function that tlx_optim needs ({error}). "
        "Install mindspore>=2.10."
    ) from error


def wait() -> None:
    """Let every queued operation finish."""
    _executor.sync()


@contextmanager
def recording(enabled: bool = True) -> Iterator[None]:
    before = _executor.grad_flag(), _executor.enable_grad()
    _executor.set_grad_flag(enabled)
    _executor.set_enable_grad(enabled)
    try:
        yield
    finally:
        _executor.set_grad_flag(before[0])
        _executor.set_enable_grad(before[1])


def was_recorded(loss: Any) -> bool:
    return loss._grad_node is not None


def backward(loss: Any, weights: Sequence[Any], seed: Any, *, keep_graph: bool) -> list[Any]:
    """Unlike `value_and_grad`, this takes a loss already computed and gives None where unused."""
    seeds = None if seed is None else (seed,)
    with recording():
        return list(
            run_backward(
                (loss,), seeds, keep_graph, False, tuple(weights), True, accumulate_grad=False
            )
        )
