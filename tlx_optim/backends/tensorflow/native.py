"""TensorFlow's ResourceApply kernels."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tlx_optim.kernels.native import NativeOps

Tensors = list[Any]


class ResourceOps(NativeOps):
    names = {
        "sgd": "ResourceApplyGradientDescent",
        "momentum": "ResourceApplyMomentum",
        "nesterov": "ResourceApplyMomentum",
        "adagrad": "ResourceApplyAdagradV2",
        "adadelta": "ResourceApplyAdadelta",
        "adam": "ResourceApplyAdam",
        "amsgrad": "ResourceApplyAdamWithAmsgrad",
        "adamax": "ResourceApplyAdaMax",
    }

    def sgd(self, grads: Tensors, *, lr: Any) -> None:
        self._each("sgd", {"delta": grads}, {}, alpha=lr)

    def momentum(self, grads: Tensors, buffers: Tensors, **numbers: Any) -> None:
        self._each("momentum", {"grad": grads}, {"accum": buffers}, **numbers)

    def nesterov(self, grads: Tensors, buffers: Tensors, **numbers: Any) -> None:
        self.momentum(grads, buffers, use_nesterov=True, **numbers)

    def adagrad(self, grads: Tensors, sums: Tensors, *, lr: Any, eps: Any) -> None:
        self._each("adagrad", {"grad": grads}, {"accum": sums}, lr=lr, epsilon=eps)

    def adadelta(
        self, grads: Tensors, squares: Tensors, deltas: Tensors, *, lr: Any, rho: Any, eps: Any
    ) -> None:
        slots = {"accum": squares, "accum_update": deltas}
        self._each("adadelta", {"grad": grads}, slots, lr=lr, rho=rho, epsilon=eps)

    def adam(
        self, grads: Tensors, *slots: Tensors, lr: Any, beta_1: Any, beta_2: Any, eps: Any
    ) -> None:
        kernel = "amsgrad" if len(slots) == 3 else "adam"
        self._each(
            kernel, {"grad": grads}, dict(zip(("m", "v", "vhat"), slots)),
            beta1_power=0.0, beta2_power=0.0, lr=lr, beta1=beta_1, beta2=beta_2, epsilon=eps,
        )  # fmt: skip

    amsgrad = adam

    def adamax(
        self, grads: Tensors, means: Tensors, peaks: Tensors, *, lr: Any, beta_1: Any
    ) -> None:
        self._each(
            "adamax", {"grad": grads}, {"m": means, "v": peaks},
            beta1_power=0.0, lr=lr, beta1=beta_1, beta2=1.0, epsilon=0.0,
        )  # fmt: skip

    def _each(
        self, kernel: str, grads: dict[str, Tensors], slots: dict[str, Tensors], **numbers: Any
    ) -> None:
        op, like = getattr(tf.raw_ops, self.names[kernel]), self.weights[0]
        shared = {
            name: value
            if isinstance(value, bool)
            else self.backend.scalar(value, like.dtype.name, like)
            for name, value in numbers.items()
        }
        for i, weight in enumerate(self.weights):
            handles = {name: column[i].handle for name, column in slots.items()}
            op(
                var=weight.handle,
                **{name: column[i] for name, column in grads.items()},
                **handles,
                **shared,
            )
