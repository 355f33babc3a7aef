"""PEFT and mlx-lm load adapters of a lower rank, pruned blends and extracted adapters.

The references are torch's exact SVD, PEFT's own `add_weighted_adapter`, and the tuned model itself.
"""

import json
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft
import pytest
import torch
import transformers

from test_convert import SIZES, TOKENS, in_torch, make_base, make_peft, run_mlx, run_peft


def lorafuse(binary: Path, *arguments: object) -> Any:
    done = subprocess.run([binary, *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def load(model: Any, adapter: Path, name: str = "default") -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(model, adapter, adapter_name=name).eval()


def updates(model: Any, name: str = "default") -> dict[str, torch.Tensor]:
    return {
        path.removeprefix("base_model.model."): layer.get_delta_weight(name).detach().double()
        for path, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer) and name in layer.r
    }


def distance(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("size", [("--rank", 3), ("--energy", 0.8)])
def test_a_smaller_adapter_is_the_truncated_svd(
    binary: Path, tmp_path: Path, model_type: str, size: tuple[str, float]
) -> None:
    base, out = make_base(tmp_path, model_type), tmp_path / "out"
    varied = {"rank_pattern": {"down_proj": 2, "c_fc": 2}}
    adapter = make_peft(base, "adapter", "all-linear", r=8, **varied)
    convert = ["convert", "--adapter", adapter, "--model", base, *size]
    report = lorafuse(binary, *convert, "--to", "peft", "--output", out)
    whole, cut = (updates(load(in_torch(base), it)) for it in (adapter, out))
    assert [it["module"] for it in report["approximations"]] == sorted(whole)
    for module in report["approximations"]:
        u, s, vt = torch.linalg.svd(whole[module["module"]], full_matrices=False)
        rank, shares = module["rank"], s.square().cumsum(0) / s.square().sum()
        assert distance(cut[module["module"]], u[:, :rank] * s[:rank] @ vt[:rank]) < 1e-4
        assert module["kept"] == pytest.approx(float(shares[rank - 1]), abs=1e-6)
        assert size[0] == "--rank" or rank == int((shares < size[1]).sum()) + 1

    lorafuse(binary, *convert, "--to", "mlx", "--output", tmp_path / "mlx")
    effect = run_peft(base, (out, 1)) - run_peft(base)
    assert distance(run_mlx(base, tmp_path / "mlx") - run_mlx(base), effect) < 1e-2


@pytest.mark.parametrize(("width", "allowed"), [(32, 1e-4), (320, None)])
def test_ties_is_pefts(binary: Path, tmp_path: Path, width: int, allowed: float | None) -> None:
    base = make_base(
        tmp_path, "llama", hidden_size=width, head_dim=width // 4, intermediate_size=width + 64
    )
    parts = {
        make_peft(base, "one", ["q_proj", "up_proj"], r=4): 0.7,
        make_peft(base, "two", ["up_proj", "down_proj"], r=6, lora_alpha=3): -1.3,
        make_peft(base, "three", ["up_proj"], r=3): 1.0,
    }
    flags = [f"--adapter={path}:{weight}" for path, weight in parts.items()]
    flags += ["--method=ties", "--density=0.4", "--to=peft", f"--output={tmp_path / 'out'}"]
    assert lorafuse(binary, "convert", *flags)["rank"] == 6

    model = load(in_torch(base), tmp_path / "out")
    for path in parts:
        model.load_adapter(path, adapter_name=path.name)
    names, weights = [path.name for path in parts], list(parts.values())
    options = {"combination_type": "ties_svd", "density": 0.4, "svd_full_matrices": False}
    model.add_weighted_adapter(names, weights, "cut", **options)
    model.add_weighted_adapter(names, weights, "whole", svd_rank=width, **options)
    ours, theirs, whole = (updates(model, name) for name in ("default", "cut", "whole"))
    assert ours.keys() == theirs.keys()
    for module, update in ours.items():
        if allowed:
            assert distance(update, theirs[module]) < allowed
        assert distance(update, whole[module]) < 1.01 * distance(theirs[module], whole[module])


def test_dare_keeps_a_share_of_the_values_and_rescales_them(binary: Path, tmp_path: Path) -> None:
    base, out = make_base(tmp_path, "llama"), tmp_path / "out"
    adapter = make_peft(base, "adapter", ["up_proj"], r=4)
    flags = ["--method=dare", "--density=0.25", "--rank=32", "--to=peft", f"--output={out}"]
    lorafuse(binary, "convert", f"--adapter={adapter}:0.5", *flags)
    whole, pruned = (updates(load(in_torch(base), it)) for it in (adapter, out))
    for module, update in whole.items():
        is_kept = pruned[module].abs() > update.abs()
        assert distance(pruned[module], 2 * update * is_kept) < 1e-4
        assert is_kept.double().mean() == pytest.approx(0.25, abs=0.03)


@torch.no_grad()
def fine_tune(model: Any) -> None:
    """Changes every parameter, and each matrix by a rank of 2."""
    torch.manual_seed(5)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            *stack, rows, cols = parameter.shape
            parameter += 0.02 * torch.randn(*stack, rows, 2) @ torch.randn(*stack, 2, cols)
        else:
            parameter += 0.05 * torch.randn_like(parameter)


@torch.no_grad()
def logits(model: Any) -> np.ndarray:
    inputs = {"input_ids": torch.tensor(TOKENS)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return model.eval()(**inputs).logits.numpy()


def check_extraction(
    binary: Path, base: Path, open_as: Callable[[Path], Any], prepare: Any = lambda model: model
) -> Any:
    """PEFT unmerged, and lorafuse's fusion, both give the tuned model back."""
    tuned, adapter, fused = (base.parent / name for name in ("tuned", "extracted", "fused"))
    model = prepare(open_as(base))
    before = logits(model)
    fine_tune(model)
    model.save_pretrained(tuned)
    effect = logits(model) - before
    flags = ["--model", base, "--tuned", tuned, "--rank", 4, "--output", adapter]
    report = lorafuse(binary, "extract", *flags)
    assert report["least_kept"] > 0.9999

    assert distance(logits(load(prepare(open_as(base)), adapter)) - before, effect) < 1e-3
    lorafuse(binary, "fuse", "--adapter", adapter, "--output", fused)
    assert distance(logits(open_as(fused)) - before, effect) < 1e-3
    return report


DECODERS = ["llama", "gpt2", "gpt_neox", "phi", "qwen2", "gemma3_text", "gemma3", "mistral3"]


@pytest.mark.parametrize("model_type", [*DECODERS, "mixtral", "qwen3_moe"])
def test_an_extracted_adapter_gives_the_tuned_model(
    binary: Path, tmp_path: Path, model_type: str
) -> None:
    check_extraction(binary, make_base(tmp_path, model_type), in_torch)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_few_changed_experts_at_their_own_ranks(
    binary: Path, tmp_path: Path, model_type: str
) -> None:
    base, tuned, adapter = make_base(tmp_path, model_type), tmp_path / "tuned", tmp_path / "out"
    model = in_torch(base)
    before, layer = logits(model), model.model.layers[1]
    with torch.no_grad():
        for weight, rank in (
            (layer.mlp.experts.gate_up_proj[1], 2),
            (layer.self_attn.v_proj.weight, 3),
        ):
            weight += 0.05 * torch.randn(len(weight), rank) @ torch.randn(rank, weight.shape[1])
    model.save_pretrained(tuned)
    flags = ["--model", base, "--tuned", tuned, "--energy", 0.99999, "--output", adapter]
    assert lorafuse(binary, "extract", *flags)["rank"] == 3
    assert distance(logits(load(in_torch(base), adapter)) - before, logits(model) - before) < 1e-3


OTHERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "bert": (transformers.AutoModelForMaskedLM, {}),
    "t5": (transformers.AutoModelForSeq2SeqLM, {"d_ff": 48, "num_decoder_layers": 2}),
    "opt": (transformers.AutoModelForCausalLM, {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "lfm2": (transformers.AutoModelForCausalLM, {"layer_types": ["conv", "full_attention"]}),
    "gpt_oss": (transformers.AutoModelForCausalLM, {"num_local_experts": 4}),
}


def make_other(folder: Path, model_type: str, auto: Any, **fields: Any) -> Path:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | fields)
    auto.from_config(config).save_pretrained(folder / "base")
    return folder / "base"


@pytest.mark.parametrize("model_type", OTHERS)
def test_other_layers_are_saved_whole(binary: Path, tmp_path: Path, model_type: str) -> None:
    auto, fields = OTHERS[model_type]
    base = make_other(tmp_path, model_type, auto, **fields)
    assert check_extraction(binary, base, auto.from_pretrained)["whole"]


@pytest.mark.parametrize("model_type", ["llama", "bert", "roberta", "distilbert"])
def test_a_new_classifier_follows(binary: Path, tmp_path: Path, model_type: str) -> None:
    is_decoder = model_type == "llama"
    auto = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForMaskedLM
    base = make_other(tmp_path, model_type, auto, tie_word_embeddings=True)

    def open_as(folder: Path) -> Any:
        labels = {"num_labels": 3} if folder == base else {}
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder, **labels)

    check_extraction(binary, base, open_as)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "fused")
    assert config.architectures[0].endswith("ForSequenceClassification") and config.num_labels == 3


@pytest.mark.parametrize("is_tied", [False, True])
def test_new_tokens_follow(binary: Path, tmp_path: Path, is_tied: bool) -> None:
    def resized(model: Any) -> Any:
        model.resize_token_embeddings(53, mean_resizing=False)
        return model

    base = make_base(tmp_path, "llama", tie_word_embeddings=is_tied)
    report = check_extraction(binary, base, in_torch, resized)
    assert any("resize_token_embeddings(53)" in warning for warning in report["warnings"])
    assert in_torch(tmp_path / "fused").config.tie_word_embeddings == is_tied


def test_a_tied_table_stays_tied_and_the_folder_loads_alone(binary: Path, tmp_path: Path) -> None:
    base = make_base(tmp_path, "llama", tie_word_embeddings=True)
    report = check_extraction(binary, base, in_torch)
    assert in_torch(tmp_path / "fused").config.tie_word_embeddings
    expected, adapter = logits(in_torch(tmp_path / "tuned")), tmp_path / "extracted"
    for auto in peft.AutoPeftModelForCausalLM, peft.AutoPeftModel:
        assert distance(logits(auto.from_pretrained(adapter)), expected) < 1e-4
    merged = load(in_torch(base), adapter).merge_and_unload()
    assert distance(logits(merged), expected) > 0.1
    assert any("would add twice" in warning for warning in report["warnings"])
