"""`lorafuse verify` passes the right merges of PEFT and mlx-lm, and catches their wrong ones."""

import json
import subprocess
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
import pytest
import torch
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

Config = LlamaConfig | GPT2Config
LLAMA = LlamaConfig(
    vocab_size=96,
    hidden_size=128,
    intermediate_size=192,
    num_hidden_layers=1,
    num_attention_heads=4,
    tie_word_embeddings=True,
)
GPT2 = GPT2Config(vocab_size=96, n_embd=128, n_layer=1, n_head=4, n_ctx=32, n_positions=32)


def verify(binary: Path, folder: Path) -> subprocess.CompletedProcess[str]:
    options = ["--model", "base", "--adapter", "adapter", "--fused", "fused"]
    options += ["--conv1d", "transpose"]
    command = [binary, "verify", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def save_base(folder: Path, config: Config, dtype: torch.dtype = torch.bfloat16) -> torch.nn.Module:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    # The published GPT-2 is saved without its head, and so without a prefix.
    (model.transformer if config is GPT2 else model).save_pretrained(folder / "base")
    return model


def merge_with_peft(folder: Path, config: Config, dtype: torch.dtype, **options: object) -> None:
    model = get_peft_model(save_base(folder, config, dtype), LoraConfig(r=4, **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    model.merge_and_unload().save_pretrained(folder / "fused", max_shard_size="100KB")


def merge_with_mlx_lm(
    folder: Path,
    config: Config,
    bits: int | None,
    size: float,
    dequantize: bool = False,
    dora: bool = False,
) -> None:
    """The steps of `mlx_lm.fuse`, which itself needs a tokenizer."""
    save_base(folder, config)
    model, fields = mlx_lm.utils.load_model(folder / "base")

    def save(name: str) -> None:
        mlx_lm.utils.save_model(folder / name, model)
        mlx_lm.utils.save_config(fields, folder / name / "config.json")

    if bits:
        nn.quantize(model, group_size=64, bits=bits)
        fields["quantization"] = {"group_size": 64, "bits": bits}
        save("base")
    model.freeze()
    mx.random.seed(0)
    parameters = {"rank": 4, "scale": 2.0, "dropout": 0.0}
    linear_to_lora_layers(model, 1, parameters, use_dora=dora)
    for _, module in model.named_modules():
        if "lora_b" in module:
            module.lora_b = size * mx.random.normal(module.lora_b.shape)
    adapter = folder / "adapter"
    adapter.mkdir()
    factors = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(str(adapter / "adapters.safetensors"), factors)
    kind = "dora" if dora else "lora"
    settings = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))

    adapted = [(name, module) for name, module in model.named_modules() if "lora_b" in module]
    model.update_modules(tree_unflatten([(n, m.fuse(dequantize=dequantize)) for n, m in adapted]))
    if dequantize:
        model = mlx_lm.utils.dequantize_model(model)
        fields.pop("quantization")
        fields.pop("quantization_config", None)
    save("fused")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_pefts_right_merges_pass(
    binary: Path, tmp_path: Path, config: Config, dora: bool, dtype: torch.dtype
) -> None:
    merge_with_peft(tmp_path, config, dtype, target_modules="all-linear", use_dora=dora)
    result = verify(binary, tmp_path)
    assert result.returncode == 0, result.stderr


def test_pefts_merge_of_a_tied_head_is_caught(binary: Path, tmp_path: Path) -> None:
    merge_with_peft(tmp_path, LLAMA, torch.float32, target_modules=["q_proj", "lm_head"])
    result = verify(binary, tmp_path)
    assert result.returncode == 1
    assert "model.embed_tokens.weight is changed by no adapter" in result.stderr
    assert "q_proj" not in result.stderr


@pytest.mark.parametrize(
    ("config", "bits", "size", "options"),
    [
        (LLAMA, None, 0.01, {}),
        (LLAMA, None, 0.01, {"dora": True}),
        (GPT2, None, 0.01, {}),
        (LLAMA, 8, 0.01, {}),
        (LLAMA, 4, 0.05, {}),
        (LLAMA, 4, 0.002, {"dequantize": True}),
    ],
)
def test_mlx_lms_right_merges_pass(
    binary: Path,
    tmp_path: Path,
    config: Config,
    bits: int | None,
    size: float,
    options: dict[str, bool],
) -> None:
    merge_with_mlx_lm(tmp_path, config, bits, size, **options)
    result = verify(binary, tmp_path)
    assert result.returncode == 0, result.stderr


def test_mlx_lms_erased_4_bit_update_is_caught(binary: Path, tmp_path: Path) -> None:
    merge_with_mlx_lm(tmp_path, LLAMA, 4, 0.002)
    result = verify(binary, tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("rounding to 4-bit") == 7, result.stderr
