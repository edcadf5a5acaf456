"""One small CNN, written once for each framework.

A module has `build()`, which returns the model and its trainable weights, `loss(model, images,
labels)` and `predict(model, images)`. Images and labels are NumPy arrays.

start.safetensors holds the first weights for all of them. It is the torch model as built:
`tlx_optim.save(START, None, in_torch.build()[0], layouts=layouts("torch"))`.
"""

import importlib
from pathlib import Path

import tlx_optim

START = Path(__file__).with_name("start.safetensors")


def written_in(framework):
    return importlib.import_module(f"{__name__}.in_{framework}")


def layouts(framework):
    """Keras, Flax and MLX flatten with the channels last, and the others with them first."""
    channels_last = framework in ("tensorflow", "jax", "mlx")
    return {"fc1": tlx_optim.Layout.after_flatten(8, channels_last=channels_last)}
