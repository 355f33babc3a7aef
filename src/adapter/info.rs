//! What an adapter is, for people and programs.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use super::Member;
use super::update::Presence;
use crate::error::printable;

/// The tool whose file format an adapter is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// Hugging Face's PEFT.
    Peft,
    /// mlx-lm.
    MlxLm,
}

/// A way of changing weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Method {
    /// A low-rank product is added. This includes rsLoRA.
    Lora,
    /// A low-rank product is added, and the result is rescaled to trained magnitudes.
    Dora,
    /// Inputs or outputs are multiplied by trained gains.
    Ia3,
    /// The element-wise product of two low-rank products is added.
    LoHa,
    /// A Kronecker product is added.
    LoKr,
    /// Some rows of an embedding are replaced.
    Tokens,
    /// Whole tensors are replaced or added.
    Whole,
}

/// Where an adapter's alpha, or its scale, came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleSource {
    /// `adapter_config.json`.
    Config,
    /// The header of the weights file.
    Header,
    /// Neither gives one, so the scale is 1.
    Default,
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Peft => "PEFT",
            Self::MlxLm => "mlx-lm",
        })
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lora => "LoRA",
            Self::Dora => "DoRA",
            Self::Ia3 => "IA3",
            Self::LoHa => "LoHa",
            Self::LoKr => "LoKr",
            Self::Tokens => "trainable tokens",
            Self::Whole => "whole tensors",
        })
    }
}

impl fmt::Display for ScaleSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Config => "the config",
            Self::Header => "the file's header",
            Self::Default => "the default",
        })
    }
}

/// One parameter that an adapter changes.
#[derive(Clone, Debug, PartialEq)]
pub struct TargetInfo {
    module: String,
    parameter: String,
    rank: Option<usize>,
    scale: f64,
}

impl TargetInfo {
    /// The module's path, as the adapter names it.
    pub fn module(&self) -> &str {
        &self.module
    }

    /// The parameter of that module, usually `weight`.
    pub fn parameter(&self) -> &str {
        &self.parameter
    }

    /// The rank of its factors, if it has factors.
    pub fn rank(&self) -> Option<usize> {
        self.rank
    }

    /// The adapter's own scale here, such as `alpha / r`. In a blend it includes the weight.
    pub fn own_scale(&self) -> f64 {
        self.scale
    }
}

/// A description of an adapter. For a blend, what its parts do not have in common is `None`.
#[derive(Clone, Debug, PartialEq)]
pub struct AdapterInfo {
    path: Option<PathBuf>,
    scale: f64,
    dialect: Option<Dialect>,
    methods: Vec<Method>,
    scale_source: Option<ScaleSource>,
    targets: Vec<TargetInfo>,
    base_model: Option<String>,
    revision: Option<String>,
    warnings: Vec<String>,
}

impl AdapterInfo {
    pub(super) fn of(members: &[Member]) -> Self {
        fn common<T: PartialEq>(
            members: &[Member],
            get: impl Fn(&Member) -> Option<T>,
        ) -> Option<T> {
            let first = get(members.first()?)?;
            members.iter().all(|member| get(member).as_ref() == Some(&first)).then_some(first)
        }
        let (mut targets, mut warnings, mut methods) = (Vec::new(), Vec::new(), BTreeSet::new());
        for Member { contents, weight } in members {
            let listed =
                contents.targets.iter().filter(|target| target.presence != Presence::Optional);
            targets.extend(listed.map(|target| TargetInfo {
                module: target.module.clone(),
                parameter: target.parameter.clone(),
                rank: target.rank(),
                scale: target.scale * weight,
            }));
            warnings.extend(
                contents
                    .warnings
                    .iter()
                    .map(|warning| printable(&format!("{}: {warning}", contents.label()))),
            );
            methods.extend(&contents.methods);
        }
        Self {
            path: common(members, |member| member.contents.path.clone()),
            scale: 1.0,
            dialect: common(members, |member| Some(member.contents.dialect)),
            methods: methods.into_iter().collect(),
            scale_source: common(members, |member| Some(member.contents.scale_source)),
            targets,
            base_model: common(members, |member| member.contents.hints.base_model.clone()),
            revision: common(members, |member| member.contents.hints.revision.clone()),
            warnings,
        }
    }

    /// The same at another scale of the caller's, for implementations of [`HotSwap`](crate::HotSwap).
    #[must_use]
    pub fn with_scale(&self, scale: f64) -> Self {
        Self { scale, ..self.clone() }
    }

    /// The folder or file that it was opened from.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The caller's scale, which multiplies the adapter's own. It is 1 outside a fusion.
    pub fn scale(&self) -> f64 {
        self.scale
    }

    /// The tool whose format it is in.
    pub fn dialect(&self) -> Option<Dialect> {
        self.dialect
    }

    /// The methods that it uses, each once.
    pub fn methods(&self) -> &[Method] {
        &self.methods
    }

    /// Where its alpha came from.
    pub fn scale_source(&self) -> Option<ScaleSource> {
        self.scale_source
    }

    /// The parameters that it changes. One that is changed in several ways is listed for each.
    pub fn targets(&self) -> &[TargetInfo] {
        &self.targets
    }

    /// The ranks of its factors, each once, from the lowest.
    pub fn ranks(&self) -> Vec<usize> {
        self.targets
            .iter()
            .filter_map(TargetInfo::rank)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// The base model that its config declares. This is reported and not enforced.
    pub fn base_model(&self) -> Option<&str> {
        self.base_model.as_deref()
    }

    /// The revision of that model, likewise.
    pub fn base_revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    /// What its user should know, such as that it has no alpha or was never trained.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
