"""Each quantized format that transformers loads, written, decoded and run by its own package."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import bitsandbytes.functional as bnb
import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.pack_quantized import helpers
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

# GPTQModel does not start on two cores without the first, and spends minutes compiling without
# the second.
os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

Tensors = dict[str, Tensor]
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()


@dataclass(frozen=True)
class Decoded:
    """A dense weight, and the gap between the levels around each of its values."""

    values: Tensor
    steps: Tensor


def read_tensors(folder: Path) -> Tensors:
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def write_model(folder: Path, tensors: Tensors, config: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    owned = {k: v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    save_file(owned, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _projections(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Takes each projection's weight out of `tensors`."""
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        yield key.removesuffix(".weight"), tensors.pop(key)


def _modules(tensors: Tensors, mark: str) -> Iterator[tuple[str, Tensors]]:
    """Takes out the tensors of each module that has one named `mark`, except for its bias."""
    for module in [key.removesuffix(f".{mark}") for key in tensors if key.endswith(f".{mark}")]:
        keys = [k for k in tensors if k.startswith(f"{module}.") and k != f"{module}.bias"]
        yield module, {key.removeprefix(f"{module}."): tensors.pop(key) for key in keys}


def _spread(scales: Tensor, block: tuple[int, int], like: Tensor) -> Tensor:
    grid = scales.reshape(-(-like.shape[0] // block[0]), -1)
    full = grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return full[: like.shape[0], : like.shape[1]]


def _uneven(values: Tensor, scales: Tensor, table: Tensor) -> Decoded:
    """The step of a value is the wider of the gaps on the two sides of its level."""
    levels = table.unique()
    gaps = torch.nn.functional.pad(levels.diff(), (1, 1))
    index = torch.bucketize((values / scales).contiguous(), (levels[1:] + levels[:-1]) / 2)
    return Decoded(values, torch.maximum(gaps[index], gaps[index + 1]) * scales.abs())


class Package(ABC):
    @abstractmethod
    def quantize(self, dense: Path, output: Path) -> None: ...

    @abstractmethod
    def take(self, tensors: Tensors, folder: Path) -> Iterator[tuple[str, Decoded]]:
        """Removes the tensors of each quantized weight, and yields it under its dense name."""

    def load(self, folder: Path) -> Any:
        """The whole model, as a user of the format would load it."""
        model, info = AutoModelForCausalLM.from_pretrained(
            folder, device_map="cpu", output_loading_info=True
        )
        assert not info["missing_keys"]
        return model


@dataclass(frozen=True)
class Fp8(Package):
    """transformers' own format. With no block there is one scale, and an activation scale."""

    block: tuple[int, int] | None = (128, 128)
    scale_fmt: str = "float"
    scale_type: torch.dtype | None = None

    def _whole_blocks(self, weight: Tensor) -> Tensor:
        """transformers cannot handle short edge blocks, which are whole ones cut off."""
        rows, columns = self.block or weight.shape
        return torch.nn.functional.pad(
            weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
        )

    def quantize(self, dense: Path, output: Path) -> None:
        config = FineGrainedFP8Config(
            activation_scheme="dynamic" if self.block else "static",
            weight_block_size=self.block,
            scale_fmt=self.scale_fmt,
        )
        tool, tensors = (
            Fp8Quantize(SimpleNamespace(quantization_config=config)),
            read_tensors(dense),
        )
        for module, weight in _projections(tensors):
            codes, scales = tool.convert({"m.weight": self._whole_blocks(weight)}).values()
            if self.scale_type == torch.uint8:
                scales = scales.view(torch.uint8)
            tensors[f"{module}.weight"] = codes[: weight.shape[0], : weight.shape[1]]
            scales = scales.to(self.scale_type or scales.dtype)
            tensors[f"{module}.weight_scale_inv"] = scales if self.block else scales.squeeze()
            if not self.block:
                tensors[f"{module}.activation_scale"] = torch.tensor(0.03)
        write_model(output, tensors, read_config(dense) | {"quantization_config": config.to_dict()})

    def take(self, tensors: Tensors, folder: Path) -> Iterator[tuple[str, Decoded]]:
        for module, parts in _modules(tensors, "weight_scale_inv"):
            rows, columns = parts["weight"].shape
            codes, scale = self._whole_blocks(parts["weight"].float()), parts["weight_scale_inv"]
            values, scales = (
                Fp8Dequantize(None)._dequantize_one(each, scale, torch.float32)[:rows, :columns]
                for each in (codes, torch.ones_like(codes))
            )
            if self.scale_fmt == "ue8m0":
                assert (scales.frexp().mantissa == 0.5).all(), "a scale is not a power of two"
            yield f"{module}.weight", _uneven(values, scales, E4M3)


@dataclass(frozen=True)
class Compressed(Package):
    """compressed-tensors, with `mlp` as other arguments for the MLP's weights.

    The package no longer reads `scattered` groups (`actorder: group`), so those weights are
    given to it with their columns sorted by group.
    """

    format: str
    weights: dict[str, Any]
    mlp: dict[str, Any] | None = None
    inputs: dict[str, Any] | None = None
    scattered: bool = False

    def _scheme(self, module: str) -> QuantizationScheme:
        weights, targets = self.weights, ["Linear"]
        if self.mlp:
            part, weights = ("mlp", self.mlp) if ".mlp." in module else ("self_attn", weights)
            targets = [f"re:.*{part}.*_proj"]
        inputs = self.inputs and QuantizationArgs(**self.inputs)
        return QuantizationScheme(
            targets=targets,
            weights=QuantizationArgs(**weights),
            input_activations=inputs,
            format=self.format,
        )

    @staticmethod
    def _block(args: QuantizationArgs, weight: Tensor) -> tuple[int, int]:
        rows, columns = weight.shape
        blocks = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, args.group_size)}
        return blocks.get(args.strategy) or tuple(args.block_structure)

    @staticmethod
    def _reorder(parts: Tensors, bits: int, order: Tensor) -> None:
        codes = helpers.unpack_from_int32(parts["weight_packed"], bits, parts["weight_shape"])
        parts["weight_packed"] = helpers.pack_to_int32(codes[:, order], bits)

    def quantize(self, dense: Path, output: Path) -> None:
        tool, tensors = BaseCompressor.get_value_from_registry(self.format), read_tensors(dense)
        for module, weight in _projections(tensors):
            scheme = self._scheme(module)
            args, block = scheme.weights, self._block(scheme.weights, weight)
            low, high = (
                sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
                for sign in (-1, 1)
            )
            if args.strategy == "tensor":
                low, high = low[0], high[0]
            scale, zero = calculate_qparams(low, high, args)
            given = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
            parts = tool.compress(given, scheme)
            if self.scattered:
                place = torch.randperm(weight.shape[1])
                self._reorder(parts, args.num_bits, place)
                parts["weight_g_idx"] = (place // args.group_size).int()
            if self.inputs and not self.inputs.get("dynamic"):
                parts["input_scale"] = torch.tensor([0.05], dtype=weight.dtype)
            tensors |= {f"{module}.{name}": part for name, part in parts.items()}
        write_model(output, tensors, read_config(dense))
        modules = ["self_attn", ".mlp."] if self.mlp else [""]
        config = QuantizationConfig(
            config_groups={f"group_{n}": self._scheme(name) for n, name in enumerate(modules)},
            format=self.format,
            ignore=["lm_head", "re:.*mlp.gate$"],
            quantization_status="compressed",
        )
        ModelCompressor(config).update_config(output)
        if self.scattered:
            saved = read_config(output)
            group = saved["quantization_config"]["config_groups"]["group_0"]
            group["weights"]["actorder"] = "group"
            write_model(output, tensors, saved)

    def take(self, tensors: Tensors, folder: Path) -> Iterator[tuple[str, Decoded]]:
        tool = BaseCompressor.get_value_from_registry(self.format)
        for module, parts in _modules(tensors, "weight_scale"):
            scheme, place = self._scheme(module), slice(None)
            if self.scattered:
                order = parts.pop("weight_g_idx").argsort()
                self._reorder(parts, scheme.weights.num_bits, order)
                place = order.argsort()
            scale = parts["weight_scale"].float()
            values = tool.decompress(parts | {"weight_scale": scale}, scheme)["weight"]
            scales = _spread(scale, self._block(scheme.weights, values), values)
            if scheme.weights.type == "float":
                yield f"{module}.weight", _uneven(values, scales, E4M3)
            else:
                yield f"{module}.weight", Decoded(values[:, place], scales[:, place].abs())


@dataclass(frozen=True)
class Bitsandbytes(Package):
    """Of 4 bits, or of 8 if `kind` is `int8`."""

    kind: str = "nf4"
    double: bool = False
    storage: str = "uint8"
    skip: list[str] | None = None

    def quantize(self, dense: Path, output: Path) -> None:
        config = BitsAndBytesConfig(load_in_8bit=True)
        if self.kind != "int8":
            config = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type=self.kind,
                bnb_4bit_use_double_quant=self.double,
                bnb_4bit_quant_storage=self.storage,
                bnb_4bit_compute_dtype="bfloat16",
                llm_int8_skip_modules=self.skip,
            )
        model = AutoModelForCausalLM.from_pretrained(
            dense, quantization_config=config, device_map="cpu"
        )
        model.save_pretrained(output)

    def load(self, folder: Path) -> Any:
        model = super().load(folder)
        for layer in model.modules():
            # The AVX-512 kernel cannot take odd shapes.
            if getattr(layer, "out_features", 0) % 32 or getattr(layer, "in_features", 0) % 64:
                layer.support_avx512bf16_for_cpu = False
        return model

    def _decode(self, parts: Tensors) -> Decoded:
        codes = parts.pop("weight")
        if self.kind == "int8":
            values = bnb.int8_vectorwise_dequant(codes, parts["SCB"])
            return Decoded(values, (parts["SCB"][:, None].abs() / 127).expand_as(values))
        state = bnb.QuantState.from_dict(parts, codes.device)
        state.dtype = torch.float32
        codes = codes.view(torch.uint8)
        ones = torch.full_like(codes, 0x11 * int(state.code.argmax()))
        values, scales = (bnb.dequantize_4bit(each, state) for each in (codes, ones))
        return _uneven(values, scales, state.code)

    def take(self, tensors: Tensors, folder: Path) -> Iterator[tuple[str, Decoded]]:
        conv1d = read_config(folder)["model_type"] == "gpt2"
        for module, parts in _modules(tensors, "SCB" if self.kind == "int8" else "weight.absmax"):
            found = self._decode(parts)
            yield f"{module}.weight", Decoded(found.values.T, found.steps.T) if conv1d else found


@dataclass(frozen=True)
class GptqModel(Package):
    """GPTQ or AWQ, calibrated on random tokens. `settings` are those of `QuantizeConfig`."""

    settings: dict[str, Any] = field(default_factory=dict)

    def _backend(self) -> str:
        method = self.settings.get("quant_method", "gptq")
        return f"{method}_torch" if method in ("gptq", "awq") else "auto"

    def quantize(self, dense: Path, output: Path) -> None:
        from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

        texts = torch.randint(3, read_config(dense)["vocab_size"], (16, 64)).tolist()
        data = [{"input_ids": text, "attention_mask": [1] * len(text)} for text in texts]
        # It writes logs into the working directory.
        with chdir(output.parent):
            config = QuantizeConfig(**self.settings, offload_to_disk=False)
            model = GPTQModel.load(str(dense), config, dtype=torch.float16)
            model.quantize(data, backend=BACKEND(self._backend()))
            model.save(str(output))

    def load(self, folder: Path) -> Any:
        from gptqmodel import BACKEND, GPTQModel

        backend = BACKEND(self._backend())
        return GPTQModel.load(str(folder), backend=backend, device="cpu", dtype=torch.float16).model

    def take(self, tensors: Tensors, folder: Path) -> Iterator[tuple[str, Decoded]]:
        from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

        model, conv1d = self.load(folder), read_config(folder)["model_type"] == "gpt2"
        for module, parts in _modules(tensors, "qweight"):
            layer, scales = model.get_submodule(module), parts["scales"].float()
            if "g_idx" in parts:
                layer.scales = scales
                values, steps = layer.dequantize_weight(), scales[parts["g_idx"]]
            else:
                grid = layer.bits, layer.group_size
                values = dequantize_gemm(layer.qweight, layer.qzeros, scales, *grid)
                steps = scales.repeat_interleave(layer.group_size, 0)
            pair = (values, steps.abs()) if conv1d else (values.T, steps.abs().T)
            yield f"{module}.weight", Decoded(*pair)


@dataclass(frozen=True)
class Mxfp4(Package):
    """gpt-oss's experts. transformers' encoder needs a GPU, so only its decoder is used."""

    def quantize(self, dense: Path, output: Path) -> None:
        tensors, levels = read_tensors(dense), torch.tensor(FP4_VALUES)
        for key in [key for key in tensors if ".experts." in key and key.endswith("_proj")]:
            groups = tensors.pop(key).float().mT.unflatten(2, (-1, 32))
            exponents = (groups.abs().amax(3, keepdim=True) / 6).log2().ceil()
            codes = ((groups / exponents.exp2())[..., None] - levels).abs().argmin(-1)
            tensors[f"{key}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).byte()
            tensors[f"{key}_scales"] = (exponents[..., 0] + 127).byte()
        dense_modules = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        quantization = {"quant_method": "mxfp4", "modules_to_not_convert": dense_modules}
        config = read_config(dense) | {"quantization_config": quantization}
        # As in the published models.
        del config["dtype"]
        write_model(output, tensors, config)

    def take(self, tensors: Tensors, folder: Path) -> Iterator[tuple[str, Decoded]]:
        for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
            blocks, exponents = tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales")
            values, scales = (
                convert_moe_packed_tensors(each, exponents, dtype=torch.float32)
                for each in (blocks, torch.full_like(blocks, 0x11 * FP4_VALUES.index(1)))
            )
            yield key, _uneven(values, scales, torch.tensor(FP4_VALUES))


def scatter_over_shards(folder: Path, output: Path, count: int = 3) -> None:
    """Deals the tensors out in turn, so that those of one weight lie in different files."""
    shutil.copytree(folder, output, ignore=shutil.ignore_patterns("model.safetensors*"))
    tensors, weight_map = read_tensors(folder), {}
    for number in range(count):
        file = f"model-{number + 1:05}-of-{count:05}.safetensors"
        keys = sorted(tensors)[number::count]
        save_file({key: tensors[key] for key in keys}, output / file, {"format": "pt"})
        weight_map |= dict.fromkeys(keys, file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (output / "model.safetensors.index.json").write_text(json.dumps(index))
