"""The path by which saved models and scripts know `tlx_optim.keras`."""

from tlx_optim.adapters.keras.trainer import KerasOptimizer

wrap = KerasOptimizer
