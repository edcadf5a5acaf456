"""Each feature, through each interface, beside what a user would pick instead.

    python -m benchmarks.everything [SECTION ...] [--sizes small large]

The models are other libraries', and none of them is a workload that the kernels were tuned on.
Each section runs in a process of its own. Above 1, ours is the faster.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np

import tlx_optim
from benchmarks import checkpoints
from benchmarks.common import median_ms

SIZES = ("small", "large")
#: The first width and the depths of a ConvNeXt: 90 tensors with 0.1M values, or 180 with 28M.
CONVNEXTS = {"small": (8, [2, 2, 2, 2]), "large": (96, [3, 3, 9, 3])}
#: The width and the depth of a plain network: 6 tensors with 9K values, or 24 with 25M.
NETWORKS = {"small": (54, 3), "large": (1440, 12)}
LR, DECAY, BATCH = 1e-3, 0.01, 8


def cell(feature, peers, ours, wait=lambda: None):
    """The times of the fastest of the `peers`, which are by name, and of `ours`."""
    ms = median_ms({**peers, "ours": ours}, wait)
    name = min(peers, key=ms.get)
    return feature, name, ms[name], ms["ours"]


def convnext(size):
    """A model that has gradients, and its loss."""
    import torch
    from transformers import ConvNextConfig, ConvNextModel

    width, depths = CONVNEXTS[size]
    torch.manual_seed(0)
    config = ConvNextConfig(
        hidden_sizes=[width * x for x in (1, 2, 4, 8)], depths=depths, layer_scale_init_value=1.0
    )
    model, images = ConvNextModel(config), torch.randn(2, 3, 32, 32)

    def loss():
        return (model(images).pooler_output[:, 0] - 1).square().mean()

    loss().backward()
    return model, loss


def torch_steps(size):
    import torch

    import tlx_optim.torch as optim
    from benchmarks.peers.muon import MuonWithAdamW

    def weights():
        return list(convnext(size)[0].parameters())

    def modes(kind, *modes, **options):
        return {x: kind(weights(), LR, **{x: True}, **options).step for x in modes}

    model, loss = convnext(size)
    portable = tlx_optim.AdamW(LR, weight_decay=DECAY, params=model)
    other, other_loss = convnext(size)
    fused = torch.optim.AdamW(other.parameters(), fused=True)

    def their_loop():
        fused.zero_grad()
        other_loss().backward()
        fused.step()

    model.zero_grad()
    yield cell(
        "torch: `step(loss)`, with the model's passes",
        {"fused": their_loop},
        partial(portable.step, loss),
    )
    yield cell("drop-in: AdamW", {"fused": fused.step}, optim.AdamW(weights()).step)
    peers = modes(torch.optim.SGD, "foreach", "fused", momentum=0.9)
    yield cell("drop-in: SGD with momentum", peers, optim.SGD(weights(), LR, 0.9).step)

    def clipped():
        torch.nn.utils.clip_grad_norm_(other.parameters(), 1.0)
        fused.step()

    with_clip = optim.AdamW(weights(), grad_clip=tlx_optim.ClipByGlobalNorm(1.0))
    yield cell("drop-in: AdamW with a clip", {"fused": clipped}, with_clip.step)
    peers = modes(torch.optim.Adafactor, "foreach") | {
        "loop": torch.optim.Adafactor(weights()).step
    }
    yield cell("drop-in: Adafactor", peers, optim.Adafactor(weights()).step)

    # torch's Muon takes only matrices, so both sides give the convolutions to AdamW.
    theirs, own = MuonWithAdamW(weights(), LR, adamw={"fused": True}), weights()
    groups = [
        {"params": [x for x in own if (x.ndim == 2) == y], "use_muon": y} for y in (True, False)
    ]
    yield cell("drop-in: Muon", {"Muon and fused AdamW": theirs.step}, optim.Muon(groups).step)


def torch_state(size):
    import torch

    import tlx_optim.torch as optim

    def stepped(kind, **options):
        model = convnext(size)[0]
        optimizer = kind(model.parameters(), **options)
        optimizer.step()
        return list(model.parameters()), optimizer

    weights, theirs = stepped(torch.optim.AdamW, fused=True)
    _, ours = stepped(optim.AdamW)
    yield cell("drop-in: `state_dict()`", {"torch's": theirs.state_dict}, ours.state_dict)
    their_load, our_load = (
        partial(x.load_state_dict, copy.deepcopy(x.state_dict())) for x in (theirs, ours)
    )
    yield cell(
        "drop-in: `load_state_dict()` and a step",
        {"fused": lambda: (their_load(), theirs.step())},
        lambda: (our_load(), ours.step()),
    )

    def portable(**options):
        model = convnext(size)[0]
        optimizer = tlx_optim.AdamW(LR, weight_decay=DECAY, params=model, **options)
        step = partial(optimizer.apply_gradients, [(x.grad, x) for x in model.parameters()])
        step()
        return optimizer, step

    optimizer, step = portable()
    peers = {"a deep copy of torch's": lambda: copy.deepcopy(theirs.state_dict())}
    yield cell("`state_dict()`, which copies", peers, optimizer.state_dict)

    optimizer, step = portable(ema=0.99)
    averages = [x.detach().clone() for x in weights]
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)
    peers = {"fused, and `swa_utils`": lambda: (theirs.step(), average(averages, weights, 1))}
    yield cell("a step with `ema=`", peers, step)

    @torch.no_grad()
    def swapped():
        kept = [x.clone() for x in weights]
        torch._foreach_copy_(weights, averages)
        torch._foreach_copy_(weights, kept)

    def averaged():
        with optimizer.averaged():
            pass

    yield cell("`averaged()`", {"a swap by hand": swapped}, averaged)

    @torch.no_grad()
    def measured():
        before = [x.clone() for x in weights]
        theirs.step()
        torch._foreach_sub_(before, weights)
        lists = weights, [x.grad for x in weights], before
        return [torch.stack(torch._foreach_norm(each)).tolist() for each in lists]

    optimizer, step = portable(stats=True)
    yield cell(
        "a step and `stats()`",
        {"fused, and norms by hand": measured},
        lambda: (step(), optimizer.stats()),
    )


def keras_model(size):
    import keras

    width, depth = NETWORKS[size]
    layers = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *layers])


def keras_fit(size):
    import keras

    def fit(model, optimizer):
        model.compile(optimizer, "mse")
        x = np.random.default_rng(0).random((BATCH * steps, NETWORKS[size][0]), np.float32)
        return partial(model.fit, x, x, BATCH, verbose=0, shuffle=False)

    model, steps = keras_model(size), {"small": 200, "large": 4}[size]
    ours = tlx_optim.to_native(tlx_optim.AdamW(LR, weight_decay=DECAY, params=model))
    peers = {"Keras's": fit(keras_model(size), keras.optimizers.AdamW(LR, DECAY))}
    yield cell(f"`fit` on {keras.backend.backend()}", peers, fit(model, ours))


def jax_steps(size):
    import jax
    import optax
    from flax import nnx

    width, depth = NETWORKS[size]
    x = jax.numpy.ones((BATCH, width))

    def network():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(*(nnx.Linear(width, width, rngs=rngs) for _ in range(depth)))

    def loss(model):
        return (model(x) ** 2).mean()

    def under_jax_jit(tx):
        graph, params = nnx.split(network())
        held = [params, tx.init(params)]

        @jax.jit(donate_argnums=(0, 1))
        def step(params, state):
            grads = jax.grad(lambda params: loss(nnx.merge(graph, params)))(params)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        return lambda: held.__setitem__(slice(None), jax.block_until_ready(step(*held)))

    def under_nnx_jit(build):
        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer):
            if isinstance(optimizer, nnx.Optimizer):
                value, grads = nnx.value_and_grad(loss)(model)
                optimizer.update(model, grads)
            else:
                value, _ = optimizer.value_and_gradient(lambda: loss(model))
                optimizer.apply_gradients()
            return value

        model = network()
        optimizer = build(model)
        return lambda: step(model, optimizer).block_until_ready()

    adamw, theirs = (
        partial(tlx_optim.AdamW, LR, weight_decay=DECAY),
        optax.adamw(LR, weight_decay=DECAY),
    )
    ours = under_jax_jit(tlx_optim.to_native(adamw(backend="jax")))
    yield cell("optax's form, with the model's passes", {"optax": under_jax_jit(theirs)}, ours)
    peers = {"`nnx.Optimizer`": under_nnx_jit(partial(nnx.Optimizer, tx=theirs, wrt=nnx.Param))}
    ours = under_nnx_jit(lambda model: adamw(params=model))
    yield cell("`nnx.jit`, with the model's passes", peers, ours)


def tensorflow_loop(size):
    import keras
    import tensorflow as tf

    x = tf.ones((BATCH, NETWORKS[size][0]))
    model, other = (keras_model(size) for _ in range(2))
    optimizer = tlx_optim.AdamW(LR, weight_decay=DECAY, params=model)
    theirs = keras.optimizers.AdamW(LR, DECAY)

    def their_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(other(x) ** 2)
        theirs.apply(tape.gradient(loss, other.trainable_weights), other.trainable_weights)

    def our_step():
        optimizer.step(lambda: tf.reduce_mean(model(x) ** 2))

    for mode, wrap in [("eagerly", lambda step: step), ("in a `tf.function`", tf.function)]:
        yield cell(
            f"TensorFlow: `step(loss)`, {mode}", {"Keras's": wrap(their_step)}, wrap(our_step)
        )


def paddle_loop(size):
    import paddle

    width, depth = NETWORKS[size]
    x = paddle.ones((BATCH, width))
    model, other = (
        paddle.nn.Sequential(*(paddle.nn.Linear(width, width) for _ in range(depth)))
        for _ in range(2)
    )
    optimizer = tlx_optim.AdamW(LR, weight_decay=DECAY, params=model)
    theirs = paddle.optimizer.AdamW(LR, parameters=other.parameters())

    def their_step():
        other(x).square().mean().backward()
        theirs.step()
        theirs.clear_grad(False)

    ours = partial(optimizer.step, lambda: model(x).square().mean())
    yield cell("Paddle: `step(loss)`", {"Paddle's": their_step}, ours)


def mindspore_loop(size):
    import mindspore
    from mindspore import nn

    from benchmarks.peers.mindspore_peers import wait

    width, depth = NETWORKS[size]
    x = mindspore.ops.ones((BATCH, width))
    model, other = (
        nn.SequentialCell([nn.Dense(width, width) for _ in range(depth)]) for _ in range(2)
    )
    optimizer = tlx_optim.AdamW(LR, weight_decay=DECAY, params=model)
    theirs = nn.AdamWeightDecay(other.trainable_params(), LR, weight_decay=DECAY)
    gradient = mindspore.grad(lambda: other(x).square().mean(), None, theirs.parameters)
    ours = partial(optimizer.step, lambda: model(x).square().mean())
    yield cell("MindSpore: `step(loss)`", {"MindSpore's": lambda: theirs(gradient())}, ours, wait)


def time_to_first_step(side, size):
    """Prints the milliseconds from the optimizer's import to the end of its first step."""
    import torch

    weights = list(convnext(size)[0].parameters())
    start = time.perf_counter()
    if side == "ours":
        import tlx_optim.torch as optim

        optim.AdamW(weights).step()
    else:
        torch.optim.AdamW(weights, fused=True).step()
    print(1e3 * (time.perf_counter() - start))


def first_step(size):
    """In a new process, with the kernels on disk: the median of three leaves out a compilation."""

    def measured(side):
        call = f"from {__spec__.name} import *; time_to_first_step({side!r}, {size!r})"
        return float(subprocess.check_output([sys.executable, "-c", call]))

    runs = [list(map(measured, ("torch", "ours"))) for _ in range(3)]
    yield "drop-in: the first step of a process", "fused", *map(statistics.median, zip(*runs))


#: What yields the cells of each section, and the backend that Keras must start with.
SECTIONS = {
    "torch": (torch_steps, None),
    "state": (torch_state, None),
    "tensorflow": (tensorflow_loop, "tensorflow"),
    "paddle": (paddle_loop, None),
    "mindspore": (mindspore_loop, None),
    "jax": (jax_steps, None),
    **{f"fit-{name}": (keras_fit, name) for name in ("tensorflow", "jax", "torch")},
    "files": (partial(checkpoints.cells, model="resnet"), "tensorflow"),
    "first": (first_step, None),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    options = parser.parse_args()
    if len(options.sections) != 1:
        for name in options.sections or SECTIONS:
            command = [sys.executable, "-m", __spec__.name, name, "--sizes", *options.sizes]
            subprocess.run(command, check=True)
        return
    cells, keras_backend = SECTIONS[options.sections[0]]
    os.environ["KERAS_BACKEND"] = keras_backend or "tensorflow"
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))  # Else Paddle takes one thread.
    for size in options.sizes:
        for feature, peer, theirs, ours in cells(size):
            times = f"{peer} {theirs:.3g} ms, ours {ours:.3g} ms"
            print(f"{size:6}{feature:50}{theirs / ours:6.2f}x   {times}", flush=True)


if __name__ == "__main__":
    main()
