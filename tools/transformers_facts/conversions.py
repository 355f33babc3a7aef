"""Turns transformers' table of weight conversions into plain rules. See extract.py for them."""

import re
from typing import Any

from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

Rule = dict[str, Any]


def all_rules() -> dict[str, list[Rule]]:
    """The rules for each class name and model type in the table, and for `legacy`."""
    return {
        name: [rule for transform in transforms for rule in rules_of(transform)]
        for name, transforms in _build_checkpoint_conversion_mapping().items()
    }


def rules_of(transform: Any) -> list[Rule]:
    kind = type(transform).__name__
    sources = [pattern(source) for source in transform.source_patterns]
    targets = [target.replace(r"\1", "${1}") for target in transform.target_patterns]
    if kind in ("WeightRenaming", "PrefixChange"):
        return [{"from": source, "to": targets[0]} for source in sources]
    if kind == "LayerPairCollapse":
        return paired_layers(transform)
    if kind == "GroupWeightRename":
        # The first pattern tells an old checkpoint from a new one, so it is renamed last.
        followers = list(zip(sources, targets, strict=True))[:0:-1]
        rules = [{"from": source, "to": target, "if": sources[0]} for source, target in followers]
        return [*rules, {"from": sources[0], "to": targets[0]}]
    if kind == "WeightConverter":
        return [{"join": sources, "into": targets, "steps": list(map(step, transform.operations))}]
    return [{"from": source, "unsupported": kind} for source in sources]


def pattern(source: str) -> str:
    """The regex that transformers searches a key for: `*.` is any text, and a word must end."""
    regex = source.replace("*.", r".*\.")
    return regex + r"\b" if regex[-1].isalnum() else regex


def paired_layers(transform: Any) -> list[Rule]:
    """A checkpoint that counts attention and MLP as a layer each, in turn."""
    rules = []
    for digits, sample in [("[02468]", 0), ("[13579]", 1)]:
        for old in re.findall(r"\w+(?=[|)])", transform.pattern.pattern):
            new, matched = transform.rename_source_key(f"layers.{sample}.{old}")
            if matched:
                source = rf"layers\.(\d*{digits})\.{old}\b"
                rules.append({"from": source, "to": new.replace(".0.", ".${1}."), "divide": 2})
    return rules


def step(operation: Any) -> dict[str, Any]:
    match type(operation).__name__:
        case "MergeModulelist" if operation.dim == 0:
            return {"op": "stack"}
        case "Concatenate":
            return {"op": "concatenate", "axis": operation.dim}
        case "Chunk" if operation.num_shards_attribute is None:
            return {"op": "chunk", "axis": operation.dim}
        case "Split":
            return {"op": "split", "axis": operation.dim}
        case "Interleave" if not operation.inverse:
            return {"op": "deinterleave", "axis": operation.dim}
        case "Transpose":
            name = "transpose_if_needed" if operation.check_dims else "transpose"
            return {"op": name, "axes": [operation.dim0, operation.dim1]}
        case "PermuteForRope" if not operation.inverse:
            heads = ".".join(filter(None, [operation.subconfig_key, "num_attention_heads"]))
            only = {"only": operation.permute_layer_names} if operation.permute_layer_names else {}
            return {"op": "deinterleave_heads", "heads": heads, **only}
        case "Inkling2UnpadVocab" if not operation.inverse:
            return {"op": "truncate"}
        case "Inkling2LoopDequantizeExperts":
            return {"op": "dequantize"}
        case other:
            return {"op": "unsupported", "name": other}
