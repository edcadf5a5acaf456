"""Paddle's optimizer kernels. Those that take lists are one call for all the weights."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import paddle

from tlx_optim.backends.paddle import private
from tlx_optim.backends.paddle.private import kernels
from tlx_optim.common.aliases import Numbers, Tensor
from tlx_optim.kernels.base import Case, Unavailable
from tlx_optim.kernels.choice import Kernels
from tlx_optim.kernels.native import NativeOps

_COMPATIBLE = "FLAGS_use_accuracy_compatible_kernel"
_rate_dtypes: dict[Any, str] = {}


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
        "lamb": "lamb_",
    }
    with_l2 = ("momentum", "nesterov", "lamb")
    with_decay = ("adam", "amsgrad")

    @classmethod
    def check(cls, kernel: str, case: Case) -> None:
        if kernel == "adamax" and case.device != "cpu":
            raise Unavailable("off the CPU, adamax_ cannot be launched for large tensors")

    def _tensor(self, value: float) -> Tensor:
        like = self.weights[0]
        return self.backend.scalar(value, self.backend.dtype(like), like).reshape([1])

    @cached_property
    def _zero_power(self) -> Tensor:
        return self._tensor(0.0)

    def run(self, grads: list[Tensor], k: Numbers) -> None:
        if self.kernel in ("adam", "amsgrad"):
            self._adam(grads, k, self._checked_rate_dtype(k))
            return
        rate, rows = self._tensor(k["lr"]), zip(self.weights, grads, *self.slots)
        if self.kernel == "sgd":
            for weight, grad in rows:
                kernels.sgd_(weight, rate, grad, None, False)
        elif self.kernel == "adagrad":
            for row in rows:
                kernels.adagrad_(*row, rate, None, k["eps"], False)
        elif self.kernel == "adadelta":
            for row in rows:
                kernels.adadelta_(*row, rate, None, k["rho"], k["eps"], False)
        elif self.kernel == "adamax":
            numbers = self._zero_power, None, k["beta_1"], 1.0, 0.0, False
            for weight, grad, *slots in rows:
                kernels.adamax_(weight, grad, rate, *slots, *numbers)
        elif self.kernel == "lamb":
            self._lamb(grads, rate, k)
        else:
            count, l2, nesterov = len(grads), k.get("l2", 0.0), self.kernel == "nesterov"
            kernels.merged_momentum_(
                self.weights, grads, *self.slots, [rate] * count, None, k["momentum"], nesterov,
                ["l2_decay" if l2 else ""] * count, [l2] * count, False, 1.0,
            )  # fmt: skip

    def _lamb(self, grads: list[Tensor], rate: Tensor, k: Numbers) -> None:
        """The kernel divides the mean by 1 - power, and then moves that power on."""
        power = self._tensor(1 - 1 / k["correction"])
        numbers = k.get("l2", 0.0), k["beta_1"], k["beta_2"], k["eps"], True, False
        for weight, grad, *slots in zip(self.weights, grads, *self.slots):
            powers = kernels.assign(power), self._zero_power
            kernels.lamb_(weight, grad, rate, *slots, *powers, None, None, *numbers)

    def _checked_rate_dtype(self, k: Numbers) -> str:
        backend, like = self.backend, self.weights[0]
        is_compatible = private.is_flag_set(_COMPATIBLE)
        form = self.kernel, bool(k.get("decay")), bool(k["beta_1"]), is_compatible
        key = backend.device(like), backend.dtype(like), form
        if key not in _rate_dtypes:
            _rate_dtypes[key] = self._rate_dtype(k)
        return _rate_dtypes[key]

    def _rate_dtype(self, k: Numbers) -> str:
        """The dtype in which Adam's kernel wants its rate, found by a step with a known result.

        Releases differ in that dtype, and in what they make of a power of 0.
        """
        beta_1, decay = 0.5 * bool(k["beta_1"]), 0.25 * bool(k.get("decay"))
        numbers = {"lr": 0.5, "beta_1": beta_1, "beta_2": 0.75, "eps": 1.0, "decay": decay}
        for dtype in (self.backend.dtype(self.weights[0]), "float64"):
            weight, slots = self._tensor(1.0), [[self._tensor(0.0)] for _ in self.slots]
            with suppress(ValueError, TypeError, RuntimeError):
                PaddleOps(self.backend, self.kernel, [weight], slots)._adam(
                    [self._tensor(2.0)], numbers, dtype
                )
                if abs(weight.item() - (1 - 0.5 * decay - 0.5 * (1 - beta_1))) < 1e-6:
                    return dtype
        raise RuntimeError(
            f"the Adam kernel of Paddle {paddle.__version__} does not compute what it used to, "
            f'as may be so with {_COMPATIBLE}: use kernel="ops"'
        )

    def _adam(self, grads: list[Tensor], k: Numbers, rate_dtype: str) -> None:
        rate = self.backend.scalar(k["lr"], rate_dtype, self.weights[0]).reshape([1])
        power, count, amsgrad = self._zero_power, len(grads), self.kernel == "amsgrad"
        means, squares = self.slots[:2]
        peaks = self.slots[2] if amsgrad else None
        numbers = k["beta_1"], k["beta_2"], k["eps"]
        if k.get("decay"):
            rows = zip(self.weights, grads, means, squares, peaks or [None] * count)
            for weight, grad, *slots in rows:
                kernels.adamw_(
                    weight, grad, rate, *slots, power, power, None, None, *numbers, 1.0,
                    k["decay"], True, False, 1000, False, True, amsgrad,
                )  # fmt: skip
        else:
            kernels.merged_adam_(
                self.weights, grads, [rate] * count, means, squares, peaks, [power] * count,
                [power] * count, None, *numbers, False, True, amsgrad,
            )  # fmt: skip


class PaddleKernels(Kernels):
    native_ops = PaddleOps
