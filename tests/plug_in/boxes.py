"""A tiny array library, and the least that a backend for it must define."""

import numpy as np

import tlx_optim
from tlx_optim.backends import math_of


class Box(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, data):
        self.data = np.array(data)
        self.shape = self.data.shape

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return Box(getattr(ufunc, method)(*map(_unboxed, inputs), **options))

    def __array_function__(self, function, types, args, options):
        return Box(function(*map(_unboxed, args), **options))

    def __float__(self):
        return float(self.data)


def _unboxed(value):
    return list(map(_unboxed, value)) if isinstance(value, list) else getattr(value, "data", value)


class BoxBackend(tlx_optim.Backend):
    name = "boxes"
    math = math_of(np)

    def is_tensor(self, value):
        return isinstance(value, Box)

    def dtype(self, tensor):
        return tensor.data.dtype.name

    def to_numpy(self, tensor):
        return tensor.data.copy()

    def from_numpy(self, array, like=None):
        return Box(array)

    def new_weight(self, array, dtype=None):
        return Box(np.asarray(array, dtype))

    def cast(self, tensor, dtype):
        return tensor if self.dtype(tensor) == dtype else Box(tensor.data.astype(dtype))

    def assign(self, target, value):
        target.data[...] = value.data
