"""Bases that torch.save wrote give results that act, in transformers, as the unmerged model."""

import json
import subprocess
from pathlib import Path
from typing import Any

import peft
import pytest
import safetensors.torch
import torch
import transformers

Tensors = dict[str, torch.Tensor]

TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5]])
SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
# The class, its config, and the modules to adapt.
MODELS: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "gpt2": ("GPT2LMHeadModel", SIZES, ["c_attn", "c_proj"]),
    "llama": ("LlamaForCausalLM", SIZES | {"intermediate_size": 24}, ["q_proj", "down_proj"]),
    "bert": ("BertForMaskedLM", SIZES | {"intermediate_size": 24}, ["query", "value"]),
    "t5": ("T5ForConditionalGeneration", T5, ["q", "wo"]),
}


def run(binary: Path, *arguments: str | Path) -> Any:
    done = subprocess.run([binary, *arguments, "--json"], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def read_all(folder: Path) -> Tensors:
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def save_base(name: str, folder: Path, is_zip: bool = True, is_sharded: bool = False) -> Any:
    """As old checkpoints are: tied tensors under every name, transposed strides, and no flag."""
    class_name, settings, _ = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings, architectures=[class_name]))
    for parameter in model.parameters():
        values = torch.randn(parameter.shape) * 0.3
        parameter.data = values.t().contiguous().t()
    config = json.loads(model.config.to_json_string())
    config.pop("tie_word_embeddings", None)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))

    state = model.state_dict()
    files = {"pytorch_model.bin": state}
    if is_sharded:
        places = {key: f"pytorch_model-0000{1 + ('.0.' in key)}-of-00002.bin" for key in state}
        files = {
            file: {k: state[k] for k in state if places[k] == file} for file in places.values()
        }
        index = {"metadata": {"total_size": 1}, "weight_map": places}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    for file, tensors in files.items():
        torch.save(tensors, folder / file, _use_new_zipfile_serialization=is_zip)
    return model_class


def load(model_class: Any, folder: Path) -> Any:
    model, info = model_class.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    return model.eval()


@torch.no_grad()
def logits(model: Any) -> torch.Tensor:
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **more).logits


def fuse_and_compare(binary: Path, name: str, folder: Path, config: Any, **form: bool) -> Any:
    """Saves a base in this form, adapts it, fuses, and loads the result in transformers."""
    base, adapter, output = folder / "base", folder / "adapter", folder / "fused"
    model_class = save_base(name, base, **form)
    # transformers no longer reads the legacy format, so it gets the same weights in a zip.
    save_base(name, folder / "zip", **(form | {"is_zip": True}))
    original = load(model_class, folder / "zip")
    before = logits(original)
    unmerged = peft.get_peft_model(original, config).eval()
    for parameter in unmerged.parameters():
        if parameter.requires_grad:
            parameter.data = torch.randn(parameter.shape) * 0.3
    unmerged.save_pretrained(adapter, save_embedding_layers=False)
    inputs = ["--model", base, "--adapter", adapter]
    run(binary, "check", *inputs)
    run(binary, "fuse", *inputs, "--output", output)
    run(binary, "verify", *inputs, "--fused", output)
    assert not list(output.glob("*.bin*"))
    fused = load(model_class, output)
    assert (logits(unmerged) - before).abs().max() > 0.01
    torch.testing.assert_close(logits(fused), logits(unmerged), atol=1e-4, rtol=1e-4)
    return fused


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_the_result_acts_as_the_unmerged_model_and_stores_what_transformers_would(
    binary: Path, tmp_path: Path, name: str, is_zip: bool, is_sharded: bool
) -> None:
    config = peft.LoraConfig(r=2, target_modules=MODELS[name][2], fan_in_fan_out=name == "gpt2")
    fused = fuse_and_compare(binary, name, tmp_path, config, is_zip=is_zip, is_sharded=is_sharded)
    fused.save_pretrained(tmp_path / "own", save_original_format=False)
    assert read_all(tmp_path / "fused").keys() == read_all(tmp_path / "own").keys()
    assert run(binary, "inspect", tmp_path / "base")["tied"] == (name != "llama")


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["c_attn"], "trainable_token_indices": [3, 9]}, True),
        ({"target_modules": ["wte"]}, False),
        ({"target_modules": ["lm_head"]}, False),
    ],
)
def test_a_change_to_a_tied_tensor_reaches_the_names_that_it_did_in_peft(
    binary: Path, tmp_path: Path, options: dict[str, Any], stays_tied: bool
) -> None:
    fused = fuse_and_compare(binary, "gpt2", tmp_path, peft.LoraConfig(r=2, **options))
    assert (fused.lm_head.weight is fused.transformer.wte.weight) == stays_tied


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [True, False])
def test_every_view_and_type_comes_out_as_torch_reads_it(
    binary: Path, tmp_path: Path, is_zip: bool, protocol: int
) -> None:
    torch.manual_seed(0)
    flat = torch.randn(3_000_000)
    noted = torch.randn(3)
    noted.note = "an attribute"
    tensors = {
        "layer.weight": flat[5:17].view(3, 4),
        "same": flat[5:17].view(3, 4),
        # Larger than one piece of a copy, which then ends inside a row.
        "transposed": flat[7 : 7 + 1501 * 1003].view(1501, 1003).t(),
        "columns": flat.view(1000, 3000)[:, 11:900:3],
        "channels_last": flat[:360].view(3, 4, 5, 6).permute(0, 3, 1, 2),
        "expanded": flat[9:14].expand(4, 5),
        "scalar": flat[77],
        "empty": flat[:0].view(0, 4),
        "parameter": torch.nn.Parameter(torch.randn(2, 3)),
        "noted": noted,
    }
    types = "float16 bfloat16 float64 int64 int32 int16 int8 uint8 bool uint16 float8_e4m3fn"
    for name in types.split():
        tensors[name] = (torch.rand(5, 3) * 9).floor().to(getattr(torch, name))[1:].t()
    base, adapter, output = tmp_path / "base", tmp_path / "adapter", tmp_path / "fused"
    base.mkdir()
    adapter.mkdir()
    options = {"_use_new_zipfile_serialization": is_zip, "pickle_protocol": protocol}
    torch.save(tensors, base / "pytorch_model.bin", **options)
    a, b = torch.randn(4, 2).t(), torch.randn(3, 2)
    factors = {"base_model.model.layer.lora_A.weight": a, "base_model.model.layer.lora_B.weight": b}
    torch.save(factors, adapter / "adapter_model.bin", **options)
    peft.LoraConfig(r=2, lora_alpha=2, target_modules=["layer"]).save_pretrained(adapter)

    run(binary, "fuse", "--model", base, "--adapter", adapter, "--output", output)
    got = read_all(output)
    torch.testing.assert_close(got.pop("layer.weight"), tensors.pop("layer.weight") + b @ a)
    assert got.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert got[name].dtype == tensor.dtype, name
        assert torch.equal(got[name].double(), tensor.double()), name
