"""The distilgpt2 example, with fewer steps."""

import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"


@pytest.mark.exhaustive  # It downloads 350 MB and writes 1 GB.
def test_the_loss_follows_torch_adamw_through_a_resume():
    example = runpy.run_path(str(EXAMPLE))
    theirs, ours = example["compare"](steps=4, length=16)
    assert ours == pytest.approx(theirs, abs=2e-5)

    # Agreement means something only if the updates moved the loss by much more than that.
    batch = example["load_batches"](4, 16)[-1]
    with torch.no_grad():
        untrained = example["load_model"]()(batch, labels=batch).loss.item()
    assert abs(untrained - ours[-1]) > 1e-3
