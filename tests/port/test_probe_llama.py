"""Today's decoders, from transformers into Flax. The judge is a batch that the probe never saw."""

import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import tlx_optim
from tests.real_models.llama import FlaxLlama, logits, tiny, tokens
from tlx_optim import PortError

SEEN, UNSEEN = tokens(0), tokens(1)
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4}
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def save(path, source, optimizer=None, ids=SEEN):
    tlx_optim.save(path, optimizer, source, probe=lambda: logits(source, ids))


def load(path, target, optimizer=None, ids=SEEN):
    """Returns the report, and the passes that it took."""
    passes = []
    probe = lambda: passes.append(None) or target(ids)  # noqa: E731
    return tlx_optim.load(path, optimizer, target, probe=probe), len(passes)


def assert_agree(source, target, ids=UNSEEN):
    expected = logits(source, ids).detach().numpy()
    assert np.abs(target(ids) - expected).max() <= 1e-4 * np.abs(expected).max()


PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
PORTS = {
    "pairs": ({}, {"in_pairs": True}),
    "pairs, flat": ({}, {"in_pairs": True, "head_axes": False}),
    "pairs, with norms": ({"model_type": "qwen3"}, {"in_pairs": True, "qk_norm": True}),
    "pairs, partial and fused": (
        {"model_type": "phi3", "rope_parameters": PARTIAL},
        {"in_pairs": True},
    ),
    "scan": ({"tie_word_embeddings": False}, {"scan": True}),
    "remat": ({}, {"remat": True}),
    "scan, remat and pairs": ({}, {"scan": True, "remat": True, "in_pairs": True}),
    "16 experts": (MIXTRAL | {"num_local_experts": 16}, {}),
    "experts under vmap": (MIXTRAL, {"experts": "vmap"}),
    "experts in einsums, scanned": (MIXTRAL, {"experts": "einsum", "scan": True}),
}


@pytest.mark.parametrize("case", PORTS)
def test_a_decoder_ports_and_comes_back(path, case):
    config, options = PORTS[case]
    source, again = tiny(**config), tiny(seed=1, **config)
    target = FlaxLlama(source.config, **options)
    save(path, source)
    _, passes = load(path, target)
    assert passes <= 40
    assert_agree(source, target)
    tlx_optim.save(path, None, target, probe=lambda: target(SEEN))
    tlx_optim.load(path, None, again, probe=lambda: logits(again, SEEN))
    torch.testing.assert_close(again.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_the_passes_do_not_grow_with_depth(path):
    def passes(depth):
        source = tiny(num_hidden_layers=depth)
        save(path, source)
        return load(path, FlaxLlama(source.config, in_pairs=True))[1]

    assert passes(6) == passes(2)


def test_experts_that_may_be_unreached_are_not_called_proven(path):
    source = tiny(**MIXTRAL | {"num_local_experts": 16, "num_hidden_layers": 1})
    target, ids = FlaxLlama(source.config), SEEN[:1, :3]  # Three tokens reach at most six.
    save(path, source, ids=ids)
    report, _ = load(path, target, ids=ids)
    assert_agree(source, target)
    experts = {f"blocks.0.ffn.experts.{x}.{w}" for x in range(16) for w in ("w1", "w2", "w3")}
    assert set(report.comparison.unproven) == experts
    assert {x.matched_by for x in report.tensors if ".experts." in x.name} == {"siblings"}
    assert "not proven" in report.notes[-1]


FIRST = "blocks.0."
MISTAKES = {
    "RoPE's base": ({}, {"rope_base": 5e4}, "attention.wo"),
    "RoPE's base, in pairs": ({}, {"rope_base": 5e4, "in_pairs": True}, "attention.wo"),
    "eps": ({}, {"eps": 1e-5}, "n1"),
    "activation": ({}, {"activation": jax.nn.gelu}, "ffn.w2"),
    "mask": ({}, {"is_causal": False}, "attention.wo"),
    "scale": ({}, {"is_scaled": False}, "attention.wo"),
}


@pytest.mark.exhaustive(when=lambda case, dtype: (case == "RoPE's base") != (dtype == "bfloat16"))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_is_refused_at_its_layer(path, tmp_path, case, dtype):
    config, options, layer = MISTAKES[case]
    tiny(**config).save_pretrained(tmp_path)
    source = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    target = FlaxLlama(source.config, dtype=jnp.dtype(dtype), **options)
    before = jax.tree.map(np.array, nnx.state(target))
    save(path, source)
    with pytest.raises(PortError) as caught:
        load(path, target)
    assert caught.value.comparison.first == FIRST + layer
    assert ("eps is" in str(caught.value)) == (case == "eps")
    jax.tree.map(np.testing.assert_array_equal, nnx.state(target), before)


@pytest.mark.parametrize("experts", ["list", "einsum"])
def test_two_swapped_experts_are_refused(path, experts):
    source = tiny(**MIXTRAL, num_hidden_layers=1)
    save(path, source)
    with pytest.raises(PortError, match="could not compare 'blocks.0.ffn") as caught:
        load(path, FlaxLlama(source.config, experts=experts, expert_order=[1, 0, 2, 3]))
    assert caught.value.comparison.first == "last"


def swap(a, b):
    a[...], b[...] = b[...], a[...]


def unpermuted(model, source):
    weight = source.model.layers[1].self_attn.k_proj.weight.detach().numpy()
    model.blocks[1].attention.wk.kernel[...] = weight.T.reshape(32, 2, 8)


def swapped_experts(model, _):
    swap(*(model.blocks[1].ffn.experts[x].w2.kernel for x in (2, 3)))


def scaled_norm(model, _):
    model.blocks[0].n2.scale[...] += 1


@pytest.mark.parametrize(
    ("spoil", "first", "words"),
    [
        (unpermuted, "blocks.1.attention.wk", "in another order"),
        (swapped_experts, "blocks.1.ffn.experts.2.w2", "does not have the weights"),
        (scaled_norm, "blocks.0.n2", "off by 1"),
    ],
)
def test_verify_finds_a_converters_mistake(path, spoil, first, words):
    source = tiny(**MIXTRAL)
    target = FlaxLlama(source.config, in_pairs=True)
    save(path, source)
    load(path, target)
    assert tlx_optim.verify(path, target, lambda: target(SEEN)).agrees
    spoil(target, source)
    before = jax.tree.map(np.array, nnx.state(target))
    comparison = tlx_optim.verify(path, target, lambda: target(SEEN))
    assert comparison.first == first and words in str(comparison)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(target), before)


@pytest.mark.parametrize("optimizer", [tlx_optim.AdamW, tlx_optim.Muon])
def test_a_run_goes_on_scanned_and_with_rope_in_pairs(path, optimizer):
    source = tiny(tie_word_embeddings=False)
    target = FlaxLlama(source.config, scan=True, in_pairs=True)
    old, new = optimizer(lr=3e-3, params=source), optimizer(params=target)

    def in_torch(step):
        ids = torch.tensor(tokens(step % 3))
        loss = source(ids, labels=ids).loss
        old.step(loss)
        return loss.item()

    @nnx.jit
    def loss_and_gradients(model, ids):
        def loss(model):
            scores = jax.nn.log_softmax(model(ids)[:, :-1])
            return -jnp.take_along_axis(scores, ids[:, 1:, None], -1).mean()

        return nnx.value_and_grad(loss)(model)

    def in_flax(step):
        loss, gradients = loss_and_gradients(target, tokens(step % 3))
        weights = jax.tree.leaves(nnx.state(target, nnx.Param), lambda x: isinstance(x, nnx.Param))
        new.apply_gradients(zip(jax.tree.leaves(gradients), weights))
        return float(loss)

    for step in range(4):
        in_torch(step)
    save(path, source, old)
    load(path, target, new)
    expected = [in_torch(step) for step in range(4, 14)]
    np.testing.assert_allclose([in_flax(step) for step in range(4, 14)], expected, rtol=2e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"in_pairs": True, "head_axes": False, "scan": True}])
def test_smollm2_ports_as_it_loads_by_default(path, options):
    source = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM)
    assert source.dtype == torch.bfloat16
    target, ids = FlaxLlama(source.config, **options), tokens(0, vocabulary=40000)
    save(path, source, ids=ids)
    assert load(path, target, ids=ids)[1] <= 40
    assert_agree(source.float(), target, tokens(1, vocabulary=40000))


@pytest.mark.exhaustive
def test_smollm2_with_another_rope_base_is_refused(path):
    source = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, num_hidden_layers=4)
    save(path, source)
    with pytest.raises(PortError, match="first differ at 'blocks.0.attention.wo'"):
        load(path, FlaxLlama(source.config, rope_base=5e5, dtype=jnp.bfloat16))


@pytest.mark.exhaustive
@pytest.mark.usefixtures("in_a_new_folder")
def test_the_example_ports_smollm2_and_has_the_manuals_lines():
    root = Path(__file__).parents[2]
    example = root / "examples" / "port_llama.py"
    blocks = re.findall(r"```py\n(.*?)```", (root / "docs" / "porting.md").read_text(), re.DOTALL)
    assert set("".join(blocks[:2]).splitlines()) <= set(
        map(str.strip, example.read_text().splitlines())
    )
    assert runpy.run_path(str(example))["main"]() <= 1e-4
