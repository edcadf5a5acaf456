import numpy as np
from mindspore import Tensor, nn, ops


class Block(nn.Cell):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm([width], epsilon=1e-5)
        self.qkv = nn.Dense(width, 3 * width, has_bias=False)
        self.out = nn.Dense(width, width, has_bias=False)
        self.norm2 = nn.LayerNorm([width], epsilon=1e-5)
        self.up = nn.Dense(width, 4 * width, has_bias=False)
        self.down = nn.Dense(4 * width, width, has_bias=False)

    def construct(self, x):
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm1(x)).reshape(batch, length, 3, self.heads, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4).unbind(0)
        future = Tensor(np.triu(np.full((length, length), -1e9, "float32"), 1))
        mixed = ops.softmax(q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5 + future) @ v
        x = x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))
        return x + self.down(ops.gelu(self.up(self.norm2(x))))


class GPT(nn.Cell):
    def __init__(self, characters, context, width, depth, heads):
        super().__init__()
        self.tokens = nn.Embedding(characters, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.SequentialCell([Block(width, heads) for _ in range(depth)])
        self.norm = nn.LayerNorm([width], epsilon=1e-5)
        self.head = nn.Dense(width, characters, has_bias=False)

    def construct(self, tokens):
        x = self.tokens(tokens) + self.positions(ops.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


build = GPT


def loss(model, tokens, targets):
    logits = model(Tensor(tokens)).reshape(targets.size, -1)
    return ops.cross_entropy(logits, Tensor(targets.ravel().astype("int32")))
