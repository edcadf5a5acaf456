"""The schedule that follows a metric instead of the step."""

import math
from collections.abc import Mapping
from typing import Any

from tlx_optim.common.aliases import Number
from tlx_optim.common.arguments import choice, integer, real
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.compilers import outside_compilers
from tlx_optim.lr.base import LRScheduler
from tlx_optim.lr.checks import require_floor, scalar


class ReduceOnPlateau(LRScheduler):
    """Cuts the learning rate when a metric has stopped improving.

    It has no value for a future step, so it cannot be read with `at()`, plotted or nested.
    `LRScheduler` describes the other arguments.

    Args:
        mode: Whether a lower metric is better, "min", or a higher one, "max".
        factor: What a cut multiplies the value by, between 0 and 1.
        patience: How many steps without progress are allowed. The next one brings a cut.
        threshold: By how much a metric must beat the best so far, to be progress.
        threshold_mode: Whether `threshold` is a share of the best metric's absolute value, "rel",
            or an amount, "abs".
        cooldown: How many steps after a cut are ignored.
        min_lr: The least value, at most `learning_rate`.
        epsilon: A cut of this much or less is not made.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.ReduceOnPlateau(1.0, factor=0.5, patience=1)
        >>> for loss in [3.0, 2.0, 2.0, 2.0]:
        ...     schedule.step(loss)
        >>> schedule()
        0.5
    """

    def __init__(
        self,
        learning_rate: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        epsilon: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        self.mode = choice("mode", mode, ("min", "max"))
        self.factor = real("factor", factor, above=0, below=1)
        self.patience = integer("patience", patience, at_least=0)
        self.threshold = real("threshold", threshold, at_least=0)
        self.threshold_mode = choice("threshold_mode", threshold_mode, ("rel", "abs"))
        self.cooldown = integer("cooldown", cooldown, at_least=0)
        self.min_lr = real("min_lr", min_lr, at_least=0)
        self.epsilon = real("epsilon", epsilon, at_least=0)
        self.best: float | None = None
        self.num_bad_epochs = 0
        self.cooldown_counter = 0
        super().__init__(learning_rate, verbose=verbose)
        require_floor("min_lr", self.min_lr, self.base_lr)

    def get_lr(self) -> float:
        return self.last_lr

    @outside_compilers
    def step(self, metrics: Number, epoch: int | None = None) -> None:  # type: ignore[override]
        """Take the latest metric, and cut the value if that is due.

        Args:
            metrics: A number, or any framework's tensor of one element. A NaN or an infinity is no
                progress.
            epoch: What `last_epoch` becomes; by default one more. It has no effect on the value.

        Example:
            >>> from tlx_optim import lr
            >>> schedule = lr.ReduceOnPlateau(1.0, patience=0)
            >>> schedule.step(2.0)
            >>> schedule.step(2.5)
            >>> schedule()
            0.1
        """
        step = self._next_step(epoch)
        metric = scalar("metrics", metrics)
        with uninterrupted():
            self.last_epoch = step
            self.last_lr = self._take(metric)
        self._stepped()

    def _take(self, metric: float) -> float:
        """Note one metric, and return the learning rate from now on."""
        if self.cooldown_counter:
            self.cooldown_counter -= 1
        elif self._is_progress(metric):
            self.best, self.num_bad_epochs = metric, 0
        elif self.num_bad_epochs < self.patience:
            self.num_bad_epochs += 1
        else:
            self.num_bad_epochs, self.cooldown_counter = 0, self.cooldown
            lower = max(self.last_lr * self.factor, self.min_lr)
            if self.last_lr - lower > self.epsilon:
                return lower
        return self.last_lr

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "mode": self.mode,
            "best": self.best,
            "num_bad_epochs": self.num_bad_epochs,
            "cooldown_counter": self.cooldown_counter,
        }

    def _checked_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if state["mode"] != self.mode:
            raise ValueError(f"cannot load a state of mode {state['mode']!r} into {self.mode!r}")
        return super()._checked_state(state) | {
            "best": None if state["best"] is None else real("best", state["best"]),
            "num_bad_epochs": integer("num_bad_epochs", state["num_bad_epochs"], at_least=0),
            "cooldown_counter": integer("cooldown_counter", state["cooldown_counter"], at_least=0),
        }

    def _is_progress(self, metric: float) -> bool:
        # Nothing could beat a NaN or an infinity that became the best.
        if not math.isfinite(metric):
            return False
        if self.best is None:
            return True
        margin = self.threshold * (abs(self.best) if self.threshold_mode == "rel" else 1)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin
