"""Each step makes what NumPy would, has the shape that it claims, and carries slots along."""

import numpy as np
import pytest

from tlx_optim import Layout
from tlx_optim.checkpoint.entry import plain_entry
from tlx_optim.common.copying import copy_values
from tlx_optim.port import steps
from tlx_optim.port.steps import Add, Join, MergeAdapter, Read, Rearrange, Zeros

RNG = np.random.default_rng(0)
SHAPES = {"fused": (6, 4), "other": (6, 4), "a": (6, 2), "b": (2, 4)}
VALUES = {name: RNG.normal(size=shape) for name, shape in SHAPES.items()}
FUSED, OTHER, A, B = (plain_entry(name, shape, "float64") for name, shape in SHAPES.items())
fused, other, a, b = VALUES.values()
MIDDLE = Layout(rows=((2, 4),))

#: Each step, with the value that it makes and the slot that it makes.
CASES = {
    "read": (Read(FUSED), fused, fused),
    "transpose": (Rearrange(Read(FUSED), Layout((1, 0))), fused.T, fused.T),
    "split": (Rearrange(Read(FUSED), MIDDLE), fused[2:4], fused[2:4]),
    "split into heads": (
        Join(((Layout((1, 2, 0), (2, 4)), Rearrange(Read(FUSED), MIDDLE)),), (4, 2, 1)),
        *[fused[2:4].T[..., None]] * 2,
    ),
    "join": (steps.concatenated([Read(FUSED), Read(B)]), *[np.concatenate([fused, b])] * 2),
    "add": (Add((Read(FUSED), Read(OTHER))), fused + other, fused),
    "zeros": (Zeros(Read(FUSED), (6, 4)), np.zeros((6, 4)), fused),
    "adapter": (MergeAdapter(Read(FUSED), A, B, 0.5), fused + 0.5 * (a @ b), fused),
}


def read(entry):
    return VALUES[entry.name]


@pytest.mark.parametrize("case", CASES)
def test_a_step_makes_the_value_and_the_slot(case):
    step, value, slot = CASES[case]
    np.testing.assert_array_equal(steps.run(step, read), value, strict=True)
    np.testing.assert_array_equal(steps.run(step, read, is_state=True), slot, strict=True)
    assert steps.shape_of(step) == value.shape
    assert steps.does_arithmetic(step) == (case in ("add", "adapter"))


def test_rows_that_the_file_does_not_fill_keep_the_models_values():
    step = Join(((MIDDLE, Read(B)),), (6, 4), rest=OTHER)
    np.testing.assert_array_equal(steps.run(step, read, read), np.r_[other[:2], b, other[4:]])


def test_a_fused_tensor_is_read_once_for_all_of_its_parts():
    parts = [Rearrange(Read(FUSED), Layout(rows=((x, x + 2),))) for x in (2, 0, 4)]
    names = []
    steps.run(steps.concatenated(parts), lambda entry: names.append(entry.name) or read(entry))
    assert names == ["fused"]


@pytest.mark.parametrize("axes", [(3, 0, 1, 2), (3, 0, 2, 1), (1, 2, 3, 0), (1, 0, 2, 3)])
def test_a_large_transpose_is_copied_in_strips(axes):
    source = RNG.normal(size=(3, 2, 37, 4100))[:, ::-1].transpose(axes)
    target = np.zeros(source.shape)
    copy_values(target, source)
    np.testing.assert_array_equal(target, source)
