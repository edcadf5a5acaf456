"""`tlx-optim convert`."""

from collections.abc import Sequence
from pathlib import Path

from tlx_optim.cli.result import CommandResult
from tlx_optim.io.average import with_averaged_weights
from tlx_optim.port.allow import check_allowed, checked_allow
from tlx_optim.port.files import foreign, writing
from tlx_optim.port.files.origin import NEEDS_SOURCE, UNKNOWN
from tlx_optim.port.files.reading import describe, failing_as, file_at, framework_name, open_file
from tlx_optim.port.files.stored import Stored


def convert(
    path: Path, out: Path, to: str | None, source: str | None, allow: Sequence[str]
) -> CommandResult:
    """Writes the weights of the file at `path` to `out`, for the loader of the framework `to`."""
    allow = checked_allow([word for words in allow for word in words.split(",")])
    source = framework_name("source", source)
    with open_file(path) as opened:
        with failing_as(f"cannot read {str(path)!r}"):
            file = describe(opened, source)
        framework = file.metadata.framework
        with failing_as(f"cannot convert {str(path)!r} to {str(out)!r}"):
            if out.exists() and out.samefile(file_at(path)):
                raise ValueError("they are the same file")
            if (
                out.exists()
                and isinstance(opened, Stored)
                and any(map(out.samefile, opened.shards))
            ):
                raise ValueError("that is one of its shards")
            if file.metadata.container == "list":
                raise ValueError("its weights have positions, and no names")
            if framework == UNKNOWN:
                raise ValueError(NEEDS_SOURCE)
            target = writing.target_of(out, to, framework)
            if isinstance(opened, Stored) and target == framework:
                # Nothing is rearranged, so every key stays, whatever its tensor is.
                file = foreign.as_bare_weights(opened, framework)
            file = writing.with_layers(with_averaged_weights(file), target)
            mapping = writing.mapping_for(file, target)
            check_allowed(mapping.risks, allow, in_command=True)
            file.verify()
        writing.write(out, mapping, file, target)
    remarks = [*map(str, mapping.risks), *file.warnings, *file.notes]
    keys = [entry.target.name for entry in mapping.entries]
    data = {"source": framework, "to": target, "keys": keys, "warnings": remarks}
    summary = f"{out}: {len(keys)} tensors, from {framework} for {target}"
    return CommandResult(True, data, [summary, *(f"note: {remark}" for remark in remarks)])
