"""What `names=` has settled before a probe looks."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from tlx_optim.common.text import listed
from tlx_optim.port.matches import Match
from tlx_optim.port.matching import pinned_layers, pinned_tensors
from tlx_optim.port.pieces import Layer
from tlx_optim.port.sites import singles


class Pins:
    def __init__(self, saved: list[Layer], wanted: list[Layer], names: Mapping[str, str]) -> None:
        # The tensors of an unknown layer may go to different places.
        saved, wanted = self.sides = _parted(saved, names.keys()), _parted(wanted, names.values())
        ours, theirs = ([x for layer in side for x in layer.pieces] for side in (saved, wanted))
        tensors, prefixes = pinned_tensors(ours, theirs, names)
        in_file, in_model = (
            {piece.name: layer for layer in side for piece in layer.pieces}
            for side in (saved, wanted)
        )
        pairs = {(in_file[x.saved.name], in_model[x.wanted.name]) for x in tensors}
        pairs.update(pinned_layers(saved, wanted, prefixes))
        self.layers = {layer for pair in pairs for layer in pair}
        counts = Counter(layer for pair in pairs for layer in pair)
        if torn := [layer.title for layer, count in counts.items() if count > 1]:
            raise ValueError(
                f"names= pairs the tensors of {listed(sorted(torn))} with those of several layers, "
                "which a probe cannot follow. Name whole layers, or leave them to the probe"
            )
        self._pairs = pairs
        self._tensors = {x.saved.name: x.wanted.name for x in tensors}

    def allow(self, saved: Layer, wanted: Layer, matches: Sequence[Match]) -> bool:
        if (saved in self.layers or wanted in self.layers) and (saved, wanted) not in self._pairs:
            return False
        return all(self._tensors.get(x.saved.name, x.wanted.name) == x.wanted.name for x in matches)


def _parted(layers: list[Layer], named: Collection[str]) -> list[Layer]:
    def is_torn(layer: Layer) -> bool:
        return not layer.kind and any(piece.name in named for piece in layer.pieces)

    return [x for layer in layers for x in (singles(layer) if is_torn(layer) else [layer])]
