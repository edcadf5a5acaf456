"""What a layer's tensors are to it, in words that no framework owns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tlx_optim.layers.layout import Layout

#: The kinds of layer whose tensors a checkpoint stores in the common layout.
Kind = Literal[
    "dense", "conv", "conv_transpose", "embedding", "batch_norm", "layer_norm", "group_norm"
]
RECURRENT = ("lstm", "gru", "rnn")
#: An LSTM's, in the order in which a fused tensor holds them.
GATES = ("input", "forget", "cell", "output")
STATISTICS = ("mean", "variance", "batches")


@dataclass(frozen=True)
class Role:
    """What a tensor is to its layer, and how it takes the common layout.

    That is `tensor.transpose(axes).reshape(shape)`; None leaves a step out. docs/checkpoints.md
    lists the roles and the layout of each kind.
    """

    name: str
    axes: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None
    #: For a layer that does the work of several, such as attention: which of them this is.
    part: str = ""
    #: Of so many equal blocks along the first axis, the role is these, in this order.
    blocks: tuple[int, ...] = (0,)
    of: int = 1
    #: For a kernel that runs backwards along each of its spatial axes.
    flipped: bool = False

    @property
    def layout(self) -> Layout:
        layout = Layout(self.axes, self.shape, flipped=self.flipped)
        return layout.of_blocks(self.blocks, self.of) if self.of > 1 else layout


def of_gate(gate: str, role: str) -> str:
    """The role of a tensor that is only one gate's."""
    return f"{gate}_gate_{role}"


WEIGHT, BIAS, MEAN, VARIANCE, BATCHES = map(Role, ("weight", "bias", *STATISTICS))
#: Attributes that several frameworks name alike.
AFFINE = {"weight": WEIGHT, "bias": BIAS}
RUNNING = {"running_mean": MEAN, "running_var": VARIANCE, "num_batches_tracked": BATCHES}


@dataclass(frozen=True)
class KnownLayer:
    """A layer whose type fixes the meaning of its tensors, which `roles` lists by attribute."""

    kind: Kind
    roles: Mapping[str, Role] = field(default_factory=AFFINE.copy)
    channels_last: bool = False


@dataclass(frozen=True)
class Anatomy:
    """The parts of a layer whose tensors a checkpoint stores as the model holds them.

    `roles` goes by the dotted path within the layer, so it may reach into sublayers. A tensor that
    holds several parts, as a fused query, key and value do, has a role for each.
    """

    kind: str
    roles: Mapping[str, Sequence[Role]]
