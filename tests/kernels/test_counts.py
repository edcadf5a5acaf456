"""What a step asks of a card under torch, counted at the size of real models."""

import pytest

from benchmarks.common import MODELS
from tests.helpers.support import BACKENDS

if "torch" not in BACKENDS:
    pytest.skip("needs the main environment", allow_module_level=True)

import torch

import tlx_optim
from benchmarks import counts

each_model = pytest.mark.parametrize(
    "model", ["GPT-2", pytest.param("Llama-1B", marks=pytest.mark.exhaustive)]
)


def test_the_counter():
    x = torch.ones(10, dtype=torch.bfloat16)
    with counts.Counter() as seen:
        x.view(2, 5).copy_(x.float().view(2, 5) * 2)
        x.float()
    assert (seen.operations, seen.moved, seen.peak) == (4, 60 + 80 + 60 + 60, 80)


@pytest.mark.parametrize(
    ("row", "least"),
    [
        # The gradient is read twice, and the weight and each slot are read and written.
        ("AdamW, float32", 2 * 4 + 2 * (4 + 4 + 4)),
        ("with ema=", 2 * 4 + 2 * (4 + 4 + 4 + 4)),
        ("AdamW, bfloat16", 2 * 2 + 2 * (2 + 4 + 4 + 4)),
        ("with int8 slots and no residual", 2 * 2 + 2 * (2 + 1 + 1)),
        # The norm of its update takes one more reading of them all.
        ("Lamb, float32", 2 * 4 + 2 * (4 + 4 + 4) + 16),
    ],
)
def test_the_default_is_one_pass(row, least):
    name, dtype, options = counts.ROWS[row]
    for shapes in (*MODELS.values(), MODELS["Llama-1B"] * 3):
        found = counts.count_default(shapes, name, dtype, **options)
        assert found.launches <= 12 and found.scratch_bytes < 1.5e6
        assert least <= found.bytes_a_value <= 1.15 * least


@each_model
def test_small_slots_move_few_bytes(model):
    found = counts.count(MODELS[model], "AdamW", "bfloat16", **counts.SMALL)
    assert found.bytes_a_value <= {"GPT-2": 280, "Llama-1B": 278}[model]
    assert found.peak_bytes < 256e6


@each_model
@pytest.mark.parametrize("row", [x for x in counts.ROWS if "int8" not in x])
def test_temporaries_stay_small(model, row):
    name, dtype, options = counts.ROWS[row]
    assert counts.count(MODELS[model], name, dtype, **options).peak_bytes < 256e6


@pytest.mark.exhaustive(when=lambda name, dtype, **_: (name, dtype) != ("Adan", "bfloat16"))
@pytest.mark.parametrize(
    "options", [{}, {"slot_dtype": "bfloat16"}, counts.SMALL], ids=["full", "bfloat16", "int8"]
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("name", ["Momentum", "AdamW", "Lamb", "LARS", "Lion", "Adan", "RMSprop"])
def test_temporaries_stay_small_in_any_dtype_and_after_a_load(monkeypatch, name, dtype, options):
    monkeypatch.setattr("tlx_optim.backends.torch.flat.FlatKernel._versions", lambda _: None)
    monkeypatch.setattr("tlx_optim.step.eager.UNDO_BYTES", 0)  # As for a model of real size.
    shapes, clip = [(4096, 4096), *[(1001, 301)] * 50], tlx_optim.ClipGradByValue()
    options = {"momentum": 0.9, **options} if name == "Momentum" else options
    assert counts.count(shapes, name, dtype, grad_clip=clip, **options).peak_bytes < 256e6
