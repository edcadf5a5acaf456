"""The `torch.optim` form."""
