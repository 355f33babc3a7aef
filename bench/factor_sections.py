"""The section that measures memory when single factors of an adapter are very large."""

import json
import tempfile
from pathlib import Path

import report
import tensor_files
import timing
from fixtures import normal, peft_key
from settings import Settings

Shapes = dict[str, tuple[int, ...]]

TABLE = "model.embed_tokens"
EXPERTS = "model.layers.0.mlp.experts"

# The base's shapes, the adapter's shapes, and the adapter's config.
CASES: dict[str, tuple[Shapes, Shapes, dict[str, object]]] = {
    "An embedding at rank 256": (
        {f"{TABLE}.weight": (128256, 2048)},
        {
            peft_key(TABLE, "lora_embedding_A"): (256, 128256),
            peft_key(TABLE, "lora_embedding_B"): (2048, 256),
        },
        {"r": 256},
    ),
    "256 experts at rank 128": (
        {f"{EXPERTS}.gate_up_proj": (256, 1024, 1536), f"{EXPERTS}.down_proj": (256, 1536, 512)},
        {
            peft_key(EXPERTS, "base_layer.lora_A.weight"): (256 * 128, 1536),
            peft_key(EXPERTS, "base_layer.lora_B.weight"): (1024, 256 * 128),
            peft_key(EXPERTS, "lora_A.weight"): (256 * 128, 512),
            peft_key(EXPERTS, "lora_B.weight"): (1536, 256 * 128),
        },
        {"r": 128, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


def _write(path: Path, shapes: Shapes, dtype: str) -> None:
    path.parent.mkdir()
    tensor_files.write(path, [normal(name, dtype, shape, 0.02) for name, shape in shapes.items()])


def factors(settings: Settings) -> None:
    rows = []
    for name, (weights, tensors, config) in CASES.items():
        with tempfile.TemporaryDirectory(dir=settings.fixtures.work) as work:
            model, adapter, output = (Path(work) / part for part in ("model", "adapter", "out"))
            _write(model / "model.safetensors", weights, "BF16")
            (model / "config.json").write_text(json.dumps({"tie_word_embeddings": False}))
            _write(adapter / "adapter_model.safetensors", tensors, "F32")
            (adapter / "adapter_config.json").write_text(json.dumps({"lora_alpha": 8, **config}))
            inputs: timing.Command = ["--model", model, "--adapter", adapter]
            fuse = [settings.binary, "fuse", *inputs, "--output", output, "--overwrite"]
            runs = [timing.measure(fuse, flush=True) for _ in range(settings.repeat)]
            timing.execute([settings.binary, "verify", *inputs, "--fused", output])
            sizes = [report.megabytes(tensor_files.size(path)) for path in (model, adapter)]
        rows.append([name, *sizes, report.seconds(runs), report.peak(runs)])
    report.paragraph("## Large factors")
    report.table(["Adapter", "Model", "Factors", "Time", "Peak memory"], rows)
