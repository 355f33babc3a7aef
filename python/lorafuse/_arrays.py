"""MLX arrays whose memory the native module reads and writes in place."""

import io
import json
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from lorafuse._host import Host
from lorafuse._outcome import Error

# What safetensors calls each of MLX's types.
DTYPES = {
    "BOOL": mx.bool_,
    "U8": mx.uint8,
    "U16": mx.uint16,
    "U32": mx.uint32,
    "U64": mx.uint64,
    "I8": mx.int8,
    "I16": mx.int16,
    "I32": mx.int32,
    "I64": mx.int64,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "F32": mx.float32,
    "F64": mx.float64,
    "C64": mx.complex64,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Allocator(Host):
    """A host that also supplies the arrays of a result."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[str, mx.array] = {}

    def allocate(self, name: str, dtype: str, shape: list[int], length: int) -> memoryview:
        # As with `mx.load`, an 8-bit float is held as its byte.
        dtype = "U8" if dtype.startswith("F8_") else dtype
        if dtype not in DTYPES:
            message = f"{name!r} is {dtype}, which MLX has no type for; use lorafuse.fuse"
            raise Error.of("unsupported", message)
        self.arrays[name] = _uninitialized(dtype, shape, length)
        return _bytes(self.arrays[name])


def lend(weights: Mapping[str, object]) -> list[tuple[str, str, tuple[int, ...], memoryview]]:
    """The name, type, shape and bytes of each array. Only one with gaps or strides is copied."""
    arrays = {}
    for name, array in weights.items():
        if not isinstance(array, mx.array):
            raise TypeError(f"the weight {name!r} is of {type(array)}, and must be an mx.array")
        arrays[name] = array
    mx.eval(arrays)
    return [(name, NAMES[it.dtype], tuple(it.shape), _bytes(it)) for name, it in arrays.items()]


def _bytes(array: mx.array) -> memoryview:
    if array.size == 0:
        return memoryview(bytearray())
    view = memoryview(array)  # type: ignore[arg-type,unused-ignore]
    if not view.c_contiguous:
        view = memoryview(mx.contiguous(array))  # type: ignore[arg-type,unused-ignore]
    return view.cast("B")


class _HeaderOnly(io.BytesIO):
    """A safetensors file of one tensor. Reading its values leaves the reader's memory as it is."""

    def __init__(self, dtype: str, shape: list[int], length: int) -> None:
        entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, length]}
        header = json.dumps({"tensor": entry}).encode()
        super().__init__(len(header).to_bytes(8, "little") + header)
        self._length = length

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return super().seek(offset + (self._length if whence == io.SEEK_END else 0), whence)

    def readinto(self, buffer: Any, /) -> int:
        return super().readinto(buffer) or len(buffer)


def _uninitialized(dtype: str, shape: list[int], length: int) -> mx.array:
    """An array whose memory has not been touched.

    `mx.empty` fills its result with zeros, on one thread, which takes about as long as a whole
    load. It also crashes if the memory is refused. Loading a file is the one way to avoid both.
    """
    # MLX has this type, but its reader does not know it.
    stored = "U64" if dtype == "F64" else dtype
    loaded: Any = mx.load(_HeaderOnly(stored, shape, length), format="safetensors", stream=mx.cpu)
    array: mx.array = loaded["tensor"]
    return array if stored == dtype else array.view(DTYPES[dtype], stream=mx.cpu)
