"""Chooses the steps that turn a piece of the file into the piece of the model that it matches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tlx_optim.layers.layout import SAME, Layout, Sizes
from tlx_optim.port import lora
from tlx_optim.port.matches import Match, Sides
from tlx_optim.port.members import StackMember
from tlx_optim.port.pieces import Piece
from tlx_optim.port.regions import Region
from tlx_optim.port.repairs import NO_REPAIR, resized, share_of_rows
from tlx_optim.port.steps import Add, Assemble, Copy, Fold, Rearrange, Shift, Step, Zeros

UNCHANGED = "unchanged"


@dataclass(frozen=True, kw_only=True)
class Conversion(Match):
    """A match with its steps: `step` makes what `layout` takes from the model's tensor."""

    step: Step
    layout: Layout
    #: How the tensor changes, in words for the report.
    description: str
    #: Why the two pieces cannot be converted, if so. The step then takes the piece as stored.
    problem: str = ""


def convert(match: Match, sides: Sides) -> Conversion:
    """Decides from the layers' types and the declared layouts. Shapes only confirm the decision."""
    saved, wanted = match.saved, match.wanted
    step = saved.step
    if match.summed is not None:
        terms = tuple(piece.step for piece in match.summed)
        step = Add(terms) if terms else Zeros(step, saved.shape)
    words = _described(saved, wanted)
    plain = Conversion(**vars(match), step=step, layout=wanted.layout, description=words)
    if match.repair != NO_REPAIR:
        plain = _repaired(plain)
    if match.less is not None:
        step = Fold("subtract", (plain.step, match.less.step))
        return replace(plain, step=step, description="less the bias of the layer before")
    if match.plus is not None:
        step = Fold("add_row", (plain.step, match.plus.step))
        plain = replace(plain, step=step, description=f"plus {match.plus.name!r}")
    if match.first_row is not None:
        return _resized(plain, match.first_row)
    if match.axes is not None:
        return _with_axes(plain, match.axes)
    if match.outer is not None:
        return _with_inputs_swapped(plain, match.outer, "another flatten order")
    is_changed = match.repair != NO_REPAIR or match.plus
    if not is_changed and _keeps_model_layout(saved, wanted, sides):
        if saved.model_shape != wanted.model_shape:
            return _wrong_shape(plain, saved.model_shape, wanted.model_shape)
        return replace(plain, step=lora.read_step(saved.entry), layout=SAME, description=UNCHANGED)
    if not wanted.declared and not (saved.is_known and (wanted.kind or not sides.are_models)):
        return _by_shape(plain)
    if saved.shape != wanted.shape:
        return _wrong_shape(plain, saved.shape, wanted.shape)
    channels = wanted.channels or saved.channels
    return _after_flatten(plain, channels, sides.same_framework) if channels else plain


def is_unchanged(conversions: Sequence[Conversion]) -> bool:
    """Returns whether the pieces come from one tensor, and each value keeps its place in it."""
    sources = {conversion.saved.entry.name for conversion in conversions}
    if any(
        isinstance(piece.entry, StackMember) for x in conversions for piece in (x.saved, x.wanted)
    ):
        return False
    return len(sources) == 1 and all(x.description == UNCHANGED for x in conversions)


def rows_of(share: Piece, heads: int) -> Region:
    """Returns which rows of its fused layer a share has, if they are divided into `heads`."""
    ((start, stop),) = share.layout.rows
    return share_of_rows(start, stop, share.layout.shape_for(share.model_shape)[0], heads)


def _repaired(plain: Conversion) -> Conversion:
    """Takes a share from the file's heads, and reorders or shifts it. `Matching` places it."""
    saved, step, words = plain.saved, plain.step, plain.description
    shift, rope, heads = plain.repair
    if heads[0] > 1:
        fused = replace(saved, layout=replace(saved.layout, rows=())).step
        taken = rows_of(saved, heads[0]).of_rows(saved.shape[1:])
        step = Assemble((Copy(fused, taken, Region.whole(saved.shape)),), saved.shape)
    if max(heads) > 1:
        words = _and(words, f"interleaved in {max(heads)} heads")
    if rope is not None:
        step = rope.step(step, saved.shape[1:] if saved.is_dense_weight else ())
        words = _and(words, str(rope))
    if shift:
        step, words = Shift(step, shift), _and(words, "plus 1" if shift > 0 else "minus 1")
    return replace(plain, step=step, description=words)


def _resized(plain: Conversion, first_row: int) -> Conversion:
    found, needed = plain.saved.shape, plain.wanted.shape
    if found[1:] != needed[1:]:
        return _wrong_shape(plain, found, needed)
    count, end = abs(found[0] - needed[0]), "first" if first_row else "last"
    words = f"{count} {end} rows {'cut' if found > needed else 'padded with 0'}"
    words = _and(plain.description, words) if plain.plus else words
    return replace(plain, step=resized(plain.step, needed[0], first_row), description=words)


def _keeps_model_layout(saved: Piece, wanted: Piece, sides: Sides) -> bool:
    """Returns whether the model gets the whole tensor exactly as the saved model held it."""
    if saved.part or wanted.part:
        return False
    if wanted.declared:
        # A script may declare layouts for one port, and later resume from files of its own.
        same_type = not sides.are_models or saved.layer_type == wanted.layer_type
        return sides.same_framework and same_type and not saved.declared
    if not sides.are_models:
        return sides.same_framework or not saved.declared
    return sides.same_framework and saved.kind == wanted.kind and (saved.declared or not saved.kind)


def _by_shape(plain: Conversion) -> Conversion:
    """A tensor of an unknown layer moves only if its shape leaves one way to take it."""
    saved, wanted = plain.saved, plain.wanted
    found, needed = squeezed(saved.shape), squeezed(wanted.shape)
    hides_parts = any(piece.parts and not piece.part for piece in (saved, wanted))
    if found == needed and len(set(found)) == len(found) and not hides_parts:
        return _with_axes(plain, tuple(range(len(found))))
    if found != needed and len(found) == len(needed) <= 1:
        return _wrong_shape(plain, saved.shape, wanted.shape)
    whose, unknown = ("the model's", wanted) if saved.is_known else ("the file's", saved)
    return replace(
        plain,
        problem=f"the layout of {whose} {unknown.name!r}, in a layer of type "
        f"{unknown.layer_type!r}, is unknown, so it cannot move to another framework or kind of "
        f"layer. Declare it: load with layouts={{{wanted.name!r}: tlx_optim.Layout()}} if the "
        "model takes it as the file holds it, or give Layout the axes that turn the model's tensor "
        "into the file's. Or describe the layer with tlx_optim.register_layer, or save and load "
        "with probe=",
    )


def squeezed(shape: Sizes) -> Sizes:
    return tuple(size for size in shape if size != 1)


def _with_axes(plain: Conversion, axes: tuple[int, ...]) -> Conversion:
    """Takes the saved piece's axes in this order, not counting those of size 1."""
    saved, wanted = plain.saved, plain.wanted
    step = Rearrange(plain.step, Layout(shape=squeezed(saved.shape)))
    step = Rearrange(step, Layout(axes, wanted.shape))
    description = plain.description
    if list(axes) != sorted(axes):
        description = f"axes {axes} of {saved.shape}"
    elif len({x.channels if x.channels_last else None for x in (saved, wanted)}) > 1:
        description = _and(description, "another flatten order")  # One side has declared it.
    return replace(plain, step=step, description=description)


def _with_inputs_swapped(plain: Conversion, outer: int, words: str) -> Conversion:
    """Reorders a last axis that runs over (outer, inner) to run over (inner, outer)."""
    swap = Layout(channels=plain.saved.shape[-1] // outer, channels_last=True)
    description = _and(plain.description, words)
    return replace(plain, step=Rearrange(plain.step, swap), description=description)


def _after_flatten(plain: Conversion, channels: int, same_framework: bool) -> Conversion:
    """Converts a dense weight for which either side has declared a flatten of `channels` maps."""
    saved, wanted = plain.saved, plain.wanted
    if saved.channels not in (None, channels):
        return replace(
            plain,
            problem=f"{wanted.name!r} is declared to read {channels} channels, but {saved.name!r} "
            f"was saved with {saved.channels}",
        )
    as_held = replace(
        plain,
        step=replace(saved, layout=replace(saved.layout, channels=None)).step,
        layout=replace(wanted.layout, channels=None),
    )
    # With one declaration within one framework, both sides are taken to flatten alike.
    is_assumed_alike = same_framework and not (saved.channels and wanted.channels)
    if is_assumed_alike or saved.channels_last == wanted.channels_last:
        return as_held
    if wanted.channels_last:
        return _with_inputs_swapped(as_held, channels, "inputs to channels last")
    return _with_inputs_swapped(as_held, saved.shape[-1] // channels, "inputs to channels first")


def _wrong_shape(plain: Conversion, found: Sizes, needed: Sizes) -> Conversion:
    saved, wanted = plain.saved, plain.wanted
    where = "" if wanted.part or needed == wanted.model_shape else " in the file's layout"
    return replace(
        plain,
        problem=f"{saved.name!r} has the shape {found} in the file, but the model's "
        f"{wanted.name!r} needs {needed}{where}. To keep a new layer as it is, name it in skip=",
    )


def _described(saved: Piece, wanted: Piece) -> str:
    """Returns what the two layouts do to the whole tensor, in words."""
    old, new = saved.layout, wanted.layout
    if (saved.model_shape, old.axes, old.rows) == (wanted.model_shape, new.axes, new.rows):
        return UNCHANGED if old.flipped == new.flipped else "flipped"
    if not (old.rows or new.rows):
        keeps_axes = all(list(x.axes or ()) == sorted(x.axes or ()) for x in (old, new))
        verb = "reshaped" if keeps_axes else "transposed"
    elif len(saved.parts) == len(wanted.parts):
        verb = "reordered"
    else:
        verb = "split" if len(saved.parts) > len(wanted.parts) else "joined"
    if old.flipped != new.flipped:
        verb = f"flipped and {verb}"
    return f"{verb} {saved.model_shape} -> {wanted.model_shape}"


def _and(description: str, more: str) -> str:
    return more if description == UNCHANGED else f"{description}, {more}"
