"""Devices that have no float64, or that round the factors of a float32 product."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tlx_optim
from tests.helpers.support import BACKENDS, apply, weight
from tlx_optim.backends.numpy.backend import NumPyBackend
from tlx_optim.common.scalars import Traced, bare
from tlx_optim.ir.update import StepContext, Update

STEPS = np.unique([*range(1, 50), *np.geomspace(50, 1e6, 60).astype(int)])
needs_frameworks = pytest.mark.skipif("torch" not in BACKENDS, reason="needs the main environment")


class WithoutFloat64(NumPyBackend):
    def widest_dtype(self, like):
        return "float32"


def in_float32(numbers):
    return Traced(np.float32(numbers), WithoutFloat64(), np.float32(0))


RULES = {
    **{name: (name, "beta_2", {}) for name in ("Adam", "RAdam", "Nadam", "Lamb")},
    "Adamax": ("Adamax", "beta_1", {}),
    "Adan": ("Adan", "beta_3", {}),
    "Muon": ("Muon", "momentum", {"convention": "optax"}),
    "ScheduleFreeAdamW": ("ScheduleFreeAdamW", "beta_2", {}),
}


@pytest.mark.parametrize("beta", [0.0, 0.7, 0.9, 0.999, 0.99999])
@pytest.mark.parametrize("case", RULES)
def test_a_rules_scalars_keep_their_digits_in_float32(case, beta):
    name, key, options = RULES[case]
    shared = tlx_optim.create(name, **{key: beta}, **options)._store.settings.rule
    update = Update(shared, ema=None if name == "Muon" else beta or 0.5)

    def scalars(t):
        return update.scalars(t, 0.1, StepContext(t, dict.fromkeys(update.number_names, 1.0)))

    expected = [scalars(float(t)) for t in STEPS]
    for key, found in scalars(in_float32(STEPS)).items():
        assert_allclose(bare(found), [each[key] for each in expected], rtol=1e-5, err_msg=key)


def test_a_slow_decay_keeps_its_digits_in_float32():
    assert_allclose(bare(0.99999 ** in_float32(STEPS)), 0.99999**STEPS, rtol=1e-5)


@needs_frameworks
def test_radams_early_steps_in_jax_without_float64(monkeypatch):
    import jax
    import jax.numpy as jnp

    backend = tlx_optim.get_backend("jax")
    monkeypatch.setattr(type(backend), "widest_dtype", WithoutFloat64.widest_dtype)
    tx, oracle = tlx_optim.to_native(tlx_optim.RAdam(1.0, backend="jax")), tlx_optim.RAdam(1.0)
    state, update, expected = tx.init(jnp.zeros(1)), jax.jit(tx.update), np.zeros(1)
    for _ in range(12):
        found, state = update(jnp.ones(1), state, jnp.zeros(1))
        expected[:] = 0
        oracle.apply_gradients([(np.ones(1), expected)])
        assert_allclose(found, expected, rtol=1e-4)


def assert_muon_is_right(name, shape, take=lambda step: step(), **options):
    backend, grad = tlx_optim.get_backend(name), np.random.default_rng(0).normal(size=shape)
    found, expected = weight(backend, 0 * grad), 0 * grad
    take(partial(apply, tlx_optim.Muon(1.0, **options), backend, [grad], [found]))
    tlx_optim.Muon(1.0).apply_gradients([(grad, expected)])
    assert_allclose(backend.to_numpy(found), expected, atol=2e-5 * np.abs(expected).max())


@needs_frameworks
@pytest.mark.parametrize("how", ["generated", "ops", "graph", "xla"])
def test_tensorflow_asks_an_accelerator_for_float32_products(monkeypatch, how):
    import tensorflow as tf

    from tlx_optim.backends.tensorflow import matrices

    def in_a_graph(step):
        function = tf.function(lambda: step(), autograph=False, jit_compile=how == "xla")
        function()
        assert "MatMul" not in str(function.get_concrete_function().graph.as_graph_def())
        if how == "xla":
            lines = function.experimental_get_compiler_ir()("hlo").splitlines()
            products = [line for line in lines if " dot(" in line]
            assert products and all("precision={highest,highest}" in x for x in products)

    monkeypatch.setattr(matrices, "_may_round_factors", lambda: True)
    if how in ("graph", "xla"):
        assert_muon_is_right("tensorflow", (3, 7), in_a_graph)
    else:
        assert_muon_is_right("tensorflow", (3, 7), kernel=how)


@needs_frameworks
def test_tensorflows_float32_product_broadcasts():
    from tlx_optim.backends.tensorflow.matrices import _float32_product

    a, b = (np.random.default_rng(0).random(x, "float32") for x in [(2, 1, 3, 4), (1, 5, 4, 2)])
    assert_allclose(_float32_product(a.shape, b.shape)(a, b), a @ b, rtol=1e-6)


@needs_frameworks
def test_paddles_way_around_tf32(monkeypatch):
    from tlx_optim.backends.paddle import matrices

    monkeypatch.setattr(matrices, "_defaults_to_tf32", lambda: True)
    assert_muon_is_right("paddle", (3, 7))


@needs_frameworks
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_a_probe_runs_without_tf32_and_puts_the_switch_back(framework, tmp_path):
    import jax
    import tensorflow as tf
    import torch
    from flax import nnx

    x = np.float32([[1, 2]])
    allows_tf32, model, x = {
        "torch": lambda: (
            lambda: torch.backends.cudnn.allow_tf32,
            torch.nn.Linear(2, 2),
            torch.tensor(x),
        ),
        "tensorflow": lambda: (
            tf.config.experimental.tensor_float_32_execution_enabled,
            tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(2)]),
            x,
        ),
        "jax": lambda: (
            lambda: jax.config.jax_default_matmul_precision != "highest",
            nnx.Linear(2, 2, rngs=nnx.Rngs(0)),
            jax.numpy.asarray(x),
        ),
    }[framework]()
    seen = []

    def probe():
        seen.append(allows_tf32())
        return model(x)

    tlx_optim.save(tmp_path / "model.safetensors", None, model, probe=probe)
    assert seen and not any(seen) and allows_tf32()
