//! Writing an adapter or a blend so that PEFT, mlx-lm or llama.cpp loads it and computes the same thing.

mod base;
mod card;
mod diffusion;
mod gather;
mod gguf;
mod naming;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::adapter::info::AdapterInfo;
use crate::adapter::{self, Member, ReadOptions};
use crate::codec;
use crate::common::error::{IoContext, Result, ensure};
use crate::common::message::Warnings;
use crate::common::options::model_for_saving;
use crate::common::part::Part;
use crate::container::Checkpoint;
use crate::container::files::is_needed;
use crate::dialect::Dialect;
use crate::dialect::writing::Piece;
use crate::io::header::{self};
use crate::io::json::{self};
use crate::io::staging::{self, Destination, Kind, Rule, Staging, disk};
use crate::plan::place::rename::Rename;
use crate::plan::side::Side;
use crate::update::module::CONFIG;
use base::Base;

const ADAPTER: Kind = Kind::folder("an adapter folder", adapter_files, is_needed);

/// The files that the adapter in a folder is read from, and its model card if that is still blank.
fn adapter_files(folder: &Path) -> Option<Vec<PathBuf>> {
    let contents = adapter::open(folder, &ReadOptions::new()).ok()?;
    let paths = contents.tensors.iter().map(|tensor| tensor.input.path());
    let weights = paths.filter_map(|path| path.strip_prefix(folder).ok());
    let card = card::is_blank_in(folder).then_some(Path::new(card::FILE));
    Some(weights.chain([Path::new(CONFIG)]).chain(card).map(Path::to_owned).collect())
}

/// How an adapter is saved.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub overwrite: bool,
    pub base: Option<Arc<Checkpoint>>,
    pub renames: Vec<Rename>,
    pub tokenizer: Option<PathBuf>,
    pub cancel: Option<Arc<AtomicBool>>,
}

impl Options {
    fn proceed(&self) -> Result<()> {
        let is_cancelled = self.cancel.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        ensure!(!is_cancelled, Cancelled, "interrupted; nothing was written");
        Ok(())
    }
}

/// What [`Adapter::save`](crate::Adapter::save) wrote.
#[derive(Clone, Debug, PartialEq)]
pub struct SaveReport {
    modules: usize,
    rank: usize,
    bytes: u64,
    pub(crate) warnings: Warnings,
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
        self.warnings.in_rust()
    }
}

pub fn save(
    members: &[Member],
    info: &AdapterInfo,
    folder: &Path,
    dialect: Dialect,
    options: &Options,
) -> Result<SaveReport> {
    ensure!(
        options.renames.is_empty() || options.base.is_some(),
        InvalidArgument,
        "renames are checked against the base; give it with {}",
        model_for_saving()
    );
    if dialect.conventions().names_components {
        return diffusion::save(members, info, folder, dialect, options);
    }
    for Member { contents, .. } in members {
        ensure!(
            !contents.dialect.conventions().names_components,
            Unsupported,
            "{} is for an image or video model, and cannot be saved for {dialect}; save it for kohya or diffusers",
            contents.label()
        );
    }
    let Some(describe_files) = dialect.spec().write else {
        return gguf::save(members, info, folder, options);
    };
    for member in members {
        member.contents.check_is_in_own_order("be saved for another tool")?;
    }
    let catalog = options.base.as_deref().map(Checkpoint::catalog);
    let side = Side::of_adapter(members, options.tokenizer.as_deref(), catalog)?;
    let files = side.files.keys().cloned().collect();
    let rule = Rule { kind: ADAPTER, files, overwrite: options.overwrite };
    let destination = Destination::new(folder, rule)?;
    side.from_adapter.values().try_for_each(|path| destination.check_spares(path))?;
    for contents in members.iter().map(|member| &member.contents) {
        if let Some(folder) = &contents.folder {
            destination.check_spares(folder)?;
            destination.check_spares(&folder.join(CONFIG))?;
            destination.check_spares(contents.tensors[0].input.path())?;
        }
    }
    let dense = options.base.as_deref().map(|base| (base, codec::dense_view(base.catalog())));
    let base =
        dense.as_ref().map(|(base, dense)| Base::new(base, dense, members, &options.renames));
    let base = base.transpose()?;
    for path in base.iter().flat_map(Base::paths) {
        destination.check_spares(path)?;
    }
    destination.check_is_free()?;

    let gathered = gather::gather(members, info, dialect, base.as_ref())?;
    let files = describe_files(&gathered);
    let parts: Vec<_> = files.pieces.iter().flat_map(Piece::parts).cloned().collect();
    let header = header::write(&files.metadata, &parts, None);
    let bytes = parts.iter().map(Part::bytes).fold(header.len() as u64, u64::saturating_add);

    let staging = Staging::begin(&destination)?;
    staging.check_room(bytes)?;
    side.write(staging.folder())?;
    let path = staging.folder().join(dialect.spec().weights_file);
    let mut file = BufWriter::new(File::create_new(&path).or_cannot("write", &path)?);
    let mut write = |bytes: &[u8]| {
        options.proceed()?;
        file.write_all(bytes).or_cannot("write", &path)
    };
    write(&header)?;
    for piece in &files.pieces {
        piece.write(gathered.scale, &mut write)?;
    }
    file.flush().and_then(|()| disk::flush(file.get_ref())).or_cannot("write", &path)?;
    let config = json::to_text(&files.config);
    staging::write_file(&staging.folder().join(CONFIG), config.as_bytes())?;
    options.proceed()?;
    let leftovers = staging.publish()?.finish();
    Ok(SaveReport {
        modules: gathered.factors.len(),
        rank: gathered.highest_rank(),
        bytes,
        warnings: [info.warnings.marked(), &side.warnings, &gathered.warnings, &leftovers]
            .concat()
            .into(),
    })
}
