"""The parts of MindSpore that tlx_optim needs and that MindSpore does not make public."""

import dis
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import mindspore

from tlx_optim.common import versions
from tlx_optim.common.aliases import Tensor, Weights

try:
    from mindspore._c_expression import TensorPy, run_backward
    from mindspore.graph import jit_trace
    from mindspore.graph._utils import pijit_context
    from mindspore.graph.api import _CellGraphExecutor, _JitExecutor
    from mindspore.graph.api import _pynative_executor as _executor
    from mindspore.graph.jit_context import jit_context
    from mindspore.nn.optim.optimizer import _ConvertToCell
except ImportError as error:
    raise RuntimeError(
        f"MindSpore {mindspore.__version__} lacks a function that tlx_optim needs ({error}). "
        f"Install mindspore>={versions.OLDEST['mindspore']}."
    ) from error

# The public methods only pass on to these, and take several times as long.
address_of, is_contiguous = TensorPy._data_ptr, TensorPy.is_contiguous
SHAPE, DTYPE = "_shape", "_dtype"

_COMPILE = (_JitExecutor.compile.__code__, _CellGraphExecutor.compile.__code__)


def is_compiling() -> bool:
    """Whether the compiler called this Python, to get a constant. It sets no flag that tells."""
    return _compiling_frame() is not None


def compiled_code_assigns(attribute: str) -> bool:
    """Whether the function or the cell being compiled has a statement `x.attribute = ...`."""
    frame = _compiling_frame()
    if frame is None:
        return False
    variables = frame.f_locals
    function = variables["self"].fn if frame.f_code is _COMPILE[0] else variables["obj"].construct
    steps = dis.get_instructions(function)
    return any(step.opname == "STORE_ATTR" and step.argval == attribute for step in steps)


def is_reading_bytecode() -> bool:
    """Whether this is inside `jit(capture_mode="bytecode")`, whose first use empties the rules."""
    if pijit_context.SKIP_RULES:
        return False
    return _caller(lambda code: code.co_filename == pijit_context.__file__) is not None


def _compiling_frame() -> FrameType | None:
    return _caller(lambda code: code is _COMPILE[0] or code is _COMPILE[1])


def _caller(is_caller: Callable[[CodeType], bool]) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_caller(frame.f_code):
        frame = frame.f_back
    return frame


def stop_recording_graph() -> bool:
    """Leave `jit(capture_mode="trace")`, if inside it. After an error it would record for ever."""
    if (context := jit_context()) is None:
        return False
    phase = context.phase
    jit_trace._set_compile_only(True)
    try:
        nothing = mindspore.Tensor(0.0) * 1
        jit_trace._jit_trace_end(nothing, jit_config=mindspore.JitConfig().jit_config_dict)
    finally:
        jit_trace._set_compile_only(False)
        # Or the next call would run the part that was recorded.
        jit_trace._trace_compile_cache.discard(phase)
    return True


def compiled(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Compile it now. Unlike `jit`, the result does not check that its inputs are like these."""
    executor = _JitExecutor(function, time.time_ns(), jit_config=mindspore.JitConfig())
    try:
        phase = executor.compile(function.__name__, *inputs)
    except Exception:
        _executor.clear_res()
        raise

    def run(*tensors: Any) -> Any:
        _executor.set_jit_compile_phase(phase)
        executor._graph_executor.set_jit_config(executor.jit_config_dict)
        return _executor.grad_jit(*tensors)

    return run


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


def backward(loss: Any, weights: Weights, seed: Any, *, keep_graph: bool) -> list[Any]:
    """Unlike `value_and_grad`, this takes a loss already computed and gives None where unused."""
    arguments = (loss,), None if seed is None else (seed,), keep_graph, False, tuple(weights), True
    with recording():
        return list(run_backward(*arguments, accumulate_grad=False))


# Cells


def is_saved_buffer(cell: mindspore.nn.Cell, name: str) -> bool:
    return name not in cell._non_persistent_buffers_set


def parameter_lists(cell: mindspore.nn.Cell) -> dict[str, Any]:
    """The tuples of parameters that a cell keeps apart from `vars(cell)`, by attribute."""
    return dict(cell._params_list)


# Training

#: The cell in which an optimizer wraps a group's constant rate, as its `learning_rate`.
ConstantRateCell = _ConvertToCell


def has_loss_scale_manager(model: mindspore.train.Model) -> bool:
    return model._loss_scale_manager is not None
