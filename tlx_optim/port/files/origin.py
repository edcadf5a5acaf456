"""Whose layouts a file has."""

import re
from collections.abc import Mapping

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.port.files.dense import orientation
from tlx_optim.port.files.keys import split
from tlx_optim.port.files.stored import Array, Refusal, Stored

UNKNOWN = "unknown"
#: These hold every tensor alike, and differ only in some names.
LIKE_TORCH = ("torch", "jittor", "mindspore")
FRAMEWORKS = (*LIKE_TORCH, "paddle", "tensorflow")
#: The attributes that only some frameworks have.
_TELLTALES = {
    "running_mean|num_batches_tracked|(in|[qkv])_proj_weight": LIKE_TORCH,
    "weight": (*LIKE_TORCH, "paddle"),
    "_mean|_variance": ("paddle",),
    "moving_variance": ("mindspore", "tensorflow"),
    "embedding_table": ("mindspore",),
    "kernel|(depthwise|recurrent)_kernel": ("tensorflow",),
}
NEEDS_SOURCE = (
    'it does not say which framework\'s layouts it has. Name that one, as in source="torch" '
    "(--source in a command)"
)


def framework_of(stored: Stored, source: str | None, contents: Contents | None) -> str:
    if stored.framework:
        check_source(source, stored.framework)
        return stored.framework
    if source is not None and source not in FRAMEWORKS:
        raise ValueError(f"source= must be one of {', '.join(FRAMEWORKS)}, got {source!r}")
    if source is None and _is_of_flax(stored.arrays):
        if contents is None or contents.container != "model":
            return UNKNOWN
        raise Refusal(
            "it has Flax's names, which do not tell its layouts. Load it into its Flax model, and "
            "write that with tlx_optim.save"
        )
    possible = list(FRAMEWORKS)
    for sign, frameworks in _signs(stored.arrays).items():
        if source is not None and source not in frameworks:
            raise ValueError(f"source={source!r}, but {sign!r:.200} is as {frameworks[0]} has it")
        possible = [name for name in possible if name in frameworks]
    if source is not None:
        return source
    own = contents.framework if contents else None
    if contents and own in possible and _can_only_be_its_own(stored.arrays, contents):
        return contents.framework
    if len(possible) == 1 or (possible and set(possible) <= set(LIKE_TORCH)):
        return possible[0]
    return UNKNOWN


def check_source(source: str | None, stated: str) -> None:
    if source not in (None, stated):
        raise ValueError(f"source={source!r}, but the file says that it is of {stated}")


def is_state_dict(arrays: Mapping[str, Array], framework: str) -> bool:
    """Whether a dict has keys that the layers of `framework` give, and none of another's."""
    signs = _signs(arrays).values()
    return bool(signs) and all(framework in frameworks for frameworks in signs)


def _is_of_flax(arrays: Mapping[str, Array]) -> bool:
    """Its kernels would pass for Keras's, though a transposed convolution's is another."""
    attributes = {split(key)[1] for key in arrays}
    is_of_keras = bool(attributes & {"gamma", "embeddings"})
    return "kernel" in attributes and not is_of_keras and bool(attributes & {"scale", "embedding"})


def _signs(arrays: Mapping[str, Array]) -> dict[str, tuple[str, ...]]:
    signs: dict[str, tuple[str, ...]] = {}
    for key, array in arrays.items():
        layer, attribute = split(key)
        for names, frameworks in _TELLTALES.items():
            if re.fullmatch(names, attribute):
                signs[key] = frameworks
        if attribute == "weight":
            is_transposed = orientation(array, arrays.get(key.removesuffix("weight") + "bias"))
            if is_transposed is False or (is_transposed and layer.endswith(("c_attn", "c_fc"))):
                signs[key] = LIKE_TORCH
    return signs


def _can_only_be_its_own(arrays: Mapping[str, Array], contents: Contents) -> bool:
    """Its tensors are the model's, and no square matrix leaves open which way round they are."""
    shapes = {key: x.native_shape for x in contents.entries for key in (x.name, *x.keys)}
    shared = [x for x in contents.entries if arrays.keys() & {x.name, *x.keys}]
    if not shared or any(shapes.get(key, x.shape) != x.shape for key, x in arrays.items()):
        return False
    dense = [x.shape for x in shared if x.is_dense_weight]
    return not dense or any(rows != columns for rows, columns in dense)
