"""Keras on torch and on JAX. test_keras_backends.py runs these, with `KERAS_BACKEND` set."""
