"""to_native under Keras's fit, against our own loop and the native optimizers.

test_keras_backends.py runs these on torch and on JAX too.
"""

import math
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import tlx_optim
import tlx_optim.keras
from tests.helpers.keras_kit import ENGINE, fit, keras_model
from tests.helpers.support import python, values
from tests.helpers.trainer_kit import (
    START,
    X,
    Y,
    adafactor,
    adan,
    assert_same,
    on,
    own_loop,
)
from tlx_optim import to_native


def on_keras_with(name):
    return on(name if name == keras.backend.backend() else None)


def for_keras(model):
    """The least that tells `to_native` to make an optimizer of Keras's."""
    return {"backend": ENGINE} if ENGINE == "tensorflow" else {"params": model}


on_keras = on(ENGINE)
#: Each backend's usual one comes first.
MODES = {
    "tensorflow": [{"jit_compile": False}, {"jit_compile": True}, {"run_eagerly": True}],
    "jax": [{"jit_compile": True}, {"jit_compile": False}],
    "torch": [{"jit_compile": False}],
}[ENGINE]
each_mode = pytest.mark.parametrize("mode", MODES, ids=str)
only_in_a_graph_unless_all = pytest.mark.parametrize(
    "mode", [MODES[0], *(pytest.param(x, marks=pytest.mark.exhaustive) for x in MODES[1:])], ids=str
)


class InPython(tlx_optim.lr.LRScheduler):
    """The schedule of `adan`, with no formula that a graph could hold."""

    def get_lr(self):
        return self.base_lr * math.pow(0.8, self.last_epoch)


@on_keras
@each_mode
@pytest.mark.exhaustive(
    when=lambda steps_per_execution, callback, **_: (steps_per_execution == 1) != callback
)
@pytest.mark.parametrize(
    ("steps_per_execution", "callback"), [(1, False), (4, False), (1, True), (4, True)]
)
def test_fit_steps_our_schedule(backend, mode, steps_per_execution, callback):
    model = keras_model()
    native = to_native(optimizer := adan(model.weights))
    model.compile(native, "mse", steps_per_execution=steps_per_execution, **mode)
    fit(model, *[native.schedule_callback] * callback, epochs=2)
    assert_same(backend, model.weights, own_loop(epochs=2))
    assert optimizer.iterations == int(native.iterations) == optimizer.lr.last_epoch == 12
    assert float(native.learning_rate) == pytest.approx(0.1 * 0.8**12)


@on_keras
@only_in_a_graph_unless_all
def test_fit_follows_a_schedule_of_keras_as_its_own_optimizer_does(backend, mode, tmp_path):
    schedule = keras.optimizers.schedules.CosineDecay(0.0, 9, warmup_target=0.1, warmup_steps=2)
    wanted, model = keras_model(), keras_model()
    wanted.compile(keras.optimizers.SGD(schedule, 0.5), "mse")
    fit(wanted, epochs=2)
    ours = tlx_optim.SGD(schedule, momentum=0.5, convention="keras", **for_keras(model))
    model.compile(to_native(ours), "mse", steps_per_execution=4, **mode)
    fit(model)
    model.save(tmp_path / "run.keras")
    for each in (model, keras.saving.load_model(tmp_path / "run.keras")):
        fit(each)
        assert_same(backend, each.weights, wanted.get_weights())


@on_keras
@only_in_a_graph_unless_all
def test_a_step_that_is_traced_again_in_the_middle_of_an_epoch(backend, mode):
    def run(**mode):
        model = keras_model()
        model.compile(to_native(adan(model.weights)), "mse", **mode)
        for x, y, size in zip(X, Y, [4, 4, 3, 4, 2, 2]):
            model.train_on_batch(x[:size], y[:size])
        return model

    assert_same(backend, run(**mode).weights, run(run_eagerly=True).get_weights())


@on("tensorflow")
def test_a_schedule_in_python_needs_the_callback_only_under_xla(backend):
    def run(jit_compile, steps_per_execution, callback=False):
        model = keras_model()
        native = to_native(adan(model.weights, InPython(0.1)))
        model.compile(
            native, "mse", jit_compile=jit_compile, steps_per_execution=steps_per_execution
        )
        fit(model, *[native.schedule_callback] * callback)
        assert_same(backend, model.weights, own_loop())

    run(False, 4)
    run(True, 1, callback=True)
    for steps_per_execution, callback in [(1, False), (2, True)]:
        with pytest.raises(TypeError, match="cannot compute this InPython"):
            run(True, steps_per_execution, callback)


@on_keras
@only_in_a_graph_unless_all
def test_train_on_batch_and_a_schedule_stepped_by_hand(backend, mode):
    for step_schedules in (True, False):
        model = keras_model()
        optimizer = adan(model.weights)
        model.compile(to_native(optimizer, step_schedules=step_schedules), "mse", **mode)
        for x, y in zip(X, Y):
            model.train_on_batch(x, y)
            if not step_schedules:
                optimizer.lr.step()
        assert_same(backend, model.weights, own_loop())
        assert optimizer.current_lr == pytest.approx(0.1 * 0.8**6)


@on_keras
@only_in_a_graph_unless_all
def test_a_schedule_is_never_stepped_twice(backend, mode):
    model = keras_model()
    model.compile(to_native(optimizer := adan(model.weights)), "mse", **mode)
    again = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: optimizer.lr.step())
    with pytest.raises(Exception, match="step_schedules=False"):
        fit(model, again, epochs=3)


@on("tensorflow")
@only_in_a_graph_unless_all
def test_tf_train_checkpoint_resumes_to_the_bit(backend, mode, tmp_path):
    import tensorflow as tf

    def new():
        model = keras_model()
        model.compile(to_native(adan(model.weights)), "mse", **mode)
        return model, tf.train.Checkpoint(model=model, optimizer=model.optimizer)

    (model, checkpoint), (other, restored) = new(), new()
    fit(model)
    restored.restore(checkpoint.save(tmp_path / "run")).assert_existing_objects_matched()
    for each in (model, other):
        fit(each)
    np.testing.assert_equal(other.get_weights(), model.get_weights())
    assert int(other.optimizer.iterations) == 12


@on("tensorflow")
def test_tf_train_checkpoint_in_a_custom_loop_with_no_params(backend, tmp_path):
    import tensorflow as tf

    def run(steps, restore=None):
        variables = [tf.Variable(start) for start in START]
        native = to_native(tlx_optim.Adam(0.1, backend="tensorflow"))
        checkpoint = tf.train.Checkpoint(variables=variables, optimizer=native)
        checkpoint.restore(restore)
        step = tf.function(lambda: native.apply_gradients((tf.sin(x), x) for x in variables))
        for _ in range(steps):
            step()
        return values(backend, variables), checkpoint.save(tmp_path / str(steps))

    np.testing.assert_equal(run(2, restore=run(3)[1])[0], run(5)[0])


@on_keras
def test_backup_and_restore_goes_on_after_a_crash(backend, tmp_path):
    def run(*callbacks):
        model = keras_model()
        model.compile(to_native(adan(model.weights)), "mse")
        fit(model, keras.callbacks.BackupAndRestore(tmp_path / "backup"), *callbacks, epochs=2)
        return model

    with pytest.raises(ZeroDivisionError):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (1 - epoch)))
    assert_same(backend, run().weights, own_loop(epochs=2))


# The quick run loads such a file in test_files_hold_the_state.
@pytest.mark.exhaustive
@on_keras
def test_importing_tlx_optim_keras_is_enough_for_load_model(backend, tmp_path):
    model = keras_model()
    model.compile(to_native(adan(model.weights)), "mse", run_eagerly=True)
    fit(model)
    model.save(tmp_path / "run.keras")
    script = """
import keras, tlx_optim.keras
print(keras.saving.load_model("run.keras").optimizer.wrapped.lr.last_epoch)
"""
    assert python(script, cwd=tmp_path).stdout == "6\n"


@on("tensorflow")
@pytest.mark.parametrize("file", ["version1.keras", "version2.keras"])
def test_a_released_keras_file_goes_on_training(backend, file):
    """Each names a module that is gone, and has had two steps of Adam(0.1) from weights of 1."""
    if "quantization_config" not in keras.layers.Dense(1).get_config():
        pytest.skip("this Keras cannot read the Dense layer of the later Keras that wrote the file")
    model = keras.saving.load_model(Path(__file__).parents[1] / "data" / file)
    assert model.optimizer.wrapped.iterations == 2
    model.train_on_batch(np.float32([[1, 2]]), np.float32([[0]]))
    # What the releases themselves gave after a third step.
    assert_same(backend, model.weights, [[[0.70245665], [0.70245665]], [-0.29754335]])


@on("tensorflow")
def test_a_trained_model_exports(backend, tmp_path):
    import tensorflow as tf

    model = keras_model()
    model.compile(to_native(adan(model.weights)), "mse")
    fit(model)
    model.export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served.serve(X[0]), model(X[0]), rtol=1e-6)


@on_keras
def test_reduce_lr_on_plateau_and_assign_set_the_rate(backend):
    def run(build):
        model = keras_model()
        model.compile(optimizer := build(model), "mse")
        optimizer.learning_rate.assign(0.2)
        fit(model, keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9), epochs=3)
        assert float(optimizer.learning_rate) == pytest.approx(0.002)
        return model

    ours = run(lambda model: to_native(tlx_optim.SGD(**for_keras(model))))
    assert_same(backend, ours.weights, run(lambda _: keras.optimizers.SGD()).get_weights())


@on_keras
def test_loss_scale_factor_is_divided_out(backend):
    model = keras_model()
    native = to_native(adan(model.weights))
    native.loss_scale_factor = 128.0
    model.compile(native, "mse")
    fit(model)
    assert_same(backend, model.weights, own_loop())


@on_keras
def test_callbacks_set_the_rate_and_constraints_hold(backend):
    model = keras_model()
    model.compile(to_native(tlx_optim.LARS(1.0, **for_keras(model))), "mse")
    fit(model, keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr * 2), epochs=2)
    wanted = own_loop(lambda weights: tlx_optim.LARS(), [2] * 6 + [4] * 6, epochs=2)
    assert_same(backend, model.weights, wanted)

    model = keras_model(kernel_constraint=keras.constraints.NonNeg())
    model.compile(to_native(tlx_optim.SGD(params=model)), "mse")
    fit(model)
    assert START[0].min() < 0 <= model.get_weights()[0].min()


@on_keras
def test_loss_scale_optimizer(backend):
    model = keras_model()
    native = to_native(adan(model.weights))
    model.compile(keras.optimizers.LossScaleOptimizer(native), "mse")
    fit(model)
    assert_same(backend, model.weights, own_loop())


@on_keras
@pytest.mark.exhaustive(when=lambda slot_dtype, **_: (slot_dtype, ENGINE) != ("int8", "jax"))
@pytest.mark.parametrize("slot_dtype", ["bfloat16", "int8"])
def test_fit_resumes_small_slots_to_the_bit(backend, slot_dtype, tmp_path):
    model = keras.Sequential([keras.Input([64]), keras.layers.Dense(65)])
    model.compile(to_native(tlx_optim.Adam(0.1, params=model, slot_dtype=slot_dtype)), "mse")
    data = np.random.default_rng(0).normal(size=(4, 64)), np.ones((4, 65))
    model.fit(*data, 2, verbose=0, shuffle=False)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    for each in (model, loaded):
        each.fit(*data, 2, verbose=0, shuffle=False)
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert loaded.optimizer.wrapped.state_dict()["weights"][0]["slots"]["mean"].itemsize < 4


@on_keras
def test_files_hold_the_state(backend, tmp_path):
    model, fresh = keras_model(), keras_model()
    for each in (model, fresh):
        each.compile(to_native(adan(each.weights)), "mse")
    fit(model)
    model.save(tmp_path / "run.keras")
    model.save_weights(tmp_path / "run.weights.h5")
    fresh.load_weights(tmp_path / "run.weights.h5")
    for each in (fresh, keras.saving.load_model(tmp_path / "run.keras")):
        fit(each)
        assert_same(backend, each.weights, own_loop(epochs=2))
        assert each.optimizer.wrapped.iterations == 12


@on_keras
def test_what_would_have_no_effect_is_refused_by_name(backend):
    model = keras_model()
    native = to_native(adan(model.weights))
    with pytest.raises(RuntimeError, match="already follows"):
        native.learning_rate = 0.1
    for name in ("beta_1", "epsilon"):
        with pytest.raises(ValueError, match=f"{name} has no effect here: set optimizer.wrapped"):
            setattr(native, name, 0.5)
    with pytest.raises(ValueError, match="slots"):
        native.set_weights([0])
    with pytest.raises(ValueError, match="groups"):
        native.exclude_from_weight_decay(var_names=["bias"])
    grads = [backend.from_numpy(each) for each in START]
    clips = ["clipnorm", "clipvalue", "global_clipnorm"]
    for name in ["weight_decay", *clips, "use_ema", "gradient_accumulation_steps"]:
        setattr(native, name, 2)
        with pytest.raises(ValueError, match=f"{name} has no effect"):
            native.apply(grads, model.weights)
        setattr(native, name, None)
    assert_same(backend, model.weights, START)
    native.iterations.assign(100)
    with pytest.raises(ValueError, match="iterations was set to 100"):
        native.apply(grads, model.weights)
    assert_same(backend, model.weights, START)
    native.apply(grads, model.weights)
    assert int(native.iterations.numpy()) == 1


@on_keras
def test_a_run_in_mixed_float16_is_saved_and_goes_on(backend, tmp_path):
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2, dtype="mixed_float16")])
    native = to_native(tlx_optim.Adam(0.01, params=model))
    model.compile(keras.optimizers.LossScaleOptimizer(native), "mse")
    options = {"x": np.ones((8, 4)), "y": np.ones((8, 2)), "batch_size": 2, "verbose": 0}
    model.fit(**options)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.fit(**options)
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert loaded.optimizer.inner_optimizer.wrapped.iterations == native.wrapped.iterations > 4


@on_keras
@pytest.mark.parametrize("how", ["own loop", "graph", "to_native", "wrapped"])
def test_a_constraint_is_applied_once_after_each_update(backend, how):
    class Halve(keras.constraints.Constraint):
        def __call__(self, value):
            return value / 2

    halved = keras.Variable(np.ones(2, "float32"), name="halved")
    halved.constraint = Halve()
    layer = keras.layers.Dense(1, kernel_initializer="zeros", kernel_constraint="non_neg")
    layer.build((1, 1))
    weights = [halved, layer.kernel]
    optimizer = tlx_optim.SGD(1.0, params=weights)
    grads = [backend.from_numpy(np.full(x.shape, g, "float32")) for x, g in zip(weights, (-1, 1))]
    adapter = to_native(optimizer) if how in ("to_native", "wrapped") else None

    def step():
        (adapter if how == "to_native" else optimizer).apply_gradients(zip(grads, weights))

    if how == "graph" and backend.name == "tensorflow":
        import tensorflow as tf

        step = tf.function(step)
    for _ in range(2):
        step()
    assert [keras.ops.convert_to_numpy(x).ravel().tolist() for x in weights] == [[1, 1], [0]]


@on_keras
def test_a_rate_that_is_held_stays_live(backend):
    native = to_native(tlx_optim.SGD(0.5, **for_keras(keras_model())))
    held = native.learning_rate
    native.learning_rate = 0.25
    held.assign(held * 0.5)
    held.assign_add(1.0)
    assert native.wrapped.lr == float(held) == held.numpy() == 1.125
    if ENGINE != "torch":
        compiled = getattr(sys.modules[ENGINE], "jit" if ENGINE == "jax" else "function")
        with pytest.raises(RuntimeError, match="inside a compiled step"):
            compiled(lambda: held.assign(1.0))()


@on_keras
def test_fit_follows_the_optimizer_that_was_taken_over(backend):
    model, theirs = keras_model(), keras.optimizers.SGD(0.1)
    model.compile(to_native(tlx_optim.from_native(theirs, model)), "mse", jit_compile=False)
    fit(model)
    theirs.learning_rate = 0.0
    fit(model)
    assert_same(backend, model.weights, own_loop(lambda _: tlx_optim.SGD(0.1)))


@on("tensorflow")
def test_from_native_warns_that_keras_does_not_sum_repeated_ids(backend):
    model = keras.Sequential([keras.Input([2], dtype="int32"), keras.layers.Embedding(3, 1)])
    with pytest.warns(UserWarning, match="where an id repeats in a batch"):
        tlx_optim.from_native(keras.optimizers.Adam(), model)


@on_keras
@only_in_a_graph_unless_all
def test_a_checkpoint_of_ours_moves_between_fit_and_our_own_loop(backend, mode, tmp_path):
    def new():
        model = keras_model()
        return model, adafactor(model.weights)

    def loop(model, optimizer):
        for x, y in zip(X, Y):
            optimizer.step(
                lambda x=x, y=y: keras.ops.mean(keras.ops.square(model(x) - keras.ops.array(y)))
            )
            optimizer.lr.step()

    (model, optimizer), (other, own) = new(), new()
    model.compile(to_native(optimizer), "mse", **mode)
    fit(model)
    tlx_optim.save(tmp_path / "run", model.optimizer, model)
    tlx_optim.load(tmp_path / "run", own, other)
    loop(other, own)
    tlx_optim.save(tmp_path / "run", own, other)
    tlx_optim.load(tmp_path / "run", model.optimizer, model)
    fit(model)
    assert_same(backend, model.weights, own_loop(adafactor, epochs=3))
    with model.optimizer.averaged():
        averaged = model.get_weights()
    loop(other, own)
    with own.averaged():
        assert_same(backend, other.weights, averaged)


@on_keras
def test_groups_and_the_view_of_a_matrix_rule_survive_load_model(backend, tmp_path):
    model = keras_model()
    groups = tlx_optim.groups(model, {"*.kernel": {"lr_scale": 0.5}})
    model.compile(to_native(tlx_optim.Muon(0.1, scale="original", params=groups)), "mse")
    fit(model)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    for each in (model, loaded):
        fit(each)
    assert_same(backend, loaded.weights, model.get_weights())
    assert loaded.optimizer.wrapped.state_dict()["weights"][1]["view"]["shape"] == [2, 3]


@on_keras
def test_a_schedule_in_python_follows_with_the_callback(backend):
    model = keras_model()
    model.compile(native := to_native(adan(model.weights, InPython(0.1))), "mse")
    fit(model, native.schedule_callback)
    assert_same(backend, model.weights, own_loop())


@on_keras_with("jax")
def test_on_jax_an_error_in_the_step_is_the_one_that_fit_raises(backend):
    model = keras_model()
    model.compile(to_native(tlx_optim.SGD(InPython(0.1), params=model)), "mse")
    with pytest.raises(TypeError, match="schedule_callback"):
        fit(model)


@on_keras_with("jax")
def test_on_jax_the_state_is_among_the_variables(backend):
    model = keras_model()
    model.compile(native := to_native(optimizer := adan(model.weights)), "mse")
    native.build(model.weights)
    state, weights = [x.value for x in native.variables], [x.value for x in model.weights]
    first, again = (native.stateless_apply(state, weights, weights) for _ in range(2))
    np.testing.assert_equal(*keras.tree.map_structure(np.array, (first, again)))
    assert optimizer.iterations == 0
    assert_same(backend, model.weights, START)
    early = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: optimizer.lr.step())
    with pytest.raises(RuntimeError, match="use self.model first"):
        fit(model, early)


@on_keras_with("jax")
def test_on_jax_slots_are_sharded_as_a_distribution_has_their_weights(backend):
    mesh = keras.distribution.DeviceMesh(
        (2, 2), ["batch", "model"], keras.distribution.list_devices()
    )
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*kernel"] = (None, "model")
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        model = keras_model()
        model.compile(native := to_native(adan(model.weights)), "mse")
        fit(model)
    assert_same(backend, model.weights, own_loop())
    shards = {
        x.value.addressable_shards[0].data.shape for x in native.variables if x.shape == (3, 2)
    }
    assert (3, 1) in shards
