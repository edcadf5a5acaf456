"""The same models, written in each framework, for the checkpoint and porting tests.

A model is a list of (attribute name, spec). To add a framework, add a Kit to KITS. A kit imports
its framework only when it is used. Inputs and outputs are NumPy arrays, channels first.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tlx_optim.backends import get_backend
from tlx_optim.interface.registry import models_of


@dataclass(frozen=True)
class Dense:
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Conv:
    inputs: int
    outputs: int
    kernel: tuple
    groups: int = 1
    transposed: bool = False
    bias: bool = True


@dataclass(frozen=True)
class Embedding:
    words: int
    width: int


@dataclass(frozen=True)
class BatchNorm:
    channels: int
    rank: int  # of the feature maps; 0 after a dense layer


@dataclass(frozen=True)
class LayerNorm:
    shape: tuple


@dataclass(frozen=True)
class GroupNorm:
    groups: int
    channels: int


@dataclass(frozen=True)
class Custom:
    """A square matrix product in a layer of no known type. Keras holds its matrix transposed."""

    size: int


TANH, FLATTEN = "tanh", "flatten"


class Kit:
    channels_last = False

    def __init__(self, name):
        self.name = name
        self.backend = get_backend(name)

    def describe(self, model):
        return models_of(self.backend, model).describe(model)

    def build(self, specs, seed):
        """A model whose every float tensor, statistics included, is random."""
        model = self.chain([(name, self.layer(spec)) for name, spec in specs], specs)
        rng = np.random.default_rng(seed)
        for item in self.describe(model):
            tensor = self.backend.unwrap(item.tensor)
            if item.role.name != "batches":
                low, high = (0.5, 1.5) if item.role.name == "variance" else (-0.5, 0.5)
                values = rng.uniform(low, high, self.backend.shape(tensor))
                self.backend.write(tensor, values.astype("float32"))
        return model

    def weights(self, model):
        return [item.tensor for item in self.describe(model) if not item.is_buffer]

    def values(self, model):
        return {
            item.name: self.backend.to_numpy(self.backend.unwrap(item.tensor))
            for item in self.describe(model)
        }

    def output(self, model, x):
        return self.backend.to_numpy(self.call(model, self.tensor(x), training=False))

    def train(self, model, optimizer, x, steps, training=True):
        """Fit a fixed random target."""
        shape = self.output(model, x).shape
        target = self.tensor(np.random.default_rng(7).normal(size=shape).astype("float32"))
        weights, inputs = self.weights(model), self.tensor(x)

        def loss():
            return self.mean((self.call(model, inputs, training) - target) ** 2)

        for _ in range(steps):
            optimizer.apply_gradients(zip(optimizer.gradient(loss, weights), weights))

    def mean(self, tensor):
        return tensor.mean()


class TorchKit(Kit):
    def tensor(self, array):
        import torch

        return torch.tensor(array)

    def call(self, model, x, training):
        return model.train(training)(x)

    def chain(self, layers, specs):
        from collections import OrderedDict

        from torch import nn

        return nn.Sequential(OrderedDict(layers))

    def layer(self, spec):
        import torch
        from torch import nn

        class Product(nn.Module):
            def __init__(self, size):
                super().__init__()
                self.matrix = nn.Parameter(torch.zeros(size, size))

            def forward(self, x):
                return x @ self.matrix.T

        match spec:
            case Dense(inputs, outputs):
                return nn.Linear(inputs, outputs)
            case Conv(inputs, outputs, kernel, groups, transposed, bias):
                cls = getattr(nn, f"Conv{'Transpose' * transposed}{len(kernel)}d")
                return cls(inputs, outputs, kernel, groups=groups, bias=bias)
            case Embedding(words, width):
                return nn.Embedding(words, width)
            case BatchNorm(channels, rank):
                return getattr(nn, f"BatchNorm{max(rank, 1)}d")(channels)
            case LayerNorm(shape):
                return nn.LayerNorm(shape)
            case GroupNorm(groups, channels):
                return nn.GroupNorm(groups, channels)
            case Custom(size):
                return Product(size)
        return {TANH: nn.Tanh, FLATTEN: nn.Flatten}[spec]()


class PaddleKit(Kit):
    def tensor(self, array):
        import paddle

        return paddle.to_tensor(array)

    def call(self, model, x, training):
        model.train() if training else model.eval()
        return model(x)

    def chain(self, layers, specs):
        from paddle import nn

        return nn.Sequential(*layers)

    def layer(self, spec):
        from paddle import nn

        class Product(nn.Layer):
            def __init__(self, size):
                super().__init__()
                self.matrix = self.create_parameter([size, size])

            def forward(self, x):
                return x @ self.matrix.T

        match spec:
            case Dense(inputs, outputs):
                return nn.Linear(inputs, outputs)
            case Conv(inputs, outputs, kernel, groups, transposed, bias):
                cls = getattr(nn, f"Conv{len(kernel)}D{'Transpose' * transposed}")
                return cls(inputs, outputs, kernel, groups=groups, bias_attr=bias and None)
            case Embedding(words, width):
                return nn.Embedding(words, width)
            case BatchNorm(channels, rank):
                return getattr(nn, f"BatchNorm{max(rank, 1)}D")(channels)
            case LayerNorm(shape):
                return nn.LayerNorm(list(shape))
            case GroupNorm(groups, channels):
                return nn.GroupNorm(groups, channels)
            case Custom(size):
                return Product(size)
        return {TANH: nn.Tanh, FLATTEN: nn.Flatten}[spec]()


class MindSporeKit(Kit):
    def tensor(self, array):
        import mindspore

        return mindspore.Tensor(array.copy())

    def call(self, model, x, training):
        return model.set_train(training)(x)

    def chain(self, layers, specs):
        from collections import OrderedDict

        from mindspore import nn

        return nn.SequentialCell(OrderedDict(layers))

    def layer(self, spec):
        from mindspore import Parameter, Tensor, nn, ops

        class Product(nn.Cell):
            def __init__(self, size):
                super().__init__()
                self.matrix = Parameter(Tensor(np.zeros((size, size), "float32")))

            def construct(self, x):
                return ops.matmul(x, self.matrix.T)

        match spec:
            case Dense(inputs, outputs):
                return nn.Dense(inputs, outputs)
            case Conv(inputs, outputs, kernel, groups, transposed, bias):
                cls = getattr(nn, f"Conv{len(kernel)}d{'Transpose' * transposed}")
                size = kernel[0] if len(kernel) == 1 else kernel
                return cls(inputs, outputs, size, pad_mode="valid", group=groups, has_bias=bias)
            case Embedding(words, width):
                return nn.Embedding(words, width)
            case BatchNorm(channels, rank):
                return getattr(nn, f"BatchNorm{max(rank, 1)}d")(channels)
            case LayerNorm(shape):
                return nn.LayerNorm(shape, 1, 1, epsilon=1e-5)
            case GroupNorm(groups, channels):
                return nn.GroupNorm(groups, channels)
            case Custom(size):
                return Product(size)
        return {TANH: nn.Tanh, FLATTEN: nn.Flatten}[spec]()


class KerasKit(Kit):
    channels_last = True

    def tensor(self, array):
        from keras import ops

        return ops.convert_to_tensor(array)

    def mean(self, tensor):
        from keras import ops

        return ops.mean(tensor)

    def call(self, model, x, training):
        from keras import ops

        if model.has_feature_maps:
            x = ops.moveaxis(x, 1, -1)
        y = model(x, training=training)
        return ops.moveaxis(y, -1, 1) if model.has_feature_maps else y

    def chain(self, layers, specs):
        import keras

        class Chain(keras.Model):
            def call(self, x, training):
                for name, _ in layers:
                    x = getattr(self, name)(x, training=training)
                return x

        model = Chain()
        for name, layer in layers:
            setattr(model, name, layer)
        model.has_feature_maps = isinstance(specs[0][1], Conv | BatchNorm | GroupNorm)
        model.built = True
        return model

    def layer(self, spec):
        from keras import layers

        class Product(layers.Layer):
            def build(self, shape):
                self.kernel = self.add_weight(shape=(shape[-1], shape[-1]))

            def call(self, x):
                return x @ self.kernel

        def built(layer, *shape):
            layer.build((None, *shape))
            return layer

        match spec:
            case Dense(inputs, outputs):
                return built(layers.Dense(outputs), inputs)
            case Conv(inputs, outputs, kernel, groups, transposed, bias):
                rank = len(kernel)
                if transposed:
                    cls = getattr(layers, f"Conv{rank}DTranspose")
                    layer = cls(outputs, kernel, use_bias=bias)
                elif groups == inputs > 1:
                    cls = getattr(layers, f"DepthwiseConv{rank}D")
                    layer = cls(kernel, depth_multiplier=outputs // inputs, use_bias=bias)
                else:
                    cls = getattr(layers, f"Conv{rank}D")
                    layer = cls(outputs, kernel, groups=groups, use_bias=bias)
                return built(layer, *[None] * rank, inputs)
            case Embedding(words, width):
                return built(layers.Embedding(words, width))
            case BatchNorm(channels, rank):
                layer = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
                return built(layer, *[None] * rank, channels)
            case LayerNorm(shape):
                axes = list(range(-len(shape), 0))
                return built(layers.LayerNormalization(axes, epsilon=1e-5), *shape)
            case GroupNorm(groups, channels):
                layer = layers.GroupNormalization(groups, epsilon=1e-5)
                return built(layer, None, None, channels)
            case Custom(size):
                return built(Product(), size)
        return layers.Flatten() if spec == FLATTEN else layers.Activation(spec)


class FlaxKit(Kit):
    channels_last = True

    def tensor(self, array):
        import jax.numpy as jnp

        return jnp.array(array)

    def call(self, model, x, training):
        import jax.numpy as jnp

        model.train() if training else model.eval()
        if not model.has_feature_maps:
            return model(x)
        return jnp.moveaxis(model(jnp.moveaxis(x, 1, -1)), -1, 1)

    def chain(self, layers, specs):
        from flax import nnx

        names = [name for name, _ in layers]

        class Chain(nnx.Module):
            def __call__(self, x):
                for name in names:
                    x = getattr(self, name)(x)
                return x

        model = Chain()
        for name, layer in layers:
            setattr(model, name, layer)
        model.has_feature_maps = isinstance(specs[0][1], Conv | BatchNorm | GroupNorm)
        return model

    def layer(self, spec):
        import jax.numpy as jnp
        from flax import nnx

        class Product(nnx.Module):
            def __init__(self, size):
                self.kernel = nnx.Param(jnp.zeros((size, size)))

            def __call__(self, x):
                return x @ self.kernel[...]

        quick = {"rngs": flax_rngs(), "kernel_init": nnx.initializers.zeros}
        norm = {"rngs": flax_rngs(), "epsilon": 1e-5}
        match spec:
            case Dense(inputs, outputs):
                return nnx.Linear(inputs, outputs, **quick)
            case Conv(inputs, outputs, kernel, groups, transposed, bias):
                options = {"padding": "VALID", "use_bias": bias, **quick}
                if transposed:
                    return nnx.ConvTranspose(inputs, outputs, kernel, **options)
                return nnx.Conv(inputs, outputs, kernel, feature_group_count=groups, **options)
            case Embedding(words, width):
                return nnx.Embed(words, width, rngs=flax_rngs())
            case BatchNorm(channels, _):
                return nnx.BatchNorm(channels, momentum=0.9, **norm)
            case LayerNorm(shape):
                axes = tuple(range(-len(shape), 0))
                layer = nnx.LayerNorm(1, reduction_axes=axes, feature_axes=axes, **norm)
                layer.scale, layer.bias = (nnx.Param(jnp.zeros(shape)) for _ in range(2))
                return layer
            case GroupNorm(groups, channels):
                return nnx.GroupNorm(channels, groups, **norm)
            case Custom(size):
                return Product(size)
        return jnp.tanh if spec == TANH else lambda x: x.reshape(len(x), -1)


@cache
def flax_rngs():
    from flax import nnx

    return nnx.Rngs(0)


class MlxKit(Kit):
    channels_last = True

    def tensor(self, array):
        import mlx.core as mx

        return mx.array(array)

    def call(self, model, x, training):
        model.train(training)
        return model(x.moveaxis(1, -1)).moveaxis(-1, 1) if model.has_feature_maps else model(x)

    def chain(self, layers, specs):
        from mlx import nn

        class Chain(nn.Module):
            def __call__(self, x):
                for name, _ in layers:
                    x = getattr(self, name)(x)
                return x

        model = Chain()
        for name, layer in layers:
            setattr(model, name, layer)
        model.has_feature_maps = isinstance(specs[0][1], Conv | BatchNorm | GroupNorm)
        return model

    def layer(self, spec):
        import mlx.core as mx
        from mlx import nn

        class Product(nn.Module):
            def __init__(self, size):
                super().__init__()
                self.matrix = mx.zeros((size, size))

            def __call__(self, x):
                return x @ self.matrix.T

        class AnyRankNorm(nn.BatchNorm):  # MLX's takes four axes at most.
            def __call__(self, x):
                return super().__call__(x.flatten(0, -2)).reshape(x.shape)

        class ManyAxesNorm(nn.LayerNorm):  # MLX's normalizes one axis.
            def __call__(self, x):
                flat = x.flatten(-self.weight.ndim), self.weight.flatten(), self.bias.flatten()
                return mx.fast.layer_norm(*flat, self.eps).reshape(x.shape)

        match spec:
            case Dense(inputs, outputs):
                return nn.Linear(inputs, outputs)
            case Conv(inputs, outputs, kernel, groups, transposed, bias):
                cls = getattr(nn, f"Conv{'Transpose' * transposed}{len(kernel)}d")
                size = kernel[0] if len(kernel) == 1 else kernel
                return cls(
                    inputs, outputs, size, bias=bias, **{"groups": groups} if groups > 1 else {}
                )
            case Embedding(words, width):
                return nn.Embedding(words, width)
            case BatchNorm(channels, rank):
                return (AnyRankNorm if rank == 3 else nn.BatchNorm)(channels)
            case LayerNorm(shape):
                layer = (ManyAxesNorm if len(shape) > 1 else nn.LayerNorm)(shape[-1])
                return layer.update({"weight": mx.ones(shape), "bias": mx.zeros(shape)})
            case GroupNorm(groups, channels):
                return nn.GroupNorm(groups, channels, pytorch_compatible=True)
            case Custom(size):
                return Product(size)
        return mx.tanh if spec == TANH else lambda x: x.flatten(1)


class JittorKit(Kit):
    def tensor(self, array):
        import jittor

        return jittor.array(array)

    def call(self, model, x, training):
        if training:
            return model(x)
        y = model.eval()(x)
        # In Jittor, eval() also freezes the weights.
        model.train()
        return y

    def chain(self, layers, specs):
        from collections import OrderedDict

        from jittor import nn

        return nn.Sequential(OrderedDict(layers))

    def layer(self, spec):
        from jittor import nn

        match spec:
            case Dense(inputs, outputs):
                return nn.Linear(inputs, outputs)
            case Conv(inputs, outputs, kernel, groups, transposed, bias):
                cls = getattr(nn, f"Conv{'Transpose' * transposed}{len(kernel)}d")
                size = kernel[0] if len(kernel) == 1 else kernel
                return cls(inputs, outputs, size, groups=groups, bias=bias)
            case Embedding(words, width):
                return nn.Embedding(words, width)
            case BatchNorm(channels, _):
                return nn.BatchNorm(channels)
            case LayerNorm(shape):
                return nn.LayerNorm(shape)
            case GroupNorm(groups, channels):
                return nn.GroupNorm(groups, channels)
        return {TANH: nn.Tanh, FLATTEN: nn.Flatten}[spec]()


KITS = {
    "torch": TorchKit,
    "tensorflow": KerasKit,
    "paddle": PaddleKit,
    "mindspore": MindSporeKit,
    "jax": FlaxKit,
    "mlx": MlxKit,
    "jittor": JittorKit,
}


@cache
def kit(name):
    return KITS[name](name)
