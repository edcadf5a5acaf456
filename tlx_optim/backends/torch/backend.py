"""torch tensors as weights."""

from contextlib import AbstractContextManager
from types import SimpleNamespace

import numpy as np
import torch

from tlx_optim.backends.torch import shards
from tlx_optim.backends.torch.autograd import TorchAutodiff
from tlx_optim.backends.torch.kernels import TorchKernels, TorchNorms
from tlx_optim.backends.torch.matrices import TorchMatrices
from tlx_optim.backends.torch.memory import TorchMemory, is_freed
from tlx_optim.backends.torch.models import TorchModels
from tlx_optim.backends.torch.shards import TorchReplicas
from tlx_optim.backends.torch.tracer import TorchTracer, is_capturing, refuse_new_state
from tlx_optim.common.aliases import Gradient, Number, Param, Tensor, Weight
from tlx_optim.interface.backend import Rows, math_of, unwrap_keras
from tlx_optim.ir.packing import BFLOAT16
from tlx_optim.weights import AlwaysTrained

#: NumPy's names for the dtypes that weights and slots have.
_TYPE_CODES = {
    torch.bfloat16: "=u2",
    torch.float16: "=f2",
    torch.float32: "=f4",
    torch.float64: "=f8",
    torch.int8: "|i1",
    torch.uint8: "|u1",
}


def _unwrap(tensor: Param) -> Weight:
    return tensor.value if type(tensor) is AlwaysTrained else unwrap_keras(tensor)


class TorchBackend(TorchAutodiff, TorchMemory, TorchNorms, TorchReplicas, TorchTracer):
    name = "torch"
    math = math_of(torch)
    unwrap = staticmethod(_unwrap)
    numpy_bfloat16 = BFLOAT16

    def __init__(self) -> None:
        self.kernels = TorchKernels(self)
        self.matrices = TorchMatrices(self)
        self.models = TorchModels(self)

    def version(self) -> str:
        return str(torch.__version__)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def device(self, tensor: Tensor) -> str:
        return str(tensor.device)

    def widest_dtype(self, like: Tensor) -> str:
        return "float32" if like.device.type == "mps" else "float64"

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        if shards.is_sharded(tensor):
            tensor = shards.gathered(tensor)
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
        options = {"copy": True, "memory_format": torch.contiguous_format}
        return tensor.detach().to("cpu", dtype, **options).numpy()

    def peek(self, tensor: Tensor) -> np.ndarray:
        if shards.is_sharded(tensor):
            tensor = shards.gathered(tensor)
        memory = self._memory(tensor)
        if memory is not None:
            return memory
        own = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return (own.view(torch.uint16) if own.dtype == torch.bfloat16 else own).numpy()

    def memory_to_write(self, tensor: Tensor) -> np.ndarray | None:
        memory = self._memory(tensor)
        if memory is not None:
            self.mark_written([tensor])
        return memory

    def _memory(self, tensor: Tensor) -> np.ndarray | None:
        """Not `tensor.numpy()`, after which the tensor's storage could never be resized."""
        is_dense = tensor.is_cpu and tensor.layout == torch.strided and self.has_views(tensor)
        if not (is_dense and tensor.is_contiguous() and tensor.numel()):
            return None
        if tensor.dtype not in _TYPE_CODES or is_freed(tensor):
            return None
        interface = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "typestr": _TYPE_CODES[tensor.dtype],
        }
        storage = tensor.untyped_storage()  # The array keeps it alive.
        return np.asarray(SimpleNamespace(__array_interface__=interface, storage=storage))

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        tensor = torch.from_numpy(np.array(array, order="C"))
        return tensor if like is None else tensor.to(like.device)

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        return torch.nn.Parameter(self.cast(self.from_numpy(array), dtype or array.dtype.name))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, dtype))

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def assign(self, target: Tensor, value: Tensor) -> None:
        target.copy_(value)

    def write(self, target: Tensor, array: np.ndarray) -> None:
        is_number = array.shape == () and array.dtype.name == self.dtype(target)
        if is_number and not shards.is_sharded(target):
            self._fill(target, array.item())
            return
        # A view of the array where torch allows one: the array may be a whole embedding table.
        is_viewable = array.flags.writeable and min(array.strides, default=0) >= 0
        array = array if is_viewable else np.array(array)
        if array.dtype == BFLOAT16:
            source = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            source = torch.from_numpy(array)
        with self.updating():
            if shards.is_sharded(target):
                shards.write(target, source)
            else:
                target.copy_(source)

    def _fill(self, target: Tensor, value: float) -> None:
        """Write one number without a copy from the host, which would wait for the GPU."""
        if is_capturing():
            raise RuntimeError(
                "a CUDA graph would keep this learning rate or count for ever. Step the schedule, "
                "set opt.lr or load a state outside the capture."
            )
        with self.updating():
            target.fill_(value)

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        refuse_new_state()
        with torch.inference_mode(False):
            return torch.full_like(weight.detach(), value, dtype=getattr(torch, dtype))

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: Weight) -> Tensor:
        refuse_new_state()
        with torch.inference_mode(False):
            return torch.full(shape, value, dtype=getattr(torch, dtype), device=like.device)

    def scalar(self, value: Number, dtype: str, like: Tensor) -> Tensor:
        if isinstance(value, torch.Tensor):
            return value.to(like.device, getattr(torch, dtype))
        # Filled on the device: a copy from the host would wait for the queue. Through float64
        # where there is one, since a number past float32's range is an error to `full`.
        wide = getattr(torch, self.widest_dtype(like))
        return self.cast(torch.full((), value, dtype=wide, device=like.device), dtype)

    def multiples(self, count: int, factor: int, modulus: int, like: Tensor) -> Tensor:
        return (torch.arange(count, device=like.device) * factor % modulus).to(like.dtype)

    def updating(self) -> AbstractContextManager[object]:
        return torch.set_grad_enabled(False)  # It takes half the time of no_grad().

    def is_trainable(self, tensor: Tensor) -> bool:
        return tensor.requires_grad and tensor.is_leaf

    def is_sparse(self, grad: Gradient) -> bool:
        return grad.layout != torch.strided

    def sparse_rows(self, grad: Gradient) -> Rows:
        if not grad.is_sparse or grad.sparse_dim() != 1:
            raise ValueError(
                'sparse="rows" takes COO gradients that are sparse in their first axis alone, '
                "as those of an Embedding are"
            )
        summed = grad.coalesce()
        return Rows(summed.indices()[0], summed.values())

    def densify(self, grad: Gradient, weight: Weight) -> Tensor:
        return grad.to_dense()

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return tensor.index_select(0, indices)  # Far faster than indexing.
