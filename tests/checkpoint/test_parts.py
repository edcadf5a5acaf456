"""Parts of a model: `skip=` and `trainable_only=`."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import tlx_optim
from tests.helpers.porting_kits import BatchNorm, Dense, kit
from tests.helpers.support import FRAMEWORKS
from tlx_optim.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.checkpoint.test_parts")
X = torch.tensor(np.random.default_rng(0).normal(size=(5, 4)).astype("float32"))


def values(model):
    return {name: tensor.float().numpy().copy() for name, tensor in model.state_dict().items()}


def train(model, opt, steps=2):
    for _ in range(steps):
        opt.step(model(X).square().mean())


def classifier(classes, name="head"):
    return nn.Sequential(
        OrderedDict({"body": nn.Linear(4, 4), name: nn.Sequential(nn.Linear(4, classes))})
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize(
    ("name", "skip"),
    [
        ("head", ["head"]),
        ("head", ["head.*"]),
        ("head", ("*.0.weight", "head.0.bias")),
        ("fc", ["head", "fc"]),
    ],
)
def test_a_new_head_keeps_its_weights_and_its_state(path, name, skip):
    source, target = classifier(9), classifier(2, name)
    old, new = (tlx_optim.Adam(0.1, params=model) for model in (source, target))
    train(source, old, 3)
    train(target, new, 1)
    head, own = values(target[1]), new.state_dict()["weights"]
    tlx_optim.save(path, old, source)
    report = tlx_optim.load(path, new, target, skip=skip)
    np.testing.assert_equal((values(target.body), values(target[1])), (values(source.body), head))
    np.testing.assert_equal(new.state_dict()["weights"], old.state_dict()["weights"][:2] + own[2:])
    assert [row.name for row in report.tensors] == ["body.weight", "body.bias"]
    assert "file's 'head.0.weight', 'head.0.bias'" in report.notes[0]
    assert f"model's '{name}.0.weight', '{name}.0.bias'" in report.notes[1]
    train(target, new)
    assert [weight["count"] for weight in new.state_dict()["weights"]] == [5, 5, 3, 3]


def test_a_new_head_trains_under_an_optimizer_that_has_not_met_it(path):
    source, target, old, new = classifier(9), classifier(2), tlx_optim.Adam(), tlx_optim.Adam()
    for model, opt in ((source, old), (target, new)):
        if model is target:
            tlx_optim.load(path, new, target, skip=["head"])
        weights = list(model.parameters())
        opt.apply_gradients(zip(opt.gradient(model(X).sum(), weights), weights))
        tlx_optim.save(path, opt, model)
    assert [weight["count"] for weight in new.state_dict()["weights"]] == [2, 2, 1, 1]


@pytest.mark.parametrize(
    ("skip", "error", "message"),
    [
        ("head", TypeError, "must be a list of name patterns"),
        (["haed.0"], ValueError, "matches nothing in the file or the model. Did you mean 'head.0'"),
        (["*"], ValueError, "every tensor"),
        (None, ValueError, r"'head.0.weight' has the shape \(9, 4\).*skip="),
    ],
)
def test_bad_patterns_are_refused(path, skip, error, message):
    tlx_optim.save(path, None, classifier(9))
    with pytest.raises(error, match=message):
        tlx_optim.load(path, None, classifier(2), skip=skip)


class Adapted(nn.Module):
    def __init__(self, base_seed=0):
        super().__init__()
        self.down, self.up = nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)
        with torch.random.fork_rng():
            torch.manual_seed(base_seed)
            self.base = nn.Linear(4, 4).requires_grad_(False)
            self.mix = nn.MultiheadAttention(4, 2).requires_grad_(False)
        self.norm = nn.BatchNorm1d(4).requires_grad_(False)

    def forward(self, x):
        x = self.base(x) + self.up(self.down(x))
        return self.norm(x + self.mix(x, x, x)[0])[:2]


@pytest.mark.parametrize("with_probe", [False, True])
def test_adapters_resume_exactly(path, with_probe):
    runs = [(model, tlx_optim.AdamW(0.1, params=model)) for model in (Adapted(), Adapted())]
    probes = [(lambda model=model: model(X)) if with_probe else None for model, _ in runs]
    train(*runs[0])
    tlx_optim.save(path, *runs[0][::-1], trainable_only=True, probe=probes[0])
    assert {key[6:] for key in load_file(path) if key.startswith("model/")} == {
        "down.weight",
        "up.weight",
        *(f"norm.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")),
    }
    report = tlx_optim.load(path, *runs[1][::-1], probe=probes[1])
    assert "were frozen and are not in the file" in str(report)
    for run in runs:
        train(*run)
    np.testing.assert_equal(values(runs[1][0]), values(runs[0][0]))


def test_adapters_on_another_base_are_refused(path, tmp_path):
    tlx_optim.save(path, None, Adapted(), trainable_only=True)
    tlx_optim.load(path, None, Adapted().bfloat16())
    other = Adapted(base_seed=1)
    before = values(other)
    with pytest.raises(ValueError, match=r"frozen 'base.weight', 'base.bias', .*allow=..base"):
        tlx_optim.load(path, None, other)
    np.testing.assert_equal(values(other), before)
    assert "base.weight" in tlx_optim.load(path, None, other, allow=["base"]).notes[0]
    tlx_optim.save(tmp_path / "other", None, other, trainable_only=True)
    assert main(["diff", str(path), str(path)]) == main(["inspect", str(path)]) == 0
    assert main(["diff", str(path), str(tmp_path / "other")]) == 1


def test_a_weight_that_was_trained_and_then_frozen_stays_in_the_file(path):
    model = classifier(2)
    opt = tlx_optim.Adam(params=model)
    train(model, opt)
    model.body.requires_grad_(False)
    tlx_optim.save(path, opt, model, trainable_only=True)
    assert "model/body.weight" in load_file(path)


def test_a_model_with_nothing_to_train_is_refused(path):
    with pytest.raises(ValueError, match="every weight is frozen"):
        tlx_optim.save(path, None, classifier(2).requires_grad_(False), trainable_only=True)


FREEZE = {
    "torch": lambda layer: layer.requires_grad_(False),
    "tensorflow": lambda layer: setattr(layer, "trainable", False),
    "paddle": lambda layer: [setattr(x, "stop_gradient", True) for x in layer.parameters()],
    "mindspore": lambda layer: [setattr(x, "requires_grad", False) for x in layer.get_parameters()],
    "mlx": lambda layer: layer.freeze(),
}


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if name in FREEZE])
def test_adapters_cross_to_another_framework_that_has_the_base(path, tmp_path, name):
    specs = [("base", Dense(4, 4)), ("adapter", Dense(4, 4)), ("norm", BatchNorm(4, 0))]
    source, target = kit(name).build(specs, seed=0), kit("torch").build(specs, seed=1)
    tlx_optim.save(tmp_path / "base", None, source)
    tlx_optim.load(tmp_path / "base", None, target, skip=["adapter", "norm"])
    FREEZE[name](source.base)
    tlx_optim.save(path, None, source, trainable_only=True)
    assert not any("base" in key for key in load_file(path))
    tlx_optim.load(path, None, target)
    expected = kit(name).output(source, X.numpy())
    np.testing.assert_allclose(kit("torch").output(target, X.numpy()), expected, atol=1e-5)


def test_a_new_head_may_have_a_group_of_its_own(path):
    source, target = classifier(9), classifier(2)
    train(source, old := tlx_optim.Adam(0.1, params=source))
    new = tlx_optim.Adam(0.1, params=tlx_optim.groups(target, {"head.*": {"lr_scale": 10}}))
    tlx_optim.save(path, old, source)
    assert len(tlx_optim.load(path, new, target, skip=["head"]).notes) == 2
    state = new.state_dict()
    assert state["groups"] == [{}, {"lr_scale": 10}]
    assert [(x["group"], x["count"]) for x in state["weights"]] == [(0, 2)] * 2 + [(1, 0)] * 2


def test_a_skipped_head_is_not_written_through_a_tie(path):
    source, target = classifier(4), classifier(4)
    target.head[0].weight = target.body.weight
    before = values(target.head)
    tlx_optim.save(path, None, source)
    with pytest.raises(ValueError, match="no place for 'body.weight'"):
        tlx_optim.load(path, None, target, skip=["head"])
    np.testing.assert_equal(values(target.head), before)
