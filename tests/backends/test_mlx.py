"""MLX's modules, `mx.compile` and `to_native`, against our own loop in NumPy and against mlx-lm."""

import copy
import gc
import pickle
import weakref
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import BACKENDS, python
from tests.helpers.trainer_kit import START, X, Y, adafactor, adan, own_loop, prodigy
from tlx_optim import to_native
from tlx_optim.testing.conformance import built_in_optimizers

if "mlx" not in BACKENDS:
    pytest.skip("needs MLX", allow_module_level=True)

import mlx.core as mx  # noqa: E402
from mlx import nn, optimizers  # noqa: E402
from mlx.utils import tree_flatten, tree_unflatten  # noqa: E402

pytestmark = pytest.mark.usefixtures("mlx_compiles")


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = map(mx.array, START)

    def __call__(self, x):
        return x @ self.weight + self.bias

    def arrays(self):
        return [self.weight, self.bias]


def loss(model, x, y):
    return ((model(x) - y) ** 2).mean()


class Training:
    """The loop that MLX's manual shows."""

    def __init__(self, build=adan, compiled=True, **options):
        self.model, self.traces = Affine(), 0
        self.native = to_native(build(self.model.arrays()), **options)
        self.state = [self.model.state, self.native.state]
        self.step = self.compile(self._step) if compiled else self._step

    def compile(self, function):
        return mx.compile(function, inputs=self.state, outputs=self.state)

    def _step(self, x, y):
        self.traces += 1
        value, grads = nn.value_and_grad(self.model, loss)(self.model, x, y)
        self.native.update(self.model, grads)
        return value

    def train(self, steps=range(6)):
        for index in steps:
            self.step(mx.array(X[index]), mx.array(Y[index]))
            mx.eval(self.state)
        return self

    def assert_is(self, wanted):
        for found, each in zip(self.model.arrays(), wanted, strict=True):
            assert_allclose(found, each, atol=3e-6, rtol=0)


@pytest.fixture(params=["float64", "float32"])
def widest(request, monkeypatch):
    """Apple's GPU has no float64."""
    monkeypatch.setattr(tlx_optim.get_backend("mlx"), "widest_dtype", lambda _: request.param)


@pytest.mark.usefixtures("widest")
@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    "build", [adan, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (adafactor, prodigy))]
)
def test_mlxs_loop_follows_our_own(build, compiled):
    run = Training(build, compiled).train()
    run.assert_is(own_loop(build))
    assert (run.native.step.item(), run.traces) == (6, 1 if compiled else 6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", built_in_optimizers())
def test_each_rule_under_compile(name):
    def build(weights):
        options = {"use_muon": True} if name.lower() == "muon" else {}
        return tlx_optim.create(name, lr=0.01, params=weights, **options)

    Training(build).train().assert_is(own_loop(build))


def test_a_schedule_catches_up_and_a_new_rate_needs_no_trace():
    run = Training().train()
    assert_allclose(run.native.learning_rate.item(), 0.1 * 0.8**6, rtol=1e-6)
    with pytest.raises(RuntimeError, match="already follows"):
        run.native.learning_rate = 0.5

    rates = [0.1, 0.1, 0.3, 0.0, 0.2, 0.2]
    run = Training(partial(adan, lr=0.1))
    for index, rate in enumerate(rates):
        run.native.learning_rate = mx.array(rate)
        run.train([index])
    run.assert_is(own_loop(rates=rates))
    assert run.traces == 1


@pytest.mark.parametrize("compiled", [True, False])
def test_a_schedule_of_mlx(compiled):
    schedule = optimizers.exponential_decay(0.1, 0.8)
    Training(partial(adan, lr=schedule), compiled).train().assert_is(own_loop())


def test_the_portable_loop_under_compile():
    run = Training(step_schedules=False)
    optimizer = run.native.wrapped
    step = run.compile(lambda x, y: optimizer.step(lambda: loss(run.model, x, y)))
    for x, y in zip(X, Y):
        step(mx.array(x), mx.array(y))
        optimizer.lr.step()
    run.assert_is(own_loop())


@pytest.mark.parametrize("way", ["our file", "MLX's state"])
def test_a_compiled_run_resumes(way, tmp_path):
    path, first = str(tmp_path / "run.safetensors"), Training().train(range(3))
    second = Training().train([5])
    if way == "our file":
        tlx_optim.save(path, first.native, first.model)
        tlx_optim.load(path, second.native, second.model)
    else:
        mx.save_safetensors(path, dict(tree_flatten(first.native.state)))
        second.native.state = tree_unflatten(list(mx.load(path).items()))
        second.model.update(first.model.parameters())
    second.train(range(3, 6)).assert_is(own_loop())
    assert second.traces == 1
    assert second.native.wrapped.iterations == second.native.wrapped.lr.last_epoch == 6


def test_the_state_of_another_optimizer_is_refused():
    run = Training()
    for other in (Training(adafactor).native, optimizers.Adam(0.1)):
        with pytest.raises(ValueError, match="differs from the optimizer's in"):
            run.native.state = other.state


@pytest.mark.parametrize("compiled", [True, False])
def test_a_step_of_some_weights_leaves_each_its_own_count(compiled):
    def build(weights):
        return tlx_optim.Adam(0.1, params=weights)

    run, weights = Training(build), [x.astype(float) for x in START]
    oracle, ones = build(weights), {"weight": mx.ones((3, 2)), "bias": mx.ones(2)}
    whole = run.compile(partial(run.native.update, run.model))

    def part(grads):
        run.native.update(run.model, grads)

    part = run.compile(part) if compiled else part
    for is_whole in (True, False, False, True, True):
        whole(ones) if is_whole else part({"bias": 3 * ones["bias"]})
        grads = [np.ones((3, 2)), np.ones(2)] if is_whole else [None, np.full(2, 3.0)]
        oracle.apply_gradients(zip(grads, weights))
    run.assert_is(weights)


@pytest.mark.parametrize("given", ["nothing", "model", "optimizer"])
def test_a_compiled_step_without_the_state_is_refused(given):
    run = Training().train([0])
    state = {"nothing": [], "model": run.state[:1], "optimizer": run.state[1:]}[given]
    step = mx.compile(partial(run.native.update, run.model), inputs=state, outputs=state)
    with pytest.raises((RuntimeError, ValueError), match=r"\[model.state, optimizer.state\]"):
        step({"weight": mx.ones((3, 2)), "bias": mx.ones(2)})
    Training().train().assert_is(own_loop())  # What MLX has left behind harms no other run.


def test_what_would_happen_only_while_tracing_is_refused():
    run = Training(step_schedules=False)
    with pytest.raises(RuntimeError, match="would happen once"):
        run.compile(lambda x: run.native.wrapped.lr.step() or x)(mx.ones(1))


def test_sums_that_a_compiled_function_drops_are_an_error():
    run = Training()
    optimizer, x, y = run.native.wrapped, mx.array(X[0]), mx.array(Y[0])
    run.compile(lambda x: optimizer.backward(lambda: loss(run.model, x, y)))(x)
    with pytest.raises(RuntimeError, match="ends with that step"):
        optimizer.step()


def test_apply_gradients_returns_new_parameters_and_leaves_the_old():
    model = Affine()
    native, params = to_native(tlx_optim.SGD(1.0, momentum=0.5, params=model)), model.parameters()
    for _ in range(2):
        params = native.apply_gradients({"bias": mx.ones(2)}, params)
    assert list(params) == ["bias"]
    assert_allclose(params["bias"], START[1] - 2.5, rtol=1e-6)
    assert_equal(np.array(model.bias), START[1])


def test_a_gradient_for_another_weight_is_refused():
    model = Affine()
    native = to_native(tlx_optim.SGD(1.0, params=[model.weight]))
    with pytest.raises(ValueError, match="a gradient for 'bias'"):
        native.update(model, model.parameters())


def test_a_module_that_is_used_twice_takes_one_step():
    shared = Affine()
    model = nn.Sequential(shared, nn.Linear(2, 3), shared)
    grads = nn.value_and_grad(model, lambda: model(mx.ones(3)).sum())()[1]
    expected = START[1] - np.array(grads["layers"][0]["bias"] + grads["layers"][2]["bias"])
    to_native(tlx_optim.SGD(1.0, params=model)).update(model, grads)
    assert_allclose(shared.bias, expected, rtol=1e-6)


@pytest.mark.parametrize("given", ["model", "arrays", "tree"])
def test_weights_stay_the_models_when_mlx_replaces_them(given):
    model = Affine()
    params = {"model": model, "arrays": model.arrays(), "tree": model.trainable_parameters()}
    optimizer = tlx_optim.Adam(0.1, params=params[given])
    for x, y in zip(map(mx.array, X), map(mx.array, Y)):
        model.apply(lambda array: array + 0)
        optimizer.step(partial(loss, model, x, y))
    wanted = own_loop(lambda weights: tlx_optim.Adam(0.1, params=weights))
    assert_allclose(model.weight, wanted[0], atol=3e-6)


@pytest.mark.parametrize("closed", [True, False])
def test_arrays_that_are_taken_anew_on_each_step_keep_their_state(closed):
    model = Affine()
    optimizer = tlx_optim.Adam(0.1, params=model if closed else None)
    for x, y in zip(map(mx.array, X), map(mx.array, Y)):
        grads = nn.value_and_grad(model, loss)(model, x, y)[1]
        optimizer.apply_gradients(zip([grads["weight"], grads["bias"]], model.arrays()))
    wanted = own_loop(lambda weights: tlx_optim.Adam(0.1, params=weights))
    assert_allclose(model.weight, wanted[0], atol=3e-6)


def test_arrays_that_were_taken_before_a_load_are_still_the_weights(tmp_path):
    model, path = Affine(), tmp_path / "start.safetensors"
    weights, other = model.arrays(), copy.deepcopy(model).update(model.parameters())
    tlx_optim.save(path, None, Affine().apply(mx.zeros_like))
    tlx_optim.load(path, None, model)
    assert_equal(np.array(other.bias), START[1])  # It shared the old arrays.
    del other
    gc.collect()
    tlx_optim.SGD(1.0).apply_gradients([(mx.ones(2), weights[1])])
    assert model.bias.tolist() == [-1, -1]


@pytest.mark.parametrize("given", ["model", "tree"])
def test_a_target_network_and_a_snapshot_keep_their_values(given):
    model, target, x = Affine(), Affine(), mx.ones(3)
    optimizer = tlx_optim.SGD(1.0, params=model if given == "model" else model.parameters())
    target.update(best := model.parameters())
    optimizer.step(lambda: (model(x) - 0.9 * target(x)).sum())
    assert_allclose([model.bias + 1, target.bias, best["bias"]], [START[1]] * 3, atol=1e-6)


def test_an_array_that_two_models_hold_is_refused():
    model = Affine()
    target = Affine().update(model.parameters())
    with pytest.raises(ValueError, match="held in several places.*params=model"):
        tlx_optim.SGD(params=target.parameters())


def test_a_loss_that_reads_an_array_taken_out_of_the_model_is_refused():
    model = Affine()
    weights = model.arrays()
    with pytest.raises(ValueError, match="keeps its old value"):
        tlx_optim.SGD().gradient(lambda: model(mx.ones(3)).sum() + weights[1].sum(), weights)
    assert_equal(np.array(weights[1]), START[1])


def test_a_compiled_step_refuses_a_bare_weight():
    model, extra = Affine(), {"scale": mx.ones(1)}
    native = to_native(tlx_optim.SGD(params=[{"params": model}, {"params": extra}]))
    state = [model.state, extra, native.state]

    def step(x):
        return native.wrapped.step(lambda: (model(x) * extra["scale"]).sum())

    with pytest.raises(RuntimeError, match="cannot train a bare array"):
        mx.compile(step, inputs=state, outputs=state)(mx.ones(3))


def test_the_state_brings_back_each_groups_rate():
    def build(weights):
        groups = [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.2}]
        return tlx_optim.Adam(0.1, params=groups)

    first, second = Training(build).native, Training(build).native
    first.learning_rate, first.wrapped.param_groups[1]["lr"] = 0.3, 0.01
    second.state = dict(first.state)
    assert [group["lr"] for group in second.wrapped.param_groups] == [0.3, 0.01]


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_can_be_compiled(copier):
    run = Training().train(range(3))
    run.model, run.native = copier((run.model, run.native))
    run.state = [run.model.state, run.native.state]
    run.step = run.compile(run._step)
    run.train(range(3, 6)).assert_is(own_loop())
    assert_allclose(run.native.learning_rate.item(), 0.1 * 0.8**6, rtol=1e-6)


def test_a_nested_tree_of_parameters():
    model = nn.Sequential(Affine())
    groups = tlx_optim.groups(model.trainable_parameters(), {"*.bias": {"lr": 0.0}})
    tlx_optim.SGD(1.0, params=groups).step(lambda: model(mx.ones(3)).sum())
    assert_allclose(model.layers[0].weight, START[0] - 1, rtol=1e-6)
    assert_equal(np.array(model.layers[0].bias), START[1])


def test_a_model_is_freed_with_its_optimizer():
    run = Training(compiled=False).train([0])
    model = weakref.ref(run.model)
    del run
    gc.collect()
    assert model() is None


def test_a_copy_of_a_model_and_its_optimizer_trains_the_copy():
    model = Affine()
    other, optimizer = copy.deepcopy((model, tlx_optim.SGD(1.0, params=model)))
    optimizer.gradient(lambda: other(mx.ones(3)).sum(), other)
    optimizer.apply_gradients()
    assert_allclose([model.bias, other.bias], [START[1], START[1] - 1], rtol=1e-6)


def test_freezing_counts_from_the_next_step():
    model = Affine()
    optimizer = tlx_optim.SGD(1.0, params=model)
    for change in (partial(model.freeze, keys="bias"), model.unfreeze, model.unfreeze):
        change()
        optimizer.step(lambda: model(mx.ones(3)).sum())
    assert_allclose(model.bias, START[1] - 2, rtol=1e-6)


def test_the_loop_leaves_no_graph_to_grow():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm(64, affine=False))
    optimizer, sizes = tlx_optim.SGD(0.1, params=model), []
    for _ in range(12):
        optimizer.step(lambda: (model(mx.random.normal((512, 64))) ** 3).mean())
        mx.synchronize()
        sizes.append(mx.get_active_memory())
    assert sizes[-1] - sizes[3] < 512 * 64 * 4


def test_a_computed_loss_is_refused():
    model = Affine()
    with pytest.raises(TypeError, match="Pass a function"):
        tlx_optim.SGD().gradient(model(mx.ones(3)).sum(), model)


def test_a_long_mean_keeps_its_digits():
    backend = tlx_optim.get_backend("mlx")
    for shape in [(2000, 2000), (2, 2_000_000)]:
        assert_allclose(backend.matrices.mean(mx.full(shape, 0.1), [0, 1]), 0.1, rtol=2e-5)


@pytest.mark.exhaustive
def test_with_no_compiler(tmp_path):
    script = """
import mlx.core as mx, tlx_optim
w = mx.zeros(2)
tlx_optim.Adam(0.5).apply_gradients([(mx.ones(2), w)])
print(round(w[0].item(), 5))
"""
    assert python(script, env={"PATH": "", "TMPDIR": str(tmp_path)}).stdout == "-0.5\n"


def test_mlx_lms_trainer_gives_the_run_of_mlxs_own_optimizer(tmp_path):
    from mlx_lm.models import llama
    from mlx_lm.tuner import trainer, utils
    from mlx_lm.tuner.callbacks import TrainingCallback

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 40, "rms_norm_eps": 1e-5}
    config = llama.ModelArgs("llama", num_hidden_layers=1, num_attention_heads=2, **sizes)
    tokens = np.random.default_rng(0).integers(40, size=(8, 9))

    class Texts(list):
        def itemlen(self, index):
            return 9

    def train(build):
        mx.random.seed(0)
        np.random.seed(0)
        model, reports, callback = llama.Model(config).freeze(), [], TrainingCallback()
        utils.linear_to_lora_layers(model, 1, {"rank": 2, "scale": 4.0, "dropout": 0.0})
        callback.on_train_loss_report = reports.append
        args = trainer.TrainingArgs(
            batch_size=2,
            iters=8,
            steps_per_report=2,
            grad_accumulation_steps=2,
            grad_checkpoint=False,
            adapter_file=str(tmp_path / "adapters.safetensors"),
        )
        texts = Texts((row.tolist(), 0) for row in tokens)
        trainer.train(model, build(model), texts, args=args, training_callback=callback)
        return dict(tree_flatten(model.trainable_parameters())), [x["train_loss"] for x in reports]

    schedule = optimizers.cosine_decay(0.01, 6)
    wanted = train(lambda _: optimizers.AdamW(schedule, weight_decay=0.1, bias_correction=True))
    ours = tlx_optim.lr.CosineAnnealingDecay(0.01, T_max=6)
    found = train(lambda model: to_native(tlx_optim.AdamW(ours, weight_decay=0.1, params=model)))
    assert_allclose(found[1], wanted[1], rtol=1e-5)
    for name, each in wanted[0].items():
        assert_allclose(found[0][name], each, atol=2e-5, err_msg=name)
