"""Models of text together with speech or images."""

import numpy as np
import torch

from tests.real_models.keras_hub_pairs import text, vision
from tests.real_models.keras_hub_pairs.pair import Architecture, Task
from tests.real_models.keras_hub_pairs.text import (
    BLOCKS,
    INNER,
    POSITIONS,
    VOCABULARY,
    WIDTH,
    both_sequences,
    by_hand,
    token_inputs,
    tokens,
)
from tests.real_models.keras_hub_pairs.vision import SIDE, channels_first, pictures

#: The token that stands for a part of an image, and the one that ends a caption.
IMAGE, END = VOCABULARY - 2, VOCABULARY - 1


def _captioned(rng, side=SIDE):
    return {"images": pictures(rng, side), "ids": tokens(rng)}


def _with_end(rng):
    batch = _captioned(rng)
    batch["ids"][:, -2:] = 2, END  # MetaCLIP 2 pools at the token 2, and CLIP at the largest.
    return batch


def _with_image(ids, count, start):
    """Returns `ids` with `count` places for an image from `start` on."""
    return np.insert(np.asarray(ids), [start] * count, IMAGE, axis=1)


def _speech(name, shape, to_source):
    return Task(
        lambda rng: {"sound": rng.normal(size=shape).astype("float32"), "ids": tokens(rng)},
        lambda model, sound, ids: both_sequences(
            model(to_source(sound), decoder_input_ids=ids.long(), use_cache=False)
        ),
        lambda model, sound, ids: both_sequences(
            model(
                token_inputs(model, np.ones(shape[:2], "int32"), "encoder_")
                | token_inputs(model, ids, "decoder_")
                | {name: sound}
            )
        ),
    )


SIMILARITIES = Task(
    _with_end,
    lambda model, images, ids: (model(ids.long(), channels_first(images)).logits_per_image,),
    lambda model, images, ids: (model({"images": images, "token_ids": ids})["vision_logits"],),
)
TOWERS = {
    "text_config": text.ENCODER | {"max_position_embeddings": 12},
    "vision_config": vision.PATCHES,
}


def _towers(family, **options):
    def build(hub):
        images = getattr(hub.models, f"{family}VisionEncoder")(**vision.ENCODER)
        texts = getattr(hub.models, f"{family}TextEncoder")(
            **text.HEADS, embedding_dim=WIDTH, max_sequence_length=12
        )
        # keras-hub keeps 0, 1, 2, ... in a weight that starts as zeros. transformers stores none.
        for weight in (*images.weights, *texts.weights):
            if weight.name == "position_ids":
                weight.assign(np.arange(weight.shape[1])[None])
        return getattr(hub.models, f"{family}Backbone")(images, texts, **options)

    return build


def _prompted(count, start, **types):
    """Returns how to run a language model of transformers on a text with an image in it."""

    def source(model, images, ids):
        ids = torch.tensor(_with_image(ids, count, start)).long()
        more = {name: kind(ids).long() for name, kind in types.items()}
        return (model(input_ids=ids, pixel_values=channels_first(images), **more).logits,)

    return source


def _image_places(ids):
    """keras-hub's Gemma 3 takes the place 0 for padding, so the image starts at 1."""
    return np.tile(np.arange(1, 5, dtype="int32"), (len(ids), 1))


def _gemma3(model, images, ids):
    ids = _with_image(ids, 4, 1)
    inputs = token_inputs(model, ids)
    inputs |= {"vision_indices": _image_places(ids), "vision_mask": ids == IMAGE}
    return (model.token_embedding(model(inputs | {"images": images[:, None]}), reverse=True),)


def _paligemma(model, images, ids):
    answer = np.zeros_like(ids) + (np.arange(ids.shape[1]) >= 6)
    hidden = model(token_inputs(model, ids) | {"images": images, "response_mask": answer})
    return (model.token_embedding(hidden, reverse=True),)


def _blip2(model, images, ids):
    hidden = model(token_inputs(model, ids) | {"images": images})
    return (model.token_embedding(hidden, reverse=True),)


def _t5gemma2_batch(rng):
    batch = _captioned(rng) | {"answer": tokens(rng, 9)}
    batch["ids"][:, 1] = batch["answer"][:, 3] = END  # It has an embedding of its own.
    return batch


def _t5gemma2_source(model, images, ids, answer):
    ids = torch.tensor(_with_image(ids, 4, 1)).long()
    inputs = {"pixel_values": channels_first(images), "decoder_input_ids": answer.long()}
    return both_sequences(model(input_ids=ids, **inputs, use_cache=False))


def _t5gemma2_target(model, images, ids, answer):
    inputs = token_inputs(model, _with_image(ids, 4, 1), "encoder_")
    inputs |= {"images": images[:, None], "vision_indices": _image_places(ids)}
    return both_sequences(model(inputs | token_inputs(model, answer, "decoder_")))


def _in_vision_model(key):
    return key.replace("vision_tower.", "vision_tower.vision_model.")


# 8 by 8 patches, which Gemma 3 pools into 4 tokens.
GEMMA3_IMAGES = {
    "vision_config": vision.PATCHES | {"patch_size": 2, "vision_use_head": False},
    "mm_tokens_per_image": 4,
    "image_token_index": IMAGE,
    "eoi_token_index": END,
}
T5GEMMA2 = text.GEMMA2 | text.LONG_WINDOW
OPT = text.PAIRS["opt"].config | {"model_type": "opt"}

PAIRS = {
    "blip-2": Architecture(
        "blip2",
        "Blip2ForConditionalGeneration",
        {"vision_config": vision.PATCHES, "qformer_config": BLOCKS, "text_config": OPT}
        | {"num_query_tokens": 3, "image_token_index": IMAGE},
        Task(_captioned, _prompted(3, 0), _blip2),
    ),
    "clip": Architecture(
        "clip",
        "CLIPModel",
        TOWERS | {"projection_dim": 20},
        SIMILARITIES,
        _towers("CLIP", projection_dim=20),
        allow=("eps",),
        remark="keras-hub fixes the eps of one norm at 1e-6, and of the others at 1e-5.",
    ),
    "gemma3": Architecture(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        GEMMA3_IMAGES | {"text_config": text.GEMMA3},
        Task(_captioned, _prompted(4, 1, token_type_ids=lambda ids: ids == IMAGE), _gemma3),
        hub_key=_in_vision_model,
    ),
    "metaclip_2": Architecture(
        "metaclip_2", "MetaClip2Model", TOWERS | {"projection_dim": 20}, SIMILARITIES
    ),
    "moonshine": Architecture(
        "moonshine",
        "MoonshineModel",
        {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
        | {"encoder_num_hidden_layers": 2, "encoder_num_attention_heads": 4}
        | {"decoder_num_hidden_layers": 2, "decoder_num_attention_heads": 4}
        | {"partial_rotary_factor": 0.5},
        _speech("encoder_input_values", (2, 3200, 1), lambda sound: sound[..., 0]),
        by_hand(
            "MoonshineBackbone",
            {"vocabulary_size": VOCABULARY, "filter_dim": WIDTH, "hidden_dim": WIDTH},
            intermediate_dim=INNER,
            feedforward_expansion_factor=2,
            encoder_num_layers=2,
            decoder_num_layers=2,
            encoder_num_heads=4,
            decoder_num_heads=4,
            partial_rotary_factor=0.5,
        ),
    ),
    "paligemma": Architecture(
        "pali_gemma",
        "PaliGemmaForConditionalGeneration",
        {
            "vision_config": vision.PATCHES | {"vision_use_head": False},
            "text_config": text.WIDE_HEADS | {"model_type": "gemma"},
            "image_token_index": IMAGE,
            "projection_dim": WIDTH,
            "hidden_size": WIDTH,
        },
        Task(
            _captioned,
            _prompted(16, 0, token_type_ids=lambda ids: torch.ones_like(ids).cumsum(1) > 16 + 6),
            _paligemma,
        ),
        preset={"vocabulary_size": VOCABULARY},
        hub_key=_in_vision_model,
    ),
    "siglip": Architecture("siglip", "SiglipModel", TOWERS, SIMILARITIES, _towers("SigLIP")),
    "t5gemma2": Architecture(
        "t5gemma2",
        "T5Gemma2Model",
        {"encoder": GEMMA3_IMAGES | {"text_config": T5GEMMA2}, "decoder": T5GEMMA2}
        | {"image_token_index": IMAGE},
        Task(
            _t5gemma2_batch,
            _t5gemma2_source,
            _t5gemma2_target,
        ),
        preset={"global_rope_scaling_factor": 1.0, "encoder_global_rope_scaling_factor": 1.0},
        hub_key=_in_vision_model,
    ),
    "whisper": Architecture(
        "whisper",
        "WhisperModel",
        text.SEQ2SEQ
        | {"num_mel_bins": 10, "max_source_positions": 14, "max_target_positions": POSITIONS},
        _speech("encoder_features", (2, 28, 10), lambda sound: sound.mT),
        by_hand(
            "WhisperBackbone",
            text.HEADS,
            num_mels=10,
            max_encoder_sequence_length=28,
            max_decoder_sequence_length=POSITIONS,
        ),
    ),
}
