"""Ports between other people's models: keras-hub's, transformers', Keras's and Paddle's."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

import tlx_optim
from tests.real_models.keras_hub_pairs import PAIRS, UNPAIRED, mistakes, text
from tests.real_models.keras_hub_pairs.pair import LIMIT, as_array, difference

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")

PORTED = sorted(name for name in PAIRS if not PAIRS[name].refused)
SAMPLE = ["bart", "bloom", "gemma", "llama", "mixtral", "vit"]
SAMPLE_MISTAKES = [
    ("llama", "bfloat16", "rope_base"),
    ("llama", "bfloat16", "one_eps"),
    ("gemma", "float32", "embedding_scale"),
    ("gemma", "float32", "activation"),
    ("mixtral", "float32", "experts"),
    ("mixtral", "float32", "mask"),
    ("bart", "float32", "activation"),
    ("qwen3", "float32", "one_eps"),
]


def test_each_model_of_keras_hub_has_a_pair_or_a_reason():
    import keras_hub

    models = Path(keras_hub.__file__).parent / "src" / "models"
    folders = {path.parent.name for path in models.glob("*/*.py")}
    paired = {architecture.folder for architecture in PAIRS.values()}
    assert sorted(folders - paired) == sorted(UNPAIRED)


@pytest.mark.exhaustive(when=lambda name: name not in SAMPLE)
@pytest.mark.parametrize("name", PORTED)
def test_a_model_of_transformers_ports_into_keras_hub(name):
    pair = PAIRS[name]()
    assert pair.error() > 100 * LIMIT
    pair.port()
    assert pair.error() <= LIMIT


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(PAIRS.keys() - PORTED))
def test_a_pair_that_does_not_port_is_refused(name):
    with pytest.raises(ValueError, match="cannot confirm|has no value"):
        PAIRS[name]().port()


@functools.lru_cache(maxsize=1)
def planter(name, dtype):
    return mistakes.Planter(PAIRS[name](dtype))


def assert_rightly_refused(verdict):
    assert verdict.message, f"accepted, though the output is {verdict.change:.0e} off"
    assert verdict.place != "no", verdict.message
    assert not verdict.false_causes, verdict.message


@pytest.mark.parametrize(("name", "dtype", "mistake"), SAMPLE_MISTAKES)
def test_a_planted_mistake_is_refused_at_its_layer(name, dtype, mistake):
    assert_rightly_refused(planter(name, dtype).plant(getattr(mistakes, mistake)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in PORTED for dtype in PAIRS[name].dtypes]
)
def test_every_planted_mistake_is_refused_at_its_layer(name, dtype):
    verdicts = list(filter(None, map(planter(name, dtype).plant, mistakes.MISTAKES)))
    assert verdicts
    for verdict in verdicts:
        assert_rightly_refused(verdict)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_muon_keeps_its_loss_curve_with_an_untied_head(is_resumed, tmp_path, keras):
    """keras-hub keeps the head in its embedding layer, and torch as a dense layer."""
    pair = PAIRS["llama"]()
    source, target = pair.source, pair.target
    assert not source.config.tie_word_embeddings
    ids = text.tokens(np.random.default_rng(2))

    def source_loss():
        labels = torch.tensor(ids).long()
        return source(labels, labels=labels).loss

    def target_loss():
        (logits,) = text.LOGITS.target(target, ids)
        losses = keras.ops.sparse_categorical_crossentropy(ids[:, 1:], logits[:, :-1], True)
        return keras.ops.mean(losses)

    def train(optimizer, loss):
        return [as_array(optimizer.step(loss)) for _ in range(5)]

    old, new = tlx_optim.Muon(0.01, params=source), tlx_optim.Muon(0.01, params=target)
    if is_resumed:
        train(old, source_loss)
        tlx_optim.save(tmp_path / "run", old, source, probe=pair.source_probe())
        tlx_optim.load(tmp_path / "run", new, target, probe=pair.target_probe())
    else:
        pair.port()
    expected = train(old, source_loss)
    assert expected[-1] < 0.9 * expected[0]
    np.testing.assert_allclose(train(new, target_loss), expected, rtol=LIMIT)


def randomised(model):
    """Keras's fresh norms and biases are all alike, which would hide a swap."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) == 1:
            bounds = (0.5, 1.5) if weight.name in ("gamma", "moving_variance") else (-0.2, 0.2)
            weight.assign(rng.uniform(*bounds, weight.shape))
    return model


def error_of_port(path, source, target, run):
    """Ports a Keras application into a model that `run` gives images with channels first."""
    probed, unseen = np.random.default_rng(0).normal(size=(2, 2, 64, 64, 3)).astype("float32")
    tlx_optim.save(path, None, source, probe=lambda: source(probed))
    # Keras's applications have an eps of 1.001e-5, and the others 1e-5.
    tlx_optim.load(path, None, target, probe=lambda: run(np.moveaxis(probed, -1, 1)), allow=["eps"])
    return difference([source(unseen)], [run(np.moveaxis(unseen, -1, 1))])


@pytest.mark.exhaustive
def test_keras_densenet_ports_into_paddles_whose_norm_holds_the_relu(tmp_path, keras, paddle):
    keras.utils.set_random_seed(0)
    options = {"weights": None, "input_shape": (64, 64, 3), "classes": 10}
    source = randomised(keras.applications.DenseNet121(**options, classifier_activation=None))
    target = paddle.vision.models.densenet121(num_classes=10)
    target.eval()
    error = error_of_port(tmp_path / "f", source, target, lambda x: target(paddle.to_tensor(x)))
    assert error <= LIMIT


@pytest.mark.exhaustive
def test_keras_resnet_ports_into_transformers_whose_convolutions_have_no_bias(tmp_path, keras):
    from transformers import ResNetConfig, ResNetModel

    keras.utils.set_random_seed(0)
    options = {"weights": None, "input_shape": (64, 64, 3), "include_top": False, "pooling": "avg"}
    source = randomised(keras.applications.ResNet50(**options))
    # Keras has the stride in a block's first convolution.
    target = ResNetModel(ResNetConfig(downsample_in_bottleneck=True)).eval()

    def run(images):
        return target(torch.tensor(images)).pooler_output.flatten(1)

    assert error_of_port(tmp_path / "f", source, target, run) <= LIMIT
