"""`fuse --quantize` gives what each format's own tool gives, in every family that it knows."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import peft
import pytest
import tokenizers
import torch
import transformers
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.tuner.utils import linear_to_lora_layers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import wide_models

TABLES = (Path(__file__).resolve().parents[2] / "src/family/quantizing.rs").read_text()
MLX_TYPES = re.findall(r'"(\w+)"', "".join(re.findall(r"types: &\[[^]]*]", TABLES)))
FP8_TYPES = re.findall(r'"(\w+)"', "".join(re.findall(r"FP8_TYPES: [^;]*", TABLES)))
CONVERTED_FIRST = {
    *("deepseek_v3", "deepseek_v32", "ernie4_5_moe", "falcon_h1", "glm4_moe_lite", "gpt2"),
    *("granitemoe", "lfm2_moe", "mellum", "minimax_m2", "nemotron_h", "qwen3_5_moe", "qwen3_moe"),
    "qwen3_next",
}
TOKENS = [[3, 14, 15, 92, 65, 35, 89, 79]]

Arrays = dict[str, mx.array]


def run(binary: Path, command: str, base: Path, adapter: Path, *flags: object) -> Any:
    """The command's report."""
    line = [binary, command, "--json", "--model", base, "--adapter", adapter, *flags]
    return json.loads(subprocess.run(list(map(str, line)), capture_output=True).stdout)


def succeed(binary: Path, command: str, base: Path, adapter: Path, *flags: object) -> None:
    report = run(binary, command, base, adapter, *flags)
    assert report["ok"], report


def parameters(model: Any) -> Arrays:
    return dict(tree_flatten(model.parameters()))


def make_mlx_adapter(base: Path, folder: Path, keys: list[str] | None = None) -> Path:
    """Random factors on the last layer of a model, for these of its modules or else for all."""
    model, _ = utils.load_model(base)
    model.freeze()
    settings = {"rank": 4, "scale": 2.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(model, 1, settings)
    mx.random.seed(0)
    trained = tree_flatten(model.trainable_parameters())
    factors = {name: mx.random.normal(it.shape) * 0.05 for name, it in trained}
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), factors)
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def convert_without_quantizing(base: Path, folder: Path) -> Path:
    model, config = utils.load_model(base)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    return folder


def assert_same_arrays(got: Arrays, wanted: Arrays) -> None:
    assert sorted(got) == sorted(wanted)
    for name, array in wanted.items():
        assert got[name].dtype == array.dtype, name
        assert mx.array_equal(got[name], array), name


def assert_quantizes_as_mlx_lm(
    binary: Path, base: Path, adapter: Path, folder: Path, mode: str, bits: int, group: int
) -> None:
    """Compares with what mlx-lm makes of a fusion that was never rounded, bit for bit."""
    name = ["mxfp4"] if mode == "mxfp4" else [f"{bits}bit", "--group-size", str(group)]
    succeed(binary, "fuse", base, adapter, "--quantize", *name, "--output", folder / "ours")
    succeed(binary, "verify", base, adapter, "--fused", folder / "ours")
    succeed(binary, "fuse", base, adapter, "--dtype", "f32", "--output", folder / "exact")
    exact, config = utils.quantize_model(*utils.load_model(folder / "exact"), group, bits, mode)
    ours, our_config = utils.load_model(folder / "ours")

    got = parameters(ours)
    wanted = {name: it.astype(got.get(name, it).dtype) for name, it in parameters(exact).items()}
    # mlx-lm adds 1 to some norms as it loads them, in their own type.
    assert_same_arrays(
        {name: it for name, it in got.items() if it.ndim > 1},
        {name: it for name, it in wanted.items() if it.ndim > 1},
    )
    assert mx.float32 not in {it.dtype for name, it in got.items() if name.endswith("scales")}
    for field in ["quantization", "quantization_config"]:
        assert our_config[field] == {
            key: {"mode": "affine"} | value if isinstance(value, dict) else value
            for key, value in config[field].items()
        }


@pytest.mark.parametrize("model_type", MLX_TYPES)
def test_mlx_lm_loads_the_layers_that_it_would_have_quantized(
    binary: Path, tmp_path: Path, model_type: str
) -> None:
    base = tmp_path / "base"
    wide_models.save_for_mlx_lm(model_type, base)
    converted = convert_without_quantizing(base, tmp_path / "converted")
    adapter = make_mlx_adapter(converted, tmp_path / "adapter")
    assert_quantizes_as_mlx_lm(binary, converted, adapter, tmp_path / "a", "affine", 4, 64)

    if model_type in CONVERTED_FIRST:
        assert "has to convert" in str(run(binary, "check", base, adapter, "--quantize=4bit"))
    else:
        assert_quantizes_as_mlx_lm(binary, base, adapter, tmp_path / "b", "affine", 4, 64)


@pytest.mark.parametrize(
    ("mode", "bits", "group"),
    [("affine", *it) for it in [(2, 32), (3, 128), (5, 64), (6, 32), (8, 128)]]
    + [("mxfp4", 4, 32)],
)
@pytest.mark.parametrize("model_type", ["granite", "mixtral"])
def test_every_mlx_format(
    binary: Path, tmp_path: Path, model_type: str, mode: str, bits: int, group: int
) -> None:
    wide_models.save_for_mlx_lm(model_type, tmp_path / "base")
    adapter = make_mlx_adapter(tmp_path / "base", tmp_path / "adapter")
    assert_quantizes_as_mlx_lm(binary, tmp_path / "base", adapter, tmp_path, mode, bits, group)


def test_it_replaces_mlx_lms_two_commands(binary: Path, tmp_path: Path) -> None:
    base, fused, theirs, ours = (tmp_path / name for name in ["base", "fused", "theirs", "ours"])
    # Small Qwen3 models store their tied head.
    model = wide_models.build("qwen3", tie_word_embeddings=True)
    model.save_pretrained(base)
    weights = {name: mx.array(it.float().numpy()) for name, it in model.state_dict().items()}
    weights = {name: it.astype(mx.bfloat16) for name, it in weights.items()}
    mx.save_safetensors(str(base / "model.safetensors"), weights, {"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(wide_models.AS_RELEASED | config))
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(base)
    adapter = make_mlx_adapter(base, tmp_path / "adapter", ["self_attn.v_proj", "mlp.down_proj"])

    for line in [
        ["fuse", "--model", base, "--adapter-path", adapter, "--save-path", fused],
        ["convert", "--hf-path", fused, "--mlx-path", theirs, "-q"],
    ]:
        subprocess.run([sys.executable, "-m", "mlx_lm", *map(str, line)], check=True)
    succeed(binary, "fuse", base, adapter, "--quantize", "4bit", "--output", ours)

    got, wanted = (mx.load(str(it / "model.safetensors")) for it in [ours, theirs])
    assert sorted(got) == sorted(wanted)
    untouched = [name for name in wanted if not re.search(r"1\.\w+\.(v|down)_proj", name)]
    assert_same_arrays({it: got[it] for it in untouched}, {it: wanted[it] for it in untouched})

    def logits(folder: Path, adapter: Path | None = None) -> mx.array:
        model = utils.load(str(folder), adapter_path=adapter and str(adapter))[0]
        return model(mx.array(TOKENS)).astype(mx.float32)

    unmerged = logits(base, adapter)
    our_error, their_error = (mx.linalg.norm(logits(it) - unmerged) for it in [ours, theirs])
    assert our_error < 1.1 * their_error


def make_peft_adapter(model: Any, folder: Path) -> Any:
    """Saves random factors for the second layer's attention. Returns the adapted model."""
    linear = [name for name, it in model.named_modules() if type(it) is torch.nn.Linear]
    targets = [name for name in linear if re.search(r"\.1\..*att", name)]
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    )
    adapted.save_pretrained(folder)
    return adapted


def keep_fp8_without_a_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    """Makes transformers quantize and load as it does on a GPU. It then cannot run the model."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)


def load_whole(model_class: Any, folder: Path, **options: Any) -> Any:
    model, notes = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(notes.values()), notes
    return model


@pytest.mark.parametrize("model_type", FP8_TYPES)
def test_transformers_loads_the_layers_that_it_would_have_quantized(
    binary: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, model_type: str
) -> None:
    base, adapter, ours, exact = (tmp_path / it for it in ["base", "adapter", "ours", "exact"])
    model = wide_models.build(model_type)
    model.save_pretrained(base)
    make_peft_adapter(model, adapter)
    succeed(binary, "fuse", base, adapter, "--quantize", "fp8", "--output", ours)
    succeed(binary, "verify", base, adapter, "--fused", ours)
    succeed(binary, "fuse", base, adapter, "--dtype", "f32", "--output", exact)

    keep_fp8_without_a_gpu(monkeypatch)
    settings = transformers.FineGrainedFP8Config()
    wanted = type(model).from_pretrained(exact, quantization_config=settings).state_dict()
    got = load_whole(type(model), ours).state_dict()
    dense = type(model).from_pretrained(exact).state_dict()
    assert set(got) <= set(wanted)
    for name, tensor in wanted.items():
        # transformers leaves a weight with short tiles dense, with scales that mean nothing.
        if name.endswith("_scale_inv") and any(it % 128 for it in wanted[name[:-10]].shape[-2:]):
            assert name not in got
        elif name.endswith("_scale_inv"):
            torch.testing.assert_close(got[name], tensor, rtol=3e-7, atol=0)
        elif got[name].dtype == torch.float8_e4m3fn:
            # Zero has two codes, and a value may lie midway between two. So a code may differ from
            # transformers', but may not be further from the exact value.
            scales = wanted[f"{name}_scale_inv"].repeat_interleave(128, -1)
            position = dense[name].double() / scales.repeat_interleave(128, -2)
            own, theirs = ((it.double() - position).abs() for it in (got[name], tensor))
            # The weight and its update are each rounded to f32 on a grid that reaches 448.
            assert (own <= theirs + 2e-6 * position.abs() + 1e-4).all(), name
        else:
            assert torch.equal(got[name], tensor.to(got[name].dtype)), name


@pytest.mark.parametrize("width", [128, 192])
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen3_moe"])
def test_transformers_runs_fp8_like_the_unmerged_model(
    binary: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, model_type: str, width: int
) -> None:
    base, adapter, ours = (tmp_path / it for it in ["base", "adapter", "ours"])
    model = wide_models.build(model_type, intermediate_size=width, moe_intermediate_size=width)
    model.save_pretrained(base)
    before = model(torch.tensor(TOKENS)).logits.float()
    unmerged = make_peft_adapter(model, adapter)(torch.tensor(TOKENS)).logits.float()
    succeed(binary, "fuse", base, adapter, "--quantize", "fp8", "--output", ours)

    settings = transformers.FineGrainedFP8Config(dequantize=True)
    got = load_whole(type(model), ours, quantization_config=settings)(torch.tensor(TOKENS)).logits
    assert (got - unmerged).norm() < 0.2 * (before - unmerged).norm()

    keep_fp8_without_a_gpu(monkeypatch)
    mlp = load_whole(type(model), ours).model.layers[0].mlp
    assert any(it.dtype == torch.float8_e4m3fn for it in mlp.parameters()) == (width == 128)
