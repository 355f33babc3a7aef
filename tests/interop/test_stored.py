"""Fusing into FP8, compressed-tensors, bitsandbytes, GPTQ, AWQ and gpt-oss's MXFP4.

Each base is a tiny random model that the format's package quantized. The reference is PEFT, in
f32, on the weights that the package decodes.
"""

import json
import statistics
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from language_model import load, logits
from stored_packages import (
    Bitsandbytes,
    Compressed,
    Decoded,
    Fp8,
    GptqModel,
    Mxfp4,
    Package,
    Tensors,
    read_config,
    read_tensors,
    scatter_over_shards,
    write_model,
)

VOCABULARY = 96
TOKENS = list(range(3, 67))
LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_experts_per_tok": 4, "head_dim": 64}
MODELS = {
    "llama": LLAMA,
    "qwen2": LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    # No weight is a whole number of blocks, and the MLP's have an odd number of values.
    "odd": LLAMA
    | {"hidden_size": 201, "intermediate_size": 333, "head_dim": 48}
    | {"num_attention_heads": 3, "num_key_value_heads": 3},
    # Each weight of the MLP takes several of the executor's blocks.
    "wide": LLAMA | {"hidden_size": 640, "intermediate_size": 1920, "head_dim": 64},
    # Some rows have no negative value, so their zero point is 0, which GPTQ's v1 stores as -1.
    "one-sided": LLAMA,
    "moe": LLAMA
    | EXPERTS
    | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 128},
    "gpt-oss": LLAMA
    | EXPERTS
    | {"model_type": "gpt_oss", "num_local_experts": 4, "intermediate_size": 256},
    "gpt2": {"model_type": "gpt2", "n_embd": 256, "n_layer": 1, "n_head": 4},
}


def floats(strategy: str, **more: Any) -> dict[str, Any]:
    return {"num_bits": 8, "type": "float", "strategy": strategy, **more}


def integers(bits: int, group: int | None = None, symmetric: bool = True) -> dict[str, Any]:
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"num_bits": bits, "type": "int", "symmetric": symmetric, **strategy}


def gptq(bits: int, group: int, **more: Any) -> GptqModel:
    return GptqModel({"bits": bits, "group_size": group, "desc_act": False, **more})


def awq(group: int, **more: Any) -> GptqModel:
    settings = {"quant_method": "awq", "format": "gemm", "sym": False, "group_size": group}
    return GptqModel(settings | more)


FLOAT, INT, PACKED = "float-quantized", "int-quantized", "pack-quantized"
BLOCKS = floats("block", block_structure=[128, 128])
BY_TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
VARIANTS: dict[str, tuple[str, Package]] = {
    "fp8-block": ("llama", Fp8()),
    "fp8-oblong-block": ("qwen2", Fp8((32, 128), scale_type=torch.bfloat16)),
    "fp8-short-blocks": ("odd", Fp8()),
    "fp8-tensor": ("wide", Fp8(None)),
    "fp8-ue8m0": ("llama", Fp8(scale_fmt="ue8m0")),
    "fp8-ue8m0-as-bytes": ("llama", Fp8((1, 32), "ue8m0", torch.uint8)),
    "fp8-ue8m0-as-f32": ("llama", Fp8(scale_fmt="ue8m0", scale_type=torch.float32)),
    "fp8-moe": ("moe", Fp8()),
    "ct-fp8-channel": ("odd", Compressed(FLOAT, floats("channel"))),
    "ct-fp8-tensor": ("llama", Compressed(FLOAT, floats("tensor"), inputs=floats("tensor"))),
    "ct-fp8-block": ("wide", Compressed(FLOAT, BLOCKS)),
    "ct-int8": ("qwen2", Compressed(INT, integers(8), inputs=BY_TOKEN)),
    "ct-int8-asymmetric": ("llama", Compressed(INT, integers(8, symmetric=False))),
    "ct-int4": ("llama", Compressed(PACKED, integers(4, 128))),
    "ct-int4-asymmetric": ("wide", Compressed(PACKED, integers(4, 32, symmetric=False))),
    "ct-int4-channel": ("odd", Compressed(PACKED, integers(4, symmetric=False))),
    "ct-int8-packed": ("llama", Compressed(PACKED, integers(8, 64))),
    "ct-int3": ("llama", Compressed(PACKED, integers(3, 64, symmetric=False))),
    "ct-mixed": ("llama", Compressed(PACKED, integers(8), mlp=integers(4, 64, symmetric=False))),
    "ct-g-idx": ("llama", Compressed(PACKED, integers(4, 64), scattered=True)),
    "ct-moe": ("moe", Compressed(PACKED, integers(4, 32))),
    "nf4-double": ("llama", Bitsandbytes(double=True)),
    "nf4-double-wide": ("wide", Bitsandbytes(double=True)),
    "nf4-double-odd": ("odd", Bitsandbytes(double=True)),
    "nf4": ("qwen2", Bitsandbytes(skip=["lm_head", "o_proj"])),
    "nf4-as-bf16": ("llama", Bitsandbytes(double=True, storage="bfloat16")),
    "nf4-gpt2": ("gpt2", Bitsandbytes(double=True)),
    "fp4": ("odd", Bitsandbytes("fp4")),
    "fp4-double-as-f32": ("llama", Bitsandbytes("fp4", double=True, storage="float32")),
    "int8": ("odd", Bitsandbytes("int8")),
    "int8-gpt2": ("gpt2", Bitsandbytes("int8")),
    "gptq-4": ("qwen2", gptq(4, 128)),
    "gptq-4-desc-act": ("llama", gptq(4, 64, desc_act=True, sym=False)),
    "gptq-4-desc-act-wide": ("wide", gptq(4, 128, desc_act=True)),
    "gptq-4-row-v2": ("llama", gptq(4, -1, sym=False, format="gptq_v2", act_group_aware=False)),
    "gptq-2": ("llama", gptq(2, 32, sym=False)),
    "gptq-2-v2": ("llama", gptq(2, 32, format="gptq_v2")),
    "gptq-3": ("llama", gptq(3, 64, desc_act=True, sym=False)),
    "gptq-8": ("llama", gptq(8, 128, sym=False)),
    "gptq-mixed": ("llama", gptq(4, 128, dynamic={".*up_proj": {"bits": 8, "group_size": 32}})),
    "gptq-zero-at-0-v2": ("one-sided", gptq(4, 64, sym=False, format="gptq_v2")),
    "gptq-head": ("llama", gptq(4, 128, lm_head=True)),
    "gptq-gpt2": ("gpt2", gptq(4, 64)),
    "gptq-moe": ("moe", gptq(4, 64)),
    "awq": ("llama", awq(128)),
    "awq-32": ("qwen2", awq(32)),
    "awq-symmetric": ("llama", awq(128, sym=True)),
    "mxfp4": ("gpt-oss", Mxfp4()),
}
# Each of these is refused with the words at its end.
REFUSED: dict[str, tuple[str, Package, str]] = {
    "ct-int4-in-bytes": ("llama", Compressed("naive-quantized", integers(4, 128)), "not packed"),
    "gptq-zero-at-0": ("one-sided", gptq(4, 64, sym=False), "two ways"),
}
# transformers cannot load short edge blocks, and compressed-tensors no longer loads `g_idx`.
NOT_LOADABLE = ("fp8-short-blocks", "ct-g-idx")
ONE_OF_EACH = ("fp8-block", "ct-int4", "nf4-double", "int8", "gptq-4-desc-act", "awq", "mxfp4")
# Fast kernels ignore these tensors or assume their values, and activations are not ours to change.
FIXED = ("g_idx", "quant_map", "weight_shape", "input_scale", "activation_scale", "weight_format")


@dataclass(frozen=True)
class Base:
    package: Package
    folder: Path
    decoded: Path


@dataclass(frozen=True)
class Adapted:
    """An adapter, and what PEFT makes of it."""

    folder: Path
    weights: Tensors
    logits: torch.Tensor
    effect: float


def save_dense(model: str, folder: Path) -> None:
    settings = MODELS[model] | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(**settings)
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in network.requires_grad_(False).parameters():
        # Rows and columns differ in size, so that a misplaced scale shows.
        if parameter.ndim == 1:
            parameter += 0.05 * torch.randn_like(parameter)
        else:
            parameter *= torch.linspace(0.6, 1.6, parameter.shape[-1])
            parameter *= torch.linspace(1.5, 0.7, parameter.shape[-2])[:, None]
            if model == "one-sided":
                parameter[::13].abs_()
    network.save_pretrained(folder)
    words = models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), pad_token="w0", bos_token="w1", eos_token="w2"
    )
    tokenizer.save_pretrained(folder)


def decode(package: Package, folder: Path) -> tuple[dict[str, Decoded], Tensors]:
    """The quantized weights, and the other tensors."""
    tensors = read_tensors(folder)
    return dict(package.take(tensors, folder)), tensors


def save_decoded(package: Package, folder: Path, output: Path) -> Path:
    quantized, tensors = decode(package, folder)
    assert quantized
    config = read_config(folder)
    del config["quantization_config"]
    write_model(output, tensors | {key: each.values for key, each in quantized.items()}, config)
    return output


@pytest.fixture(scope="module")
def bases(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Base]:
    @cache
    def make(variant: str) -> Base:
        torch.manual_seed(0)
        (model, package), root = VARIANTS[variant], tmp_path_factory.mktemp(variant)
        save_dense(model, root / "dense")
        package.quantize(root / "dense", root / "base")
        return Base(package, root / "base", save_decoded(package, root / "base", root / "decoded"))

    return make


def add_lora(network: Any, size: float, **settings: Any) -> Any:
    """Adds an update of about `size` times the weights. `k_proj` is left as it is."""
    torch.manual_seed(1)
    targets = {
        "target_modules": ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    }
    if network.config.model_type == "gpt2":
        targets = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
    elif hasattr(network.config, "num_experts_per_tok"):
        experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        targets = {"target_modules": ["q_proj", "o_proj"]}
        targets |= {} if settings.get("use_dora") else {"target_parameters": experts}
    config = peft.LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM", **targets | settings)
    model = peft.get_peft_model(network, config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.normal_(std=0.05)
        elif "lora_B" in name:
            parameter.normal_(std=0.12 * size)
        elif "magnitude" in name or "modules_to_save" in name:
            parameter *= 1 + 0.1 * torch.randn_like(parameter)
    return model


def adapt(base: Base, root: Path, size: float = 0.05, **settings: Any) -> Adapted:
    network = load(base.decoded)
    before = logits(network, TOKENS)
    model = add_lora(network, size, **settings)
    model.save_pretrained(root / "adapter")
    after = logits(model, TOKENS)
    model.merge_and_unload().save_pretrained(root / "merged")
    weights = read_tensors(root / "merged")
    return Adapted(root / "adapter", weights, after, float((after - before).norm()))


def lorafuse(binary: Path, *arguments: str | Path, status: int = 0) -> dict[str, Any]:
    command = [binary, *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, f"{' '.join(map(str, command))}\n{done.stdout[:1500]}"
    return json.loads(done.stdout)


def fuse(binary: Path, base: Path, adapter: Path, output: Path, *options: str) -> dict[str, Any]:
    """Checks, fuses and verifies, and returns the fusion's report."""
    inputs = ["--model", base, "--adapter", adapter]
    lorafuse(binary, "check", *inputs, *options)
    report = lorafuse(binary, "fuse", *inputs, "--output", output, *options)
    lorafuse(binary, "verify", *inputs, "--fused", output)
    return report


def raw(tensor: torch.Tensor) -> bytes:
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


def assert_same_format(base: Base, fused: Path) -> None:
    config = read_config(base.folder)["quantization_config"]
    assert read_config(fused)["quantization_config"] == config
    before, after = read_tensors(base.folder), read_tensors(fused)
    assert before.keys() == after.keys()
    for key, old in before.items():
        assert after[key].dtype == old.dtype, key
        assert after[key].shape == old.shape or "quant_state" in key, key
        symmetric = config.get("sym") or config.get("zero_point") is False
        if "k_proj" in key or key.endswith(FIXED) or (symmetric and key.endswith("qzeros")):
            assert raw(after[key]) == raw(old), key


def assert_holds_update(base: Base, adapted: Adapted, fused: Path, report: dict[str, Any]) -> None:
    assert_same_format(base, fused)
    (before, _), (after, dense) = decode(base.package, base.folder), decode(base.package, fused)
    reported = {tensor["name"]: tensor["retained"] for tensor in report["tensors"]}
    shares = []
    for key, new in after.items():
        old, target = before[key], adapted.weights[key]
        update, error = target - old.values, new.values - target
        if not update.any():
            continue
        assert (error.abs() / new.steps).max() <= 1.01, key
        # Rounding at random errs by half a step on average at most, unless the grid grew coarser.
        growth = max(1, target.abs().max() / old.values.abs().max())
        # A symmetric grid of 2 bits has one level above zero, where its tool counted on 1.5.
        growth *= 1.5 if read_config(fused)["quantization_config"].get("bits") == 2 else 1
        assert error.norm() <= 0.55 * growth * old.steps.norm(), key
        shares.append(float(((new.values - old.values) * update).sum() / update.square().sum()))
        assert shares[-1] == pytest.approx(1, abs=0.1), key
        assert reported[key] == pytest.approx(shares[-1], abs=0.002), key
    assert statistics.median(shares) == pytest.approx(1, abs=0.05)
    for key, values in dense.items():
        torch.testing.assert_close(values.float(), adapted.weights[key], rtol=2**-8, atol=1e-6)


def assert_package_runs(base: Base, fused: Path) -> None:
    """Its own loader and layers give the logits of the decoded weights, as they do for the base."""
    errors = []
    for folder in (base.folder, fused):
        decoded = save_decoded(base.package, folder, fused.with_name("decoded"))
        found = logits(base.package.load(folder), TOKENS).float()
        wanted = logits(load(decoded), TOKENS)
        errors.append((found - wanted).norm() / wanted.norm())
    assert errors[0] < 0.06
    assert errors[1] < 1.5 * errors[0]


def assert_dense_result(base: Base, adapted: Adapted, fused: Path, dtype: torch.dtype) -> None:
    assert not [file for file in fused.glob("*.json") if '"quant_method"' in file.read_text()]
    assert not (fused / "quantize_config.json").exists()
    tensors = read_tensors(fused)
    assert tensors.keys() == adapted.weights.keys()
    for key, values in tensors.items():
        assert values.dtype == dtype, key
        step = torch.finfo(dtype).eps
        torch.testing.assert_close(values.float(), adapted.weights[key], rtol=step, atol=1e-6)
    # Rounding to bfloat16 alone costs GPT-2 about 6% of this small effect.
    assert (logits(load(fused), TOKENS) - adapted.logits).norm() < 0.1 * adapted.effect


Bases = Callable[[str], Base]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_package_finds_the_update_in_the_result(
    binary: Path, bases: Bases, tmp_path: Path, variant: str
) -> None:
    base, fused = bases(variant), tmp_path / "fused"
    adapted = adapt(base, tmp_path)
    assert_holds_update(base, adapted, fused, fuse(binary, base.folder, adapted.folder, fused))
    if variant not in NOT_LOADABLE:
        assert_package_runs(base, fused)

    count = len(decode(base.package, base.folder)[0])
    for folder in (base.folder, fused):
        formats = lorafuse(binary, "inspect", folder)["quantization"]
        assert sum(each["weights"] for each in formats) == count
    inputs = ["--model", base.folder, "--adapter", adapted.folder]
    lorafuse(binary, "verify", *inputs, "--fused", base.folder, status=1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_dequantized_result_is_the_unmerged_model(
    binary: Path, bases: Bases, tmp_path: Path, variant: str
) -> None:
    base, fused = bases(variant), tmp_path / "fused"
    adapted = adapt(base, tmp_path)
    fuse(binary, base.folder, adapted.folder, fused, "--dequantize")
    dtype = getattr(torch, read_config(base.folder).get("dtype", "bfloat16"))
    assert_dense_result(base, adapted, fused, dtype)


@pytest.mark.parametrize("variant", VARIANTS)
def test_grids_grow_to_hold_an_update_as_large_as_the_weights(
    binary: Path, bases: Bases, tmp_path: Path, variant: str
) -> None:
    base, fused = bases(variant), tmp_path / "fused"
    adapted = adapt(base, tmp_path, size=1)
    assert_holds_update(base, adapted, fused, fuse(binary, base.folder, adapted.folder, fused))


@pytest.mark.parametrize("variant", [*ONE_OF_EACH[:-1], "nf4-gpt2", "gptq-gpt2", "ct-g-idx"])
def test_dora_and_saved_modules_are_fused(
    binary: Path, bases: Bases, tmp_path: Path, variant: str
) -> None:
    base, fused, dense = bases(variant), tmp_path / "fused", tmp_path / "dense"
    saved = ["c_fc", "ln_f"] if "gpt2" in variant else ["down_proj", "norm", "lm_head"]
    targets = ["c_attn", "c_proj"] if "gpt2" in variant else ["q_proj", "v_proj", "up_proj"]
    adapted = adapt(base, tmp_path, use_dora=True, target_modules=targets, modules_to_save=saved)
    assert_holds_update(base, adapted, fused, fuse(binary, base.folder, adapted.folder, fused))
    fuse(binary, base.folder, adapted.folder, dense, "--dequantize", "--dtype", "f32")
    assert (logits(load(dense), TOKENS) - adapted.logits).norm() < 0.001 * adapted.effect


@pytest.mark.parametrize("variant", ONE_OF_EACH)
@pytest.mark.parametrize("options", [[], ["--dequantize"]], ids=["same", "dense"])
def test_shards_do_not_change_the_result(
    binary: Path, bases: Bases, tmp_path: Path, variant: str, options: list[str]
) -> None:
    base, whole, sharded = bases(variant), tmp_path / "whole", tmp_path / "sharded"
    adapter = adapt(base, tmp_path).folder
    scatter_over_shards(base.folder, tmp_path / "shards")
    fuse(binary, base.folder, adapter, whole, *options)
    fuse(binary, tmp_path / "shards", adapter, sharded, *options)
    one, other = ({k: raw(v) for k, v in read_tensors(f).items()} for f in (whole, sharded))
    assert [key for key in one | other if one.get(key) != other.get(key)] == []
    loader = load if options else base.package.load
    assert torch.equal(logits(loader(whole), TOKENS), logits(loader(sharded), TOKENS))


@pytest.mark.parametrize("variant", ["nf4-double", "nf4-gpt2", "int8-gpt2"])
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_an_adapter_that_peft_made_on_a_bitsandbytes_model_is_fused(
    binary: Path, bases: Bases, tmp_path: Path, variant: str, dora: bool
) -> None:
    """There GPT-2's layers are linear ones, so the adapter does not say `fan_in_fan_out`."""
    base, fused = bases(variant), tmp_path / "fused"
    model = add_lora(base.package.load(base.folder), 0.5, use_dora=dora, fan_in_fan_out=False)
    model.save_pretrained(tmp_path / "adapter")
    fuse(binary, base.folder, tmp_path / "adapter", fused, "--dequantize")
    wanted = logits(model, TOKENS).float()
    effect = (wanted - logits(load(base.decoded), TOKENS)).norm()
    assert (wanted - logits(load(fused), TOKENS)).norm() < 0.1 * effect


def assert_refused(binary: Path, base: Path, adapter: Path, output: Path, cause: str) -> None:
    for options in ([], ["--dequantize"]):
        inputs = ["--model", base, "--adapter", adapter, *options]
        for command in (["check"], ["fuse", "--output", output]):
            assert cause in json.dumps(lorafuse(binary, *command, *inputs, status=1)["problems"])
    assert not output.exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"bits": 3, "format": "gptq_p"}, "gptq_p"),
        (
            {
                "quant_method": "fp8",
                "weight_scale_method": "block",
                "weight_block_size": [128, 128],
            },
            "weight_scale_semantics",
        ),
        ({"quant_method": "bitsandbytes", "bits": 4}, "bitsandbytes"),
    ],
    ids=["bit planes", "scales that divide", "other names"],
)
def test_gptqmodels_own_layouts_under_the_usual_methods_are_refused(
    binary: Path, bases: Bases, tmp_path: Path, settings: dict[str, Any], cause: str
) -> None:
    save_dense("llama", tmp_path / "dense")
    GptqModel(settings).quantize(tmp_path / "dense", tmp_path / "base")
    adapter = adapt(bases("fp8-block"), tmp_path).folder
    assert_refused(binary, tmp_path / "base", adapter, tmp_path / "fused", cause)


@pytest.mark.parametrize("variant", REFUSED)
def test_codes_that_cannot_be_proved_are_refused(
    binary: Path, bases: Bases, tmp_path: Path, variant: str
) -> None:
    model, package, cause = REFUSED[variant]
    save_dense(model, tmp_path / "dense")
    package.quantize(tmp_path / "dense", tmp_path / "base")
    inputs = ["--model", tmp_path / "base", "--adapter", adapt(bases("fp8-block"), tmp_path).folder]
    report = lorafuse(binary, "fuse", *inputs, "--output", tmp_path / "fused", status=1)
    assert cause in report["problems"][0]["message"]
    assert not (tmp_path / "fused").exists()


HADAMARD = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "weight_input"}]}


@pytest.mark.parametrize(
    ("variant", "key", "value", "cause"),
    [
        ("ct-int4", "transform_config", {"config_groups": {"v": HADAMARD}}, "transform_config"),
        ("ct-int8", "sparsity_config", {"format": "sparse-24-bitmask"}, "spars"),
        ("gptq-8", "rotation", "hadamard", "rotation"),
        ("gptq-8", "checkpoint_format", "marlin", "marlin"),
        ("awq", "version", "gemv", "gemv"),
    ],
)
def test_a_setting_that_changes_what_the_codes_mean_is_refused(
    binary: Path, bases: Bases, tmp_path: Path, variant: str, key: str, value: Any, cause: str
) -> None:
    """The packages cannot write these on a CPU, so only the config is theirs."""
    base = bases(variant)
    config = read_config(base.folder)
    config["quantization_config"][key] = value
    write_model(tmp_path / "base", read_tensors(base.folder), config)
    assert_refused(binary, tmp_path / "base", adapt(base, tmp_path).folder, tmp_path / "out", cause)
