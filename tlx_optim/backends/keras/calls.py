"""Seeing into the calls of layers that take their activation as an argument."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from tlx_optim.interface.models import After, Before, replaced


@contextmanager
def watching(
    models: Any, layer: Any, method: str, activation: str | None, before: Before, after: After
) -> Iterator[None]:
    """`activation` is the attribute that `after` comes before."""
    forward, activate = getattr(layer, method), getattr(layer, activation or "", None)
    is_due = False

    def report(output: Any) -> Any:
        nonlocal is_due
        if is_due:
            is_due = False
            after(output)
        return output

    @wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_due
        if is_due := models.has_values():
            before(models.inputs(layer, args, kwargs))
        return report(forward(*args, **kwargs))

    with ExitStack() as stack:
        stack.enter_context(replaced(layer, method, watched))
        if activation and activate:
            stack.enter_context(replaced(layer, activation, lambda x: activate(report(x))))
        yield
