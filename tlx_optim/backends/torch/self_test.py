"""Before a Triton kernel updates a user's weights, it must match NumPy on the same device.

Triton compiles for the card at hand, and its releases, drivers and cards differ. A fault would
otherwise show only as a model that trains badly.
"""

import math
from typing import Any

import numpy as np
import torch

from tlx_optim.backends.torch.launcher import TritonKernel
from tlx_optim.common.aliases import Numbers, Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import get_backend
from tlx_optim.ir import blocks
from tlx_optim.ir.code import GRADIENT, WEIGHT
from tlx_optim.ir.passes import GRADIENT_NORM, measured_tensors
from tlx_optim.ir.programs import JOINT_NORM, form_of, sums_program, update_program
from tlx_optim.ir.slots import RESIDUAL, SCALES, has_residual, slots_of
from tlx_optim.ir.update import StepContext
from tlx_optim.kernels import interpreter
from tlx_optim.kernels.base import Case, Operand
from tlx_optim.kernels.cuda.source import TILE_VALUES

#: The size of each weight, and how many values after an aligned address its tensors start.
_WEIGHTS = [(2 * TILE_VALUES + 67, 0), (TILE_VALUES + 1, 3), (5, 0)]
#: Each weight's cohort has its own rate.
_RATES, _STEPS = (0.1, 0.05, 0.02), 2
#: The values around each tensor, which no kernel may change.
_MARGIN, _FILLER = 64, 7
#: The widest gap between two neighbours of each narrow dtype, as a share of their size.
_GAPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "int8": 0.25, "uint8": 0.25}
_WEIGHT = "the weight"

_verdicts: dict[Any, str | None] = {}


class _Overrun(RuntimeError):
    """The kernel has written outside a tensor, so falling back to another path is not safe."""


def fault_of(backend: Backend, case: Case) -> str | None:
    """Why the kernel of this case cannot be trusted, or None. Each is tested once in a process."""
    key = form_of(case.update, case.clip, case.dtype), case.input_dtypes, case.device, _order(case)
    if key not in _verdicts:
        try:
            with torch.no_grad(), np.errstate(all="ignore"):
                _verdicts[key] = _first_fault(backend, case)
        except _Overrun:
            raise
        except Exception as error:  # Triton's own, its C compiler's, or the driver's.
            if isinstance(error, MemoryError) or "out of memory" in str(error):
                raise  # That says nothing of the kernel.
            _verdicts[key] = f"{type(error).__name__}: {str(error).strip()[-300:]}"
    return _verdicts[key]


def _order(case: Case) -> float:
    """The order of the global norm. `on_nonfinite` takes the 2-norm."""
    return getattr(getattr(case.clip, "__self__", None), "norm_type", 2)


def _first_fault(backend: Backend, case: Case) -> str | None:
    rng, update, dtypes = np.random.default_rng(0), case.update, case.input_dtypes
    names = [_WEIGHT, "the gradient", *slots_of(update, case.dtype)]
    is_split = has_residual(update, case.dtype)
    gaps = {name: _GAPS.get(dtype, 0.0) for name, dtype in zip(names, dtypes)}
    gaps[_WEIGHT] *= not is_split
    buffers, weights = zip(*(_new_inputs(case, *each) for each in _WEIGHTS))
    for inputs in weights:
        backend.write(inputs[WEIGHT], rng.standard_normal(len(inputs[WEIGHT])))
    kernel = TritonKernel(backend, case)
    kernel.most_parts = 2  # As in a large model, a program then takes several tiles.
    operands = [Operand.of(backend, weight, *slots) for weight, _, *slots in weights]
    kernel.bind(operands, [slice(i, i + 1) for i in range(len(weights))])
    grads, context = [inputs[GRADIENT] for inputs in weights], StepContext()

    for t in range(1, _STEPS + 1):
        for grad in grads:
            backend.write(grad, rng.standard_normal(len(grad)))
        before = [list(map(backend.to_numpy, inputs)) for inputs in weights]
        values = np.concatenate([x[GRADIENT] for x in before], dtype="float64")
        for order in dict.fromkeys((2, _order(case))):
            norm = float(np.linalg.norm(values, order))
            (found,) = kernel.joint_norms(GRADIENT_NORM, grads, (), order, [None])
            if not math.isclose(float(found), norm, rel_tol=1e-9):
                return "the norm of the gradients differs from NumPy's"
        context = context._replace(measured={JOINT_NORM: norm})
        steps = [update.scalars(t, lr, context) for lr in _RATES]
        if not _sums_agree(kernel, grads, before, steps):
            return "a sum over all weights differs from NumPy's"
        scalars = [kernel.formula(update)(t, lr, context) for lr in _RATES]
        kernel.prepare(grads, scalars, skip=1.0)()
        kernel.prepare(grads, scalars)()
        for whole, inputs in zip(buffers, weights):
            _check_margins(whole, inputs)
        for inputs, old, step in zip(weights, before, steps):
            new = _in_numpy(case, old, step)
            found = list(map(backend.to_numpy, inputs))
            runs = [_values(dict(zip(names, x)), is_split) for x in (old, new, found)]
            for name in runs[0]:
                if not _agree(runs[0][name], runs[1][name], runs[2][name], gaps[name]):
                    return f"{name} differs from NumPy's, for a weight of {len(old[WEIGHT])} values"
        context = StepContext(t, {name: steps[0][name] for name in update.number_names})
    return None


def _sums_agree(
    kernel: TritonKernel, grads: list[Tensor], arrays: list[list[np.ndarray]], steps: list[Numbers]
) -> bool:
    case, numpy = kernel.case, get_backend("numpy")
    program = sums_program(case.update, case.clip, case.dtype)
    if program is None:
        return True
    scalars, parts = list(map(program.scalars, steps)), measured_tensors(program.code)
    found = kernel.joint_norms(program.code, grads, scalars, 1, [None] * len(parts))
    expected = np.zeros(len(parts))
    for own, row in zip(arrays, scalars):
        columns = [[numpy.cast(x, dtype)] for x, dtype in zip(own, case.input_dtypes)]
        expected += [abs(interpreter.execute(numpy, x, columns, row)[0]).sum() for x in parts]
    return bool(np.allclose(list(map(float, found)), expected, rtol=1e-3, atol=0, equal_nan=True))


def _check_margins(buffers: list[Tensor], inputs: list[Tensor]) -> None:
    for buffer, tensor in zip(buffers, inputs):
        start = tensor.storage_offset()
        if (torch.cat([buffer[:start], buffer[start + len(tensor) :]]) != _FILLER).any():
            raise _Overrun(
                f"the Triton kernel wrote outside a tensor in its self-test on {tensor.device}, "
                'so other tensors there may be damaged. Restart the process with kernel="ops".'
            )


def _new_inputs(case: Case, size: int, shift: int) -> tuple[list[Tensor], list[Tensor]]:
    """A buffer for each input of one weight, and the input inside it."""
    slots = slots_of(case.update, case.dtype, (size,)).values()
    firsts = [(0.0, size), (0.0, size), *((x.first_value, x.shape[0]) for x in slots)]
    buffers, inputs = [], []
    for (first, length), dtype in zip(firsts, case.input_dtypes):
        values, inside = np.full(length + 2 * _MARGIN, float(_FILLER)), _MARGIN + shift
        values[inside : inside + length] = first
        buffers.append(torch.from_numpy(values).to(getattr(torch, dtype)).to(case.device))
        inputs.append(buffers[-1][inside : inside + length])
    return buffers, inputs


def _in_numpy(case: Case, arrays: list[np.ndarray], step: Numbers) -> list[np.ndarray]:
    """The inputs after one step."""
    numpy = get_backend("numpy")
    program = update_program(case.update, case.clip, case.dtype, simplify=True)
    inputs = [numpy.cast(x.copy(), dtype) for x, dtype in zip(arrays, case.input_dtypes)]
    interpreter.execute(numpy, program.code, [[x] for x in inputs], program.scalars(step))
    return list(map(numpy.to_numpy, inputs))


def _values(values: dict[str, np.ndarray], is_split: bool) -> dict[str, np.ndarray]:
    """What the inputs stand for: codes with their scales, and a weight with its residual."""
    for name in [name for name in values if name + SCALES in values]:
        values[name] = blocks.unpack(values[name], values.pop(name + SCALES))
    if is_split:
        values[_WEIGHT] = values[_WEIGHT] + values.pop(RESIDUAL)
    return {name: x.astype("float64") for name, x in values.items()}


def _agree(old: np.ndarray, expected: np.ndarray, found: np.ndarray, gap: float) -> bool:
    """A difference in the last bit may now and then move a narrow value by one `gap`."""
    slack = 1e-4 * np.nanmax(np.abs(expected - old), initial=0) + 2.0**-24
    near, same = (
        np.isclose(found, expected, rtol=share + 1e-6, atol=slack, equal_nan=True)
        for share in (gap, gap / 16)
    )
    return bool(near.all() and np.count_nonzero(~same) <= 1 + len(same) // 16)
