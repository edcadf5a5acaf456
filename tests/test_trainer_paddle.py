"""to_native under paddle.Model, against our own loop and the native optimizers."""

import pytest

from tests.trainer_kit import START, X, Y, adan, assert_same, on, own_loop
from tlx_optim import to_native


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
