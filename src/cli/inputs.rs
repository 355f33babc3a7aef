//! From arguments to open adapters, an open checkpoint and a plan.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use lorafuse::{
    Adapter, Catalog, Checkpoint, Error, ErrorKind, Fusion, Plan, ReadOptions, Result, Split, Stage,
};

use super::args::{AdapterArgs, InputArgs, PartArgs, ResultArgs};
use super::hub::Hub;
use super::outcome::Failure;
use super::source::Source;
use super::terminal::{listed, printable, tell};

/// Where mlx-lm's training leaves its adapter.
const MLX_LM_ADAPTER: &str = "adapters";

/// What has to be fetched, if a source is on the hub.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "hub"), expect(dead_code))]
pub enum Need<'a> {
    Adapter,
    /// The values of this part of a model, and the files that an export copies.
    Weights(&'a PartArgs),
    /// A model's names, shapes and config.
    Headers,
    /// `Adapter` or `Headers`, whichever fits.
    Either,
}

/// Something open, and what the user called it.
pub struct Named<T> {
    pub source: Source,
    pub item: T,
}

/// Inputs as far as they could be opened. The rest is in `errors`, to be reported all together.
#[derive(Default)]
pub struct Opening {
    pub adapters: Vec<(Named<Adapter>, f64)>,
    pub base: Option<Named<Checkpoint>>,
    pub errors: Vec<Error>,
    pub hub: Hub,
}

/// Inputs that fit each other.
pub struct Planned {
    pub adapters: Vec<(Named<Adapter>, f64)>,
    pub base: Named<Checkpoint>,
    pub stage: Option<Stage>,
    pub plan: Plan,
    pub warnings: Vec<String>,
}

pub fn read_options(ignored_fields: &[String]) -> ReadOptions {
    ignored_fields.iter().fold(ReadOptions::new(), ReadOptions::ignore_config_field)
}

impl Opening {
    /// Opens the adapters, and the base that is given or else declared.
    pub fn of(args: &InputArgs, need: Need) -> Result<Self, Failure> {
        let mut opening = Self::of_adapters(&args.adapters)?;
        let source = match &args.model {
            Some(model) => Source::of(model),
            None if opening.errors.is_empty() => opening.declared_base(),
            None => return Ok(opening),
        };
        opening.base = opening.open_model(source, need);
        Ok(opening)
    }

    pub fn of_adapters(args: &AdapterArgs) -> Result<Self, Failure> {
        if let Some(scale) = &args.scale {
            let remedy = format!("put the scale after its adapter: --adapter ADAPTER:{scale}");
            return Err(Failure::usage(format_args!("there is no --scale; {remedy}")));
        }
        let mut arguments: Vec<_> =
            args.adapter.iter().chain(&args.adapter_path).map(OsString::as_os_str).collect();
        if arguments.is_empty() {
            if !Path::new(MLX_LM_ADAPTER).is_dir() {
                return Err(Failure::usage("--adapter <ADAPTER[:SCALE]> is required"));
            }
            arguments.push(OsStr::new(MLX_LM_ADAPTER));
        }
        let (mut opening, options) = (Self::default(), read_options(&args.ignore_config_field));
        for argument in arguments {
            let opened = Source::scaled(argument).and_then(|(source, scale)| {
                let item = Adapter::open_with(opening.locate(&source, Need::Adapter)?, &options)?;
                Ok((Named { source, item }, scale))
            });
            let opened = opening.keep(opened);
            opening.adapters.extend(opened);
        }
        Ok(opening)
    }

    pub fn open_model(&mut self, source: Result<Source>, need: Need) -> Option<Named<Checkpoint>> {
        // A model can take hours to fetch, and that is not to be spent on a run that has failed.
        let is_costly = matches!((&source, need), (Ok(Source::Hub(_)), Need::Weights(_)));
        if is_costly && !self.errors.is_empty() {
            return None;
        }
        let opened = source.and_then(|source| {
            Ok(Named { item: Checkpoint::open(self.locate(&source, need)?)?, source })
        });
        self.keep(opened)
    }

    pub fn locate(&mut self, source: &Source, need: Need) -> Result<PathBuf> {
        match source {
            Source::Path(path) => Ok(path.clone()),
            Source::Hub(id) => self.hub.fetch(id, need),
        }
    }

    /// The value, or `None` with the error noted.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.errors.push(error)).ok()
    }

    fn declared_base(&self) -> Result<Source> {
        let mut declared = Vec::new();
        for info in self.adapters.iter().map(|(adapter, _)| adapter.item.info()) {
            let base = info.base_model().map(|name| Source::declared(name, info.base_revision()));
            declared.extend(base.transpose()?.filter(|base| !declared.contains(base)));
        }
        let refuse = |cause: &str| {
            Err(Error::new(ErrorKind::InvalidArgument, format_args!("{cause}; pass --model")))
        };
        match &declared[..] {
            [] => refuse("no adapter declares its base model"),
            [base] => {
                tell("note", printable(&format!("using the adapter's declared base, {base}")));
                Ok(base.clone())
            }
            several => {
                refuse(&format!("the adapters declare different bases: {}", listed(several)))
            }
        }
    }

    /// The usual reason for an adapter not to fit is that it is for another model.
    fn mention_other_bases(&self, given: &Source) {
        for (Named { source, item }, _) in &self.adapters {
            if let Some(base) = item.info().base_model().filter(|base| *base != given.to_string()) {
                tell("note", printable(&format!("{source} declares {base} as its base")));
            }
        }
    }

    /// Plans with the adapters that opened, so that one's problems do not hide another's.
    pub fn plan(mut self, fusion: Fusion, part: &PartArgs) -> Result<Planned, Failure> {
        let planned = self.base.take().and_then(|base| {
            let catalog = base.item.catalog();
            let stage = self.keep(part.stage(catalog)).flatten();
            let fusion = stage.clone().into_iter().fold(fusion, Fusion::stage);
            let fusion = (self.adapters.iter())
                .fold(fusion, |fusion, (adapter, scale)| fusion.adapter(&adapter.item, *scale));
            let plan = fusion.plan(catalog);
            if plan.as_ref().is_err_and(|error| error.kind() == ErrorKind::Mismatch) {
                self.mention_other_bases(&base.source);
            }
            Some((self.keep(plan)?, stage, base))
        });
        let Self { adapters, mut errors, hub, .. } = self;
        let warnings = hub.warnings;
        errors.dedup();
        match planned.filter(|_| errors.is_empty()) {
            Some((plan, stage, base)) => Ok(Planned { adapters, base, stage, plan, warnings }),
            None => Err(Failure::Refused(errors)),
        }
    }
}

impl InputArgs {
    pub fn fusion(&self) -> Fusion {
        Fusion::new().conv1d(self.conv1d.into())
    }
}

impl ResultArgs {
    pub fn storage(&self, mut fusion: Fusion) -> Fusion {
        if let Some(dtype) = self.dtype {
            fusion = fusion.dtype(dtype.into());
        }
        if let Some(bits) = self.bits {
            fusion = fusion.bits(bits);
        }
        fusion.dequantize(self.dequantize)
    }
}

impl PartArgs {
    pub fn stage(&self, catalog: &Catalog) -> Result<Option<Stage>> {
        let split = self.stage.map(|(at, count)| Stage::split(catalog, at, count, Split::Even));
        Ok(split.transpose()?.or(self.layers.clone().map(Stage::layers)))
    }
}
