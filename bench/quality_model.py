"""Runs and trains the model in torch f32, because MLX's CPU backend is too slow for either."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from quality_texts import TRAINING
from quality_weights import Weights

STEPS = 36
WARM_UP_STEPS = 6
BATCH = 4


class Model:
    """The architecture and tokenizer of a checkpoint, to be run on any weights."""

    def __init__(self, directory: Path) -> None:
        build: Any = AutoModelForCausalLM.from_config
        self.network = build(AutoConfig.from_pretrained(directory), dtype=torch.float32)
        self.network.eval().requires_grad_(False)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(directory, padding_side="right")

    def load(self, weights: Weights) -> None:
        tied_head = {"lm_head.weight": weights["model.embed_tokens.weight"]}
        self.network.load_state_dict(tied_head | weights, assign=True)

    def predict(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Log-probabilities `[tokens, vocabulary]` of each next token, and those tokens."""
        batch = self.tokenizer(list(texts), padding=True, return_tensors="pt")
        hidden = self.network.model(**batch, use_cache=False).last_hidden_state
        real = batch["attention_mask"][:, 1:].bool()
        logits = self.network.lm_head(hidden[:, :-1][real])
        return logits.log_softmax(1), batch["input_ids"][:, 1:][real]


@dataclass(frozen=True)
class Recipe:
    name: str
    rank: int
    scale: float
    learning_rate: float
    layers: int
    on_quantized: bool


class Factors:
    """A low-rank update with mlx-lm's names, shapes and initialisation."""

    def __init__(self, linear: nn.Linear, recipe: Recipe) -> None:
        bound = linear.in_features**-0.5
        shape = linear.in_features, recipe.rank
        self.lora_a = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.lora_b = nn.Parameter(torch.zeros(recipe.rank, linear.out_features))
        self.scale = recipe.scale

    def add(self, _linear: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + self.scale * (inputs[0] @ self.lora_a) @ self.lora_b


def train(model: Model, recipe: Recipe, adapter: Path) -> None:
    """Adapts every projection of the last blocks, and saves the result as mlx-lm would."""
    torch.manual_seed(recipe.rank)
    blocks = model.network.model.layers
    linears = {
        name: module
        for index in range(len(blocks) - recipe.layers, len(blocks))
        for name, module in blocks[index].named_modules(prefix=f"model.layers.{index}")
        if isinstance(module, nn.Linear)
    }
    factors = {name: Factors(linear, recipe) for name, linear in linears.items()}
    hooks = [linears[name].register_forward_hook(pair.add) for name, pair in factors.items()]
    parameters = {
        f"{name}.{key}": parameter
        for name, pair in factors.items()
        for key, parameter in (("lora_a", pair.lora_a), ("lora_b", pair.lora_b))
    }
    optimizer = torch.optim.Adam(parameters.values())
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * min(1, (step + 1) / WARM_UP_STEPS)
        first = step * BATCH % len(TRAINING)
        loss = nn.functional.nll_loss(*model.predict(TRAINING[first : first + BATCH]))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    for hook in hooks:
        hook.remove()

    adapter.mkdir()
    save_file({k: v.detach() for k, v in parameters.items()}, adapter / "adapters.safetensors")
    config = {
        "fine_tune_type": "lora",
        "num_layers": recipe.layers,
        "lora_parameters": {"rank": recipe.rank, "scale": recipe.scale, "dropout": 0.0},
    }
    (adapter / "adapter_config.json").write_text(json.dumps(config))
