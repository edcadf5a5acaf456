"""The models of TensorFlow: Keras's and TensorLayerX's."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from tlx_optim.backends.keras import calls
from tlx_optim.backends.keras.layers import KerasModels
from tlx_optim.backends.tensorflow import tensorlayerx
from tlx_optim.interface.models import After, Before, replaced
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Settings


class TensorFlowModels(KerasModels):
    def is_model(self, value: Any) -> bool:
        return super().is_model(value) or tensorlayerx.is_module(value)

    def describe(self, model: Any) -> list[ModelTensor]:
        if tensorlayerx.is_module(model):
            return tensorlayerx.Modules().walk(model)
        return super().describe(model)

    def layers(self, model: Any) -> dict[str, Any]:
        if tensorlayerx.is_module(model):
            return tensorlayerx.Modules().layers(model)
        return super().layers(model)

    def settings(self, layer: Any) -> Settings:
        if tensorlayerx.is_module(layer):
            return tensorlayerx.settings(layer)
        return super().settings(layer)

    @contextmanager
    def probing(self) -> Iterator[None]:
        with _functions(are_eager=True), warnings.catch_warnings(), ExitStack() as stack:
            # By default a GPU rounds the factors of a float32 product to TF32.
            config = tf.config.experimental
            allow = config.enable_tensor_float_32_execution
            stack.callback(allow, config.tensor_float_32_execution_enabled())
            allow(False)
            # `predict` makes a dataset, which warns that it is not eager too.
            warnings.filterwarnings("ignore", "Even though the `tf.config")
            yield

    @contextmanager
    def watching(self, layer: Any, before: Before, after: After) -> Iterator[None]:
        with ExitStack() as stack:
            if tensorlayerx.is_module(layer):
                act = "act" if tensorlayerx.Modules().identify(layer) else None
                stack.enter_context(calls.watching(self, layer, "forward", act, before, after))
            else:
                stack.enter_context(super().watching(layer, before, after))
            if convolve := getattr(layer, "convolution_op", None):
                # On a CPU, a grouped convolution has gradients only because Keras compiles it.
                compiled = _functions(are_eager=False)(convolve)
                stack.enter_context(replaced(layer, "convolution_op", compiled))
            yield

    def has_values(self) -> bool:
        return tf.executing_eagerly()


@contextmanager
def _functions(are_eager: bool) -> Iterator[None]:
    were_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(are_eager)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(were_eager)
