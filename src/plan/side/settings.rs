//! The generation, processor and sentence-transformers files beside an adapter. They are what it was
//! trained with, so they win over the base's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::choice::choose;
use crate::adapter::Member;
use crate::adapter::side::names;
use crate::catalog::comparison::say_the_same;
use crate::common::error::{ErrorKind, Problems, Result, ensure, error};
use crate::container::output::SideFiles;
use crate::container::{damage, files, modules};
use crate::io::input::have_same_bytes;
use crate::io::json;

const PROCESSOR: &str = "processor_config.json";
/// Files, each with the fields of the processor's config that transformers 5 prefers to it.
const PROCESSOR_PARTS: [(&str, &[&str]); 2] = [
    ("preprocessor_config.json", &["image_processor", "feature_extractor", "audio_processor"]),
    ("video_preprocessor_config.json", &["video_processor"]),
];

/// Checks the adapters' files for which `is_wanted` holds, and puts them in the place of the base's.
/// `base` is the base's folder, if there is one.
pub fn apply(
    members: &[Member],
    is_wanted: impl Fn(&Path) -> bool,
    base: Option<&Path>,
    side: &mut SideFiles,
) -> Result<()> {
    let mut problems = Problems::default();
    let mut versions = BTreeMap::<&Path, Vec<_>>::new();
    for member in members {
        let Some(beside) = &member.contents.beside else { continue };
        for relative in beside.settings.iter().filter(|relative| is_wanted(relative)) {
            let path = beside.folder.join(relative);
            if problems.keep(damage::check(&path, ErrorKind::InvalidAdapter)).is_some() {
                versions.entry(relative).or_default().push((path, member.weight));
            }
        }
    }
    let mut taken = BTreeMap::new();
    for (relative, versions) in &versions {
        let is_as_in_base = |path: &Path| base.is_some_and(|it| are_same(path, &it.join(relative)));
        let chosen =
            choose(versions, |it| is_as_in_base(&it.0), |one, other| are_same(&one.0, &other.0));
        let chosen = chosen.map_err(|[one, other]| {
            let (one, other) = (one.0.display(), other.0.display());
            error!(Mismatch, "{one} and {other} differ, and the result can have only one; move away the one that it should not have")
        });
        let Some((path, scale)) = problems.keep(chosen).flatten() else { continue };
        if *scale != 1.0 && files::weights(relative).is_some() && !is_as_in_base(path) {
            let path = path.display();
            side.warnings
                .push(format!("{path} is taken whole, and the scale {scale} does not apply to it"));
        }
        if names::is_value_head(relative) {
            let path = path.display();
            side.warnings.push(format!("{path} is copied as it is; LLaMA-Factory loads that head, and other tools see a language model without it"));
        }
        side.take(relative, path);
        taken.insert(*relative, path);
    }
    problems.finish()?;
    settle_processor(&taken, side);
    settle_modules(&taken, base, side)
}

/// Leaves out the files of each sentence-transformers module that the base has and the adapter's
/// list lacks. Where the adapter has weights for a module, it also leaves out the base's weights
/// for it.
fn settle_modules(
    taken: &BTreeMap<&Path, &PathBuf>,
    base: Option<&Path>,
    side: &mut SideFiles,
) -> Result<()> {
    let Some(list) = taken.get(Path::new(modules::LIST)) else { return Ok(()) };
    let listed = modules::read(list, ErrorKind::InvalidAdapter)?;
    let is_weights_in =
        |file: &Path, module: &Path| file.starts_with(module) && files::weights(file).is_some();
    let is_stale = |file: &&PathBuf| match listed.iter().find(|it| file.starts_with(&it.path)) {
        Some(module) => {
            is_weights_in(file, &module.path)
                && taken.keys().any(|own| is_weights_in(own, &module.path))
        }
        None => file.parent() != Some(Path::new("")) && !files::is_tokenizer(file),
    };
    let of_base = side.files.keys().filter(|file| !taken.contains_key(file.as_path()));
    for file in of_base.filter(is_stale).cloned().collect::<Vec<_>>() {
        side.leave_out(&file);
    }
    for module in listed.iter().filter(|module| module.needs_files()) {
        ensure!(
            side.files.keys().any(|file| module.has(file))
                || base.is_none_or(|base| base.join(&module.path).is_dir()),
            InvalidAdapter,
            "{} lists the module {}, whose files are missing; fetch or save the adapter again",
            list.display(),
            module.path.display()
        );
    }
    Ok(())
}

/// Takes out of the base's processor config whatever would shadow one of the adapter's files.
fn settle_processor(taken: &BTreeMap<&Path, &PathBuf>, side: &mut SideFiles) {
    let parts = PROCESSOR_PARTS.iter().filter(|(file, _)| side.is_changed(Path::new(file)));
    let shadowing: Vec<_> = parts.flat_map(|(_, fields)| fields.iter().copied()).collect();
    if !shadowing.is_empty()
        && !taken.contains_key(Path::new(PROCESSOR))
        && let Some(mut config) = side.object(Path::new(PROCESSOR))
        && shadowing.iter().any(|field| config.contains_key(*field))
    {
        config.retain(|field, _| !shadowing.contains(&field.as_str()));
        side.rewrite(Path::new(PROCESSOR), &config);
    }
}

/// Whether two files have the same bytes, or are JSON objects that say the same.
pub fn are_same(one: &Path, other: &Path) -> bool {
    let read = |path: &Path| {
        let is_json = path.extension().is_some_and(|extension| extension == "json");
        is_json.then(|| json::read_object(path, ErrorKind::InvalidAdapter).ok())?.map(Value::Object)
    };
    have_same_bytes(one, other)
        || read(one).zip(read(other)).is_some_and(|(one, other)| say_the_same(&one, &other))
}
