"""`to_native` on JAX: an optax transformation, against our own loop in NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import tlx_optim
from tests.helpers.jax_kit import (
    Net,
    X,
    Y,
    adan,
    assert_same,
    flat,
    gradient_of,
    in_numpy,
    mixed,
    new_params,
    step_with,
    train,
)
from tests.helpers.support import create
from tlx_optim import ClipByGlobalNorm, lr, testing, to_native
from tlx_optim.testing import parity


def adam(rate=0.1, **options):
    return to_native(tlx_optim.Adam(rate, backend="jax", **options))


each_recipe = pytest.mark.parametrize("build", [adan, mixed])
# The bare kernels of these tests are meant to be seen as NumPy's bare arrays are.
pytestmark = pytest.mark.filterwarnings("ignore:Adafactor has not been shown")


@pytest.mark.exhaustive(when=lambda name: name not in ("Nadam", "Muon", "Ftrl", "RAdam"))
@pytest.mark.parametrize("name", testing.conformance.built_in_optimizers())
def test_every_optimizer_is_within_the_usual_tolerance(name):
    scenario = parity.Scenario.of()
    settings = testing.conformance.settings_to_check(name)
    wanted = parity.run(
        tlx_optim.create(name, kernel="ops", **settings), scenario, "numpy", "float64"
    )
    settings["lr"] = lr.MultiStepDecay(settings["lr"], [50], 0.1)
    optimizer = create(name, backend="jax", **settings)
    optimizer.param_groups[0]["stacked"] = 0
    tx = to_native(optimizer)

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    start, grads = list(map(jnp.array, scenario.weights)), list(map(np.stack, zip(*scenario.grads)))
    (end, state), _ = jax.lax.scan(step, (start, tx.init(start)), grads)
    slots = [
        {key: np.array(x[i]) for key, x in state.slots.items() if x[i] is not None}
        for i in range(6)
    ]
    parity.assert_same(scenario, parity.RunResult(list(map(np.array, end)), slots), wanted)


@each_recipe
def test_one_trace_with_donation_follows_the_schedule_and_the_groups(build):
    params, traces = new_params(), []
    tx = to_native(build(params))
    assert isinstance(tx, optax.GradientTransformation)
    step = jax.jit(lambda *args: traces.append(1) or step_with(tx)(*args), donate_argnums=(0, 1))
    state = tx.init(params)
    for x, y in zip(X, Y):
        old = state
        params, state = step(params, state, x, y)
    assert len(traces) == 1
    assert all(x.is_deleted() for x in jax.tree.leaves(old.slots))
    optimizer, wanted = in_numpy(build)
    assert_same(params, wanted)
    assert state.counters["iterations"] == 6
    assert not jax.config.jax_enable_x64
    assert {x.dtype.itemsize for x in jax.tree.leaves(state)} == {4}
    if build is adan:
        assert state.counters["grad_norm"] == pytest.approx(optimizer.grad_norm, rel=1e-5)
        return
    for name, norms in optimizer.stats().items():
        assert tx.stats(state, params)[name] == pytest.approx(norms, rel=1e-4)
    with optimizer.averaged():
        assert_same(tx.averaged(state, params), wanted)


def test_small_matrices_of_one_shape_share_a_loop_and_a_count():
    rng, options = np.random.default_rng(0), {"on_nonfinite": "skip", "stats": True, "ema": 0.5}
    weights, *steps = (list(rng.normal(size=(3, 5, 4)).astype("float32")) for _ in range(4))
    steps[1][2][0, 0] = np.nan
    params, optimizer = list(map(jnp.array, weights)), tlx_optim.Muon(0.1, **options)
    state = (tx := to_native(tlx_optim.Muon(0.1, backend="jax", **options))).init(params)
    for grads in steps:
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        optimizer.apply_gradients(zip(grads, weights))
    assert_same(params, weights, atol=1e-5)
    assert state.counters["counts"].tolist() == [2]
    assert "scan" in str(jax.make_jaxpr(tx.update)(steps[0], state, params))


def test_a_save_moves_no_schedule_and_a_mask_stays_infinite(tmp_path):
    schedule, params = lr.StepDecay(1.0, 1, 0.5), {"mask": jnp.array([0, -jnp.inf])}
    optimizer, grads = tlx_optim.SGD(schedule, backend="jax"), {"mask": jnp.array([1.0, 0])}
    for _ in range(2):
        tx = to_native(optimizer)
        updates, state = tx.update(grads, tx.init(params), params)
        tlx_optim.save(tmp_path / "run", (tx, state), grads)
        assert (updates["mask"].tolist(), schedule.last_epoch) == ([-1, 0], 0)


def test_a_train_state_is_made_inside_jit_and_saved_from_the_host(tmp_path):
    optimizer = adan(jax.eval_shape(new_params))

    def create():
        return TrainState.create(apply_fn=None, params=new_params(), tx=to_native(optimizer))

    state = jax.jit(create)()
    assert jax.eval_shape(create).opt_state.slots.keys() == state.opt_state.slots.keys()
    for x, y in zip(X, Y):
        state = state.apply_gradients(grads=gradient_of(state.params, x, y))
    assert_same(state.params, in_numpy(adan)[1])
    on_host = jax.device_get(state)
    tlx_optim.save(tmp_path / "run", on_host, on_host.params)
    tlx_optim.load(tmp_path / "run", None, params := new_params())
    assert_same(params, state.params, atol=0)


def test_a_load_sets_flaxs_count_and_other_links_state_is_named(tmp_path):
    model, tx = Net(), adam()
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip(1), tx), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    tlx_optim.save(tmp_path / "run", (tx, optimizer), model)
    tlx_optim.load(tmp_path / "run", fresh := nnx.Optimizer(model, tx, wrt=nnx.Param), model)
    assert fresh.step[...] == 1
    state = optax.MultiSteps(tx, 2).init(params := new_params())
    with pytest.raises(ValueError, match="would lose .mini_step beside it"):
        tlx_optim.save(tmp_path / "run", (tx, state), params)
    tlx_optim.save(tmp_path / "run", (tx, state.inner_opt_state), params)


def test_eval_shape_gives_the_state_that_init_and_update_do():
    tx = to_native(mixed(shapes := jax.eval_shape(new_params)))
    state = jax.eval_shape(tx.init, shapes)
    assert jax.eval_shape(tx.update, shapes, state, shapes) == (shapes, state)
    assert jax.eval_shape(lambda: tx.init(new_params())) == state


def test_in_a_chain_and_with_multi_steps():
    def run(inner):
        chain = optax.chain(optax.clip(0.2), inner, optax.scale(0.5))
        return train(optax.MultiSteps(chain, 2), new_params())

    ours, state = run(adam(lr.CosineAnnealingDecay(0.1, 4)))
    assert_same(ours, run(optax.adam(optax.cosine_decay_schedule(0.1, 4)))[0])
    assert state.inner_opt_state[1].counters["iterations"] == 3


def test_with_a_partition_and_a_schedule_of_optax():
    schedule = optax.warmup_cosine_decay_schedule(0, 0.1, 2, 6)

    def run(inner):
        parts = {"train": inner, "freeze": optax.set_to_zero()}
        return train(optax.partition(parts, {"hidden": "freeze", "out": "train"}), new_params())[0]

    assert_same(run(adam(schedule)), run(optax.adam(schedule)))


def test_our_schedule_serves_optax():
    ours, theirs = lr.CosineAnnealingDecay(0.1, 6).at, optax.cosine_decay_schedule(0.1, 6)
    assert_same(*(train(optax.adam(x), new_params())[0] for x in (ours, theirs)))


def test_tree_map_params_finds_the_slots():
    state = (tx := adam()).init(new_params())
    ones = optax.tree_map_params(tx, jnp.ones_like, state)
    assert_same(ones.slots, jax.tree.map(jnp.ones_like, state.slots))
    assert ones.counters["iterations"] == 0


def train_in_nnx(model, optimizer, steps=range(6)):
    traces = []

    @nnx.jit
    def step(model, optimizer, x, y):
        traces.append(1)
        optimizer.update(model, nnx.grad(Net.loss)(model, x, y))

    for index in steps:
        step(model, optimizer, X[index], Y[index])
    assert len(traces) == 1


@each_recipe
def test_nnx_optimizer_saves_and_resumes(build, tmp_path):
    def new():
        model = Net()
        return model, nnx.Optimizer(model, to_native(build(model)), wrt=nnx.Param)

    (model, optimizer), (resumed, second), own = new(), new(), Net()
    train_in_nnx(model, optimizer, range(3))
    tlx_optim.save(tmp_path / "run", optimizer, model)
    tlx_optim.load(tmp_path / "run", second, resumed)
    tlx_optim.load(tmp_path / "run", third := build(own), own)
    train_in_nnx(model, optimizer, range(3, 6))
    train_in_nnx(resumed, second, range(3, 6))
    for x, y in zip(X[3:], Y[3:]):
        third.step(lambda x=x, y=y: own.loss(x, y))
        third.lr.step()
    assert_same(resumed, model, atol=0)
    assert_same(own, model)
    if build is adan:
        assert_same(model, in_numpy(build)[1])


@each_recipe
def test_a_tree_and_its_state_resume_to_the_bit_and_in_numpy(build, tmp_path):
    tx = to_native(build(new_params()))
    chain = optax.chain(optax.identity(), tx)
    params, state = train(chain, new_params(), steps=range(3))
    tlx_optim.save(tmp_path / "run", (tx, state), params)
    wanted, _ = train(chain, params, state, range(3, 6))

    other = to_native(build(params := new_params()))
    report = tlx_optim.load(tmp_path / "run", (other, state := other.init(params)), params)
    assert (report.iterations, report.source) == (3, "jax")
    assert_same(train(other, params, state, range(3, 6))[0], wanted, atol=0)

    def loaded(weights):
        tlx_optim.load(tmp_path / "run", optimizer := build(weights), weights)
        return optimizer

    assert_same(in_numpy(loaded, list(zip(X, Y))[3:])[1], wanted)


def test_a_file_brings_its_settings_and_counts_until_the_update_is_traced(tmp_path):
    def started(weights):
        optimizer = adan(weights)
        optimizer.apply_gradients([(np.ones(2), weights["out.bias"])])
        return optimizer

    optimizer, weights = in_numpy(started, list(zip(X, Y))[:3])
    tlx_optim.save(tmp_path / "run", optimizer, weights)

    def new():
        return to_native(tlx_optim.Adan(grad_clip=ClipByGlobalNorm(0.5), backend="jax"))

    tx, params = new(), new_params()
    tlx_optim.load(tmp_path / "run", (tx, state := tx.init(params)), params)
    assert state.counters["counts"].tolist() == [3, 3, 4, 3]
    params, state = train(tx, params, state, range(3, 6))
    assert_same(params, in_numpy(started)[1])
    tlx_optim.load(tmp_path / "run", (tx, state), params)
    assert_same(params, weights)

    params, state = train(tx := new(), new_params(), steps=range(1))
    before = jax.tree.map(np.array, (params, state))
    with pytest.raises(RuntimeError, match="Load before the first update"):
        tlx_optim.load(tmp_path / "run", (tx, state), params)
    assert_same((params, state), before, atol=0)


def test_init_goes_on_from_where_the_optimizer_stands():
    optimizer = adan(model := Net())
    for x, y in zip(X[:3], Y[:3]):
        optimizer.step(lambda x=x, y=y: model.loss(x, y))
        optimizer.lr.step()
    train_in_nnx(model, nnx.Optimizer(model, to_native(optimizer), wrt=nnx.Param), range(3, 6))
    assert_same(model, in_numpy(adan)[1])


def test_orbax_and_others_save_the_state_as_any_tree(tmp_path):
    import orbax.checkpoint

    params, state = train(tx := to_native(mixed(new_params())), new_params(), steps=range(3))
    wanted, _ = train(tx, params, state, range(3, 6))
    target = (other := to_native(mixed(params))).init(params)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", target)
    assert_same(train(other, params, restored, range(3, 6))[0], wanted, atol=0)
    assert_same(serialization.from_bytes(target, serialization.to_bytes(state)), state, atol=0)
    assert_same(pickle.loads(pickle.dumps(state)), state, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weights_keep_what_rounding_takes(dtype):
    tx, weight = to_native(tlx_optim.SGD(1e-4, backend="jax")), jnp.ones(3, dtype)

    def step(carry, _):
        updates, state = tx.update(jnp.ones(3, dtype), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (weight, state), _ = jax.lax.scan(step, (weight, tx.init(weight)), None, 1000)
    assert weight.dtype == dtype
    np.testing.assert_array_equal(weight, jnp.full(3, 0.9, dtype))
    np.testing.assert_allclose(weight.astype("float32") + state.slots["residual"], 0.9, rtol=3e-5)


def test_a_gradient_that_is_not_finite_is_skipped():
    state = (tx := adam(on_nonfinite="skip")).init(params := new_params())
    grads = gradient_of(params, X[0], Y[0])
    _, state = tx.update(grads, state, params)
    grads["out"]["bias"] *= jnp.inf
    updates, after = tx.update(grads, state, params)
    assert not any(x.any() for x in jax.tree.leaves(updates))
    assert_same(after.slots, state.slots, atol=0)
    assert (after.counters["iterations"], after.counters["skipped_steps"]) == (1, 1)


def test_the_weights_are_needed_only_by_a_rule_that_reads_them():
    grads = gradient_of(params := new_params(), X[0], Y[0])
    ours, theirs = (tx.update(grads, tx.init(params))[0] for tx in (adam(), optax.adam(0.1)))
    assert_same(ours, theirs, atol=1e-6)
    for build in (tlx_optim.Lamb, lambda **x: tlx_optim.AdamW(weight_decay=0.1, **x)):
        with pytest.raises(ValueError, match=r"needs the weights here: call update\(grads, state"):
            (tx := to_native(build(backend="jax"))).update(grads, tx.init(params))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_nonfinite": "raise"}, 'use on_nonfinite="skip"'),
        ({"loss_scale": "dynamic"}, "loss_scale would never see the loss"),
        ({"kernel": "native"}, "does not exist inside a compiled step"),
        ({"rate": lambda: 0.1}, "once and keep that value"),
        ({"rate": lr.ReduceOnPlateau(0.1)}, "optax.contrib.reduce_on_plateau"),
    ],
)
def test_what_a_pure_function_cannot_do_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        adam(**options)


def test_the_optimizer_itself_is_not_used_again(tmp_path):
    tx, model = to_native(optimizer := tlx_optim.Adam(backend="jax")), Net()
    for action in [
        lambda: setattr(optimizer, "lr", 1.0),
        lambda: setattr(optimizer, "beta_1", 0.5),
        lambda: setattr(optimizer, "grad_clip", ClipByGlobalNorm(1)),
        lambda: optimizer.iterations,
        lambda: optimizer.apply_gradients([(jnp.ones(2), model.out.bias)]),
        lambda: tlx_optim.save(tmp_path / "run", tx, model),
        optimizer.state_dict,
    ]:
        with pytest.raises(RuntimeError, match=r"the pair \(tx, state\)"):
            action()
    with pytest.raises(TypeError, match=r"On JAX, pass \(tx, state\)"):
        tlx_optim.save(tmp_path / "run", tx.init(new_params()), new_params())
    assert not list(tmp_path.iterdir())


def test_trees_that_do_not_fit_are_named(tmp_path):
    tx = to_native(adan(params := new_params()))
    with pytest.raises(ValueError, match="'model.hidden.bias' is not among.*'hidden.bias'"):
        tx.init({"model": params})
    with pytest.raises(TypeError, match="'step' has the dtype int32"):
        adam().init({"step": jnp.int32(0)})
    state = tx.init(params)
    with pytest.raises(ValueError, match="this state is of other weights"):
        tx.update({"out": params["out"]}, state, params)
    with pytest.raises(ValueError, match="gradient of weight 'hidden.bias' has the shape"):
        tx.update(jax.tree.map(jnp.sum, params), state, params)
    with pytest.raises(ValueError, match="'hidden.bias' is not in the model"):
        tlx_optim.save(tmp_path / "run", (tx, state), {"out": params["out"]})
    tlx_optim.save(tmp_path / "run", None, frozen := tuple(flat(params).values()))
    with pytest.raises(ValueError, match="is in a tuple, which cannot be changed"):
        tlx_optim.load(tmp_path / "run", None, frozen)


@pytest.mark.parametrize(
    "rate", [1.0, optax.linear_schedule(1.0, 0.0, 100)], ids=["fixed", "moving"]
)
def test_prodigy_stores_no_tensor_besides_its_state(rate):
    tx, params = to_native(tlx_optim.Prodigy(rate, backend="jax")), [jnp.ones((512, 512))] * 4

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    memory = step.lower(params, tx.init(params), params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * params[0].nbytes


@pytest.mark.parametrize("with_params", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Muon"])
def test_a_sweeps_winner_is_saved_with_a_fresh_transformation(name, with_params, tmp_path):
    params = {"a": {"kernel": jnp.eye(3), "bias": jnp.ones(3)}, "b": [None, jnp.ones(2)]}

    def make(rate):
        groups = tlx_optim.groups(params, {"*.bias": {"lr_scale": 0.5}}) if with_params else None
        return to_native(tlx_optim.create(name, rate, params=groups, backend="jax"))

    def run(rate):
        return make(rate).update(params, make(rate).init(params), params)[1]

    sweep, path = jax.vmap(run)(jnp.array([0.1, 0.2])), tmp_path / "run.safetensors"
    with pytest.raises(ValueError, match="holds a sweep"):
        tlx_optim.save(path, (make(0.2), sweep), params)
    winner = jax.tree.map(lambda x: x[1], sweep)
    tlx_optim.save(path, (make(0.2), winner), params)
    state = make(0.2).init(params)
    tlx_optim.load(path, (tx := make(0.2), state), params)
    assert state.counters["iterations"] == 1 and set(state.counters["counts"].tolist()) == {1}
    found, wanted = (tx.update(params, x, params)[0] for x in (state, winner))
    jax.tree.map(np.testing.assert_array_equal, found, wanted)
    with pytest.raises(ValueError, match="another optimizer"):
        tlx_optim.save(path, (to_native(tlx_optim.Lion(backend="jax")), winner), params)


def test_an_injected_state_is_saved_as_its_error_says(tmp_path):
    model, path = Net(), tmp_path / "run.safetensors"
    params = nnx.state(model, nnx.Param)
    tx = optax.inject_hyperparams(lambda rate: adam(rate))(0.1)
    state = TrainState.create(apply_fn=None, params=params, tx=tx).apply_gradients(grads=params)
    with pytest.raises(TypeError, match="pass the state's inner_state") as caught:
        tlx_optim.save(path, state, model)
    assert "from_native" not in str(caught.value)
    tlx_optim.save(path, (adam(0.1), state.opt_state.inner_state), model)
    fresh = adam().init(params)
    tlx_optim.load(path, (adam(), fresh), model)
    jax.tree.map(np.testing.assert_array_equal, fresh.slots, state.opt_state.inner_state.slots)


def test_the_advice_on_a_saved_runs_schedule_can_be_followed(tmp_path):
    params, path = {"w": jnp.ones(2)}, tmp_path / "run.safetensors"
    optaxs = optax.cosine_decay_schedule(0.1, 10)

    def sgd(rate):
        return to_native(tlx_optim.SGD(rate, backend="jax"))

    def save(rate):
        state = (tx := sgd(rate)).init(params)
        for _ in range(3):
            state = tx.update(params, state, params)[1]
        tlx_optim.save(path, (tx, state), params)

    def next_rate(loading, stepping=None):
        state = (tx := sgd(loading)).init(params)
        tlx_optim.load(path, (tx, state), params)
        return -(sgd(stepping) if stepping else tx).update(params, state, params)[0]["w"][0]

    save(lr.CosineAnnealingDecay(0.1, 10))
    with pytest.raises(ValueError, match="or with a number.*another transformation"):
        next_rate(optaxs)
    rates = [next_rate(0.5), next_rate(0.5, optaxs)]
    save(optaxs)
    with pytest.raises(ValueError, match="Build it with last_epoch=2"):
        next_rate(lr.CosineAnnealingDecay(0.1, 10))
    with pytest.raises(RuntimeError, match="Load again.*one of optax"):
        next_rate(0.5)
    rates += [next_rate(optaxs), next_rate(lr.CosineAnnealingDecay(0.1, 10, last_epoch=2))]
    np.testing.assert_allclose(rates, optaxs(3), rtol=1e-6)


def test_a_traced_rate_in_our_schedule_names_the_remedy():
    with pytest.raises(TypeError, match="a schedule of optax.*lr_scale"):
        jax.vmap(lambda rate: lr.CosineAnnealingDecay(rate, 10).at(0))(jnp.ones(2))
