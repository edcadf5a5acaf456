"""Port timm's pretrained ResNet-18 to Paddle by its names, and on to Keras by what it computes.

    python examples/port_resnet.py [FOLDER]

The first Keras model has a mistake, which the probe finds. FOLDER gets the picture of that, the
checkpoint, and the weights for people who have only Paddle or Keras.

Needs paddlepaddle, tensorflow, matplotlib and huggingface_hub, but not torch. It downloads 47 MB.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import paddle
from huggingface_hub import hf_hub_download
from keras import layers

import tlx_optim


def keras_resnet18(block_without_sum=None):
    """No layer has a name, and the shortcuts come first, where timm has them last."""

    def conv_norm(x, filters, kernel, stride=1):
        x = layers.ZeroPadding2D(kernel // 2)(x)
        x = layers.Conv2D(filters, kernel, stride, use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)

    images = keras.Input((224, 224, 3))
    x = layers.ReLU()(conv_norm(images, 64, 7, stride=2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block, filters in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        stride = filters // x.shape[-1]
        shortcut = x if stride == 1 else conv_norm(x, filters, 1, stride)
        x = conv_norm(layers.ReLU()(conv_norm(x, filters, 3, stride)), filters, 3)
        x = layers.ReLU()(x if block == block_without_sum else x + shortcut)
    return keras.Model(images, layers.Dense(1000)(layers.GlobalAveragePooling2D()(x)))


def port(folder):
    """Returns the comparison that shows the mistake, and the true port's error on a new batch."""
    old = paddle.vision.models.resnet18()
    tlx_optim.load(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), None, old)
    old.eval()
    tlx_optim.export(folder / "resnet18.pdparams", old)

    def run_old(images):
        return old(paddle.to_tensor(images.transpose(0, 3, 1, 2)))

    batch, unseen = np.random.default_rng(0).normal(size=(2, 1, 224, 224, 3)).astype("float32")
    checkpoint = folder / "resnet18.safetensors"
    tlx_optim.save(checkpoint, None, old, probe=lambda: run_old(batch))

    wrong = keras_resnet18(block_without_sum=3)
    comparison = tlx_optim.compare(checkpoint, wrong, lambda: wrong(batch))
    comparison.plot(folder / "comparison.png")

    new = keras_resnet18()
    tlx_optim.load(checkpoint, None, new, probe=lambda: new(batch))
    new.save(folder / "resnet18.keras")
    expected = run_old(unseen).numpy()
    return comparison, np.abs(new(unseen) - expected).max() / np.abs(expected).max()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("ported"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    comparison, error = port(folder)
    print(comparison)
    print(f"\nWith the sum in place, Keras is within {error:.1e} of Paddle on a new batch.")
