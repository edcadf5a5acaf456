"""Ports without a probe: each is right, or says what may be wrong with it."""

import argparse
import importlib
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import tlx_optim
from tlx_optim import Layout

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.test_porting_doubts")
X = np.random.default_rng(0).normal(size=(4, 8)).astype("float32")


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def output(model):
    return model(torch.tensor(X)).detach().numpy()


@pytest.fixture
def keras():
    return importlib.import_module("keras")


@pytest.fixture
def paddle():
    return importlib.import_module("paddle")


@pytest.fixture
def port(tmp_path):
    def save_and_load(source, target, /, on_save=None, **options):
        tlx_optim.save(tmp_path / "f", None, source, layouts=on_save)
        return tlx_optim.load(tmp_path / "f", None, target, **options)

    return save_and_load


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.down(self.up(x) * self.gate(x).sigmoid())


def keras_gated(keras, order=("gate", "up", "down")):
    made, x = {name: keras.layers.Dense(8) for name in order}, keras.Input((8,))
    y = made["down"](keras.layers.Multiply()([made["up"](x), keras.ops.sigmoid(made["gate"](x))]))
    return keras.Model(x, y), made


def test_unnamed_keras_layers_go_by_the_order_of_their_making(port, keras):
    source, (target, made), back = Gated(), keras_gated(keras), Gated()
    with pytest.warns(UserWarning, match=f"only by their order: .*'gate -> {made['gate'].name}'"):
        report = port(source, target)
    np.testing.assert_allclose(target(X), output(source), atol=1e-6)
    assert ["up.weight", f"{made['up'].name}.kernel"] in [
        x.split()[:2] for x in str(report).split("\n")
    ]
    with pytest.warns(UserWarning, match="only by their order"):
        port(target, back)
    np.testing.assert_array_equal(output(back), output(source))


def test_keras_names_can_confirm_the_pairs(port, keras):
    source, (target, made) = Gated(), keras_gated(keras, ("up", "down", "gate"))
    port(source, target, names={name: layer.name for name, layer in made.items()})
    np.testing.assert_allclose(target(X), output(source), atol=1e-6)


def test_two_keras_models_go_by_their_graphs_and_say_if_that_is_in_doubt(port, keras):
    source, same, other = (
        keras_gated(keras, x)[0] for x in [("gate", "up", "down")] * 2 + [("up", "gate", "down")]
    )
    port(source, same)
    with pytest.warns(UserWarning, match="only by their order"):
        port(source, other)
    np.testing.assert_equal([same(X).numpy(), other(X).numpy()], [source(X).numpy()] * 2)


def test_a_chain_goes_by_the_graph_however_its_layers_were_made(port, keras):
    source = chain(net=nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))
    last, first, x = keras.layers.Dense(8), keras.layers.Dense(8, "tanh"), keras.Input((8,))
    target = keras.Model(x, last(first(x)))
    port(source, target)
    np.testing.assert_allclose(target(X), output(source), atol=1e-6)


def test_a_numbered_model_against_a_graph_with_branches_is_a_warning(port, keras):
    source = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    with pytest.warns(UserWarning, match="only by their order"):
        port(source, keras_gated(keras, ("up", "gate", "down"))[0])


def test_another_head_of_the_same_shape_is_a_warning(port):
    source = chain(body=nn.Linear(8, 4), mlm_head=nn.Linear(4, 4))
    target = chain(body=nn.Linear(8, 4), pooler=nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="only by their order: 'mlm_head -> pooler'"):
        assert "mlm_head -> pooler" in port(source, target).notes[0]
    port(source, target, names={"mlm_head": "pooler"})


def test_a_warning_that_is_an_error_changes_nothing(port):
    target = chain(b=nn.Linear(8, 8))
    before = output(target)
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        port(chain(a=nn.Linear(8, 8)), target)
    np.testing.assert_array_equal(output(target), before)


def test_names_inside_numbered_blocks_still_count_beside_a_renamed_layer(port):
    source = nn.Sequential(chain(q=nn.Linear(8, 8), k=nn.Linear(8, 8), a=nn.Linear(8, 2)))
    target = nn.Sequential(chain(k=nn.Linear(8, 8), q=nn.Linear(8, 8), b=nn.Linear(8, 2)))
    with pytest.warns(UserWarning, match=r"order: '0.a -> 0.b'\."):
        port(source, target)
    assert torch.equal(target[0].q.weight, source[0].q.weight)


def test_a_state_dict_with_a_square_matrix_is_right_or_a_warning(port, paddle):
    source = chain(fc=nn.Linear(8, 8))
    target = paddle.nn.Sequential(("fc", paddle.nn.Linear(8, 8)))
    with pytest.warns(UserWarning, match="square matrices 'fc.weight'.*source='torch'"):
        port(source.state_dict(), target)
    source.head, target.head = nn.Linear(8, 2), paddle.nn.Linear(8, 2)
    port(source.state_dict(), target, source="torch")
    np.testing.assert_allclose(target(paddle.to_tensor(X)).numpy(), output(source), atol=1e-6)


@pytest.mark.parametrize("on_save", [None, {"*": Layout()}])
def test_a_conv1d_of_transformers_is_a_dense_layer(port, paddle, on_save):
    from transformers.pytorch_utils import Conv1D

    source, target = nn.Sequential(Conv1D(8, 8)), paddle.nn.Sequential(paddle.nn.Linear(8, 8))
    port(source, target, on_save)
    np.testing.assert_allclose(target(paddle.to_tensor(X)).numpy(), output(source), atol=1e-6)


def projection():
    class Projection(nn.Module):
        def __init__(self, outputs=8):
            super().__init__()
            self.w, self.bias = (
                nn.Parameter(torch.randn(8, outputs)),
                nn.Parameter(torch.randn(outputs)),
            )

        def forward(self, x):
            return x @ self.w + self.bias

    return Projection


def test_a_square_matrix_of_an_unknown_layer_is_refused_doubted_or_described(port, paddle):
    layer = projection()
    source, target = nn.Sequential(layer()), paddle.nn.Sequential(paddle.nn.Linear(8, 8))
    with pytest.raises(ValueError, match="'0.w', in a layer of type 'Projection', is unknown"):
        port(source, target)
    with pytest.warns(UserWarning, match=r"are square, and were saved with Layout\(\)"):
        port(source, target, {"*": Layout()})
    tlx_optim.register_layer(layer, "dense", {"w": ("weight", Layout(axes=(1, 0))), "bias": "bias"})
    port(source, target)
    np.testing.assert_allclose(target(paddle.to_tensor(X)).numpy(), output(source), atol=1e-5)


def test_a_new_kind_of_layer_crosses_with_its_slots(tmp_path, keras):
    class Mix(keras.layers.Layer):
        def build(self, shape):
            self.rows, self.shift = self.add_weight((8, 8)), self.add_weight((8,))

        def call(self, x):
            return x @ keras.ops.transpose(self.rows) + self.shift

    layer = projection()
    tlx_optim.register_layer(layer, "mix", {"w": "matrix", "bias": "offset"})
    tlx_optim.register_layer(Mix, "mix", {"rows": ("matrix", Layout((1, 0))), "shift": "offset"})
    source, target = nn.Sequential(layer()), keras.Sequential([keras.Input((8,)), Mix()])
    old, new = (tlx_optim.Adam(0.1, params=model) for model in (source, target))
    old.step(source(torch.tensor(X)).square().mean())
    tlx_optim.save(tmp_path / "f", old, source)
    tlx_optim.load(tmp_path / "f", new, target)
    old.step(source(torch.tensor(X)).square().mean())
    new.step(lambda: keras.ops.mean(target(X) ** 2))
    np.testing.assert_allclose(target(X), output(source), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((nn.Tanh(), "dense", {"w": "weight"}), TypeError, "must be a class"),
        ((nn.Tanh, None, {"w": "weight"}), TypeError, "kind must be a name"),
        ((nn.Tanh, "dense", ["w"]), TypeError, "map attributes to roles"),
        ((nn.Tanh, "dense", {"w": Layout()}), TypeError, r"\(role, Layout\)"),
        ((nn.Tanh, "dense", {"w": "weights"}), ValueError, "Did you mean 'weight'"),
        ((nn.Tanh, "mix", {"v": "a", "w": "a"}), ValueError, "only one tensor's"),
    ],
)
def test_a_bad_description_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        tlx_optim.register_layer(*arguments)


def test_a_description_with_a_misspelt_attribute_is_refused(port):
    layer = projection()
    tlx_optim.register_layer(layer, "dense", {"W": "weight", "bias": "bias"})
    with pytest.raises(ValueError, match="register_layer.*'Projection'.*'w'"):
        port(layer(), layer())


def test_a_class_token_crosses_as_it_is(port, paddle):
    source, target = chain(fc=nn.Linear(8, 2)), paddle.nn.Sequential(("fc", paddle.nn.Linear(8, 2)))
    source.cls_token, source.pos = (
        nn.Parameter(torch.randn(1, 1, 8)),
        nn.Parameter(torch.randn(1, 5, 8)),
    )
    target.cls_token, target.pos = target.create_parameter([8]), target.create_parameter([5, 8])
    port(source, target)
    np.testing.assert_equal(target.cls_token.numpy(), source.cls_token.detach().numpy()[0, 0])
    np.testing.assert_equal(target.pos.numpy(), source.pos.detach().numpy()[0])


def test_a_buffer_that_the_model_lacks_is_a_warning(port):
    source, target = chain(fc=nn.Linear(8, 2)), chain(fc=nn.Linear(8, 2))
    source.register_buffer("mask", torch.ones(3, 3))
    with pytest.warns(UserWarning, match="no place for the buffers 'mask'"):
        port(source, target)
    with pytest.raises(ValueError, match="no value for 'mask'"):
        port(target, source)


def test_names_match_in_any_spelling(port, keras):
    def block():
        return chain(conv1=nn.Linear(8, 8), conv2=nn.Linear(8, 8))

    source, x = chain(layer1=nn.Sequential(block(), block())), keras.Input((8,))
    names = [f"Layer1_{i}_conv{j}" for i in (0, 1) for j in (1, 2)]
    layers = [keras.layers.Dense(8, name=name) for name in reversed(names)]
    target = keras.Model(x, layers[0](layers[1](layers[2](layers[3](x)))))
    assert {row.matched_by for row in port(source, target).tensors} == {"name"}
    np.testing.assert_allclose(target(X), output(source), atol=1e-6)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (nn.BatchNorm2d(2), nn.BatchNorm2d(2, eps=1e-3), "eps is 1e-05 in the file and 0.001 here"),
        (
            nn.BatchNorm2d(2),
            nn.BatchNorm2d(2, momentum=0.01),
            "momentum .* 0.9 in the file and 0.99",
        ),
        (nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3, stride=2), r"stride is \[1, 1\] in the file"),
        (nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3, padding="same"), "padding is"),
    ],
)
def test_another_setting_is_a_warning(port, source, target, message):
    with pytest.warns(UserWarning, match=f"in 'a', {message}"):
        port(chain(a=source), chain(a=target))


@pytest.mark.parametrize("name", ["out.pt", "out.PTH", "out.pdparams", "out.weights.h5"])
def test_saving_under_another_format_s_name_is_a_warning(tmp_path, name):
    source, target = nn.Linear(8, 8), nn.Linear(8, 8)
    with pytest.warns(UserWarning, match="tlx_optim.export"):
        tlx_optim.save(tmp_path / name, None, source)
    tlx_optim.load(tmp_path / name, None, target)
    np.testing.assert_array_equal(output(target), output(source))


def test_the_report_notes_the_settings_that_the_file_replaces(tmp_path):
    model = nn.Linear(8, 8)
    tlx_optim.save(tmp_path / "f", tlx_optim.AdamW(0.1, weight_decay=0.5), model)
    opt = tlx_optim.AdamW(0.2, weight_decay=0.25)
    (note,) = tlx_optim.load(tmp_path / "f", opt, model).notes
    assert note.endswith("the optimizer's: lr 0.2 -> 0.1, weight_decay 0.25 -> 0.5")
    assert tlx_optim.load(tmp_path / "f", opt, model).notes == ()


def test_a_separable_convolution_has_its_stride_compared(port, keras):
    source = nn.Sequential(nn.Conv2d(2, 2, 3, groups=2, bias=False), nn.Conv2d(2, 4, 1))

    def target(strides):
        layer = keras.layers.SeparableConv2D(4, 3, strides)
        return keras.Sequential([keras.Input((7, 7, 2)), layer])

    port(source, target(1))
    with pytest.warns(UserWarning, match=r"stride is \[1, 1\] in the file and \[2, 2\] here"):
        port(source, target(2))


def test_two_biases_become_their_sum_and_keep_the_slots_of_either(tmp_path, keras):
    source, back = (nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True) for _ in "12")
    stack = [keras.layers.Bidirectional(keras.layers.LSTM(3, return_sequences=True)) for _ in "12"]
    target, x = keras.Sequential([keras.Input((4, 8)), *stack]), torch.tensor(X[None])
    opts = [tlx_optim.Adam(params=model) for model in (source, target, back)]
    opts[0].step(source(x)[0].square().sum())
    for old, new, model, other in zip(opts, opts[1:], (source, target), (target, back)):
        tlx_optim.save(tmp_path / "f", old, model)
        assert "training will differ" in str(tlx_optim.load(tmp_path / "f", new, other))
    np.testing.assert_allclose(target(X[None]), source(x)[0].detach(), atol=1e-6)
    torch.testing.assert_close(back(x), source(x))
    before, after = ({w["name"]: w["slots"] for w in o.state_dict()["weights"]} for o in opts[::2])
    for name, slots in before.items():
        np.testing.assert_allclose(after[name]["mean"], slots["mean"], atol=1e-7)


def nested(*names):
    """A square layer at each dotted name."""
    model = nn.Module()
    for name in names:
        holder, (*containers, last) = model, name.split(".")
        for part in containers:
            if not hasattr(holder, part):
                holder.add_module(part, nn.Module())
            holder = getattr(holder, part)
        holder.add_module(last, nn.Linear(8, 8))
    return model


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        ("mlm_head.dense", "pooler.dense"),
        ("mlm_head.0", "pooler.0"),
        ("actor.0 critic.0", "value.0 policy.0"),
        ("actor.0 critic.0", "0 1"),
        ("fc1 fc2", "fc4 fc3"),
    ],
)
def test_any_part_of_a_name_that_differs_is_a_warning(port, saved, wanted):
    with pytest.warns(UserWarning, match="only by their order"):
        port(nested(*saved.split()), nested(*wanted.split()))


@pytest.mark.parametrize(("saved", "wanted"), [("net.0 net.2", "0 1"), ("w1 w3", "w_3 w_1")])
def test_mere_positions_and_spellings_are_no_doubt(port, saved, wanted):
    source, target = nested(*saved.split()), nested(*wanted.split())
    port(source, target)
    first = "0" if "0" in wanted else "w_1"
    assert torch.equal(target.get_submodule(first).weight, next(source.parameters()))


def test_a_bare_tensor_of_another_name_is_a_warning(port):
    source, target = (nn.ParameterDict({name: torch.zeros(3)}) for name in ("mask", "cls"))
    with pytest.warns(UserWarning, match="only by their order: 'mask -> cls'"):
        port(source, target)


def test_a_dense_layer_that_makes_feature_maps_is_a_warning(port, keras):
    source = nn.Sequential(nn.Linear(8, 12), nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 1, 1))
    stack = [keras.layers.Dense(12), keras.layers.Reshape((2, 2, 3)), keras.layers.Conv2D(1, 1)]
    with pytest.warns(UserWarning, match="comes before a convolution"):
        port(source, keras.Sequential([keras.Input((8,)), *stack]))


def test_keras_normalises_with_the_statistics_that_were_loaded(port, keras):
    source, target = (
        keras.Sequential([keras.Input((8,)), keras.layers.Normalization()]) for _ in "12"
    )
    source.layers[0].adapt(3 * X + 1)
    port(source, target)
    np.testing.assert_array_equal(target(X), source(X))


def test_a_sum_of_biases_needs_both(tmp_path, keras):
    source = nn.LSTM(8, 3)
    source.bias_hh_l0.requires_grad_(False)
    tlx_optim.save(tmp_path / "f", None, source, trainable_only=True)
    with pytest.raises(ValueError, match="is the sum of .* leaves one of them out"):
        tlx_optim.load(
            tmp_path / "f", None, keras.Sequential([keras.Input((4, 8)), keras.layers.LSTM(3)])
        )


def test_a_norm_after_a_declared_flatten_is_reordered_too(port, keras):
    def source():
        return nn.Sequential(nn.Conv2d(2, 4, 2), nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 3))

    layers, x, old, back = keras.layers, torch.randn(5, 2, 3, 3), source(), source()
    norm = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
    stack = [layers.Conv2D(4, 2), layers.Flatten(), norm, layers.Dense(3)]
    new = keras.Sequential([keras.Input((3, 3, 2)), *stack])
    old(10 * x)
    port(old.eval(), new, layouts={"3": Layout.after_flatten(4, channels_last=True)})
    port(new, back.eval(), layouts={"3": Layout.after_flatten(4, channels_last=False)})
    np.testing.assert_allclose(new(x.movedim(1, -1).numpy()), old(x).detach(), atol=1e-5)
    assert torch.equal(back(x), old(x))


def test_a_flattened_colour_image_is_a_warning(port, keras):
    stack = [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(2)]
    with pytest.warns(UserWarning, match=r"colour image.*after_flatten\(3, channels_last=True\)"):
        port(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), keras.Sequential(stack))


def test_layers_made_from_the_outside_in_go_by_their_shapes(port, keras):
    source = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    layers, x = keras.layers, keras.Input((4, 8))
    y = layers.LayerNormalization(epsilon=1e-5)(x + layers.MultiHeadAttention(2, 4)(x, x))
    y = y + layers.Dense(8)(layers.Dense(16, "relu")(y))
    target = keras.Model(x, layers.LayerNormalization(epsilon=1e-5)(y))
    with pytest.warns(UserWarning, match="only by their order"):
        port(source, target)
    np.testing.assert_allclose(target(X[None]), source(torch.tensor(X[None])).detach(), atol=1e-5)


def test_keras_s_own_files_of_a_chain_that_was_made_backwards(tmp_path, keras):
    x, target = keras.Input((8,)), chain(fc1=nn.Linear(8, 8), act=nn.Tanh(), fc2=nn.Linear(8, 8))
    source = keras.Model(x, keras.layers.Dense(8)(keras.layers.Dense(8, "tanh")(x)))
    source.save(tmp_path / "m.keras")
    source.save_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match="disagree, and the other gives"):  # It has no graph.
        tlx_optim.load(tmp_path / "m.weights.h5", None, target)
    with pytest.warns(UserWarning, match="only by their order"):
        tlx_optim.load(tmp_path / "m.keras", None, target)
    np.testing.assert_allclose(output(target), source(X), atol=1e-6)


def test_a_training_script_s_scores_and_arguments_are_passed_over(tmp_path):
    source, target = nn.Linear(8, 2), nn.Linear(8, 2)
    extras = {"best": np.float64(0.9), "args": argparse.Namespace(lr=0.1)}
    torch.save({"model": source.state_dict(), **extras}, tmp_path / "f.pt")
    with pytest.warns(UserWarning, match="'best', 'args'"):
        tlx_optim.load(tmp_path / "f.pt", None, target)
    np.testing.assert_array_equal(output(target), output(source))
