"""MLX's layers."""

from tlx_optim.layers import layer_settings as settings
from tlx_optim.layers.roles import WEIGHT
from tlx_optim.layers.table import Row, Table
from tlx_optim.layers.tables.torch import AFFINE

_ROWS = [
    Row("Linear", "dense", AFFINE),
    Row("Embedding", "embedding", {"weight": WEIGHT}, settings.plain_embedding),
]
MLX = Table("mlx.nn", _ROWS)
