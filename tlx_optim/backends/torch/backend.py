"""torch tensors as weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import torch

from tlx_optim.backends import strides
from tlx_optim.backends.base import attributes, math_of, unwrap_keras
from tlx_optim.backends.model import ModelTensor
from tlx_optim.backends.torch import autograd, cuda, foreach, guards, layers, shards
from tlx_optim.backends.torch.native import FusedOps, has_foreach_optimizer
from tlx_optim.backends.torch.replicas import Replicas, any_sharded, in_group
from tlx_optim.kernels.base import Case, Offer
from tlx_optim.kernels.code import Code
from tlx_optim.kernels.interpreter import OpsKernel, Rows
from tlx_optim.kernels.native import require_plain_floats

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _is_freed(tensor: Any) -> bool:
    """Autograd's all-zero gradients have no memory either, but can be copied."""
    if (
        type(tensor) not in _PLAIN_TYPES
        or tensor.layout != torch.strided
        or tensor._is_zerotensor()
    ):
        return False
    return bool(tensor.numel()) and not tensor.untyped_storage().size()


class TorchBackend(Replicas):
    name = "torch"
    math = math_of(torch)
    native_ops = FusedOps
    has_addresses = True

    def version(self) -> str:
        return str(torch.__version__)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def unwrap(self, tensor: Any) -> Any:
        return unwrap_keras(tensor)

    def dtype(self, tensor: Any) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def device(self, tensor: Any) -> str:
        return str(tensor.device)

    def widest_dtype(self, like: Any) -> str:
        return "float32" if like.device.type == "mps" else "float64"

    def to_numpy(self, tensor: Any) -> np.ndarray:
        if shards.is_sharded(tensor):
            tensor = shards.gathered(tensor)
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
        options = {"copy": True, "memory_format": torch.contiguous_format}
        return tensor.detach().to("cpu", dtype, **options).numpy()

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        tensor = torch.from_numpy(np.array(array, order="C"))
        return tensor if like is None else tensor.to(like.device)

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Any:
        return torch.nn.Parameter(self.cast(self.from_numpy(array), dtype or array.dtype.name))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.to(getattr(torch, dtype))

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def assign(self, target: Any, value: Any) -> None:
        target.copy_(value)

    def write(self, target: Any, array: np.ndarray) -> None:
        # A view of the array where torch allows one: the array may be a whole embedding table.
        source = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        with self.updating():
            if shards.is_sharded(target):
                shards.write(target, source)
            else:
                target.copy_(source)

    def full_like(self, weight: Any, value: float, dtype: str) -> Any:
        with torch.inference_mode(False):
            return torch.full_like(weight.detach(), value, dtype=getattr(torch, dtype))

    def scalar(self, value: Any, dtype: str, like: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(like.device, getattr(torch, dtype))
        # Filled on the device: a copy from the host would wait for the queue. Through float64
        # where there is one, since a number past float32's range is an error to `full`.
        wide = getattr(torch, self.widest_dtype(like))
        return self.cast(torch.full((), value, dtype=wide, device=like.device), dtype)

    def updating(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def is_trainable(self, tensor: Any) -> bool:
        return tensor.requires_grad and tensor.is_leaf

    def weight_fault(self, tensor: Any) -> str | None:
        if not tensor.is_leaf:
            return "is the result of an operation, not a leaf tensor, so an update would be lost"
        if tensor.layout != torch.strided or tensor.is_meta:
            return "is not a dense tensor with storage"
        if shards.is_sharded(tensor):
            return shards.weight_fault(self, tensor)
        if _is_freed(tensor):
            return "has had its storage freed"
        if getattr(tensor, "_fsdp_flattened", False):
            return "belongs to FullyShardedDataParallel, which hides its shape: use fully_shard"
        return strides.SELF_OVERLAP if strides.is_broadcast(tensor.shape, tensor.stride()) else None

    def gradient_fault(self, grad: Any, weight: Any) -> str | None:
        if _is_freed(grad):
            return "has no storage"
        fault = shards.gradient_fault(grad, weight) if any_sharded([grad, weight]) else None
        return fault or super().gradient_fault(grad, weight)

    def fingerprint(self, weights: Sequence[Any], grads: Sequence[Any]) -> Any:
        # A weight that changes device gets a new address, so its device need not be read.
        traits = (
            attributes(weights, "shape", "dtype", "requires_grad"),
            attributes(grads, "shape", "dtype", "device"),
            list(map(torch.Tensor.is_neg, grads)),
        )
        if any_sharded(weights):
            weights = [shards.local(each) if shards.is_sharded(each) else each for each in weights]
        else:
            # Sparse tensors are not contiguous, and some raise when asked.
            with suppress(RuntimeError):
                if all(map(torch.Tensor.is_contiguous, (*weights, *grads))):
                    return traits, self.addresses(weights)
        return traits, list(map(self._memory, weights)), [self._memory(g, False) for g in grads]

    def watch(
        self, weights: Sequence[Any], grads: Sequence[Any]
    ) -> Callable[[Sequence[Any]], bool]:
        in_full = super().watch(weights, grads)
        same_traits = guards.traits_guard([*weights, *grads])
        if same_traits is None:
            return in_full
        addresses = self.addresses(weights)
        return lambda later: (
            (same_traits(*weights, *later) and self.addresses(weights) == addresses)
            or in_full(later)
        )

    def _memory(self, tensor: Any, with_address: bool = True) -> Any:
        if tensor.layout != torch.strided:
            return tensor.layout
        plain = with_address and type(tensor) in _PLAIN_TYPES
        return tensor.stride(), tensor.data_ptr() if plain else tensor.device

    def is_model(self, value: Any) -> bool:
        return layers.is_model(value)

    def describe(self, model: Any) -> list[ModelTensor]:
        shards.reshard(model)
        return layers.describe(model)

    def irregularity(self, weight: Any) -> str | None:
        if shards.is_sharded(weight):
            return shards.SHARDED
        if type(weight) not in _PLAIN_TYPES:
            return f"the weight is a {type(weight).__name__}, a subclass of Tensor"
        if weight.is_neg() or weight.numel() and not weight.data_ptr():
            return "the weight's memory does not hold its values"
        return None if strides.is_gapless(weight.shape, weight.stride()) else strides.GAPS

    def align(self, tensor: Any, weight: Any) -> Any:
        if self.irregularity(weight):
            return tensor.to(weight.device)
        if (
            type(tensor) in _PLAIN_TYPES
            and tensor.device == weight.device
            and not tensor.is_neg()
            and strides.same_order(weight.shape, tensor.stride(), weight.stride())
        ):
            return tensor
        return torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)

    def addresses(self, tensors: Sequence[Any]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, tensors))

    def extent(self, tensor: Any) -> tuple[int, int] | None:
        if type(tensor) not in _PLAIN_TYPES:
            return None
        item = tensor.element_size()
        steps = [step * item for step in tensor.stride()]
        return strides.extent(tensor.data_ptr(), tensor.shape, steps, item)

    def mark_written(self, weights: Sequence[Any]) -> None:
        torch.autograd.graph.increment_version(weights)

    def thread_count(self) -> int:
        return torch.get_num_threads()

    def is_sparse(self, grad: Any) -> bool:
        return grad.layout != torch.strided

    def rows(self, grad: Any) -> Rows:
        if not grad.is_sparse or grad.sparse_dim() != 1:
            raise ValueError(
                'sparse="rows" takes COO gradients that are sparse in their first axis alone, '
                "as those of an Embedding are"
            )
        summed = grad.coalesce()
        return Rows(summed.indices()[0], summed.values())

    def densify(self, grad: Any, weight: Any) -> Any:
        return grad.to_dense()

    def gradients_enabled(self) -> AbstractContextManager[Any]:
        return torch.enable_grad()

    def gradients(
        self,
        loss: Any,
        weights: Sequence[Any],
        scale: Any = None,
        totals: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Any]]:
        with torch.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
            scaled = value if scale is None else value * scale
        if in_group():
            return value, autograd.backward_in_group(scaled, weights, totals)
        # The caller who holds the loss may differentiate it again, as the two halves of a GAN do.
        return value, autograd.backward(scaled, weights, totals, keep_graph=not callable(loss))

    def add_gradients(self, a: Any, b: Any) -> Any:
        return b + a if a.is_sparse else a + b

    def edit_grad_attributes(
        self, hook: Callable[[], None], weights: Sequence[Any], grads: Sequence[Any]
    ) -> list[Any]:
        copies = [grad.to(weight.dtype, copy=True) for grad, weight in zip(grads, weights)]
        return autograd.with_grad_attributes(hook, weights, copies)

    def norm(self, tensor: Any, order: float = 2) -> Any:
        if shards.is_sharded(tensor):
            return shards.norms(self, [tensor], order)[0]
        return super().norm(tensor, order)

    def global_norm(self, tensors: Sequence[Any], order: float) -> Any:
        norms = (shards.norms if any_sharded(tensors) else foreach.norms)(self, tensors, order)
        return self.norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)

    def preference(self, case: Case) -> Sequence[str]:
        return cuda.preference(case)

    def held_back(self, case: Case) -> dict[str, str]:
        return cuda.held_back(case)

    def generated_kernel(self, case: Case) -> Offer:
        if case.irregularity == shards.SHARDED:
            return shards.local_offer(self, self.generated_kernel, case)
        return cuda.offer(self, case) if cuda.serves(case) else super().generated_kernel(case)

    def native_kernel(self, case: Case) -> Offer:
        if case.irregularity == shards.SHARDED:
            return shards.local_offer(self, self.native_kernel, case)
        if not has_foreach_optimizer(case.rule):
            return super().native_kernel(case)
        require_plain_floats(case)
        return self.ops_kernel(case)

    def ops_kernel(self, case: Case) -> Offer:
        if case.irregularity == shards.SHARDED:
            return shards.ops_offer(self)
        if case.irregularity:
            return super().ops_kernel(case)
        return Offer("torch._foreach operations", lambda job: OpsKernel(self, job))

    def execute(
        self, code: Code, columns: Sequence[Sequence[Any]], scalars: Sequence[Any], global_norm: Any
    ) -> list[Any]:
        if any_sharded(columns[0]):
            return shards.execute(self, code, columns, scalars, global_norm)
        if any(type(tensor) not in _PLAIN_TYPES for tensor in columns[0]):
            return super().execute(code, columns, scalars, global_norm)
        return foreach.execute(self, code, columns, scalars, global_norm)
