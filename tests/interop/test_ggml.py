"""The kernels and `verify` decode every ggml type as gguf-py does, on blocks of random bytes."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

FUSABLE = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "MXFP4"]
FUSABLE += [f"Q{bits}_K" for bits in range(2, 7)]
# Q8_1 exists only inside ggml's dot products, and its size there is not the one that gguf-py gives.
OTHERS = [
    t.name for t in Type if gguf.GGML_QUANT_SIZES[t][0] > 1 and t.name not in [*FUSABLE, "Q8_1"]
]
ROWS, COLS, RANK = 96, 768, 4
UP, GATE = "blk.0.ffn_up.weight", "blk.0.ffn_gate.weight"
MODEL = ["--model", "base.gguf", "--adapter", "adapter"]


def random_bytes(kind: Type, count: int, seed: int) -> np.ndarray:
    shape = count, gguf.GGML_QUANT_SIZES[kind][1]
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def random_weight(kind: Type, seed: int) -> np.ndarray:
    """Random blocks, of those whose scales give them values of an ordinary size."""
    needed = ROWS * COLS // gguf.GGML_QUANT_SIZES[kind][0]
    blocks = random_bytes(kind, needed * 100, seed)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(sizes > 0.2) & (sizes < 2)][:needed].reshape(ROWS, -1)


def save_model(path: Path, tensors: dict[str, tuple[np.ndarray, Type]]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_embedding_length(COLS)
    writer.add_head_count(4)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_adapter(folder: Path, module: str = "up_proj") -> np.ndarray:
    """Returns its update."""
    random = np.random.default_rng(0)
    a, b = (random.normal(0, 0.1, shape).astype("f4") for shape in [(RANK, COLS), (ROWS, RANK)])
    key = f"base_model.model.model.layers.0.mlp.{module}"
    folder.mkdir(exist_ok=True)
    save_file(
        {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}, folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": [module]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return b @ a


def read(path: Path) -> dict[str, gguf.ReaderTensor]:
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def run(binary: Path, folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [binary, *arguments, *MODEL]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def succeed(binary: Path, folder: Path, *arguments: str) -> None:
    done = run(binary, folder, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", FUSABLE)
def test_a_type_is_read_and_written_as_gguf_py_reads_it(
    binary: Path, tmp_path: Path, name: str
) -> None:
    kind = Type[name]
    stored = {UP: random_weight(kind, 1), GATE: random_weight(kind, 2)}
    save_model(tmp_path / "base.gguf", {key: (data, kind) for key, data in stored.items()})
    up, gate = (gguf.dequantize(data, kind) for data in stored.values())
    update = save_adapter(tmp_path / "adapter")

    succeed(binary, tmp_path, "fuse", "--output", "dense.gguf", "--dequantize", "--dtype", "f32")
    dense = read(tmp_path / "dense.gguf")
    np.testing.assert_array_equal(dense[GATE].data, gate)
    np.testing.assert_allclose(dense[UP].data, up + update, rtol=0, atol=1e-6)

    # `verify` has decoders of its own, and no kernel wrote these two files.
    for values, status in [(up + update, 0), (np.roll(up, 1, axis=1) + update, 1)]:
        save_model(tmp_path / "numpy.gguf", {UP: (values, Type.F32), GATE: (gate, Type.F32)})
        done = run(binary, tmp_path, "verify", "--fused", "numpy.gguf")
        assert done.returncode == status, done.stdout + done.stderr

    for output, options, wanted in [
        ("same.gguf", [], kind),
        ("8.gguf", ["--bits", "8"], Type.Q8_0),
    ]:
        succeed(binary, tmp_path, "fuse", "--output", output, *options)
        succeed(binary, tmp_path, "verify", "--fused", output)
        fused = read(tmp_path / output)
        assert (fused[UP].tensor_type, fused[GATE].tensor_type) == (wanted, kind)
        np.testing.assert_array_equal(fused[GATE].data, stored[GATE])
        moved = gguf.dequantize(fused[UP].data, wanted) - up
        assert np.vdot(moved, update) / np.vdot(update, update) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", OTHERS)
def test_another_type_is_copied_or_refused_by_name(binary: Path, tmp_path: Path, name: str) -> None:
    kind = Type[name]
    other = random_bytes(kind, ROWS * COLS // gguf.GGML_QUANT_SIZES[kind][0], 2).reshape(ROWS, -1)
    tensors = {GATE: (other, kind), UP: (random_weight(Type.Q8_0, 1), Type.Q8_0)}
    save_model(tmp_path / "base.gguf", tensors)
    save_adapter(tmp_path / "adapter")
    succeed(binary, tmp_path, "fuse", "--output", "fused.gguf")
    succeed(binary, tmp_path, "verify", "--fused", "fused.gguf")
    copied = read(tmp_path / "fused.gguf")[GATE]
    assert copied.tensor_type == kind
    np.testing.assert_array_equal(copied.data, other)

    for module, options in [("up_proj", ["--dequantize"]), ("gate_proj", [])]:
        save_adapter(tmp_path / "adapter", module)
        done = run(binary, tmp_path, "fuse", "--output", "refused.gguf", *options)
        assert done.returncode != 0
        assert name in done.stderr
        assert not (tmp_path / "refused.gguf").exists()
