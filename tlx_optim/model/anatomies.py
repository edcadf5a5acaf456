"""The anatomies that several frameworks share. docs/layers.md gives each kind's roles."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tlx_optim.model.description import dotted
from tlx_optim.model.roles import AFFINE, BIAS, WEIGHT, Anatomy, Role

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
QKV = ("query", "key", "value")


def simple(kind: str, roles: Mapping[str, Role] = AFFINE) -> Anatomy:
    """A layer in which each tensor has one role."""
    return Anatomy(kind, {path: [role] for path, role in roles.items()})


#: A dense layer whose weight is (in, out).
TRANSPOSED_DENSE = simple("dense", {"weight": Role("weight", axes=(1, 0)), "bias": BIAS})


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
