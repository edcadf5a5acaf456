import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 3, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.fc1 = nn.Linear(8 * 6 * 6, 32)
        self.fc2 = nn.Linear(32, 32)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        x = self.norm(self.conv(x)).tanh().flatten(1)
        return self.head(self.fc2(self.fc1(x).tanh()).tanh())


def build():
    torch.manual_seed(0)
    model = Net()
    return model, list(model.parameters())


def loss(model, images, labels):
    return nn.functional.cross_entropy(model(torch.tensor(images)), torch.tensor(labels))


def predict(model, images):
    return model.eval()(torch.tensor(images)).argmax(1).numpy()
