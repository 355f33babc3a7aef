"""The keyword arguments, and how they become the command's flags.

The command's own parser reads those flags, so a new flag needs only its line here.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, SupportsFloat, TypeAlias, TypedDict

from lorafuse._outcome import Error

Source: TypeAlias = str | os.PathLike[str]
"""A path, or a hub id as `ORG/NAME[@REVISION]`."""

Adapters: TypeAlias = Source | tuple[Source, float] | Sequence[Source | tuple[Source, float]]
"""An adapter, a pair of one and a scale that multiplies its own, or a list of either."""


class InspectOptions(TypedDict, total=False):
    ignore_config_field: Sequence[str] | None


class AdapterOptions(InspectOptions, total=False):
    rename: Mapping[str, str] | None
    tokenizer: Source | None


class ExtractOptions(TypedDict, total=False):
    rank: int | None
    energy: float | None
    overwrite: bool
    threads: int | None


class ConvertOptions(AdapterOptions, ExtractOptions, total=False):
    method: Literal["sum", "ties", "dare"] | None
    density: float | None


class PlanOptions(AdapterOptions, total=False):
    conv1d: Literal["auto", "refuse", "transpose"] | None
    stage: tuple[int, int] | None
    layers: range | tuple[int, int] | None


class VerifyOptions(PlanOptions, total=False):
    dequantize: bool
    threads: int | None


class CheckOptions(PlanOptions, total=False):
    dtype: Literal["f32", "f16", "bf16", "float32", "float16", "bfloat16"] | None
    dequantize: bool
    bits: int | None
    max_growth: float | None
    quantize: Literal["2bit", "3bit", "4bit", "5bit", "6bit", "8bit", "mxfp4", "fp8"] | None
    group_size: int | None


class LoadOptions(CheckOptions, total=False):
    min_retained: float | None
    device: Literal["cpu", "gpu"] | None
    threads: int | None


class FuseIntoOptions(LoadOptions, total=False):
    form: Literal["original", "mlx"] | None


class FuseOptions(LoadOptions, total=False):
    overwrite: bool
    distributed: bool
    peer_timeout: float | None
    upload_repo: str | None
    private: bool


# What stands between the two numbers of an option that is a pair.
SEPARATORS = {"stage": "/", "layers": ".."}


def flags(known: type, options: Mapping[str, object], **arguments: object) -> list[str]:
    """The flags for the user's `options`, which must be keys of `known`, and for `arguments`."""
    names = sorted(known.__annotations__)
    for name in options:
        if name not in names:
            raise TypeError(f"unexpected keyword argument {name!r}; there are {', '.join(names)}")
    found = []
    for name, value in {**arguments, **options}.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            found.append(flag)
        elif value is not None and value is not False:
            found += [f"{flag}={text}" for text in _texts(name, value)]
    return found


def _texts(name: str, value: object) -> Iterator[str]:
    """The value of each of an option's flags."""
    if isinstance(value, range) and value.step == 1:
        value = (value.start, value.stop)
    if isinstance(value, Mapping):
        yield from (f"{key}={item}" for key, item in value.items())
    elif isinstance(value, tuple | list) and name in SEPARATORS:
        yield SEPARATORS[name].join(map(str, value))
    elif isinstance(value, tuple | list | set):
        yield from map(str, value)
    elif isinstance(value, os.PathLike | bytes):
        yield os.fsdecode(value)
    else:
        yield str(value)


def adapter_texts(adapters: object) -> list[str]:
    """Each adapter as `ADAPTER:SCALE`."""
    if _is_pair(adapters) or not isinstance(adapters, tuple | list):
        adapters = [adapters]
    if not adapters:
        raise Error.of("usage", "the list of adapters is empty; give at least one")
    return [_adapter_text(adapter) for adapter in adapters]


def _is_pair(value: object) -> bool:
    """Whether this is an adapter and its scale. JSON and YAML give a pair as a list."""
    return (
        isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], SupportsFloat)
    )


def _adapter_text(adapter: object) -> str:
    match adapter:
        case str():
            # As on the command line, this may end in a scale.
            return adapter
        case os.PathLike():
            return f"{os.fsdecode(adapter)}:1"
        case (str() | os.PathLike() as source, SupportsFloat() as scale):
            return f"{os.fsdecode(source)}:{float(scale)!r}"
    raise TypeError(f"an adapter is a path, a hub id or a (path, scale) pair, not {adapter!r}")
