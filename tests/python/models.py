"""Small models and adapters for the tests, and the ways to run and read back a fusion."""

import json
import os
import subprocess
import sys
import textwrap
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

ROOT = Path(__file__).resolve().parents[2]
INSTALLED = Path(sys.executable).with_name("lorafuse")
COMMAND = Path(os.environ.get("LORAFUSE_BINARY", INSTALLED))

LAYERS, HIDDEN, INNER, WORDS = 4, 64, 128, 96
RANK, SCALE = 4, 2.0
TARGETS = {"self_attn.q_proj": (HIDDEN, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
QUERY = "model.layers.0.self_attn.q_proj.weight"

Arrays = dict[str, mx.array]


def noise(seed: str, *shape: int) -> mx.array:
    return 0.2 * mx.random.normal(shape, key=mx.random.key(zlib.crc32(seed.encode())))


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value))


def write_tokenizer(folder: Path, **settings: str) -> None:
    words = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(WORDS)}, "unk_token": "w0"}
    tokenizer = {"added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    write_json(folder / "tokenizer.json", tokenizer)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w95"}
    write_json(folder / "tokenizer_config.json", config | settings)


def write_model(folder: Path, *, quantized: bool = False, extra: Arrays | None = None) -> None:
    """A Llama in f32 with tied embeddings."""
    config: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "rms_norm_eps": 1e-6,
        "vocab_size": WORDS,
        "tie_word_embeddings": True,
    }
    shapes = {"embed_tokens": (WORDS, HIDDEN), "norm": (HIDDEN,)}
    layer = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"} | TARGETS
    layer |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    arrays = dict(extra or {})
    for name, shape in shapes.items():
        parts = [noise(name, *shape) + (len(shape) == 1)]
        if quantized and len(shape) == 2:
            parts = mx.quantize(parts[0], group_size=32, bits=4)
            config["quantization"] = {"group_size": 32, "bits": 4}
        ends = ["weight", "scales", "biases"]
        arrays |= {f"model.{name}.{end}": part for end, part in zip(ends, parts, strict=False)}
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, {"format": "pt"})
    write_json(folder / "config.json", config)
    write_tokenizer(folder)


def factors(seed: str) -> dict[str, tuple[mx.array, mx.array]]:
    """Each module's A of shape [rank, in] and B of shape [out, rank]."""
    modules = {
        f"model.layers.{i}.{name}": it for i in range(LAYERS) for name, it in TARGETS.items()
    }
    return {
        name: (noise(f"{seed} A {name}", RANK, inputs), noise(f"{seed} B {name}", outputs, RANK))
        for name, (outputs, inputs) in modules.items()
    }


def write_peft(
    folder: Path, seed: str, pairs: Mapping[str, tuple[mx.array, mx.array]] = {}, **config: object
) -> None:
    arrays = {
        f"base_model.model.{name}.lora_{letter}.weight": factor
        for name, pair in (pairs or factors(seed)).items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), arrays)
    targets = sorted({name.rsplit(".", 3)[1] for name in arrays})
    usual = {"peft_type": "LORA", "r": RANK, "lora_alpha": SCALE * RANK, "target_modules": targets}
    write_json(folder / "adapter_config.json", usual | config)


def write_mlx(folder: Path, seed: str) -> None:
    """The same update as `write_peft` gives for this seed, as mlx-lm saves it."""
    arrays = {
        f"{name}.lora_{letter}": factor.T
        for name, pair in factors(seed).items()
        for letter, factor in zip("ab", pair, strict=True)
    }
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), arrays)
    parameters = {"rank": RANK, "scale": SCALE, "dropout": 0.0, "keys": list(TARGETS)}
    config = {"fine_tune_type": "lora", "num_layers": LAYERS, "lora_parameters": parameters}
    write_json(folder / "adapter_config.json", config)


def write_sparse(path: Path, shapes: Mapping[str, tuple[int, int]]) -> None:
    """A safetensors file of f32 zeros, which takes no room on the disk."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * shape[0] * shape[1]
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def write_large(count: int, side: int = 1024) -> None:
    """`large` has this many square weights, and `large-adapter` changes all of them."""
    names = [f"model.layers.{i}.self_attn.q_proj" for i in range(count)]
    Path("large").mkdir()
    write_sparse(Path("large/model.safetensors"), {f"{it}.weight": (side, side) for it in names})
    write_json(Path("large/config.json"), {"model_type": "llama", "num_hidden_layers": count})
    pair = (noise("A", RANK, side), noise("B", side, RANK))
    write_peft(Path("large-adapter"), "", dict.fromkeys(names, pair))


def command(*arguments: object, program: Path = COMMAND) -> subprocess.CompletedProcess[str]:
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)


def python(code: str, **variables: str) -> subprocess.CompletedProcess[str]:
    line = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | variables)


def files(folder: str | Path) -> dict[str, bytes]:
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def read(folder: str | Path) -> Arrays:
    shards = Path(folder).glob("*.safetensors")
    return {name: array for shard in shards for name, array in mx.load(str(shard)).items()}


def config_of(folder: str | Path) -> Any:
    return json.loads(Path(folder, "config.json").read_text())


def contents(arrays: Arrays) -> dict[str, object]:
    """The arrays in a form that is equal only if their types, shapes and bytes are."""
    return {name: (it.dtype, it.shape, memoryview(it).tobytes()) for name, it in arrays.items()}
