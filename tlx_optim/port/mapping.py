"""`Matching`: what every matcher returns, and what `load`, `export` and the commands apply."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import tensor_key
from tlx_optim.common.copying import in_c_order
from tlx_optim.common.progress import progress_bar
from tlx_optim.common.text import listed
from tlx_optim.layers.layout import Layout, Sizes
from tlx_optim.layers.roles import of_gate
from tlx_optim.port import lora, settings, steps
from tlx_optim.port.allow import Risk
from tlx_optim.port.conversion import Conversion, convert, is_unchanged, rows_of
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.matches import HINT, Match, Sides, unmatched
from tlx_optim.port.members import StackMember, real_tensor
from tlx_optim.port.pieces import Piece
from tlx_optim.port.probe.comparison import Comparison, PortError
from tlx_optim.port.regions import Region
from tlx_optim.port.steps import Assemble, Copy, Join, Reader, Step


@dataclass(frozen=True)
class MappingEntry:
    """Says how one tensor of the model is made from those of a file. It holds no values."""

    target: Entry
    #: None if the file leaves the tensor out, as a frozen one, so that the model keeps its own.
    step: Step | None
    #: The matches that it was made from, for checks and reports.
    matches: Sequence[Conversion] = ()
    #: For an entry that a `WeightMapping` made, which has no matches: what it does, for reports.
    description: str = ""

    @cached_property
    def is_rounded(self) -> bool:
        """Whether its values must be rounded to the target's dtype, which they may not fit."""
        if self.step is None:
            return False
        dtypes = {source.dtype for source in steps.sources_of(self.step)}
        return dtypes != {self.target.dtype} or steps.does_arithmetic(self.step)

    def value(self, read: Reader, own: Reader | None = None) -> np.ndarray:
        """Returns the model's tensor. `read` reads the file's tensors, and `own` the model's."""
        return self.rounded(self.exact_value(read, own))

    def exact_value(self, read: Reader, own: Reader | None = None) -> np.ndarray:
        """Returns the model's tensor before it is rounded to its dtype."""
        assert self.step is not None
        return in_c_order(steps.run(self.step, read, own))

    def rounded(self, value: np.ndarray) -> np.ndarray:
        if self.step is None or not self.is_rounded:
            return value
        return steps.retyped(value, steps.sources_of(self.step)[0], self.target)

    def can_move_bits(self, file: WeightFile) -> bool:
        """Returns whether it is bfloat16 that `file.tensor_bits` can give, and is not widened."""
        if self.target.dtype != "bfloat16":
            return False
        if self.step is None or self.is_rounded or steps.keeps_own_values(self.step):
            return False
        return all(tensor_key(x.name) in file.bits for x in steps.sources_of(self.step))

    def filler(self, file: WeightFile, contents: Contents) -> Callable[[], None] | None:
        """Returns a call that reads the tensor straight into the model, if that is all it takes."""
        if not isinstance(self.step, steps.Read) or self.is_rounded:
            return None
        key = tensor_key(self.step.entry.name)
        return file.filler(key, partial(contents.memory_to_write, self.target))

    def write(self, contents: Contents, read: Reader, is_bits: bool = False) -> None:
        """Gives the model its tensor; a stack member by member, where the step allows that.

        With `is_bits`, `read` gives bfloat16 as uint16.
        """
        bfloat16 = contents.backend.numpy_bfloat16 if is_bits else None

        def made(entry: MappingEntry) -> np.ndarray:
            assert entry.step is not None
            value = np.asarray(steps.run(entry.step, read, contents.read))
            value = value if contents.backend.transposes_quickly else in_c_order(value)
            value = entry.rounded(value)
            return value if bfloat16 is None else value.view(bfloat16)

        axes, members = self._members if isinstance(self.step, Assemble) else ((), {})
        if axes:
            contents.write_members(self.target, axes, ((i, made(x)) for i, x in members.items()))
        else:
            contents.write(self.target, made(self))

    def check_rounding(self, read: Reader, own: Reader | None = None) -> None:
        """Raises a ValueError if some value does not fit the target's dtype."""
        for member in self._members[1].values():
            member.value(read, own)

    @cached_property
    def _members(self) -> tuple[Sizes, dict[Sizes, "MappingEntry"]]:
        """The most axes along which the tensor can be made in parts, and the entries of those."""
        assert self.step is not None
        # Experts in one tensor are a stack too, though no layer says so.
        stack = self.target.stack or ((0,) if len(self.target.model_shape) > 2 else ())
        for count in range(len(stack), 0, -1):
            if found := steps.by_member(self.step, stack[:count]):
                return stack[:count], {i: MappingEntry(self.target, x) for i, x in found.items()}
        return (), {(): MappingEntry(self.target, self.step)}

    def state(self, read: Reader) -> np.ndarray:
        """Returns a slot or the gradient of the model's tensor, if `read` reads the file's."""
        assert self.step is not None
        return in_c_order(steps.run(self.step, read, is_state=True))

    def check(self, file: WeightFile) -> None:
        """Raises a ValueError if the steps cannot make the tensor from this file."""
        for match in self.matches:
            if match.problem:
                raise ValueError(match.problem)
            if len({bool(piece.left_out) for piece in match.terms}) > 1:
                raise ValueError(
                    f"{self.target.name!r} is the sum of {listed([x.name for x in match.terms])}, "
                    "and the file leaves one of them out. Save without trainable_only=True"
                )
            if match.saved.kind == "gru" and match.summed and not match.saved.left_out:
                _check_gru_bias(match.summed[-1], match.wanted, file)


@contextmanager
def with_progress(
    title: str, entries: Iterable[MappingEntry]
) -> Iterator[Callable[[Callable[..., Any]], Callable[..., Any]]]:
    """Shows a bar while `entries` are made. Yields what makes a reader move that bar."""
    sources = ({x.name for x in steps.sources_of(entry.step)} for entry in entries if entry.step)
    with progress_bar(title, sum(map(len, sources)), " tensors") as bar:

        def counted(read: Callable[..., Any], *arguments: object) -> Any:
            bar.update(bar.n < bar.total)  # A tensor may be read twice.
            return read(*arguments)

        yield lambda read: partial(counted, read)


def _check_gru_bias(hidden_bias: Piece, wanted: Piece, file: WeightFile) -> None:
    """A GRU's reset gate scales the last third of its hidden bias, so no sum can stand for that."""
    gates = {"hidden_bias": 3, of_gate("new", "hidden_bias"): 1}.get(hidden_bias.role)
    if gates and np.split(steps.run(hidden_bias.step, file.tensor), gates)[-1].any():
        raise ValueError(
            f"{wanted.owner_name or 'the model'!r} cannot compute what the file's layer did: it "
            f"has no hidden bias, and that of the new gate in {hidden_bias.name!r} is not 0"
        )


def entries_of(
    matches: Iterable[Match], sides: Sides, *, by_layer: bool = False
) -> list[MappingEntry]:
    """Returns an entry for each tensor of the model that some of `matches` fill.

    With `by_layer`, a stack of layers has an entry for each of its members instead.
    """
    by_tensor: dict[str, list[Conversion]] = {}
    for match in matches:
        by_tensor.setdefault(match.wanted.entry.name, []).append(convert(match, sides))
    entries = _stacked([_entry(each) for each in by_tensor.values()], of_layers=False)
    return entries if by_layer else _stacked(entries, of_layers=True)


def _stacked(entries: Sequence[MappingEntry], of_layers: bool) -> list[MappingEntry]:
    """Joins the entries of the members of each stack: either of layers, or of bare tensors."""
    groups: dict[str, list[MappingEntry]] = {}
    for entry in entries:
        target = entry.target
        if isinstance(target, StackMember) and target.is_of_a_layer == of_layers:
            target = target.whole
        groups.setdefault(target.name, []).append(entry)
    return [x[0] if x[0].target.name == name else _stack(x) for name, x in groups.items()]


def _stack(members: Sequence[MappingEntry]) -> MappingEntry:
    copies, matches = [], [match for entry in members for match in entry.matches]
    for entry in members:
        assert isinstance(entry.target, StackMember)
        stack, shape = entry.target.whole, entry.target.model_shape
        if entry.step:
            copies.append(Copy(entry.step, Region.whole(shape), entry.target.region))
    if copies and any(match.saved.left_out for match in matches):
        raise ValueError(
            f"the file leaves out some of the stack {stack.name!r}, as frozen. Save without "
            "trainable_only=True"
        )
    step = Assemble(tuple(copies), stack.model_shape) if copies else None
    return MappingEntry(stack, step, matches)


def _entry(conversions: Sequence[Conversion]) -> MappingEntry:
    """Joins the converted pieces of one tensor. If no value moves, it is simply read."""
    target = conversions[0].wanted.entry
    stored = [x for x in conversions if not x.saved.left_out]
    if not stored:
        return MappingEntry(target, None, conversions)
    is_full = sum(math.prod(x.wanted.shape) for x in stored) == math.prod(target.shape)
    if is_full and is_unchanged(stored) and all(x.summed is None for x in stored):
        return MappingEntry(target, lora.read_step(stored[0].saved.entry), conversions)
    parts = tuple((x.layout, x.step) for x in stored)
    if is_full and stored[0].repair.heads[1] > 1:
        parts = (_interleaved(stored),)
    step = Join(parts, target.model_shape, rest=None if is_full else target)
    return MappingEntry(target, step, conversions)


def _interleaved(shares: Sequence[Conversion]) -> tuple[Layout, Step]:
    """Returns the one part that is all of a fused layer, whose heads each hold all `shares`."""
    layout, heads = replace(shares[0].layout, rows=()), shares[0].repair.heads[1]
    shape = layout.shape_for(shares[0].wanted.model_shape)
    copies = (
        Copy(x.step, Region.whole(x.wanted.shape), rows_of(x.wanted, heads).of_rows(shape[1:]))
        for x in shares
    )
    return layout, Assemble(tuple(copies), shape)


@dataclass
class Matching:
    """Says how each tensor of a model is made from those of a file, and what speaks against it."""

    entries: list[MappingEntry]
    #: The pieces that found no partner: in the file, and in the model.
    unused: list[Piece] = field(default_factory=list)
    unfilled: list[Piece] = field(default_factory=list)
    #: Why some layers could not be matched.
    problems: list[str] = field(default_factory=list)
    #: What may make the result wrong. Each is an error unless `allow=` accepts it.
    risks: list[Risk] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: What a probe showed, if one made the matching.
    comparison: Comparison | None = None

    @classmethod
    def of(
        cls, matches: Sequence[Match], saved: Sequence[Piece], wanted: Sequence[Piece], sides: Sides
    ) -> "Matching":
        """Returns the matching that `matches` make of the pieces `saved` and `wanted`."""
        return cls(entries_of(matches, sides), *unmatched(saved, wanted, matches))

    @property
    def matches(self) -> list[Conversion]:
        return [match for entry in self.entries for match in entry.matches]

    @property
    def written(self) -> set[str]:
        """The names of the model's tensors that get all their values from the file."""
        return {
            x.target.name for x in self.entries if x.step and not steps.keeps_own_values(x.step)
        }

    def check(self, file: WeightFile) -> None:
        """Raises a ValueError unless the model can compute what the saved one did."""
        if self.comparison is not None and not self.comparison.agrees:
            raise PortError(self.comparison._verdict(), self.comparison)
        leftovers = self.leftovers(is_probed=self.comparison is not None)
        for problem in (*self.problems, *settings.decisive_problems(self.matches), leftovers):
            if problem:
                raise ValueError(problem)
        for entry in self.entries:
            entry.check(file)
        # A probe shows whether buffers matter, and another tool's file does not mark them all.
        buffers = [x.name for x in self.unused if x.is_loose_buffer]
        if buffers and self.comparison is None and not file.metadata.is_foreign:
            raise ValueError(
                f"the model has no place for the buffers {listed(buffers)}. If it needs none, pass "
                f"skip={json.dumps(buffers[:8])}"
            )

    def leftovers(self, is_probed: bool) -> str:
        """Returns the error message for the pieces that need a partner, or "" if all have one."""
        unused = [x for x in self.unused if not (x.is_optional or x.is_loose_buffer)]
        unfilled = [x for x in self.unfilled if not x.is_optional]
        if is_probed:  # The probe shows whether the model's own buffers will do.
            unfilled = [x for x in unfilled if not x.is_loose_buffer]
        found = {"the file has no value for": unfilled, "the model has no place for": unused}
        faults = [
            f"{fault} {listed([x.labelled(x.name) for x in pieces])}"
            for fault, pieces in found.items()
            if pieces
        ]
        if not faults:
            return ""
        lines = [f"{', and '.join(faults)}."]
        if unused and unfilled:
            shapes = f"{unfilled[0].shape} and {unused[0].shape}"
            lines.append(f"The first of each have the shapes {shapes}.")
            if {x.sizes for x in unused} & {x.sizes for x in unfilled} and not is_probed:
                lines.append(HINT)
        tied = {x.sizes for m in self.matches for x in (m.saved, m.wanted) if len(x.keys) > 1}
        if any(piece.sizes in tied for piece in (*self.unused, *self.unfilled)):
            lines.append("Weights that are tied on one side must be tied on the other.")
        if unused and lora.factors([*(x.saved for x in self.matches), *unused]):
            lines.append(
                "The file has LoRA adapters, which skip= would lose. To merge them, save the whole "
                "model, and load it with optimizer=None."
            )
        names = list(dict.fromkeys(real_tensor(x.entry).name for x in (*unused, *unfilled)))
        # Leftovers on both sides more likely belong together.
        example = json.dumps(names) if len(names) <= 8 and not (unused and unfilled) else ""
        return " ".join([*lines, f"To leave tensors out on purpose, pass skip={example}"])
