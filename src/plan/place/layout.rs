//! Whether the base stores its projections `[in, out]`, as GPT-2's Conv1D layers do.
//!
//! Attention's output projection is square, so no shape check can see it. The fused QKV beside it
//! is not, and settles the matter for the whole model before anything is added. A map that lacks it
//! needs other evidence: another oblong projection, the model's type, or the form that it states.

use std::collections::BTreeSet;
use std::fmt;

use crate::adapter::contents::Contents;
use crate::catalog::{Catalog, Form};
use crate::codec::is_quantized;
use crate::common::error::{Error, Problems, Result, error};
use crate::common::names;
use crate::common::options;
use crate::family::conv1d::{self, FUSED_QKV, is_projection};

/// How a model stores `c_attn`, `c_proj`, `c_fc` and `q_attn`. Other layers are never transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layout {
    /// `[out, in]`, like any linear layer; or the model has no such projections.
    Linear,
    /// `[in, out]`, as in an unconverted GPT-2.
    Conv1d,
    /// Some layers are one way and some the other.
    Ambiguous,
    /// Every weight that would show it is in an absent shard, or is not in the caller's map.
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

/// What a model shows of its layout, and the targets that are refused because of it.
pub struct LayoutGuard<'a> {
    catalog: &'a Catalog,
    layout: Layout,
    /// The first weight whose shape shows each layout.
    conv1d: Option<&'a str>,
    linear: Option<&'a str>,
    /// A fused QKV in an absent shard, if no other is at hand.
    absent: Option<&'a str>,
    refused: BTreeSet<String>,
}

impl<'a> LayoutGuard<'a> {
    pub fn of(catalog: &'a Catalog) -> Self {
        let is_dense_projection = |key: &&str| is_projection(key) && !is_quantized(catalog, key);
        let projections: Vec<_> = catalog.names().filter(is_dense_projection).collect();
        let fused = || projections.iter().copied().filter(|key| names::ends_with(key, FUSED_QKV));
        let absent = fused().next().filter(|_| fused().all(|key| catalog.is_absent(key)));
        let matrices = || {
            projections.iter().filter_map(|&key| match *catalog.shape(key)? {
                [rows, cols] if rows > 0 => Some((key, rows, cols)),
                _ => None,
            })
        };
        let by_qkv = |(key, rows, cols): (&'a str, usize, usize)| {
            let is_triple = cols == 3 * rows || rows == 3 * cols;
            (is_triple && names::ends_with(key, FUSED_QKV)).then_some((key, rows < cols))
        };
        let mut shown: Vec<_> = matrices().filter_map(by_qkv).collect();

        // A square projection is as wide as the hidden state. With that width known, each
        // projection in the same stack of layers that is not square shows which of its axes is the
        // hidden state's.
        let square = matrices().find(|(_, rows, cols)| rows == cols);
        if let (true, Some((square, width, _))) = (shown.is_empty(), square) {
            let stack = |key| names::split_at_layer(key).map(|(stack, ..)| stack);
            let others = matrices().filter(|(key, rows, cols)| {
                (*rows == width) != (*cols == width)
                    && stack(*key).is_some()
                    && stack(*key) == stack(square)
            });
            shown.extend(
                others.map(|(key, rows, _)| {
                    (key, (rows == width) == conv1d::reads_hidden_state(key))
                }),
            );
        }
        let first =
            |wanted| shown.iter().find(|(_, is_conv1d)| *is_conv1d == wanted).map(|(key, _)| *key);
        let (conv1d, linear) = (first(true), first(false));
        let layout = match (conv1d, linear) {
            (Some(_), Some(_)) => Layout::Ambiguous,
            (Some(_), None) => Layout::Conv1d,
            (None, Some(_)) => Layout::Linear,
            (None, None) if absent.is_some() => Layout::Unknown,
            (None, None) if square.is_some() => by_type_and_form(catalog),
            (None, None) => Layout::Linear,
        };
        Self { catalog, layout, conv1d, linear, absent, refused: BTreeSet::new() }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn evidence(&self) -> Option<&'a str> {
        self.conv1d.into_iter().chain(self.linear).min()
    }

    /// Fails if `key` is a projection whose shard is present, while every weight that would show
    /// its layout is in an absent shard.
    pub fn check_evidence(&self, key: &str) -> Result<()> {
        let is_needed = is_projection(key) && !self.catalog.is_absent(key);
        let sibling = self.absent.filter(|_| is_needed && !is_quantized(self.catalog, key));
        sibling.map_or(Ok(()), |sibling| self.catalog.describe(sibling).map(drop))
    }

    /// Whether a linear layer's update goes into `key` transposed, or `None` if it may not go in.
    pub fn orient(&mut self, key: &str, adapter: &Contents, policy: Conv1dPolicy) -> Option<bool> {
        // MLX quantizes linear layers only.
        if is_quantized(self.catalog, key) {
            return Some(false);
        }
        let is_square = || matches!(self.catalog.shape(key), Some(&[rows, cols]) if rows == cols);
        let orientation = match self.layout {
            Layout::Unknown if is_projection(key) && is_square() => None,
            Layout::Linear | Layout::Unknown
                if self.linear.is_none() && adapter.hints.fan_in_fan_out && is_square() =>
            {
                None
            }
            Layout::Linear | Layout::Unknown => Some(false),
            _ if !is_projection(key) => Some(false),
            Layout::Ambiguous => None,
            Layout::Conv1d => match policy {
                Conv1dPolicy::Auto => {
                    adapter.dialect.conventions().defines_conv1d_merge.then_some(true)
                }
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
            _ if self.layout == Layout::Conv1d => {
                let why = if policy == Conv1dPolicy::Refuse {
                    &format!("{} forbids fusing into", options::conv1d_refuse())
                } else {
                    "mlx-lm's factors were trained on [out, in] copies of"
                };
                error!(
                    Layout,
                    "the base stores Conv1D weights as [in, out] ({}), and {why} {targets}. Use a checkpoint converted by mlx_lm.convert, or pass {} to fuse in the stored orientation",
                    self.conv1d.map_or("by its type and form".into(), shown),
                    options::conv1d_transpose()
                )
            }
            _ if self.layout == Layout::Unknown && self.absent.is_none() => error!(
                Layout,
                "nothing in this map shows whether these square weights are Conv1D, which is stored transposed: {targets}. Add a layer's {FUSED_QKV} to the map, or give it the model's config and state its form with {}",
                options::form()
            ),
            _ => error!(
                Layout,
                "the base's layout is ambiguous: the adapter says fan_in_fan_out, but no {FUSED_QKV} shows whether these square weights are Conv1D: {targets}. If they are ordinary linear layers, set fan_in_fan_out to false in the adapter's config"
            ),
        }
    }
}

/// The layout of a model in which no shape shows it.
fn by_type_and_form(catalog: &Catalog) -> Layout {
    match (conv1d::is_used_by(&catalog.config), catalog.form) {
        (Some(false), _) | (_, Some(Form::Mlx)) => Layout::Linear,
        (Some(true), Some(Form::Original)) => Layout::Conv1d,
        // A whole model with Conv1D layers would have one that is not square, and that would have
        // shown the layout.
        (None, Some(Form::Original)) if catalog.is_whole => Layout::Linear,
        (Some(true) | None, Some(Form::Original) | None) => Layout::Unknown,
    }
}
