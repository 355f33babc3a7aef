//! An adapter's outline, a base's, and perhaps an index, taken through planning and fusing.

#![no_main]

use std::fs;

use lorafuse::Checkpoint;
use lorafuse_fuzz::{RULE, fuse, open, weights};

fn run(outlines: &str) -> Option<()> {
    let mut parts = outlines.split(RULE);
    let (config, lines) = (parts.next()?, parts.next()?);
    let adapter = open(&weights(lines)?, Some(config))?;
    let folder = tempfile::tempdir().unwrap();
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    write("config.json", parts.next()?.as_bytes());
    write("model.safetensors", &weights(parts.next()?)?);
    parts.for_each(|index| write("model.safetensors.index.json", index.as_bytes()));
    fuse(&Checkpoint::open(&folder).ok()?, &adapter);
    Some(())
}

libfuzzer_sys::fuzz_target!(|outlines: &str| {
    run(outlines);
});
