"""How to walk and watch the models of TensorFlow: Keras's and TensorLayerX's."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import tensorflow as tf

from tlx_optim.backends.keras.models import KerasModels
from tlx_optim.backends.tensorflow import private
from tlx_optim.common.aliases import Param
from tlx_optim.interface.models import After, Before, Models, replaced
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.tables.tensorlayerx import TENSORLAYERX


class TensorFlowModels(KerasModels):
    def for_value(self, value: object) -> Models:
        return TensorLayerXModels(self.backend) if private.is_tensorlayerx_module(value) else self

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
    def watching(self, layer: Layer, before: Before, after: After) -> Iterator[None]:
        with super().watching(layer, before, after), ExitStack() as stack:
            if hasattr(layer, "convolution_op"):
                # On a CPU, a grouped convolution has gradients only because Keras compiles it.
                compiled = _functions(are_eager=False)(layer.convolution_op)
                stack.enter_context(replaced(layer, "convolution_op", compiled))
            yield

    def has_values(self) -> bool:
        return tf.executing_eagerly()


class TensorLayerXModels(Models):
    """On TensorFlow, TensorLayerX's modules are plain objects that hold variables."""

    table = TENSORLAYERX

    def is_model(self, value: object) -> bool:
        return private.is_tensorlayerx_module(value)

    def describe(self, model: Layer) -> list[ModelTensor]:
        return self.walk(model)

    def children(self, layer: Layer) -> Iterator[tuple[str, Layer]]:
        yield from layer.name_layers().items()

    def tensors(self, layer: Layer) -> Iterator[tuple[str, Param, bool]]:
        if private.is_unbuilt(layer):
            raise ValueError(
                f"{type(layer).__name__} has no weights yet: call the model on a batch first"
            )
        for name, variable, is_trained in private.tensorlayerx_variables(layer):
            yield name, variable, not is_trained

    def stand_in(self, tensor: Param, dtype: str, undo: ExitStack) -> Param:
        value = self.backend.cast(self.backend.read(tensor), dtype)
        is_variable = isinstance(tensor, tf.Variable)
        return tf.Variable(value, trainable=tensor.trainable) if is_variable else value

    def probing(self) -> AbstractContextManager[object]:
        return self.backend.models.probing()

    def has_values(self) -> bool:
        return tf.executing_eagerly()

    def call_attributes(self, layer: Layer) -> tuple[str, str]:
        # A recurrent layer's `act` is the name of its own nonlinearity.
        return self.forward, "act" if self.description(layer).rearranged else ""


@contextmanager
def _functions(are_eager: bool) -> Iterator[None]:
    were_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(are_eager)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(were_eager)
