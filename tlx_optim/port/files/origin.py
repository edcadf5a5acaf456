"""Works out from a file's keys and shapes which framework's layouts it has."""

import re
from collections.abc import Mapping, Sequence

from tlx_optim.layers.tables import OF_FILES
from tlx_optim.port.files.dense import orientation
from tlx_optim.port.files.keys import split
from tlx_optim.port.files.stored import Array, Stored

UNKNOWN = "unknown"
#: These hold every tensor alike, and differ only in some names.
LIKE_TORCH = ("torch", "jittor", "mindspore")
FRAMEWORKS = tuple(name for name, files in OF_FILES.items() if files.is_recognized)
#: The attributes that only some frameworks have.
_TELLTALES = {
    "running_mean": (*LIKE_TORCH, "mlx"),
    "num_batches_tracked|(in|[qkv])_proj_weight": LIKE_TORCH,
    "weight": (*LIKE_TORCH, "paddle", "jax", "mlx"),
    "_mean|_variance": ("paddle",),
    "moving_variance": ("mindspore", "tensorflow"),
    "embedding_table": ("mindspore",),
    "kernel": ("tensorflow", "jax"),
    "(depthwise|recurrent)_kernel": ("tensorflow",),
}
NEEDS_SOURCE = (
    'it does not say which framework\'s layouts it has. Name that one, as in source="torch" '
    "(--source in a command)"
)


def possible_frameworks(stored: Stored, source: str | None) -> list[str]:
    """Returns those that the file may be of. A `source` that it contradicts is a ValueError."""
    if stated := stated_framework(stored, source):
        return [stated]
    if source is None and stored.framework and may_be_of(stored.arrays, stored.framework):
        # Its writer may have been given torch's arrays, which differ only in their kernels.
        has_kernels = any(len(array.shape) > 2 for array in stored.arrays.values())
        return [stored.framework, "torch"] if has_kernels else [stored.framework]
    signs = _signs(stored.arrays)
    if source is None:
        possible = [name for name in FRAMEWORKS if all(name in each for each in signs.values())]
        return [] if is_of_flax(stored.arrays) else possible
    if source not in OF_FILES:
        raise ValueError(f"source= must be one of {', '.join(OF_FILES)}, got {source!r}")
    for key, frameworks in signs.items():
        if source not in frameworks:
            raise ValueError(f"source={source!r}, but {key!r:.200} is as {frameworks[0]} has it")
    return [source]


def stated_framework(stored: Stored, source: str | None) -> str | None:
    """Returns the framework that the file itself states. Its writer alone does not count."""
    if stored.framework is None or stored.is_only_writer:
        return None
    check_source(source, stored.framework)
    return stored.framework


def may_be_of(arrays: Mapping[str, Array], framework: str) -> bool:
    """Returns whether no key or shape shows that a file is another framework's."""
    return all(framework in frameworks for frameworks in _signs(arrays).values())


def framework_among(possible: Sequence[str]) -> str:
    """Returns the first of some frameworks if they all have the same layouts, or else UNKNOWN."""
    are_alike = len(possible) == 1 or set(possible) <= set(LIKE_TORCH)
    return possible[0] if possible and are_alike else UNKNOWN


def check_source(source: str | None, stated: str) -> None:
    if source not in (None, stated):
        raise ValueError(f"source={source!r}, but the file says that it is of {stated}")


def is_state_dict(arrays: Mapping[str, Array], framework: str) -> bool:
    """Returns whether a dict has keys that `framework`'s layers give, and none of another's."""
    signs = _signs(arrays).values()
    return framework in FRAMEWORKS and bool(signs) and all(framework in each for each in signs)


def is_of_flax(arrays: Mapping[str, Array]) -> bool:
    """Flax's kernels would pass for Keras's, but a transposed convolution's differs."""
    attributes = {split(key)[1] for key in arrays}
    is_of_keras = bool(attributes & {"gamma", "embeddings"})
    return "kernel" in attributes and not is_of_keras and bool(attributes & {"scale", "embedding"})


def _signs(arrays: Mapping[str, Array]) -> dict[str, tuple[str, ...]]:
    """Returns each key that only some frameworks could have written, with those frameworks."""
    signs: dict[str, tuple[str, ...]] = {}
    for key, array in arrays.items():
        layer, attribute = split(key)
        for names, frameworks in _TELLTALES.items():
            if re.fullmatch(names, attribute):
                signs[key] = frameworks
        if attribute == "weight":
            is_transposed = orientation(array, arrays.get(key.removesuffix("weight") + "bias"))
            if is_transposed is False or (is_transposed and layer.endswith(("c_attn", "c_fc"))):
                signs[key] = (*LIKE_TORCH, "mlx")
    return signs
