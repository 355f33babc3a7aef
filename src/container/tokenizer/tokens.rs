//! What we keep of a tokenizer's vocabulary and special tokens. The vocabulary itself is too large.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{CONFIG, Tokenizer};
use crate::common::error::ErrorKind;
use crate::io::json::{self, Object};

const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token"];
/// Settings that change the ids of a text.
const SWITCHES: [&str; 4] = ["add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case"];
/// Tokens that a processor replaces before the model looks them up, so that they need no row.
const PLACEHOLDERS: [&str; 3] = ["image_token", "video_token", "audio_token"];

#[derive(Debug)]
pub struct Tokens {
    /// A hash of every token with its id, if the vocabulary is in a form that we read.
    pub(super) digest: Option<u128>,
    added: BTreeMap<String, usize>,
    /// The token in each role, such as `eos_token`, with its id if that is known.
    pub roles: BTreeMap<&'static str, (String, Option<usize>)>,
    pub switches: BTreeMap<&'static str, bool>,
    /// The token with the highest id.
    pub last: Option<(String, usize)>,
}

impl Tokens {
    pub(super) fn of(tokenizer: &Tokenizer) -> Self {
        let config = tokenizer.object(CONFIG).unwrap_or_default();
        let special = tokenizer.object("special_tokens_map.json").unwrap_or_default();
        // transformers reads that file only for a config from before it listed the added tokens.
        let is_older = !config.contains_key("added_tokens_decoder");
        let sources = if is_older { [&special, &config] } else { [&config, &special] };
        let token = |role: &str| sources.iter().find_map(|fields| content(fields.get(role)?));

        let mut added = added_tokens(tokenizer, &config);
        let vocabulary = vocabulary(tokenizer, &mut added);
        let added: BTreeMap<_, _> = added.into_iter().map(|it| (it.content, it.id)).collect();
        let is_known = vocabulary.is_some();
        let mut ids = vocabulary.unwrap_or_default();
        ids.extend(added.clone());

        let hashes = ids.iter().map(|(token, id)| xxh3_128_with_seed(token.as_bytes(), *id as u64));
        let role = |role| token(role).map(|it| (role, (it.to_owned(), ids.get(it).copied())));
        let switch = |name| Some((name, config.get(name)?.as_bool()?));
        let placeholders = PLACEHOLDERS.map(token);
        let looked_up =
            ids.iter().filter(|(token, _)| !placeholders.contains(&Some(token.as_str())));
        Self {
            digest: is_known.then(|| hashes.fold(0, u128::wrapping_add)),
            roles: ROLES.into_iter().filter_map(role).collect(),
            switches: SWITCHES.into_iter().filter_map(switch).collect(),
            last: looked_up
                .max_by_key(|(token, id)| (**id, *token))
                .map(|(it, id)| (it.clone(), *id)),
            added,
        }
    }

    pub fn has_added(&self, token: &str) -> bool {
        self.added.contains_key(token)
    }

    /// Only newer versions list the special tokens among the added ones, so those need not match.
    pub(super) fn adds_the_same_as(&self, other: &Self) -> bool {
        let is_within = |one: &Self, other: &Self| {
            one.added.iter().all(|(token, id)| match other.added.get(token) {
                Some(theirs) => theirs == id,
                None => other.roles.values().any(|(special, _)| special == token),
            })
        };
        is_within(self, other) && is_within(other, self)
    }

    /// Whether both have the same special tokens and settings. If only one of them states a value,
    /// that is assumed to be the default of its class. A pad token is the exception, as training
    /// often adds one.
    pub(super) fn has_same_roles(&self, other: &Self) -> bool {
        let has_pad = |tokens: &Self| tokens.roles.contains_key("pad_token");
        let states_none = self.roles.is_empty() || other.roles.is_empty();
        (states_none || has_pad(self) == has_pad(other))
            && self.roles.iter().all(|(it, own)| other.roles.get(it).is_none_or(|it| it.0 == own.0))
            && self
                .switches
                .iter()
                .all(|(it, own)| other.switches.get(it).is_none_or(|it| it == own))
    }
}

/// A token is saved as its text, or as an object with its text and its options.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

/// A later entry for a token or an id counts more than an earlier one.
fn added_tokens(tokenizer: &Tokenizer, config: &Object) -> Vec<AddedToken> {
    let plain = |content, id| AddedToken { id, content, ..AddedToken::default() };
    let by_token = tokenizer.object("added_tokens.json").into_iter().flatten();
    let by_token = by_token.filter_map(|(token, id)| Some(plain(token, json::count(&id)?)));
    let by_id = config.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    let by_id = by_id.filter_map(|(id, token)| {
        let options = AddedToken::deserialize(token).unwrap_or_default();
        Some(AddedToken { id: id.parse().ok()?, content: content(token)?.into(), ..options })
    });
    by_token.chain(by_id).collect()
}

/// Every token of a tokenizer.
#[derive(Default)]
pub struct Vocabulary {
    /// It is empty if the vocabulary is in a form that we do not read.
    pub ids: Ids,
    /// By id.
    pub added: BTreeMap<usize, AddedToken>,
}

impl Tokenizer {
    /// Reads the files anew, since the result is too large to keep.
    pub fn vocabulary(&self) -> Vocabulary {
        let mut added = added_tokens(self, &self.object(CONFIG).unwrap_or_default());
        let ids = vocabulary(self, &mut added).unwrap_or_default();
        Vocabulary { ids, added: added.into_iter().map(|token| (token.id, token)).collect() }
    }
}

/// Reads the file that transformers prefers, which may add to `added`.
fn vocabulary(tokenizer: &Tokenizer, added: &mut Vec<AddedToken>) -> Option<Ids> {
    let kind = ErrorKind::InvalidCheckpoint;
    if let Some(path) = tokenizer.file("tokenizer.json") {
        let file: TokenizerFile = json::read(path, kind).ok()?;
        added.extend(file.added_tokens);
        Some(file.model.vocab)
    } else if let Some(path) = tokenizer.file("vocab.json") {
        json::read(path, kind).ok()
    } else {
        let text = json::read_text(tokenizer.file("vocab.txt")?, kind).ok()?;
        Some(text.lines().map(String::from).zip(0..).collect())
    }
}

type Ids = HashMap<String, usize>;

#[derive(Deserialize)]
struct TokenizerFile {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    model: Model,
}

/// A token that is looked for in a text before the rest is split, with the options for that search.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AddedToken {
    pub id: usize,
    pub content: String,
    pub special: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    pub single_word: bool,
    pub normalized: bool,
}

#[derive(Deserialize)]
struct Model {
    #[serde(deserialize_with = "ids")]
    vocab: Ids,
}

/// A map from tokens to ids or, for a unigram model, a list of tokens with their scores.
fn ids<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Ids, D::Error> {
    struct Either;
    impl<'de> Visitor<'de> for Either {
        type Value = Ids;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a vocabulary")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Ids, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Ids, A::Error> {
            let entries = std::iter::from_fn(|| list.next_element().transpose()).zip(0..);
            entries.map(|(entry, id)| entry.map(|(token, IgnoredAny)| (token, id))).collect()
        }
    }
    deserializer.deserialize_any(Either)
}
