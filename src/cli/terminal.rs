//! Words, numbers and the progress bar, as a person sees them.

use std::fmt::Display;
use std::io::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Names come from files, and must not be able to drive the terminal that shows them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// Writes text that is already printable to stderr. If that fails, there is nobody to tell.
pub fn tell(level: &str, message: impl Display) {
    // In one write, since the ranks of a group share a terminal.
    std::io::stderr().write_all(format!("{level}: {message}\n").as_bytes()).ok();
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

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

/// A number to four significant digits.
pub fn rounded(value: f64) -> String {
    let short: f64 = format!("{value:.3e}").parse().unwrap_or(value);
    if short == 0.0 || (1e-4..1e6).contains(&short.abs()) {
        short.to_string()
    } else {
        format!("{short:e}")
    }
}

/// A bar of bytes on stderr, if that is a terminal. It is erased when its last clone is dropped.
pub fn progress_bar(verb: &'static str) -> ProgressBar {
    let template = "{prefix} [{wide_bar}] {decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is constant");
    ProgressBar::no_length()
        .with_style(style.progress_chars("=> "))
        .with_prefix(verb)
        .with_finish(ProgressFinish::AndClear)
}
