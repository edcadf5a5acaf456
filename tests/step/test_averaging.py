"""`ema=` and `averaged()`."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import tlx_optim
from tests.helpers.support import apply, snapshot, tensor, values, weight

GRADS = np.random.default_rng(0).normal(size=(12, 4, 3))
START = np.random.default_rng(1).normal(size=(4, 3))


def averages(optimizer, backend, weights):
    with optimizer.averaged():
        return values(backend, weights)


def test_the_average_starts_from_the_first_weights(backend):
    w, optimizer = weight(backend, [8]), tlx_optim.SGD(1.0, ema=0.5)
    seen = []
    for _ in range(3):
        apply(optimizer, backend, [[2]], [w])
        seen += averages(optimizer, backend, [w])
    assert_array_equal(seen, [[7], [5.5], [3.75]])
    assert backend.to_numpy(w) == 2


@pytest.mark.exhaustive(
    when=lambda backend, name: backend in ("tensorflow", "jittor") and name != "Adam"
)
@pytest.mark.parametrize("name", ["SGD", "Adam", "Lamb", "Muon", "Adafactor", "ScheduleFreeAdamW"])
def test_it_follows_the_weights_and_does_not_change_them(backend, name):
    w, plain = weight(backend, START), weight(backend, START)
    optimizer, other = tlx_optim.create(name, 0.1, ema=0.9), tlx_optim.create(name, 0.1)
    wanted = START
    for grad in GRADS:
        apply(optimizer, backend, [grad], [w])
        apply(other, backend, [grad], [plain])
        wanted = 0.9 * wanted + 0.1 * backend.to_numpy(w)
    assert_allclose(*values(backend, [w, plain]), atol=2e-6)
    assert_allclose(averages(optimizer, backend, [w]), [wanted], atol=1e-6)


def test_it_equals_torchs_averaged_model():
    import torch

    import tlx_optim.torch as optim

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    theirs = optim.swa_utils.AveragedModel(
        model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.8)
    )
    theirs.update_parameters(model)
    optimizer = optim.AdamW(model.parameters(), 0.1, ema=0.8)
    for batch in torch.tensor(GRADS).float():
        optimizer.zero_grad()
        model(batch).sin().sum().backward()
        optimizer.step()
        theirs.update_parameters(model)
    statistics = model[1].running_mean.clone()
    with optimizer.averaged():
        torch.testing.assert_close([*model.parameters()], [*theirs.module.parameters()])
        assert torch.equal(model[1].running_mean, statistics)
        model(batch)
        refreshed = model[1].running_mean.clone()
    assert torch.equal(model[1].running_mean, refreshed) and not torch.equal(refreshed, statistics)


@pytest.mark.parametrize("rates", ["constant", "rising and falling"])
def test_schedule_free_equals_the_packages_eval(rates):
    import torch
    from schedulefree import AdamWScheduleFree

    import tlx_optim.torch as optim

    ours, theirs = (torch.nn.Parameter(torch.tensor(START)) for _ in range(2))
    options = {"lr": 0.1, "warmup_steps": 4, "weight_decay": 0.1}
    optimizers = optim.ScheduleFreeAdamW([ours], **options), AdamWScheduleFree([theirs], **options)
    optimizers[1].train()
    for step, grad in enumerate(GRADS):
        for optimizer, param in zip(optimizers, (ours, theirs)):
            if rates != "constant":
                optimizer.param_groups[0]["lr"] = 0.1 * (step % 5)
            param.grad = torch.tensor(grad)
            optimizer.step()
    optimizers[1].eval()
    with optimizers[0].averaged():
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-13)


def test_a_weight_with_no_gradient_is_averaged_all_the_same(backend):
    weights = [weight(backend, [0]) for _ in range(3)]
    optimizer, wanted = tlx_optim.SGD(1.0, ema=0.75, params=weights), np.zeros((3, 1))
    for step in range(8):
        apply(optimizer, backend, [[1], [1] if step in (2, 5) else None, None], weights)
        wanted = 0.75 * wanted + 0.25 * np.array(values(backend, weights))
        assert_allclose(averages(optimizer, backend, weights), wanted, rtol=1e-6)


def test_a_slow_average_of_a_still_weight_does_not_drift(backend):
    w, optimizer = weight(backend, [1 / 3]), tlx_optim.SGD(ema=0.9999)
    for _ in range(50):
        apply(optimizer, backend, [[0]], [w])
    assert_array_equal(averages(optimizer, backend, [w]), values(backend, [w]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", [{"ema": 0.5}, {}], ids=["ema", "schedule-free"])
def test_the_weights_come_back_bit_for_bit_after_an_exception(backend, dtype, options):
    if backend.name == "numpy":
        import ml_dtypes  # noqa: F401
    weights = [weight(backend, START, dtype) for _ in range(2)]
    optimizers = [tlx_optim.ScheduleFreeAdamW(0.1, **options) for _ in weights]
    for grad in GRADS[:4]:
        for optimizer, w in zip(optimizers, weights):
            apply(optimizer, backend, [grad], [w], dtype)
        with pytest.raises(ZeroDivisionError), optimizers[0].averaged():
            inside = backend.to_numpy(weights[0])
            raise ZeroDivisionError
        assert_equal(*(snapshot(x, backend, [w]) for x, w in zip(optimizers, weights)))
    assert 1e-3 < np.abs(inside - backend.to_numpy(weights[0])).max() < 1
    assert backend.is_trainable(weights[0])


def test_what_would_mix_the_weights_up_is_refused_inside(backend, tmp_path):
    w, path = weight(backend, [8]), tmp_path / "run.safetensors"
    optimizer = tlx_optim.SGD(1.0, ema=0.5, params=[w])
    apply(optimizer, backend, [[2]], [w])
    before = snapshot(optimizer, backend, [w])
    with optimizer.averaged():
        for call in (
            lambda: apply(optimizer, backend, [[2]], [w]),
            optimizer.averaged().__enter__,
            optimizer.state_dict,
            lambda: optimizer.load_state_dict(before[1]),
            lambda: tlx_optim.save(path, optimizer, [w]),
            lambda: copy.deepcopy(optimizer),
        ):
            with pytest.raises(RuntimeError, match=r"inside `with opt.averaged\(\):`"):
                call()
            assert backend.to_numpy(w) == 7
        tlx_optim.save(path, None, [w])
    assert_equal(snapshot(optimizer, backend, [w]), before)
    tlx_optim.load(path, None, [w])
    assert backend.to_numpy(w) == 7


def test_before_any_step_the_average_is_the_weight(backend):
    w = weight(backend, [8])
    assert averages(tlx_optim.Adam(ema=0.5, params=[w]), backend, [w]) == [8]
    assert averages(tlx_optim.ScheduleFreeAdamW(), backend, [w]) == [8]


def test_a_skipped_step_leaves_the_average(backend):
    w, optimizer = weight(backend, [8]), tlx_optim.SGD(1.0, ema=0.5, on_nonfinite="skip")
    for grad in (np.nan, 2, np.inf):
        apply(optimizer, backend, [[grad]], [w])
    assert averages(optimizer, backend, [w]) == [7]


@pytest.mark.parametrize(
    ("saved", "built", "wanted"), [(0.5, None, 5.5), (None, 0.5, 5), (0.5, 0.9, 5.5)]
)
def test_a_loaded_average_goes_on_and_a_new_one_starts(backend, saved, built, wanted):
    w, first, second = weight(backend, [8]), tlx_optim.SGD(1.0, ema=saved), tlx_optim.SGD(ema=built)
    apply(first, backend, [[2]], [w])
    second.load_state_dict(first.state_dict())
    apply(second, backend, [[2]], [w])
    assert (second.ema, averages(second, backend, [w])) == (0.5, [wanted])


def test_bad_uses():
    with pytest.raises(RuntimeError, match="keeps no average.*ema="), tlx_optim.Adam().averaged():
        pass
    for ema, error in [(1, ValueError), (-0.1, ValueError), (True, TypeError), ("0.9", TypeError)]:
        with pytest.raises(error, match="ema must"):
            tlx_optim.Adam(ema=ema)
    with pytest.raises(ValueError, match="ema is fixed"):
        tlx_optim.Adam().ema = 0.9
    with pytest.raises(ValueError, match="ema cannot be set for one parameter group"):
        tlx_optim.Adam(params=[{"params": [np.ones(1)], "ema": 0.9}])
    assert tlx_optim.from_config(tlx_optim.Adam(ema=0.9).get_config()).ema == 0.9


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [("Adam", {"ema": 0.9}, "ema="), ("ScheduleFreeAdamW", {}, None), ("Adafactor", {}, None)],
)
def test_updates_by_rows_are_refused(name, options, cause):
    backend = tlx_optim.get_backend("torch")
    w, grad = weight(backend, np.ones((3, 2))), tensor(backend, np.ones((3, 2))).to_sparse(1)
    with pytest.raises(ValueError, match=f"{cause or name} changes the whole table"):
        tlx_optim.create(name, sparse="rows", **options).apply_gradients([(grad, w)])
    tlx_optim.create(name, **options).apply_gradients([(grad, w)])
    assert (backend.to_numpy(w) < 1).all()


def test_autocast_does_not_keep_the_other_weights():
    import torch

    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 8)
    optimizer = tlx_optim.SGD(1.0, ema=0.5)
    optimizer.apply_gradients([(torch.full((1, 1), 2.0), layer.weight)])
    with torch.autocast("cpu"):
        assert layer(torch.ones(1)) == 6
        with optimizer.averaged():
            assert layer(torch.ones(1)) == 7
        assert layer(torch.ones(1)) == 6


def test_weights_that_share_memory_come_back_too():
    memory = np.full(3, 8.0)
    weights, optimizer = [memory[:2], memory[1:]], tlx_optim.SGD(1.0, ema=0.5)
    optimizer.apply_gradients([(np.ones(2), w) for w in weights])
    with optimizer.averaged():
        assert memory[0] == 7.5
    assert memory.tolist() == [7, 6, 7]


def test_keras_saves_the_averaged_model_inside_the_block(tmp_path):
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(tlx_optim.to_native(tlx_optim.SGD(1.0, ema=0.5, params=model)), "mse")
    model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
    with model.optimizer.averaged():
        model.save(tmp_path / "averaged.keras")
    with pytest.warns(UserWarning, match="saved inside averaged"):
        loaded = keras.models.load_model(tmp_path / "averaged.keras")
    assert (model.get_weights(), loaded.get_weights()) == ([2], [1])


def test_weights_that_are_loaded_in_eval_mode_are_kept_as_in_schedulefree():
    import torch
    from schedulefree import AdamWScheduleFree

    import tlx_optim.torch as optim

    def run(kind, **options):
        optimizer = kind([w := torch.nn.Parameter(torch.zeros(1))], lr=1, **options)
        for steps, loaded in [(3, 8), (1, None)]:
            optimizer.train()
            for _ in range(steps):
                w.grad = torch.full((1,), 2.0)
                optimizer.step()
            optimizer.eval()
            if loaded:
                torch.nn.init.constant_(w, loaded)
        return w.item()

    assert run(optim.ScheduleFreeAdamW) == pytest.approx(run(AdamWScheduleFree))
    assert run(optim.SGD, ema=0.5) == 7
