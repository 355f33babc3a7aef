//! The caller's own renames, for names that no rule explains.

use std::borrow::Cow;
use std::fmt;

use crate::adapter::Member;
use crate::common::error::{Problems, Result, ensure, error};
use crate::common::{names, options};

/// Puts `to` in the place of the first run of whole names in a path that is `from`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rename {
    from: String,
    to: String,
}

impl Rename {
    pub fn new(from: &str, to: &str) -> Self {
        Self { from: from.trim_matches('.').into(), to: to.trim_matches('.').into() }
    }

    /// Whether it can be pasted into a shell as it is. Its names come from files.
    pub fn is_plain(&self) -> bool {
        let is_plain = |c: char| c.is_alphanumeric() || "._-".contains(c);
        !self.from.is_empty() && self.from.chars().chain(self.to.chars()).all(is_plain)
    }
}

/// As the option that asks for it.
impl fmt::Display for Rename {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&options::rename(&self.from, &self.to))
    }
}

/// The options for several renames, in order.
pub fn listed<'a>(renames: impl IntoIterator<Item = &'a Rename>) -> String {
    renames.into_iter().map(Rename::to_string).collect::<Vec<_>>().join(" ")
}

/// Applies each rename to the result of the one before. The result is owned if any of them matched.
pub fn apply<'p>(renames: &[Rename], path: &'p str) -> Cow<'p, str> {
    renames.iter().fold(Cow::Borrowed(path), |path, Rename { from, to }| {
        names::replace(&path, from, to).map_or(path, Cow::Owned)
    })
}

/// Whether each rename matches any path of the adapters, after the earlier ones have been applied.
fn matches(renames: &[Rename], members: &[Member]) -> Vec<bool> {
    let mut are_used = vec![false; renames.len()];
    let mut targets = members.iter().flat_map(|member| &member.contents.targets);
    while let Some(target) = targets.next().filter(|_| are_used.contains(&false)) {
        let mut path = target.path();
        for (Rename { from, to }, is_used) in renames.iter().zip(&mut are_used) {
            if let Some(renamed) = names::replace(&path, from, to) {
                (path, *is_used) = (renamed, true);
            }
        }
    }
    are_used
}

/// The renames that match a path of these adapters.
pub fn used(renames: &[Rename], members: &[Member]) -> Vec<Rename> {
    let all = renames.iter().zip(matches(renames, members));
    all.filter(|(_, is_used)| *is_used).map(|(rename, _)| rename.clone()).collect()
}

/// Refuses a rename that matches nothing, since that is a slip which would otherwise go unnoticed.
pub fn check(renames: &[Rename], members: &[Member]) -> Result<()> {
    let mut problems = Problems::default();
    for (at, (rename, is_used)) in renames.iter().zip(matches(renames, members)).enumerate() {
        ensure!(
            !rename.from.is_empty(),
            InvalidArgument,
            "{rename} does not say what to rename; to add a prefix, rename the first name of a path"
        );
        if !is_used {
            let mut targets = members.iter().flat_map(|member| &member.contents.targets);
            let example = targets.next().map_or_else(String::new, |target| {
                format!(", whose paths are like {}", apply(&renames[..at], &target.module))
            });
            problems.push(error!(
                InvalidArgument,
                "{rename} matches nothing in the adapter{example}; rename whole names between dots, or leave it out"
            ));
        }
    }
    problems.finish()
}
