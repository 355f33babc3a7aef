"""Tiny random image and video models, and their tensors under the original authors' names.

The patterns here only propose those names. Each test has diffusers' own converter confirm them.
"""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders import single_file_utils

Tensors = dict[str, torch.Tensor]
Patterns = list[tuple[str, Any]]
WIDTH = 24


def randomized(model: torch.nn.Module) -> Any:
    """Norms and biases start as constants, which would hide a swap."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def unet(is_xl: bool = False) -> Any:
    down = ["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"]
    up = ["UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"]
    of_xl = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 32,
        "use_linear_projection": True,
    }
    return randomized(
        diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(8, 16, 16),
            down_block_types=down[::-1] if is_xl else down,
            up_block_types=up[::-1] if is_xl else up,
            norm_num_groups=4,
            attention_head_dim=2,
            cross_attention_dim=WIDTH,
            **(of_xl if is_xl else {}),
        )
    )


def flux() -> Any:
    return randomized(
        diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            attention_head_dim=12,
            num_attention_heads=2,
            joint_attention_dim=20,
            pooled_projection_dim=WIDTH,
            guidance_embeds=True,
            axes_dims_rope=(4, 4, 4),
        )
    )


def sd3() -> Any:
    return randomized(
        diffusers.SD3Transformer2DModel(
            sample_size=8,
            num_layers=3,
            attention_head_dim=12,
            num_attention_heads=2,
            joint_attention_dim=20,
            caption_projection_dim=WIDTH,
            pooled_projection_dim=10,
            pos_embed_max_size=4,
            dual_attention_layers=(0,),
            qk_norm="rms_norm",
        )
    )


def wan() -> Any:
    return randomized(
        diffusers.WanVACETransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=12,
            text_dim=20,
            freq_dim=16,
            ffn_dim=40,
            num_layers=2,
            image_dim=10,
            added_kv_proj_dim=WIDTH,
            vace_layers=[0],
        )
    )


def clip(kind: Any = transformers.CLIPTextModel) -> Any:
    config = transformers.CLIPTextConfig(
        vocab_size=54,
        hidden_size=WIDTH,
        projection_dim=WIDTH,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=52,
        eos_token_id=53,
    )
    return randomized(kind(config))


def tokenizer(folder: Path) -> Any:
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = [*letters, *(f"{it}</w>" for it in letters), "<|startoftext|>", "<|endoftext|>"]
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({it: at for at, it in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)


def vae() -> Any:
    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, shift_factor=0.1)


def stable_diffusion(work: Path) -> Any:
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = vae(), clip(), tokenizer(work / "words"), unet(), scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def flux_pipeline(work: Path) -> Any:
    config = transformers.T5Config(
        vocab_size=54, d_model=20, d_kv=4, d_ff=16, num_layers=1, num_heads=2
    )
    words, t5 = tokenizer(work / "words"), transformers.T5EncoderModel(config).eval()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, vae(), clip(), words, t5, words, flux())


def _unet_block(found: re.Match[str]) -> str:
    side, level, kind, layer = found[1], int(found[2]), found[3], int(found[4])
    if side == "down":
        return f"input_blocks.{3 * level + layer + 1}.{int(kind == 'attentions')}."
    return f"output_blocks.{3 * level + layer}.{int(kind == 'attentions')}."


def _unet_patterns(is_xl: bool) -> Patterns:
    resnet = {
        "norm1": "in_layers.0",
        "conv1": "in_layers.2",
        "time_emb_proj": "emb_layers.1",
        "norm2": "out_layers.0",
        "conv2": "out_layers.3",
        "conv_shortcut": "skip_connection",
    }
    return [
        (r"(resnets\.\d\.)(\w+)", lambda it: it[1] + resnet[it[2]]),
        (r"^(down|up)_blocks\.(\d)\.(resnets|attentions)\.(\d)\.", _unet_block),
        (r"^down_blocks\.(\d).*conv", lambda it: f"input_blocks.{3 * int(it[1]) + 3}.0.op"),
        (r"^up_blocks\.0\.upsamplers\.0", f"output_blocks.2.{1 + is_xl}"),
        (r"^up_blocks\.1\.upsamplers\.0", "output_blocks.5.2"),
        (r"^mid_block\.resnets\.(\d)", lambda it: f"middle_block.{2 * int(it[1])}"),
        (r"^mid_block\.attentions\.0", "middle_block.1"),
        (r"^conv_in", "input_blocks.0.0"),
        (r"^conv_norm_out", "out.0"),
        (r"^conv_out", "out.2"),
        (r"^time_embedding", "time_embed"),
        (r"^add_embedding", "label_emb.0"),
        *TWO_LAYERS,
    ]


TWO_LAYERS: Patterns = [(r"\.linear_1\.", ".0."), (r"\.linear_2\.", ".2.")]
# `#` and a letter mark a part of a joined tensor, and give its place. `!` marks a swap.
FINAL: Patterns = [
    (r"^proj_out", "final_layer.linear"),
    (r"^norm_out\.linear", "!final_layer.adaLN_modulation.1"),
]
PARTS: Patterns = [("#q", "#a"), ("#k", "#b"), ("#v", "#c")]

FLUX: Patterns = [
    (r"^single_transformer(_blocks\.\d\.)attn\.to_(.)", r"single\1linear1#\2"),
    (r"^single_transformer(_blocks\.\d\.)proj_mlp", r"single\1linear1#d"),
    (r"^single_transformer(_blocks\.\d\.)proj_out", r"single\1linear2"),
    (r"^single_transformer(_blocks\.\d\.)norm\.linear", r"single\1modulation.lin"),
    (r"^single_transformer(_blocks\.\d\.)attn\.norm_(.)", r"single\1norm.\2_norm"),
    (r"^transformer_blocks", "double_blocks"),
    (r"attn\.to_([qkv])\b", r"img_attn.qkv#\1"),
    (r"attn\.add_(.)_proj", r"txt_attn.qkv#\1"),
    (r"attn\.to_out\.0", "img_attn.proj"),
    (r"attn\.to_add_out", "txt_attn.proj"),
    (r"attn\.norm_added_(.)", r"txt_attn.norm.\1_norm"),
    (r"attn\.norm_(.)", r"img_attn.norm.\1_norm"),
    (r"q_norm\.weight", "query_norm.scale"),
    (r"k_norm\.weight", "key_norm.scale"),
    (r"norm1\.linear", "img_mod.lin"),
    (r"norm1_context\.linear", "txt_mod.lin"),
    (r"ff\.net\.(\d)(\.proj)?", r"img_mlp.\1"),
    (r"ff_context\.net\.(\d)(\.proj)?", r"txt_mlp.\1"),
    (r"^x_embedder", "img_in"),
    (r"^context_embedder", "txt_in"),
    (r"^time_text_embed\.timestep_embedder", "time_in"),
    (r"^time_text_embed\.text_embedder", "vector_in"),
    (r"^time_text_embed\.guidance_embedder", "guidance_in"),
    (r"linear_1", "in_layer"),
    (r"linear_2", "out_layer"),
    *FINAL,
]

SD3: Patterns = [
    (r"^transformer_blocks", "joint_blocks"),
    (r"(attn2?)\.to_([qkv])\b", r"x_block.\1.qkv#\2"),
    (r"attn\.add_(.)_proj", r"context_block.attn.qkv#\1"),
    (r"(attn2?)\.to_out\.0", r"x_block.\1.proj"),
    (r"attn\.to_add_out", "context_block.attn.proj"),
    (r"attn\.norm_added_", "context_block.attn.ln_"),
    (r"(attn2?)\.norm_", r"x_block.\1.ln_"),
    (r"norm1\.linear", "x_block.adaLN_modulation.1"),
    (r"norm1_context\.linear", "context_block.adaLN_modulation.1"),
    (r"^(joint_blocks\.2\.context_block\.adaLN)", r"!\1"),
    (r"ff\.net", "x_block.mlp"),
    (r"ff_context\.net", "context_block.mlp"),
    (r"mlp\.0\.proj", "mlp.fc1"),
    (r"mlp\.2", "mlp.fc2"),
    (r"^pos_embed\.proj", "x_embedder.proj"),
    (r"^pos_embed\.pos_embed", "pos_embed"),
    (r"^time_text_embed\.timestep_embedder", "t_embedder.mlp"),
    (r"^time_text_embed\.text_embedder", "y_embedder.mlp"),
    *TWO_LAYERS,
    *FINAL,
]

WAN: Patterns = [
    (r"^condition_embedder\.image_embedder\.norm1", "img_emb.proj.0"),
    (r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj", "img_emb.proj.1"),
    (r"^condition_embedder\.image_embedder\.ff\.net\.2", "img_emb.proj.3"),
    (r"^condition_embedder\.image_embedder\.norm2", "img_emb.proj.4"),
    (r"^condition_embedder\.(text|time)_embedder", r"\1_embedding"),
    (r"^condition_embedder\.time_proj", "time_projection.1"),
    (r"^proj_out", "head.head"),
    (r"^scale_shift_table", "head.modulation"),
    (r"scale_shift_table", "modulation"),
    (r"attn1", "self_attn"),
    (r"attn2", "cross_attn"),
    (r"to_out\.0", "o"),
    (r"to_([qkv])", r"\1"),
    (r"add_(.)_proj", r"\1_img"),
    (r"norm_added_k", "norm_k_img"),
    (r"ffn\.net\.(\d)(\.proj)?", r"ffn.\1"),
    (r"norm2", "norm3"),
    (r"proj_in", "before_proj"),
    (r"proj_out", "after_proj"),
    *TWO_LAYERS,
]

OPEN_CLIP: Patterns = [
    (r"^text_model\.", ""),
    (r"^encoder\.layers", "transformer.resblocks"),
    (r"self_attn\.([qkv])_proj\.", r"attn.in_proj#\1_"),
    (r"self_attn", "attn"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
    (r"^final_layer_norm", "ln_final"),
    (r"layer_norm", "ln_"),
    (r"^embeddings\.token_embedding", "token_embedding"),
    (r"^embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"^text_projection\.weight", "text_projection"),
]


def flux_converter() -> Any:
    """diffusers' converter, which has the real model's width written into it."""
    converter = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers
    scope = dict(vars(single_file_utils))
    exec(inspect.getsource(converter).replace("3072", str(WIDTH)), scope)
    return scope[converter.__name__]


def _convert_unet(model: Any, tensors: Tensors) -> Any:
    prefixed = {f"model.diffusion_model.{key}": value for key, value in tensors.items()}
    return single_file_utils.convert_ldm_unet_checkpoint(prefixed, model.config)


def _convert_clip(model: Any, tensors: Tensors) -> Any:
    prefixed = {f"clip.{key}": value for key, value in tensors.items()}
    return single_file_utils.convert_open_clip_checkpoint(model, prefixed, "clip.")


@dataclass(frozen=True)
class Family:
    build: Callable[[], Any]
    patterns: Patterns
    # diffusers' converter from the original names.
    convert: Callable[[Any, Tensors], Tensors]

    def original(self, tensors: Tensors) -> Tensors:
        parts: dict[str, Tensors] = defaultdict(dict)
        for key, value in tensors.items():
            for pattern, replacement in [*self.patterns, *PARTS]:
                key = re.sub(pattern, replacement, key)
            if key.startswith("!"):
                value = torch.cat(value.chunk(2)[::-1])
            parts[re.sub(r"!|#.", "", key)][key] = value.T if key == "text_projection" else value
        joined = {key: torch.cat([own[it] for it in sorted(own)]) for key, own in parts.items()}
        return {key: value.contiguous() for key, value in joined.items()}


FAMILIES = {
    "SD1.5": Family(unet, _unet_patterns(False), _convert_unet),
    "SDXL": Family(lambda: unet(True), _unet_patterns(True), _convert_unet),
    "FLUX.1": Family(flux, FLUX, lambda _, it: flux_converter()(dict(it))),
    "SD3": Family(
        sd3,
        SD3,
        lambda _, it: single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers(dict(it)),
    ),
    "Wan": Family(
        wan, WAN, lambda _, it: single_file_utils.convert_wan_transformer_to_diffusers(dict(it))
    ),
}
CLIP_G = Family(lambda: clip(transformers.CLIPTextModelWithProjection), OPEN_CLIP, _convert_clip)
