//! One mixture of experts in the base, which may store its experts apart, stacked or fused.

use std::sync::Arc;

use super::pieces::{Piece, Rearranged};
use super::resolve::Resolver;
use crate::codec::describe;
use crate::common::error::{Result, ensure};
use crate::common::names;
use crate::family::experts::{BIASES_OF_ALTERNATING, CONTAINERS, ExpertLayout, LIST, Projection};
use crate::family::transform::{Expert, Rows};

/// How the base stores one projection of all the experts.
enum Arrangement {
    /// Each expert has a weight of its own, in a module of this name.
    Separate(&'static str),
    /// One stack, which is usually one tensor.
    Stacked(Vec<Piece>),
}

pub struct MoeBlock<'a> {
    resolver: &'a Resolver<'a>,
    /// In the adapter's names.
    path: String,
    /// In the order in which [`Projection`] lists them.
    projections: [Option<Arrangement>; 4],
    /// Whether a fused projection has the gate's and the up projection's outputs in turn.
    pub alternates: bool,
    /// Whether the experts are `[in, out]` in memory.
    is_transposed: bool,
}

impl<'a> MoeBlock<'a> {
    pub fn new(resolver: &'a Resolver<'a>, layout: &ExpertLayout, path: &str) -> Result<Self> {
        let has = |name| matches!(resolver.locate(&names::join(path, name)), Ok(Some(_)));
        let mut block = Self {
            resolver,
            path: path.into(),
            projections: Default::default(),
            alternates: layout.alternates || BIASES_OF_ALTERNATING.into_iter().any(has),
            is_transposed: false,
        };
        for &(name, projection) in &layout.names {
            if block.storage(projection).is_none() {
                block.projections[projection as usize] = block.find(name)?;
            }
        }
        // The fused projection is twice as wide as the down projection's input, which only one
        // orientation allows.
        let shapes = block.matrix(Projection::GateUp).zip(block.matrix(Projection::Down));
        block.is_transposed = shapes
            .is_some_and(|([hidden, twice], [inner, out])| twice == 2 * inner && hidden == out);
        Ok(block)
    }

    fn find(&self, name: &'static str) -> Result<Option<Arrangement>> {
        if self.separate_key(name, 0).is_some() {
            return Ok(Some(Arrangement::Separate(name)));
        }
        let resolver = self.resolver;
        for container in CONTAINERS {
            let module = names::join(&names::join(&self.path, container), name);
            for path in [format!("{module}.weight"), module] {
                let Some(source) = resolver.locate(&path)? else { continue };
                let shape = source.first_key().and_then(|key| resolver.index.catalog.shape(key));
                if shape.is_some_and(|shape| shape.len() == 3) || source.is_unsupported() {
                    let stack =
                        Rearranged { resolver, path: &path, row_axis: 1, adapter_rows: &|_| None };
                    return stack.pieces(&source).map(|pieces| Some(Arrangement::Stacked(pieces)));
                }
            }
        }
        Ok(None)
    }

    fn storage(&self, projection: Projection) -> Option<&Arrangement> {
        self.projections[projection as usize].as_ref()
    }

    pub fn has(&self, projection: Projection) -> bool {
        self.storage(projection).is_some()
    }

    pub fn is_separate(&self, projection: Projection) -> bool {
        matches!(self.storage(projection), Some(Arrangement::Separate(_)))
    }

    fn separate_key(&self, name: &str, expert: usize) -> Option<Arc<str>> {
        self.resolver.key(&format!("{}.{LIST}.{expert}.{name}.weight", self.path)).ok()?
    }

    /// The shape in memory of one expert's matrix.
    fn matrix(&self, projection: Projection) -> Option<[usize; 2]> {
        let Piece { key, transform } = match self.storage(projection)? {
            Arrangement::Separate(name) => Piece::whole(self.separate_key(name, 0)?),
            Arrangement::Stacked(pieces) => pieces.first()?.clone(),
        };
        let [rows, cols] = *describe(self.resolver.index.catalog, &key).ok()?.1.last_chunk()?;
        let [rows, cols] = if transform.transposed { [cols, rows] } else { [rows, cols] };
        let own = transform.take.map(|rows| rows.total).or(transform.put.map(|rows| rows.count));
        Some([own.unwrap_or(rows), cols])
    }

    /// The `[out, in]` of one expert's projection.
    pub fn shape(&self, projection: Projection) -> Option<[usize; 2]> {
        let [rows, cols] = self.matrix(Projection::Down)?;
        let [hidden, inner] = if self.is_transposed { [cols, rows] } else { [rows, cols] };
        Some(match projection {
            Projection::Gate | Projection::Up => [inner, hidden],
            Projection::GateUp => [2 * inner, hidden],
            Projection::Down => [hidden, inner],
        })
    }

    /// Where one expert's projection of this many outputs is stored. It is empty if that is nowhere.
    pub fn pieces(
        &self,
        projection: Projection,
        expert: Expert,
        outputs: usize,
    ) -> Result<Vec<Piece>> {
        let half = |side, total| Some(Rows::half(side == Projection::Up, self.alternates, total));
        let mut pieces = self.own_pieces(projection, expert)?;
        match projection {
            _ if !pieces.is_empty() => {}
            Projection::GateUp if outputs.is_multiple_of(2) => {
                for side in [Projection::Gate, Projection::Up] {
                    let Some(mut piece) = self.plain_piece(side, expert)? else {
                        return Ok(Vec::new());
                    };
                    piece.transform.take = half(side, outputs);
                    pieces.push(piece);
                }
            }
            Projection::Gate | Projection::Up => {
                if let Some(mut piece) = self.plain_piece(Projection::GateUp, expert)? {
                    piece.transform.put = half(projection, 2 * outputs);
                    pieces.push(piece);
                }
            }
            Projection::GateUp | Projection::Down => {}
        }
        Ok(pieces)
    }

    /// The one piece of a projection whose rows are stored whole and in order.
    fn plain_piece(&self, projection: Projection, expert: Expert) -> Result<Option<Piece>> {
        let is_plain = |piece: &Piece| piece.transform.take.or(piece.transform.put).is_none();
        Ok(self.own_pieces(projection, expert)?.pop().filter(is_plain))
    }

    /// The pieces of a projection that the base has under that projection's own name.
    fn own_pieces(&self, projection: Projection, expert: Expert) -> Result<Vec<Piece>> {
        let mut pieces = match self.storage(projection) {
            None => Vec::new(),
            Some(Arrangement::Separate(name)) => {
                vec![Piece::whole(self.checked_key(name, expert)?)]
            }
            Some(Arrangement::Stacked(pieces)) => pieces.clone(),
        };
        for Piece { transform, .. } in &mut pieces {
            transform.transposed ^= self.is_transposed;
            transform.expert = Some(expert).filter(|_| !self.is_separate(projection));
        }
        Ok(pieces)
    }

    /// The key of a separate expert. The base must have as many experts as the adapter.
    fn checked_key(&self, name: &str, Expert { index, count }: Expert) -> Result<Arc<str>> {
        let key = self.separate_key(name, index);
        let is_last = count == Some(index.saturating_add(1));
        ensure!(
            key.is_some() && !(is_last && self.separate_key(name, index + 1).is_some()),
            Mismatch,
            "it is for {} experts, and the base has {}, such as {}; use the base that the adapter was trained on",
            count.unwrap_or(index.saturating_add(1)),
            (0..).map_while(|expert| self.separate_key(name, expert)).count(),
            self.separate_key(name, 0).unwrap_or_default()
        );
        Ok(key.unwrap_or_default())
    }
}
