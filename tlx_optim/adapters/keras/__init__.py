"""The `keras.optimizers` form, on TensorFlow, torch and JAX."""

import tlx_optim.backends.keras  # noqa: F401  It checks the release of Keras.
