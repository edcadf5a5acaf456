"""The kinds of layer that a weight could belong to, by its name, its rank and its bias."""

import re
from typing import NamedTuple

from tlx_optim.layers.anatomies import keras_kernels
from tlx_optim.layers.roles import Role
from tlx_optim.port.files.dense import orientation
from tlx_optim.port.files.stored import Array

#: Each role, and what the frameworks call it.
ATTRIBUTES = {
    "weight": "weight kernel depthwise_kernel weights filters embeddings embedding_table gamma "
    "scale alpha _weight w",
    "bias": "bias biases beta",
    "mean": "running_mean moving_mean _mean",
    "variance": "running_var moving_variance moving_var _variance",
    "batches": "num_batches_tracked",
}
_NORMS = ("layer_norm", "group_norm", "batch_norm")
_EMBEDDING = re.compile(r"wte|wpe|shared|embed_(tokens|positions|in)|.*emb(ed(ding)?s?)?", re.I)
_DENSE = re.compile(r".*(proj|head|fc|lin|dense|classifier|score|lora_[ab]).*|w?[qkvo]|w\d", re.I)


class Reading(NamedTuple):
    kind: str
    weight: Role = Role("weight")


def readings(
    framework: str, attribute: str, weight: Array, bias: Array | None, has_statistics: bool
) -> list[Reading]:
    """The likeliest comes first. There is none for a tensor of a layer that is not known."""
    found = _readings(framework, attribute, weight, bias, has_statistics)
    return [x for x in found if x.kind == weight.kind] or found


def by_name(name: str) -> str | None:
    """What a layer's own name suggests."""
    if _EMBEDDING.fullmatch(name):
        return "embedding"
    if _DENSE.fullmatch(name):
        return "dense"
    if re.search(r"norm|(^|_)ln", name, re.I):
        return "rms_norm"
    return "prelu" if re.search("relu|act", name, re.I) else None


def _readings(
    framework: str, attribute: str, weight: Array, bias: Array | None, has_statistics: bool
) -> list[Reading]:
    shape, is_keras = weight.shape, framework == "tensorflow"
    if not shape or "float" not in weight.dtype:
        return []
    if has_statistics:
        return [Reading("batch_norm"), Reading("group_norm")]
    if attribute in ("embeddings", "embedding_table"):
        return [Reading("embedding")] if len(shape) == 2 else []
    if attribute in ("alpha", "_weight", "w"):
        owner = {"alpha": "tensorflow", "_weight": "paddle", "w": "mindspore"}[attribute]
        is_prelu = framework == owner and not bias and all(size == 1 for size in shape[:-1])
        return [Reading("prelu", Role("weight", shape=(-1,)))] if is_prelu else []
    if bias and bias.shape == shape:
        return list(map(Reading, _NORMS))
    if len(shape) == 1 and not bias:
        # Elsewhere, a gamma on its own scales a branch, as in ConvNeXt.
        is_norm = attribute == "weight" or (attribute == "gamma" and weight.kind)
        return list(map(Reading, ("rms_norm", "prelu", *_NORMS))) if is_norm else []
    if attribute in ("gamma", "scale") or is_keras == (attribute == "weight"):
        return []
    if bias and len(bias.shape) != 1:
        return []
    if len(shape) == 2:
        if bias and bias.shape[0] not in shape:
            return []
        is_transposed = orientation(weight, bias)
        if is_transposed is None:
            is_transposed = is_keras or framework == "paddle"
        dense = Reading("dense", Role("weight", (1, 0) if is_transposed else None))
        return [dense] if bias else [dense, Reading("embedding")]
    if not 3 <= len(shape) <= 5:
        return []
    found = _keras_convolutions(attribute, weight) if is_keras else _convolutions(framework, shape)
    return [x for x, outputs in found if not bias or bias.shape[0] in outputs]


def _convolutions(framework: str, shape: tuple[int, ...]) -> list[tuple[Reading, range]]:
    """Each with the lengths that its bias can have."""
    roles = [Role("weight")]
    if framework == "mindspore" and len(shape) == 4 and shape[2] == 1:  # As Conv1d holds it.
        roles.append(Role("weight", shape=(*shape[:2], shape[3])))
    in_groups = range(shape[1], shape[0] * shape[1] + 1, max(shape[1], 1))
    kinds = {"conv": _only(shape[0]), "conv_transpose": in_groups}
    return [(Reading(kind, role), outputs) for kind, outputs in kinds.items() for role in roles]


def _keras_convolutions(attribute: str, weight: Array) -> list[tuple[Reading, range]]:
    shape = weight.shape
    full, depthwise = keras_kernels(shape[:-2])
    found = [
        (Reading("conv", full), _only(shape[-1])),
        (Reading("conv_transpose", full), _only(shape[-2])),
        (Reading("conv", depthwise), _only(shape[-2] * shape[-1])),
    ]
    if attribute == "depthwise_kernel":
        return found[2:]
    return found[:2] if weight.kind else found


def _only(size: int) -> range:
    return range(size, size + 1)
