"""Which backends the tests run on. A framework that is missing is a failure, not a skip."""

import gc
import os
import tempfile

import pytest

import tlx_optim
from tests.support import BACKENDS, FRAMEWORKS

# With four frameworks imported, the default would spend minutes going through their objects.
gc.set_threshold(50_000, 20)
os.environ.pop("TL_BACKEND", None)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# MindSpore writes a report of each failed compilation to rank_0/, by default in the current folder.
_mindspore_reports = tempfile.TemporaryDirectory()
os.environ["MS_OM_PATH"] = _mindspore_reports.name

# MindSpore cannot be imported after Paddle.
if "mindspore" in BACKENDS:
    tlx_optim.get_backend("mindspore")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the cases marked exhaustive")


def _is_exhaustive(item):
    conditions = [mark.kwargs.get("when") for mark in item.iter_markers("exhaustive")]
    return any(when is None or when(**item.callspec.params) for when in conditions)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if _is_exhaustive(item)])
        items[:] = [item for item in items if not _is_exhaustive(item)]


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each backend, as a `tlx_optim.Backend`."""
    return tlx_optim.get_backend(request.param)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    """Each backend that can differentiate."""
    return tlx_optim.get_backend(request.param)
