"""Flax's and Keras's variables as weights, and JAX's arrays as all other tensors."""

import importlib.util
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tlx_optim.backends.jax import traces, variables
from tlx_optim.backends.jax.autograd import IMMUTABLE, JaxAutodiff, is_stand_in
from tlx_optim.backends.jax.kernels import JaxKernels, JaxNorms
from tlx_optim.backends.jax.trees import JaxModels
from tlx_optim.backends.jax.variables import (
    Variable,
    gathered,
    sharded_as,
    sharding_of,
    value_of,
    where,
    whole_beside,
)
from tlx_optim.common.aliases import Gradient, Grads, Number, Param, Tensor, Weight, Weights
from tlx_optim.common.copying import in_c_order
from tlx_optim.interface.backend import math_of
from tlx_optim.interface.matrices import Matrices
from tlx_optim.ir.code import compute_dtype

T = TypeVar("T")


class JaxMatrices(Matrices):
    has_accurate_mean = drops_batch_of_one = has_half_products = True

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        wide = compute_dtype(str(a.dtype))
        return jnp.matmul(a, b, precision="highest", preferred_element_type=wide)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return gathered(tensor).reshape(tuple(shape))

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return jnp.concatenate(list(tensors), axis)

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        return jnp.pad(vector, (0, count))


class JaxBackend(JaxAutodiff, JaxNorms):
    name = "jax"
    math = math_of(jnp, where=where)
    math.barrier = jax.lax.optimization_barrier
    numpy_bfloat16 = np.dtype(jnp.bfloat16)
    transposes_quickly = has_pure_steps = True
    read = copy = staticmethod(value_of)

    def __init__(self) -> None:
        super().__init__()
        self.kernels = JaxKernels(self)
        self.matrices = JaxMatrices(self)
        self.models = JaxModels(self)

    def version(self) -> str:
        return jax.__version__

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array) or is_stand_in(value) or variables.is_variable(value)

    def dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype)

    def device(self, tensor: Tensor) -> str:
        sharding = sharding_of(tensor)
        devices = sharding.device_set if sharding else jax.local_devices()[:1]
        name = f"{next(iter(devices)).platform}:{','.join(map(str, sorted(x.id for x in devices)))}"
        return "cpu" if name == "cpu:0" else name

    def widest_dtype(self, like: Tensor) -> str:
        return "float64" if jax.default_backend() in ("cpu", "gpu") else "float32"

    def is_trainable(self, tensor: Tensor) -> bool:
        return variables.is_trainable(tensor)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        dtype = "float32" if self.dtype(tensor) == "bfloat16" else None
        return np.array(self._on_host(tensor), dtype, order="C")

    def peek(self, tensor: Tensor) -> np.ndarray:
        array = self._on_host(tensor)
        return array.view(np.uint16) if array.dtype == self.numpy_bfloat16 else array

    def _on_host(self, tensor: Tensor) -> np.ndarray:
        if isinstance(tensor, variables.WideVariable):
            return variables.host_from_bits(tensor.stored(), tensor.dtype)
        array = value_of(tensor)
        if is_stand_in(array):
            raise ValueError("this weight has a shape and no values, as from eval_shape")
        if isinstance(array, jax.core.Tracer) and traces.staging() is None:
            array = jax.lax.stop_gradient(array)
        elif isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.ndim:
            # An array keeps its copy on the host for life, so a short-lived alias makes that copy.
            shards = [shard.data for shard in array.addressable_shards]
            array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        with self.updating():
            return jax.device_put(np.array(array), whole_beside(like))

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        value = self.from_numpy(np.asarray(array, jnp.dtype(dtype or array.dtype)))
        # Keras needs no Flax, and `doctor` must work beside it.
        if importlib.util.find_spec("flax") is None:
            return Variable(value)
        return importlib.import_module("flax.nnx").Param(value)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        array = value_of(tensor)
        if str(array.dtype) == dtype:
            return array
        with self.updating():
            return jax.lax.convert_element_type(array, dtype)

    def assign(self, target: Tensor, value: Tensor) -> None:
        if self.trace() is not None and not variables.is_carried(target):
            raise RuntimeError(traces.PASS_THE_OPTIMIZER)
        if not isinstance(target, variables.WideVariable):
            value = sharded_as(value_of(value), value_of(target))
        variables.set_value(target, value)

    def write(self, target: Tensor, array: np.ndarray) -> None:
        def part(index: Any = ...) -> np.ndarray:
            own = np.asarray(np.asarray(array)[index], jnp.dtype(target.dtype))
            # On a CPU the device may go on using an array in C order. Any other it copies itself.
            return own.copy() if own.flags.c_contiguous else own

        sharding = sharding_of(target)
        with self.updating():
            if isinstance(target, variables.WideVariable):
                value: Any = in_c_order(part())
            elif sharding is None:
                value = jax.device_put(part())
            else:
                value = jax.make_array_from_callback(np.shape(array), sharding, part)
        if np.ndim(array):  # The caller may change its array only once the device has read it.
            jax.block_until_ready(value)
        variables.set_value(target, value)

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        return self._full(self.shape(weight), value, dtype, sharding_of(weight))

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: Weight) -> Tensor:
        return self._full(shape, value, dtype, whole_beside(like))

    def scalar(self, value: Number, dtype: str, like: Tensor) -> Tensor:
        if self.is_tensor(value):
            return self.cast(value, dtype)
        with self.updating(), np.errstate(over="ignore"):
            return jnp.asarray(np.array(value, jnp.dtype(dtype)))

    def for_users(self, tensor: Tensor) -> Tensor:
        return self.cast(tensor, jax.dtypes.canonicalize_dtype(tensor.dtype).name)

    def round_to(self, tensor: Tensor, dtype: str) -> Tensor:
        # XLA drops a cast that is cast straight back. It cannot see through the bits.
        bits = jax.lax.bitcast_convert_type(tensor.astype(dtype), np.uint16)
        return jax.lax.bitcast_convert_type(bits & 0x7FFF | bits & 0x8000, dtype).astype(np.float32)

    def updating(self) -> AbstractContextManager[object]:
        """Bias corrections and norms need float64, which the rest of a program need not have."""
        return jax.enable_x64(True)

    def _full(self, shape: tuple[int, ...], value: float, dtype: str, sharding: Any) -> Variable:
        with self.updating():
            return Variable(jnp.full(shape, value, dtype, device=sharding))

    def weight_fault(self, tensor: Tensor) -> str | None:
        if isinstance(tensor, variables.Place) and not tensor.is_writable:
            kind = type(tensor.container).__name__
            return (
                f"is in a {kind}, which cannot be changed. Keep the weights in dicts and lists. "
                "Or, with Linen, pass module.bind(variables), and take the report's model"
            )
        return IMMUTABLE if isinstance(tensor, jax.Array) else None

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        if isinstance(grad, jax.core.Tracer) and self.trace() is None:
            return f"is being traced by grad or vmap: {traces.PASS_THE_OPTIMIZER}"
        return f"cannot be applied: the weight {IMMUTABLE}" if is_stand_in(weight) else None

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        arrays = map(value_of, (*weights, *grads))
        return (
            [(x.shape, x.dtype, getattr(x, "sharding", None)) for x in arrays],
            [x.trainable for x in weights if variables.is_of_keras(x)],
        )

    def align(self, tensor: Tensor, weight: Weight) -> Tensor:
        wanted, found = sharding_of(weight), sharding_of(tensor)
        if wanted is None or not isinstance(value_of(tensor), jax.Array):
            return tensor
        found = found or value_of(tensor).sharding
        if found.is_equivalent_to(wanted, len(weight.shape)):
            return tensor
        return jax.device_put(value_of(tensor), wanted)

    def accelerators(self) -> list[str]:
        return [f"{x.platform}:{x.id}" for x in jax.local_devices() if x.platform != "cpu"]

    def trace(self) -> Hashable | None:
        # Keras's step is pure even where it is not compiled.
        scope = traces.keras_scope()
        return traces.staging() or (None if hasattr(scope, "updated") else scope)

    def outside_graph(self, weight: Param) -> Param:
        if frame := traces.frames.now():
            weight = frame.outer.get(id(weight), weight)
        if variables.is_variable(weight) and not variables.is_carried(weight):
            raise RuntimeError(traces.PASS_THE_OPTIMIZER)
        return weight

    def eagerly(self, action: Callable[[], T]) -> T:
        with jax.core.eval_context():
            return action()

    def at_trace_end(self, check: Callable[[], None]) -> None:
        if frame := traces.frames.by_trace.get(traces.staging()):
            frame.checks.append(check)

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        return variables.WideVariable(array, whole_beside(like))
