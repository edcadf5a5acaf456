"""`slot_dtype` and `residual`: what they cost in accuracy, and that every path agrees."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.cuda.cases import OPTIMIZERS
from tests.helpers.support import BACKENDS, apply, values, weight
from tlx_optim.ir import blocks

pytestmark = pytest.mark.skipif("jittor" in BACKENDS, reason="Jittor has no small slots")

SMALL = ["bfloat16", "int8"]
# A part of a block at the end, and a weight that is too small for 8 bits.
SHAPES = [(67, 63), (5,)]
ELEMENTWISE = sorted({type(build()).__name__ for build in OPTIMIZERS.values()} - {"Optimizer"})
NUMPY = tlx_optim.get_backend("numpy")


def normal(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def train(optimizer, backend=NUMPY, dtype="float32", steps=range(3), weights=None):
    weights = weights or [weight(backend, x, dtype) for x in normal(0)]
    for step in steps:
        apply(optimizer, backend, normal(1 + step), weights, dtype)
    return weights


def flat(backend, weights):
    return np.concatenate([x.ravel() for x in values(backend, weights)]).astype(float)


def drift(found, expected, start=0):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - start)


def adam_moves(gradient, steps, **options):
    w, optimizer = np.zeros(4096, np.float32), tlx_optim.Adam(1.0, **options)
    rng, largest = np.random.default_rng(0), np.zeros(4096)
    for step in range(steps):
        before = w.copy()
        optimizer.apply_gradients([(gradient(rng.standard_normal(4096, np.float32), step), w)])
        largest = np.maximum(largest, np.abs(w - before))
    return w, largest


@pytest.mark.parametrize(("slot_dtype", "limit"), [("bfloat16", 0.03), ("int8", 0.1)])
@pytest.mark.parametrize(("signal", "spread"), [(0, 0), (0.3, 1)])
def test_a_long_noisy_run_stays_near_float32(slot_dtype, limit, signal, spread):
    means, sizes = normal(9, [4096] * 2)

    def gradient(noise, step):
        return (signal * means + noise) * np.exp(spread * sizes) * 5 ** (-step / 3000)

    small, full = (adam_moves(gradient, 3000, slot_dtype=x)[0] for x in (slot_dtype, "float32"))
    assert drift(small, full) < limit


@pytest.mark.parametrize(("spread", "limit"), [(0, 0.015), (1, 0.05), (2, 0.08)])
def test_8_bits_with_gradients_of_unlike_sizes(spread, limit):
    sizes = np.exp(spread * normal(9, [4096])[0])
    small, full = (
        adam_moves(lambda noise, step: sizes * (0.3 + noise), 1000, slot_dtype=x)[0]
        for x in ("int8", "float32")
    )
    assert drift(small, full) < limit


@pytest.mark.parametrize("size", [1e5, 1e8])
def test_a_spike_does_not_stall_its_block(size):
    def gradient(noise, step):
        noise[::64] += size * (step == 100)
        return 0.3 + noise

    small, full = (adam_moves(gradient, 1000, slot_dtype=x)[0] for x in ("int8", "float32"))
    assert drift(*(np.delete(x, np.s_[::64]) for x in (small, full))) < 0.08


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("spread", [0, 1e-4, 1, 10, 40])
def test_values_that_have_codes_keep_them_under_any_noise(dtype, spread):
    rng, ops = np.random.default_rng(0), blocks.BlockOps()
    logarithms = spread * rng.standard_normal((500, 64)) + rng.uniform(-90, 80, (500, 1))
    signs = rng.choice([-1 if dtype == "int8" else 1, 0, 1], logarithms.shape)
    with np.errstate(over="ignore"):
        given = np.float32(signs * np.exp(logarithms))
    noise = rng.integers(1 << 16, size=(2, 500, 1), dtype=np.int32)
    coded = blocks.decode(ops, *blocks.encode(ops, given, noise[0], dtype), dtype)
    assert np.isfinite(coded).all() and (np.sign(coded) * signs >= 0).all()
    assert_equal(blocks.unpack(*blocks.pack(coded, dtype)), coded)
    again = blocks.decode(ops, *blocks.encode(ops, coded, noise[1], dtype), dtype)
    ordinary = ((coded == 0) | (np.abs(coded) > 1e-36)).all(1)
    assert_equal(again[ordinary], coded[ordinary])


def test_muons_momentum_in_8_bits(backend):
    def run(backend, slot_dtype):
        optimizer = tlx_optim.Muon(0.1, use_muon=True, slot_dtype=slot_dtype)
        return flat(backend, train(optimizer, backend)), optimizer.state_dict()["weights"][0]

    (small, state), start = run(backend, "int8"), flat(NUMPY, normal(0))
    assert state["slots"]["momentum"].dtype == np.int8
    assert drift(small, run(NUMPY, "float32")[0], start) < 0.03
    assert drift(small, run(NUMPY, "int8")[0], start) < 0.003


@pytest.mark.parametrize("size", [1e2, 1e4, 1e8, 1e30])
@pytest.mark.parametrize("every", [1, 97])
def test_an_outlier_does_not_blow_up_its_neighbours(size, every):
    def gradient(noise, step):
        noise[::64] *= size if step % every == 5 % every else 1
        return noise

    small, full = (adam_moves(gradient, 300, slot_dtype=x)[1] for x in ("int8", "float32"))
    assert np.delete(small, np.s_[::64]).max() < 2 * np.delete(full, np.s_[::64]).max()


@pytest.mark.parametrize("slot_dtype", SMALL)
def test_rows_that_seldom_get_a_gradient(slot_dtype):
    periods = np.repeat(np.resize([1, 7, 150, 10**6], 256), 16)

    def gradient(noise, step):
        return noise * ((step + 1) % periods == 0)

    small, full = (adam_moves(gradient, 600, slot_dtype=x) for x in (slot_dtype, "float32"))
    assert small[1].max() < 1.2 * full[1].max() and drift(small[0], full[0]) < 0.1
    assert not small[0][periods > 600].any()


@pytest.mark.parametrize("kernel", ["generated", "ops"])
def test_a_nan_stays_out_of_its_block(kernel):
    def after_two_steps(odd_one):
        w, grad = np.zeros(4096, np.float32), np.ones(4096, np.float32)
        optimizer, grad[3] = tlx_optim.Adam(1.0, slot_dtype="int8", kernel=kernel), odd_one
        for _ in range(2):
            optimizer.apply_gradients([(grad, w)])
        return w

    expected = after_two_steps(1)
    expected[3] = np.nan
    assert_equal(after_two_steps(np.nan), expected)


@pytest.mark.exhaustive(when=lambda name, kernel, **_: kernel == "generated" and name != "Adan")
@pytest.mark.parametrize("kernel", ["generated", "ops"])
@pytest.mark.parametrize("slot_dtype", SMALL)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_elementwise_rule(name, slot_dtype, kernel):
    options = {"momentum": 0.9} if name in ("SGD", "Momentum", "LARS", "RMSprop") else {}
    optimizers = [
        tlx_optim.create(name, 0.1, weight_decay=0.01, **options, **storage)
        for storage in ({"slot_dtype": slot_dtype, "kernel": kernel}, {"kernel": "ops"})
    ]
    small, full = (flat(NUMPY, train(each, steps=range(12))) for each in optimizers)
    # A rounding can flip a sign.
    limit = {"bfloat16": 0.01, "int8": 0.05}[slot_dtype] * (4 if name == "Lion" else 1)
    assert 0 < drift(small, full, flat(NUMPY, normal(0))) < limit


@pytest.mark.exhaustive(
    when=lambda backend, kernel, slot_dtype: (
        backend not in ("numpy", "torch")
        and (kernel, slot_dtype)
        != ("ops" if backend in ("paddle", "mindspore") else "generated", "int8")
    )
)
@pytest.mark.parametrize("kernel", ["generated", "ops"])
@pytest.mark.parametrize("slot_dtype", SMALL)
def test_every_path_rounds_alike_and_resumes_exactly(backend, kernel, slot_dtype):
    def build(kernel):
        return tlx_optim.AdamW(0.1, weight_decay=0.1, slot_dtype=slot_dtype, kernel=kernel)

    weights = train(first := build(kernel), backend, steps=range(2))
    copies = [weight(backend, x) for x in values(backend, weights)]
    (second := build(kernel)).load_state_dict(first.state_dict())
    runs = [
        train(*x, steps=[2], weights=w)
        for *x, w in [(first, backend, weights), (second, backend, copies)]
    ]
    found = flat(backend, runs[0])
    assert_equal(flat(backend, runs[1]), found)
    assert_equal(second.state_dict(), first.state_dict())
    # A difference in the last bit now and then changes a rounding.
    assert np.mean(np.abs(found - flat(NUMPY, train(build("ops")))) > 1e-5) < 0.002


@pytest.mark.exhaustive(when=lambda backend, dtype: dtype == "float16" and backend != "torch")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_with_no_residual_small_updates_still_add_up(backend, dtype):
    gap = {"bfloat16": 2.0**-7, "float16": 2.0**-10}[dtype]
    if (backend.name, dtype) == ("numpy", "bfloat16"):
        import ml_dtypes  # noqa: F401 (it gives NumPy the dtype)
    w, optimizer = (
        weight(backend, np.full(1000, 1.5), dtype),
        tlx_optim.SGD(gap / 20, residual=False),
    )
    for _ in range(40):
        apply(optimizer, backend, [np.ones(1000)], [w], dtype)
    gaps = (1.5 - flat(backend, [w])) / gap
    assert abs(gaps.mean() - 2) < 0.01 and np.abs(gaps - 2).max() <= 2
    assert optimizer.state_dict()["weights"][0]["slots"] == {}


@pytest.mark.parametrize("kernel", ["generated", "ops"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_rounded_weight_is_a_neighbour_of_its_float32_value(dtype, kernel):
    import torch

    kind, rng = getattr(torch, dtype), np.random.default_rng(0)
    sizes = rng.standard_normal(20000) * 2.0 ** rng.integers(-28, 14, 20000)
    powers = 2.0 ** np.arange(-20, 15) * np.array([[1 - 1e-4], [1], [1 + 1e-4]])
    exact = torch.tensor(
        [*sizes, *powers.ravel(), 0, np.inf, -np.inf, np.nan, 65510], dtype=torch.float32
    )
    w = torch.zeros(len(exact), dtype=kind, requires_grad=True)
    tlx_optim.SGD(1.0, residual=False, kernel=kernel).apply_gradients([(-exact, w)])
    near = exact.to(kind)
    other = torch.nextafter(near, torch.where(exact > near, np.inf, -np.inf).to(kind))
    other = torch.where((exact == near) | other.isinf() | near.isinf(), near, other)
    assert ((w == near) | (w == other) | (w.isnan() & exact.isnan())).all()
    # The farther one is taken as often as the distance to the nearer one says.
    shares = ((exact - near) / (other.float() - near))[:20000].nan_to_num()
    assert_allclose((w != near)[:20000].float().mean(), shares.mean(), rtol=0.04)


@pytest.mark.parametrize(("slot_dtype", "size"), [("bfloat16", 4), ("int8", 2.125)])
def test_bytes_a_value(slot_dtype, size):
    import torch

    w = torch.zeros(128, 64, requires_grad=True)
    optimizer = tlx_optim.Adam(params=[w], slot_dtype=slot_dtype)
    optimizer.apply_gradients([(torch.ones_like(w), w)])
    held = [x for key, x in tlx_optim.to_native(optimizer).state[w].items() if key != "step"]
    for slots in (held, optimizer.state_dict()["weights"][0]["slots"].values()):
        assert sum(x.nbytes for x in slots) == size * w.numel()


def slot_dtypes(optimizer, shape=(64, 64)):
    optimizer.apply_gradients([(np.ones(shape, "float32"), np.ones(shape, "float32"))])
    slots = optimizer.state_dict()["weights"][0]["slots"]
    return {name: x.dtype.name for name, x in slots.items() if "." not in name}


@dataclass(frozen=True)
class OwnRule(tlx_optim.Rule):
    def slots(self):
        return dict.fromkeys(["signed", "squares", "lerped", "kept"], 0.0)

    def exact_slots(self):
        return ("kept",)

    def update(self, ops, k, w, g, signed, squares, lerped, kept):
        squares, lerped = 0.9 * squares + 0.1 * g * g, lerped + 0.1 * (g**2 - lerped)
        return w - signed / (ops.sqrt(squares + lerped) + 1) - kept, signed + g, squares, lerped, g


def test_which_slots_are_small():
    def found(name, shape=(64, 64), **options):
        return slot_dtypes(
            tlx_optim.create(name, slot_dtype="int8", kernel="ops", **options), shape
        )

    assert found("Adam", ema=0.9) == {"mean": "int8", "mean_square": "uint8", "ema": "float32"}
    assert found("Adam", (4095,)) == {"mean": "float32", "mean_square": "float32"}
    assert found("ScheduleFreeAdamW") == {"z": "float32", "mean_square": "uint8"}
    assert found("Ftrl") == {"accumulator": "uint8", "linear": "float32"}
    assert list(found("Muon").values()) == ["int8"]
    own = slot_dtypes(tlx_optim.Optimizer(OwnRule(), slot_dtype="int8", kernel="ops"))
    assert own == {"signed": "int8", "squares": "uint8", "lerped": "uint16", "kept": "float32"}
    with pytest.warns(UserWarning, match="saves nothing.*RMSprop has no slot"):
        assert set(found("RMSprop", centered=True).values()) == {"float32"}


def test_a_weight_in_another_memory_order_has_the_same_blocks():
    rows, columns = (
        train(tlx_optim.Adam(0.1, slot_dtype="int8"), weights=[order(x) for x in normal(0)])
        for order in (np.ascontiguousarray, np.asfortranarray)
    )
    assert_allclose(columns[0], rows[0], atol=1e-6)


def test_the_number_of_threads_does_not_matter(monkeypatch):
    def run(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        (w,), optimizer = normal(0, [600_001]), tlx_optim.Adam(slot_dtype="int8")
        for seed in (1, 2):
            optimizer.apply_gradients(zip(normal(seed, [600_001]), [w]))
        return w

    assert_equal(run("1"), run("2"))


def test_averages_statistics_and_a_skipped_step():
    def run(**storage):
        optimizer = tlx_optim.ScheduleFreeAdamW(
            0.1, stats=True, on_nonfinite="skip", kernel="ops", **storage
        )
        weights = train(optimizer)
        apply(optimizer, NUMPY, [np.full(shape, np.nan) for shape in SHAPES], weights)
        with optimizer.averaged():
            return flat(NUMPY, weights), optimizer.stats()["0"]["update_norm"]

    (small, small_norm), (full, full_norm) = run(slot_dtype="int8"), run()
    assert drift(small, full, flat(NUMPY, normal(0))) < 0.02
    assert_allclose(small_norm, full_norm, rtol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slot_dtype": "float16"}, "slot_dtype.*bfloat16"),
        ({"slot_dtype": "int8", "sparse": "rows"}, 'use slot_dtype="bfloat16"'),
        (
            {"params": [{"params": [np.zeros(1)], "slot_dtype": "int8"}]},
            "cannot be set for one parameter group",
        ),
        ({"slot_dtype": "bfloat16", "kernel": "native", "backend": "numpy"}, "cannot update"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        train(tlx_optim.Adam(**options))


def test_the_config_holds_the_choices():
    config = tlx_optim.Adam(slot_dtype="int8", residual=False).get_config()
    assert (config["slot_dtype"], config["residual"]) == ("int8", False)
    assert slot_dtypes(tlx_optim.from_config(config))["mean"] == "int8"
