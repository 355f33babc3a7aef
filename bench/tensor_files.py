"""Safetensors files as numpy arrays. The safetensors package has no bf16 and cannot stream."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

STORED_AS = {"BF16": "<u2", "F32": "<f4", "U32": "<u4"}


@dataclass(frozen=True)
class Entry:
    """A tensor to write. Its values are produced only as they are written."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[Array]]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(STORED_AS[self.dtype]).itemsize


def to_bf16(values: Array) -> Array:
    """The bits of the nearest bf16 values, ties to even."""
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def from_bf16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def write(path: Path, entries: Sequence[Entry]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for entry in entries:
        span = [offset, offset + entry.size]
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
        offset += entry.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry in entries:
            for block in entry.blocks():
                file.write((to_bf16(block) if entry.dtype == "BF16" else block).tobytes())


def read(directory: Path, name: str) -> Array:
    """One tensor from whichever file of `directory` holds it, with bf16 widened to f32."""
    for path in sorted(directory.glob("*.safetensors")):
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            info = json.loads(file.read(length)).get(name)
            if info is not None:
                start, end = info["data_offsets"]
                file.seek(8 + length + start)
                values = np.frombuffer(file.read(end - start), STORED_AS[info["dtype"]])
                values = values.reshape(info["shape"])
                return from_bf16(values) if info["dtype"] == "BF16" else values
    raise SystemExit(f"{directory} has no tensor {name}")


def size(directory: Path) -> int:
    """The bytes in the weight files of `directory`."""
    return sum(path.stat().st_size for path in directory.glob("*.safetensors"))
