"""A Keras model has Keras's layouts, whatever runs it. torch's own layers are the oracle."""

import keras
import numpy as np
import pytest
import torch

import tlx_optim
from tests.helpers import layer_kits
from tests.helpers.layer_kits import SEQUENCES
from tests.helpers.porting_kits import TANH, BatchNorm, Conv, KerasKit, kit

ENGINE = keras.backend.backend()
ours, theirs = layer_kits.Keras(ENGINE), layer_kits.kit("torch")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.exhaustive(when=lambda case: case not in ("encoder", "gru"))
@pytest.mark.parametrize("case", layer_kits.CASES)
def test_a_run_comes_from_torch_by_a_probe_and_goes_back(case, tmp_path):
    old, new, last = theirs.model(case, 1), ours.model(case, 2), theirs.model(case, 3)
    first, second = (tlx_optim.AdamW(0.02, weight_decay=0.1) for _ in range(2))
    theirs.train(old, first, SEQUENCES, 2)

    def probe(kit, model):
        return lambda: kit.call(model, kit.tensor(SEQUENCES), training=False)

    tlx_optim.save(tmp_path / "run", first, old, probe=probe(theirs, old))
    report = tlx_optim.load(tmp_path / "run", second, new, probe=probe(ours, new))
    assert report.target == ENGINE
    theirs.train(old, first, SEQUENCES, 2)
    ours.train(new, second, SEQUENCES, 2)
    assert_close(ours.output(new, SEQUENCES), theirs.output(old, SEQUENCES))
    tlx_optim.save(tmp_path / "run", second, new)
    # The Keras model lists the layers for which torch's has names.
    assert tlx_optim.load(tmp_path / "run", None, last, allow=["order"]).source == ENGINE
    assert_close(theirs.output(last, SEQUENCES), theirs.output(old, SEQUENCES))


def test_attributes_that_were_set_in_another_order_are_not_swapped(tmp_path):
    def build(*names):
        model = keras.layers.Layer()
        for name in names:
            setattr(model, name, keras.layers.Dense(2))
            getattr(model, name).build((None, 2))
        return model

    source, other, path = build("gate", "up"), build("up", "gate"), tmp_path / "run"
    tlx_optim.save(path, None, source)
    named = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("gate", "up")})
    tlx_optim.load(path, None, named)
    np.testing.assert_equal(named.up.weight.detach().numpy().T, source.up.get_weights()[0])
    names = {"gate": "gate", "up": "up"} if ENGINE == "torch" else None
    if names:
        with pytest.raises(ValueError, match='names={"gate": "gate", "up": "up"}'):
            tlx_optim.load(path, None, other)
    tlx_optim.load(path, None, other, names)
    np.testing.assert_equal(other.up.get_weights(), source.up.get_weights())


def test_muon_and_batch_statistics_go_as_in_torch(tmp_path):
    specs = [("conv", Conv(2, 3, (3, 2), bias=False)), ("norm", BatchNorm(3, 2)), ("act", TANH)]
    images = np.random.default_rng(0).normal(size=(40, 2, 9, 9)).astype("float32")
    kits = kit("torch"), KerasKit(ENGINE)
    models = [each.build(specs, seed) for seed, each in enumerate(kits)]
    tlx_optim.save(tmp_path / "run", None, models[0])
    tlx_optim.load(tmp_path / "run", None, models[1])
    for each, model in zip(kits, models):
        each.train(model, tlx_optim.Muon(0.05, params=model), images, 3)
    assert_close(*(each.output(model, images) for each, model in zip(kits, models)))


def test_its_own_files_and_torchs(tmp_path):
    def new():
        return keras.Sequential([keras.Input([4]), keras.layers.Dense(4, name="fc")])

    (model := new()).save_weights(tmp_path / "model.weights.h5")
    tlx_optim.load(tmp_path / "model.weights.h5", None, other := new())
    np.testing.assert_equal(other.get_weights(), model.get_weights())
    tlx_optim.export(tmp_path / "model.pt", model)
    np.testing.assert_equal(
        torch.load(tmp_path / "model.pt")["fc.weight"].numpy().T, model.get_weights()[0]
    )


def test_a_weight_whose_layer_muon_has_not_seen_is_refused():
    (dense := keras.layers.Dense(2)).build((None, 3))
    with pytest.raises(ValueError, match="needs to know the layer"):
        tlx_optim.Muon().apply_gradients([(keras.ops.ones((3, 2)), dense.kernel)])
