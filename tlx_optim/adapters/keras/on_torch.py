"""Keras on torch. Each update runs in Python, and a torch loop may drive the optimizer too."""

from functools import cached_property
from typing import Any

import torch

from tlx_optim.adapters.keras.engine import Engine
from tlx_optim.adapters.torch.trainer import TorchOptimizer
from tlx_optim.adapters.trainer import uncompiled
from tlx_optim.backends.torch import private


class TorchEngine(Engine):
    #: With `jit_compile=True`, Dynamo would trace the update, and Numba inside it.
    run = staticmethod(uncompiled)

    @cached_property
    def torch_adapter(self) -> TorchOptimizer:
        with self.driver.store.edit(sync=False) as edit:
            edit.unwrap_params()  # The tensor has the `.grad`, which Keras's variable lacks.
        return TorchOptimizer(self.driver)


create = TorchEngine


def _forwarded(name: str) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._engine.torch_adapter, name)(*args, **kwargs)

    return method


class AdapterBase(torch.optim.Optimizer):
    """A Keras model on torch is a torch module, so its optimizer is one of torch's as well."""

    step, zero_grad, add_param_group, state_dict, load_state_dict = map(
        _forwarded, ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict")
    )

    def __getattr__(self, name: str) -> Any:
        if name in ("param_groups", "state", "defaults") or name.startswith(private.HOOKS_PREFIX):
            return getattr(self._engine.torch_adapter, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __repr__(self) -> str:
        return object.__repr__(self)
