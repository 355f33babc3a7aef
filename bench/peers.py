"""What PEFT and mlx-lm do for the benchmark. Each job is run as a process of its own.

Imports are inside the jobs, so that neither tool pays for the other's.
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
    export = jobs.add_parser("peft-export")
    export.set_defaults(job=peft_export)
    for name in ("model", "adapter", "output"):
        export.add_argument(name, type=Path)
    load = jobs.add_parser("mlx-load")
    load.set_defaults(job=mlx_load)
    load.add_argument("model", type=Path)
    load.add_argument("--adapter", type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("job")(**arguments)


if __name__ == "__main__":
    main()
