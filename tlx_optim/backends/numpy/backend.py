"""NumPy arrays as weights."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from tlx_optim.backends import strides
from tlx_optim.common.aliases import Grads, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend, math_of
from tlx_optim.interface.matrices import Matrices
from tlx_optim.ir.operations import nearest_bfloat16
from tlx_optim.ir.packing import BFLOAT16, bits_of_bfloat16, from_bits


class NumPyBackend(Backend):
    name = "numpy"
    math = math_of(np)
    has_addresses = True

    def __init__(self) -> None:
        self.matrices = Matrices(self)

    def version(self) -> str:
        return np.__version__

    def is_tensor(self, value: object) -> bool:
        # Arithmetic on an array with no axes gives a NumPy scalar.
        return isinstance(value, np.ndarray | np.generic)

    def dtype(self, tensor: Tensor) -> str:
        # A slot holds the bits. A weight may have the dtype of ml_dtypes.
        return "bfloat16" if tensor.dtype == BFLOAT16 else tensor.dtype.name

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        is_narrow = self.dtype(tensor) == "bfloat16"
        return np.array(self.cast(tensor, "float32") if is_narrow else tensor, order="C")

    def peek(self, tensor: Tensor) -> np.ndarray:
        array = np.asarray(tensor)
        return array.view(np.uint16) if self.dtype(tensor) == "bfloat16" else array

    def memory_to_write(self, tensor: Tensor) -> np.ndarray | None:
        return self.peek(tensor) if tensor.flags.c_contiguous and tensor.flags.writeable else None

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        return np.array(array)

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        return np.array(array, dtype)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        tensor = np.asarray(tensor)
        if self.dtype(tensor) == dtype == "bfloat16":
            return tensor
        if dtype == "bfloat16":
            rounded = self.round_to(self.cast(tensor, "float32"), dtype)
            return bits_of_bfloat16(rounded).view(BFLOAT16)
        if tensor.dtype == BFLOAT16:
            tensor = from_bits(tensor.view(np.uint16))
        return np.asarray(tensor, dtype)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.copy("K")

    def assign(self, target: Tensor, value: Tensor) -> None:
        target[...] = value.view(target.dtype) if self.dtype(target) == "bfloat16" else value

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        first = self.cast(np.array(value), dtype)
        return np.full_like(weight, first, first.dtype, subok=False)

    def round_to(self, tensor: Tensor, dtype: str) -> Tensor:
        if dtype != "bfloat16":
            return super().round_to(tensor, dtype)
        # By its bits, since NumPy itself has no such dtype.
        bits = np.asarray(nearest_bfloat16(np.asarray(tensor).view(np.uint32)) << 16, np.uint32)
        return np.where(tensor != tensor, tensor, bits.view(np.float32))

    def updating(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def weight_fault(self, tensor: Tensor) -> str | None:
        if not tensor.flags.writeable or isinstance(tensor, np.generic):
            return "is read-only"
        return strides.self_overlap(tensor.shape, tensor.strides, tensor.itemsize)

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        layouts = [(each.shape, each.dtype, each.strides) for each in (*weights, *grads)]
        return layouts, self.addresses(weights), [each.flags.writeable for each in weights]

    def irregularity(self, weight: Weight) -> str | None:
        if type(weight) is not np.ndarray or not weight.dtype.isnative:
            return "the weight is not a plain array in this machine's byte order"
        gapless = strides.is_gapless(weight.shape, weight.strides, weight.itemsize)
        return None if gapless else strides.GAPS

    def is_row_major(self, weight: Weight) -> bool:
        return weight.flags.c_contiguous

    def has_views(self, tensor: Tensor) -> bool:
        return type(tensor) in (np.ndarray, np.memmap)

    def align(self, tensor: Tensor, weight: Weight) -> Tensor:
        if self.irregularity(weight):
            return tensor
        wanted = [step // weight.itemsize * tensor.itemsize for step in weight.strides]
        plain = type(tensor) is np.ndarray and tensor.dtype.isnative
        if plain and strides.same_order(weight.shape, tensor.strides, wanted):
            return tensor
        aligned = np.empty_like(weight, tensor.dtype.newbyteorder("="))
        aligned[...] = tensor
        return aligned

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return [tensor.__array_interface__["data"][0] for tensor in tensors]

    def extent(self, tensor: Tensor) -> tuple[int, int]:
        start = self.addresses([tensor])[0]
        return strides.extent(start, tensor.shape, tensor.strides, tensor.itemsize)
