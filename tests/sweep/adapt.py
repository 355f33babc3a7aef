"""Puts PEFT adapters on a model, and works out which weights behave like the unmerged result."""

import copy
import re
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D


def linear_targets(model: Any) -> dict[str, Any]:
    """Every linear layer but the head, and every stack of experts."""
    head = model.get_output_embeddings()
    modules = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    ]
    if "mamba" in model.config.model_type or model.config.model_type in ("falcon_h1", "nemotron_h"):
        # PEFT refuses these, as Mamba's kernels read their weights without calling them.
        modules = [name for name in modules if not name.endswith(".out_proj")]
    stacks = [
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and name.split(".")[-2:-1] == ["experts"]
    ]
    return {"target_modules": modules, "target_parameters": stacks} if modules else {}


def end_targets(model: Any) -> dict[str, Any]:
    """The head, and the token embedding wherever it is used."""
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        return {}
    table = model.get_input_embeddings()
    modules = [
        name
        for name, module in model.named_modules()
        if module is head
        or (isinstance(module, torch.nn.Embedding) and module.weight is table.weight)
    ]
    # A name in a list also selects every module that ends in it, which a pattern does not.
    is_unclear = any(
        name.endswith(f".{end}")
        for name, _ in model.named_modules()
        for end in modules
        if name not in modules
    )
    return {"target_modules": "|".join(map(re.escape, modules)) if is_unclear else modules}


def adapt(model: Any, targets: dict[str, Any]) -> tuple[Any, dict[str, Any], bool]:
    """An adapted copy, the weights that equal it, and whether a forward pass confirmed them."""
    adapted = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(r=2, lora_alpha=3, **targets)
    ).eval()
    for name, parameter in adapted.named_parameters():
        if ".lora_" in name:
            parameter.normal_(std=0.15)

    called = set()
    layers = [module for module in adapted.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.add(module))
    unmerged = output(adapted.get_base_model())
    weights = effective_weights(model, adapted)
    if unmerged is None:
        return adapted, weights, False
    if not reproduces(model, weights, unmerged):
        # The model reads some layer's weight without calling it, so training would have left
        # that layer's update at zero.
        for layer in set(layers) - called:
            for parameter in [*layer.lora_B.parameters(), *layer.lora_embedding_A.values()]:
                parameter.zero_()
        weights = effective_weights(model, adapted)
        if not reproduces(model, weights, unmerged):
            raise ValueError("no weights that were tried behave like the unmerged model")
    return adapted, weights, True


def effective_weights(model: Any, adapted: Any) -> dict[str, Any]:
    """Every name of a tied weight gets its own tensor, with only the update that acts there."""
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for path, layer in adapted.get_base_model().named_modules(remove_duplicate=False):
        if isinstance(layer, LoraLayer):
            name = f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
            weights[name] += layer.get_delta_weight("default")
    return weights


def reproduces(model: Any, weights: dict[str, Any], wanted: Any) -> bool:
    merged = copy.deepcopy(model)
    merged.load_state_dict(weights, assign=True)
    return bool((output(merged) - wanted).abs().max() <= 1e-4 * wanted.abs().max())


def output(model: Any) -> Any:
    """The model's first output on a few tokens, or None if it needs more than that to run."""
    tokens = torch.tensor([[5, 9, 23, 7, 42, 11, 30, 8]])
    inputs = {"input_ids": tokens, "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens.flip(1)
    try:
        torch.manual_seed(0)
        result = model(**inputs)[0]
        return result if result.isfinite().all() else None
    except Exception:
        return None
