"""Training and decoding with transformers and PEFT: the reference that fusions are held to."""

import hashlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The keeper of the lighthouse"
SENTENCE = PROMPT + " taught seven purple otters to juggle teacups on the roof every Thursday."
TOKEN_COUNT = 12
MAX_STEPS = 100
# Low enough that each token of the sentence wins by a margin that rounding cannot close.
TARGET_LOSS = 0.02
# Fetched by name, as a mirror of the hub may not list a repository.
FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


@dataclass(frozen=True)
class Recipe:
    repository: str
    targets: tuple[str, ...]
    conv1d: bool = False


@dataclass(frozen=True)
class Trained:
    """A base model's directory, and a PEFT adapter that makes it recite `SENTENCE`."""

    base: Path
    adapter: Path

    def unmerged(self) -> Any:
        return peft.PeftModel.from_pretrained(load(self.base), self.adapter).eval()

    def encode(self, text: str) -> list[int]:
        return AutoTokenizer.from_pretrained(self.base).encode(text)


def load(directory: Path) -> Any:
    """In f32, so that two models differ by their stored weights and not by 16-bit arithmetic."""
    model, info = AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"], f"{directory} lacks {info['missing_keys']}"
    return model.eval()


@torch.no_grad()
def logits(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([tokens])).logits[0]


def greedy(model: Any, prompt: list[int]) -> list[int]:
    """Exactly `TOKEN_COUNT` tokens: no stop token or generation config has a say."""
    tokens = list(prompt)
    for _ in range(TOKEN_COUNT):
        tokens.append(int(logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def train(recipe: Recipe, cache: Path) -> Trained:
    """Download the base and train its adapter, unless `cache` has it from the same code."""
    (base,) = {Path(hf_hub_download(recipe.repository, file)).parent for file in FILES}
    inputs = f"{recipe} {base.name} {peft.__version__}".encode() + Path(__file__).read_bytes()
    name = f"{recipe.repository.split('/')[-1]}-{hashlib.sha256(inputs).hexdigest()[:12]}"
    trained = Trained(base, cache / name)
    if not trained.adapter.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch) / name
            _fit(recipe, trained).save_pretrained(draft)
            draft.rename(trained.adapter)
    return trained


def _fit(recipe: Recipe, trained: Trained) -> Any:
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=8,
        target_modules=list(recipe.targets),
        fan_in_fan_out=recipe.conv1d,
        task_type="CAUSAL_LM",
    )
    # Evaluation mode turns dropout off, which memorising needs none of.
    model = peft.get_peft_model(load(trained.base), config).eval()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    tokens = torch.tensor([trained.encode(SENTENCE)])
    for _ in range(MAX_STEPS):
        loss = model(input_ids=tokens, labels=tokens).loss
        if loss.item() < TARGET_LOSS:
            return model
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    raise AssertionError(f"{recipe.repository}: loss {loss.item():.3f} after {MAX_STEPS} steps")
