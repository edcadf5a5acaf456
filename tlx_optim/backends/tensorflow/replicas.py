"""`tf.distribute`. The replicas are threads of one process, and share one optimizer.

They sum their gradients and then wait while the update runs once, on the first device, and is
written to every copy of the weights. So the copies cannot drift apart, and each slot and counter
exists once. On several machines, each worker is such a process, and takes the same step from the
same sums.
"""

import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tlx_optim.backends.tensorflow import private
from tlx_optim.common.aliases import Gradient, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend

MIRRORED = "the weight is mirrored by a tf.distribute strategy"

_MULTI_WORKER = tf.distribute.MultiWorkerMirroredStrategy
_SUPPORTED = (tf.distribute.MirroredStrategy, _MULTI_WORKER, tf.distribute.OneDeviceStrategy)
_USE_MIRRORED = (
    "tlx_optim supports MirroredStrategy, MultiWorkerMirroredStrategy and OneDeviceStrategy"
)
_DIFFERENT_WEIGHTS = (
    "the replicas have gradients for different weights, so they cannot be summed. "
    "Pass zeros for a weight that only some replicas use."
)
_SAME_NAMES = "Workers must also give their weights the same names."


def is_mirrored(weight: Weight) -> bool:
    return isinstance(weight, tf.distribute.DistributedValues)


def copies(weight: Weight) -> Sequence[Any]:
    return weight.values if is_mirrored(weight) else [weight]


def weight_fault(weight: Weight) -> str | None:
    strategy = getattr(weight, "distribute_strategy", None)
    if strategy is None or isinstance(strategy, _SUPPORTED):
        return None
    return f"belongs to a {type(strategy).__name__}: {_USE_MIRRORED}"


def single_variable(value: Callable[[], Any], like: Tensor) -> Any:
    """A variable beside the first copy of `like`. `tf.Variable` would let a strategy mirror it."""
    with tf.device(copies(like)[0].device):
        return private.UnmirroredVariable(value(), trainable=False)


def refuse_step_in_replica() -> None:
    if _replica_context() is not None:
        raise RuntimeError(
            "a schedule's step() inside strategy.run would run once for each replica. "
            "Call it outside."
        )


class TensorFlowReplicas(Backend):
    def accelerators(self) -> list[str]:
        devices = [each for each in tf.config.list_physical_devices() if each.device_type != "CPU"]
        return [device.name.removeprefix("/physical_device:").lower() for device in devices]

    def replica(self) -> Hashable | None:
        context = _replica_context()
        if context is None:
            return None
        if not isinstance(context.strategy, _SUPPORTED):
            raise RuntimeError(
                f"this step runs in a {type(context.strategy).__name__}: {_USE_MIRRORED}"
            )
        return int(tf.get_static_value(context.replica_id_in_sync_group))

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        context = _replica_context()
        if context is None:
            return grads
        context.merge_call(_check_agreement, args=(str(list(map(id, weights))),))
        if context.num_replicas_in_sync == 1:
            return grads
        has_workers = isinstance(context.strategy, _MULTI_WORKER)
        with tf.control_dependencies(_check_workers(context, weights) if has_workers else []):
            # Each replica needs a tensor of its own, even where all of them pass the same constant.
            grads = list(map(tf.identity, grads))
        # In a graph, workers join the tensors of one call, which must then have one dtype.
        for dtype in dict.fromkeys(grad.dtype for grad in grads):
            alike = {place: grad for place, grad in enumerate(grads) if grad.dtype == dtype}
            for place, total in context.all_reduce("SUM", alike).items():
                grads[place] = total
        return grads

    def once_for_replicas(self, action: Callable[[], None]) -> None:
        def on_first_device(strategy: Any) -> None:
            with tf.device(strategy.extended.worker_devices[0]):
                action()

        tf.distribute.get_replica_context().merge_call(on_first_device)

    def is_chief(self) -> bool:
        return private.is_chief()

    def barrier(self) -> None:
        private.wait_for_workers()


def _replica_context() -> Any:
    return tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None


def _check_agreement(strategy: Any, weights: Any) -> None:
    if len(set(strategy.experimental_local_results(weights))) > 1:
        raise ValueError(_DIFFERENT_WEIGHTS)


def _check_workers(context: Any, weights: Weights) -> list[Any]:
    """Raises unless all workers have these weights: their sum would hang, or mix them up.

    In a graph it returns the operations that raise.
    """
    described = repr([(weight.name, tuple(weight.shape)) for weight in weights])
    digest = tf.constant(zlib.crc32(described.encode()), tf.float64)
    # An eager all_gather would trace a function on every call.
    agree = context.all_reduce("SUM", digest) == digest * context.num_replicas_in_sync
    message = f"{_DIFFERENT_WEIGHTS} {_SAME_NAMES}"
    if not tf.executing_eagerly():
        return [tf.Assert(agree, [message])]
    if not agree:
        raise ValueError(message)
    return []
