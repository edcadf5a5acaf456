"""MLX's arrays, and the entries of its modules, as weights."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import mlx.core as mx
import numpy as np

from tlx_optim.backends.mlx.kernels import MlxKernels
from tlx_optim.backends.mlx.models import MlxModels
from tlx_optim.backends.mlx.variables import (
    Entry,
    ModuleEntry,
    WideEntry,
    copy_of,
    entry_of,
    find_origins,
    is_traced,
    set_value,
    value_of,
)
from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend, math_of
from tlx_optim.interface.matrices import Matrices

PASS_THE_STATE = (
    "mx.compile changes only the state that it is given. Use optimizer = tlx_optim.to_native(opt) "
    "and state = [model.state, optimizer.state], and compile with inputs=state, outputs=state"
)
_REPLACED = (
    "has replaced an array that was given as a weight before, and would start afresh. Pass the "
    "model itself, as in params=model, or the same arrays on every step"
)
_DTYPES = {str(x).rpartition(".")[2]: x for x in vars(mx).values() if isinstance(x, mx.Dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class MlxMatrices(Matrices):
    drops_batch_of_one = True

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return mx.concatenate(list(tensors), axis)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.view(_DTYPES[dtype])

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        return mx.pad(vector, (0, count))


class MlxBackend(Backend):
    name = "mlx"
    math = math_of(mx)
    takes_tensors = False
    read, copy = staticmethod(value_of), staticmethod(copy_of)

    def __init__(self) -> None:
        self.kernels = MlxKernels(self)
        self.matrices = MlxMatrices(self)
        self.models = MlxModels(self)
        #: An entry of each optimizer's state that a compiled function may be given.
        self.carried: WeakSet[Entry] = WeakSet()
        self._last_trace: Tensor = None
        self._checks: list[Callable[[], None]] = []

    def version(self) -> str:
        return mx.__version__

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, mx.array | Entry)

    def dtype(self, tensor: Tensor) -> str:
        return _NAMES[value_of(tensor).dtype]

    def device(self, tensor: Tensor) -> str:
        # All devices share the arrays, and the default one computes.
        return mx.default_device().type.name

    def widest_dtype(self, like: Tensor) -> str:
        return "float64" if mx.default_device().type == mx.cpu else "float32"

    def accelerators(self) -> list[str]:
        return ["gpu"] if mx.is_available(mx.gpu) else []

    def is_trainable(self, tensor: Tensor) -> bool:
        entry = entry_of(tensor)
        return not isinstance(entry, ModuleEntry) or entry.is_trainable

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        is_narrow = self.dtype(tensor) == "bfloat16"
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
        return value_of(tensor).astype(_DTYPES[dtype])

    def assign(self, target: Tensor, value: Tensor) -> None:
        if self.trace() is not None and not is_traced(value_of(target)):
            raise RuntimeError(PASS_THE_STATE)
        set_value(target, copy_of(value))
        if self.trace() is None:  # Or else each step would add to a graph that nothing computes.
            mx.async_eval(value_of(target))

    def write(self, target: Tensor, array: np.ndarray) -> None:
        set_value(target, mx.array(np.asarray(array), value_of(target).dtype))

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        return self.full(weight.shape, value, dtype, weight)

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: Weight) -> Tensor:
        return Entry([mx.full(shape, self.scalar(value, dtype, like))])

    def scalar(self, value: Number, dtype: str, like: Tensor) -> Tensor:
        if self.is_tensor(value):
            return self.cast(value, dtype)
        return mx.array(np.array(value, np.float64), _DTYPES[dtype])

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        value = self.from_numpy(array)
        return WideEntry(value) if value.dtype == mx.float64 else Entry([value])

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        if not callable(loss):
            raise TypeError(
                "MLX cannot differentiate a loss that has been computed already, inside "
                "`with opt.record():` or not. Pass a function that computes it, as in "
                "opt.gradient(lambda: loss_fn(model, batch), weights)."
            )
        held, reached = list(map(copy_of, weights)), set[int]()

        def run(values: list[Tensor]) -> tuple[Tensor, Tensor]:
            for index, (weight, value) in enumerate(zip(weights, values)):
                set_value(weight, _noting(reached, index)(value))
            value = value_of(self.check_loss(loss()))
            seed = 1 if scale is None else self.scalar(scale, self.dtype(value), value)
            return (value * seed).reshape(()), value

        try:
            (_, value), found = mx.value_and_grad(run)(held)
        finally:
            for weight, array in zip(weights, held):
                set_value(weight, array)
        grads = self.added_to(totals, [g if i in reached else None for i, g in enumerate(found)])
        models = {
            id(x.model): x.model for x in map(entry_of, weights) if isinstance(x, ModuleEntry)
        }
        is_traced([value, grads, *models.values()])
        return value, grads

    def weight_faults(self, weights: Weights) -> list[str | None]:
        repeats = find_origins(weights)
        return [_REPLACED if id(weight) in repeats else None for weight in weights]

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        is_stray = self.trace() is None and is_traced(value_of(grad))
        return f"is being traced, but {PASS_THE_STATE}" if is_stray else None

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        arrays = [*map(value_of, weights), *map(value_of, grads)]
        return (
            [(x.shape, _NAMES[x.dtype]) for x in arrays],
            list(map(self.is_trainable, weights)),
            is_traced(arrays[len(weights) :]),
            self.device(None),
        )

    def trace(self) -> Hashable | None:
        tracer = next(filter(_is_traced_input, map(value_of, self.carried)), None)
        if tracer is not self._last_trace:  # No hook tells when a trace ends, but this one has.
            self._last_trace = tracer
            while self._checks:
                self._checks.pop()()
        return None if tracer is None else id(tracer)

    def at_trace_end(self, check: Callable[[], None]) -> None:
        self._checks.append(check)


def _is_traced_input(array: Tensor) -> bool:
    # A compiled function that has raised leaves its inputs with no values.
    with suppress(RuntimeError):
        return is_traced(array)
    return False


def _noting(reached: set[int], index: int) -> Callable[[Tensor], Tensor]:
    """An identity that adds `index` to `reached` if the loss depends on it. MLX would give zeros."""

    def backward(primal: Tensor, cotangent: Tensor, output: Tensor) -> Any:
        reached.add(index)
        return cotangent

    identity = mx.custom_function(lambda x: x)
    identity.vjp(backward)
    return identity
