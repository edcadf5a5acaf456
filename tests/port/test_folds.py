"""Layers load into layers of another form: under a norm or not, with a bias or without."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.utils import parametrizations

import tlx_optim
from tlx_optim.interface.registry import find_backend

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
NORMS = {
    f"{form} {norm}": getattr(module, norm)
    for form, module in [("old", nn.utils), ("new", parametrizations)]
    for norm in ("weight_norm", "spectral_norm")
}


def plain(layer):
    return layer


def in_torch(normed=plain, seed=0):
    torch.manual_seed(seed)
    conv, up, last = map(normed, [nn.Conv1d(3, 5, 2), nn.ConvTranspose1d(5, 2, 3), nn.Linear(5, 6)])
    model = nn.Sequential(conv, nn.Tanh(), up, last)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.rand_like(weight))
        model(torch.tensor(X))  # A power iteration.
    return model.eval()


def in_paddle(paddle, normed=plain):
    nn = paddle.nn
    conv, up, last = map(normed, [nn.Conv1D(3, 5, 2), nn.Conv1DTranspose(5, 2, 3), nn.Linear(5, 6)])
    model = nn.Sequential(conv, nn.Tanh(), up, last)
    model(paddle.to_tensor(X))
    model.eval()
    return model


def in_keras(keras):
    layers, swap = keras.layers, lambda: keras.layers.Permute((2, 1))
    middle = [layers.Conv1D(5, 2, activation="tanh"), layers.Conv1DTranspose(2, 3)]
    return keras.Sequential([keras.Input([3, 4]), swap(), *middle, swap(), layers.Dense(6)])


def call(model):
    return model(find_backend(model).from_numpy(X))


def assert_agree(*models):
    found, wanted = (find_backend(x).to_numpy(call(x)) for x in models)
    assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def load(source, target, how, folder):
    """With a probe its result is a number, so that gradients are compared too."""
    path = folder / "run"

    def probe(model):
        return (lambda: find_backend(model).math.sum(call(model))) if how == "probe" else None

    if how == "state_dict":
        torch.save(source.state_dict(), path)
    else:
        tlx_optim.save(path, None, source, probe=probe(source))
    report = tlx_optim.load(path, None, target, probe=probe(target))
    assert_agree(target, source)
    assert how != "probe" or tlx_optim.verify(path, target, probe(target)).agrees
    return str(report)


@pytest.mark.parametrize("how", ["names", "probe", "state_dict"])
@pytest.mark.parametrize("norm", NORMS)
def test_torchs_norms_fold_into_plain_layers(norm, how, keras, tmp_path):
    for target in in_keras(keras), in_torch(seed=1):
        assert "training will differ" in load(in_torch(NORMS[norm]), target, how, tmp_path)


@pytest.mark.parametrize("how", ["names", "probe", "state_dict"])
@pytest.mark.parametrize("norm", NORMS)
def test_torchs_norms_go_into_paddles(norm, how, paddle, tmp_path):
    target = in_paddle(paddle, getattr(paddle.nn.utils, norm[4:]))
    report = load(in_torch(NORMS[norm]), target, how, tmp_path)
    # Only the dense layer's weight_norm runs along another axis.
    assert ("training will differ" in report) == norm.endswith("weight_norm")


@pytest.mark.parametrize("how", ["names", "probe"])
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_paddles_norms_fold_into_plain_layers(norm, how, paddle, keras, tmp_path):
    load(in_paddle(paddle, getattr(paddle.nn.utils, norm)), in_keras(keras), how, tmp_path)


@pytest.mark.parametrize("dim", [0, 1, None])
def test_any_form_goes_into_a_weight_norm(dim, keras, tmp_path):
    for source in in_keras(keras), *map(in_torch, NORMS.values()):
        target = in_torch(lambda layer: parametrizations.weight_norm(layer, dim=dim), seed=1)
        load(source, target, "names", tmp_path)


def test_only_the_layers_that_differ_are_folded(tmp_path):
    def build(*norms):
        return nn.Sequential(*(norm(nn.Linear(4, 4)) for norm in norms)).eval()

    normed = NORMS["new weight_norm"]
    report = load(build(normed, normed, plain), build(plain, normed, plain), "names", tmp_path)
    note = report.partition("note:")[2]
    assert "'0.parametrizations" in note and "'1.param" not in note


def test_a_spectral_norm_trains_on_in_paddle_and_is_exported(paddle, tmp_path):
    source = in_torch(NORMS["old spectral_norm"]).train()
    (target := in_paddle(paddle, paddle.nn.utils.spectral_norm)).train()
    old, new = (tlx_optim.SGD(0.1, momentum=0.9, params=x) for x in (source, target))
    old.step(call(source).square().mean())
    tlx_optim.save(tmp_path / "run", old, source)
    tlx_optim.load(tmp_path / "run", new, target)
    for optimizer, model in (old, source), (new, target):
        optimizer.step(call(model).square().mean())
        model.eval()
    assert_agree(target, source)
    tlx_optim.export(tmp_path / "back.pt", target)
    back = in_torch(NORMS["old spectral_norm"], seed=2)
    back.load_state_dict(torch.load(tmp_path / "back.pt"))
    assert_agree(back, source)


def test_what_cannot_be_folded_is_refused(tmp_path):
    source, target, path = in_torch(NORMS["old weight_norm"]), in_torch(), tmp_path / "run"
    (optimizer := tlx_optim.Adam(params=source)).step(call(source).sum())
    tlx_optim.save(path, optimizer, source)
    with pytest.raises(ValueError, match="'0.weight_v'.*optimizer=None"):
        tlx_optim.load(path, tlx_optim.Adam(params=target), target)
    assert_agree(target, in_torch())
    with pytest.raises(ValueError, match="no value for '0.weight_u'"):
        load(target, in_torch(NORMS["old spectral_norm"]), "names", tmp_path)
    target[0].weight.data[1] = 0
    with pytest.raises(ValueError, match="'0.weight' is all 0"):
        load(target, source, "names", tmp_path)


def test_a_guess_about_a_folded_tensor_is_still_a_risk(paddle, tmp_path):
    source = paddle.nn.Sequential(paddle.nn.utils.weight_norm(paddle.nn.Linear(4, 4)))
    paddle.save(source.state_dict(), path := str(tmp_path / "a.pdparams"))
    with pytest.raises(ValueError, match="does not show the dim of weight_norm"):
        tlx_optim.load(path, None, target := nn.Sequential(nn.Linear(4, 4)))
    tlx_optim.load(path, None, target, allow=["layout"])
    assert_agree(target, source)


def with_biases(keras):
    """Two branches of one shape, as in a ResNet's block with a projection."""
    layers, x = keras.layers, keras.Input([3, 4])

    def normed(layer, x):
        return layers.BatchNormalization(epsilon=1e-5, momentum=0.9)(layer(x))

    a, b = (normed(layers.Conv1D(5, 2), layers.Permute((2, 1))(x)) for _ in "ab")
    model = keras.Model(x, normed(layers.Dense(6), (layers.ReLU()(a) + b)[:, 0]))
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(
            rng.uniform(*(0.5, 1) if "variance" in weight.name else (-1, 1), weight.shape)
        )
    return model


class WithoutBiases(nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.a, self.b = (
            nn.Sequential(nn.Conv1d(3, 5, 2, bias=False), nn.BatchNorm1d(5, eps)) for _ in "ab"
        )
        self.last = nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6))
        self.eval()

    def forward(self, x):
        return self.last((self.a(x) + self.b(x).relu())[..., 0])


@pytest.mark.parametrize("how", ["output", "loss"])
def test_a_bias_goes_into_the_mean_of_the_batch_norm_after_it(how, keras, tmp_path):
    source, target, wrong = with_biases(keras), WithoutBiases(), WithoutBiases(eps=0.1)

    def probe(model):
        return lambda: find_backend(model).math.sum(call(model)) if how == "loss" else call(model)

    tlx_optim.save(path := tmp_path / "run", None, source, probe=probe(source))
    report = str(tlx_optim.load(path, None, target, probe=probe(target)))
    assert "less the bias" in report and "training will differ" in report
    assert_agree(target, source)
    assert tlx_optim.verify(path, target, probe(target)).agrees
    assert tlx_optim.compare(path, wrong, probe(wrong)).first == "a.1"
    with pytest.raises(ValueError):
        tlx_optim.load(path, None, target)


def test_a_bias_that_something_else_reads_is_not_folded(tmp_path):
    class Residual(nn.Sequential):
        def forward(self, x):
            return (x := self[0](x[0])) + self[1](x)

    source, target = (Residual(nn.Linear(4, 4, x), nn.BatchNorm1d(4)).eval() for x in (True, False))
    with pytest.raises(tlx_optim.PortError):
        load(source, target, "probe", tmp_path)


def test_a_norm_that_holds_its_relu_is_judged_by_what_follows(paddle, tmp_path):
    source = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(), nn.Conv1d(3, 5, 2)).eval()
    target = paddle.nn.Sequential(paddle.nn.BatchNorm(3, "relu"), paddle.nn.Conv1D(3, 5, 2))
    target.eval()
    assert "all that follows agrees" in load(source, target, "probe", tmp_path)
