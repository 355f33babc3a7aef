//! Brings the tokens in a GGUF model's metadata into line with an adapter's tokenizer.
//!
//! llama.cpp looks for added tokens in a text before it splits the rest, as transformers does. So they
//! can be carried over exactly. Any other change would also need new merges or scores.

use std::fmt::Display;

use super::OTHER_ROUTE;
use super::editor::Editor;
use crate::common::error::{Error, Result, ensure, error, printable};
use crate::common::options;
use crate::container::tokenizer::{AddedToken, Tokenizer, Vocabulary};
use crate::io::gguf::metadata::{ARCHITECTURE, Metadata, Value, types};

const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";
const MODEL: &str = "tokenizer.ggml.model";
const BYTE_LEVEL: &str = "gpt2";

const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
/// What the converter gives a token that SentencePiece does not know.
const NO_SCORE: f32 = -1000.0;

/// The arrays that have an item for each row of the embedding.
struct Table {
    tokens: Vec<Value>,
    types: Vec<Value>,
    scores: Option<Vec<Value>>,
}

impl Table {
    fn of(metadata: &Metadata) -> Option<Self> {
        let items = |key, item_type| Some(Vec::from_iter(metadata.get(key)?.items(item_type)?));
        let (tokens, types) = (items(TOKENS, types::STRING)?, items(TYPES, types::I32)?);
        let scores = items(SCORES, types::F32);
        let fits = |other: &Vec<Value>| other.len() == tokens.len();
        (fits(&types) && scores.as_ref().is_none_or(fits)).then_some(Self { tokens, types, scores })
    }

    fn store(&self, metadata: &mut Metadata) {
        metadata.set(TOKENS, Value::of_items(types::STRING, &self.tokens));
        metadata.set(TYPES, Value::of_items(types::I32, &self.types));
        if let Some(scores) = &self.scores {
            metadata.set(SCORES, Value::of_items(types::F32, scores));
        }
    }

    fn text(&self, id: usize) -> String {
        String::from_utf8_lossy(self.tokens[id].as_bytes().unwrap_or_default()).into()
    }

    /// The converter spells SentencePiece's mark for a space as a space in an added token.
    fn has(&self, id: usize, token: &str) -> bool {
        let spaced = |text: &str| text.replace('\u{2581}', " ");
        let is_same = |own: &Value| own.as_bytes() == Some(token.as_bytes());
        self.tokens
            .get(id)
            .is_some_and(|own| is_same(own) || spaced(&self.text(id)) == spaced(token))
    }

    fn is_one_of(&self, id: usize, types: &[i32]) -> bool {
        types.iter().any(|it| self.types[id] == Value::of_i32(*it))
    }

    fn resize(&mut self, rows: usize) -> Result<()> {
        let count = self.tokens.len();
        if let Some(id) = (rows..count).find(|id| !self.is_one_of(*id, &[UNUSED])) {
            let token = self.text(id);
            return Err(inexact(format_args!(
                "the adapter's embedding has no row for the base's token {token}"
            )));
        }
        self.tokens.truncate(rows);
        self.tokens.extend((count..rows).map(|id| Value::of_text(&format!("[PAD{id}]"))));
        self.types.resize(rows, Value::of_i32(UNUSED));
        self.scores.iter_mut().for_each(|scores| scores.resize(rows, Value::of_f32(NO_SCORE)));
        Ok(())
    }

    /// Puts a token into a row that is free, or that held another added token.
    fn add(&mut self, token: &AddedToken, is_byte_level: bool) -> Result<()> {
        let AddedToken { id, content, .. } = token;
        if !self.is_one_of(*id, &[UNUSED, CONTROL, USER_DEFINED]) {
            return Err(differs(content, *id, &self.text(*id)));
        } else if token.lstrip
            || token.rstrip
            || token.single_word
            || (token.normalized && !is_byte_level)
        {
            return Err(inexact(format_args!(
                "the new token {content} has lstrip, rstrip, single_word or normalized set"
            )));
        }
        // The converter takes these for control tokens, whatever the tokenizer says.
        let looks_special = content.starts_with("<|") && content.ends_with("|>");
        self.tokens[*id] = Value::of_text(content);
        self.types[*id] =
            Value::of_i32(if token.special || looks_special { CONTROL } else { USER_DEFINED });
        Ok(())
    }
}

fn inexact(why: impl Display) -> Error {
    error!(
        Unsupported,
        "{why}, and that cannot be carried into a GGUF model's tokenizer; {OTHER_ROUTE}"
    )
}

fn differs(token: &str, id: usize, in_base: &str) -> Error {
    inexact(format_args!(
        "the adapter's tokenizer has {token} at the id {id}, where the base has {in_base}"
    ))
}

/// `resized` is the number of the embedding's rows, if an adapter changes it.
pub fn carry(
    tokenizer: Option<&Tokenizer>,
    resized: Option<usize>,
    editor: &mut Editor,
) -> Result<()> {
    if tokenizer.is_none() && resized.is_none() {
        return Ok(());
    }
    let Some(mut table) = Table::of(&editor.metadata) else {
        ensure!(
            resized.is_none(),
            Unsupported,
            "the adapter resizes the embedding, and the base has no {TOKENS} with their types; {OTHER_ROUTE}"
        );
        editor.warnings.push(format!(
            "the adapter's tokenizer was not used, as the base has no {TOKENS} with their types"
        ));
        return Ok(());
    };
    let vocabulary = tokenizer.map(Tokenizer::vocabulary).unwrap_or_default();
    if let Some(rows) = resized {
        ensure!(
            rows <= table.tokens.len() || !vocabulary.added.is_empty(),
            Unsupported,
            "the adapter resizes the embedding to {rows} rows, and a GGUF model needs a token for each; pass {} with the folder of the tokenizer that it was trained with",
            options::tokenizer()
        );
        table.resize(rows)?;
        editor.changes.push(format!("{TOKENS} has {rows} tokens"));
        let size = format!("{}.vocab_size", editor.metadata.text(ARCHITECTURE).unwrap_or_default());
        if editor.metadata.get(&size).is_some() {
            editor.set_count(&size, rows, "");
        }
    }
    let added =
        add_tokens(&mut table, &vocabulary, editor.metadata.text(MODEL) == Some(BYTE_LEVEL))?;
    if let Some(first) = added.first() {
        let change =
            format!("{TOKENS} has the adapter's new tokens ({}, such as {first})", added.len());
        editor.changes.push(printable(&change));
    }
    if resized.is_some() || !added.is_empty() {
        table.store(&mut editor.metadata);
    }
    tokenizer.map_or(Ok(()), |tokenizer| set_roles(tokenizer, &table, editor))
}

/// Returns the tokens that are new. One that has no row is left to [`set_roles`].
fn add_tokens<'v>(
    table: &mut Table,
    vocabulary: &'v Vocabulary,
    is_byte_level: bool,
) -> Result<Vec<&'v str>> {
    let rows = table.tokens.len();
    let others = vocabulary
        .ids
        .iter()
        .filter(|(token, id)| !vocabulary.added.contains_key(*id) && !table.has(**id, token));
    if let Some((token, &id)) = others.min_by_key(|(_, id)| **id) {
        return Err(differs(token, id, &if id < rows { table.text(id) } else { "none".into() }));
    }
    let mut new = Vec::new();
    for (id, token) in vocabulary.added.range(..rows) {
        if !table.has(*id, &token.content) {
            table.add(token, is_byte_level)?;
            new.push(&*token.content);
        }
    }
    Ok(new)
}

/// Carries over the tokens that start and end a text.
fn set_roles(tokenizer: &Tokenizer, table: &Table, editor: &mut Editor) -> Result<()> {
    let (tokens, rows) = (tokenizer.tokens(), table.tokens.len());
    if let Some((token, id)) = tokens.last.as_ref().filter(|(_, id)| *id >= rows) {
        editor.warnings.push(printable(&format!(
            "the tokenizer of {} gives {token} the id {id}, but the model has only {rows} rows, so the result does not get that token; if training used it, save the adapter with save_embedding_layers=True",
            tokenizer.folder.display()
        )));
    }
    for role in ["bos_token", "eos_token"] {
        let Some((token, id)) = tokens.roles.get(role) else { continue };
        let id = id.filter(|id| *id < rows).or_else(|| (0..rows).find(|id| table.has(*id, token)));
        let id = id.ok_or_else(|| {
            inexact(format_args!(
                "the adapter's {role} is {token}, which has no row in the embedding"
            ))
        })?;
        editor.set_count(
            &format!("tokenizer.ggml.{role}_id"),
            id,
            &format!(" ({token}, from the tokenizer)"),
        );
    }
    for switch in ["add_bos_token", "add_eos_token"] {
        let key = format!("tokenizer.ggml.{switch}");
        // Only a flag that both state is compared, as each tool has its own defaults.
        if let Some(is_on) =
            tokens.switches.get(switch).filter(|_| editor.metadata.get(&key).is_some())
            && editor.metadata.get(&key) != Some(&Value::of_bool(*is_on))
        {
            editor.warnings.push(format!(
                "the adapter's tokenizer has {switch} = {is_on}, and the result keeps the base's {key}; if training changed that, set that key in the result with gguf-py's gguf-set-metadata"
            ));
        }
    }
    Ok(())
}
