"""Where the files of Keras and of TensorLayerX hold a model's variables."""

from collections.abc import Mapping
from contextlib import ExitStack

import keras
from keras.src.saving import saving_lib

from tlx_optim.common.aliases import Param
from tlx_optim.interface.models import replaced
from tlx_optim.layers.layer_settings import Layer

Place = tuple[str, ...]


class _Recorder(saving_lib.H5IOStore):
    """Lets Keras's own saver lay out a file, and writes none."""

    def __init__(self) -> None:
        self.names: dict[Place, str] = {}
        self.variables: dict[Place, dict[str, Param]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Mapping[str, str] | None = None) -> dict[str, Param]:
        place = tuple(filter(None, path.split("/")))
        self.names[place] = (metadata or {}).get("name", "")
        return self.variables.setdefault(place, {})


def places(model: Layer) -> tuple[dict[Place, str], dict[Place, dict[str, Param]]]:
    """Returns each layer's name and its variables by their keys, both by its place in a file."""
    recorder = _Recorder()
    with ExitStack() as stack:
        for layer in model._flatten_layers():
            if getattr(layer, "lora_enabled", False):  # It would give a sum, and not its variable.
                stack.enter_context(replaced(layer, "lora_enabled", False))
        saving_lib._save_state(model, recorder, None, "", set())
    return recorder.names, recorder.variables


def tensorlayerx_weights(model: Layer) -> list[Param] | None:
    """Returns the weights as TensorLayerX's files list them, or None for a model of Keras's."""
    return None if isinstance(model, keras.Layer) else list(model.all_weights)
