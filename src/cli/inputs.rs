//! From arguments to open adapters, an open checkpoint and a plan.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use lorafuse::{
    Adapter, Catalog, Checkpoint, Error, Fusion, Inputs, Need, Plan, Rank, ReadOptions, Result,
    Source, Split, Stage,
};

use super::args::{AdapterArgs, ComputeArgs, InputArgs, PartArgs, RankArgs, ResultArgs};
use super::frontend::Frontend;
use super::outcome::Failure;

/// Where mlx-lm's training leaves its adapter.
const MLX_LM_ADAPTER: &str = "adapters";

/// Something open, and what the user called it.
pub struct Named<T> {
    pub source: Source,
    pub item: T,
}

/// The inputs that could be opened, and an error for each of the others. The errors are reported
/// together.
pub struct Opening {
    pub adapters: Vec<(Named<Adapter>, f64)>,
    pub base: Option<Named<Checkpoint>>,
    pub errors: Vec<Error>,
    pub inputs: Inputs,
}

/// Inputs that fit each other.
pub struct Planned {
    pub adapters: Vec<(Named<Adapter>, f64)>,
    pub base: Named<Checkpoint>,
    pub stage: Option<Stage>,
    pub plan: Plan,
    pub warnings: Vec<String>,
}

/// Inputs that report to the user, and read adapters as if their configs lacked these fields.
pub fn new(frontend: &dyn Frontend, ignored_fields: &[String]) -> Inputs {
    let options = ignored_fields.iter().fold(ReadOptions::new(), ReadOptions::ignore_config_field);
    frontend.inputs().read_options(options)
}

impl Opening {
    /// Opens the adapters, and the base that is given or else declared.
    pub fn of(frontend: &dyn Frontend, args: &InputArgs, need: &Need) -> Result<Self, Failure> {
        let mut opening = Self::of_adapters(frontend, &args.adapters)?;
        let source = match &args.model {
            Some(model) => Source::parse(model),
            None if opening.errors.is_empty() => opening.inputs.declared_base(),
            None => return Ok(opening),
        };
        opening.base = opening.open_model(source, need);
        Ok(opening)
    }

    pub fn of_adapters(frontend: &dyn Frontend, args: &AdapterArgs) -> Result<Self, Failure> {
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
        let inputs = new(frontend, &args.ignore_config_field);
        let mut opening = Self { adapters: Vec::new(), base: None, errors: Vec::new(), inputs };
        for argument in arguments {
            let opened = Source::parse_scaled(argument).and_then(|(source, scale)| {
                let item = opening.inputs.add_adapter(&source, scale)?;
                Ok((Named { source, item }, scale))
            });
            let opened = opening.keep(opened);
            opening.adapters.extend(opened);
        }
        Ok(opening)
    }

    pub fn open_model(&mut self, source: Result<Source>, need: &Need) -> Option<Named<Checkpoint>> {
        let source = self.keep(source)?;
        if !self.errors.is_empty() && self.inputs.may_fetch_weights(&source, need) {
            return None;
        }
        let opened = self.inputs.open_model(&source, need);
        self.keep(opened).map(|item| Named { source, item })
    }

    /// The value, or `None` with the error noted.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.errors.push(error)).ok()
    }

    /// Plans with the adapters that could be opened, so that one adapter's problems do not hide
    /// another's.
    pub fn plan(mut self, fusion: Fusion, part: &PartArgs) -> Result<Planned, Failure> {
        let planned = self.base.take().and_then(|base| {
            let catalog = base.item.catalog();
            let stage = self.keep(part.stage(catalog)).flatten();
            let fusion = stage.clone().into_iter().fold(fusion, Fusion::stage);
            let plan = self.inputs.plan(fusion, &base.source, catalog);
            Some((self.keep(plan)?, stage, base))
        });
        let Self { adapters, mut errors, inputs, .. } = self;
        let warnings = inputs.warnings().into();
        errors.dedup();
        match planned.filter(|_| errors.is_empty()) {
            Some((plan, stage, base)) => Ok(Planned { adapters, base, stage, plan, warnings }),
            None => Err(Failure::Refused(errors)),
        }
    }
}

impl InputArgs {
    pub fn fusion(&self) -> Fusion {
        let fusion = Fusion::new().conv1d(self.conv1d.into());
        let fusion = self.adapters.tokenizer.iter().fold(fusion, Fusion::tokenizer);
        self.rename.iter().fold(fusion, |fusion, (from, to)| fusion.rename(from, to))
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
        if let Some(share) = self.max_growth {
            fusion = fusion.max_growth(share);
        }
        if let Some(format) = self.quantize {
            fusion = fusion.quantize(format.into());
        }
        if let Some(size) = self.group_size {
            fusion = fusion.group_size(size);
        }
        fusion.dequantize(self.dequantize)
    }
}

impl ComputeArgs {
    pub fn apply(&self, mut fusion: Fusion) -> Fusion {
        if let Some(share) = self.min_retained {
            fusion = fusion.min_retained(share);
        }
        if let Some(threads) = self.threads {
            fusion = fusion.threads(threads.into());
        }
        fusion.device(self.device.into())
    }
}

impl RankArgs {
    pub fn chosen(&self) -> Option<Rank> {
        self.rank.map(|rank| Rank::Fixed(rank as usize)).or(self.energy.map(Rank::Energy))
    }
}

impl PartArgs {
    /// The weights of this part of a model.
    pub fn need(&self) -> Need {
        match (self.stage, self.layers.clone()) {
            (Some((at, count)), _) => {
                Need::stage(move |it| Stage::split(it, at, count, Split::Even))
            }
            (None, Some(layers)) => Need::stage(move |_| Ok(Stage::layers(layers.clone()))),
            (None, None) => Need::weights(),
        }
    }

    pub fn stage(&self, catalog: &Catalog) -> Result<Option<Stage>> {
        let split = self.stage.map(|(at, count)| Stage::split(catalog, at, count, Split::Even));
        Ok(split.transpose()?.or(self.layers.clone().map(Stage::layers)))
    }
}
