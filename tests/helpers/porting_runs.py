"""Small models with their inputs, and the runs that the porting tests hand between frameworks."""

import numpy as np

import tlx_optim
from tests.helpers.porting_kits import (
    FLATTEN,
    TANH,
    BatchNorm,
    Conv,
    Custom,
    Dense,
    Embedding,
    GroupNorm,
    LayerNorm,
    kit,
)
from tlx_optim import Layout

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.normal(size=shape).astype("float32")


# Sizes are equal wherever they can be, so that a wrong axis order would still fit.
LAYERS = {
    "dense": (Dense(4, 4), noise(5, 4)),
    "conv1d": (Conv(3, 3, (3,)), noise(2, 3, 6)),
    "conv2d": (Conv(3, 3, (3, 3)), noise(2, 3, 5, 5)),
    "conv3d": (Conv(2, 2, (2, 2, 2)), noise(2, 2, 3, 3, 3)),
    "oblong": (Conv(2, 5, (3, 4)), noise(2, 2, 5, 6)),
    "grouped": (Conv(4, 4, (2, 2), groups=2), noise(2, 4, 4, 4)),
    "depthwise1d": (Conv(2, 4, (2,), groups=2), noise(2, 2, 5)),
    "depthwise2d": (Conv(2, 4, (2, 2), groups=2), noise(2, 2, 4, 4)),
    "transposed1d": (Conv(3, 3, (3,), transposed=True), noise(2, 3, 4)),
    "transposed2d": (Conv(3, 3, (3, 3), transposed=True), noise(2, 3, 4, 4)),
    "transposed3d": (Conv(2, 2, (2, 2, 2), transposed=True), noise(2, 2, 3, 3, 3)),
    "embedding": (Embedding(4, 4), np.array([[0, 3, 1], [3, 2, 0]])),
    "batch_norm1d": (BatchNorm(3, 0), noise(6, 3)),
    "batch_norm2d": (BatchNorm(3, 2), noise(4, 3, 3, 3)),
    "batch_norm3d": (BatchNorm(3, 3), noise(4, 3, 2, 2, 2)),
    "layer_norm": (LayerNorm((3, 3)), noise(4, 3, 3)),
    "group_norm": (GroupNorm(2, 4), noise(3, 4, 3, 3)),
}


CNN = [
    ("conv", Conv(2, 4, (3, 3), bias=False)),
    ("norm", BatchNorm(4, 2)),
    ("act1", TANH),
    ("flat", FLATTEN),
    ("fc1", Dense(24, 6)),
    ("act2", TANH),
    ("fc2", Dense(6, 6)),
]


MODELS = {name: ([("layer", spec)], x) for name, (spec, x) in LAYERS.items()}
MODELS["cnn"] = (CNN, noise(8, 2, 4, 5))
MODELS["custom"] = ([("fc", Dense(4, 4)), ("mix", Custom(4))], noise(5, 4))


def optimizer():
    return tlx_optim.Adam(lr=tlx_optim.lr.ExponentialDecay(0.02, 0.8), weight_decay=0.01)


def run(framework, model, opt, x, steps):
    for _ in range(steps):
        framework.train(model, opt, x, 1)
        opt.lr.step()


def flatten(framework):
    return {"fc1": Layout.after_flatten(4, channels_last=kit(framework).channels_last)}


def training_output(framework, model, x):
    """With batch statistics: the frameworks update their running variance differently."""
    return framework.backend.to_numpy(framework.call(model, framework.tensor(x), training=True))
