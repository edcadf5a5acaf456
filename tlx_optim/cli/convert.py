"""`tlx-optim convert`."""

from pathlib import Path

from tlx_optim.checkpoint.metadata import tensor_key
from tlx_optim.cli.outcome import Outcome
from tlx_optim.interop.files.foreign import Foreign
from tlx_optim.interop.files.origin import NEEDS_SOURCE, UNKNOWN
from tlx_optim.interop.files.reading import open_weights
from tlx_optim.interop.files.writing import planned, target_of, write


def convert(path: Path, out: Path, to: str | None, source: str | None) -> Outcome:
    with open_weights(path, source) as reader:
        metadata = reader.metadata
        try:
            if out.exists() and out.samefile(path):
                raise ValueError("they are the same file")
            if metadata.container == "list":
                raise ValueError("its weights have positions, and no names")
            if metadata.framework == UNKNOWN:
                raise ValueError(NEEDS_SOURCE)
            target = target_of(out, to, metadata.framework)
            if isinstance(reader, Foreign) and target == metadata.framework:
                # Nothing is rearranged, so it does not matter what each tensor is.
                arrays, doubts = reader.stored.arrays, reader.stored.doubts
            else:
                arrays, more = planned(metadata, lambda x: reader.array(tensor_key(x.name)), target)
                doubts = [*reader.doubts, *reader.notes, *more]
            reader.verify()
        except ValueError as error:
            raise ValueError(f"cannot convert {str(path)!r} to {str(out)!r}: {error}") from None
        write(out, arrays, target)
    data = {"source": metadata.framework, "to": target, "keys": list(arrays), "warnings": doubts}
    summary = f"{out}: {len(arrays)} tensors, from {metadata.framework} for {target}"
    return Outcome(True, data, [summary, *(f"warning: {doubt}" for doubt in doubts)])
