//! The side files of a fused model. Other tools leave many out, which is a warning. Stale weights
//! in one of sentence-transformers' modules are wrong tensors, and so a fault.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::outcome::{Finding, FindingKind};
use crate::adapter::read_tensors;
use crate::catalog::comparison::say_the_same;
use crate::common::error::{ErrorKind, Result};
use crate::common::words::listed;
use crate::container::files::{self, TokenizerPart};
use crate::container::output::{Content, SideFiles};
use crate::container::tokenizer::{ENCODING, Tokenizer};
use crate::container::{Checkpoint, damage};
use crate::io::header::Stored;
use crate::io::input::{Input, have_same_bytes};
use crate::plan::side::{Side, settings};
use crate::plan::{Plan, planner};
use crate::update::factor::matrix;

/// The rounding of bf16, which a tool may have stored a module in.
const ROUNDING: f32 = 1.0 / 128.0;

/// Adds to the findings, and returns warnings.
pub fn check(
    plan: &Plan,
    base: &Checkpoint,
    fused: &Checkpoint,
    findings: &mut Vec<Finding>,
) -> Result<Vec<String>> {
    let Some(root) = fused.catalog().folder.as_deref() else { return Ok(Vec::new()) };
    let (planned, found) = (planner::side_for(plan, base.catalog())?, SideFiles::loaded_from(root));
    let damaged =
        found.sources().filter_map(|it| damage::check(it, ErrorKind::InvalidCheckpoint).err());
    let mut warnings: Vec<_> = damaged.map(|error| error.marked()).collect();
    warnings.extend(check_tokenizer(&planned, &Tokenizer::in_folder(root)));

    let (mut missing, mut stale) = (Vec::new(), Vec::new());
    for (relative, content) in planned.files.files.iter().filter(|it| !files::is_tokenizer(it.0)) {
        let path = root.join(relative);
        match content {
            Content::Copy(wanted) if files::weights(relative).is_some() => {
                let Some(stored) = weights_like(relative, root, &found) else {
                    missing.push(relative.display());
                    continue;
                };
                if !have_same_bytes(wanted, &stored) && !have_same_values(wanted, &stored) {
                    let what = format!(
                        "does not hold the weights of {}; copy that file over it",
                        wanted.display()
                    );
                    let name = stored.strip_prefix(root).unwrap_or(&stored).display().to_string();
                    findings.push(Finding::new(FindingKind::WrongValues, &name, what));
                }
            }
            _ if !path.exists() => missing.push(relative.display()),
            _ if !planned.files.is_changed(relative) => {}
            Content::Copy(wanted) if settings::are_same(wanted, &path) => {}
            Content::Copy(_) | Content::Text(_) => {
                let [wanted, found] =
                    [&planned.files, &found].map(|it| it.object(relative).map(Value::Object));
                if !wanted.zip(found).is_some_and(|(wanted, found)| say_the_same(&wanted, &found)) {
                    stale.push(relative.display());
                }
            }
        }
    }
    let remedy = "to get a whole model, fuse with lorafuse";
    if !missing.is_empty() {
        warnings.push(format!("the fused model lacks {}; {remedy}", listed(missing)));
    }
    if !stale.is_empty() {
        warnings.push(format!(
            "the fused model lacks the adapter's changes to {}; {remedy}",
            listed(stale)
        ));
    }
    Ok(warnings)
}

fn check_tokenizer(planned: &Side, found: &Tokenizer) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut warn = |what: &str, of: &Tokenizer| {
        warnings.push(format!(
            "the fused model lacks the {what} of {}; copy it over",
            of.folder.display()
        ));
    };
    let base = &planned.base_tokenizer;
    match &planned.new_tokenizer {
        Some(wanted) if !found.has(&ENCODING) || !wanted.encodes_like(found) => {
            warn("tokenizer", wanted)
        }
        None if base.has(&[TokenizerPart::Vocabulary])
            && !found.has(&[TokenizerPart::Vocabulary]) =>
        {
            warn("tokenizer", base);
        }
        Some(_) | None => {}
    }
    let wanted = planned.template.as_ref().unwrap_or(base);
    if wanted.has_template() && wanted.templates() != found.templates() {
        warn("chat template", wanted);
    }
    warnings
}

/// The fused model's file of this name, or else the weights of that module in another format.
fn weights_like(relative: &Path, root: &Path, found: &SideFiles) -> Option<PathBuf> {
    let is_like = |it: &&PathBuf| it.parent() == relative.parent() && files::weights(it).is_some();
    let other = || Some(root.join(found.files.keys().find(is_like)?));
    Some(root.join(relative)).filter(|path| path.exists()).or_else(other)
}

fn have_same_values(one: &Path, other: &Path) -> bool {
    let read = |path| Some(read_tensors(&Arc::new(Input::at(path).ok()?)).ok()?.0);
    let (Some(own), Some(theirs)) = (read(one), read(other)) else { return false };
    own.len() == theirs.len()
        && own.iter().all(|own| theirs.iter().any(|it| it.name == own.name && are_close(own, it)))
}

fn are_close(one: &Stored, other: &Stored) -> bool {
    // The constant is the smallest spacing of f16 values.
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= ROUNDING * a.abs() + 6e-8;
    one.shape == other.shape
        && one.dtype.is_real()
        && other.dtype.is_real()
        && matrix::pieces(one).zip(matrix::pieces(other)).all(|pieces| match pieces {
            (Ok(own), Ok(theirs)) => own.iter().zip(&theirs).all(is_close),
            _ => false,
        })
}
