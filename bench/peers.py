"""What PEFT, diffusers and mlx-lm do for the benchmark. Each job is run as a process of its own.

Imports are inside the jobs, so that no tool pays for another's.
"""

import argparse
import json
import time
from pathlib import Path


def peft_export(model: Path, adapter: Path, output: Path) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(output)


def diffusers_export(model: Path, adapter: Path, output: Path) -> None:
    """The pipeline holds nothing but the FLUX transformer."""
    import torch
    from diffusers import FluxPipeline, FluxTransformer2DModel

    transformer = FluxTransformer2DModel.from_pretrained(model, torch_dtype=torch.bfloat16)
    pipeline = FluxPipeline(None, None, None, None, None, None, transformer)
    pipeline.load_lora_weights(adapter, weight_name="pytorch_lora_weights.safetensors")
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    transformer.save_pretrained(output)


def torch_extract(model: Path, tuned: Path, rank: int, output: Path) -> None:
    """The usual script: `svd_lowrank` with its defaults on each matrix that changed."""
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    factors = {}
    with (
        safe_open(model / "model.safetensors", "pt") as old,
        safe_open(tuned / "model.safetensors", "pt") as new,
    ):
        for key in new.keys():  # noqa: SIM118
            before, after = old.get_tensor(key), new.get_tensor(key)
            if before.ndim == 2 and not torch.equal(before, after):
                u, s, v = torch.svd_lowrank(after.float() - before.float(), q=rank)
                module = f"base_model.model.{key.removesuffix('.weight')}"
                factors[f"{module}.lora_A.weight"] = v.T.contiguous()
                factors[f"{module}.lora_B.weight"] = (u * s).contiguous()
    output.mkdir()
    save_file(factors, output / "adapter_model.safetensors")


def mlx_load(model: Path, adapter: Path | None) -> None:
    """Print the seconds from files to evaluated weights, without imports or the tokenizer."""
    import mlx.core as mx
    from mlx.utils import tree_unflatten
    from mlx_lm.tuner.utils import load_adapters
    from mlx_lm.utils import load_model

    start = time.perf_counter()
    network, _ = load_model(model)
    if adapter is not None:
        load_adapters(network, str(adapter))
        network.update_modules(
            tree_unflatten(
                [(path, m.fuse()) for path, m in network.named_modules() if hasattr(m, "fuse")]
            )
        )
    mx.eval(network.parameters())
    print(json.dumps({"seconds": time.perf_counter() - start}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(required=True)
    for tool, job in (("peft", peft_export), ("diffusers", diffusers_export)):
        export = jobs.add_parser(f"{tool}-export")
        export.set_defaults(job=job)
        for name in ("model", "adapter", "output"):
            export.add_argument(name, type=Path)
    extract = jobs.add_parser("torch-extract")
    extract.set_defaults(job=torch_extract)
    for name in ("model", "tuned", "rank", "output"):
        extract.add_argument(name, type=int if name == "rank" else Path)
    load = jobs.add_parser("mlx-load")
    load.set_defaults(job=mlx_load)
    load.add_argument("model", type=Path)
    load.add_argument("--adapter", type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("job")(**arguments)


if __name__ == "__main__":
    main()
