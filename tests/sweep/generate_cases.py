"""Step one of the sweep: writes a tiny checkpoint and adapters for each architecture.

    generate_cases.py FOLDER [MODEL_TYPE]...

Each architecture gets a folder, and is not generated again while that folder exists:

    base/                       the checkpoint, as save_pretrained writes it
    linear/, ends/              an adapter, as PEFT writes it
    linear.safetensors, ...     the right result under on-disk names, with tied tensors all stored
    case.json                   the class, the adapters, the ties, and why anything was left out
"""

import argparse
import copy
import gc
import inspect
import json
import os
import resource
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

import adapt
import tiny_models

FLAG = "tie_word_embeddings"
CPU_SECONDS = 15
MEMORY_BYTES = 4 << 30


def levels(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A config and those nested in it, each with the fields that lead to it."""
    yield path, config
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from levels(value, (*path, name))


def switches(config: Any, level: tuple[str, ...]) -> list[tuple[str, ...]] | None:
    """The levels of config.json whose flag ties the model at `level`; None if it is always tied."""
    flagged = [path for path, nested in levels(config) if hasattr(nested, FLAG)]

    def is_tied_by(only: tuple[str, ...] | None) -> bool:
        fields = config.to_dict()
        for path in flagged:
            nested = fields
            for name in path:
                nested = nested[name]
            nested[FLAG] = path == only
        return bool(getattr(dict(levels(type(config).from_dict(fields)))[level], FLAG, False))

    return None if is_tied_by(None) else [path for path in flagged if is_tied_by(path)]


def ties(model: Any) -> list[dict[str, Any]]:
    """Each pair of on-disk names that loading ties, and the flags that decide it."""

    def on_disk(name: str) -> list[str]:
        return list(revert_weight_conversion(model, {name: model.get_parameter_or_buffer(name)}))

    found = []
    for path, part in model.named_modules():
        is_model = isinstance(part, transformers.PreTrainedModel)
        pairs = part.get_expanded_tied_weights_keys() if is_model else {}
        if not pairs:
            continue
        own = [level for level, config in levels(model.config) if type(config) is type(part.config)]
        # An encoder and a decoder can have configs of one type, each in a field of its own name.
        own.sort(key=lambda level: ".".join(level) != path)
        flags = switches(model.config, own[0] if own else ())
        for pair in pairs.items():
            names = [on_disk(f"{path}.{name}".lstrip(".")) for name in pair]
            found += [{"keys": keys, "flags": flags} for keys in zip(*names, strict=True)]
    return found


def flag_changes_output(model: Any) -> bool:
    """Whether the flag does more than tie, as in T5, where it also scales the output."""
    source = inspect.getsource(type(model).forward)
    return FLAG in source or "scale_decoder_outputs" in source


def write_cases(model_type: str, class_name: str, folder: Path) -> dict[str, Any]:
    torch.manual_seed(0)
    model = tiny_models.build(model_type, class_name)
    copy.deepcopy(model).save_pretrained(folder / "base")
    loaded = type(model).from_pretrained(folder / "base", dtype=torch.float32).state_dict()
    if not all(torch.equal(loaded[name], value) for name, value in model.state_dict().items()):
        raise ValueError("transformers does not load what it saved")

    case: dict[str, Any] = {
        "class": class_name,
        "ties": ties(model),
        "flag_changes_output": flag_changes_output(model),
        "adapters": {},
        "left_out": {},
    }
    for kind, choose in [("linear", adapt.linear_targets), ("ends", adapt.end_targets)]:
        try:
            if targets := choose(model):
                adapted, weights, confirmed = adapt.adapt(model, targets)
                adapted.save_pretrained(folder / kind)
                for name in model._keys_to_ignore_on_save or []:
                    weights.pop(name, None)
                stored = revert_weight_conversion(model, weights)
                save_file(
                    {name: tensor.contiguous().clone() for name, tensor in stored.items()},
                    folder / f"{kind}.safetensors",
                )
                case["adapters"][kind] = {"confirmed_by_forward_pass": confirmed}
        except Exception as error:
            case["left_out"][kind] = repr(error)[:300]
    return case


def failure(reason: str) -> dict[str, Any]:
    return {"adapters": {}, "left_out": {"base": reason[:300]}}


def generate(model_type: str, class_name: str, folder: Path) -> None:
    """Works in a child process, so that an architecture that passes a limit ends only that."""
    partial = folder.with_name(f".{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    record = partial / "case.json"
    record.write_text(json.dumps(failure("it ran out of time or memory")))
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
            record.write_text(json.dumps(write_cases(model_type, class_name, partial)))
        except Exception as error:
            record.write_text(json.dumps(failure(repr(error))))
        finally:
            os._exit(0)
    _, _, usage = os.wait4(child, 0)
    case = json.loads(record.read_text())
    partial.rename(folder)
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{model_type} ({seconds:.1f} s):", *case["adapters"], case["left_out"] or "", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the sweep's cases.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("model_types", nargs="*", help="all of them by default")
    arguments = parser.parse_args()

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    classes = tiny_models.architectures()
    # What is imported on first use is imported once, here, and not again in every child.
    warm = tiny_models.build("llama", classes["llama"])
    adapt.adapt(warm, adapt.linear_targets(warm))
    gc.disable()
    for model_type in arguments.model_types or classes:
        if not (arguments.folder / model_type).exists():
            generate(model_type, classes[model_type], arguments.folder / model_type)


if __name__ == "__main__":
    main()
