"""Reads the facts of a model class off an instance that `tracing.build` made."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import tracing


def facts_of(model: Any) -> dict[str, Any]:
    """See extract.py for the fields. Those that are empty or have their default are left out."""
    modules = dict(own_modules(model))
    parts = {path: module for path, module in modules.items() if path and is_model(module)}
    plain = {path: module for path, module in modules.items() if path not in parts}
    ties, shared = ties_of(model)
    facts = {
        "parts": {path: describe(part, model) for path, part in parts.items()},
        "head": head_of(model),
        "ties": ties,
        "shared": shared,
        "sizes": sizes_of(model, plain),
        "normed_tables": [path for path, module in plain.items() if is_normed_table(module)],
    }
    return prefix_of(type(model)) | {name: value for name, value in facts.items() if value}


def declared_facts(model_class: Any) -> dict[str, Any]:
    """What can be said of a class that cannot be built from a default config."""
    ties = model_class._tied_weights_keys or {}
    exact = all(re.fullmatch(r"[a-z_.A-Z]+(weight|bias)", key) for key in [*ties, *ties.values()])
    tying = {"ties": dict(ties)} if exact else {"shared": shared_patterns(ties)}
    return prefix_of(model_class) | (tying if ties else {}) | {"incomplete": True}


def prefix_of(model_class: Any) -> dict[str, Any]:
    prefix = model_class.base_model_prefix
    return {} if prefix == "model" else {"prefix": prefix}


def type_of(model: Any) -> str:
    """A few parts have a config with no model type, and are listed under its class's name."""
    return str(model.config.model_type or type(model.config).__name__)


def is_model(module: Any) -> bool:
    return isinstance(module, transformers.PreTrainedModel)


def is_normed_table(module: Any) -> bool:
    inner = [type(child).__name__ for child in module.children()]
    return isinstance(module, torch.nn.Embedding) and any("Norm" in name for name in inner)


def own_modules(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The modules of a model, down to and including the models nested in it."""
    yield path, module
    if not (path and is_model(module)):
        for name, child in module._modules.items():
            if child is not None:
                yield from own_modules(child, f"{path}.{name}".lstrip("."))


def describe(part: Any, whole: Any) -> str | list[str]:
    name = type(part).__name__
    outer, inner = tracing.prefix_of(whole.config), tracing.prefix_of(part.config)
    is_nested = outer is not None and inner is not None and inner.startswith(outer)
    field = str(inner).removeprefix(str(outer)).rstrip(".") if is_nested else ""
    if not field and type_of(part) == type_of(whole):
        return name
    return [name, type_of(part), field]


def head_of(model: Any) -> list[str]:
    """What a task's class has beside its base model."""
    if model.base_model is model:
        return []
    return [
        name
        for name, child in model.named_children()
        if child is not model.base_model and any(True for _ in child.parameters())
    ]


def ties_of(model: Any) -> tuple[dict[str, str], list[str]]:
    """Ties by name, and patterns for those that depend on the number of layers."""
    exact: dict[str, str] = {}
    numbered: dict[str, str] = {}
    declared = model._tied_weights_keys or {}
    for follower, leader in model.get_expanded_tied_weights_keys().items():
        pairs = [pair for pair in declared.items() if re.match(pair[0], follower)]
        if any(re.search(r"\.\d+\.", name) for name in (follower, leader)):
            numbered.update(pairs)
        else:
            exact[follower] = leader
    return exact, shared_patterns(numbered)


def shared_patterns(ties: dict[str, str]) -> list[str]:
    patterns = [*ties, *ties.values()]
    return sorted({"^" + re.sub(r"(?<=\.)\d+\b", r"\\d+", key.lstrip("^")) for key in patterns})


def sizes_of(model: Any, modules: dict[str, Any]) -> dict[str, Any]:
    """The field that states the rows of each table and output layer outside the layers."""
    prefix = tracing.prefix_of(model.config) or ""
    sizes: dict[str, Any] = {}
    for path, module in modules.items():
        is_table = isinstance(module, torch.nn.Embedding)
        rows = module.num_embeddings if is_table else getattr(module, "out_features", None)
        if re.search(r"(^|\.)\d+(\.|$)", path):
            continue
        if isinstance(rows, tracing.Size):
            if rows.field.startswith(prefix) and (is_table or "vocab" in rows.field):
                field = rows.field.removeprefix(prefix)
                sizes[path] = [field, rows.extra] if rows.extra else field
        elif isinstance(rows, int) and rows == tracing.LABELS:
            sizes[path] = "num_labels"
    return sizes
