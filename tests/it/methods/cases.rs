//! An adapter of each method and option, with its formula in dense matrices.

use serde_json::{Value, json};

use crate::support::*;

pub struct Case {
    pub name: &'static str,
    pub draft: Draft,
    /// From the base's `[out, in]` to the adapted one.
    pub adapt: Box<dyn Fn(&Nd) -> Nd>,
}

pub fn draft(peft_type: &str, extra: Value) -> Draft {
    let mut draft = Draft::peft(json!({}));
    let config = json!({"peft_type": peft_type, "peft_version": "0.22.0", "exclude_modules": null});
    draft.config = merged(config, extra);
    draft
}

/// Adds random values of at most this size.
pub fn add(draft: &mut Draft, key: &str, shape: &[usize], size: f64) -> Nd {
    let values = times(size, &draft.add(key, shape)).f32();
    draft.tensors.insert(key.into(), values.clone());
    Nd::of(&values)
}

pub fn times(scale: f64, matrix: &Nd) -> Nd {
    Nd { values: matrix.values.iter().map(|it| scale * it).collect(), ..matrix.clone() }
}

fn identity(size: usize) -> Nd {
    Nd::from_fn(size, size, |i, j| f64::from(i == j))
}

fn diagonal(values: &Nd) -> Nd {
    let size = values.values.len();
    Nd::from_fn(size, size, |i, j| if i == j { values.values[i] } else { 0.0 })
}

fn with_row_gains(matrix: &Nd, gains: &Nd) -> Nd {
    Nd::from_fn(matrix.rows(), matrix.cols(), |row, col| gains.values[row] * matrix.at(row, col))
}

/// The product, which skips the zeros of `right`.
fn dot(left: &Nd, right: &Nd) -> Nd {
    let (inner, cols) = (right.rows(), right.cols());
    let entries = right.values.iter().enumerate().filter(|(_, value)| **value != 0.0);
    let entries = Vec::from_iter(entries.map(|(at, value)| (at / cols, at % cols, *value)));
    let mut values = vec![0.0; left.rows() * cols];
    for (sums, row) in values.chunks_mut(cols).zip(left.values.chunks(inner)) {
        for (k, col, value) in &entries {
            sums[*col] += row[*k] * value;
        }
    }
    Nd { shape: vec![left.rows(), cols], values }
}

fn block_diagonal(blocks: &[Nd], side: usize) -> Nd {
    let size = blocks[0].rows();
    let block = |at: usize| &blocks[at / size % blocks.len()];
    Nd::from_fn(side, side, |i, j| {
        if i / size == j / size { block(i).at(i % size, j % size) } else { 0.0 }
    })
}

fn series(skew: &Nd, coefficients: impl IntoIterator<Item = f64>) -> Nd {
    let (mut power, mut sum) = (identity(skew.rows()), times(0.0, skew));
    for coefficient in coefficients {
        sum = sum.plus(coefficient, &power);
        power = dot(&power, skew);
    }
    sum
}

/// `(I − Q)(I − Q + Q² − …)`, for a small `Q`.
fn cayley(skew: &Nd) -> Nd {
    dot(&identity(skew.rows()).plus(-1.0, skew), &series(skew, (0..40).map(|k| f64::powi(-1.0, k))))
}

fn orthonormal(matrix: &Nd, count: usize) -> Vec<Nd> {
    let mut units: Vec<Nd> = Vec::new();
    for col in 0..count {
        let column = Nd::from_fn(matrix.rows(), 1, |row, _| matrix.at(row, col));
        let rest =
            units.iter().fold(column, |it, unit| it.plus(-unit.t().dot(&it).values[0], unit));
        units.push(unit(&rest));
    }
    units
}

fn unit(vector: &Nd) -> Nd {
    times(vector.values.iter().map(|it| it * it).sum::<f64>().sqrt().recip(), vector)
}

/// The part of a matrix along its largest singular vector, which repeated squaring brings out.
fn largest_triplet(matrix: &Nd) -> Nd {
    let power = (0..18).fold(dot(&matrix.t(), matrix), |power, _| unit(&dot(&power, &power)));
    let vector = unit(&Nd::from_fn(power.rows(), 1, |row, _| power.at(row, 0)));
    dot(&dot(matrix, &vector), &vector.t())
}

fn case(name: &'static str, draft: Draft, adapt: impl Fn(&Nd) -> Nd + 'static) -> Case {
    Case { name, draft, adapt: Box::new(adapt) }
}

fn additive(name: &'static str, draft: Draft, change: Nd) -> Case {
    case(name, draft, move |weight| weight.plus(1.0, &change))
}

pub fn adalora(module: &str, [out, input]: [usize; 2]) -> Case {
    let pattern = json!({format!("{module}.lora_E"): [true, false, true, true, false]});
    let config = json!({
        "r": 8, "init_r": 5, "lora_alpha": 3, "rank_pattern": pattern, "target_r": 3,
        "use_rslora": true, "alpha_pattern": {".*": 7}, "init_lora_weights": "pissa",
    });
    let mut draft = draft("ADALORA", config);
    let [a, b, e] = [("A", [3, input]), ("B", [out, 3]), ("E", [3, 1])]
        .map(|(role, shape)| draft.add(&format!("{module}.lora_{role}"), &shape));
    additive("AdaLoRA", draft, times(3.0 / 5.00001, &dot(&dot(&b, &diagonal(&e)), &a)))
}

/// The blocks of OFT's `R`, which are a series, or else exact.
pub fn oft_blocks(
    draft: &mut Draft,
    key: &str,
    [count, size]: [usize; 2],
    coefficients: &[f64],
) -> Vec<Nd> {
    let values = add(draft, key, &[count, size * (size - 1) / 2], 0.3 / (size as f64).sqrt());
    let radius = draft.config["eps"].as_f64().map_or(f64::MAX, |eps| eps / (count as f64).sqrt());
    let block = |values: &[f64]| {
        let upper = |i: usize, j: usize| {
            if i < j { values[i * size - i * (i + 3) / 2 + j - 1] } else { 0.0 }
        };
        let skew = Nd::from_fn(size, size, |i, j| upper(i, j) - upper(j, i));
        let norm = skew.values.iter().map(|it| it * it).sum::<f64>().sqrt();
        let skew = times((radius / norm).min(1.0), &skew);
        if coefficients.is_empty() { cayley(&skew) } else { series(&skew, coefficients.to_vec()) }
    };
    values.values.chunks(values.cols()).map(block).collect()
}

pub const NEUMANN: &[f64] = &[1.0, 2.0, 2.0, 2.0, 1.0];

pub fn oft(module: &str, input: usize, size: usize, config: Value, coefficients: &[f64]) -> Case {
    let count = if config["block_share"] == true { 1 } else { input / size };
    let mut draft = draft("OFT", merged(json!({"r": 0, "oft_block_size": size}), config));
    let blocks =
        oft_blocks(&mut draft, &format!("{module}.oft_R.weight"), [count, size], coefficients);
    let turn = block_diagonal(&blocks, input).t();
    case("OFT", draft, move |weight| dot(weight, &turn))
}

pub fn boft(module: &str, [out, input]: [usize; 2], factors: usize, size: usize) -> Case {
    let mut draft = draft("BOFT", json!({"boft_block_size": size, "boft_n_butterfly_factor": 2}));
    let shape = [factors, input / size, size, size];
    let squares = add(&mut draft, &format!("{module}.boft_R"), &shape, 0.3 / (size as f64).sqrt());
    let gains = draft.add(&format!("{module}.boft_s"), &[out, 1]);
    let mut rotation = identity(input);
    for (factor, values) in squares.values.chunks(input * size).enumerate() {
        let block = |values: &[f64]| {
            cayley(&Nd::from_fn(size, size, |i, j| {
                (values[i * size + j] - values[j * size + i]) / 2.0
            }))
        };
        let blocks = block_diagonal(&Vec::from_iter(values.chunks(size * size).map(block)), input);
        let mut order = Vec::from_iter(0..input);
        for group in order.chunks_mut(size << factor).filter(|_| factors > 1) {
            let runs = Vec::from_iter(group.chunks(size / 2).map(Vec::from));
            let (even, odd) = (runs.iter().step_by(2), runs.iter().skip(1).step_by(2));
            group.copy_from_slice(&Vec::from_iter(even.chain(odd).flatten().copied()));
        }
        rotation = dot(&Nd::from_fn(input, input, |i, j| blocks.at(order[i], order[j])), &rotation);
    }
    case("BOFT", draft, move |weight| with_row_gains(&dot(weight, &rotation.t()), &gains))
}

/// Keys are saved under `base_model.model`, and [`save`] moves the shared matrices out of it.
pub fn vera(module: &str, [out, input]: [usize; 2]) -> Case {
    let mut draft = draft("VERA", json!({"r": 5, "save_projection": true, "d_initial": 0.1}));
    let (a, b) = (draft.add("vera_A", &[5, 3 * input]), draft.add("vera_B", &[out + 3, 5]));
    let of_outputs = draft.add(&format!("{module}.vera_lambda_b"), &[out]);
    let of_ranks = draft.add(&format!("{module}.vera_lambda_d"), &[5]);
    let all = dot(&dot(&b, &diagonal(&of_ranks)), &a);
    additive("VeRA", draft, Nd::from_fn(out, input, |o, i| of_outputs.values[o] * all.at(o, i)))
}

pub fn save(draft: &Draft) -> Folder {
    let key = |key: &str| match key.starts_with("vera_") {
        true => format!("base_model.{key}"),
        false => format!("base_model.model.{key}"),
    };
    let tensors: Tensors = draft.tensors.iter().map(|(name, it)| (key(name), it.clone())).collect();
    let folder = draft.save();
    folder.write("adapter_model.safetensors", safetensors(&tensors, json!({})));
    folder
}

pub fn hra(module: &str, input: usize, is_orthogonal: bool) -> Case {
    let mut draft = draft("HRA", json!({"r": 3, "apply_GS": is_orthogonal}));
    let vectors = draft.add(&format!("{module}.hra_u"), &[input, 3]);
    let column = |k| unit(&Nd::from_fn(input, 1, |row, _| vectors.at(row, k)));
    let units = if is_orthogonal { orthonormal(&vectors, 3) } else { (0..3).map(column).collect() };
    let reflect = |weight: Nd, unit: &Nd| weight.plus(-2.0, &dot(&dot(&weight, unit), &unit.t()));
    case("HRA", draft, move |weight| units.iter().fold(weight.clone(), reflect))
}

pub fn miss(module: &str, [out, input]: [usize; 2], start: Value) -> Case {
    let (key, is_bat) = (format!("{module}.miss_block"), start == "bat");
    let (rank, width) = (if is_bat { 8 } else { 7 }, if start == "mini" { 4 } else { out });
    let mut draft = draft("MISS", json!({"r": rank, "mini_r": 4, "init_weights": start}));
    if !is_bat {
        let block = draft.add(&key, &[rank, width]);
        return additive(
            "MiSS",
            draft,
            Nd::from_fn(out, input, |o, i| block.at(i % rank, o % width)),
        );
    }
    let squares = draft.add(&key, &[out / 8, 8, 8]);
    case("MiSS", draft, move |weight| {
        Nd::from_fn(out, input, |o, i| {
            let square = |row: usize| squares.at(o / 8, row * 8 + i % 8);
            let product: f64 = (0..8).map(|k| weight.at(o, i / 8 * 8 + k) * square(k)).sum();
            weight.at(o, i) + product + square(o % 8)
        })
    })
}

pub fn gained(weight: &Nd, gains: &Nd) -> Nd {
    let values = weight.values.iter().zip(&gains.values).map(|(old, gain)| old * (1.0 + gain));
    Nd { shape: weight.shape.clone(), values: values.collect() }
}

pub fn hira(module: &str, shape: [usize; 2]) -> Case {
    let mut draft = draft("HIRA", json!({"r": 2, "hira_dropout": 0.1}));
    let gains = draft.product(module, ["hira_B", "hira_A"], shape);
    case("HiRA", draft, move |weight| gained(weight, &gains))
}

pub fn pissa(module: &str, shape: [usize; 2]) -> Case {
    let mut draft = draft("LORA", json!({"r": 2, "lora_alpha": 3, "init_lora_weights": "pissa"}));
    let product = draft.linear(module, shape);
    let cut = |weight: &Nd| weight.plus(-1.0, &largest_triplet(weight));
    case("PiSSA", draft, move |weight| cut(&cut(weight)).plus(1.5, &product))
}

pub fn olora(module: &str, shape: [usize; 2]) -> Case {
    let mut draft = draft("LORA", json!({"r": 2, "lora_alpha": 3, "init_lora_weights": "olora"}));
    let product = draft.linear(module, shape);
    case("OLoRA", draft, move |weight| {
        let cut = |rest: Nd, unit: &Nd| rest.plus(-1.5, &dot(unit, &dot(&unit.t(), weight)));
        orthonormal(weight, 2).iter().fold(weight.plus(1.5, &product), cut)
    })
}

/// One case for each way of computing, apart from those that need the exact base.
pub fn streamed(module: &str, shape: [usize; 2]) -> Vec<Case> {
    vec![
        adalora(module, shape),
        oft(module, shape[1], 8, json!({}), NEUMANN),
        boft(module, shape, 3, 4),
        vera(module, shape),
        hra(module, shape[1], false),
        miss(module, shape, json!(true)),
        miss(module, shape, json!("bat")),
        hira(module, shape),
    ]
}

/// Every case. The sizes must be multiples of 8 and of 16.
pub fn all(module: &str, shape: [usize; 2]) -> Vec<Case> {
    let (input, terms) = (shape[1], |count: usize| json!({"num_cayley_neumann_terms": count}));
    let options = [
        oft(module, input, 16, json!({"use_cayley_neumann": false}), &[]),
        oft(module, input, input, json!({"use_cayley_neumann": false, "r": 1}), &[]),
        oft(module, input, 4, json!({"block_share": true, "coft": true, "eps": 0.2}), NEUMANN),
        oft(module, input, 2, json!({"coft": true, "eps": 0.5}), NEUMANN),
        oft(module, input, 4, terms(2), &[1.0, 2.0]),
        oft(module, input, 4, terms(3), &[1.0, 2.0, 2.0, 1.0]),
        oft(module, input, 4, terms(6), &[1.0, 2.0, 2.0, 2.0, 2.0, 1.0]),
        oft(module, input, 4, json!({"peft_version": null}), &[1.0, 2.0, 2.0, 2.0, 2.0]),
        boft(module, shape, 1, input / 16),
        boft(module, shape, 4, 2),
        hra(module, input, true),
        miss(module, shape, json!("mini")),
        pissa(module, shape),
        olora(module, shape),
    ];
    streamed(module, shape).into_iter().chain(options).collect()
}
