//! The whole tensors in an adapter's file, and why the config says that they are there.

use super::keys::Whole;
use super::settings::Settings;
use crate::common::names;
use crate::family::roles;
use crate::update::kinds::Method;
use crate::update::target::{Change, Presence, Target};

fn is_in_saved_module(settings: &Settings, path: &str) -> bool {
    // PEFT matches these as plain endings of a module's path, with no dot needed.
    let mut modules = std::iter::successors(Some(names::parent(path)), |module| {
        (!module.is_empty()).then(|| names::parent(module))
    });
    modules.any(|module| settings.modules_to_save.first_match(module).is_some())
}

/// Whether the config says that a whole tensor was trained.
fn is_trained(settings: &Settings, path: &str) -> bool {
    settings.method == Some(Method::Whole)
        || is_in_saved_module(settings, path)
        || (settings.saves_biases && path.contains("bias"))
}

/// Whether there is a known reason for a whole tensor to be in the file.
pub fn is_explained(settings: &Settings, path: &str) -> bool {
    let module = names::parent(path);
    is_trained(settings, path)
        || roles::is_token_embedding(module)
        || roles::is_head(module)
        || roles::is_in_classifier(module)
}

pub fn target(path: &str, whole: Whole, settings: &Settings) -> Target {
    let module = names::parent(path);
    let is_frozen =
        !is_trained(settings, path) || (whole.is_under_adapter && !path.contains("bias"));
    let is_new_part = is_in_saved_module(settings, path) || roles::is_in_classifier(module);
    Target {
        module: module.into(),
        parameter: names::leaf(path).to_owned().into(),
        change: Change::Saved { tensor: whole.tensor, is_frozen },
        scale: 1.0,
        presence: if is_new_part && !whole.is_under_adapter {
            Presence::Addable
        } else {
            Presence::Required
        },
    }
}

/// The target for a whole tensor in a second file, which holds only what was trained.
pub fn trained(path: &str, whole: Whole) -> Target {
    let settings = Settings { method: Some(Method::Whole), ..Settings::default() };
    target(path, Whole { is_under_adapter: false, ..whole }, &settings)
}
