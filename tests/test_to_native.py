"""to_native in the frameworks' real trainers, against our own loop."""

import copy

import numpy as np
import pytest

import tlx_optim
from tests.support import BACKENDS, values, weight
from tlx_optim import Adan, ClipByGlobalNorm, to_native
from tlx_optim.lr import ExponentialDecay

_random = np.random.default_rng(0)
X, Y = (_random.normal(size=(6, 4, width)).astype("float32") for width in (3, 2))
START = [_random.normal(size=shape).astype("float32") for shape in [(3, 2), (2,)]]


def on(name):
    return pytest.mark.parametrize("backend", [name] if name in BACKENDS else [], indirect=True)


@pytest.fixture
def backend(request):
    return tlx_optim.get_backend(request.param)


def adan(weights, lr=None, **options):
    """Groups, a schedule, decay and a clip."""
    groups = [{"params": weights[:1]}, {"params": weights[1:], "weight_decay": 0, "lr_scale": 0.5}]
    lr = ExponentialDecay(0.1, 0.8) if lr is None else lr
    clip = ClipByGlobalNorm(1.0)
    return Adan(lr, weight_decay=0.1, grad_clip=clip, params=groups, **options)


def own_loop(build=adan, rates=None, epochs=1):
    """The weights after our own loop over the batches, in NumPy, for the mean squared error."""
    weights = [start.astype(float) for start in START]
    optimizer = build(weights)
    for step, (x, y) in enumerate(list(zip(X, Y)) * epochs):
        if rates is not None:
            optimizer.lr = rates[step]
        slope = 2 * (x @ weights[0] + weights[1] - y) / y.size
        optimizer.apply_gradients(zip([x.T @ slope, slope.sum(0)], weights))
        if callable(optimizer.lr):
            optimizer.lr.step()
    return weights


def assert_same(backend, weights, wanted):
    for got, each in zip(values(backend, map(backend.unwrap, weights)), wanted):
        np.testing.assert_allclose(got, each, atol=3e-6, rtol=0)


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a tlx_optim optimizer"):
        to_native("adam")
    with pytest.raises(ValueError, match="params="):
        to_native(Adan())
    with pytest.raises(ValueError, match="no trainer for numpy"):
        to_native(Adan(params=[np.zeros(1)]))
    with pytest.raises(ValueError, match="loss_scale"):
        to_native(Adan(loss_scale="dynamic"))


# torch


def new_weights(backend):
    return [weight(backend, start) for start in START]


def torch_loss(weights, step):
    import torch

    return ((torch.tensor(X[step]) @ weights[0] + weights[1] - torch.tensor(Y[step])) ** 2).mean()


def torch_loop(native, weights, steps=range(6), after=lambda: None):
    for step in steps:
        native.zero_grad()
        torch_loss(weights, step).backward()
        native.step()
        after()


@on("torch")
def test_torch_loop_with_a_closure(backend):
    import torch

    weights = new_weights(backend)
    native = to_native(optimizer := adan(weights))
    assert isinstance(native, torch.optim.Optimizer)
    for step in range(6):

        def closure(step=step):
            native.zero_grad()
            (loss := torch_loss(weights, step)).backward()
            return loss

        with torch.no_grad():
            assert native.step(closure) > 0
    assert_same(backend, weights, own_loop())
    assert [group["lr"] for group in native.param_groups] == [optimizer.lr(), optimizer.lr() / 2]
    assert native.state[weights[0]]["step"] == 6


@on("torch")
def test_a_compiled_torch_step_keeps_the_schedule_live(backend):
    import torch

    weights = new_weights(backend)
    native = to_native(adan(weights))
    native.step = torch.compile(native.step, backend="eager")
    torch_loop(native, weights)
    assert_same(backend, weights, own_loop())


@on("torch")
def test_grad_scaler_unscales_and_skips(backend):
    import torch

    weights = new_weights(backend)
    native, scaler = to_native(adan(weights)), torch.amp.GradScaler("cpu")
    for step, factor in [(0, 1), (1, np.inf), *((step, 1) for step in range(1, 6))]:
        native.zero_grad()
        scaler.scale(torch_loss(weights, step) * factor).backward()
        scaler.step(native)
        scaler.update()
    assert scaler.get_scale() == 2**15
    assert_same(backend, weights, own_loop())


@on("torch")
@pytest.mark.parametrize(("name", "arguments"), [("SGD", {"momentum": 0.5}), ("AdamW", {})])
@pytest.mark.parametrize("scheduler", ["OneCycleLR", "CyclicLR", "StepLR", "ReduceLROnPlateau"])
def test_torch_schedulers_act_as_on_torch_optimizers(backend, name, arguments, scheduler):
    import torch

    schedule = {
        "OneCycleLR": {"max_lr": [0.1, 0.3], "total_steps": 7},
        "CyclicLR": {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 2},
        "StepLR": {"step_size": 2, "gamma": 0.5},
        "ReduceLROnPlateau": {"patience": 1, "min_lr": [0.05, 0]},
    }[scheduler]

    def run(build):
        weights = new_weights(backend)
        groups = [{"params": weights[:1]}, {"params": weights[1:]}]
        native = build(groups, lr=0.1, weight_decay=0.1, **arguments)
        stepper = getattr(torch.optim.lr_scheduler, scheduler)(native, **schedule)
        metric = [1.0] if scheduler == "ReduceLROnPlateau" else []
        torch_loop(native, weights, after=lambda: stepper.step(*metric))
        return weights

    got = run(lambda groups, **rest: to_native(getattr(tlx_optim, name)(params=groups, **rest)))
    assert_same(backend, got, values(backend, run(getattr(torch.optim, name))))


@on("torch")
def test_torch_state_dict_and_deepcopy_resume_to_the_bit(backend, tmp_path):
    import torch

    def build():
        weights = new_weights(backend)
        native = to_native(adan(weights, lr=0.1))
        return weights, native, torch.optim.lr_scheduler.OneCycleLR(native, 0.1, total_steps=7)

    weights, native, scheduler = build()
    torch_loop(native, weights, range(3), scheduler.step)
    torch.save([weights, native.state_dict(), scheduler.state_dict()], tmp_path / "run.pt")
    copied = copy.deepcopy((weights, native, scheduler))
    torch_loop(native, weights, range(3, 6), scheduler.step)

    loaded, saved = build(), torch.load(tmp_path / "run.pt", weights_only=True)
    for each, value in zip(loaded[0], values(backend, saved[0])):
        backend.write(each, value)
    loaded[1].load_state_dict(saved[1])
    loaded[2].load_state_dict(saved[2])
    for others, other, stepper in (loaded, copied):
        torch_loop(other, others, range(3, 6), stepper.step)
        np.testing.assert_equal(values(backend, others), values(backend, weights))
    with pytest.raises(ValueError, match="from_native"):
        native.load_state_dict(torch.optim.Adam(weights).state_dict())


@on("torch")
def test_torch_groups_change_from_either_side(backend):
    weights = [weight(backend, [0]) for _ in range(3)]
    native = to_native(optimizer := tlx_optim.SGD(1.0, params=weights[:1]))
    native.add_param_group({"params": weights[1], "lr": 3.0})
    optimizer.add_param_group({"params": weights[2:], "lr_scale": 5})
    optimizer.lr = 2.0
    sum(weights).backward()
    native.step()
    native.param_groups[0]["lr"] = 0.5
    native.step()
    assert [each.item() for each in weights] == [-2.5, -6, -20]
    assert optimizer.current_lr == 0.5
    native.param_groups[1]["lr"] = -1
    with pytest.raises(ValueError, match="lr must be at least 0"):
        native.step()
    assert optimizer.iterations == 2


@on("torch")
def test_a_schedule_is_never_stepped_twice(backend):
    import torch

    weights = new_weights(backend)
    native = to_native(optimizer := adan(weights))
    with pytest.raises(RuntimeError, match="step_schedules=False"):
        torch_loop(native, weights, after=optimizer.lr.step)
    with pytest.raises(RuntimeError, match="already follows ExponentialDecay"):
        torch_loop(native, weights, after=torch.optim.lr_scheduler.ExponentialLR(native, 0.5).step)

    weights = new_weights(backend)
    optimizer = adan(weights)
    torch_loop(to_native(optimizer, step_schedules=False), weights, after=optimizer.lr.step)
    assert_same(backend, weights, own_loop())


@on("torch")
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_transformers_trainer_with_a_resume(backend, tmp_path):
    import torch
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.b = new_weights(backend)

        def forward(self, x, labels):
            return {"loss": ((x @ self.w + self.b - labels) ** 2).mean()}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    rows = [{"x": x, "labels": y} for x, y in zip(X.reshape(-1, 3), Y.reshape(-1, 2))]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        max_steps=6,
        save_steps=3,
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    wanted = own_loop(rates=[0.1 * (1 - step / 6) for step in range(6)])
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        model = Model()
        native = to_native(adan([model.w, model.b], lr=0.1))
        trainer = InOrder(model, arguments, train_dataset=rows, optimizers=(native, None))
        trainer.train(resume_from_checkpoint=checkpoint)
        assert_same(backend, [model.w, model.b], wanted)


# Keras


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


# Paddle


def paddle_model(lr=None):
    import paddle

    net = paddle.nn.Linear(3, 2)
    for each, start in zip(net.parameters(), START):
        each.set_value(start)
    model, native = paddle.Model(net), to_native(adan(net.parameters(), lr))
    model.prepare(native, paddle.nn.MSELoss())
    return model, native


def paddle_fit(model):
    import paddle

    data = paddle.io.TensorDataset([paddle.to_tensor(a.reshape(24, -1)) for a in (X, Y)])
    model.fit(data, batch_size=4, shuffle=False, verbose=0)


@on("paddle")
@pytest.mark.parametrize("paddle_schedule", [False, True])
def test_paddle_model_with_a_resume(backend, paddle_schedule, tmp_path):
    import paddle

    def build():
        lr = paddle.optimizer.lr.ExponentialDecay(0.1, 0.8) if paddle_schedule else None
        return paddle_model(lr)[0]

    paddle_fit(model := build())
    assert_same(backend, model.parameters(), own_loop())
    model.save(str(tmp_path / "run"))
    (model := build()).load(str(tmp_path / "run"))
    paddle_fit(model)
    assert_same(backend, model.parameters(), own_loop(epochs=2))


@on("paddle")
def test_paddle_loop_with_set_lr_and_an_overflow(backend, tmp_path):
    import paddle

    model, native = paddle_model(lr=1.0)
    rates = [0.1 / (1 + step) for step in range(6)]
    for x, y, rate in zip(X, Y, rates):
        native.set_lr(rate)
        assert native.get_lr() == rate
        ((model.network(paddle.to_tensor(x)) - paddle.to_tensor(y)) ** 2).mean().backward()
        # Paddle's GradScaler turns itself off on a CPU. This is how it reports an overflow.
        for overflow in (True, False):
            native._set_auxiliary_var("found_inf", paddle.to_tensor([overflow]))
            native.step()
        native.clear_grad()
        paddle.save(native.state_dict(), str(tmp_path / "state"))
        native.set_state_dict(paddle.load(str(tmp_path / "state")))
    assert_same(backend, model.parameters(), own_loop(rates=rates))
    with pytest.raises(ValueError, match="from_native"):
        native.set_state_dict({})


# MindSpore


def mindspore_net(compiled=False):
    from mindspore import Parameter, Tensor, jit, nn

    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.w, self.b = (Parameter(Tensor(start.copy())) for start in START)

        def construct(self, x):
            return x @ self.w + self.b

    if compiled:
        Net.construct = jit(Net.construct)
    return Net()


def mindspore_train(net, native, *callbacks):
    from mindspore import dataset, nn, train

    data = dataset.NumpySlicesDataset((X, Y), ["x", "y"], shuffle=False)
    train.Model(net, nn.MSELoss(), native).train(1, data, list(callbacks))


@on("mindspore")
@pytest.mark.parametrize("compiled", [False, True])
def test_mindspore_model(backend, compiled):
    net = mindspore_net(compiled)
    native = to_native(adan([net.w, net.b]))
    mindspore_train(net, native)
    assert_same(backend, [net.w, net.b], own_loop())
    assert float(native.get_lr()) == pytest.approx(0.1 * 0.8**6)
    assert int(native.global_step) == 6


@on("mindspore")
def test_mindspore_callback_sets_the_rate(backend):
    from mindspore import train

    net = mindspore_net()
    halve = train.LearningRateScheduler(lambda lr, step: lr / 2)
    mindspore_train(net, to_native(adan([net.w, net.b], lr=0.125)), halve)
    assert_same(backend, [net.w, net.b], own_loop(rates=[0.125 / 2**i for i in range(6)]))


@on("mindspore")
def test_mindspore_never_bakes_the_update_into_a_graph(backend, tmp_path, monkeypatch):
    import mindspore

    monkeypatch.chdir(tmp_path)  # A failed compilation leaves a dump.
    net = mindspore_net()
    native = to_native(optimizer := adan([net.w, net.b]))

    @mindspore.jit
    def step(grads):
        return native(grads)

    with pytest.raises(RuntimeError, match="to_native_step inside a compiled step"):
        step(tuple(map(backend.from_numpy, START)))
    assert_same(backend, [net.w, net.b], START)
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    try:
        with pytest.raises(RuntimeError, match="PYNATIVE_MODE"):
            to_native(optimizer)
    finally:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
