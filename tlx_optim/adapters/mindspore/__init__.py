"""The `mindspore.nn.Optimizer` form."""
