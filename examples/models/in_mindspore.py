from mindspore import Tensor, nn, ops


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        # These layers have no names of their own, so they are matched by order and kind.
        self.features = nn.SequentialCell(
            nn.Conv2d(1, 8, 3, pad_mode="valid"), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten()
        )
        self.fc1 = nn.Dense(8 * 6 * 6, 32, activation="tanh")
        self.fc2 = nn.Dense(32, 32, activation="tanh")
        self.head = nn.Dense(32, 10)

    def construct(self, x):
        return self.head(self.fc2(self.fc1(self.features(x))))


def build():
    model = Net().set_train()
    return model, model.trainable_params()


def loss(model, images, labels):
    return ops.cross_entropy(model(Tensor(images)), Tensor(labels.astype("int32")))


def predict(model, images):
    return model.set_train(False)(Tensor(images)).asnumpy().argmax(1)
