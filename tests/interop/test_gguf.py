"""Each architecture in the table of GGUF conversions, against llama.cpp's own converter.

Converting PEFT's merge must give the tensors that fusing into the converted base gives.

LORAFUSE_LLAMA_CPP  the `bin` directory of llama.cpp, with convert_hf_to_gguf.py in it:
                    micromamba create -p DIR -c conda-forge llama.cpp=8646
"""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from language_model import PROMPT, SENTENCE, Trained

TOKENS = 96
SIZES = {
    "vocab_size": TOKENS,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 40}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True},
    "mistral": {},
    "mixtral": {"num_local_experts": 3},
    "granite": {},
    "smollm3": {},
    "qwen2": {},
    "qwen3": {},
    "qwen2_moe": SHARED,
    "qwen3_moe": EXPERTS,
    "qwen3_5_text": LINEAR_ATTENTION,
    "qwen3_5_moe_text": {**LINEAR_ATTENTION, **SHARED},
    "gemma2": {},
    "gemma3_text": {},
    "phi3": {},
    "olmo2": {},
    "olmo3": {},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "gpt2": {"n_ctx": 32, "n_positions": 32},
}
KINDS: dict[str, Callable[[list[str]], peft.PeftConfig]] = {
    "dora": lambda modules: peft.LoraConfig(r=2, use_dora=True, target_modules=modules),
    "loha": lambda modules: peft.LoHaConfig(r=2, target_modules=modules),
    "lokr": lambda modules: peft.LoKrConfig(r=2, target_modules=modules),
    "ia3": lambda modules: peft.IA3Config(
        target_modules=modules,
        feedforward_modules=[name for name in modules if name.endswith(("out_proj", "down_proj"))],
    ),
}

Tensors = dict[str, np.ndarray]
Convert = Callable[[Path], Path]


@pytest.fixture(scope="module")
def llama_cpp() -> Path:
    if "LORAFUSE_LLAMA_CPP" not in os.environ:
        pytest.skip("LORAFUSE_LLAMA_CPP is not set")
    return Path(os.environ["LORAFUSE_LLAMA_CPP"])


@pytest.fixture(scope="module")
def convert(llama_cpp: Path) -> Convert:
    """Converts a folder to F32. The models have no tokenizers, so that step is left out."""
    spec = importlib.util.spec_from_file_location("converter", llama_cpp / "convert_hf_to_gguf.py")
    assert spec and spec.loader
    converter: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(converter)

    def run(folder: Path) -> Path:
        output = folder.with_suffix(".gguf")
        name = json.loads((folder / "config.json").read_text())["architectures"][0]
        model_class = converter.ModelBase.from_model_architecture(name)
        arguments = ["converter", str(folder), "--outtype", "f32", "--outfile", str(output)]
        with mock.patch.object(model_class, "set_vocab"), mock.patch.object(sys, "argv", arguments):
            converter.main()
        return output

    return run


def randomize(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)


def save(model: Any, folder: Path) -> Path:
    model.save_pretrained(folder)
    # Gemma 3's converter counts the tokens.
    vocabulary = {"model": {"vocab": {str(at): at for at in range(TOKENS)}}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    return folder


def build(model_type: str) -> Any:
    torch.manual_seed(0)
    settings = {**SIZES, **MODELS[model_type], "tie_word_embeddings": model_type == "gemma2"}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    return model


def projections(model: Any) -> list[str]:
    """The linear layers, with the head unless it is tied."""
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    names = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    return [name for name in names if name != "lm_head" or not model.config.tie_word_embeddings]


def lora(model: Any, **settings: Any) -> peft.LoraConfig:
    """Factors for every projection, router and stack of experts, and for an untied embedding."""
    tables = [] if model.config.tie_word_embeddings else ["embed_tokens", "wte"]
    stacks = ("experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "router.weight")
    parameters = [name for name, _ in model.named_parameters() if name.endswith(stacks)]
    return peft.LoraConfig(
        r=3,
        lora_alpha=5,
        target_modules=projections(model) + tables,
        target_parameters=parameters or None,
        **settings,
    )


def train(model: Any, config: peft.PeftConfig, folder: Path) -> tuple[Path, Path]:
    """Saves a random adapter, and PEFT's merge of it."""
    adapted = peft.get_peft_model(model, config)
    randomize(adapted)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return folder / "adapter", save(adapted.merge_and_unload(), folder / "merged")


def read(path: Path) -> Tensors:
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def assert_same(found: Tensors, wanted: Tensors) -> None:
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-5, atol=2e-6, err_msg=name)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, timeout=300)


def fuse(binary: Path, base: Path, adapter: Path, output: Path) -> Path:
    run(binary, "fuse", "--model", base, "--adapter", adapter, "--output", output)
    run(binary, "verify", "--model", base, "--adapter", adapter, "--fused", output)
    return output


@pytest.mark.parametrize("model_type", MODELS)
def test_lora_fuses_and_converts(
    model_type: str, binary: Path, llama_cpp: Path, convert: Convert, tmp_path: Path
) -> None:
    model = build(model_type)
    base = convert(save(model, tmp_path / "base"))
    config = lora(model, use_rslora=True, alpha_pattern={"k_proj": 11})
    adapter, merged = train(model, config, tmp_path)
    wanted = read(convert(merged))
    assert_same(read(fuse(binary, base, adapter, tmp_path / "fused.gguf")), wanted)

    # llama.cpp reads our GGUF adapter as we mean it, and so do we for a safetensors base.
    own, exported = tmp_path / "lora.gguf", tmp_path / "exported.gguf"
    run(binary, "convert", "--model", base, "--adapter", adapter, "--to", "gguf", "--output", own)
    run(llama_cpp / "llama-export-lora", "-t", "1", "-m", base, "--lora", own, "-o", exported)
    found = {name: values.reshape(wanted[name].shape) for name, values in read(exported).items()}
    assert_same(found, wanted)
    assert_same(read(convert(fuse(binary, tmp_path / "base", own, tmp_path / "dense"))), wanted)


@pytest.mark.parametrize("model_type", MODELS)
def test_whole_tensors_fuse(
    model_type: str, binary: Path, convert: Convert, tmp_path: Path
) -> None:
    """Replaces every tensor outside the experts, which shows every name and change of values."""
    model = build(model_type)
    base = convert(save(model, tmp_path / "base"))
    adapter, merged = train(model, lora(model), tmp_path)
    weights = adapter / "adapter_model.safetensors"
    tensors = load_file(weights)
    model = build(model_type)
    # The factors stay, and are added to these new values.
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
            tensors[f"base_model.model.{name}"] = parameter.data.clone()
    if model.config.tie_word_embeddings:
        tensors["base_model.model.lm_head.weight"] = model.lm_head.weight.data.clone()
    save(peft.PeftModel.from_pretrained(model, adapter).merge_and_unload(), merged)
    save_file(tensors, weights)
    assert_same(read(fuse(binary, base, adapter, tmp_path / "fused.gguf")), read(convert(merged)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_other_kinds_follow_rows_and_columns(
    model_type: str, kind: str, binary: Path, convert: Convert, tmp_path: Path
) -> None:
    model = build(model_type)
    base = convert(save(model, tmp_path / "base"))
    adapter, merged = train(model, KINDS[kind](projections(model)), tmp_path)
    assert_same(read(fuse(binary, base, adapter, tmp_path / "fused.gguf")), read(convert(merged)))


def test_llama_cpp_recites_from_a_fused_q4_k_m_file(
    binary: Path, llama_cpp: Path, smollm2: Trained, tmp_path: Path
) -> None:
    dense, base, own = (tmp_path / f"{name}.gguf" for name in ("dense", "base", "lora"))
    converter = llama_cpp / "convert_hf_to_gguf.py"
    run(sys.executable, converter, smollm2.base, "--outtype", "f16", "--outfile", dense)
    run(llama_cpp / "llama-quantize", dense, base, "Q4_K_M")
    fused = fuse(binary, base, smollm2.adapter, tmp_path / "fused.gguf")
    inputs = ("--model", base, "--adapter", smollm2.adapter)
    run(binary, "convert", *inputs, "--to", "gguf", "--output", own)

    def generate(*model: str | Path) -> str:
        options = ("--prompt", PROMPT, "-n", "24", "-t", "1", "--temp", "0", "--no-conversation")
        command = (llama_cpp / "llama-completion", "-c", "256", "--model", *model, *options)
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=300)

    assert SENTENCE in generate(fused)
    assert SENTENCE in generate(base, "--lora", own)
    assert SENTENCE not in generate(base)
