"""to_native under Keras's fit, against our own loop and the native optimizers."""

import pytest

import tlx_optim
from tests.trainer_kit import (
    START,
    X,
    Y,
    adan,
    assert_same,
    on,
    own_loop,
)
from tlx_optim import to_native


def keras_model(**layer):
    import keras

    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, **layer)])
    model.set_weights(START)
    return model


def fit(model, *callbacks, epochs=1):
    data = X.reshape(-1, 3), Y.reshape(-1, 2)
    model.fit(*data, 4, epochs, verbose=0, shuffle=False, callbacks=list(callbacks))


@on("tensorflow")
@pytest.mark.parametrize(
    "mode", [{"jit_compile": False}, {"jit_compile": True}, {"run_eagerly": True}], ids=str
)
def test_keras_fit(backend, mode):
    model = keras_model()
    native = to_native(optimizer := adan(model.weights))
    model.compile(native, "mse", **mode)
    fit(model, native.schedule_callback, epochs=2)
    assert_same(backend, model.weights, own_loop(epochs=2))
    assert optimizer.iterations == int(native.iterations) == 12


@on("tensorflow")
def test_keras_callbacks_set_the_rate_and_constraints_hold(backend):
    import keras

    model = keras_model()
    model.compile(to_native(tlx_optim.LARS(1.0, backend="tensorflow")), "mse")
    fit(model, keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr * 2), epochs=2)
    wanted = own_loop(lambda weights: tlx_optim.LARS(), [2] * 6 + [4] * 6, epochs=2)
    assert_same(backend, model.weights, wanted)

    model = keras_model(kernel_constraint=keras.constraints.NonNeg())
    model.compile(to_native(tlx_optim.SGD(params=model)), "mse")
    fit(model)
    assert START[0].min() < 0 <= model.get_weights()[0].min()


@on("tensorflow")
def test_keras_loss_scale_optimizer(backend):
    import keras

    model = keras_model()
    native = to_native(adan(model.weights))
    model.compile(keras.optimizers.LossScaleOptimizer(native), "mse")
    fit(model, native.schedule_callback)
    assert_same(backend, model.weights, own_loop())


@on("tensorflow")
def test_keras_files_hold_the_state(backend, tmp_path):
    import keras

    model, fresh = keras_model(), keras_model()
    for each in (model, fresh):
        each.compile(to_native(adan(each.weights)), "mse")
    fit(model, model.optimizer.schedule_callback)
    model.save(tmp_path / "run.keras")
    model.save_weights(tmp_path / "run.weights.h5")
    fresh.load_weights(tmp_path / "run.weights.h5")
    for each in (fresh, keras.saving.load_model(tmp_path / "run.keras")):
        fit(each, each.optimizer.schedule_callback)
        assert_same(backend, each.weights, own_loop(epochs=2))
        assert each.optimizer.wrapped.iterations == 12


@on("tensorflow")
def test_keras_never_leaves_a_schedule_or_an_option_idle(backend):
    model = keras_model()
    native = to_native(adan(model.weights))
    model.compile(native, "mse")
    with pytest.raises(RuntimeError, match="schedule_callback"):
        fit(model)
    assert_same(backend, model.weights, START)
    with pytest.raises(RuntimeError, match="already follows"):
        native.learning_rate = 0.1
    model.compile(native, "mse", steps_per_execution=2)
    with pytest.raises(ValueError, match="steps_per_execution"):
        fit(model, native.schedule_callback)
    native.clipnorm = 1.0
    with pytest.raises(ValueError, match="clipnorm has no effect"):
        native.apply([backend.from_numpy(each) for each in START], model.weights)
