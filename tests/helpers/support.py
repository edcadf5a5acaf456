"""What many tests share."""

import gc
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import tlx_optim

# Jittor needs an environment of its own, where TEST_BACKENDS=jittor.
_ALL = "numpy,torch,tensorflow,paddle,mindspore,jax,mlx"
BACKENDS = os.environ.get("TEST_BACKENDS", _ALL).split(",")
FRAMEWORKS = [name for name in BACKENDS if name != "numpy"]
FRAMEWORK_MODULES = {"torch", "tensorflow", "keras", "paddle", "mindspore", "jittor"}
FRAMEWORK_MODULES |= {"jax", "flax", "optax", "equinox", "mlx"}
#: The built-in optimizers. `list_optimizers()` also has the subclasses that other tests define.
OURS = [name for name in tlx_optim.__all__ if name.lower() in tlx_optim.list_optimizers()]


def run_in_main_environment(module, *arguments):
    """Run a module in a new process, in the environment that has all frameworks but Jittor."""
    python = os.environ.get("TEST_OTHER_PYTHON") if "jittor" in BACKENDS else sys.executable
    assert python, "set TEST_OTHER_PYTHON to an interpreter that has the other four frameworks"
    if lock := os.environ.get("TEST_OTHER_PYTHON_LOCK"):  # Held while scripts/test installs it.
        subprocess.run(["flock", "--shared", lock, "true"], check=True)
    subprocess.run([python, "-m", module, *arguments], cwd=Path(__file__).parents[2], check=True)


def is_quick_run():
    """conftest.py says so in the environment, for the processes that a test starts."""
    return not os.environ.get("TEST_ALL")


def limit_mindspore_threads():
    """Its idle threads spin, and it ignores OMP_NUM_THREADS. `--all` keeps them."""
    import mindspore

    if is_quick_run():
        mindspore.device_context.cpu.op_tuning.threads_num(1)


def stop_mindspore_queueing():
    """MindSpore spins while it waits for its queue, which on busy cores doubles its work.

    This must come first and cannot be undone, so it is not for pytest's own process: the tests
    there need the queue, as users have it.
    """
    import mindspore

    limit_mindspore_threads()
    mindspore.runtime.launch_blocking()


def create(name, *args, **options):
    """`tlx_optim.create` for weights with no model. Muon takes each matrix for a hidden one."""
    return tlx_optim.create(name, *args, **{"use_muon": True} if name == "Muon" else {}, **options)


def weight(backend, values, dtype="float32"):
    return backend.new_weight(np.array(values, _host_dtype(dtype)), dtype)


def tensor(backend, values, dtype="float32"):
    return backend.cast(backend.from_numpy(np.array(values, _host_dtype(dtype))), dtype)


def _host_dtype(dtype):
    return "float32" if dtype == "bfloat16" else dtype


def apply(optimizer, backend, grads, weights, dtype="float32"):
    """One update from gradients given as numbers, lists, arrays or None."""
    tensors = [None if grad is None else tensor(backend, grad, dtype) for grad in grads]
    optimizer.apply_gradients(zip(tensors, weights))


def values(backend, tensors):
    return [None if each is None else backend.to_numpy(each) for each in tensors]


def snapshot(optimizer, backend, weights):
    """Everything that a refused call must leave alone. Compare with np.testing.assert_equal."""
    return values(backend, weights), optimizer.state_dict()


def freeze(backend, trainable):
    """The weight, frozen in the way of its framework."""
    if backend.name == "tensorflow":
        return type(trainable)(trainable, trainable=False)
    if backend.name == "jax":
        return sys.modules["flax.nnx"].BatchStat(trainable[...])
    if backend.name == "mlx":
        module = sys.modules["mlx.nn"].Module()
        module.weight = trainable
        return backend.models.describe(module.freeze())[0].tensor
    if backend.name == "paddle":
        trainable.stop_gradient = True
    else:
        trainable.requires_grad = False
    return trainable


def python(script, **options):
    """Run a script in a new process, with the collector set as in tests/__init__.py."""
    script = f"import gc; gc.set_threshold(*{gc.get_threshold()})\n{script}"
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, **options
    )


def seen(optimizer):
    """The table of `explain()`: each weight's rule, and its shape as the rule sees it."""
    rows = optimizer.explain().partition("seen as\n")[2].splitlines()
    return {name: (rule, shape) for name, rule, shape in (row.split(None, 2) for row in rows)}


TESTS = Path(__file__).parents[1]


@contextmanager
def warns_once(*messages):
    """Exactly these warnings, each at a line of the tests."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(each.message) for each in caught if TESTS in Path(each.filename).parents]
    assert len(ours) == len(messages) and all(map(str.__contains__, ours, messages)), ours


#: The protected members that our subclasses override or use, by the class that has them.
PROTECTED = {
    "keras.Optimizer": (
        *("_backend_apply_gradients", "_iterations", "_trainable_variables"),
        "_trackable_children",
    ),
    "paddle.optimizer.Optimizer": (
        *("_add_param_group", "_apply_optimize", "_get_auxiliary_var"),
        *("_grad_clip", "_learning_rate", "_parameter_list"),
    ),
    "torch.amp.GradScaler": ("_step_supports_amp_scaling",),
}
