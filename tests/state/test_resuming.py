"""A run that stops and goes on keeps its clips and options, and each weight keeps its own state."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import FRAMEWORKS, apply, snapshot, values, weight

NUMPY = tlx_optim.get_backend("numpy")
CLIP, BY_VALUE = tlx_optim.ClipByGlobalNorm(1), tlx_optim.ClipGradByValue(-2, float("inf"))


def needs(*names):
    return pytest.mark.skipif(not set(names) <= set(FRAMEWORKS), reason=f"it needs {names}")


@pytest.fixture(params=["file", "state_dict"])
def resume(request, tmp_path):
    """Moves the state of one optimizer of `weights` into another, which it returns."""

    def move(saved, resumed, weights):
        if request.param == "file":
            tlx_optim.save(tmp_path / "run", saved, weights)
            tlx_optim.load(tmp_path / "run", resumed, weights)
        else:
            resumed.load_state_dict(saved.state_dict())
        return resumed

    return move


def halve(grads):
    return [grad / 2 for grad in grads]


def test_the_clip_goes_on(backend, resume):
    w = weight(backend, [0])
    resumed = resume(tlx_optim.SGD(1.0, grad_clip=CLIP, params=[w]), tlx_optim.SGD(), [w])
    apply(resumed, backend, [[1000]], [w])
    assert_allclose(backend.to_numpy(w), -1, rtol=1e-6)


HOOK, OTHER_HOOK = tlx_optim.GradClip(halve), tlx_optim.GradClip(list)


@pytest.mark.parametrize(
    ("saved", "own", "wanted"),
    [
        (None, CLIP, CLIP),
        (CLIP, tlx_optim.ClipByGlobalNorm(5), CLIP),
        ([BY_VALUE, CLIP], CLIP, [BY_VALUE, CLIP]),
        ([BY_VALUE, HOOK, CLIP], OTHER_HOOK, [BY_VALUE, OTHER_HOOK, CLIP]),
        (CLIP, [HOOK, CLIP], [HOOK, CLIP]),
    ],
)
def test_clips_on_both_sides(resume, saved, own, wanted):
    w = np.zeros(1)
    optimizers = (tlx_optim.SGD(grad_clip=each, params=[w]) for each in (saved, own))
    assert resume(*optimizers, [w]).grad_clip == wanted


@pytest.mark.parametrize(("saved", "own"), [(HOOK, None), ([HOOK, CLIP], CLIP), (CLIP, HOOK)])
def test_a_hook_or_a_clip_that_would_be_lost(resume, saved, own):
    w = np.zeros(1)
    resumed = tlx_optim.SGD(0.5, grad_clip=own, params=[w])
    before = resumed.state_dict()
    with pytest.raises(ValueError, match="with the saved run's grad_clip="):
        resume(tlx_optim.SGD(grad_clip=saved, params=[w]), resumed, [w])
    assert_equal(resumed.state_dict(), before)


def test_the_report_tells_of_a_clip_that_is_replaced(tmp_path):
    w = np.zeros(1)
    tlx_optim.save(tmp_path / "run", tlx_optim.SGD(grad_clip=CLIP), [w])
    (note,) = tlx_optim.load(tmp_path / "run", tlx_optim.SGD(grad_clip=BY_VALUE), [w]).notes
    assert "ClipByGlobalNorm" in note and "replace the optimizer's" in note


def test_clips_are_json_and_are_checked():
    state = tlx_optim.SGD(grad_clip=[BY_VALUE, CLIP]).state_dict()
    state = json.loads(json.dumps(state, allow_nan=False))
    (resumed := tlx_optim.SGD()).load_state_dict(state)
    assert resumed.grad_clip == [BY_VALUE, CLIP]
    state["grad_clip"][1]["clip_norm"] = -1
    with pytest.raises(ValueError, match="clip_norm must be above 0"):
        resumed.load_state_dict(state)


@needs("torch")
def test_a_clip_that_cannot_go_with_in_backward():
    state = tlx_optim.SGD(grad_clip=CLIP).state_dict()
    resumed = tlx_optim.SGD(in_backward=True, backend="torch")
    with pytest.raises(ValueError, match="needs all the gradients.*set its key"):
        resumed.load_state_dict(state)
    resumed.load_state_dict(state | {"grad_clip": None})
    assert resumed.grad_clip is None


@needs("jax")
def test_the_clip_goes_on_under_optax(tmp_path):
    import jax.numpy as jnp

    saved = {"w": np.zeros(1, "float32")}
    tlx_optim.save(tmp_path / "run", tlx_optim.SGD(1.0, grad_clip=CLIP, params=saved), saved)
    tx, params = tlx_optim.to_native(tlx_optim.SGD(backend="jax")), {"w": jnp.zeros(1)}
    tlx_optim.load(tmp_path / "run", (tx, state := tx.init(params)), params)
    assert_allclose(tx.update({"w": jnp.full(1, 1e3)}, state, params)[0]["w"], -1, rtol=1e-6)


def test_the_loss_scale_goes_on(framework, resume):
    w = weight(framework, [0])
    saved = tlx_optim.SGD(1.0, params=[w], loss_scale=tlx_optim.LossScale(8, 2, growth_factor=4))
    saved.step(lambda: framework.math.sum(w * 1))
    resumed = resume(saved, tlx_optim.SGD(params=[w]), [w])
    resumed.step(lambda: framework.math.sum(w * 1))
    assert (resumed.current_loss_scale, framework.to_numpy(w)) == (32, -2)


@needs("torch")
def test_a_trainer_scales_the_loss_itself(tmp_path):
    w = weight(tlx_optim.get_backend("torch"), [0])
    tlx_optim.save(tmp_path / "run", tlx_optim.SGD(1.0, params=[w], loss_scale="dynamic"), [w])
    adapter = tlx_optim.to_native(tlx_optim.SGD(params=[w]))
    with pytest.warns(UserWarning, match="the trainer's own loss scaling"):
        tlx_optim.load(tmp_path / "run", adapter, [w])
    w.sum().backward()
    adapter.step()
    assert w.item() == -1


def test_skipping_goes_on_unless_the_new_optimizer_says_otherwise(backend, resume):
    w = weight(backend, [0])
    saved = tlx_optim.SGD(params=[w], on_nonfinite="skip")
    apply(resume(saved, tlx_optim.SGD(), [w]), backend, [[np.nan]], [w])
    assert backend.to_numpy(w) == 0
    with pytest.raises(tlx_optim.NonFiniteGradientError):
        apply(resume(saved, tlx_optim.SGD(on_nonfinite="raise"), [w]), backend, [[np.nan]], [w])


@needs("torch")
def test_updates_by_rows_go_on(resume):
    import torch

    table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), False, sparse=True)
    saved = tlx_optim.SGD(1.0, weight_decay=0.5, params=table, sparse="rows")
    resume(saved, tlx_optim.SGD(params=table), table).step(table(torch.tensor([1])).sum())
    assert table.weight.flatten().tolist() == [1, -0.5]


def with_momenta(backend, names):
    """A state in which the weight with the first name has the momentum 1, and the second 2."""
    weights = [weight(backend, [0]) for _ in names]
    saved = tlx_optim.SGD(1.0, 0.5, params=dict(zip(names, weights)))
    apply(saved, backend, [[1], [2]], weights)
    return saved.state_dict()


def momenta_after(backend, state, own, **options):
    weights = [weight(backend, [0]) for _ in own]
    resumed = tlx_optim.SGD(params=dict(zip(own, weights)) if own[0] else weights)
    resumed.load_state_dict(state, **options)
    apply(resumed, backend, [[0], [0]], weights)
    return [-2 * each.item() for each in values(backend, weights)]


@pytest.mark.parametrize(
    ("saved", "own", "wanted"),
    [
        (["a", "b"], ["module.b", "module.a"], [2, 1]),
        (["_orig_mod.a", "_orig_mod.b"], ["b", "a"], [2, 1]),
        (["x.a", "y.a"], ["net.y._checkpoint_wrapped_module.a", "net.x.a"], [2, 1]),
        (["a", "b"], ["a", "c"], [1, 2]),
        (["a", "b"], [None, None], [1, 2]),
    ],
)
def test_each_weight_gets_its_own_state(backend, saved, own, wanted):
    assert momenta_after(backend, with_momenta(backend, saved), own) == wanted


def test_other_names_are_an_error_until_they_are_paired(backend):
    state = with_momenta(backend, ["a", "b"])
    with pytest.raises(ValueError, match="'a' with 'd', 'b' with 'c'.*names="):
        momenta_after(backend, state, ["d", "c"])
    assert momenta_after(backend, state, ["d", "c"], names={"a": "c", "b": "d"}) == [2, 1]
    with pytest.raises(ValueError, match="'z', which is no weight of the state"):
        momenta_after(backend, state, ["d", "c"], names={"z": "c"})


@pytest.mark.parametrize("with_params", [False, True])
def test_weights_that_were_met_in_another_order(backend, with_params):
    (a, b), saved = [weight(backend, [0]), weight(backend, [0])], tlx_optim.SGD(1.0, 0.5)
    apply(saved, backend, [[8]], [b])
    apply(saved, backend, [[2], [0]], [a, b])
    resumed, state = tlx_optim.SGD(params=[a, b] if with_params else None), saved.state_dict()
    with pytest.raises(ValueError, match="order, which is in doubt.*weights="):
        resumed.load_state_dict(state)
    resumed.load_state_dict(state, weights=[b, a])
    saved.load_state_dict(state)  # It knows its own order.
    for optimizer in (resumed, saved):
        apply(optimizer, backend, [[0], [0]], [a, b])
    assert_equal(values(backend, [a, b]), [[-4], [-16]])


def test_subsets_in_the_first_steps_order_resume_by_order():
    weights, saved, resumed = [np.zeros(1), np.zeros(1)], tlx_optim.Adam(), tlx_optim.Adam()
    apply(saved, NUMPY, [[1], [1]], weights)
    apply(saved, NUMPY, [[1]], weights[1:])
    resumed.load_state_dict(saved.state_dict())
    apply(resumed, NUMPY, [[1], [1]], weights)
    assert [each["count"] for each in resumed.state_dict()["weights"]] == [2, 3]


@pytest.mark.parametrize("passed", ["it", "None", "another"])
def test_a_load_inside_averaged(backend, passed, tmp_path):
    w = weight(backend, [0])
    optimizer = tlx_optim.SGD(1.0, params=[w], ema=0.5)
    tlx_optim.save(tmp_path / "run", optimizer, [w])
    for _ in range(2):
        apply(optimizer, backend, [[1]], [w])
    before = snapshot(optimizer, backend, [w])
    given = {"it": optimizer, "None": None, "another": tlx_optim.SGD(params=[w])}[passed]
    with optimizer.averaged():
        with pytest.raises(RuntimeError, match="would be undone"):
            tlx_optim.load(tmp_path / "run", given, [w])
        tlx_optim.load(tmp_path / "run", None, [weight(backend, [0])])
    assert_equal(snapshot(optimizer, backend, [w]), before)


@pytest.fixture
def scheduled(tmp_path):
    """A file of one step under a torch scheduler, whose rates are now 0.5 and then 0.25."""
    torch = pytest.importorskip("torch")
    import tlx_optim.torch as optim

    def save(*rates):
        weights = {name: torch.nn.Parameter(torch.zeros(1)) for name in "ab"}
        optimizer = optim.SGD([{"params": w, "lr": x} for w, x in zip(weights.values(), rates)])
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        (0 * sum(weights.values())).backward()
        optimizer.step()
        scheduler.step()
        tlx_optim.save(tmp_path / "run", optimizer, weights)
        return tmp_path / "run"

    return save


@needs("torch")
@pytest.mark.parametrize("constant", [False, True])
def test_a_rate_that_a_torch_scheduler_set_does_not_freeze(backend, scheduled, constant):
    model = {name: weight(backend, [0]) for name in "ab"}
    optimizer = tlx_optim.SGD()
    tlx_optim.load(path := scheduled(1.0, 1.0), optimizer, model)
    tlx_optim.save(path, optimizer, model)  # Passing through does not hide it.
    tlx_optim.load(path, optimizer := tlx_optim.SGD(), model)
    optimizer.momentum = 0.0
    with pytest.raises(RuntimeError, match="torch scheduler.*Set opt.lr"):
        apply(optimizer, backend, [[1], [1]], model.values())
    schedule = tlx_optim.lr.ExponentialDecay(1.0, 0.5, last_epoch=optimizer.iterations - 1)
    optimizer.lr = optimizer.current_lr if constant else schedule
    apply(optimizer, backend, [[1], [1]], model.values())
    assert_equal(values(backend, model.values()), [[-0.5], [-0.5]])


@needs("torch")
def test_a_groups_own_scheduled_rate_does_not_freeze(scheduled):
    model, optimizer = {name: np.zeros(1, "float32") for name in "ab"}, tlx_optim.SGD()
    tlx_optim.load(scheduled(1.0, 0.5), optimizer, model)
    optimizer.lr = tlx_optim.lr.ExponentialDecay(1.0, 0.5, last_epoch=0)
    with pytest.raises(RuntimeError, match=r"groups \[1\] have rates of their own"):
        apply(optimizer, NUMPY, [[1], [1]], model.values())
    del optimizer.param_groups[1]["lr"]
    optimizer.param_groups[1]["lr_scale"] = 0.5
    apply(optimizer, NUMPY, [[1], [1]], model.values())
    assert model == {"a": -0.5, "b": -0.25}


@needs("torch")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_torch_scheduler_goes_on_in_torch(scheduled, scheduler_first):
    import torch

    import tlx_optim.torch as optim

    model = {name: torch.nn.Parameter(torch.zeros(1)) for name in "ab"}
    optimizer = optim.SGD([{"params": w} for w in model.values()], lr=1.0)
    calls = [
        lambda: tlx_optim.load(scheduled(1.0, 1.0), optimizer, model),
        lambda: optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    ]
    for call in calls[::-1] if scheduler_first else calls:
        call()
    sum(model.values()).backward()
    optimizer.step()
    assert model["a"].item() == -0.5


@needs("torch", "jax")
def test_a_scheduled_run_under_optax(scheduled):
    import jax.numpy as jnp
    import optax

    def first_update(lr):
        params = {name: jnp.zeros(1) for name in "ab"}
        tx = tlx_optim.to_native(tlx_optim.SGD(lr, backend="jax"))
        tlx_optim.load(scheduled(1.0, 1.0), (tx, state := tx.init(params)), params)
        return tx.update({name: jnp.ones(1) for name in "ab"}, state, params)[0]["a"]

    with pytest.raises(RuntimeError, match="torch scheduler"):
        first_update(0.1)
    assert first_update(optax.exponential_decay(1.0, 1, 0.5)) == -0.5


def test_a_function_as_the_rate_is_not_replaced_by_a_default(resume):
    w = np.zeros(1, "float32")
    resumed = resume(tlx_optim.SGD(lambda: 0.5, params=[w]), tlx_optim.SGD(), [w])
    with pytest.raises(RuntimeError, match="a function set the learning rate"):
        apply(resumed, NUMPY, [[1]], [w])
    resumed.lr = lambda: 0.5
    apply(resumed, NUMPY, [[1]], [w])
    assert w == -0.5
