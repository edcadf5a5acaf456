import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import tlx_optim
from tests.helpers.support import apply, snapshot, tensor, values, weight

HALVES = ["float16", "bfloat16"]


@pytest.fixture(autouse=True)
def _bfloat16_for_numpy(backend):
    if backend.name == "numpy":
        import ml_dtypes  # noqa: F401


# Jittor would compile each operation anew for each dtype, and MindSpore's are slow.
slow_on_ops = pytest.mark.exhaustive(
    when=lambda backend, kernel: kernel == "ops" and backend in ("mindspore", "jittor")
)


# test_mixed_dtypes_follow_float32 checks the residuals on that path in far fewer steps.
@pytest.mark.exhaustive(when=lambda backend, kernel, **_: backend != "numpy" and kernel == "ops")
@pytest.mark.parametrize("kernel", ["generated", "ops"])
@pytest.mark.parametrize("dtype", HALVES)
def test_small_updates_are_not_rounded_away(backend, dtype, kernel):
    optimizer, w, g = (
        tlx_optim.SGD(1e-4, kernel=kernel),
        weight(backend, [1], dtype),
        tensor(backend, [1], dtype),
    )
    for _ in range(1000):
        optimizer.apply_gradients([(g, w)])
    assert backend.dtype(w) == dtype
    assert_allclose(backend.to_numpy(w), [0.9], rtol=3e-3)


@slow_on_ops
@pytest.mark.parametrize("kernel", ["generated", "ops"])
def test_mixed_dtypes_follow_float32(backend, kernel):
    dtypes = ["float32", *HALVES, "float64"]
    weights = [weight(backend, [1, -2], dtype) for dtype in dtypes]
    optimizer = tlx_optim.Lamb(
        0.01, weight_decay=0.1, kernel=kernel, grad_clip=tlx_optim.ClipByGlobalNorm(1)
    )
    for step in range(20):
        optimizer.apply_gradients(
            [(tensor(backend, [step, 0.5], d), w) for d, w in zip(dtypes, weights)]
        )
    slots = [entry["slots"] for entry in optimizer.state_dict()["weights"]]
    assert [each["mean"].dtype.name for each in slots] == ["float32"] * 3 + ["float64"]
    exact = [
        array + each.get("residual", 0) for array, each in zip(values(backend, weights), slots)
    ]
    assert_allclose(exact, [exact[-1]] * 4, rtol=2e-6)


def test_resuming_bfloat16_gives_the_same_bits(backend, tmp_path):
    def train(optimizer, w, steps):
        for step in steps:
            apply(optimizer, backend, [[0.3 * step, -1]], [w], "bfloat16")

    optimizer, w = tlx_optim.Adam(1e-3), weight(backend, [1, 2], "bfloat16")
    train(optimizer, w, range(5))
    tlx_optim.save(tmp_path / "run.safetensors", optimizer, [w])
    resumed, other = tlx_optim.Adam(), weight(backend, [0, 0], "bfloat16")
    tlx_optim.load(tmp_path / "run.safetensors", resumed, [other])
    train(optimizer, w, range(5, 10))
    train(resumed, other, range(5, 10))
    assert_equal(snapshot(resumed, backend, [other])[0], values(backend, [w]))
    assert_equal(
        resumed.state_dict()["weights"][0]["slots"], optimizer.state_dict()["weights"][0]["slots"]
    )


@pytest.mark.parametrize("dtype", HALVES)
def test_generated_kernels_round_as_the_framework_does(backend, dtype):
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 2**32, 20000, np.uint32).view(np.float32)
    ties = (np.arange(1, 5000) * 2.0 ** rng.integers(-26, 5, 4999)).astype(np.float32)
    wanted = np.concatenate(
        [anything[~(abs(anything) < 1e-30)], ties, np.float32([65519, 65520, np.inf])]
    )
    w = weight(backend, np.zeros(len(wanted)), dtype)
    optimizer = tlx_optim.SGD(1.0, kernel="generated")
    optimizer.apply_gradients([(backend.from_numpy(-wanted), w)])
    with np.errstate(all="ignore"):
        rounded = backend.cast(backend.from_numpy(wanted), dtype)
        reference = tlx_optim.get_backend("numpy")
        expected = (
            reference.to_numpy(reference.cast(wanted, dtype))
            if dtype == "float16"
            else backend.to_numpy(rounded)
        )
    assert_array_equal(backend.to_numpy(w), expected)
    widened = weight(backend, np.zeros(len(wanted)), dtype)
    tlx_optim.SGD(1.0, kernel="generated").apply_gradients([(rounded, widened)])
    assert_array_equal(backend.to_numpy(widened), -backend.to_numpy(rounded))


def test_native_kernels_are_refused(backend):
    with pytest.raises(ValueError, match="kernel='native' cannot update"):
        apply(
            tlx_optim.Adam(kernel="native"),
            backend,
            [[1]],
            [weight(backend, [1], "float16")],
            "float16",
        )


@slow_on_ops
@pytest.mark.parametrize("kernel", ["generated", "ops"])
def test_an_overwritten_weight_forgets_its_residual(backend, kernel):
    optimizer, w = tlx_optim.SGD(1.0, kernel=kernel), weight(backend, [1000, 1], "float16")
    apply(optimizer, backend, [[0.2, np.nan]], [w], "float16")
    backend.write(w, np.zeros(2, "float32"))
    apply(optimizer, backend, [[0, 0]], [w], "float16")
    assert_array_equal(backend.to_numpy(w), [0, 0])
