"""Ports without a probe: each is right, or is refused with the argument that settles it."""

import argparse
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import tlx_optim
from tests.helpers.checkpoint_kit import chain, refused
from tlx_optim import Layout

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.port.test_refusals")
X = np.random.default_rng(0).normal(size=(4, 8)).astype("float32")


def output(model):
    return model(torch.tensor(X)).detach().numpy()


def apart(**layers):
    """A model that may call its layers in any order."""
    return nn.ModuleDict(layers)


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
    advice = refused(f"only by their order: .*'gate -> {made['gate'].name}'", port, source, target)
    report = port(source, target, allow=advice["allow"])
    np.testing.assert_allclose(target(X), output(source), atol=1e-6)
    assert ["up.weight", f"{made['up'].name}.kernel"] in [
        x.split()[:2] for x in str(report).split("\n")
    ]
    port(target, back, names=refused("only by their order", port, target, back)["names"])
    np.testing.assert_array_equal(output(back), output(source))


def test_keras_names_can_confirm_the_pairs(port, keras):
    source, (target, made) = Gated(), keras_gated(keras, ("up", "down", "gate"))
    port(source, target, names={name: layer.name for name, layer in made.items()})
    np.testing.assert_allclose(target(X), output(source), atol=1e-6)


def test_two_keras_models_go_by_their_graphs_and_say_if_that_is_unsure(port, keras):
    source, same, other = (
        keras_gated(keras, x)[0] for x in [("gate", "up", "down")] * 2 + [("up", "gate", "down")]
    )
    port(source, same)
    port(source, other, allow=refused("only by their order", port, source, other)["allow"])
    np.testing.assert_equal([same(X).numpy(), other(X).numpy()], [source(X).numpy()] * 2)


def test_a_chain_goes_by_the_graph_however_its_layers_were_made(port, keras):
    source = chain(net=nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))
    last, first, x = keras.layers.Dense(8), keras.layers.Dense(8, "tanh"), keras.Input((8,))
    target = keras.Model(x, last(first(x)))
    port(source, target)
    np.testing.assert_allclose(target(X), output(source), atol=1e-6)


def test_a_numbered_model_against_a_graph_with_branches_is_refused(port, keras):
    source = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    refused("only by their order", port, source, keras_gated(keras, ("up", "gate", "down"))[0])


def test_another_head_of_the_same_shape_is_refused_and_changes_nothing(port):
    source = apart(body=nn.Linear(8, 4), mlm_head=nn.Linear(4, 4))
    target = apart(body=nn.Linear(8, 4), pooler=nn.Linear(4, 4))
    before = target.body.weight.clone()
    advice = refused("only by their order: 'mlm_head -> pooler'", port, source, target)
    assert advice == {"names": {"mlm_head": "pooler"}, "allow": ["order"]}
    assert torch.equal(target.body.weight, before)
    assert not port(source, target, names=advice["names"]).notes
    assert "mlm_head -> pooler" in port(source, target, allow=["order"]).notes[0]


@pytest.mark.parametrize("holder", [apart, chain])
def test_names_that_speak_against_the_order_are_refused(port, holder):
    source = holder(gate=nn.Linear(8, 8), up=nn.Linear(8, 8))
    target = holder(up_proj=nn.Linear(8, 8), gate_proj=nn.Linear(8, 8))
    advice = refused("by their order: 'gate -> up_proj', 'up -> gate_proj'", port, source, target)
    port(source, target, names=advice["names"])
    assert torch.equal(target.gate_proj.weight, source.gate.weight)


def test_two_chains_match_by_order_whatever_their_names(port, keras, paddle):
    source, back = (chain(**{x: nn.Linear(8, 8) for x in names}) for names in ("ab", "yx"))
    stack = [keras.layers.Dense(8, name=name) for name in ("hidden", "scores")]
    second = keras.Sequential([keras.Input((8,)), *stack])
    third = paddle.nn.Sequential(*((name, paddle.nn.Linear(8, 8)) for name in "uv"))
    for old, new in [(source, second), (second, third), (third, back)]:
        port(old, new)
    np.testing.assert_array_equal(output(back), output(source))


def test_a_sequential_that_calls_its_layers_otherwise_is_no_chain(port):
    class Backwards(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](x))

    source = Backwards(OrderedDict(a=nn.Linear(8, 8), b=nn.Linear(8, 8)))
    refused("only by their order", port, source, chain(x=nn.Linear(8, 8), y=nn.Linear(8, 8)))


def test_numbered_attributes_match_a_chain_if_they_count_up(port):
    source, target = nested("fc1", "fc2"), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    port(source, target)
    assert torch.equal(target[1].weight, source.fc2.weight)
    port(target, nested("fc1", "fc2"))
    refused("only by their order", port, nested("fc2", "fc1"), target)
    refused("only by their order", port, source, nn.ModuleList(target))


def test_names_inside_numbered_blocks_still_count_beside_a_renamed_layer(port):
    source = nn.Sequential(apart(q=nn.Linear(8, 8), k=nn.Linear(8, 8), a=nn.Linear(8, 2)))
    target = nn.Sequential(apart(k=nn.Linear(8, 8), q=nn.Linear(8, 8), b=nn.Linear(8, 2)))
    port(source, target, names=refused(r"order: '0.a -> 0.b'\.", port, source, target)["names"])
    assert torch.equal(target[0].q.weight, source[0].q.weight)


@pytest.mark.parametrize("name", ["0", "fc", "mix"])
def test_a_saved_state_dict_knows_its_framework(port, paddle, name):
    source, back = (chain(**{name: nn.Linear(8, 8)}) for _ in "12")
    target = paddle.nn.Sequential((name, paddle.nn.Linear(8, 8)))
    port(source.state_dict(), target)
    np.testing.assert_allclose(target(paddle.to_tensor(X)).numpy(), output(source), atol=1e-6)
    port(target.state_dict(), back)
    np.testing.assert_array_equal(output(back), output(source))


def test_a_bare_square_matrix_needs_a_layout(port, paddle):
    source, target = nn.Linear(8, 8), paddle.nn.Linear(8, 8)
    weights = list(source.parameters())
    port(weights, target, layouts=refused("square matrices", port, weights, target)["layouts"])
    np.testing.assert_allclose(target(paddle.to_tensor(X)).numpy(), output(source), atol=1e-6)


@pytest.mark.parametrize(
    ("allow", "error", "message"),
    [
        ("stride", TypeError, "must be a list of words"),
        (True, TypeError, "must be a list of words"),
        (["strides"], ValueError, "Did you mean 'stride'"),
    ],
)
def test_allow_takes_only_known_words(port, tmp_path, allow, error, message):
    model = nn.Linear(8, 8)
    with pytest.raises(error, match=message):
        port(model, model, allow=allow)
    with pytest.raises(error, match=message):
        tlx_optim.compare(tmp_path / "f", model, lambda: None, allow=allow)
    with pytest.raises(error, match=message):
        tlx_optim.export(tmp_path / "f.pt", model, allow=allow)


def test_one_error_names_every_difference_that_is_left(port):
    source, target = nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3, stride=2, padding=1, dilation=2)
    advice = refused("dilation is .* Also, .* padding is", port, source, target, allow=["stride"])
    assert advice == {"allow": ["stride", "dilation", "padding"]}
    assert len(port(source, target, **advice).notes) == 3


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


def test_a_square_matrix_of_an_unknown_layer_is_refused_or_described(port, paddle):
    layer = projection()
    source, target = nn.Sequential(layer()), paddle.nn.Sequential(paddle.nn.Linear(8, 8))
    with pytest.raises(ValueError, match="'0.w', in a layer of type 'Projection', is unknown"):
        port(source, target)
    refused(r"are square, and were saved with Layout\(\)", port, source, target, {"*": Layout()})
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


def test_a_buffer_that_the_model_lacks_must_be_skipped(port):
    source, target = chain(fc=nn.Linear(8, 2)), chain(fc=nn.Linear(8, 2))
    source.register_buffer("mask", torch.ones(3, 3))
    port(source, target, **refused("no place for the buffers 'mask'", port, source, target))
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
        (nn.Embedding(4, 3), nn.Embedding(4, 3, max_norm=1), "max_norm is null in the file"),
        (nn.EmbeddingBag(4, 3), nn.EmbeddingBag(4, 3, mode="sum"), 'mode is "mean" in the file'),
        (nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3, stride=2), r"stride is \[1, 1\] in the file"),
        (nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3, padding="same"), "padding is"),
    ],
)
def test_another_setting_is_refused_unless_allowed(port, source, target, message):
    advice = refused(f"in 'a', {message}", port, chain(a=source), chain(a=target))
    assert advice == {"allow": [message.split()[0]]}
    assert re.search(message, port(chain(a=source), chain(a=target), **advice).notes[0])
    assert torch.equal(target.weight, source.weight)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (nn.BatchNorm2d(2), nn.BatchNorm2d(2, momentum=0.01), "0.9 in the file and 0.99 here"),
        (nn.Embedding(4, 3, padding_idx=-1), nn.Embedding(4, 3), "3 in the file and null here"),
    ],
)
def test_a_setting_that_changes_only_later_training_is_a_note(port, source, target, message):
    (note,) = port(source, target).notes
    assert note.endswith(message)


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
    refused(r"stride is \[1, 1\] in the file and \[2, 2\] here", port, source, target(2))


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
def test_any_part_of_a_name_that_differs_is_refused(port, saved, wanted):
    models = nested(*saved.split()), nested(*wanted.split())
    port(*models, names=refused("only by their order", port, *models)["names"])


@pytest.mark.parametrize(
    ("saved", "wanted"), [("net.0 net.2", "0 1"), ("fc", "net.0"), ("w1 w3", "w_3 w_1")]
)
def test_mere_positions_and_spellings_are_no_risk(port, saved, wanted):
    source, target = nested(*saved.split()), nested(*wanted.split())
    port(source, target)
    first = wanted.split()[0] if "0" in wanted else "w_1"
    assert torch.equal(target.get_submodule(first).weight, next(source.parameters()))


def test_a_bare_tensor_of_another_name_is_refused(port):
    source, target = (nn.ParameterDict({name: torch.zeros(3)}) for name in ("mask", "cls"))
    port(source, target, names=refused("order: 'mask -> cls'", port, source, target)["names"])


def test_a_dense_layer_that_makes_feature_maps_is_refused(port, keras):
    source = nn.Sequential(nn.Linear(8, 12), nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 1, 1))
    stack = [keras.layers.Dense(12), keras.layers.Reshape((2, 2, 3)), keras.layers.Conv2D(1, 1)]
    target = keras.Sequential([keras.Input((8,)), *stack])
    assert refused("comes before a convolution", port, source, target) == {"allow": ["flatten"]}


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


def test_a_flattened_colour_image_needs_its_layout(port, keras):
    source, x = nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), torch.randn(2, 3, 8, 8)
    target = keras.Sequential(
        [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    port(source, target, layouts=refused("colour image", port, source, target)["layouts"])
    np.testing.assert_allclose(target(x.movedim(1, -1).numpy()), source(x).detach(), atol=1e-5)


def test_every_layer_that_reads_a_flatten_needs_its_layout(port, keras):
    source = apart(mean=nn.Linear(16, 2), conv=nn.Conv2d(2, 4, 2), spread=nn.Linear(16, 2))
    layers, x, images = keras.layers, keras.Input((3, 3, 2)), torch.randn(5, 2, 3, 3)
    flat = layers.Flatten()(layers.Conv2D(4, 2, name="conv")(x))
    target = keras.Model(x, [layers.Dense(2, name=name)(flat) for name in ("mean", "spread")])
    layouts = refused("'mean.kernel' follows a convolution", port, source, target)["layouts"]
    layouts |= refused("'spread.kernel' follows", port, source, target, layouts=layouts)["layouts"]
    back = apart(mean=nn.Linear(16, 2), conv=nn.Conv2d(2, 4, 2), spread=nn.Linear(16, 2))
    refused("'mean.weight' follows .* 'spread.weight' follows", port, target, back)
    port(source, target, layouts=layouts)
    expected = source.spread(source.conv(images).flatten(1)).detach()
    np.testing.assert_allclose(target(images.movedim(1, -1).numpy())[1], expected, atol=1e-5)


def test_layers_that_read_no_flatten_need_no_layout(port, keras):
    layers = keras.layers
    source = chain(conv=nn.Conv1d(2, 4, 2), rnn=nn.GRU(4, 8), head=nn.Linear(8, 2))
    stack = [layers.Conv1D(4, 2), layers.GRU(8), layers.Dense(2)]
    target, x = keras.Sequential([keras.Input((5, 2)), *stack]), torch.randn(1, 2, 5)
    port(source, target)
    expected = source.head(source.rnn(source.conv(x)[0].T)[1]).detach()
    np.testing.assert_allclose(target(x.movedim(1, -1).numpy()), expected, atol=1e-5)
    port(nn.Linear(768, 2), keras.Sequential([keras.Input((768,)), layers.Dense(2)]))


def test_layers_made_from_the_outside_in_go_by_their_shapes(port, keras):
    source = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    layers, x = keras.layers, keras.Input((4, 8))
    y = layers.LayerNormalization(epsilon=1e-5)(x + layers.MultiHeadAttention(2, 4)(x, x))
    y = y + layers.Dense(8)(layers.Dense(16, "relu")(y))
    target = keras.Model(x, layers.LayerNormalization(epsilon=1e-5)(y))
    port(source, target)
    np.testing.assert_allclose(target(X[None]), source(torch.tensor(X[None])).detach(), atol=1e-5)


def test_keras_s_own_files_of_a_chain_that_was_made_backwards(tmp_path, keras):
    x, target = keras.Input((8,)), chain(fc1=nn.Linear(8, 8), act=nn.Tanh(), fc2=nn.Linear(8, 8))
    source = keras.Model(x, keras.layers.Dense(8)(keras.layers.Dense(8, "tanh")(x)))
    source.save(tmp_path / "m.keras")
    source.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="disagree, and the other gives"):  # It has no graph.
        tlx_optim.load(tmp_path / "m.weights.h5", None, target)
    tlx_optim.load(tmp_path / "m.weights.h5", None, source)
    tlx_optim.load(tmp_path / "m.keras", None, target)
    np.testing.assert_allclose(output(target), source(X), atol=1e-6)


def test_a_training_script_s_scores_and_arguments_are_passed_over(tmp_path):
    source, target = nn.Linear(8, 2), nn.Linear(8, 2)
    extras = {"best": np.float64(0.9), "args": argparse.Namespace(lr=0.1)}
    torch.save({"model": source.state_dict(), **extras}, tmp_path / "f.pt")
    with pytest.warns(UserWarning, match="'best', 'args'"):
        tlx_optim.load(tmp_path / "f.pt", None, target)
    np.testing.assert_array_equal(output(target), output(source))
