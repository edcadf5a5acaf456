"""Matrix rules, sums, averages and statistics inside each framework's compiler."""

import numpy as np
import pytest

import tlx_optim
from tests.helpers.compiled_kits import (  # noqa: F401
    COMPILERS,
    Run,
    assert_follows_eager,
    each_of,
    in_temporary_folder,
    whole_graphs,
)
from tests.helpers.support import tensor, values, weight

CLIP = tlx_optim.ClipGradByNorm(1.0)
BUILDS = {
    "Muon": lambda x: tlx_optim.Muon(
        0.1, weight_decay=0.1, use_muon=True, ema=0.8, stats=True, params=x
    ),
    "stack": lambda x: tlx_optim.Lamb(
        0.1, grad_clip=[CLIP, CLIP], params=[{"params": x[:1], "stacked": 1}, {"params": x[1:]}]
    ),
    "unequal parts": lambda x: tlx_optim.Adafactor(
        0.1, params=[{"params": x[:1], "split": (2, 1)}, {"params": x[1:]}]
    ),
    "Adafactor": lambda x: tlx_optim.Adafactor(
        0.1, grad_clip=CLIP, params=[{"params": x[:1], "split": 3}, {"params": x[1:]}]
    ),
    "Prodigy": lambda x: tlx_optim.Prodigy(
        d0=0.1,
        weight_decay=3.0,
        decouple=False,
        d_coef=10.0,
        use_bias_correction=True,
        grad_clip=tlx_optim.ClipByGlobalNorm(1.0),
        on_nonfinite="skip",
        params=[{"params": x[:1]}, {"params": x[1:], "lr_scale": 0.5}],
    ),
    "AdEMAMix": lambda x: tlx_optim.AdEMAMix(0.1, warmup_steps=4, params=x),
    "Lion": lambda x: tlx_optim.Lion(0.1, params=x),
    "RAdam": lambda x: tlx_optim.RAdam(0.1, params=x),
    "ScheduleFreeAdamW": lambda x: tlx_optim.ScheduleFreeAdamW(
        0.1,
        warmup_steps=3,
        on_nonfinite="skip",
        params=[{"params": x[:1]}, {"params": x[1:], "optimizer": "SGD"}],
    ),
}


def is_slow(compiler, name):
    return name in ("Lion", "RAdam", "AdEMAMix", "stack", "unequal parts") or compiler.name in (
        "tf.function",
        "paddle.sot",
    )


@pytest.mark.exhaustive(when=is_slow)
@pytest.mark.parametrize("name", BUILDS)
@each_of(COMPILERS)
def test_it_follows_the_eager_run(compiler, name):
    extras = []

    def script(run):
        for step in range(7):
            run.opt.lr = [0.1, 0.2, 0.05][step % 3]
            skips = step == 4 and name in ("ScheduleFreeAdamW", "Prodigy")
            run.step(eager=step == 2, factor=np.nan if skips else 1.0)
        found = [[*each.values()] for each in run.opt.stats().values()] if name == "Muon" else []
        if name in ("Muon", "ScheduleFreeAdamW"):
            with run.opt.averaged():
                found += values(run.backend, run.weights)
        if name == "Prodigy":
            assert run.opt.d > 0.1
            found.append(run.opt.d)
        extras.append(np.concatenate([[], *found], None))

    assert_follows_eager(compiler, BUILDS[name], script)
    np.testing.assert_allclose(*extras, rtol=2e-5, atol=2e-6)


@whole_graphs
def test_a_compiled_step_inside_averaged_changes_nothing_and_is_an_error(compiler):
    run = Run(compiler, lambda x: tlx_optim.Adam(0.1, ema=0.5, params=x))
    run.step()
    before = run.outcome()
    with pytest.raises(RuntimeError, match="a step inside"), run.opt.averaged():
        run.step()
    np.testing.assert_equal(run.outcome(), before)
    run.step()
    assert run.opt.iterations == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
@whole_graphs
def test_half_precision(compiler, name):
    """The gradients are given, since a compiler would round those of a float16 model otherwise."""
    backend, rng = tlx_optim.get_backend(compiler.framework), np.random.default_rng(0)
    starts, *steps = [[rng.normal(size=shape) for shape in [(3, 2), (2,)]] for _ in range(4)]

    def exact_weights(compile):
        weights = [weight(backend, start, "float16") for start in starts]
        optimizer = BUILDS[name](weights)

        def step(first, second):
            optimizer.apply_gradients(zip([first, second], weights))
            return first

        step = compile(step)
        for grads in steps:
            step(*(tensor(backend, grad, "float16") for grad in grads))
        residuals = [each["slots"]["residual"] for each in optimizer.state_dict()["weights"]]
        return np.concatenate(list(map(np.add, values(backend, weights), residuals)), None)

    compiled = exact_weights(lambda step: compiler.compile(step)[0])
    np.testing.assert_allclose(compiled, exact_weights(lambda step: step), rtol=0, atol=1e-6)


def test_so_is_one_of_weights_that_have_no_average():
    import tensorflow as tf

    plain, other = tf.Variable([1.0]), tf.Variable([1.0])
    groups = [{"params": [plain]}, {"params": [other], "optimizer": "ScheduleFreeAdamW"}]
    optimizer = tlx_optim.SGD(1.0, params=groups)
    step = tf.function(lambda: optimizer.apply_gradients([(tf.ones(1), plain)]))
    step()
    with pytest.raises(RuntimeError, match="a step inside"), optimizer.averaged():
        step()
    assert (plain.numpy(), optimizer.iterations) == (0, 1)
