"""The floors are the same wherever they stand, and an older release is told apart."""

import re
import sys
from importlib.metadata import requires
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.helpers.support import python
from tlx_optim.common import versions

ROOT = Path(__file__).parents[2]


def floors():
    found = {}
    for each in map(Requirement, requires("tlx_optim")):
        found.update((each.name, x.version) for x in each.specifier if x.operator == ">=")
    return found


def test_the_warnings_start_at_the_floors():
    stated = {x: floors()[x.replace("paddle", "paddlepaddle")] for x in versions.OLDEST}
    assert stated == versions.OLDEST


def test_the_oldest_environments_have_the_floors():
    script = (ROOT / "scripts/test-versions").read_text().replace("pytorch-cpu=", "torch==")
    pins = dict(re.findall(r"(\w+)==([\d.]+)", script))
    assert pins.keys() >= {"numpy", "safetensors", "torch", "tensorflow", "paddlepaddle", "jax"}
    for name, pin in pins.items():
        floor = Version(floors()[name]).release
        assert Version(pin).release[: len(floor)] == floor, name


@pytest.mark.parametrize(
    ("installed", "is_enough"),
    [
        ("2.9.0", True),
        ("2.10.0+cpu", True),
        ("2.9.0a0+145a3a7bda.nv25.10", True),
        ("2.9.0.dev20250801", True),
        ("3.0", True),
        ("0.0.0", True),
        ("2.8.1.post1", False),
        ("2.8.0rc9", False),
        ("1.13.1", False),
    ],
)
def test_releases_as_builds_spell_them(installed, is_enough, monkeypatch):
    monkeypatch.setitem(sys.modules, "framework", SimpleNamespace(__version__=installed))
    assert versions.is_at_least("framework", "2.9") is is_enough


def test_a_framework_below_its_floor_is_a_warning():
    script = """
import numpy, tlx_optim.common.versions
tlx_optim.common.versions.OLDEST["numpy"] = "99"
print(numpy.__version__, tlx_optim.get_backend("numpy").name)
"""
    done = python(script)
    installed, name = done.stdout.split()
    assert name == "numpy"
    assert f"tlx_optim needs numpy 99 or later, and {installed} is installed" in done.stderr
