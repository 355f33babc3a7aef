//! A regular expression from transformers' tables.

use std::sync::OnceLock;

use fancy_regex::{Captures, Regex};
use serde::Deserialize;

/// It is compiled and run only for names that contain its longest word, and few names do.
#[derive(Deserialize)]
#[serde(from = "String")]
pub struct Pattern {
    pub text: String,
    word: String,
    regex: OnceLock<Regex>,
}

impl From<String> for Pattern {
    fn from(text: String) -> Self {
        Self { word: required_word(&text), text, regex: OnceLock::new() }
    }
}

impl Pattern {
    /// The first match anywhere in the name.
    pub fn find<'n>(&self, name: &'n str) -> Option<Captures<'n, str>> {
        name.contains(&self.word).then(|| self.regex().captures(name).ok().flatten())?
    }

    /// The text that it matches, if it is no more than that text with anchors and look-around.
    pub(super) fn plain_text(&self) -> Option<String> {
        let start = self.text.split("(?!").next()?;
        let text = start.replace(r"\b", "").replace(['^', '$', '\\'], "");
        text.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c)).then_some(text)
    }

    pub(super) fn regex(&self) -> &Regex {
        self.regex.get_or_init(|| Regex::new(&self.text).expect("a test compiles every pattern"))
    }
}

/// The longest run of plain characters that every match contains. It may be empty.
fn required_word(pattern: &str) -> String {
    let (mut words, mut depth) = (vec![String::new()], 0_usize);
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        let is_optional = matches!(characters.peek(), Some('?' | '*' | '{'));
        match character {
            '|' if depth == 0 => return String::new(),
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.saturating_sub(1),
            '\\' => drop(characters.next()),
            'a'..='z' | 'A'..='Z' | '0'..='9' | '_' if depth == 0 && !is_optional => {
                words.last_mut().expect("never empty").push(character);
                continue;
            }
            _ => {}
        }
        words.push(String::new());
    }
    words.into_iter().max_by_key(String::len).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::required_word;

    #[test]
    fn a_word_that_a_match_may_lack_is_not_required() {
        assert_eq!(required_word(r"^model(?!\.(language_model|visual))"), "model");
        assert_eq!(required_word(r"\bexperts?\.[abcdefghi]"), "expert");
        assert_eq!(required_word("encoder|decoder"), "");
    }
}
