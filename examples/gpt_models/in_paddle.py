import paddle
from paddle import nn
from paddle.nn import functional


class Block(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias_attr=False)
        self.out = nn.Linear(width, width, bias_attr=False)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width, bias_attr=False)
        self.down = nn.Linear(4 * width, width, bias_attr=False)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).reshape([*x.shape[:2], 3, self.heads, -1]).unbind(2)
        # Paddle 3.2 has is_causal only on a GPU.
        mask = paddle.triu(paddle.full([1, 1, x.shape[1], x.shape[1]], -1e9), 1)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.out(mixed.reshape(x.shape))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class GPT(nn.Layer):
    def __init__(self, characters, context, width, depth, heads):
        super().__init__()
        self.tokens = nn.Embedding(characters, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(depth)])
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, characters, bias_attr=False)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(paddle.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


build = GPT


def loss(model, tokens, targets):
    return functional.cross_entropy(model(paddle.to_tensor(tokens)), paddle.to_tensor(targets))
