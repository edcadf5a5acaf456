"""Paddle's optimizer kernels. Those that take lists are one call for all the weights."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from paddle import _C_ops

from tlx_optim.kernels.base import Case, Unavailable
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.native import NativeOps

Tensors = list[Any]


class PaddleOps(NativeOps):
    names = {
        "sgd": "sgd_",
        "momentum": "merged_momentum_",
        "nesterov": "merged_momentum_",
        "adagrad": "adagrad_",
        "adadelta": "adadelta_",
        "adam": "merged_adam_ or adamw_",
        "amsgrad": "merged_adam_ or adamw_",
        "adamax": "adamax_",
    }
    with_l2 = ("momentum", "nesterov")
    with_shrink = ("adam", "amsgrad")

    @classmethod
    def check(cls, kernel: str, case: Case) -> None:
        if kernel == "adamax" and case.device != "cpu":
            raise Unavailable("off the CPU, adamax_ cannot be launched for large tensors")

    def _tensor(self, value: float) -> Any:
        like = self.weights[0]
        return self.backend.scalar(value, self.backend.dtype(like), like).reshape([1])

    @cached_property
    def _zero_power(self) -> Any:
        return self._tensor(0.0)

    def sgd(self, grads: Tensors, *, lr: float) -> None:
        rate = self._tensor(lr)
        for weight, grad in zip(self.weights, grads):
            _C_ops.sgd_(weight, rate, grad, None, False)
        self.backend.memory.mark_written(self.weights)

    def momentum(
        self,
        grads: Tensors,
        buffers: Tensors,
        *,
        lr: float,
        momentum: float,
        l2: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        count = len(grads)
        _C_ops.merged_momentum_(
            self.weights, grads, buffers, [self._tensor(lr)] * count, None, momentum, nesterov,
            ["l2_decay" if l2 else ""] * count, [l2] * count, False, 1.0,
        )  # fmt: skip
        self.backend.memory.mark_written(self.weights)

    def nesterov(self, grads: Tensors, buffers: Tensors, **numbers: Any) -> None:
        self.momentum(grads, buffers, nesterov=True, **numbers)

    def adagrad(self, grads: Tensors, sums: Tensors, *, lr: float, eps: float) -> None:
        rate = self._tensor(lr)
        for weight, grad, total in zip(self.weights, grads, sums):
            _C_ops.adagrad_(weight, grad, total, rate, None, eps, False)
        self.backend.memory.mark_written(self.weights)

    def adadelta(
        self,
        grads: Tensors,
        squares: Tensors,
        deltas: Tensors,
        *,
        lr: float,
        rho: float,
        eps: float,
    ) -> None:
        rate = self._tensor(lr)
        for tensors in zip(self.weights, grads, squares, deltas):
            _C_ops.adadelta_(*tensors, rate, None, rho, eps, False)
        self.backend.memory.mark_written(self.weights)

    def adam(
        self,
        grads: Tensors,
        means: Tensors,
        squares: Tensors,
        peaks: Tensors | None = None,
        *,
        lr: float,
        beta_1: float,
        beta_2: float,
        eps: float,
        shrink: float = 0.0,
    ) -> None:
        rate, power, count = self._tensor(lr), self._zero_power, len(grads)
        if shrink:
            for weight, grad, *slots in zip(
                self.weights, grads, means, squares, peaks or [None] * count
            ):
                _C_ops.adamw_(
                    weight, grad, rate, *slots, power, power, None, None, beta_1, beta_2, eps, 1.0,
                    shrink / lr, True, False, 1000, False, True, bool(peaks),
                )  # fmt: skip
        else:
            _C_ops.merged_adam_(
                self.weights, grads, [rate] * count, means, squares, peaks, [power] * count,
                [power] * count, None, beta_1, beta_2, eps, False, True, bool(peaks),
            )  # fmt: skip
        self.backend.memory.mark_written(self.weights)

    amsgrad = adam

    def adamax(
        self, grads: Tensors, means: Tensors, peaks: Tensors, *, lr: float, beta_1: float
    ) -> None:
        rate = self._tensor(lr)
        for weight, grad, mean, peak in zip(self.weights, grads, means, peaks):
            _C_ops.adamax_(
                weight, grad, rate, mean, peak, self._zero_power, None, beta_1, 1.0, 0.0, False
            )
        self.backend.memory.mark_written(self.weights)


class PaddleKernels(Kernels):
    native_ops = PaddleOps
