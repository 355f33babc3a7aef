#!/usr/bin/env python3
"""Measures how much of a fine-tune survives fusion into an FP8 or NF4 model, beside PEFT's merge.

The recipes and the method are those of quality.py: every result is compared with the unmerged
model, which is the quantized base plus the adapter, in f32.
"""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import peft
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import stored_formats
from fixtures import peft_key
from quality import (
    MODEL,
    RECIPES,
    divergences,
    download,
    predictions,
    publishing,
    redraws,
    retained,
    spread,
)
from quality_model import Model, Recipe, train
from quality_weights import Weights, read_updates, read_weights
from stored_formats import FP8, NF4, Format
from timing import execute

FORMATS = (FP8, NF4)


def make_base(work: Path, form: Format) -> Path:
    base = work / form.name
    if not base.exists():
        tensors = load_file(work / "dense/model.safetensors")
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            parts = form.encode(tensors.pop(key).float())
            tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
        config = json.loads((work / "dense/config.json").read_text())
        with publishing(base) as path:
            stored_formats.save(tensors, config, form, path)
    return base


def decoded(directory: Path, form: Format, keys: list[str]) -> Weights:
    return {key: stored_formats.read(directory, form, key.removesuffix("weight")) for key in keys}


def make_adapter(work: Path, model: Model, recipe: Recipe, form: Format, base: Weights) -> Path:
    adapter = work / f"{recipe.name}-on-{form.name if recipe.on_quantized else 'dense'}"
    if not adapter.exists():
        with publishing(adapter) as path:
            model.load(base if recipe.on_quantized else read_weights(work / "dense"))
            train(model, recipe, path)
    return adapter


def write_for_peft(adapter: Path, recipe: Recipe, folder: Path) -> None:
    saved = load_file(adapter / "adapters.safetensors")
    factors = {
        peft_key(name.rpartition(".")[0], f"lora_{name[-1].upper()}.weight"): factor.T.contiguous()
        for name, factor in saved.items()
    }
    save_file(factors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": recipe.rank,
        "lora_alpha": recipe.scale * recipe.rank,
        "target_modules": sorted({name.rpartition(".")[0] for name in saved}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))


def peft_merge(base: Path, adapter: Path, recipe: Recipe, keys: list[str]) -> Weights:
    """What `merge_and_unload` saves from an NF4 model."""
    with tempfile.TemporaryDirectory(dir=base.parent) as scratch:
        write_for_peft(adapter, recipe, Path(scratch))
        network = AutoModelForCausalLM.from_pretrained(base, device_map="cpu")
        merged = peft.PeftModel.from_pretrained(network, scratch).merge_and_unload()
        merged.save_pretrained(Path(scratch) / "merged", save_original_format=False)
        return decoded(Path(scratch) / "merged", NF4, keys)


def fusions(
    base: Path, form: Format, adapter: Path, keys: list[str], binary: str, draws: int
) -> Iterator[Weights]:
    for redrawn in redraws(adapter.parent, adapter.name, draws):
        with tempfile.TemporaryDirectory(dir=base.parent) as scratch:
            output = Path(scratch) / "fused"
            execute([binary, "fuse", "--model", base, "--adapter", redrawn, "--output", output])
            yield decoded(output, form, keys)


def report(work: Path, model: Model, recipe: Recipe, form: Format, binary: str, draws: int) -> None:
    folder, dense = make_base(work, form), read_weights(work / "dense")
    base = dense | decoded(folder, form, [key for key in dense if key.endswith("_proj.weight")])
    adapter = make_adapter(work, model, recipe, form, base)
    updates = read_updates(adapter)
    keys, targets = list(updates), {key: base[key] + update for key, update in updates.items()}
    unmerged = predictions(model, base | targets)
    effect = divergences(unmerged, predictions(model, base))[0]

    def show(label: str, results: Iterator[Weights] | list[Weights]) -> None:
        shares, lost, unrelated = [], [], []
        for weights in results:
            each = (retained(weights[key] - base[key], updates[key]) for key in keys)
            shares.append(statistics.median(each))
            pair = divergences(unmerged, predictions(model, base | weights))
            lost.append(pair[0] / effect)
            unrelated.append(pair[1])
        figures = [
            spread(values, form) if len(values) > 1 else f"{values[0]:{form}}"
            for values, form in ((shares, ".3f"), (lost, ".3%"), (unrelated, ".4f"))
        ]
        cells = [recipe.name, form.title, f"{effect:.2f}", label, *figures]
        print(f"| {' | '.join(cells)} |", flush=True)

    if form is NF4:
        show("PEFT's `merge_and_unload`", [peft_merge(folder, adapter, recipe, keys)])
    else:
        again = {key: form.decode(form.encode(target)) for key, target in targets.items()}
        show("quantized again, to nearest", [again])
    show("`lorafuse fuse`", fusions(folder, form, adapter, keys, binary, draws))


def main() -> None:
    names = [recipe.name for recipe in RECIPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="cache for models and adapters")
    parser.add_argument("--binary", default="lorafuse", help="the lorafuse executable")
    parser.add_argument("--adapter", action="append", choices=names, help="only this (repeatable)")
    parser.add_argument("--draws", type=int, default=8, choices=range(1, 17), metavar="N")
    args = parser.parse_args()
    binary = shutil.which(args.binary)
    if binary is None:
        parser.error(f"{args.binary} is not an executable: build lorafuse and pass --binary PATH")

    args.work.mkdir(parents=True, exist_ok=True)
    download(MODEL, args.work / "dense")
    model = Model(args.work / "dense")
    print(
        "| Adapter | Base | Effect | Result | Median retained | KL over the effect "
        "| KL, unrelated |\n|---|---|---:|---|---:|---:|---:|"
    )
    for form in FORMATS:
        for recipe in RECIPES:
            if recipe.name in (args.adapter or names):
                report(args.work, model, recipe, form, binary, args.draws)


if __name__ == "__main__":
    main()
