"""The hub's files: replaying a mapping on them, and writing a model back as they have it."""

import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import tlx_optim
from tests.helpers.mapping_kit import (
    LARGER,
    abstract,
    assert_same_logits,
    files_of,
    from_pretrained,
    llama_entries,
    of,
)
from tests.real_models import gpt2, llama, sources
from tlx_optim.checkpoint import container
from tlx_optim.cli import main
from tlx_optim.common import progress

STACKED = {"scan": True, "in_pairs": True}
#: Runs the command where `import torch` fails, as does that of any other framework.
WITH_NO_FRAMEWORK = """
import runpy, sys
names = "torch tensorflow keras paddle mindspore jittor jax flax ml_dtypes transformers einops"
sys.modules.update(dict.fromkeys(names.split()))
runpy.run_module("tlx_optim", run_name="__main__")
"""

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def on_the_hub(model, folder="hub", **options):
    model.save_pretrained(folder, **options)
    with open(f"{folder}/tokenizer.json", "w") as stream:
        stream.write("{}")


@pytest.mark.parametrize(("saved", "loaded"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_an_untouched_model_comes_back_bit_for_bit(saved, loaded, tmp_path):
    old = llama.tiny(**LARGER).to(getattr(torch, saved))
    on_the_hub(old, max_shard_size="40KB")
    original = files_of(tmp_path / "hub")
    (tmp_path / "hub/tf_model.h5").write_bytes(b"other weights")
    mapping = of(*llama_entries(**STACKED))
    new = nnx.eval_shape(lambda: llama.FlaxLlama(old.config, dtype=jnp.dtype(loaded), **STACKED))
    tlx_optim.load("hub", None, new, mapping=mapping)
    for _ in range(2):  # The second time, the folder is there.
        tlx_optim.export("back", new, like="hub", mapping=mapping)
        assert len(original) > 6 and files_of(tmp_path / "back") == original


@pytest.mark.parametrize("options", [{}, STACKED], ids=["listed", "stacked"])
def test_a_sharded_model_goes_both_ways_with_a_bar_and_little_memory(options, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "tqdm", partial(progress.tqdm, disable=False))
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16}
    old, mapping = llama.tiny(**sizes).bfloat16(), of(*llama_entries(**options))
    on_the_hub(old, max_shard_size="5MB")
    new = abstract(old.config, options | {"dtype": jnp.bfloat16}, is_sharded=True)
    tlx_optim.load("hub", None, new, mapping=mapping)
    tracemalloc.start()
    tlx_optim.export("back", new, like="hub", mapping=mapping)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < old.num_parameters()  # That is half of its bytes.
    assert files_of(Path("back")) == files_of(Path("hub"))
    bars = capsys.readouterr().err
    assert "tlx_optim: loading: 100%" in bars and "tlx_optim: exporting: 100%" in bars


@pytest.mark.parametrize("stacked", [False, True])
def test_every_bfloat16_reaches_jax_unwidened(stacked, monkeypatch):
    bits = np.arange(2**16, dtype="uint16").reshape(2, 64, 512)
    bits[bits & 0x7FFF > 0x7F80] = 0x7FC0  # XLA may turn any NaN into this one.
    save_file({f"w.{i}": x.view(jnp.bfloat16) for i, x in enumerate(bits)}, "hub.safetensors")
    weights = [nnx.Param(jnp.ones((600, 64), jnp.bfloat16)) for _ in bits]
    model = nnx.Dict(w=nnx.Param(jnp.stack(weights)) if stacked else nnx.List(weights))
    entry = {"model": "w[{i}]" if stacked else "w.{i}", "file": "w.{i}"}
    mapping = of(entry | {"pattern": "a b -> (b + pad) a"})
    monkeypatch.delattr(container, "from_bits")
    tlx_optim.load("hub.safetensors", None, model, mapping=mapping, allow=["rows"])
    loaded = np.array([model.w[i][...] for i in range(2)]).view("uint16")
    assert_array_equal(loaded, np.pad(bits.swapaxes(1, 2), [(0, 0), (0, 88), (0, 0)]))


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x + b"0", lambda x: x[:20]])
def test_a_damaged_last_shard_is_refused_before_anything_is_written(damage):
    old = llama.tiny().bfloat16()
    on_the_hub(old, max_shard_size="10KB")
    last = max(Path("hub").glob("*.safetensors"))
    last.write_bytes(damage(last.read_bytes()))
    new = abstract(old.config, {"dtype": jnp.bfloat16})
    with pytest.raises(ValueError, match=f"{last.name}.*truncated or damaged"):
        tlx_optim.load("hub", None, new, mapping=of(*llama_entries()))
    assert not any(isinstance(x, jax.Array) for x in jax.tree.leaves(nnx.state(new)))


def test_transformers_own_class_needs_no_mapping(tmp_path):
    old, new = (llama.tiny("mixtral", seed, num_local_experts=3) for seed in (0, 1))
    on_the_hub(old)
    report = tlx_optim.load("hub", None, new)
    assert all(torch.equal(a, b) for a, b in zip(old.parameters(), new.parameters()))
    assert "block_sparse_moe.experts.{j}.w2.weight" in repr(report.mapping)
    tlx_optim.export("back", new, like="hub")
    assert files_of(tmp_path / "back") == files_of(tmp_path / "hub")


@pytest.mark.parametrize("framework", ["keras", "paddle"])
def test_gpt2_is_tuned_elsewhere_and_goes_back(framework):
    tiny, batch, run = sources.torch_gpt2(False)
    tiny.eval()
    build = getattr(gpt2, f"{framework}_gpt2")
    ids = batch if framework == "keras" else tlx_optim.get_backend("paddle").from_numpy(batch)
    tlx_optim.save("tiny.safetensors", None, tiny, probe=lambda: run(torch.tensor(batch)))
    small = build(tiny.config)
    mapping = tlx_optim.load("tiny.safetensors", None, small, probe=lambda: small(ids)).mapping

    config = transformers.GPT2Config(vocab_size=60, n_positions=9, n_embd=12, n_layer=3, n_head=3)
    old = sources.randomised(transformers.GPT2LMHeadModel(config)).eval()
    config.save_pretrained("hub")
    # As on the hub: with no prefix, and with each block's mask.
    masks = {f"h.{i}.attn.bias": torch.ones(1, 1, 9, 9).tril() for i in range(3)}
    torch.save(old.transformer.state_dict() | masks, "hub/pytorch_model.bin")
    new = build(config)
    tlx_optim.load("hub", None, new, mapping=mapping)
    assert_allclose(new(ids), old(torch.tensor(batch)).logits.detach(), atol=1e-5)
    opt = tlx_optim.Adam(lr=0.05, params=new)
    opt.backward(lambda: sum(sum(sum(new(ids) ** 2))))
    opt.step()
    tlx_optim.export("tuned", new, like="hub", mapping=mapping)
    assert_allclose(
        from_pretrained("tuned")(torch.tensor(batch)).logits.detach(), new(ids), atol=1e-5
    )


def test_with_no_mapping_it_matches_as_load_would(paddle, tmp_path):
    def layers(nn, dense):
        return [("c_fc", dense(4, 6)), ("c_proj", dense(6, 6)), ("ln", nn.LayerNorm(6))]

    old = torch.nn.ModuleDict(layers(torch.nn, lambda a, b: transformers.Conv1D(b, a)))
    state = {key: x.numpy() for key, x in sources.randomised(old).state_dict().items()}
    save_file(state, "hub.safetensors", {"format": "pt"})
    new = paddle.nn.LayerDict(layers(paddle.nn, paddle.nn.Linear))
    tlx_optim.load("hub.safetensors", None, new)
    tlx_optim.export("back.safetensors", new, like="hub.safetensors")
    tlx_optim.save("new.safetensors", None, new)
    assert main(["convert", "new.safetensors", "too.safetensors", "--like", "hub.safetensors"]) == 0
    found = files_of(tmp_path)
    assert found["back.safetensors"] == found["too.safetensors"] == found["hub.safetensors"]


def exported(original, entries, model, change, skip=None, allow=None):
    save_file(original, "hub.safetensors")
    options = {"mapping": of(*entries), "skip": skip, "allow": allow}
    tlx_optim.load("hub.safetensors", None, model, **options)
    change()
    tlx_optim.export("back.safetensors", model, like="hub.safetensors", **options)
    return load_file("back.safetensors")


def test_what_the_model_lacks_comes_from_the_original():
    table, other = np.random.default_rng(0).normal(size=(2, 66, 3))
    entry = {"model": "t", "file": "table", "pattern": "(2 + a + cut) b -> a b"}
    original, model = {"table": table, "head": table, "other": other}, {"t": np.zeros((60, 3))}
    back = exported(
        original, [entry], model, lambda: model["t"].fill(7), skip=["other"], allow=["rows"]
    )
    assert_array_equal(back["table"], np.concatenate([table[:2], model["t"], table[62:]]))
    assert_array_equal(back["head"], back["table"])
    assert_array_equal(back["other"], other)


def test_adding_one_loses_no_bits_of_what_stayed_as_it_was():
    weight, model = np.array([1e-9, 0.1, 0.3], "float32"), {"w": np.zeros(3, "float32")}
    entries = [{"model": "w", "file": "w", "add": 1}]
    back = exported({"w": weight}, entries, model, lambda: model["w"].put(2, 1.5))
    assert_array_equal(back["w"], np.array([1e-9, 0.1, 0.5], "float32"))


def test_copies_that_have_diverged_are_refused(tmp_path):
    model = {"a": np.zeros((2, 3)), "b": np.zeros((3, 2))}
    entries = [{"model": "a", "file": "t"}, {"model": "b", "file": "t", "pattern": "x y -> y x"}]
    original = {"t": np.arange(6.0).reshape(2, 3)}
    assert_array_equal(exported(original, entries, model, lambda: None)["t"], original["t"])
    before = files_of(tmp_path)
    with pytest.raises(ValueError, match="'a', 'b' were all loaded from 't', but now they differ"):
        exported(original, entries, model, lambda: model["b"].fill(1))
    assert files_of(tmp_path) == before


def test_a_tensor_that_the_model_lacks_is_kept_only_on_request():
    on_the_hub(llama.tiny("qwen2"))
    new = llama.FlaxLlama(llama.tiny().config)
    with pytest.raises(ValueError, match="no place for .*_proj.bias.*pass skip="):
        tlx_optim.export("back", new, like="hub", mapping=of(*llama_entries()))


def test_the_users_own_files_in_the_folder_are_not_lost(capsys):
    old = llama.tiny()
    on_the_hub(old)
    Path("out").mkdir()
    Path("hub/tokenizer.json").write_text("original")
    Path("out/tokenizer.json").write_text("extended")
    tlx_optim.export("out", old, like="hub")
    assert Path("out/tokenizer.json").read_text() == "extended"
    tlx_optim.save("out/model.safetensors", None, old)
    assert main(["convert", "out/model.safetensors", "out", "--like", "hub"]) == 2
    assert "holds the input" in capsys.readouterr().err
    Path("out/config.json").write_text("{}")
    with pytest.raises(ValueError, match="another config.json"):
        tlx_optim.export("out", old, like="hub")


def test_the_first_term_of_a_sum_takes_its_change():
    model, entries = {"b": np.zeros(2)}, [{"model": "b", "file": ["x", "y"], "fold": "sum"}]
    original = {"x": np.array([1e-20, 1]), "y": np.array([1.0, 2])}
    back = exported(original, entries, model, lambda: model["b"].put(1, 7))
    assert {key: x.tolist() for key, x in back.items()} == {"x": [1e-20, 5], "y": [1, 2]}


def test_a_fold_of_a_tensor_that_has_another_use_is_not_undone():
    model = {"a": np.zeros(2), "b": np.zeros(2)}
    entries = [{"model": "a", "file": ["x", "y"], "fold": "sum"}, {"model": "b", "file": "y"}]
    with pytest.raises(ValueError, match="'a' came from 'x', 'y' by the fold 'sum', which cannot"):
        exported({"x": np.ones(2), "y": np.arange(2.0)}, entries, model, lambda: None)


def test_nothing_is_written_where_it_would_do_harm(tmp_path):
    old = llama.tiny()
    on_the_hub(old, max_shard_size="20KB")
    on_the_hub(old, "single")
    tlx_optim.save("ours.safetensors", None, old)
    (tmp_path / "link").symlink_to("hub")
    before = sorted(tmp_path.rglob("*"))
    for path, like, message in [
        ("hub", "hub", "the original itself"),
        ("link", "hub", "the original itself"),
        ("single/model.safetensors", "single/model.safetensors", "the original itself"),
        ("single", "hub", "other weights.*'model.safetensors'"),
        ("out.safetensors", "hub", "the path must be a folder too"),
        ("out", "single/model.safetensors", "must be a .safetensors file too"),
        ("out.safetensors", "ours.safetensors", "tlx_optim.save wrote this one"),
    ]:
        with pytest.raises(ValueError, match=message):
            tlx_optim.export(path, old, like=like)
    shallow = llama.FlaxLlama(llama.tiny(num_hidden_layers=1).config)
    with pytest.raises(ValueError, match="no place for 'model.layers.1.*has the entry 'blocks"):
        tlx_optim.export("out", shallow, like="hub", mapping=of(*llama_entries()))
    with torch.no_grad():
        old.model.norm.weight.fill_(1e9)
    llama.tiny().half().save_pretrained("single")
    with pytest.raises(ValueError, match="do not fit"):
        tlx_optim.export("out", old, like="single")
    for options in {"mapping": of()}, {"skip": ["x"]}, {"like": "hub", "to": "torch"}:
        with pytest.raises(TypeError, match="like="):
            tlx_optim.export("out", old, **options)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_command_goes_both_ways_with_no_framework(dtype, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(tlx_optim.__file__).parents[1]))
    old = llama.tiny(**LARGER).to(dtype)
    on_the_hub(old, max_shard_size="40KB")
    options = STACKED | {"head_axes": False}
    of(*llama_entries(**options)).save("m.json")
    there = ["convert", "hub", "flax.safetensors", "--mapping", "m.json"]
    back = ["convert", "flax.safetensors", "back", "--mapping", "m.json", "--like", "hub"]
    assert main(there) == 2
    assert "Pass --size head_size=..." in capsys.readouterr().err
    for words in there, back:
        command = [sys.executable, "-c", WITH_NO_FRAMEWORK, *words, "--size=head_size=12"]
        subprocess.run(command, check=True)
    assert files_of(tmp_path / "back") == files_of(tmp_path / "hub")
    new = llama.FlaxLlama(old.config, **options)
    tlx_optim.load("flax.safetensors", None, new)
    assert_same_logits(new, from_pretrained("hub"))
    for words, message in [
        ([*there, "--size", "head_size"], "takes a name and a number"),
        ([*there, "--size", "width=3"], "--size has 'width', which no entry takes"),
        ([*there[:3], "--size", "a=1"], "pass --mapping too"),
        ([*back, "--to", "torch"], "leave out --to"),
    ]:
        assert main(words) == 2
        assert message in capsys.readouterr().err
