//! A token embedding and a head that are one tensor, until an adapter changes them differently.

use std::collections::BTreeMap;

use serde_json::Value;

use super::place::{Effect, Placed, Placements};
use super::quantization::describe;
use crate::adapter::Member;
use crate::adapter::contents::Contents;
use crate::adapter::update::Update;
use crate::error::{Result, bail, ensure};
use crate::format::json;
use crate::{Catalog, Dialect, names};

pub const FLAG: &str = "tie_word_embeddings";

/// mlx-lm's classes for these have no head to load an untied one into.
const HEADLESS_IN_MLX_LM: [&str; 12] = [
    "gpt2",
    "gemma",
    "gemma2",
    "gemma3n",
    "cohere",
    "cohere2",
    "lfm2",
    "lfm2_moe",
    "hunyuan",
    "phi3small",
    "lille-130m",
    "afm7",
];

/// transformers would not find the head of these under any name that [`head_name`] gives.
const OTHERWISE_NAMED: [&str; 13] = [
    "t5gemma",
    "t5gemma2",
    "xlnet",
    "xlm",
    "flaubert",
    "git",
    "rwkv",
    "vilt",
    "blip",
    "fsmt",
    "speecht5",
    "neomme",
    "ultrabert",
];

/// The two ends of a model, by their keys.
pub struct Ends {
    pub embedding: String,
    pub head: String,
    /// Whether they are one tensor. If both are stored and the config is silent, nothing says.
    pub is_tied: Option<bool>,
    /// Other keys that the same flag ties, each with the key that it is tied to.
    pub followers: Vec<(String, String)>,
}

#[derive(Default)]
pub struct Outcome {
    pub is_untied: bool,
    /// Keys that the result gains, each with the key that it starts as a copy of.
    pub copies: BTreeMap<String, String>,
    /// The two ends, if both are stored and one gets the other's change.
    pub twins: Option<[String; 2]>,
    pub warnings: Vec<String>,
}

impl Catalog {
    /// Whether the model's head is its token embedding, and not a tensor of its own.
    pub fn is_tied(&self) -> bool {
        Ends::of(self).is_some_and(|ends| ends.is_tied == Some(true) && has_head(self))
    }
}

fn weights(catalog: &Catalog, role: fn(&str) -> bool) -> impl Iterator<Item = &str> {
    catalog.names().filter(move |key| {
        key.strip_suffix(".weight").is_some_and(|module| role(module) && !module.starts_with("mtp"))
    })
}

/// Whether the checkpoint is of a class that predicts tokens, as far as its config says.
fn has_head(catalog: &Catalog) -> bool {
    let marks = ["LM", "Generation", "PreTraining", "MT"];
    let classes = catalog.config.all("architectures");
    let mut classes = classes
        .iter()
        .filter_map(|list| list.as_array())
        .flatten()
        .filter_map(Value::as_str)
        .peekable();
    classes.peek().is_none() || classes.any(|class| marks.iter().any(|mark| class.contains(mark)))
}

impl Ends {
    pub fn of(catalog: &Catalog) -> Option<Self> {
        let preference =
            |key: &&str| (!key.ends_with("shared.weight"), key.contains("encoder."), key.len());
        let embedding = weights(catalog, names::is_token_embedding).min_by_key(preference)?;
        let stored_head = weights(catalog, names::is_head).min_by_key(|key| key.len());
        let flags: Vec<_> =
            catalog.config.all(FLAG).into_iter().filter_map(Value::as_bool).collect();
        let is_tied = match stored_head {
            Some(_) => flags.first().copied(),
            // transformers 4 left the flag out when it was true.
            None => Some(flags.is_empty() || flags.contains(&true)),
        };
        let head = stored_head
            .map_or_else(|| format!("{}.weight", head_name(catalog, embedding)), String::from);

        let mut followers = Vec::new();
        let bias = names::join(names::parent(names::parent(&head)), "bias");
        if head.ends_with(".decoder.weight") && catalog.has(&bias) {
            followers.push((names::join(names::parent(&head), "bias"), bias));
        }
        if let Some(root) = embedding.strip_suffix("shared.weight") {
            followers.extend(
                ["encoder", "decoder"]
                    .map(|half| (format!("{root}{half}.embed_tokens.weight"), embedding.into())),
            );
        }
        Some(Self { embedding: embedding.into(), head, is_tied, followers })
    }

    /// The keys that an adapter may name although the base does not store them.
    pub fn aliases(&self) -> impl Iterator<Item = &str> {
        let all = std::iter::once(&self.head).chain(self.followers.iter().map(|(key, _)| key));
        all.filter(|_| self.is_tied == Some(true)).map(String::as_str)
    }

    /// Gives each end what acts on it in the unmerged model, and unties them if that differs.
    pub fn settle(
        &self,
        catalog: &Catalog,
        members: &[Member],
        placements: &mut Placements,
    ) -> Result<Outcome> {
        self.gather_followers(placements)?;
        let mut outcome = Outcome::default();
        if self.is_tied != Some(false) {
            self.share(catalog, members, placements, &mut outcome)?;
        }
        if outcome.is_untied {
            self.check_can_untie(catalog, &mut outcome.warnings)?;
        }

        for (key, leader) in &self.followers {
            placements.insert(key.clone(), placements.get(leader).cloned().unwrap_or_default());
        }
        let tied = self
            .followers
            .iter()
            .map(|(key, leader)| (key, leader))
            .chain([(&self.head, &self.embedding)]);
        for (key, leader) in tied.filter(|(key, _)| !catalog.has(key)) {
            if outcome.is_untied {
                outcome.copies.insert(key.clone(), leader.clone());
            } else if self.is_tied == Some(true) || *key != self.head {
                placements.remove(key);
            }
        }
        placements.retain(|_, placed| !placed.is_empty());
        Ok(outcome)
    }

    /// Copies to each end what reaches it through the other, and sees whether they then agree.
    fn share(
        &self,
        catalog: &Catalog,
        members: &[Member],
        placements: &mut Placements,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let ends = [&self.embedding, &self.head];
        let [input, output] = ends.map(|key| placements.get(key).cloned().unwrap_or_default());
        let twins = || catalog.has(&self.head).then(|| ends.map(String::clone));
        for (own, other_key, others) in
            [(&input, &self.head, &output), (&output, &self.embedding, &input)]
        {
            for placed in own {
                catalog.config.fields()?;
                let adapter = &members[placed.adapter].contents;
                if !acts_on_both(placed, others, adapter, catalog) {
                    outcome.is_untied |= !adapter.ends_agree;
                    // Untying brings a stored head into use, which training may have ignored.
                    let is_kept = adapter.dialect == Dialect::Peft && !output.iter().any(is_saved);
                    if self.is_tied == Some(true) && is_kept {
                        outcome.twins = twins();
                    }
                } else if self.is_tied == Some(true) {
                    placements.entry(other_key.clone()).or_default().push(placed.clone());
                    outcome.twins = twins();
                } else if !is_frozen(placed) {
                    outcome.warnings.push(format!(
                        "the config does not say whether {} is tied to {}, so only the embedding is changed; if it is tied, set {FLAG} to true in the base's config",
                        self.head, self.embedding
                    ));
                }
            }
        }
        Ok(())
    }

    /// Moves what an adapter says of a follower to its leader.
    fn gather_followers(&self, placements: &mut Placements) -> Result<()> {
        for (key, leader) in &self.followers {
            let moved = placements.remove(key).unwrap_or_default();
            let leading = placements.entry(leader.clone()).or_default();
            if let Some(placed) = moved
                .iter()
                .chain(&*leading)
                .find(|placed| *leader == self.embedding && !is_frozen(placed))
            {
                bail!(
                    Unsupported,
                    "the adapter changes {}, but the encoder and the decoder share {leader}, and a checkpoint cannot change it for one of them; run the adapter unmerged",
                    placed.path
                );
            }
            let new: Vec<_> =
                moved.into_iter().filter(|placed| !has_like(leading, placed)).collect();
            leading.extend(new);
        }
        Ok(())
    }

    fn check_can_untie(&self, catalog: &Catalog, warnings: &mut Vec<String>) -> Result<()> {
        ensure!(
            !catalog.names().any(|key| key.contains(".SelfAttention.")),
            Unsupported,
            "the adapter changes {} and not {}, but in a T5 model {FLAG} also scales the output, so they cannot be untied; run the adapter unmerged",
            self.head,
            self.embedding
        );
        ensure!(
            catalog.has(&self.head)
                || !catalog.config.is_type(|name| OTHERWISE_NAMED.contains(&name)),
            Unsupported,
            "the adapter changes {} and not the head that is tied to it, and lorafuse cannot untie this type of model; run the adapter unmerged",
            self.embedding
        );
        if catalog.config.is_type(|name| HEADLESS_IN_MLX_LM.contains(&name)) {
            warnings.push("mlx-lm has no separate head for this type of model, so it cannot load the untied result; transformers can".into());
        }
        Ok(())
    }
}

fn is_frozen(placed: &Placed) -> bool {
    matches!(placed.effect, Effect::Saved { is_frozen: true, .. })
}

fn is_saved(placed: &Placed) -> bool {
    matches!(placed.effect, Effect::Saved { .. })
}

fn is_rows(placed: &Placed) -> bool {
    matches!(placed.effect, Effect::Update { update: Update::Rows { .. }, .. })
}

/// Whether the same adapter has an effect of the same sort among these.
fn has_like(others: &[Placed], placed: &Placed) -> bool {
    let sort = |placed: &Placed| (placed.adapter, is_saved(placed), is_rows(placed));
    others.iter().any(|other| sort(other) == sort(placed))
}

/// Whether an effect on one end of a tied pair reaches the other, whose own effects are `others`.
fn acts_on_both(placed: &Placed, others: &[Placed], adapter: &Contents, catalog: &Catalog) -> bool {
    let mut own_others = others.iter().filter(|other| other.adapter == placed.adapter);
    if is_frozen(placed) && !has_like(others, placed) {
        true
    } else if names::is_head(names::parent(&placed.path)) {
        false
    } else if is_rows(placed) {
        !own_others.any(|other| is_rows(other) || (is_saved(other) && !is_frozen(other)))
    } else {
        // mlx-lm computes a tied head with the embedding's module. Without a head, nothing can differ.
        let has_one_end = (adapter.dialect == Dialect::MlxLm && !has_own_head_in_mlx_lm(catalog))
            || adapter.hints.is_for_other_task
            || (!has_head(catalog) && catalog.has(&placed.path));
        has_one_end && own_others.next().is_none()
    }
}

/// Whether mlx-lm gives the model a separate head, although transformers would tie it.
fn has_own_head_in_mlx_lm(catalog: &Catalog) -> bool {
    let config = &catalog.config;
    (config.is_type(|name| name == "minicpm") && config.all(FLAG).is_empty())
        || (config.is_type(|name| ["gemma3_text", "recurrent_gemma"].contains(&name))
            && weights(catalog, names::is_head).next().is_some())
}

/// For a base whose token embedding has no known name, or is in another stage: refuses a change
/// whose effect on a tied head cannot be worked out.
pub fn check_unknown_ends(
    catalog: &Catalog,
    members: &[Member],
    placements: &Placements,
) -> Result<()> {
    let is_tied = catalog.config.all(FLAG).iter().any(|flag| flag.as_bool() == Some(true));
    if let Some(head) =
        weights(catalog, names::is_head).next().filter(|_| is_tied && !catalog.is_whole)
    {
        let mut targets = members.iter().flat_map(|member| &member.contents.targets);
        ensure!(
            !targets.any(|target| names::is_token_embedding(&target.module)),
            Unsupported,
            "the adapter changes the embedding, and this map holds only its tied copy, {head}; plan from the checkpoint's catalog"
        );
    }
    let tokens = catalog.config.all("vocab_size").first().and_then(|value| json::count(value));
    for (key, placed) in placements.iter().filter(|_| is_tied) {
        let is_table = names::split_at_layer(key).is_none()
            && matches!(catalog.shape(key), Some(&[rows, _]) if Some(rows) == tokens);
        ensure!(
            !is_table
                || !has_head(catalog)
                || placed.iter().all(|placed| acts_on_both(
                    placed,
                    &[],
                    &members[placed.adapter].contents,
                    catalog
                )),
            Unsupported,
            "the adapter changes {key}, which {FLAG} seems to tie to another tensor, and lorafuse does not know this model's names for the two; run the adapter unmerged"
        );
    }
    Ok(())
}

/// What the head would be called if it were stored.
fn head_name(catalog: &Catalog, embedding: &str) -> String {
    // A masked language model stores the head's bias.
    let vocabulary =
        describe(catalog, embedding).ok().and_then(|(_, shape)| shape.first().copied());
    for module in catalog.names().filter_map(|key| {
        key.strip_suffix(".bias")
            .filter(|_| catalog.shape(key) == vocabulary.as_ref().map(std::slice::from_ref))
    }) {
        let has_children = catalog.names_in(module).nth(1).is_some();
        let head = if has_children { names::join(module, "decoder") } else { module.into() };
        if names::is_head(&head) {
            return head;
        }
    }
    let is_type = |types: &[&str]| catalog.config.is_type(|name| types.contains(&name));
    let name = if embedding.ends_with("embed_in.weight") {
        "embed_out"
    } else if is_type(&["whisper", "moonshine"]) {
        "proj_out"
    } else if is_type(&["biogpt", "trocr"]) {
        "output_projection"
    } else {
        "lm_head"
    };
    // The head sits beside the module that holds the text model, which may itself be nested.
    let root = [".model.", ".transformer."]
        .iter()
        .find_map(|body| embedding.split_once(body))
        .map_or("", |(root, _)| root);
    names::join(root, name)
}
