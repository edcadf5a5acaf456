"""ResNet-18, GPT-2 and BERT reach other frameworks by a probe alone.

The quick run has them small and random. The exhaustive one has the published weights.
"""

import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import tlx_optim
from tests.real_models import bert, gpt2, resnet, sources

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.port.test_real_models")
SIZES = ["small", pytest.param("published", marks=pytest.mark.exhaustive)]


def tensor(framework, array):
    return tlx_optim.get_backend(framework).from_numpy(array)


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        b = b.detach().numpy()
        np.testing.assert_allclose(a.numpy(), b, rtol=0, atol=1e-4 * np.abs(b).max())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name, size):
        model, batch, run = getattr(sources, f"torch_{name}")(size == "published")
        path = tmp_path_factory.mktemp("saved") / "port.safetensors"
        model.eval()
        tlx_optim.save(path, None, model, probe=lambda: run(torch.tensor(batch)))
        other = np.flip(batch, 1).copy()  # The oracle is a batch that the probe has not seen.
        return path, getattr(model, "config", None), batch, other, run(torch.tensor(other))

    return save


def keras_resnet(size, **options):
    return resnet.keras_resnet18(*(() if size == "published" else (32, 4, 10)), **options)


@pytest.mark.parametrize("shortcut_first", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_resnet_reaches_unnamed_keras_layers(saved, size, shortcut_first):
    path, _, batch, other, expected = saved("resnet", size)
    model = keras_resnet(size, shortcut_first=shortcut_first)
    tlx_optim.load(path, None, model, probe=lambda: model(np.moveaxis(batch, 1, -1)))
    assert_close([model(np.moveaxis(other, 1, -1))], [expected])


@pytest.mark.parametrize(
    ("mistake", "layer_type", "place", "cause"),
    [
        ({"eps": 1e-3}, "BatchNormalization", 0, "inside this layer: eps is 1e-05"),
        ({"same_padding": True}, "Conv2D", 0, 'inside this layer: padding is .* "same" here'),
        ({"drop_residual": 0}, "Conv2D", 3, "before this layer: .* after 'batch_normalization"),
    ],
)
@pytest.mark.parametrize("size", SIZES)
def test_mistakes_in_resnet_are_named(saved, size, mistake, layer_type, place, cause):
    path, _, batch, *_ = saved("resnet", size)
    model = keras_resnet(size, **mistake)
    with pytest.raises(tlx_optim.PortError, match=cause) as caught:
        tlx_optim.load(path, None, model, probe=lambda: model(np.moveaxis(batch, 1, -1)))
    names = [layer.name for layer in model.layers if type(layer).__name__ == layer_type]
    assert caught.value.comparison.first == names[place]


def language_model(name, framework, config, **options):
    prefix = "keras" if framework == "tensorflow" else framework
    return getattr({"gpt2": gpt2, "bert": bert}[name], f"{prefix}_{name}")(config, **options)


@pytest.mark.parametrize("framework", ["tensorflow", "paddle"])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.parametrize("size", SIZES)
def test_a_transformer_reaches_another_framework_s_own_layers(saved, size, name, framework):
    path, config, batch, other, expected = saved(name, size)
    model = language_model(name, framework, config)
    tlx_optim.load(path, None, model, probe=lambda: model(tensor(framework, batch)))
    found = model(tensor(framework, other))
    assert_close(*(([found], [expected]) if name == "gpt2" else (found, expected)))


@pytest.mark.parametrize("framework", ["tensorflow", "paddle"])
@pytest.mark.parametrize("size", SIZES)
def test_the_exact_gelu_is_told_from_the_approximate(saved, size, framework):
    path, config, batch, *_ = saved("gpt2", size)
    model = language_model("gpt2", framework, config, exact_gelu=True)
    comparison = tlx_optim.compare(path, model, lambda: model(tensor(framework, batch)))
    assert comparison.first == "blocks.0.narrow"
    assert "before this layer: in what the model computes after 'blocks.0.widen'" in str(comparison)


def test_a_flatten_and_a_loss_reach_keras(tmp_path):
    import keras
    from keras import layers
    from torch import nn

    source = nn.Sequential(nn.Conv2d(2, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    stack = [layers.Conv2D(4, 2, activation="relu"), layers.Flatten(), layers.Dense(3)]
    target = keras.Sequential([keras.Input((3, 3, 2)), *stack])
    x = np.random.default_rng(0).normal(size=(5, 2, 3, 3)).astype("float32")
    losses = (
        lambda: source(torch.tensor(x)).square().mean(),
        lambda: keras.ops.mean(target(np.moveaxis(x, 1, -1)) ** 2),
    )
    old, new = (tlx_optim.Adam(0.05, params=model) for model in (source, target))
    old.step(losses[0])
    tlx_optim.save(tmp_path / "f", old, source, probe=losses[0])
    assert "so do their gradients" in str(
        tlx_optim.load(tmp_path / "f", new, target, probe=losses[1])
    )
    old.step(losses[0])
    new.step(losses[1])
    assert_close([target(np.moveaxis(x, 1, -1))], [source(torch.tensor(x))])


@pytest.mark.exhaustive  # It downloads 47 MB.
def test_the_example_finds_its_mistake_and_ports_the_model(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "port_resnet.py"))
    comparison, error = example["port"](tmp_path)
    assert "(the file's 'layer3.0." in str(comparison) and "before this layer" in str(comparison)
    assert error < 1e-4
    assert {x.suffix for x in tmp_path.iterdir()} == {".png", ".keras", ".pdparams", ".safetensors"}
