"""Saving and resuming on one backend."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file

import tlx_optim
from tests.helpers.porting_kits import BatchNorm, Dense, kit
from tests.helpers.support import FRAMEWORKS, OURS
from tlx_optim.backends import get_backend

VERSION_1 = Path(__file__).parents[1] / "data" / "version1.safetensors"
SHAPES = {"matrix": (3, 3), "late": (4,), "scalar": ()}


def new_weights(backend, seed, dtype="float32"):
    rng = np.random.default_rng(seed)
    return {
        name: backend.new_weight(np.asarray(rng.normal(size=shape), "float32"), dtype)
        for name, shape in SHAPES.items()
    }


def train(backend, opt, weights, steps):
    for step in steps:
        rng = np.random.default_rng(100 + step)
        grads = {
            name: backend.cast(
                backend.from_numpy(np.asarray(rng.normal(size=shape), "float32")),
                backend.dtype(weights[name]),
            )
            for name, shape in SHAPES.items()
        }
        if step < 2:
            grads["late"] = None
        opt.apply_gradients((grads[name], weights[name]) for name in SHAPES)
        opt.lr.step()


def bits(backend, weights):
    return {name: backend.to_numpy(weight).tobytes() for name, weight in weights.items()}


def schedule():
    return tlx_optim.lr.CosineAnnealingDecay(0.1, T_max=10)


def check_resume(backend, make, path, dtype="float32", stop=3):
    weights = new_weights(backend, 0, dtype)
    opt = make(weights)
    train(backend, opt, weights, range(stop))
    tlx_optim.save(path, opt, weights)
    train(backend, opt, weights, range(stop, 6))

    resumed = new_weights(backend, 1, dtype)
    other = make(resumed)
    tlx_optim.load(path, other, resumed)
    train(backend, other, resumed, range(stop, 6))
    assert bits(backend, resumed) == bits(backend, weights)
    np.testing.assert_equal(other.state_dict(), opt.state_dict())


@pytest.mark.exhaustive(
    when=lambda backend, name: (
        backend in ("tensorflow", "jittor", "jax") and name not in ("adam", "nadam")
    )
)
@pytest.mark.parametrize("name", [name.lower() for name in OURS])
def test_resuming_gives_the_bits_of_an_unbroken_run(backend, name, tmp_path):
    options = {"momentum": 0.9} if name in ("momentum", "rmsprop") else {}
    options |= {"use_muon": True} if name == "muon" else {}

    def make(weights):
        return tlx_optim.create(name, lr=schedule(), weight_decay=0.01, **options)

    check_resume(backend, make, tmp_path / "f")


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_resuming_in_other_precisions(backend, dtype, tmp_path):
    check_resume(backend, lambda _: tlx_optim.Adam(schedule()), tmp_path / "f", dtype)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_resuming_in_bfloat16(name, tmp_path):
    check_resume(
        get_backend(name), lambda _: tlx_optim.Adam(schedule()), tmp_path / "f", "bfloat16"
    )


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_bfloat16_is_stored_as_it_is_and_loads_into_any_dtype(name, tmp_path):
    backend, path = get_backend(name), tmp_path / "f"
    bits = np.array([[0x3F80, 0xC001, 0x8000], [0x7F80, 0x3E55, 0x4780]], "<u2")
    values = (bits.astype("uint32") << 16).view("float32")
    scalar = values[0, 1:2] if name == "jittor" else values[0, 1, ...]  # Jittor's have an axis.
    model = {"w": values, "scalar": scalar, "empty": values[:0]}
    tlx_optim.save(path, None, {key: backend.new_weight(x, "bfloat16") for key, x in model.items()})
    stored = dict(deserialize(path.read_bytes()))["model/w"]
    assert (stored["dtype"], stored["data"]) == ("BF16", bits.tobytes())
    for target, dtype in [(backend, "bfloat16"), (get_backend("numpy"), "float64")]:
        loaded = {key: target.new_weight(np.ones_like(x), dtype) for key, x in model.items()}
        tlx_optim.load(path, None, loaded)
        np.testing.assert_equal({key: target.to_numpy(x) for key, x in loaded.items()}, model)
    with pytest.raises(ValueError, match="do not fit"):
        tlx_optim.load(path, None, {key: np.ones(x.shape, "float16") for key, x in model.items()})


def test_uint16_is_not_taken_for_bfloat16(tmp_path):
    tlx_optim.save(tmp_path / "f", None, [np.array([0x3F80], "uint16")])
    tlx_optim.load(tmp_path / "f", None, loaded := [np.zeros(1, "uint16")])
    assert loaded[0] == 0x3F80


@pytest.mark.parametrize("stop", [0, 1, 3])
def test_resuming_with_groups_even_before_the_first_step(stop, tmp_path):
    def make(weights):
        groups = [
            {"params": [weights["matrix"]], "lr_scale": 0.5},
            {"params": [weights["late"], weights["scalar"]], "weight_decay": 0.1},
        ]
        return tlx_optim.AdamW(schedule(), params=groups)

    check_resume(get_backend("numpy"), make, tmp_path / "f", stop=stop)


@pytest.mark.exhaustive(when=lambda name: name == "jittor")  # test_exchange.py resumes a CNN.
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_model_resumes_with_its_statistics(name, tmp_path):
    framework, specs = kit(name), [("fc", Dense(3, 3)), ("norm", BatchNorm(3, 0))]
    x = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
    runs = [(framework.build(specs, seed), tlx_optim.Adam(0.01)) for seed in (0, 1)]
    for steps, (model, opt) in zip((2, 5), runs):  # The second has a state of its own to lose.
        framework.train(model, opt, x, steps)
    tlx_optim.save(tmp_path / "f", runs[0][1], runs[0][0])
    tlx_optim.load(tmp_path / "f", runs[1][1], runs[1][0])
    for model, opt in runs:
        framework.train(model, opt, x, 2)
    np.testing.assert_equal(framework.values(runs[1][0]), framework.values(runs[0][0]))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_trip_through_half_precision_keeps_the_float32_values(half, tmp_path):
    backend, path = get_backend("torch"), tmp_path / "f"
    full, opt = new_weights(backend, 0), tlx_optim.Adam(schedule())
    train(backend, opt, full, range(3))
    tlx_optim.save(path, opt, full)

    narrow, opt = new_weights(backend, 1, half), tlx_optim.Adam(schedule())
    tlx_optim.load(path, opt, narrow)
    assert bits(backend, narrow) == bits(
        backend, {k: backend.cast(w, half) for k, w in full.items()}
    )
    tlx_optim.save(path, opt, narrow)

    wide, opt = new_weights(backend, 2), tlx_optim.Adam(schedule())
    tlx_optim.load(path, opt, wide)
    assert bits(backend, wide) == bits(backend, full)


def test_arrays_of_any_memory_order_and_dtype_come_back(tmp_path):
    source = {
        "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "strided": np.arange(12, dtype="float32")[::-3],
        "empty": np.zeros((0, 3), "float32"),
        "count": np.array(2**60 + 1),
        "mask": np.array([True, False]),
        "slot/é\n": np.array([np.nan, -np.inf]),
    }
    target = {name: np.ones_like(array) for name, array in source.items()}
    tlx_optim.save(tmp_path / "f", None, source)
    tlx_optim.load(tmp_path / "f", None, target)
    np.testing.assert_equal(target, source)


def test_statistics_that_paddle_gave_its_optimizer_do_not_become_weights(tmp_path):
    specs = [("norm", BatchNorm(3, 0))]
    source, target = kit("paddle").build(specs, seed=0), kit("torch").build(specs, seed=1)
    tlx_optim.save(tmp_path / "f", tlx_optim.Adam(params=source.parameters()), source)
    opt = tlx_optim.Adam(params=target)
    tlx_optim.load(tmp_path / "f", opt, target)
    assert [w["name"] for w in opt.state_dict()["weights"]] == ["norm.weight", "norm.bias"]


def test_a_mindspore_buffer_and_parameter_list_come_back(tmp_path):
    from mindspore import Parameter, ParameterTuple, Tensor, nn

    def cell(value):
        result = nn.Cell()
        result.scales = ParameterTuple([Parameter(Tensor(np.full(2, value, "float32")))])
        result.register_buffer("total", Tensor(np.full(2, value, "float32")))
        return result

    target = cell(0)
    tlx_optim.save(tmp_path / "f", None, cell(3))
    tlx_optim.load(tmp_path / "f", None, target)
    np.testing.assert_equal(kit("mindspore").values(target), {"scales.0": [3, 3], "total": [3, 3]})


def test_saving_and_loading_hold_a_few_tensors_at_a_time(tmp_path):
    weights = [np.ones((256, 256), "float32") for _ in range(20)]
    opt = tlx_optim.Adam()
    opt.apply_gradients((np.ones_like(weight), weight) for weight in weights)
    tlx_optim.save(tmp_path / "f", opt, weights)
    for call in (tlx_optim.save, tlx_optim.load):
        tracemalloc.start()
        call(tmp_path / "f", opt, weights)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 * weights[0].nbytes, call


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_version_1_file_opens_on_every_framework(name):
    """Never regenerate this file. Keras wrote it, after 3 steps of Adam(StepDecay(0.1, 2, 0.5))."""
    framework = kit(name)
    model = framework.build([("fc", Dense(3, 3)), ("norm", BatchNorm(3, 0))], seed=5)
    opt = tlx_optim.Adam(tlx_optim.lr.StepDecay(0.1, 2, 0.5))
    tlx_optim.load(VERSION_1, opt, model)

    # The layout that docs/checkpoints.md promises, read without tlx_optim.
    stored, x = load_file(VERSION_1), np.eye(3, dtype="float32")
    y = x @ stored["model/fc.kernel"].T + stored["model/fc.bias"] - stored["model/norm.moving_mean"]
    y = y / np.sqrt(stored["model/norm.moving_variance"] + 1e-5)
    expected = y * stored["model/norm.gamma"] + stored["model/norm.beta"]
    np.testing.assert_allclose(framework.output(model, x), expected, atol=1e-6)
    assert (opt.iterations, opt.current_lr) == (3, 0.05)
    bias = opt.state_dict()["weights"][1]
    assert bias["count"] == 3
    np.testing.assert_equal(
        bias["slots"], {s: stored[f"slot/{s}/fc.bias"] for s in ("mean", "mean_square")}
    )


def test_importing_the_package_does_not_import_safetensors():
    code = "import sys, tlx_optim; tlx_optim.save; sys.exit('safetensors' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_only_the_chief_writes_and_every_process_reaches_the_barrier(tmp_path, monkeypatch):
    backend, barriers = get_backend("numpy"), []
    monkeypatch.setattr(backend, "barrier", lambda: barriers.append(list(tmp_path.iterdir())))
    with pytest.raises(FileNotFoundError):
        tlx_optim.save(tmp_path / "no" / "f", None, [np.ones(1)])
    with monkeypatch.context() as patch:
        patch.setattr(backend, "is_chief", lambda: False)
        tlx_optim.save(tmp_path / "f", None, [np.ones(1)])
    tlx_optim.save(tmp_path / "f", None, [np.ones(1)])
    assert barriers == [[], [], [tmp_path / "f"]]
