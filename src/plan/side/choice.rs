//! Settles which of several adapters' versions of a file the result gets.

/// Picks the version that training changed, or the first if it changed none. If two were changed in
/// different ways, they are returned as the error.
pub fn choose<T>(
    versions: &[T],
    is_as_in_base: impl Fn(&T) -> bool,
    are_same: impl Fn(&T, &T) -> bool,
) -> Result<Option<&T>, [&T; 2]> {
    if versions.len() < 2 {
        return Ok(versions.first());
    }
    let mut changed = versions.iter().filter(|version| !is_as_in_base(version));
    let Some(first) = changed.next() else { return Ok(versions.first()) };
    changed
        .find(|other| !are_same(first, other))
        .map_or(Ok(Some(first)), |other| Err([first, other]))
}
