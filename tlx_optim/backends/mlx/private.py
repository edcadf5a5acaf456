"""What we use of MLX's private parts."""

from mlx import nn


def frozen_names(module: nn.Module) -> set[str]:
    """The names of a module's own frozen parameters. Its public filter is five times as slow."""
    return module._no_grad
