"""Which backends the tests run on. A framework that is missing is a failure, not a skip."""

import gc
import os
import re
import sys
import tempfile

import pytest

import tlx_optim
from tests.helpers.support import BACKENDS, FRAMEWORKS, limit_mindspore_threads

os.environ.pop("TL_BACKEND", None)
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# MindSpore writes a report of each failed compilation to rank_0/, by default in the current folder.
_mindspore_reports = tempfile.TemporaryDirectory()
os.environ["MS_OM_PATH"] = _mindspore_reports.name
if "--all" in sys.argv:  # pytest has not yet parsed its options.
    os.environ["TEST_ALL"] = "1"
else:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    # On a CPU, MLX runs g++ for each fused kernel. See the fixture `mlx_compiles`.
    os.environ["MLX_DISABLE_COMPILE"] = "1"

if os.environ.get("KERAS_BACKEND") in ("torch", "jax"):
    sys.modules["tensorflow"] = None  # Keras must not need it there.

# MindSpore cannot be imported after Paddle.
if "mindspore" in BACKENDS:
    limit_mindspore_threads()
    tlx_optim.get_backend("mindspore")

_modules_when_frozen = 0


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the cases marked exhaustive")


def pytest_runtest_setup():
    """Hide what imports have made from the collector, which Paddle and accelerate call often."""
    global _modules_when_frozen
    if len(sys.modules) > _modules_when_frozen + 200:
        gc.freeze()
        _modules_when_frozen = len(sys.modules)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Under `scripts/test-versions`, skip a test of a feature that asks for a later release."""
    try:
        return (yield)
    except (RuntimeError, ValueError) as error:
        refusal = re.search(r"needs \w+ [\d.]+ or later, and \S+ is installed", str(error))
        if refusal and os.environ.get("TEST_OLD_RELEASES"):
            pytest.skip(refusal[0])
        raise


@pytest.fixture(autouse=True)
def _no_compiled_code_for_the_next_test():
    """On torch 2.5 it would stop a probe."""
    yield
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if os.environ.get("TEST_OLD_RELEASES") and frames and frames.output_codes.seen:
        sys.modules["torch"].compiler.reset()


def pytest_unconfigure():
    gc.unfreeze()  # Or else Triton reports its objects as leaked.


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


@pytest.fixture
def mlx_compiles():
    """`mx.compile` really compiles, as it otherwise does only with `--all`."""
    if "mlx" not in BACKENDS or os.environ.get("TEST_ALL"):
        yield
        return
    import mlx.core as mx

    mx.enable_compile()
    yield
    mx.disable_compile()


@pytest.fixture(scope="session")
def tlx(tmp_path_factory):
    """The module `tensorlayerx`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # It writes its settings there.
        import tensorlayerx
    return tensorlayerx
