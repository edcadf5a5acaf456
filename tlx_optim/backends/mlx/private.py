"""What we use of MLX's private parts."""

from collections.abc import Callable

from mlx import nn, optimizers

from tlx_optim.common.aliases import Tensor


def frozen_names(module: nn.Module) -> set[str]:
    """The names of a module's own frozen parameters. Its public filter is five times as slow."""
    return module._no_grad


def schedules_of(optimizer: optimizers.Optimizer) -> dict[str, Callable[[Tensor], Tensor]]:
    """Returns the functions of the step by which an optimizer sets the entries of its state."""
    return optimizer._schedulers
