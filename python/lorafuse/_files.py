"""The command's subcommands, as functions."""

import os
from typing import Literal, Unpack

from lorafuse._host import Host
from lorafuse._loader import require_mlx
from lorafuse._options import (
    Adapters,
    CheckOptions,
    ConvertOptions,
    ExtractOptions,
    FuseOptions,
    InspectOptions,
    Source,
    VerifyOptions,
    adapter_texts,
    flags,
)
from lorafuse._outcome import Report, report_of


def fuse(
    model: Source | None, adapter: Adapters, output: Source, **options: Unpack[FuseOptions]
) -> Report:
    """Writes a checkpoint with the adapters fused in. The folder appears whole or not at all.

    If `model` is None, the base is the one that the adapter declares.

        lorafuse.fuse("org/base", [("style", 0.7), ("code", 0.3)], "fused", dtype="bf16")
    """
    adapters, output = adapter_texts(adapter), os.fsdecode(output)
    return _run("fuse", flags(FuseOptions, options, model=model, adapter=adapters, output=output))


def check(model: Source | None, adapter: Adapters, **options: Unpack[CheckOptions]) -> Report:
    """Says what fusing would do, or raises an error that lists every problem. Writes nothing.

    Of a model on the hub, it fetches no weights.
    """
    return _run("check", flags(CheckOptions, options, model=model, adapter=adapter_texts(adapter)))


def verify(
    model: Source | None, adapter: Adapters, fused: Source, **options: Unpack[VerifyOptions]
) -> Report:
    """Checks a fused checkpoint, from any tool, against its base and adapters.

    If it is wrong, this raises an error whose `problems` are the findings, worst first.
    """
    adapters = adapter_texts(adapter)
    return _run("verify", flags(VerifyOptions, options, model=model, adapter=adapters, fused=fused))


def inspect(path: Source, **options: Unpack[InspectOptions]) -> Report:
    """Describes an adapter or a model. The report's `type` says which it is."""
    return _run("inspect", [*flags(InspectOptions, options), "--", os.fsdecode(path)])


def convert(
    adapter: Adapters,
    output: Source,
    *,
    to: Literal["peft", "mlx", "gguf", "kohya", "diffusers"],
    model: Source | None = None,
    **options: Unpack[ConvertOptions],
) -> Report:
    """Writes an adapter, or a blend of several, for PEFT, mlx-lm or llama.cpp.

    `model` shows what the other tool calls each module. For "gguf" it must be the GGUF base.

        lorafuse.convert("peft-adapter", "adapters", to="mlx", model="org/base")
    """
    arguments = {"adapter": adapter_texts(adapter), "output": output, "to": to, "model": model}
    return _run("convert", flags(ConvertOptions, options, **arguments))


def extract(
    model: Source, tuned: Source, output: Source, **options: Unpack[ExtractOptions]
) -> Report:
    """Turns a fine-tune of `model` into an adapter for PEFT. It needs `rank` or `energy`.

    print(lorafuse.extract("org/base", "tuned", "adapter", rank=32).kept)
    """
    return _run("extract", flags(ExtractOptions, options, model=model, tuned=tuned, output=output))


def _run(subcommand: str, arguments: list[str]) -> Report:
    require_mlx()
    from lorafuse import _native

    return report_of(_native.run([subcommand, *arguments], Host()))
