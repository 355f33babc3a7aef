//! Writing an adapter or a blend so that PEFT, mlx-lm or llama.cpp loads it and computes the same thing.

mod base;
mod card;
mod diffusion;
mod gather;
mod gguf;
pub mod kept;
mod naming;
pub mod prune;
pub mod reduce;
pub mod spill;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::adapter::info::AdapterInfo;
use crate::adapter::{self, Member, ReadOptions};
use crate::codec;
use crate::common::error::{ErrorKind, IoContext, Result, ensure};
use crate::common::message::Warnings;
use crate::common::options::model_for_saving;
use crate::common::part::Part;
use crate::container::Checkpoint;
use crate::container::files::is_needed;
use crate::container::output::SideFiles;
use crate::dialect::Dialect;
use crate::dialect::writing::{Gathered, Piece};
use crate::exec::RunOptions;
use crate::io::header::{self};
use crate::io::json::{self};
use crate::io::staging::{self, Destination, Kind, Rule, Staging, disk};
use crate::plan::place::rename::Rename;
use crate::plan::side::Side;
use crate::update::module::CONFIG;
use base::Base;
use kept::Approximation;
use reduce::Reduction;

pub const ADAPTER: Kind = Kind::folder("an adapter folder", adapter_files, is_needed);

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
    pub reduction: Reduction,
    pub run: RunOptions,
}

/// What [`Adapter::save`](crate::Adapter::save) or [`extract`](crate::extract()) wrote.
#[derive(Clone, Debug, PartialEq)]
pub struct SaveReport {
    pub(crate) modules: usize,
    pub(crate) rank: usize,
    pub(crate) bytes: u64,
    pub(crate) approximations: Vec<Approximation>,
    pub(crate) whole: Vec<String>,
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

    /// The tensors that were saved whole, sorted.
    pub fn whole(&self) -> &[String] {
        &self.whole
    }

    /// What each module kept of its update, sorted by name. There are none if no rank was cut.
    pub fn approximations(&self) -> &[Approximation] {
        &self.approximations
    }

    /// The share that was kept of the energy of all those updates together.
    pub fn kept(&self) -> Option<f64> {
        kept::overall(&self.approximations)
    }

    /// The module that kept the least share.
    pub fn least_kept(&self) -> Option<&Approximation> {
        kept::worst(&self.approximations)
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
    options.reduction.check()?;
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
    if dialect.spec().write.is_none() {
        let save = if options.reduction.is_wanted() { reduce_to_gguf } else { gguf::save };
        return save(members, info, folder, options);
    }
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

    let mut gathered = gather::gather(members, info, dialect, base.as_ref())?;
    let staging = Staging::begin(&destination)?;
    let approximations = options.reduction.apply(&mut gathered, &staging, &options.run)?;
    gathered.choose_scale(dialect);
    let written = write(&gathered, approximations, dialect, &side, &staging, &options.run)?;
    options.run.proceed()?;
    let leftovers = staging.publish()?.finish();
    let warnings = [info.warnings.marked(), written.warnings.marked(), &leftovers].concat().into();
    Ok(SaveReport { warnings, ..written })
}

/// A GGUF adapter is made from a plan, and not from factors by module. So the smaller adapter is
/// first saved in a temporary folder, in the dialect that it came in.
fn reduce_to_gguf(
    members: &[Member],
    info: &AdapterInfo,
    path: &Path,
    options: &Options,
) -> Result<SaveReport> {
    let temporary = std::env::temp_dir();
    let scratch = tempfile::tempdir_in(&temporary).or_cannot("write in", &temporary)?;
    let folder = scratch.path().join("adapter");
    let first = Options { base: None, renames: Vec::new(), ..options.clone() };
    let dialect = Some(members[0].contents.dialect).filter(|it| it.spec().write.is_some());
    let reduced = save(members, info, &folder, dialect.unwrap_or(Dialect::Peft), &first);
    // That error asks for the base, and a GGUF one cannot settle names between two dialects.
    let is_mixed = members.iter().any(|it| it.contents.dialect != members[0].contents.dialect);
    ensure!(
        !(is_mixed && reduced.as_ref().is_err_and(|it| it.kind() == ErrorKind::InvalidArgument)),
        Unsupported,
        "these adapters are of different tools, and a GGUF base does not settle their names; save the smaller blend for PEFT first, with the safetensors base, and convert that"
    );
    let reduced = reduced?;
    let mut contents = adapter::open(&folder, &ReadOptions::new())?;
    contents.path.clone_from(&members[0].contents.path);
    let written =
        gguf::save(&[Member { contents: Arc::new(contents), weight: 1.0 }], info, path, options)?;
    let mut warnings = reduced.warnings.clone();
    let is_new = |warning: &&String| !reduced.warnings.marked().contains(warning);
    warnings.extend(written.warnings.marked().iter().filter(is_new).cloned());
    Ok(SaveReport { warnings, approximations: reduced.approximations, ..written })
}

/// Writes the adapter's files and its side files into a folder that is still to be published.
pub fn write(
    gathered: &Gathered,
    approximations: Vec<Approximation>,
    dialect: Dialect,
    side: &SideFiles,
    staging: &Staging,
    run: &RunOptions,
) -> Result<SaveReport> {
    let describe_files = dialect.spec().write.expect("the caller chose a dialect that is a folder");
    let files = describe_files(gathered);
    let parts: Vec<_> = files.pieces.iter().flat_map(Piece::parts).cloned().collect();
    let header = header::write(&files.metadata, &parts, None);
    let bytes = parts.iter().map(Part::bytes).fold(header.len() as u64, u64::saturating_add);

    staging.check_room(bytes)?;
    side.write(staging.folder())?;
    let path = staging.folder().join(dialect.spec().weights_file);
    let mut file = BufWriter::new(File::create_new(&path).or_cannot("write", &path)?);
    let mut write = |bytes: &[u8]| {
        run.proceed()?;
        file.write_all(bytes).or_cannot("write", &path)
    };
    write(&header)?;
    for piece in &files.pieces {
        piece.write(gathered.scale, &mut write)?;
    }
    file.flush().and_then(|()| disk::flush(file.get_ref())).or_cannot("write", &path)?;
    let config = json::to_text(&files.config);
    staging::write_file(&staging.folder().join(CONFIG), config.as_bytes())?;

    let highest = gathered.highest_rank();
    let is_lower = |piece: &Piece| matches!(piece, Piece::Factors { rank, .. } if *rank < highest);
    let of_ranks = kept::warn_of_ranks(&approximations, !files.pieces.iter().any(is_lower));
    let of_ranks = of_ranks.filter(|_| gathered.has_own_ranks);
    Ok(SaveReport {
        modules: gathered.factors.len(),
        rank: highest,
        bytes,
        approximations,
        whole: gathered.whole.keys().cloned().collect(),
        warnings: [&side.warnings, &gathered.warnings, of_ranks.as_slice()].concat().into(),
    })
}
