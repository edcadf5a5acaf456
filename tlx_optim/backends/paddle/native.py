"""Paddle's optimizer kernels. Those that take lists are one call for all the weights."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from paddle import _C_ops

from tlx_optim.aliases import Tensor
from tlx_optim.kernels.base import Case, Unavailable
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.native import NativeOps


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
    with_decay = ("adam", "amsgrad")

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

    def run(self, grads: list[Tensor], k: Mapping[str, Any]) -> None:
        rate, rows = self._tensor(k["lr"]), zip(self.weights, grads, *self.slots)
        if self.kernel == "sgd":
            for weight, grad in rows:
                _C_ops.sgd_(weight, rate, grad, None, False)
        elif self.kernel == "adagrad":
            for row in rows:
                _C_ops.adagrad_(*row, rate, None, k["eps"], False)
        elif self.kernel == "adadelta":
            for row in rows:
                _C_ops.adadelta_(*row, rate, None, k["rho"], k["eps"], False)
        elif self.kernel == "adamax":
            numbers = self._zero_power, None, k["beta_1"], 1.0, 0.0, False
            for weight, grad, *slots in rows:
                _C_ops.adamax_(weight, grad, rate, *slots, *numbers)
        elif self.kernel in ("adam", "amsgrad"):
            self._adam(grads, rate, k)
        else:
            count, l2, nesterov = len(grads), k.get("l2", 0.0), self.kernel == "nesterov"
            _C_ops.merged_momentum_(
                self.weights, grads, *self.slots, [rate] * count, None, k["momentum"], nesterov,
                ["l2_decay" if l2 else ""] * count, [l2] * count, False, 1.0,
            )  # fmt: skip

    def _adam(self, grads: list[Tensor], rate: Tensor, k: Mapping[str, Any]) -> None:
        power, count, amsgrad = self._zero_power, len(grads), self.kernel == "amsgrad"
        means, squares = self.slots[:2]
        peaks = self.slots[2] if amsgrad else None
        numbers = k["beta_1"], k["beta_2"], k["eps"]
        if k.get("decay"):
            rows = zip(self.weights, grads, means, squares, peaks or [None] * count)
            for weight, grad, *slots in rows:
                _C_ops.adamw_(
                    weight, grad, rate, *slots, power, power, None, None, *numbers, 1.0,
                    k["decay"], True, False, 1000, False, True, amsgrad,
                )  # fmt: skip
        else:
            _C_ops.merged_adam_(
                self.weights, grads, [rate] * count, means, squares, peaks, [power] * count,
                [power] * count, None, *numbers, False, True, amsgrad,
            )  # fmt: skip


class PaddleKernels(Kernels):
    native_ops = PaddleOps
