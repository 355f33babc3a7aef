"""The sections that time `lorafuse fuse` writing a checkpoint."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import contenders
import report
import spot_check
import tensor_files
import timing
from contenders import COPY, CP
from fixtures import BITS, GROUP_SIZE, Fixtures
from settings import Settings
from tensor_files import Array
from timing import Exporter, Run

RANK = 16
GROWTH = 10


def comparison(runs: dict[str, list[Run]]) -> None:
    report.table(
        ["Tool", "Time", "Best over the fastest copy's best", "Over lorafuse", "Peak memory"],
        (
            [
                name,
                report.seconds(own),
                report.ratio(timing.best_seconds(own), timing.best_seconds(runs[COPY])),
                report.time_ratio(own, runs["lorafuse"]),
                report.peak(own),
            ]
            for name, own in runs.items()
        ),
    )


def _floor(fixtures: Fixtures, rank: int, runs: dict[str, list[Run]]) -> str:
    """The least time that the low-rank products could take on this machine."""
    program = contenders.compiled("peak", fixtures.work, "-march=native", "-ffp-contract=fast")
    peak = float(timing.execute([program])) * len(os.sched_getaffinity(0))
    count = rank * sum(rows * cols for rows, cols in fixtures.shape.targets().values())
    return (
        f"The update is {count / 1e9:.1f} billion multiply-adds. At one processor's peak rate on "
        f"every processor, {peak / 1e9:.0f} billion a second, they take {count / peak:.2f} s. "
        f"lorafuse's best run takes "
        f"{report.ratio(timing.best_seconds(runs['lorafuse']), count / peak)} that."
    )


def _sizes(model: Path, adapter: Path) -> str:
    model_size, adapter_size = (report.megabytes(tensor_files.size(d)) for d in (model, adapter))
    return f"Model {model_size}, adapter {adapter_size}."


def _race_lora(
    settings: Settings,
    fixtures: Fixtures,
    rank: int,
    others: Sequence[Exporter] = (),
    peers: Sequence[Exporter] = (),
    prepare: Callable[[Iterable[Path]], None] = timing.warm,
) -> tuple[dict[str, list[Run]], str]:
    """The runs on a dense model, and the spot check's findings. The peers run only once."""
    model, adapter = fixtures.model(), fixtures.adapter("peft", rank)
    base = spot_check.sample(fixtures.shape, model)
    samples: dict[str, Array] = {"numpy": spot_check.reference(fixtures.shape, model, adapter)}

    def keep_sample(exporter: Exporter, output: Path) -> None:
        if exporter.name not in (COPY, CP):
            samples[exporter.name] = spot_check.sample(fixtures.shape, output)

    fuse = contenders.lorafuse(settings.binary, model, adapter)
    fast = [contenders.copy(model, fixtures.work), fuse, *others]
    runs = timing.race(fast, fixtures.work, settings.repeat, keep_sample, prepare)
    runs |= timing.race(peers, fixtures.work, 1, keep_sample, prepare)
    ours = samples.pop("lorafuse")
    findings = [spot_check.agreement(ours, theirs, base, name) for name, theirs in samples.items()]
    return runs, f"In three of lorafuse's output tensors, {'; '.join(findings)}."


def export(settings: Settings) -> None:
    fixtures = settings.fixtures
    for rank in (RANK, 64):
        model, adapter = fixtures.model(), fixtures.adapter("peft", rank)
        peers = []
        if settings.peers:
            mlx_adapter = fixtures.adapter("mlx", rank)
            peers = [contenders.peft(model, adapter), contenders.mlx_lm(model, mlx_adapter)]
        fuse = contenders.lorafuse(settings.binary, model, adapter)
        others = [*contenders.with_avx2(fuse), contenders.cp(model)]
        runs, findings = _race_lora(settings, fixtures, rank, others, peers)
        report.paragraph(f"## Export, bf16, rank {rank}")
        comparison(runs)
        report.paragraph(f"{_sizes(model, adapter)} {findings} {_floor(fixtures, rank, runs)}")


def dora(settings: Settings) -> None:
    fixtures, shape = settings.fixtures, settings.fixtures.shape
    model = fixtures.model()
    adapters = {"LoRA": fixtures.adapter("peft", RANK), "DoRA": fixtures.adapter("dora", RANK)}
    base = spot_check.sample(shape, model)
    findings = {}

    def check(exporter: Exporter, output: Path) -> None:
        kind = exporter.name
        expected = spot_check.reference(shape, model, adapters[kind], dora=kind == "DoRA")
        ours = spot_check.sample(shape, output)
        findings[kind] = spot_check.agreement(ours, expected, base, "numpy")

    exporters = [contenders.lorafuse(settings.binary, model, a, k) for k, a in adapters.items()]
    runs = timing.race(exporters, fixtures.work, settings.repeat, check)
    report.paragraph(f"## DoRA export, bf16, rank {RANK}")
    report.table(
        ["Adapter", "Time", "Over LoRA", "Peak memory"],
        (
            [kind, report.seconds(own), report.time_ratio(own, runs["LoRA"]), report.peak(own)]
            for kind, own in runs.items()
        ),
    )
    report.paragraph(f"In three of the DoRA output's tensors, {findings['DoRA']}.")


def _require_space(fixtures: Fixtures) -> None:
    # One output, the model unless it is there already, and a margin that covers the adapter.
    needed = fixtures.shape.weight_bytes() * (1.2 if fixtures.has_model() else 2.2)
    free = shutil.disk_usage(fixtures.work).free
    if free < needed:
        raise SystemExit(
            f"the scale section needs {needed / 1e9:.0f} GB in {fixtures.work}, which has "
            f"{free / 1e9:.0f} GB free: make room, or choose another --work"
        )


def scale(settings: Settings) -> None:
    small = settings.fixtures
    large = replace(small, shape=small.shape.times(GROWTH))
    _require_space(large)
    # The large model may not fit the page cache, so only a cold start is the same for both.
    results = {f: _race_lora(settings, f, RANK, prepare=timing.evict)[0] for f in (small, large)}
    report.paragraph(f"## Export at {GROWTH} times the size, rank {RANK}, from a cold page cache")
    report.table(
        ["Model", "Adapter", "The fastest copy", "lorafuse", "Over the copy", "Peak memory"],
        (
            [
                report.megabytes(tensor_files.size(fixtures.model())),
                report.megabytes(tensor_files.size(fixtures.adapter("peft", RANK))),
                report.seconds(runs[COPY]),
                report.seconds(runs["lorafuse"]),
                report.time_ratio(runs["lorafuse"], runs[COPY]),
                report.peak(runs["lorafuse"]),
            ]
            for fixtures, runs in results.items()
        ),
    )
    before, after = results[small], results[large]
    growth = timing.peak_bytes(after["lorafuse"]) - timing.peak_bytes(before["lorafuse"])
    report.paragraph(
        f"On the large model lorafuse takes "
        f"{report.time_ratio(after['lorafuse'], before['lorafuse'])} as long, and the copy "
        f"{report.time_ratio(after[COPY], before[COPY])}. "
        f"lorafuse's peak memory changes by {growth / 1e6:+,.0f} MB."
    )


def quantized(settings: Settings) -> None:
    fixtures = settings.fixtures
    model, adapter = fixtures.quantized_model(), fixtures.adapter("mlx", RANK)
    same_factors = fixtures.adapter("peft", RANK)
    findings = []

    def check(exporter: Exporter, output: Path) -> None:
        if exporter.name in (COPY, CP):
            return
        share = spot_check.retained(fixtures.shape, model, same_factors, output)
        if exporter.name.startswith("lorafuse") and not abs(share - 1) <= spot_check.TOLERANCE:
            raise SystemExit(f"lorafuse's quantized output retains {share:.2f} of the update")
        findings.append(f"{exporter.name} {share:.2f}")

    fuse = contenders.lorafuse(settings.binary, model, adapter)
    copy = contenders.copy(model, fixtures.work)
    fast = [copy, fuse, *contenders.with_avx2(fuse), contenders.cp(model)]
    runs = timing.race(fast, fixtures.work, settings.repeat, check)
    if settings.peers:
        runs |= timing.race([contenders.mlx_lm(model, adapter)], fixtures.work, 1, check)
    report.paragraph(f"## Export, {BITS} bits in groups of {GROUP_SIZE}, rank {RANK}")
    comparison(runs)
    report.paragraph(
        f"{_sizes(model, adapter)} Share of the update retained in three output tensors: "
        f"{'; '.join(findings)}. {_floor(fixtures, RANK, runs)}"
    )


def quantize(settings: Settings) -> None:
    fixtures, shape = settings.fixtures, settings.fixtures.shape
    model, adapter = fixtures.model(), fixtures.adapter("mlx", RANK)
    base = spot_check.sample(shape, model)
    wanted = spot_check.reference(shape, model, fixtures.adapter("peft", RANK))
    update, findings = wanted - base, []

    def check(exporter: Exporter, output: Path) -> None:
        if exporter.name == COPY:
            return
        found = spot_check.quantized_sample(shape, output)
        share = np.sum((found - base) * update) / np.sum(update * update)
        if not abs(share - 1) <= spot_check.TOLERANCE:
            raise SystemExit(f"the output of {exporter.name} retains {share:.2f} of the update")
        error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
        findings.append(f"{exporter.name} {share:.2f} and {error:.2%}")

    options = ["--quantize", f"{BITS}bit"]
    fuse = contenders.lorafuse(settings.binary, model, adapter, options=options)
    fast = [contenders.copy(model, fixtures.work), fuse, *contenders.with_avx2(fuse)]
    runs = timing.race(fast, fixtures.work, settings.repeat, check)
    if settings.peers:
        runs |= timing.race([contenders.mlx_lm_quantizing(model, adapter)], fixtures.work, 1, check)
    report.paragraph(f"## Export of a bf16 base with `{' '.join(options)}`, rank {RANK}")
    comparison(runs)
    report.paragraph(
        f"{_sizes(model, adapter)} The copy is of that bf16 model. In three output tensors, the "
        f"share of the update retained and the error over the weights: {'; '.join(findings)}."
    )
