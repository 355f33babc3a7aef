"""diffusers loads what lorafuse writes for image models, and gives the unmerged model's output."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

import image_models
from image_models import CLIP_G, FAMILIES, Family, Tensors

DENOISER = "model.diffusion_model."


def run(binary: Path, *arguments: Any) -> Any:
    line = [binary, *map(str, arguments), "--json"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def fuse(binary: Path, model: Path, adapter: Any, output: Path) -> Path:
    inputs = ["--model", model, "--adapter", adapter]
    run(binary, "fuse", *inputs, "--output", output)
    run(binary, "verify", *inputs, "--fused", output)
    return output


def saved(path: Path, tensors: Tensors, prefix: str = "") -> Path:
    save_file({prefix + key: value.contiguous() for key, value in tensors.items()}, path)
    return path


def differences(tensors: Tensors) -> Tensors:
    """ComfyUI's adapter that adds these tensors."""

    def key_of(key: str) -> str:
        if key.endswith(".bias"):
            return key.removesuffix("bias") + "diff_b"
        return key.removesuffix(".weight") + ".diff"

    return {key_of(key): value for key, value in tensors.items()}


def weights_and_changes(family: Family) -> tuple[Any, Tensors, Tensors, Tensors]:
    torch.manual_seed(0)
    model = family.build()
    weights = model.state_dict()
    torch.testing.assert_close(family.convert(model, family.original(weights)), dict(weights))
    changes = {key: torch.randn_like(value) for key, value in weights.items()}
    return model, weights, changes, {key: weights[key] + changes[key] for key in weights}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_tensor_is_found_under_its_other_name(
    binary: Path, tmp_path: Path, name: str
) -> None:
    family = FAMILIES[name]
    model, weights, changes, wanted = weights_and_changes(family)
    model.save_pretrained(tmp_path / "folder")
    file = saved(tmp_path / "base.safetensors", family.original(weights))
    for base in (tmp_path / "folder", file):
        assert run(binary, "inspect", base)["family"] == name

    adapter = differences(family.original(changes))
    adapter_file = saved(tmp_path / "one.safetensors", adapter, "diffusion_model.")
    folder = fuse(binary, tmp_path / "folder", adapter_file, tmp_path / "out")
    torch.testing.assert_close(dict(type(model).from_pretrained(folder).state_dict()), wanted)

    adapter_file = saved(tmp_path / "other.safetensors", differences(changes), "transformer.")
    file = fuse(binary, file, adapter_file, tmp_path / "out.safetensors")
    torch.testing.assert_close(family.convert(model, load_file(file)), wanted)


def test_every_tensor_of_open_clip_is_found(binary: Path, tmp_path: Path) -> None:
    model, weights, changes, wanted = weights_and_changes(CLIP_G)
    base = saved(tmp_path / "base.safetensors", CLIP_G.original(weights))
    adapter = saved(tmp_path / "lora.safetensors", differences(changes), "text_encoder_2.")
    file = fuse(binary, base, adapter, tmp_path / "out.safetensors")
    torch.testing.assert_close(CLIP_G.convert(model, load_file(file)), wanted)


def image(pipeline: Any) -> Any:
    options = {"num_inference_steps": 2, "height": 8, "width": 8, "output_type": "pt"}
    if isinstance(pipeline, diffusers.FluxPipeline):
        options["max_sequence_length"] = 8
    return pipeline("a cat", generator=torch.Generator().manual_seed(1), **options).images


@dataclass(frozen=True)
class Adapted:
    kind: Any
    family: Family
    denoiser: str
    base: Path
    adapter: Path

    def load(self, folder: Path | None = None, adapter: Path | None = None, **parts: Any) -> Any:
        pipeline = self.kind.from_pretrained(folder or self.base, **parts)
        if adapter is not None:
            pipeline.load_lora_weights(adapter.parent, weight_name=adapter.name)
        return pipeline

    def assert_acts_unmerged(self, pipeline: Any, adapter: Path | None = None) -> None:
        wanted = image(self.load(adapter=adapter or self.adapter))
        assert (wanted - image(self.load())).abs().max() > 0.01
        torch.testing.assert_close(image(pipeline), wanted, rtol=0, atol=1e-4)


@pytest.fixture(scope="module", params=["SD1.5", "SD1.5 with DoRA", "FLUX.1"])
def adapted(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Adapted:
    """A pipeline, and an adapter that diffusers saved, whose alphas are not its ranks."""
    torch.manual_seed(0)
    work, name = tmp_path_factory.mktemp("pipeline"), request.param.split()[0]
    if name == "FLUX.1":
        pipeline, denoiser = image_models.flux_pipeline(work), "transformer"
        targets = ["to_q", "to_v", "add_k_proj", "proj_mlp", "proj_out", "norm_out.linear"]
    else:
        pipeline, denoiser = image_models.stable_diffusion(work), "unet"
        targets = ["to_q", "to_v", "to_out.0", "proj_in", "conv1", "conv"]
    pipeline.save_pretrained(work / "base", max_shard_size="100KB")
    # diffusers drops kohya's factors for CLIP's attention unless `out_proj` is among them.
    in_clip = ["q_proj", "v_proj", "out_proj", "fc1"]
    is_dora = "DoRA" in request.param
    configs = {
        denoiser: LoraConfig(
            r=4, lora_alpha=6, rank_pattern={"to_v": 2}, target_modules=targets, use_dora=is_dora
        ),
        "text_encoder": LoraConfig(r=2, lora_alpha=5, target_modules=in_clip),
    }
    layers = {}
    for component, config in configs.items():
        model = getattr(pipeline, component)
        model.add_adapter(config)
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                if "lora_" in key:
                    parameter += 0.1 * torch.randn_like(parameter)
        layers[f"{component}_lora_layers"] = get_peft_model_state_dict(model)
        layers[f"{component}_lora_adapter_metadata"] = config.to_dict()
    type(pipeline).save_lora_weights(work / "lora", **layers)
    adapter = work / "lora/pytorch_lora_weights.safetensors"
    return Adapted(type(pipeline), FAMILIES[name], denoiser, work / "base", adapter)


def test_a_fused_pipeline_acts_unmerged(binary: Path, tmp_path: Path, adapted: Adapted) -> None:
    folder = fuse(binary, adapted.base, adapted.adapter.parent, tmp_path / "out")
    adapted.assert_acts_unmerged(adapted.load(folder))


def test_a_fused_single_file_acts_unmerged(
    binary: Path, tmp_path: Path, adapted: Adapted, monkeypatch: pytest.MonkeyPatch
) -> None:
    base = adapted.load()
    denoiser = getattr(base, adapted.denoiser)
    tensors = {DENOISER + k: v for k, v in adapted.family.original(denoiser.state_dict()).items()}
    is_flux = adapted.denoiser == "transformer"
    prefix = "text_encoders.clip_l.transformer." if is_flux else "cond_stage_model.transformer."
    for key, value in base.text_encoder.state_dict().items():
        tensors[f"{prefix}text_model.{key.removeprefix('text_model.')}"] = value
    file = saved(tmp_path / "base.safetensors", tensors)
    file = fuse(binary, file, adapted.adapter, tmp_path / "out.safetensors")

    if is_flux:
        loaders = diffusers.loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES
        converter = image_models.flux_converter()
        monkeypatch.setitem(loaders[type(denoiser).__name__], "checkpoint_mapping_fn", converter)
    config = {"config": str(adapted.base), "subfolder": adapted.denoiser}
    loaded = type(denoiser).from_single_file(str(file), local_files_only=True, **config)
    fused = load_file(file)
    own = base.text_encoder.state_dict()
    base.text_encoder.load_state_dict(
        {key: fused[f"{prefix}text_model.{key.removeprefix('text_model.')}"] for key in own}
    )
    parts = {adapted.denoiser: loaded, "text_encoder": base.text_encoder}
    adapted.assert_acts_unmerged(adapted.load(**parts))


def test_diffusers_loads_a_converted_adapter(
    binary: Path, tmp_path: Path, adapted: Adapted
) -> None:
    kohya, back = tmp_path / "kohya.safetensors", tmp_path / "back.safetensors"
    for source, to, output in [(adapted.adapter, "kohya", kohya), (kohya, "diffusers", back)]:
        inputs = ["--model", adapted.base, "--adapter", source]
        run(binary, "convert", *inputs, "--to", to, "--output", output)
    adapted.assert_acts_unmerged(adapted.load(adapter=back))
    adapted.assert_acts_unmerged(adapted.load(fuse(binary, adapted.base, kohya, tmp_path / "out")))
    # diffusers drops kohya's magnitudes, and reads its FLUX keys only at the real width.
    if adapted.denoiser == "unet" and not any("dora_scale" in key for key in load_file(kohya)):
        adapted.assert_acts_unmerged(adapted.load(adapter=kohya))


def test_verify_judges_diffusers_merge(binary: Path, tmp_path: Path, adapted: Adapted) -> None:
    for components in ([adapted.denoiser, "text_encoder"], [adapted.denoiser]):
        pipeline, folder = adapted.load(adapter=adapted.adapter), tmp_path / str(len(components))
        pipeline.fuse_lora(components=components)
        pipeline.unload_lora_weights()
        pipeline.save_pretrained(folder)
        inputs = ["--model", adapted.base, "--adapter", adapted.adapter, "--fused", folder]
        done = subprocess.run(
            [binary, "verify", *inputs, "--json"], capture_output=True, check=False
        )
        subjects = {it["subject"].split(".")[0] for it in json.loads(done.stdout)["problems"]}
        assert subjects == {"text_encoder"} - set(components), done.stdout


@pytest.mark.parametrize("saver", ["diffusers", "peft"])
def test_a_components_own_adapter_fuses_into_its_folder(
    binary: Path, tmp_path: Path, saver: str
) -> None:
    torch.manual_seed(0)
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=2,
        attention_head_dim=12,
        num_attention_heads=2,
        joint_attention_dim=20,
        axes_dims_rope=(4, 4, 4),
    )
    model.save_pretrained(tmp_path / "base", variant="fp16", max_shard_size="100KB")
    assert run(binary, "inspect", tmp_path / "base")["family"] == "Qwen-Image"
    targets = ["to_k", "img_mod.1", "proj_out"]
    config = LoraConfig(r=4, lora_alpha=6, target_modules=targets, init_lora_weights=False)
    if saver == "peft":
        wrapped = get_peft_model(model, config)
        wrapped.save_pretrained(tmp_path / "lora")
        model = wrapped.merge_and_unload()
    else:
        model.add_adapter(config)
        model.save_lora_adapter(tmp_path / "lora")
        model.fuse_lora()
        model.unload_lora()
    folder = fuse(binary, tmp_path / "base", tmp_path / "lora", tmp_path / "out")
    fused = type(model).from_pretrained(folder, variant="fp16")
    torch.testing.assert_close(dict(fused.state_dict()), dict(model.state_dict()))
