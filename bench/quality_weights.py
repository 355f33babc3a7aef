"""Reads checkpoints and adapters into f32, sharing no code with the tools under test."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Quantized:
    """An MLX affine weight: codes are `[out, groups, size]`, the rest `[out, groups, 1]`."""

    codes: Tensor
    scales: Tensor
    biases: Tensor
    bits: int

    def values(self) -> Tensor:
        return (self.codes * self.scales.float() + self.biases.float()).flatten(1)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Each row is one little-endian stream of `bits`-wide codes."""
    stream = np.unpackbits(packed.view(torch.uint8).numpy(), axis=1, bitorder="little")
    codes = np.zeros((len(stream), stream.shape[1] // bits), np.uint8)
    for bit in range(bits):
        codes |= stream[:, bit::bits] << bit
    return torch.from_numpy(codes)


def read_checkpoint(directory: Path) -> dict[str, Tensor | Quantized]:
    stored: Weights = {}
    for file in sorted(directory.glob("*.safetensors")):
        stored |= load_file(file)
    config = json.loads((directory / "config.json").read_text())
    weights: dict[str, Tensor | Quantized] = {}
    for module in [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]:
        spec = config["quantization"].get(module, config["quantization"])
        codes = unpack(stored.pop(f"{module}.weight"), spec["bits"])
        weights[f"{module}.weight"] = Quantized(
            codes.unflatten(1, (-1, spec["group_size"])),
            stored.pop(f"{module}.scales").unsqueeze(2),
            stored.pop(f"{module}.biases").unsqueeze(2),
            spec["bits"],
        )
    return weights | stored


def read_weights(directory: Path) -> Weights:
    return {
        name: weight.values() if isinstance(weight, Quantized) else weight.float()
        for name, weight in read_checkpoint(directory).items()
    }


def read_updates(adapter: Path) -> Weights:
    """The `[out, in]` update that an mlx-lm adapter means for each weight."""
    scale = json.loads((adapter / "adapter_config.json").read_text())["lora_parameters"]["scale"]
    factors = load_file(adapter / "adapters.safetensors")
    modules = [name.removesuffix(".lora_a") for name in factors if name.endswith(".lora_a")]
    return {
        f"{module}.weight": scale * factors[f"{module}.lora_b"].T @ factors[f"{module}.lora_a"].T
        for module in modules
    }
