//! The size of an adapter's update in each layer.

use std::collections::{BTreeMap, BTreeSet};

use lorafuse::{Adapter, Result};
use serde_json::{Value, json};

use super::outcome::Outcome;
use super::terminal::{listed, rounded};

const HEIGHT: usize = 3;
const WIDTH: usize = 64;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// The path up to its first number, and that number; or the whole path if it has none.
fn place(module: &str) -> (String, Option<usize>) {
    let parts: Vec<_> = module.split('.').collect();
    let number = parts.iter().enumerate().find_map(|(at, part)| Some((at, part.parse().ok()?)));
    number.map_or((module.into(), None), |(at, layer)| (parts[..at].join("."), Some(layer)))
}

pub fn update_sizes(outcome: &mut Outcome, adapter: &Adapter) -> Result<()> {
    let modules: BTreeSet<_> = adapter.info().targets().iter().map(|it| it.module()).collect();
    let mut norms = BTreeMap::<_, f64>::new();
    for module in modules {
        if let Some(norm) = adapter.update_norm(module)? {
            let total = norms.entry(place(module)).or_default();
            *total = total.hypot(norm);
        }
    }
    let entries = (norms.iter())
        .map(|((path, layer), norm)| json!({"path": path, "layer": layer, "norm": norm}));
    outcome.set("update_norms", Value::from_iter(entries));

    let (mut stacks, mut others) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for ((path, layer), norm) in &norms {
        match layer {
            Some(layer) => stacks.entry(path).or_default().push((*layer, *norm)),
            None => others.push(format!("{} in {path}", rounded(*norm))),
        }
    }
    if norms.is_empty() {
        outcome.fact("update norm", "cannot be told without the base");
    } else if !others.is_empty() {
        outcome.fact("update norm", listed(others));
    }
    for (path, layers) in stacks {
        draw(outcome, path, &layers);
    }
    Ok(())
}

/// A column for each layer, over the numbers of the first and the last.
fn draw(outcome: &mut Outcome, path: &str, layers: &[(usize, f64)]) {
    let largest = layers.iter().max_by(|one, other| one.1.total_cmp(&other.1));
    let Some(&(peak, most)) = largest else { return };
    let caption = format!("in each of {path}, at most {} in layer {peak}", rounded(most));
    outcome.fact("update norm", caption);
    let gap = (2 * layers.len() <= WIDTH).then_some(' ');
    for columns in layers.chunks(WIDTH) {
        for row in (0..HEIGHT).rev() {
            let cell = |(_, norm): &(usize, f64)| {
                let eighths = (norm / most * (8 * HEIGHT) as f64).ceil() as usize;
                [EIGHTHS[eighths.saturating_sub(8 * row).min(8)]].into_iter().chain(gap)
            };
            outcome.fact("", String::from_iter(columns.iter().flat_map(cell)).trim_end());
        }
        let first = columns[0].0.to_string();
        let last = columns[1..].last().map(|(last, _)| format!(" {last}")).unwrap_or_default();
        let width = columns.len() + gap.map_or(0, |_| columns.len() - 1);
        let room = width.saturating_sub(first.len());
        outcome.fact("", format!("{first}{last:>room$}").trim_end());
    }
}
