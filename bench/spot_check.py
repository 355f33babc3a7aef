"""Checks on a few whole tensors of an output, so that a wrong result cannot post a time."""

from pathlib import Path

import numpy as np

import tensor_files
from fixtures import BITS, GROUP_SIZE, SCALE, Shape, peft_key
from tensor_files import Array

# Tools that round at different steps differ by a few percent of the update. A missing update
# differs by 100%, and a transposed one by more.
TOLERANCE = 0.1


def modules(shape: Shape) -> list[str]:
    """A square, a wide and a tall weight, from the first, middle and last layers."""
    return [
        "model.layers.0.self_attn.q_proj",
        f"model.layers.{shape.layers // 2}.mlp.down_proj",
        f"model.layers.{shape.layers - 1}.mlp.up_proj",
    ]


def update_of(adapter: Path, module: str) -> Array:
    a, b = (tensor_files.read(adapter, peft_key(module, f"lora_{f}.weight")) for f in "AB")
    update: Array = SCALE * b.astype(np.float64) @ a
    return update


def sample(shape: Shape, model: Path) -> Array:
    """The checked weights of a dense model, end to end."""
    weights = [tensor_files.read(model, f"{module}.weight") for module in modules(shape)]
    return np.concatenate(weights, axis=None)


def fused(model: Path, adapter: Path, module: str, *, dora: bool = False) -> Array:
    """A module's weight after fusing a PEFT adapter, worked out in f64 and rounded to bf16."""
    weight = tensor_files.read(model, f"{module}.weight") + update_of(adapter, module)
    if dora:
        magnitude = tensor_files.read(adapter, peft_key(module, "lora_magnitude_vector"))
        weight *= (magnitude / np.linalg.norm(weight, axis=1))[:, None]
    return tensor_files.from_bf16(tensor_files.to_bf16(weight))


def reference(shape: Shape, model: Path, adapter: Path, *, dora: bool = False) -> Array:
    """What `sample` should find after fusing a PEFT adapter."""
    weights = [fused(model, adapter, module, dora=dora) for module in modules(shape)]
    return np.concatenate(weights, axis=None)


def agreement(ours: Array, theirs: Array, base: Array, name: str) -> str:
    """Say how close lorafuse's sample is to another. Ends the benchmark if it is not close."""
    distance = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - base))
    # Written so that NaN fails too.
    if not distance <= TOLERANCE:
        raise SystemExit(f"lorafuse's output differs from {name} by {distance:.0%} of the update")
    return f"{np.mean(ours == theirs):.3%} of values equal those of {name}"


def _dequantize(model: Path, module: str) -> Array:
    words, scales, biases = (
        tensor_files.read(model, f"{module}.{part}") for part in ("weight", "scales", "biases")
    )
    codes = (words[..., None] >> np.arange(0, 32, BITS, dtype=np.uint32)) & (2**BITS - 1)
    groups = codes.reshape(len(words), -1, GROUP_SIZE)
    values: Array = groups * scales[..., None] + biases[..., None]
    return values.reshape(len(words), -1)


def quantized_sample(shape: Shape, model: Path) -> Array:
    """The checked weights of a quantized model, end to end."""
    return np.concatenate([_dequantize(model, module) for module in modules(shape)], axis=None)


def retained(shape: Shape, model: Path, adapter: Path, fused: Path) -> float:
    """The share of a PEFT adapter's update that a quantized output holds."""
    kept = intended = 0.0
    for module in modules(shape):
        update = update_of(adapter, module)
        kept += float(np.vdot(_dequantize(fused, module) - _dequantize(model, module), update))
        intended += float(np.vdot(update, update))
    return kept / intended
