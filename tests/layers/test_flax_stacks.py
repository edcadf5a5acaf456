"""Flax's scanned and vmapped layers, and Linen's trees, train as listed layers of NNX do."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

import tlx_optim
from tests.helpers.support import seen
from tlx_optim.checkpoint import file, metadata
from tlx_optim.checkpoint.contents import contents_of

DEPTH, WIDTH, WORDS = 3, 8, 20
TOKENS = np.random.default_rng(0).integers(0, WORDS, (4, 6))
OPTIMIZERS = {
    "Muon": lambda x: tlx_optim.Muon(0.02, scale="original", eps=1e-4, params=x),
    "Adafactor": lambda x: tlx_optim.Adafactor(0.02, eps=(1e-4, 1e-3), params=x),
    "Lamb": lambda x: tlx_optim.Lamb(0.02, eps=1e-4, params=x),
    "LARS": lambda x: tlx_optim.LARS(0.05, trust_coefficient=0.1, params=x),
    "clip": lambda x: tlx_optim.SGD(0.5, grad_clip=tlx_optim.ClipGradByNorm(0.02), params=x),
}


class OwnNorm(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.ones(WIDTH))

    def __call__(self, x):
        return self.weight * x / jnp.linalg.norm(x, axis=-1, keepdims=True)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.LayerNorm(WIDTH, rngs=rngs), OwnNorm()
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.conv = nnx.Conv(WIDTH, 12, 3, rngs=rngs)
        self.down = nnx.Linear(12, WIDTH, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.first(x))
        return x + self.down(jnp.tanh(self.conv(self.second(x))))


class Model(nnx.Module):
    """`axis` is that of the stack. With None the blocks are listed."""

    def __init__(self, axis):
        rngs, self.axis = nnx.Rngs(0), axis
        self.words = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        blocks = [Block(rngs) for _ in range(DEPTH)]
        if axis is None:
            self.blocks = nnx.List(blocks)
        else:
            self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)), out_axes=axis)(
                jax.random.split(jax.random.key(0), DEPTH)
            )
            states = map(nnx.state, blocks)
            nnx.update(self.blocks, jax.tree.map(lambda *x: jnp.stack(x, axis), *states))
        self.out = nnx.Linear(WIDTH, WORDS, rngs=rngs)

    def __call__(self):
        x = self.words(TOKENS)
        if self.axis is None:
            for block in self.blocks:
                x = block(x)
        else:
            scan = nnx.scan(in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry)
            x = scan(lambda x, block: block(x))(x, self.blocks)
        return optax.softmax_cross_entropy_with_integer_labels(self.out(x), TOKENS[::-1]).mean()


def losses(name, model):
    optimizer = OPTIMIZERS[name](model)

    @nnx.jit
    def step(model, optimizer):
        return optimizer.step(model)

    return [float(step(model, optimizer)) for _ in range(4)]


@pytest.mark.exhaustive(when=lambda name, axis: (name, axis) != ("Muon", 1))
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scanned_model_trains_as_a_listed_one(name, axis):
    wanted = losses(name, Model(None))
    assert wanted[-1] < wanted[0] - 0.01
    assert_allclose(losses(name, Model(axis)), wanted, rtol=2e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_what_muon_makes_of_a_scanned_model(axis):
    found = seen(tlx_optim.Muon(params=Model(axis)))
    assert {name: shape for name, (rule, shape) in found.items() if rule == "Muon"} == {
        **{f"blocks.attention.{x}.kernel": "3 of (8, 8)" for x in ("query", "key", "value", "out")},
        "blocks.conv.kernel": "3 of (12, 8, 3)",
        "blocks.down.kernel": "3 of (8, 12)",
    }
    assert found["blocks.second.weight"] == ("AdamW", "3 of (8,)")


def linears(shape=(3,)):
    build = lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key))  # noqa: E731
    for _ in shape:
        build = nnx.vmap(build)
    return build(jax.random.split(jax.random.key(0), shape))


@pytest.mark.parametrize("shape", [(1,), (3,), (8,), (2, 3)])
def test_stacked_biases_move_by_the_sign_of_their_gradient(shape):
    model = linears(shape)
    grad = jax.random.normal(jax.random.key(1), (*shape, 8))
    optimizer = tlx_optim.Muon(1, params=model)
    optimizer.apply_gradients([(grad, model.bias)])
    assert_allclose(model.bias[...], -np.sign(grad), atol=1e-4)
    assert seen(optimizer)["kernel"][1].endswith("(8, 8)")


@pytest.mark.parametrize("name", ["Muon", "Lamb"])
def test_a_resumed_run_keeps_seeing_a_stack_as_it_did(name, tmp_path):
    """Earlier releases saw one tensor, which `stacked=0` gives now."""

    def step(optimizer, model, seed):
        weights = [model.kernel, model.bias]
        grads = [jax.random.normal(jax.random.key(seed), x.shape) for x in weights]
        optimizer.apply_gradients(zip(grads, weights))

    old, new = linears(), linears()
    first = OPTIMIZERS[name]([{"params": old, "stacked": 0}])
    step(first, old, 1)
    state = first.state_dict()
    state["groups"] = [{}]
    for entry in state["weights"] if name == "Lamb" else ():
        del entry["view"]
    nnx.update(new, nnx.state(old))
    (second := OPTIMIZERS[name](new)).load_state_dict(state)
    step(first, old, 2)
    step(second, new, 2)
    assert_allclose(new.kernel[...], old.kernel[...], atol=1e-6)
    assert_allclose(new.bias[...], old.bias[...], atol=1e-6)


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(WORDS, WIDTH, name="words")(tokens)
        x = linen.MultiHeadAttention(2, name="attention")(linen.LayerNorm(name="first")(x))
        x = linen.Dense(WIDTH, name="down")(linen.Conv(12, 3, name="conv")(x))
        return linen.Dense(WORDS)(x)


def test_muon_reads_a_tree_of_linen_by_its_names():
    params = InLinen().init(jax.random.key(0), TOKENS)["params"]
    model = Block(rngs := nnx.Rngs(0))
    del model.second
    model.words, model.Dense_0 = (
        nnx.Embed(WORDS, WIDTH, rngs=rngs),
        nnx.Linear(WIDTH, WORDS, rngs=rngs),
    )
    nnx.update(model, params)
    grads = optax.tree.random_like(jax.random.key(1), params)
    transformation = tlx_optim.to_native(tlx_optim.Muon(0.1, scale="original", backend="jax"))
    updates, _ = transformation.update(grads, transformation.init(params), params)
    variables = dict(nnx.to_flat_state(nnx.variables(model, nnx.Param)))
    by_path = {tuple(x.key for x in path): g for path, g in jax.tree.leaves_with_path(grads)}
    optimizer = tlx_optim.Muon(0.1, scale="original", params=model)
    optimizer.apply_gradients([(by_path[path], x) for path, x in variables.items()])
    wanted = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-5), optax.apply_updates(params, updates), wanted
    )
    assert seen(optimizer)["Dense_0.kernel"][0] == "AdamW"
    (told := tlx_optim.to_native(tlx_optim.Muon(params=params))).init(params)
    assert seen(told.wrapped) == seen(optimizer)


def test_a_scanned_tree_needs_its_group_to_say_so():
    params = {"layers": {"kernel": jnp.zeros((3, 8, 4)), "bias": jnp.zeros((3, 4))}}
    grads = optax.tree.random_like(jax.random.key(1), params)

    def updates(grads, **options):
        tx = tlx_optim.to_native(tlx_optim.Muon(1, scale="original", backend="jax", **options))
        return tx.update(grads, tx.init(grads), jax.tree.map(jnp.zeros_like, grads))[0]

    with pytest.raises(ValueError, match="'layers.kernel'.*stacked=1"):
        updates(grads)
    found = updates(grads, params=tlx_optim.groups(params, {"layers.*": {"stacked": 1}}))
    wanted = updates(jax.tree.map(lambda x: x[1], grads))
    jax.tree.map(lambda a, b: assert_allclose(a[1], b, atol=1e-5), found, wanted)


@pytest.mark.parametrize("name", ["Adafactor", "Lamb", "LARS", "clip"])
def test_no_rule_takes_one_norm_of_a_scanned_tree_unasked(name):
    params = {"layers": {"kernel": jnp.ones((3, 8, 4)), "bias": jnp.ones((3, 4))}}
    with pytest.raises(ValueError, match="'layers.kernel'.*stacked=1"):
        tlx_optim.to_native(OPTIMIZERS[name](params)).init(params)
    assert tlx_optim.to_native(tlx_optim.Adam(params=params)).init(params).slots
    grads = optax.tree.random_like(jax.random.key(1), params)
    tx = tlx_optim.to_native(OPTIMIZERS[name](tlx_optim.groups(params, {"*": {"stacked": 1}})))
    found = tx.update(grads, tx.init(params), params)[0]
    params, grads = jax.tree.map(lambda x: x[1], (params, grads))
    tx = tlx_optim.to_native(OPTIMIZERS[name](params))
    wanted = tx.update(grads, tx.init(params), params)[0]
    jax.tree.map(lambda a, b: assert_allclose(a[1], b, atol=1e-6), found, wanted)


class WithStatistics(Block):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.norm = nnx.BatchNorm(WIDTH, use_scale=False, use_bias=False, rngs=rngs)
        self.table, self.seen = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.BatchStat(jnp.zeros(5))


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_a_stack_describes_its_member_as_a_layer_that_stands_alone(axes, tmp_path):
    build = lambda key: WithStatistics(nnx.Rngs(key))  # noqa: E731
    single = contents_of(build(0), None)
    for _ in axes:
        build = nnx.vmap(build, out_axes=axes[0])
    model = build(jax.random.split(jax.random.key(0), (DEPTH, 2)[: len(axes)]))
    contents = contents_of(model, None)
    assert {entry.stack for entry in contents.entries} == {axes}
    assert {x.name: replace(x.member, channels_last=True) for x in contents.entries} == {
        x.name: replace(x, channels_last=True) for x in single.entries
    }
    assert contents.owners.keys() == single.owners.keys()
    assert contents.owners["attention"] is model.attention
    tlx_optim.save(tmp_path / "stack", None, model)
    with file.read(tmp_path / "stack") as checkpoint:
        assert checkpoint.metadata.entries == contents.entries


def test_a_buffer_that_the_members_share_is_no_stack():
    model = linears()
    model.shared = nnx.BatchStat(jnp.zeros(5))
    stacks = {entry.name: entry.stack for entry in contents_of(model, None).entries}
    assert stacks == {"kernel": (0,), "bias": (0,), "shared": ()}


@pytest.mark.parametrize(
    "change", [{"stack": [1]}, {"stack": [0, 0]}, {"stack": [7]}, {"stack": []}, {"member": None}]
)
def test_a_stack_that_does_not_fit_its_member_is_refused(change):
    document = json.loads(metadata.encode(contents_of(linears(), None).metadata()))
    document["tensors"][0] |= change
    with pytest.raises(ValueError, match="stack|member"):
        metadata.decode(metadata.parse(json.dumps(document)))
