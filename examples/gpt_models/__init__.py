"""One small GPT, written once for each framework, with the same names for its layers.

A module has `build(characters, context, width, depth, heads)`, which returns the model, and
`loss(model, tokens, targets)`. Tokens and targets are NumPy arrays of (batch, context).
"""

import importlib


def written_in(framework):
    return importlib.import_module(f"{__name__}.in_{framework}")
