"""transformers' Llama into Flax Linen and Equinox, and back. The judge is an unseen batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers

import tlx_optim
from tests.helpers.immutable_kit import LIBRARIES, arrays_of
from tests.real_models.llama import logits, tiny, tokens

SEEN, UNSEEN = tokens(0), tokens(1)
STEPS = 4
each_library = pytest.mark.parametrize("kit", LIBRARIES.values(), ids=LIBRARIES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def save(path, source, optimizer=None):
    tlx_optim.save(path, optimizer, source, probe=lambda: logits(source, SEEN))


def assert_agree(source, found, tolerance=1e-4):
    expected = logits(source, UNSEEN).detach().float().numpy()
    assert np.abs(np.float32(found) - expected).max() <= tolerance * np.abs(expected).max()


WAYS = {"listed": {}, "scan": {"scan": True}, "remat": {"remat": True}}
WAYS["scan and remat"] = WAYS["scan"] | WAYS["remat"]


@each_library
@pytest.mark.exhaustive(when=lambda way, **_: way != "scan and remat")
@pytest.mark.parametrize("way", WAYS)
def test_it_ports_and_comes_back(kit, way, path):
    source, again = tiny(), tiny(seed=1)
    given, passes = kit.llama(source.config, **WAYS[way]), []
    before = arrays_of(given)

    def probe(model):
        passes.append(None)
        return kit.run(model, SEEN)

    save(path, source)
    report = tlx_optim.load(path, None, given, probe=probe)
    assert len(passes) <= 40 and not report.comparison.unproven
    assert {row.matched_by for row in report.tensors} == {"probe"}
    assert_agree(source, kit.run(report.model, UNSEEN))
    np.testing.assert_equal(arrays_of(given), before)

    assert tlx_optim.verify(path, report.model, probe).agrees
    assert not tlx_optim.verify(path, given, probe).agrees
    tlx_optim.save(path, None, report.model, probe=probe)
    tlx_optim.load(path, None, again, probe=lambda: logits(again, SEEN))
    torch.testing.assert_close(again.state_dict(), source.state_dict(), rtol=0, atol=0)


@each_library
@pytest.mark.exhaustive(when=lambda scan, **_: not scan)
@pytest.mark.parametrize("scan", [False, True])
def test_a_mapping_fills_a_larger_abstract_model_and_goes_back(kit, scan, path, tmp_path):
    source, large = tiny(), tiny(seed=1, num_hidden_layers=3, intermediate_size=40)
    save(path, source)
    report = tlx_optim.load(
        path, None, kit.llama(source.config, scan=scan), probe=lambda x: kit.run(x, SEEN)
    )
    assert report.model is not None
    large.save_pretrained(hub := tmp_path / "hub")
    # Flat projections do not show the size of a head.
    sizes = {"head_size": 8} if kit is LIBRARIES["equinox"] else None
    options = {"mapping": report.mapping, "sizes": sizes}
    empty = kit.llama(large.config, abstract=True, scan=scan)
    model = tlx_optim.load(hub, None, empty, **options).model
    assert_agree(large, kit.run(model, UNSEEN))
    tlx_optim.export(tmp_path / "back", model, like=hub, **options)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    torch.testing.assert_close(again.state_dict(), large.state_dict(), rtol=0, atol=0)


def test_equal_norms_in_a_scan_are_told_apart(path):
    source, kit = tiny(), LIBRARIES["equinox"]
    fresh = jax.tree.map(
        lambda x: x * 0 + 1 if np.shape(x) == (2, 32) else x, kit.llama(source.config, scan=True)
    )
    tlx_optim.save(path, None, fresh, probe=lambda model: kit.run(model, SEEN))
    mapping = tlx_optim.load(path, None, source, probe=lambda: logits(source, SEEN)).mapping
    assert "input_layernorm.weight <- blocks.norms.1.weight" in str(mapping)


@each_library
@pytest.mark.exhaustive
def test_a_model_in_bfloat16_is_probed_in_float32(kit, path):
    source = tiny()
    for weight in source.parameters():
        weight.data = weight.data.bfloat16().float()
    save(path, source)
    given = kit.llama(source.config, scan=True, dtype=jnp.bfloat16)
    model = tlx_optim.load(path, None, given, probe=lambda x: kit.run(x, SEEN)).model
    assert kit.run(model, UNSEEN).dtype == jnp.bfloat16
    assert_agree(source, kit.run(model, UNSEEN), 0.1)


def optimizer(name, params):
    # Rounding would make a full step of a gradient that is nearly 0.
    options = {} if name == "Adafactor" else {"eps": 1e-4, "weight_decay": 0.1}
    return tlx_optim.create(name, 3e-3, params=params, **options)


def train_in_torch(model, opt, steps):
    losses = []
    for _ in range(steps):
        ids = torch.tensor(tokens(opt.iterations, (2, 8)))
        loss = torch.nn.functional.cross_entropy(logits(model, ids[:, :-1]).mT, ids[:, 1:])
        opt.step(loss)
        losses.append(loss.item())
    return losses


@each_library
@pytest.mark.exhaustive(when=lambda name, scan, **_: not (name == "Muon" and scan))
@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Muon", "Adafactor"])
def test_a_run_goes_on_there_and_comes_back(kit, name, scan, path):
    first, whole, last = tiny(), tiny(), tiny(seed=1)
    unbroken = train_in_torch(whole, optimizer(name, whole), 3 * STEPS)
    losses = train_in_torch(first, opt := optimizer(name, first), STEPS)
    save(path, first, opt)

    model, probe = kit.llama(first.config, scan=scan), lambda model: kit.run(model, SEEN)
    tx = tlx_optim.to_native(optimizer(name, kit.with_layers(model, SEEN)))
    state = tx.init(kit.weights(model))
    model = tlx_optim.load(path, (tx, state), model, probe=probe).model

    @jax.jit
    def step(weights, state, ids):
        def loss_of(weights):
            found = kit.run(kit.with_weights(model, weights), ids[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(found, ids[:, 1:]).mean()

        loss, grads = jax.value_and_grad(loss_of)(weights)
        updates, state = tx.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    weights = kit.weights(model)
    for index in range(STEPS, 2 * STEPS):
        weights, state, loss = step(weights, state, tokens(index, (2, 8)))
        losses.append(loss.item())
    tlx_optim.save(path, (tx, state), kit.with_weights(model, weights), probe=probe)

    tlx_optim.load(path, opt := optimizer(name, last), last, probe=lambda: logits(last, SEEN))
    losses += train_in_torch(last, opt, STEPS)
    np.testing.assert_allclose(losses, unbroken, rtol=1e-5)
