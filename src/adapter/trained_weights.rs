//! Whole tensors that a trainer keeps in a second file, because PEFT would not save them.

use std::collections::HashMap;
use std::sync::Arc;

use crate::adapter::contents::Contents;
use crate::adapter::{Member, tied};
use crate::common::error::{Error, Result, bail};
use crate::dialect;
use crate::io::header::Stored;
use crate::update::factor::matrix;
use crate::update::kinds::Method;
use crate::update::target::Change;

/// Makes the tensors of such a file part of the adapter.
pub fn add(adapter: &mut Contents, tensors: Vec<Arc<Stored>>) -> Result<()> {
    // LLaVA saves the file even if it trained nothing but the factors.
    if tensors.is_empty() {
        return Ok(());
    }
    let saved =
        adapter.targets.iter().enumerate().filter_map(|(at, target)| match &target.change {
            Change::Saved { tensor, .. } => Some((target.path(), (at, tensor.clone()))),
            Change::Update(..) | Change::Experts(_) => None,
        });
    let saved: HashMap<_, _> = saved.collect();
    for target in dialect::read_trained(&tensors)? {
        adapter.methods.insert(Method::Whole);
        match (saved.get(&target.path()), &target.change) {
            // PEFT saves a resized embedding in the main file too, and there it counts as frozen.
            // The second file shows that it was trained, so its entry takes that one's place.
            (Some((at, first)), Change::Saved { tensor, .. }) => {
                if !matrix::are_equal(first, tensor)? {
                    bail!(
                        InvalidAdapter,
                        "{} is in {} too, with other values; remove the stale one from its file",
                        target.path(),
                        first.input.path().display()
                    );
                }
                adapter.targets[*at].change = target.change;
            }
            _ => adapter.targets.push(target),
        }
    }
    adapter.keeps_tying = tied::are_changed_alike(&adapter.targets)?;
    adapter.tensors.extend(tensors);
    Ok(())
}

/// Names the file in each problem with a module from a second file, as the user may not know of it.
pub fn name_files(members: &[Member], error: Error) -> Error {
    let mut files = HashMap::new();
    for adapter in members.iter().map(|member| &member.contents) {
        for target in &adapter.targets {
            if let Change::Saved { tensor, .. } = &target.change
                && tensor.input.path() != adapter.tensors[0].input.path()
            {
                files.insert(&*target.module, tensor.input.path());
            }
        }
    }
    error.within_by_subject(|module| files.get(module).map(|path| path.display()))
}
