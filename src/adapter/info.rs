//! What an adapter is, for people and programs.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexSet;
use serde::Serialize;

use super::Member;
use crate::common::message::Warnings;
use crate::dialect::Dialect;
use crate::dialect::reading::scale::ScaleSource;
use crate::family::diffusion::{Family, prefixes};
use crate::update::kinds::Method;
use crate::update::target::Presence;

/// One parameter that an adapter changes.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TargetInfo {
    #[serde(serialize_with = "str::serialize")]
    module: Arc<str>,
    parameter: Cow<'static, str>,
    rank: Option<usize>,
    #[serde(rename = "own_scale")]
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
    targets: Arc<[TargetInfo]>,
    base_model: Option<String>,
    revision: Option<String>,
    family: Option<Family>,
    components: Vec<String>,
    trigger_words: Vec<String>,
    pub(crate) warnings: Warnings,
}

impl AdapterInfo {
    pub(crate) fn of(members: &[Member]) -> Self {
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
                contents.warnings.iter().map(|warning| format!("{}: {warning}", contents.label())),
            );
            methods.extend(&contents.methods);
        }
        let all = members.iter().map(|member| &member.contents);
        let of_images = || all.clone().filter(|it| it.dialect.conventions().names_components);
        let roles: BTreeSet<_> =
            of_images().flat_map(|it| &it.targets).map(|it| prefixes::of(&it.module).1).collect();
        let words: IndexSet<_> =
            of_images().flat_map(|it| &it.hints.trigger_words).cloned().collect();
        Self {
            family: of_images()
                .next()
                .and_then(|_| common(members, |member| member.contents.family())),
            components: roles.into_iter().map(|role| role.name().into()).collect(),
            trigger_words: words.into_iter().collect(),
            path: common(members, |member| member.contents.path.clone()),
            scale: 1.0,
            dialect: common(members, |member| Some(member.contents.dialect)),
            methods: methods.into_iter().collect(),
            scale_source: common(members, |member| Some(member.contents.scale_source)),
            targets: targets.into(),
            base_model: common(members, |member| member.contents.hints.base_model.clone()),
            revision: common(members, |member| member.contents.hints.revision.clone()),
            warnings: warnings.into(),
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

    /// Its own scales where it has factors, each once, from the lowest.
    pub fn own_scales(&self) -> Vec<f64> {
        let factored = self.targets.iter().filter(|target| target.rank.is_some());
        let mut scales: Vec<_> = factored.map(TargetInfo::own_scale).collect();
        scales.sort_by(f64::total_cmp);
        scales.dedup();
        scales
    }

    /// The base model that its config declares. This is reported and not enforced.
    pub fn base_model(&self) -> Option<&str> {
        self.base_model.as_deref()
    }

    /// The revision of that model, likewise.
    pub fn base_revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    /// The family of image or video models that its names or its header suggest, such as `SDXL`.
    pub fn family(&self) -> Option<&str> {
        self.family.map(Family::name)
    }

    /// The components of such a model that it changes, such as `denoiser` and `text_encoder`.
    pub fn components(&self) -> &[String] {
        &self.components
    }

    /// The words that its header says to put into a prompt.
    pub fn trigger_words(&self) -> &[String] {
        &self.trigger_words
    }

    /// What its user should know, such as that it has no alpha or was never trained.
    pub fn warnings(&self) -> &[String] {
        self.warnings.in_rust()
    }
}
