"""Every text model that both transformers and mlx-lm have, by mlx-lm's name for it."""

import re
from dataclasses import replace

from tests.real_models.keras_hub_pairs import text
from tests.real_models.keras_hub_pairs.text import ALTERNATING, INNER, POSITIONS, WIDTH, WINDOW
from tests.real_models.mlx_lm_pairs.pair import LOGITS, TextModel

PAIRS = {}


def _add(name, family, config=None, **options):
    """`more` and `hub_key` give mlx-lm the files that it expects. The port never sees the keys."""
    source = family if family.endswith(("Model", "Generation")) else f"{family}ForCausalLM"
    PAIRS[name] = TextModel(name, source, config or {}, LOGITS, **options)


def _in_model(key):
    return key.replace("model.", "model.language_model.", 1)


def _renaming(*pairs):
    """Returns a `hub_key` that replaces each pattern in turn."""

    def hub_key(key):
        for pattern, replacement in pairs:
            key = re.sub(pattern, replacement, key)
        return key

    return hub_key


_EXACT_GELU = {
    "config": {"hidden_act": "gelu_python"},
    "remark": "With the exact GELU, which mlx-lm takes whatever the config says.",
}
_ALL_EXPERTS = "Each token gets all experts, since only one side normalizes the chosen weights."
_AS_LLAMA = "transformers runs it as Llama."
_OTHER_EPS = {
    "allow": ("eps",),
    "remark": "The eps of some norms is fixed at 1e-6 in transformers, and at 1e-5 in mlx-lm.",
}
_ROUND_ROOT = "A width of 64, since one side rounds its square root to bfloat16."
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 6}
_YARN |= {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": POSITIONS,
}
_LONG_ROPE |= {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [1.0, 1.5, 2.0, 3.0]}
_EVERY_SECOND = ALTERNATING | {"sliding_window_pattern": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
# transformers fixes the eps of the latent norms at 1e-6.
_LATENT = {"num_key_value_heads": 4, "rms_norm_eps": 1e-6}
_INDEXED = _LATENT | {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 9}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_SCALES = {"embedding_multiplier": 2.0, "logits_scaling": 3.0, "residual_multiplier": 0.5}
_SCALES |= {"attention_multiplier": 0.25}
_LINEAR = {"linear_head_dim": 8, "linear_num_heads": 4}

# Dense decoders
_add("apertus", "Apertus", more={"mlp_bias": False, "post_norm": False, "qk_norm": True})
_add("cohere", "Cohere", {"use_qk_norm": True})
_add("cohere2", "Cohere2", ALTERNATING, more=_EVERY_SECOND)
_add("ernie4_5", "Ernie4_5")
_add(
    "exaone",
    "Llama",
    more={"num_layers": 2, "layer_norm_epsilon": 1e-6},
    hub_key=_renaming(
        ("^model", "transformer"),
        ("embed_tokens", "wte"),
        ("layers", "h"),
        (r"\.norm", ".ln_f"),
        ("self_attn", "attn.attention"),
        ("o_proj", "out_proj"),
        ("input_layernorm", "ln_1"),
        ("post_attention_layernorm", "ln_2"),
        ("gate_proj", "c_fc_0"),
        ("up_proj", "c_fc_1"),
        ("down_proj", "c_proj"),
    ),
    remark=_AS_LLAMA,
)
_add("exaone4", "Exaone4", ALTERNATING, more={"sliding_window_pattern": "LG"})
_add("gemma", "Gemma", **_EXACT_GELU)
_add("gemma2", "Gemma2", {"query_pre_attn_scalar": 8})
_add(
    "gemma3_text",
    "Gemma3",
    ALTERNATING | {"query_pre_attn_scalar": 8, "hidden_size": 64},
    more=_EVERY_SECOND,
    remark=_ROUND_ROOT,
)
_add(
    "gemma3n",
    "Gemma3n",
    ALTERNATING | text.GEMMA3N,
    more={"rope_local_base_freq": 1e4},
    is_nested=True,
    hub_key=_in_model,
)
_add("gemma4_text", "Gemma4", text.GEMMA4 | text.PER_LAYER_INPUTS, more={"global_head_dim": 24})
_add(
    "glm",
    "Glm",
    {"partial_rotary_factor": 1.0},
    remark="RoPE turns the whole head, as it always does in mlx-lm.",
)
_add("glm4", "Glm4")
_add(
    "gpt2",
    "GPT2LMHeadModel",
    more={"n_ctx": POSITIONS},
    hub_key=lambda key: key.removeprefix("transformer."),
)
_add(
    "gpt_bigcode",
    "GPTBigCode",
    {"num_key_value_heads": 1, "n_inner": INNER, "activation_function": "gelu"},
    remark=_EXACT_GELU["remark"],
)
_add(
    "gpt_neox",
    "GPTNeoX",
    {"intermediate_size": 4 * WIDTH, "rotary_pct": 0.5} | text.TANH_GELU,
    more={"rotary_emb_base": 1e4, "rotary_pct": 0.5},
)
_add("gptj", "GPTJ", {"rotary_dim": 4})
_add("granite", "Granite", _SCALES)
_add("helium", "Helium")
_add("hunyuan_v1_dense", "HunYuanDenseV1")
_add("internlm3", "Llama", remark=_AS_LLAMA)
_add("llama", "Llama")
_add(
    "minicpm3",
    "MiniCPM3",
    _LATENT | {"rope_parameters": _LONG_ROPE, "v_head_dim": 8, "tie_word_embeddings": False},
    **_OTHER_EPS,
)
_add("ministral3", "Ministral3")
_add("mistral", "Mistral")
_add(
    "nanochat",
    "NanoChat",
    {"rms_norm_eps": 1e-5},
    hub_key=_renaming(
        ("^model", "transformer"),
        ("embed_tokens", "wte"),
        ("layers", "h"),
        (r"self_attn\.([qkv])_proj", r"attn.c_\1"),
        ("self_attn.o_proj", "attn.c_proj"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
    ),
)
_add("nemotron", "Nemotron")
_add("olmo2", "Olmo2")
_add("olmo3", "Olmo3", ALTERNATING)
_add("phi", "Phi")
_add("phi3", "Phi3")
_add("qwen2", "Qwen2")
_add("qwen3", "Qwen3")
_add("seed_oss", "SeedOss")
_add("smollm3", "SmolLM3", {"no_rope_layers": [1, 0]})
_add("stablelm", "StableLm", {"partial_rotary_factor": 0.5})
_add("starcoder2", "Starcoder2", **_EXACT_GELU)
_add("youtu_llm", "Youtu", _LATENT | {"pad_token_id": None})

# Mixtures of experts
_add("afmoe", "Afmoe", ALTERNATING)
_add(
    "dbrx",
    "Dbrx",
    {
        "d_model": WIDTH,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": INNER, "moe_top_k": 2},
    },
)
_add("deepseek_v2", "DeepseekV2", _LATENT | {"rope_parameters": _YARN})
_add("deepseek_v3", "DeepseekV3", _LATENT)
_add("deepseek_v32", "DeepseekV32", _INDEXED, **_OTHER_EPS)
_add("dots1", "Dots1")
_add("exaone_moe", "ExaoneMoe", ALTERNATING, more={"is_moe_layer": [False, True]})
_add("glm4_moe", "Glm4Moe")
_add("glm4_moe_lite", "Glm4MoeLite", _LATENT)
_add("glm_moe_dsa", "GlmMoeDsa", _INDEXED, more=_ROUTER, **_OTHER_EPS)
_add(
    "gpt_oss",
    "GptOss",
    ALTERNATING | {"rope_parameters": _YARN},
    remark="The loader reads only quantized experts.",
)
_add("granitemoe", "GraniteMoe", _SCALES)
_add(
    "hunyuan",
    "HunYuanMoEV1",
    {
        "moe_topk": 4,
        "num_experts_per_tok": 4,
        "tie_word_embeddings": True,
        "moe_intermediate_size": INNER,
    },
    more={
        "num_shared_expert": 1,
        "use_mixed_mlp_moe": True,
        "use_qk_norm": True,
        "use_cla": False,
        "cla_share_factor": 2,
        "rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1.0},
    },
    remark=_ALL_EXPERTS,
)
_add("laguna", "Laguna", ALTERNATING)
_add(
    "llama4",
    "Llama4",
    {
        "intermediate_size_mlp": 40,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 2,
        "num_hidden_layers": 4,
    },
    is_nested=True,
    hub_key=_renaming(("^", "language_model.")),
)
_add(
    "llama4_text",
    "Llama4",
    {
        "intermediate_size_mlp": 40,
        "moe_layers": [],
        "no_rope_layers": [1, 0],
        "use_qk_norm": False,
        "attn_temperature_tuning": False,
    },
    hub_key=_renaming(("lm_head", "output")),
    remark="mlx-lm's has no experts.",
)
_add(
    "longcat_flash",
    "LongcatFlash",
    _LATENT
    | {
        "num_layers": 1,
        "ffn_hidden_size": INNER,
        "zero_expert_num": 2,
        "expert_ffn_hidden_size": 24,
    },
    more={
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    **_OTHER_EPS,
)
_add("mellum", "Mellum", ALTERNATING, more={"num_experts": 4})
_add(
    "mimo_v2_flash",
    "MiMoV2Flash",
    {"head_dim": 12, "layer_types": ["full_attention", "sliding_attention"]} | WINDOW,
    more=_ROUTER
    | {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "sliding_window_size": 5,
        "n_shared_experts": None,
        "layernorm_epsilon": 1e-5,
        "swa_rope_theta": 1e4,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 12,
        "swa_v_head_dim": 6,
    },
)
_add("minimax_m2", "MiniMaxM2", more={"shared_intermediate_size": 0, "rotary_dim": 8})
_add(
    "minimax_m3_vl",
    "MiniMaxM3VL",
    {"shared_intermediate_size": 40, "rotary_dim": 8},
    is_nested=True,
    hub_key=_renaming(
        ("^", "language_model."),
        ("mlp", "block_sparse_moe"),
        (r"\.experts\.(.*)", r".switch_mlp.\1.weight"),
        ("gate.e_score", "e_score"),
    ),
)
_add("mistral4", "Mistral4", _LATENT | {"head_dim": 18})
_add("mixtral", "Mixtral")
_add("olmoe", "Olmoe")
_add(
    "phimoe",
    "Phimoe",
    {
        "attention_bias": True,
        "lm_head_bias": True,
        "rope_parameters": _LONG_ROPE | {"short_mscale": 1.0, "long_mscale": 1.0},
    },
)
_add("qwen2_moe", "Qwen2Moe")
_add("qwen3_moe", "Qwen3Moe", more={"num_experts": 4})
_add(
    "solar_open",
    "SolarOpen",
    more={"intermediate_size": INNER, "first_k_dense_replace": 0, "partial_rotary_factor": 1.0},
)

# State spaces, linear attention and convolutions
_add(
    "bailing_moe_v3",
    "BailingHybrid",
    _LATENT | _LINEAR | {"layer_group_size": 2},
    more={"num_experts_per_tok": 2, "n_group": 1, "moe_shared_expert_intermediate_size": 24},
    hub_key=_renaming((r"0\.attention\.dense", "0.attention.o_proj")),
)
_add("falcon_h1", "FalconH1", {"mamba_d_ssm": 64})
_add("falcon_mamba", "FalconMamba", {"intermediate_size": 2 * WIDTH})
_add(
    "granitemoehybrid",
    "GraniteMoeHybrid",
    _SCALES | _HYBRID | {"shared_intermediate_size": 40},
    more={"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
)
_add(
    "jamba",
    "Jamba",
    {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts_per_tok": 4},
    remark=_ALL_EXPERTS,
)
_add(
    "kimi_linear",
    "KimiLinear",
    _LATENT | _LINEAR | _HYBRID | _SPARSE | {"q_lora_rank": None},
    more={
        "rope_theta": 1e4,
        "first_k_dense_replace": 1,
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "num_heads": 4,
            "head_dim": 8,
            "short_conv_kernel_size": 4,
        },
    },
    hub_key=_renaming((r"0\.block_sparse_moe", "0.mlp")),
)
_add(
    "lfm2",
    "Lfm2",
    {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    more={"block_dim": WIDTH},
)
_add("lfm2_moe", "Lfm2Moe", {"layer_types": ["conv", "full_attention"]})
_add("mamba", "Mamba", {"intermediate_size": 2 * WIDTH})
_add("mamba2", "Mamba2", {"num_heads": 8}, more={"intermediate_size": 2 * WIDTH})
_add(
    "nemotron_h",
    "NemotronH",
    {"num_hidden_layers": 4, "moe_shared_expert_intermediate_size": 40},
    more={"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4},
)
_add(
    "olmo_hybrid",
    "OlmoHybrid",
    _HYBRID | {"linear_num_value_heads": 2, "linear_value_head_dim": 8},
    hub_key=_renaming(
        (r"0\.attention_layer_norm", "0.input_layernorm"),
        (r"\.feedforward_layer_norm", ".post_attention_layernorm"),
    ),
)
_add(
    "qwen3_5",
    "Qwen3_5",
    text.QWEN3_5,
    more={"full_attention_interval": 2},
    is_nested=True,
    hub_key=_in_model,
)
_add(
    "qwen3_5_moe",
    "Qwen3_5Moe",
    text.QWEN3_5,
    more={"full_attention_interval": 2},
    is_nested=True,
    hub_key=_in_model,
    saving={"save_original_format": False},
)
_add("qwen3_next", "Qwen3Next", _HYBRID | {"head_dim": 16}, more={"full_attention_interval": 2})
_add(
    "recurrent_gemma",
    "RecurrentGemma",
    {
        "num_hidden_layers": 3,
        "hidden_size": 64,
        "lru_width": 64,
        "head_dim": 16,
        "num_key_value_heads": 1,
    },
    remark=_ROUND_ROOT,
)

# transformers has these only with their towers, which mlx-lm leaves out.
_VISION = {
    "vision_config": text.BLOCKS
    | {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
}
_MUSE = _VISION | {"out_hidden_size": 64, "projector_hidden_size": 12}
_without_towers = _renaming((".*(vision|vit_large).*", ""))
_add(
    "muse_glimmer",
    "MuseGlimmerForConditionalGeneration",
    ALTERNATING,
    towers=_MUSE,
    skip=("model.vision*",),
    hub_key=_without_towers,
)
_add(
    "step3p5",
    "Step3p7ForConditionalGeneration",
    _SPARSE
    | ALTERNATING
    | {"share_expert_dim": 40, "query_pre_attn_scalar": 8, "num_sliding_attention_heads": 4},
    towers=_VISION,
    skip=("model.vision*", "model.multi_modal*"),
    more={
        "num_attention_groups": 2,
        "moe_num_experts": 4,
        "moe_top_k": 2,
        "moe_router_scaling_factor": 1.0,
        "moe_layers_enum": "1",
    },
    hub_key=_without_towers,
)

# In bfloat16, transformers rounds the scale of Gemma's embeddings, and mlx-lm the others' 1 + w.
_ROUNDED = "gemma gemma2 gemma3n gemma4_text qwen3_5 qwen3_5_moe qwen3_next step3p5"
for _name in _ROUNDED.split():
    PAIRS[_name] = replace(PAIRS[_name], dtypes=("float32",))

_NOT_IN_TRANSFORMERS = (
    "Klear afm7 baichuan_m1 bailing_moe bailing_moe_linear deepseek deepseek_v41 gear internlm2 "
    "iquestloopcoder kimi_k3 kimi_vl lille-130m longcat_flash_ngram mimo minicpm nanbeige "
    "nemotron-nas openelm phi3small phixtral plamo plamo2 plamo3 prism_hadamard_qwen35 qwen rwkv7 "
    "spark2_5 talkie telechat3"
)
_WRAPPERS = "gemma3 gemma4 kimi_k25 lfm2-vl mistral3 pixtral qwen2_vl qwen3_vl qwen3_vl_moe"
#: Why each other model of `mlx_lm.models` has no pair.
UNPAIRED = {
    **dict.fromkeys(_NOT_IN_TRANSFORMERS.split(), "transformers has no such model."),
    **dict.fromkeys(_WRAPPERS.split(), "It only wraps a text model, which has a pair."),
    "bailing_hybrid": "transformers' model of this name is mlx-lm's bailing_moe_v3.",
    "bitnet": "Its layers are always quantized in mlx-lm, and a port refuses those.",
    "ernie4_5_moe": "mlx-lm drops the router's bias, so its own loader gives other outputs.",
    "muse_spark": "It calls a Metal kernel, and so does not run on Linux.",
    "olmo": "It needs the package ai2-olmo, and reads that format.",
}
