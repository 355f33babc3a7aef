//! Tensor and module names, which are paths joined by dots.

/// The part after the last dot.
pub fn leaf(path: &str) -> &str {
    last_dot(path).map_or(path, |at| &path[at + 1..])
}

/// The part before the last dot: the module that owns a tensor, or a module's parent.
pub fn parent(path: &str) -> &str {
    &path[..last_dot(path).unwrap_or(0)]
}

/// The parts of a path are short, so a plain loop is faster than a search.
fn last_dot(path: &str) -> Option<usize> {
    path.bytes().rposition(|byte| byte == b'.')
}

/// `parent.child`, where either may be empty.
pub fn join(parent: &str, child: &str) -> String {
    let dot = if parent.is_empty() || child.is_empty() { "" } else { "." };
    [parent, dot, child].concat()
}

/// Whether `path` is `end`, or ends with it after a dot.
pub fn ends_with(path: &str, end: &str) -> bool {
    path.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether `path` is `module` or lies inside it. Every path is within the empty one.
pub fn is_within(path: &str, module: &str) -> bool {
    let inner = path.strip_prefix(module);
    module.is_empty() || inner.is_some_and(|inner| inner.is_empty() || inner.starts_with('.'))
}

/// The path with `to` in the place of the first run of whole names that is `from`, if it has one.
pub fn replace(path: &str, from: &str, to: &str) -> Option<String> {
    let mut starts = [0].into_iter().chain(path.match_indices('.').map(|(dot, _)| dot + 1));
    let start = starts.find(|start| is_within(&path[*start..], from))?;
    let (before, after) = (&path[..start], &path[start + from.len()..]);
    Some(join(&join(before.trim_end_matches('.'), to), after.trim_start_matches('.')))
}

/// A path divided at its first number: `model.layers`, 3 and `mlp.up_proj`.
pub fn split_at_layer(path: &str) -> Option<(&str, usize, &str)> {
    let bytes = path.as_bytes();
    let is_start = |at: &usize| bytes[*at].is_ascii_digit() && (*at == 0 || bytes[at - 1] == b'.');
    (0..bytes.len()).filter(is_start).find_map(|start| {
        let end = (start..bytes.len()).find(|at| bytes[*at] == b'.').unwrap_or(bytes.len());
        let layer = number(&path[start..end])?;
        Some((&path[..start.saturating_sub(1)], layer, path.get(end + 1..).unwrap_or("")))
    })
}

pub fn number(part: &str) -> Option<usize> {
    part.bytes().all(|byte| byte.is_ascii_digit()).then(|| part.parse().ok())?
}
