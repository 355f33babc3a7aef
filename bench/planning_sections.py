"""The sections that time `lorafuse check`: on very many tensors, and on input past a limit."""

import json
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import report
import tensor_files
import timing
from fixtures import peft_key
from settings import Settings
from tensor_files import Entry
from timing import Command

EXPERTS = 100
PROJECTIONS = ("gate_proj", "up_proj")
ADDRESS_SPACE_KIB = 2_000_000

# An adapter's tensors and its config.
Contents = tuple[list[Entry], dict[str, object]]


def _ones(name: str, *shape: int) -> Entry:
    return Entry(name, "F32", shape, lambda: [np.ones(shape, np.float32)])


def _experts(tensors: int) -> list[str]:
    return [
        f"model.layers.{layer}.mlp.experts.{expert}.{projection}"
        for layer in range(tensors // (EXPERTS * len(PROJECTIONS)))
        for expert in range(EXPERTS)
        for projection in PROJECTIONS
    ]


def _factors(modules: list[str]) -> list[Entry]:
    shapes = {"lora_A.weight": (1, 2), "lora_B.weight": (3, 1)}
    return [_ones(peft_key(m, leaf), *shape) for m in modules for leaf, shape in shapes.items()]


def _by_patterns(modules: list[str]) -> Contents:
    patterns = dict.fromkeys(modules, 1)
    return _factors(modules), {"r": 2, "target_modules": modules, "rank_pattern": patterns}


def _by_parameters(modules: list[str]) -> Contents:
    return _factors(modules), {"r": 1, "target_parameters": [f"{m}.weight" for m in modules]}


def _saved_whole(modules: list[str]) -> Contents:
    return [_ones(peft_key(m, "weight"), 3, 2) for m in modules], {"modules_to_save": modules}


def _on_one_module(modules: list[str]) -> Contents:
    return _factors(modules[:1]), {"r": 1}


# The ways in which a plan can grow.
AXES = {
    "Each adapted, and in `target_modules` and `rank_pattern`": _by_patterns,
    "Each in `target_parameters`": _by_parameters,
    "Each in `modules_to_save`": _saved_whole,
    "Only one adapted": _on_one_module,
}


def _mixture(
    directory: Path, tensors: int, contents: Callable[[list[str]], Contents] = _by_patterns
) -> Command:
    """Writes a model of tiny experts and an adapter for it, and gives the arguments."""
    modules = _experts(tensors)
    base, adapter = directory / "base", directory / "adapter"
    base.mkdir(parents=True)
    adapter.mkdir()
    tensor_files.write(base / "model.safetensors", [_ones(f"{m}.weight", 3, 2) for m in modules])
    layers = tensors // (EXPERTS * len(PROJECTIONS))
    (base / "config.json").write_text(json.dumps({"num_hidden_layers": layers}))
    entries, config = contents(modules)
    tensor_files.write(adapter / "adapter_model.safetensors", entries)
    (adapter / "adapter_config.json").write_text(json.dumps({"lora_alpha": 2, **config}))
    return ["check", "--model", base, "--adapter", adapter]


def planning(settings: Settings) -> None:
    few, many = counts = (10_000, 100_000)
    rows = []
    for name, contents in AXES.items():
        with tempfile.TemporaryDirectory(dir=settings.fixtures.work) as work:
            lines = {n: _mixture(Path(work) / str(n), n, contents) for n in counts}
            runs: dict[int, list[timing.Run]] = {count: [] for count in counts}
            for count in timing.interleaved(counts, settings.repeat):
                runs[count].append(timing.measure([settings.binary, *lines[count]]))
        times = [report.seconds(runs[count]) for count in counts]
        growth = report.time_ratio(runs[many], runs[few])
        rows.append([name, *times, growth, report.peak(runs[many])])
    report.paragraph("## Planning, with `lorafuse check`")
    report.table(["Tensors", f"{few:,}", f"{many:,}", "Growth", "Peak memory"], rows)


def _header(adapter: Path, text: str) -> None:
    content = len(text).to_bytes(8, "little") + text.encode()
    (adapter / "adapter_model.safetensors").write_bytes(content)


def _tensors(adapter: Path, count: int, shape: list[int]) -> None:
    entry = json.dumps({"dtype": "F32", "shape": shape, "data_offsets": [0, 0]})
    _header(adapter, "{" + ",".join(f'"{n}":{entry}' for n in range(count)) + "}")


def _config(adapter: Path, fields: str) -> None:
    (adapter / "adapter_config.json").write_text('{"peft_type":"LORA",' + fields + "}")


def _rank(adapter: Path, rank: int) -> None:
    factors = [_ones("w.lora_A.weight", rank, 1), _ones("w.lora_B.weight", 1, rank)]
    tensor_files.write(adapter / "adapter_model.safetensors", factors)
    _config(adapter, '"lora_alpha":1')


def _pickle(adapter: Path, content: bytes) -> None:
    (adapter / "adapter_model.safetensors").unlink()
    with zipfile.ZipFile(adapter / "adapter_model.bin", "w") as archive:
        archive.writestr("adapter_model/data.pkl", content)


PAST_A_LIMIT: dict[str, Callable[[Path], None]] = {
    "header size": lambda adapter: _header(adapter, " " * 100_000_001),
    "tensor count": lambda adapter: _tensors(adapter, 1_000_001, [0]),
    "axes": lambda adapter: _tensors(adapter, 1, [0] * 17),
    "rank": lambda adapter: _rank(adapter, 65_537),
    "JSON entries": lambda adapter: _config(adapter, '"r":[' + "0," * 49_000_000 + "0]"),
    "JSON depth": lambda adapter: _config(adapter, '"r":' + "[" * 100_000),
    "pattern size": lambda adapter: _config(adapter, '"target_modules":"((a{999}){999}){999}"'),
    "pattern steps": lambda adapter: _config(adapter, '"target_modules":"(.|.|(?=.).)*(?=!)!"'),
    "pickle size": lambda adapter: _pickle(adapter, b"N" * 32_000_001),
    "pickle operations": lambda adapter: _pickle(adapter, b"}\x94" * 16_000_000),
}


def limits(settings: Settings) -> None:
    rows = []
    for name, spoil in PAST_A_LIMIT.items():
        with tempfile.TemporaryDirectory(dir=settings.fixtures.work) as work:
            arguments = _mixture(Path(work), EXPERTS * len(PROJECTIONS))
            spoil(Path(work) / "adapter")
            limited: Command = ["sh", "-c", f'ulimit -v {ADDRESS_SPACE_KIB} && exec "$@"', "sh"]
            start = time.perf_counter()
            command = [*limited, settings.binary, *arguments, "--json"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            rows.append([name, f"{time.perf_counter() - start:.2f} s"])
        if done.returncode != 1 or json.loads(done.stdout)["problems"][0]["kind"] != "limit":
            raise SystemExit(f"input past the limit on {name} was not refused so:\n{done.stderr}")
    report.paragraph("## Refusing input past a limit, in an address space of 2 GB")
    report.table(["Limit", "Time"], rows)
