"""Builds a model without weights, in a way that shows which config field gave each size."""

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

# The number of labels is a length, which cannot be traced, so it gets a value that stands out.
LABELS = 37
LAYER_COUNT = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth")


class Size(int):
    """A config's number that remembers its field, also after a constant is added to it."""

    field: str
    extra: int

    @classmethod
    def of(cls, value: int, field: str, extra: int = 0) -> "Size":
        size = cls(value)
        size.field, size.extra = field, extra
        return size

    def __add__(self, other: Any) -> Any:
        if type(other) is not int:
            return other + int(self)
        return Size.of(int(self) + other, self.field, self.extra + other)

    __radd__ = __add__


def levels(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config and those nested in it, each with the prefix of its fields: `text_config.`."""
    yield prefix, config
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            yield from levels(value, f"{prefix}{name}.")


def prefix_of(config: Any) -> str | None:
    """Where a part's config is in the traced one; None if the model made it up itself."""
    prefix: str | None = vars(config).get("traced_prefix")
    return prefix


def build(model_class: Any, config_class: Any) -> Any:
    """The model of a default config, with every tie switched on."""
    # Two layers are quicker to build, but ties between layers may show only at full depth.
    has_layer_ties = "self._tied_weights_keys" in Path(inspect.getfile(model_class)).read_text()
    attempts: list[list[Callable[[Any], None]]] = [
        [tie] if has_layer_ties else [tie, shorten],
        [tie, fill_in],
        [tie, fill_in, relax],
        # A class that is never tied in practice may declare ties to tensors that it does not have.
        [fill_in, relax],
    ]
    errors = []
    for edits in attempts:
        try:
            config = config_class()
            config.num_labels = LABELS
            for prefix, level in levels(config):
                for edit in edits:
                    edit(vars(level))
                trace(vars(level), prefix)
            with torch.device("meta"):
                return model_class(config)
        except Exception as error:
            errors.append(error)
    raise errors[-1]


def trace(fields: dict[str, Any], prefix: str) -> None:
    for name, value in fields.items():
        if type(value) is int:
            fields[name] = Size.of(value, prefix + name)
    fields["traced_prefix"] = prefix


def tie(fields: dict[str, Any]) -> None:
    if "tie_word_embeddings" in fields:
        fields["tie_word_embeddings"] = True


def shorten(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if type(value) is int and LAYER_COUNT.fullmatch(name):
            fields[name] = min(value, 2)


def fill_in(fields: dict[str, Any]) -> None:
    """Gives values to fields that a model needs and that its default config leaves empty."""
    layers = fields.get("num_hidden_layers") or 0
    stand_ins = {
        "audio_vocab_size": 100,
        "deepstack_layer_map": [],
        "downsample_rate": "1/2",
        "head_dim": 64,
        "layer_types": ["full_attention"] * layers,
        "mlp_layer_types": ["dense"] * layers,
        "moe_intermediate_size": 64,
        "n_routed_experts": 2,
        "n_shared_experts": 1,
        "num_experts": 2,
        "num_key_value_heads": 1,
        "vocab_size": 100,
        "vocabulary_map": {"<image>": 0},
    }
    fields |= {name: value for name, value in stand_ins.items() if fields.get(name, 0) is None}


def relax(fields: dict[str, Any]) -> None:
    """Meets the checks that some default configs fail, and adds fields that some forget."""
    fields |= {name: 1 for name in fields if re.fullmatch(r"num_\w+_heads", name)}
    fields |= {"id2label": {0: "no", 1: "yes"}, "is_decoder": True}
    forgotten = {
        "num_key_value_heads": 1,
        "rope_theta": 1e4,
        "shared_expert_intermediate_size": 64,
        "spatial_merge_size": 2,
    }
    fields |= forgotten | fields
