"""One run over awkward tensors, and what it means for two runs to be the same."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tlx_optim.backends import get_backend
from tlx_optim.optimizer import Optimizer

TOLERANCE = 2e-5

#: The shape, the size of the first values and the size of the gradients of each weight.
_TENSORS = {
    "matrix": ((7, 5), 0.05, 1.0),
    "tiny gradients": ((19,), 0.0, 1e-7),
    "zero weights": ((2, 3, 2), 0.0, 1.0),
    "zero gradients": ((4,), 1.0, 0.0),
    "scalar": ((), 0.05, 1.0),
    "empty": ((0, 3), 1.0, 1.0),
}


@dataclass(frozen=True)
class Scenario:
    """Seeded float32 weights and gradients. The learning rate drops to a tenth half way."""

    weights: list[np.ndarray]
    grads: list[list[np.ndarray]]

    @classmethod
    def of(cls, steps: int = 100) -> Scenario:
        rng = np.random.default_rng(0)

        def draw(shape: tuple[int, ...], size: float, mean: Any = 0.0) -> np.ndarray:
            return np.array(size * (mean + rng.standard_normal(shape)), np.float32)

        tensors = list(_TENSORS.values())
        weights = [draw(shape, size) for shape, size, _ in tensors]
        drifts = [rng.choice([-1.0, 1.0], shape) for shape, _, _ in tensors]
        grads = [
            [draw(shape, size, drift) for (shape, _, size), drift in zip(tensors, drifts)]
            for _ in range(steps)
        ]
        return cls(weights, grads)

    def lr_factor(self, step: int) -> float:
        return 1.0 if step < len(self.grads) // 2 else 0.1


@dataclass(frozen=True)
class RunResult:
    weights: list[np.ndarray]
    slots: list[dict[str, np.ndarray]]


def run(optimizer: Optimizer, scenario: Scenario, backend_name: str, dtype: str) -> RunResult:
    backend, lr = get_backend(backend_name), optimizer.current_lr
    weights = [backend.new_weight(array.astype(dtype)) for array in scenario.weights]
    group = optimizer.param_groups[0]
    if "use_muon" in group:  # No weight here is a table or a stack.
        group.update(stacked=0, use_muon=group["use_muon"] is not False)
    for step, arrays in enumerate(scenario.grads):
        optimizer.lr = lr * scenario.lr_factor(step)
        grads = [backend.from_numpy(array.astype(dtype)) for array in arrays]
        optimizer.apply_gradients(zip(grads, weights))
    slots = [entry["slots"] for entry in optimizer.state_dict()["weights"]]
    ends = list(map(backend.to_numpy, weights))
    for index, array in enumerate(scenario.weights):
        # Jittor has no tensors without axes, and gives them one.
        if array.shape == () and backend.shape(backend.from_numpy(array)) == (1,):
            ends[index] = ends[index].reshape(())
            slots[index] = {name: slot.reshape(()) for name, slot in slots[index].items()}
    return RunResult(ends, slots)


def assert_same(
    scenario: Scenario, outcome: RunResult, reference: RunResult, tolerance: float = TOLERANCE
) -> None:
    """Raise unless `outcome` is near `reference`.

    A slot may be off by `tolerance` times its own size. A weight may be off by `tolerance` times
    the distance that it moved, or its first size if that is larger.
    """
    for index, name in enumerate(_TENSORS):
        wanted = reference.weights[index]
        scale = _scale(scenario.weights[index], wanted)
        _assert_close(f"the weight {name!r}", outcome.weights[index], wanted, tolerance * scale)
        for slot, values in reference.slots[index].items():
            what = f"the slot {slot!r} of {name!r}"
            _assert_close(what, outcome.slots[index][slot], values, tolerance * _peak(values))


def weight_error(scenario: Scenario, outcome: RunResult, reference: RunResult) -> float:
    """The least tolerance at which `assert_same` would accept the weights."""
    runs = zip(scenario.weights, outcome.weights, reference.weights)
    shares = [
        _peak(end - wanted) / _scale(start, wanted) for start, end, wanted in runs if end.size
    ]
    return _peak(np.array(shares))


def check_optimizer(
    build: Callable[..., Optimizer], backend: str, *, kernel: str = "auto", dtype: str = "float32"
) -> None:
    """Check 100 steps on a backend against the same optimizer in NumPy and float64.

    It compares a rule with itself, so it finds faults of a backend or of float32, and not those of
    a formula.

    Args:
        build: `build(backend=..., kernel=...)` returns a new optimizer whose `lr` is a number.
        backend: The name of the backend to check.
        kernel: The path to check, as `Optimizer` takes it.
        dtype: That of the weights and gradients on `backend`.

    Raises:
        AssertionError: If a weight is off by more than 2e-5 of the distance that it moved, or of
            its first size if that is larger; or a slot by 2e-5 of its size.

    Example:
        >>> from functools import partial
        >>> import tlx_optim.testing
        >>> tlx_optim.testing.check_optimizer(partial(tlx_optim.Adam, 0.01), "torch")
    """
    scenario = Scenario.of()
    reference = run(build(backend="numpy", kernel="ops"), scenario, "numpy", "float64")
    assert_same(
        scenario, run(build(backend=backend, kernel=kernel), scenario, backend, dtype), reference
    )


def _scale(start: np.ndarray, wanted: np.ndarray) -> float:
    return max(_peak(wanted - start), _peak(start))


def _peak(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0))


def _assert_close(what: str, actual: np.ndarray, wanted: np.ndarray, limit: float) -> None:
    if actual.shape != wanted.shape:
        raise AssertionError(f"{what} has the shape {actual.shape}, not {wanted.shape}")
    if not np.isfinite(wanted).all():
        raise AssertionError(f"{what} is not finite in the reference run")
    error = _peak(actual - wanted)
    if not error <= limit:
        raise AssertionError(f"{what} is off by {error:.3g}, where {limit:.3g} is allowed")
