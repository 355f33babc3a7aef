"""The command line of everything that is timed."""

import os
import shlex
import sys
from pathlib import Path

from timing import Command, Exporter, execute

PEERS: Command = [sys.executable, Path(__file__).with_name("peers.py")]
COPY = "the fastest copy"
CP = "`cp -r` + `sync`"


def compiled(name: str, work: Path, *flags: str) -> Path:
    """Builds one of this folder's C++ programs, with the compiler that building lorafuse needs."""
    program, source = work / name, Path(__file__).with_name(f"{name}.cpp")
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    execute([*compiler, "-std=c++20", "-O3", "-pthread", source, *flags, "-o", program])
    return program


def copy(model: Path, work: Path) -> Exporter:
    return Exporter(COPY, [compiled("fastest_copy", work), model], [model])


def cp(model: Path) -> Exporter:
    return Exporter(CP, ["cp", "-r", model], [model])


def lorafuse(
    binary: Path, model: Path, adapter: Path, name: str = "lorafuse", options: Command = ()
) -> Exporter:
    command: Command = [binary, "fuse", "--model", model, "--adapter", adapter, *options]
    return Exporter(name, [*command, "--output"], [model, adapter])


def with_avx2(exporter: Exporter) -> list[Exporter]:
    """The same command held to AVX2, if this machine would otherwise give it AVX-512."""
    if "avx512vl" not in Path("/proc/cpuinfo").read_text():
        return []
    command: Command = ["env", "LORAFUSE_DISABLE_AVX512=1", *exporter.command]
    return [Exporter(f"{exporter.name}, AVX2", command, exporter.inputs)]


def peft(model: Path, adapter: Path) -> Exporter:
    command: Command = [*PEERS, "peft-export", model, adapter]
    return Exporter("PEFT `merge_and_unload`", command, [model, adapter])


def diffusers(model: Path, adapter: Path) -> Exporter:
    command: Command = [*PEERS, "diffusers-export", model, adapter]
    return Exporter("diffusers `fuse_lora`", command, [model, adapter])


def mlx_lm(model: Path, adapter: Path) -> Exporter:
    fuse = [sys.executable, "-m", "mlx_lm", "fuse"]
    command: Command = [*fuse, "--model", model, "--adapter-path", adapter, "--save-path"]
    return Exporter("`mlx_lm.fuse`", command, [model, adapter])


def mlx_lm_quantizing(model: Path, adapter: Path) -> Exporter:
    """Fuses into a dense model beside the output, and then quantizes that."""
    script = (
        '"$0" -m mlx_lm fuse --model "$1" --adapter-path "$2" --save-path "$3.dense" && '
        '"$0" -m mlx_lm convert -q --hf-path "$3.dense" --mlx-path "$3" && rm -r "$3.dense"'
    )
    command: Command = ["sh", "-c", script, sys.executable, model, adapter]
    return Exporter("`mlx_lm.fuse` + `mlx_lm.convert -q`", command, [model, adapter])


def mlx_lm_load(model: Path) -> Command:
    """Takes `--adapter` and prints its seconds, as the probe's `load` does."""
    return [*PEERS, "mlx-load", model]
