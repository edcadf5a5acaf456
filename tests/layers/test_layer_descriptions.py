"""What each backend says of its layers: their parts, their settings and their names."""

import numpy as np
import pytest
import torch
from torch import nn

import tlx_optim
from tests.helpers.layer_kits import SEQUENCES, has, kit
from tests.helpers.support import FRAMEWORKS
from tlx_optim.checkpoint.contents import contents_of

needs_keras = pytest.mark.skipif("tensorflow" not in FRAMEWORKS, reason="not in TEST_BACKENDS")


def entries(model):
    return contents_of(model, None).entries


def settings(layer):
    return entries(layer)[0].settings


def kinds(layer):
    return {part.kind for entry in entries(layer) for part in entry.parts}


def built(layer, *shapes):
    layer(*(np.zeros(shape, "float32") for shape in shapes))
    return layer


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if name != "torch"])
def test_like_layers_have_equal_settings(name):
    def distinct(framework, case):
        found = entries(kit(framework).model(case, seed=0))
        return {tuple(sorted(entry.settings.items())) for entry in found}

    for case in "encoder", "lstm", "gru_cell", "relu_rnn", "rms_norm", "instance_norm":
        if has(name, case):
            assert distinct(name, case) == distinct("torch", case), case


def _norms(name):
    """Batch, layer and group norm with an eps of 1e-3; the first keeps 0.8 of its statistics."""
    if name == "torch":
        return nn.BatchNorm1d(4, 1e-3, 0.2), nn.LayerNorm(4, 1e-3), nn.GroupNorm(2, 4, 1e-3)
    if name == "tensorflow":
        from keras import layers

        made = layers.BatchNormalization(momentum=0.8), layers.LayerNormalization()
        return [built(x, (2, 4)) for x in (*made, layers.GroupNormalization(2))]
    if name == "paddle":
        from paddle import nn as pd

        return pd.BatchNorm1D(4, 0.8, 1e-3), pd.LayerNorm(4, 1e-3), pd.GroupNorm(2, 4, 1e-3)
    if name == "mlx":
        import mlx.nn

        group_norm = mlx.nn.GroupNorm(2, 4, 1e-3, pytorch_compatible=True)
        return mlx.nn.BatchNorm(4, 1e-3, 0.2), mlx.nn.LayerNorm(4, 1e-3), group_norm
    from mindspore import mint
    from mindspore import nn as ms

    return (
        *(ms.BatchNorm3d(4, 1e-3, 0.8), ms.LayerNorm([4], epsilon=1e-3), ms.GroupNorm(2, 4, 1e-3)),
        *(mint.nn.BatchNorm1d(4, 1e-3, 0.2), mint.nn.LayerNorm(4, 1e-3)),
    )


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_settings_of_norms(name):
    expected = [{"momentum": 0.8}, {"rms_scaling": False}, {"groups": 2}] * 2
    for layer, own in zip(_norms(name), expected):
        assert settings(layer) == {"eps": 1e-3} | own


def _convolutions(name):
    """Each takes 2 channels."""
    if name == "torch":
        return [
            nn.Conv2d(2, 2, (3, 4), padding="same", dilation=(2, 1)),
            nn.Conv2d(2, 4, 3, (2, 1), (1, 2), groups=2),
            nn.Conv1d(2, 2, 3, padding="valid"),
            nn.ConvTranspose2d(2, 2, 3, 2, 1, (1, 0)),
        ]
    if name == "tensorflow":
        from keras import layers

        return [
            layers.Conv2D(2, (3, 4), padding="same", dilation_rate=(2, 1)),
            layers.Conv2D(2, 1, 2, padding="same"),
            layers.Conv1D(2, 3, padding="causal", dilation_rate=2),
            layers.DepthwiseConv2D(3, 2, depth_multiplier=2),
            layers.Conv2DTranspose(2, (3, 4), 2, padding="same"),
            layers.Conv2DTranspose(2, (1, 3), 2, padding="same"),
            layers.Conv2DTranspose(2, (1, 3), 2),
            layers.Conv2DTranspose(2, (3, 4), 2, padding="same", output_padding=1),
            layers.Conv1DTranspose(2, 3, 2, output_padding=1),
        ]
    if name == "paddle":
        from paddle import nn as pd

        return [
            pd.Conv2D(2, 2, (3, 4), padding="SAME", dilation=2),
            pd.Conv2D(2, 4, 3, (2, 1), [1, 2], groups=2),
            pd.Conv2D(2, 2, 3, padding=[0, 1, 2, 3]),
            pd.Conv2D(2, 2, 3, padding=[[0, 0], [0, 0], [0, 1], [2, 3]]),
            pd.Conv1D(2, 2, 3, padding=[2, 0], dilation=2),
            pd.Conv2DTranspose(2, 2, 3, 2, 1, (1, 0)),
            pd.Conv2DTranspose(2, 2, (3, 4), padding="SAME"),
        ]
    if name == "jax":
        from flax import nnx

        options = {"rngs": nnx.Rngs(0)}
        return [
            nnx.Conv(2, 2, (3, 4), kernel_dilation=(2, 1), **options),
            nnx.Conv(2, 4, (3, 3), (2, 1), padding=[(0, 1), 2], feature_group_count=2, **options),
            nnx.Conv(2, 2, 3, padding="CAUSAL", kernel_dilation=2, **options),
            nnx.ConvTranspose(2, 2, (3, 4), (2, 2), **options),
            nnx.ConvTranspose(2, 2, (1, 3), (2, 2), padding="VALID", **options),
            nnx.ConvTranspose(2, 2, 3, 2, padding=[(1, 2)], transpose_kernel=True, **options),
        ]
    if name == "mlx":
        import mlx.nn

        return [
            mlx.nn.Conv2d(2, 4, (3, 4), (2, 1), (1, 2), (2, 1), groups=2),
            mlx.nn.Conv1d(2, 2, 3, 2, 1),
            mlx.nn.ConvTranspose2d(2, 4, (3, 4), 2, 1, output_padding=(1, 0)),
            mlx.nn.ConvTranspose1d(2, 2, 3, 2, 1, dilation=2),
        ]
    from mindspore import nn as ms

    return [
        ms.Conv2d(2, 2, (3, 4), dilation=(2, 1)),
        ms.Conv2d(2, 4, 3, (2, 1), "pad", (0, 1, 2, 3), group=2),
        ms.Conv1d(2, 2, 3, 2, "pad", 1),
        ms.Conv2dTranspose(2, 2, (3, 4), 2),
        ms.Conv2dTranspose(2, 2, (1, 3), 2, "valid"),
        ms.Conv1dTranspose(2, 2, 3, 2, "pad", 1),
    ]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_convolution_computes_what_its_settings_say(name):
    framework = kit(name)
    for index, layer in enumerate(_convolutions(name)):
        rank = 1 if "1d" in type(layer).__name__.lower() else 2
        rank = layer.kernel.ndim - 2 if name == "jax" else rank
        x = np.random.default_rng(0).normal(size=(1, 2, 7, 8)[: 2 + rank]).astype("float32")
        given = np.moveaxis(x, 1, -1) if framework.channels_last else x
        output = framework.backend.to_numpy(layer(framework.tensor(given)))
        output = np.moveaxis(output, -1, 1) if framework.channels_last else output

        contents = contents_of(layer, None)
        tensors = {
            e.role: torch.tensor(e.layout.apply(contents.read(e)).copy()) for e in contents.entries
        }
        options = {key: settings(layer)[key] for key in ("stride", "dilation", "groups")}
        pads = [size for pair in reversed(settings(layer)["padding"]) for size in pair]
        kind, x = contents.entries[0].kind, torch.tensor(x)
        convolve, pad = getattr(nn.functional, f"{kind}{rank}d"), nn.functional.pad
        if kind == "conv":
            expected = convolve(pad(x, pads), tensors["weight"], **options)
        else:
            expected = pad(convolve(x, tensors["weight"], **options), [-size for size in pads])
        expected += tensors.get("bias", torch.zeros(1)).reshape(-1, *[1] * rank)
        np.testing.assert_allclose(output, expected, atol=1e-5, err_msg=str(index))


@needs_keras
def test_padding_is_equal_only_where_it_computes_the_same():
    from keras import layers

    def same(stride):
        return settings(built(layers.Conv2D(2, 3, stride, "same", activation="relu"), (1, 8, 8, 2)))

    assert same(1) == settings(nn.Conv2d(2, 2, 3, padding=1))
    assert same(1)["padding_mode"] == "zeros"
    assert (
        settings(nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"))["padding_mode"] == "reflect"
    )
    assert same(2)["padding"] == "same"


@needs_keras
def test_keras_layers_that_compute_another_function_say_so():
    from keras import layers

    def of(layer, inputs=1):
        return settings(built(layer, *[SEQUENCES.shape] * inputs))

    assert of(layers.GRU(4, reset_after=False))["reset_after"] is False
    assert of(layers.LSTM(4, "relu", "hard_sigmoid", go_backwards=True)) == {
        "activation": "relu",
        "recurrent_activation": "hard_sigmoid",
        "direction": "backward",
    }
    assert of(layers.Bidirectional(layers.SimpleRNN(4), "sum"))["merge"] == "sum"
    assert of(layers.MultiHeadAttention(2, 2, sliding_window=2), 2)["window"] == 2
    assert of(layers.GroupQueryAttention(2, 4, 2), 2)["heads"] == 4


@needs_keras
def test_keras_layers_with_no_counterpart_stay_unknown():
    from keras import layers

    for layer in [
        layers.PReLU(),  # A slope for each position.
        layers.EinsumDense("abc,bcd->abd", (5, 4)),  # A matrix for each position.
        layers.EinsumDense("abc,cd->abd", (5, 4), bias_axes="bd"),
    ]:
        assert not kinds(built(layer, SEQUENCES.shape))
    assert not kinds(built(layers.ConvLSTM1D(2, 1), (1, 2, 3, 2)))


@needs_keras
def test_the_cells_of_a_mixed_stack_speak_for_themselves():
    from keras import layers

    cells = [layers.GRUCell(4), layers.GRUCell(4, "relu"), layers.LSTMCell(4)]
    found = entries(built(layers.RNN(cells), SEQUENCES.shape))
    assert [(x.owner_name, x.parts[0].kind, x.settings["activation"]) for x in found[::3]] == [
        ("cell.cells.0", "gru", "tanh"),
        ("cell.cells.1", "gru", "relu"),
        ("cell.cells.2", "lstm", "tanh"),
    ]


@needs_keras
@pytest.mark.parametrize("names", [(None, None, None), ("c", "a", "b")])
def test_a_functional_model_tells_the_order_in_which_it_was_made(names):
    import keras

    x = keras.Input((3,))
    made = [keras.layers.Dense(3, use_bias=False, name=name) for name in names]
    short = made[0](x)
    model = keras.Model(x, made[2](made[1](x)) + short)
    labels = [entry.labelled(entry.layer) for entry in entries(model)]
    assert labels != [layer.name for layer in made]
    ordered = sorted(entries(model), key=lambda entry: entry.made)
    assert [entry.labelled(entry.layer) for entry in ordered] == [layer.name for layer in made]


def test_only_those_rms_norms_of_transformers_that_compute_one_are_known():
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    for layer in LlamaRMSNorm(4, 1e-5).bfloat16(), T5LayerNorm(4, 1e-5):
        assert (kinds(layer), settings(layer)) == ({"rms_norm"}, {"eps": 1e-5})
        assert layer.weight.tolist() == [1] * 4
    assert not kinds(GemmaRMSNorm(4))


@pytest.mark.skipif("jax" not in FRAMEWORKS, reason="not in TEST_BACKENDS")
def test_an_optimizer_takes_a_model_whose_buffers_have_no_shape():
    from flax import nnx

    counting = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    counting.calls = nnx.Variable(0)
    for model in counting, nn.Sequential(nn.Linear(2, 2), nn.LazyBatchNorm1d(affine=False)):
        assert len(tlx_optim.SGD(0.1, params=model).param_groups[0]["params"]) == 2


def test_an_odd_subclass_has_no_settings_but_is_still_described():
    layer = nn.Conv2d(2, 2, 3)
    del layer.stride
    assert settings(layer) == {}


@pytest.mark.parametrize("name", [x for x in FRAMEWORKS if x not in ("tensorflow", "jax")])
@pytest.mark.parametrize("case", ["lstm", "encoder", "prelu"])
def test_keys_are_those_of_the_frameworks_own_files(name, case):
    model = kit(name).model(case, seed=0)
    if name == "mlx":
        from mlx.utils import tree_flatten

        own = dict(tree_flatten(model.parameters()))
    else:
        own = model.parameters_dict() if name == "mindspore" else model.state_dict()
    assert {key for x in entries(model) for key in x.keys or [x.name]} == set(own)
