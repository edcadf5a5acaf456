"""Where the files of Keras and of TensorLayerX hold a model's variables."""

from contextlib import ExitStack

import keras

from tlx_optim.backends.keras import private
from tlx_optim.backends.keras.private import Place
from tlx_optim.common.aliases import Param
from tlx_optim.interface.models import replaced
from tlx_optim.layers.layer_settings import Layer


def places(model: Layer) -> tuple[dict[Place, str], dict[Place, dict[str, Param]]]:
    """Returns each layer's name and its variables by their keys, both by its place in a file."""
    with ExitStack() as stack:
        for layer in private.all_layers(model):
            if getattr(layer, "lora_enabled", False):  # It would give a sum, and not its variable.
                stack.enter_context(replaced(layer, "lora_enabled", False))
        return private.file_places(model)


def tensorlayerx_weights(model: Layer) -> list[Param] | None:
    """Returns the weights as TensorLayerX's files list them, or None for a model of Keras's."""
    return None if isinstance(model, keras.Layer) else list(model.all_weights)
