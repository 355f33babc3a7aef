"""The sections that time fusion in memory: the examples `measure` and `engine`, and Python."""

import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import contenders
import report
import tensor_files
import timing
from settings import Settings
from timing import Command, Run

RANK = 16
STAGES = 4


def _self_timed(command: Command, inputs: Sequence[Path]) -> Run:
    """A run with the seconds that the process reports, which leave out its start and exit."""
    timing.warm(inputs)
    run = timing.measure(command)
    return replace(run, seconds=json.loads(run.stdout)["seconds"])


def _loads(command: Command, model: Path, adapter: Path, repeat: int) -> list[list[Run]]:
    """The runs of a loader without the adapter, then with it."""
    plain: list[Run] = []
    fused: list[Run] = []
    variants: list[tuple[list[Run], Command]] = [(plain, []), (fused, ["--adapter", adapter])]
    for runs, options in timing.interleaved(variants, repeat):
        runs.append(_self_timed([*command, *options], [model, adapter]))
    return [plain, fused]


def _whole_model(settings: Settings) -> None:
    fixtures = settings.fixtures
    model, adapter = fixtures.model(), fixtures.adapter("peft", RANK)
    tools = {"lorafuse": _loads([settings.probe, "load", model], model, adapter, settings.repeat)}
    if settings.peers:
        mlx_adapter = fixtures.adapter("mlx", RANK)
        tools["mlx-lm"] = _loads(contenders.mlx_lm_load(model), model, mlx_adapter, 1)
    model_bytes, adapter_bytes = tensor_files.size(model), tensor_files.size(adapter)
    report.paragraph(f"## Load into memory, bf16, rank {RANK}")
    report.table(
        ["Load", "Time", "Over its plain load", "Peak memory", "Peak beyond the files' size"],
        (
            [
                f"{tool}, {label}",
                report.seconds(runs),
                report.time_ratio(runs, plain),
                report.peak(runs),
                report.megabytes(timing.peak_bytes(runs) - file_bytes),
            ]
            for tool, (plain, fused) in tools.items()
            for label, runs, file_bytes in (
                ("no adapter", plain, model_bytes),
                ("fused", fused, model_bytes + adapter_bytes),
            )
        ),
    )
    report.paragraph(
        f"Model {report.megabytes(model_bytes)}, adapter {report.megabytes(adapter_bytes)}. "
        "Times are taken inside each process, without its start-up."
    )


def _stages(settings: Settings) -> None:
    model, adapter = settings.fixtures.model(), settings.fixtures.adapter("peft", RANK)
    command: Command = [settings.probe, "load", model, "--adapter", adapter, "--stage"]
    rows = []
    for stage in (f"{index}/{STAGES}" for index in range(STAGES)):
        runs = [_self_timed([*command, stage], [model, adapter]) for _ in range(settings.repeat)]
        counts = [json.loads(run.stdout) for run in runs]
        share = counts[0]["bytes_held"] + counts[0]["factor_bytes"]
        read = max(count["bytes_read"] for count in counts)
        rows.append(
            [
                stage,
                report.seconds(runs),
                report.megabytes(share),
                report.megabytes(read),
                report.ratio(read, share),
                report.peak(runs),
                report.ratio(timing.peak_bytes(runs), share),
            ]
        )
    report.paragraph(f"## Load one of {STAGES} stages, bf16, rank {RANK}")
    report.table(
        ["Stage", "Time", "Share", "Read", "Read over share", "Peak memory", "Peak over share"],
        rows,
    )
    report.paragraph("A stage's share is its own tensors and their factors.")


def load(settings: Settings) -> None:
    _whole_model(settings)
    _stages(settings)


def engine(settings: Settings) -> None:
    model, adapter = settings.fixtures.model(), settings.fixtures.adapter("peft", RANK)
    layers = f"0..{settings.fixtures.shape.layers // STAGES}"
    rows = []
    for label, stage in (("whole model", []), (f"layers {layers}", [layers])):
        command: Command = [settings.engine, model, adapter, *stage]
        runs = [_self_timed(command, [model, adapter]) for _ in range(settings.repeat)]
        counts = json.loads(runs[0].stdout)
        held, changed = counts["map_bytes"], counts["changed_bytes"]
        sizes = (held, changed, timing.peak_bytes(runs), timing.peak_bytes(runs) - held - changed)
        rows.append([label, report.seconds(runs), *map(report.megabytes, sizes)])
    report.paragraph(f"## Fuse into an engine's own arrays, bf16, rank {RANK}")
    report.table(
        ["Map", "Time", "Its size", "Changed tensors", "Peak memory", "Peak beyond both"], rows
    )
    report.paragraph(
        "The engine loads the arrays with its own MLX, and passes them by handle. The time is that "
        "of the fusion alone, and the peak is that of the whole process."
    )


def python(settings: Settings) -> None:
    model, adapter = settings.fixtures.model(), settings.fixtures.adapter("peft", RANK)
    command: Command = [sys.executable, Path(__file__).with_name("python_load.py"), model]
    plain, fused = _loads(command, model, adapter, settings.repeat)
    report.paragraph(f"## Load through Python, bf16, rank {RANK}")
    report.table(
        ["Load", "Time", "Over the plain load", "Peak memory", "Above the plain load"],
        (
            [
                name,
                report.seconds(runs),
                report.time_ratio(runs, plain),
                report.peak(runs),
                report.megabytes(timing.peak_bytes(runs) - timing.peak_bytes(plain)),
            ]
            for name, runs in (("`mx.load` + `mx.eval`", plain), ("`lorafuse.load`", fused))
        ),
    )


def apply(settings: Settings) -> None:
    runs = [json.loads(timing.execute([settings.probe, "apply"])) for _ in range(settings.repeat)]
    scalar = statistics.median(run["scalar_seconds"] for run in runs)
    ours = statistics.median(run["lorafuse_seconds"] for run in runs)
    report.paragraph("## Unfused application to one vector")
    report.table(
        ["Method", "Time", "Over lorafuse"],
        (
            [name, f"{seconds * 1e6:,.1f} µs", report.ratio(seconds, ours)]
            for name, seconds in (("two scalar loops", scalar), ("lorafuse", ours))
        ),
    )
