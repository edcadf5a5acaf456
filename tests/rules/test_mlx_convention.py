"""`convention="mlx"` against `mlx.optimizers`. test_from_mlx.py has the other shapes of weight."""

import numpy as np
import pytest

import tlx_optim
from tests.helpers import mlx_runs
from tests.helpers import native_runs as runs
from tests.helpers.support import BACKENDS, seen

pytestmark = pytest.mark.skipif("mlx" not in BACKENDS, reason="MLX is the oracle")


@pytest.mark.exhaustive(
    when=lambda backend, case: backend not in ("torch", "mlx") and case != "Adam"
)
@pytest.mark.parametrize("case", mlx_runs.NATIVE)
def test_follows_mlx(backend, case):
    got = runs.run_case(case, "mlx", backend, runs.quick_kernel(backend, case[:4]), mlx_runs.OURS)
    runs.assert_follows(got, mlx_runs.reference(case))


@pytest.mark.parametrize("case", ["Momentum, dampening", "RMSprop", "AdamW"])
def test_native_kernels_follow_it(case):
    got = runs.run_case(case, "mlx", tlx_optim.get_backend("paddle"), "native", mlx_runs.OURS)
    runs.assert_follows(got, mlx_runs.reference(case))


def test_muon_takes_every_matrix_and_leaves_only_a_named_group_to_adamw():
    import torch

    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4))
    opt = tlx_optim.Muon(params=model, convention="mlx")
    opt.step(model(torch.arange(9)).sum())
    rules = {name: rule for name, (rule, _) in seen(opt).items()}
    assert rules == {"0.weight": "Muon", "1.weight": "Muon", "1.bias": "AveragedMomentum"}
    for group in {"use_muon": False}, {"optimizer": "AdamW"}:
        w = np.zeros(1)
        opt = tlx_optim.Muon(1.0, params=[{"params": [w], **group}], convention="mlx")
        opt.apply_gradients([(np.ones(1), w)])
        assert w == pytest.approx(-0.1 / 0.001**0.5)  # With a bias correction it would be -1.


def test_a_config_keeps_the_bias_correction():
    for given, kept in (None, False), (True, True):
        config = tlx_optim.AdamW(bias_correction=given, convention="mlx").get_config()
        assert tlx_optim.from_config(config).bias_correction is kept


@pytest.mark.parametrize("name", ["Nadam", "RAdam", "Lamb", "LARS", "Ftrl", "Adan", "AdEMAMix"])
def test_an_optimizer_that_mlx_lacks_is_an_error(name):
    with pytest.raises(ValueError, match="no 'mlx' convention"):
        tlx_optim.create(name, convention="mlx")
