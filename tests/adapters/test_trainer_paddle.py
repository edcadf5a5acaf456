"""to_native under paddle.Model, against our own loop and the native optimizers."""

import numpy as np
import pytest

import tlx_optim
from tests.helpers.trainer_kit import START, X, Y, adafactor, adan, assert_same, on, own_loop
from tlx_optim import to_native


def paddle_model(lr=None, build=None):
    import paddle

    net = paddle.nn.Linear(3, 2)
    for each, start in zip(net.parameters(), START):
        each.set_value(start)
    model, native = (
        paddle.Model(net),
        to_native(build(net.parameters()) if build else adan(net.parameters(), lr)),
    )
    model.prepare(native, paddle.nn.MSELoss())
    return model, native


def paddle_fit(model):
    import paddle

    data = paddle.io.TensorDataset([paddle.to_tensor(a.reshape(24, -1)) for a in (X, Y)])
    model.fit(data, batch_size=4, shuffle=False, verbose=0)


@on("paddle")
@pytest.mark.parametrize("paddle_schedule", [False, True])
def test_model_with_a_resume(backend, paddle_schedule, tmp_path):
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
def test_a_resume_with_factors_and_averages(backend, tmp_path):
    paddle_fit(model := paddle_model(build=adafactor)[0])
    model.save(str(tmp_path / "run"))
    (model := paddle_model(build=adafactor)[0]).load(str(tmp_path / "run"))
    paddle_fit(model)
    assert_same(backend, model.parameters(), own_loop(adafactor, epochs=2))


@on("paddle")
def test_loop_with_set_lr_and_an_overflow(backend, tmp_path):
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


def one_weight(**attributes):
    """A weight of 1, with a gradient of 2."""
    import paddle

    attr = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(1.0), **attributes)
    weight = paddle.create_parameter([1], "float32", attr=attr)
    (2 * weight).sum().backward()
    return weight


@on("paddle")
def test_a_weights_own_rate_is_read_on_every_step(backend):
    import paddle

    def run(build):
        weights = [one_weight(learning_rate=0), one_weight(learning_rate=0.5), one_weight()]
        native, seen = build(weights), []
        for rate in (0.0, 0.0, 2.0, 1.0):
            weights[0].optimize_attr["learning_rate"] = rate
            native.step()
            seen.append([each.item() for each in weights])
        return seen

    got = run(lambda weights: to_native(tlx_optim.Adam(0.1, params=weights)))
    assert got[1][0] == 1
    np.testing.assert_allclose(got, run(lambda x: paddle.optimizer.Adam(0.1, parameters=x)), 1e-5)


def weight_settings():
    import paddle

    return {
        "learning_rate": 0.0,
        "regularizer": paddle.regularizer.L2Decay(0.5),
        "need_clip": False,
    }


@on("paddle")
@pytest.mark.parametrize("name", ["learning_rate", "regularizer", "need_clip"])
def test_our_own_loop_applies_or_refuses_a_weights_setting(backend, name):
    weights = [one_weight(**{name: weight_settings()[name]}), one_weight()]
    optimizer = tlx_optim.SGD(0.5, grad_clip=tlx_optim.ClipGradByValue(-9, 9))
    pairs = [(each.grad, each) for each in weights]
    if name == "learning_rate":
        optimizer.apply_gradients(pairs)
        assert [each.item() for each in weights] == [1, 0]
    else:
        with pytest.raises(ValueError, match=f"weight 0 has (a )?{name}"):
            optimizer.apply_gradients(pairs)
        assert [each.item() for each in weights] == [1, 1]


@on("paddle")
@pytest.mark.parametrize("name", ["regularizer", "need_clip"])
def test_a_setting_that_comes_later_is_refused_by_name(backend, name):
    weight = one_weight()
    native = to_native(
        tlx_optim.SGD(0.25, grad_clip=tlx_optim.ClipByGlobalNorm(9), params=[weight])
    )
    native.step()
    setattr(weight, name, weight_settings()[name])
    with pytest.raises(ValueError, match=name):
        native.step()
    assert weight.item() == 0.5


@on("paddle")
def test_a_regularizer_that_its_group_applies_is_accepted(backend):
    weight = one_weight(regularizer=weight_settings()["regularizer"], need_clip=False)
    to_native(tlx_optim.SGD(0.25, weight_decay=0.5, params=[weight])).step()
    assert weight.item() == 1 - 0.25 * (2 + 0.5)


@on("paddle")
def test_the_base_classs_other_ways_in(backend):
    import paddle

    weight = one_weight()
    native = to_native(tlx_optim.SGD(0.125, params=[weight]))
    native.apply_gradients([(weight, weight.grad)])
    assert weight.item() == 0.75
    native.set_lr_scheduler(scheduler := paddle.optimizer.lr.ExponentialDecay(0.5, 0.5))
    scheduler.step()
    weight.main_grad = paddle.ones([1])
    native.minimize(None)
    assert weight.item() == 0.5
    for name in ("_grad_clip", "regularization", "_momentum"):
        with pytest.raises(ValueError, match=f"{name} has no effect here"):
            setattr(native, name, 0.5)
    with pytest.raises(ValueError, match="add_param_group"):
        native._add_param_group({"params": [one_weight()]})


@on("paddle")
def test_reduce_lr_on_plateau_and_save(backend, tmp_path):
    import paddle

    model, native = paddle_model(lr=0.1)
    plateau = paddle.callbacks.ReduceLROnPlateau(patience=1, min_delta=9, verbose=0)
    plateau.set_model(model)
    for _ in range(2):
        plateau.on_eval_end({"loss": 1.0})
    tlx_optim.save(tmp_path / "run", native, model.network)
    other, resumed = paddle_model(lr=1.0)
    tlx_optim.load(tmp_path / "run", resumed, other.network)
    assert resumed.get_lr() == pytest.approx(0.01)


@on("paddle")
def test_a_weights_rate_that_its_group_stands_for_counts_once(backend):
    import paddle

    weights = [one_weight(learning_rate=0.25) for _ in range(3)]
    theirs = paddle.optimizer.SGD(1.0, weights[:1])
    to_native(tlx_optim.from_native(theirs, weights[:1])).step()
    to_native(tlx_optim.SGD(1.0, params=[{"params": weights[1:2], "lr_scale": 0.25}])).step()
    to_native(tlx_optim.SGD(1.0, params=[{"params": weights[2:], "lr_scale": 0.5}])).step()
    assert [each.item() for each in weights] == [0.5, 0.5, 0.75]


@on("paddle")
def test_from_native_follows_or_refuses_an_edit_inside_a_setting(backend):
    import paddle

    weight, clip = one_weight(), paddle.nn.ClipGradByValue(9.0)
    theirs = paddle.optimizer.SGD(1.0, [weight], paddle.regularizer.L2Decay(0.5), clip)
    ours = tlx_optim.from_native(theirs, [weight])
    theirs.regularization._coeff = 0.25
    assert ours.param_groups[0]["weight_decay"] == 0.25
    clip.max = 0.5
    with pytest.raises(RuntimeError, match="its clip"):
        ours.apply_gradients([(weight.grad, weight)])
