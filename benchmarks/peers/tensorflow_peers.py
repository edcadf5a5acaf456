import keras
import tensorflow as tf


def _step(name, weights, grads, xla):
    variables = [keras.Variable(array) for array in weights]
    tensors = [tf.constant(array) for array in grads]
    if name == "Momentum":
        optimizer = keras.optimizers.SGD(1e-3, momentum=0.9)
    else:
        optimizer = getattr(keras.optimizers, name)(1e-3)
    optimizer.build(variables)

    @tf.function(jit_compile=xla, autograph=False)
    def apply(tensors):
        optimizer.apply(tensors, variables)

    return lambda: apply(tensors)


def modes(name, weights, grads):
    if name == "Adan":
        return {}
    return {"graph": _step(name, weights, grads, False), "XLA": _step(name, weights, grads, True)}


def wait():
    pass
