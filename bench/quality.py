#!/usr/bin/env python3
"""Measures how much of a fine-tune survives fusion into a 4-bit model, beside mlx_lm.fuse.

Every result is compared with the unmerged model: the 4-bit base plus the adapter, in f32.
"""

from __future__ import annotations

import argparse
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor

from quality_baselines import BASELINES
from quality_model import Model, Recipe, train
from quality_texts import TRAINING, UNRELATED
from quality_weights import Quantized, Weights, read_checkpoint, read_updates, read_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
MLX_LM = [sys.executable, "-m", "mlx_lm"]
RECIPES = (
    # Far from converged: its effect is small, so the noise of rounding weighs most here.
    Recipe("faint", rank=4, scale=20, learning_rate=7e-5, layers=30, on_quantized=False),
    Recipe("weak", rank=4, scale=2, learning_rate=8e-4, layers=30, on_quantized=True),
    Recipe("medium", rank=8, scale=20, learning_rate=3e-4, layers=16, on_quantized=True),
    Recipe("strong", rank=32, scale=8, learning_rate=1.5e-3, layers=30, on_quantized=True),
)
GROWTH = 0.1
GROWING = ["--max-growth", str(GROWTH)]
LORAFUSE_OPTIONS: tuple[list[str], ...] = ([], ["--bits", "8"], ["--dequantize"])


def run(*command: str | Path) -> None:
    """Standard output is kept for the table."""
    subprocess.run(command, check=True, stdout=sys.stderr)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yields a place to build `path`, so that an interrupted run caches nothing."""
    print(f"making {path}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        yield Path(staging) / path.name
        (Path(staging) / path.name).rename(path)


def download(name: str, folder: Path) -> None:
    """Fetches a model from the hub, unless the folder exists."""
    if not folder.exists():
        with publishing(folder) as path:
            for file in MODEL_FILES:
                hf_hub_download(name, file, local_dir=path)


def prepare(work: Path, name: str, recipes: list[Recipe]) -> Model:
    """Makes whatever `work` lacks: the bases, the adapters and mlx-lm's fusions."""
    dense, base = work / "dense", work / "q4"
    work.mkdir(parents=True, exist_ok=True)
    download(name, dense)
    if not base.exists():
        with publishing(base) as path:
            options = ["--quantize", "--q-bits", "4", "--q-group-size", "64"]
            run(*MLX_LM, "convert", "--hf-path", dense, "--mlx-path", path, *options)
    model = Model(dense)
    for recipe in recipes:
        adapter, peer = work / recipe.name, work / f"{recipe.name}-mlx-lm"
        if not adapter.exists():
            with publishing(adapter) as path:
                model.load(read_weights(base if recipe.on_quantized else dense))
                train(model, recipe, path)
        if not peer.exists():
            with publishing(peer) as path:
                inputs: list[str | Path] = ["--model", base, "--adapter-path", adapter]
                run(*MLX_LM, "fuse", *inputs, "--save-path", path)
    return model


def results(work: Path, name: str, binary: str, updates: Weights) -> Iterator[tuple[str, Weights]]:
    """Each way of storing the fused model, as weights to lay over the base's."""
    yield "`mlx_lm.fuse`", read_weights(work / f"{name}-mlx-lm")
    stored = {k: v for k, v in read_checkpoint(work / "q4").items() if isinstance(v, Quantized)}
    for label, store in BASELINES.items():
        torch.manual_seed(0)
        yield label, {key: store(stored[key], update).values() for key, update in updates.items()}
    for options in LORAFUSE_OPTIONS:
        yield f"`{' '.join(['lorafuse fuse', *options])}`", fuse(work, work / name, binary, options)


def fuse(work: Path, adapter: Path, binary: str, options: list[str]) -> Weights:
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        output = Path(scratch) / "fused"
        inputs: list[str | Path] = ["--model", work / "q4", "--adapter", adapter]
        run(binary, "fuse", *inputs, "--output", output, *options)
        return read_weights(output)


def redraws(work: Path, name: str, draws: int) -> Iterator[Path]:
    """The same update with other random draws. They depend on the factors, whose signs can flip."""
    factors = load_file(work / name / "adapters.safetensors")
    for draw in range(draws):
        rank = min(min(factor.shape) for factor in factors.values())
        signs = torch.tensor([-1.0 if draw >> bit & 1 else 1.0 for bit in range(rank)])
        flipped = {
            k: v * (signs if k.endswith("a") else signs[:, None]) for k, v in factors.items()
        }
        with tempfile.TemporaryDirectory(dir=work) as adapter:
            shutil.copy(work / name / "adapter_config.json", adapter)
            save_file(flipped, Path(adapter) / "adapters.safetensors")
            yield Path(adapter)


def widenings(work: Path, adapter: Path, binary: str) -> Iterator[tuple[str, Weights]]:
    """The default fusion, and two ways to spend the same extra bytes on it."""
    narrow = fuse(work, adapter, binary, [])
    yield "`lorafuse fuse`", narrow
    yield f"`{' '.join(GROWING)}`", fuse(work, adapter, binary, GROWING)
    wide, keys = fuse(work, adapter, binary, ["--bits", "5"]), list(read_updates(adapter))
    spare_bits = 8 * GROWTH * sum(file.stat().st_size for file in work.glob("q4/*.safetensors"))
    for key in random.sample(keys, len(keys)):
        if wide[key].numel() <= spare_bits:
            spare_bits -= wide[key].numel()
            narrow[key] = wide[key]
    yield "as many bytes, one more bit in weights chosen at random", narrow


def predictions(model: Model, weights: Weights) -> list[Tensor]:
    model.load(weights)
    return [model.predict(texts)[0] for texts in (TRAINING, UNRELATED)]


def divergences(wanted: list[Tensor], found: list[Tensor]) -> list[float]:
    """KL(wanted || found) in nats per token, for each set of texts."""
    pairs = zip(wanted, found, strict=True)
    return [float((want.exp() * (want - got)).sum(1).mean()) for want, got in pairs]


def retained(change: Tensor, update: Tensor) -> float:
    return float((change * update).sum() / update.square().sum())


def report(model: Model, work: Path, recipe: Recipe, binary: str, draws: int) -> None:
    base, updates = read_weights(work / "q4"), read_updates(work / recipe.name)
    unmerged = predictions(model, base | {k: base[k] + update for k, update in updates.items()})
    effect = divergences(unmerged, predictions(model, base))
    size = statistics.median(float(v.norm() / base[k].norm()) for k, v in updates.items())
    print(
        f"**{recipe.name}**: rank {recipe.rank} on {recipe.layers} layers, {size:.1%} the size of "
        f"the weights, trained on the {'4-bit' if recipe.on_quantized else 'dense'} base\n\n"
        "| Result | Median retained | Lowest | KL, training | Share of effect | KL, unrelated |\n"
        "|---|---:|---:|---:|---:|---:|\n"
        f"| the base, no adapter | 0 | 0 | {effect[0]:.4f} | 100% | {effect[1]:.4f} |"
    )
    for label, weights in results(work, recipe.name, binary, updates):
        shares = [retained(weights[key] - base[key], update) for key, update in updates.items()]
        training, unrelated = divergences(unmerged, predictions(model, base | weights))
        print(
            f"| {label} | {statistics.median(shares):.3f} | {min(shares):.3f} "
            f"| {training:.4f} | {training / effect[0]:.2%} | {unrelated:.4f} |",
            flush=True,
        )
    random.seed(0)
    found: dict[str, list[list[float]]] = {}
    for adapter in redraws(work, recipe.name, draws):
        for label, weights in widenings(work, adapter, binary):
            pair = divergences(unmerged, predictions(model, base | weights))
            found.setdefault(label, []).append(pair)
    print(
        f"\n| Mean and range of {draws} draws | Share of effect | KL, unrelated |\n|---|---:|---:|"
    )
    for label, pairs in found.items():
        lost = spread([pair[0] / effect[0] for pair in pairs], ".2%")
        print(f"| {label} | {lost} | {spread([pair[1] for pair in pairs], '.4f')} |")
    print(flush=True)


def spread(values: list[float], form: str) -> str:
    return f"{statistics.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    names = [recipe.name for recipe in RECIPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="cache for models and adapters")
    parser.add_argument("--binary", default="lorafuse", help="the lorafuse executable")
    parser.add_argument("--adapter", action="append", choices=names, help="only this (repeatable)")
    parser.add_argument("--model", default=MODEL, help="a tied Llama on the hub, in its own --work")
    parser.add_argument("--draws", type=int, default=8, choices=range(1, 17), metavar="N")
    args = parser.parse_args()
    binary = shutil.which(args.binary)
    if binary is None:
        parser.error(f"{args.binary} is not an executable: build lorafuse and pass --binary PATH")

    recipes = [recipe for recipe in RECIPES if recipe.name in (args.adapter or names)]
    try:
        model = prepare(args.work, args.model, recipes)
        for recipe in recipes:
            report(model, args.work, recipe, binary, args.draws)
    except subprocess.CalledProcessError as error:
        sys.exit(f"exit {error.returncode} from: {' '.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main()
