"""Hyperparameters that JAX traces, against optax and against the same optimizer with numbers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import tlx_optim
from tests.helpers.jax_kit import Net, X, Y, assert_same, gradient_of, new_params
from tlx_optim import to_native
from tlx_optim.ir.rule import hyperparameters
from tlx_optim.testing.conformance import built_in_optimizers
from tlx_optim.testing.parity import TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:Adafactor has not been shown")
RATES, DECAYS = optax.cosine_decay_schedule(0.1, 8), optax.linear_schedule(0.0, 0.5, 4)


def adamw(learning_rate, weight_decay=0.1, b1=0.9):
    optimizer = tlx_optim.AdamW(learning_rate, b1, weight_decay=weight_decay, backend="jax")
    return to_native(optimizer)


def their_adamw(learning_rate, weight_decay=0.1, b1=0.9):
    return optax.adamw(learning_rate, b1, weight_decay=weight_decay)


def train(tx, *, jit=True, between=lambda state: None, steps=5, dtype="float32"):
    def step(params, state, x, y):
        updates, state = tx.update(gradient_of(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    step, params = jax.jit(step) if jit else step, optax.tree.cast(new_params(), dtype)
    state = tx.init(params)
    for x, y in zip(X[:steps], Y[:steps]):
        params, state = step(params, state, x, y)
        between(state)
    return params


@pytest.mark.parametrize("jit", [True, False])
def test_inject_hyperparams_with_schedules(jit):
    ours, theirs = (
        train(optax.inject_hyperparams(factory)(RATES, DECAYS), jit=jit)
        for factory in (adamw, their_adamw)
    )
    assert_same(ours, theirs, atol=TOLERANCE)


def test_injected_values_change_between_steps_with_no_new_trace():
    def halve(state):
        state.hyperparams.update({name: x / 2 for name, x in state.hyperparams.items()})

    def counted(learning_rate, weight_decay=0.1, b1=0.9):
        calls.append(None)
        return adamw(learning_rate, weight_decay, b1)

    calls = []
    with jax.checking_leaks():
        ours = train(optax.inject_hyperparams(counted)(0.1), between=halve)
    assert_same(
        ours, train(optax.inject_hyperparams(their_adamw)(0.1), between=halve), atol=TOLERANCE
    )
    assert len(calls) == 2  # For `init`, and for the one trace.


def test_an_injected_step_outside_jit_compiles_once(caplog):
    tx = optax.inject_hyperparams(adamw)(RATES, DECAYS)
    train(tx, jit=False, steps=2)
    with jax.log_compiles():
        train(tx, jit=False)
    assert not [each for each in caplog.messages if "Compiling" in each]


def test_a_schedule_as_the_decay():
    assert_same(train(adamw(RATES, DECAYS)), train(their_adamw(RATES, DECAYS)), atol=TOLERANCE)
    ours = tlx_optim.lr.ExponentialDecay(0.5, 0.5)
    wanted = train(their_adamw(0.1, optax.exponential_decay(0.5, 1, 0.5)))
    assert_same(train(adamw(0.1, ours.at)), wanted, atol=TOLERANCE)


def test_a_sweep_under_vmap():
    rates, decays = jnp.array([0.0, 0.01, 0.1]), jnp.array([0.3, 0.0, 0.2])
    ours, theirs = (
        jax.vmap(lambda *x, factory=factory: train(factory(*x), steps=3))(rates, decays)
        for factory in (adamw, their_adamw)
    )
    assert_same(ours, theirs, atol=TOLERANCE)


def test_the_gradient_by_a_rate():
    def final(factory, rate):
        return optax.tree.sum(train(factory(rate, 0.1), steps=1))

    ours, theirs = (jax.grad(partial(final, x))(0.1) for x in (adamw, their_adamw))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.parametrize("name", ["AdamW", "Muon", "Prodigy"])
@pytest.mark.exhaustive(when=lambda name: name != "AdamW")
def test_init_and_update_under_vmap(name):
    tx = to_native(tlx_optim.create(name, lr=0.1, ema=0.9, backend="jax"))
    members = [jax.tree.map(lambda x, k=k: x * k, new_params()) for k in (1.0, 0.5)]
    params = jax.tree.map(lambda *x: jnp.stack(x), *members)
    state = jax.vmap(tx.init)(params)
    for _ in range(2):
        updates, state = jax.vmap(tx.update)(params, state, params)
    for index, member in enumerate(members):
        wanted = tx.update(member, tx.update(member, tx.init(member), member)[1], member)[0]
        assert_same(jax.tree.map(lambda x, i=index: x[i], updates), wanted, atol=TOLERANCE)


@pytest.mark.parametrize("source", [new_params, Net])
def test_groups_inside_a_transformation(source):
    model = source()

    def build(rate, decay, scale):
        groups = tlx_optim.groups(
            model, {"*.bias": {"weight_decay": 0}, "out.k*": {"lr_scale": scale}}
        )
        return to_native(tlx_optim.Lamb(rate, weight_decay=decay, params=groups))

    ours = train(optax.inject_hyperparams(build)(0.1, 0.3, 0.5))
    assert_same(ours, train(build(0.1, 0.3, 0.5)), atol=TOLERANCE)


#: The settings that a rule reads in Python.
UNTRACEABLE = {"Prodigy": ["beta_2"], "Nadam": ["beta_1"], "Adafactor": ["eps"]}


@pytest.mark.exhaustive(when=lambda name, zero: zero or name not in ("SGD", "Muon"))
@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize("name", built_in_optimizers())
def test_every_traced_setting_gives_the_run_of_its_number(name, zero):
    known = hyperparameters(tlx_optim.create(name)._store.settings.rule)
    values = {"beta_1": 0.5, "beta_2": 0.75, "beta_3": 0.875, "momentum": 0.5, "rho": 0.5}
    values |= {"weight_decay": 0.25, "eps": 2**-10}
    values = {
        key: x for key, x in values.items() if key in known.keys() - UNTRACEABLE.get(name, [])
    }
    # A traced 0 keeps the terms and the slots that a plain one would drop.
    if zero and name != "ScheduleFreeAdamW":  # Its beta_1 cannot be 0.
        values |= {key: 0.0 for key in ("beta_1", "momentum", "weight_decay") if key in values}
    fixed = {"nesterov": False} if "nesterov" in known else {}

    def run(settings):
        tx = to_native(tlx_optim.create(name, backend="jax", **settings, **fixed))
        return train(tx, steps=3, dtype="float64")

    values["lr"] = 2**-4
    with jax.enable_x64(True):
        assert_same(jax.jit(run)(values), run(values), atol=1e-9)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tlx_optim.Nadam(beta_1=x, backend="jax"),
        lambda x: tlx_optim.Prodigy(beta_2=x, backend="jax"),
        lambda x: tlx_optim.Lamb(weight_decay=x, convention="paddle", backend="jax"),
    ],
)
def test_a_setting_that_python_reads_is_refused(build):
    with pytest.raises(TypeError, match="cannot be traced here.*static_args"):
        train(to_native(build(jnp.float32(0.5))))


@pytest.mark.parametrize("settings", [{"lr": jnp.float32(0.1)}, {"weight_decay": DECAYS}])
def test_only_optaxs_form_takes_them(settings, tmp_path):
    for options in ({}, {"params": [torch.zeros(1, requires_grad=True)]}):
        with pytest.raises(TypeError, match="only optax's form"):
            tlx_optim.AdamW(**settings, **options)
    model = Net()
    optimizer = tlx_optim.AdamW(**settings, params=model)
    for action in (lambda: optimizer.step(lambda: model.loss(X[0], Y[0])), optimizer.state_dict):
        with pytest.raises(TypeError, match="only optax's form"):
            action()
    assert_same(model.hidden.kernel[...], new_params()["hidden"]["kernel"], atol=0)
    tx, params = to_native(tlx_optim.AdamW(**settings, backend="jax")), new_params()
    with pytest.raises(ValueError, match="built with numbers, or save the state with Orbax"):
        tlx_optim.save(tmp_path / "run.safetensors", (tx, tx.init(params)), params)


def test_an_array_of_rates_is_refused():
    with pytest.raises(TypeError, match="inside jax.vmap"):
        tlx_optim.Adam(jnp.ones(3), backend="jax")
