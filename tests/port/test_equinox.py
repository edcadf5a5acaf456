"""What only Equinox needs, on models written as its users write them. torch is the oracle."""

import inspect
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import tlx_optim
from tests.helpers.checkpoint_kit import refused
from tests.helpers.files_kit import randomised
from tests.helpers.immutable_kit import arrays_of, built, filled
from tlx_optim.cli import main

X = np.random.default_rng(0).normal(size=(3, 4, 6, 4)).astype("float32")
ROWS, WORDS = X[:, :, 0], np.array([[1, 4, 2], [0, 3, 3]])
KEY = jax.random.key(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def assert_alike(found, expected):
    np.testing.assert_allclose(found, expected.detach(), atol=2e-5, rtol=1e-5)


def each_example(layer, x):
    return jax.vmap(layer)(x)


def each_row(layer, x):
    return jax.vmap(jax.vmap(layer))(x)


def attend(layer, x):
    if isinstance(layer, nn.Module):
        return layer(x, x * x, 1 - x)[0]
    return jax.vmap(layer)(x, x * x, 1 - x)


def two_steps(cell, x):
    is_lstm, call = "LSTM" in type(cell).__name__, cell
    if isinstance(cell, eqx.Module):
        call = jax.vmap(cell)
    state = (x[:, 2], x[:, 3]) if is_lstm else x[:, 2]
    state = call(x[:, 1], call(x[:, 0], state))
    return state[0] if is_lstm else state


def layer(kind, *args, **options):
    return lambda: built(getattr(eqx.nn, kind), *args, **options)


BIASES = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
#: torch's layer, Equinox's, the input, and how Equinox's is applied to that.
LAYERS = {
    "Linear": (nn.Linear(4, 4), layer("Linear", 4, 4, key=KEY), ROWS, each_row),
    "Conv": (
        nn.Conv2d(4, 4, 3, 2, 1, groups=2, padding_mode="reflect"),
        layer("Conv2d", 4, 4, 3, 2, 1, groups=2, padding_mode="REFLECT", key=KEY),
        X,
        each_example,
    ),
    "Conv, same": (
        nn.Conv1d(4, 4, 3, padding="same", dilation=2),
        layer("Conv1d", 4, 4, 3, padding="SAME", dilation=2, key=KEY),
        ROWS,
        each_example,
    ),
    "ConvTranspose": (
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1),
        layer("ConvTranspose2d", 4, 4, 3, 2, padding=1, output_padding=1, key=KEY),
        X,
        each_example,
    ),
    "ConvTranspose, same": (
        nn.ConvTranspose1d(4, 4, 4, 2, 1),
        layer("ConvTranspose1d", 4, 4, 4, 2, padding="SAME", key=KEY),
        ROWS,
        each_example,
    ),
    "Embedding": (nn.Embedding(5, 5), layer("Embedding", 5, 5, key=KEY), WORDS, each_row),
    "LayerNorm": (nn.LayerNorm((4, 4)), layer("LayerNorm", (4, 4)), ROWS, each_example),
    "RMSNorm": (nn.RMSNorm(4, 1e-5), layer("RMSNorm", 4, use_bias=False), ROWS, each_row),
    "GroupNorm": (nn.GroupNorm(2, 4), layer("GroupNorm", 2, 4), X, each_example),
    "PReLU": (nn.PReLU(), layer("PReLU"), ROWS, each_row),
    "attention": (
        nn.MultiheadAttention(4, 2, batch_first=True),
        layer("MultiheadAttention", 2, 4, **BIASES, key=KEY),
        ROWS,
        attend,
    ),
    "LSTMCell": (nn.LSTMCell(4, 4), layer("LSTMCell", 4, 4, key=KEY), ROWS, two_steps),
    "GRUCell": (nn.GRUCell(4, 4), layer("GRUCell", 4, 4, key=KEY), ROWS, two_steps),
}


@pytest.mark.exhaustive(when=lambda case, way: way != "by name" and case != "attention")
@pytest.mark.parametrize("way", ["by name", "by probe", "by export"])
@pytest.mark.parametrize("case", LAYERS)
def test_each_known_layer_computes_as_torchs(case, way, path, tmp_path):
    old, make, x, apply = LAYERS[case]

    def in_torch():
        given = torch.tensor(x)
        return apply(old, given) if apply in (attend, two_steps) else old(given)

    in_old, in_new = (in_torch, lambda new: apply(new, x)) if way == "by probe" else (None, None)
    tlx_optim.save(path, None, randomised(old, 1), probe=in_old)
    new = tlx_optim.load(path, None, make(), probe=in_new).model
    assert_alike(apply(new, x), in_torch())
    randomised(old, 2)
    if way == "by export":
        tlx_optim.export(tmp_path / "back.pt", new)
        old.load_state_dict(torch.load(tmp_path / "back.pt"))
    else:
        tlx_optim.save(path, None, new, probe=in_new)
        tlx_optim.load(path, None, old, probe=in_old)
    assert_alike(apply(new, x), in_torch())


def mlp(seed=0, **options):
    return built(eqx.nn.MLP, 4, 2, 6, 3, key=KEY, seed=seed, **options)


def torch_mlp():
    sizes = zip((4, 6, 6, 6), (6, 6, 6, 2))
    layers = [x for pair in sizes for x in (nn.Linear(*pair), nn.ReLU())]
    return randomised(nn.Sequential(*layers[:-1]), 1)


def run(model):
    return each_row(model, ROWS)


def test_a_load_that_is_thrown_away_warns(path):
    tlx_optim.save(path, None, old := mlp(1))
    new = mlp()
    with pytest.warns(UserWarning, match=r"model = tlx_optim.load\(...\).model") as caught:
        tlx_optim.load(path, None, new)
    assert caught[0].filename == __file__
    assert eqx.tree_equal(new, mlp())
    with warnings.catch_warnings(record=True) as caught:
        report = tlx_optim.load(path, None, new)
        assert "report.model" in str(report) and eqx.tree_equal(report.model, old)
        del report
        assert len(str(tlx_optim.load(path, None, new).mapping))
    assert not caught


def test_the_warning_points_at_the_load(path):
    tlx_optim.save(path, None, mlp())
    report, line = tlx_optim.load(path, None, mlp()), inspect.currentframe().f_lineno
    with pytest.warns(UserWarning, match="never used") as caught:
        del report
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)


def test_filtered_trees_containers_and_other_leaves_load(path):
    def make(seed):
        others = {"steps": jnp.array(seed), "key": jax.random.key(seed), "rate": 0.5}
        return others | {"net": eqx.filter(mlp(seed), eqx.is_array)}

    tlx_optim.save(path, None, make(1))
    assert eqx.tree_equal(tlx_optim.load(path, None, make(0)).model, make(1) | {"key": KEY})
    abstract = eqx.filter_eval_shape(lambda: make(0))
    refused("'key' would be left with no values", tlx_optim.load, path, None, abstract)


@pytest.mark.parametrize("order", [1, -1])
def test_a_dict_whose_modules_hold_nothing_is_written_in_place(order, path):
    tlx_optim.save(path, None, {"w": jnp.ones(2)})
    tree = dict([("w", jnp.zeros(2)), ("act", eqx.nn.Identity())][::order])
    tlx_optim.load(path, None, tree)
    assert tree["w"].tolist() == [1, 1]


def test_bare_arrays_load_under_its_own_names_but_not_under_flaxs(path):
    old, new = (built(eqx.nn.Linear, 4, 4, key=KEY, seed=seed) for seed in (1, 2))
    tlx_optim.save(path, None, {"weight": old.weight, "bias": old.bias})
    assert eqx.tree_equal(tlx_optim.load(path, None, new).model, old)
    tlx_optim.save(path, None, {"kernel": old.weight.T, "bias": old.bias})
    refused("may need them transposed", tlx_optim.load, path, None, new)


def test_torchs_file_loads_and_the_commands_read_a_checkpoint(path, tmp_path):
    torch.save((old := torch_mlp()).state_dict(), theirs := tmp_path / "theirs.pt")
    new = tlx_optim.load(theirs, None, mlp()).model
    assert_alike(run(new), old(torch.tensor(ROWS)))
    tlx_optim.export(back := tmp_path / "back.pt", new, like=theirs)
    torch.testing.assert_close(torch.load(back), old.state_dict())
    tlx_optim.save(path, None, new)
    assert main(["inspect", str(path)]) == main(["convert", str(path), str(back)]) == 0
    assert_alike(new.layers[1].weight, torch.load(back)["layers.1.weight"])


def test_one_array_in_two_places_is_two_weights(path):
    tlx_optim.save(path, None, old := [mlp(1), mlp(2)])
    assert eqx.tree_equal(tlx_optim.load(path, None, [mlp()] * 2).model, old)


@pytest.mark.exhaustive(when=lambda scan: not scan)
@pytest.mark.parametrize("scan", [False, True])
def test_a_probe_sees_through_filters_and_checks_gradients(scan, path):
    old = torch_mlp()
    tlx_optim.save(path, None, old, probe=lambda: old(torch.tensor(ROWS)).square().mean())
    arrays, rest = eqx.partition(mlp(scan=scan), eqx.is_array)
    probe = eqx.filter_jit(lambda arrays: (run(eqx.combine(arrays, rest)) ** 2).mean())
    report = tlx_optim.load(path, None, arrays, probe=probe)
    assert "and so do their gradients" in str(report)
    assert_alike(run(eqx.combine(report.model, rest)), old(torch.tensor(ROWS)))


def test_a_probe_names_the_layer_after_a_wrong_activation(path):
    old, new = torch_mlp(), mlp(activation=jax.nn.gelu)
    tlx_optim.save(path, None, old, probe=lambda: old(torch.tensor(ROWS)))
    assert tlx_optim.compare(path, new, run).first == "layers.1"
    assert tlx_optim.compare(path, jax.device_get(new), run).first == "layers.1"
    refused("the model that it is given", tlx_optim.load, path, None, new, probe=lambda _: run(new))
    with pytest.raises(TypeError, match=r"lambda model: model\(x\)"):
        tlx_optim.load(path, None, new, probe=lambda: run(new))
    assert eqx.tree_equal(new, mlp(activation=jax.nn.gelu))


@pytest.mark.exhaustive(when=lambda name, scan: name != "Muon" or scan)
@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Muon", "Adafactor", "Lamb"])
def test_a_run_needs_no_params_and_resumes(name, scan, path):
    def start(model):
        tx = tlx_optim.to_native(tlx_optim.create(name, 0.01, backend="jax"))
        return tx, tx.init(eqx.filter(model, eqx.is_array))

    def step(tx, state, model):
        updates, state = tx.update(eqx.filter_grad(lambda x: run(x).sum())(model), state, model)
        return state, eqx.apply_updates(model, updates)

    old = torch_mlp()
    tlx_optim.save(path, None, old, probe=lambda: old(torch.tensor(ROWS)))
    model = tlx_optim.load(path, None, mlp(scan=scan), probe=run if scan else None).model
    tx, state = start(model)
    state, model = step(tx, state, model)
    tlx_optim.save(path, (tx, state), model)
    tx, state = start(mlp(scan=scan))
    _, model = step(tx, state, tlx_optim.load(path, (tx, state), mlp(scan=scan)).model)
    opt = tlx_optim.create(name, 0.01, params=old)
    for _ in range(2):
        opt.step(old(torch.tensor(ROWS)).sum())
    assert_alike(run(model), old(torch.tensor(ROWS)))


@pytest.mark.parametrize("holder", [0, 1])
def test_a_shared_table_is_no_matrix_whichever_layer_holds_it(holder, path):
    layers = built(eqx.nn.Embedding, 6, 4, key=KEY), built(eqx.nn.Linear, 4, 6, False, key=KEY)
    model = eqx.nn.Shared(layers, lambda x: x[1 - holder].weight, lambda x: x[holder].weight)
    tx = tlx_optim.to_native(tlx_optim.Muon(params=model))
    state = tx.init(eqx.filter(model, eqx.is_array))
    assert "momentum" not in state.slots
    tlx_optim.save(path, (tx, state), model)
    tlx_optim.load(path, None, old := nn.Embedding(6, 4))
    assert_alike(layers[holder].weight, old.weight)


def test_muon_does_not_guess_at_a_table_whose_tie_is_filtered_out():
    layers = built(eqx.nn.Embedding, 6, 4, key=KEY), built(eqx.nn.Linear, 4, 6, False, key=KEY)
    model = eqx.nn.Shared(layers, lambda x: x[0].weight, lambda x: x[1].weight)
    tx = tlx_optim.to_native(tlx_optim.Muon(backend="jax"))
    params = eqx.filter(model, eqx.is_array)
    with pytest.raises(ValueError, match="Muon cannot tell.*use_muon=False"):
        tx.update(params, tx.init(params), params)


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_an_iterator_of_torchs_weights_is_not_searched_for_modules():
    model = nn.Linear(2, 1)
    grads = tlx_optim.SGD().gradient(model.bias.sum, model.parameters())
    assert grads[0] is None and grads[1].tolist() == [1]


def test_another_models_layer_is_not_taken_for_a_member_of_a_stack(path):
    old, other = randomised(nn.LayerNorm(4), 1), eqx.nn.LayerNorm(4)
    tlx_optim.save(path, None, old, probe=lambda: old(torch.tensor(ROWS)))
    stack = eqx.filter_vmap(lambda: eqx.nn.LayerNorm(4), axis_size=1)()
    refused("the model that it is given", tlx_optim.compare, path, stack, lambda _: run(other))
    assert eqx.tree_equal(other, eqx.nn.LayerNorm(4))


def test_the_average_is_a_model():
    model, tx = mlp(), tlx_optim.to_native(tlx_optim.SGD(ema=0.5, backend="jax"))
    assert eqx.tree_equal(tx.averaged(tx.init(eqx.filter(model, eqx.is_array)), model), model)


def test_an_eager_step_is_refused():
    opt = tlx_optim.SGD(params=mlp())
    with pytest.raises(ValueError, match="to_native"):
        opt.step(lambda: jnp.ones(()))


def normed(mode):
    def make():
        norm = eqx.nn.BatchNorm(4, "batch", momentum=0.9, mode=mode)
        return eqx.nn.Sequential([eqx.nn.Conv1d(4, 4, 1, key=KEY), norm])

    return eqx.nn.make_with_state(make)


def with_state(pair, inference=True):
    model, state = jax.tree.map(lambda x: x, pair)  # A call uses the state up.
    model = eqx.nn.inference_mode(model, inference)
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(ROWS, state)


@pytest.mark.parametrize("way", ["by name", "by probe", "abstract"])
@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_a_batch_norm_takes_its_statistics_and_goes_on_from_them(mode, way, path):
    old = randomised(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), 1).eval()
    tlx_optim.save(path, None, old, probe=lambda: old(torch.tensor(ROWS)))
    pair = eqx.filter_eval_shape(normed(mode)) if way == "abstract" else normed(mode)()
    probe = (lambda pair: with_state(pair)[0]) if way == "by probe" else None
    allow = ["batch_norm_mode"] if mode == "ema" else []
    model, state = tlx_optim.load(path, None, pair, probe=probe, allow=allow).model
    assert_alike(with_state((model, state))[0], old(torch.tensor(ROWS)))

    _, state = with_state((model, state), inference=False)
    old.train()(torch.tensor(ROWS))
    expected = old[1].running_mean.clone()
    tlx_optim.save(path, None, (model, state), probe=probe)
    tlx_optim.load(path, None, randomised(old, 2).eval(), allow=allow)
    assert_alike(expected, old[1].running_mean)
    assert_alike(with_state((model, state))[0], old(torch.tensor(ROWS)))


def trained(pair, batches):
    for _ in range(batches):
        pair = pair[0], with_state(pair, inference=False)[1]
    return pair


def evaluated(pair):
    return with_state(pair)[0]


@pytest.mark.parametrize("way", ["by name", "by probe", "by mapping", "from torch's file"])
@pytest.mark.parametrize("batches", [0, 1])
def test_a_young_runs_statistics_go_on_as_in_torch(batches, way, path, tmp_path):
    old, x = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), torch.tensor(ROWS)
    for _ in range(batches):
        old(x + 3)
    tlx_optim.save(path, None, old.eval(), probe=lambda: old(x))
    options = {"probe": evaluated} if way == "by probe" else {}
    if way == "by mapping":
        options["mapping"] = tlx_optim.load(path, None, normed("batch")()).mapping
    if way == "from torch's file":
        torch.save(old.state_dict(), path := tmp_path / "theirs.pt")
    # Its own count must not stay either.
    pair = tlx_optim.load(path, None, trained(normed("batch")(), 1), **options).model
    mean, var = old[1].running_mean, old[1].running_var
    for _ in range(2):  # torch's own variance would be the unbiased one.
        mean.lerp_(old[0](x).detach().mean((0, 2)), 0.1)
        var.lerp_(old[0](x).detach().var((0, 2), correction=0), 0.1)
    assert_alike(evaluated(pair := trained(pair, 2)), old(x))
    tlx_optim.save(back := tmp_path / "back.safetensors", None, pair)
    tlx_optim.load(back, None, old)
    assert old[1].num_batches_tracked == batches


@pytest.mark.parametrize("with_probe", [False, True])
def test_the_mode_that_trains_differently_is_refused_both_ways(with_probe, path):
    old = randomised(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), 1).eval()
    in_old, in_new = (lambda: old(torch.tensor(ROWS)), evaluated) if with_probe else (None, None)
    message = 'mode="batch".*allow=."batch_norm_mode"'
    tlx_optim.save(path, None, old, probe=in_old)
    refused(message, tlx_optim.load, path, None, normed("ema")(), probe=in_new)
    tlx_optim.save(path, None, trained(normed("ema")(), 1), probe=in_new)
    refused(message, tlx_optim.load, path, None, old, probe=in_old)
    refused(message, tlx_optim.load, path, None, normed("batch")(), probe=in_new)


def test_a_mapping_does_not_hide_the_mode(path):
    tlx_optim.save(path, None, nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)))
    mapping = tlx_optim.load(path, None, normed("batch")()).mapping
    refused('mode="batch"', tlx_optim.load, path, None, normed("ema")(), mapping=mapping)


def test_a_probe_in_training_names_the_mode(path):
    old = randomised(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), 1)
    tlx_optim.save(path, None, old, probe=lambda: old(torch.tensor(ROWS)))
    training = lambda pair: with_state(pair, inference=False)[0]  # noqa: E731
    found = str(tlx_optim.compare(path, normed("ema")(), training))
    assert 'mode="batch"' in found and "in training mode only" not in found
    assert tlx_optim.compare(path, normed("batch")(), training).agrees
    assert "in training mode only" in str(tlx_optim.compare(path, normed("batch")(), evaluated))


def test_statistics_without_a_count_train_on_in_the_mode_ema(path):
    old = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
    tlx_optim.save(path, None, old)
    model, state = tlx_optim.load(path, None, normed("ema")(), allow=["batch_norm_mode"]).model
    mean, _ = trained((model, state), 1)[1].get(model[1].ema_state_index)
    old(torch.tensor(ROWS))
    assert_alike(mean, old[1].running_mean)


@pytest.mark.parametrize("abstract", [False, True])
def test_a_states_leaves_stay_weakly_typed(abstract, path):
    class Flagged(eqx.Module):
        index: eqx.nn.StateIndex

        def __init__(self, value):
            self.index = eqx.nn.StateIndex((jnp.array(value), jnp.array(value / 2), jnp.ones(2)))

    make = eqx.nn.make_with_state(Flagged)
    tlx_optim.save(path, None, make(3))
    pair = eqx.filter_eval_shape(make, 0) if abstract else make(0)
    model, state = tlx_optim.load(path, None, pair).model
    assert state.get(model.index)[:2] == (3, 1.5)
    state.set(model.index, (jnp.array(0), jnp.array(0.0), jnp.zeros(2)))


@pytest.mark.parametrize("probe", [None, evaluated])
@pytest.mark.parametrize("batches", [0, 2])
@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_a_state_resumes_with_its_count(mode, batches, probe, path):
    model, state = trained(normed(mode)(), batches)
    tlx_optim.save(path, None, (model, state), probe=probe)
    loaded = tlx_optim.load(path, None, trained(normed(mode)(), 1), probe=probe).model
    types = [list(map(jax.typeof, jax.tree.leaves(x))) for x in (loaded[1], state)]
    assert types[0] == types[1]
    for found, expected in zip(arrays_of(loaded), arrays_of((model, state)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    with pytest.raises(TypeError, match=r"the pair \(model, state\)"):
        tlx_optim.save(path, None, model)
    tlx_optim.to_native(tlx_optim.Muon(params=model)).init(eqx.filter(model, eqx.is_array))


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_a_filtered_model_needs_no_state(mode, path):
    params = eqx.filter(normed(mode)()[0], eqx.is_inexact_array)
    tx = tlx_optim.to_native(tlx_optim.Adam(backend="jax"))
    updates, state = tx.update(params, tx.init(params), params)
    tlx_optim.save(path, (tx, state), moved := eqx.apply_updates(params, updates))
    fresh = tx.init(params)
    assert eqx.tree_equal(tlx_optim.load(path, (tx, fresh), params).model, moved)
    assert eqx.tree_equal(fresh.slots, state.slots)
    refused("no value for 'layers.1.mean'", tlx_optim.load, path, None, normed(mode)())
    tlx_optim.save(path, None, normed(mode)())
    refused("no place for 'layers.1.mean'", tlx_optim.load, path, None, params)


def test_layers_that_compute_with_another_weight_are_not_taken_for_plain_ones(path):
    tlx_optim.save(path, None, nn.Linear(4, 4))
    make = eqx.nn.make_with_state(eqx.nn.SpectralNorm)
    pair = make(eqx.nn.Linear(4, 4, key=KEY), "weight", key=KEY)
    with pytest.raises(ValueError, match="has no value for|is unknown"):
        tlx_optim.load(path, None, pair)
    tlx_optim.save(path, None, pair)
    empty = jax.tree.map(lambda x: x * 0 if eqx.is_array(x) else x, pair)
    assert eqx.tree_equal(tlx_optim.load(path, None, empty).model, pair)


def test_a_registered_layer_crosses(path):
    class Projection(eqx.Module):
        w: jax.Array

    tlx_optim.register_layer(Projection, "dense", {"w": ("weight", tlx_optim.Layout((1, 0)))})
    tlx_optim.save(path, None, old := nn.Linear(4, 4, bias=False))
    new = tlx_optim.load(path, None, filled(Projection(jax.ShapeDtypeStruct((4, 4), "f")))).model
    assert_alike(new.w, old.weight.T)
