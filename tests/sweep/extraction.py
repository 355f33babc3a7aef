"""Extracts an adapter from a fine-tune of each tiny architecture, and has PEFT load it.

Usage: extraction.py LORAFUSE [MODEL_TYPE...]

Every parameter is changed, each matrix by a rank of 2. The result is right if PEFT's merge gives
the tuned model's tensors back. The exit code is 1 if any is wrong.
"""

import collections
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import tiny_models

OUTCOMES = [
    "right",
    "right once saved again",
    "warned of",
    "wrong",
    "refused",
    "not loaded by PEFT",
    "not built",
]
CPU_SECONDS = 15
MEMORY_BYTES = 6 << 30


def fine_tune(model: Any) -> None:
    # Training leaves a table's row for padding alone, and some classes reset it as they load.
    tables = [it for it in model.modules() if isinstance(it, torch.nn.Embedding)]
    padding = [it.weight.data[it.padding_idx] for it in tables if it.padding_idx is not None]
    before = [row.clone() for row in padding]
    for name, parameter in model.named_parameters():
        # No adapter can hold a parameter of the model's own class.
        if "." not in name or not parameter.is_floating_point():
            continue
        if parameter.ndim > 1:
            *stack, rows, cols = parameter.shape
            parameter.data += 0.05 * torch.randn(*stack, rows, 2) @ torch.randn(*stack, 2, cols)
        else:
            parameter.data += 0.05 * torch.randn_like(parameter)
    for row, values in zip(padding, before, strict=True):
        row.copy_(values)


def merged(model: Any, adapter: Path) -> dict[str, torch.Tensor]:
    adapted = peft.PeftModel.from_pretrained(model, adapter)
    # Unmerged, each name of a tied tensor gets its own update alone.
    for layer in adapted.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    return dict(adapted.merge_and_unload().state_dict())


def judge(binary: str, model_type: str, folder: Path, as_published: bool = True) -> tuple[str, str]:
    base, tuned, adapter = (folder / name for name in ("base", "tuned", "adapter"))
    try:
        model = tiny_models.build(model_type, tiny_models.architectures()[model_type])
        model.save_pretrained(base, save_original_format=as_published)
        fine_tune(model)
        model.save_pretrained(tuned, save_original_format=as_published)
        old, new = (type(model).from_pretrained(it, dtype=torch.float32) for it in (base, tuned))
    except Exception as error:
        return "not built", repr(error)
    flags = [f"--model={base}", f"--tuned={tuned}", "--rank=4", f"--output={adapter}"]
    done = subprocess.run([binary, "extract", *flags], capture_output=True, text=True)
    if "save_original_format" in done.stderr and as_published:
        outcome, detail = judge(binary, model_type, folder, as_published=False)
        return "right once saved again" if outcome == "right" else outcome, detail
    if done.returncode != 0:
        return "refused" if done.returncode == 1 else "wrong", done.stderr
    try:
        found = merged(old, adapter)
    except Exception as error:
        return "not loaded by PEFT", repr(error)
    unsaved = set(new._keys_to_ignore_on_save or [])
    wrong = [
        name
        for name, value in new.state_dict().items()
        if name not in unsaved and not (name in found and found[name].allclose(value, atol=1e-4))
    ]
    if not wrong:
        return "right", ""
    return "warned of" if "PEFT passes over" in done.stderr else "wrong", ", ".join(wrong)


def work(binary: str, model_type: str, folder: Path) -> None:
    """Runs in a child process, so that an architecture that passes a limit ends only that."""
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    torch.manual_seed(0)
    outcome, detail = judge(binary, model_type, folder)
    if outcome != "right":
        print(f"{model_type}: {outcome}: {' '.join(detail.split())[:300]}", flush=True)
    (folder / outcome).touch()


def main() -> None:
    binary, *chosen = sys.argv[1:]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    # The children then inherit all that is imported on first use.
    with tempfile.TemporaryDirectory() as name:
        judge(binary, "llama", Path(name))
    counts: collections.Counter[str] = collections.Counter()
    for model_type in chosen or tiny_models.architectures():
        with tempfile.TemporaryDirectory() as name:
            arguments = (binary, model_type, Path(name))
            child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
            child.start()
            child.join()
            counts[next((it for it in OUTCOMES if Path(name, it).exists()), "not built")] += 1
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
