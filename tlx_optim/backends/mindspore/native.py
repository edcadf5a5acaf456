"""MindSpore's optimizer primitives."""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any

from mindspore import Parameter, ops

from tlx_optim.kernels.base import Case, Unavailable
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.native import NativeOps

Tensors = list[Any]


@cache
def _primitive(name: str, **attributes: Any) -> Any:
    return getattr(ops, name)(**attributes)


class ApplyOps(NativeOps):
    names = {
        "sgd": "ApplyGradientDescent",
        # Not ApplyMomentum, whose CPU kernel ignores use_nesterov.
        "momentum": "SGD",
        "nesterov": "SGD",
        "adagrad": "ApplyAdagradV2",
        "adadelta": "ApplyAdadelta",
        "adam": "Adam",
        "amsgrad": "ApplyAdamWithAmsgradV2",
        "adamax": "ApplyAdaMax",
    }

    @classmethod
    def check(cls, kernel: str, case: Case) -> None:
        if case.dtype != "float32":
            raise Unavailable(f"MindSpore's {cls.names[kernel]} is only reliable in float32")
        if kernel == "adagrad" and case.device != "cpu":
            raise Unavailable("off the CPU, ApplyAdagradV2 adds eps inside the root")

    def _tensors(self, *numbers: float) -> Tensors:
        return [self.backend.scalar(number, "float32", self.weights[0]) for number in numbers]

    def sgd(self, grads: Tensors, *, lr: float) -> None:
        op, (rate,) = _primitive(self.names["sgd"]), self._tensors(lr)
        for weight, grad in zip(self.weights, grads):
            op(weight, rate, grad)

    def momentum(
        self,
        grads: Tensors,
        buffers: Tensors,
        *,
        lr: float,
        momentum: float,
        nesterov: bool = False,
    ) -> None:
        op = _primitive("SGD", nesterov=nesterov)
        rate, mu = self._tensors(lr, momentum)
        for weight, grad, buffer, started in zip(self.weights, grads, buffers, self._started):
            op(weight, grad, rate, buffer, mu, started)

    @cached_property
    def _started(self) -> Tensors:
        """SGD takes a flag for each element, where 0 says that this is not its first step."""
        shapes = {weight.shape: weight for weight in self.weights}
        flags = {
            shape: self.backend.full_like(like, 0.0, "float32") for shape, like in shapes.items()
        }
        return [flags[weight.shape] for weight in self.weights]

    def nesterov(self, grads: Tensors, buffers: Tensors, **numbers: Any) -> None:
        self.momentum(grads, buffers, nesterov=True, **numbers)

    def adagrad(self, grads: Tensors, sums: Tensors, *, lr: float, eps: float) -> None:
        self._each(_primitive(self.names["adagrad"], epsilon=eps), grads, [sums], lr)

    def adadelta(self, grads: Tensors, *slots: Tensors, lr: float, rho: float, eps: float) -> None:
        self._each(_primitive(self.names["adadelta"]), grads, slots, lr, rho, eps)

    def adam(
        self, grads: Tensors, *slots: Tensors, lr: float, beta_1: float, beta_2: float, eps: float
    ) -> None:
        op = _primitive(self.names["amsgrad" if len(slots) == 3 else "adam"])
        self._each(op, grads, slots, 0.0, 0.0, lr, beta_1, beta_2, eps)

    amsgrad = adam

    def adamax(self, grads: Tensors, *slots: Tensors, lr: float, beta_1: float) -> None:
        self._each(_primitive(self.names["adamax"]), grads, slots, 0.0, lr, beta_1, 1.0, 0.0)

    def _each(self, op: Any, grads: Tensors, slots: Any, *numbers: float) -> None:
        scalars = self._tensors(*numbers)
        for grad, *targets in zip(grads, self.weights, *slots):
            if grad.shape:
                op(*targets, *scalars, grad)
                continue
            # Some of the kernels refuse tensors with no axes.
            vectors = [Parameter(each.reshape(1) * 1) for each in targets]
            op(*vectors, *scalars, grad.reshape(1))
            for target, vector in zip(targets, vectors):
                self.backend.assign(target, vector.reshape(()))


class MindSporeKernels(Kernels):
    native_ops = ApplyOps
