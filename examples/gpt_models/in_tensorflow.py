import keras
import tensorflow as tf
from keras import layers, ops


class Block(keras.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1 = layers.LayerNormalization(epsilon=1e-5)
        self.qkv = layers.Dense(3 * width, use_bias=False)
        self.out = layers.Dense(width, use_bias=False)
        self.norm2 = layers.LayerNormalization(epsilon=1e-5)
        self.up = layers.Dense(4 * width, activation="gelu", use_bias=False)
        self.down = layers.Dense(width, use_bias=False)

    def call(self, x):
        qkv = ops.reshape(self.qkv(self.norm1(x)), (*x.shape[:2], 3, self.heads, -1))
        mixed = ops.dot_product_attention(*ops.unstack(qkv, axis=2), is_causal=True)
        x = x + self.out(ops.reshape(mixed, x.shape))
        return x + self.down(self.up(self.norm2(x)))


class GPT(keras.Model):
    def __init__(self, characters, context, width, depth, heads):
        super().__init__()
        self.tokens = layers.Embedding(characters, width)
        self.positions = layers.Embedding(context, width)
        self.blocks = [Block(width, heads) for _ in range(depth)]
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        self.head = layers.Dense(characters, use_bias=False)

    def call(self, tokens):
        x = self.tokens(tokens) + self.positions(ops.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def build(characters, context, width, depth, heads):
    model = GPT(characters, context, width, depth, heads)
    model(ops.zeros((1, context), "int64"))  # Keras makes the weights in the first call.
    return model


def loss(model, tokens, targets):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, model(tokens)))
