//! Writing an adapter or a blend so that PEFT or mlx-lm loads it and computes the same thing.

mod base;
mod gather;
mod mlx_lm;
mod naming;
mod peft;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use base::Base;
use gather::{Factors, Gathered};

use crate::adapter::locate::{MLX_WEIGHTS, PEFT_WEIGHTS};
use crate::adapter::matrix::{self, Dense, Recent};
use crate::adapter::{settings, sum, tokenizer};
use crate::error::{IoContext, Result};
use crate::format::header::{self, Metadata, Stored};
use crate::format::json::{self, Object};
use crate::format::staging::{self, Destination, Replaceable};
use crate::storage::Part;
use crate::{Adapter, Checkpoint, DType, Dialect};

/// A trainer's folder, with its checkpoints, or one that also holds a model, is more than that.
const ADAPTER: Replaceable = ("an adapter folder", |files| {
    let has = |test: fn(&str) -> bool| files.iter().any(|file| test(file));
    has(|file| [PEFT_WEIGHTS, MLX_WEIGHTS].contains(&file))
        && !has(|file| file.starts_with("checkpoint-") || file.ends_with("_adapters.safetensors"))
        && !has(|file| file.starts_with("model") || file == crate::checkpoint::config::FILE)
});

/// How an adapter is saved.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions {
    overwrite: bool,
    base: Option<Checkpoint>,
}

impl SaveOptions {
    /// Nothing is replaced, and there is no base.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the result replace an adapter folder, or an empty one. An input is never replaced.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Gives the model that the adapter is for. The adapter is checked against it, and it shows what
    /// the other tool calls each module and whether the head is tied. Of its values, only those
    /// that the adapter has a copy of are read.
    pub fn base(mut self, checkpoint: &Checkpoint) -> Self {
        self.base = Some(checkpoint.clone());
        self
    }
}

/// What [`Adapter::save`] wrote.
#[derive(Clone, Debug, PartialEq)]
pub struct SaveReport {
    modules: usize,
    rank: usize,
    bytes: u64,
    warnings: Vec<String>,
}

impl SaveReport {
    /// How many modules have factors.
    pub fn modules(&self) -> usize {
        self.modules
    }

    /// The highest rank among them.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The size of the weights file.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What its user should know, the adapter's own warnings included.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

/// The files of an adapter in one dialect, less the values.
struct Files<'a> {
    weights: &'static str,
    metadata: Metadata,
    config: Object,
    pieces: Vec<Piece<'a>>,
}

/// Tensors that are worked out together, in the order of the file.
enum Piece<'a> {
    /// `a`, `b` and any magnitudes. `orient` turns `[rank, in]` and `[rank, out]` into the first two.
    Factors {
        factors: &'a Factors,
        parts: Vec<Part>,
        rank: usize,
        orient: Orient,
    },
    Whole(&'a Stored, Part),
}

type Orient = fn(Dense, Dense) -> Result<[Dense; 2]>;

fn f32_part(name: String, shape: Vec<usize>) -> Part {
    Part { name, dtype: DType::F32, shape }
}

impl Adapter {
    /// Writes the adapter, or the blend as one adapter, for PEFT or mlx-lm to load.
    ///
    /// Ranks are concatenated and factors are stored as f32, so the tool computes what the parts do
    /// together. Whatever its format cannot hold, or has no certain name in it, is refused by name.
    /// A tokenizer or chat template beside a part is copied. The folder appears whole or not at all.
    pub fn save(
        &self,
        folder: impl AsRef<Path>,
        dialect: Dialect,
        options: &SaveOptions,
    ) -> Result<SaveReport> {
        let destination = Destination::new(folder.as_ref(), options.overwrite.then_some(ADAPTER))?;
        for contents in self.members.iter().map(|member| &member.contents) {
            if let Some(folder) = &contents.folder {
                destination.check_spares(folder)?;
                destination.check_spares(&folder.join(settings::FILE))?;
                destination.check_spares(contents.tensors[0].input.path())?;
            }
        }
        let base = options.base.as_ref().map(|base| Base::new(base, self)).transpose()?;
        for path in base.iter().flat_map(Base::paths) {
            destination.check_spares(path)?;
        }
        destination.check_is_free()?;

        let gathered = Gathered::of(self, dialect, base.as_ref())?;
        let files = match dialect {
            Dialect::Peft => peft::files(self, &gathered),
            Dialect::MlxLm => mlx_lm::files(self, &gathered),
        };
        let parts: Vec<_> = files.pieces.iter().flat_map(Piece::parts).cloned().collect();
        let header = header::write(&files.metadata, &parts, 0);
        let bytes = parts.iter().map(Part::bytes).fold(header.len() as u64, u64::saturating_add);

        let tokenizer = tokenizer::files(&self.members)?;
        let staging = destination.stage(bytes)?;
        for (relative, path) in &tokenizer {
            let file = File::open(path).or_cannot("read", path)?;
            staging::write_file(&staging.folder().join(relative), file)?;
        }
        let path = staging.folder().join(files.weights);
        let mut file = BufWriter::new(File::create_new(&path).or_cannot("write", &path)?);
        let mut write = |bytes: &[u8]| file.write_all(bytes).or_cannot("write", &path);
        write(&header)?;
        for piece in &files.pieces {
            piece.write(gathered.scale, &mut write)?;
        }
        file.flush().and_then(|()| file.get_ref().sync_all()).or_cannot("write", &path)?;
        let config = json::to_text(&files.config);
        staging::write_file(&staging.folder().join(settings::FILE), config.as_bytes())?;
        staging.publish()?;
        Ok(SaveReport {
            modules: gathered.factors.len(),
            rank: gathered.highest_rank(),
            bytes,
            warnings: [self.info().warnings(), &gathered.warnings].concat(),
        })
    }
}

impl Piece<'_> {
    fn parts(&self) -> &[Part] {
        match self {
            Self::Factors { parts, .. } => parts,
            Self::Whole(_, part) => std::slice::from_ref(part),
        }
    }

    fn write(&self, scale: f64, write: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut write = |values: &[f32]| write(bytemuck::cast_slice(values));
        match self {
            Self::Whole(tensor, _) => matrix::pieces(tensor).try_for_each(|piece| write(&piece?)),
            Self::Factors { factors, rank, orient, .. } => {
                let (recent, mut all_b) = (Recent::default(), Vec::new());
                for terms in &factors.sums {
                    let [b, a] = sum::concatenate(terms, *rank, scale, &recent)?;
                    let [a, b] = orient(a, b)?;
                    write(&a.values)?;
                    all_b.extend(b.values);
                }
                write(&all_b)?;
                factors.magnitudes.iter().try_for_each(|row| write(&row.read(&recent)?.values))
            }
        }
    }
}
