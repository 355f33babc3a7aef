//! An adapter's outline: its config's fields and patterns, its keys and its shapes.

#![no_main]

use lorafuse_fuzz::{RULE, open, weights};

libfuzzer_sys::fuzz_target!(|outline: &str| {
    if let Some((config, lines)) = outline.split_once(RULE) {
        weights(lines).and_then(|weights| open(&weights, Some(config)));
    }
});
