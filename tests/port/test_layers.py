"""Attention, recurrent and lesser layers cross frameworks with no `names=` and no `layouts=`.

The oracle is the saving framework: what it computes, and where its next updates lead.
"""

from functools import cache
from itertools import permutations

import numpy as np
import pytest

import tlx_optim
from tests.helpers.layer_kits import CASES, SEQUENCES, has, kit
from tests.helpers.support import FRAMEWORKS

CROSSINGS = [
    (case, source, target)
    for case in CASES
    for source, target in permutations(FRAMEWORKS, 2)
    if has(source, case) and has(target, case)
]


def is_slow_to_train(case, source, target):
    """The quick run trains the two whose tensors are cut, to torch and from it."""
    return "torch" not in (source, target) or case not in ("encoder", "gru_cell")


def is_slow_to_probe(case, source, target):
    """The quick run takes each kind of layer from torch."""
    kinds = ("encoder", "lstm", "rms_norm", "instance_norm", "prelu", "odd_dense")
    return source != "torch" or case not in kinds


def optimizer():
    return tlx_optim.AdamW(lr=0.02, weight_decay=0.1)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def train_and_save(source, case):
        framework, opt = kit(source), optimizer()
        model = framework.model(case, seed=1)
        framework.train(model, opt, SEQUENCES, 2)
        path = tmp_path_factory.mktemp("saved") / "run.safetensors"
        tlx_optim.save(path, opt, model)
        output = framework.output(model, SEQUENCES)
        framework.train(model, opt, SEQUENCES, 2)
        return path, output, framework.output(model, SEQUENCES)

    return train_and_save


@pytest.mark.exhaustive(when=is_slow_to_train)
@pytest.mark.parametrize(("case", "source", "target"), CROSSINGS)
def test_a_layer_crosses_with_its_slots(saved, case, source, target):
    path, output, later_output = saved(source, case)
    framework, opt = kit(target), optimizer()
    model = framework.model(case, seed=2)
    # Some frameworks' encoders are a list of layers here, and others have names for them.
    tlx_optim.load(path, opt, model, allow=["order"] if case == "encoder" else None)
    assert_close(framework.output(model, SEQUENCES), output)
    framework.train(model, opt, SEQUENCES, 2)
    assert_close(framework.output(model, SEQUENCES), later_output)


@pytest.mark.exhaustive(when=is_slow_to_probe)
@pytest.mark.parametrize(("case", "source", "target"), CROSSINGS)
def test_a_probe_agrees(case, source, target, tmp_path):
    old, new = kit(source).model(case, seed=1), kit(target).model(case, seed=2)

    def probe(name, model):
        return lambda: kit(name).call(model, kit(name).tensor(SEQUENCES), training=False)

    tlx_optim.save(tmp_path / "run", None, old, probe=probe(source, old))
    tlx_optim.load(tmp_path / "run", None, new, probe=probe(target, new))
    assert_close(kit(target).output(new, SEQUENCES), kit(source).output(old, SEQUENCES))


def _rarer_layers(case):
    """One of torch's, and another framework's that computes the same."""
    from torch import nn

    if case == "appended":
        from mindspore.nn import MultiheadAttention

        options = {"add_bias_kv": True, "add_zero_attn": True}
        return nn.MultiheadAttention(4, 2, **options), MultiheadAttention(4, 2, **options)
    import paddle

    pd = paddle.nn
    if case == "compat":
        return nn.MultiheadAttention(4, 2), paddle.compat.nn.MultiheadAttention(4, 2)
    if case == "projection":
        old = nn.LSTM(4, 4, 2, batch_first=True, bidirectional=True, proj_size=3)
        return old, pd.LSTM(4, 4, 2, "bidirect", proj_size=3)
    old = nn.GRU(4, 4, batch_first=True, bidirectional=True)
    return old, pd.BiRNN(pd.GRUCell(4, 4), pd.GRUCell(4, 4))


_RARER = {"appended": "mindspore", "compat": "paddle", "projection": "paddle", "wrapper": "paddle"}


@pytest.mark.parametrize("case", [case for case in _RARER if _RARER[case] in FRAMEWORKS])
def test_rarer_forms_cross_too(case, tmp_path):
    old, new = _rarer_layers(case)
    tlx_optim.save(tmp_path / "run", None, old)
    tlx_optim.load(tmp_path / "run", None, new)

    def output(framework, layer):
        inputs = [framework.tensor(SEQUENCES)] * (3 if hasattr(old, "num_heads") else 1)
        return framework.backend.to_numpy(layer(*inputs)[0])

    assert_close(output(kit(_RARER[case]), new), output(kit("torch"), old))


@pytest.mark.parametrize("setting", ["heads", "reset_after", "activation"])
def test_a_layer_that_computes_another_function_is_refused(setting, tmp_path):
    from keras import layers
    from torch import nn

    old, new = {
        "heads": (nn.MultiheadAttention(4, 2), layers.MultiHeadAttention(4, 1)),
        "reset_after": (nn.GRU(4, 4), layers.GRU(4, reset_after=False)),
        "activation": (nn.RNN(4, 4), layers.SimpleRNN(4, "relu")),
    }[setting]
    new.build(*[SEQUENCES.shape] * (2 if setting == "heads" else 1))
    tlx_optim.save(tmp_path / "run", None, old)
    with pytest.raises(ValueError, match=setting):
        tlx_optim.load(tmp_path / "run", None, new)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_torchs_recurrent_layers_reach_tensorlayerx(tlx, kind, tmp_path):  # noqa: F811
    import torch

    options = {"num_layers": 2, "batch_first": True}
    old, new = (getattr(nn, kind)(4, 4, **options) for nn in (torch.nn, tlx.nn))
    tlx_optim.save(tmp_path / "run", None, old)
    tlx_optim.load(tmp_path / "run", None, new)
    expected = old(torch.tensor(SEQUENCES))[0].detach().numpy()
    assert_close(new(tlx.convert_to_tensor(SEQUENCES))[0], expected)


def test_tensorlayerxs_bidirectional_layer_is_another_function(tlx, tmp_path):  # noqa: F811
    import torch

    tlx_optim.save(tmp_path / "run", None, torch.nn.GRU(4, 4, bidirectional=True))
    with pytest.raises(ValueError):
        tlx_optim.load(tmp_path / "run", None, tlx.nn.GRU(4, 4, bidirectional=True))
