"""Start the fuzz targets' corpora from real files.

Give folders that each hold a `base` and an `adapter`, such as examples/tiny. Their tensors should
be small: an outline drops any of more than 16 KiB. Any GGUF file in such a folder is taken whole,
and a few tiny ones are made here.
"""

import hashlib
import json
import struct
import sys
import zipfile
from pathlib import Path

CORPUS = Path(__file__).parent / "corpus"
RULE = "\n--\n"


def add(target: str, content: bytes) -> None:
    (CORPUS / target).mkdir(parents=True, exist_ok=True)
    (CORPUS / target / hashlib.sha1(content).hexdigest()).write_bytes(content)


def outline(folder: Path, config: str) -> str:
    lines = []
    for path in folder.glob("*.safetensors"):
        content = path.read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        header.pop("__metadata__", None)
        lines += [" ".join(map(str, [k, v["dtype"], *v["shape"]])) for k, v in header.items()]
    fields = json.loads((folder / config).read_bytes())
    return json.dumps({k: v for k, v in fields.items() if v is not None}) + RULE + "\n".join(lines)


def gguf(texts: dict[str, str], tensors: dict[str, tuple[int, int]], kind: int, size: int) -> bytes:
    """Matrices of one type, in which 32 values take `size` bytes, and metadata of several types."""

    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text)) + text.encode()

    counts = {"general.alignment": 16, "llama.block_count": 2, "llama.attention.head_count": 2}
    values = {key: struct.pack("<I", 8) + string(text) for key, text in texts.items()}
    values |= {key: struct.pack("<II", 4, count) for key, count in counts.items()}
    values["llama.attention.head_count_kv"] = struct.pack("<IIQii", 9, 5, 2, 2, 1)
    values["tokenizer.ggml.tokens"] = struct.pack("<IIQ", 9, 8, 2) + string("a") + string("b")
    values["adapter.lora.alpha"] = struct.pack("<If", 6, 4)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values))
    header += b"".join(string(key) + value for key, value in values.items())
    data = b""
    for name, (rows, cols) in tensors.items():
        header += string(name) + struct.pack("<IQQIQ", 2, cols, rows, kind, len(data))
        data += b"\x3c" * (rows * cols * size // 32)
        data += bytes(-len(data) % 16)
    return header + bytes(-len(header) % 16) + data


def seed_gguf() -> None:
    model = {"general.architecture": "llama"}
    weights = {"blk.0.attn_k.weight": (8, 32), "blk.1.ffn_down.weight": (8, 32)}
    # F16, Q4_0, Q4_1, Q8_0, IQ4_NL and MXFP4.
    for kind, size in ((1, 64), (2, 18), (3, 20), (8, 34), (20, 18), (39, 17)):
        add("gguf", gguf(model, weights | {"token_embd.weight": (2, 32)}, kind, size))
    factors = {"blk.0.attn_k.weight.lora_a": (2, 32), "blk.0.attn_k.weight.lora_b": (8, 2)}
    add("gguf", gguf(model | {"general.type": "adapter", "adapter.type": "lora"}, factors, 1, 64))


def seed(case: Path) -> None:
    for path in case.glob("*.gguf"):
        add("gguf", path.read_bytes())
    for path in (case / "adapter").glob("adapter*.[sb]*"):
        add("weights", path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                add("pickle", archive.read(min(n for n in archive.namelist() if ".pkl" in n)))
    adapter = outline(case / "adapter", "adapter_config.json")
    add("adapter", adapter.encode())
    indexes = [path.read_text() for path in (case / "base").glob("*.index.json")]
    add(
        "checkpoint", RULE.join([adapter, outline(case / "base", "config.json"), *indexes]).encode()
    )


if __name__ == "__main__":
    seed_gguf()
    for argument in sys.argv[1:]:
        seed(Path(argument))
