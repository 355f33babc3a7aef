//! llama.cpp's adapters: one GGUF file, whose factors have the names of the converted base.
//!
//! Reading gives them transformers' names again. Their rows keep the converter's order, which only
//! the base's settings can undo, so the planner does that.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::reading::Parsed;
use super::reading::scale::ScaleSource;
use super::reading::settings::{Hints, Settings};
use super::{Conventions, Dialect, Spec};
use crate::common::error::{Problems, Result, bail, ensure, error};
use crate::common::{limits, names};
use crate::family::Framework;
use crate::family::gguf::{Architecture, EMBEDDING};
use crate::io::gguf::metadata::{ARCHITECTURE, Metadata, Value};
use crate::io::gguf::{self, ADAPTER, TYPE};
use crate::io::header::{self, Stored};
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::kinds::Method;
use crate::update::kinds::lora::Lora;
use crate::update::module::expect_shape;
use crate::update::target::{Change, Experts, Frame, Packing, Target};

/// What follows the name of the base's tensor.
pub const FACTORS: [&str; 2] = ["lora_a", "lora_b"];
const METHOD: &str = "adapter.type";
const LORA: &str = "lora";
const ALPHA: &str = "adapter.lora.alpha";
const RANK_STABILISED: &str = "adapter.lora.use_rslora";
const INVOCATION: &str = "adapter.alora.invocation_tokens";

/// The file itself shows this dialect, and it has no config beside it.
pub const SPEC: Spec = Spec {
    name: "llama.cpp",
    weights_file: "adapter.gguf",
    older_file: None,
    conventions: Conventions {
        framework: Framework::Transformers,
        names_components: false,
        names_converted_tensors: false,
        shares_tied_table: false,
        defines_conv1d_merge: true,
        has_one_class_per_model: true,
        states_whole_alpha: false,
        writes_expert_stacks: true,
        writes_whole_tensors: false,
    },
    owns_key: |_| false,
    owns_older_keys: |_| false,
    owns_config: |_| false,
    parse_config: |_| Ok(Settings::default()),
    read,
    write: None,
};

/// The metadata of an adapter whose scales are `alpha` over each rank.
pub fn metadata(architecture: &str, alpha: f32) -> Metadata {
    let mut metadata = Metadata::default();
    for (key, text) in [(ARCHITECTURE, architecture), (TYPE, ADAPTER), (METHOD, LORA)] {
        metadata.set(key, Value::of_text(text));
    }
    metadata.set(ALPHA, Value::of_f32(alpha));
    metadata
}

/// What an adapter's metadata says.
pub fn settings(metadata: &Metadata) -> Result<Settings> {
    ensure!(
        gguf::is_adapter(metadata),
        InvalidAdapter,
        "its {TYPE} is not {ADAPTER}; are the model and the adapter the wrong way round?"
    );
    let method = metadata.text(METHOD).unwrap_or("not stated");
    ensure!(method == LORA, Unsupported, "its {METHOD} is {method}, and only {LORA} can be fused");
    ensure!(
        metadata.get(INVOCATION).is_none(),
        Unsupported,
        "it has {INVOCATION}, so it acts only after those tokens, which no weight can do; run the adapter unmerged"
    );
    let architecture = metadata.text(ARCHITECTURE).ok_or_else(|| {
        error!(InvalidAdapter, "it does not state {ARCHITECTURE}; convert the adapter again")
    })?;
    let alpha = metadata.get(ALPHA).map(|value| {
        value.to_json().and_then(|it| it.as_f64()).ok_or_else(|| {
            error!(InvalidAdapter, "its {ALPHA} is not a finite number; convert the adapter again")
        })
    });
    let mut settings = Settings {
        dialect: Some(Dialect::Gguf),
        is_rank_stabilised: metadata.get(RANK_STABILISED) == Some(&Value::of_bool(true)),
        hints: Hints { converted_to: Some(Architecture::named(architecture)?), ..Hints::default() },
        ..Settings::default()
    };
    // llama.cpp takes an alpha of 0 for none.
    settings.alpha.default = alpha.transpose()?.filter(|alpha| *alpha != 0.0);
    Ok(settings)
}

fn read(tensors: &[Arc<Stored>], _: &header::Metadata, settings: Settings) -> Result<Parsed> {
    let mut problems = Problems::default();
    let mut pairs = BTreeMap::<_, [Option<&Arc<Stored>>; 2]>::new();
    for tensor in tensors {
        let key = &tensor.name;
        match FACTORS.iter().position(|role| *role == names::leaf(key)) {
            Some(at) => pairs.entry(names::parent(key)).or_default()[at] = Some(tensor),
            None => problems.push(error!(
                Unsupported,
                "{key} is not a factor, and llama.cpp ignores it although training used it; fuse the adapter that this one was converted from"
            )),
        }
    }
    let target = |(key, factors)| problems.keep(target(key, factors, &settings));
    let targets: Vec<_> = pairs.into_iter().filter_map(target).collect();
    problems.finish()?;
    ensure!(!targets.is_empty(), InvalidAdapter, "the file holds no factors");
    let mut warnings = Vec::new();
    let mut scale_source = ScaleSource::Header;
    if settings.alpha.default.is_none() {
        scale_source = ScaleSource::Default;
        warnings.push(format!("{ALPHA} is 0 or absent, so the scale is 1, as in llama.cpp; if training used another, give the adapter alpha / rank as its scale"));
    }
    let Settings { selection, hints, .. } = settings;
    Ok(Parsed { methods: [Method::Lora].into(), targets, scale_source, selection, hints, warnings })
}

/// The target for the base's tensor `key`.
fn target(key: &str, factors: [Option<&Arc<Stored>>; 2], settings: &Settings) -> Result<Target> {
    let [Some(a), Some(b)] = factors else {
        bail!(InvalidAdapter, "{key} has only one of its two factors; convert the adapter again");
    };
    let origin = settings.hints.converted_to.and_then(|architecture| architecture.origin(key));
    let Some(module) = origin.as_ref().and_then(|origin| origin.path.strip_suffix(".weight"))
    else {
        bail!(
            Unsupported,
            "{key} is not a weight that lorafuse knows in this architecture; fuse the adapter that this one was converted from"
        );
    };
    for factor in [a, b] {
        let fits = factor.dtype.is_real() && factor.count() > 0 && factor.shape.len() <= 3;
        expect_shape(factor, fits, "two or three axes of F32, F16, BF16 or Q8_0 values")?;
    }
    // Some writers drop an outer axis of length 1.
    let matrix = |it: &Arc<Stored>| Matrix::with_cols(it, it.shape.last().copied().unwrap_or(1));
    let (change, rank) = match b.shape[..] {
        [count, _, rank] => {
            let fits = matches!(a.shape[..], [n, r, _] if (n, r) == (count, rank));
            expect_shape(a, fits, format_args!("[{count}, {rank}, in]"))?;
            let experts = Experts { count, a: matrix(a), b: matrix(b), packing: Packing::Stacked };
            (Change::Experts(Box::new(experts)), rank)
        }
        _ => {
            expect_shape(a, a.shape.len() < 3, "two axes")?;
            let (a, frame) = match key {
                EMBEDDING => (matrix(a).t(), Frame::Embedding),
                _ => (matrix(a), Frame::Linear),
            };
            let pair = Pair::checked(matrix(b), a)?;
            let rank = pair.rank();
            (Change::Update(Arc::new(Lora(pair)), frame), rank)
        }
    };
    ensure!(
        rank <= limits::RANK,
        Limit,
        "{key} has rank {rank}, past the limit of {}",
        limits::RANK
    );
    let divisor = if settings.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 };
    let scale = settings.alpha.default.map_or(1.0, |alpha| alpha / divisor);
    Ok(Target::weight(&module.replace(".*", ""), change, scale))
}
