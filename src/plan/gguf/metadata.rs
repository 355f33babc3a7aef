//! The result's metadata. It stands for the config, the tokenizer and the chat template at once.

use std::collections::BTreeMap;

use super::editor::Editor;
use super::tokens;
use crate::adapter::Member;
use crate::catalog::Catalog;
use crate::common::dtype::DType;
use crate::common::error::{Result, printable};
use crate::common::names;
use crate::common::words::listed;
use crate::container::tokenizer::Tokenizer;
use crate::io::gguf::metadata::{Metadata, Value, types};
use crate::plan::options::Options;
use crate::plan::side::tokenizer::Candidates;
use crate::plan::side::unused;
use crate::plan::sizes::Sizes;
use crate::plan::step::{Source, Step};

/// A label for the type of most of the weights.
const FILE_TYPE: &str = "general.file_type";
const FILE_TYPES: [(DType, u32); 3] = [(DType::F32, 0), (DType::F16, 1), (DType::BF16, 32)];
/// Any further template is under this key and its name, and the plural lists those names.
const TEMPLATE: &str = "tokenizer.chat_template";
const TEMPLATE_NAMES: &str = "tokenizer.chat_templates";

/// What follows from the steps, and from the files beside the adapters.
pub fn edit(
    base: &Metadata,
    original: &Catalog,
    members: &[Member],
    options: &Options,
    steps: &[Step],
    sizes: &Sizes,
) -> Result<Editor> {
    let mut editor = Editor { metadata: base.clone(), ..Editor::default() };
    let retyped =
        steps.iter().filter(|step| step.to != step.from && matches!(step.source, Source::Base(_)));
    let is_asked = options.request.dequantize || options.request.dtype.is_some();
    if let Some(largest) = retyped.filter(|_| is_asked).max_by_key(|step| step.output_bytes())
        && let Some((_, label)) = FILE_TYPES.iter().find(|(dtype, _)| *dtype == largest.to.real())
    {
        editor.set_count(FILE_TYPE, *label as usize, "");
    }

    for beside in members.iter().filter_map(|member| member.contents.beside.as_ref()) {
        editor.warnings.extend(unused::account(beside, Some(original))?);
        if !beside.settings.is_empty() {
            editor.warnings.push(printable(&format!(
                "{} also holds {}, which a GGUF model has no place for; if training changed a setting there, such as the rotary scaling, {}",
                beside.folder.display(),
                listed(beside.settings.iter().map(|file| file.display())),
                super::OTHER_ROUTE
            )));
        }
    }
    let candidates = Candidates::of(members, options.tokenizer.as_deref())?;
    let choice = candidates.choose(&Tokenizer::default())?;
    tokens::carry(choice.whole.as_deref(), sizes.vocabulary, &mut editor)?;
    choice.template.iter().for_each(|tokenizer| set_templates(tokenizer, &mut editor));
    Ok(editor)
}

fn set_templates(tokenizer: &Tokenizer, editor: &mut Editor) {
    let key = |name: &str| match name {
        "default" => TEMPLATE.to_owned(),
        // gguf-py spells a name so.
        _ => format!("{TEMPLATE}.{}", name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")),
    };
    let templates = tokenizer.templates().into_iter();
    let new: BTreeMap<_, _> = templates.map(|(name, text)| (key(&name), text)).collect();
    let is_template = |key: &str| names::is_within(key, TEMPLATE);
    let is_same = |(key, text): (&String, &String)| editor.metadata.text(key) == Some(text);
    let count = editor.metadata.keys().filter(|key| is_template(key)).count();
    if new.is_empty() || (count == new.len() && new.iter().all(is_same)) {
        return;
    }
    editor
        .metadata
        .retain(|key| key != TEMPLATE_NAMES && (!is_template(key) || new.contains_key(key)));
    new.iter().for_each(|(key, text)| _ = editor.metadata.set(key, Value::of_text(text)));
    let names = new.keys().filter_map(|key| key.get(TEMPLATE.len() + 1..));
    let names: Vec<_> = names.map(Value::of_text).collect();
    if !names.is_empty() {
        editor.metadata.set(TEMPLATE_NAMES, Value::of_items(types::STRING, &names));
    }
    let folder = tokenizer.folder.display();
    editor.changes.push(printable(&format!("{TEMPLATE} is that of {folder}")));
}
