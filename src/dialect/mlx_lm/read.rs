//! mlx-lm's tensors. Its factors are the transposes of PEFT's.

use std::sync::Arc;

use super::vlm;
use crate::common::error::{Result, ensure};
use crate::dialect::reading::keys::{self, Roles};
use crate::dialect::reading::settings::Settings;
use crate::dialect::reading::{Parsed, Reading};
use crate::family::roles;
use crate::io::header::{Metadata, Stored};
use crate::update::Axis;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::kinds::Method;
use crate::update::kinds::dora::{self, Dora};
use crate::update::kinds::lora::{self, Lora};
use crate::update::module::{Module, expect_shape};
use crate::update::target::{Change, Experts, Frame, Packing, Target};

const FACTORS: [&str; 2] = ["lora_a", "lora_b"];
const MAGNITUDES: &str = "m";

pub const ROLES: Roles = Roles {
    find: |part| [FACTORS[0], FACTORS[1], MAGNITUDES].into_iter().find(|role| *role == part),
    dependent: Some(MAGNITUDES),
};

pub fn read(tensors: &[Arc<Stored>], metadata: &Metadata, settings: Settings) -> Result<Parsed> {
    let is_from_vlm = settings.method != Some(Method::Whole) && vlm::are_own(tensors);
    let (roles, factors) =
        if is_from_vlm { (&vlm::ROLES, vlm::FACTORS) } else { (&ROLES, FACTORS) };
    let sorted = keys::sort(tensors, roles)?;
    let (mut reading, scales) = Reading::start(&sorted, metadata, &settings)?;
    for ((path, depth), tensors) in sorted.factors {
        let module = Module { path: &path, config_path: &path, tensors, scales: &scales };
        let kind = if module.get(MAGNITUDES).is_some() { &dora::KIND } else { &lora::KIND };
        reading.add(kind, module, |module| {
            ensure!(
                depth == 0,
                InvalidAdapter,
                "{} lie under base_layer, which mlx-lm does not have; save the adapter again",
                module.keys()
            );
            settings.selection.check(&path)?;
            let target = read_module(module, factors)?;
            if is_from_vlm && settings.scale.default.is_none() {
                return Err(vlm::ambiguous_scale(settings.vlm_alpha, target.rank().unwrap_or(1)));
            }
            Ok(vec![target])
        });
    }
    let parsed = reading.finish(sorted.whole)?;
    Ok(Parsed { selection: settings.selection, ..parsed })
}

fn read_module(module: &mut Module, factors: [&str; 2]) -> Result<Target> {
    let [a, b] = module.take(factors)?;
    if let [count, _, rank] = b.shape[..] {
        // Older versions stored the first two axes of `a` as one.
        let fits = matches!(a.shape[..], [n, r, _] if (n, r) == (count, rank))
            || matches!(a.shape[..], [rows, _] if rows == count * rank);
        expect_shape(&a, fits, format_args!("[{count}, {rank}, in]"))?;
        let (a, b) = (Matrix::with_cols(&a, a.count() / count / rank), Matrix::with_cols(&b, rank));
        let change = Change::Experts(Experts { count, a, b, packing: Packing::Stacked }.into());
        return Ok(Target::weight(module.path, change, module.scales.scale(module.path, rank)?));
    }
    expect_shape(&a, a.shape.len() == 2, "[in, rank]")?;
    expect_shape(&b, b.shape.len() == 2, "[rank, out]")?;
    let pair = Pair::checked(Matrix::of(&b).t(), Matrix::of(&a).t())?;
    // mlx-lm's DoRA rescales the stored rows, and an embedding's rows are its inputs.
    let (frame, axis) = if roles::is_embedding(module.path) {
        (Frame::Embedding, Axis::In)
    } else {
        (Frame::Linear, Axis::Out)
    };
    match module.take_optional(MAGNITUDES) {
        Some(magnitudes) => module.scaled(Dora::new(pair, &magnitudes, axis)?, frame),
        None => module.scaled(Lora(pair), frame),
    }
}
