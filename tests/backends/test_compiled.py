"""Steps inside each framework's compiler, against the same steps run eagerly."""

import numpy as np
import pytest

import tlx_optim
from tests.helpers.compiled_kits import (  # noqa: F401
    COMPILERS,
    Run,
    assert_follows_eager,
    each_of,
    in_temporary_folder,
    total_of,
    whole_graphs,
)
from tests.helpers.support import tensor, values, weight
from tlx_optim import lr

every_compiler = each_of(COMPILERS)
broken_graphs = each_of([each for each in COMPILERS if not each.whole_graph])
# XLA gets the graph that plain tf.function runs.
in_tensorflow_only_xla = pytest.mark.exhaustive(
    when=lambda compiler: compiler.name == "tf.function"
)


def steps(count):
    def script(run):
        for _ in range(count):
            run.step()

    return script


def unit_gradient_step(compiler, **options):
    """SGD on one weight at 0 whose gradient is 1, and a step to compile."""
    backend, total = tlx_optim.get_backend(compiler.framework), total_of(compiler)
    w = weight(backend, [0.0])
    opt = tlx_optim.SGD(params=[w], **options)

    def step(x):
        grads = opt.gradient(lambda: total(w * x), [w])
        opt.apply_gradients(zip(grads, [w]))
        return x + 1

    return opt, step, tensor(backend, [1.0]), lambda: backend.to_numpy(w).item()


@every_compiler
def test_three_learning_rates_in_one_trace(compiler):
    opt, step, x, value = unit_gradient_step(compiler, lr=1.0)
    step, compilations = compiler.compile(step)
    counts = []
    for rate in (1.0, 0.1, 0.01):
        opt.lr = rate
        step(x)
        counts.append(compilations())
    assert value() == pytest.approx(-1.11)
    assert counts == [1 if compiler.whole_graph else counts[0]] * 3
    assert opt.iterations == 3


@in_tensorflow_only_xla
@every_compiler
def test_100_scheduled_steps(compiler):
    def build(weights):
        schedule = lr.LinearWarmup(lr.CosineAnnealingDecay(0.05, 100), 10, 0.001, 0.05)
        clip = tlx_optim.ClipByGlobalNorm(1.0)
        return tlx_optim.AdamW(schedule, weight_decay=0.1, grad_clip=clip, params=weights)

    def script(run):
        for _ in range(99):
            run.opt.lr.step()
            run.step()

    assert assert_follows_eager(compiler, build, script).opt.iterations == 100


@in_tensorflow_only_xla
@every_compiler
def test_groups_loads_and_eager_steps_need_no_new_trace(compiler):
    def build(weights):
        groups = [
            {"params": weights[:1], "lr_scale": 0.5, "weight_decay": 0.1},
            {"params": weights[1:], "lr": lr.ExponentialDecay(0.1, 0.5)},
        ]
        return tlx_optim.Adam(0.1, params=groups)

    def script(run):
        opt = run.opt
        saved = opt.state_dict()
        opt.lr = 0.02
        run.step()
        opt.param_groups[1]["lr"].step()
        run.step(eager=True)
        opt.param_groups[0]["lr_scale"] = 3
        run.step()
        assert opt.iterations == 4
        opt.load_state_dict(saved)
        assert opt.iterations == 1
        run.step()
        opt.lr = lr.StepDecay(0.3, 1)
        opt.lr.step()
        run.step()
        run.step(eager=True)
        run.step()

    assert assert_follows_eager(compiler, build, script).opt.iterations == 5


@every_compiler
def test_skips_and_loss_scale(compiler):
    def build(weights):
        scale = tlx_optim.LossScale(initial_scale=8, growth_interval=2)
        clip = tlx_optim.ClipByGlobalNorm(5.0)
        return tlx_optim.Adam(0.1, grad_clip=clip, loss_scale=scale, params=weights)

    def script(run):
        for factor in (np.nan, 1, 1, 1, np.inf, 1, 1, 1, 1, np.nan):
            run.step(factor=factor)

    opt = assert_follows_eager(compiler, build, script).opt
    assert (opt.iterations, opt.skipped_steps, opt.current_loss_scale) == (8, 3, 8)


def halve(grads):
    return [grad * 0.5 for grad in grads]


@in_tensorflow_only_xla
@every_compiler
def test_a_chain_of_clips(compiler):
    clips = [
        tlx_optim.ClipByGlobalNorm(2.0, np.inf),
        tlx_optim.GradClip(halve),
        tlx_optim.ClipGradByValue(-0.8, 0.7),
        tlx_optim.ClipGradByNorm(0.9),
    ]

    def build(weights):
        return tlx_optim.SGD(0.1, grad_clip=clips, on_nonfinite="skip", params=weights)

    assert_follows_eager(compiler, build, steps(3))


RULES = {
    "momentum": {"momentum": 0.9, "dampening": 0.1},
    "adagrad": {},
    "adadelta": {},
    "rmsprop": {"momentum": 0.5, "centered": True},
    "adam": {"amsgrad": True},
    "adamax": {},
    "nadam": {},
    "ftrl": {"l1_regularization_strength": 0.01},
    "adan": {},
    "lamb": {},
    "lars": {},
}


def beyond_the_sample(compiler, name):
    """XLA also compiles Adan in test_trainer_keras.py, and Lamb in test_parity.py."""
    others = () if compiler.name == "tf.xla" else ("adan", "lamb")
    return name not in ("nadam", "ftrl", *others)


@pytest.mark.exhaustive(when=beyond_the_sample)
@each_of([each for each in COMPILERS if each.whole_graph and each.name != "tf.function"])
@pytest.mark.parametrize("name", RULES)
def test_each_rule_in_float64(compiler, name):
    def build(weights):
        return tlx_optim.create(name, lr=0.1, weight_decay=0.01, params=weights, **RULES[name])

    assert_follows_eager(compiler, build, steps(3), dtype="float64", tolerance=1e-11)


@every_compiler
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_small_updates_of_half_weights_add_up(compiler, dtype):
    backend = tlx_optim.get_backend(compiler.framework)
    w = weight(backend, [1.0], dtype)
    opt = tlx_optim.SGD(1e-4, params=[w])

    def step(grad):
        opt.apply_gradients([(grad, w)])
        return grad

    step, _ = compiler.compile(step)
    grad = tensor(backend, [1.0])
    if (compiler.framework, dtype) == ("mindspore", "bfloat16"):
        with pytest.raises(TypeError, match="cannot write to a bfloat16 weight"):
            step(grad)
        return
    for _ in range(100):
        step(grad)
    rounded = backend.to_numpy(w).item()
    assert rounded == backend.to_numpy(tensor(backend, [0.99], dtype)).item()
    assert rounded + opt.state_dict()["weights"][0]["slots"]["residual"] == pytest.approx(
        0.99, 1e-5
    )


@every_compiler
def test_the_stepping_style_and_a_frozen_weight(compiler):
    backend, total = tlx_optim.get_backend(compiler.framework), total_of(compiler)
    w, frozen = weight(backend, [0.0]), frozen_weight(backend, [2.0])
    opt = tlx_optim.SGD(1.0, params=[w, frozen])

    def step(x):
        loss = opt.step(lambda: total(w * x * 2 + frozen * x))
        return loss - 2

    step, _ = compiler.compile(step)
    losses = [float(step(tensor(backend, [1.0]))) for _ in range(3)]
    assert losses == [0, -4, -8]
    assert values(backend, [w, frozen]) == [-6, 2]


def frozen_weight(backend, numbers):
    if backend.name == "tensorflow":
        import tensorflow as tf

        return tf.Variable(numbers, trainable=False)
    frozen = weight(backend, numbers)
    if backend.name == "paddle":
        frozen.stop_gradient = True
    else:
        frozen.requires_grad = False
    return frozen


@every_compiler
def test_a_schedule_with_its_own_step_stays_live(compiler):
    class Tenth(lr.LRScheduler):
        def get_lr(self):
            return self.last_lr

        def step(self):
            self.last_lr /= 10

    opt, step, x, value = unit_gradient_step(compiler, lr=Tenth(1.0))
    step, _ = compiler.compile(step)
    for _ in range(3):
        step(x)
        opt.lr.step()
    assert value() == pytest.approx(-1.11)


class ComputedWhenCalled(lr.Constant):
    def __call__(self):
        return 0.5


@whole_graphs
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": lambda: 0.1}, TypeError, "once and keep that value"),
        ({"lr": ComputedWhenCalled(1.0)}, TypeError, "once and keep that value"),
        ({"on_nonfinite": "raise"}, ValueError, "cannot raise from inside its graph"),
        ({"kernel": "native"}, ValueError, "does not exist inside a compiled step"),
    ],
)
def test_what_cannot_stay_live_is_refused(compiler, options, error, message):
    opt, step, x, value = unit_gradient_step(compiler, **options)
    with pytest.raises(error, match=message):
        compiler.compile(step)[0](x)
    assert (value(), opt.iterations) == (0, 0)


@whole_graphs
def test_what_a_graph_holds_cannot_change(compiler):
    opt, step, x, value = unit_gradient_step(compiler, lr=1.0)
    step, _ = compiler.compile(step)
    step(x)
    with pytest.raises(RuntimeError, match="Only learning rates can change"):
        opt.weight_decay = 0.5
    with pytest.raises(RuntimeError, match="Only learning rates can change"):
        opt.param_groups[0]["momentum"] = 0.5
    with pytest.raises(RuntimeError, match="grad_clip cannot change"):
        opt.grad_clip = tlx_optim.ClipGradByNorm()
    with pytest.raises(TypeError, match="once and keep that value"):
        opt.lr = lambda: 0.1
    step(x)
    assert (value(), opt.weight_decay, opt.lr) == (-2, 0, 1)


@whole_graphs
def test_what_would_happen_only_while_tracing_is_refused(compiler):
    schedule, plateau = lr.ExponentialDecay(1.0, 0.1), lr.ReduceOnPlateau(1.0)
    opt, step, x, _ = unit_gradient_step(compiler, lr=schedule)

    def steps_the_schedule(x):
        schedule.step()
        return x + 1

    def steps_the_plateau(x):
        plateau.step(1.0)
        return x + 1

    def reads_the_rate(x):
        return x * opt.current_lr

    def reads_the_count(x):
        return x * opt.iterations

    def sets_the_rate(x):
        opt.lr = 0.5
        return step(x)

    for function in (
        steps_the_schedule,
        steps_the_plateau,
        reads_the_rate,
        reads_the_count,
        sets_the_rate,
    ):
        with pytest.raises(RuntimeError, match="Do it outside the step"):
            compiler.compile(function)[0](x)
    assert (schedule.last_epoch, plateau.last_epoch, opt.lr) == (0, 0, schedule)


@broken_graphs
def test_everything_stays_live_between_graphs(compiler):
    backend = tlx_optim.get_backend(compiler.framework)
    schedule = lr.ExponentialDecay(1.0, 0.5)
    opt, update, x, value = unit_gradient_step(
        compiler, lr=lambda: schedule(), on_nonfinite="raise"
    )

    def step(x):
        result = update(x)
        schedule.step()
        return result

    step, compilations = compiler.compile(step)
    step(x)
    first = compilations()
    step(x)
    opt.grad_clip = tlx_optim.ClipGradByValue(-0.5, 0.5)
    opt.weight_decay = 1.0
    step(x)
    assert value() == -1.5 - 0.25 * (0.5 - 1.5)
    assert compilations() == first
    with pytest.raises(tlx_optim.NonFiniteGradientError):
        step(tensor(backend, [np.nan]))


@each_of([each for each in COMPILERS if each.framework != "mindspore"])
def test_loss_tensors_and_accumulation(compiler):
    backend, total = tlx_optim.get_backend(compiler.framework), total_of(compiler)
    w, unused = weight(backend, [0.0]), weight(backend, [1.0])
    opt = tlx_optim.SGD(1.0, params=[{"params": [w]}, {"params": [unused], "weight_decay": 0.5}])

    def step(x):
        with opt.record():
            loss = total(w * x)
        opt.backward(loss)
        opt.backward(lambda: total(w * x * 3))
        norm = opt.clip_grad_norm(2.0)
        opt.step()
        return norm

    step, compilations = compiler.compile(step)
    x = tensor(backend, [1.0])
    assert float(step(x)) == 4
    first = compilations()
    step(x)
    step(x)
    assert compilations() == first
    np.testing.assert_allclose(values(backend, [w, unused]), [[-6], [1]], rtol=1e-6)


@pytest.mark.exhaustive(when=lambda compiler, **_: compiler.name == "paddle.sot")
@pytest.mark.parametrize("compiler", COMPILERS, ids=lambda each: each.name)
@pytest.mark.parametrize("what", ["schedule()", "last_lr", "opt.lr"])
def test_a_rate_that_the_users_code_reads_is_never_stale(compiler, what):
    backend = tlx_optim.get_backend(compiler.framework)
    schedule, optimizer = tlx_optim.lr.ExponentialDecay(1.0, 0.5), tlx_optim.SGD(1.0)

    def by_call(x):
        return x * schedule()

    def by_attribute(x):
        return x * schedule.last_lr

    def by_optimizer(x):
        return x * optimizer.lr

    function = {"schedule()": by_call, "last_lr": by_attribute, "opt.lr": by_optimizer}[what]
    compiled, one = compiler.compile(function)[0], tensor(backend, [1])
    if compiler.whole_graph:
        with pytest.raises(RuntimeError, match="would be read once"):
            compiled(one)
        return
    for wanted in (1, 0.5, 0.25):
        assert backend.to_numpy(compiled(one)) == wanted
        schedule.step()
        optimizer.lr = schedule()
