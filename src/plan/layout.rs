//! Whether the base stores its projections `[in, out]`, as GPT-2's Conv1D layers do.
//!
//! Attention's output projection is square, so no shape check can see it. The fused QKV beside it
//! is not, and settles the matter for the whole model before anything is added.

use std::collections::BTreeSet;
use std::fmt;

use super::quantization::is_packed;
use crate::adapter::contents::Contents;
use crate::error::{Error, Problems, Result, error};
use crate::{Catalog, Dialect, names};

const SIBLING: &str = "attn.c_attn.weight";
const PROJECTIONS: [&str; 4] = ["c_attn", "c_proj", "c_fc", "q_attn"];

/// How a model stores `c_attn`, `c_proj`, `c_fc` and `q_attn`. Other layers are never transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// `[out, in]`, like any linear layer; or the model has no such projections.
    Linear,
    /// `[in, out]`, as in an unconverted GPT-2.
    Conv1d,
    /// Some layers are one way and some the other.
    Ambiguous,
    /// Every weight that would show it is in an absent shard.
    Unknown,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Linear => "linear",
            Self::Conv1d => "Conv1D",
            Self::Ambiguous => "ambiguous",
            Self::Unknown => "unknown",
        })
    }
}

/// What to do with an adapter that changes a Conv1D projection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Conv1dPolicy {
    /// Fuse a PEFT adapter, whose format defines this merge, and refuse an mlx-lm one.
    #[default]
    Auto,
    /// Refuse both.
    Refuse,
    /// Fuse both, in the stored orientation.
    Transpose,
}

impl Catalog {
    /// How the model stores its projections, judging by the shapes of its fused QKV weights.
    pub fn layout(&self) -> Layout {
        Verdict::of(self).layout()
    }

    /// The first key whose shape shows that layout, if any does.
    pub fn layout_evidence(&self) -> Option<&str> {
        Verdict::of(self).evidence()
    }
}

/// Whether a weight has the name of a layer that may be a Conv1D.
pub fn is_projection(key: &str) -> bool {
    names::leaf(key) == "weight" && PROJECTIONS.contains(&names::leaf(names::parent(key)))
}

/// The first fused QKV of each orientation, and the targets that the verdict refuses.
pub struct Verdict<'a> {
    catalog: &'a Catalog,
    conv1d: Option<&'a str>,
    linear: Option<&'a str>,
    /// One in an absent shard, if no other is at hand.
    absent: Option<&'a str>,
    refused: BTreeSet<String>,
}

impl<'a> Verdict<'a> {
    pub fn of(catalog: &'a Catalog) -> Self {
        let is_sibling = |name: &&str| names::ends_with(name, SIBLING) && !is_packed(catalog, name);
        let siblings: Vec<_> = catalog.names().filter(is_sibling).collect();
        let absent = siblings
            .first()
            .copied()
            .filter(|_| siblings.iter().all(|name| catalog.is_absent(name)));
        let first = |fits: fn(usize, usize) -> bool| {
            siblings.iter().copied().find(|name| matches!(catalog.shape(name), Some(&[rows, cols]) if rows > 0 && fits(rows, cols)))
        };
        let (conv1d, linear) =
            (first(|rows, cols| cols == 3 * rows), first(|rows, cols| rows == 3 * cols));
        Self { catalog, conv1d, linear, absent, refused: BTreeSet::new() }
    }

    pub fn layout(&self) -> Layout {
        match (self.conv1d, self.linear) {
            (Some(_), Some(_)) => Layout::Ambiguous,
            (Some(_), None) => Layout::Conv1d,
            (None, None) if self.absent.is_some() => Layout::Unknown,
            (None, _) => Layout::Linear,
        }
    }

    pub fn evidence(&self) -> Option<&'a str> {
        self.conv1d.into_iter().chain(self.linear).min()
    }

    /// Fails if `key` is a projection at hand, and every weight that would show its layout is absent.
    pub fn check_evidence(&self, key: &str) -> Result<()> {
        let is_needed = is_projection(key) && !self.catalog.is_absent(key);
        let sibling = self.absent.filter(|_| is_needed && !is_packed(self.catalog, key));
        sibling.map_or(Ok(()), |sibling| self.catalog.describe(sibling).map(drop))
    }

    /// Whether a linear layer's update goes into `key` transposed, or `None` if it may not go in.
    pub fn orient(&mut self, key: &str, adapter: &Contents, policy: Conv1dPolicy) -> Option<bool> {
        // MLX quantises linear layers only.
        if is_packed(self.catalog, key) {
            return Some(false);
        }
        let is_square = matches!(self.catalog.shape(key), Some(&[rows, cols]) if rows == cols);
        let orientation = match self.layout() {
            Layout::Linear | Layout::Unknown
                if self.linear.is_none() && is_square && adapter.hints.fan_in_fan_out =>
            {
                None
            }
            Layout::Linear | Layout::Unknown => Some(false),
            _ if !is_projection(key) => Some(false),
            Layout::Ambiguous => None,
            Layout::Conv1d => match policy {
                Conv1dPolicy::Auto => (adapter.dialect == Dialect::Peft).then_some(true),
                Conv1dPolicy::Refuse => None,
                Conv1dPolicy::Transpose => Some(true),
            },
        };
        if orientation.is_none() {
            self.refused.insert(names::parent(key).into());
        }
        orientation
    }

    /// One problem that names every refused target.
    pub fn report(&self, policy: Conv1dPolicy, problems: &mut Problems) {
        if !self.refused.is_empty() {
            problems.push(self.refusal(policy));
        }
    }

    fn refusal(&self, policy: Conv1dPolicy) -> Error {
        let targets = self.refused.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        let shown =
            |key: &str| format!("{key} is {:?}", self.catalog.shape(key).unwrap_or_default());
        match (self.conv1d, self.linear) {
            (Some(one), Some(other)) => error!(
                Layout,
                "the base's layout is ambiguous: {}, which is Conv1D, but {}, which is not. So nothing is added to {targets}. Use a checkpoint that is converted wholly or not at all",
                shown(one),
                shown(other)
            ),
            (Some(key), None) => {
                let why = if policy == Conv1dPolicy::Refuse {
                    "--conv1d refuse forbids fusing into"
                } else {
                    "mlx-lm's factors were trained on [out, in] copies of"
                };
                error!(
                    Layout,
                    "the base stores Conv1D weights as [in, out] ({}), and {why} {targets}. Use a checkpoint converted by mlx_lm.convert, or pass --conv1d transpose to fuse in the stored orientation",
                    shown(key)
                )
            }
            (None, _) => error!(
                Layout,
                "the base's layout is ambiguous: the adapter says fan_in_fan_out, but no {SIBLING} shows whether these square weights are Conv1D: {targets}. If they are ordinary linear layers, pass --ignore-config-field fan_in_fan_out"
            ),
        }
    }
}
