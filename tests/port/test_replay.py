"""`load(mapping=)`, `report.mapping`, and the mapping's file."""

import json
import pickle
import re

import numpy as np
import pytest
import torch
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import tlx_optim
from tests.helpers.mapping_kit import DENSE, LARGER, assert_same_logits, llama_entries, of
from tests.real_models import llama
from tlx_optim import WeightMapping

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def numbered(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype="float32").reshape(shape)


@pytest.mark.parametrize(
    "options",
    [{}, {"scan": True, "in_pairs": True}, {"in_pairs": True, "head_axes": False}],
    ids=str,
)
def test_a_llama_loads_at_any_size(options):
    mapping = of(*llama_entries(**options))
    old = llama.tiny(**LARGER)
    tlx_optim.save("old.safetensors", None, old)
    new = llama.FlaxLlama(old.config, **options)
    sizes = {"head_size": 12} if "head_axes" in options else None
    report = tlx_optim.load("old.safetensors", None, new, mapping=mapping, sizes=sizes)
    assert_same_logits(new, old)
    assert report.mapping is mapping
    assert len(report.tensors) == len(list(old.parameters()))
    assert {row.matched_by for row in report.tensors} == {"mapping"}


def test_an_average_of_weights_is_shifted_with_them_and_a_moment_is_not():
    old, new = {"w": numbered(3)}, {"w": np.zeros(3, "float32")}
    first, second = (tlx_optim.Adam(lr=0.1, ema=0.5, params=x) for x in (old, new))
    first.apply_gradients([(numbered(3), old["w"])])
    tlx_optim.save("run.safetensors", first, old)
    tlx_optim.load(
        "run.safetensors", second, new, mapping=of({"model": "w", "file": "w", "add": 1})
    )
    for opt, weights in (first, old), (second, new):
        opt.apply_gradients([(-numbered(3), weights["w"])])
    assert_allclose(new["w"], old["w"] + 1, rtol=1e-6)
    with first.averaged(), second.averaged():
        assert_allclose(new["w"], old["w"] + 1, rtol=1e-6)


def test_muon_is_told_when_a_mapping_cuts_its_matrices():
    old, new = {"w": numbered(4, 2)}, {x: np.zeros((2, 2), "float32") for x in "ab"}
    first, second = (tlx_optim.Muon(lr=0.1, params=x) for x in (old, new))
    first.apply_gradients([(numbered(4, 2), old["w"])])
    tlx_optim.save("run.safetensors", first, old)
    mapping = of({"model": ["a", "b"], "file": "w", "pattern": "(a + b) c -> a c, b c"})
    with pytest.raises(ValueError, match=r'other matrices.*allow=\["matrices"\]'):
        tlx_optim.load("run.safetensors", second, new, mapping=mapping)


class Chain(nnx.Module):
    def __init__(self, depth, width):
        self.layers = nnx.List([nnx.Linear(width, width, rngs=nnx.Rngs(0)) for _ in range(depth)])


def torch_chain(depth, width):
    layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(depth))
    return torch.nn.ModuleDict({"layers": layers})


def test_a_load_by_name_gives_a_mapping_that_is_kept_and_replayed():
    tlx_optim.save("tiny.safetensors", None, torch_chain(2, 3))
    report = pickle.loads(pickle.dumps(tlx_optim.load("tiny.safetensors", None, Chain(2, 3))))
    assert sorted(repr(report.mapping).split("\n")) == [
        "layers.{i}.bias <- layers.{i}.bias",
        'layers.{i}.kernel <- layers.{i}.weight: "out in -> in out"',
    ]
    report.mapping.save("chain.json")
    assert WeightMapping.load("chain.json") == report.mapping
    old, new = torch_chain(12, 5), Chain(12, 5)
    torch.save({f"module.{key}": x for key, x in old.state_dict().items()}, "large.pt")
    tlx_optim.load("large.pt", None, new, mapping="chain.json")
    for a, b in zip(old["layers"], new.layers):
        assert_array_equal(b.kernel[...], a.weight.detach().numpy().T)
    tlx_optim.export("large.pdparams", old)
    with pytest.raises(
        ValueError, match="goes from 'torch', but the file has the layouts of paddle"
    ):
        tlx_optim.load("large.pdparams", None, new, mapping="chain.json")
    tlx_optim.save("tuned.safetensors", None, new)
    with pytest.raises(ValueError, match="goes the other way.*like=original.*convert --like"):
        tlx_optim.load("tuned.safetensors", None, old, mapping="chain.json")


def test_what_a_load_left_out_its_mapping_leaves_out():
    tlx_optim.save("a.safetensors", None, {"w": numbered(2), "old_head": numbered(3)})
    new = {"w": np.zeros(2, "float32"), "head": np.zeros(4, "float32")}
    mapping = tlx_optim.load("a.safetensors", None, new, skip=["*head"]).mapping
    assert repr(mapping) == "w <- w\nnothing <- old_head\nhead <- nothing"
    notes = tlx_optim.load("a.safetensors", None, new, mapping=mapping).notes
    assert notes == (
        "the mapping leaves out the file's 'old_head'",
        "the mapping leaves alone the model's 'head'",
    )


ROPE = {
    "model": "q",
    "file": "q",
    "pattern": "(heads two half) in -> in (heads half two)",
    "where": "head_size = two half",
    "proven": {"sizes": {"head_size": 8}, "shapes": [[[8, 3]]]},
}


def in_pairs(weight, head_size):
    return weight.reshape(-1, 2, head_size // 2, 3).swapaxes(1, 2).reshape(-1, 3).T


def test_a_named_size_holds_only_where_it_was_proven():
    def loaded(rows, mapping, **options):
        save_file({"q": numbered(rows, 3)}, "q.safetensors")
        new = {"q": np.zeros((3, rows), "float32")}
        tlx_optim.load("q.safetensors", None, new, mapping=mapping, **options)
        return new["q"]

    mapping = of(ROPE, sizes={"head_size": 8})
    assert_array_equal(loaded(8, mapping), in_pairs(numbered(8, 3), 8))
    with pytest.raises(
        ValueError, match=r'head_size = 8, at other shapes. Pass sizes={"head_size"'
    ):
        loaded(24, mapping)
    wanted = in_pairs(numbered(24, 3), 6)
    assert_array_equal(loaded(24, mapping, sizes={"head_size": 6}), wanted)
    assert_array_equal(loaded(24, of(ROPE, sizes={"head_size": 6})), wanted)
    for sizes, message in [
        ({"head_dim": 6}, "sizes= has 'head_dim', which no entry takes.*'head_size'"),
        ({"head_size": 10}, "'q <- q' does not fit.*head_size is 10.*no whole heads"),
        ({"head_size": 0}, "'q <- q' does not fit"),
        ({"head_size": 10**30}, "head_size must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded(24, mapping, sizes=sizes)


STACK = {"model": "w[{i}]", "file": "h.{i}.w", "pattern": DENSE}
BIAS = {"model": "b", "file": "b"}
CUT = {"model": "c", "file": "c", "pattern": "(a + cut) b -> a b"}
#: What the file, the model and the mapping have besides, and the error.
MISFITS = [
    ({"h.2.w": (3, 4)}, {}, [], r"no place for 'h.2.w', although .* 'w\[{i}\] <-"),
    ({}, {"w": (3, 4, 3)}, [], r"'w\[{i}\] <- h.{i}.w' does not fit: the file has no 'h.2.w'"),
    ({}, {"w": (2, 5, 3)}, [], r"'h.0.w' has the shape \(3, 4\), .* in would be both 4 and 5"),
    ({"h.1.w": (3, 4, 1)}, {}, [], '"out in" does not have 3 axes'),
    ({"b": (4,)}, {}, [], "'b <- b' does not fit.*with no pattern, they must be equal"),
    ({"c": (3,)}, {}, [], r"no place for 'c'\. .* pass skip=\[\"c\"\]"),
    ({}, {"c": (3,)}, [], r"no entry .* fills the model's 'c'.*skip=\[\"c\"\]"),
    ({}, {}, [STACK | {"model": "w[1]", "file": "h.0.w"}], r"two entries .* model's 'w\[1\]'"),
    ({}, {"c": (2, 3)}, [{"model": "c[0]", "file": "b"}], r"nothing fills the model's 'c\[1\]'"),
    ({"c": (2, 3)}, {"c": (3,)}, [{"model": "c", "file": "c[1]"}], r"no place for 'c\[0\]'"),
    ({}, {"c": (2, 3)}, [{"model": "c[7]", "file": "b"}], r"has no 'c\[7\]'"),
    ({"c": (90, 2)}, {"c": (50, 2)}, [CUT], r'50 rows on one side and 90.*allow=\["rows"\]'),
]


@pytest.mark.parametrize("case", MISFITS, ids=range(len(MISFITS)))
def test_a_misfit_is_named_and_changes_nothing(case):
    in_file, in_model, more, message = case
    shapes, rng = {"h.0.w": (3, 4), "h.1.w": (3, 4), "b": (3,)} | in_file, np.random.default_rng(0)
    save_file({key: rng.normal(size=x) for key, x in shapes.items()}, "a.safetensors")
    model = {key: np.zeros(x) for key, x in ({"b": (3,), "w": (2, 4, 3)} | in_model).items()}
    with pytest.raises(ValueError, match=message):
        tlx_optim.load("a.safetensors", None, model, mapping=of(BIAS, STACK, *more))
    assert not any(x.any() for x in model.values())


def test_masks_ties_and_padding_need_no_word():
    table = numbered(50, 2)
    file = {"table": table, "head": table, "attn.bias": np.ones((1, 1, 4, 4), "float32")}
    save_file(file, "a.safetensors")
    model, mapping = (
        {"t": np.ones((64, 2), "float32")},
        of({"model": "t", "file": "table", "pattern": "a b -> (a + pad) b"}),
    )
    assert len(tlx_optim.load("a.safetensors", None, model, mapping=mapping).notes) == 2
    assert_array_equal(model["t"], np.pad(table, [(0, 14), (0, 0)]))
    save_file(file | {"head": table + 1}, "a.safetensors")
    with pytest.raises(ValueError, match="no place for 'head'"):
        tlx_optim.load("a.safetensors", None, model, mapping=mapping)


@pytest.mark.parametrize("skipped", ["w", "h"])
def test_skip_takes_the_name_on_either_side(skipped):
    save_file({"h.0.w": numbered(9, 9), "b": numbered(3)}, "a.safetensors")
    model = {"b": np.zeros(3), "w": np.zeros((1, 4, 3))}
    tlx_optim.load("a.safetensors", None, model, mapping=of(BIAS, STACK), skip=[skipped])
    assert model["b"].all() and not model["w"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"a": 1}}, "pass mapping= too"),
        ({"mapping": {"entries": []}}, "must be a WeightMapping or the path of one"),
        ({"mapping": of(BIAS), "names": {"b": "b"}}, "in place of names="),
        ({"mapping": of(BIAS), "layouts": {"b": tlx_optim.Layout()}}, "in place of layouts="),
        ({"mapping": of(BIAS), "sizes": 3}, "sizes must be a dict"),
    ],
)
def test_no_argument_is_ignored(options, message):
    save_file({"b": numbered(3)}, "a.safetensors")
    with pytest.raises(TypeError, match=message):
        tlx_optim.load("a.safetensors", None, {"b": np.zeros(3)}, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_may_add_a_byte_order_mark(encoding, tmp_path):
    (tmp_path / "m.json").write_text(json.dumps({"entries": [STACK]}), encoding)
    assert WeightMapping.load("m.json") == of(STACK)


BAD_FILES = {
    '{"entries": [{"model": "a", "file": "b"},]}': "not JSON .*line 1 column 42",
    "\udcff\udcfe\udcfd": "not JSON",
    "[" * 10**5: "nested more than",
    "[]": "the mapping must be a dict",
    "{}": "'entries' is missing",
    '{"entries": [], "entries": []}': "'entries' comes twice",
    '{"entries": [], "size": {}}': "unknown key 'size'.*'sizes'",
    '{"entries": [], "tlx_optim_mapping": 2}': "tlx_optim_mapping must be 1",
    '{"entries": [], "sizes": {"a": 1e99}}': "a must be at least 0",
    '{"entries": [], "sizes": {"a": 1}}': "has 'a', which no entry takes",
    '{"entries": [{"model": "a"}]}': r"'file' is missing from entries\[0\]",
    '{"entries": [{"model": 1, "file": "b"}]}': "model must be a name or a list of names",
    '{"entries": [{"model": "a", "file": "b", "patern": ""}]}': "unknown key 'patern'.*'pattern'",
}


@pytest.mark.parametrize("text", BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_malformed_file_is_refused(text, tmp_path):
    (tmp_path / "m.json").write_text(text, errors="surrogateescape")
    with pytest.raises(ValueError, match=f"cannot read the mapping 'm.json': .*{BAD_FILES[text]}"):
        WeightMapping.load("m.json")


BAD_ENTRIES = [
    ({"pattern": "a b"}, 'has one "->"'),
    ({"pattern": "(a b -> a b"}, "a bracket is left open"),
    ({"pattern": "a + b -> a b"}, "a sum goes in brackets"),
    ({"pattern": "a ... -> a ..."}, "'.' is out of place"),
    ({"pattern": "a b -> b c"}, "only one side of \"->\" has 'a', 'c'"),
    ({"pattern": "a a -> a a"}, "two axes of one name"),
    ({"pattern": "(a 2) -> (2 a)"}, "give the axis of 2 a name"),
    ({"pattern": "(a + b) -> a, b"}, "its pattern is for 1 and 2"),
    ({"pattern": "(a + b) c -> (d + e) c"}, "nothing on the other side"),
    ({"pattern": "(a + a) -> a"}, "two parts of the file have the same axes"),
    ({"pattern": "(" * 9999 + "a -> a"}, "out of place"),
    ({"pattern": " ".join(f"(a{i} + b{i})" for i in range(60)) + " -> 1"}, "more than 4096 parts"),
    ({"pattern": "a -> a", "where": "a"}, "is no equation"),
    ({"where": "a = 1"}, 'has one "->"'),
    ({"add": "1"}, "add must be a number"),
    ({"add": float("nan")}, "add must be a number"),
    ({"fold": "product"}, "fold must be one of"),
    ({"file": "b.{i}"}, "have other indices"),
    ({"file": "b.{2*i}"}, "has an index that is not like"),
    ({"file": "b[-1]"}, "has a subscript that is not like"),
    ({"file": [], "add": 1}, "only the names of one side"),
    ({"proven": {"sizes": {"a": -1}, "shapes": []}}, "a must be at least 0"),
]


@pytest.mark.parametrize(("fields", "cause"), BAD_ENTRIES, ids=range(len(BAD_ENTRIES)))
def test_a_malformed_entry_is_named(fields, cause):
    with pytest.raises(ValueError, match=re.escape("entries[1], for 'w'")) as raised:
        of(BIAS, {"model": "w", "file": "b"} | fields)
    assert cause in str(raised.value)
