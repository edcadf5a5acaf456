"""The parts of TensorFlow and TensorLayerX that tlx_optim needs and that are not public."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.distribute import multi_worker_util
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util, resource_variable_ops

from tlx_optim.common.aliases import Tensor, Weight

#: A variable that no strategy mirrors, as one would a `tf.Variable`.
UnmirroredVariable = resource_variable_ops.ResourceVariable
#: Registers a function to be called when the graph being traced is complete.
at_end_of_graph = ops.add_exit_callback_to_default_func_graph

_barriers = itertools.count()
_YEAR_IN_MS = 365 * 24 * 3600 * 1000


def is_in_xla() -> bool:
    """Whether XLA will compile the graph being traced."""
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def variable_without_memory(like: Weight) -> Weight:
    """A variable of the same shape and dtype, to trace a function with."""
    options = {"shape": like.shape, "dtype": like.dtype, "trainable": False}
    return resource_variable_ops.UninitializedVariable(**options)


def element_count(eager_tensor: Tensor) -> int:
    return eager_tensor._num_elements()


def call_unchecked(concrete_function: Any, inputs: list[Tensor]) -> Any:
    """Call it with no check of `inputs`, which would take longer than a small update does."""
    return concrete_function._call_flat(inputs, concrete_function.captured_inputs)


def optimization_barrier(tensor: Tensor) -> Tensor:
    """`tensor`, which XLA will not merge with the operations that follow."""
    return xla.optimization_barrier(tensor)[0]


def exact_matmul(batch_axes: int) -> Callable[[Tensor, Tensor], Tensor]:
    """XLA's product that rounds no factor to TF32, for matrices with the same batch axes."""
    from tensorflow.compiler.xla.xla_data_pb2 import DotDimensionNumbers, PrecisionConfig

    axes = DotDimensionNumbers(
        lhs_batch_dimensions=range(batch_axes),
        rhs_batch_dimensions=range(batch_axes),
        lhs_contracting_dimensions=[batch_axes + 1],
        rhs_contracting_dimensions=[batch_axes],
    )
    precision = PrecisionConfig(operand_precision=[PrecisionConfig.HIGHEST] * 2)
    return lambda a, b: xla.dot_general(a, b, axes, precision)


# The cluster of a MultiWorkerMirroredStrategy. Only inside its scope is that public.


def _server() -> Any:
    """This worker's place in its cluster. None if it has none, or is only the evaluator."""
    process = context.context()
    return process._collective_ops_server_def if process.coordination_service else None


def is_chief() -> bool:
    server = _server()
    return server is None or multi_worker_util.is_chief(
        server.cluster, server.job_name, server.task_index
    )


def wait_for_workers() -> None:
    """A disk may take any time, so only the death of a worker ends the wait early."""
    if _server() is not None:
        context.context().wait_at_barrier(f"tlx_optim_{next(_barriers)}", _YEAR_IN_MS)


# TensorLayerX


def is_tensorlayerx_module(value: object) -> bool:
    """On its other backends, a module is one of that framework's."""
    tlx = sys.modules.get("tensorlayerx")
    return tlx is not None and tlx.BACKEND == "tensorflow" and isinstance(value, tlx.nn.Module)


def tensorlayerx_variables(layer: Any) -> Iterator[tuple[str, Weight, bool]]:
    """The name of each of a module's own variables, the variable, and whether it is trained."""
    for name, variable in layer._params.items():
        if variable is not None:
            yield name, variable, variable.trainable and layer._params_status.get(name, True)


def is_unbuilt(layer: Any) -> bool:
    """Whether a module will make variables when it is first called."""
    # `_built` alone is false for ever in a module that builds nothing, or does so by itself.
    will_build = not layer._built and "_get_weights" in layer.build.__code__.co_names
    return will_build and not any(each._params for _, each in layer.layers_and_names())
