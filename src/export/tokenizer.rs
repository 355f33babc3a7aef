//! A tokenizer or chat template that was saved beside an adapter is the one that it was trained
//! with, so it wins over the base's, and nothing of the base's may be left to shadow it.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::side::{Content, SideFiles};
use crate::adapter::Member;
use crate::adapter::tokenizer::{self, CONFIG, Role, is_same, role};
use crate::error::{ErrorKind, Result};
use crate::format::json::{self, Object};

const TEMPLATE_FIELD: &str = "chat_template";

/// The base's file of this name.
fn base_file<'a>(side: &'a SideFiles, relative: &Path) -> Option<&'a PathBuf> {
    match side.files.get(relative)? {
        Content::Copy(path) => Some(path),
        Content::Text(_) => None,
    }
}

fn template_field(config: &Object) -> Option<&Value> {
    config.get(TEMPLATE_FIELD).filter(|field| !field.is_null())
}

/// Puts the adapters' files in the place of the base's, and names those that make a difference.
pub fn adopt(members: &[Member], side: &mut SideFiles) -> Result<Vec<PathBuf>> {
    let files = tokenizer::files(members)?;
    let mut differing = Vec::new();
    for (relative, path) in &files {
        if !base_file(side, relative).map_or(Ok(false), |base| is_same(base, path))? {
            differing.push(relative.clone());
        }
    }
    let read =
        |path: Option<&PathBuf>, kind| path.map(|path| json::read_object(path, kind)).transpose();
    let own_config = read(files.get(Path::new(CONFIG)), ErrorKind::InvalidAdapter)?;
    let has_template = own_config.as_ref().and_then(template_field).is_some()
        || files.keys().any(|relative| role(relative) == Some(Role::Template));
    if differing.is_empty() && !has_template {
        return Ok(differing);
    }
    let base_config = read(base_file(side, Path::new(CONFIG)), ErrorKind::InvalidCheckpoint)?;

    let differs = |wanted| differing.iter().any(|relative| role(relative) == Some(wanted));
    let is_stale = |relative: &Path| match role(relative) {
        Some(Role::Vocabulary | Role::AddedTokens) => differs(Role::Vocabulary),
        Some(Role::SpecialTokens) => differs(Role::Config),
        Some(Role::Template) => has_template,
        Some(Role::Config) | None => false,
    };
    let stale =
        side.files.keys().filter(|relative| is_stale(relative) && !files.contains_key(*relative));
    side.left_out.extend(stale.cloned());
    side.files.retain(|relative, _| !is_stale(relative));
    side.files.extend(files.into_iter().map(|(relative, path)| (relative, Content::Copy(path))));
    if let Some(config) = base_config.and_then(|base| edit_config(base, own_config, has_template)) {
        side.files.insert(CONFIG.into(), Content::Text(json::to_text(&config)));
    }
    Ok(differing)
}

/// The result's tokenizer config, if a template in the base's keeps it from being a plain copy.
fn edit_config(mut base: Object, own: Option<Object>, has_template: bool) -> Option<Object> {
    let template = base.shift_remove(TEMPLATE_FIELD).filter(|field| !field.is_null())?;
    match own {
        // The base's field would shadow the adapter's file for tools that read only the field.
        None if has_template => Some(base),
        // The adapter has no template, so the base's must not be lost with the base's config.
        Some(mut own) if !has_template => {
            own.insert(TEMPLATE_FIELD.into(), template);
            Some(own)
        }
        _ => None,
    }
}
