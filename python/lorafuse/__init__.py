"""Fuses LoRA-family adapters into base model weights.

    import lorafuse

    print(lorafuse.fuse("org/base", "my-adapter", "fused"))

A model is a path or a hub id. An adapter is a path or a hub id, a pair of that and a scale, or a
list of either. Keyword arguments are the flags of the `lorafuse` command, with underscores.
"""

from contextlib import suppress

from lorafuse import mlx_lm
from lorafuse._files import check, convert, extract, fuse, inspect, verify
from lorafuse._loader import require_mlx
from lorafuse._memory import Weights, fuse_into, load
from lorafuse._options import Adapters, Source
from lorafuse._outcome import Error, Fields, FusionWarning, Problem, Report

__all__ = [
    "Adapters",
    "Error",
    "Fields",
    "FusionWarning",
    "Problem",
    "Report",
    "Source",
    "Weights",
    "check",
    "convert",
    "extract",
    "fuse",
    "fuse_into",
    "inspect",
    "load",
    "mlx_lm",
    "verify",
]

# This lets tools import the native module by itself. If MLX is missing, the first call says so.
with suppress(Error):
    require_mlx()
