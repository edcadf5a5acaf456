"""Another tool's file, presented as a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Metadata, tensor_key
from tlx_optim.common.text import listed, printable
from tlx_optim.layers.roles import RECURRENT
from tlx_optim.port.allow import Doubt
from tlx_optim.port.files import keys, weight_norm
from tlx_optim.port.files.inference import Inference, bare
from tlx_optim.port.files.keras_names import PROJECTIONS
from tlx_optim.port.files.mirror import made_in_another_order, mirrored, unused_adapters
from tlx_optim.port.files.origin import NEEDS_SOURCE, UNKNOWN, framework_of
from tlx_optim.port.files.stored import Array, Refusal, Stored, encoding
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import pieces_of

_TWINS = (
    "these unnamed layers pair up by their places in the graph, as Keras pairs them, but the "
    "file's were made in another order"
)
#: TensorLayerX numbers its layers as they are made.
_OF_TENSORLAYERX = re.compile(r"[a-z\d]+_\d+\.(weights|biases|filters|gamma|beta|moving_\w+)")
_RMS_NORM = (
    "the file does not show whether these scale by weight, as Llama's RMS norms and the model's "
    "do, or by 1 + weight, as Gemma's do"
)
_SURE = "To be sure, load the file into its own model, and save or export that with tlx_optim"
_BY_POSITION = (
    "it has positions in place of names, so it fits only a list, or the TensorLayerX model that "
    'saved it. Save that with format="npz_dict"'
)


class Foreign:
    """A `Source`. With no `contents`, a file whose framework is not known has bare entries."""

    def __init__(self, stored: Stored, source: str | None, contents: Contents | None) -> None:
        if not stored.arrays:
            raise ValueError("it holds no weights")
        for array in stored.arrays.values():
            encoding(array.dtype)
        self.stored = stored
        self.doubts: Sequence[Doubt] = ()
        self.warnings: Sequence[str] = stored.warnings
        self.notes: Sequence[str] = ()
        self._is_stated = source is not None
        wanted = contents.entries if contents else []
        arrays = stored.arrays
        if stored.format != "Keras":
            arrays = keys.tidied(arrays, wanted)
            arrays = keys.aligned(arrays, wanted) if wanted else arrays
            arrays = weight_norm.with_plain_names(arrays, wanted)
            arrays = keys.untied(arrays, wanted) if wanted else arrays
        if all(_OF_TENSORLAYERX.fullmatch(key) for key in arrays):
            arrays = {key: replace(array, chained=(0,)) for key, array in arrays.items()}
        framework = framework_of(replace(stored, arrays=arrays), source, contents)
        is_list = list(arrays) == list(map(str, range(len(arrays))))
        container = "list" if is_list else "dict" if framework == UNKNOWN else "model"
        own: Mapping[str, Entry | None] = {}
        if contents and contents.container == "model":
            if is_list and framework == UNKNOWN:
                framework = contents.framework
            if framework == UNKNOWN:
                raise ValueError(NEEDS_SOURCE)
            if framework == contents.framework:
                own = mirrored(arrays, contents)
                if twins := made_in_another_order(arrays, own, contents):
                    finding = f"{_TWINS}: {listed(twins)}"
                    self.doubts = [Doubt("order", finding, "Name them in both models")]
            if is_list and len(own) < len(arrays):
                raise ValueError(_BY_POSITION)
            container = "model"
        elif contents and not is_list:
            container = "dict"
        if container == "model":
            entries = self._described(arrays, framework, wanted, own, stored.is_ordered)
        else:
            entries = {key: _loose(key, array) for key, array in arrays.items()}
        #: Each entry's array, as the file holds it.
        self.arrays = {entry.name: arrays[key] for key, entry in entries.items()}
        self._entries = {tensor_key(entry.name): entry for entry in entries.values()}
        inferred = [entry for key, entry in entries.items() if key not in own]
        for layer in weight_norm.normed_layers(inferred):
            # A checkpoint's slots could not follow a change of the axis.
            model = () if stored.format == "checkpoint" else wanted
            for entry, array in weight_norm.for_the_model(layer, self.arrays, model):
                self._entries[tensor_key(entry.name)], self.arrays[entry.name] = entry, array
        if contents and own and stored.format == "Keras":
            for entry, array in unused_adapters(list(entries.values()), contents):
                self._entries[tensor_key(entry.name)], self.arrays[entry.name] = entry, array
        listing = list(self._entries.values())
        self.metadata = Metadata(
            framework, container, listing, is_ordered=stored.is_ordered, is_foreign=True
        )

    def _described(
        self,
        arrays: Mapping[str, Array],
        framework: str,
        wanted: list[Entry],
        own: Mapping[str, Entry | None],
        is_ordered: bool,
    ) -> dict[str, Entry]:
        inference = Inference(arrays, framework, wanted, is_ordered, self._is_stated)
        inferred = [key for key in arrays if key not in own]
        layouts = [(key, inference.guesses.get(key)) for key in inferred]
        kinds = [(key, inference.kinds.get(key)) for key in inferred]
        for key in inferred:
            is_square = len(shape := arrays[key].shape) == 2 and shape[0] == shape[1]
            (layouts if is_square else kinds).append((key, arrays[key].doubt))
        normed = weight_norm.normed_layers([inference.entries[key] for key in inferred])
        layouts += [(x.magnitude.name, weight_norm.AXIS_UNKNOWN) for x in normed if len(x.axes) > 1]
        # A model's layer must be of the kind that was guessed, so there a wrong guess is an error.
        doubted, assumed = (layouts, kinds) if wanted else (layouts + kinds, [])
        assumed += [(key, inference.assumptions.get(key)) for key in inferred]
        self.doubts = [*self.doubts, *_grouped(doubted, _remedy(wanted))]
        self.notes = list(map(str, _grouped(assumed)))
        if framework == "torch" and any(x.kind == "rms_norm" for x in pieces_of(wanted)):
            pieces = pieces_of(inference.entries[key] for key in inferred)
            if norms := tuple(x.name for x in pieces if x.kind == "rms_norm"):
                self.doubts = [*self.doubts, Doubt("layer_type", _RMS_NORM, _SURE, norms)]
        entries = {key: own.get(key, entry) for key, entry in inference.entries.items()}
        first = {array.read: key for key, array in self.stored.arrays.items()}
        found = {
            key: _labelled(replace(x, dtype=arrays[key].dtype), first[arrays[key].read])
            for key, x in entries.items()
            if x
        }
        return _in_layer_order(found)

    def array(self, key: str) -> np.ndarray:
        entry = self._entries[key]
        with faults():
            return entry.to_stored(self.arrays[entry.name].read())

    def verify(self) -> None:
        with faults():
            self.stored.check()
            for array in self.arrays.values():
                array.read()


@contextmanager
def faults() -> Iterator[None]:
    """Parsers of damaged files raise errors of every kind."""
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        if isinstance(error, Refusal):
            raise
        cause = printable(f"{type(error).__name__}: {error}")
        raise ValueError(f"it is truncated or damaged ({cause:.200})") from error


def _grouped(guesses: Iterable[tuple[str, str | None]], remedy: str = "") -> list[Doubt]:
    """One for each sentence, with all the keys that it was said of."""
    grouped = defaultdict(list)
    for key, sentence in guesses:
        if sentence:
            grouped[sentence].append(key)
    return [Doubt("layout", x, remedy, tuple(names)) for x, names in grouped.items()]


def _remedy(wanted: Sequence[Entry]) -> str:
    if not wanted:
        return _SURE
    return (
        'Say how the file holds each: layouts={"name in the model": tlx_optim.Layout()} if as the '
        f"model does, or Layout(axes=(1, 0)) if transposed. {_SURE}"
    )


def _labelled(entry: Entry, key: str) -> Entry:
    """Where a prefix was dropped or added, `names=` and `skip=` still take the file's own names."""
    inner = f".{entry.name.removeprefix(entry.owner_name).lstrip('.')}"
    if key == entry.name or not (f".{key}".endswith(f".{entry.name}") or entry.name.endswith(key)):
        return entry
    return replace(entry, label=f".{key}".removesuffix(inner)[1:])


def _loose(key: str, array: Array) -> Entry:
    return replace(bare(key, array), layer="", role=key)


def _in_layer_order(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Sorted keys scatter the parts of attention and recurrent layers, whose order is fixed."""
    first: dict[str, int] = {}
    for index, entry in enumerate(entries.values()):
        first.setdefault(entry.owner_name, index)

    def place(item: tuple[int, tuple[str, Entry]]) -> tuple[Any, ...]:
        index, (_, entry) = item
        part = entry.parts[0] if entry.parts else None
        inner = part.layer.removeprefix(entry.owner_name).lstrip(".") if part else ""
        if part and part.kind in RECURRENT:
            return first[entry.owner_name], int(re.sub(r"\D", "", inner) or 0), len(inner)
        if spelling(inner) in PROJECTIONS:
            return first[entry.owner_name], PROJECTIONS.index(spelling(inner))
        return (index,)

    return dict(item for _, item in sorted(enumerate(entries.items()), key=place))
