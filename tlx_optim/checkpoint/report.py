"""What `load` did."""

from dataclasses import dataclass
from typing import NamedTuple

from tlx_optim.checkpoint.text import printable, table


class LoadedTensor(NamedTuple):
    saved_name: str
    name: str
    matched_by: str  # "name", "order" or "names="
    layout: str  # how it changed on the way, in words
    slots: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What went where. Print it, or read its fields."""

    source: str  # the framework that saved
    target: str  # the framework that loaded
    optimizer: str | None  # None where only the model was loaded
    iterations: int | None
    tensors: tuple[LoadedTensor, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        state = f", {self.optimizer} at step {self.iterations}" if self.optimizer else ""
        title = f"{self.source} -> {self.target}: {len(self.tensors)} tensors{state}"
        rows = [(*tensor[:-1], " ".join(tensor.slots)) for tensor in self.tensors]
        return "\n".join(
            [
                printable(title),
                *table(("file", "model", "matched by", "layout", "slots"), rows),
                *(f"note: {printable(note)}" for note in self.notes),
            ]
        )
