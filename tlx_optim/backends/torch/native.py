"""torch's fused optimizer kernels."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from tlx_optim.kernels.base import Case, Unavailable
from tlx_optim.kernels.native import NativeOps, is_built_in
from tlx_optim.rule import Rule, rule_name

Tensors = list[Any]


def has_foreach_optimizer(rule: Rule) -> bool:
    """Whether torch's own fastest form of this rule is a series of foreach operations."""
    return is_built_in(rule) and rule_name(rule) in ("RMSprop", "Adadelta", "Adamax", "Nadam")


class FusedOps(NativeOps):
    names = {
        **dict.fromkeys(("sgd", "momentum", "nesterov"), "torch._fused_sgd_"),
        "adagrad": "torch._fused_adagrad_",
        **dict.fromkeys(("adam", "amsgrad"), "torch._fused_adam_ or _fused_adamw_"),
    }
    with_l2 = tuple(names)
    with_shrink = ("adam", "amsgrad")
    exact_beta_devices = ("cpu",)

    @classmethod
    def check(cls, kernel: str, case: Case) -> None:
        device = torch.device(case.device).type
        op = (
            "sgd"
            if kernel in ("momentum", "nesterov")
            else "adam"
            if kernel == "amsgrad"
            else kernel
        )
        key = torch._C._dispatch_key_for_device(device)
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::_fused_{op}_", key):
            raise Unavailable(f"this torch has no _fused_{op}_ for {device}")

    @cached_property
    def _late_steps(self) -> Tensors:
        """So late a step that the kernel's own bias correction is 1."""
        late = torch.full((), 1e30, dtype=torch.float32, device=self.weights[0].device)
        return [late] * len(self.weights)

    def sgd(self, grads: Tensors, *, lr: float, l2: float = 0.0) -> None:
        self.momentum(grads, [], lr=lr, momentum=0.0, l2=l2)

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
        torch._fused_sgd_(
            self.weights, grads, buffers, weight_decay=l2, momentum=momentum, lr=lr, dampening=0.0,
            nesterov=nesterov, maximize=False, is_first_step=False,
        )  # fmt: skip
        self.backend.memory.mark_written(self.weights)

    def nesterov(self, grads: Tensors, buffers: Tensors, **numbers: Any) -> None:
        self.momentum(grads, buffers, nesterov=True, **numbers)

    def adagrad(
        self, grads: Tensors, sums: Tensors, *, lr: float, eps: float, l2: float = 0.0
    ) -> None:
        torch._fused_adagrad_(
            self.weights, grads, sums, self._late_steps, lr=lr, lr_decay=0.0, weight_decay=l2,
            eps=eps, maximize=False,
        )  # fmt: skip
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
        l2: float = 0.0,
        shrink: float = 0.0,
    ) -> None:
        fused, decay = (torch._fused_adamw_, shrink / lr) if shrink else (torch._fused_adam_, l2)
        fused(
            self.weights, grads, means, squares, peaks or [], self._late_steps, lr=lr, beta1=beta_1,
            beta2=beta_2, weight_decay=decay, eps=eps, amsgrad=bool(peaks), maximize=False,
        )  # fmt: skip
        self.backend.memory.mark_written(self.weights)

    amsgrad = adam
