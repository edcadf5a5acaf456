import keras
import tensorflow as tf
from keras import layers


def build():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(8, 3, use_bias=False, name="conv"),
            layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name="norm"),
            layers.Activation("tanh"),
            layers.Flatten(),
            layers.Dense(32, activation="tanh", name="fc1"),
            layers.Dense(32, activation="tanh", name="fc2"),
            layers.Dense(10, name="head"),
        ]
    )
    return model, model.trainable_weights


def loss(model, images, labels):
    logits = model(images.transpose(0, 2, 3, 1), training=True)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def predict(model, images):
    return model(images.transpose(0, 2, 3, 1)).numpy().argmax(1)
