"""Attention, recurrent and lesser layers in each framework, on top of the kits for porting.

Each kit's `parts` gives a spec's layers, and a function that applies them to a batch-first input.
"""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np

from tests.helpers import porting_kits

BATCH, STEPS, WIDTH = 3, 5, 4


@dataclass(frozen=True)
class Attention:
    #: The widths of the keys and of the values, which are cut from the input.
    kdim: int = WIDTH
    vdim: int = WIDTH

    def inputs(self, x):
        # Three that differ, so that a wrong order shows.
        return x, (x * x)[:, :, : self.kdim], (1 - x)[:, :, : self.vdim]


@dataclass(frozen=True)
class Recurrent:
    kind: str  # "LSTM", "GRU" or "RNN"
    depth: int = 1
    both: bool = False
    relu: bool = False


@dataclass(frozen=True)
class Cell:
    kind: str

    def run(self, cell, x, zeros, state_of=lambda result: result):
        """Two steps, so that the hidden weights count."""
        state = (zeros, zeros) if self.kind == "LSTM" else zeros
        for step in range(2):
            state = state_of(cell(x[:, step], state))
        return state[0] if self.kind == "LSTM" else state


@dataclass(frozen=True)
class OnImages:
    """Layers that take the sequences as feature maps, and give back the same shape."""

    specs: tuple


_PLAIN = porting_kits.Dense | porting_kits.Conv | porting_kits.Embedding
ENCODER, RMS_NORM, INSTANCE_NORM, PRELU = "encoder", "rms_norm", "instance_norm", "prelu"
#: transformers' `Conv1D` in PyTorch, `EinsumDense` in Keras, and the plain layer elsewhere.
ODD_DENSE = "odd_dense"

CASES = {
    "attention": Attention(),
    "cross_attention": Attention(kdim=3, vdim=2),
    "encoder": ENCODER,
    "lstm": Recurrent("LSTM", 2, both=True),
    "gru": Recurrent("GRU", 2, both=True),
    "rnn": Recurrent("RNN", 2, both=True),
    "stacked_gru": Recurrent("GRU", 2),
    "relu_rnn": Recurrent("RNN", relu=True),
    "lstm_cell": Cell("LSTM"),
    "gru_cell": Cell("GRU"),
    "rnn_cell": Cell("RNN"),
    "rms_norm": RMS_NORM,
    "instance_norm": INSTANCE_NORM,
    "prelu": PRELU,
    "odd_dense": ODD_DENSE,
}
SEQUENCES = np.random.default_rng(0).normal(size=(BATCH, STEPS, WIDTH)).astype("float32")


def has(framework, case):
    if framework == "jittor" and case in ("encoder", "odd_dense"):
        return False
    if framework == "jax" and ("gru" in case or case in ("cross_attention", "prelu")):
        return False  # Flax's lack a bias, a width for the values, and a slope for each channel.
    if framework == "mlx" and ("gru" in case or case in ("lstm", "rnn")):
        return False  # MLX's have one level and one direction, and a GRU has fewer biases.
    if case == "rms_norm":
        return framework in ("torch", "tensorflow", "jax", "mlx")
    return (framework, case) != ("mindspore", "instance_norm")  # That one needs a GPU.


def apply_one(layer, x):
    return layer(x)


def as_images(x):
    """Channels first, with STEPS channels."""
    return x.reshape((BATCH, STEPS, 2, WIDTH // 2))


def parts_as_in_torch(nn, spec):
    """Those that MindSpore builds and calls as PyTorch does; None for the rest."""
    match spec:
        case Attention(kdim, vdim):
            layer = nn.MultiheadAttention(WIDTH, 2, kdim=kdim, vdim=vdim, batch_first=True)
            return layer, lambda layer, x: layer(*spec.inputs(x))[0]
        case Recurrent(kind, depth, both, relu):
            options = {"nonlinearity": "relu"} if relu else {}
            options |= {"bidirectional": both, "batch_first": True}
            return getattr(nn, kind)(WIDTH, WIDTH, depth, **options), lambda f, x: f(x)[0]
        case Cell(kind):
            cell = getattr(nn, f"{kind}Cell")(WIDTH, WIDTH)
            return cell, lambda cell, x: spec.run(cell, x, x[:, 0] * 0)
    if spec == ENCODER:
        return nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True), apply_one
    return None


class LayerKit:
    @property
    def forward(self):
        return self.backend.models.forward

    def model(self, case, seed):
        # Paddle crashes on the gradient of these two unless their input needs one too.
        first = [("fc", porting_kits.Dense(WIDTH, WIDTH))] * (case in ("prelu", "instance_norm"))
        return self.build([*first, ("block", CASES[case])], seed)

    def train(self, model, optimizer, x, steps):
        """Leave an LSTM's or a simple RNN's biases: Keras has one for two, which move otherwise."""
        fixed = {
            id(item.tensor): item
            for item in self.describe(model)
            if item.parts and "bias" in item.parts[0].name
            if item.owner.description.kind in ("lstm", "rnn")
        }
        # Paddle cannot differentiate some of a recurrent layer's weights alone.
        rest = SimpleNamespace(
            gradient=optimizer.gradient,
            apply_gradients=lambda pairs: optimizer.apply_gradients(
                [pair for pair in pairs if id(pair[1]) not in fixed]
            ),
        )
        super().train(model, rest, x, steps)

    def layer(self, spec):
        if isinstance(spec, _PLAIN):
            return super().layer(spec)
        inner, function = self.on_images(spec) if type(spec) is OnImages else self.parts(spec)

        class Block(self.base()):
            def __init__(self):
                super().__init__()
                self.inner = inner

        setattr(Block, self.forward, lambda _, x: function(inner, x))
        return Block()

    def on_images(self, spec):
        def apply(inner, x):
            images = self.reshape(x, (BATCH, STEPS, 2, WIDTH // 2))
            return self.reshape(self.call(inner, images, True), (BATCH, STEPS, WIDTH))

        return self.chain([(name, self.layer(x)) for name, x in spec.specs], spec.specs), apply

    def reshape(self, x, shape):
        return x.reshape(shape)


class Torch(LayerKit, porting_kits.TorchKit):
    def base(self):
        from torch import nn

        return nn.Module

    def parts(self, spec):
        from torch import nn

        if shared := parts_as_in_torch(nn, spec):
            return shared
        if spec == ODD_DENSE:
            from transformers.pytorch_utils import Conv1D

            return Conv1D(WIDTH, WIDTH), apply_one
        if spec == RMS_NORM:
            return nn.RMSNorm(WIDTH, eps=1e-6), apply_one
        layer = nn.PReLU(STEPS) if spec == PRELU else nn.InstanceNorm2d(STEPS, affine=True)
        return layer, lambda layer, x: layer(as_images(x))


class Paddle(LayerKit, porting_kits.PaddleKit):
    def base(self):
        from paddle import nn

        return nn.Layer

    def parts(self, spec):
        from paddle import nn

        match spec:
            case Attention(kdim, vdim):
                layer = nn.MultiHeadAttention(WIDTH, 2, kdim=kdim, vdim=vdim)
                return layer, lambda layer, x: layer(*spec.inputs(x))
            case Recurrent(kind, depth, both, relu):
                cls = getattr(nn, kind.replace("RNN", "SimpleRNN"))
                options = {"activation": "relu"} if relu else {}
                layer = cls(WIDTH, WIDTH, depth, "bidirect" if both else "forward", **options)
                return layer, lambda layer, x: layer(x)[0]
            case Cell(kind):
                cell = getattr(nn, f"{kind.replace('RNN', 'SimpleRNN')}Cell")(WIDTH, WIDTH)
                return cell, lambda cell, x: spec.run(cell, x, x[:, 0] * 0, lambda y: y[1])
        if spec == ENCODER:
            return nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0), apply_one
        if spec == ODD_DENSE:
            return nn.Linear(WIDTH, WIDTH), apply_one
        layer = nn.PReLU(STEPS) if spec == PRELU else nn.InstanceNorm2D(STEPS)
        return layer, lambda layer, x: layer(as_images(x))


class MindSpore(LayerKit, porting_kits.MindSporeKit):
    def base(self):
        from mindspore import nn

        return nn.Cell

    def parts(self, spec):
        from mindspore import nn

        if shared := parts_as_in_torch(nn, spec):
            return shared
        if spec == ODD_DENSE:
            return nn.Dense(WIDTH, WIDTH), apply_one
        return nn.PReLU(STEPS), lambda layer, x: layer(as_images(x))


class Keras(LayerKit, porting_kits.KerasKit):
    forward = "call"

    def base(self):
        from keras import layers

        return layers.Layer

    def layer(self, spec):
        block = super().layer(spec)
        if not isinstance(spec, _PLAIN):
            block.built = True  # Its sublayers are built by this call, quicker than by a trace.
            block(SEQUENCES)
        return block

    def reshape(self, x, shape):
        from keras import ops

        return ops.reshape(x, shape)

    def parts(self, spec):
        from keras import layers, ops

        def attend(layer, x):
            query, key, value = spec.inputs(x)
            return layer(query, value, key)

        def in_turn(stack, x):
            for layer in stack:
                x = layer(x)
            return x

        def encode(stack, x):
            attention, up, down, first, second = stack
            x = first(x + attention(x, x))
            return second(x + down(up(x)))

        def on_images(layer, x):
            images = ops.reshape(x, (BATCH, STEPS, 2, WIDTH // 2))
            return ops.moveaxis(layer(ops.moveaxis(images, 1, -1)), -1, 1)

        match spec:
            case Attention():
                return layers.MultiHeadAttention(2, WIDTH // 2), attend
            case Recurrent(kind, depth, both, relu):
                name, activation = kind.replace("RNN", "SimpleRNN"), "relu" if relu else "tanh"
                if not both:
                    cells = [
                        getattr(layers, f"{name}Cell")(WIDTH, activation) for _ in range(depth)
                    ]
                    # On JAX, Keras cannot run a stack of one simple cell.
                    cell = cells[0] if relu else cells
                    return layers.RNN(cell, return_sequences=True), apply_one
                one = getattr(layers, name)(WIDTH, activation, return_sequences=True)
                return [layers.Bidirectional(one) for _ in range(depth)], in_turn
            case Cell(kind):
                cell = getattr(layers, f"{kind.replace('RNN', 'SimpleRNN')}Cell")(WIDTH)
                return cell, lambda cell, x: spec.run(cell, x, x[:, 0] * 0, lambda y: y[1])
        if spec == ENCODER:
            attention = layers.MultiHeadAttention(2, WIDTH // 2)
            norms = [layers.LayerNormalization(epsilon=1e-5) for _ in range(2)]
            return [attention, layers.Dense(8, "relu"), layers.Dense(WIDTH), *norms], encode
        if spec == ODD_DENSE:
            layer = layers.EinsumDense("abc,ecd->abde", (None, 2, WIDTH // 2), bias_axes="de")
            return layer, lambda layer, x: ops.reshape(layer(x), x.shape)
        if spec == RMS_NORM:
            return layers.RMSNormalization(epsilon=1e-6), apply_one
        if spec == PRELU:
            return layers.PReLU(shared_axes=[1, 2]), on_images
        return layers.GroupNormalization(-1, epsilon=1e-5), on_images


class Flax(LayerKit, porting_kits.FlaxKit):
    forward = "__call__"

    def base(self):
        from flax import nnx

        return nnx.Module

    def parts(self, spec):
        import jax.numpy as jnp
        from flax import nnx

        rngs = porting_kits.flax_rngs()
        quick = {"rngs": rngs, "kernel_init": nnx.initializers.zeros}

        def cell(kind, inputs, **options):
            options |= {"recurrent_kernel_init": nnx.initializers.zeros, **quick}
            return getattr(nnx, f"{kind}Cell".replace("RNN", "Simple"))(inputs, WIDTH, **options)

        def encode(stack, x):
            attention, up, down, first, second = stack
            x = first(x + attention(x))
            return second(x + down(nnx.relu(up(x))))

        def on_images(layer, x):
            return jnp.moveaxis(layer(jnp.moveaxis(as_images(x), 1, -1)), -1, 1)

        match spec:
            case Attention():
                layer = nnx.MultiHeadAttention(2, WIDTH, decode=False, **quick)
                return layer, lambda layer, x: layer(*spec.inputs(x))
            case Recurrent(kind, _, _, relu) if relu:
                return nnx.RNN(cell(kind, WIDTH, activation_fn=nnx.relu)), apply_one
            case Recurrent(kind, 1, False):
                fused = kind.replace("LSTM", "OptimizedLSTM")
                return nnx.RNN(cell(fused, WIDTH)), apply_one
            case Recurrent(kind):
                # One with a tensor for each gate, and one with fused ones.
                kinds = [kind, kind.replace("LSTM", "OptimizedLSTM")]
                stack = [
                    nnx.Bidirectional(*(nnx.RNN(cell(each, inputs)) for _ in range(2)))
                    for each, inputs in zip(kinds, (WIDTH, 2 * WIDTH))
                ]
                return nnx.Sequential(*stack), apply_one
            case Cell(kind):

                def run(cell, x):
                    carry = cell.initialize_carry(x[:, 0].shape, nnx.Rngs(0))
                    return cell(cell(carry, x[:, 0])[0], x[:, 1])[1]

                return cell(kind, WIDTH), run
        if spec == ENCODER:
            attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, **quick)
            dense = [nnx.Linear(*sizes, **quick) for sizes in [(WIDTH, 8), (8, WIDTH)]]
            norms = [nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2)]
            return nnx.List([attention, *dense, *norms]), encode
        if spec == ODD_DENSE:
            shapes = (WIDTH // 2, WIDTH, 2), (2, WIDTH // 2)
            layer = nnx.Einsum("abc,ecd->abde", *shapes, **quick)
            return layer, lambda layer, x: layer(x).reshape(x.shape)
        if spec == RMS_NORM:
            return nnx.RMSNorm(WIDTH, rngs=rngs), apply_one
        return nnx.InstanceNorm(STEPS, epsilon=1e-5, rngs=rngs), on_images


class Mlx(LayerKit, porting_kits.MlxKit):
    def base(self):
        from mlx import nn

        return nn.Module

    def parts(self, spec):
        from mlx import nn

        def run(layer, x):
            return layer(x)[0] if spec.kind == "LSTM" else layer(x)

        def encode(stack, x):
            attention, up, down, first, second = stack
            x = first(x + attention(x, x, x))
            return second(x + down(nn.relu(up(x))))

        def on_images(layer, x):
            return layer(as_images(x).moveaxis(1, -1)).moveaxis(-1, 1)

        match spec:
            case Attention(kdim, vdim):
                layer = nn.MultiHeadAttention(WIDTH, 2, WIDTH, kdim, vdim, bias=True)
                return layer, lambda layer, x: layer(*spec.inputs(x))
            case Recurrent(kind, _, _, relu):
                options = {"nonlinearity": nn.relu} if relu else {}
                return getattr(nn, kind)(WIDTH, WIDTH, **options), run
            case Cell(kind):
                return getattr(nn, kind)(WIDTH, WIDTH), lambda f, x: run(f, x[:, :2])[:, -1]
        if spec == ENCODER:
            dense = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)
            norms = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            return [nn.MultiHeadAttention(WIDTH, 2, bias=True), *dense, *norms], encode
        if spec == ODD_DENSE:
            return nn.Linear(WIDTH, WIDTH), apply_one
        if spec == RMS_NORM:
            return nn.RMSNorm(WIDTH, eps=1e-6), apply_one
        return nn.PReLU(STEPS) if spec == PRELU else nn.InstanceNorm(STEPS, affine=True), on_images


class Jittor(LayerKit, porting_kits.JittorKit):
    def base(self):
        from jittor import nn

        return nn.Module

    def parts(self, spec):
        from jittor import attention, nn

        match spec:
            case Attention(kdim, vdim):
                layer = attention.MultiheadAttention(
                    WIDTH, 2, kdim=kdim, vdim=vdim, batch_first=True
                )
                return layer, lambda layer, x: layer(*spec.inputs(x))[0]
            case Recurrent(kind, depth, both, relu):
                options = {"nonlinearity": "relu"} if relu else {}
                layer = getattr(nn, kind)(WIDTH, WIDTH, depth, bidirectional=both, **options)
                # With `batch_first`, its output is still time first.
                return layer, lambda layer, x: layer(x.transpose(0, 1))[0].transpose(0, 1)
            case Cell(kind):
                cell = getattr(nn, f"{kind}Cell")(WIDTH, WIDTH)
                return cell, lambda cell, x: spec.run(cell, x, x[:, 0] * 0)
        layer = nn.PReLU(STEPS) if spec == PRELU else nn.InstanceNorm(STEPS)
        return layer, lambda layer, x: layer(as_images(x))


_KITS = {
    "torch": Torch,
    "tensorflow": Keras,
    "paddle": Paddle,
    "mindspore": MindSpore,
    "jax": Flax,
    "mlx": Mlx,
    "jittor": Jittor,
}


@cache
def kit(name):
    return _KITS[name](name)
