//! The model card of an upload. A result has a copy of its base's card, which describes another
//! model, so only the licence is taken from that.

use std::path::Path;
use std::{fs, io};

use serde_json::json;

use crate::common::error::{IoContext, Result, printable};
use crate::record::{Record, name};

pub const FILE: &str = "README.md";

const LICENCE_KEYS: [&str; 3] = ["license", "license_name", "license_link"];

pub fn text(repository: &str, folder: &Path, record: &Record) -> Result<String> {
    let path = folder.join(FILE);
    let base_card = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read.or_cannot("read", &path)?,
    };
    let mut lines = vec!["---".to_owned()];
    lines.extend(licence(&String::from_utf8_lossy(&base_card)).map(String::from));
    // The hub refuses a card whose base is not a hub id.
    let base_id = record.base_name().filter(|base| name::is_hub_id(base));
    lines.extend(base_id.map(|id| format!("base_model: {}", json!(id))));
    lines.push(format!("tags:\n- lorafuse\n---\n\n# {repository}\n"));
    let base = record.base_name().map_or("a base model".into(), code);
    lines
        .push(format!("This is {base}, with these adapters fused into its weights by lorafuse:\n"));
    lines.extend(record.adapters().map(|adapter| {
        let name = adapter.name().map_or("An adapter with no name".into(), code);
        format!("- {name}, at the scale {}", adapter.scale())
    }));
    lines.push(
        "\nEach scale multiplies the adapter's own. The base model's licence applies.\n".into(),
    );
    Ok(lines.join("\n"))
}

/// The lines of a card's YAML header that state its licence, as they are written there.
fn licence(card: &str) -> impl Iterator<Item = &str> {
    let mut lines = card.trim_start_matches('\u{feff}').trim_start().lines();
    let has_header = lines.next().is_some_and(|line| line.trim_end() == "---");
    let mut is_licence = false;
    lines.take_while(move |line| has_header && line.trim_end() != "---").filter(move |line| {
        // Any other line goes on with the value of the key before it.
        if !line.is_empty() && !line.starts_with([' ', '\t', '-', '#']) {
            let key = line.split(':').next().unwrap_or_default();
            is_licence = LICENCE_KEYS.contains(&key.trim().trim_matches(['"', '\'']));
        }
        is_licence
    })
}

/// A name as Markdown shows it literally.
fn code(name: &str) -> String {
    format!("`{}`", printable(name).replace('`', "'"))
}
