"""The speed benchmark's models in the formats of stored_formats.py, with their adapters."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import spot_check
import stored_formats
from fixtures import SCALE, UPDATE_SHARE, WEIGHT_STD, Fixtures, Shape, peft_key
from stored_formats import AWQ, FP8, GPTQ, GPTQ_DESC_ACT, INT4, MXFP4, NF4, Format

EXPERTS = 4
# Where PEFT saves the factors of each stack.
FACTORS = {"gate_up_proj": "base_layer.", "down_proj": ""}


@dataclass(frozen=True)
class Case:
    form: Format
    model: Path
    adapter: Path
    # The updates of a few weights, by what their tensors' names start with.
    updates: Callable[[], dict[str, Tensor]]

    def shares(self, fused: Path) -> list[float]:
        """The share of its update that each of those weights retains."""
        found = []
        for prefix, update in self.updates().items():
            new, old = (
                stored_formats.read(each, self.form, prefix) for each in (fused, self.model)
            )
            found.append(float(((new - old) * update).sum() / update.square().sum()))
        return found


def _write_llama(fixtures: Fixtures, form: Format, directory: Path) -> None:
    dense, shape = fixtures.model(), fixtures.shape
    tensors = load_file(dense / "model.safetensors")
    for projection in shape.projections():
        parts = form.encode(tensors[f"model.layers.0.{projection}.weight"].float())
        for module in (f"model.layers.{layer}.{projection}" for layer in range(shape.layers)):
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{name}": part for name, part in parts.items()}
    stored_formats.save(tensors, json.loads((dense / "config.json").read_text()), form, directory)


def _llama_updates(shape: Shape, adapter: Path) -> dict[str, Tensor]:
    modules = spot_check.modules(shape)
    return {f"{name}.": torch.from_numpy(spot_check.update_of(adapter, name)) for name in modules}


def _stacks(shape: Shape) -> dict[str, tuple[int, int]]:
    """Each stack's `[out, in]`. Together the experts are as large as Llama's MLP."""
    width = shape.intermediate // EXPERTS
    return {"gate_up_proj": (2 * width, shape.hidden), "down_proj": (shape.hidden, width)}


def _experts(layer: int) -> str:
    return f"model.layers.{layer}.mlp.experts"


def _write_gpt_oss(fixtures: Fixtures, directory: Path) -> None:
    torch.manual_seed(0)
    dense, shape = fixtures.model(), fixtures.shape
    tensors = {k: v for k, v in load_file(dense / "model.safetensors").items() if ".mlp." not in k}
    for stack, size in _stacks(shape).items():
        parts = MXFP4.encode(WEIGHT_STD * torch.randn(EXPERTS, *size))
        for layer in range(shape.layers):
            tensors |= {f"{_experts(layer)}.{stack}_{name}": part for name, part in parts.items()}
    config = json.loads((dense / "config.json").read_text()) | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_local_experts": EXPERTS,
        "intermediate_size": shape.intermediate // EXPERTS,
    }
    stored_formats.save(tensors, config, MXFP4, directory)


def _write_expert_adapter(fixtures: Fixtures, rank: int, directory: Path) -> None:
    """The usual factors for attention, and as large an update for every expert."""
    torch.manual_seed(1)
    attention = fixtures.narrow_adapter(rank, ("q_proj", "k_proj", "v_proj", "o_proj"))
    factors = load_file(attention / "adapter_model.safetensors")
    std = math.sqrt(UPDATE_SHARE * WEIGHT_STD / (SCALE * math.sqrt(rank)))
    for layer in range(fixtures.shape.layers):
        for stack, (rows, columns) in _stacks(fixtures.shape).items():
            for name, size in (("A", (EXPERTS * rank, columns)), ("B", (rows, rank * EXPERTS))):
                key = peft_key(_experts(layer), f"{FACTORS[stack]}lora_{name}.weight")
                factors[key] = std * torch.randn(size)
    config = json.loads((attention / "adapter_config.json").read_text())
    config["target_parameters"] = [f"mlp.experts.{stack}" for stack in FACTORS]
    directory.mkdir()
    save_file(factors, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps(config))


def _expert_updates(shape: Shape, adapter: Path) -> dict[str, Tensor]:
    factors, updates = load_file(adapter / "adapter_model.safetensors"), {}
    for layer, stack in ((0, "gate_up_proj"), (0, "down_proj"), (shape.layers - 1, "gate_up_proj")):
        a, b = (
            factors[peft_key(_experts(layer), f"{FACTORS[stack]}lora_{f}.weight")] for f in "AB"
        )
        each = b.unflatten(1, (-1, EXPERTS)).permute(2, 0, 1) @ a.unflatten(0, (EXPERTS, -1))
        updates[f"{_experts(layer)}.{stack}_"] = SCALE * each
    return updates


def cases(fixtures: Fixtures, rank: int) -> Iterator[Case]:
    adapter = fixtures.adapter("peft", rank)
    for form in (FP8, INT4, NF4, GPTQ, GPTQ_DESC_ACT, AWQ):
        model = fixtures.cached(f"model-{form.name}", partial(_write_llama, fixtures, form))
        yield Case(form, model, adapter, partial(_llama_updates, fixtures.shape, adapter))
    model = fixtures.cached("model-gpt-oss", partial(_write_gpt_oss, fixtures))
    adapter = fixtures.cached(f"experts-r{rank}", partial(_write_expert_adapter, fixtures, rank))
    yield Case(MXFP4, model, adapter, partial(_expert_updates, fixtures.shape, adapter))
