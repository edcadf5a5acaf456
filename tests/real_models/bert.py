"""BERT without dropout, from a transformers BertConfig.

The models take ids (batch, time), with no padding and every token of type 0, and return the last
hidden state and the pooled output.
"""

from functools import partial


def keras_bert(config):
    """A subclassed model, already built, with one Dense for query, key and value."""
    import keras
    from keras import layers, ops

    width, heads = config.hidden_size, config.num_attention_heads
    norm = partial(layers.LayerNormalization, epsilon=config.layer_norm_eps)

    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.spread, self.gather = layers.Dense(3 * width), layers.Dense(width)
            self.widen = layers.Dense(config.intermediate_size, activation="gelu")
            self.narrow = layers.Dense(width)
            self.after_mixing, self.after_narrowing = norm(), norm()

        def call(self, x):
            fused = ops.reshape(self.spread(x), (*ops.shape(x)[:2], 3, heads, width // heads))
            query, key, value = ops.unstack(fused, axis=2)
            scores = ops.einsum("bqhd,bkhd->bhqk", query, key) * (width // heads) ** -0.5
            y = ops.einsum("bhqk,bkhd->bqhd", ops.softmax(scores), value)
            x = self.after_mixing(x + self.gather(ops.reshape(y, ops.shape(x))))
            return self.after_narrowing(x + self.narrow(self.widen(x)))

    class Encoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = layers.Embedding(config.vocab_size, width)
            self.places = layers.Embedding(config.max_position_embeddings, width)
            self.segments = layers.Embedding(config.type_vocab_size, width)
            self.first = norm()
            self.blocks = [Block() for _ in range(config.num_hidden_layers)]
            self.sentence = layers.Dense(width, activation="tanh")

        def call(self, ids):
            x = self.words(ids) + self.places(ops.arange(ops.shape(ids)[1])[None])
            x = self.first(x + self.segments(ops.zeros_like(ids)))
            for block in self.blocks:
                x = block(x)
            return x, self.sentence(x[:, 0])

    model = Encoder()
    model(ops.zeros((1, 2), "int32"))
    return model


def paddle_bert(config):
    """Around Paddle's own encoder layer."""
    import paddle
    from paddle import nn

    width, eps = config.hidden_size, config.layer_norm_eps
    block = partial(
        nn.TransformerEncoderLayer,
        width,
        config.num_attention_heads,
        config.intermediate_size,
        dropout=0.0,
        activation="gelu",
        layer_norm_eps=eps,
    )

    class Encoder(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(config.vocab_size, width)
            self.places = nn.Embedding(config.max_position_embeddings, width)
            self.segments = nn.Embedding(config.type_vocab_size, width)
            self.first = nn.LayerNorm(width, epsilon=eps)
            self.blocks = nn.Sequential(*(block() for _ in range(config.num_hidden_layers)))
            self.sentence = nn.Linear(width, width)

        def forward(self, ids):
            x = self.words(ids) + self.places(paddle.arange(ids.shape[1])[None])
            x = self.blocks(self.first(x + self.segments(paddle.zeros_like(ids))))
            return x, paddle.tanh(self.sentence(x[:, 0]))

    return Encoder()
