import paddle
from paddle import nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(1, 8, 3, bias_attr=False)
        self.norm = nn.BatchNorm2D(8)
        self.fc1 = nn.Linear(8 * 6 * 6, 32)
        self.fc2 = nn.Linear(32, 32)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        x = self.norm(self.conv(x)).tanh().flatten(1)
        return self.head(self.fc2(self.fc1(x).tanh()).tanh())


def build():
    model = Net()
    return model, [weight for weight in model.parameters() if not weight.stop_gradient]


def loss(model, images, labels):
    return nn.functional.cross_entropy(model(paddle.to_tensor(images)), paddle.to_tensor(labels))


def predict(model, images):
    model.eval()
    return model(paddle.to_tensor(images)).numpy().argmax(1)
