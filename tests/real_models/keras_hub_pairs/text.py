"""Decoders, mixtures of experts, encoders and encoder-decoders of text."""

import numpy as np

from tests.real_models.keras_hub_pairs.pair import Architecture, Task

VOCABULARY, WIDTH, INNER, POSITIONS = 96, 32, 48, 24


def tokens(rng, length=12):
    """Returns ids, none of which is a special token."""
    return rng.integers(4, VOCABULARY - 8, (2, length), dtype="int32")


def token_inputs(model, ids, prefix=""):
    """Returns those of the usual inputs that a backbone takes."""
    given = {"token_ids": ids, "padding_mask": np.ones_like(ids), "segment_ids": np.zeros_like(ids)}
    given["position_ids"] = np.zeros_like(ids) + np.arange(ids.shape[1], dtype=ids.dtype)
    taken = model.input if isinstance(model.input, dict) else [x.name for x in model.input]
    return {prefix + name: x for name, x in given.items() if prefix + name in taken}


def _logits(model, ids):
    return (model.token_embedding(model(token_inputs(model, ids)), reverse=True),)


def _pooled(model, ids):
    outputs = model(token_inputs(model, ids))
    return outputs["sequence_output"], outputs["pooled_output"]


def both_sequences(outputs):
    if "encoder_sequence_output" in outputs:
        return outputs["encoder_sequence_output"], outputs["decoder_sequence_output"]
    return outputs.encoder_last_hidden_state, outputs.last_hidden_state


def _ids(rng):
    return {"ids": tokens(rng)}


LOGITS = Task(_ids, lambda model, ids: (model(ids.long(), use_cache=False).logits,), _logits)
SEQUENCE = Task(
    _ids,
    lambda model, ids: (model(ids.long()).last_hidden_state,),
    lambda model, ids: (model(token_inputs(model, ids)),),
)
POOLED = Task(_ids, lambda model, ids: model(ids.long())[:2], _pooled)
UNPOOLED = Task(_ids, SEQUENCE.source, lambda model, ids: _pooled(model, ids)[:1])
TWO_SEQUENCES = Task(
    lambda rng: {"ids": tokens(rng), "answer": tokens(rng, 9)},
    lambda model, ids, answer: both_sequences(
        model(input_ids=ids.long(), decoder_input_ids=answer.long(), use_cache=False)
    ),
    lambda model, ids, answer: both_sequences(
        model(token_inputs(model, ids, "encoder_") | token_inputs(model, answer, "decoder_"))
    ),
)

# Configs of transformers.
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BLOCKS = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
ENCODER = BLOCKS | SPECIAL | {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS}
DECODER = ENCODER | {"num_key_value_heads": 2, "rms_norm_eps": 1e-6}
WIDE_HEADS = DECODER | {"head_dim": 16}
WINDOW = {"sliding_window": 5}
LONG_WINDOW = {"sliding_window": POSITIONS}
INSIDE_THE_WINDOW = "The two slide their windows differently, so the text fits in one."
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA2 = WIDE_HEADS | ALTERNATING | {"query_pre_attn_scalar": 16}
# keras-hub fixes which layers are global: every sixth.
GEMMA3 = WIDE_HEADS | WINDOW | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED_EXPERT = {"shared_expert_intermediate_size": 40}
PER_LAYER_INPUTS = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
GEMMA3N = PER_LAYER_INPUTS | {
    "intermediate_size": [INNER, INNER],
    "altup_num_inputs": 3,
    "laurel_rank": 6,
    "num_kv_shared_layers": 0,
    "activation_sparsity_pattern": [0.5, 0.0],
}
GEMMA4 = WIDE_HEADS | ALTERNATING | {"global_head_dim": 24}
GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
TEXT_ONLY = "Only the text model."
QWEN3_5 = WIDE_HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
SEQ2SEQ = SPECIAL | {"vocab_size": VOCABULARY, "d_model": WIDTH, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": INNER}.items()
}
TANH_GELU = {"hidden_act": "gelu_new"}

# Arguments of keras-hub's backbones.
SIZES = {"num_layers": 2, "hidden_dim": WIDTH, "intermediate_dim": INNER}
HEADS = SIZES | {"vocabulary_size": VOCABULARY, "num_heads": 4}
LEARNED = HEADS | {"max_sequence_length": POSITIONS}


def by_hand(name, arguments, **more):
    return lambda hub: getattr(hub.models, name)(**arguments | more)


def in_multimodal(model_type):
    """Returns a `hub_config` for a converter that expects a text model inside a larger one."""
    return lambda config: config | {"model_type": model_type, "text_config": config}


def _in_language_model(key):
    return key.replace("model.", "model.language_model.", 1)


DECODERS = {
    "bloom": Architecture(
        "bloom",
        "BloomForCausalLM",
        {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "n_layer": 2, "n_head": 4},
        LOGITS,
        by_hand("BloomBackbone", HEADS, intermediate_dim=4 * WIDTH),
    ),
    "falcon": Architecture(
        "falcon",
        "FalconForCausalLM",
        # The form of falcon-rw, which is the one that keras-hub has.
        ENCODER | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
        LOGITS,
        by_hand(
            "FalconBackbone",
            SIZES,
            vocabulary_size=VOCABULARY,
            num_attention_heads=4,
            intermediate_dim=4 * WIDTH,
        ),
    ),
    "gemma": Architecture("gemma", "GemmaForCausalLM", WIDE_HEADS, LOGITS),
    "gemma2": Architecture("gemma", "Gemma2ForCausalLM", GEMMA2, LOGITS),
    "gemma3_text": Architecture("gemma3", "Gemma3ForCausalLM", GEMMA3, LOGITS),
    "gemma3n": Architecture(
        "gemma3n",
        "Gemma3nForCausalLM",
        WIDE_HEADS | ALTERNATING | GEMMA3N,
        Task(
            _ids,
            LOGITS.source,
            lambda model, ids: (
                model.language_model.token_embedding(model(token_inputs(model, ids)), reverse=True),
            ),
        ),
        by_hand(
            "Gemma3nBackbone",
            GEMMA3N | ALTERNATING,
            text_vocab_size=VOCABULARY,
            text_hidden_size=WIDTH,
            num_hidden_layers=2,
            pad_token_id=0,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=16,
            hidden_activation="gelu_approximate",
            rope_theta=1e6,
            max_position_embeddings=POSITIONS,
            final_logit_soft_cap=30.0,
        ),
        remark=TEXT_ONLY + " The converter needs the full-size vision tower.",
        dtypes=("float32",),  # In bfloat16, transformers rounds the embeddings' scales.
    ),
    "gemma4": Architecture(
        "gemma4",
        "Gemma4ForCausalLM",
        GEMMA4 | PER_LAYER_INPUTS,
        LOGITS,
        preset={"global_head_dim": 24},
        remark=TEXT_ONLY,
        dtypes=("float32",),  # In bfloat16, transformers rounds the embeddings' scales.
    ),
    "gpt2": Architecture(
        "gpt2",
        "GPT2LMHeadModel",
        SPECIAL
        | {"vocab_size": VOCABULARY, "n_positions": POSITIONS}
        | {"n_embd": WIDTH, "n_layer": 2, "n_head": 4},
        LOGITS,
    ),
    "gpt_neox": Architecture(
        "gpt_neo_x",
        "GPTNeoXModel",
        ENCODER | TANH_GELU | {"rotary_pct": 0.5},
        SEQUENCE,
        by_hand("GPTNeoXBackbone", LEARNED, rotary_percentage=0.5),
    ),
    "llama": Architecture("llama3", "LlamaForCausalLM", DECODER, LOGITS),
    "mistral": Architecture(
        "mistral",
        "MistralForCausalLM",
        DECODER | WINDOW,
        LOGITS,
        remark="The converter rounds the weights to float16.",
    ),
    "opt": Architecture(
        "opt",
        "OPTForCausalLM",
        ENCODER | {"ffn_dim": INNER, "word_embed_proj_dim": WIDTH},
        LOGITS,
        by_hand("OPTBackbone", LEARNED),
    ),
    "phi3": Architecture(
        "phi3",
        "Phi3ForCausalLM",
        DECODER,
        LOGITS,
        by_hand(
            "Phi3Backbone",
            SIZES,
            vocabulary_size=VOCABULARY,
            num_query_heads=4,
            num_key_value_heads=2,
        ),
    ),
    "qwen2": Architecture("qwen", "Qwen2ForCausalLM", DECODER, LOGITS),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", WIDE_HEADS, LOGITS),
    "qwen3_5": Architecture(
        "qwen3_5",
        "Qwen3_5ForCausalLM",
        QWEN3_5,
        LOGITS,
        hub_config=in_multimodal("qwen3_5"),
        hub_key=_in_language_model,
        remark=TEXT_ONLY,
    ),
    "smollm3": Architecture(
        "smollm3", "SmolLM3ForCausalLM", DECODER | {"no_rope_layers": [1, 0]}, LOGITS
    ),
}

MIXTURES = {
    "diffusion_gemma": Architecture(
        "diffusion_gemma",
        "DiffusionGemmaEncoderTextModel",
        GEMMA4 | GEMMA4_EXPERTS,
        SEQUENCE,
        by_hand(
            "DiffusionGemmaBackbone",
            SIZES,
            vocabulary_size=VOCABULARY,
            image_size=None,
            num_query_heads=4,
            num_key_value_heads=2,
            head_dim=16,
            global_head_dim=24,
            num_global_key_value_heads=2,
            sliding_window_size=5,
            layer_types=ALTERNATING["layer_types"],
            global_rope_partial_rotary_factor=0.25,
            enable_moe_block=True,
            num_experts=4,
            expert_intermediate_dim=24,
            num_experts_per_token=2,
        ),
        skip=("diffusion_self_conditioning*",),
        refused="The skipped layer runs before the last norm, so the probe cannot confirm that.",
        remark="Only the text encoder. The converter needs the whole model.",
    ),
    "gemma4_moe": Architecture(
        "gemma4",
        "Gemma4ForCausalLM",
        GEMMA4 | GEMMA4_EXPERTS | {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
        LOGITS,
        preset={"global_head_dim": 24},
        remark=TEXT_ONLY,
    ),
    "gpt_oss": Architecture(
        "gpt_oss",
        "GptOssForCausalLM",
        WIDE_HEADS | LOCAL_EXPERTS,
        LOGITS,
        preset={"rope_scaling_factor": 32.0},
        remark="The converter reads only quantized experts. " + INSIDE_THE_WINDOW,
    ),
    "mixtral": Architecture("mixtral", "MixtralForCausalLM", DECODER | LOCAL_EXPERTS, LOGITS),
    "qwen2_moe": Architecture(
        "qwen_moe", "Qwen2MoeForCausalLM", DECODER | EXPERTS | SHARED_EXPERT, LOGITS
    ),
    "qwen3_5_moe": Architecture(
        "qwen3_5_moe",
        "Qwen3_5MoeForCausalLM",
        QWEN3_5 | EXPERTS | SHARED_EXPERT,
        LOGITS,
        hub_config=in_multimodal("qwen3_5_moe"),
        hub_key=_in_language_model,
        remark=TEXT_ONLY,
    ),
    "qwen3_moe": Architecture(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        WIDE_HEADS | EXPERTS,
        LOGITS,
        hub_config=lambda config: config | {"num_experts": 4},
    ),
}

ENCODERS = {
    "albert": Architecture(
        "albert",
        "AlbertModel",
        ENCODER | {"embedding_size": 16},
        POOLED,
        hub_key="albert.{}".format,
    ),
    "bert": Architecture("bert", "BertModel", ENCODER | TANH_GELU, POOLED),
    "deberta-v2": Architecture(
        "deberta_v3",
        "DebertaV2Model",
        ENCODER
        | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
        | {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False},
        SEQUENCE,
        by_hand("DebertaV3Backbone", LEARNED, bucket_size=8),
    ),
    "distilbert": Architecture(
        "distil_bert",
        "DistilBertModel",
        {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS}
        | {"dim": WIDTH, "hidden_dim": INNER, "n_layers": 2, "n_heads": 4},
        SEQUENCE,
        hub_key="distilbert.{}".format,
    ),
    "electra": Architecture(
        "electra",
        "ElectraModel",
        ENCODER | TANH_GELU | {"embedding_size": 16},
        UNPOOLED,
        by_hand(
            "ElectraBackbone",
            SIZES,
            vocab_size=VOCABULARY,
            num_heads=4,
            embedding_dim=16,
            max_sequence_length=POSITIONS,
        ),
        skip=("pooled_dense*",),
    ),
    "embedding_gemma2": Architecture(
        "embedding_gemma2",
        "EmbeddingGemma2TextModel",
        GEMMA4 | {"hidden_size_per_layer_input": 8, "embedding_dim": 20},
        SEQUENCE,
        hub_config=in_multimodal("embedding_gemma2"),
        hub_key="language_model.{}".format,
        remark=TEXT_ONLY,
    ),
    "esm": Architecture(
        "esm",
        "EsmModel",
        ENCODER | {"position_embedding_type": "rotary", "emb_layer_norm_before": False},
        SEQUENCE,
        hub_key=lambda key: key.replace(".gamma", ".weight").replace(".beta", ".bias"),
        skip=("pooler*", "contact_head*"),
    ),
    "fnet": Architecture(
        "f_net",
        "FNetModel",
        ENCODER,
        POOLED,
        by_hand("FNetBackbone", SIZES, vocabulary_size=VOCABULARY, max_sequence_length=POSITIONS),
        dtypes=("float32",),
    ),
    "modernbert": Architecture(
        "modern_bert",
        "ModernBertModel",
        ENCODER
        | {"local_attention": 6, "global_attn_every_n_layers": 2}
        | {"cls_token_id": 1, "sep_token_id": 2},
        SEQUENCE,
    ),
    "roberta": Architecture(
        "roberta",
        "RobertaModel",
        ENCODER | {"pad_token_id": 1, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
        SEQUENCE,
        hub_key="roberta.{}".format,
        remark="The converter drops the token type, which XLM-RoBERTa's adds to the positions.",
        skip=("pooler*",),
        has_sums=True,
    ),
    "xlm-roberta": Architecture(
        "xlm_roberta",
        "XLMRobertaModel",
        ENCODER | {"pad_token_id": 1, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
        SEQUENCE,
        skip=("pooler*",),
        has_sums=True,
    ),
    "xlnet": Architecture(
        "xlnet",
        "XLNetModel",
        {"vocab_size": VOCABULARY, "d_model": WIDTH, "n_layer": 2, "n_head": 4, "d_inner": INNER},
        Task(
            lambda rng: {"ids": tokens(rng)[:1], "segments": np.int32([[0] * 7 + [1] * 5])},
            lambda model, ids, segments: model(ids.long(), token_type_ids=segments.long())[:1],
            lambda model, ids, segments: (
                model(token_inputs(model, ids) | {"segment_ids": segments}),
            ),
        ),
        by_hand("XLNetBackbone", HEADS),
        dtypes=("float32",),
        refused="transformers holds attention as five bare tensors of one shape, and keras-hub as "
        "dense layers inside an attention layer. The probe does not pair those.",
        remark="A batch of one, since keras-hub mixes up the positions of a larger one.",
    ),
}

ENCODER_DECODERS = {
    "bart": Architecture(
        "bart",
        "BartModel",
        SEQ2SEQ | {"max_position_embeddings": POSITIONS},
        TWO_SEQUENCES,
        hub_config=lambda config: config | {"num_hidden_layers": 2},
    ),
    "t5": Architecture(
        "t5",
        "T5Model",
        {"vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": 8, "d_ff": INNER}
        | {"num_layers": 2, "num_heads": 4, "feed_forward_proj": "gated-relu"},
        TWO_SEQUENCES,
        by_hand("T5Backbone", HEADS),
    ),
    "t5gemma": Architecture(
        "t5gemma",
        "T5GemmaModel",
        {
            "encoder": GEMMA2 | LONG_WINDOW,
            "decoder": GEMMA2 | LONG_WINDOW,
            "vocab_size": VOCABULARY,
        },
        TWO_SEQUENCES,
        remark=INSIDE_THE_WINDOW,
        dtypes=("float32",),  # In bfloat16, keras-hub rounds the embeddings' scale.
    ),
}

PAIRS = DECODERS | MIXTURES | ENCODERS | ENCODER_DECODERS
