"""A tiny config for each of transformers' model types, made by shrinking its default one."""

import itertools
from typing import Any

from transformers import CONFIG_MAPPING

VOCABULARY = 400
LAYERS = 4

_VALUES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    64: """hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size
        attention_hidden_size""",
    48: """intermediate_size n_inner ffn_dim d_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_inner
        shared_intermediate_size intermediate_size_mlp dense_intermediate_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size
        expert_ffn_hidden_size""",
    16: """head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank kv_channels linear_key_head_dim
        linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim""",
    8: """sliding_window attention_chunk_size qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state
        ssm_state_size state_size chunk_size mamba_chunk_size hidden_size_per_layer_input mamba_n_heads
        mamba_num_heads""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads""",
    2: """num_key_value_heads num_experts_per_tok top_k_experts moe_k moe_topk linear_num_key_heads
        index_n_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers depth",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers num_nextn_predict_layers",
}
_SMALL: dict[str, Any] = {key: value for value, keys in _VALUES.items() for key in keys.split()}
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers
    num_encoder_layers num_blocks"""
_SMALL |= dict.fromkeys(_DEPTHS.split(), LAYERS) | {"initializer_range": 0.1, "is_decoder": True}

# What the rules above do not get right for a type.
_OWN: dict[str, dict[str, Any]] = {
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe", "mlp"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    # Gemma 4 does not scale its scores down, so larger heads magnify fp32's rounding past the limit. So do
    # narrow per-layer inputs: at 8, the weights' last bit moves transformers' own second gradient by 0.1%.
    "gemma4_text": {"head_dim": 4, "global_head_dim": 8, "hidden_size_per_layer_input": 64},
    "gemma4_unified_text": {"head_dim": 4, "global_head_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
}


def tiny_config(model_type: str, **changes: Any) -> Any:
    return CONFIG_MAPPING[model_type](**_settings(CONFIG_MAPPING[model_type]()) | changes)


def _settings(default: Any) -> dict[str, Any]:
    given = default.to_dict()
    settings = {key: value for key, value in _SMALL.items() if key in given}
    if "qk_rope_head_dim" in given:  # latent attention has a key for each head, and works out its sizes
        settings = {key: value for key, value in settings.items() if key != "head_dim"}
        settings["num_key_value_heads"] = 4
    layers = getattr(default, "num_hidden_layers", None)
    for key, value in given.items():
        if key in default.sub_configs and (part := getattr(default, key)) is not None:
            settings[key] = _settings(part) | {"model_type": part.model_type}
        elif isinstance(value, list) and len(value) == layers:  # one of each kind of layer
            kinds = {repr(kind): kind for kind in value}.values()
            settings[key] = list(itertools.islice(itertools.cycle(kinds), LAYERS))
    return settings | _OWN.get(default.model_type, {})
