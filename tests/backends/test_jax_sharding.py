"""Weights with a `NamedSharding`, on the four logical devices that conftest.py asks for."""

from contextlib import nullcontext

import jax
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import tlx_optim
from tests.helpers.jax_kit import Net, X, Y, assert_same, flat, gradient_of, in_numpy, new_params
from tlx_optim import ClipByGlobalNorm, to_native

SPECS = {
    "hidden": {"bias": jax.P("model"), "kernel": jax.P("data", "model")},
    "out": {"bias": jax.P(), "kernel": jax.P(("data", "model"), None)},
}
RECIPES = {
    "clip": lambda params: tlx_optim.AdamW(0.1, params=params, grad_clip=ClipByGlobalNorm(0.1)),
    "Lamb": lambda params: tlx_optim.Lamb(0.1, weight_decay=0.1, params=params),
    "Muon": lambda params: tlx_optim.Muon(0.1, use_muon=True, params=params, on_nonfinite="skip"),
    "Adafactor": lambda params: tlx_optim.Adafactor(0.1, params=params, ema=0.5),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture(params=["Auto", "Explicit"])
def place(request):
    """Shards a tree that is like the weights."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType[request.param],) * 2)
    return lambda tree: jax.tree.map(
        lambda x, y: jax.device_put(x, NamedSharding(mesh, y)), tree, SPECS
    )


def sharded_gradient(place, params, index):
    return place(gradient_of(jax.device_get(params), X[index], Y[index]))


def assert_sharded_as(slots, weights):
    assert slots
    for name, slot in slots.items():
        if slot.shape == (weight := weights[name]).shape:
            assert slot.sharding.is_equivalent_to(weight.sharding, weight.ndim), name
            assert slot.addressable_shards[0].data.shape == weight.addressable_shards[0].data.shape


@each_recipe
@pytest.mark.exhaustive(when=lambda recipe, init, **_: init == "jit" and recipe != "Lamb")
@pytest.mark.parametrize("init", ["eager", "jit"])
def test_a_transformation_equals_the_unsharded_run(place, recipe, init, tmp_path):
    params, traces = place(new_params()), []
    tx, placed = to_native(RECIPES[recipe](params)), flat(place(new_params()))

    @jax.jit(donate_argnums=(1, 2))
    def step(grads, state, params):
        traces.append(1)
        updates, state = tx.update(grads, state, params)
        return jax.tree.map(jax.numpy.add, params, updates), state

    with jax.set_mesh(placed["out.bias"].sharding.mesh) if init == "jit" else nullcontext():
        state = (jax.jit(tx.init) if init == "jit" else tx.init)(params)
    for index in range(6):
        if index == 3:
            tlx_optim.save(tmp_path / "run", (tx, state), params)
            tlx_optim.load(tmp_path / "run", (tx, state := tx.init(params)), params)
        for tree in (params, *state.slots.values()):
            assert_sharded_as(flat(tree), placed)
        params, state = step(sharded_gradient(place, params, index), state, params)
    assert len(traces) == 1
    assert placed["hidden.kernel"].addressable_shards[0].data.shape == (2, 4)
    assert_same(params, in_numpy(RECIPES[recipe])[1], atol=1e-5)


@each_recipe
@pytest.mark.exhaustive(
    when=lambda recipe, compiled, **_: recipe != "Lamb" and (recipe, compiled) != ("clip", True)
)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_usual_loop_equals_the_unsharded_run(place, recipe, compiled):
    nnx.update(model := Net(), place(new_params()))
    # Unnamed, so that a matrix rule sees them as it sees NumPy's.
    weights = jax.tree.leaves(nnx.state(model), lambda x: isinstance(x, nnx.Param))
    optimizer = RECIPES[recipe](weights)

    def step(optimizer, weights, grads):
        optimizer.apply_gradients(zip(jax.tree.leaves(grads), weights))

    step = nnx.jit(step) if compiled else step
    for index in range(6):
        step(optimizer, weights, sharded_gradient(place, nnx.to_pure_dict(nnx.state(model)), index))
    placed = flat(place(new_params()))
    assert_sharded_as(flat(nnx.state(model)), placed)
    for name, record in zip(placed, optimizer._store.records.values()):
        for slot in record.slots.values():
            assert_sharded_as({name: slot.get()}, placed)
    assert_same(model, in_numpy(RECIPES[recipe])[1], atol=1e-5)


@pytest.mark.parametrize("how", ["pmap", "shard_map"])
def test_replicas_that_average_their_gradients_follow_the_whole_batch(how):
    tx = to_native(RECIPES["Lamb"](params := new_params()))

    def step(params, state, x, y):
        grads = jax.lax.pmean(gradient_of(params, x, y), "data")
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    if how == "pmap":
        mapped = jax.pmap(step, "data", in_axes=(None, None, 0, 0), out_axes=None)
        xs, ys = (each.reshape(6, 4, 2, -1) for each in (X, Y))
    else:
        whole, rows, xs, ys = jax.P(), jax.P("data"), X, Y
        mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
        specs = {"in_specs": (whole, whole, rows, rows), "out_specs": whole, "check_vma": False}
        mapped = jax.jit(jax.shard_map(step, mesh=mesh, **specs))
    state = tx.init(params)
    for x, y in zip(xs, ys):
        params, state = mapped(params, state, x, y)
    assert_same(params, in_numpy(RECIPES["Lamb"])[1], atol=1e-5)
