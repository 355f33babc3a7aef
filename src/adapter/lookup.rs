//! Finds what an adapter does to a module that the caller names.

use std::collections::BTreeSet;

use super::Member;
use super::contents::Contents;
use crate::common::error::{Result, ensure};
use crate::family::roles;
use crate::update::target::Target;

/// What each member does to a module, under any of the prefixes that tools give it.
pub fn targets_of<'a>(
    members: &'a [Member],
    module: &str,
) -> Result<Vec<(&'a Member, &'a Target)>> {
    let mut found = Vec::new();
    for member in members {
        let own = own_targets(&member.contents, module)?;
        found.extend(own.into_iter().map(|target| (member, target)));
    }
    Ok(found)
}

fn own_targets<'a>(contents: &'a Contents, module: &str) -> Result<Vec<&'a Target>> {
    let key = |path| bare(path).collect::<Vec<_>>().join(".");
    let index = contents.by_bare_path.get_or_init(|| {
        let mut index = std::collections::HashMap::<_, Vec<_>>::new();
        for (at, target) in contents.targets.iter().enumerate() {
            index.entry(key(&target.module)).or_default().push(at);
        }
        index
    });
    let mut own: Vec<_> =
        index.get(&key(module)).into_iter().flatten().map(|at| &contents.targets[*at]).collect();
    if own.iter().any(|target| *target.module == *module) {
        own.retain(|target| *target.module == *module);
    }
    let spellings: BTreeSet<_> = own.iter().map(|target| &target.module).collect();
    ensure!(
        spellings.len() < 2,
        InvalidArgument,
        "{module} could be any of {spellings:?} in {}; give the whole name",
        contents.label()
    );
    Ok(own)
}

/// The names in a path, without wrappers such as `model`, which differ between tools and classes.
pub fn bare(path: &str) -> impl Iterator<Item = &str> {
    path.split('.').filter(|part| !roles::is_wrapper(part))
}
