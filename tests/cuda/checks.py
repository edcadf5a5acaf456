"""What every path must do on a device. The oracle is the NumPy backend in float64."""

from functools import partial

import numpy as np
import torch

import tlx_optim
from tests.cuda import lean, small
from tests.cuda.cases import CLIPS, MATRIX_RULES, OPTIMIZERS
from tests.cuda.setting import host, never_waiting, normal
from tlx_optim.kernels.cuda.source import TILE_VALUES

# A whole tile with a part of another, and less than one.
SHAPES = [(3, TILE_VALUES // 2 + 1), (5,)]
# torch's own kernels cover these, and no half precision.
NATIVE = (
    *("SGD", "Momentum", "Adagrad", "Adam", "AdamW", "AMSGrad"),
    *("RMSprop", "Adadelta", "Adamax", "Nadam"),
)


def run_both(setting, build, weights, steps, between=lambda optimizer, step: None):
    """Apply each list of gradients in `steps`. Returns the optimizer and the oracle's weights."""
    expected = list(map(host, weights))
    ours, oracle = build(kernel=setting.kernel), build(kernel="ops", backend="numpy")
    for step, grads in enumerate(steps):
        before = list(map(host, grads))
        between(ours, step)
        between(oracle, step)
        ours.apply_gradients(zip(grads, weights))
        oracle.apply_gradients(zip(before, expected))
        np.testing.assert_equal(list(map(host, grads)), before)
    assert ours.explain().splitlines()[1].startswith(setting.kernel), ours.explain()
    if setting.kernel == "generated":
        assert "Triton" in ours.explain(), ours.explain()
    return ours, expected


def assert_same(found, expected, start, tolerance=2e-5):
    for a, b, origin in zip(found, expected, start):
        error, moved = np.abs(a - b).max(initial=0), np.abs(b - origin).max(initial=0)
        assert error <= tolerance * moved, f"off by {error:.3g} after moving {moved:.3g}"


def random_steps(setting, shapes, dtype="float32"):
    for step in range(setting.steps):
        yield [setting.tensor(grad, dtype) for grad in normal(shapes, 1 + step)]


def parity(setting, build, dtype="float32", shapes=SHAPES):
    weights = [setting.weight(array, dtype) for array in normal(shapes, 0, 0.01)]
    start = list(map(host, weights))

    def lower_the_rate(optimizer, step):
        optimizer.lr = 0.1 / (1 + step // 2)

    steps = random_steps(setting, shapes, dtype)
    ours, expected = run_both(setting, build, weights, steps, lower_the_rate)
    found = list(map(host, weights))
    if dtype in ("float16", "bfloat16"):
        residuals = [each["slots"]["residual"] for each in ours.state_dict()["weights"]]
        found = [weight + residual for weight, residual in zip(found, residuals)]
        for weight, whole in zip(weights, found):
            assert torch.equal(weight, setting.tensor(whole, dtype)), "not the nearest value"
    assert_same(found, expected, start, 1e-11 if dtype == "float64" else 2e-5)


def odd_memory(setting):
    """An unaligned view, another memory order, no axes and no elements."""
    size, build = TILE_VALUES + 3, OPTIMIZERS["Adam"]
    buffer = setting.tensor(np.zeros(size + 2))
    weights = [
        buffer[1:-1].requires_grad_(),
        setting.tensor(np.zeros((4, 3))).T.requires_grad_(),
        setting.weight(0.0),
        setting.weight(np.zeros((0, 2))),
    ]
    start = list(map(host, weights))
    steps = random_steps(setting, [weight.shape for weight in weights])
    _, expected = run_both(setting, build, weights, steps)
    assert_same(map(host, weights), expected, start)
    assert buffer[0] == buffer[-1] == 0, "wrote outside the weight"


def sums_over_weights(setting):
    """A gradient that repeats makes Prodigy's estimate grow, by the ratio of two sums."""
    weights = [setting.weight(array) for array in normal(SHAPES, 0, 0.01)]
    start, grads = list(map(host, weights)), next(random_steps(setting, SHAPES))
    build = partial(OPTIMIZERS["Prodigy"], d_coef=30.0)
    ours, expected = run_both(setting, build, weights, [grads] * 3)
    assert ours.d > 2 * ours.d0
    assert_same(map(host, weights), expected, start)


def new_storage(setting):
    weight = setting.weight(np.zeros(5))
    optimizer = tlx_optim.SGD(1.0, kernel=setting.kernel)
    optimizer.apply_gradients([(setting.tensor(np.ones(5)), weight)])
    old, weight.data = weight.data, weight.data.clone()
    optimizer.apply_gradients([(setting.tensor(np.ones(5)), weight)])
    np.testing.assert_equal([host(old), host(weight)], [np.full(5, -1.0), np.full(5, -2.0)])


def nonfinite(setting, build, dtype="float32"):
    weights = [setting.weight(np.full(4, 0.5), dtype) for _ in range(2)]
    grads = [setting.tensor(g, dtype) for g in ([np.nan, np.inf, -np.inf, 1], [1, 2, 3, 4])]
    _, expected = run_both(setting, build, weights, [grads])
    rtol = 1e-5 if dtype == "float32" else 1e-2
    np.testing.assert_allclose(list(map(host, weights)), expected, rtol=rtol)


def huge_norm(setting, dtype, size):
    weight = setting.weight([0, 0], dtype)
    optimizer = tlx_optim.SGD(1.0, grad_clip=tlx_optim.ClipGradByNorm(5), kernel=setting.kernel)
    optimizer.apply_gradients([(setting.tensor([3 * size, 4 * size], dtype), weight)])
    np.testing.assert_allclose(host(weight), [-3, -4], rtol=1e-6)


def version_counters(setting):
    weight = setting.weight([1.0, 2.0])
    stale = (weight * weight).sum()
    tlx_optim.Adam(kernel=setting.kernel).apply_gradients([(setting.tensor([1, 1]), weight)])
    with np.testing.assert_raises_regex(RuntimeError, "modified by an inplace operation"):
        stale.backward()


def never_waits(setting, build):
    weights = [setting.weight(array) for array in normal(SHAPES, 0)]
    pairs = list(zip(next(random_steps(setting, SHAPES)), weights))
    optimizer = build(grad_clip=CLIPS["global norm"], kernel=setting.kernel)
    optimizer.apply_gradients(pairs)
    with never_waiting(setting):
        optimizer.apply_gradients(pairs)


def one_kernel_for_all_numbers(setting):
    from tlx_optim.kernels.cuda.compiler import compiled

    def change(optimizer, step):
        optimizer.lr, optimizer.beta_1, optimizer.weight_decay = 0.1 / (1 + step), step / 4, step
        sources.append(compiled.cache_info().currsize)

    sources, weights = [], [setting.weight(np.zeros(3))]
    steps = [[setting.tensor(grad)] for grad in normal([3, 3, 3], 0)]
    _, expected = run_both(setting, OPTIMIZERS["Adam"], weights, steps, change)
    assert_same(map(host, weights), expected, [0])
    assert sources[2] == compiled.cache_info().currsize


def averages_and_stats(setting):
    weight = setting.weight([0.0, 0.0])
    optimizer = tlx_optim.SGD(1.0, ema=0.75, stats=True, kernel=setting.kernel)
    optimizer.apply_gradients([(setting.tensor([3, 4]), weight)])
    with optimizer.averaged():
        np.testing.assert_equal(host(weight), [-0.75, -1])
    np.testing.assert_equal(host(weight), [-3, -4])
    assert optimizer.stats() == {"0": {"weight_norm": 0, "grad_norm": 5, "update_norm": 5}}


def checks(kernel, on_a_card):
    """Each check of a path by name, as a function of a `Setting`."""
    native = kernel == "native"
    optimizers = {name: OPTIMIZERS[name] for name in (NATIVE if native else OPTIMIZERS)}
    with_norms = OPTIMIZERS["Adam" if native else "Lamb"]
    found = {name: partial(parity, build=build) for name, build in optimizers.items()}
    for name, clip in CLIPS.items():
        build = partial(OPTIMIZERS["Momentum"], grad_clip=clip)
        found[f"clip by {name}"] = partial(parity, build=build)
        found[f"NaN through a clip by {name}"] = partial(nonfinite, build=build)
    for name, build in optimizers.items():
        found[f"NaN through {name}"] = partial(nonfinite, build=build)
    for dtype in ("float64", *(() if native else ("float16", "bfloat16"))):
        found[dtype] = partial(parity, build=with_norms, dtype=dtype)
        found[f"NaN in {dtype}"] = partial(nonfinite, build=OPTIMIZERS["SGD"], dtype=dtype)
    found["a huge float32 norm"] = partial(huge_norm, dtype="float32", size=1e30)
    found["a huge float64 norm"] = partial(huge_norm, dtype="float64", size=1e200)
    found["never waits"] = partial(never_waits, build=with_norms)
    others = [odd_memory, new_storage, version_counters]
    if kernel == "ops":
        found |= {name: partial(parity, build=build) for name, build in MATRIX_RULES.items()}
        others += [averages_and_stats]
    if kernel == "generated":
        others += [global_norms, one_kernel_for_all_numbers]
    if not native:
        found |= small.checks()
        others += [sums_over_weights]
    found |= lean.checks(kernel, on_a_card)
    return found | {check.__name__.replace("_", " "): check for check in others}


def global_norms(setting):
    """Of each order, over several kernels, and over more parts than are joined at once."""
    shapes = [(2100 * TILE_VALUES + 1 if setting.device != "cpu" else 70,), (3,), (0,), (9,)]
    dtypes = "float32", "bfloat16", "float32", "float64"
    grads = list(map(setting.tensor, normal(shapes, 0), dtypes))
    weights = [torch.zeros_like(grad).requires_grad_() for grad in grads]
    for order in (1, 2, np.inf):
        clip = tlx_optim.ClipByGlobalNorm(1.0, order)
        optimizer = tlx_optim.SGD(grad_clip=clip, kernel=setting.kernel)
        optimizer.apply_gradients(zip(grads, weights))
        expected = np.linalg.norm(np.concatenate(list(map(host, grads))), order)
        np.testing.assert_allclose(optimizer.grad_norm, expected, rtol=1e-12)
        optimizer.apply_gradients(zip([grads[0] * np.nan, *grads[1:]], weights))
        assert np.isnan(optimizer.grad_norm)
