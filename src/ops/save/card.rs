//! Tells the blank model card that PEFT saves with every adapter from one that a person wrote in.
//!
//! A blank card may be replaced along with its adapter. Any doubt makes it the user's own file.

use std::fs;
use std::path::Path;

use crate::update::module::CONFIG;

pub const FILE: &str = "README.md";
const TITLE: &str = "\n# Model Card for Model ID\n";
/// What stands in each field that has not been filled in.
const PLACEHOLDER: &str = "[More Information Needed]";
/// The keys that PEFT puts in the front matter, and the start of an entry in its list of tags.
const METADATA: [&str; 5] = ["base_model:", "library_name:", "pipeline_tag:", "tags:", "- "];
/// How the other lines of the form begin.
const FIXED_LINES: [&str; 8] = [
    "#",
    "<!--",
    "- PEFT ",
    "**BibTeX:**",
    "**APA:**",
    "Users (both direct",
    "Use the code below",
    "Carbon emissions can",
];

/// Whether the adapter in this folder has a card, and that card is still as PEFT made it.
///
/// PEFT saves the card just before the config, so a newer card has been edited. An older one may
/// have been too, because PEFT keeps a card's text when it saves into the same folder again.
pub fn is_blank_in(folder: &Path) -> bool {
    let changed = |name| {
        let file = fs::metadata(folder.join(name)).ok();
        file.filter(|file| file.is_file() && file.len() < 1 << 20)?.modified().ok()
    };
    changed(FILE).zip(changed(CONFIG)).is_some_and(|(card, config)| card <= config)
        && fs::read_to_string(folder.join(FILE)).is_ok_and(|text| is_blank(&text))
}

fn is_blank(text: &str) -> bool {
    let Some((front_matter, body)) = text.split_once(TITLE) else { return false };
    let is_empty_or_starts_with = |line: &str, starts: &[&str]| {
        line.trim().is_empty() || starts.iter().any(|start| line.starts_with(start))
    };
    front_matter.lines().all(|line| line == "---" || is_empty_or_starts_with(line, &METADATA))
        && (body.lines())
            .all(|line| line.contains(PLACEHOLDER) || is_empty_or_starts_with(line, &FIXED_LINES))
}
