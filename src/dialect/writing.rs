//! What a dialect is given to write, and what it makes of that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::common::dtype::DType;
use crate::common::error::Result;
use crate::common::part::Part;
use crate::dialect::Dialect;
use crate::io::header::{Metadata, Stored};
use crate::io::json::Object;
use crate::update::factor::cache::Cache;
use crate::update::factor::dense::Dense;
use crate::update::factor::matrix::{self, Matrix};
use crate::update::factor::sum::{self, Summand};

/// The bytes of a whole tensor that are copied at a time.
const COPIED: usize = 1 << 20;

#[derive(Clone, PartialEq)]
pub enum Layer {
    Linear,
    Embedding,
    /// It holds the lengths of the weight's axes after `out`.
    Convolution(Vec<usize>),
    Experts,
}

/// All that is added to one module.
pub struct Factors {
    pub layer: Layer,
    /// One sum for each expert. A layer that has no experts has one sum.
    pub sums: Vec<Vec<Summand>>,
    pub magnitudes: Option<Matrix>,
}

impl Factors {
    /// The highest among the experts.
    pub fn rank(&self) -> usize {
        let rank = |terms: &Vec<Summand>| terms.iter().map(|term| term.pair.rank()).sum();
        self.sums.iter().map(rank).max().unwrap_or(0)
    }

    /// `[out, in]`
    pub fn shape(&self) -> [usize; 2] {
        self.sums[0][0].pair.shape()
    }
}

/// The adapter that a term comes from, and the two parts of the term's scale.
#[derive(Clone, Copy)]
pub struct Origin {
    /// Equal for the terms of one part of a blend, which lie together.
    pub part: usize,
    /// The adapter's own scale.
    pub scale: f64,
    /// The adapter's weight in the blend.
    pub weight: f64,
}

/// What is known of an adapter that was extracted from a model. Its whole tensors keep their types.
pub struct Extraction {
    pub class: Option<&'static str>,
    /// The modules that are replaced whole, with all the modules inside them.
    pub modules: BTreeSet<String>,
}

pub struct Whole {
    pub tensor: Arc<Stored>,
    /// Whether the tensor is loaded into the base's own module. Otherwise PEFT loads it into a copy
    /// of that module.
    pub is_in_place: bool,
}

/// An adapter or a blend, by the names of the dialect that it is to be written in.
#[derive(Default)]
pub struct Gathered {
    /// By module.
    pub factors: BTreeMap<String, Factors>,
    /// By module, for each term of its sums. Only a blend has them.
    pub origins: BTreeMap<String, Vec<Origin>>,
    /// Whether each module is to keep its own rank, where the dialect can state that.
    pub has_own_ranks: bool,
    pub extraction: Option<Extraction>,
    /// By parameter.
    pub whole: BTreeMap<String, Whole>,
    /// The scale that the config states. Where a term's own differs, the ratio is multiplied into `b`.
    pub scale: f64,
    pub has_conv1d: bool,
    /// The ending of the name of the class that uses a saved head, such as
    /// `ForSequenceClassification`.
    pub class_ending: Option<&'static str>,
    pub base_model: Option<String>,
    pub base_revision: Option<String>,
    pub warnings: Vec<String>,
}

impl Gathered {
    pub fn highest_rank(&self) -> usize {
        self.factors.values().map(Factors::rank).max().unwrap_or(0)
    }

    /// Sets the scale to one that the dialect can state, once all factors are there.
    pub fn choose_scale(&mut self, dialect: Dialect) {
        let terms = self.factors.values().flat_map(|factors| factors.sums.iter().flatten());
        self.scale = sum::common_scale(terms);
        if dialect.conventions().states_whole_alpha {
            self.scale = with_whole_alpha(self.scale, self.highest_rank());
        }
    }

    pub fn is_dora(&self) -> bool {
        self.factors.values().any(|factors| factors.magnitudes.is_some())
    }
}

/// A positive scale to state in place of this one, which gives a whole number when multiplied by the
/// rank. The ratio of the two goes into the factors. If it can be, that ratio is a power of two, so
/// that no factor is rounded.
fn with_whole_alpha(scale: f64, rank: usize) -> f64 {
    const LARGEST_ALPHA: f64 = 65536.0;
    let is_whole = |alpha: &f64| (alpha - alpha.round()).abs() <= 4.0 * f64::EPSILON * alpha;
    let doublings = std::iter::successors(Some(scale.abs()), |scale| Some(2.0 * scale));
    let mut fitting = doublings.take_while(|scale| scale * rank as f64 <= LARGEST_ALPHA);
    fitting.find(|scale| is_whole(&(scale * rank as f64))).unwrap_or(1.0)
}

/// A description of an adapter's files in one dialect. The values are computed as they are written.
pub struct Files<'a> {
    pub metadata: Metadata,
    pub config: Object,
    pub pieces: Vec<Piece<'a>>,
}

/// Tensors that are worked out together, in the order of the file.
pub enum Piece<'a> {
    /// `a`, `b` and any magnitudes. `orient` turns `[rank, in]` and `[rank, out]` into the first two.
    Factors { factors: &'a Factors, parts: Vec<Part>, rank: usize, orient: Orient },
    /// The part is of the tensor's own type, or else `F32`.
    Whole(&'a Stored, Part),
    /// One value, such as an alpha.
    Number(f32, Part),
}

pub type Orient = fn(Dense, Dense) -> Result<[Dense; 2]>;

pub fn f32_part(name: String, shape: Vec<usize>) -> Part {
    Part { name, dtype: DType::F32, shape }
}

impl Piece<'_> {
    pub fn parts(&self) -> &[Part] {
        match self {
            Self::Factors { parts, .. } => parts,
            Self::Whole(_, part) | Self::Number(_, part) => std::slice::from_ref(part),
        }
    }

    pub fn write(&self, scale: f64, write: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        if let Self::Whole(tensor, part) = self
            && part.dtype != DType::F32
        {
            let bytes = part.bytes() as usize;
            let mut ranges = (0..bytes).step_by(COPIED).map(|at| at..bytes.min(at + COPIED));
            return ranges.try_for_each(|range| write(&tensor.read_range(range)?));
        }
        let mut write = |values: &[f32]| write(bytemuck::cast_slice(values));
        match self {
            Self::Whole(tensor, _) => matrix::pieces(tensor).try_for_each(|piece| write(&piece?)),
            Self::Number(value, _) => write(&[*value]),
            Self::Factors { factors, rank, orient, .. } => {
                let (cache, mut all_b) = (Cache::default(), Vec::new());
                for terms in &factors.sums {
                    let [b, a] = sum::concatenate(terms, *rank, scale, &cache)?;
                    let [a, b] = orient(a, b)?;
                    write(&a.values)?;
                    all_b.extend(b.values);
                }
                write(&all_b)?;
                factors.magnitudes.iter().try_for_each(|row| write(&row.read(&cache)?.values))
            }
        }
    }
}
