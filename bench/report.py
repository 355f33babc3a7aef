"""The benchmark's output, as Markdown."""

import os
import platform
import shutil
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

import timing
from timing import Run


def paragraph(text: str) -> None:
    print(f"{text}\n", flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    rule = ["---"] + ["---:"] * (len(columns) - 1)
    paragraph("\n".join(f"| {' | '.join(row)} |" for row in [columns, rule, *rows]))


def seconds(runs: Sequence[Run]) -> str:
    """The median, and the range when there are several runs."""
    median = f"{timing.median_seconds(runs):.2f} s"
    times = [run.seconds for run in runs]
    return median if len(runs) == 1 else f"{median} ({min(times):.2f} to {max(times):.2f})"


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"


def peak(runs: Sequence[Run]) -> str:
    return megabytes(timing.peak_bytes(runs))


def ratio(value: float, baseline: float) -> str:
    return f"{value / baseline:.2f}x"


def time_ratio(runs: Sequence[Run], baseline: Sequence[Run]) -> str:
    return ratio(timing.median_seconds(runs), timing.median_seconds(baseline))


def machine(work: Path) -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    file_system = timing.execute(["df", "--output=fstype", work]).split()[-1]
    paragraph(
        f"Hardware: {next(names, platform.machine())}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory / 2**30:.0f} GiB of memory, {file_system} with "
        f"{shutil.disk_usage(work).free / 1e9:.0f} GB free, Linux on {platform.machine()}."
    )


def peer_versions() -> None:
    names = ("peft", "transformers", "torch", "mlx", "mlx-lm", "diffusers")
    try:
        paragraph(f"Peers: {', '.join(f'{name} {metadata.version(name)}' for name in names)}.")
    except metadata.PackageNotFoundError as error:
        remedy = "install bench/requirements.txt, or pass --skip-peers"
        raise SystemExit(f"{error.name} is missing: {remedy}") from error
