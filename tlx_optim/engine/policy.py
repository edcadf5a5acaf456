"""The choices that are fixed when an optimizer is built."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tlx_optim import arguments
from tlx_optim.backends.base import Backend
from tlx_optim.kernels.base import PATHS
from tlx_optim.loss_scale import LossScale, checked_loss_scale


@dataclass(frozen=True)
class Policy:
    kernel: str = "auto"
    on_nonfinite: str = "propagate"
    sparse: str = "dense"
    loss_scale: LossScale | None = None
    #: None leaves it to the backend.
    param_sync_iter: int | None = None

    @classmethod
    def checked(
        cls, kernel: Any, on_nonfinite: Any, sparse: Any, loss_scale: Any, param_sync_iter: Any
    ) -> Policy:
        if param_sync_iter is not None:
            param_sync_iter = arguments.integer("param_sync_iter", param_sync_iter, at_least=1)
        policy = cls(
            arguments.choice("kernel", kernel, ("auto", *PATHS)),
            arguments.choice("on_nonfinite", on_nonfinite, ("propagate", "skip", "raise")),
            arguments.choice("sparse", sparse, ("dense", "rows")),
            checked_loss_scale(loss_scale),
            param_sync_iter,
        )
        if policy.loss_scale and policy.on_nonfinite == "raise":
            raise ValueError(
                "loss_scale finds its scale by skipping steps that overflow: it cannot go with "
                'on_nonfinite="raise"'
            )
        return policy

    def checked_backend(self, backend: Backend) -> Backend:
        if self.param_sync_iter is not None and not backend.broadcasts_weights:
            raise ValueError(
                f"param_sync_iter is for Jittor under MPI: on {backend.name} the optimizer never "
                "broadcasts the weights. Leave it out."
            )
        return backend

    @property
    def checks_finite(self) -> bool:
        return self.on_nonfinite != "propagate" or self.loss_scale is not None
