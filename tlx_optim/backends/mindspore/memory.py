"""Where MindSpore's tensors lie, and whether they have moved."""

from collections.abc import Sequence

import mindspore
from mindspore import Parameter

from tlx_optim.backends import strides
from tlx_optim.backends.mindspore import private
from tlx_optim.common.aliases import Gradient, Grads, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend, attributes


class MindSporeMemory(Backend):
    has_addresses = True
    #: The weights whose memory was written since the last recording began, by their id.
    written: dict[int, Weight] | None = None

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
