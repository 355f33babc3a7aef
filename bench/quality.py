#!/usr/bin/env python3
"""Measures how much of a fine-tune survives fusion into a 4-bit model, beside mlx_lm.fuse.

Every result is compared with the unmerged model: the 4-bit base plus the adapter, in f32.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor

from quality_baselines import BASELINES
from quality_model import Model, Recipe, train
from quality_texts import TRAINING, UNRELATED
from quality_weights import Quantized, Weights, read_checkpoint, read_updates, read_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = ["*config.json", "model.safetensors", "tokenizer.json", "special_tokens_map.json"]
MLX_LM = [sys.executable, "-m", "mlx_lm"]
RECIPES = (
    # Far from converged: its effect is small, so the noise of rounding weighs most here.
    Recipe("faint", rank=4, scale=20, learning_rate=7e-5, layers=30, on_quantized=False),
    Recipe("weak", rank=4, scale=2, learning_rate=8e-4, layers=30, on_quantized=True),
    Recipe("medium", rank=8, scale=20, learning_rate=3e-4, layers=16, on_quantized=True),
    Recipe("strong", rank=32, scale=8, learning_rate=1.5e-3, layers=30, on_quantized=True),
)
DRAWS = 8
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


def prepare(work: Path, recipes: list[Recipe]) -> Model:
    """Makes whatever `work` lacks: the bases, the adapters and mlx-lm's fusions."""
    dense, base = work / "dense", work / "q4"
    work.mkdir(parents=True, exist_ok=True)
    if not dense.exists():
        with publishing(dense) as path:
            snapshot_download(MODEL, allow_patterns=MODEL_FILES, local_dir=path)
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


def redraws(work: Path, name: str, binary: str) -> Iterator[Weights]:
    """The same update with other random draws. They depend on the factors, whose signs can flip."""
    factors = load_file(work / name / "adapters.safetensors")
    for draw in range(1, DRAWS + 1):
        rank = min(min(factor.shape) for factor in factors.values())
        signs = torch.tensor([-1.0 if draw >> bit & 1 else 1.0 for bit in range(rank)])
        flipped = {
            k: v * (signs if k.endswith("a") else signs[:, None]) for k, v in factors.items()
        }
        with tempfile.TemporaryDirectory(dir=work) as adapter:
            shutil.copy(work / name / "adapter_config.json", adapter)
            save_file(flipped, Path(adapter) / "adapters.safetensors")
            yield fuse(work, Path(adapter), binary, [])


def predictions(model: Model, weights: Weights) -> list[Tensor]:
    model.load(weights)
    return [model.predict(texts)[0] for texts in (TRAINING, UNRELATED)]


def divergences(wanted: list[Tensor], found: list[Tensor]) -> list[float]:
    """KL(wanted || found) in nats per token, for each set of texts."""
    pairs = zip(wanted, found, strict=True)
    return [float((want.exp() * (want - got)).sum(1).mean()) for want, got in pairs]


def retained(change: Tensor, update: Tensor) -> float:
    return float((change * update).sum() / update.square().sum())


def report(model: Model, work: Path, recipe: Recipe, binary: str) -> None:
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
    others = [
        divergences(unmerged, predictions(model, base | weights))
        for weights in redraws(work, recipe.name, binary)
    ]
    shares, unrelated_all = [kl / effect[0] for kl, _ in others], [kl for _, kl in others]
    print(
        f"\nOver {DRAWS} other draws of `lorafuse fuse`, the share of the effect is "
        f"{statistics.mean(shares):.2%} ({min(shares):.2%} to {max(shares):.2%}), and KL on "
        f"unrelated text {statistics.mean(unrelated_all):.4f} (at most {max(unrelated_all):.4f}).\n"
    )


def main() -> None:
    names = [recipe.name for recipe in RECIPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="cache for models and adapters")
    parser.add_argument("--binary", default="lorafuse", help="the lorafuse executable")
    parser.add_argument("--adapter", action="append", choices=names, help="only this (repeatable)")
    args = parser.parse_args()
    binary = shutil.which(args.binary)
    if binary is None:
        parser.error(f"{args.binary} is not an executable: build lorafuse and pass --binary PATH")

    recipes = [recipe for recipe in RECIPES if recipe.name in (args.adapter or names)]
    try:
        model = prepare(args.work, recipes)
        for recipe in recipes:
            report(model, args.work, recipe, binary)
    except subprocess.CalledProcessError as error:
        sys.exit(f"exit {error.returncode} from: {' '.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main()
