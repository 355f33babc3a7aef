"""mlx-lm loads a fused mxfp4, mxfp8 or nvfp4 model, and finds the update in it."""

import json
import shutil
import statistics
import subprocess
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers

CONFIG = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-5,
}
LORA = {"rank": 4, "scale": 2.0, "dropout": 0.0}


def save_inputs(
    folder: Path, mode: str, bits: int, group_size: int, size: float = 0.01
) -> nn.Module:
    """Saves a base that MLX quantized and an adapter for it, and returns the unmerged model."""
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(CONFIG))
    settings = {"mode": mode, "bits": bits, "group_size": group_size}
    nn.quantize(model, **settings)
    mlx_lm.utils.save_model(folder / "base", model)
    mlx_lm.utils.save_config(CONFIG | {"quantization": settings}, folder / "base/config.json")

    model.freeze()
    linear_to_lora_layers(model, 1, LORA)
    for _, module in model.named_modules():
        if "lora_b" in module:
            module.lora_b = size * mx.random.normal(module.lora_b.shape)
    adapter = folder / "adapter"
    adapter.mkdir()
    factors = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(str(adapter / "adapters.safetensors"), factors)
    description = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": LORA}
    (adapter / "adapter_config.json").write_text(json.dumps(description))
    return model


def values(layer: nn.Module) -> mx.array:
    settings = {"mode": layer.mode, "bits": layer.bits, "group_size": layer.group_size}
    return mx.dequantize(layer.weight, layer.scales, dtype=mx.float32, **settings)


@pytest.mark.parametrize(
    ("mode", "bits", "group_size", "options", "fused_mode"),
    [
        ("mxfp4", 4, 32, [], "mxfp4"),
        ("mxfp8", 8, 32, [], "mxfp8"),
        ("nvfp4", 4, 16, [], "nvfp4"),
        ("mxfp4", 4, 32, ["--bits", "8"], "mxfp8"),
    ],
)
def test_mlx_lm_finds_the_update_in_the_fused_model(
    binary: Path,
    tmp_path: Path,
    mode: str,
    bits: int,
    group_size: int,
    options: list[str],
    fused_mode: str,
) -> None:
    unmerged = save_inputs(tmp_path, mode, bits, group_size)
    inputs = ["--model", "base", "--adapter", "adapter"]
    for command in (["fuse", "--output", "fused", *options], ["verify", "--fused", "fused"]):
        subprocess.run([binary, *command, *inputs], cwd=tmp_path, check=True, timeout=120)

    fused, _ = mlx_lm.utils.load_model(tmp_path / "fused")
    assert mx.isfinite(fused(mx.array([[1, 2, 3]]))).all()
    layers, shares = dict(fused.named_modules()), []
    for name, module in unmerged.named_modules():
        if "lora_b" in module:
            assert layers[name].mode == fused_mode
            update = module.scale * (module.lora_a @ module.lora_b).T
            moved = values(layers[name]) - values(module.linear)
            shares.append(((moved * update).sum() / (update * update).sum()).item())
    assert len(shares) == 7
    assert statistics.median(shares) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("mode", "bits", "group_size"), [("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]
)
@pytest.mark.parametrize("size", [0.1, 0.002])
def test_mlx_lms_own_merge_verifies_only_if_it_kept_the_update(
    binary: Path, tmp_path: Path, mode: str, bits: int, group_size: int, size: float
) -> None:
    model = save_inputs(tmp_path, mode, bits, group_size, size)
    adapted = [(name, module) for name, module in model.named_modules() if "lora_b" in module]
    model.update_modules(tree_unflatten([(name, module.fuse()) for name, module in adapted]))
    mlx_lm.utils.save_model(tmp_path / "fused", model)
    shutil.copy(tmp_path / "base/config.json", tmp_path / "fused")

    command = [binary, "verify", "--model", "base", "--adapter", "adapter", "--fused", "fused"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    if size == 0.1:
        assert result.returncode == 0, result.stderr
    else:
        assert result.returncode == 1
        assert "its update" in result.stderr
        assert "is wrong" not in result.stderr
