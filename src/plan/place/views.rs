//! Every name under which an adapter may know the tensors of one component of an image model.
//!
//! Some trainers turn the dots of a path into underscores, and that cannot be undone. So the base's
//! own names are listed in that spelling, and an adapter's are looked up.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use crate::catalog::Catalog;
use crate::codec::{Storage, describe};
use crate::common::error::{Result, bail, ensure};
use crate::common::names;
use crate::common::part::Shape;
use crate::family::diffusion::{Change, Component, Kind, Link, Naming};

/// Under this key ComfyUI-GGUF keeps the true shape of each tensor that it cut into other rows.
const RESHAPED: &str = "comfy.gguf.orig_shape";

/// A stored tensor that holds all or a part of the tensor that an adapter names.
pub struct Piece {
    pub key: Arc<str>,
    pub storage: Storage,
    /// The length of its first axis.
    pub rows: usize,
    /// It holds only these rows of the adapter's tensor.
    pub take: Option<Range<usize>>,
    /// The adapter's tensor is only these of its rows.
    pub put: Option<Range<usize>>,
    /// Whether the two halves of the rows have changed places.
    pub is_swapped: bool,
    pub is_transposed: bool,
}

/// A tensor as an adapter sees it.
pub struct View {
    pub shape: Shape,
    pub pieces: Vec<Piece>,
}

enum Source {
    /// The base's tensor at this path.
    Own(String),
    /// One of diffusers' parts of the base's original tensor.
    Part(Rc<Link>, usize),
    /// The original of the base's parts.
    Joined(Rc<Link>),
}

pub struct Views<'a> {
    catalog: &'a Catalog,
    stored: &'a Catalog,
    pub component: Component,
    /// By the underscored path, each with the dotted one.
    names: HashMap<String, Vec<(String, Source)>>,
}

impl<'a> Views<'a> {
    /// `catalog` has the names that adapters know, and `stored` says how each weight is stored.
    pub fn of(catalog: &'a Catalog, stored: &'a Catalog, component: Component) -> Self {
        let naming = Naming::of(catalog, &component);
        let mut views =
            Self { catalog, stored, component: component.clone(), names: HashMap::new() };
        for path in component.paths(catalog) {
            views.add(path, Source::Own(path.into()));
        }
        for path in component.paths(catalog) {
            let Some(link) = naming.as_ref().map(|naming| Rc::new(naming.link(path))) else {
                break;
            };
            if component.is_original {
                for (at, part) in link.parts.iter().enumerate() {
                    views.add(part, Source::Part(link.clone(), at));
                }
            } else if link.parts.iter().all(|part| catalog.has(&component.key(part))) {
                views.add(&link.original, Source::Joined(link.clone()));
            }
        }
        views
    }

    /// CLIP's modules are inside a `text_model` in some versions of transformers, and not in others.
    fn bare<'p>(&self, path: &'p str) -> &'p str {
        let inner = path.strip_prefix("text_model").and_then(|it| it.strip_prefix(['.', '_']));
        inner.filter(|_| self.component.kind == Kind::Text).unwrap_or(path)
    }

    /// The first source of a name stays.
    fn add(&mut self, path: &str, source: Source) {
        let path = self.bare(path);
        let alike = self.names.entry(path.replace('.', "_")).or_default();
        if alike.iter().all(|(other, _)| other != path) {
            alike.push((path.into(), source));
        }
    }

    /// The tensor at a path, if the component has one there.
    pub fn find(&self, path: &str, is_underscored: bool) -> Result<Option<View>> {
        let path = self.bare(path);
        let alike = self.names.get(&path.replace('.', "_")).into_iter().flatten();
        let mut found = alike.filter(|(own, _)| is_underscored || own == path);
        let Some((one, source)) = found.next() else { return Ok(None) };
        if let Some((other, _)) = found.next() {
            bail!(
                Mismatch,
                "{} could be the base's {} or {}, as its dots have become underscores; use a copy of the adapter that has dotted names",
                names::parent(path),
                names::parent(one),
                names::parent(other)
            );
        }
        self.view(source).map(Some)
    }

    /// The paths and shapes of the component's tensors in the original names, or else in diffusers'.
    pub fn in_naming(&self, is_original: bool) -> Result<Vec<(String, Shape)>> {
        let naming = Naming::of(self.catalog, &self.component);
        let naming = naming.filter(|_| is_original != self.component.is_original);
        let mut all = Vec::new();
        for path in self.component.paths(self.catalog) {
            let paths = match naming.as_ref().map(|naming| naming.link(path)) {
                Some(link) if is_original => vec![link.original],
                Some(link) => link.parts,
                None => vec![self.bare(path).into()],
            };
            for path in paths {
                all.extend(self.find(&path, false)?.map(|view| (path, view.shape)));
            }
        }
        Ok(all)
    }

    fn whole(&self, path: &str, change: Change) -> Result<(Shape, Piece)> {
        let key = self.catalog.shared(&self.component.key(path));
        ensure!(
            self.catalog
                .config
                .metadata()
                .is_none_or(|it| it.get(&names::join(RESHAPED, &key)).is_none()),
            Unsupported,
            "this GGUF file stores {key} in another shape than the model's, where an update cannot follow; fuse into the safetensors model, and convert the result"
        );
        let (storage, mut shape) = describe(self.stored, &key)?;
        let (is_swapped, is_transposed) = (change == Change::Swapped, change == Change::Transposed);
        ensure!(
            !is_swapped || shape.first().is_some_and(|rows| rows.is_multiple_of(2)),
            InvalidCheckpoint,
            "the base's {key} is {shape:?}, and should have two halves of rows; fetch the model again"
        );
        if is_transposed {
            shape.reverse();
        }
        let rows = shape.first().copied().unwrap_or(1);
        Ok((shape, Piece { key, storage, rows, take: None, put: None, is_swapped, is_transposed }))
    }

    fn view(&self, source: &Source) -> Result<View> {
        let alone = |(shape, piece)| View { shape, pieces: vec![piece] };
        match source {
            Source::Own(path) => self.whole(path, Change::None).map(alone),
            Source::Part(link, at) => {
                let (mut shape, mut piece) = self.whole(&link.original, link.change)?;
                if link.parts.len() > 1 {
                    let rows = self.rows_of_part(link, *at, &shape)?;
                    (shape[0], piece.put) = (rows.len(), Some(rows));
                }
                Ok(alone((shape, piece)))
            }
            Source::Joined(link) => {
                let mut joined = alone(self.whole(&link.parts[0], link.change)?);
                for part in &link.parts[1..] {
                    let (shape, mut piece) = self.whole(part, link.change)?;
                    ensure!(
                        !shape.is_empty() && shape.get(1..) == joined.shape.get(1..),
                        InvalidCheckpoint,
                        "the base's {} and {} should have the same inputs; fetch the model again",
                        joined.pieces[0].key,
                        piece.key
                    );
                    let first = joined.shape[0];
                    joined.pieces[0].take.get_or_insert(0..first);
                    joined.shape[0] += shape[0];
                    piece.take = Some(first..joined.shape[0]);
                    joined.pieces.push(piece);
                }
                Ok(joined)
            }
        }
    }

    /// Where one of diffusers' parts lies in an original tensor of this shape.
    fn rows_of_part(&self, link: &Link, at: usize, shape: &[usize]) -> Result<Range<usize>> {
        let (rows, count) = (shape.first().copied().unwrap_or(0), link.parts.len());
        let each = if link.change == Change::LongLast {
            let weight = names::join(names::parent(&link.original), "weight");
            self.whole(&weight, Change::None)?
                .0
                .get(1)
                .copied()
                .filter(|it| it * (count - 1) < rows)
        } else {
            Some(rows / count).filter(|each| each * count == rows)
        };
        let Some(each) = each.filter(|each| *each > 0) else {
            let key = self.component.key(&link.original);
            bail!(
                InvalidCheckpoint,
                "the base's {key} is {shape:?}, and should hold the rows of {count} layers; fetch the model again"
            );
        };
        Ok(at * each..if at + 1 == count { rows } else { (at + 1) * each })
    }
}
