"""Opens any file of weights, ours or another tool's."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from tlx_optim.checkpoint.file import Checkpoint, open_if_ours
from tlx_optim.common.text import listed, printable
from tlx_optim.interface.registry import canonical_name
from tlx_optim.port.files import foreign
from tlx_optim.port.files.origin import check_source
from tlx_optim.port.files.stored import Refusal, Stored, WeightFile, check_dtype
from tlx_optim.port.formats import detection, folder
from tlx_optim.port.probe.comparison import PortError

#: The framework under whose name each of these libraries' files go.
_RUNS_ON = {"keras": "tensorflow", "tensorlayerx": "tensorflow", "flax": "jax"}


@contextmanager
def open_file(path: Path) -> Iterator[Checkpoint | Stored]:
    """Opens a checkpoint, or else another tool's file, whose arrays are not yet described.

    `path` may also be the folder that holds it.
    """
    if not path.exists() and len(path.parts) == 2 and not path.parent.exists():
        hint = "No such file. For a model on the hub, pass the path that snapshot_download gives"
        raise FileNotFoundError(errno.ENOENT, hint, str(path))
    with failing_as(f"cannot read {str(path)!r}"):
        file = file_at(path)
    with ExitStack() as stack:
        checkpoint = None if file.is_dir() else stack.enter_context(open_if_ours(file))
        if checkpoint:
            yield checkpoint
            return
        stored = replace(_open_foreign(file, stack), path=file)
        if path.is_dir():
            implied = "torch" if folder.is_of_transformers(file) else None
            stored = replace(stored, folder=path, framework=stored.framework or implied)
            if file != path and not folder.holds_weights(file.name):
                stored = replace(stored, warnings=[*stored.warnings, *_choice_of_step(file)])
        yield stored


def file_at(path: Path) -> Path:
    """Returns `path`, or for a folder the file, index or Orbax save that has its weights."""
    return folder.weights_in(path) if path.is_dir() else path


def _choice_of_step(step: Path) -> list[str]:
    names = [x.name for x in folder.steps_in(step.parent)]
    chosen = f"of the steps {listed(names)}, the latest finished one was read: {step.name!r}"
    return [chosen] if len(names) > 1 else []


def _open_foreign(path: Path, stack: ExitStack) -> Stored:
    with failing_as(f"cannot read {str(path)!r}"):
        with _as_damage():
            stored = detection.read(path, stack)
        if not stored.arrays:
            raise ValueError("it holds no weights")
        for array in stored.arrays.values():
            check_dtype(array.dtype)
    arrays = {key: x.guarded(_as_damage()(lambda read: read())) for key, x in stored.arrays.items()}
    return replace(stored, arrays=arrays, check=_as_damage()(stored.check))


def describe(opened: Checkpoint | Stored, source: str | None) -> WeightFile:
    """Describes a file with no model at hand. `source` is the framework that the user names."""
    if isinstance(opened, Stored):
        return foreign.describe(opened, source)
    file = of_checkpoint(opened, source)
    if source is not None and file.metadata.container == "dict":
        return foreign.by_its_keys(file, partial(foreign.describe, source=source))
    return file


def of_checkpoint(checkpoint: Checkpoint, source: str | None = None) -> WeightFile:
    """Returns a checkpoint as it describes itself. `source` must not contradict that."""
    metadata = checkpoint.metadata
    if (metadata.container, metadata.framework) != ("dict", "numpy"):
        check_source(source, metadata.framework)
    arrays = {key: partial(checkpoint.array, key) for key in checkpoint.keys}
    bits = {key: partial(checkpoint.encoded, key) for key in filter(checkpoint.is_bfloat16, arrays)}
    return WeightFile(metadata, arrays, checkpoint.verify, bits=bits, filler=checkpoint.filler)


def framework_name(argument: str, name: str | None) -> str | None:
    """Returns the framework that the user's `source=` or `to=` names."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{argument} must be the name of a framework, got {name!r}")
    if name is None or name.strip().lower() in _RUNS_ON:
        return name and _RUNS_ON[name.strip().lower()]
    try:
        return canonical_name(name)
    except ValueError as error:
        raise ValueError(f"{argument}= names no framework: {error}") from None


@contextmanager
def failing_as(start: str) -> Iterator[None]:
    """Begins the message of any ValueError with `start`, such as "cannot load 'model.pt'"."""
    try:
        yield
    except ValueError as error:
        message = f"{start}: {printable(str(error))}"
        if isinstance(error, PortError):
            raise PortError(message, error.comparison) from None
        # The traceback stays, since it may lead into the user's probe.
        raise ValueError(message).with_traceback(error.__traceback__) from None


@contextmanager
def _as_damage() -> Iterator[None]:
    """Turns the errors of a parser, which may be of any class, into a ValueError."""
    try:
        yield
    except (MemoryError, PermissionError, Refusal):
        raise
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {error}")
        raise ValueError(f"it is truncated or damaged ({cause:.200})") from error
