import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 3, bias=False)
        self.norm = nn.BatchNorm(8)
        self.fc1 = nn.Linear(6 * 6 * 8, 32)
        self.fc2 = nn.Linear(32, 32)
        self.head = nn.Linear(32, 10)

    def __call__(self, images):
        x = mx.tanh(self.norm(self.conv(images.transpose(0, 2, 3, 1))))
        x = mx.tanh(self.fc1(x.flatten(1)))
        return self.head(mx.tanh(self.fc2(x)))


def build():
    model = Net()
    return model, [array for _, array in tree_flatten(model.trainable_parameters())]


def loss(model, images, labels):
    return nn.losses.cross_entropy(model(mx.array(images)), mx.array(labels), reduction="mean")


def predict(model, images):
    model.eval()
    return np.array(model(mx.array(images)).argmax(1))
