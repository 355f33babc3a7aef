//! The size of an adapter's update in each layer.

use std::collections::BTreeMap;

use lorafuse::UpdateNorm;

use super::outcome::Text;
use super::terminal::{listed, rounded};

const HEIGHT: usize = 3;
const WIDTH: usize = 64;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn update_sizes(text: &mut Text, norms: &[UpdateNorm]) {
    let (mut stacks, mut others) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for entry in norms {
        let (path, norm) = (entry.path(), entry.norm());
        match entry.layer() {
            Some(layer) => stacks.entry(path).or_default().push((layer, norm)),
            None => others.push(format!("{} in {path}", rounded(norm))),
        }
    }
    if norms.is_empty() {
        text.fact("update norm", "cannot be told without the base");
    } else if !others.is_empty() {
        text.fact("update norm", listed(others));
    }
    for (path, layers) in stacks {
        draw(text, path, &layers);
    }
}

/// A column for each layer, over the numbers of the first and the last.
fn draw(text: &mut Text, path: &str, layers: &[(usize, f64)]) {
    let largest = layers.iter().max_by(|one, other| one.1.total_cmp(&other.1));
    let Some(&(peak, most)) = largest else { return };
    let caption = format!("in each of {path}, at most {} in layer {peak}", rounded(most));
    text.fact("update norm", caption);
    let gap = (2 * layers.len() <= WIDTH).then_some(' ');
    for columns in layers.chunks(WIDTH) {
        for row in (0..HEIGHT).rev() {
            let cell = |(_, norm): &(usize, f64)| {
                let eighths = (norm / most * (8 * HEIGHT) as f64).ceil() as usize;
                [EIGHTHS[eighths.saturating_sub(8 * row).min(8)]].into_iter().chain(gap)
            };
            text.fact("", String::from_iter(columns.iter().flat_map(cell)).trim_end());
        }
        let first = columns[0].0.to_string();
        let last = columns[1..].last().map(|(last, _)| format!(" {last}")).unwrap_or_default();
        let width = columns.len() + gap.map_or(0, |_| columns.len() - 1);
        let room = width.saturating_sub(first.len());
        text.fact("", format!("{first}{last:>room$}").trim_end());
    }
}
