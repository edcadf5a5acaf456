"""GPT-2 without dropout, from a transformers GPT2Config: ids (batch, time) to logits.

`exact_gelu` is a mistake: GPT-2 was trained with the tanh approximation.
"""

from functools import partial


def keras_gpt2(config, exact_gelu=False):
    """A subclassed model, already built, around Keras's own attention layer."""
    import keras
    from keras import layers, ops

    width, heads = config.n_embd, config.n_head
    norm = partial(layers.LayerNormalization, epsilon=config.layer_norm_epsilon)

    def gelu(x):
        return keras.activations.gelu(x, approximate=not exact_gelu)

    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.before_mixing, self.before_widening = norm(), norm()
            self.mix = layers.MultiHeadAttention(heads, width // heads)
            self.widen = layers.Dense(config.n_inner or 4 * width, activation=gelu)
            self.narrow = layers.Dense(width)

        def call(self, x):
            y = self.before_mixing(x)
            x = x + self.mix(y, y, use_causal_mask=True)
            return x + self.narrow(self.widen(self.before_widening(x)))

    class Decoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = layers.Embedding(config.vocab_size, width)
            self.places = layers.Embedding(config.n_positions, width)
            self.blocks = [Block() for _ in range(config.n_layer)]
            self.last = norm()

        def call(self, ids):
            x = self.words(ids) + self.places(ops.arange(ops.shape(ids)[1])[None])
            for block in self.blocks:
                x = block(x)
            return ops.matmul(self.last(x), ops.transpose(self.words.embeddings))

    model = Decoder()
    model(ops.zeros((1, 2), "int32"))
    return model


def paddle_gpt2(config, exact_gelu=False):
    """With three projections whose names, shapes and order do not tell their roles."""
    import paddle
    from paddle import nn

    width, heads = config.n_embd, config.n_head
    inner = config.n_inner or 4 * width
    norm = partial(nn.LayerNorm, width, epsilon=config.layer_norm_epsilon)

    class Block(nn.Layer):
        def __init__(self):
            super().__init__()
            self.before_mixing, self.before_widening = norm(), norm()
            self.a, self.b, self.c, self.d = (nn.Linear(width, width) for _ in range(4))
            self.widen, self.narrow = nn.Linear(width, inner), nn.Linear(inner, width)
            self.bend = nn.GELU(approximate=not exact_gelu)

        def forward(self, x, mask):
            y = self.before_mixing(x)
            value, query, key = (
                layer(y).reshape([0, 0, heads, -1]).transpose([0, 2, 1, 3])
                for layer in (self.a, self.b, self.c)
            )
            scores = paddle.matmul(query, key, transpose_y=True) * (width // heads) ** -0.5
            y = nn.functional.softmax(scores + mask) @ value
            x = x + self.d(y.transpose([0, 2, 1, 3]).flatten(2))
            return x + self.narrow(self.bend(self.widen(self.before_widening(x))))

    class Decoder(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(config.vocab_size, width)
            self.places = nn.Embedding(config.n_positions, width)
            self.blocks = nn.LayerList(Block() for _ in range(config.n_layer))
            self.last = norm()

        def forward(self, ids):
            time = ids.shape[1]
            x = self.words(ids) + self.places(paddle.arange(time)[None])
            mask = paddle.triu(paddle.full([time, time], float("-inf")), 1)
            for block in self.blocks:
                x = block(x, mask)
            return paddle.matmul(self.last(x), self.words.weight, transpose_y=True)

    return Decoder()
