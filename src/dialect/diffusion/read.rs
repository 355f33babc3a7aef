//! Turns each module's tensors into targets. The kind, the rank and the alpha are each module's own.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::header::{self, CONFIGS, Configs};
use super::keys::{self, ALPHA, DIFF, DIFF_BIAS, DORA_SCALE, DOWN, MAGNITUDES, MID, UP, UP_BIAS};
use crate::common::dtype::DType;
use crate::common::error::{Problems, Result, ensure};
use crate::common::limits;
use crate::dialect::reading::scale::{ScaleSource, agree};
use crate::dialect::reading::selection::Selection;
use crate::dialect::reading::settings::Settings;
use crate::dialect::reading::{self, Parsed};
use crate::io::fields::{Fields, finite};
use crate::io::header::{Metadata, Stored};
use crate::update::Axis;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::kinds::decomposed::Decomposed;
use crate::update::kinds::dora::Dora;
use crate::update::kinds::lora::Lora;
use crate::update::kinds::{KINDS, Kind, Method, difference};
use crate::update::module::{Module, Scales, expect_shape, wrong_shape};
use crate::update::target::{Change, Frame, Target};

/// Lets a kind read its tensors. Their scale is settled afterwards.
struct Unscaled;

impl Scales for Unscaled {
    fn stated_rank(&self, _: &str) -> Result<Option<usize>> {
        Ok(Some(1))
    }

    fn scale(&self, _: &str, _: usize) -> Result<f64> {
        Ok(1.0)
    }
}

struct Reading {
    configs: Configs,
    methods: BTreeSet<Method>,
    targets: Vec<Target>,
    source: ScaleSource,
    without_alpha: Vec<String>,
    with_zero_alpha: Vec<String>,
}

pub fn read(tensors: &[Arc<Stored>], metadata: &Metadata, _: Settings) -> Result<Parsed> {
    let mut reading = Reading {
        configs: Configs::of(metadata)?,
        methods: BTreeSet::new(),
        targets: Vec::new(),
        source: ScaleSource::Default,
        without_alpha: Vec::new(),
        with_zero_alpha: Vec::new(),
    };
    let mut problems = Problems::default();
    for (path, tensors) in keys::sort(tensors)? {
        let module = Module { path: &path, config_path: &path, tensors, scales: &Unscaled };
        problems.keep(reading.add(module).map_err(|error| error.about(&path)));
    }
    problems.finish()?;
    let Reading { methods, targets, source, without_alpha, with_zero_alpha, .. } = reading;
    ensure!(
        !targets.is_empty(),
        InvalidAdapter,
        "the file holds no factors; save the adapter again"
    );

    let mut warnings = Vec::from_iter(reading::untrained(&targets));
    if let [first, ..] = &without_alpha[..] {
        warnings.push(format!(
            "the file gives no alpha for {} of its modules, such as {first}, so their scale is 1; if training used another, give the adapter alpha / rank as its scale",
            without_alpha.len()
        ));
    }
    if let [first, ..] = &with_zero_alpha[..] {
        warnings.push(format!(
            "alpha is 0 for {} of its modules, such as {first}, and is read as the rank, as kohya and LyCORIS read it; ComfyUI would leave those modules out",
            with_zero_alpha.len()
        ));
    }
    warnings.extend(header::split_qkv_warning(metadata));
    let (selection, hints) = (Selection::default(), header::hints(metadata));
    Ok(Parsed { methods, targets, scale_source: source, selection, hints, warnings })
}

impl Reading {
    fn add(&mut self, mut module: Module) -> Result<()> {
        let (path, alpha) = (module.path, module.take_optional(ALPHA));
        let earlier = self.targets.len();
        // A difference has no scale of its own.
        for (role, parameter) in [(DIFF, "weight"), (DIFF_BIAS, "bias")] {
            if let Some(tensor) = module.take_optional(role) {
                self.methods.insert(Method::Difference);
                self.targets.push(difference::target(path, parameter, &tensor, 1.0));
            }
        }
        if module.tensors.is_empty() {
            ensure!(
                self.targets.len() > earlier,
                InvalidAdapter,
                "{path} has an alpha and no factors; save the adapter again"
            );
            return Ok(());
        }

        // If both blocks of a LoKr are factored, the rank is the second's.
        let rank = module.get("lokr_w2_b").and_then(|it| it.shape.first().copied());
        let (method, mut target) = read_update(&mut module)?;
        let magnitudes = match module.take_optional(MAGNITUDES) {
            Some(tensor) => Some((tensor, Axis::Out)),
            None => module.take_optional(DORA_SCALE).map(with_axis).transpose()?,
        };
        // LyCORIS scales a LoKr of two whole blocks by 1, whatever its alpha.
        if let Some(rank) = rank.or(target.rank()) {
            target.scale = self.scale(path, rank, alpha.as_deref(), magnitudes.is_some())?;
        }
        if method != Method::Lora || magnitudes.is_none() {
            self.methods.insert(method);
        }
        if let Some((magnitudes, axis)) = magnitudes {
            self.methods.insert(Method::Dora);
            decompose(&mut target, &magnitudes, axis)?;
        } else if let Some(bias) = module.take_optional(UP_BIAS) {
            self.targets.push(difference::target(path, "bias", &bias, target.scale));
        }
        ensure!(
            module.tensors.is_empty(),
            InvalidAdapter,
            "{} cannot be part of the {method} of {path}; save the adapter again",
            module.keys()
        );
        self.targets.push(target);
        Ok(())
    }

    fn scale(
        &mut self,
        path: &str,
        rank: usize,
        alpha: Option<&Stored>,
        is_dora: bool,
    ) -> Result<f64> {
        let limit = limits::RANK;
        ensure!(rank <= limit, Limit, "{path} has rank {rank}, past the limit of {limit}");
        let stated = self.configs.scale(path, rank, is_dora)?;
        let Some(alpha) = alpha.map(read_alpha).transpose()? else {
            match stated {
                Some(_) => self.source = ScaleSource::Header,
                None => self.without_alpha.push(path.into()),
            }
            return Ok(stated.unwrap_or(1.0));
        };
        self.with_zero_alpha.extend((alpha == 0.0).then(|| path.into()));
        let scale = if alpha == 0.0 { 1.0 } else { alpha / rank as f64 };
        ensure!(
            stated.is_none_or(|stated| agree(stated, scale)),
            InvalidAdapter,
            "the alpha of {path} gives the scale {scale}, but {CONFIGS} in the file's header gives {}; remove the one that training did not use",
            stated.unwrap_or_default()
        );
        self.source = ScaleSource::Tensors;
        Ok(scale)
    }
}

fn read_alpha(tensor: &Stored) -> Result<f64> {
    expect_shape(tensor, tensor.count() == 1, "one value")?;
    let mut bytes = [0; 8];
    tensor.read_at(0, &mut bytes[..tensor.dtype.bits() / 8])?;
    let alpha = match tensor.dtype {
        DType::F64 => f64::from_le_bytes(bytes),
        DType::I64 => i64::from_le_bytes(bytes) as f64,
        DType::I32 => f64::from(i64::from_le_bytes(bytes) as i32),
        dtype => {
            ensure!(dtype.is_real(), Unsupported, "{} is {dtype}; convert it to F32", tensor.name);
            dtype.read_f32(1, |into| tensor.read_at(0, into))?[0].into()
        }
    };
    finite(&tensor.name, alpha)
}

/// The module's update before any DoRA, with a scale of 1.
fn read_update(module: &mut Module) -> Result<(Method, Target)> {
    let is_own = |kind: &&Kind| kind.tensors.iter().any(|role| module.get(role).is_some());
    let mut kinds = KINDS.iter().filter(|kind| [Method::LoHa, Method::LoKr].contains(&kind.method));
    let Some(kind) = kinds.find(is_own) else { return Ok((Method::Lora, read_lora(module)?)) };
    // PEFT gives a block of three axes a meaning of its own. In LyCORIS it is flattened like any other.
    for (_, block) in module.tensors.iter_mut().filter(|(role, _)| *role == "lokr_w2") {
        if let [rows, channels, taps] = block.shape[..] {
            *block =
                Arc::new(Stored { shape: [rows, channels * taps].into(), ..Stored::clone(block) });
        }
    }
    let mut targets = (kind.reader)(&mut Fields::default(), None)(module)?;
    Ok((kind.method, targets.remove(0)))
}

fn read_lora(module: &mut Module) -> Result<Target> {
    let ([down, up], mid) = (module.take([DOWN, UP])?, module.take_optional(MID));
    let is_pointwise =
        |it: &Stored| it.shape.get(2..).is_some_and(|all| all.iter().all(|n| *n == 1));
    expect_shape(&up, is_pointwise(&up), "[out, rank]")?;
    expect_shape(
        &down,
        down.shape.len() >= 2 && (mid.is_none() || is_pointwise(&down)),
        "[rank, in]",
    )?;
    let mut pair = Pair::checked(Matrix::of(&up), Matrix::of(&down))?;
    let mut inner = down.shape[1..].to_vec();
    if let Some(mid) = mid {
        let fits = mid.shape.len() > 2 && mid.shape.starts_with(&[pair.rank(); 2]);
        expect_shape(&mid, fits, "[rank, rank, ...]")?;
        inner = [&inner[..1], &mid.shape[2..]].concat();
        pair.core = Some(Matrix::of(&mid).into());
    }
    let frame = if inner.len() == 1 { Frame::Linear } else { Frame::Convolution(inner) };
    Ok(Target::updating(module.path, Lora(pair), frame, 1.0))
}

/// Only the shape shows the axis, since the length fits both in a square weight.
fn with_axis(magnitudes: Arc<Stored>) -> Result<(Arc<Stored>, Axis)> {
    match magnitudes.shape[..] {
        [rows, _, ..] if rows == magnitudes.count() => Ok((magnitudes, Axis::Out)),
        [1, cols, ..] if cols == magnitudes.count() => Ok((magnitudes, Axis::In)),
        _ => Err(wrong_shape(&magnitudes, "[out, 1] or [1, in]")),
    }
}

fn decompose(target: &mut Target, magnitudes: &Arc<Stored>, axis: Axis) -> Result<()> {
    let Change::Update(update, frame) = &mut target.change else { return Ok(()) };
    if let Some(pair) = update.plain_lora().filter(|_| axis == Axis::Out) {
        *update = Arc::new(Dora::new(pair.clone(), magnitudes, axis)?);
        return Ok(());
    }
    let ([outputs, inputs], count) = (update.shape(), magnitudes.count());
    let fits = match (axis, &*frame) {
        (Axis::Out, _) => outputs == Some(count),
        (Axis::In, Frame::Convolution(inner)) => inner[0] == count,
        (Axis::In, _) if magnitudes.shape.len() == 2 => inputs == Some(count),
        (Axis::In, _) => inputs.is_some_and(|inputs| inputs.is_multiple_of(count)),
    };
    expect_shape(magnitudes, fits, "one value for each output or for each input channel")?;
    *update = Arc::new(Decomposed {
        update: update.clone(),
        magnitudes: Matrix::vector(magnitudes),
        axis,
    });
    Ok(())
}
