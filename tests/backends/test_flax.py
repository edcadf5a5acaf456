"""Flax NNX in the usual loop, eagerly and under `nnx.jit`."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tlx_optim
from tests.helpers.jax_kit import Net, X, Y, adan, assert_same, in_numpy, mixed, new_params
from tests.helpers.support import python


def step(model, opt, x, y):
    loss, _ = opt.value_and_gradient(lambda: model.loss(x, y), model)
    opt.apply_gradients()
    return loss


def counted(function, **options):
    traces = []
    return nnx.jit(lambda *args: traces.append(1) or function(*args), **options), traces


@pytest.mark.parametrize("options", [{}, {"donate_argnums": (0, 1)}], ids=str)
def test_one_trace_follows_the_schedule_with_eager_steps_and_a_load_between(options):
    opt, (compiled, traces) = adan(model := Net()), counted(step, **options)
    for index, (x, y) in enumerate(zip(X, Y)):
        (step if index in (0, 3) else compiled)(model, opt, x, y)
        opt.lr.step()
        opt.load_state_dict(opt.state_dict())
    assert (len(traces), opt.iterations) == (1, 6)
    assert_same(model, in_numpy(adan)[1])


def test_the_average_and_the_statistics_of_a_compiled_step():
    def run(function):
        opt = mixed(model := Net())
        for x, y in zip(X, Y):
            function(model, opt, x, y)
        with opt.averaged():
            return jax.tree.map(np.array, (nnx.as_pure(nnx.state(model)), opt.stats()))

    assert_same(run(nnx.jit(step)), run(step), atol=1e-5)


def test_a_new_rate_a_skip_and_a_loss_scale_need_no_new_trace():
    def run(function):
        opt = tlx_optim.SGD(0.1, params=(model := Net()), loss_scale="dynamic")
        for opt.lr, x in [(0.1, X[0]), (0.3, np.nan * X[1]), (0.2, X[2])]:
            function(model, opt, x, Y[0])
        assert (opt.iterations, opt.skipped_steps, opt.current_loss_scale) == (2, 1, 32768)
        return model

    compiled, traces = counted(lambda model, opt, x, y: opt.step(lambda: model.loss(x, y)))
    assert_same(run(compiled), run(step))
    assert len(traces) == 1


def test_many_slots_share_few_variables_also_after_a_load():
    def run(wrap):
        model = nnx.List([nnx.Param(jnp.full(2, float(size))) for size in range(20)])
        opt = tlx_optim.Adam(0.1, eps=1, params=model)
        function = wrap(lambda model, opt: opt.apply_gradients([(x[...], x) for x in model]))
        for _ in range(3):
            function(model, opt)
            opt.load_state_dict(opt.state_dict())
        count = wrap(lambda opt: len(nnx.to_flat_state(nnx.state(opt, nnx.OptState))))
        return [x[...] for x in model], count(opt)

    (weights, variables), (wanted, _) = run(nnx.jit), run(lambda function: function)
    np.testing.assert_allclose(weights, wanted, rtol=1e-6)
    assert variables == 2


def test_two_optimizers_in_one_function_and_a_scan():
    def both(model, first, second, x, y):
        for opt in (first, second):
            opt.step(lambda: model.loss(x, y))

    def new():
        model = Net()
        return model, tlx_optim.Adam(0.1, params=model.hidden), tlx_optim.SGD(params=model.out)

    wanted, scanned = new(), new()
    for x, y in zip(X, Y):
        both(*wanted, x, y)

    @nnx.jit
    @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
    def epoch(held, x, y):
        both(*held, x, y)
        return held

    epoch(scanned, X, Y)
    assert scanned[1].iterations == 6
    assert_same(scanned[0], wanted[0])


class Stateful(nnx.Module):
    """Its forward pass changes statistics and random streams, and has transformations inside."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.rnn = nnx.RNN(nnx.GRUCell(4, 2, rngs=rngs))
        self.norm = nnx.BatchNorm(2, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.unused = nnx.Param(jnp.ones(3))

    def loss(self, x, y):
        normed = nnx.jit(lambda norm, x: norm(x))(self.norm, self.rnn(x[None])[0])
        return jnp.mean((self.drop(normed) - y) ** 2)


@pytest.mark.parametrize("function", [step, nnx.jit(step)], ids=["eager", "compiled"])
def test_what_a_loss_changes_is_kept_as_by_flax_itself(function):
    model, wanted = Stateful(), Stateful()
    opt = tlx_optim.SGD(0.1, params=model)
    theirs = nnx.Optimizer(wanted, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def their_step(model, optimizer, x, y):
        optimizer.update(model, nnx.grad(Stateful.loss)(model, x, y))

    for x, y in zip(X[:2], Y):
        function(model, opt, x, y)
        their_step(wanted, theirs, x, y)
    assert_same(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (model, wanted)))
    assert model.norm.mean[...].any()
    assert [x["count"] for x in opt.state_dict()["weights"]] == [0, 2, 2, 2, 2, 2]


def test_a_loss_that_raises_leaves_the_model_and_flax_as_they_were():
    model, before = Stateful(), nnx.Variable.__setattr__
    with pytest.raises(ZeroDivisionError):
        tlx_optim.SGD().gradient(lambda: model.loss(X[0], Y[0]) + 1 / 0, model)
    assert_same(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (model, Stateful())), atol=0)
    assert nnx.Variable.__setattr__ is before


def test_the_loss_may_read_the_optimizer_and_arrays_that_are_held_stay_alive():
    opt = tlx_optim.Adan(0.1, params=(model := Net()))
    held, grads = model.out.bias[...], opt.gradient(lambda: model.loss(X[opt.iterations], Y[0]))
    for _ in range(3):
        opt.apply_gradients(zip(grads, opt.param_groups[0]["params"]))
    assert not any(x.is_deleted() for x in (held, *grads))


def test_a_snapshot_survives_eager_steps_and_does_not_bring_its_rate_back():
    opt = tlx_optim.Momentum(0.1, 0.5, params=(model := nnx.Linear(1, 1, rngs=nnx.Rngs(0))))
    compiled = nnx.jit(lambda model, opt: opt.step(lambda: model.bias[0]))
    compiled(model, opt)
    snapshot, opt.lr = jax.tree.map(lambda x: x, nnx.state((model, opt))), 0.01
    opt.step(lambda: model.bias[0])
    nnx.update((model, opt), snapshot)
    compiled(model, opt)
    assert model.bias[0] == pytest.approx(-0.1 - 0.01 * 1.5)


def test_flaxs_state_has_a_variable_for_each_array_as_users_have_stored_it():
    def trained(steps):
        opt = tlx_optim.Adam(0.1, params=(model := Net()))
        for _ in range(steps):
            nnx.jit(step)(model, opt, X[0], Y[0])
        return model, opt

    first, second = trained(2), trained(0)
    stored = jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(first[1])))
    assert {type(x) for x in stored["state"].values()} == {np.ndarray}
    nnx.replace_by_pure_dict(state := nnx.state(second[1]), stored)
    nnx.update(second[1], state)
    for each in (first, second):
        nnx.jit(step)(*each, X[1], Y[1])
    assert second[1].iterations == 3
    assert_same(second[0], first[0], atol=0)


def test_what_a_compiled_function_would_miss_is_named():
    opt = tlx_optim.SGD(0.1, params=(model := Net()))
    graph, state = nnx.split((model, opt))
    with pytest.raises(RuntimeError, match="never see a new learning rate"):
        jax.jit(lambda state: step(*nnx.merge(graph, state), X[0], Y[0]))(state)
    opt.backward(lambda: model.loss(X[0], Y[0]))
    with pytest.raises(RuntimeError, match="leave out the gradients that backward"):
        nnx.jit(step)(model, opt, X[0], Y[0])


def test_a_schedules_value_is_not_baked_into_a_compiled_function():
    schedule = tlx_optim.lr.ExponentialDecay(1.0, 0.5)
    with pytest.raises(RuntimeError, match="would be read once"):
        jax.jit(lambda x: x * schedule())(1.0)


def test_a_pickled_copy_of_a_compiled_run_goes_its_own_way():
    opt, compiled = tlx_optim.Adam(0.1, params=(model := Net())), nnx.jit(step)
    compiled(model, opt, X[0], Y[0])
    other_model, other = cloudpickle.loads(cloudpickle.dumps((model, opt)))
    for each in [(model, opt), (other_model, other)]:
        compiled(*each, X[1], Y[1])
    assert opt.iterations == other.iterations == 2
    assert_same(other_model, model, atol=0)
    with pytest.raises(RuntimeError, match="Use nnx.update"):
        nnx.clone((model, opt))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, opt: nnx.jit(lambda model: step(model, opt, X[0], Y[0]))(model),
        lambda model, opt: jax.jit(lambda: step(model, opt, X[0], Y[0]))(),
        lambda model, opt: nnx.jit(step)(Net(), opt, X[0], Y[0]),
        lambda model, opt: nnx.jit(step)(model, tlx_optim.Adam(), X[0], Y[0]),
        lambda model, opt: jax.vmap(lambda g: opt.apply_gradients([(g, model.out.bias)]))(Y[0]),
    ],
)
def test_a_function_that_could_not_return_the_state_is_refused(call):
    opt = tlx_optim.Adam(params=(model := Net()))
    with pytest.raises((RuntimeError, ValueError), match=r"step\(model, opt, batch\)"):
        call(model, opt)
    assert opt.iterations == 0
    assert_same(model, Net(), atol=0)
    nnx.jit(step)(model, opt, X[0], Y[0])
    assert opt.iterations == 1


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model, opt: opt.lr.step(), "would happen once"),
        (lambda model, opt: opt.iterations, "would happen once"),
        (lambda model, opt: opt.backward(lambda: model.loss(X[0], Y[0])), "ends with that step"),
    ],
)
def test_what_would_happen_only_while_tracing_is_refused(action, message):
    with pytest.raises(RuntimeError, match=message):
        nnx.jit(action)(model := Net(), adan(model))


def test_bare_arrays_get_an_error_that_shows_both_right_ways():
    params, arrays = new_params(), [jnp.ones(2)]
    for call in [
        lambda: tlx_optim.SGD().apply_gradients(zip(arrays, arrays)),
        lambda: tlx_optim.SGD(params=arrays).apply_gradients(zip(arrays, arrays)),
        lambda: tlx_optim.SGD().gradient(lambda: arrays[0].sum(), arrays),
        lambda: tlx_optim.SGD(params=params).step(lambda: params["out"]["bias"].sum()),
    ]:
        with pytest.raises(ValueError, match="bare JAX array") as error:
            call()
    right_ways = str(error.value).splitlines()[1:]
    code = "\n".join(line.strip() for line in right_ways if line.startswith(" "))
    names = {"opt": tlx_optim.SGD(1.0), "params": arrays, "arrays": arrays, "grads": arrays}
    exec(code, {"nnx": nnx, "optax": optax, "tlx_optim": tlx_optim}, names)
    assert names["weights"][0][...].tolist() == [0, 0]
    assert names["params"][0].tolist() == pytest.approx([0.999] * 2)


def test_a_computed_loss_is_refused():
    opt = tlx_optim.SGD(params=(model := Net()))
    with opt.record(), pytest.raises(TypeError, match="Pass a function"):
        opt.gradient(model.loss(X[0], Y[0]))


def test_trainable_only_keeps_what_the_optimizer_has(tmp_path):
    opt = tlx_optim.Adam(params=(model := Net()).out)
    opt.step(lambda: model.loss(X[0], Y[0]))
    tlx_optim.save(tmp_path / "run", opt, model, trainable_only=True)
    report = tlx_optim.load(tmp_path / "run", None, other := Net())
    assert "left alone: 'hidden.kernel', 'hidden.bias'" in str(report)
    assert_same(other, model, atol=0)
    with pytest.raises(ValueError, match="needs an optimizer"):
        tlx_optim.save(tmp_path / "run", None, model, trainable_only=True)


def test_an_abstract_model_takes_a_file(tmp_path):
    tlx_optim.save(tmp_path / "run", None, Net())
    tlx_optim.load(tmp_path / "run", None, model := nnx.eval_shape(Net))
    assert_same(model, Net(), atol=0)


def test_jax_alone_is_enough():
    script = """
import sys
sys.modules["flax"] = sys.modules["optax"] = None
from tlx_optim import testing
for check in ("tensors", "gradients", "resume"):
    testing.backend_checks()[check]("jax")
print("passed")
"""
    assert python(script).stdout == "passed\n"
