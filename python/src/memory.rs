//! The two jobs that only Python has: loading a fused model, and fusing the caller's tensors.

use std::path::Path;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use indicatif::DecimalBytes;
use lorafuse::{
    Catalog, DType, Error, ErrorKind, Fused, Fusion, InputNames, Plan, Summary, TensorInfo,
};
use pyo3::IntoPyObject;

use crate::buffer::{Buffer, NewBuffer};
use crate::caller::Caller;
use crate::cli::args::{ComputeArgs, InputArgs, ResultArgs};
use crate::cli::describe;
use crate::cli::frontend::Frontend;
use crate::cli::inputs::Opening;
use crate::cli::outcome::{Failure, Text};
use crate::cli::terminal::counted;

/// The types that an MLX array can have.
const DTYPES: [DType; 14] = {
    use DType::{BF16, Bool, C64, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64, C64]
};

/// The flags of `fuse` that are not about files.
#[derive(Parser)]
pub struct MemoryArgs {
    #[command(flatten)]
    inputs: InputArgs,
    #[command(flatten)]
    result: ResultArgs,
    #[command(flatten)]
    compute: ComputeArgs,
    #[arg(long, value_enum)]
    form: Option<Form>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Form {
    Original,
    Mlx,
}

impl MemoryArgs {
    fn fusion(&self) -> Fusion {
        self.compute.apply(self.result.storage(self.inputs.fusion()))
    }
}

/// The names of the caller's tensors that must go, and the text of the result's config.
#[derive(IntoPyObject)]
pub struct Changes(Vec<String>, Option<String>);

/// The caller's model.
pub struct Lent<'a> {
    tensors: Vec<(TensorInfo, &'a [u8])>,
    config: Option<String>,
}

impl<'a> Lent<'a> {
    /// Takes the name, type, shape and bytes of each tensor.
    pub fn new(
        tensors: &'a [(String, String, Vec<usize>, Buffer)],
        config: Option<String>,
    ) -> Result<Self, Error> {
        let tensors = tensors.iter().map(|(name, dtype, shape, buffer)| {
            let known = DTYPES.into_iter().find(|known| known.to_string() == *dtype);
            let known = known.ok_or_else(|| {
                Error::new(
                    ErrorKind::Unsupported,
                    format_args!("{name} has the unknown type {dtype}"),
                )
            })?;
            Ok((TensorInfo::new(name, known, shape)?, buffer.bytes()))
        });
        Ok(Self { tensors: tensors.collect::<Result<_, Error>>()?, config })
    }

    fn catalog(&self, form: Option<Form>) -> Result<Catalog, Error> {
        let mut catalog = Catalog::new(self.tensors.iter().map(|(info, _)| info))?;
        catalog.read_descriptions(|name| {
            self.tensors.iter().find(|(info, _)| info.name() == name).map(|(_, it)| it.to_vec())
        });
        self.config.iter().for_each(|text| catalog.set_config(text));
        match form {
            Some(Form::Original) => catalog.set_form(lorafuse::Form::Original),
            Some(Form::Mlx) => catalog.set_form(lorafuse::Form::Mlx),
            None => {}
        }
        Ok(catalog)
    }
}

pub fn load(
    args: &MemoryArgs,
    side_files: Option<&Path>,
    caller: &Caller,
) -> Result<Changes, Failure> {
    let (started, part) = (Instant::now(), &args.result.part);
    let planned = Opening::of(caller, &args.inputs, &part.need())?.plan(args.fusion(), part)?;
    let (plan, base) = (&planned.plan, &planned.base.item);
    side_files.into_iter().try_for_each(|folder| plan.write_side_files(base, folder))?;
    let fused = plan.load_into(base, &caller.run_options("Loading"), |it| caller.allocate(it))?;

    let mut text = headline(&fused, started);
    describe::inputs(&mut text, &planned);
    let sources = describe::sources(Some(&planned.base), &planned.adapters);
    let job = Done { plan, fused, started, warnings: &planned.warnings };
    Ok(job.report(text, &sources, caller))
}

pub fn fuse_from(args: &MemoryArgs, lent: &Lent, caller: &Caller) -> Result<Changes, Failure> {
    let (started, catalog) = (Instant::now(), lent.catalog(args.form)?);
    let mut opening = Opening::of_adapters(caller, &args.inputs.adapters)?;
    let stage = opening.keep(args.result.part.stage(&catalog)).flatten();
    let fusion = stage.into_iter().fold(args.fusion(), Fusion::stage);
    let fusion = (opening.adapters.iter())
        .fold(fusion, |fusion, (adapter, scale)| fusion.adapter(&adapter.item, *scale));
    let plan = opening.keep(fusion.plan(&catalog));
    let Some(plan) = plan.filter(|_| opening.errors.is_empty()) else {
        return Err(Failure::Refused(opening.errors));
    };
    let tensors = lent.tensors.iter().map(|(info, bytes)| (info, *bytes));
    let fused = plan.fuse_from(tensors, &caller.run_options("Fusing"), |it| caller.allocate(it))?;

    let mut text = headline(&fused, started);
    describe::adapters(&mut text, &opening.adapters);
    let job = Done { plan: &plan, fused, started, warnings: opening.inputs.warnings() };
    Ok(job.report(text, &describe::sources(None, &opening.adapters), caller))
}

fn headline(fused: &Fused<NewBuffer>, started: Instant) -> Text {
    let mut text = Text::default();
    text.line(format_args!(
        "Fused {} in memory ({}) in {:.2} s",
        counted(fused.report().tensors().len(), "tensor"),
        DecimalBytes(fused.report().bytes()),
        started.elapsed().as_secs_f64(),
    ));
    text
}

/// A fusion whose buffers are filled.
struct Done<'a> {
    plan: &'a Plan,
    fused: Fused<NewBuffer>,
    started: Instant,
    warnings: &'a [String],
}

impl Done<'_> {
    fn report(self, mut text: Text, sources: &InputNames, caller: &Caller) -> Changes {
        let report = self.fused.report();
        describe::retention(&mut text, report);
        describe::changes(&mut text, report);
        let summary = Summary::of_load(sources, self.plan, report, self.started.elapsed());
        caller.success(&text, summary.with_warnings(self.warnings));
        Changes(self.fused.removed().into(), self.fused.config().map(String::from))
    }
}
