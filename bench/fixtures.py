"""The benchmark's checkpoints and adapters: random, repeatable, and made once per directory."""

import json
import math
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

import tensor_files
import timing
from tensor_files import Array, Entry

WEIGHT_STD = 0.02
UPDATE_SHARE = 0.02
# Not 1, so that an output that ignores the scale fails the spot check.
SCALE = 2
BITS = 4
GROUP_SIZE = 64
BLOCK_VALUES = 1 << 18
SHARD_BYTES = 5 * 10**9

Form = Literal["peft", "dora", "mlx"]


@dataclass(frozen=True)
class Shape:
    """The dimensions of a tied Llama. The defaults are those of Llama 3.2 1B."""

    name: str = "1x"
    layers: int = 16
    vocabulary: int = 128256
    hidden: int = 2048
    intermediate: int = 8192
    heads: int = 32
    kv_heads: int = 8

    def times(self, factor: int) -> "Shape":
        """The vocabulary grows too, which keeps the share of bytes that an adapter touches."""
        layers, vocabulary = self.layers * factor, self.vocabulary * factor
        return replace(self, name=f"{factor}x", layers=layers, vocabulary=vocabulary)

    def projections(self) -> dict[str, tuple[int, int]]:
        """Each projection of one layer, as `[out, in]`."""
        kv = self.hidden // self.heads * self.kv_heads
        return {
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (kv, self.hidden),
            "self_attn.v_proj": (kv, self.hidden),
            "self_attn.o_proj": (self.hidden, self.hidden),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }

    def targets(self) -> dict[str, tuple[int, int]]:
        """Each projection of the model, by module path."""
        return {
            f"model.layers.{layer}.{name}": dimensions
            for layer in range(self.layers)
            for name, dimensions in self.projections().items()
        }

    def weight_bytes(self) -> int:
        return sum(entry.size for entry in weights(self))


@dataclass(frozen=True)
class Fixtures:
    """Paths to the inputs for one shape. Asking for one makes it if it is missing."""

    work: Path
    shape: Shape

    def model(self) -> Path:
        return self.cached("model", partial(_write_model, self.shape))

    def has_model(self) -> bool:
        return self._path("model").exists()

    def quantized_model(self) -> Path:
        return self.cached(f"model-{BITS}bit", partial(_write_quantized, self.model()))

    def adapter(self, form: Form, rank: int) -> Path:
        """All forms of one rank hold the same factors."""
        if form == "mlx":
            return self.cached(f"mlx-r{rank}", partial(_write_mlx, self.shape, rank))
        dora = form == "dora"
        return self.cached(f"{form}-r{rank}", partial(_write_peft, self.shape, rank, dora))

    def narrow_adapter(self, rank: int, projections: tuple[str, ...]) -> Path:
        """The PEFT adapter's factors for these projections alone, such as `q_proj`."""
        write = partial(_write_peft, self.shape, rank, False, only=projections)
        return self.cached(f"peft-r{rank}-{'-'.join(projections)}", write)

    def _path(self, name: str) -> Path:
        return self.work / self.shape.name / name

    def cached(self, name: str, write: Callable[[Path], None]) -> Path:
        path = self._path(name)
        if not path.exists():
            print(f"generating {path}", file=sys.stderr)
            # Renamed last, so that an interrupted run leaves nothing that looks complete.
            draft = self._path(f"{name}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            draft.parent.mkdir(parents=True, exist_ok=True)
            write(draft)
            draft.rename(path)
        return path


def normal(name: str, dtype: str, shape: tuple[int, ...], std: float, mean: float = 0) -> Entry:
    def blocks() -> Iterator[Array]:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        count = math.prod(shape)
        for start in range(0, count, BLOCK_VALUES):
            yield random.standard_normal(min(BLOCK_VALUES, count - start), np.float32) * std + mean

    return Entry(name, dtype, shape, blocks)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def weights(shape: Shape) -> list[Entry]:
    matrices = {"model.embed_tokens": (shape.vocabulary, shape.hidden), **shape.targets()}
    norms = ["model.norm"] + [
        f"model.layers.{layer}.{name}_layernorm"
        for layer in range(shape.layers)
        for name in ("input", "post_attention")
    ]
    entries = [normal(f"{name}.weight", "BF16", s, WEIGHT_STD) for name, s in matrices.items()]
    entries += [normal(f"{name}.weight", "BF16", (shape.hidden,), 0.1, 1) for name in norms]
    # In name order, as the safetensors library lays out tensors of one dtype.
    return sorted(entries, key=lambda entry: entry.name)


def _write_model(shape: Shape, directory: Path) -> None:
    directory.mkdir()
    shards: list[list[Entry]] = []
    for entry in weights(shape):
        if not shards or sum(held.size for held in shards[-1]) + entry.size > SHARD_BYTES:
            shards.append([])
        shards[-1].append(entry)
    if len(shards) == 1:
        tensor_files.write(directory / "model.safetensors", shards[0])
    else:
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensor_files.write(directory / file, shard)
            weight_map |= {entry.name: file for entry in shard}
        index = {"metadata": {"total_size": shape.weight_bytes()}, "weight_map": weight_map}
        _write_json(directory / "model.safetensors.index.json", index)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    _write_json(directory / "config.json", config)
    _write_tokenizer(directory)


def _write_tokenizer(directory: Path) -> None:
    """mlx-lm does not load a model that has no tokenizer."""
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = {token: number for number, token in enumerate(special.values())}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    _write_json(directory / "tokenizer.json", tokenizer)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    _write_json(directory / "tokenizer_config.json", config)


def _write_quantized(model: Path, directory: Path) -> None:
    convert = [sys.executable, "-m", "mlx_lm", "convert", "--quantize"]
    grid = ["--q-bits", str(BITS), "--q-group-size", str(GROUP_SIZE)]
    timing.execute([*convert, *grid, "--hf-path", model, "--mlx-path", directory])


def peft_key(module: str, leaf: str) -> str:
    return f"base_model.model.{module}.{leaf}"


def _factors(module: str, rows: int, columns: int, rank: int) -> tuple[Entry, Entry]:
    """PEFT's A and B, sized so that `SCALE * B @ A` is `UPDATE_SHARE` of the weight."""
    a_std = 1 / math.sqrt(3 * columns)
    b_std = UPDATE_SHARE * WEIGHT_STD / (SCALE * math.sqrt(rank) * a_std)
    return (
        normal(peft_key(module, "lora_A.weight"), "F32", (rank, columns), a_std),
        normal(peft_key(module, "lora_B.weight"), "F32", (rows, rank), b_std),
    )


def _write_peft(
    shape: Shape, rank: int, dora: bool, directory: Path, only: tuple[str, ...] = ()
) -> None:
    directory.mkdir()
    projections = only or tuple(name.split(".")[-1] for name in shape.projections())
    entries: list[Entry] = []
    for module, (rows, columns) in shape.targets().items():
        if not module.endswith(projections):
            continue
        entries += _factors(module, rows, columns, rank)
        if dora:
            # Training starts each magnitude at its row's norm and moves it little.
            norm = WEIGHT_STD * math.sqrt(columns)
            name = peft_key(module, "lora_magnitude_vector")
            entries.append(normal(name, "F32", (rows,), norm / 100, norm))
    tensor_files.write(directory / "adapter_model.safetensors", entries)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": SCALE * rank,
        "use_dora": dora,
        "target_modules": projections,
    }
    _write_json(directory / "adapter_config.json", config)


def _transposed(name: str, entry: Entry) -> Entry:
    def blocks() -> Iterator[Array]:
        yield np.concatenate(list(entry.blocks())).reshape(entry.shape).T

    return Entry(name, entry.dtype, entry.shape[::-1], blocks)


def _write_mlx(shape: Shape, rank: int, directory: Path) -> None:
    directory.mkdir()
    entries: list[Entry] = []
    for module, (rows, columns) in shape.targets().items():
        a, b = _factors(module, rows, columns, rank)
        entries += [_transposed(f"{module}.lora_a", a), _transposed(f"{module}.lora_b", b)]
    tensor_files.write(directory / "adapters.safetensors", entries)
    keys = list(shape.projections())
    config = {
        "fine_tune_type": "lora",
        "num_layers": shape.layers,
        "lora_parameters": {"rank": rank, "scale": float(SCALE), "dropout": 0.0, "keys": keys},
    }
    _write_json(directory / "adapter_config.json", config)
