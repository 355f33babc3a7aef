"""Adapters cross mlx-lm's conversion in both directions, and `verify` follows that conversion.

The models are tiny and random. A fused model must give the logits of the unmerged one, although the
other tool runs it.
"""

import json
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import mlx_lm.fuse
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from language_model import load, logits

TOKENS = [3, 41, 7, 7, 58, 20, 11]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SHARED = {"shared_expert_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": SIZES | HYBRID,
    "qwen3_5_moe": {
        "text_config": SIZES | HYBRID | EXPERTS | SHARED,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 64, "num_position_embeddings": 4},
    },
    "qwen3_next": SIZES | HYBRID | EXPERTS | SHARED,
    "mamba": {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "gpt2": {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_ctx": 16},
    "mixtral": SIZES | LOCAL_EXPERTS,
    "qwen3_moe": SIZES | EXPERTS | {"head_dim": 32},
    "granitemoe": SIZES | LOCAL_EXPERTS,
    "deepseek_v3": SIZES
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 32}
    | {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16},
    "llama4": {
        "text_config": SIZES | LOCAL_EXPERTS | {"head_dim": 32, "num_experts_per_tok": 1},
        "vision_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"intermediate_size": 64, "image_size": 28, "vision_output_dim": 16}
        | {"projector_input_dim": 16, "projector_output_dim": 16},
    },
}
NORMS = ["input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "norm"]


def run(binary: Path, folder: Path, command: str) -> subprocess.CompletedProcess[str]:
    arguments = [str(binary), *command.split(), "--adapter", "adapter"]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=120)


def succeed(binary: Path, folder: Path, command: str) -> None:
    result = run(binary, folder, command)
    assert result.returncode == 0, result.stderr


def shake(model: torch.nn.Module) -> None:
    """Moves every trainable value, so that no norm or factor is left as it was initialised."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)


def save_base(folder: Path, name: str, dtype: torch.dtype = torch.float32) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **MODELS[name])
    has_tower = "vision_config" in MODELS[name]
    auto = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    model = auto.from_config(config, dtype=dtype).eval()
    shake(model)
    # The published GPT-2 is saved without its head, and so without a prefix.
    saved = model.transformer if name == "gpt2" else model
    # The published Qwen3.5 has its experts stacked, as they are in memory.
    saved.save_pretrained(folder / "base", save_original_format=name != "qwen3_5_moe")
    words = Tokenizer(WordLevel({str(id): id for id in range(64)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder / "base")

    # mlx-lm reads these fields as the published configs have them.
    path = folder / "base/config.json"
    fields = json.loads(path.read_text())
    fields["model_type"] = name.removesuffix("_text")
    text = fields.get("text_config", fields)
    text |= text.get("rope_parameters", {}) | {"full_attention_interval": 2}
    if name == "qwen3_moe":
        text["num_experts"] = EXPERTS["num_experts"]
    if name == "llama4":
        text["rope_scaling"] = None
    path.write_text(json.dumps(fields))
    return model


def convert(folder: Path, source: str, result: str, **options: Any) -> None:
    mlx_lm.convert(str(folder / source), str(folder / result), **options)


def train_with_peft(folder: Path, base: Any, **options: Any) -> Any:
    model = get_peft_model(base, LoraConfig(r=2, **options))
    shake(model)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model.eval()


def train_with_mlx_lm(folder: Path, kind: str) -> Any:
    """Freezes and saves as `mlx_lm.lora` does."""
    model = mlx_lm.load(str(folder / "base"))[0]
    model.freeze()
    parameters = {"rank": 2, "scale": 2.0, "dropout": 0.0}
    if kind == "full":
        for layer in model.layers:
            layer.unfreeze()
    else:
        linear_to_lora_layers(model, 2, parameters)
    mx.random.seed(0)
    trainable = model.trainable_parameters()
    trained = tree_map(lambda it: it + 0.1 * mx.random.normal(it.shape, it.dtype), trainable)
    model.update(trained)
    (folder / "adapter").mkdir()
    mx.save_safetensors(str(folder / "adapter/adapters.safetensors"), dict(tree_flatten(trained)))
    settings = {"fine_tune_type": kind, "num_layers": 2, "lora_parameters": parameters}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(settings))
    return model


def mlx_logits(model: Any) -> Any:
    model.eval()
    return np.array(model(mx.array([TOKENS]))[0])


def assert_same_model(fused: Any, unmerged: Any, base: Any) -> None:
    assert np.abs(fused - unmerged).max() < 1e-3 * np.abs(base - unmerged).max()


@pytest.mark.parametrize(
    ("name", "targets", "whole"),
    [
        ("qwen3_5_text", ["q_proj", "in_proj_qkv"], [*NORMS, "conv1d"]),
        ("qwen3_next", ["q_proj"], [*NORMS, "conv1d"]),
        ("gpt2", ["c_fc"], ["c_attn", "c_proj"]),
    ],
)
def test_a_peft_adapter_goes_into_a_converted_base(
    binary: Path, tmp_path: Path, name: str, targets: list[str], whole: list[str]
) -> None:
    base = save_base(tmp_path, name)
    before = logits(base, TOKENS).numpy()
    unmerged = train_with_peft(tmp_path, base, target_modules=targets, modules_to_save=whole)
    convert(tmp_path, "base", "converted")
    succeed(binary, tmp_path, "fuse --model converted --output fused")
    fused = mlx_lm.load(str(tmp_path / "fused"))[0]
    assert_same_model(mlx_logits(fused), logits(unmerged, TOKENS).numpy(), before)
    succeed(binary, tmp_path, "verify --model converted --fused fused")


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "mamba", "gpt2"])
def test_mlx_lms_whole_layers_go_into_an_original_base(
    binary: Path, tmp_path: Path, name: str
) -> None:
    before = logits(save_base(tmp_path, name), TOKENS).numpy()
    unmerged = mlx_logits(train_with_mlx_lm(tmp_path, "full"))
    succeed(binary, tmp_path, "fuse --model base --output fused --conv1d transpose")
    assert_same_model(mlx_logits(mlx_lm.load(str(tmp_path / "fused"))[0]), unmerged, before)
    config = AutoConfig.for_model(name, **MODELS[name])
    config.to_json_file(tmp_path / "fused/config.json")
    assert_same_model(logits(load(tmp_path / "fused"), TOKENS).numpy(), unmerged, before)


@pytest.mark.parametrize("dora", [False, True])
def test_lora_follows_a_convolutions_channels(binary: Path, tmp_path: Path, dora: bool) -> None:
    torch.manual_seed(0)
    base = torch.nn.Sequential(OrderedDict(stem=torch.nn.Conv2d(4, 5, (2, 3), bias=False)))
    (tmp_path / "base").mkdir()
    channels_last = {"stem.weight": base.stem.weight.detach().permute(0, 2, 3, 1).contiguous()}
    save_file(channels_last, tmp_path / "base/model.safetensors", {"format": "mlx"})
    image = torch.randn(1, 4, 6, 7)

    def output(model: Any) -> Any:
        return model(image).detach().permute(0, 2, 3, 1).numpy()

    before = output(base)
    unmerged = train_with_peft(tmp_path, base, target_modules=["stem"], use_dora=dora)
    succeed(binary, tmp_path, "fuse --model base --output fused")
    weight = mx.load(str(tmp_path / "fused/model.safetensors"))["stem.weight"]
    fused = mx.conv2d(mx.array(image.permute(0, 2, 3, 1).numpy()), weight)
    assert_same_model(np.array(fused), output(unmerged), before)


def assert_each_damage_is_found(binary: Path, folder: Path) -> None:
    """Reverses each stack, and takes 1 from a norm."""
    path = folder / "fused/model.safetensors"
    right = mx.load(str(path))
    mx.eval(right)
    ends = ("gate_proj", "up_proj", "down_proj", "embed_q", "unembed_out", "input_layernorm")
    for key, value in right.items():
        if ".layers.1." in key and key.removesuffix(".weight").endswith(ends) and value.ndim != 2:
            wrong = value[::-1] if value.ndim == 3 else value - 1
            mx.save_safetensors(str(path), right | {key: wrong}, {"format": "mlx"})
            result = run(binary, folder, "verify --model base --fused fused")
            assert result.returncode == 1, key
            assert key.partition(".layers.")[2] in result.stderr


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "lora") for name in MODELS if name != "gpt2"] + [("qwen3_next", "full")],
)
def test_verify_follows_mlx_lms_merge_of_an_original_base(
    binary: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, name: str, kind: str
) -> None:
    save_base(tmp_path, name, torch.bfloat16)
    train_with_mlx_lm(tmp_path, kind)
    monkeypatch.chdir(tmp_path)
    command = "fuse --model base --adapter-path adapter --save-path fused"
    monkeypatch.setattr(sys, "argv", command.split())
    mlx_lm.fuse.main()
    succeed(binary, tmp_path, "verify --model base --fused fused")

    convert(tmp_path, "fused", "quantized", quantize=True, q_bits=8, q_group_size=32)
    succeed(binary, tmp_path, "verify --model base --fused quantized")
    convert(tmp_path, "base", "untrained")
    result = run(binary, tmp_path, "verify --model base --fused untrained")
    assert result.returncode == 1
    assert "is missing" not in result.stderr
    assert_each_damage_is_found(binary, tmp_path)
