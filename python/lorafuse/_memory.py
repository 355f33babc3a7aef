"""Fusing into MLX arrays."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Unpack

from lorafuse._loader import require_mlx
from lorafuse._options import Adapters, FuseIntoOptions, LoadOptions, Source, adapter_texts, flags
from lorafuse._outcome import Error, Report, report_of

if TYPE_CHECKING:
    import mlx.core as mx

    from lorafuse._arrays import Allocator


class Weights(dict[str, "mx.array"]):
    """A fused model's arrays, by the names that its checkpoint gives them."""

    config: dict[str, Any]
    """Its config, with any change that fusing made. It is empty if the model has none."""
    report: Report


def load(model: Source | None, adapter: Adapters, **options: Unpack[LoadOptions]) -> Weights:
    """Reads a model, or one stage of it, and fuses in the same pass. No tensor is held twice.

    The arrays have the bytes that `fuse` would write.

        weights = lorafuse.load("org/base", "my-adapter", stage=(1, 4))
    """
    return load_with_side_files(model, adapter, options, None)


def load_with_side_files(
    model: Source | None, adapter: Adapters, options: LoadOptions, folder: str | None
) -> Weights:
    """Also writes the result's config, tokenizer and other small files to `folder`."""
    arguments = flags(LoadOptions, options, model=model, adapter=adapter_texts(adapter))
    require_mlx()
    from lorafuse import _arrays, _native

    with _allocating(host := _arrays.Allocator()):
        answer, changes = _native.load(arguments, host, folder)
        report = report_of(answer)
        assert changes is not None
        weights = Weights(host.arrays)
    weights.report, weights.config = report, _config(changes[1])
    return weights


def fuse_into(
    weights: MutableMapping[str, mx.array],
    adapter: Adapters,
    *,
    config: Mapping[str, Any] | None,
    **options: Unpack[FuseIntoOptions],
) -> Report:
    """Fuses into a dict of arrays, all or nothing: after any error the dict is as it was.

    Changed weights are replaced by new arrays, and no array is written to. `config` is the model's
    `config.json`. It is not changed, and the report has the resulting one as `config`.

        report = lorafuse.fuse_into(weights, "my-adapter", config=config)
    """
    arguments = flags(FuseIntoOptions, options, adapter=adapter_texts(adapter))
    if not isinstance(weights, MutableMapping):
        raise TypeError(f"weights must be a dict of mx.array, not {type(weights)}")
    text = None if config is None else json.dumps({**config})
    require_mlx()
    from lorafuse import _arrays, _native

    with _allocating(host := _arrays.Allocator()):
        answer, changes = _native.fuse_from(arguments, host, _arrays.lend(weights), text)
        # A warning may be raised as an error, so the dict changes only after this.
        report = report_of(answer)
        assert changes is not None
        removed, text = changes
        report["config"] = _config(text)
        weights.update(host.arrays)
    for name in removed:
        del weights[name]
    if isinstance(weights, Weights):
        weights.config, weights.report = report.config, report
    return report


def _config(text: str | None) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(text.removeprefix("\ufeff")) if text else {}
    return config


@contextmanager
def _allocating(host: Allocator) -> Iterator[None]:
    """Reports a lack of memory as an `Error`, and keeps a traceback from holding the arrays."""
    try:
        yield
    except MemoryError as error:
        message = f"memory ran out ({error}); free some, load one stage, or use lorafuse.fuse"
        raise Error.of("out_of_memory", message) from None
    finally:
        host.arrays.clear()
