//! Finds the component of an image model that each part of an adapter is for, and its tensors there.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::rename::{self, Rename};
use super::views::{View, Views};
use crate::adapter::contents::Contents;
use crate::catalog::Catalog;
use crate::common::error::{Error, ErrorKind, Problems, Result, bail, ensure, error};
use crate::common::words::listed;
use crate::common::{names, options};
use crate::family::diffusion::prefixes::{self, Role};
use crate::family::diffusion::{self, ARCHITECTURE, Component, Family, Kind};
use crate::update::target::{Change, Frame, Presence, Target};

const WRONG_BASE: &str = "use the base that the adapter was trained on";

/// Where the checkpoints of a training run keep a moving average of the denoiser.
const AVERAGE: &str = "model_ema";

pub struct Components<'a>(pub Vec<Views<'a>>);

/// A target, with the tensor that it changes.
pub struct Located<'a> {
    pub target: &'a Target,
    pub component: &'a Component,
    pub view: View,
}

/// The targets that have one prefix, each with the rest of its path.
struct Group<'a> {
    /// As the adapter has it.
    prefix: &'a str,
    role: Role,
    /// The component that its paths name by its folder.
    named: Option<usize>,
    targets: Vec<(&'a Target, String)>,
}

impl<'a> Components<'a> {
    /// `catalog` is the dense view of the base `stored`.
    pub fn of(catalog: &'a Catalog, stored: &'a Catalog) -> Self {
        Self(
            diffusion::components(catalog)
                .into_iter()
                .map(|it| Views::of(catalog, stored, it))
                .collect(),
        )
    }

    fn all(&self) -> impl Iterator<Item = &Component> {
        self.0.iter().map(|views| &views.component)
    }

    /// The base's family and the adapter's, if they seem to differ.
    fn other_family(&self, adapter: &Contents) -> Option<[Family; 2]> {
        let families = [self.all().find_map(|it| it.family)?, adapter.family()?];
        Some(families).filter(|[base, own]| base != own)
    }

    /// Adds the base's family to a misfit of an adapter whose own is not known.
    fn with_own_family(&self, adapter: &Contents, error: Error) -> Error {
        match self.all().find_map(|it| it.family) {
            Some(base)
                if !base.is_unet()
                    && adapter.targets.iter().any(|it| diffusion::is_in_unet(&it.module)) =>
            {
                error.within(format_args!(
                    "the adapter is for a UNet, such as SD1.5's, and the base is {base}"
                ))
            }
            Some(base) => {
                error.within(format_args!("the adapter does not fit the base, which is {base}"))
            }
            None => error,
        }
    }

    /// What to tell the user of an adapter that fits.
    pub fn warnings(&self, adapter: &Contents, catalog: &Catalog) -> Vec<String> {
        let family = self.other_family(adapter).map(|[base, own]| format!("{}: it seems to be for {own}, and the base is {base}; its tensors fit all the same, so unless its header is wrong, {WRONG_BASE}", adapter.label()));
        let average = catalog.names_in(AVERAGE).next().map(|_| format!("the base also holds an averaged copy of its denoiser, under {AVERAGE}, which is not fused; load the result without that copy"));
        family.into_iter().chain(average).collect()
    }

    /// Every target that changes anything. It is an error unless all of them fit.
    pub fn locate<'s>(
        &'s self,
        renames: &[Rename],
        adapter: &'s Contents,
    ) -> Result<Vec<Located<'s>>> {
        let groups = self.groups(renames, adapter);
        let (mut located, mut problems, mut misfit) = (Vec::new(), Problems::default(), None);
        let (other_family, mut has_misfit) = (self.other_family(adapter), false);
        for group in &groups {
            let Some(views) = problems.keep(self.choose(group, &groups)) else { continue };
            for (target, path) in &group.targets {
                match find(views, target, path).map_err(|error| error.about(&target.module)) {
                    Ok(view) => {
                        let component = &views.component;
                        located.extend(view.map(|view| Located { target, component, view }));
                    }
                    Err(error) if other_family.is_some() => _ = misfit.get_or_insert(error),
                    Err(error) => {
                        has_misfit |= error.kind() == ErrorKind::Mismatch;
                        problems.push(error);
                    }
                }
            }
        }
        misfit.into_iter().for_each(|error| problems.push(error));
        match (problems.finish(), other_family) {
            (Err(error), Some([base, own])) => Err(error
                .within(format_args!("the adapter seems to be for {own}, and the base is {base}"))),
            (Err(error), None) if has_misfit && adapter.family().is_none() => {
                Err(self.with_own_family(adapter, error))
            }
            // The UNets are told apart by less than the others, and share their first text encoder.
            (Ok(()), Some([base, own]))
                if adapter.hints.stated_family == Some(own)
                    && !(base.is_unet() && own.is_unet()) =>
            {
                bail!(
                    Mismatch,
                    "the adapter's header says that it is for {own}, and the base is {base}; {WRONG_BASE} or, if the header is wrong, pass {}",
                    options::ignore_config_field(ARCHITECTURE)
                )
            }
            (finished, _) => finished.map(|()| located),
        }
    }

    /// A path's prefix and its role. What looks like a prefix may be a part of the base's own name.
    fn prefix_of(&self, path: &str) -> (&'static str, Role) {
        let (prefix, role) = prefixes::of(path);
        let is_own = |views: &Views| {
            let has = |path| !matches!(views.find(path, false), Ok(None));
            views.component.prefix.is_empty() && has(path) && !has(prefixes::after(path, prefix))
        };
        if self.0.iter().any(is_own) { ("", Role::Unstated) } else { (prefix, role) }
    }

    fn groups<'t>(&self, renames: &[Rename], adapter: &'t Contents) -> Vec<Group<'t>> {
        let mut groups = BTreeMap::new();
        for target in &adapter.targets {
            let original = target.path();
            let (prefix, path) = (prefixes::of(&original).0, rename::apply(renames, &original));
            let (new_prefix, role) = self.prefix_of(&path);
            let first = path.split('.').next().unwrap_or_default();
            // `transformer` stands for any denoiser, unless the caller asks for it by name.
            let own_first = original.split('.').next().unwrap_or_default();
            let start = if prefix.is_empty() { own_first } else { prefix };
            let is_chosen = matches!(rename::apply(renames, start), Cow::Owned(_));
            // A path may also start with a component's folder, or with its prefix in the base.
            let start_of = |(at, it): (usize, &Component)| {
                let is_free = new_prefix.is_empty() && !it.prefix.is_empty();
                if it.name == first && (is_chosen || is_free) {
                    Some((at, first.len()))
                } else {
                    (is_free && names::is_within(&path, &it.prefix))
                        .then_some((at, it.prefix.len()))
                }
            };
            let (named, len) = self.all().enumerate().find_map(start_of).unzip();
            let inner = prefixes::after(&path, len.map_or(new_prefix, |len| &path[..len]));
            let new = || Group { prefix, role, named, targets: Vec::new() };
            groups
                .entry((prefix, role, named))
                .or_insert_with(new)
                .targets
                .push((target, inner.into()));
        }
        groups.into_values().collect()
    }

    /// The one component that a group is for. If it fits none, that is the likeliest.
    fn choose(&self, group: &Group, all: &[Group]) -> Result<&Views<'a>> {
        if let Some(named) = group.named {
            return Ok(&self.0[named]);
        }
        // A text encoder on its own does not show which of a pipeline's it is.
        let is_text = |it: &&Group| matches!(it.role, Role::Text(_) | Role::T5);
        let is_only_text = all.iter().filter(is_text).all(|other| other.role == group.role);
        let is_meant = |it: &Component| match group.role {
            Role::Denoiser => it.kind == Kind::Denoiser,
            Role::Text(_) if it.prefix.is_empty() => it.kind == Kind::Text && is_only_text,
            Role::Text(name) => it.name == name,
            Role::T5 => it.is_t5,
            Role::Unstated => true,
        };
        let meant: Vec<_> = self.0.iter().filter(|views| is_meant(&views.component)).collect();
        let fits =
            |views: &&&Views| group.targets.iter().all(|(it, path)| find(views, it, path).is_ok());
        let fitting: Vec<_> = meant.iter().filter(|views| meant.len() > 1 && fits(views)).collect();
        let first = group.targets[0].0;
        match (&fitting[..], meant.first()) {
            ([], None) => Err(error!(
                Mismatch,
                "the adapter changes a {} in {} tensors, such as {}, but the base has only {}; use a base that has every component which the adapter changes",
                group.role.name(),
                group.targets.len(),
                key_of(first),
                listed(self.all().map(|it| &it.name))
            )
            .about(&first.module)),
            ([], Some(only)) | (&[only], _) => Ok(only),
            (several, _) => Err(ambiguity(group, several.iter().map(|it| &*it.component.name))),
        }
    }
}

fn ambiguity<'a>(group: &Group, components: impl Iterator<Item = &'a str> + Clone) -> Error {
    let renames = |name: &str| -> BTreeSet<_> {
        let starts = group.targets.iter().filter_map(|(target, _)| target.module.split('.').next());
        match group.prefix {
            "" => starts.map(|start| Rename::new(start, &names::join(name, start))).collect(),
            prefix => [Rename::new(prefix, name)].into(),
        }
    };
    let choices = components
        .clone()
        .map(|name| rename::listed(renames(name).iter().filter(|it| it.is_plain())));
    error!(
        Mismatch,
        "the adapter fits the base's {}, and nothing shows which one it was trained on; pass {}",
        components.collect::<Vec<_>>().join(" and "),
        choices.collect::<Vec<_>>().join(", or ")
    )
    .about(&group.targets[0].0.module)
}

/// One of a target's keys in the adapter's file.
fn key_of(target: &Target) -> &str {
    match &target.change {
        Change::Update(update, _) => update.tensor().key(),
        Change::Experts(experts) => experts.a.key(),
        Change::Saved { tensor, .. } => &tensor.name,
    }
}

/// The tensor at `path`, which must have the target's shape, or `None` if it is optional and absent.
fn find(views: &Views, target: &Target, path: &str) -> Result<Option<View>> {
    let (is_underscored, module) = (prefixes::is_underscored(&target.module), names::parent(path));
    let mut view = views.find(path, is_underscored)?;
    // A difference may be for a parameter that is not called `weight`.
    if view.is_none() && target.parameter == "weight" && target.rank().is_none() {
        view = views.find(module, is_underscored)?;
        view = view.map_or_else(
            || views.find(&names::join(module, "scale"), is_underscored),
            |it| Ok(Some(it)),
        )?;
    }
    let (name, own) = (&views.component.name, &target.module);
    let Some(view) = view else {
        ensure!(
            target.presence == Presence::Optional,
            Mismatch,
            "the adapter changes {}, and there is no such tensor in the base's {name}; {WRONG_BASE} or, if the base has it under another name, pass {}",
            target.path(),
            Rename::new("FROM", "TO")
        );
        return Ok(None);
    };
    ensure!(
        !(views.component.is_t5
            && ["shared", "embed_tokens"].iter().any(|it| module.ends_with(it))),
        Unsupported,
        "the adapter changes {own}, which T5 has under two names; merge it with the tool that trained it"
    );
    let matrix = match &view.shape[..] {
        [rows, rest @ ..] if !rest.is_empty() => [*rows, rest.iter().product()],
        vector => [1, vector.iter().product()],
    };
    let (fits, shape) = match &target.change {
        Change::Update(update, frame) => {
            let mut wanted = update.shape();
            if *frame == Frame::Embedding {
                wanted.reverse();
            }
            let inputs = if update.is_per_channel() { view.shape.get(1).copied() } else { None };
            let found = [matrix[0], inputs.unwrap_or(matrix[1])];
            let shape = [0, 1].map(|axis| wanted[axis].unwrap_or(found[axis]));
            (shape == found, shape.to_vec())
        }
        Change::Saved { tensor, .. } => (tensor.shape == view.shape, tensor.shape.to_vec()),
        Change::Experts(_) => bail!(
            Unsupported,
            "{own} has factors for a stack of experts, which are not fused into an image model; merge it with PEFT"
        ),
    };
    ensure!(
        fits,
        Mismatch,
        "the update for {} is {shape:?}, but the base's {name} has {:?} there; {WRONG_BASE}",
        target.path(),
        view.shape
    );
    Ok(Some(view))
}
