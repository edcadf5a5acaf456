"""ResNet-18, as in timm/resnet18.a1_in1k."""

from collections import OrderedDict


def _blocks(width):
    """The input channels, output channels and stride of each of the eight blocks."""
    channels = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return [(a, b, 1 if a == b else 2) for a, b in zip(channels, channels[1:])]


def torch_resnet18(width=64, classes=1000):
    """Channels first, with the names that timm and torchvision give to the weights."""
    from torch import nn

    def conv(inputs, outputs, kernel, stride=1):
        return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
            self.conv2, self.bn2 = conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
            self.relu = nn.ReLU(inplace=True)
            self.downsample = None
            if stride > 1:
                self.downsample = nn.Sequential(
                    conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
                )

        def forward(self, x):
            # In place, as in the originals: what a hook saw is overwritten afterwards.
            y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
            y += x if self.downsample is None else self.downsample(x)
            return self.relu(y)

    blocks = [Block(*sizes) for sizes in _blocks(width)]
    return nn.Sequential(
        OrderedDict(
            conv1=conv(3, width, 7, 2),
            bn1=nn.BatchNorm2d(width),
            relu=nn.ReLU(inplace=True),
            maxpool=nn.MaxPool2d(3, 2, padding=1),
            **{f"layer{i + 1}": nn.Sequential(*blocks[2 * i : 2 * i + 2]) for i in range(4)},
            avgpool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(8 * width, classes),
        )
    )


def keras_resnet18(
    size=224,
    width=64,
    classes=1000,
    shortcut_first=False,
    eps=1e-5,
    same_padding=False,
    drop_residual=None,
):
    """Channels last, with unnamed layers.

    `shortcut_first` makes and calls each downsampling branch before the main one, and changes no
    result. The rest are mistakes: another `eps`; `same_padding`, which pads the convolutions of
    stride 2 unevenly where a size is even; and `drop_residual`, the block (0 to 7) that lacks its
    sum. Blocks 2, 4 and 6 then lose their downsampling layers too, as nothing uses those.
    """
    import keras
    from keras import layers

    def conv_norm(x, filters, kernel, stride=1):
        padding = "same" if stride == 1 or same_padding else "valid"
        if padding == "valid" and kernel > 1:
            x = layers.ZeroPadding2D(kernel // 2)(x)
        x = layers.Conv2D(filters, kernel, stride, padding, use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=eps)(x)

    def main(x, filters, stride):
        return conv_norm(layers.ReLU()(conv_norm(x, filters, 3, stride)), filters, 3)

    def shortcut(x, filters, stride):
        return x if stride == 1 else conv_norm(x, filters, 1, stride)

    images = keras.Input((size, size, 3))
    x = layers.ReLU()(conv_norm(images, width, 7, 2))
    # Zeros are as good as minus infinity after a ReLU.
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for i, (_, filters, stride) in enumerate(_blocks(width)):
        if i == drop_residual:
            x = main(x, filters, stride)
        else:
            branches = (shortcut, main) if shortcut_first else (main, shortcut)
            x = layers.Add()([branch(x, filters, stride) for branch in branches])
        x = layers.ReLU()(x)
    return keras.Model(images, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))
