"""`Layout`, and the patterns from which the tables' roles get theirs."""

import numpy as np
import pytest

from tlx_optim import Layout
from tlx_optim.layers.layout import join, taken_shape
from tlx_optim.layers.roles import Role, layout_of

TENSOR = np.arange(2 * 3 * 4).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(), TENSOR),
        (Layout([2, 0, 1], [-1, 3]), TENSOR.transpose(2, 0, 1).reshape(8, 3)),
        (Layout((1, 0, 2), flipped=True), TENSOR.transpose(1, 0, 2)[:, :, ::-1]),
        (
            Layout(shape=(2, -1), channels=4, channels_last=True),
            TENSOR.transpose(0, 2, 1).reshape(2, 12),
        ),
        (Layout(shape=(2, -1), channels=4), TENSOR.reshape(2, 12)),
    ],
)
def test_a_layout_is_applied_and_undone(layout, expected):
    for each in layout, layout.resolve(TENSOR.shape):
        np.testing.assert_array_equal(each.apply(TENSOR), expected, strict=True)
        np.testing.assert_array_equal(each.undo(expected, TENSOR.shape), TENSOR, strict=True)
        assert taken_shape(each, TENSOR.shape) == expected.shape


def test_equal_layouts_are_one_key():
    assert len({Layout([1, 0]), Layout((np.int64(1), 0)), Layout((1, 0), None)}) == 1
    assert Layout().resolve((2, 3)) == Layout((0, 1), (-1, 3)).resolve((2, 3)) != Layout()


def test_a_layout_shows_as_it_is_written():
    flatten = Layout.after_flatten(3, channels_last=False)
    for layout in Layout(), Layout(axes=(1, 0), shape=(-1,)), flatten:
        assert eval(repr(layout)) == layout
    assert repr(flatten) == "Layout.after_flatten(3, channels_last=False)"


def test_the_parts_of_a_fused_tensor_are_taken_and_joined():
    whole = Layout((2, 0, 1), (4, -1))
    first, second = whole.of_blocks((3, 0), of=4), whole.of_blocks((1, 2), of=4)
    np.testing.assert_array_equal(first.apply(TENSOR), whole.apply(TENSOR)[[3, 0]])
    assert taken_shape(first, TENSOR.shape) == (2, 6)
    parts = [(layout, layout.apply(TENSOR)) for layout in (first, second)]
    np.testing.assert_array_equal(join(parts, TENSOR.shape), TENSOR)
    expected = np.where([True, False, False, True], TENSOR, -1)
    np.testing.assert_array_equal(join(parts[:1], TENSOR.shape, TENSOR * 0 - 1), expected)


@pytest.mark.parametrize(
    ("pattern", "shape", "expected"),
    [
        ("in out -> out in", (2, 3), Layout((1, 0), (3, 2))),
        ("... in out -> out in ...", (5, 6, 2, 3), Layout((3, 2, 0, 1), (3, 2, 5, 6))),
        ("... in n -> (in n) 1 ...", (5, 2, 3), Layout((1, 2, 0), (6, 1, 5))),
        ("a b 1 w -> a b w", (2, 3, 1, 5), Layout((0, 1, 2, 3), (2, 3, 5))),
        ("... -> (...)", (), Layout((), (1,))),
        ("(...) -> ...", (6,), Layout((0,), (6,))),
        ("in out -> out in", (2, 3, 4), None),
        ("... in out -> out in ...", (2,), None),
        ("a b 1 w -> a b w", (2, 3, 4, 5), None),
        ("(...) -> ...", (2, 3), None),
    ],
)
def test_a_pattern_gives_a_layout_if_the_shape_fits(pattern, shape, expected):
    assert layout_of(pattern, shape) == expected


def test_a_role_is_undone_where_the_common_shape_tells_how():
    role = Role("weight", "w 1 a b -> b a w")
    held = role.inverse(TENSOR.shape).apply(TENSOR)
    assert held.shape == (4, 1, 3, 2)
    np.testing.assert_array_equal(role.fitted(held.shape).layout.apply(held), TENSOR)
    assert Role("weight", "in heads size -> (heads size) in").inverse((6, 4)) is None
