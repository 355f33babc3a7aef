"""Small random models whose weights are wide enough for every quantized format."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

# A config gets those of these settings that it has a field for.
SETTINGS = {
    "vocab_size": 256,
    "vocab_size_per_layer_input": 256,
    "max_position_embeddings": 128,
    "hidden_size": 128,
    "hidden_size_per_layer_input": 128,
    "num_hidden_layers": 2,
    "depth": 1,
    "embed_dim": 128,
    "num_attention_heads": 2,
    "num_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 256,
    "out_hidden_size": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "moe_num_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_k": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "num_kv_shared_layers": 0,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "full_attention_interval": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

# What some types need beyond those.
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "exaone4": {"sliding_window_pattern": "LG"},
    "gpt2": {"n_inner": 512},
    "gpt_bigcode": {"n_inner": 256, "mlp_bias": True},
    "gpt_neox": {"intermediate_size": 512},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": CONVOLUTIONS | {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": CONVOLUTIONS,
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "mistral3": {"tie_word_embeddings": False},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
}

# Fields that mlx-lm reads from a released config, and that transformers no longer writes.
AS_RELEASED = {
    "rope_theta": 10000.0,
    "head_dim": 64,
    "partial_rotary_factor": 0.5,
    "rotary_dim": 32,
    "rotary_emb_base": 10000,
    "rotary_pct": 0.25,
    "n_ctx": 128,
    "vocab_size": 256,
    "intermediate_size": 256,
    "full_attention_interval": 2,
    "tie_word_embeddings": False,
    "mlp_bias": False,
    "post_norm": False,
    "qk_norm": True,
    "shared_intermediate_size": 0,
    "block_dim": 128,
    "block_ff_dim": 256,
    "rope_scaling": None,
}


def shrink(config: Any) -> dict[str, Any]:
    """The config's fields, with the settings above and two layers of different kinds."""
    fields = config.to_dict()
    layers = fields.get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    for name, value in fields.items():
        if name in config.sub_configs and value:
            fields[name] = shrink(getattr(config, name))
        elif name == "per_layer_config" and value:
            fields[name] = {1: next(iter(value.values()))}
        elif isinstance(value, list) and len(value) == layers:
            fields[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    settings = {config.attribute_map.get(name, name): value for name, value in SETTINGS.items()}
    return fields | {name: value for name, value in settings.items() if name in fields}


def build(model_type: str, **fields: Any) -> Any:
    """A bfloat16 model of this type, of the class that its releases have."""
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrink(default) | OWN_SETTINGS.get(model_type, {}) | fields)
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    name = multimodal or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    with torch.device("meta"):
        if getattr(transformers, name)(config).num_parameters() > 40_000_000:
            raise ValueError(f"{model_type} has a size that SETTINGS does not name")
    torch.manual_seed(0)
    model = getattr(transformers, name)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(mean=0.5 if parameter.ndim == 1 else 0.0, std=0.05)
    return model.to(torch.bfloat16).eval()


def save_for_mlx_lm(model_type: str, folder: Path) -> None:
    """Saves a model as it would have been released."""
    model = build(model_type)
    # GPT-2 was released without its prefix, and Qwen3.5 with its experts stacked.
    model = model.transformer if model_type == "gpt2" else model
    model.save_pretrained(folder, save_original_format=model_type != "qwen3_5_moe")
    config = json.loads((folder / "config.json").read_text())
    for level in [config, config.get("text_config", {})]:
        level.update(AS_RELEASED | level)
        if model_type == "deepseek_v2":
            level["rope_scaling"] = {"type": "yarn", "factor": 1.0}
        if "num_local_experts" in level:
            level["num_experts"] = level["num_local_experts"]
    (folder / "config.json").write_text(json.dumps(config))
