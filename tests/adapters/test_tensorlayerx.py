"""TensorLayerX's modules and trainers, on TensorFlow: its other backends no longer import."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tlx_optim
from tests.helpers.trainer_kit import START, X, Y, adan, assert_same, own_loop


def linear(tlx):
    model = tlx.nn.Linear(2, in_features=3)
    for weight, start in zip(model.trainable_weights, START):
        weight.assign(start)
    return model


def squared_error(output, target):
    return tlx_optim.get_backend("tensorflow").math.sum((output - target) ** 2) / Y[0].size


def test_train_one_step(tlx):
    model = linear(tlx)
    optimizer = adan(model.trainable_weights)
    with_loss = tlx.model.WithLoss(model, squared_error)
    step = tlx.model.TrainOneStep(with_loss, optimizer, model.trainable_weights)
    for x, y in zip(X, Y):
        step(x, y)
        optimizer.lr.step()
    assert_same(tlx_optim.get_backend("tensorflow"), model.trainable_weights, own_loop())


@pytest.mark.parametrize("has_params", [False, True])
def test_model_train_with_a_resume(tlx, has_params, tmp_path):
    def train(model, optimizer):
        unused = SimpleNamespace(update=lambda *_: None, result=float, reset=float)
        trainer = tlx.model.Model(model, squared_error, optimizer, metrics=unused)
        trainer.train(1, [(x, y) for x, y in zip(X, Y)])

    def new():
        model = linear(tlx)
        return tlx_optim.Adam(0.1, params=model if has_params else None), model

    optimizer, model = new()
    train(model, optimizer)
    tlx_optim.save(tmp_path / "run", optimizer, model)
    optimizer, model = new()
    tlx_optim.load(tmp_path / "run", optimizer, model)
    train(model, optimizer)
    wanted = own_loop(lambda weights: tlx_optim.Adam(0.1), epochs=2)
    assert_same(tlx_optim.get_backend("tensorflow"), model.trainable_weights, wanted)


def test_params_are_its_trainable_weights(tlx):
    class Net(tlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = tlx.nn.ModuleList([tlx.nn.Linear(2, in_features=2) for _ in range(2)])
            self.norm = tlx.nn.BatchNorm1d(num_features=2)
            self.memory = tlx.nn.LSTM(2, 2)
            self.rest = tlx.nn.Sequential([tlx.nn.ReLU(), tlx.nn.Dropout(), tlx.nn.Flatten()])
            self.scale = tlx.nn.Parameter(tlx.ones([2]))

    model = Net()
    optimizer = tlx_optim.AdamW(params=tlx_optim.groups(model, {"*.biases": {"lr_scale": 2}}))
    rest, biases = (group["params"] for group in optimizer.param_groups)
    assert sorted(map(id, [*rest, *biases])) == sorted(map(id, model.trainable_weights))
    assert list(map(id, biases)) == [id(block.biases) for block in model.blocks]
    with pytest.raises(ValueError, match="Linear has no weights yet"):
        tlx_optim.Adam(params=tlx.nn.Sequential([Net(), tlx.nn.Linear(2)]))


def convolutions(nn):
    return [
        nn.Conv2d(4, 3, padding="VALID", in_channels=2),
        nn.BatchNorm2d(num_features=4),
        nn.GroupConv2d(6, (2, 2), n_group=2, padding="VALID", in_channels=4),
        nn.ConvTranspose2d(3, 2, padding="VALID", in_channels=6),
        nn.Flatten(),
        nn.Linear(5, in_features=3 * 3 * 3),
    ], [
        torch.nn.Conv2d(2, 4, 3),
        torch.nn.BatchNorm2d(4),
        torch.nn.Conv2d(4, 6, 2, groups=2),
        torch.nn.ConvTranspose2d(6, 3, 2),
        torch.nn.Flatten(),
        torch.nn.Linear(3 * 3 * 3, 5),
    ]


def text(nn):
    ours = [nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, in_features=4)]
    return ours, [torch.nn.Embedding(7, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 4)]


@pytest.mark.parametrize("layers", [convolutions, text])
def test_a_torch_checkpoint_gives_the_same_outputs(tlx, layers, tmp_path):
    torch.manual_seed(0)
    ours, theirs = layers(tlx.nn)
    model, source = tlx.nn.Sequential(ours), torch.nn.Sequential(*theirs).eval()
    for tensor in source.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.1)
    x = torch.randn(2, 2, 5, 5) if layers is convolutions else torch.randint(7, (2, 3))
    inputs = tlx.convert_to_tensor((x.movedim(1, -1) if x.ndim == 4 else x).numpy())
    model.set_eval()
    model(inputs)
    tlx_optim.save(tmp_path / "run", None, source)
    layouts = {"5": tlx_optim.Layout.after_flatten(3, channels_last=True)} if x.ndim == 4 else None
    tlx_optim.load(tmp_path / "run", None, model, layouts=layouts)
    np.testing.assert_allclose(model(inputs), source(x).detach(), rtol=1e-4)
