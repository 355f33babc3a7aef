"""Running a command for its time and peak memory, from a known state of the page cache."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

Command = Sequence[str | Path]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    stdout: str


def median_seconds(runs: Iterable[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def best_seconds(runs: Iterable[Run]) -> float:
    return min(run.seconds for run in runs)


def peak_bytes(runs: Iterable[Run]) -> int:
    return max(run.peak_bytes for run in runs)


def execute(command: Command) -> str:
    """The command's stdout. A failure ends the benchmark, so it is never reported as a time."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        line = shlex.join(map(str, command))
        raise SystemExit(f"{line} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def measure(command: Command, *, flush: bool = False) -> Run:
    """Run once. With `flush`, the clock runs until everything written is on the disk."""
    # Linux starts a child's peak RSS at its parent's, which here has held whole tensors.
    # GNU time stands in between as a parent of about 1 MB.
    gnu_time = shutil.which("time")
    if gnu_time is None:
        raise SystemExit("measuring memory needs GNU time: install the package `time`")
    with tempfile.NamedTemporaryFile("r") as kibibytes:
        start = time.perf_counter()
        stdout = execute([gnu_time, "--format=%M", f"--output={kibibytes.name}", *command])
        if flush:
            os.sync()
        seconds = time.perf_counter() - start
        return Run(seconds, int(kibibytes.read()) * 1024, stdout)


def _files(directories: Iterable[Path]) -> list[Path]:
    return [path for directory in directories for path in directory.rglob("*") if path.is_file()]


def warm(directories: Iterable[Path]) -> None:
    """Bring the files into the page cache."""
    buffer = bytearray(1 << 20)
    for path in _files(directories):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(directories: Iterable[Path]) -> None:
    """Drop the files from the page cache. They must have been flushed."""
    for path in _files(directories):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def interleaved(items: Sequence[Item], repeat: int) -> Iterator[Item]:
    """Each item `repeat` times, in rounds that rotate, so that drift and order favour none."""
    for turn in range(repeat):
        for position in range(len(items)):
            yield items[(turn + position) % len(items)]


@dataclass(frozen=True)
class Exporter:
    """A contender that writes a model, whose path is appended to `command`."""

    name: str
    command: Command
    inputs: Sequence[Path]


def race(
    exporters: Sequence[Exporter],
    work: Path,
    repeat: int,
    inspect: Callable[[Exporter, Path], None],
    prepare: Callable[[Iterable[Path]], None] = warm,
    name: str = "model",
) -> dict[str, list[Run]]:
    """Time each exporter until flushed, and show its first output to `inspect`.

    One output exists at a time. Its removal, and `prepare` on the inputs, are not timed.
    """
    runs: dict[str, list[Run]] = {exporter.name: [] for exporter in exporters}
    for exporter in interleaved(exporters, repeat):
        with tempfile.TemporaryDirectory(prefix="output-", dir=work) as parent:
            output = Path(parent) / name
            os.sync()
            prepare(exporter.inputs)
            run = measure([*exporter.command, output], flush=True)
            print(f"{exporter.name}: {run.seconds:.2f} s", file=sys.stderr)
            if not runs[exporter.name]:
                inspect(exporter, output)
            runs[exporter.name].append(run)
    return runs
