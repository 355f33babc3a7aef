//! AdaLoRA: `W + s B·(E ⊙ A)`, which is LoRA once each row of `A` has its gain from `E`. Training
//! prunes ranks, perhaps all of a module's, and `s` stays `lora_alpha / (init_r + 1e-5)`.

use std::collections::HashMap;

use serde_json::Value;

use super::lora::Lora;
use super::{Kind, Method, Reader};
use crate::common::error::{Result, ensure};
use crate::common::limits;
use crate::io::fields::Fields;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::module::{CONFIG, Module, Tensors, expect_shape};
use crate::update::target::{Frame, Target};

const GAINS: &str = "lora_E";

pub const KIND: Kind = Kind {
    method: Method::AdaLora,
    peft_type: ("ADALORA", None),
    tensors: &[GAINS],
    alpha_field: Some("lora_alpha"),
    is_add_on: false,
    reader,
};

const SCHEDULE: [&str; 8] =
    ["target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "orth_reg_weight", "total_step"];
/// The fields of LoRA's config that AdaLoRA's layers never read, or read in their own way.
const NOT_AS_IN_LORA: [&str; 6] =
    ["r", "rank_pattern", "alpha_pattern", "use_rslora", "lora_bias", "init_lora_weights"];

struct Options {
    scale: f64,
    first_rank: usize,
    /// The ranks that pruning left, by module.
    ranks: HashMap<String, usize>,
}

fn reader(fields: &mut Fields, stated: Option<Method>) -> Reader {
    let options = (stated == Some(Method::AdaLora)).then(|| options(fields)).flatten();
    Box::new(move |module| {
        read(module, options.as_ref().ok_or_else(|| module.needs("lora_alpha and init_r"))?)
    })
}

fn options(fields: &mut Fields) -> Option<Options> {
    let kept = |mask: &Value| {
        mask.as_array()?.iter().map(|it| it.as_bool().map(usize::from)).sum::<Option<_>>()
    };
    let ranks =
        fields.read("rank_pattern", "a list of true and false for each module", |pattern| {
            let entry = |(key, mask): (&String, &Value)| {
                Some((key.rsplit_once(".lora_E")?.0.to_owned(), kept(mask)?))
            };
            pattern.as_object()?.iter().map(entry).collect()
        });
    fields.ignore(&SCHEDULE);
    fields.hide(&NOT_AS_IN_LORA);
    let (first_rank, alpha) =
        (fields.rank("init_r"), fields.get("lora_alpha").and_then(Value::as_f64)?);
    if alpha <= 0.0 {
        let message = format_args!(
            "lora_alpha is {alpha}, for which AdaLoRA took init_r in training and takes each module's rank on loading; set it to the value of init_r"
        );
        fields.refuse("lora_alpha", message);
    }
    let first_rank = first_rank?;
    Some(Options {
        scale: alpha / (first_rank as f64 + 1e-5),
        first_rank,
        ranks: ranks.unwrap_or_default(),
    })
}

/// ZeRO-3 saves the shape `[0]`, so these shapes are not its doing.
pub fn are_emptied(tensors: &Tensors) -> bool {
    let is_emptied = |role, shape: &[usize]| {
        matches!((role, shape), ("lora_A", [0, _]) | ("lora_B", [_, 0]) | (GAINS, [0, 1]))
    };
    tensors.len() == 3 && tensors.iter().all(|(role, tensor)| is_emptied(*role, &tensor.shape))
}

fn read(module: &mut Module, options: &Options) -> Result<Vec<Target>> {
    let ([a, b, gains], path) = (module.take(["lora_A", "lora_B", GAINS])?, module.path);
    expect_shape(&a, a.shape.len() == 2, "[rank, in]")?;
    let rank = a.shape[0];
    expect_shape(&b, b.shape.get(1..) == Some(&[rank]), format_args!("[out, {rank}]"))?;
    expect_shape(&gains, gains.shape[..] == [rank, 1], format_args!("[{rank}, 1]"))?;
    let (stated, field) = match options.ranks.get(path) {
        Some(kept) => (*kept, "rank_pattern"),
        None => (options.first_rank, "init_r"),
    };
    ensure!(
        rank == stated,
        InvalidAdapter,
        "the factors of {path} have rank {rank}, but {field} in {CONFIG} gives {stated}; use the config that was saved with these weights"
    );
    ensure!(
        rank <= limits::RANK,
        Limit,
        "{path} has rank {rank}, past the limit of {}",
        limits::RANK
    );
    if rank == 0 {
        return Ok(Vec::new());
    }
    // A convolution's factors are saved flat too.
    let pair = Pair::new(Matrix::of(&b), Matrix::with_row_gains(&a, &gains));
    Ok(vec![Target::updating(path, Lora(pair), Frame::Flat, options.scale)])
}
