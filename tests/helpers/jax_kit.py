"""A small problem in JAX, and how NumPy's backend solves it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import tlx_optim
from tlx_optim import ClipByGlobalNorm, groups, lr

_random = np.random.default_rng(0)
X, Y = (_random.normal(size=(6, 8, width)).astype("float32") for width in (4, 2))
_SHAPES = {"hidden": {"bias": (8,), "kernel": (4, 8)}, "out": {"bias": (2,), "kernel": (8, 2)}}
START = {
    layer: {name: 0.5 * _random.normal(size=shape).astype("float32") for name, shape in own.items()}
    for layer, own in _SHAPES.items()
}


def new_params():
    return jax.tree.map(jnp.array, START)


def flat(tree):
    leaves = jax.tree.leaves_with_path(nnx.as_pure(tree))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def loss_of(params, x, y):
    hidden, out = params["hidden"], params["out"]
    x = jnp.tanh(x @ hidden["kernel"] + hidden["bias"])
    return jnp.mean((x @ out["kernel"] + out["bias"] - y) ** 2)


gradient_of = jax.jit(jax.grad(loss_of))


class Net(nnx.Module):
    def __init__(self):
        self.hidden, self.out = (nnx.Linear(*x, rngs=nnx.Rngs(0)) for x in [(4, 8), (8, 2)])
        nnx.update(self, new_params())

    def __call__(self, x):
        return self.out(jnp.tanh(self.hidden(x)))

    def loss(self, x, y):
        return jnp.mean((self(x) - y) ** 2)


def in_numpy(build, batches=None):
    """The optimizer and the weights after our own loop. `build` takes the dict of weights."""
    weights = {name: array.astype(float) for name, array in flat(START).items()}
    optimizer = build(weights)
    for x, y in batches or zip(X, Y):
        grads = gradient_of(jax.tree.structure(START).unflatten(weights.values()), x, y)
        grads = [np.array(grad, float) for grad in jax.tree.leaves(grads)]
        optimizer.apply_gradients(zip(grads, weights.values()))
        if callable(optimizer.lr):
            optimizer.lr.step()
    return optimizer, weights


def step_with(tx):
    def step(params, state, x, y):
        updates, state = tx.update(jax.grad(loss_of)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(tx, params, state=None, steps=range(6)):
    state, step = tx.init(params) if state is None else state, jax.jit(step_with(tx))
    for index in steps:
        params, state = step(params, state, X[index], Y[index])
    return params, state


def assert_same(got, wanted, atol=3e-6):
    got, wanted = (flat(nnx.state(x) if isinstance(x, nnx.Module) else x) for x in (got, wanted))
    assert got.keys() == wanted.keys()
    for name in got:
        np.testing.assert_allclose(got[name], wanted[name], rtol=0, atol=atol, err_msg=name)


def adan(weights, **options):
    """Groups, a schedule, decay and a clip."""
    params = groups(weights, {"*.bias": {"weight_decay": 0, "lr_scale": 0.5}})
    schedule, clip = lr.ExponentialDecay(0.1, 0.8), ClipByGlobalNorm(0.5)
    return tlx_optim.Adan(schedule, weight_decay=0.1, grad_clip=clip, params=params, **options)


def mixed(weights):
    """Slots of other shapes, a second algorithm with numbers, an average and statistics."""
    params = groups(weights, {"*.bias": {"optimizer": "ScheduleFreeAdamW"}})
    return tlx_optim.Adafactor(lr.ExponentialDecay(0.1, 0.8), params=params, ema=0.8, stats=True)
