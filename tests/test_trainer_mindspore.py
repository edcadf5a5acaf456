"""to_native under mindspore.train.Model, against our own loop and the native optimizers."""

import pytest

from tests.trainer_kit import START, X, Y, adan, assert_same, on, own_loop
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
