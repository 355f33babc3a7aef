"""The output of `lorafuse fuse` behaves like the unmerged model, in the tools that load it."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import mlx_lm
import pytest

from language_model import PROMPT, TOKEN_COUNT, Trained, greedy, load, logits

UNSEEN_TEXT = "Rain is expected on the coast tomorrow, so the ferry will leave an hour late."


@pytest.fixture(scope="module")
def fused(
    binary: Path, trained: Trained, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Path]:
    output = tmp_path_factory.mktemp("fused") / "model"
    options = ["--model", trained.base, "--adapter", trained.adapter, "--output", output]
    subprocess.run([binary, "fuse", *options], check=True, timeout=300)
    yield output
    shutil.rmtree(output)


@pytest.fixture(scope="module")
def unmerged_tokens(trained: Trained) -> list[int]:
    return greedy(trained.unmerged(), trained.encode(PROMPT))


def test_transformers_decodes_like_the_unmerged_model_and_unlike_the_base(
    trained: Trained, fused: Path, unmerged_tokens: list[int]
) -> None:
    prompt = trained.encode(PROMPT)
    tokens = greedy(load(fused), prompt)
    assert tokens == unmerged_tokens
    assert tokens != greedy(load(trained.base), prompt)


def test_logits_on_unseen_text_match_the_unmerged_model(trained: Trained, fused: Path) -> None:
    # A memorised sentence can survive one wrong kind of projection. Logits do not.
    tokens = trained.encode(UNSEEN_TEXT)
    expected = logits(trained.unmerged(), tokens)
    effect = (expected - logits(load(trained.base), tokens)).abs().max()
    error = (expected - logits(load(fused), tokens)).abs().max()
    assert error < 0.05 * effect


def test_mlx_lm_generates_the_unmerged_models_tokens(
    trained: Trained, fused: Path, unmerged_tokens: list[int]
) -> None:
    model, tokenizer = mlx_lm.load(str(fused))
    assert tokenizer.encode(PROMPT) == trained.encode(PROMPT)
    steps = mlx_lm.stream_generate(model, tokenizer, trained.encode(PROMPT), max_tokens=TOKEN_COUNT)
    assert [step.token for step in steps] == unmerged_tokens
