"""Models of images and video."""

from operator import itemgetter

import numpy as np
from torch.nn.functional import interpolate

from tests.real_models.keras_hub_pairs.pair import Architecture, Task
from tests.real_models.keras_hub_pairs.text import BLOCKS, INNER, SIZES, WIDTH, by_hand

SIDE, PATCH = 16, 4


def pictures(rng, side=SIDE):
    """Returns a batch with channels last, as Keras takes it."""
    return rng.normal(size=(2, side, side, 3)).astype("float32")


def channels_first(images):
    return images.movedim(-1, -3)


def on_pictures(source, target=lambda model, images: model(images), side=SIDE):
    """`source` takes the one tensor to compare from the output of transformers' model."""
    return Task(
        lambda rng: {"images": pictures(rng, side)},
        lambda model, images: (source(model(channels_first(images))),),
        lambda model, images: (target(model, images),),
    )


def _tokens(output):
    return output.last_hidden_state


def _maps(output):
    return output.last_hidden_state.movedim(1, -1)


def _by_name(model, images):
    return model(dict.fromkeys(model.input, images))


TOKENS = on_pictures(_tokens)
NAMED_TOKENS = on_pictures(_tokens, _by_name)
MAPS = on_pictures(_maps, side=32)

PATCHES = BLOCKS | {"image_size": SIDE, "patch_size": PATCH}
VIT = PATCHES | {"layer_norm_eps": 1e-6}
DINOV2 = {key: x for key, x in PATCHES.items() if key != "intermediate_size"} | {"mlp_ratio": 2}
IMAGES = {"image_shape": (SIDE, SIDE, 3), "patch_size": PATCH}
ENCODER = SIZES | IMAGES | {"num_heads": 4}

MIT = {
    "num_encoder_blocks": 2,
    "depths": [2, 2],
    "sr_ratios": [2, 1],
    "hidden_sizes": [16, 24],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "num_attention_heads": [2, 4],
    "mlp_ratios": [4, 4],
    "decoder_hidden_size": 20,
    "hidden_act": "gelu_new",
}
MIT_EPS = "The blocks' eps is fixed at 1e-5 in transformers, and at 1e-6 in keras-hub."
_mit = by_hand(
    "MiTBackbone",
    {"layerwise_depths": [2, 2], "layerwise_num_heads": [2, 4], "layerwise_sr_ratios": [2, 1]},
    layerwise_patch_sizes=[7, 3],
    layerwise_strides=[4, 2],
    hidden_dims=[16, 24],
    num_layers=2,
    max_drop_path_rate=0.0,
    image_shape=(32, 32, 3),
)

# Each stage's input, middle and output channels, blocks, layers and kernel size.
HGNET_STAGES = [(8, 8, 16, 1, 2, 3), (16, 12, 24, 2, 2, 5)]
HGNET = {
    "depths": [1, 2],
    "embedding_size": 8,
    "hidden_sizes": [16, 24],
    "stem_channels": [3, 6, 8],
    "hidden_act": "relu",
    "use_learnable_affine_block": True,
    "out_features": ["stage1", "stage2"],
}
_STAGE_KEYS = "in_channels mid_channels out_channels num_blocks numb_of_layers kernel_size"
HGNET_CONFIG = (
    HGNET
    | {f"stage_{key}": list(x) for key, x in zip(_STAGE_KEYS.split(), zip(*HGNET_STAGES))}
    | {"stage_downsample": [False, True], "stage_light_block": [False, True]}
    | {"stage_downsample_strides": [2, 2]}
)
_hgnet = by_hand(
    "HGNetV2Backbone",
    HGNET,
    stackwise_stage_filters=HGNET_STAGES,
    apply_downsample=[False, True],
    use_lightweight_conv_block=[False, True],
)

D_FINE = {
    "encoder_in_channels": [16, 24],
    "decoder_in_channels": [16, 16],
    "feat_strides": [4, 8],
    "anchor_image_size": [32, 32],
    "encoder_hidden_dim": 16,
    "encoder_ffn_dim": 24,
    "encode_proj_layers": [1],
    "hidden_expansion": 1.0,
    "decoder_ffn_dim": 24,
    "decoder_attention_heads": 2,
    "decoder_n_points": [3, 3],
    "num_feature_levels": 2,
    "num_labels": 5,
    "num_queries": 6,
    "num_denoising": 0,
    "learn_initial_query": False,
    "lqe_hidden_dim": 12,
    "eval_idx": -1,
}

SAM_ENCODER = PATCHES | {"mlp_dim": INNER, "output_channels": 16, "num_pos_feats": 8}
SAM_ENCODER |= {"window_size": 2, "global_attn_indexes": [1]}
_sam_encoder = by_hand(
    "ViTDetBackbone",
    IMAGES | {"hidden_size": WIDTH, "num_layers": 2, "intermediate_dim": INNER, "num_heads": 4},
    global_attention_layer_indices=[1],
    num_output_channels=16,
    window_size=2,
)


def _unnormalised(images):
    """Undoes what keras-hub's ViTDet does first, which transformers leaves to its processor."""
    return images * np.float32([0.229, 0.224, 0.225]) + np.float32([0.485, 0.456, 0.406])


def _sam_batch(rng):
    corners = rng.uniform(0, SIDE, (2, 5, 2)).astype("float32")
    labels = np.int32([[1, 0, -1]] * 2)  # On the object, off it, and no point.
    prompts = {"points": corners[:, :3], "labels": labels, "boxes": corners[:, None, 3:]}
    return prompts | {"images": pictures(rng), "masks": pictures(rng)[:, None, ..., :1]}


def _sam_source(model, images, points, labels, boxes, masks):
    prompts = points[:, None], labels[:, None], boxes.flatten(2), masks[..., 0]
    output = model(channels_first(images), *prompts)
    return output.pred_masks[:, 0], output.iou_scores[:, 0]


def _sam_target(model, images, **prompts):
    output = model(prompts | {"images": _unnormalised(images)})
    return output["masks"][:, 1:], output["iou_pred"][:, 1:]


def _sam(hub):
    prompts = hub.layers.SAMPromptEncoder(
        hidden_size=16,
        image_embedding_size=(4, 4),
        input_image_size=(SIDE, SIDE),
        mask_in_channels=8,
    )
    masks = hub.layers.SAMMaskDecoder(
        hidden_size=16,
        num_layers=2,
        intermediate_dim=24,
        num_heads=2,
        embedding_dim=16,
        iou_head_hidden_dim=12,
    )
    return hub.models.SAMImageSegmenter(hub.models.SAMBackbone(_sam_encoder(hub), prompts, masks))


SAM3 = {"window_size": 4, "global_attn_indexes": [1]}


def _sam3_encoder(hub):
    sizes = ENCODER | SAM3 | {"image_shape": (32, 32, 3), "pretrain_image_shape": (16, 16, 3)}
    encoder = hub.layers.SAM3VisionEncoder(
        **sizes, fpn_hidden_dim=16, fpn_scale_factors=[4.0, 2.0, 1.0, 0.5], rope_theta=1e4
    )
    encoder.build((None, 32, 32, 3))
    return encoder


def _sigmoid(x):
    import keras

    return keras.ops.sigmoid(x)


def _d_fine(hub):
    return hub.models.DFineBackbone(
        _hgnet(hub),
        **D_FINE,
        hidden_dim=16,
        num_attention_heads=2,
        num_encoder_layers=1,
        num_decoder_layers=2,
        num_lqe_layers=2,
        depth_multiplier=1.0,
        image_shape=(32, 32, 3),
    )


def _depth_anything(hub):
    sizes = ENCODER | {"intermediate_dim": 2 * WIDTH}
    sizes |= {"image_shape": (32, 32, 3), "position_embedding_shape": (32, 32)}
    return hub.models.DepthAnythingBackbone(
        hub.models.DINOV2Backbone(**sizes, apply_layernorm=True),
        reassemble_factors=[2, 0.5],
        neck_hidden_dims=[12, 20],
        fusion_hidden_dim=16,
        head_hidden_dim=6,
        head_in_index=-1,
        feature_keys=["stage1", "stage2"],
    )


PAIRS = {
    "d_fine": Architecture(
        "d_fine",
        "DFineForObjectDetection",
        D_FINE
        | {"backbone_config": HGNET_CONFIG | {"model_type": "hgnet_v2"}}
        | {"d_model": 16, "encoder_attention_heads": 2, "decoder_layers": 2},
        Task(
            lambda rng: {"images": pictures(rng, 32)},
            lambda model, images: itemgetter("logits", "pred_boxes")(model(channels_first(images))),
            lambda model, images: tuple(
                x[:, -1]
                for x in itemgetter("intermediate_logits", "intermediate_reference_points")(
                    model(images)
                )
            ),
        ),
        _d_fine,
        dtypes=("float32",),  # In bfloat16, transformers rounds the anchors.
    ),
    "deit": Architecture(
        "deit", "DeiTModel", VIT, TOKENS, hub_key="deit.{}".format, skip=("pooler*",)
    ),
    "depth_anything": Architecture(
        "depth_anything",
        "DepthAnythingForDepthEstimation",
        {
            "backbone_config": DINOV2
            | {
                "model_type": "dinov2",
                "image_size": 32,
                "out_indices": [1, 2],
                "reshape_hidden_states": False,
            },
            "patch_size": PATCH,
            "reassemble_hidden_size": WIDTH,
            "reassemble_factors": [2, 0.5],
            "neck_hidden_sizes": [12, 20],
            "fusion_hidden_size": 16,
            "head_hidden_size": 6,
            "depth_estimation_type": "metric",
        },
        # keras-hub leaves the last activation to its task.
        on_pictures(
            lambda output: output.predicted_depth,
            lambda model, images: _sigmoid(model(images)[..., 0]),
            side=32,
        ),
        _depth_anything,
    ),
    "dinov2": Architecture("dinov2", "Dinov2Model", DINOV2, NAMED_TOKENS),
    "dinov2_with_registers": Architecture(
        "dinov2",
        "Dinov2WithRegistersModel",
        DINOV2 | {"num_register_tokens": 3, "use_swiglu_ffn": True},
        NAMED_TOKENS,
    ),
    "dinov3_vit": Architecture(
        "dinov3", "DINOv3ViTModel", PATCHES | {"num_register_tokens": 3}, NAMED_TOKENS
    ),
    "efficientnet": Architecture(
        "efficientnet",
        "EfficientNetModel",
        {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
        | {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24]}
        | {"strides": [1, 2], "num_block_repeats": [1, 2], "expand_ratios": [1, 3]}
        | {"depthwise_padding": [1]},
        MAPS,
        by_hand(
            "EfficientNetBackbone",
            {"width_coefficient": 1.0, "depth_coefficient": 1.0, "batch_norm_epsilon": 1e-3},
            stackwise_kernel_sizes=[3, 5],
            stackwise_num_repeats=[1, 2],
            stackwise_input_filters=[32, 16],
            stackwise_output_filters=[16, 24],
            stackwise_expansion_ratios=[1, 3],
            stackwise_squeeze_and_excite_ratios=[0.25, 0.25],
            stackwise_strides=[1, 2],
            stackwise_block_types=["v1", "v1"],
            include_stem_padding=False,
            stem_conv_padding="same",
        ),
    ),
    "hgnet_v2": Architecture(
        "hgnetv2",
        "HGNetV2Backbone",
        HGNET_CONFIG,
        on_pictures(
            lambda output: output.feature_maps[-1].movedim(1, -1),
            lambda model, images: model(images)["stage2"],
            side=32,
        ),
        _hgnet,
    ),
    "mit": Architecture(
        "mit",
        "SegformerModel",
        MIT,
        MAPS,
        _mit,
        allow=("eps",),
        remark="SegFormer's encoder. " + MIT_EPS,
    ),
    "resnet": Architecture(
        "resnet",
        "ResNetModel",
        {"embedding_size": 64, "hidden_sizes": [64, 24], "depths": [2, 2], "layer_type": "basic"},
        MAPS,
        by_hand(
            "ResNetBackbone",
            {
                "input_conv_filters": [64],
                "input_conv_kernel_sizes": [7],
                "block_type": "basic_block",
            },
            stackwise_num_filters=[64, 24],
            stackwise_num_blocks=[2, 2],
            stackwise_num_strides=[1, 2],
        ),
    ),
    "sam": Architecture(
        "sam",
        "SamModel",
        {
            "vision_config": SAM_ENCODER,
            "prompt_encoder_config": {
                "hidden_size": 16,
                "image_size": SIDE,
                "patch_size": PATCH,
                "mask_input_channels": 8,
            },
            "mask_decoder_config": {
                "hidden_size": 16,
                "mlp_dim": 24,
                "num_attention_heads": 2,
                "iou_head_hidden_dim": 12,
                "layer_norm_eps": 1e-5,
            },
        },
        Task(_sam_batch, _sam_source, _sam_target),
        _sam,
    ),
    "sam3_vision_model": Architecture(
        "sam3",
        "Sam3VisionModel",
        {
            "backbone_config": PATCHES
            | SAM3
            | {"model_type": "sam3_vit_model", "image_size": 32, "pretrain_image_size": 16},
            "fpn_hidden_size": 16,
        },
        Task(
            lambda rng: {"images": pictures(rng, 32)},
            lambda model, images: tuple(
                x.movedim(1, -1) for x in model(channels_first(images)).fpn_hidden_states
            ),
            lambda model, images: tuple(model(images)[0]),
        ),
        _sam3_encoder,
        refused="keras-hub keeps a tiled copy of the positions as a weight, and no step tiles.",
        remark="Only SAM 3's image encoder. For the whole, transformers needs torchvision.",
    ),
    "sam_vision_model": Architecture(
        "vit_det",
        "SamVisionModel",
        SAM_ENCODER,
        on_pictures(_maps, lambda model, images: model(_unnormalised(images))),
        _sam_encoder,
        remark="keras-hub's ViTDet is SAM's encoder, with its neck.",
    ),
    "segformer": Architecture(
        "segformer",
        "SegformerForSemanticSegmentation",
        MIT,
        on_pictures(
            lambda output: interpolate(output.logits, 32, mode="bilinear").movedim(1, -1), side=32
        ),
        lambda hub: hub.models.SegFormerImageSegmenter(
            hub.models.SegFormerBackbone(_mit(hub), 20), 2
        ),
        allow=("eps",),
        remark=MIT_EPS,
    ),
    "swin": Architecture(
        "swin_transformer",
        "SwinModel",
        {"image_size": SIDE, "patch_size": 2, "embed_dim": 16, "window_size": 2}
        | {"depths": [2, 2], "num_heads": [2, 4]},
        TOKENS,
    ),
    "videoprism": Architecture(
        "video_prism",
        "VideoPrismVisionModel",
        BLOCKS
        | {"image_size": SIDE, "num_frames": 3, "tubelet_size": [1, PATCH, PATCH]}
        | {"num_spatial_layers": 2, "num_temporal_layers": 2},
        Task(
            lambda rng: {"video": np.stack([pictures(rng) for _ in range(3)], axis=1)},
            lambda model, video: (
                model(channels_first(video)).last_hidden_state.unflatten(1, (3, -1)),
            ),
            lambda model, video: (model(video),),
        ),
        by_hand(
            "VideoPrismBackbone",
            IMAGES | {"hidden_dim": WIDTH, "intermediate_dim": INNER, "num_heads": 4},
            num_frames=3,
            num_spatial_layers=2,
            num_temporal_layers=2,
            num_auxiliary_layers=0,
            attention_logit_soft_cap=50.0,
        ),
        has_sums=True,
        remark="Only the video encoder.",
    ),
    "vit": Architecture("vit", "ViTModel", VIT, TOKENS, hub_key="vit.{}".format, skip=("pooler*",)),
}
