//! Small models and adapters, and references in f64 that share no code with the library.

// Which of these are used depends on the features.
#![allow(dead_code)]

mod array;
mod draft;
mod files;
pub mod gguf;
mod models;
mod packed;
#[cfg(target_os = "linux")]
mod process;
pub mod torch;

pub use array::*;
pub use draft::*;
pub use files::*;
pub use models::*;
pub use packed::*;
#[cfg(target_os = "linux")]
pub use process::*;

use std::fmt::Debug;

use lorafuse::{Adapter, Checkpoint, ErrorKind, Fusion, Result, WeightMap};

/// Loads a model with one adapter at its own scale.
pub fn fuse(model: &Folder, adapter: &Folder) -> Result<WeightMap> {
    fuse_with(model, Fusion::new().adapter(&Adapter::open(adapter)?, 1.0))
}

pub fn fuse_with(model: &Folder, fusion: Fusion) -> Result<WeightMap> {
    let checkpoint = Checkpoint::open(model)?;
    fusion.plan(checkpoint.catalog())?.load(&checkpoint)
}

/// Asserts an error of this kind whose message has every mention, and returns the message.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T>, kind: ErrorKind, mentions: &[&str]) -> String {
    let error = result.expect_err("this should have been refused");
    let message = error.to_string();
    assert_eq!(error.kind(), kind, "{message}");
    for mention in mentions {
        assert!(message.contains(mention), "no {mention:?} in: {message}");
    }
    message
}

/// Asserts the same names, types, shapes and bytes.
#[track_caller]
pub fn assert_same(one: &WeightMap, other: &WeightMap) {
    let names = |map: &WeightMap| map.iter().map(|(name, _)| name.to_owned()).collect::<Vec<_>>();
    assert_eq!(names(one), names(other));
    for (name, tensor) in one.iter() {
        assert!(other.get(name) == Some(tensor), "{name} differs");
    }
}
