"""Which layer of a file goes to which layer of a model. The rules are the same on every backend."""

import cProfile
import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

import tlx_optim
from tlx_optim import Layout


def model(**layers):
    return nn.Sequential(OrderedDict(layers))


def square():
    return nn.Linear(3, 3)


@pytest.fixture
def port(tmp_path):
    """Save one model, load another, and return {layer in the file: (layer in the model, how)}."""

    def save_and_load(source, target, names=None, **options):
        tlx_optim.save(tmp_path / "f", None, source)
        report = tlx_optim.load(tmp_path / "f", None, target, names, **options)
        for row in report.tensors:
            assert torch.equal(source.state_dict()[row.saved_name], target.state_dict()[row.name])
        return {
            row.saved_name.rpartition(".")[0]: (row.name.rpartition(".")[0], row.matched_by)
            for row in report.tensors
        }

    return save_and_load


def test_names_come_before_order(port):
    found = port(model(a=square(), b=square()), model(b=square(), a=square()))
    assert found == {"a": ("a", "name"), "b": ("b", "name")}


def test_other_names_are_matched_by_order(port):
    found = port(
        model(a=square(), n=nn.LayerNorm(3), b=square()),
        model(x=square(), n=nn.LayerNorm(3), y=square()),
    )
    assert found == {"a": ("x", "order"), "n": ("n", "name"), "b": ("y", "order")}


def test_positions_in_a_sequence_are_not_names(port):
    source = nn.Sequential(square(), nn.ReLU(), square(), nn.ReLU(), square())
    found = port(source, nn.Sequential(square(), square(), square()))
    assert found == {"0": ("0", "order"), "2": ("1", "order"), "4": ("2", "order")}


def test_layers_listed_in_another_order_match_when_each_is_one_of_a_kind(port):
    found = port(
        model(a=nn.Linear(2, 3), b=square(), n=nn.LayerNorm(3)),
        model(x=nn.Linear(2, 3), m=nn.LayerNorm(3), y=square()),
    )
    assert found == {"a": ("x", "order"), "b": ("y", "order"), "n": ("m", "order")}


def test_lookalikes_listed_in_another_order_need_names(port):
    source = model(a=square(), b=square(), n=nn.LayerNorm(3))
    target = model(x=square(), m=nn.LayerNorm(3), y=square())
    with pytest.raises(ValueError, match="cannot tell which of the file's layers 'a', 'b'"):
        port(source, target)
    found = port(source, target, {"a": "y"})
    assert found == {"a": ("y", "names="), "b": ("x", "order"), "n": ("m", "order")}


def test_names_counted_from_one_and_from_zero_are_not_guessed(port):
    with pytest.raises(ValueError, match="cannot tell"):
        port(model(fc1=square(), fc2=square()), model(fc0=square(), fc1=square()))


@pytest.mark.parametrize(
    "names",
    [
        {"left": "right", "right": "left"},
        {"left.fc": "right.fc", "right.fc": "left.fc"},
        {
            f"{old}.fc.{role}": f"{new}.fc.{role}"
            for old, new in (("left", "right"), ("right", "left"))
            for role in ("weight", "bias")
        },
    ],
)
def test_names_override_for_containers_layers_and_tensors(port, names):
    source, target = (model(left=model(fc=square()), right=model(fc=square())) for _ in "ab")
    found = port(source, target, names)
    assert found == {"left.fc": ("right.fc", "names="), "right.fc": ("left.fc", "names=")}


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ({"nothing": "a"}, ValueError, "sends 'nothing' to 'a', which pairs nothing up"),
        ({"a": "nothing"}, ValueError, "sends 'a' to 'nothing', which pairs nothing up"),
        ({"a.bias": "b"}, ValueError, "but the model's tensors are 'a.weight'"),
        ({"a": "b", "b": "b"}, ValueError, "sends 2 things of the file to 'b'"),
        ({"a.bias": "b.bias", "b.bias": "b.bias"}, ValueError, "sends 2 things"),
        (["a"], TypeError, "names must map"),
        ({"a": None}, TypeError, "names must map"),
    ],
)
def test_bad_names_are_refused(port, names, error, message):
    with pytest.raises(error, match=message):
        port(model(a=square(), b=square()), model(a=square(), b=square()), names)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (square(), nn.Linear(3, 3, bias=False), "the model has no place for 'a.bias'"),
        (nn.Linear(3, 3, bias=False), square(), "the file has no value for 'a.bias'"),
        (nn.Linear(2, 3), nn.Linear(3, 2), "(3, 2) in the file, but the model's 'a.weight' needs"),
        (nn.Conv1d(3, 3, 1), nn.ConvTranspose1d(3, 3, 1), "'a' is a conv layer in the file"),
        (nn.PReLU(3), nn.RMSNorm(3), "'a' is a prelu layer in the file"),
    ],
)
def test_another_architecture_is_refused(port, source, target, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        port(model(a=source), model(a=target))


def test_tied_weights_are_stored_once(port):
    def tied():
        result = model(words=nn.Embedding(3, 3), head=nn.Linear(3, 3, bias=False))
        result.head.weight = result.words.weight
        return result

    assert port(tied(), tied()) == {"words": ("words", "name")}


def test_a_wrapper_does_not_change_names(tmp_path):
    tlx_optim.save(tmp_path / "f", None, nn.DataParallel(model(a=square())))
    report = tlx_optim.load(tmp_path / "f", None, model(a=square()))
    assert [row.saved_name for row in report.tensors] == ["a.weight", "a.bias"]


def test_a_declared_layer_takes_the_weights_of_a_known_one(tmp_path):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.zeros(4, 2, 2))  # (in, heads, depth)

    source, target, x = model(q=nn.Linear(4, 4, bias=False)), model(q=Heads()), torch.randn(5, 4)
    tlx_optim.save(tmp_path / "f", None, source)
    with pytest.raises(ValueError, match="'q.kernel', in a layer of type 'Heads', is unknown"):
        tlx_optim.load(tmp_path / "f", None, target)
    layouts = {"*.kernel": Layout(axes=(1, 2, 0), shape=(-1, 4))}
    tlx_optim.load(tmp_path / "f", None, target, layouts=layouts)
    torch.testing.assert_close(
        torch.einsum("bi,ihd->bhd", x, target.q.kernel).flatten(1), source(x)
    )


@pytest.mark.parametrize(
    ("layouts", "error", "message"),
    [
        (lambda: {"a.wieght": Layout()}, ValueError, "matches no tensor. Did you mean 'a.weight'"),
        (lambda: {"a.bias": Layout(axes=(1, 0))}, ValueError, "do not fit 'a.bias'"),
        (lambda: {"a.weight": Layout(shape=(2, -1))}, ValueError, "does not fit 'a.weight'"),
        (lambda: {"a": Layout.after_flatten(2, channels_last=True)}, ValueError, "has 3 inputs"),
        (lambda: {"a.bias": Layout.after_flatten(3, channels_last=True)}, ValueError, "no dense"),
        (lambda: {"a.weight": (1, 0)}, TypeError, "name patterns to Layouts"),
        (lambda: [Layout()], TypeError, "layouts must be a dict"),
        (lambda: Layout(axes=(1, 1)), ValueError, "each of 0 to 1 once"),
        (lambda: Layout(axes="10"), TypeError, "tuple of integers"),
        (lambda: Layout(shape=(-1, -1)), ValueError, "only one -1"),
        (lambda: Layout.after_flatten(0, channels_last=True), ValueError, "at least 1"),
    ],
)
def test_bad_layouts_are_refused(port, layouts, error, message):
    with pytest.raises(error, match=message):
        port(model(a=square()), model(a=square()), layouts=layouts())


@pytest.mark.parametrize("is_ours", [True, False])
def test_the_work_of_a_load_grows_linearly_with_the_layers(is_ours, tmp_path):
    def calls(depth):
        model, path = nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth))), tmp_path / "f"
        tlx_optim.save(path, None, model) if is_ours else torch.save(model.state_dict(), path)
        with cProfile.Profile() as profile:
            tlx_optim.load(path, None, model)
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # It imports what a load needs.
    assert calls(400) < 10.5 * calls(40)
