//! Saves an image model's adapter, or a blend of them, for kohya's loaders or for diffusers.
//!
//! The base is given the names of that tool, and the adapters are placed on it as for a fusion. So
//! factors are cut, joined and swapped by the same tables.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::gather::origin;
use super::{ADAPTER, Options, SaveReport};
use crate::adapter::info::AdapterInfo;
use crate::adapter::{self, Member, ReadOptions};
use crate::catalog::config::Config;
use crate::catalog::{Catalog, Entry};
use crate::codec;
use crate::common::dtype::DType;
use crate::common::error::{IoContext, Problems, Result, bail, ensure, error};
use crate::common::part::Part;
use crate::common::{limits, names, options};
use crate::dialect::Dialect;
use crate::dialect::diffusion::write;
use crate::dialect::writing::{Factors, Gathered, Layer, Origin, Piece};
use crate::family::diffusion::{Component, Family, prefixes};
use crate::family::transform::Rows;
use crate::io::header;
use crate::io::staging::{Destination, Kind, Rule, Staging, disk};
use crate::plan::place::components::{Components, Located};
use crate::plan::place::rename;
use crate::plan::place::views::{self, Views};
use crate::plan::side::unused;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::factor::sum::Summand;
use crate::update::target::{Change, Frame, Target};

const EXTENSION: &str = "safetensors";
const ONE_FILE: Kind = Kind::file("an adapter", EXTENSION, |path| {
    adapter::open(path, &ReadOptions::new()).ok().map(|_| Vec::new())
});

/// kohya's adapter is one file. diffusers' is one too if `path` is named as one, and else a folder.
pub fn save(
    members: &[Member],
    info: &AdapterInfo,
    path: &Path,
    tool: Dialect,
    options: &Options,
) -> Result<SaveReport> {
    ensure!(
        tool != Dialect::ComfyUi,
        Unsupported,
        "ComfyUI's own spelling is not written; save the adapter for kohya, whose files ComfyUI loads"
    );
    ensure!(
        options.tokenizer.is_none(),
        InvalidArgument,
        "an adapter for {tool} has no place for a tokenizer; drop {}",
        options::tokenizer()
    );
    let (kind, name) = match path.file_name() {
        Some(name)
            if tool == Dialect::Kohya || path.extension().is_some_and(|it| it == EXTENSION) =>
        {
            (ONE_FILE, PathBuf::from(name))
        }
        _ => (ADAPTER, tool.spec().weights_file.into()),
    };
    let destination = Destination::new(
        path,
        Rule { kind, files: vec![name.clone()], overwrite: options.overwrite },
    )?;
    let adapters = members.iter().map(|member| member.contents.tensors[0].input.path());
    let bases = options.base.iter().flat_map(|base| &base.inputs).map(PathBuf::as_path);
    adapters.chain(bases).try_for_each(|input| destination.check_spares(input))?;
    destination.check_is_free()?;

    let mut gathered = gather(members, tool, options)?;
    let staging = Staging::begin(&destination)?;
    let approximations = options.reduction.apply(&mut gathered, &staging, &options.run)?;
    let alphas = write::choose_alphas(&mut gathered, tool);
    let files = write::files(&gathered, &alphas, tool, info.trigger_words());
    let parts: Vec<_> = files.pieces.iter().flat_map(Piece::parts).cloned().collect();
    let header = header::write(&files.metadata, &parts, None);
    let bytes = parts.iter().map(Part::bytes).fold(header.len() as u64, u64::saturating_add);
    staging.check_room(bytes)?;
    let path = staging.folder().join(name);
    let mut file = BufWriter::new(File::create_new(&path).or_cannot("write", &path)?);
    let mut write = |bytes: &[u8]| {
        options.run.proceed()?;
        file.write_all(bytes).or_cannot("write", &path)
    };
    write(&header)?;
    files.pieces.iter().try_for_each(|piece| piece.write(gathered.scale, &mut write))?;
    file.flush().and_then(|()| disk::flush(file.get_ref())).or_cannot("write", &path)?;
    options.run.proceed()?;
    let leftovers = staging.publish()?.finish();
    Ok(SaveReport {
        modules: gathered.factors.len(),
        rank: gathered.highest_rank(),
        bytes,
        approximations,
        whole: Vec::new(),
        warnings: [info.warnings.marked(), &gathered.warnings, &leftovers].concat().into(),
    })
}

fn gather(members: &[Member], tool: Dialect, options: &Options) -> Result<Gathered> {
    rename::check(&options.renames, members)?;
    let base = options.base.as_ref().map(|base| in_names_of(tool, base.catalog())).transpose()?;
    let components = base.as_ref().map(|(base, all)| {
        Components(all.iter().map(|it| Views::of(base, base, it.clone())).collect())
    });
    let mut gathering =
        Gathering { tool, gathered: Gathered { scale: 1.0, ..Gathered::default() } };
    let mut problems = Problems::default();
    for member in members {
        let contents = &member.contents;
        contents.check_is_in_own_order("be saved for another tool")?;
        if let Some(beside) = &contents.beside {
            gathering.gathered.warnings.extend(unused::account(beside, None)?);
        }
        let added = match &components {
            Some(components) => components.locate(&options.renames, contents).and_then(|all| {
                all.iter()
                    .try_for_each(|located| gathering.add_located(member, components, located))
            }),
            None => contents
                .targets
                .iter()
                .try_for_each(|it| gathering.add_as_named(member, it, members.len() == 1)),
        };
        problems.keep(added.map_err(|error| error.within(contents.label())));
    }
    problems.finish()?;
    if base.is_none() {
        check_names_agree(members)?;
        if members[0].contents.dialect == Dialect::Diffusers && tool == Dialect::Kohya {
            gathering.gathered.warnings.push(format!("the layers keep diffusers' names, which kohya's own scripts read only for SD1.5 and SD2; give the base with {} to get the names that they use", options::model_for_saving()));
        }
    }
    gathering.finish()
}

/// Two spellings of one layer must not meet in a file. Adapters that change one component are taken to
/// spell it alike if they have a stack of blocks in common.
fn check_names_agree(members: &[Member]) -> Result<()> {
    let mut first = BTreeMap::<_, (&Member, BTreeSet<_>)>::new();
    for member in members {
        let mut stacks = BTreeMap::<_, BTreeSet<_>>::new();
        for module in member.contents.targets.iter().map(|target| &target.module) {
            let path = module.replace('_', ".");
            let stack = names::split_at_layer(&path).map_or(&*path, |(stack, ..)| stack);
            stacks.entry(prefixes::of(module).1).or_default().insert(stack.to_owned());
        }
        for (role, own) in stacks {
            let (other, theirs) = first.entry(role).or_insert_with(|| (member, own.clone()));
            ensure!(
                !own.is_disjoint(theirs),
                InvalidArgument,
                "{} and {} may have different names for the layers of the {}; give the base with {}",
                other.contents.label(),
                member.contents.label(),
                role.name(),
                options::model_for_saving()
            );
        }
    }
    Ok(())
}

/// The base's names and shapes, with each component in the names that a tool uses for it.
fn in_names_of(tool: Dialect, base: &Catalog) -> Result<(Catalog, Vec<Component>)> {
    let (dense, mut entries, mut all) = (codec::checked_dense_view(base)?, Vec::new(), Vec::new());
    for views in Components::of(&dense, base).0 {
        let component = &views.component;
        let is_original =
            tool == Dialect::Kohya && component.family.is_some_and(Family::is_original_in_kohya);
        for (path, shape) in views.in_naming(is_original)? {
            entries.push((component.key(&path).into(), Entry::Known(DType::F32, shape)));
        }
        all.push(Component { is_original, ..views.component });
    }
    let entries = Arc::new(entries.into_iter().collect());
    Ok((Catalog { entries, config: Config::Missing, ..base.clone() }, all))
}

struct Gathering {
    tool: Dialect,
    gathered: Gathered,
}

impl Gathering {
    /// Without a base, a module keeps its path. `is_alone` says that it is not part of a blend.
    fn add_as_named(&mut self, member: &Member, target: &Target, is_alone: bool) -> Result<()> {
        let (module, tool) = (&target.module, self.tool);
        let is_own = member.contents.dialect == tool;
        let name = write::as_named(tool, module)
            .filter(|_| !matches!(&target.change, Change::Update(it, Frame::Flat) if it.low_rank().is_some()))
            .filter(|_| is_own || (is_alone && tool == Dialect::Kohya));
        let Some(name) = name else {
            bail!(
                InvalidArgument,
                "what {module} is in {tool} depends on the model; give the base with {}",
                options::model_for_saving()
            );
        };
        let factors = self.factors(member, target)?;
        self.merge(name, factors, origin(member, target))
    }

    fn add_located(&mut self, member: &Member, all: &Components, located: &Located) -> Result<()> {
        let (Located { target, component, view }, tool) = (located, self.tool);
        let all: Vec<_> = all.0.iter().map(|views| views.component.clone()).collect();
        for piece in &view.pieces {
            let mut factors = self.factors(member, target)?;
            let path = prefixes::after(&piece.key, &component.prefix);
            let name = write::module(tool, &all, component, names::parent(path));
            let Some(name) = name.filter(|_| names::leaf(path) == "weight") else {
                bail!(
                    Unsupported,
                    "{tool} has no name for the base's {}; fuse the adapter instead",
                    piece.key
                );
            };
            factors.layer = match &view.shape[1..] {
                [_] => Layer::Linear,
                inner => Layer::Convolution(inner.into()),
            };
            rearrange(&mut factors, piece, &name)?;
            self.merge(name, factors, origin(member, target))?;
        }
        Ok(())
    }

    fn factors(&self, member: &Member, target: &Target) -> Result<Factors> {
        let cannot = |what: &str| {
            let (path, tool) = (target.path(), self.tool);
            error!(
                Unsupported,
                "{path} has {what}, which cannot be saved for {tool}; fuse the adapter instead"
            )
        };
        let Change::Update(update, frame) = &target.change else {
            return Err(cannot("a whole tensor"));
        };
        let (pair, magnitudes) = update.low_rank().ok_or_else(|| cannot(update.name()))?;
        let layer = match frame {
            Frame::Linear | Frame::Flat => Layer::Linear,
            Frame::Convolution(inner) => Layer::Convolution(inner.clone()),
            Frame::Embedding | Frame::Stored => {
                return Err(cannot("factors for a table"));
            }
        };
        if magnitudes.is_some() && member.weight != 1.0 {
            return Err(cannot("DoRA at a weight other than 1"));
        }
        let sums = vec![vec![Summand { pair: pair.clone(), scale: target.scale * member.weight }]];
        Ok(Factors { layer, sums, magnitudes: magnitudes.cloned() })
    }

    fn merge(&mut self, module: String, mut factors: Factors, origin: Origin) -> Result<()> {
        let origins = self.gathered.origins.entry(module.clone()).or_default();
        origins.extend(factors.sums[0].iter().map(|_| origin));
        if let Some(earlier) = self.gathered.factors.remove(&module) {
            ensure!(
                earlier.magnitudes.is_none() && factors.magnitudes.is_none(),
                Unsupported,
                "{module} has DoRA and a second update, whose sum is not one DoRA; fuse the blend instead"
            );
            ensure!(
                (&earlier.layer, earlier.shape()) == (&factors.layer, factors.shape()),
                Mismatch,
                "the factors of {module} are for different layers in different parts; blend adapters of one base"
            );
            factors.sums[0].splice(..0, earlier.sums.into_iter().flatten());
        }
        self.gathered.factors.insert(module, factors);
        Ok(())
    }

    fn finish(self) -> Result<Gathered> {
        let Self { tool, gathered } = self;
        let (rank, limit) = (gathered.highest_rank(), limits::RANK);
        ensure!(
            rank <= limit,
            Limit,
            "the saved rank would be {rank}, past the limit of {limit}; blend fewer adapters"
        );
        let all = Vec::from_iter(&gathered.factors);
        let component = |module: &str| module.split('.').next().map(String::from);
        let is_mixed = |pair: &&[(&String, &Factors)]| {
            component(pair[0].0) == component(pair[1].0)
                && pair[0].1.magnitudes.is_some() != pair[1].1.magnitudes.is_some()
        };
        if let Some([(one, _), (other, _)]) = all.windows(2).find(is_mixed) {
            bail!(
                Unsupported,
                "only one of {one} and {other} has DoRA, and {tool} holds one method for a component; fuse the adapter instead"
            );
        }
        Ok(gathered)
    }
}

/// Makes the factors of one adapter's tensor those of a piece of it.
fn rearrange(factors: &mut Factors, piece: &views::Piece, name: &str) -> Result<()> {
    let Summand { pair, scale } = factors.sums[0].remove(0);
    let rows = pair.b.rows;
    ensure!(
        !piece.is_transposed
            && (factors.magnitudes.is_none() || (piece.put.is_none() && !piece.is_swapped)),
        Unsupported,
        "{name} joins or reorders the adapter's layers, which this update cannot follow; fuse the adapter instead"
    );
    let part = |own, slice| Summand {
        pair: Pair { b: pair.b.row_range(own), slice, ..pair.clone() },
        scale,
    };
    factors.sums[0] = if piece.is_swapped {
        let half = |is_second| Some(Rows::half(is_second, false, rows));
        vec![part(rows / 2..rows, half(false)), part(0..rows / 2, half(true))]
    } else {
        let put = piece.put.as_ref().map(|own| Rows::range(own.start, own.len(), piece.rows));
        vec![part(piece.take.clone().unwrap_or(0..rows), put)]
    };
    if let Some(own) = piece.take.clone() {
        factors.magnitudes =
            factors.magnitudes.as_ref().map(|all: &Matrix| all.t().row_range(own).t());
    }
    Ok(())
}
