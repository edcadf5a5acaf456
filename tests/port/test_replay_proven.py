"""A probe proves a mapping on a tiny model. It then loads a larger one's hub files, and goes back.

The judges are transformers' own loader, and a batch that the probe never saw.
"""

import json
import re
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from huggingface_hub import snapshot_download
from numpy.testing import assert_allclose
from torch import nn

import tlx_optim
from tests.helpers.mapping_kit import (
    LARGER,
    abstract,
    assert_same_logits,
    files_of,
    from_pretrained,
    proven,
    tune,
)
from tests.real_models import gpt2, llama, sources
from tests.real_models.keras_hub_pairs import PAIRS
from tests.real_models.keras_hub_pairs.pair import LIMIT, difference

pytestmark = [
    pytest.mark.usefixtures("in_a_new_folder"),
    pytest.mark.filterwarnings("ignore:Layer .* does not support masking"),
]

MIXTRAL = {"model_type": "mixtral", "num_local_experts": 3}
PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
PHI3 = {"model_type": "phi3", "rope_parameters": PARTIAL}
FLAT = {"in_pairs": True, "head_axes": False}
#: The config, how the Flax model is written, and the sizes that no shape gives.
DECODERS = {
    "plain": ({}, {}, None),
    "pairs, scanned": ({"tie_word_embeddings": False}, {"in_pairs": True, "scan": True}, None),
    "pairs, flat": ({}, FLAT, {"head_size": 12}),
    "pairs, with norms": ({"model_type": "qwen3"}, FLAT | {"qk_norm": True}, {"head_size": 12}),
    "pairs, partial and fused": (
        PHI3 | {"head_dim": 16},
        {"in_pairs": True},
        {"rotary_size": 6},
    ),
    "experts": (MIXTRAL, {}, None),
    "experts under vmap": (MIXTRAL, {"experts": "vmap", "in_pairs": True}, None),
    "experts in einsums, scanned": (MIXTRAL, {"experts": "einsum", "scan": True}, None),
}


def assert_sharded(model):
    table = model.table.embedding[...]
    assert [x.data.shape[1] for x in table.addressable_shards] == [table.shape[1] // 4] * 4


@pytest.mark.exhaustive(when=lambda case: "scanned" not in case)
@pytest.mark.parametrize("case", DECODERS)
def test_a_larger_decoder_loads_from_its_files_and_goes_back(case):
    config, options, sizes = DECODERS[case]
    given = {"mapping": proven(llama.tiny(**config), **options), "sizes": sizes}
    more_experts = {"num_local_experts": 5} if "experts" in case else {}
    old = llama.tiny(**config | LARGER | more_experts)
    old.save_pretrained("hub", max_shard_size="60KB")
    new = abstract(old.config, options, is_sharded=True)
    if sizes:
        with pytest.raises(ValueError, match=f'Pass sizes={{"{next(iter(sizes))}"'):
            tlx_optim.load("hub", None, new, mapping=given["mapping"])
    tlx_optim.load("hub", None, new, **given)
    assert_sharded(new)
    assert_same_logits(new, old)
    tlx_optim.export("back", new, like="hub", **given)
    assert files_of(Path("back")) == files_of(Path("hub"))
    tune(new)
    tlx_optim.export("tuned", new, like="hub", **given)
    assert_same_logits(new, from_pretrained("tuned"))


def test_a_proven_size_is_not_stretched_to_other_heads():
    mapping = proven(llama.tiny(**PHI3), in_pairs=True)
    old = llama.tiny(**PHI3, num_attention_heads=2, num_key_value_heads=1, head_dim=16)
    old.save_pretrained("hub")  # Its tensors have the same shapes.
    new = llama.FlaxLlama(old.config, in_pairs=True)
    with pytest.raises(ValueError, match='Pass sizes={"rotary_size"'):
        tlx_optim.load("hub", None, new, mapping=mapping)
    with pytest.raises(ValueError, match="turns 4 values of each head"):
        tlx_optim.load("hub", None, new, mapping=mapping, sizes={"rotary_size": 8})


@pytest.mark.exhaustive(when=lambda optimizer: optimizer != "Muon")
@pytest.mark.parametrize("optimizer", ["AdamW", "Muon", "Adafactor"])
def test_a_run_goes_on_in_a_larger_scanned_model_with_rope_in_pairs(optimizer):
    config, options, _ = DECODERS["pairs, scanned"]
    mapping, old = proven(llama.tiny(**config), **options), llama.tiny(**config | LARGER)
    new = llama.FlaxLlama(old.config, **options)
    first, second = (getattr(tlx_optim, optimizer)(lr=3e-3, params=x) for x in (old, new))

    def in_torch(step):
        return first.step(lambda: (llama.logits(old, llama.tokens(step)) ** 2).mean()).item()

    with_gradients = nnx.jit(nnx.value_and_grad(lambda model, ids: (model(ids) ** 2).mean()))

    def in_flax(step):
        loss, gradients = with_gradients(new, llama.tokens(step))
        weights = jax.tree.leaves(nnx.state(new, nnx.Param), lambda x: isinstance(x, nnx.Param))
        second.apply_gradients(zip(jax.tree.leaves(gradients), weights))
        return float(loss)

    for step in range(3):
        in_torch(step)
    tlx_optim.save("run.safetensors", first, old)
    assert tlx_optim.load("run.safetensors", second, new, mapping=mapping).iterations == 3
    assert_allclose(*([*map(each, range(3, 8))] for each in (in_flax, in_torch)), rtol=2e-5)


def on_the_hub(name):
    return snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("options", [{}, FLAT | {"scan": True}], ids=["plain", "pairs, scanned"])
def test_smollm2_loads_from_the_hub_and_comes_back(options, is_sharded):
    folder = on_the_hub("HuggingFaceTB/SmolLM2-135M")
    old, sizes = from_pretrained(folder), {"head_size": 64} if options else None
    given = {"mapping": proven(llama.tiny(), **options), "sizes": sizes}
    new = abstract(old.config, options, is_sharded)
    tlx_optim.load(folder, None, new, **given)
    if is_sharded:
        assert_sharded(new)
    assert_same_logits(new, old)
    tlx_optim.export("back", new, like=folder, **given)
    assert files_of(Path("back")).items() <= files_of(Path(folder)).items()
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= files_of(Path("back")).keys()


@pytest.mark.exhaustive
@pytest.mark.parametrize("framework", ["keras", "paddle"])
def test_gpt2_loads_from_the_hub_and_comes_back(framework):
    tiny, batch, run = sources.torch_gpt2(False)
    build, folder = getattr(gpt2, f"{framework}_gpt2"), on_the_hub("openai-community/gpt2")
    to_ids = tlx_optim.get_backend("paddle").from_numpy if framework == "paddle" else np.asarray
    tlx_optim.save("tiny.safetensors", None, tiny.eval(), probe=lambda: run(torch.tensor(batch)))
    small = build(tiny.config)
    report = tlx_optim.load("tiny.safetensors", None, small, probe=lambda: small(to_ids(batch)))
    old = from_pretrained(folder)
    new = build(old.config)
    tlx_optim.load(folder, None, new, mapping=report.mapping)
    assert_same_logits(lambda ids: new(to_ids(ids)).numpy(), old)
    tlx_optim.export("back", new, like=folder, mapping=report.mapping)
    assert files_of(Path("back")).items() <= files_of(Path(folder)).items()
    tlx_optim.Adam(1e-4, params=new).step(lambda: sum(sum(new(to_ids(batch))))[0])
    tlx_optim.export("tuned", new, like=folder, mapping=report.mapping)
    assert files_of(Path("tuned")) != files_of(Path("back"))
    assert_same_logits(lambda ids: new(to_ids(ids)).numpy(), from_pretrained("tuned"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "model_class", "skip"),
    [
        ("facebook/dinov2-small", "Dinov2Model", []),
        (
            "google-t5/t5-small",
            "T5ForConditionalGeneration",
            ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"],
        ),
        ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", ["wav2vec2.masked_spec_embed"]),
    ],
)
def test_the_hubs_files_load_into_transformers_own_classes(name, model_class, skip):
    """T5's file has a tensor that the model never uses, and wav2vec2's lacks one for training."""
    folder, model_class = on_the_hub(name), getattr(transformers, model_class)
    old = model_class.from_pretrained(folder)
    new = model_class(old.config)
    if skip:
        with pytest.raises(ValueError, match=re.escape(f"pass skip={json.dumps(skip)}")):
            tlx_optim.load(folder, None, new)
    tlx_optim.load(folder, None, new, skip=skip)
    for key, tensor in old.state_dict().items():
        assert key in skip or torch.equal(new.state_dict()[key], tensor), key
    tlx_optim.export("back", new, like=folder, skip=skip)
    assert files_of(Path("back")).items() <= files_of(Path(folder)).items()


#: Interleaved heads, norms that scale by 1 + weight, rows that are cut, and a row that is added.
KERAS_HUB = ["llama", "bloom", "gemma", "bart", "mixtral", "roberta"]


@pytest.mark.exhaustive(when=lambda name: name != "bloom")
@pytest.mark.parametrize("name", KERAS_HUB)
def test_a_backbone_of_keras_hub_is_tuned_and_goes_back(name):
    pair = PAIRS[name]()
    pair.port().mapping.save("mapping.json")
    new = pair.new_target("float32")
    tlx_optim.load(pair.folder, None, new, mapping="mapping.json")
    assert pair.error(new) <= LIMIT
    tlx_optim.export("back", new, like=pair.folder, mapping="mapping.json")
    assert files_of(Path("back")) == files_of(pair.folder)
    new.set_weights([x + 0.1 * np.sin(9 * x) for x in new.get_weights()])
    tlx_optim.export("tuned", new, like=pair.folder, mapping="mapping.json")
    tuned, info = type(pair.source).from_pretrained("tuned", output_loading_info=True)
    assert not any(info.values()) and pair.error(new) > 100 * LIMIT
    assert difference(pair.source_probe(1, tuned)(), pair.target_probe(1, new)()) <= LIMIT


def randomised(*layers):
    model = sources.randomised(nn.Sequential(*layers))
    model(torch.randn(4, 3, 9))  # This moves the running statistics and the singular vectors.
    return model.eval()


def normed(norm, **options):
    def build(width, is_source):
        wrap = (lambda layer: norm(layer, **options)) if is_source else (lambda layer: layer)
        return randomised(wrap(nn.Conv1d(3, width, 2)), wrap(nn.ConvTranspose1d(width, 2, 3)))

    return build


def with_a_bias_before_a_norm(width, is_source):
    return randomised(nn.Conv1d(3, width, 2, bias=is_source), nn.BatchNorm1d(width))


FOLDS = {
    "weight_norm": normed(nn.utils.parametrizations.weight_norm),
    "weight_norm along the kernel": normed(nn.utils.parametrizations.weight_norm, dim=2),
    "weight_norm of the whole": normed(nn.utils.parametrizations.weight_norm, dim=None),
    "spectral_norm": normed(nn.utils.spectral_norm),
    "subtract": with_a_bias_before_a_norm,
}


@pytest.mark.parametrize("case", FOLDS)
def test_a_fold_is_replayed_and_undone(case):
    old, new, x = FOLDS[case](4, True), FOLDS[case](4, False), torch.randn(2, 3, 9)
    tlx_optim.save("tiny.safetensors", None, old, probe=lambda: old(x))
    mapping = tlx_optim.load("tiny.safetensors", None, new, probe=lambda: new(x)).mapping
    mapping.save("mapping.json")
    assert f"<- {case.split()[0]}(" in repr(mapping)
    old, new = FOLDS[case](7, True), FOLDS[case](7, False)
    torch.save(old.state_dict(), "large.pt")
    report = tlx_optim.load("large.pt", None, new, mapping="mapping.json")
    assert sum("training will differ" in note for note in report.notes) == 1
    torch.testing.assert_close(new(x), old(x))
    export = partial(tlx_optim.export, "back.pt", new, like="large.pt", mapping="mapping.json")
    if case == "spectral_norm":  # A tuned weight need not have the norm 1.
        with pytest.raises(ValueError, match="'spectral_norm', which cannot be undone"):
            export()
        return
    export()
    torch.testing.assert_close(torch.load("back.pt"), old.state_dict(), rtol=0, atol=0)
    for tensor in new.state_dict().values():
        tensor += 0.1 * tensor.sin() if tensor.is_floating_point() else 0
    export()
    old.load_state_dict(torch.load("back.pt"))
    torch.testing.assert_close(old(x), new(x))


class Patches(nn.Module):
    """Embeds each patch of an image: by a convolution, or by a dense layer as a ViT may."""

    def __init__(self, size, width, channels_at=None, channels=3):
        super().__init__()
        self.size, self.channels_at, self.head = size, channels_at, nn.Linear(width, 2)
        self.embed = nn.Conv2d(channels, width, size, size)
        if channels_at:
            self.embed = nn.Linear(channels * size**2, width)

    def forward(self, x):
        if not self.channels_at:
            return self.head(self.embed(x).movedim(1, -1).tanh())
        patches = x.unfold(2, self.size, self.size).unfold(3, self.size, self.size)
        return self.head(self.embed(patches.movedim(1, self.channels_at).flatten(3)).tanh())


def mapping_between(old, new, x):
    tlx_optim.save("tiny.safetensors", None, old, probe=lambda: old(x))
    return tlx_optim.load("tiny.safetensors", None, new, probe=lambda: new(x)).mapping


def assert_goes_both_ways(mapping, old, new, x):
    torch.save(old.state_dict(), "large.pt")
    tlx_optim.load("large.pt", None, new, mapping=mapping)
    torch.testing.assert_close(new(x), old(x))
    tlx_optim.export("back.pt", new, like="large.pt", mapping=mapping)
    torch.testing.assert_close(torch.load("back.pt"), old.state_dict(), rtol=0, atol=0)
    for tensor in new.state_dict().values():
        tensor += 0.1 * tensor.sin()
    tlx_optim.export("back.pt", new, like="large.pt", mapping=mapping)
    old.load_state_dict(torch.load("back.pt"))
    torch.testing.assert_close(old(x), new(x))


@pytest.mark.parametrize("channels_at", [-3, -1])
def test_a_convolution_of_larger_patches_becomes_a_dense_layer(channels_at):
    x = torch.randn(2, 3, 8, 8)
    mapping = mapping_between(Patches(2, 5), Patches(2, 5, channels_at), x)
    assert_goes_both_ways(mapping, Patches(4, 7), Patches(4, 7, channels_at), x)


def test_patches_of_one_channel_prove_no_order_for_three():
    tiny = (Patches(2, 5, channels_at, channels=1) for channels_at in (None, -1))
    mapping = mapping_between(*tiny, torch.randn(2, 1, 8, 8))
    torch.save(Patches(2, 5).state_dict(), "large.pt")
    with pytest.raises(ValueError, match="entry 'embed.weight <- embed.weight' does not fit"):
        tlx_optim.load("large.pt", None, Patches(2, 5, -1), mapping=mapping)


class Embeddings(nn.Module):
    """Adds up the embeddings of words, of positions from `first` on, and of any token types."""

    def __init__(self, width, types=0, first=0):
        super().__init__()
        self.words, self.places = nn.Embedding(30, width), nn.Embedding(first + 3 * width, width)
        self.types = nn.Embedding(types, width) if types else torch.zeros_like
        self.first, self.head = first, nn.Linear(width, 2)

    def forward(self, ids):
        x = self.words(ids) + self.places(self.first + torch.arange(ids.shape[1]))
        return self.head(x + self.types(0 * ids if isinstance(self.types, nn.Module) else x))


@pytest.mark.parametrize("first", [0, 2])
def test_a_table_of_one_row_is_folded_but_one_of_two_is_refused(first):
    ids = torch.randint(30, (2, 5))
    mapping = mapping_between(Embeddings(4, 1, first), Embeddings(4), ids)
    assert_goes_both_ways(mapping, Embeddings(6, 1, first), Embeddings(6), ids)
    torch.save(Embeddings(6, 2, first).state_dict(), "two.pt")
    with pytest.raises(ValueError, match=r"places.weight <- add_row\(places.weight, types.weight"):
        tlx_optim.load("two.pt", None, Embeddings(6), mapping=mapping)


@pytest.mark.exhaustive
def test_a_tied_table_fills_a_head_of_its_own_but_an_untied_file_is_refused():
    tiny, old, ids = llama.tiny(), llama.tiny(**LARGER), llama.tokens()
    untied = llama.tiny(**LARGER, tie_word_embeddings=False)
    small = llama.FlaxLlama(llama.tiny(tie_word_embeddings=False).config)
    tlx_optim.save("tiny.safetensors", None, tiny, probe=lambda: llama.logits(tiny, ids))
    mapping = tlx_optim.load("tiny.safetensors", None, small, probe=lambda: small(ids)).mapping
    old.save_pretrained("hub"), untied.save_pretrained("untied")
    new = abstract(untied.config, {})
    with pytest.raises(ValueError, match="no place for 'lm_head.weight'"):
        tlx_optim.load("untied", None, new, mapping=mapping)
    tlx_optim.load("hub", None, new, mapping=mapping)
    assert_same_logits(new, old)
    tlx_optim.export("back", new, like="hub", mapping=mapping)
    assert files_of(Path("back")) == files_of(Path("hub"))
    new.unembed.kernel[...] += 1
    with pytest.raises(ValueError, match="all loaded from 'model.embed_tokens.weight'"):
        tlx_optim.export("tuned", new, like="hub", mapping=mapping)


def test_a_load_into_a_weight_norm_says_why_it_has_no_mapping():
    old, new = (FOLDS["weight_norm"](4, is_source) for is_source in (False, True))
    tlx_optim.save("tiny.safetensors", None, old)
    report = tlx_optim.load("tiny.safetensors", None, new)
    with pytest.raises(ValueError, match="no fold that computes the model's form of '0.weight'"):
        report.mapping.save("mapping.json")
