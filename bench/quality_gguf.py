#!/usr/bin/env python3
"""Measures how much of a fine-tune survives fusion into a GGUF file, by llama.cpp's own logits.

Every result is compared with the unmerged model: the same base, run with `--lora`. The recipes are
those of quality.py, but all trained on the dense model, as adapters for a GGUF file are.
llama.cpp's programs must be on PATH, with its `include` and `lib` folders beside theirs.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import gguf_files
from contenders import compiled
from gguf_files import program
from quality import MODEL, RECIPES, download, publishing
from quality_model import Model, Recipe, train
from quality_texts import TRAINING
from quality_weights import read_weights
from tensor_files import Array
from timing import Command, execute

KINDS = ("Q8_0", "Q4_K_M", "Q4_0")
LAYERS, HEAD_SIZE, VOCABULARY = 30, 64, 49152
# So slight a change of the adapter's scale shows llama.cpp's own noise, which no fusion can avoid.
NUDGED_SCALE = 1.001


def make_base(work: Path, kind: str) -> Path:
    dense, converted, base = work / "dense", work / "F16.gguf", work / f"{kind}.gguf"
    download(MODEL, dense)
    if not converted.exists():
        with publishing(converted) as path:
            converter = [sys.executable, program("convert_hf_to_gguf.py")]
            execute([*converter, dense, "--outtype", "f16", "--outfile", path])
    if not base.exists():
        with publishing(base) as path:
            execute([program("llama-quantize"), converted, path, kind])
    return base


def make_adapter(work: Path, recipe: Recipe) -> tuple[Path, Path]:
    """The adapter as mlx-lm saves it, and the same for llama.cpp."""
    adapter = work / f"{recipe.name}-on-dense"
    converted = adapter.with_suffix(".gguf")
    if not adapter.exists():
        with publishing(adapter) as path:
            model = Model(work / "dense")
            model.load(read_weights(work / "dense"))
            train(model, recipe, path)
    if not converted.exists():
        saved = load_file(adapter / "adapters.safetensors")
        modules = [name.removesuffix(".lora_a") for name in saved if name.endswith(".lora_a")]
        factors = {
            m: (saved[f"{m}.lora_a"].T, recipe.scale * saved[f"{m}.lora_b"].T) for m in modules
        }
        with publishing(converted) as path:
            gguf_files.write_adapter(path, factors, LAYERS, HEAD_SIZE)
    return adapter, converted


class Runner:
    """Runs the training texts in llama.cpp.

    conda-forge's build gives a batch of 32 tokens or more to its BLAS, in f32. For fewer, as when
    it generates text, it rounds the activations to 8 bits, which adds noise of its own.
    """

    def __init__(self, work: Path, one_by_one: bool) -> None:
        prefix = Path(program("llama-quantize")).resolve().parents[1]
        flags = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama"
        self.program = compiled("llama_logits", work, *flags)
        self.batches = [[text] for text in TRAINING] if one_by_one else [list(TRAINING)]

    def predict(self, model: Path, adapter: Path | None = None, scale: float = 1) -> Array:
        """Log-probabilities `[tokens, vocabulary]` of each next token."""
        parts = []
        with tempfile.NamedTemporaryFile() as output:
            for texts in self.batches:
                execute([self.program, model, adapter or "", str(scale), output.name, *texts])
                parts.append(np.fromfile(output.name, np.float32))
        logits = np.concatenate(parts, dtype=np.float64).reshape(-1, VOCABULARY)
        logits -= logits.max(1, keepdims=True)
        normalized: Array = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        return normalized


def divergence(wanted: Array, found: Array) -> float:
    """KL(wanted || found) in nats per token."""
    return float((np.exp(wanted) * (wanted - found)).sum(1).mean())


def report(work: Path, recipe: Recipe, kind: str, binary: str, runner: Runner) -> None:
    base = make_base(work, kind)
    adapter, converted = make_adapter(work, recipe)
    unmerged = runner.predict(base, converted)
    effect = divergence(unmerged, runner.predict(base))

    def show(label: str, share: float, found: Array) -> None:
        lost = divergence(unmerged, found) / effect
        figures = f"{effect:.2f} | {label} | {share:.3f} | {lost:.3%}"
        print(f"| {recipe.name} | {kind} | {figures} |", flush=True)

    nudged = runner.predict(base, converted, NUDGED_SCALE)
    show(f"unmerged, at a scale of {NUDGED_SCALE}", NUDGED_SCALE, nudged)
    commands: dict[str, Command] = {
        "`llama-export-lora` + `llama-quantize`": gguf_files.export_and_quantize(
            base, converted, kind
        ),
        "`lorafuse fuse`": [binary, "fuse", "--model", base, "--adapter", adapter, "--output"],
    }
    for label, command in commands.items():
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            fused = Path(scratch) / "fused.gguf"
            execute([*command, fused])
            share = statistics.median(gguf_files.retained(base, converted, fused))
            show(label, share, runner.predict(fused))


def main() -> None:
    names = [recipe.name for recipe in RECIPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="cache for models and adapters")
    parser.add_argument("--binary", default="lorafuse", help="the lorafuse executable")
    parser.add_argument("--adapter", action="append", choices=names, help="only this (repeatable)")
    parser.add_argument("--type", action="append", help=f"a type of base (default: {KINDS})")
    parser.add_argument("--one-by-one", action="store_true", help="with 8-bit activations (slow)")
    args = parser.parse_args()
    binary = shutil.which(args.binary)
    if binary is None:
        parser.error(f"{args.binary} is not an executable: build lorafuse and pass --binary PATH")

    args.work.mkdir(parents=True, exist_ok=True)
    runner = Runner(args.work, args.one_by_one)
    print(
        "| Adapter | Base | Effect | Result | Median retained | KL over the effect |\n"
        "|---|---|---:|---|---:|---:|"
    )
    for recipe in RECIPES:
        if recipe.name in (args.adapter or names):
            for kind in args.type or KINDS:
                report(args.work, recipe, kind, binary, runner)


if __name__ == "__main__":
    main()
