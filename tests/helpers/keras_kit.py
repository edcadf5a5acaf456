"""The problem of trainer_kit.py as a Keras model, on whichever backend Keras has."""

import keras

from tests.helpers.trainer_kit import (
    START,
    X,
    Y,
)


def keras_model(**layer):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, **layer)])
    model.set_weights(START)
    return model


def fit(model, *callbacks, epochs=1):
    data = X.reshape(-1, 3), Y.reshape(-1, 2)
    model.fit(*data, 4, epochs, verbose=0, shuffle=False, callbacks=list(callbacks))


ENGINE = keras.backend.backend()
