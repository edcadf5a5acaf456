"""Keras 3's models and optimizers, whichever of TensorFlow, torch and JAX runs them."""
