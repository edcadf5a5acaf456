"""Keras's `enable_lora`, whose layer computes with `kernel + lora_scale * a @ b`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.layers.roles import dotted
from tlx_optim.port.steps import MergeAdapter, Read, Step


@dataclass(frozen=True, kw_only=True)
class MergedEntry(Entry):
    """A tensor that a file does not hold as such. `step` makes it from those that it does hold."""

    step: Step


def read_step(entry: Entry) -> Step:
    """Returns the step that gives the whole value of a file's tensor."""
    return entry.step if isinstance(entry, MergedEntry) else Read(entry)


def factors(entries: Sequence[Entry]) -> dict[str, tuple[Entry, Entry]]:
    """Returns the adapter's two matrices, by the name of each weight that has an adapter."""
    by_name, found = {entry.name: entry for entry in entries}, {}
    for entry in entries:
        attribute = entry.name.rpartition(".")[2]
        a, b = (by_name.get(dotted(entry.layer, f"lora_{attribute}_{x}")) for x in "ab")
        if a and b:
            found[entry.name] = a, b
    return found


def merged(entries: Sequence[Entry]) -> list[Entry]:
    """Returns a file's entries as a model without adapters has them."""
    result = {entry.name: entry for entry in entries}
    layers = set()
    for name, (a, b) in factors(entries).items():
        weight, scale = result[name], a.settings.get("lora_scale")
        if scale is None or weight.left_out or a.left_out or b.left_out:
            continue
        product_shape = (*a.model_shape[:-1], *b.model_shape[1:])
        if type(scale) is not float or product_shape != weight.model_shape:
            raise ValueError(f"the LoRA adapter of {name!r} does not fit it")
        fields = {field: getattr(weight, field) for field in Entry.__dataclass_fields__}
        result[name] = MergedEntry(**fields, step=MergeAdapter(Read(weight), a, b, scale))
        del result[a.name], result[b.name]
        layers.add(weight.layer)
    return [_without_scale(x) if x.layer in layers else x for x in result.values()]


def _without_scale(entry: Entry) -> Entry:
    return replace(entry, settings={k: v for k, v in entry.settings.items() if k != "lora_scale"})
