"""Chooses a class for each architecture in transformers and builds a tiny random model of it."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import modeling_auto

# An architecture is tried with the first of these tasks that it has.
TASKS = [
    "IMAGE_TEXT_TO_TEXT",
    "MULTIMODAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "SEMANTIC_SEGMENTATION",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
    "CTC",
    "AUDIO_CLASSIFICATION",
    "ZERO_SHOT_IMAGE_CLASSIFICATION",
]
MOST_PARAMETERS = 6_000_000
VOCABULARY = 101
# Values for fields that a model needs and that its default config leaves empty.
STAND_INS = {
    "head_dim": 8,
    "moe_intermediate_size": 20,
    "n_routed_experts": 3,
    "n_shared_experts": 1,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "vocabulary_map": {"<image>": 0},
}

LAYER_COUNT = re.compile(r"(num|n)_(\w+_)?layers?|(encoder|decoder)_layers|depth")
# The first pattern that matches a field's name gives its greatest value.
CEILINGS = [
    (re.compile(pattern), ceiling)
    for pattern, ceiling in [
        (r"vocab", VOCABULARY),
        (r"^(n|num)_(expert_)?groups?$|topk_group|first_k_dense|num_dense_layers", 1),
        (r"index_topk", 16),
        (r"per_tok|top_?k|moe_k$|selected_experts|active_experts", 2),
        (r"experts$", 3),
        (r"heads?$|query_groups", 4),
        (r"(rope|nope)_head_dim|rotary_dim", 4),
        (r"head_(dim|size)|d_head|d_kv|kv_channels", 8),
        (r"(moe|expert)\w*_(size|dim)", 20),
        (r"intermediate|ffn|d_ff|mlp_(dim|hidden)|inner|feedforward", 48),
        (r"position|seq_len|n_ctx|context_length|image_size", 64),
        (r"^embedding_size|rank$|state_size|d_state", 16),
        (r"(hidden|embed\w*|codebook|projection)_sizes?|dims?$|d_model|n_embd|channels", 32),
        (r"hidden_size|width|^d_embed", 32),
    ]
]


def architectures() -> dict[str, str]:
    """The name of the class to try for each model type."""
    chosen: dict[str, str] = {}
    for task in TASKS:
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            chosen.setdefault(model_type, name if isinstance(name, str) else name[0])
    for model_type, name in modeling_auto.MODEL_MAPPING_NAMES.items():
        if isinstance(name, str) and any(
            map(get_checkpoint_conversion_mapping, [model_type, name])
        ):
            chosen.setdefault(model_type, name)
    return chosen


def build(model_type: str, class_name: str) -> Any:
    """A model with random weights, from the first config that the class accepts."""
    model_class = getattr(transformers, class_name)
    default = transformers.AutoConfig.for_model(model_type)
    if model_class.config_class is type(default.get_text_config()):
        default = default.get_text_config()
    errors = []
    for fields in candidates(default.to_dict()):
        try:
            config = type(default).from_dict(fields)
            with torch.device("meta"):
                model = model_class(config)
            if model.num_parameters() > MOST_PARAMETERS:
                raise ValueError(f"it still has {model.num_parameters()} parameters")
            model = model_class(config)
        except Exception as error:
            errors.append(error)
            continue
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.normal_(mean=0.5 if parameter.ndim == 1 else 0.0, std=0.1)
        return model.float().eval()
    raise errors[0]


def candidates(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Small configs. Later ones keep more of the default, for classes that check their fields."""
    for cut_layers, fill_in, head_width in itertools.product([True, False], [False, True], [8, 16]):
        yield shrink(fields, cut_layers, fill_in, head_width)


def shrink(
    fields: dict[str, Any], cut_layers: bool, fill_in: bool, head_width: int
) -> dict[str, Any]:
    small = {
        name: shrink(value, cut_layers, fill_in, head_width)
        if isinstance(value, dict)
        else narrow(str(name), value)
        for name, value in fields.items()
    }
    layers = fields.get("num_hidden_layers") or 0
    stand_ins = STAND_INS | {"layer_types": ["full_attention"] * layers}
    small |= {
        name: value for name, value in stand_ins.items() if fill_in and small.get(name, 0) is None
    }
    if "mrope_section" in small:
        small["mrope_section"] = [head_width // 2 - 2, 1, 1]
    # A Mamba layer is twice as wide as the model, and its heads must fill it.
    for name in ["head_dim", "mamba_d_head", "mamba_head_dim", "mamba_headdim"]:
        if isinstance(small.get(name), int):
            small[name] = head_width
    # Keep grouped queries where the default has them, so that Q, K and V differ in shape.
    shared, heads = fields.get("num_key_value_heads"), fields.get("num_attention_heads")
    if isinstance(shared, int) and isinstance(heads, int) and shared < heads:
        small["num_key_value_heads"] = min(shared, 2)
    if cut_layers:
        keep_two_layers(small)
    return small


def narrow(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [narrow(name, item) for item in value]
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 20
    if name == "depths":
        return 1
    return min(value, next((most for field, most in CEILINGS if field.search(name)), value))


def keep_two_layers(fields: dict[str, Any]) -> None:
    """Leaves two layers, of different kinds if the config lists a kind for each."""
    counts = {
        name: value
        for name, value in fields.items()
        if LAYER_COUNT.fullmatch(str(name)) and type(value) is int and value > 2
    }
    for name, value in fields.items():
        if isinstance(value, list) and len(value) in counts.values():
            fields[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    if counts and (overrides := fields.get("per_layer_config")):
        fields["per_layer_config"] = {1: next(iter(overrides.values()))}
    fields.update(dict.fromkeys(counts, 2))
