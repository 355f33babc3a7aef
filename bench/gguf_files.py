"""GGUF files for the benchmarks, read and written by gguf-py and llama.cpp, never by lorafuse."""

import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from tensor_files import Array
from timing import Command

# A LoRA's A and B by module path, with the scale in B.
Factors = Mapping[str, tuple[Array, Array]]


def program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise SystemExit(
            f"{name} is not on PATH: run `micromamba create -p DIR -c conda-forge llama.cpp=8646`, "
            "and add DIR/bin to the end of PATH"
        )
    return path


@cache
def _llama_names(layers: int) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)


def llama_name(key: str, layers: int) -> str:
    """What llama.cpp calls a tensor of a transformers Llama."""
    return str(_llama_names(layers).get_name(key, try_suffixes=(".weight",)))


def _row_order(key: str, rows: int, head_size: int) -> Array:
    """The row of a weight that each GGUF row holds. Q and K have each head's halves interleaved."""
    order = np.arange(rows)
    is_rotated = key.endswith(("q_proj.weight", "k_proj.weight"))
    return order.reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel() if is_rotated else order


def write_adapter(path: Path, factors: Factors, layers: int, head_size: int) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    # With no alpha, llama.cpp applies the factors at a scale of 1.
    writer.add_float32("adapter.lora.alpha", 0)
    for module, (a, b) in factors.items():
        key = f"{module}.weight"
        name = llama_name(key, layers)
        for suffix, factor in (("a", a), ("b", b[_row_order(key, len(b), head_size)])):
            writer.add_tensor(f"{name}.lora_{suffix}", np.ascontiguousarray(factor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def export_and_quantize(base: Path, adapter: Path, kind: str) -> Command:
    """llama.cpp's own way to a fused file of the base's size. The output's path is appended."""
    script = (
        '"$0" --model "$2" --lora "$3" --output "$5.f16" && '
        '"$1" --allow-requantize "$5.f16" "$5" "$4" && rm "$5.f16"'
    )
    programs = program("llama-export-lora"), program("llama-quantize")
    return ["sh", "-c", script, *programs, base, adapter, kind]


def _tensors(path: Path) -> dict[str, gguf.ReaderTensor]:
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


# gguf-py takes seconds to read a tokenizer, and a base does not change.
_base_tensors = cache(_tensors)


def retained(base: Path, adapter: Path, fused: Path, every: int = 1) -> list[float]:
    """The share of a GGUF adapter's update that each of its weights holds, or each `every`-th."""
    before, factors, after = _base_tensors(base), _tensors(adapter), _tensors(fused)
    shares = []
    for name in [name for name in before if f"{name}.lora_a" in factors][::every]:
        update = factors[f"{name}.lora_b"].data @ factors[f"{name}.lora_a"].data
        old, new = (gguf.dequantize(t.data, t.tensor_type) for t in (before[name], after[name]))
        shares.append(float(np.vdot(new - old, update) / np.vdot(update, update)))
    return shares
