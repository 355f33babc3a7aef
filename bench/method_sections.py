"""The section that times PEFT's other methods beside LoRA, each with its default options."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import contenders
import report
import tensor_files
import timing
from fixtures import Shape, normal, peft_key
from settings import Settings
from timing import Exporter

# A module's tensors, from its `[out, in]`. Each has a shape and a mean.
Tensors = Callable[[int, int], dict[str, tuple[tuple[int, ...], float]]]


def _lora(out: int, inputs: int) -> dict[str, tuple[tuple[int, ...], float]]:
    return {"lora_A.weight": ((16, inputs), 0), "lora_B.weight": ((out, 16), 0)}


LORA: dict[str, object] = {"peft_type": "LORA", "r": 16, "lora_alpha": 16}
METHODS: dict[str, tuple[dict[str, object], Tensors]] = {
    "LoRA, rank 16": (LORA, _lora),
    "OFT, blocks of 32": (
        {"peft_type": "OFT", "oft_block_size": 32},
        lambda _, inputs: {"oft_R.weight": ((inputs // 32, 496), 0)},
    ),
    "BOFT, blocks of 4": (
        {"peft_type": "BOFT"},
        lambda out, inputs: {"boft_R": ((1, inputs // 4, 4, 4), 0), "boft_s": ((out, 1), 1)},
    ),
    "HRA, rank 8": ({"peft_type": "HRA"}, lambda _, inputs: {"hra_u": ((inputs, 8), 0)}),
    "MiSS, rank 64": ({"peft_type": "MISS"}, lambda out, _: {"miss_block": ((64, out), 0)}),
    "HiRA, rank 32": (
        {"peft_type": "HIRA"},
        lambda out, inputs: {"hira_A": ((32, inputs), 0), "hira_B": ((out, 32), 0)},
    ),
    "OLoRA, rank 16": ({**LORA, "init_lora_weights": "olora"}, _lora),
    "PiSSA, rank 16": ({**LORA, "init_lora_weights": "pissa"}, _lora),
}
# These take minutes on all projections, here or in PEFT, so they adapt only the keys.
NARROW = ("PiSSA, rank 16", "OLoRA, rank 16")


def _write(shape: Shape, method: str, directory: Path) -> None:
    config, tensors = METHODS[method]
    targets = shape.targets()
    modules = [module for module in targets if method not in NARROW or module.endswith("k_proj")]
    entries = [
        normal(peft_key(module, role), "F32", size, 0.02, mean)
        for module in modules
        for role, (size, mean) in tensors(*targets[module]).items()
    ]
    directory.mkdir()
    tensor_files.write(directory / "adapter_model.safetensors", entries)
    names = sorted({module.rpartition(".")[2] for module in modules})
    config = {**config, "target_modules": names, "peft_version": "0.22.0"}
    (directory / "adapter_config.json").write_text(json.dumps(config))


def _row(settings: Settings, method: str) -> list[str]:
    fixtures, binary = settings.fixtures, settings.binary
    model, work = fixtures.model(), fixtures.work
    folder = f"method-{method.partition(',')[0].lower()}"
    adapter = fixtures.cached(folder, partial(_write, fixtures.shape, method))

    def verify(exporter: Exporter, output: Path) -> None:
        if exporter.name == "lorafuse":
            inputs: timing.Command = ["--model", model, "--adapter", adapter]
            timing.execute([binary, "verify", *inputs, "--fused", output])

    ours = [contenders.lorafuse(binary, model, adapter), contenders.copy(model, work)]
    runs = timing.race(ours, work, settings.repeat, verify)
    own, copy = runs["lorafuse"], runs[contenders.COPY]
    over_copy = report.ratio(timing.best_seconds(own), timing.best_seconds(copy))
    name = method + (", on `k_proj`" if method in NARROW else "")
    row = [name, report.seconds(own), over_copy, report.peak(own)]
    if not settings.peers:
        return [*row, "", ""]
    [theirs] = timing.race([contenders.peft(model, adapter)], work, 1, verify).values()
    return [*row, report.time_ratio(theirs, own), report.peak(theirs)]


def methods(settings: Settings) -> None:
    rows = [_row(settings, method) for method in METHODS]
    report.paragraph("## Other methods")
    columns = [
        "Method",
        "Time",
        "Over the copy",
        "Peak memory",
        "PEFT's time over it",
        "PEFT's peak",
    ]
    report.table(columns, rows)
