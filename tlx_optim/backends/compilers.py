"""Keep the optimizer out of compilers that read Python bytecode.

They would bake the learning rate and the step counts into their graph, or compile again for each
new value. The graph is broken at the optimizer's methods, which then run as they do eagerly.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def in_torch_compile() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def outside_compilers(method: Method) -> Method:
    @functools.wraps(method)
    def shielded(*args: Any, **kwargs: Any) -> Any:
        if in_torch_compile():
            return sys.modules["torch"].compiler.disable(method)(*args, **kwargs)
        return method(*args, **kwargs)

    return cast(Method, shielded)


def compiled_forward(loss: Any) -> Any:
    """Call a loss function before the graph is broken, so that the model is still compiled."""
    if not (in_torch_compile() and callable(loss)):
        return loss
    with sys.modules["torch"].enable_grad():
        value = loss()
    return lambda: value
