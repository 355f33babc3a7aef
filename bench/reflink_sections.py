"""The section that measures an export on a file system that shares blocks between files."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import contenders
import report
import spot_check
import tensor_files
import timing
from export_sections import RANK
from fixtures import Fixtures, weights
from settings import Settings
from timing import Exporter

NARROW = ("q_proj", "v_proj")


def _require_reflinks(work: Path) -> None:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        Path(folder, "one").write_text("one")
        clone = ["cp", "--reflink=always", "one", "other"]
        if subprocess.run(clone, cwd=folder, capture_output=True, check=False).returncode != 0:
            raise SystemExit(f"{work} cannot share blocks: choose a --work on XFS or Btrfs")


def _free_bytes(work: Path) -> int:
    os.sync()
    return shutil.disk_usage(work).free


def _check(fixtures: Fixtures, output: Path, touched: list[str]) -> None:
    """Compares each untouched tensor with the base's, and the first and last others with numpy."""
    model, adapter = fixtures.model(), fixtures.adapter("peft", RANK)
    for entry in weights(fixtures.shape):
        module = entry.name.removesuffix(".weight")
        if module in touched[1:-1]:
            continue
        base, ours = (tensor_files.read(folder, entry.name) for folder in (model, output))
        if module in touched:
            spot_check.agreement(ours, spot_check.fused(model, adapter, module), base, "numpy")
        elif not np.array_equal(ours, base):
            raise SystemExit(f"lorafuse changed {entry.name}, which the adapter does not touch")


def reflink(settings: Settings) -> None:
    fixtures, work = settings.fixtures, settings.fixtures.work
    _require_reflinks(work)
    model, targets = fixtures.model(), list(fixtures.shape.targets())
    narrow, full = " and ".join(NARROW), "All seven projections"
    adapters = {narrow: fixtures.narrow_adapter(RANK, NARROW), full: fixtures.adapter("peft", RANK)}
    touched = {narrow: [module for module in targets if module.endswith(NARROW)], full: targets}
    sizes = {entry.name: entry.size for entry in weights(fixtures.shape)}
    own = {name: sum(sizes[f"{module}.weight"] for module in touched[name]) for name in touched}
    exporters = [contenders.lorafuse(settings.binary, model, a, n) for n, a in adapters.items()]

    # XFS frees a removed file in the background, so no output is removed until all are measured.
    taken = {}
    with tempfile.TemporaryDirectory(prefix="output-", dir=work) as parent:
        for number, exporter in enumerate(exporters):
            before = _free_bytes(work)
            timing.execute([*exporter.command, Path(parent, str(number))])
            taken[exporter.name] = before - _free_bytes(work)

    def check(exporter: Exporter, output: Path) -> None:
        _check(fixtures, output, touched[exporter.name])

    runs = timing.race(exporters, work, settings.repeat, check)
    report.paragraph(f"## Export that shares blocks with the base, bf16, rank {RANK}")
    report.table(
        ["Adapter", "Touched tensors", "New space", "Over the touched tensors", "Time"],
        (
            [
                name,
                report.megabytes(own[name]),
                report.megabytes(taken[name]),
                report.ratio(taken[name], own[name]),
                report.seconds(runs[name]),
            ]
            for name in adapters
        ),
    )
    report.paragraph(
        f"Model {report.megabytes(tensor_files.size(model))}. Over the adapter on all projections, "
        f"that on {narrow} touches {report.ratio(own[narrow], own[full])} the bytes, and takes "
        f"{report.ratio(taken[narrow], taken[full])} the space and "
        f"{report.time_ratio(runs[narrow], runs[full])} the time. Every untouched tensor equals "
        "the base's, and two others of each output agree with numpy."
    )
