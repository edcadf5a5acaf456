import jittor as jt
import numpy as np
from jittor import nn


class Block(nn.Module):
    def __init__(self, width, heads):
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def execute(self, x):
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm1(x)).reshape(batch, length, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        future = jt.array(np.triu(np.full((length, length), -1e9, "float32"), 1))
        mixed = nn.softmax(q @ k.transpose(2, 3) * q.shape[-1] ** -0.5 + future, -1) @ v
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(nn.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, characters, context, width, depth, heads):
        self.tokens = nn.Embedding(characters, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(depth)])
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, characters, bias=False)

    def execute(self, tokens):
        x = self.tokens(tokens) + self.positions(jt.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


build = GPT


def loss(model, tokens, targets):
    logits = model(jt.array(tokens)).reshape(targets.size, -1)
    return nn.cross_entropy_loss(logits, jt.array(targets.ravel()))
