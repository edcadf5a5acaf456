import jittor as jt
from jittor import nn


class Net(nn.Module):
    def __init__(self):
        self.conv = nn.Conv2d(1, 8, 3, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.fc1 = nn.Linear(8 * 6 * 6, 32)
        self.fc2 = nn.Linear(32, 32)
        self.head = nn.Linear(32, 10)

    def execute(self, x):
        x = self.norm(self.conv(x)).tanh().flatten(1)
        return self.head(self.fc2(self.fc1(x).tanh()).tanh())


def build():
    model = Net()
    return model, [weight for weight in model.parameters() if not weight.is_stop_grad()]


def loss(model, images, labels):
    return nn.cross_entropy_loss(model(jt.array(images)), jt.array(labels))


def predict(model, images):
    return model.eval()(jt.array(images)).numpy().argmax(1)
