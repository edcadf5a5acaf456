"""The anatomies that several frameworks share, or a framework and the readers of its files.

docs/layers.md gives each kind's roles.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tlx_optim.layers.description import dotted
from tlx_optim.layers.roles import AFFINE, BIAS, WEIGHT, Anatomy, Role

INPUT_WEIGHT, HIDDEN_WEIGHT, INPUT_BIAS, HIDDEN_BIAS, PROJECTION = map(
    Role, ("input_weight", "hidden_weight", "input_bias", "hidden_bias", "projection")
)
#: A recurrent cell's attributes in PyTorch, Paddle, MindSpore and Jittor.
CELL = {
    "weight_ih": INPUT_WEIGHT,
    "weight_hh": HIDDEN_WEIGHT,
    "bias_ih": INPUT_BIAS,
    "bias_hh": HIDDEN_BIAS,
}
PADDLE_CELL = CELL | {"weight_ho": replace(PROJECTION, axes=(1, 0))}
#: The sublayers of Paddle's attention.
PADDLE_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
#: Where torch.compile, activation checkpointing and FSDP keep the module that they wrap.
TORCH_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
QKV = ("query", "key", "value")


def without_wrappers(name: str) -> str:
    """A weight's name, less the parts that DDP, Paddle's DataParallel and other wrappers add."""
    added = ("module", "_layers", *TORCH_WRAPPED)
    return ".".join(part for part in name.split(".") if part not in added)


def simple(kind: str, roles: Mapping[str, Role] = AFFINE) -> Anatomy:
    """A layer in which each tensor has one role."""
    return Anatomy(kind, {path: [role] for path, role in roles.items()})


#: A dense layer whose weight is (in, out).
TRANSPOSED_DENSE = simple("dense", {"weight": Role("weight", axes=(1, 0)), "bias": BIAS})


#: What torch's newer `weight_norm` calls the two tensors of the older one, and of Paddle's.
PARAMETRIZED = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
MAGNITUDE = Role("magnitude", shape=(-1,))


def weight_normed(kind: str, weight: Role = WEIGHT) -> Anatomy:
    """A layer that computes with `magnitude * weight / norm(weight)`."""
    roles = {"weight_g": MAGNITUDE, "weight_v": weight}
    return simple(kind, roles | {path: roles[name] for path, name in PARAMETRIZED.items()})


def general_dense(axes: tuple[int, ...], outputs: int) -> Anatomy:
    """One whose kernel has several axes on a side. `axes` lists those of the outputs first."""
    weight = Role("weight", axes, (outputs, -1))
    return simple("dense", {"kernel": weight, "bias": Role("bias", shape=(-1,))})


def einsum(equation: str, shape: Sequence[int], bias_axes: str | None = None) -> Anatomy | None:
    """It is dense if the kernel maps some axes to new ones, alike at every place on the rest."""
    given, kernel, result = (
        equation.replace("...", "").replace(" ", "").replace("->", ",").split(",")
    )
    summed = [axis for axis in given if axis not in result]
    made = [axis for axis in result if axis not in given]
    is_dense = sorted(kernel) == sorted(summed + made) and set(bias_axes or made) == set(made)
    if not is_dense or len(kernel) != len(shape):
        return None
    axes = tuple(map(kernel.index, made + summed))
    return general_dense(axes, math.prod(shape[axis] for axis in axes[: len(made)]))


def joined(members: Sequence[tuple[str, str, Anatomy]]) -> Anatomy:
    """One layer made of sublayers of one kind, each given as (path, part, anatomy)."""
    roles = {
        dotted(path, inner): [replace(role, part=part) for role in each]
        for path, part, anatomy in members
        for inner, each in anatomy.roles.items()
    }
    return Anatomy(members[0][2].kind, roles)


def recurrent_part(depth: int, is_reverse: bool) -> str:
    return dotted(f"l{depth}" if depth else "", "reverse" if is_reverse else "")


def stacked(kind: str, depth: int, bidirectional: bool) -> Anatomy:
    """PyTorch's and Jittor's recurrent layers, with tensors such as `weight_ih_l1_reverse`."""
    roles = {
        f"{name}_l{level}{'_reverse' * back}": replace(role, part=recurrent_part(level, back))
        for level in range(depth)
        for back in (False, True)[: 1 + bool(bidirectional)]
        for name, role in (CELL | {"weight_hr": PROJECTION}).items()
    }
    return simple(kind, roles)


def listed(kind: str, depth: int, bidirectional: bool, lists: Iterable[str] = CELL) -> Anatomy:
    """MindSpore's and TensorLayerX's recurrent layers, with a list for each role of `CELL`."""
    sides = 1 + bool(bidirectional)
    roles = {
        f"{name}.{index}": replace(role, part=recurrent_part(index // sides, bool(index % sides)))
        for name, role in zip(lists, CELL.values())
        for index in range(depth * sides)
    }
    return simple(kind, roles)


def keras_cell(kind: str, reset_after: bool = True) -> Anatomy:
    # A GRU's gates are (update, reset, new) here, and (reset, update, new) everywhere else.
    blocks = (1, 0, 2) if kind == "gru" else (0,)
    kernels = {"kernel": INPUT_WEIGHT, "recurrent_kernel": HIDDEN_WEIGHT}
    roles = {
        name: [replace(role, axes=(1, 0), blocks=blocks, of=len(blocks))]
        for name, role in kernels.items()
    }
    if kind == "gru" and reset_after:  # Then the bias has two rows.
        roles["bias"] = [
            replace(INPUT_BIAS, shape=(-1,), blocks=blocks, of=6),
            replace(HIDDEN_BIAS, shape=(-1,), blocks=(4, 3, 5), of=6),
        ]
    else:
        roles["bias"] = [replace(BIAS, blocks=blocks, of=len(blocks))]
    return Anatomy(kind, roles)


def keras_kernels(size: Sequence[int]) -> tuple[Role, Role]:
    """The weight of a Keras convolution with that size of kernel, and of a depthwise one."""
    rank = len(size)
    # (*kernel, in / groups, out), or (*kernel, out, in) for a transposed convolution.
    full = Role("weight", (rank + 1, rank, *range(rank)))
    # (*kernel, in, multiplier), where output channel i * multiplier + j reads input channel i.
    return full, Role("weight", (rank, rank + 1, *range(rank)), (-1, 1, *size))


def _attention() -> Anatomy:
    roles: dict[str, Sequence[Role]] = {}
    for role in WEIGHT, BIAS:
        parts = [replace(role, part=part) for part in QKV]
        roles[f"in_proj_{role.name}"] = [replace(x, blocks=(i,), of=3) for i, x in enumerate(parts)]
        roles |= {f"{x.part[0]}_proj_{role.name}": [x] for x in parts}
        roles[f"out_proj.{role.name}"] = [replace(role, part="out_proj")]
    # `add_bias_kv` appends one learned position to the keys and to the values.
    roles |= {f"bias_{part[0]}": [Role("appended", shape=(-1,), part=part)] for part in QKV[1:]}
    return Anatomy("dense", roles)


#: PyTorch's attention and its likenesses, with the projections fused or apart.
ATTENTION = _attention()
