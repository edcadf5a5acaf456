"""Keras 3's models and optimizers, whichever of TensorFlow, torch and JAX runs them."""

import keras  # noqa: F401

from tlx_optim.common import versions

# In earlier releases a layer's weight is no `keras.Variable`, and would be passed over.
versions.require("tlx_optim", "keras", versions.OLDEST["keras"])
