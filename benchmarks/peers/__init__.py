"""Each framework's own optimizers.

A module has `modes(name, weights, grads)`, which gives a step function for each way that the
framework can run that optimizer (none if it lacks it), and `wait()`.
"""
