//! The families whose two sets of names are known, and the signs that tell them apart.
//!
//! Source: diffusers' model classes and its `single_file_utils.py`.

use std::fmt;

use super::prefixes::{self, Role};
use crate::catalog::Catalog;
use crate::common::names;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Sd15,
    Sd2,
    Sdxl,
    Sd3,
    Flux,
    Wan,
    QwenImage,
}

/// A denoiser is of a family if it has all of the modules in one of the two lists. Related models,
/// such as Chroma, FLUX.2 and HunyuanVideo, have only some of them.
struct Signs {
    family: Family,
    classes: &'static [&'static str],
    diffusers: &'static [&'static str],
    original: &'static [&'static str],
}

/// The first stands for all three UNets.
const SIGNS: [Signs; 5] = [
    Signs {
        family: Family::Sd15,
        classes: &["UNet2DConditionModel"],
        diffusers: &["down_blocks", "up_blocks", "mid_block.attentions.0.transformer_blocks"],
        original: &["input_blocks", "output_blocks", "middle_block.1.transformer_blocks"],
    },
    Signs {
        family: Family::Flux,
        classes: &["FluxTransformer2DModel"],
        diffusers: &[
            "single_transformer_blocks",
            "time_text_embed.text_embedder",
            "x_embedder.weight",
        ],
        original: &["double_blocks.0.img_mod.lin", "vector_in", "txt_in.weight"],
    },
    Signs {
        family: Family::Sd3,
        classes: &["SD3Transformer2DModel"],
        diffusers: &[
            "transformer_blocks.0.norm1_context",
            "pos_embed.proj",
            "time_text_embed.text_embedder",
        ],
        original: &["joint_blocks.0.x_block", "y_embedder"],
    },
    Signs {
        family: Family::Wan,
        classes: &[
            "WanTransformer3DModel",
            "WanVACETransformer3DModel",
            "WanModel",
            "VaceWanModel",
        ],
        diffusers: &["blocks.0.attn1", "patch_embedding", "condition_embedder.time_proj"],
        original: &["blocks.0.self_attn", "patch_embedding", "head.head"],
    },
    Signs {
        family: Family::QwenImage,
        classes: &["QwenImageTransformer2DModel"],
        diffusers: &["transformer_blocks.0.img_mod", "txt_norm", "img_in"],
        original: &[],
    },
];

/// How the underscored paths of an adapter begin, and what they must hold besides.
const ADAPTER_SIGNS: [(Family, &str, &str); 9] = [
    (Family::Flux, "double_blocks_", ""),
    (Family::Flux, "single_blocks_", ""),
    (Family::Flux, "single_transformer_blocks_", ""),
    (Family::Sd3, "joint_blocks_", ""),
    (Family::Wan, "blocks_", "_cross_attn_k"),
    (Family::Wan, "blocks_", "_attn2_to_k"),
    (Family::QwenImage, "transformer_blocks_", "_img_mlp_"),
    (Family::QwenImage, "transformer_blocks_", "_txt_mlp_"),
    (Family::QwenImage, "transformer_blocks_", "_img_mod_"),
];

const UNET_STACKS: [&str; 6] = [
    "input_blocks_",
    "middle_block_",
    "output_blocks_",
    "down_blocks_",
    "mid_block_",
    "up_blocks_",
];

/// The width of the text that each UNet attends to.
const TEXT_WIDTHS: [(usize, Family); 3] =
    [(768, Family::Sd15), (1024, Family::Sd2), (2048, Family::Sdxl)];

/// The widths of SD3's denoisers. In diffusers' names, nothing else tells its attention from FLUX.1's.
const SD3_WIDTHS: [usize; 2] = [1536, 2432];

/// The field of a header that names a family.
pub const ARCHITECTURE: &str = "modelspec.architecture";
/// How its values begin.
const ARCHITECTURES: [(&str, Family); 7] = [
    ("stable-diffusion-v1", Family::Sd15),
    ("stable-diffusion-v2", Family::Sd2),
    ("stable-diffusion-xl", Family::Sdxl),
    ("stable-diffusion-3", Family::Sd3),
    ("flux-1", Family::Flux),
    ("wan2", Family::Wan),
    ("qwen-image", Family::QwenImage),
];

/// Whether there is a module or a tensor at this path within a component.
pub(super) fn has(catalog: &Catalog, prefix: &str, path: &str) -> bool {
    let path = names::join(prefix, path);
    catalog.has(&path) || catalog.names_in(&path).next().is_some()
}

/// Whether an adapter's module is in one of a UNet's blocks, in either naming.
pub fn is_in_unet(module: &str) -> bool {
    let path = prefixes::after(module, prefixes::of(module).0).replace('.', "_");
    UNET_STACKS.iter().any(|stack| path.starts_with(stack))
}

impl Family {
    /// The family of the denoiser under a prefix, and whether it has the original names.
    pub(super) fn of_denoiser(
        catalog: &Catalog,
        prefix: &str,
        class: Option<&str>,
    ) -> Option<(Self, bool)> {
        let has = |path: &&str| has(catalog, prefix, path);
        let has_all = |paths: &[&str]| !paths.is_empty() && paths.iter().all(has);
        let mut possible =
            SIGNS.iter().filter(|it| class.is_none_or(|own| it.classes.contains(&own)));
        let signs = possible.find(|it| has_all(it.original) || has_all(it.diffusers))?;
        let is_linear = |path: &str| {
            catalog.shape(&names::join(prefix, path)).is_some_and(|shape| shape.len() == 2)
        };
        let projections =
            ["middle_block.1.proj_in.weight", "mid_block.attentions.0.proj_in.weight"];
        let family = match signs.family {
            Self::Sd15 if ["label_emb", "add_embedding"].iter().any(has) => Self::Sdxl,
            Self::Sd15 if projections.into_iter().any(is_linear) => Self::Sd2,
            family => family,
        };
        Some((family, has_all(signs.original)))
    }

    /// The family that an adapter's modules suggest. Each comes with the number of its inputs. Related
    /// models share names, so this serves to explain a misfit, and never to refuse an adapter.
    pub fn of_adapter<'a>(modules: impl Iterator<Item = (&'a str, Option<usize>)>) -> Option<Self> {
        let (mut is_unet, mut is_large, mut is_sd3, mut by_width) = (false, false, false, None);
        for (module, inputs) in modules {
            let (prefix, role) = prefixes::of(module);
            is_large |= role == Role::Text("text_encoder_2");
            let path = prefixes::after(module, prefix).replace('.', "_");
            let is_shown = |start: &str, word: &str| path.starts_with(start) && path.contains(word);
            if let Some((family, ..)) = ADAPTER_SIGNS.iter().find(|it| is_shown(it.1, it.2)) {
                return Some(*family);
            } else if is_shown("transformer_blocks_", "_attn_to_q") {
                is_sd3 |= inputs.is_some_and(|width| SD3_WIDTHS.contains(&width));
            } else if is_in_unet(module) {
                is_unet = true;
                is_large |= path.contains("transformer_blocks_1");
                let width = inputs.filter(|_| path.ends_with("attn2_to_k"));
                by_width = by_width.or(TEXT_WIDTHS.iter().find(|it| Some(it.0) == width));
            }
        }
        by_width
            .map(|(_, family)| *family)
            .or(is_sd3.then_some(Self::Sd3))
            .or((is_unet && is_large).then_some(Self::Sdxl))
    }

    /// The family in a header's `modelspec.architecture`.
    pub fn of_architecture(stated: &str) -> Option<Self> {
        let stated = stated.to_lowercase();
        ARCHITECTURES.iter().find(|(start, _)| stated.starts_with(start)).map(|(_, it)| *it)
    }

    pub fn is_unet(self) -> bool {
        matches!(self, Self::Sd15 | Self::Sd2 | Self::Sdxl)
    }

    /// Whether kohya's scripts give its denoiser's modules their original names.
    pub fn is_original_in_kohya(self) -> bool {
        !matches!(self, Self::Sd15 | Self::Sd2 | Self::QwenImage)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Sd15 => "SD1.5",
            Self::Sd2 => "SD2",
            Self::Sdxl => "SDXL",
            Self::Sd3 => "SD3",
            Self::Flux => "FLUX.1",
            Self::Wan => "Wan",
            Self::QwenImage => "Qwen-Image",
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
