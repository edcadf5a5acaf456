"""Muon, Adafactor, Lion, RAdam and schedule-free AdamW, beside the library's other features.

tests/rules/test_parity.py holds their arithmetic to the oracles.
"""

import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import apply, create, python, snapshot, values, weight

NAMES = ["Muon", "Adafactor", "Lion", "RAdam", "ScheduleFreeAdamW"]
START, *STEPS = [
    [np.random.default_rng(seed).normal(size=shape) for shape in [(4, 6), (4, 6), (5,)]]
    for seed in range(9)
]

each_optimizer = pytest.mark.parametrize("name", NAMES)
# These two compile for each shape and dtype.
sampled = pytest.mark.exhaustive(
    when=lambda backend, name, **_: (
        backend == "tensorflow" or (backend in ("jittor", "jax") and name != "Muon")
    )
)


def trained(backend, optimizer, weights, steps=STEPS, dtype="float32"):
    for grads in steps:
        apply(optimizer, backend, grads, weights, dtype)
    return values(backend, weights)


def fresh(backend, dtype="float32"):
    return [weight(backend, start, dtype) for start in START]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Muon", {"scale": "frobenius"}),
        ("Muon", {"ns_steps": 2.5}),
        ("Muon", {"ns_steps": 1000}),
        ("Muon", {"ns_coefficients": (1, 2)}),
        ("Muon", {"split": 0}),
        ("Adafactor", {"eps": 1e-3}),
        ("Adafactor", {"eps": (-1, 1e-3)}),
        ("Adafactor", {"beta_2_decay": 0.8}),
        ("ScheduleFreeAdamW", {"beta_1": 0}),
        ("ScheduleFreeAdamW", {"warmup_steps": -1}),
    ],
)
def test_bad_arguments_are_named(name, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tlx_optim.create(name, **options)


@sampled
@each_optimizer
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_float32(backend, name, dtype):
    if backend.name == "numpy":
        import ml_dtypes  # noqa: F401
    half = fresh(backend, dtype)
    full = [weight(backend, start) for start in values(backend, half)]
    steps = [[np.round(grad * 8) / 8 for grad in grads] for grads in STEPS]
    options = {"weight_decay": 0.1, "grad_clip": tlx_optim.ClipByGlobalNorm(1.0), "ema": 0.5}
    optimizers = [create(name, 1e-3, **options) for _ in range(2)]
    found = trained(backend, optimizers[0], half, steps, dtype)
    wanted = trained(backend, optimizers[1], full, steps)
    states = [optimizer.state_dict()["weights"] for optimizer in optimizers]
    for rounded, exact, ours, theirs in zip(found, wanted, *states):
        assert_allclose(rounded + ours["slots"]["residual"], exact, atol=1e-6)
        assert_allclose(ours["slots"]["ema"], theirs["slots"]["ema"], atol=1e-6)


@sampled
@each_optimizer
def test_a_folded_clip_equals_clipping_first(backend, name):
    clips = tlx_optim.ClipGradByNorm(1), tlx_optim.ClipByGlobalNorm(1), tlx_optim.ClipGradByValue()
    for clip in clips:
        found = trained(backend, create(name, 0.1, grad_clip=clip), fresh(backend))
        wanted = trained(backend, create(name, 0.1), fresh(backend), map(clip, STEPS))
        assert_allclose(np.concatenate(found, None), np.concatenate(wanted, None), atol=5e-6)


@sampled
@each_optimizer
def test_a_resume_by_config_and_file_is_exact(backend, name, tmp_path):
    def build(weights):
        groups = [{"params": weights[:1], "lr_scale": 0.5}, {"params": weights[1:]}]
        return create(name, 0.1, params=groups, ema=0.9, weight_decay=0.1)

    whole, half, loaded = (fresh(backend) for _ in range(3))
    first, second = build(whole), build(half)
    trained(backend, first, whole)
    trained(backend, second, half, STEPS[:4])
    tlx_optim.save(tmp_path / "run.safetensors", second, half)
    third = tlx_optim.from_config(json.loads(json.dumps(second.get_config())), params=loaded)
    assert third.get_config() == second.get_config()
    tlx_optim.load(tmp_path / "run.safetensors", third, loaded)
    trained(backend, third, loaded, STEPS[4:])
    assert_equal(snapshot(third, backend, loaded), snapshot(first, backend, whole))


@each_optimizer
def test_a_pickled_optimizer_goes_on(name):
    backend, optimizer = tlx_optim.get_backend("numpy"), create(name, 0.1, ema=0.9)
    trained(backend, optimizer, weights := fresh(backend), STEPS[:4])
    copies = pickle.loads(pickle.dumps((optimizer, weights)))
    assert_equal(trained(backend, *copies), trained(backend, optimizer, weights))


@each_optimizer
def test_a_hyperparameter_may_change_between_steps(name):
    backend = tlx_optim.get_backend("numpy")
    weights, others, optimizer = fresh(backend), fresh(backend), create(name, 0.1)
    state = optimizer.state_dict()
    for decay, grads in zip([0, 0, 0.1, 0.2, 0, 0.3], STEPS):
        other = create(name)
        other.load_state_dict(state)
        optimizer.weight_decay = other.weight_decay = decay
        assert_equal(
            trained(backend, optimizer, weights, [grads]), trained(backend, other, others, [grads])
        )
        state = other.state_dict()


def test_adafactors_least_gradient_follows_the_dtype():
    import torch

    for dtype in (torch.float32, torch.float64):
        ours, theirs = (torch.nn.Parameter(torch.ones(2, 2, dtype=dtype)) for _ in range(2))
        theirs.grad = torch.full_like(theirs, 1e-8)
        torch.optim.Adafactor([theirs]).step()
        tlx_optim.Adafactor().apply_gradients([(theirs.grad, ours)])
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)


def test_muon_is_near_torchs_and_keeps_float32_under_autocast():
    import torch

    torch.manual_seed(0)
    start, *grads = torch.randn(101, 48, 32)
    ours, under_autocast, theirs = (torch.nn.Parameter(start.clone()) for _ in range(3))
    native = torch.optim.Muon([theirs], 0.01, adjust_lr_fn="match_rms_adamw")
    first, second = (tlx_optim.Muon(0.01, weight_decay=0.1) for _ in range(2))
    for theirs.grad in grads:
        native.step()
        first.apply_gradients([(theirs.grad, ours)])
        with torch.autocast("cpu"):
            second.apply_gradients([(theirs.grad, under_autocast)])
    assert (ours - theirs).norm() < 0.01 * (ours - start).norm()
    assert torch.equal(ours, under_autocast)


@pytest.mark.parametrize(("shape", "lr"), [((2, 8), 0.05), ((8, 2), 0.1)])
def test_muons_spectral_scale_is_the_original_without_its_floor(shape, lr):
    import torch

    from benchmarks.peers.muon import in_the_weights_dtype

    ours, theirs = (torch.nn.Parameter(torch.zeros(shape)) for _ in range(2))
    theirs.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with in_the_weights_dtype():
        torch.optim.Muon([theirs], lr, adjust_lr_fn="original").step()
    tlx_optim.Muon(0.1, scale="spectral").apply_gradients([(theirs.grad, ours)])
    torch.testing.assert_close(ours, theirs)


def test_muon_keeps_float32_under_paddles_auto_cast():
    import paddle

    backend = tlx_optim.get_backend("paddle")
    wanted = trained(backend, create("Muon", 0.1), fresh(backend))
    with paddle.amp.auto_cast(dtype="bfloat16"):
        assert_equal(trained(backend, create("Muon", 0.1), fresh(backend)), wanted)


def test_a_group_with_another_algorithm_shares_the_clip_and_the_checkpoint(backend, tmp_path):
    def build(weights):
        groups = [
            {"params": weights[:1]},
            {"params": weights[1:], "optimizer": "adamw", "eps": 0.1},
        ]
        return tlx_optim.Lion(0.1, weight_decay=0.2, grad_clip=clip, params=groups)

    clip, weights, apart = tlx_optim.ClipByGlobalNorm(1), fresh(backend), fresh(backend)
    trained(backend, optimizer := build(weights), weights, STEPS[:4])
    tlx_optim.save(tmp_path / "run.safetensors", optimizer, weights)
    assert optimizer.get_config()["groups"][1] == {
        "params": [1, 2],
        "optimizer": "AdamW",
        "eps": 0.1,
    }
    for loader in (
        lambda x: tlx_optim.from_config(optimizer.get_config(), params=x),
        lambda _: tlx_optim.Lion(grad_clip=clip),
    ):
        resumed = loader(weights := fresh(backend))
        tlx_optim.load(tmp_path / "run.safetensors", resumed, weights)
        found = trained(backend, resumed, weights, STEPS[4:])
        assert "as AdamW" in resumed.explain()
    clipped = list(map(clip, STEPS))
    lion, adamw = (
        tlx_optim.Lion(0.1, weight_decay=0.2),
        tlx_optim.AdamW(0.1, eps=0.1, weight_decay=0.2),
    )
    wanted = trained(backend, lion, apart[:1], [x[:1] for x in clipped])
    wanted += trained(backend, adamw, apart[1:], [x[1:] for x in clipped])
    assert_allclose(np.concatenate(found, None), np.concatenate(wanted, None), atol=2e-6)


def test_adamw_under_muon_is_muons_own():
    optimizer = tlx_optim.Muon(beta_2=0.9, params=[{"params": [np.ones(1)], "optimizer": "AdamW"}])
    assert optimizer.param_groups[0]["beta_2"] == 0.9


def test_a_users_own_lion_takes_the_name():
    """It is the example in the manual of the first release."""
    script = """
import dataclasses, warnings, numpy as np, tlx_optim

@dataclasses.dataclass(frozen=True)
class LionRule(tlx_optim.Rule):
    beta_1: float
    beta_2: float
    weight_decay: float

    def slots(self):
        return {"mean": 0.0}

    def update(self, ops, k, w, g, m):
        direction = ops.sign(self.beta_1 * m + (1 - self.beta_1) * g)
        w = w - k.lr * (direction + self.weight_decay * w)
        return w, self.beta_2 * m + (1 - self.beta_2) * g

class Lion(tlx_optim.Optimizer):
    def __init__(self, lr=1e-4, beta_1=0.9, beta_2=0.99, weight_decay=0.0, **options):
        super().__init__(LionRule(beta_1, beta_2, weight_decay), lr, **options)

warnings.simplefilter("error")
w, opt = np.zeros(1), tlx_optim.from_config(tlx_optim.create("lion", 7).get_config())
opt.apply_gradients([(np.ones(1), w)])
assert type(opt) is Lion and w == -7
try:
    tlx_optim.Lion().get_config()
except ValueError as error:
    print(error)
"""
    assert "would build __main__.Lion" in python(script).stdout
