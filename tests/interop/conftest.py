"""Real models with really trained adapters, shared by the interop tests.

LORAFUSE_BINARY         the command under test (default: target/release/lorafuse)
LORAFUSE_INTEROP_CACHE  a directory that keeps the trained adapters between runs
"""

import os
from pathlib import Path

import pytest

from language_model import Recipe, Trained, train

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def binary() -> Path:
    path = Path(os.environ.get("LORAFUSE_BINARY", ROOT / "target/release/lorafuse")).resolve()
    if not path.is_file():
        pytest.fail(f"{path} is missing: run `cargo build --release`, or set LORAFUSE_BINARY")
    return path


@pytest.fixture(scope="session")
def adapter_cache(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = Path(os.environ.get("LORAFUSE_INTEROP_CACHE") or tmp_path_factory.mktemp("adapters"))
    path.mkdir(parents=True, exist_ok=True)
    return path.resolve()


@pytest.fixture(scope="session")
def gpt2(adapter_cache: Path) -> Trained:
    """f32 with raw Conv1D weights. `attn.c_proj` is square, so its shape hides a transpose."""
    targets = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    return train(Recipe("openai-community/gpt2", targets, conv1d=True), adapter_cache)


@pytest.fixture(scope="session")
def smollm2(adapter_cache: Path) -> Trained:
    """A bf16 Llama with tied embeddings."""
    targets = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    return train(Recipe("HuggingFaceTB/SmolLM2-135M-Instruct", targets), adapter_cache)


@pytest.fixture(scope="session", params=["gpt2", "smollm2"])
def trained(request: pytest.FixtureRequest) -> Trained:
    """Each of the models above in turn."""
    return request.getfixturevalue(request.param)
