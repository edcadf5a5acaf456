"""A model and its optimizer cross every ordered pair of frameworks.

The oracle is the saving framework itself: what it computes, and where its next updates lead.
"""

from functools import cache
from itertools import permutations

import numpy as np
import pytest

import tlx_optim
from tests.helpers.porting_kits import (
    Conv,
    Dense,
    kit,
)
from tests.helpers.porting_runs import (
    CNN,
    LAYERS,
    MODELS,
    flatten,
    noise,
    optimizer,
    run,
    training_output,
)
from tests.helpers.support import FRAMEWORKS
from tlx_optim import Layout

PAIRS = list(permutations(FRAMEWORKS, 2))
RING = list(zip(FRAMEWORKS, [*FRAMEWORKS[1:], FRAMEWORKS[0]]))


def product(framework):
    return {"mix.*": Layout(axes=(1, 0)) if framework in ("tensorflow", "jax") else Layout()}


def no_layouts(framework):
    return None


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def train_and_save(source, case, layouts):
        framework, (specs, x) = kit(source), MODELS[case]
        model, opt = framework.build(specs, seed=1), optimizer()
        run(framework, model, opt, x, 2)
        path = tmp_path_factory.mktemp("saved") / "run.safetensors"
        tlx_optim.save(path, opt, model, layouts=layouts(source))
        output = framework.output(model, x)
        run(framework, model, opt, x, 2)
        return path, output, training_output(framework, model, x)

    return train_and_save


def check_port(saved, source, target, case, on_save=no_layouts, on_load=no_layouts):
    path, output, later_output = saved(source, case, on_save)
    framework, (specs, x) = kit(target), MODELS[case]
    model, opt = framework.build(specs, seed=2), optimizer()
    report = tlx_optim.load(path, opt, model, layouts=on_load(target))
    np.testing.assert_allclose(framework.output(model, x), output, rtol=0, atol=1e-5)
    run(framework, model, opt, x, 2)
    later = training_output(framework, model, x)
    np.testing.assert_allclose(later, later_output, rtol=0, atol=1e-5)
    assert opt.iterations == 4
    return report


@pytest.mark.exhaustive(when=lambda source, target, **_: (source, target) not in RING)
@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.parametrize("case", LAYERS)
def test_each_kind_of_layer_crosses_each_pair(saved, case, source, target):
    check_port(saved, source, target, case)


@pytest.mark.exhaustive(
    when=lambda source, target: "jax" in (source, target) and (source, target) not in RING
)
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_a_cnn_with_a_flatten_crosses_each_pair(saved, source, target):
    report = check_port(saved, source, target, "cnn", flatten, flatten)
    assert (report.source, report.target, report.iterations) == (source, target, 2)
    assert {row.matched_by for row in report.tensors} == {"name"}


@pytest.mark.parametrize("declared", [(flatten, no_layouts), (no_layouts, flatten)])
@pytest.mark.parametrize(
    ("source", "target"),
    [("torch", "tensorflow"), ("tensorflow", "paddle"), ("tensorflow", "tensorflow")],
)
def test_declaring_a_flatten_on_either_side_is_enough(saved, source, target, declared):
    check_port(saved, source, target, "cnn", *declared)


def test_an_undeclared_flatten_is_refused_with_the_remedy(saved):
    path, *_ = saved("torch", "cnn", no_layouts)
    remedy = r"'fc1.kernel': tlx_optim.Layout.after_flatten\(4, channels_last=True\)"
    model = kit("tensorflow").build(CNN, seed=2)
    with pytest.raises(ValueError, match=remedy):
        tlx_optim.load(path, None, model)
    report = tlx_optim.load(path, None, model, allow=["flatten"])
    assert "follows a convolution" in str(report)


def test_flattens_that_disagree_are_refused(saved):
    path, *_ = saved("torch", "cnn", flatten)
    layouts = {"fc1": Layout.after_flatten(6, channels_last=True)}
    with pytest.raises(ValueError, match="6 channels, but 'fc1.weight' was saved with 4"):
        tlx_optim.load(path, None, kit("tensorflow").build(CNN, seed=2), layouts=layouts)


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_an_unknown_layer_crosses_only_when_declared(saved, source, target):
    with pytest.raises(ValueError, match="layout of the file's 'mix.*'Product', is unknown"):
        check_port(saved, source, target, "custom")
    with pytest.raises(ValueError, match="layout of the model's 'mix"):
        check_port(saved, source, target, "custom", on_save=product)
    check_port(saved, source, target, "custom", product, product)


def test_an_unknown_layer_can_be_declared_on_loading_alone(saved):
    check_port(saved, "torch", "tensorflow", "custom", on_load=product)


@pytest.mark.parametrize("on_save", [no_layouts, product])
@pytest.mark.parametrize("on_load", [no_layouts, product])
def test_an_unknown_layer_returns_to_its_framework_however_declared(saved, on_save, on_load):
    check_port(saved, "tensorflow", "tensorflow", "custom", on_save, on_load)


def test_the_report_says_what_went_where(saved):
    report = check_port(saved, "torch", "tensorflow", "cnn", flatten, flatten)
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[0] == "torch -> tensorflow: 9 tensors, Adam at step 2"
    assert "norm.running_var norm.moving_variance name unchanged" in lines
    assert any(
        line.startswith("fc2.weight fc2.kernel name transposed (6, 6) -> (6, 6)") for line in lines
    )
    assert any("(24, 6), inputs to channels last" in line for line in lines)
    assert "'norm.num_batches_tracked'" in lines[-1]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_bare_weights_are_taken_as_they_are(name, tmp_path):
    """Also between a model and its own list, though the file holds a dense weight transposed."""
    framework, path = kit(name), tmp_path / "run.safetensors"
    first, second, third = (framework.build([("fc", Dense(3, 3))], seed) for seed in range(3))
    tlx_optim.save(path, None, first)
    tlx_optim.load(path, None, framework.weights(second))
    tlx_optim.save(path, None, framework.weights(second))
    tlx_optim.load(path, None, third)
    arrays = [np.zeros((3, 3), "float32"), np.zeros(3, "float32")]
    tlx_optim.load(path, None, arrays)
    np.testing.assert_equal(framework.values(third), framework.values(first))
    np.testing.assert_equal(arrays, list(framework.values(first).values()))


def test_a_separable_convolution_is_two_convolutions(tmp_path):
    import keras

    x = noise(2, 2, 5, 5)
    source = keras.Sequential(
        [keras.Input((5, 5, 2)), keras.layers.SeparableConv2D(4, 2, depth_multiplier=2)]
    )
    tlx_optim.save(tmp_path / "f", None, source)
    specs = [("a", Conv(2, 4, (2, 2), groups=2, bias=False)), ("b", Conv(4, 4, (1, 1)))]
    target = kit("torch").build(specs, seed=0)
    tlx_optim.load(tmp_path / "f", None, target)
    expected = np.moveaxis(source(np.moveaxis(x, 1, -1)).numpy(), -1, 1)
    np.testing.assert_allclose(kit("torch").output(target, x), expected, atol=1e-5)


def test_a_grouped_transposed_convolution_crosses_where_it_exists(tmp_path):
    specs, x = [("up", Conv(4, 4, (2, 2), groups=2, transposed=True))], noise(2, 4, 3, 3)
    source, target = kit("torch").build(specs, seed=0), kit("paddle").build(specs, seed=1)
    tlx_optim.save(tmp_path / "f", None, source)
    tlx_optim.load(tmp_path / "f", None, target)
    expected = kit("torch").output(source, x)
    np.testing.assert_allclose(kit("paddle").output(target, x), expected, atol=1e-5)


def test_keras_names_do_not_depend_on_what_was_built_before():
    import keras

    def names():
        inner = keras.Sequential([keras.layers.Dense(2), keras.layers.BatchNormalization()])
        inputs = keras.Input((2,))
        model = keras.Model(inputs, keras.layers.Dense(2, name="head")(inner(inputs)))
        model.trainable = False
        return [(t.name, t.is_buffer) for t in kit("tensorflow").describe(model)]

    parameters = ["0.0.kernel", "0.0.bias", "0.1.gamma", "0.1.beta", "head.kernel", "head.bias"]
    assert names() == names()
    assert [name for name, is_buffer in names() if not is_buffer] == parameters


def test_a_model_without_weights_yet_is_refused(tmp_path):
    import keras
    import torch

    for model in (keras.Sequential([keras.layers.Dense(2)]), torch.nn.LazyLinear(2)):
        with pytest.raises(ValueError, match="call the model on a batch first"):
            tlx_optim.save(tmp_path / "f", None, model)
