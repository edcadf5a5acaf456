"""JAX on the card: the portable loop, optax's form and Flax. Each is passed over without JAX."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import tlx_optim
from benchmarks.common import MODELS, median_ms
from tests.cuda.cases import CLIPS, MATRIX_RULES, OPTIMIZERS
from tests.cuda.checks import assert_same
from tests.cuda.setting import PassedOver, needs, normal

SHAPES = [(67, 128), (5,)]


def _jax(setting=None):
    jax = needs("jax")
    if setting is not None and setting.device == "cpu":
        raise PassedOver("the rest of the test suite runs JAX on a CPU")
    if jax.default_backend() != "gpu":
        raise PassedOver("JAX finds no card")
    return jax


def _steps(count):
    return [[x.astype("float32") for x in normal(SHAPES, seed)] for seed in range(1, count + 1)]


def _in_numpy(build, start, steps):
    weights, oracle = [x.copy() for x in start], build(backend="numpy", kernel="ops")
    for grads in steps:
        oracle.apply_gradients(zip(grads, weights))
    return weights


def _jitted(jax, transformation, weights):
    """The state, and a step that gives new weights and a new state."""

    def step(grads, weights, state):
        updates, state = transformation.update(grads, state, weights)
        return needs("optax").apply_updates(weights, updates), state

    return transformation.init(weights), jax.jit(step, donate_argnums=(1, 2))


def _as_optax(jax, build, start, steps):
    weights = [jax.numpy.asarray(x, "float32") for x in start]
    state, step = _jitted(jax, tlx_optim.to_native(build(backend="jax")), weights)
    for grads in steps:
        weights, state = step(grads, weights, state)
    return list(map(np.asarray, weights))


def follows_numpy(setting, build):
    jax, start, steps = _jax(setting), normal(SHAPES, 0, 0.01), _steps(setting.steps)
    expected, backend = _in_numpy(build, start, steps), tlx_optim.get_backend("jax")
    assert_same(_as_optax(jax, build, start, steps), expected, start)
    weights, optimizer = [backend.new_weight(x.astype("float32")) for x in start], build()
    for grads in steps:
        optimizer.apply_gradients(zip(map(jax.numpy.asarray, grads), weights))
    assert_same(map(backend.to_numpy, weights), expected, start)


def rounds_8_bits_as_numpy_does(setting):
    build, steps = partial(OPTIMIZERS["AdamW"], slot_dtype="int8"), _steps(3)
    start = [x.astype("float32") for x in normal(SHAPES, 0)]
    found, expected = _as_optax(_jax(setting), build, start, steps), _in_numpy(build, start, steps)
    assert np.mean(np.abs(found[0] - expected[0]) > 1e-5) < 0.02
    np.testing.assert_allclose(found[0], expected[0], atol=0.02)


def a_probed_port_from_torch(setting):
    """Both frameworks run on the card, with the precision of products that each has by default."""
    jax, torch, nnx = _jax(setting), needs("torch"), needs("flax.nnx")
    needs("safetensors")
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64)
    source, x = torch.nn.Sequential(*layers).to(setting.device), normal([(32, 64)], 0)[0]
    rngs, inputs = nnx.Rngs(0), jax.numpy.asarray(x, "float32")
    model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, 64, rngs=rngs))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.safetensors")
        tlx_optim.save(path, None, source, probe=lambda: source(setting.tensor(x)))
        tlx_optim.load(path, None, model, probe=lambda: model(inputs))
    np.testing.assert_array_equal(model.layers[2].kernel[...].T, source[2].weight.detach().cpu())


def checks():
    builds = {name: OPTIMIZERS[name] for name in ("AdamW", "Lamb", "RAdam")} | MATRIX_RULES
    builds["a global clip"] = partial(OPTIMIZERS["Adam"], grad_clip=CLIPS["global norm"])
    found = {name: partial(follows_numpy, build=build) for name, build in builds.items()}
    return found | {
        "8-bit slots": rounds_8_bits_as_numpy_does,
        "a probed port": a_probed_port_from_torch,
    }


def report():
    """Milliseconds for a jitted AdamW step on GPT-2's shapes, by optax and by us."""
    try:
        jax, optax = _jax(), needs("optax")
    except PassedOver as reason:
        return str(reason)
    ours = partial(tlx_optim.AdamW, 1e-3, weight_decay=0.01, backend="jax")
    contenders = {
        "optax": optax.adamw(1e-3, weight_decay=0.01),
        "ours": tlx_optim.to_native(ours()),
        "ours, int8": tlx_optim.to_native(ours(slot_dtype="int8")),
    }
    grads, runs = [jax.random.normal(jax.random.key(0), x) for x in MODELS["GPT-2"]], {}

    def ten_steps(name, step):
        for _ in range(10):
            runs[name] = step(grads, *runs[name])

    steps = {}
    for name, transformation in contenders.items():
        state, step = _jitted(jax, transformation, weights := [0.02 * x for x in grads])
        runs[name], steps[name] = (weights, state), partial(ten_steps, name, step)
    times = {x: ms / 10 for x, ms in median_ms(steps, lambda: jax.block_until_ready(runs)).items()}
    print("GPT-2 in JAX:", ", ".join(f"{name} {ms:.2f} ms" for name, ms in times.items()))
    return times
