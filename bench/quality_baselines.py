"""Simpler ways to store a fused weight at the base's size, kept for comparison."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from quality_weights import Quantized


def encode(grid: Quantized, target: Tensor, threshold: Tensor | float) -> Quantized:
    """Rounds a value up when its fraction of a step reaches `threshold`."""
    offset = target.view(grid.codes.shape) - grid.biases.float()
    position = (offset / grid.scales.float()).nan_to_num()
    codes = position.floor() + (position - position.floor() >= threshold)
    return replace(grid, codes=codes.clamp(0, 2**grid.bits - 1))


def nearest_on_new_grid(base: Quantized, update: Tensor) -> Quantized:
    target = base.values() + update
    low, high = target.view(base.codes.shape).aminmax(dim=2, keepdim=True)
    scales = ((high - low) / (2**base.bits - 1)).to(base.scales.dtype)
    return encode(replace(base, scales=scales, biases=low.to(base.biases.dtype)), target, 0.5)


def stochastic_on_base_grid(base: Quantized, update: Tensor) -> Quantized:
    return encode(base, base.values() + update, torch.rand(base.codes.shape))


BASELINES: dict[str, Callable[[Quantized, Tensor], Quantized]] = {
    "new grid, nearest code": nearest_on_new_grid,
    "base's grid, stochastic rounding": stochastic_on_base_grid,
}
