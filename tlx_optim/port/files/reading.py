"""Open any file of weights, ours or another tool's."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tlx_optim.checkpoint import file
from tlx_optim.checkpoint.contents import Contents
from tlx_optim.common.text import printable
from tlx_optim.interface.registry import canonical_name
from tlx_optim.port.files.foreign import Foreign, faults
from tlx_optim.port.files.origin import check_source, is_state_dict
from tlx_optim.port.files.state_dicts import StateDict, arrays_of
from tlx_optim.port.formats import detection


@contextmanager
def open_weights(
    path: str | os.PathLike[str], source: str | None = None, contents: Contents | None = None
) -> Iterator[file.Source]:
    """The `contents` of the model settle what a file's names and shapes leave open."""
    path, source = Path(path), framework_name("source", source)
    if not path.exists() and len(path.parts) == 2 and not path.parent.exists():
        hint = "No such file. For a model on the hub, pass the path that hf_hub_download gives"
        raise FileNotFoundError(errno.ENOENT, hint, str(path))
    if path.is_dir():
        found = [
            x.name for pattern in ("*.index.json", "*.safetensors") for x in path.glob(pattern)
        ]
        raise ValueError(
            f"cannot read {str(path)!r}: it is not a regular file, but a folder. Name the file of "
            "weights in it, or the index of its shards"
            + "".join(f", such as {name!r}" for name in found[:1])
        )
    with ExitStack() as stack:
        try:
            ours = stack.enter_context(file.read(path))
        except file.ForeignFileError:
            ours = None
        try:
            if ours is None:
                with faults():
                    stored = detection.read(path, stack)
                opened: file.Source = Foreign(stored, source, contents)
            else:
                opened = _as_of(source, ours, contents)
        except ValueError as error:
            raise ValueError(f"cannot read {str(path)!r}: {printable(str(error))}") from None
        yield opened


def framework_name(argument: str, name: str | None) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{argument} must be the name of a framework, got {name!r}")
    if name is None or name.strip().lower() in ("keras", "tensorlayerx"):
        return name and "tensorflow"
    try:
        return canonical_name(name)
    except ValueError as error:
        raise ValueError(f"{argument}= names no framework: {error}") from None


def _as_of(source: str | None, ours: file.Source, contents: Contents | None) -> file.Source:
    metadata = ours.metadata
    is_dict = metadata.container == "dict"
    if not (is_dict and metadata.framework == "numpy"):
        check_source(source, metadata.framework)
    crosses = contents is not None and contents.framework != metadata.framework
    if (
        source is None
        and is_dict
        and crosses
        and is_state_dict(arrays_of(ours), metadata.framework)
    ):
        source = metadata.framework
    if source is None or not is_dict or (contents and contents.container != "model"):
        return ours
    return StateDict(ours, source, contents)
