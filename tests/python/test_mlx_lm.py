"""`lorafuse.mlx_lm.load`, against mlx-lm's own unmerged model."""

import struct
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import pytest

import lorafuse
import models

PROMPT = [5, 17, 42, 9]


def tokens(model: Any) -> list[int]:
    from mlx_lm.generate import generate_step

    return [int(token) for token, _ in generate_step(mx.array(PROMPT), model, max_tokens=12)]


def layers(model: Any) -> dict[str, type]:
    return {name: type(module) for name, module in model.named_modules()}


@pytest.mark.parametrize("adapter", ["code", "mlx-code"])
def test_it_generates_the_unmerged_models_tokens_with_the_bases_layers(adapter: str) -> None:
    models.write_mlx(Path("mlx-code"), "code")
    unmerged, its_tokenizer = mlx_lm.load("base", adapter_path="mlx-code")
    base, _ = lorafuse.mlx_lm.load("base")
    model, tokenizer = lorafuse.mlx_lm.load("base", adapter_path=adapter)
    assert tokens(model) == tokens(unmerged) != tokens(base)
    prompt = mx.array([PROMPT])
    assert mx.allclose(model(prompt), unmerged(prompt), atol=1e-3)
    assert layers(model) == layers(base)
    assert type(tokenizer) is type(its_tokenizer)
    assert tokenizer.encode("w5 w17") == [5, 17]


@pytest.mark.parametrize("options", [{}, {"bits": 8}, {"dequantize": True}])
def test_it_is_what_mlx_lm_loads_from_a_fused_folder(options: dict[str, Any]) -> None:
    models.write_model(Path("packed"), quantized=True)
    models.write_tokenizer(Path("code"), chat_template="w7 {{ messages[0].content }}")
    theirs = {"model_config": {"rope_theta": 50.0}, "tokenizer_config": {"pad_token": "w3"}}
    lorafuse.fuse("packed", "code", "out", **options)
    expected, _, its_config = mlx_lm.load("out", return_config=True, **theirs)
    model, tokenizer, config = lorafuse.mlx_lm.load(
        "packed", "code", return_config=True, lazy=True, **theirs, **options
    )
    assert mx.array_equal(model(mx.array([PROMPT])), expected(mx.array([PROMPT])))
    assert (config, tokenizer.pad_token_id) == (its_config, 3)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "w8"}]) == [7, 8]


def test_it_quantizes_a_dense_base_as_fuse_does() -> None:
    lorafuse.fuse("base", "code", "out", quantize="5bit", group_size=32)
    expected, _ = mlx_lm.load("out")
    model, _ = lorafuse.mlx_lm.load("base", "code", quantize="5bit", group_size=32)
    assert (model.model.embed_tokens.bits, model.model.embed_tokens.group_size) == (5, 32)
    assert mx.array_equal(model(mx.array([PROMPT])), expected(mx.array([PROMPT])))
    with pytest.raises(lorafuse.Error, match="cannot run fp8"):
        lorafuse.mlx_lm.load("base", "code", quantize="fp8")


def test_a_models_own_code_runs_only_if_it_is_trusted() -> None:
    expected, _ = lorafuse.mlx_lm.load("base", "code")
    Path("base/own.py").write_text("from mlx_lm.models.llama import Model, ModelArgs")
    models.write_json(Path("base/config.json"), models.config_of("base") | {"model_file": "own.py"})
    with pytest.raises(ValueError, match="trust_remote_code"):
        lorafuse.mlx_lm.load("base", "code")
    model, _ = lorafuse.mlx_lm.load("base", "code", trust_remote_code=True)
    assert tokens(model) == tokens(expected)


def write_gguf(path: str, metadata: dict[str, str], names: list[str]) -> None:
    """A file whose tensors are 4 by 4, in F32."""

    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value)) + value.encode()

    header = b"GGUF" + struct.pack("<IQQ", 3, len(names), len(metadata))
    for key, value in metadata.items():
        header += text(key) + struct.pack("<I", 8) + text(value)
    for index, name in enumerate(names):
        header += text(name) + struct.pack("<IQQIQ", 2, 4, 4, 0, 64 * index)
    data = struct.pack("<16f", *range(16)) * len(names)
    Path(path).write_bytes(header + bytes(-len(header) % 32) + data)


def test_a_gguf_base_is_refused_by_name() -> None:
    key, metadata = "blk.0.attn_v.weight", {"general.architecture": "llama"}
    write_gguf("base.gguf", metadata, [key])
    metadata |= {"general.type": "adapter", "adapter.type": "lora"}
    write_gguf("lora.gguf", metadata, [f"{key}.lora_a", f"{key}.lora_b"])
    with pytest.warns(lorafuse.FusionWarning), pytest.raises(lorafuse.Error, match="run a GGUF"):
        lorafuse.mlx_lm.load("base.gguf", "lora.gguf")
