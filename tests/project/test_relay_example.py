"""The relay example: six frameworks, each in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

RELAY = Path(__file__).parents[2] / "examples" / "relay.py"


@pytest.mark.exhaustive  # test_porting.py makes the same crossings in one process.
def test_the_relay_follows_the_unbroken_run(tmp_path):
    command = [sys.executable, str(RELAY), "--steps", "5"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "paddle -> mindspore: 11 tensors, AdamW at step 15" in done.stdout
    assert "mindspore -> jax: 11 tensors, AdamW at step 20" in done.stdout
    assert "jax -> mlx: 11 tensors, AdamW at step 25" in done.stdout
    assert float(re.search(r"largest gap to the unbroken run: (\S+)", done.stdout)[1]) < 1e-5
    assert (tmp_path / "relay.png").read_bytes().startswith(b"\x89PNG")
