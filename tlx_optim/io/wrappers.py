"""Finds our optimizer in what users pass as one to `save` and `load`."""

from collections.abc import Callable

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.common.aliases import Param
from tlx_optim.optimizer import FunctionalAdapter, Optimizer

#: From the outside in: Accelerate's and Lightning's wrappers, Keras's loss scaling, our adapters.
_WRAPPED = ("optimizer", "inner_optimizer", "wrapped")


def our_optimizer(given: object) -> Callable[[Contents], Optimizer | None]:
    """Checks `given`, and returns a function that gives its optimizer for a model's contents.

    It takes two calls because an optax state becomes an optimizer only together with its weights.
    """
    # Flax's optimizers and train states hold both the transformation and its state.
    pair = given if type(given) is tuple else (getattr(given, "tx", None), given)
    if len(pair) == 2 and isinstance(pair[0], FunctionalAdapter):
        return lambda contents: pair[0]._as_optimizer(pair[1], _by_every_name(contents))
    optimizer = given
    for attribute in _WRAPPED:
        if not isinstance(optimizer, Optimizer):
            optimizer = getattr(optimizer, attribute, optimizer)
    if given is None:
        return lambda contents: None
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "the arguments are (path, optimizer, model), and the optimizer must be one of "
            "tlx_optim, of tlx_optim.torch or from to_native, or None; got "
            f"{type(given).__module__}.{type(given).__name__}. Pass a framework's own optimizer "
            "through tlx_optim.from_native first. On JAX, pass (tx, state), where tx is what "
            "to_native returned, and not a chain or a wrapper of it. The state may be theirs, or "
            "an nnx.Optimizer."
        )
    optimizer._store.take_edits()  # Now, as `given` may be the last reference to an adapter.
    return lambda contents: optimizer


def _by_every_name(contents: Contents) -> dict[str, Param]:
    return {key: contents.params[x.name] for x in contents.entries for key in (x.name, *x.keys)}
