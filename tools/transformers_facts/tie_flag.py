"""Finds out how each model type reads `tie_word_embeddings`, by trying it on its config."""

import inspect
from typing import Any

import tracing

FLAG = "tie_word_embeddings"


def facts_of(config_class: Any, model_classes: list[Any]) -> dict[str, Any]:
    """See extract.py for the fields."""
    facts = {
        "tied": getattr(config_class, FLAG, False) is True,
        "flag_changes_output": any(FLAG in inspect.getsource(one.forward) for one in model_classes),
    }
    try:
        default = config_class()
        flagged = [prefix for prefix, level in tracing.levels(default) if hasattr(level, FLAG)]
        off = with_flags(default, dict.fromkeys(flagged, False))
        on = {one: with_flags(default, {each: each == one for each in flagged}) for one in flagged}
    except Exception:
        # A config that only wraps others, such as an encoder and a decoder, has no default.
        return facts
    others = [prefix.rstrip(".") for prefix in flagged if prefix and is_tied(on[prefix])]
    return {
        "tied": "always" if is_tied(off) else is_tied(default),
        "also_tied_by": [] if is_tied(off) else others,
        "flag_changes_output": facts["flag_changes_output"]
        or ("" in on and other_switches(on[""]) != other_switches(off)),
    }


def is_tied(config: Any) -> bool:
    return bool(getattr(config, FLAG, False))


def other_switches(config: Any) -> dict[str, bool]:
    return {name: on for name, on in vars(config).items() if type(on) is bool and name != FLAG}


def with_flags(default: Any, flags: dict[str, bool]) -> Any:
    """The config that is loaded from a file that states these flags and no other switch."""
    fields = default.to_dict()
    for name in other_switches(default):
        fields.pop(name, None)
    for prefix, flag in flags.items():
        level = fields
        for name in prefix.split(".")[:-1]:
            level = level[name]
        level[FLAG] = flag
    return type(default).from_dict(fields)
