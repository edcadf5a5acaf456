"""from_native against the native optimizer that goes on running."""

import copy
import re
import weakref

import numpy as np
import pytest

import tlx_optim
from tests.helpers import native_runs as runs
from tests.helpers.native_runs import DECAY, LR, STEPS, TAKEOVER, Loop
from tests.helpers.support import BACKENDS, tensor, weight
from tlx_optim import from_native

CASES = runs.cases(*runs.NATIVE)
CONVENTIONS = list(dict.fromkeys(convention for convention, _ in CASES))


def on(convention):
    """A `loop` of one framework."""
    assert convention in runs.NATIVE, "any other name would skip the test"
    return pytest.mark.parametrize(
        "loop", [c for c in CONVENTIONS if c == convention], indirect=True
    )


@pytest.fixture
def loop(request):
    return Loop(request.param)


def finish(optimizer, backend, weights):
    drop = runs.dropping(lambda lr: setattr(optimizer, "lr", lr))
    return runs.run_ours(optimizer, backend, weights, TAKEOVER, TAKEOVER + STEPS, drop)


def take_over(loop, after=lambda step: None, before_ours=lambda: None):
    """Take over at step 5, and check that ours makes the native optimizer's next 15 steps."""
    start = loop.run_native(0, 5, after)
    ours = from_native(loop.native.optimizer, loop.model, kernel=runs.quick_kernel(loop.backend))
    with runs.count_put_back(loop.native.optimizer):
        wanted = loop.run_native(5, 20, after)
    loop.rewind(start)
    before_ours()
    runs.assert_follows(
        runs.run_ours(ours, loop.backend, loop.weights, 5, 20, after), wanted, start
    )
    return ours


@pytest.mark.parametrize(("convention", "case"), CASES)
def test_goes_on_as_the_native_optimizer_does(convention, case):
    run = runs.reference(convention, case)
    run.loop.rewind(run.at_takeover)
    got = finish(run.taken, run.loop.backend, run.loop.weights)
    runs.assert_follows(got, run.at_end, run.at_takeover)
    assert run.taken.convention == convention


@pytest.mark.exhaustive(when=lambda name, case, **_: name != "numpy" and case != "Adam")
@pytest.mark.parametrize(
    ("convention", "case", "name"),
    [(c, case, name) for c, case in CASES for name in BACKENDS if name != runs.backend_name(c)],
)
def test_goes_on_on_another_backend(convention, case, name):
    run, backend = runs.reference(convention, case), tlx_optim.get_backend(name)
    model = {name: weight(backend, start) for name, start in zip(runs.NAMES, run.at_takeover)}
    optimizer = type(run.taken)(params=model, kernel=runs.quick_kernel(backend, case))
    optimizer.load_state_dict(run.state)
    got = finish(optimizer, backend, list(model.values()))
    runs.assert_follows(got, run.at_end, run.at_takeover)


@pytest.mark.parametrize(
    ("convention", "case"),
    [c for c in CASES if c[1] in ("Adam", "Adamax", "Nadam", "Lamb", "RAdam")],
)
def test_counts_are_carried_over(convention, case):
    state = runs.reference(convention, case).state
    assert [each["count"] for each in state["weights"]] == [TAKEOVER] * 3
    assert state["iterations"] == TAKEOVER


@pytest.mark.parametrize("loop", CONVENTIONS, indirect=True)
@pytest.mark.parametrize("case", ["Adam", "Adagrad"])
def test_before_the_first_step(loop, case, request):
    convention = request.node.callspec.params["loop"]
    kind, arguments = runs.NATIVE[convention][case]
    loop.native.build(kind, **arguments)
    ours = from_native(loop.native.optimizer, loop.model, kernel=runs.quick_kernel(loop.backend))
    assert (ours.iterations, ours.lr) == (0, LR)
    got = runs.run_ours(ours, loop.backend, loop.weights, 0, TAKEOVER)
    runs.assert_follows(got, runs.reference(convention, case).at_takeover)


@pytest.mark.parametrize("loop", CONVENTIONS, indirect=True)
def test_bad_arguments(loop):
    loop.native.build("Adam")
    loop.run_native(0, 1)
    native = loop.native.optimizer
    with pytest.raises(ValueError, match="weight 2 of the optimizer.*not in the model"):
        from_native(native, loop.weights[:2])
    with pytest.raises(TypeError, match="got dict first"):
        from_native(loop.model, native)
    with pytest.raises(TypeError, match="has no 'convention'"):
        from_native(native, loop.model, convention="torch")
    native.__class__ = type("Adam", (type(native),), {"__module__": __name__})
    with pytest.raises(TypeError, match="does not know the arithmetic of tests"):
        from_native(native, loop.model)


_REFUSED = [
    ("torch", "SGD", {"differentiable": True}, "differentiable"),
    ("torch", "Rprop", {}, "Rprop"),
    ("keras", "Adam", {"use_ema": True}, "use_ema"),
    ("keras", "Adam", {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps"),
    ("keras", "SGD", {"loss_scale_factor": 8.0}, "loss_scale_factor"),
    ("paddle", "Adam", {"lazy_mode": True}, "lazy_mode"),
    ("paddle", "Momentum", {"rescale_grad": 0.5}, "rescale_grad"),
    ("paddle", "NAdam", {"momentum_decay": 0.1}, "momentum_decay"),
    ("paddle", "Rprop", {}, "Rprop"),
    ("mindspore", "Adam", {"use_nesterov": True}, "use_nesterov"),
    ("mindspore", "Adam", {"use_lazy": True}, "use_lazy"),
    ("mindspore", "SGD", {"loss_scale": 8.0}, "loss_scale"),
    ("mindspore", "Adagrad", {"update_slots": False}, "update_slots"),
    ("mindspore", "ASGD", {}, "ASGD"),
]


@pytest.mark.parametrize(
    ("loop", "kind", "arguments", "named"),
    [each for each in _REFUSED if each[0] in CONVENTIONS],
    indirect=["loop"],
)
def test_what_cannot_be_carried_over_is_named(loop, kind, arguments, named):
    loop.native.build(kind, **arguments)
    with pytest.raises(ValueError if arguments else TypeError, match=named):
        from_native(loop.native.optimizer, loop.model)


def refuses(loop, named):
    with pytest.raises(ValueError, match=f"cannot carry over.*{re.escape(named)}"):
        from_native(loop.native.optimizer, loop.model)


@on("torch")
def test_torch_groups_late_weights_and_decoupled_adam(loop):
    loop.native.build("Adam", decoupled_weight_decay=True, foreach=True)
    loop.native.optimizer.param_groups[1].update(lr=0.003, betas=(0.5, 0.9), amsgrad=True)
    loop.native.step([None, tensor(loop.backend, runs.GRADS[-1, 1]), None])
    ours = take_over(loop)
    assert type(ours) is tlx_optim.AdamW
    assert [(each["name"], each["count"]) for each in ours.state_dict()["weights"]] == [
        ("plain", 20),
        ("decayed", 21),
        ("tiny", 20),
    ]


@on("torch")
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("Adam", {"maximize": True}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("NAdam", {"momentum_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
def test_torch_options(loop, kind, arguments):
    loop.native.build(kind, **arguments)
    take_over(loop)


@on("torch")
def test_a_torch_scheduler_goes_on_driving(loop):
    from torch.optim import lr_scheduler

    loop.native.build("SGD", momentum=0.9)
    native = loop.native.optimizer
    native.param_groups[1]["lr"] = 0.03
    scheduler = lr_scheduler.LambdaLR(native, lambda step: 0.9**step)

    def back_to_step_5():
        scheduler.last_epoch = 4
        scheduler.step()

    ours = take_over(loop, lambda step: scheduler.step(), back_to_step_5)
    native.param_groups[2]["lr"] = 1.0
    with pytest.raises(RuntimeError, match=r"groups \[0, 2\] shared one learning rate"):
        runs.run_ours(ours, loop.backend, loop.weights, 0, 1)
    lr_scheduler.OneCycleLR(native, 0.1, total_steps=10)
    refuses(loop, "cycle_momentum")


@pytest.mark.parametrize("loop", CONVENTIONS, indirect=True)
def test_a_rate_that_is_set_on_the_native_optimizer_later_counts(loop):
    """As by ReduceLROnPlateau or a callback, which leave no mark on it beforehand."""
    other = Loop(loop.backend.name.replace("tensorflow", "keras"))
    for each in (loop, other):
        each.native.build("Adam")
        start = each.run_native(0, 5)
    ours = from_native(loop.native.optimizer, loop.model, kernel=runs.quick_kernel(loop.backend))

    def halving(native):
        return lambda step: native.set_lr(LR / 2 ** (step // 4))

    got = runs.run_ours(ours, loop.backend, loop.weights, 5, 20, halving(loop.native))
    runs.assert_follows(got, other.run_native(5, 20, halving(other.native)), start)


@on("torch")
def test_later_edits_of_a_torch_optimizer_count_or_are_refused(loop):
    loop.native.build("Adam")
    native = loop.native.optimizer
    ours = from_native(native, loop.model)
    native.param_groups[1].update(betas=(0.5, 0.6), weight_decay=0.3)
    assert [(x["beta_1"], x["weight_decay"]) for x in ours.param_groups][:2] == [
        (0.9, 0),
        (0.5, 0.3),
    ]
    native.add_param_group({"params": [weight(loop.backend, [1])]})
    with pytest.raises(RuntimeError, match="has since changed its weights"):
        runs.run_ours(ours, loop.backend, loop.weights, 0, 1)
    native.param_groups.pop()
    loop.run_native(0, 1)
    loop.native.set_lr(9.0)
    with pytest.warns(UserWarning, match="has since taken a step of its own"):
        assert ours.current_lr == LR, "one that steps by itself is another run"


@pytest.mark.parametrize("loop", ["torch", "paddle"], indirect=True)
def test_a_later_load_into_the_native_optimizer_is_refused(loop):
    loop.native.build("Adam")
    loop.run_native(0, 1)
    native = loop.native.optimizer
    ours = from_native(native, loop.model)
    for _ in range(2):  # The second state may get the memory, and so the id, of the first.
        (getattr(native, "set_state_dict", None) or native.load_state_dict)(native.state_dict())
    with pytest.raises(RuntimeError, match="call from_native again"):
        runs.run_ours(ours, loop.backend, loop.weights, 1, 2)


@on("keras")
def test_a_resume_into_a_keras_optimizer_that_was_taken_over_is_refused(loop):
    loop.native.build("Adam")
    loop.run_native(0, 1)
    saved, store = loop.native.optimizer, {}
    saved.save_own_variables(store)
    (native := type(saved).from_config(saved.get_config())).build(loop.weights)
    ours = from_native(native, loop.model)
    native.load_own_variables(store)
    with pytest.raises(RuntimeError, match="call from_native again"):
        runs.run_ours(ours, loop.backend, loop.weights, 1, 2)


@on("keras")
def test_a_load_of_a_later_state_into_a_keras_optimizer_is_refused(loop):
    loop.native.build("Adam")
    native, earlier, later = loop.native.optimizer, {}, {}
    for step, store in enumerate([earlier, later]):
        loop.run_native(step, step + 1)
        native.save_own_variables(store)
    native.load_own_variables(earlier)
    ours = from_native(native, loop.model)
    native.load_own_variables(later)
    before = loop.values()
    with pytest.raises(RuntimeError, match="call from_native again"):
        runs.run_ours(ours, loop.backend, loop.weights, 2, 3)
    assert (loop.values() == before).all()


@on("mindspore")
def test_a_mindspore_count_that_rises_after_the_takeover_is_refused(loop):
    loop.native.build("Adam")
    loop.run_native(0, 1)
    ours = from_native(loop.native.optimizer, loop.model)
    loop.run_native(1, 2)
    with pytest.raises(RuntimeError, match="call from_native again"):
        runs.run_ours(ours, loop.backend, loop.weights, 2, 3)


@on("torch")
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_tensor_as_lr_stays_live(loop, is_kept):
    import torch

    w, lr = weight(loop.backend, [0]), torch.tensor(1.0)
    native = torch.optim.SGD([w], lr=lr)
    ours, dropped = from_native(native, [w]), weakref.ref(native)
    if not is_kept:
        del native
    assert (dropped() is None) != is_kept
    ours.step(w.sum())
    lr.fill_(0.1)
    ours.step(w.sum())
    assert w.item() == pytest.approx(-1.1)
    assert ours.get_config()["lr"] == pytest.approx(0.1)


@on("torch")
def test_a_run_under_a_torch_scheduler_goes_on_with_a_schedule_of_ours(loop, tmp_path):
    import torch

    def started():
        native = torch.optim.SGD([w := weight(loop.backend, [0])], lr=1.0)
        return w, native, torch.optim.lr_scheduler.CosineAnnealingLR(native, 10)

    w, native, scheduler = started()
    ours = from_native(native, [w])
    for _ in range(4):
        ours.step(w.sum())
        scheduler.step()
    tlx_optim.save(tmp_path / "run", ours, [w])
    resumed = tlx_optim.SGD(params=[array := np.zeros(1, "float32")])
    tlx_optim.load(tmp_path / "run", resumed, [array])
    assert resumed.lr == scheduler.get_last_lr()[0]
    resumed.lr = tlx_optim.lr.CosineAnnealingDecay(1.0, 10, last_epoch=resumed.iterations - 1)
    for _ in range(4):
        resumed.apply_gradients([(np.ones(1, "float32"), array)])
        resumed.lr.step()

    w, native, scheduler = started()
    for _ in range(8):
        w.grad = torch.ones(1)
        native.step()
        scheduler.step()
    assert array[0] == pytest.approx(w.item())


@on("paddle")
def test_a_paddle_weights_own_rate_stays_live(loop):
    loop.native.build("SGD")
    ours = from_native(loop.native.optimizer, loop.model)
    loop.weights[1].optimize_attr["learning_rate"] = 0.0
    before, after = loop.values(), runs.run_ours(ours, loop.backend, loop.weights, 0, 1)
    assert [(old == new).all() for old, new in zip(before, after)][:2] == [False, True]


@on("torch")
def test_torch_hooks_are_not_dropped(loop):
    loop.native.build("SGD")
    loop.native.optimizer.register_step_post_hook(lambda *_: None)
    refuses(loop, "step hook")


@on("keras")
@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_keras_clips_and_schedules(loop, clip):
    import keras

    schedule = keras.optimizers.schedules.CosineDecay(0.0, 20, warmup_target=0.1, warmup_steps=8)
    loop.native.build("SGD", learning_rate=schedule, momentum=0.5, **{clip: 0.7})
    ours = take_over(loop)
    assert ours.current_lr == pytest.approx(float(schedule(20)))


@on("keras")
def test_a_copy_follows_its_own_count(loop):
    import keras

    loop.native.build("SGD", learning_rate=keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))
    ours = from_native(loop.native.optimizer, loop.model)
    alike = copy.deepcopy(ours)
    runs.run_ours(ours, loop.backend, loop.weights, 0, 2)
    assert (ours.current_lr, alike.current_lr) == (0.25, 1.0)


@on("keras")
def test_keras_after_fit(loop):
    import keras

    x, y = runs.GRADS[:8, 0, 0], runs.GRADS[:8, 1, 0, :2]
    layers = [keras.Input([6]), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.AdamW(LR, weight_decay=DECAY), "mse", jit_compile=False)
    model.fit(x, y, epochs=3, shuffle=False, verbose=0)
    ours, start = from_native(model.optimizer, model), model.get_weights()
    with runs.count_put_back(model.optimizer):
        model.fit(x, y, epochs=3, shuffle=False, verbose=0)
    wanted = model.get_weights()
    model.set_weights(start)
    for _ in range(3):
        ours.step(lambda: keras.ops.mean((model(x, training=True) - y) ** 2))
    for got, each in zip(model.get_weights(), wanted):
        np.testing.assert_allclose(got, each, atol=2e-6)
    with pytest.raises(TypeError, match="inner_optimizer"):
        from_native(keras.optimizers.LossScaleOptimizer(model.optimizer), model)
    model.layers[1].kernel.constraint = keras.constraints.NonNeg()
    with pytest.raises(ValueError, match="constraint"):
        from_native(model.optimizer, model)


@on("paddle")
@pytest.mark.parametrize("clip", ["ClipGradByValue", "ClipGradByNorm", "ClipGradByGlobalNorm"])
def test_paddle_clips_schedulers_and_per_weight_rates(loop, clip):
    import paddle

    scheduler = paddle.optimizer.lr.CyclicLR(0.01, 0.1, step_size_up=7)
    loop.weights[0].optimize_attr["learning_rate"] = 0.3
    clip = getattr(paddle.nn, clip)(0.7)
    loop.native.build("Momentum", learning_rate=scheduler, grad_clip=clip, weight_decay=0.02)
    take_over(loop, lambda step: scheduler.step(), lambda: scheduler.step(5))
    loop.weights[0].need_clip = False
    refuses(loop, "need_clip")


@on("paddle")
@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("SGD", {"weight_decay": 0.3}),
        ("Momentum", {"weight_decay": 0.3, "momentum": 0.5}),
        ("Adam", {"weight_decay": 0.3, "beta1": 0.5, "beta2": 0.9}),
        ("AdamW", {"weight_decay": 0.3, "beta1": 0.5}),
        ("Lamb", {"lamb_weight_decay": 0.3, "epsilon": 0.1}),
    ],
)
def test_paddle_groups(loop, kind, own):
    import paddle

    groups = [{"params": loop.weights[::2]}, {"params": loop.weights[1:2], "learning_rate": 0.5}]
    groups[1] |= own
    loop.native.optimizer = getattr(paddle.optimizer, kind)(0.05, parameters=groups)
    assert [group["lr_scale"] for group in take_over(loop).param_groups] == [1, 0.5]


@on("paddle")
def test_paddle_lamb_that_always_adapts(loop):
    loop.native.build("Lamb", always_adapt=True, name="named")
    take_over(loop)


@on("paddle")
def test_paddle_state_that_was_loaded_but_not_used_yet(loop):
    loop.native.build("Adam")
    loop.run_native(0, 5)
    first = loop.native.optimizer
    loop.native.build("Adam")
    loop.native.optimizer.set_state_dict(first.state_dict())
    loaded, wanted = (from_native(each, loop.model) for each in (loop.native.optimizer, first))
    assert loaded.iterations == 5
    np.testing.assert_equal(loaded.state_dict(), wanted.state_dict())


@on("paddle")
def test_paddle_count_of_a_long_run(loop):
    loop.native.build("Adam")
    loop.run_native(0, 1)
    power = np.multiply.accumulate(np.full(20_001, 0.999, "float32"))[-1:]
    for each in loop.native.optimizer._accumulators["beta2_pow_acc"].values():
        each.set_value(power)
    assert from_native(loop.native.optimizer, loop.model).iterations == 20_000


@on("paddle")
def test_paddle_master_weights_and_batch_norm(loop):
    import paddle

    model = paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.BatchNorm1D(2))
    model[0].to(dtype="bfloat16")
    native = paddle.optimizer.SGD(1e-4, model.parameters(), multi_precision=True)
    bias = model[0].bias
    native._create_master_weight(bias).set_value(np.array([1.001, 1], "float32"))
    loop.backend.write(bias, np.ones(2, "float32"))
    saved = {each["name"]: each for each in from_native(native, model).state_dict()["weights"]}
    assert list(saved) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    np.testing.assert_allclose(saved["0.bias"]["slots"]["residual"], [0.001, 0], atol=1e-7)


@on("paddle")
def test_paddle_refusals(loop):
    import paddle

    loop.native.build("Adam", weight_decay=paddle.regularizer.L1Decay(0.1))
    refuses(loop, "L1Decay")
    loop.native.build("AdamW")
    refuses(loop, f"the regularizer of {loop.weights[1].name}")
    groups = [{"params": loop.weights[:1]}, {"params": loop.weights[1:]}]
    loop.native.build("SGD", parameters=groups, grad_clip=paddle.nn.ClipGradByGlobalNorm(1))
    refuses(loop, "ClipGradByGlobalNorm")
    groups[0]["grad_clip"] = paddle.nn.ClipGradByValue(1)
    loop.native.build("SGD", parameters=groups)
    refuses(loop, "differs between groups")


@on("mindspore")
def test_mindspore_does_not_decay_gamma_and_follows_a_list_of_rates(loop):
    loop.weights[0].name = "norm.gamma"
    rates = list(np.linspace(0.1, 0.01, 21))
    loop.native.build("SGD", params=loop.weights, learning_rate=rates, weight_decay=0.3)
    assert [group["weight_decay"] for group in take_over(loop).param_groups] == [0, 0.3]


@on("mindspore")
def test_mindspore_rates_of_groups(loop):
    from mindspore import nn

    groups = [
        {"params": loop.weights[:1], "lr": nn.ExponentialDecayLR(0.1, 0.5, 4)},
        {"params": loop.weights[1:2], "lr": 0.03},
        {"params": loop.weights[2:]},
    ]
    loop.native.build("Momentum", params=groups, momentum=0.9)
    take_over(loop)


@on("mindspore")
def test_mindspore_lamb_before_its_first_step(loop):
    loop.native.build("Lamb", beta1=0.8)
    ours = from_native(loop.native.optimizer, loop.model)
    assert (type(ours), ours.beta_1, ours.eps) == (tlx_optim.Lamb, 0.8, 1e-6)


@on("mindspore")
def test_mindspore_refusals_and_kernel_faults(loop):
    from mindspore import nn

    loop.native.build("Adam", params=[{"params": loop.weights, "grad_centralization": True}])
    refuses(loop, "grad_centralization")
    loop.native.build("Adam", params=loop.weights, weight_decay=nn.WarmUpLR(0.1, 5))
    refuses(loop, "weight_decay")
    loop.native.build("Momentum", momentum=0.9, use_nesterov=True)
    with pytest.warns(UserWarning, match="ignores use_nesterov"):
        assert from_native(loop.native.optimizer, loop.model).nesterov
