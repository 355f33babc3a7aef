"""`mlx_lm.load`, with adapters of any kind fused in. This needs the package mlx-lm."""

import functools
import os
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

from lorafuse._loader import require_mlx
from lorafuse._memory import Weights, load_with_side_files
from lorafuse._options import Adapters, LoadOptions, Source
from lorafuse._outcome import Error

__all__ = ["load"]

# A safetensors file with no tensors. mlx-lm insists on finding one.
_EMPTY_SHARD = (2).to_bytes(8, "little") + b"{}"


def load(
    model: Source | None = None,
    adapter: Adapters | None = None,
    *,
    path_or_hf_repo: Source | None = None,
    adapter_path: Adapters | None = None,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **options: Unpack[LoadOptions],
) -> tuple[Any, ...]:
    """Returns what `mlx_lm.load` would for the output of `lorafuse.fuse`, and writes no weights.

    That is the model and its tokenizer, and with `return_config` its config. The model has no
    adapter layers, so it generates at the base's speed. mlx-lm's keywords mean what they do there,
    except that the weights are read at once even if `lazy` is set.

        model, tokenizer = lorafuse.mlx_lm.load("org/base", "my-peft-adapter")
    """
    if model is not None and path_or_hf_repo is not None:
        raise TypeError("path_or_hf_repo is another name for model; give only one")
    if adapter is not None and adapter_path is not None:
        raise TypeError("adapter_path is another name for adapter; give only one")
    model = path_or_hf_repo if model is None else model
    adapter = adapter_path if adapter is None else adapter
    require_mlx()
    try:
        from mlx_lm import utils
    except ImportError as error:
        message = f"mlx-lm cannot be imported ({error}); run: pip install mlx-lm"
        raise Error.of("unsupported", message) from error

    if adapter is None:
        if model is None or options:
            raise TypeError("without an adapter, give a model and only mlx-lm's own keywords")
        plain: tuple[Any, ...] = utils.load(
            os.fspath(model),
            tokenizer_config,
            model_config,
            lazy=lazy,
            return_config=return_config,
            revision=revision,
            trust_remote_code=trust_remote_code,
        )
        return plain
    if options.get("stage") is not None or options.get("layers") is not None:
        raise TypeError("mlx-lm needs the whole model; for a part of it, use lorafuse.load")
    if options.get("quantize") == "fp8":
        raise Error.of("unsupported", 'mlx-lm cannot run fp8; pass quantize="8bit"')
    if revision is not None and model is None:
        raise TypeError("revision needs a model")
    if revision is not None and model is not None and not os.path.exists(model):
        model = f"{os.fspath(model)}@{revision}"

    with tempfile.TemporaryDirectory(prefix="lorafuse-") as name:
        folder = Path(name)
        weights = load_with_side_files(model, adapter, options, name)
        if "general.architecture" in weights.config:
            weights.clear()
            message = "mlx-lm cannot run a GGUF model; give its safetensors folder as the model"
            raise Error.of("unsupported", message)
        (folder / "model.safetensors").write_bytes(_EMPTY_SHARD)
        model_config = dict(model_config or {})
        find_classes = utils._get_classes
        code = (weights.config | model_config).get("model_file")
        if code is not None and trust_remote_code:
            # mlx-lm would take these classes without asking `get_model_classes`.
            find_classes = functools.partial(_classes_in, folder / code)
            model_config["model_file"] = None
        classes = functools.partial(_classes_with, weights, find_classes)
        loaded, config = utils.load_model(
            folder, lazy, model_config=model_config, get_model_classes=classes
        )
        if code is not None:
            config["model_file"] = code
        tokenizer = utils.load_tokenizer(folder, tokenizer_config, config.get("eos_token_id"))
    return (loaded, tokenizer, config) if return_config else (loaded, tokenizer)


def _classes_in(path: Path, config: dict[str, Any]) -> tuple[Any, Any]:
    names = runpy.run_path(str(path))
    return names["Model"], names["ModelArgs"]


def _classes_with(
    weights: Weights, find_classes: Callable[..., tuple[Any, Any]], config: dict[str, Any]
) -> tuple[Any, Any]:
    """The model's classes, with a constructor that puts `weights` in the place of the files'.

    mlx-lm passes what it has read through the model's `sanitize`, and goes on with the result. So
    its renaming, quantization and checks all apply to the fused weights as they would to a file.
    """
    model_class, arguments_class = find_classes(config)

    def build(arguments: Any) -> Any:
        model = model_class(arguments)

        def sanitize_once(_: object) -> Any:
            del vars(model)["sanitize"]
            # With no reference left here, an array is freed as soon as it has been converted.
            arrays = dict(weights)
            weights.clear()
            return model.sanitize(arrays) if hasattr(model, "sanitize") else arrays

        vars(model)["sanitize"] = sanitize_once
        return model

    return build, arguments_class
