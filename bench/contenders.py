"""The command line of everything that is timed."""

import sys
from pathlib import Path

from timing import Command, Exporter

PEERS: Command = [sys.executable, Path(__file__).with_name("peers.py")]
COPY = "`cp -r` + `sync`"


def copy(model: Path) -> Exporter:
    return Exporter(COPY, ["cp", "-r", model], [model])


def lorafuse(binary: Path, model: Path, adapter: Path, name: str = "lorafuse") -> Exporter:
    command: Command = [binary, "fuse", "--model", model, "--adapter", adapter, "--output"]
    return Exporter(name, command, [model, adapter])


def peft(model: Path, adapter: Path) -> Exporter:
    command: Command = [*PEERS, "peft-export", model, adapter]
    return Exporter("PEFT `merge_and_unload`", command, [model, adapter])


def mlx_lm(model: Path, adapter: Path) -> Exporter:
    fuse = [sys.executable, "-m", "mlx_lm", "fuse"]
    command: Command = [*fuse, "--model", model, "--adapter-path", adapter, "--save-path"]
    return Exporter("`mlx_lm.fuse`", command, [model, adapter])


def mlx_lm_load(model: Path) -> Command:
    """Takes `--adapter` and prints its seconds, as the probe's `load` does."""
    return [*PEERS, "mlx-load", model]
