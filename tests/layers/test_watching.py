"""Each backend shows a layer's calls, lets its tensors be written first, and puts all back."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import product

import numpy as np
import pytest

import tlx_optim
from tests.helpers.layer_kits import CASES, SEQUENCES, has, kit
from tests.helpers.support import FRAMEWORKS
from tlx_optim.interface.registry import models_of

KINDS = ["encoder", "lstm", "stacked_gru", "gru_cell", "prelu"]


class Abort(BaseException):
    pass


def abort(_):
    raise Abort


def needs(name):
    return pytest.mark.skipif(name not in FRAMEWORKS, reason="not in TEST_BACKENDS")


@contextmanager
def watched(name, layer):
    """The (inputs, output) of each call."""
    models, calls = models_of(tlx_optim.get_backend(name), layer), []
    after = lambda output: calls.append((calls.pop(), output))  # noqa: E731
    with models.probing(), models.watching(layer, calls.append, after):
        yield calls


@pytest.mark.exhaustive(when=lambda case, **_: case != "lstm")
@pytest.mark.parametrize(
    ("case", "name"),
    [(x, name) for x, name in product(KINDS, FRAMEWORKS) if name != "jax" or has(name, x)],
)
def test_what_is_written_before_a_call_counts_in_it(name, case):
    framework = kit(name)
    donor, model = framework.model(case, seed=1), framework.model(case, seed=2)
    backend, models = framework.backend, models_of(framework.backend, model)
    values, items = framework.values(donor), framework.describe(model)
    framework.output(model, SEQUENCES)  # Whatever a first call caches is now stale.

    def write(owner):
        for item in items:
            if item.owner.name == owner:
                backend.write(backend.unwrap(item.tensor), values[item.name])

    with models.probing(), ExitStack() as stack:
        for owner, layer in {item.owner.name: item.owner.layer for item in items}.items():
            stack.enter_context(models.watching(layer, lambda _, x=owner: write(x), lambda _: None))
        output = framework.output(model, SEQUENCES)
    np.testing.assert_allclose(output, framework.output(donor, SEQUENCES), atol=1e-6)


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if has(name, "cross_attention")])
def test_attention_shows_its_query_key_and_value_in_that_order(name):
    framework = kit(name)
    model = framework.model("cross_attention", seed=0)
    with watched(name, framework.describe(model)[0].owner.layer) as calls:
        framework.output(model, SEQUENCES)
    ((inputs, _),) = calls
    for given, expected in zip(inputs, CASES["cross_attention"].inputs(SEQUENCES), strict=True):
        np.testing.assert_allclose(framework.backend.to_numpy(given), expected)


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.parametrize("is_differentiated", [False, True])
def test_an_aborted_pass_leaves_the_model_as_it_was(name, is_differentiated):
    # Under the grad of JAX and MLX there are no values to watch, so the hooks are not called.
    is_unseen = is_differentiated and name in ("jax", "mlx")
    framework = kit(name)
    models = models_of(framework.backend, model := framework.model("encoder", seed=0))
    layer, weights = framework.describe(model)[-1].owner.layer, framework.weights(model)
    x, opt = framework.tensor(SEQUENCES), tlx_optim.SGD(0.1)

    def loss():
        return framework.mean(framework.call(model, x, training=False) ** 2)

    def run():
        result = opt.gradient(loss, weights)[0] if is_differentiated else loss()
        return framework.backend.to_numpy(result)

    expected, attributes, environment = run(), set(vars(layer)), dict(os.environ)
    for hooks in (abort, lambda _: None), (lambda _: None, abort):
        ending = nullcontext() if is_unseen else pytest.raises(Abort)
        with ending, models.probing(), models.watching(layer, *hooks):
            run()
        assert (set(vars(layer)), dict(os.environ)) == (attributes, environment)
        np.testing.assert_array_equal(run(), expected)


@needs("torch")
def test_torch_is_watched_through_compile_the_fast_path_and_weight_norm():
    import torch
    from torch import nn

    x, models = torch.tensor(SEQUENCES), tlx_optim.get_backend("torch").models
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    compiled = torch.compile(encoder, backend=lambda *_: pytest.fail("it was compiled"))
    with watched("torch", encoder.layers[0].linear1) as calls, torch.no_grad():
        compiled(x, src_key_padding_mask=torch.arange(5).expand(3, 5) > 3)
    assert [output.shape for _, output in calls] == [(3, 5, 8)]
    assert torch.backends.mha.get_fastpath_enabled()

    with pytest.warns(FutureWarning):
        layer = nn.utils.weight_norm(nn.Linear(4, 4, bias=False))
    with models.watching(layer, lambda _: layer.weight_g.data.zero_(), lambda _: None):
        assert not layer(x).any()


@needs("torch")
def test_arguments_are_found_by_name_and_in_subclasses():
    from torch import nn

    class SelfAttention(nn.MultiheadAttention):
        def forward(self, x, mask):
            raise NotImplementedError

    inputs = tlx_optim.get_backend("torch").models.inputs
    assert inputs(nn.GRU(2, 2), (), {"hx": "h", "input": "x"}) == ["x"]
    assert inputs(nn.MultiheadAttention(2, 1), ["q"], {"value": "v", "key": "k"}) == ["q", "k", "v"]
    assert inputs(SelfAttention(2, 1), ["x", "mask"], {}) == ["x"] * 3


@needs("tensorflow")
@pytest.mark.filterwarnings("error::UserWarning")
def test_keras_is_watched_through_predict_and_before_its_activation():
    import keras
    import tensorflow as tf

    layer = keras.layers.Dense(4, "relu")
    model = keras.Sequential([keras.Input((5, 4)), layer])
    expected = model.predict(SEQUENCES, verbose=0)
    with watched("tensorflow", layer) as calls:
        np.testing.assert_allclose(model.predict(SEQUENCES, verbose=0), expected, atol=1e-6)
    ((_, output),) = calls
    np.testing.assert_allclose(output, SEQUENCES @ layer.kernel.numpy(), atol=1e-6)
    assert layer.activation is keras.activations.relu
    assert not tf.config.functions_run_eagerly()


@needs("tensorflow")
def test_a_grouped_keras_convolution_has_gradients_in_a_probe():
    import keras
    import tensorflow as tf

    layer, x = keras.layers.Conv2D(4, 2, groups=2), tf.ones((1, 3, 3, 4))
    layer.build(x.shape)
    with watched("tensorflow", layer) as calls, tf.GradientTape() as tape:
        output = layer(x)
        gradient = tape.gradient(output, layer.kernel)
    assert len(calls) == 1
    np.testing.assert_allclose(gradient, 4)


@needs("tensorflow")
def test_tensorlayerx_is_watched_before_its_activation(tlx):  # noqa: F811
    layer, x = tlx.nn.Linear(4, act="relu", in_features=4), SEQUENCES[0]
    with watched("tensorflow", layer) as calls:
        result = layer(tlx.convert_to_tensor(x))
    ((_, output),) = calls
    np.testing.assert_allclose(output, x @ layer.weights.numpy() + layer.biases.numpy(), atol=1e-6)
    np.testing.assert_array_equal(result, np.maximum(output, 0))


@needs("paddle")
def test_paddle_is_watched_through_to_static():
    import paddle

    layer = paddle.nn.MultiHeadAttention(4, 2)
    model, x = paddle.jit.to_static(paddle.nn.Sequential(layer)), paddle.to_tensor(SEQUENCES)
    with watched("paddle", layer) as calls:
        model(x)
    ((inputs, _),) = calls
    assert [given is x for given in inputs] == [True] * 3


@needs("mindspore")
@pytest.mark.parametrize("how", ["jit", "graph mode"])
def test_mindspore_is_watched_through_its_compiler(how):
    import mindspore as ms

    layer = ms.nn.Dense(4, 4)
    model = ms.nn.SequentialCell([layer])
    ms.set_context(mode=ms.GRAPH_MODE if how == "graph mode" else ms.PYNATIVE_MODE)
    try:
        run = ms.jit(lambda x: model(x)) if how == "jit" else model
        with watched("mindspore", layer) as calls:
            result = run(ms.Tensor(SEQUENCES)).asnumpy()
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    ((_, output),) = calls
    np.testing.assert_array_equal(output.asnumpy(), result)
