"""The section that times `lorafuse fuse` on each quantized format that transformers loads."""

import importlib.util
import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path

import contenders
import report
import spot_check
import tensor_files
import timing
from contenders import COPY
from export_sections import RANK
from settings import Settings
from timing import Exporter


def _race(
    settings: Settings, model: Path, adapter: Path, shares: Callable[[Path], list[float]]
) -> list[str]:
    """The figures of one format. `shares` gives what a few weights of an output retain."""
    fuse = contenders.lorafuse(settings.binary, model, adapter, options=["--json"])
    sampled = []

    def check(exporter: Exporter, output: Path) -> None:
        if exporter is fuse:
            sampled.append(statistics.median(shares(output)))
            if not math.isclose(sampled[0], 1, abs_tol=spot_check.TOLERANCE):
                raise SystemExit(f"fused into {model}, {sampled[0]:.2f} of the update is retained")

    copy = contenders.copy(model, settings.fixtures.work)
    runs = timing.race([copy, fuse], settings.fixtures.work, settings.repeat, check)
    ours = runs[fuse.name]
    return [
        report.megabytes(tensor_files.size(model)),
        report.seconds(runs[COPY]),
        report.seconds(ours),
        report.ratio(timing.best_seconds(ours), timing.best_seconds(runs[COPY])),
        report.peak(ours),
        f"{json.loads(ours[0].stdout)['median_retained']:.3f}",
        f"{sampled[0]:.3f}",
    ]


def stored(settings: Settings) -> None:
    if not importlib.util.find_spec("bitsandbytes"):
        raise SystemExit("the section stored needs the packages in bench/requirements.txt")
    # Imported late, so that the other sections run without torch.
    from stored_fixtures import cases

    rows = [
        [case.form.title, *_race(settings, case.model, case.adapter, case.shares)]
        for case in cases(settings.fixtures, RANK)
    ]
    report.paragraph(f"## Export in transformers' quantized formats, rank {RANK}")
    times = ["The fastest copy", "lorafuse", "Best over the copy's best"]
    report.table(["Base", "Model", *times, "Peak memory", "Median retained", "In a sample"], rows)
    report.paragraph(
        "Every layer repeats the first one's quantized weights, and embeddings are bf16. The "
        "gpt-oss model has four experts in place of each MLP, and only they are quantized. The "
        "median is from lorafuse's report, and the sample is three weights decoded here."
    )
