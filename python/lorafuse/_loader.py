"""Loads MLX, which must happen before the native module is imported.

That module names MLX's library without a path, so it binds to the copy that `mlx.core` has loaded.
"""

import sys

from lorafuse._outcome import Error

MLX_VERSION = "0.32.5"


def require_mlx() -> None:
    """Imports `mlx.core`, or raises an error that says how to install the right one."""
    remedy = f'run: pip install "mlx=={MLX_VERSION}"'
    if sys.platform == "linux":
        remedy = f'run: pip install "mlx[cpu]=={MLX_VERSION}" (or [cuda12] or [cuda13])'
    try:
        import mlx.core as mx
    except ImportError as error:
        raise Error.of("mlx", f"MLX cannot be loaded ({error}); {remedy}") from error
    found = getattr(mx, "__version__", "unknown")
    if found != MLX_VERSION:
        message = f"this lorafuse is built for MLX {MLX_VERSION}, and {found} is installed"
        raise Error.of("mlx", f"{message}; {remedy}")
