"""One model with most kinds of layer, written in each framework, and each one's own files.

Each model takes ids (batch, 5) and gives (batch, 3).
"""

import numpy as np

import tlx_optim
from tlx_optim.checkpoint.contents import contents_of

IDS = np.random.default_rng(0).integers(0, 8, (2, 5))


def in_torch():
    import torch
    from torch import nn

    class Zoo(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.norm = nn.Embedding(8, 8), nn.LayerNorm(8)
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            self.conv, self.bn, self.bend = nn.Conv1d(8, 6, 3), nn.BatchNorm1d(6), nn.PReLU(6)
            self.lstm = nn.LSTM(6, 4, batch_first=True, bidirectional=True)
            self.gated = nn.GRU(8, 8, batch_first=True)
            self.mix, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 3)

        def forward(self, ids):
            x = self.norm(self.words(torch.tensor(ids)))
            x = self.attention(x, x, x)[0].transpose(1, 2)
            x = self.bend(self.bn(self.conv(x))).transpose(1, 2)
            return self.head(self.mix(self.gated(self.lstm(x)[0])[0][:, -1])).detach()

    return Zoo().eval()


def in_paddle():
    import paddle
    from paddle import nn

    class Zoo(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.norm = nn.Embedding(8, 8), nn.LayerNorm(8)
            self.attention = nn.MultiHeadAttention(8, 2)
            self.conv, self.bn, self.bend = nn.Conv1D(8, 6, 3), nn.BatchNorm1D(6), nn.PReLU(6)
            self.lstm, self.gated = nn.LSTM(6, 4, direction="bidirect"), nn.GRU(8, 8)
            self.mix, self.head = nn.Linear(8, 8, bias_attr=False), nn.Linear(8, 3)

        def forward(self, ids):
            x = self.attention(self.norm(self.words(paddle.to_tensor(ids)))).transpose([0, 2, 1])
            x = self.bend(self.bn(self.conv(x))).transpose([0, 2, 1])
            return self.head(self.mix(self.gated(self.lstm(x)[0])[0][:, -1]))

    model = Zoo()
    model.eval()
    return model


def in_mindspore():
    import mindspore
    from mindspore import nn

    class Zoo(nn.Cell):
        def __init__(self):
            super().__init__()
            self.words, self.norm = nn.Embedding(8, 8), nn.LayerNorm((8,), epsilon=1e-5)
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            self.conv = nn.Conv1d(8, 6, 3, pad_mode="valid", has_bias=True)
            self.bn, self.bend = nn.BatchNorm1d(6), nn.PReLU(6)
            self.lstm = nn.LSTM(6, 4, batch_first=True, bidirectional=True)
            self.gated = nn.GRU(8, 8, batch_first=True)
            self.mix, self.head = nn.Dense(8, 8, has_bias=False), nn.Dense(8, 3)

        def construct(self, ids):
            x = self.norm(self.words(mindspore.Tensor(ids)))
            x = self.attention(x, x, x)[0].transpose(0, 2, 1)
            x = self.bend(self.bn(self.conv(x))).transpose(0, 2, 1)
            return self.head(self.mix(self.gated(self.lstm(x)[0])[0][:, -1]))

    return Zoo().set_train(False)


def in_tensorflow(named=True):
    import keras
    from keras import layers

    def name(text):
        return {"name": text} if named else {}

    ids = keras.Input((5,), dtype="int64")
    x = layers.Embedding(8, 8, **name("words"))(ids)
    x = layers.LayerNormalization(epsilon=1e-5, **name("norm"))(x)
    x = layers.MultiHeadAttention(2, 4, **name("attention"))(x, x)
    x = layers.Conv1D(6, 3, **name("conv"))(x)
    x = layers.BatchNormalization(epsilon=1e-5, momentum=0.9, **name("bn"))(x)
    x = layers.PReLU(shared_axes=[1], **name("bend"))(x)
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True, unroll=True), **name("lstm"))(x)
    x = layers.GRU(8, unroll=True, **name("gated"))(x)
    x = layers.Dense(8, use_bias=False, **name("mix"))(x)
    return keras.Model(ids, layers.Dense(3, **name("head"))(x))


def randomised(model, seed):
    contents, rng = contents_of(model, None), np.random.default_rng(seed)
    for entry in contents.entries:
        if "float" in entry.dtype:
            value = rng.normal(0, 0.5, entry.model_shape).astype("float32")
            contents.write(entry, 1 + abs(value) if entry.role == "variance" else value)
    return model


def zoo(framework, seed, **options):
    tlx_optim.get_backend(framework)
    return randomised(globals()[f"in_{framework}"](**options), seed)


def output(model):
    return model(IDS).numpy()


def weights(model):
    contents = contents_of(model, None)
    return [contents.read(entry) for entry in contents.entries]


def framework_save(framework, model, path):
    if framework == "torch":
        import safetensors.torch
        import torch

        if path.suffix == ".safetensors":
            safetensors.torch.save_file(model.state_dict(), path)
        else:
            torch.save(
                model.state_dict(), path, _use_new_zipfile_serialization=path.suffix != ".bin"
            )
    elif framework == "paddle":
        import paddle

        paddle.save(model.state_dict(), str(path))
    elif framework == "mindspore":
        import mindspore

        mindspore.save_checkpoint(model, str(path), format=path.suffix[1:], crc_check=True)
    else:
        (model.save if path.suffix == ".keras" else model.save_weights)(path)
    return path


def framework_load(framework, model, path):
    """Every key must have a place, and every tensor a key."""
    is_plain = path.suffix == ".safetensors"
    if framework == "torch":
        import safetensors.torch
        import torch

        model.load_state_dict((safetensors.torch.load_file if is_plain else torch.load)(path))
    elif framework == "paddle":
        import paddle

        assert model.set_state_dict(paddle.load(str(path), safetensors=is_plain)) == ([], [])
    else:
        import mindspore

        saved = mindspore.load_checkpoint(str(path), format=path.suffix[1:])
        assert mindspore.load_param_into_net(model, saved, strict_load=True) == ([], [])
    return model
