"""PEFT and mlx-lm load what `lorafuse convert` writes, and compute what its inputs compute.

Models are tiny and random. Differences in logits are compared with the adapter's whole effect.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import peft
import pytest
import torch
import transformers
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model

TOKENS = [[3, 17, 5, 42, 8, 23, 11]]
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
MIXTURES = {
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
MULTIMODAL = {"gemma3": "gemma3_text", "mistral3": "mistral"}
# Every type whose names src/save/naming.rs translates.
TYPES = ["cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama"]
TYPES += ["mistral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3", "starcoder2"]
TYPES += [*MIXTURES, *MULTIMODAL]


def make_base(folder: Path, model_type: str, **fields: Any) -> Path:
    torch.manual_seed(0)
    text = SIZES | MIXTURES.get(model_type, {}) | fields
    if model_type in MULTIMODAL:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        text |= {"model_type": MULTIMODAL[model_type]}
        text = {"text_config": text, "vision_config": vision}
        text |= {"tie_word_embeddings": model_type == "gemma3"}
    if model_type == "gpt_neox":
        del text["num_key_value_heads"]
    config = transformers.AutoConfig.for_model(model_type, **text)
    model = auto_class(config).from_config(config)
    base = folder / "base"
    # The published GPT-2 is saved without its head, and mlx-lm loads only that form.
    (model.transformer if model_type == "gpt2" else model).save_pretrained(base)

    # mlx-lm needs these where published configs have them.
    saved = json.loads((base / "config.json").read_text())
    level = saved.get("text_config", saved)
    rope = level.get("rope_parameters") or {}
    level.setdefault("rope_theta", rope.get("rope_theta", 10000.0))
    if model_type == "gpt2":
        level |= {"n_ctx": level["n_positions"], "architectures": ["GPT2LMHeadModel"]}
    if model_type == "gpt_neox":
        level |= {"rotary_emb_base": 10000, "rotary_pct": rope["partial_rotary_factor"]}
    if model_type == "phi":
        level |= {"partial_rotary_factor": rope["partial_rotary_factor"]}
    if model_type.startswith("gemma3"):
        level |= {
            "sliding_window_pattern": 2,
            "layer_types": ["sliding_attention", "full_attention"],
        }
        saved |= {"vocab_size": level["vocab_size"]}
    if model_type == "qwen3_moe":
        level |= {"num_experts": 3}
    (base / "config.json").write_text(json.dumps(saved))
    return base


def auto_class(config: Any) -> Any:
    if config.model_type in MULTIMODAL:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def in_torch(base: Path) -> Any:
    return auto_class(transformers.AutoConfig.from_pretrained(base)).from_pretrained(base).eval()


@torch.no_grad()
def run_peft(base: Path, *adapters: tuple[Path, float]) -> np.ndarray:
    model = in_torch(base)
    for at, (adapter, _) in enumerate(adapters):
        if at == 0:
            model = peft.PeftModel.from_pretrained(model, adapter, adapter_name="part0")
        else:
            model.load_adapter(adapter, adapter_name=f"part{at}")
    if len(adapters) > 1:
        model.base_model.set_adapter([f"part{at}" for at in range(len(adapters))])
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            for at, (_, weight) in enumerate(adapters):
                module.set_scale(f"part{at}", weight)
    return model.eval()(input_ids=torch.tensor(TOKENS)).logits.numpy()


def run_mlx(base: Path, adapter: Path | None = None) -> np.ndarray:
    model, _ = load_model(base)
    if adapter:
        load_adapters(model, str(adapter))
    return np.array(model(mx.array(TOKENS)))


def make_peft(base: Path, name: str, targets: str | list[str], **fields: Any) -> Path:
    torch.manual_seed(len(name))
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": targets} | fields)
    model = peft.get_peft_model(in_torch(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(base.parent / name)
    return base.parent / name


def make_mlx(base: Path, keys: list[str] | None, kind: str = "lora") -> Path:
    mx.random.seed(0)
    model, _ = load_model(base)
    model.freeze()
    lora = {"rank": 2, "scale": 3.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, -1, lora, use_dora=kind == "dora")
    trained = tree_flatten(model.trainable_parameters())
    folder = base.parent / "mlx"
    folder.mkdir()
    noisy = {name: value + 0.1 * mx.random.normal(value.shape) for name, value in trained}
    mx.save_safetensors(str(folder / "adapters.safetensors"), noisy)
    config = {"fine_tune_type": kind, "num_layers": -1, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def convert(binary: Path, base: Path, tool: str, *adapters: Path | str) -> Path:
    output = base.parent / f"for-{tool}-{len(adapters)}"
    options = [part for adapter in adapters for part in ("--adapter", adapter)]
    options += ["--model", base, "--to", tool, "--output", output]
    subprocess.run([binary, "convert", *options], check=True, timeout=60)
    return output


def assert_alike(base: Path, got: np.ndarray, expected: np.ndarray) -> None:
    effect = np.abs(expected - run_peft(base)).max()
    assert np.abs(got - expected).max() < 0.01 * effect


@pytest.mark.parametrize("model_type", TYPES)
def test_each_tool_computes_what_the_other_trained(
    binary: Path, tmp_path: Path, model_type: str
) -> None:
    base = make_base(tmp_path, model_type)
    is_mixture = model_type in MIXTURES
    attention = [f"self_attn.{letter}_proj" for letter in "qkvo"]
    targets: str | list[str] = attention if is_mixture else "all-linear"
    if model_type in MULTIMODAL:
        targets = r".*language_model.*_proj"
    ours = make_peft(base, "peft", targets)
    converted = convert(binary, base, "mlx", ours)
    assert_alike(base, run_mlx(base, converted), run_peft(base, (ours, 1)))

    theirs = make_mlx(base, attention if is_mixture else None)
    converted = convert(binary, base, "peft", theirs)
    assert_alike(base, run_peft(base, (converted, 1)), run_mlx(base, theirs))


def test_dora_goes_both_ways(binary: Path, tmp_path: Path) -> None:
    base = make_base(tmp_path, "llama")
    ours = make_peft(base, "peft", ["q_proj", "up_proj"], use_dora=True)
    converted = convert(binary, base, "mlx", ours)
    assert_alike(base, run_mlx(base, converted), run_peft(base, (ours, 1)))

    theirs = make_mlx(base, ["self_attn.v_proj", "mlp.down_proj"], "dora")
    converted = convert(binary, base, "peft", theirs)
    assert_alike(base, run_peft(base, (converted, 1)), run_mlx(base, theirs))


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_embedding_from_mlx_lm_reaches_a_tied_head(
    binary: Path, tmp_path: Path, is_tied: bool
) -> None:
    base = make_base(tmp_path, "llama", tie_word_embeddings=is_tied)
    theirs = make_mlx(base, ["model.embed_tokens"])
    converted = convert(binary, base, "peft", theirs)
    assert_alike(base, run_peft(base, (converted, 1)), run_mlx(base, theirs))


def test_a_blend_of_both_dialects_computes_the_weighted_sum(binary: Path, tmp_path: Path) -> None:
    base = make_base(tmp_path, "llama", tie_word_embeddings=False)
    targets = ["q_proj", "up_proj", "embed_tokens", "lm_head"]
    ours = make_peft(base, "peft", targets, use_rslora=True, rank_pattern={"up_proj": 6})
    theirs = make_mlx(base, ["self_attn.q_proj", "self_attn.v_proj"])
    expected = run_peft(base, (ours, 0.7), (convert(binary, base, "peft", theirs), -1.5))

    parts = [f"{ours}:0.7", f"{theirs}:-1.5"]
    assert_alike(base, run_peft(base, (convert(binary, base, "peft", *parts), 1)), expected)
    assert_alike(base, run_mlx(base, convert(binary, base, "mlx", *parts)), expected)


def test_whole_modules_and_biases_are_kept_for_peft(binary: Path, tmp_path: Path) -> None:
    base = make_base(tmp_path, "qwen2", tie_word_embeddings=False)
    ours = make_peft(base, "peft", ["q_proj"], modules_to_save=["lm_head"], bias="all")
    converted = convert(binary, base, "peft", ours)
    assert_alike(base, run_peft(base, (converted, 1)), run_peft(base, (ours, 1)))


def test_stacked_experts_are_blended_for_mlx_lm(binary: Path, tmp_path: Path) -> None:
    base = make_base(tmp_path, "qwen3_moe")
    theirs = make_mlx(base, ["mlp.switch_mlp.up_proj", "mlp.switch_mlp.down_proj"])
    converted = convert(binary, base, "mlx", f"{theirs}:1.5", f"{theirs}:-0.5")
    assert_alike(base, run_mlx(base, converted), run_mlx(base, theirs))
