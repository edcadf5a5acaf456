"""A tiny random model of transformers, and mlx-lm's model of the same architecture."""

from dataclasses import dataclass, field, replace

from tests.real_models.keras_hub_pairs import text
from tests.real_models.keras_hub_pairs.pair import Architecture, Pair

#: The sizes of a tiny model, by each name that some config has for them.
TINY = text.DECODER | text.EXPERTS | text.LOCAL_EXPERTS | text.SHARED_EXPERT
TINY = {name: size for name, size in TINY.items() if name != "rms_norm_eps"} | {
    "head_dim": 8,
    **dict.fromkeys(["n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_token", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["n_group", "num_expert_group", "topk_group", "n_shared_experts"], 1),
    **dict.fromkeys(["first_k_dense_replace", "num_dense_layers"], 1),
    "num_nextn_predict_layers": 0,
    # Latent attention
    "kv_lora_rank": 14,
    "q_lora_rank": 20,
    "v_head_dim": 6,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    # Linear attention and state spaces
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    **dict.fromkeys(["state_size", "ssm_state_size", "mamba_d_state"], 6),
    **dict.fromkeys(["time_step_rank", "mamba_dt_rank"], 5),
    **dict.fromkeys(["chunk_size", "mamba_chunk_size"], 4),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads"], 8),
    **dict.fromkeys(["mamba_d_head", "mamba_head_dim"], 8),
    "n_groups": 1,
    "use_mamba_kernels": False,
}


def _logits(model, ids):
    import mlx.core as mx

    return (model(mx.array(ids)),)


LOGITS = replace(text.LOGITS, target=_logits)


@dataclass(frozen=True)
class TextModel(Architecture):
    """Its `folder` is the model type in mlx-lm, and its `config` what differs from `TINY`."""

    #: What mlx-lm wants in config.json, and transformers 5 does not write there.
    more: dict = field(default_factory=dict)
    #: Whether mlx-lm has the text model only as the `text_config` of a multimodal one.
    is_nested: bool = False
    #: The rest of the config, where transformers has the text model only inside a multimodal one.
    towers: dict = field(default_factory=dict)

    def __call__(self, dtype="float32"):
        import transformers

        usual = getattr(transformers, self.source).config_class().get_text_config()
        known = {*usual.to_dict(), *usual.attribute_map}
        config = {name: size for name, size in TINY.items() if name in known} | self.config
        config = self.towers | {"text_config": config} if self.towers else config
        return MlxPair(replace(self, config=config, hub_config=self._for_mlx_lm), dtype)

    def _for_mlx_lm(self, config):
        """mlx-lm reads RoPE's settings where transformers 4 wrote them."""
        config = config.get("text_config", config)
        rope = config.get("rope_parameters") or {}
        usual = rope.get("full_attention", rope)
        old = {x: usual[x] for x in ("rope_theta", "partial_rotary_factor") if x in usual}
        old["rope_scaling"] = None if usual.get("rope_type", "default") == "default" else usual
        config = {"head_dim": TINY["head_dim"]} | config | old | self.more
        if self.is_nested:
            return {"model_type": self.folder, "text_config": config}
        return config | {"model_type": self.folder}


class MlxPair(Pair):
    def new_target(self, dtype, converted=False):
        """Returns a new model of mlx-lm: freshly initialised, or as its own loader fills it."""
        import mlx.core as mx
        from mlx_lm import utils

        mx.random.seed(0)
        folder = self._as_on_the_hub()
        if converted:
            model, _ = utils.load_model(folder)
        else:
            config = utils.load_config(folder)
            model_class, arguments = utils._get_classes(config)
            model = model_class(arguments.from_dict(config)).eval()
        model.set_dtype(getattr(mx, dtype))
        return model

    def in_float32(self, target):
        import mlx.core as mx

        wide = self.new_target("float32").update(target.parameters())
        wide.set_dtype(mx.float32)
        return wide
