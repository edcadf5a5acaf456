"""`export(like=)`: finds how an original would be loaded into a model, and undoes that."""

from collections.abc import Collection, Mapping, Sequence

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.io.loading import match, risks_of
from tlx_optim.port.allow import check_allowed
from tlx_optim.port.files.stored import Stored
from tlx_optim.port.names import skipped
from tlx_optim.port.replay import origins
from tlx_optim.port.replay.backward import MemberReader, Reversal
from tlx_optim.port.replay.forward import Replay, duplicates
from tlx_optim.port.replay.weight_mapping import WeightMapping


def reversal(
    original: Stored,
    contents: Contents,
    read: MemberReader,
    mapping: WeightMapping | None,
    sizes: Mapping[str, int],
    skip: Sequence[str],
    allow: Collection[str],
    in_command: bool = False,
) -> Reversal:
    """Returns what makes the tensors of `original` from the model's, which `read` reads."""
    file = origins.under_its_keys(original, None)
    if mapping is not None:
        left_alone = skipped(skip, file.metadata.entries, contents.entries)
        replay = Replay(mapping, sizes, file, contents.metadata(), left_alone, in_command)
        filled, risks = replay.moves, replay.risks
        tied = replay.check_used()
    else:
        described, found = origins.described_for(contents, original, None)
        matching, _ = match(described, contents, {}, skip, None, None, with_state=False)
        matching.check(described)
        filled, risks = found.moves(matching), risks_of(described, contents, matching)
        used = {name for each in filled.values() for move in each for name in move.source.names}
        seen = used | found.renamed.keys_of(entry.name for entry in described.metadata.entries)
        unseen = [entry for entry in file.metadata.entries if entry.name not in seen]
        tied = duplicates(file, unseen, [x for x in file.metadata.entries if x.name in used])
    check_allowed(risks, allow, in_command=in_command)
    original.check()
    return Reversal(filled, tied, file, contents.entries, read)
