"""to_native under mindspore.train.Model, against our own loop and the native optimizers."""

from contextlib import nullcontext

import numpy as np
import pytest

import tlx_optim
from tests.helpers.support import values
from tests.helpers.trainer_kit import START, X, Y, adafactor, adan, assert_same, on, own_loop
from tlx_optim import to_native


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


def mindspore_train(net, native, *callbacks, **options):
    from mindspore import dataset, nn, train

    data = dataset.NumpySlicesDataset((X, Y), ["x", "y"], shuffle=False)
    train.Model(net, nn.MSELoss(), native, **options).train(1, data, list(callbacks))


@on("mindspore")
@pytest.mark.parametrize("compiled", [False, True])
def test_model(backend, compiled):
    net = mindspore_net(compiled)
    native = to_native(adan([net.w, net.b]))
    mindspore_train(net, native)
    assert_same(backend, [net.w, net.b], own_loop())
    assert float(native.get_lr()) == pytest.approx(0.1 * 0.8**6)
    assert int(native.global_step) == 6


@on("mindspore")
def test_callback_sets_the_rate(backend):
    from mindspore import train

    net = mindspore_net()
    halve = train.LearningRateScheduler(lambda lr, step: lr / 2)
    mindspore_train(net, to_native(adan([net.w, net.b], lr=0.125)), halve)
    assert_same(backend, [net.w, net.b], own_loop(rates=[0.125 / 2**i for i in range(6)]))


@on("mindspore")
def test_never_bakes_the_update_into_a_graph(backend, tmp_path, monkeypatch):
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


@on("mindspore")
def test_a_fixed_loss_scale_is_divided_out_once(backend):
    from mindspore import amp, nn

    def run(build):
        net, manager = mindspore_net(), amp.FixedLossScaleManager(128, drop_overflow_update=False)
        mindspore_train(net, build([net.w, net.b]), loss_scale_manager=manager)
        return [net.w, net.b]

    wanted = values(backend, run(lambda weights: nn.SGD(weights, 0.1, loss_scale=128.0)))
    assert_same(backend, run(lambda weights: to_native(tlx_optim.SGD(0.1, params=weights))), wanted)
    assert_same(backend, run(lambda weights: to_native(adan(weights))), own_loop())


@on("mindspore")
def test_loss_scale_on_the_optimizer_serves_a_loop_by_hand(backend):
    net = mindspore_net()
    native = to_native(tlx_optim.SGD(1.0, params=net))
    native.loss_scale = 128.0
    native(tuple(backend.from_numpy(128 * start) for start in START))
    assert_same(backend, [net.w, net.b], [0, 0])


@on("mindspore")
@pytest.mark.parametrize("build", [adan, adafactor])
def test_model_checkpoint_resumes_to_the_bit(backend, build, tmp_path):
    import mindspore
    from mindspore import train

    def new():
        net = mindspore_net()
        return net, to_native(build([net.w, net.b]))

    net, native = new()
    config = train.CheckpointConfig(save_checkpoint_steps=6)
    mindspore_train(net, native, train.ModelCheckpoint("run", str(tmp_path), config))
    mindspore_train(net, native)

    other, resumed = new()
    saved = mindspore.load_checkpoint(str(tmp_path / "run-1_6.ckpt"))
    for each in (other, resumed):
        assert mindspore.load_param_into_net(each, saved)[0] == []
    mindspore_train(other, resumed)
    np.testing.assert_equal(values(backend, [other.w, other.b]), values(backend, [net.w, net.b]))
    np.testing.assert_equal(resumed.wrapped.state_dict(), native.wrapped.state_dict())


@on("mindspore")
def test_what_would_have_no_effect_is_named(backend):
    import mindspore

    net = mindspore_net()
    net.b.requires_grad = False
    native = to_native(adan([net.w, net.b]))
    grads = (backend.from_numpy(START[0]),)
    with pytest.raises(ValueError, match="weight_decay has no effect here"):
        native.weight_decay = 0.5
    native.global_step.set_data(mindspore.Tensor([7], mindspore.int32))
    with pytest.raises(ValueError, match="global_step was set to 7 without the slots"):
        native(grads)
    net.b.requires_grad = True
    with pytest.raises(ValueError, match="b was added or unfrozen after to_native"):
        native(grads)
    assert native.wrapped.iterations == 0


@on("mindspore")
@pytest.mark.parametrize(
    ("sens", "told", "factor"), [(0.25, None, 0.25), (4, 1, 4), (4, 4, 1), (4, None, 0)]
)
def test_the_sens_of_a_cell_that_is_built_by_hand(backend, sens, told, factor):
    from mindspore import nn

    net = mindspore_net()
    native = to_native(tlx_optim.SGD(0.01, params=net))
    if told:
        native.loss_scale = told
    cell = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), native, sens)
    for batch in zip(X, Y):
        with nullcontext() if factor else pytest.raises(ValueError, match="may be a loss scale"):
            cell(*map(backend.from_numpy, batch))
    assert_same(backend, [net.w, net.b], own_loop(lambda _: tlx_optim.SGD(0.01 * factor)))


@on("mindspore")
@pytest.mark.parametrize("plateau", [False, True])
def test_a_checkpoint_holds_a_schedule_that_is_stepped_by_hand(backend, plateau, tmp_path):
    import mindspore

    def new():
        lr = tlx_optim.lr
        schedule = lr.ReduceOnPlateau(0.1, patience=2) if plateau else lr.ExponentialDecay(0.1, 0.5)
        ours = tlx_optim.Adam(schedule, params=mindspore_net())
        return to_native(ours, step_schedules=False), schedule

    (native, schedule), (resumed, other) = new(), new()
    for _ in range(5):
        native(tuple(map(backend.from_numpy, START)))
        schedule.step(*[1.0] * plateau)
    mindspore.save_checkpoint(native, str(tmp_path / "run.ckpt"))
    mindspore.load_param_into_net(resumed, mindspore.load_checkpoint(str(tmp_path / "run.ckpt")))
    assert resumed.wrapped.current_lr == pytest.approx(0.01 if plateau else 0.1 / 32)
    assert other.state_dict() == schedule.state_dict()


@on("mindspore")
def test_from_native_follows_a_hyperparameter(backend):
    from mindspore import Tensor, nn

    theirs = nn.Adam((net := mindspore_net()).trainable_params())
    ours = tlx_optim.from_native(theirs, net)
    theirs.beta1 = Tensor(np.float32(0.5))
    assert ours.param_groups[0]["beta_1"] == 0.5
