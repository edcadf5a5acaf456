"""Every architecture that both transformers and keras-hub have, by transformers' name for it."""

from tests.real_models.keras_hub_pairs import multimodal, text, vision

PAIRS = text.PAIRS | vision.PAIRS | multimodal.PAIRS

_NOT_IN_TRANSFORMERS = (
    "basnet cspnet deeplab_v3 densenet edrec flux mobilenetv5 parseq retinanet rqvae "
    "stable_diffusion_3 vae vgg xception"
)
#: Why each other folder of `keras_hub.src.models` has no pair.
UNPAIRED = dict.fromkeys(_NOT_IN_TRANSFORMERS.split(), "transformers has no such model.") | {
    "llama": "It is the base class of llama3, which has a pair.",
    "mobilenet": "It is MobileNetV3, and transformers has V1 and V2.",
    "roformer_v2": "transformers has the first RoFormer, whose norms and biases V2 drops.",
    "rwkv7": "transformers has RWKV-4.",
}
