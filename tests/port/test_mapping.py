"""A mapping is plain data, is the same from either matcher, and is made without reading a value."""

import numpy as np
import pytest
import torch
from torch import nn

import tlx_optim
from tests.helpers.checkpoint_kit import chain
from tlx_optim import Layout
from tlx_optim.checkpoint import file
from tlx_optim.checkpoint.contents import contents_of
from tlx_optim.port.by_name import match_by_name
from tlx_optim.port.files.reading import of_checkpoint
from tlx_optim.port.matches import Sides
from tlx_optim.port.probe.proving import match_by_probe
from tlx_optim.port.probe.recording import Probe


def by_name(source, target, names=None):
    sides = Sides.of(*(contents_of(model, None).metadata() for model in (source, target)))
    return match_by_name(sides, names or {})


class Fused(nn.Module):
    """It has the tensors of PyTorch's attention, but is of no known type."""

    def __init__(self):
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.randn(12, 4))
        self.in_proj_bias = nn.Parameter(torch.randn(12))
        self.out_proj = nn.Linear(4, 4)


def test_both_matchers_find_the_same_steps(paddle, tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 2, 4)).astype("float32")
    source = nn.MultiheadAttention(4, 2, batch_first=True)
    target = paddle.nn.MultiHeadAttention(4, 2)
    tlx_optim.save(tmp_path / "f", None, source, probe=lambda: source(*[torch.tensor(x)] * 3)[0])
    contents = contents_of(target, None)
    probe = Probe(lambda: target(paddle.to_tensor(x)), contents)
    with file.read(tmp_path / "f") as checkpoint:
        sides = Sides.of(checkpoint.metadata, contents.metadata())
        probed = match_by_probe(sides, {}, of_checkpoint(checkpoint), probe, None)
    named = match_by_name(sides, {})
    assert probed.comparison.agrees and len(named.entries) == 8
    assert [(x.target, x.step) for x in probed.entries] == [
        (x.target, x.step) for x in named.entries
    ]


def test_one_mapping_applies_to_any_file_with_those_tensors(paddle, tmp_path):
    mapping = by_name(nn.Linear(3, 2), paddle.nn.Linear(3, 2))
    for source in (nn.Linear(3, 2), nn.Linear(3, 2)):
        tlx_optim.save(tmp_path / "f", None, source)
        with file.read(tmp_path / "f") as checkpoint:
            weight = mapping.entries[0].value(of_checkpoint(checkpoint).tensor)
        np.testing.assert_array_equal(weight, source.weight.detach().T)


def test_what_cannot_be_matched_is_part_of_the_mapping():
    mapping = by_name(
        chain(a=nn.Linear(2, 2), b=nn.PReLU(2)), chain(a=nn.Linear(2, 3), b=nn.LayerNorm(2))
    )
    assert mapping.problems == [
        "'b' is a prelu layer in the file, but 'b' is a layer_norm layer in the model"
    ]
    assert [piece.name for piece in mapping.unused] == ["b.weight"]
    assert all("has the shape" in entry.matches[0].problem for entry in mapping.entries)


@pytest.mark.parametrize("layouts", [None, {"own.in_proj_*": Layout()}])
def test_one_layer_moves_whole_while_another_is_cut_into_parts(port, layouts):
    source = chain(own=nn.MultiheadAttention(4, 2), apart=nn.MultiheadAttention(4, 2))
    projections = {name: nn.Linear(4, 4) for name in ("query", "key", "value", "out_proj")}
    target = chain(own=Fused(), apart=chain(**projections))
    port(source, target, layouts=layouts, allow=["layer_type"])
    torch.testing.assert_close(target.own.state_dict(), source.own.state_dict(), rtol=0, atol=0)
    assert torch.equal(target.apart.key.weight, source.apart.in_proj_weight[4:8])


@pytest.mark.parametrize("layout", [Layout(rows=((0, 1),)), Layout((1, 0), channels=2)])
def test_a_layout_that_only_built_in_layers_have_is_refused(port, layout):
    with pytest.raises(ValueError, match=r"layouts takes a Layout\(axes, shape\) or"):
        port(nn.Linear(4, 4), nn.Linear(4, 4), layouts={"weight": layout})


def test_a_file_keeps_the_flip_of_a_registered_layer(port):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.taps = nn.Parameter(torch.randn(2, 2, 3))

    tlx_optim.register_layer(Backwards, "conv", {"taps": ("weight", Layout(flipped=True))})
    source, target = Backwards(), nn.Conv1d(2, 2, 3, bias=False)
    port(source, target)
    assert torch.equal(target.weight, source.taps.flip(2))
