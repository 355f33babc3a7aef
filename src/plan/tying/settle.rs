//! Works out what an adapter does to each name of a tied tensor, as it would in the unmerged model.
//!
//! PEFT puts an update beside one module, so an update of the embedding does not reach a tied head.
//! The fused model then needs two tensors, and a config that no longer ties them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{FLAG, TiedKeys, Ties};
use crate::adapter::Member;
use crate::adapter::contents::Contents;
use crate::catalog::Catalog;
use crate::catalog::config::for_each_level;
use crate::common::error::{Result, bail, ensure};
use crate::common::names;
use crate::family::{roles, ties};
use crate::io::json::{self, Object};
use crate::plan::place::{Effect, Placed, Placements};
use crate::update::factor::matrix;

#[derive(Default)]
pub struct Outcome {
    pub is_untied: bool,
    /// Whether a change would reach the head too if that were known to be tied.
    pub is_head_in_doubt: bool,
    /// Keys that the result gains, each with the key that it starts as a copy of.
    pub copies: BTreeMap<String, String>,
    /// Pairs of stored tensors that the plan treats as one, so their values must be equal.
    pub equal: BTreeSet<[String; 2]>,
    pub warnings: Vec<String>,
    /// The nested configs whose flag has to be switched off.
    levels: BTreeSet<String>,
}

impl Outcome {
    /// Switches the flag off if the result is untied, and adds a line to `changes` for each edit.
    pub fn record(&self, fields: &mut Object, changes: &mut Vec<String>) {
        if !self.is_untied {
            return;
        }
        let mut switch_off = |level: &str, fields: &mut Object| {
            if fields.insert(FLAG.into(), false.into()) != Some(false.into()) {
                changes.push(format!("{} = false", names::join(level, FLAG)));
            }
        };
        // Loaders differ in which level they read, and in what they assume if it is silent.
        for_each_level(fields, "", &mut switch_off);
        for level in &self.levels {
            let mut path = level.split('.');
            if let Some(nested) =
                path.try_fold(&mut *fields, |it, name| it.get_mut(name)?.as_object_mut())
            {
                switch_off(level, nested);
            }
        }
    }
}

struct Settling<'a> {
    ties: &'a Ties,
    catalog: &'a Catalog,
    members: &'a [Member],
    outcome: Outcome,
    has_warned_of_copies: bool,
}

impl Ties {
    /// Gives each name of a tied tensor the changes that reach it through its other names. If two
    /// names then differ, the result is untied.
    pub fn settle(
        &self,
        catalog: &Catalog,
        members: &[Member],
        placements: &mut Placements,
    ) -> Result<Outcome> {
        let outcome = Outcome { levels: self.levels.clone(), ..Outcome::default() };
        let mut settling =
            Settling { ties: self, catalog, members, outcome, has_warned_of_copies: false };
        let settled = settling.all(placements);
        let Settling { mut outcome, .. } = settling;
        for (key, source) in self.followers().filter(|(key, _)| !catalog.has(key)) {
            let is_unused = !self.has_head
                && self.groups.iter().any(|group| group.is_head(key))
                && !members.iter().any(|member| self.has_head_in(catalog, &member.contents));
            if settled.is_ok() && outcome.is_untied && !is_unused {
                outcome.copies.insert(key.into(), source.into());
            } else {
                placements.remove(key);
            }
        }
        settled.map(|()| outcome)
    }

    /// Whether the model that an adapter was trained in predicted tokens.
    fn has_head_in(&self, catalog: &Catalog, adapter: &Contents) -> bool {
        // If the checkpoint has no head, the adapter's names can show that it was trained with one:
        // a class with a head puts a prefix before the checkpoint's names.
        let has_other_names = || {
            let mut paths = adapter.targets.iter().map(|target| target.path());
            paths.any(|path| !catalog.has(&path) && !self.followers().any(|(key, _)| key == path))
        };
        let changes_head = || adapter.targets.iter().any(|target| roles::is_head(&target.module));
        let is_stated_class =
            adapter.hints.class.as_deref().is_some_and(|class| catalog.config.names_class(class));
        changes_head()
            || (!adapter.hints.is_for_other_task
                && (self.has_head || (!is_stated_class && has_other_names())))
    }
}

impl Settling<'_> {
    fn all(&mut self, placements: &mut Placements) -> Result<()> {
        self.check_shared_layers(placements)?;
        if self.ties.embeddings.is_none() && !self.ties.never_ties_head {
            self.check_unknown_names(placements)?;
        }
        let mut parted = None;
        for group in &self.ties.groups {
            parted = self.share(group, placements)?.or(parted);
        }
        self.outcome.is_untied = parted.is_some();
        parted.map_or(Ok(()), |keys| self.check_can_untie(keys))
    }

    /// Copies each effect to the other keys of the group that it reaches. Returns two keys whose
    /// effects differ after that, if there are any.
    fn share<'g>(
        &mut self,
        group: &'g TiedKeys,
        placements: &mut Placements,
    ) -> Result<Option<[&'g str; 2]>> {
        let effects = |key: &String| placements.get(&**key).cloned().unwrap_or_default();
        let own: Vec<_> = group.keys.iter().map(effects).collect();
        if own.iter().all(Vec::is_empty) {
            return Ok(None);
        }
        self.catalog.config.fields()?;
        check_assumed_tables(group, &own)?;
        let mut parted = None;
        for (to, key) in group.keys.iter().enumerate() {
            let mut reached: Vec<Placed> = Vec::new();
            let sources = own.iter().enumerate().filter(|(from, _)| *from != to);
            for (from, placed) in
                sources.flat_map(|(from, all)| all.iter().map(move |it| (from, it)))
            {
                let (source, adapter) = (&group.keys[from], &self.members[placed.adapter].contents);
                let is_certain = !group.is_in_doubt(source) && !group.is_in_doubt(key);
                let is_reached = self.reaches(group, placed, [source, key], &own[to]);
                if !is_reached && !are_alike(group, adapter, placed, &own, to)? {
                    parted = Some([&**source, &**key]);
                } else if is_reached && is_certain && !has_like(&reached, placed) {
                    reached.push(placed.clone());
                } else if is_reached && !is_certain && !is_frozen(placed) {
                    self.outcome.is_head_in_doubt = true;
                    self.outcome.warnings.push(format!(
                        "the config does not say whether {key} is tied to {source}, so only the embedding is changed; if it is tied, set {FLAG} to true in the base's config"
                    ));
                }
                // Once the tensors are untied, loaders use a stored copy that training may have
                // ignored. The result is then right only if that copy equals the first key's
                // tensor.
                let copy = from.max(to);
                let is_copy_used = is_reached
                    || !(adapter.dialect.conventions().shares_tied_table
                        || own[copy].iter().any(is_saved));
                if is_certain && is_copy_used && self.catalog.has(&group.keys[copy]) {
                    self.outcome.equal.insert([group.keys[0].clone(), group.keys[copy].clone()]);
                }
            }
            if !reached.is_empty() {
                placements.entry(self.catalog.shared(key)).or_default().extend(reached);
            }
        }
        let tables = || group.keys.iter().zip(&own).filter(|(key, _)| !group.is_head(key));
        if parted.is_some()
            && tables().count() > 1
            && tables().any(|(_, own)| !own.iter().all(is_frozen))
            && !std::mem::replace(&mut self.has_warned_of_copies, true)
        {
            self.outcome.warnings.push(format!(
                "the modules that shared {} now have a tensor each; load the result with transformers 5, since earlier versions may share it whatever the config says",
                group.keys[0]
            ));
        }
        Ok(parted)
    }

    /// Whether an effect on one name of a tied tensor also acts under another name. `others` are
    /// the effects that the other name has itself.
    fn reaches(
        &self,
        group: &TiedKeys,
        placed: &Placed,
        [from, to]: [&str; 2],
        others: &[Placed],
    ) -> bool {
        let adapter = &self.members[placed.adapter].contents;
        let mut own_others = others.iter().filter(|other| other.adapter == placed.adapter);
        // A bias is trained in place, so the change shows under all its names. That also holds for
        // the bias of BERT's head, whose module has no weight.
        let is_in_place = names::leaf(from) == "bias"
            && (is_saved(placed)
                || !self.catalog.has(&names::join(names::parent(&group.keys[0]), "weight")));
        if (is_frozen(placed) || is_in_place) && !has_like(others, placed) {
            true
        } else if group.is_head(from) {
            false
        } else if is_rows(placed) {
            // PEFT applies trained token rows to every tied module, unless that module has trained
            // rows or a trained copy of its own.
            !own_others.any(|other| is_rows(other) || (is_saved(other) && !is_frozen(other)))
        } else {
            // If the model was trained without its head, no change to the head can be wrong, so it
            // stays tied.
            let is_unused = group.is_head(to) && !self.ties.has_head_in(self.catalog, adapter);
            (self.has_one_module(adapter) || is_unused) && own_others.next().is_none()
        }
    }

    /// Whether the tool computes a tied head with the embedding's own module, as mlx-lm does.
    fn has_one_module(&self, adapter: &Contents) -> bool {
        adapter.dialect.conventions().shares_tied_table
            && !ties::has_own_head_in_mlx_lm(self.catalog)
    }

    fn check_can_untie(&mut self, [one, other]: [&str; 2]) -> Result<()> {
        let why = if self.ties.groups.iter().any(|group| group.is_fixed) {
            "cannot be switched off in this model, or scales its output as in T5"
        } else if !self.ties.shared.is_empty() {
            "also makes this model's layers share their weights"
        } else {
            if !ties::can_be_untied_in_mlx_lm(&self.catalog.config) {
                self.outcome.warnings.push("mlx-lm has no separate head for this type of model, so it cannot load the untied result; transformers can".into());
            }
            return Ok(());
        };
        bail!(
            Unsupported,
            "the adapter changes {one} and {other} in different ways, but they cannot be untied, because {FLAG} {why}; run the adapter unmerged"
        )
    }

    /// Refuses a change to a tensor that several layers use, since it would reach them all.
    fn check_shared_layers(&self, placements: &Placements) -> Result<()> {
        let is_shared = |path: &str| {
            let starts = [0].into_iter().chain(path.match_indices('.').map(|(dot, _)| dot + 1));
            let mut endings = starts.map(|start| &path[start..]);
            endings.any(|ending| self.ties.shared.iter().any(|it| it.find(ending).is_some()))
        };
        for (key, all) in placements.iter().filter(|_| !self.ties.shared.is_empty()) {
            ensure!(
                all.iter().all(|placed| is_frozen(placed) || !(is_shared(key) || is_shared(&placed.path))),
                Unsupported,
                "the adapter changes {key} for one module, but this model uses that tensor in several; run the adapter unmerged"
            );
        }
        Ok(())
    }

    /// For a base whose token embedding has no known name, or is in another stage: refuses a change
    /// whose effect on a tied head cannot be worked out.
    fn check_unknown_names(&self, placements: &Placements) -> Result<()> {
        let catalog = self.catalog;
        if !catalog.config.all(FLAG).contains(&&Value::Bool(true)) {
            return Ok(());
        }
        if let Some(head) = ties::stored_head(catalog).filter(|_| !catalog.is_whole) {
            let mut targets = self.members.iter().flat_map(|member| &member.contents.targets);
            ensure!(
                !targets.any(|target| roles::is_token_embedding(&target.module)),
                Unsupported,
                "the adapter changes the embedding, and this map holds only its tied copy, {head}; plan from the checkpoint's catalog"
            );
        }
        let tokens = catalog.config.all("vocab_size").first().and_then(|value| json::count(value));
        let keeps_tie = |placed: &Placed| {
            let adapter = &self.members[placed.adapter].contents;
            is_frozen(placed)
                || (!roles::is_head(names::parent(&placed.path))
                    && (is_rows(placed)
                        || self.has_one_module(adapter)
                        || adapter.hints.is_for_other_task))
        };
        for (key, placed) in placements.iter().filter(|_| self.ties.has_head) {
            let is_table = names::split_at_layer(key).is_none()
                && matches!(catalog.shape(key), Some(&[rows, _]) if Some(rows) == tokens);
            ensure!(
                !is_table || placed.iter().all(keeps_tie),
                Unsupported,
                "the adapter changes {key}, which {FLAG} seems to tie to another tensor, and lorafuse does not know this model's names for the two; run the adapter unmerged"
            );
        }
        Ok(())
    }
}

/// Refuses a change to an embedding that the encoder and the decoder of an unknown model share.
/// Switching the flag off may not untie them there.
fn check_assumed_tables(group: &TiedKeys, own: &[Vec<Placed>]) -> Result<()> {
    let tables = || group.keys.iter().zip(own).filter(|(key, _)| !group.is_head(key));
    let changed = tables().flat_map(|(_, own)| own).find(|placed| !is_frozen(placed));
    let is_shared =
        group.is_assumed && names::leaf(&group.keys[0]) == "weight" && tables().count() > 1;
    if let Some(placed) = changed.filter(|_| is_shared) {
        bail!(
            Unsupported,
            "the adapter changes {}, but the encoder and the decoder share {}, and this model is not known to have a way to untie them; run the adapter unmerged",
            placed.path,
            group.keys[0]
        );
    }
    Ok(())
}

/// Whether the adapter makes the same change as this one under the group's key number `to`.
fn are_alike(
    group: &TiedKeys,
    adapter: &Contents,
    placed: &Placed,
    own: &[Vec<Placed>],
    to: usize,
) -> Result<bool> {
    // If the embedding and the head have their usual names, their changes were already compared
    // when the adapter was opened.
    let has_usual_name = |(key, all): (&String, &Vec<Placed>)| {
        let has_role = if group.is_head(key) { roles::is_head } else { roles::is_token_embedding };
        all.iter().all(|placed| has_role(names::parent(&placed.path)))
    };
    if group.head.is_some() && own.len() == 2 && group.keys.iter().zip(own).all(has_usual_name) {
        return Ok(adapter.keeps_tying);
    }
    let like = own[to].iter().find(|other| kind_of(other) == kind_of(placed));
    match (&placed.effect, like.map(|other| &other.effect)) {
        (Effect::Saved { tensor, .. }, Some(Effect::Saved { tensor: other, .. })) => {
            matrix::are_equal(tensor, other)
        }
        _ => Ok(false),
    }
}

fn is_frozen(placed: &Placed) -> bool {
    matches!(placed.effect, Effect::Saved { is_frozen: true, .. })
}

fn is_saved(placed: &Placed) -> bool {
    matches!(placed.effect, Effect::Saved { .. })
}

fn is_rows(placed: &Placed) -> bool {
    matches!(&placed.effect, Effect::Update { update, .. } if update.replaced_rows().is_some())
}

/// What two effects must have in common to be compared: their adapter, whether they replace the
/// whole tensor, and whether they replace some of its rows.
fn kind_of(placed: &Placed) -> (usize, bool, bool) {
    (placed.adapter, is_saved(placed), is_rows(placed))
}

fn has_like(others: &[Placed], placed: &Placed) -> bool {
    others.iter().any(|other| kind_of(other) == kind_of(placed))
}
