"""The `paddle.optimizer` form."""
