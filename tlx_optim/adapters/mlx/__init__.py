"""The `mlx.optimizers` form."""
