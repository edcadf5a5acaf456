"""Every architecture that both transformers and keras-hub have, by transformers' name for it."""

from tests.real_models.keras_hub_pairs import text

PAIRS = text.PAIRS
