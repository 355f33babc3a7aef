//! The copies of a component's weights: plain or a variant such as `fp16`, whole or in shards, in
//! safetensors or in PyTorch's format. A loader opens only the one that it is asked for.

use std::collections::BTreeSet;

const OF_DIFFUSERS: &str = "diffusion_pytorch_model";
/// Each stem of a safetensors file, with that of a PyTorch file.
const STEMS: [(&str, &str); 2] = [("model", "pytorch_model"), (OF_DIFFUSERS, OF_DIFFUSERS)];

/// One copy. Of two, the lesser is the one that a loader prefers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Copy {
    pub is_torch: bool,
    /// It is empty for the plain copy.
    pub variant: String,
    /// An index into the stems.
    stem: usize,
    pub is_whole: bool,
    /// The weights, or else the index of their shards.
    pub file: String,
}

impl Copy {
    /// The copy that begins with this file, if one does.
    pub fn of(file: &str) -> Option<Self> {
        let (stem, format, variant, is_whole) = match file.split('.').collect::<Vec<_>>()[..] {
            [stem, format, "index", "json"] => (stem, format, "", false),
            // Older versions of diffusers put the variant first.
            [stem, format, "index", variant, "json"] | [stem, format, variant, "index", "json"] => {
                (stem, format, variant, false)
            }
            [stem, format] => (stem, format, "", true),
            [stem, variant, format] if !variant.contains("-of-") => (stem, format, variant, true),
            _ => return None,
        };
        let at = STEMS
            .iter()
            .position(|it| [(it.0, "safetensors"), (it.1, "bin")].contains(&(stem, format)))?;
        Some(Self {
            is_torch: format == "bin",
            variant: variant.into(),
            stem: at,
            is_whole,
            file: file.into(),
        })
    }

    /// Whether only diffusers' components have such a copy, and no language model.
    pub fn is_of_diffusers(&self) -> bool {
        STEMS[self.stem].0 == OF_DIFFUSERS || !(self.variant.is_empty() || self.is_whole)
    }

    /// The name that one of its files has in a result, which is always in safetensors.
    pub fn renamed(&self, file: &str) -> String {
        let (new, old) = STEMS[self.stem];
        match file.strip_prefix(old).filter(|_| self.is_torch) {
            Some(rest) => format!("{new}{}", rest.replacen(".bin", ".safetensors", 1)),
            None => file.into(),
        }
    }
}

/// The copies among a folder's files, the preferred one first.
pub fn among<'a>(files: impl IntoIterator<Item = &'a str>) -> Vec<Copy> {
    Vec::from_iter(files.into_iter().filter_map(Copy::of).collect::<BTreeSet<_>>())
}

/// One copy of each component, such that one call to a loader finds them all. A loader that is asked
/// for a variant takes the plain copy of a component that lacks it.
pub fn choose(all: &[Vec<Copy>]) -> Vec<Copy> {
    let own = |copies: &[Copy], variant: &str| {
        let usable = copies.iter().filter(|it| it.variant == variant || it.variant.is_empty());
        usable.min_by_key(|it| (it.is_torch, it.variant != variant)).cloned()
    };
    let variants: BTreeSet<_> = all.iter().flatten().map(|it| &*it.variant).collect();
    let choices = variants.into_iter().filter_map(|variant| {
        all.iter().map(|copies| own(copies, variant)).collect::<Option<Vec<_>>>()
    });
    let best = choices.min_by_key(|choice| choice.iter().filter(|it| it.is_torch).count());
    best.unwrap_or_else(|| all.iter().map(|copies| copies[0].clone()).collect())
}
