"""Importing this lets `keras.saving.load_model` rebuild an optimizer from `to_native`."""

from tlx_optim.adapters.keras.trainer import KerasOptimizer

__all__ = ["KerasOptimizer"]
