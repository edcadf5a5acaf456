"""The kinds of layer and the roles of their tensors, in words that no framework owns.

docs/layers.md gives the common layout of each role.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from tlx_optim.layers.layout import SAME, Layout, Sizes

#: The kinds of layer whose tensors a checkpoint can store in the common layout.
Kind = Literal[
    "dense", "conv", "conv_transpose", "embedding", "batch_norm", "layer_norm", "group_norm"
]
CONVOLUTIONS = ("conv", "conv_transpose")
RECURRENT = ("lstm", "gru", "rnn")
NORMS = ("rms_norm", "layer_norm", "group_norm", "batch_norm")
#: Besides dense layers, the kinds whose tensors run along the last axis of their input.
ELEMENTWISE = ("batch_norm", "layer_norm", "rms_norm", "prelu")
#: The kinds that only scale and shift, and so have no matrix.
SCALING = (*ELEMENTWISE, "group_norm")

#: The gates of each kind of layer, in the order in which a fused tensor holds them.
GATES_OF = {"lstm": ("input", "forget", "cell", "output"), "gru": ("reset", "update", "new")}
GATES = GATES_OF["lstm"]
#: A batch norm's counts, which only some frameworks keep. Equinox debiases its statistics by its
#: count, so that is another thing than torch's.
COUNTS = ("batches", "debiasing_count")
STATISTICS = ("mean", "variance", *COUNTS)
#: The parts of attention that project its inputs.
QKV = ("query", "key", "value")


@dataclass(frozen=True)
class Role:
    """What a tensor is to its layer, and how it takes the common layout.

    Attributes:
        name: Such as "weight" or "bias".
        pattern: The tensor's axes and the common ones, in einops' notation: "in out -> out in".
            Empty where the two agree.
        layout: The steps that a pattern cannot say, such as the rows of a fused tensor. `fitted`
            adds the pattern's.
        part: For a layer that does the work of several, such as attention: which of them this is.
    """

    name: str
    pattern: str = ""
    layout: Layout = SAME
    part: str = ""

    def fitted(self, shape: Sizes) -> Role | None:
        """Returns the role with the whole layout for a tensor, or None if it has other axes."""
        if not self.pattern:
            return self
        layout = layout_of(self.pattern, shape, self.layout)
        return None if layout is None else Role(self.name, "", layout, self.part)

    def inverse(self, common_shape: Sizes) -> Layout | None:
        """Returns the layout that undoes the pattern, or None if the shape does not tell it."""
        held, _, common = self.pattern.partition("->")
        return layout_of(f"{common}->{held}", common_shape) if self.pattern else SAME


WEIGHT, BIAS, MEAN, VARIANCE, BATCHES, DEBIASING_COUNT = map(Role, ("weight", "bias", *STATISTICS))
#: The weight of a dense layer that holds its inputs first.
INPUTS_FIRST = Role("weight", "in out -> out in")
FLATTEN = "... -> (...)"
#: Under `weight_norm`, a layer computes with `magnitude * weight / norm(weight)`.
MAGNITUDE = Role("magnitude", FLATTEN)
#: Under `spectral_norm`, it computes with `weight / (left @ weight @ right)`.
LEFT_VECTOR, RIGHT_VECTOR = Role("left_vector"), Role("right_vector")
#: For each of the two norms: its tensors as torch's older form and Paddle name them, weight first.
NORMED: dict[str, tuple[str, dict[str, Role]]] = {
    "weight_norm": ("weight_v", {"weight_g": MAGNITUDE}),
    "spectral_norm": ("weight_orig", {"weight_u": LEFT_VECTOR, "weight_v": RIGHT_VECTOR}),
}
#: What torch's newer forms call those tensors.
PARAMETRIZED = {
    "weight_norm": {
        "parametrizations.weight.original0": "weight_g",
        "parametrizations.weight.original1": "weight_v",
    },
    "spectral_norm": {
        "parametrizations.weight.original": "weight_orig",
        "parametrizations.weight.0._u": "weight_u",
        "parametrizations.weight.0._v": "weight_v",
    },
}


def of_gate(gate: str, role: str) -> str:
    """Returns the name of a role for a tensor that holds only one gate's share of it."""
    return f"{gate}_gate_{role}"


def recurrent_part(depth: int, is_reverse: bool = False) -> str:
    """Returns the name of one level and direction of a recurrent layer, such as "l1.reverse"."""
    return dotted(f"l{depth}" if depth else "", "reverse" if is_reverse else "")


def einsum_terms(equation: str) -> list[str]:
    """Returns the letters of an einsum's input, kernel and result, without any "..."."""
    return re.split(",|->", re.sub(r"[. ]", "", equation))


def dotted(*parts: str) -> str:
    """Joins the parts of a name with dots, leaving out the empty ones."""
    return ".".join(filter(None, parts))


@lru_cache(maxsize=4096)
def layout_of(pattern: str, shape: Sizes, others: Layout = SAME) -> Layout | None:
    """Returns `others` with the transpose and the reshape that `pattern` gives `shape`.

    The result is None if the shape does not fit the pattern's left side. That side names each
    axis, with `...` for any number of them and `1` for one of that size. The right side may also
    merge axes in parentheses.
    """
    left, right = pattern.split("->")
    named = [group for group in _groups(left) if group != ["..."]]
    unnamed = " ".join(f"_{index}" for index in range(len(shape) - len(named)))
    given, made = (_groups(side.replace("...", unnamed)) for side in (left, right))
    if list(map(len, given)) != [1] * len(shape):
        return None
    places = {name: axis for axis, (name,) in enumerate(given)}
    axes = [places[name] for group in made for name in group if name != "1"]
    for axis, (name,) in enumerate(given):
        if name == "1":
            if shape[axis] != 1:
                return None
            axes.insert(axis, axis)
    sizes = {name: shape[axis] for name, axis in places.items()} | {"1": 1}
    return replace(others, axes=axes, shape=[math.prod(map(sizes.__getitem__, x)) for x in made])


def _groups(side: str) -> list[list[str]]:
    """Turns "(a b) c" into [["a", "b"], ["c"]]."""
    return [group.strip("()").split() for group in re.findall(r"\(.*?\)|\S+", side)]
