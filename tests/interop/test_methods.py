"""PEFT's other methods, with each of their options, on small random models.

Each adapter is saved by PEFT. Its fusion must give the outputs of the unmerged model, and `verify`
must accept both that fusion and PEFT's own merge.
"""

import copy
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import pytest
import torch
import transformers
from peft.tuners.boft import layer as boft_layer
from safetensors.torch import load_file, save_file

TOKENS = torch.arange(3, 27).reshape(2, 12)
LINEAR = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
CONV1D = {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}
KERNELS = {"target_modules": ["wide", "point"]}
SCHEDULE = {"init_r": 6, "target_r": 2, "lora_alpha": 20, "total_step": 4, "tinit": 1, "tfinal": 1}


class Convolutions(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wide = torch.nn.Conv2d(4, 8, (2, 3), padding=1)
        self.point = torch.nn.Conv2d(8, 6, 1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        images = torch.sin(tokens.reshape(1, 4, 6, 1) * torch.arange(1, 6))
        result: torch.Tensor = self.point(self.wide(images).tanh())
        return result

    def save_pretrained(self, folder: Path) -> None:
        folder.mkdir()
        save_file(self.state_dict(), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text("{}")


def llama(layers: int = 2) -> Any:
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=40,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_bias=True,
        tie_word_embeddings=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def gpt2() -> Any:
    config = transformers.AutoConfig.for_model(
        "gpt2", vocab_size=40, n_embd=32, n_layer=2, n_head=4, n_positions=16
    )
    return transformers.AutoModelForCausalLM.from_config(config)


Case = tuple[Callable[[], Any], Callable[..., Any], dict[str, Any]]
OFT = {"oft_block_size": 8}
PISSA = {"init_lora_weights": "pissa", "r": 3, "lora_alpha": 5}
OLORA = {**PISSA, "init_lora_weights": "olora"}
PATTERNS = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"o_proj": 1}}
CASES: dict[str, Case] = {
    "adalora": (llama, peft.AdaLoraConfig, SCHEDULE),
    "adalora-unread-fields": (llama, peft.AdaLoraConfig, {**SCHEDULE, "use_rslora": True}),
    "adalora-conv1d": (gpt2, peft.AdaLoraConfig, {**SCHEDULE, **CONV1D}),
    "adalora-convolution": (Convolutions, peft.AdaLoraConfig, {**SCHEDULE, **KERNELS}),
    "oft": (llama, peft.OFTConfig, OFT),
    "oft-adjusted-size": (llama, peft.OFTConfig, {"oft_block_size": 13, "bias": "oft_only"}),
    "oft-cayley": (
        llama,
        peft.OFTConfig,
        {"r": 1, "oft_block_size": 0, "use_cayley_neumann": False},
    ),
    "oft-shared": (llama, peft.OFTConfig, {**OFT, "block_share": True}),
    "oft-coft": (llama, peft.OFTConfig, {**OFT, "coft": True, "eps": 0.3}),
    "oft-coft-shared": (
        llama,
        peft.OFTConfig,
        {**OFT, "coft": True, "eps": 0.3, "block_share": True},
    ),
    **{
        f"oft-{terms}-terms": (llama, peft.OFTConfig, {**OFT, "num_cayley_neumann_terms": terms})
        for terms in (2, 3, 4, 7)
    },
    "oft-embedding": (llama, peft.OFTConfig, {**OFT, "target_modules": ["embed_tokens"]}),
    "oft-convolution": (Convolutions, peft.OFTConfig, {"oft_block_size": 4, **KERNELS}),
    "boft": (llama, peft.BOFTConfig, {"boft_block_size": 4}),
    "boft-counted": (llama, peft.BOFTConfig, {"boft_block_size": 0, "boft_block_num": 16}),
    "boft-3-factors": (llama, peft.BOFTConfig, {"boft_n_butterfly_factor": 3}),
    "boft-4-factors": (
        llama,
        peft.BOFTConfig,
        {"boft_block_size": 2, "boft_n_butterfly_factor": 4},
    ),
    "boft-convolution": (Convolutions, peft.BOFTConfig, {"boft_n_butterfly_factor": 2, **KERNELS}),
    "vera": (llama, peft.VeraConfig, {"r": 12}),
    "vera-conv1d": (gpt2, peft.VeraConfig, {"r": 12, **CONV1D}),
    "hra": (llama, peft.HRAConfig, {"r": 4}),
    "hra-orthogonal": (llama, peft.HRAConfig, {"r": 4, "apply_GS": True}),
    "hra-convolution": (Convolutions, peft.HRAConfig, {"r": 4, **KERNELS}),
    "miss": (llama, peft.MissConfig, {"r": 7}),
    "miss-mini": (llama, peft.MissConfig, {"r": 7, "init_weights": "mini", "mini_r": 4}),
    "miss-bat": (llama, peft.MissConfig, {"r": 8, "init_weights": "bat"}),
    "hira": (llama, peft.HiraConfig, {"r": 4, "rank_pattern": {"v_proj": 2}}),
    "hira-conv1d": (gpt2, peft.HiraConfig, {"r": 4, **CONV1D}),
    "hira-embedding": (llama, peft.HiraConfig, {"r": 4, "target_modules": ["embed_tokens"]}),
    "hira-convolution": (Convolutions, peft.HiraConfig, {"r": 4, **KERNELS}),
    "ln-tuning": (llama, peft.LNTuningConfig, {"target_modules": None}),
    "ln-tuning-biases": (gpt2, peft.LNTuningConfig, {"target_modules": ["ln_1", "ln_f"]}),
    "ln-tuning-head": (llama, peft.LNTuningConfig, {"target_modules": ["lm_head", "mlp"]}),
    "pissa-embedding": (llama, peft.LoraConfig, {**PISSA, "target_modules": ["embed_tokens"]}),
    "pissa-past-the-size": (
        llama,
        peft.LoraConfig,
        {**PISSA, "r": 20, "target_modules": ["v_proj"]},
    ),
    "pissa": (llama, peft.LoraConfig, PISSA),
    "pissa-patterns": (llama, peft.LoraConfig, {**PISSA, **PATTERNS}),
    "pissa-conv1d": (gpt2, peft.LoraConfig, {**PISSA, **CONV1D}),
    "olora": (llama, peft.LoraConfig, OLORA),
    "olora-patterns": (llama, peft.LoraConfig, {**OLORA, **PATTERNS}),
    "olora-conv1d": (gpt2, peft.LoraConfig, {**OLORA, **CONV1D}),
}
# These change one of a tied embedding and head, which PEFT's merge leaves tied.
WRONG_IN_PEFT = {"oft-embedding", "hira-embedding", "pissa-embedding", "ln-tuning-head"}


@pytest.fixture(autouse=True)
def butterflies_without_cuda(monkeypatch: pytest.MonkeyPatch) -> None:
    """Without its CUDA kernel, which only builds block-diagonal matrices, BOFT has one factor."""

    class Kernel:
        @staticmethod
        def forward(factors: torch.Tensor) -> list[torch.Tensor]:
            return [torch.stack([torch.block_diag(*blocks) for blocks in factors])]

    monkeypatch.setattr(boft_layer, "get_fbd_cuda", lambda: Kernel)


def perturb(model: Any, size: float) -> None:
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)


def outputs(model: Any) -> torch.Tensor:
    with torch.no_grad():
        result = model.eval()(TOKENS)
    values: torch.Tensor = getattr(result, "logits", result)
    return values


def load(like: Any, folder: Path) -> Any:
    if not isinstance(like, Convolutions):
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = Convolutions()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model


def run(binary: Path, verb: str, folder: Path, *flags: str | Path) -> str:
    inputs: list[str | Path] = ["--model", folder / "base", "--adapter", folder / "adapter"]
    done = subprocess.run([binary, verb, *inputs, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stderr


def adapt(case: Case, folder: Path, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    """Saves a base and an adapter, and returns the base and the unmerged model."""
    torch.manual_seed(0)
    make, config, options = case
    base = make()
    perturb(base, 0.1)
    base.to(dtype).save_pretrained(folder / "base")
    model = peft.get_peft_model(
        copy.deepcopy(base), config(**{"target_modules": LINEAR, **options})
    )
    perturb(model, 0.1)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return base, model


def assert_behaves_like(found: Any, unmerged: Any, base: Any) -> None:
    expected = outputs(unmerged)
    effect = (expected - outputs(base)).abs().max()
    assert (expected - outputs(found)).abs().max() < 1e-3 * effect


@pytest.mark.parametrize("name", CASES)
def test_a_fusion_behaves_like_the_unmerged_model(binary: Path, name: str, tmp_path: Path) -> None:
    base, model = adapt(CASES[name], tmp_path)
    run(binary, "fuse", tmp_path, "--output", tmp_path / "fused")
    assert_behaves_like(load(base, tmp_path / "fused"), model, base)
    run(binary, "verify", tmp_path, "--fused", tmp_path / "fused")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", sorted(CASES.keys() - WRONG_IN_PEFT))
def test_verify_accepts_pefts_merge(
    binary: Path, name: str, dtype: torch.dtype, tmp_path: Path
) -> None:
    _, model = adapt(CASES[name], tmp_path, dtype)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    run(binary, "verify", tmp_path, "--fused", tmp_path / "merged")


def test_pruned_adalora_fuses_and_is_saved_as_lora(binary: Path, tmp_path: Path) -> None:
    base, model = adapt((llama, peft.AdaLoraConfig, {**SCHEDULE, "target_r": 1}), tmp_path)
    for step in range(1, 5):
        model(TOKENS, labels=TOKENS).loss.backward()
        model.base_model.update_and_allocate(step)
        model.zero_grad()
    model.save_pretrained(tmp_path / "adapter")
    assert not all(any(mask) for mask in model.peft_config["default"].rank_pattern.values())
    assert "warning" not in run(binary, "fuse", tmp_path, "--output", tmp_path / "fused")
    assert_behaves_like(load(base, tmp_path / "fused"), model, base)

    run(binary, "convert", tmp_path, "--to", "peft", "--output", tmp_path / "lora")
    converted = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "lora")
    assert_behaves_like(converted, model, base)


def test_adalora_on_convolutions_is_saved_as_lora(binary: Path, tmp_path: Path) -> None:
    base, model = adapt(CASES["adalora-convolution"], tmp_path)
    run(binary, "convert", tmp_path, "--to", "peft", "--output", tmp_path / "lora")
    converted = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "lora")
    assert_behaves_like(converted, model, base)


@pytest.mark.parametrize("name", ["pissa", "olora"])
def test_a_residual_base_takes_the_factors_as_lora(binary: Path, name: str, tmp_path: Path) -> None:
    base, model = adapt(CASES[name], tmp_path)
    copy.deepcopy(model).unload().save_pretrained(tmp_path / "base")
    flags = ["--ignore-config-field", "init_lora_weights"]
    run(binary, "fuse", tmp_path, *flags, "--output", tmp_path / "fused")
    assert_behaves_like(load(base, tmp_path / "fused"), model, base)


def test_the_remedy_for_replicated_layers_works(binary: Path, tmp_path: Path) -> None:
    options = {"layer_replication": [[0, 2], [1, 2]]}
    base, model = adapt((llama, peft.LoraConfig, options), tmp_path)
    deeper = llama(layers=3)
    weights = base.state_dict()
    deeper.load_state_dict(
        {key: weights[key.replace("layers.2.", "layers.1.")] for key in deeper.state_dict()}
    )
    deeper.save_pretrained(tmp_path / "base")
    flags = ["--ignore-config-field", "layer_replication"]
    run(binary, "fuse", tmp_path, *flags, "--output", tmp_path / "fused")
    assert_behaves_like(load(base, tmp_path / "fused"), model, deeper)
