"""`torch.optim.Muon` as a whole optimizer, and without its bfloat16."""

from contextlib import nullcontext
from unittest.mock import patch

import torch


def in_the_weights_dtype():
    """A block in which torch's Muon iterates in its weights' dtype."""
    cast = torch.Tensor.to

    def to(tensor, *args, **options):
        is_to_bfloat16 = options.get("dtype") is torch.bfloat16
        return tensor.clone() if is_to_bfloat16 else cast(tensor, *args, **options)

    # Its releases cast in one way or the other.
    return patch.multiple(torch.Tensor, bfloat16=torch.Tensor.clone, to=to)


class MuonWithAdamW:
    """torch's Muon takes only matrices, so its users give the rest to AdamW."""

    def __init__(self, params, lr, weight_decay=0.0, *, exact=False, adamw=None, **options):
        shared = {"lr": lr, "weight_decay": weight_decay}
        options.setdefault("adjust_lr_fn", "match_rms_adamw")
        self._exact = exact
        self._muon = torch.optim.Muon([x for x in params if x.ndim == 2], **shared, **options)
        self._adamw = torch.optim.AdamW([x for x in params if x.ndim != 2], **shared, **adamw or {})
        self.param_groups = self._muon.param_groups + self._adamw.param_groups

    @property
    def state(self):
        return self._muon.state | self._adamw.state

    def step(self):
        with in_the_weights_dtype() if self._exact else nullcontext():
            self._muon.step()
        self._adamw.step()
