"""The sections that time `convert --rank`, pruned blends, and `extract`."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import contenders
import report
import tensor_files
import timing
from fixtures import SCALE, WEIGHT_STD, Fixtures, normal, peft_key
from settings import Settings
from tensor_files import Array, Entry
from timing import Command, Exporter

FULL_RANK, CUT_RANK, EXTRACTED_RANK = 64, 16, 32
# The fine-tune's singular values fall as 1 / sqrt(k) up to this rank. Rounding to bf16 adds a tail.
TUNED_RANK = 256
TUNED_SHARE = 0.05
# The products with the matrix in `svd_lowrank`, at its default of two iterations.
PEER_PRODUCTS = 6


def _update(adapter: Path, module: str) -> Array:
    a, b = (tensor_files.read(adapter, peft_key(module, f"lora_{it}.weight")) for it in "AB")
    return b @ a


class Errors:
    """Compares each projection of the first layer with the exact SVD's approximation of it."""

    def __init__(self, fixtures: Fixtures, exact: Callable[[str], Array], rank: int) -> None:
        self.exact = exact
        self.least: dict[str, float] = {}
        self.worst: dict[str, str] = {}
        for module in (f"model.layers.0.{name}" for name in fixtures.shape.projections()):
            matrix = exact(module).astype(np.float64)
            wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
            self.least[module] = np.sqrt(np.linalg.eigvalsh(wide @ wide.T)[:-rank].sum())

    def note(self, exporter: Exporter, output: Path) -> None:
        def excess(module: str) -> float:
            error = (self.exact(module) - _update(output, module)).astype(np.float64)
            return float(np.linalg.norm(error)) / self.least[module] - 1

        self.worst[exporter.name] = f"{max(map(excess, self.least)):+.2%}"


def rank(settings: Settings) -> None:
    fixtures, binary = settings.fixtures, settings.binary
    model, adapter = fixtures.model(), fixtures.adapter("peft", FULL_RANK)
    other = fixtures.adapter("peft", CUT_RANK)
    convert: Command = [binary, "convert", "--to=peft", f"--rank={CUT_RANK}", "--adapter", adapter]
    fuse = contenders.lorafuse(binary, model, adapter, "`fuse`")
    cut = Exporter(f"`convert --rank {CUT_RANK}`", [*convert, "--output"], [adapter])
    errors = Errors(fixtures, lambda module: SCALE * _update(adapter, module), CUT_RANK)

    def inspect(exporter: Exporter, output: Path) -> None:
        if exporter is cut:
            errors.note(exporter, output)

    runs = timing.race([fuse, cut], fixtures.work, settings.repeat, inspect)
    for method in ("ties", "dare"):
        blend: Command = [*convert, "--adapter", other, f"--method={method}", "--density=0.5"]
        name = f"`--method {method}`, with a second adapter of rank {CUT_RANK}"
        exporter = Exporter(name, [*blend, "--output"], [adapter, other])
        runs |= timing.race([exporter], fixtures.work, 1, inspect)
    report.paragraph(f"## Cutting an adapter of rank {FULL_RANK}")
    report.table(
        ["Command", "Time", "Over `fuse`", "Peak memory", "Error over the exact SVD's"],
        (
            [
                name,
                report.seconds(own),
                report.time_ratio(own, runs[fuse.name]),
                report.peak(own),
                errors.worst.get(name, ""),
            ]
            for name, own in runs.items()
        ),
    )


def _decaying(entry: Entry) -> Entry:
    def blocks() -> Iterator[Array]:
        values = np.concatenate(list(entry.blocks())).reshape(entry.shape)
        energies = 1 / np.arange(1, TUNED_RANK + 1, dtype=np.float32)
        yield values * np.sqrt(energies / energies.sum())

    return replace(entry, blocks=blocks)


def _write_tuned(settings: Settings, directory: Path) -> None:
    fixtures, entries = settings.fixtures, []
    for module, (rows, cols) in fixtures.shape.targets().items():
        a = normal(peft_key(module, "lora_A.weight"), "F32", (TUNED_RANK, cols), WEIGHT_STD)
        b = normal(peft_key(module, "lora_B.weight"), "F32", (rows, TUNED_RANK), TUNED_SHARE)
        entries += [a, _decaying(b)]
    with tempfile.TemporaryDirectory(dir=fixtures.work) as name:
        adapter, config = Path(name), {"r": TUNED_RANK, "lora_alpha": TUNED_RANK}
        tensor_files.write(adapter / "adapter_model.safetensors", entries)
        (adapter / "adapter_config.json").write_text(json.dumps(config))
        fuse = contenders.lorafuse(settings.binary, fixtures.model(), adapter)
        timing.execute([*fuse.command, directory])


def extract(settings: Settings) -> None:
    fixtures = settings.fixtures
    model, tuned = fixtures.model(), fixtures.cached("tuned", partial(_write_tuned, settings))
    models: Command = ["--model", model, "--tuned", tuned]
    command: Command = [settings.binary, "extract", *models, f"--rank={EXTRACTED_RANK}", "--output"]
    exporters = [Exporter("lorafuse", command, [model, tuned])]
    if settings.peers:
        script: Command = [*contenders.PEERS, "torch-extract", model, tuned, str(EXTRACTED_RANK)]
        exporters.append(Exporter("PyTorch `svd_lowrank`", script, [model, tuned]))

    def difference(module: str) -> Array:
        new, old = (tensor_files.read(it, f"{module}.weight") for it in (tuned, model))
        return new - old

    errors = Errors(fixtures, difference, EXTRACTED_RANK)
    runs = timing.race(exporters, fixtures.work, settings.repeat, errors.note)
    report.paragraph(f"## Extracting an adapter of rank {EXTRACTED_RANK}")
    report.table(
        ["Tool", "Time", "Over lorafuse", "Peak memory", "Error over the exact SVD's"],
        (
            [
                name,
                report.seconds(own),
                report.time_ratio(own, runs["lorafuse"]),
                report.peak(own),
                errors.worst[name],
            ]
            for name, own in runs.items()
        ),
    )
    sizes = [rows * cols for rows, cols in fixtures.shape.targets().values()]
    program = contenders.compiled("peak", fixtures.work, "-march=native", "-ffp-contract=fast")
    peak = float(timing.execute([program])) * len(os.sched_getaffinity(0))
    product = EXTRACTED_RANK * sum(sizes) / peak
    report.paragraph(
        f"The largest decomposed tensor is {report.megabytes(4 * max(sizes))} in f32. At the peak "
        f"rate of every processor, {peak / 1e9:.0f} billion multiply-adds a second, one product of "
        f"all differences with {EXTRACTED_RANK} vectors takes {product:.2f} s. The "
        f"{PEER_PRODUCTS} of `svd_lowrank` take {PEER_PRODUCTS * product:.2f} s."
    )
