//! Pieces of messages.

use std::fmt::Display;

/// The first few items, and how many more there are.
pub fn listed(items: impl IntoIterator<Item: Display>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let first: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
