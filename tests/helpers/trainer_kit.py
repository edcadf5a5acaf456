"""One small problem for the frameworks' trainers, and how our own loop trains it."""

import io

import numpy as np
import pytest

from tests.helpers.support import BACKENDS, values, weight
from tlx_optim import Adafactor, Adan, ClipByGlobalNorm, Prodigy
from tlx_optim.lr import ExponentialDecay

_random = np.random.default_rng(0)
X, Y = (_random.normal(size=(6, 4, width)).astype("float32") for width in (3, 2))
START = [_random.normal(size=shape).astype("float32") for shape in [(3, 2), (2,)]]


def on(name):
    return pytest.mark.parametrize("backend", [name] if name in BACKENDS else [], indirect=True)


def adan(weights, lr=None, **options):
    """Groups, a schedule, decay and a clip."""
    groups = [{"params": weights[:1]}, {"params": weights[1:], "weight_decay": 0, "lr_scale": 0.5}]
    lr = ExponentialDecay(0.1, 0.8) if lr is None else lr
    clip = ClipByGlobalNorm(1.0)
    return Adan(lr, weight_decay=0.1, grad_clip=clip, params=groups, **options)


def adafactor(weights):
    """Slots of other shapes, a second algorithm with numbers of its own, and an average."""
    groups = [{"params": weights[:1]}, {"params": weights[1:], "optimizer": "ScheduleFreeAdamW"}]
    return Adafactor(ExponentialDecay(0.1, 0.8), params=groups, ema=0.8)


def prodigy(weights, params=None):
    """Numbers of the whole optimizer, from sums over two groups."""
    groups = params or [{"params": weights[:1]}, {"params": weights[1:], "lr_scale": 0.5}]
    return Prodigy(d0=0.01, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0), params=groups)


def own_loop(build=adan, rates=None, epochs=1):
    """The weights after our own loop over the batches, in NumPy, for the mean squared error."""
    weights = [start.astype(float) for start in START]
    optimizer = build(weights)
    for step, (x, y) in enumerate(list(zip(X, Y)) * epochs):
        if rates is not None:
            optimizer.lr = rates[step]
        slope = 2 * (x @ weights[0] + weights[1] - y) / y.size
        optimizer.apply_gradients(zip([x.T @ slope, slope.sum(0)], weights))
        if callable(optimizer.lr):
            optimizer.lr.step()
    return weights


def assert_same(backend, weights, wanted):
    for got, each in zip(values(backend, map(backend.unwrap, weights)), wanted):
        np.testing.assert_allclose(got, each, atol=3e-6, rtol=0)


def new_weights(backend):
    return [weight(backend, start) for start in START]


def torch_loss(weights, step):
    import torch

    return ((torch.tensor(X[step]) @ weights[0] + weights[1] - torch.tensor(Y[step])) ** 2).mean()


def torch_loop(native, weights, steps=range(6), after=lambda: None):
    for step in steps:
        native.zero_grad()
        torch_loss(weights, step).backward()
        native.step()
        after()


def through_a_file(state):
    import torch

    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
