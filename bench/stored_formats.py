"""Quantizes a weight to nearest in each format that transformers loads, and decodes it again.

The benchmarks use these because they are quick at any size. tests/interop/test_stored.py holds
lorafuse to each format's own package.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

# The tensors of one module, by what follows the module's path.
Parts = dict[str, Tensor]

GROUP = 128
FP8_MAX = 448
FP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
SHIFTS = torch.arange(0, 32, 4, dtype=torch.int32)


@dataclass(frozen=True)
class Format:
    name: str
    title: str
    config: dict[str, Any]
    encode: Callable[[Tensor], Parts]
    decode: Callable[[Parts], Tensor]


def _pack(codes: Tensor) -> Tensor:
    """Eight 4-bit codes of a row in each word, from the low end."""
    return (codes.int().unflatten(1, (-1, 8)) << SHIFTS).sum(2, dtype=torch.int32)


def _unpack(words: Tensor) -> Tensor:
    return (words[..., None] >> SHIFTS & 15).flatten(1)


def _by_block(scales: Tensor, like: Tensor) -> Tensor:
    spread = scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
    return spread[: like.shape[0], : like.shape[1]]


def _encode_fp8(weight: Tensor) -> Parts:
    scales = torch.max_pool2d(weight.abs()[None], GROUP, ceil_mode=True)[0] / FP8_MAX
    codes = (weight / _by_block(scales, weight)).clamp(-FP8_MAX, FP8_MAX)
    return {"weight": codes.to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def _decode_fp8(parts: Parts) -> Tensor:
    return parts["weight"].float() * _by_block(parts["weight_scale_inv"], parts["weight"])


def _grid(weight: Tensor, dtype: torch.dtype, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """4-bit codes `[out, in]`, and scales and zero points `[out, groups]`."""
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / 15).to(dtype)
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round()
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    return codes.flatten(1), scales, zeros


def _encode_int4(weight: Tensor) -> Parts:
    codes, scales, _ = _grid(weight, torch.bfloat16, symmetric=True)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": _pack(codes), "weight_scale": scales, "weight_shape": shape}


def _decode_int4(parts: Parts) -> Tensor:
    scales = parts["weight_scale"].float().repeat_interleave(GROUP, 1)
    return (_unpack(parts["weight_packed"]) - 8) * scales


def _encode_nf4(weight: Tensor) -> Parts:
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.bfloat16(), quant_type="nf4", compress_statistics=True)
    return {"weight": codes} | {f"weight.{k}": v for k, v in state.as_dict(packed=True).items()}


def _decode_nf4(parts: Parts) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    saved = {name: part for name, part in parts.items() if name != "weight"}
    state = QuantState.from_dict(saved, parts["weight"].device)
    state.dtype = torch.float32
    return dequantize_4bit(parts["weight"], state)


def _encode_gptq(weight: Tensor, desc_act: bool) -> Parts:
    columns = weight.shape[1]
    random = torch.Generator().manual_seed(0)
    order = torch.randperm(columns, generator=random) if desc_act else torch.arange(columns)
    codes, scales, zeros = _grid(weight[:, order], torch.float16, symmetric=True)
    place = order.argsort()
    return {
        "qweight": _pack(codes[:, place]).T,
        "qzeros": _pack(zeros.T - 1),
        "scales": scales.T,
        "g_idx": (place // GROUP).int(),
    }


def _decode_gptq(parts: Parts) -> Tensor:
    group = parts["g_idx"]
    zeros, scales = _unpack(parts["qzeros"]) + 1, parts["scales"].float()
    return (_unpack(parts["qweight"].T) - zeros[group].T) * scales[group].T


def _reordered(codes: Tensor, order: Tensor) -> Tensor:
    return codes.unflatten(1, (-1, 8))[..., order].flatten(1)


def _encode_awq(weight: Tensor) -> Parts:
    codes, scales, zeros = _grid(weight, torch.float16, symmetric=False)
    qweight, qzeros = (_pack(_reordered(part.T, AWQ_ORDER)) for part in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}


def _decode_awq(parts: Parts) -> Tensor:
    codes, zeros = (
        _reordered(_unpack(parts[name]), AWQ_ORDER.argsort()) for name in ("qweight", "qzeros")
    )
    offsets = codes.unflatten(0, (-1, GROUP)) - zeros[:, None]
    return (offsets * parts["scales"].float()[:, None]).flatten(0, 1).T


def _encode_mxfp4(stack: Tensor) -> Parts:
    """Of a stack of experts, `[experts, out, in]`."""
    groups = stack.unflatten(2, (-1, 32))
    exponents = (groups.abs().amax(3) / FP4_LEVELS[-1]).log2().ceil()
    scaled = groups / exponents.exp2()[..., None]
    codes = torch.bucketize(scaled.abs(), (FP4_LEVELS[1:] + FP4_LEVELS[:-1]) / 2) + 8 * (scaled < 0)
    blocks = codes[..., 0::2] | codes[..., 1::2] << 4
    return {"blocks": blocks.byte(), "scales": (exponents + 127).byte()}


def _decode_mxfp4(parts: Parts) -> Tensor:
    codes = torch.stack([parts["blocks"] & 15, parts["blocks"] >> 4], -1).flatten(3).long()
    scales = (parts["scales"].float() - 127).exp2()
    return (torch.cat([FP4_LEVELS, -FP4_LEVELS])[codes] * scales[..., None]).flatten(2)


def _gptq(name: str, title: str, desc_act: bool) -> Format:
    config = {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": desc_act}
    encode = partial(_encode_gptq, desc_act=desc_act)
    return Format(name, title, {"quant_method": "gptq", **config}, encode, _decode_gptq)


FP8 = Format(
    "fp8",
    "FP8 by block",
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]},
    _encode_fp8,
    _decode_fp8,
)
INT4 = Format(
    "int4",
    "compressed-tensors int4",
    {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {
                    "num_bits": 4,
                    "type": "int",
                    "symmetric": True,
                    "strategy": "group",
                    "group_size": GROUP,
                },
            }
        },
    },
    _encode_int4,
    _decode_int4,
)
NF4 = Format(
    "nf4",
    "NF4, doubly quantized",
    {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": "bfloat16",
        "bnb_4bit_quant_storage": "uint8",
    },
    _encode_nf4,
    _decode_nf4,
)
AWQ = Format(
    "awq",
    "AWQ",
    {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    _encode_awq,
    _decode_awq,
)
MXFP4 = Format("mxfp4", "gpt-oss MXFP4", {"quant_method": "mxfp4"}, _encode_mxfp4, _decode_mxfp4)
GPTQ = _gptq("gptq", "GPTQ", desc_act=False)
GPTQ_DESC_ACT = _gptq("gptq-desc-act", "GPTQ with `desc_act`", desc_act=True)


def save(tensors: dict[str, Tensor], config: dict[str, Any], form: Format, directory: Path) -> None:
    directory.mkdir()
    config = config | {"quantization_config": form.config}
    (directory / "config.json").write_text(json.dumps(config, indent=2))
    # The library refuses tensors that are views or share memory.
    owned = {k: v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    save_file(owned, directory / "model.safetensors", {"format": "pt"})


def read(directory: Path, form: Format, prefix: str) -> Tensor:
    """Decodes the weight whose tensors' names start with `prefix`."""
    with safe_open(directory / "model.safetensors", "pt") as file:
        names = [name for name in file.offset_keys() if name.startswith(prefix)]
        return form.decode({name.removeprefix(prefix): file.get_tensor(name) for name in names})
