"""MindSpore parameters as weights."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, ops

from tlx_optim.backends import strides
from tlx_optim.backends.mindspore import compiled, private
from tlx_optim.backends.mindspore.kernels import MindSporeKernels
from tlx_optim.backends.mindspore.models import MindSporeModels
from tlx_optim.backends.mindspore.replicas import MindSporeReplicas
from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Weight, Weights
from tlx_optim.interface.backend import Backend, attributes, math_of
from tlx_optim.interface.matrices import Matrices


class MindSporeMatrices(Matrices):
    def mean(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return ops.mean(tensor, tuple(axes), True)

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return ops.unstack(tensor)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return ops.cat(list(tensors), axis)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.view(getattr(mindspore, dtype))

    def row_maxima(self, matrix: Tensor) -> Tensor:
        return ops.amax(matrix, 1)

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        return ops.cat([vector, ops.zeros(count, vector.dtype)])


class MindSporeBackend(MindSporeReplicas):
    name = "mindspore"
    # MindSpore's maximum and minimum drop a NaN that comes first.
    math = math_of(
        ops,
        maximum=lambda a, b: ops.where(a != a, a, ops.maximum(a, b)),
        minimum=lambda a, b: ops.where(a != a, a, ops.minimum(a, b)),
        max=ops.amax,
    )
    has_addresses = True
    #: The weights whose memory was written since the last recording began, by their id.
    written: dict[int, Weight] | None = None

    def __init__(self) -> None:
        self.kernels = MindSporeKernels(self)
        self.matrices = MindSporeMatrices(self)
        self.models = MindSporeModels(self)
        # Under NumPy 2 the first operation of a process can fail, and later ones work.
        with contextlib.suppress(SystemError):
            Tensor([0.0]) + 1

    def version(self) -> str:
        return mindspore.__version__

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype).lower()

    def device(self, tensor: Tensor) -> str:
        # A tensor moves to the accelerator only when it is first used there.
        target = mindspore.get_context("device_target")
        return (tensor.device if target == "CPU" else target).lower()

    def widest_dtype(self, like: Tensor) -> str:
        on_ascend = mindspore.get_context("device_target").startswith("Ascend")
        return "float32" if on_ascend else "float64"

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        with self.updating():
            widened = self.cast(tensor, "float32") if self.dtype(tensor) == "bfloat16" else tensor
            return np.array(widened.asnumpy(), order="C")

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        return Tensor.from_numpy(np.array(array, order="C"))

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        weight = Parameter(self.from_numpy(array))
        if dtype is not None and dtype != array.dtype.name:
            # Under NumPy 2, Parameter() cannot take a bfloat16 tensor.
            weight.assign_value(self.cast(self.from_numpy(array), dtype))
        return weight

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        same = self.dtype(tensor) == dtype
        return tensor if same else ops.cast(tensor, getattr(mindspore, dtype))

    def copy(self, tensor: Tensor) -> Tensor:
        # On the CPU, bfloat16 has no product, and that of 8-bit codes is wider.
        dtype = self.dtype(tensor)
        wide = dtype if dtype.startswith("float") else "float32"
        return self.cast(self.cast(tensor, wide) * 1, dtype)

    def assign(self, target: Tensor, value: Tensor) -> None:
        if not isinstance(target, Parameter) and target.ndim == 1 and target.size:
            # It may be a piece of a weight. Assign refuses a view, and on a CPU `copy_` leaves the
            # weight as it was. Item assignment writes through, but has no bfloat16.
            if self.dtype(target) == "bfloat16":
                target, value = target.view(mindspore.int16), value.view(mindspore.int16)
            target[:] = value
        # `set_data` would leave compiled functions on the old buffer. Assign has no bfloat16.
        elif self.dtype(target) == "bfloat16" or not target.is_contiguous():
            target.copy_(value)
        elif 0 not in target.shape:
            ops.assign(target, value)

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        slot = self.full(weight.shape, value, dtype.replace("bfloat16", "float32"), weight)
        if dtype == "bfloat16":  # As in `new_weight`.
            slot.assign_value(self.cast(slot, dtype))
        return slot

    def updating(self) -> AbstractContextManager[object]:
        return private.recording(False)

    def is_trainable(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Parameter) and tensor.requires_grad

    def recording(self) -> AbstractContextManager[object]:
        self.written = {}
        return private.recording()

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        if not callable(loss):
            self.bump_versions()
        try:
            with private.recording():
                value = self.check_loss(loss() if callable(loss) else loss)
            if not private.was_recorded(value):
                return value, [None] * len(weights)
            seed = None if scale is None else ops.full(value.shape, scale, dtype=value.dtype)
            grads = private.backward(value, weights, seed, keep_graph=not callable(loss))
        except RuntimeError as error:
            if "top_cell" not in str(error):
                raise
            raise RuntimeError(
                "MindSpore differentiates a cell with recompute() only in its own "
                "value_and_grad: use that, and pass its gradients to apply_gradients()"
            ) from error
        return value, self.added_to(totals, grads)

    def trace(self) -> Hashable | None:
        return compiled.current_writer()

    def graph_ops(self) -> Backend:
        return compiled.current_writer() or self

    def at_trace_end(self, check: Callable[[], None]) -> None:
        compiled.current_writer().final_checks.append(check)

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        return Parameter(self.from_numpy(array), requires_grad=False)

    def weight_fault(self, tensor: Tensor) -> str | None:
        if not isinstance(tensor, Parameter):
            return "is a plain Tensor, not a Parameter"
        end = strides.extent(tensor.storage_offset(), tensor.shape, tensor.stride(), 1)[1]
        if tensor.size and tensor.untyped_storage().nbytes() < end * tensor.itemsize:
            return "has had its storage freed, or cut short"
        plain = tensor.is_contiguous()
        return None if plain else strides.self_overlap(tensor.shape, tensor.stride())

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        # Tensors move to an accelerator lazily, so a gradient need not be there yet.
        on_cpu = self.device(weight) == "cpu"
        return super().gradient_fault(grad, weight) if on_cpu else None

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        return (
            attributes(weights, private.SHAPE, private.DTYPE, "requires_grad"),
            attributes(grads, private.SHAPE, private.DTYPE, "device"),
            list(map(private.is_contiguous, (*weights, *grads))),
            self.addresses(weights),
            [weight.untyped_storage().nbytes() for weight in weights],
        )

    def irregularity(self, weight: Weight) -> str | None:
        return None if weight.is_contiguous() else "the weight is not contiguous"

    def is_row_major(self, weight: Weight) -> bool:
        return weight.is_contiguous()

    def align(self, tensor: Tensor, weight: Weight) -> Tensor:
        return tensor if tensor.is_contiguous() else tensor.contiguous()

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        private.wait()
        return list(map(private.address_of, tensors))

    def extent(self, tensor: Tensor) -> tuple[int, int] | None:
        steps = [step * tensor.itemsize for step in tensor.stride()]
        return strides.extent(self.addresses([tensor])[0], tensor.shape, steps, tensor.itemsize)

    def has_views(self, tensor: Tensor) -> bool:
        return isinstance(tensor, mindspore.Tensor) and tensor.is_contiguous()

    def flattened(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1)

    def thread_count(self) -> int:
        return max(1, mindspore.get_context("runtime_num_threads") or super().thread_count())

    def mark_written(self, weights: Weights) -> None:
        if self.written is not None:
            self.written.update(zip(map(id, weights), weights))

    def bump_versions(self) -> None:
        """Tell autograd of the weights that kernels have written to.

        Only a copy raises a weight's version, and that costs more than the update. So this runs
        only when a loss that was recorded before an update is differentiated after it.
        """
        with self.updating():
            while self.written:
                weight = self.written.popitem()[1]
                weight.copy_(weight)
