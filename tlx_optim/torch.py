"""`torch.optim`, on tlx_optim's kernels: `import tlx_optim.torch as optim`."""

import sys
from typing import Any

from tlx_optim.adapters.torch.drop_in import (
    LARS,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Adan,
    AdanBelief,
    Ftrl,
    Lamb,
    Lion,
    Momentum,
    Muon,
    NAdam,
    Optimizer,
    RAdam,
    RMSprop,
    ScheduleFreeAdamW,
    lr_scheduler,
    swa_utils,
)
from tlx_optim.adapters.torch.drop_in import missing as _missing

__all__ = [
    "LARS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "AdanBelief",
    "Ftrl",
    "Lamb",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "ScheduleFreeAdamW",
    "lr_scheduler",
    "swa_utils",
]

# For `from tlx_optim.torch.lr_scheduler import StepLR`.
sys.modules.update({f"{__name__}.lr_scheduler": lr_scheduler, f"{__name__}.swa_utils": swa_utils})


def __getattr__(name: str) -> Any:
    raise _missing(name)
