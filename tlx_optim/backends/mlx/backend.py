"""MLX's arrays, and the entries of its modules, as weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np

from tlx_optim.backends.mlx.compiled import PASS_THE_STATE, MlxGraphs
from tlx_optim.backends.mlx.kernels import MlxKernels
from tlx_optim.backends.mlx.models import MlxModels
from tlx_optim.backends.mlx.variables import (
    PASS_THE_MODEL,
    ArrayEntry,
    ModuleEntry,
    WideEntry,
    copy_of,
    find_origins,
    given_for,
    is_known_weight,
    is_traced,
    note_replaced,
    set_value,
    unwrap,
    value_of,
)
from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Params, Tensor, Weight, Weights
from tlx_optim.interface.backend import attributes, math_of
from tlx_optim.interface.matrices import Matrices
from tlx_optim.ir.packing import BFLOAT16

_BARE = (
    "mx.compile replaces the arrays that it is given, so a compiled step cannot train a bare "
    "array. Make it an attribute of an nn.Module"
)
_READS_OLD_ARRAY = (
    "the loss reads an array that was taken out of a model and given as a weight. Such an array "
    "keeps its old value. For the weight, read the model's attribute inside the loss. For a "
    f"constant, use mx.stop_gradient. Or {PASS_THE_MODEL.lower()}"
)
#: On a CPU, MLX adds values one by one. In float32, this many stay within 4e-6.
_SHORT_SUM = 4096
_DTYPES = {str(x).rpartition(".")[2]: x for x in vars(mx).values() if isinstance(x, mx.Dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class MlxMatrices(Matrices):
    has_accurate_mean = drops_batch_of_one = True

    def mean(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        total, count = tensor, math.prod(tensor.shape[axis] for axis in axes)
        if axes and tensor.shape[max(axes)] <= _SHORT_SUM:
            total = total.sum(max(axes), keepdims=True)
        total = self.backend.cast(total, self.backend.widest_dtype(tensor))
        return (total.sum(tuple(axes), keepdims=True) / count).astype(tensor.dtype)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return mx.concatenate(list(tensors), axis)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.view(_DTYPES[dtype])

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        return mx.pad(vector, (0, count))


class MlxBackend(MlxGraphs):
    name = "mlx"
    math = math_of(mx)
    numpy_bfloat16 = BFLOAT16
    takes_tensors = False
    read, copy, unwrap = staticmethod(value_of), staticmethod(copy_of), staticmethod(unwrap)

    def __init__(self) -> None:
        super().__init__()
        self.kernels = MlxKernels(self)
        self.matrices = MlxMatrices(self)
        self.models = MlxModels(self)
        self._constants = WeakValueDictionary[int, Tensor]()
        self._differentiated: set[int] = set()

    def version(self) -> str:
        return mx.__version__

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, mx.array | ArrayEntry)

    def dtype(self, tensor: Tensor) -> str:
        return _NAMES[tensor.dtype]

    def device(self, tensor: Tensor) -> str:
        # All devices share the arrays, and the default one computes.
        return mx.default_device().type.name

    def widest_dtype(self, like: Tensor) -> str:
        return "float64" if mx.default_device().type == mx.cpu else "float32"

    def accelerators(self) -> list[str]:
        return ["gpu"] if mx.is_available(mx.gpu) else []

    def unwrap_each(self, params: Params) -> list[Weight]:
        find_origins(params)
        return list(map(unwrap, params))

    def is_trainable(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, ModuleEntry) or tensor.is_trainable

    def looks_swapped(self, grad: Gradient, weight: Weight) -> bool:
        """A bare array does not show whether it is a weight, but the last `gradients` does."""
        first, second = (
            isinstance(x, ModuleEntry) or id(x) in self._differentiated for x in (grad, weight)
        )
        if weight is None:
            return isinstance(grad, mx.array | ArrayEntry)
        return first and not second and is_known_weight(grad)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        is_narrow = self.dtype(tensor) == "bfloat16"
        if isinstance(tensor, WideEntry):
            return tensor.to_numpy()
        return np.array(self.cast(tensor, "float32") if is_narrow else value_of(tensor), order="C")

    def peek(self, tensor: Tensor) -> np.ndarray:
        array = value_of(tensor)
        return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        array = np.asarray(array)
        return mx.array(array, _DTYPES[array.dtype.name])

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        return mx.array(array, _DTYPES[dtype or array.dtype.name])

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        array = value_of(tensor)
        return array if array.dtype == _DTYPES[dtype] else array.astype(_DTYPES[dtype])

    def assign(self, target: Tensor, value: Tensor) -> None:
        if self.trace() is not None:
            self._require_carried([target])
        else:  # Or else each step would add to a graph that nothing computes.
            mx.async_eval(value_of(value))
        set_value(target, copy_of(value))

    def _require_carried(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if not is_traced(value_of(tensor)):
                raise RuntimeError(PASS_THE_STATE if isinstance(tensor, ArrayEntry) else _BARE)

    def write(self, target: Tensor, array: np.ndarray) -> None:
        if isinstance(target, WideEntry):
            target.write(array)
            return
        if np.asarray(array).dtype == BFLOAT16:
            value = mx.array(array.view(np.uint16)).view(mx.bfloat16)
            mx.async_eval(value)
        else:
            value = mx.array(np.asarray(array), target.dtype)
        if isinstance(target, ModuleEntry):
            note_replaced(target)
        set_value(target, value)

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        return self.full(weight.shape, value, dtype, weight)

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: Weight) -> Tensor:
        slot = mx.full(shape, self.scalar(value, dtype, like))
        mx.async_eval(slot)
        return ArrayEntry([slot])

    def scalar(self, value: Number, dtype: str, like: Tensor) -> Tensor:
        if self.is_tensor(value):
            return self.cast(value, dtype)
        constant = mx.array(np.array(value, np.float64), _DTYPES[dtype])
        self._constants[id(constant)] = constant
        return constant

    def to_broadcast(self, op: str, operands: Sequence[Tensor]) -> list[Tensor]:
        """Keeps `mx.compile` from fusing a small operand into the kernel of a large one.

        The kernel would compute it again for each value. A constant is best compiled in, but in a
        select it would make a branch, which takes ten times as long.
        """
        size = max(x.size for x in operands)
        fused = () if op == "where" else self._constants
        return [x if x.size == size or id(x) in fused else mx.contiguous(x) for x in operands]

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        return (
            WideEntry(array) if array.dtype == np.float64 else ArrayEntry([self.from_numpy(array)])
        )

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        if not callable(loss):
            raise TypeError(
                "MLX cannot differentiate a loss that has been computed already, inside "
                "`with opt.record():` or not. Pass a function that computes it, as in "
                "opt.gradient(lambda: loss_fn(model, batch), weights)."
            )
        self._differentiated, count = set(map(id, weights)), len(weights)
        if self.trace() is not None:
            self._require_carried(weights)
        # A loss that read one of the arrays that stand for entries would get no gradient by it.
        targets, reached = [*weights, *given_for(weights)], set[int]()
        held = list(map(copy_of, targets))

        def run(values: list[Tensor]) -> tuple[Tensor, Tensor]:
            for index, (target, value) in enumerate(zip(targets, values)):
                set_value(target, _noting(reached, index)(value))
            value = value_of(self.check_loss(loss()))
            seed = 1 if scale is None else self.scalar(scale, self.dtype(value), value)
            return (value * seed).reshape(()), value

        try:
            (_, value), found = mx.value_and_grad(run)(held)
        finally:
            for target, array in zip(targets, held):
                set_value(target, array)
        if max(reached, default=0) >= count:
            raise ValueError(_READS_OLD_ARRAY)
        grads = self.added_to(totals, [found[i] if i in reached else None for i in range(count)])
        models = {id(x.model): x.model for x in weights if isinstance(x, ModuleEntry)}
        is_traced([value, grads, *models.values()])
        return value, grads

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        is_stray = self.trace() is None and is_traced(value_of(grad))
        return f"is being traced, but {PASS_THE_STATE}" if is_stray else None

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        grads = list(map(value_of, grads))
        traits = attributes([*map(value_of, weights), *grads], "shape", "dtype")
        return (
            traits,
            list(map(self.is_trainable, weights)),
            is_traced(grads[:1]),
            self.device(None),
        )


def _noting(reached: set[int], index: int) -> Callable[[Tensor], Tensor]:
    """An identity that adds `index` to `reached` if the loss uses it. MLX would give zeros."""

    def backward(primal: Tensor, cotangent: Tensor, output: Tensor) -> Any:
        reached.add(index)
        return cotangent

    identity = mx.custom_function(lambda x: x)
    identity.vjp(backward)
    return identity
