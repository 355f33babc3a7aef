"""The section that times `lorafuse fuse` on a few blocks of FLUX, at their real width."""

import json
from pathlib import Path

import numpy as np

import contenders
import report
import spot_check
import tensor_files
import timing
from contenders import COPY
from export_sections import RANK, comparison
from fixtures import normal
from settings import Settings
from tensor_files import Array, Entry
from timing import Exporter

WIDTH, HEAD = 3072, 128
# A sixth of the real model's 19 and 38.
DOUBLE, SINGLE = 3, 6
CONFIG = {
    "_class_name": "FluxTransformer2DModel",
    "num_layers": DOUBLE,
    "num_single_layers": SINGLE,
}

# For each of kohya's layers in a block: its inputs, and the outputs of each of diffusers' layers
# for it, as multiples of the width.
Layers = dict[str, tuple[int, dict[str, int]]]
QKV = {f"attn.to_{it}": 1 for it in "qkv"}
IN_DOUBLE: Layers = {
    "img_attn_qkv": (1, QKV),
    "txt_attn_qkv": (1, {f"attn.add_{it}_proj": 1 for it in "qkv"}),
    "img_attn_proj": (1, {"attn.to_out.0": 1}),
    "txt_attn_proj": (1, {"attn.to_add_out": 1}),
    "img_mod_lin": (1, {"norm1.linear": 6}),
    "txt_mod_lin": (1, {"norm1_context.linear": 6}),
    "img_mlp_0": (1, {"ff.net.0.proj": 4}),
    "img_mlp_2": (4, {"ff.net.2": 1}),
    "txt_mlp_0": (1, {"ff_context.net.0.proj": 4}),
    "txt_mlp_2": (4, {"ff_context.net.2": 1}),
}
IN_SINGLE: Layers = {
    "linear1": (1, QKV | {"proj_mlp": 4}),
    "linear2": (5, {"proj_out": 1}),
    "modulation_lin": (1, {"norm.linear": 3}),
}
STACKS = [
    ("double_blocks", "transformer_blocks", DOUBLE, IN_DOUBLE, ["q", "k", "added_q", "added_k"]),
    ("single_blocks", "single_transformer_blocks", SINGLE, IN_SINGLE, ["q", "k"]),
]
AT_TOP = {
    "x_embedder": (WIDTH, 64),
    "context_embedder": (WIDTH, 4096),
    "time_text_embed.timestep_embedder.linear_1": (WIDTH, 256),
    "time_text_embed.timestep_embedder.linear_2": (WIDTH, WIDTH),
    "time_text_embed.text_embedder.linear_1": (WIDTH, 768),
    "time_text_embed.text_embedder.linear_2": (WIDTH, WIDTH),
    "norm_out.linear": (2 * WIDTH, WIDTH),
    "proj_out": (64, WIDTH),
}
# Weights that are checked: each with kohya's layer, and the first of its rows there.
SAMPLE = [
    ("transformer_blocks.0.attn.to_k", "double_blocks_0_img_attn_qkv", WIDTH),
    ("transformer_blocks.1.ff.net.2", "double_blocks_1_img_mlp_2", 0),
    ("single_transformer_blocks.2.proj_mlp", "single_blocks_2_linear1", 3 * WIDTH),
]


def _write_model(folder: Path) -> None:
    shapes, entries = dict(AT_TOP), []
    for _, stack, count, layers, norms in STACKS:
        for block in (f"{stack}.{at}" for at in range(count)):
            for inputs, parts in layers.values():
                shapes |= {f"{block}.{it}": (n * WIDTH, inputs * WIDTH) for it, n in parts.items()}
            entries += [
                normal(f"{block}.attn.norm_{n}.weight", "BF16", (HEAD,), 0.1) for n in norms
            ]
    for module, shape in shapes.items():
        entries.append(normal(f"{module}.weight", "BF16", shape, 0.02))
        entries.append(normal(f"{module}.bias", "BF16", shape[:1], 0.02))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    entries.sort(key=lambda entry: entry.name)
    tensor_files.write(folder / "diffusion_pytorch_model.safetensors", entries)


def _write_adapter(folder: Path) -> None:
    entries = []
    for stack, _, count, layers, _ in STACKS:
        for at in range(count):
            for layer, (inputs, parts) in layers.items():
                module, outputs = f"lora_unet_{stack}_{at}_{layer}", sum(parts.values())
                entries += [
                    Entry(f"{module}.alpha", "BF16", (), lambda: [np.array([2.0 * RANK])]),
                    normal(f"{module}.lora_down.weight", "BF16", (RANK, inputs * WIDTH), 0.02),
                    normal(f"{module}.lora_up.weight", "BF16", (outputs * WIDTH, RANK), 0.02),
                ]
    folder.mkdir()
    tensor_files.write(folder / "pytorch_lora_weights.safetensors", entries)


def _sample(model: Path) -> Array:
    weights = [tensor_files.read(model, f"{module}.weight") for module, _, _ in SAMPLE]
    return np.concatenate(weights, axis=None)


def _reference(model: Path, adapter: Path) -> Array:
    weights = []
    for module, layer, first in SAMPLE:
        weight = tensor_files.read(model, f"{module}.weight")
        down, up = (
            tensor_files.read(adapter, f"lora_unet_{layer}.lora_{it}.weight")
            for it in ("down", "up")
        )
        weights.append(weight + 2 * up[first : first + len(weight)].astype(np.float64) @ down)
    return tensor_files.from_bf16(tensor_files.to_bf16(np.concatenate(weights, axis=None)))


def export(settings: Settings) -> None:
    fixtures = settings.fixtures
    model = fixtures.cached("flux", _write_model)
    adapter = fixtures.cached(f"flux-kohya-r{RANK}", _write_adapter)
    samples = {"numpy": _reference(model, adapter)}

    def keep_sample(exporter: Exporter, output: Path) -> None:
        if exporter.name != COPY:
            samples[exporter.name] = _sample(output)

    fuse = contenders.lorafuse(settings.binary, model, adapter)
    fast = [contenders.copy(model, fixtures.work), fuse]
    runs = timing.race(fast, fixtures.work, settings.repeat, keep_sample)
    if settings.peers:
        runs |= timing.race([contenders.diffusers(model, adapter)], fixtures.work, 1, keep_sample)
    ours, base = samples.pop("lorafuse"), _sample(model)
    findings = [spot_check.agreement(ours, theirs, base, name) for name, theirs in samples.items()]
    report.paragraph(f"## Export, FLUX, bf16, rank {RANK}")
    comparison(runs)
    sizes = [report.megabytes(tensor_files.size(folder)) for folder in (model, adapter)]
    report.paragraph(
        f"Model {sizes[0]}, with {DOUBLE} double and {SINGLE} single blocks in diffusers' names. "
        f"Adapter {sizes[1]}, on every linear layer of the blocks in kohya's names. In three of "
        f"lorafuse's output tensors, {'; '.join(findings)}."
    )
