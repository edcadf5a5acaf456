"""What every backend must do, on inputs so small that the right values are plain to see."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from numpy.typing import ArrayLike

import tlx_optim
from tlx_optim.clip import ClipByGlobalNorm, ClipGradByNorm, ClipGradByValue
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import backend_of, get_backend
from tlx_optim.optimizer import Optimizer
from tlx_optim.testing.parity import check_optimizer

#: With these, most optimizers move their weights well past their size, with decay.
_SETTINGS = {"lr": 0.005, "weight_decay": 0.01}
#: For those that need another rate for that, or that have a slot more to check.
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "Momentum": {"momentum": 0.9, "nesterov": True},
    "Adagrad": {"lr": 0.1},
    "Adadelta": {"lr": 1.0, "eps": 1e-6},
    "RMSprop": {"momentum": 0.5, "centered": True, "lr": 0.001},
    "Adam": {"amsgrad": True},
    "Ftrl": {"lr": 0.1},
    "LARS": {"lr": 0.5},
    # The default of eps follows the dtype.
    "Adafactor": {"lr": 0.05, "eps": (1e-9, 1e-3)},
}


def backend_checks() -> dict[str, Callable[[str], None]]:
    """The checks of `check_backend`, to make one test case of each.

    Returns:
        Each check by name, as a function of the backend's name.

    Example:
        >>> from tlx_optim import testing
        >>> testing.backend_checks()["norms"]("torch")
    """
    checks = [_tensors, _norms, _nan, _clips, _gradients, _refusal, _non_finite, _resume]
    by_name: dict[str, Callable[[str], None]]
    by_name = {check.__name__[1:]: partial(_by_name, check) for check in checks}
    for name, kind in built_in_optimizers().items():
        by_name[name] = partial(check_optimizer, partial(kind, **settings_to_check(name)))
    return by_name


def built_in_optimizers() -> dict[str, type[Optimizer]]:
    """Every optimizer that the package exports, by its name."""
    return {
        name: kind
        for name, kind in vars(tlx_optim).items()
        if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
    }


def settings_to_check(name: str) -> dict[str, Any]:
    """The arguments with which the checks build the optimizer called `name`."""
    return _SETTINGS | _OWN_SETTINGS.get(name, {})


def check_backend(name: str) -> None:
    """Check a backend's tensors, norms, clips, gradients and state, and every optimizer on it.

    Args:
        name: The name under which the backend is registered.

    Raises:
        AssertionError: With every check that fails.

    Example:
        >>> from tlx_optim import testing
        >>> testing.check_backend("numpy")
    """
    get_backend(name)
    failures = []
    for check_name, check in backend_checks().items():
        try:
            check(name)
        except Exception as error:
            failures.append(f"{check_name}: {type(error).__name__}: {error}")
    if failures:
        raise AssertionError("\n".join([f"the backend {name!r} fails these checks:", *failures]))


def _by_name(check: Callable[[Backend], None], name: str) -> None:
    check(get_backend(name))


def _weights(backend: Backend, *values: ArrayLike) -> list[Tensor]:
    return [backend.new_weight(np.array(each, np.float32)) for each in values]


def _grads(backend: Backend, *values: ArrayLike) -> list[Tensor]:
    return [backend.from_numpy(np.array(each, np.float32)) for each in values]


def _tensors(backend: Backend) -> None:
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    weight = backend.new_weight(array)
    assert_equal(backend_of(weight).name, backend.name)
    assert_equal((backend.shape(weight), backend.dtype(weight)), ((2, 3), "float32"))
    assert_equal((backend.is_tensor(weight), backend.is_tensor([1.0])), (True, False))
    before = backend.to_numpy(weight)
    backend.write(weight, array.astype(np.float64) + 1)
    assert_array_equal(before, array, "to_numpy and new_weight must copy")
    assert_array_equal(backend.to_numpy(weight), array + 1, strict=True)
    assert_equal(backend.is_trainable(weight), True, "writing must not freeze a weight")


def _norms(backend: Backend) -> None:
    grads = _grads(backend, [3e20, 0], [], [[-4e20]])
    for order, wanted in ((1, 7e20), (2, 5e20), (math.inf, 4e20)):
        assert_allclose(float(backend.global_norm(grads, order)), wanted, rtol=1e-6)
        assert_equal(
            float(backend.global_norm(_grads(backend, [1, math.nan, 2], [3]), order)),
            math.nan,
        )


def _nan(backend: Backend) -> None:
    a, b = _grads(backend, [math.nan, 1], [1, math.nan])
    for function in (backend.math.maximum, backend.math.minimum):
        assert_array_equal(backend.to_numpy(function(a, b)), [math.nan] * 2)


def _clips(backend: Backend) -> None:
    for clip, wanted in (
        (ClipGradByValue(-2, 3.5), [3, 3.5, -2]),
        (ClipGradByNorm(1), [0.6, 0.8, -1]),
        (ClipByGlobalNorm(1), [3 / 13, 4 / 13, -12 / 13]),
    ):
        weights = _weights(backend, [0, 0], [0])
        optimizer = tlx_optim.SGD(1.0, grad_clip=clip, backend=backend.name)
        optimizer.apply_gradients(zip(_grads(backend, [3, 4], [-12]), weights))
        assert_allclose(-np.concatenate(list(map(backend.to_numpy, weights))), wanted, rtol=1e-5)


def _gradients(backend: Backend) -> None:
    if type(backend).gradients is Backend.gradients:
        return
    used, unused = weights = _weights(backend, [1, 2], [3])
    optimizer = tlx_optim.SGD(0.5, params=weights, backend=backend.name)

    def loss() -> Tensor:
        return backend.math.sum(backend.read(used) * backend.read(used))

    value, grads = optimizer.value_and_gradient(loss, weights)
    assert_allclose(backend.to_numpy(value), 5)
    assert_equal(grads[1] is None, True, "an unused weight's gradient must be None")
    with optimizer.record():
        recorded = loss() if backend.takes_tensors else loss
    optimizer.backward(recorded)
    optimizer.step(loss)
    assert_allclose(backend.to_numpy(grads[0]), [2, 4], err_msg="an earlier gradient changed")
    assert_allclose(backend.to_numpy(used), [-1, -2])
    assert_allclose(backend.to_numpy(unused), [3])


def _refusal(backend: Backend) -> None:
    weights = _weights(backend, [1, 2], [3])
    with np.testing.assert_raises_regex(ValueError, "shape"):
        tlx_optim.Adam(backend=backend.name).apply_gradients(
            zip(_grads(backend, [1, 1], [1, 1]), weights)
        )
    assert_array_equal(backend.to_numpy(weights[0]), [1, 2])


def _non_finite(backend: Backend) -> None:
    weights = _weights(backend, [0], [0])
    optimizer = tlx_optim.SGD(1.0, on_nonfinite="skip", backend=backend.name)
    for last in (math.nan, math.inf, 2):
        optimizer.apply_gradients(zip(_grads(backend, [1], [last]), weights))
    assert_array_equal(list(map(backend.to_numpy, weights)), [[-1], [-2]])
    assert_equal((optimizer.iterations, optimizer.skipped_steps), (1, 2))


def _resume(backend: Backend) -> None:
    """A run that starts in NumPy and ends here equals one that stays in NumPy."""
    numpy = get_backend("numpy")
    (weight,), first = _weights(numpy, [1, -2]), tlx_optim.Adam(0.1, backend="numpy")
    first.apply_gradients(zip(_grads(numpy, [1, 3]), [weight]))
    moved, second = backend.new_weight(weight), tlx_optim.Adam(backend=backend.name)
    second.load_state_dict(first.state_dict())
    first.apply_gradients(zip(_grads(numpy, [-2, 1]), [weight]))
    second.apply_gradients(zip(_grads(backend, [-2, 1]), [moved]))
    assert_allclose(backend.to_numpy(moved), weight, rtol=1e-6)
