//! Weights of random codes in each tool's layout, with the formula that decodes one value.

use lorafuse::{DType, Tensor};
use serde_json::{Value, json};

use crate::support::*;

/// The tensors of one weight, by the endings of their names.
pub type Parts = Vec<(&'static str, Tensor)>;

pub struct Layout {
    pub name: String,
    pub settings: Value,
    pub parts: Parts,
    /// Of each code.
    pub levels: Vec<f64>,
    /// The code, zero point and scale of the value at `[out, in]`.
    pub read: Read,
}

/// A part's bytes, and its values if they are floats.
pub struct Raw(pub Vec<u8>, pub Vec<f64>);

impl Raw {
    pub fn of(tensor: &Tensor) -> Self {
        let floats = tensor.to_f32().unwrap_or_default().into_iter().map(f64::from);
        Self(tensor.bytes().into(), floats.collect())
    }

    /// A field of a stream of bits whose 32-bit words are `stride` apart from word `first` on.
    fn field(&self, first: usize, stride: usize, bits: usize, index: usize) -> usize {
        let bit = |at: usize| self.0[(first + at / 32 * stride) * 4 + at % 32 / 8] >> (at % 8) & 1;
        (0..bits).map(|k| usize::from(bit(index * bits + k)) << k).sum()
    }
}

type Read = Box<dyn Fn(&[Raw], usize, usize) -> (usize, f64, f64)>;

fn bytes(dtype: DType, shape: &[usize], byte: impl FnMut(usize) -> u8) -> Tensor {
    let len = shape.iter().product::<usize>() * dtype.bits() / 8;
    Tensor::from_bytes(dtype, shape, &(0..len).map(byte).collect::<Vec<_>>()).unwrap()
}

fn noise(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let mut random = Random(seed);
    bytes(dtype, shape, |_| random.below(256) as u8)
}

fn integers(dtype: DType, values: &[usize]) -> Tensor {
    let size = dtype.bits() / 8;
    bytes(dtype, &[values.len()], |at| (values[at / size] >> (at % size * 8)) as u8)
}

/// From half of `size` to one and a half times it.
fn scales(dtype: DType, shape: &[usize], size: f64) -> Tensor {
    let mut values = Random(5).array(shape, 1.0);
    values.values.iter_mut().for_each(|value| *value = size * (1.0 + value.clamp(-1.0, 1.0) / 2.0));
    values.tensor(dtype)
}

/// Rows of `cols` fields, each padded to whole words.
fn fields(rows: usize, cols: usize, bits: usize, mut field: impl FnMut() -> usize) -> Tensor {
    let words = (cols * bits).div_ceil(32);
    let mut stream = vec![0; rows * words * 4];
    for at in 0..rows * cols {
        let (first, field) = (at / cols * words * 32 + at % cols * bits, field());
        (0..bits)
            .for_each(|k| stream[(first + k) / 8] |= (field as u8 >> k & 1) << ((first + k) % 8));
    }
    Tensor::from_bytes(DType::I32, &[rows, words], &stream).unwrap()
}

fn even(bits: usize) -> Vec<f64> {
    (0..1 << bits).map(f64::from).collect()
}

fn signed(sizes: Vec<f64>) -> Vec<f64> {
    sizes.iter().copied().chain(sizes.iter().map(|size| -size)).collect()
}

fn e4m3() -> Vec<f64> {
    let size = |code: i32| match code / 8 {
        _ if code == 127 => f64::NAN,
        0 => f64::from(code) / 512.0,
        exponent => f64::from(8 + code % 8) * 2f64.powi(exponent - 10),
    };
    signed((0..128).map(size).collect())
}

fn float8_codes([out, input]: [usize; 2]) -> Tensor {
    let mut random = Random(3);
    // Mostly large values, as a quantizer gives them, and some of every size.
    bytes(DType::F8E4M3, &[out, input], |at| {
        (126 - random.below(if at % 8 == 0 { 127 } else { 30 }) + 128 * random.below(2)) as u8
    })
}

/// The group of each input, in groups of `size` that are scattered or not.
fn groups(input: usize, size: usize, is_scattered: bool) -> Vec<usize> {
    (0..input).map(|at| if is_scattered { at * 7 % input } else { at } / size).collect()
}

pub fn fp8(shape: [usize; 2], tile: [usize; 2], scale_type: DType) -> Layout {
    let cells = [0, 1].map(|axis| shape[axis].div_ceil(tile[axis]));
    let is_power = scale_type == DType::F8E8M0;
    let mut settings = json!({"quant_method": "fp8"});
    let scales = if tile == shape {
        (".weight_scale", scales(scale_type, &[], 1.0 / 448.0))
    } else if tile[0] == 1 {
        settings["quant_method"] = "fbgemm_fp8".into();
        (".weight_scale", scales(scale_type, &cells, 1.0 / 448.0))
    } else {
        settings["weight_block_size"] = json!(tile);
        let powers = || bytes(scale_type, &cells, |at| 118 + (at % 2) as u8);
        (
            ".weight_scale_inv",
            if is_power { powers() } else { scales(scale_type, &cells, 1.0 / 448.0) },
        )
    };
    Layout {
        name: format!("fp8 in tiles of {tile:?} with {scale_type}"),
        settings,
        parts: vec![(".weight", float8_codes(shape)), scales],
        levels: e4m3(),
        read: Box::new(move |parts, o, i| {
            let cell = o / tile[0] * cells[1] + i / tile[1];
            let power = || 2f64.powi(i32::from(parts[1].0[cell]) - 127);
            (
                parts[0].0[o * shape[1] + i].into(),
                0.0,
                if is_power { power() } else { parts[1].1[cell] },
            )
        }),
    }
}

fn compressed(format: &str, weights: Value) -> Value {
    json!({"quant_method": "compressed-tensors", "format": format,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}})
}

pub fn int8_by_channel([out, input]: [usize; 2], is_symmetric: bool) -> Layout {
    let weights =
        json!({"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": is_symmetric});
    let mut parts = vec![
        (".weight", noise(DType::I8, &[out, input], 1)),
        (".weight_scale", scales(DType::BF16, &[out, 1], 1.0 / 128.0)),
    ];
    parts.extend((!is_symmetric).then(|| (".weight_zero_point", noise(DType::I8, &[out, 1], 2))));
    Layout {
        name: format!("int8, symmetric {is_symmetric}"),
        settings: compressed("int-quantized", weights),
        parts,
        levels: (0..=255_u8).map(|code| f64::from(code as i8)).collect(),
        read: Box::new(move |parts, o, i| {
            let zero = parts.get(2).map_or(0, |zeros| zeros.0[o] as i8);
            (parts[0].0[o * input + i].into(), zero.into(), parts[1].1[o])
        }),
    }
}

pub fn packed(
    [out, input]: [usize; 2],
    bits: usize,
    is_symmetric: bool,
    is_scattered: bool,
) -> Layout {
    let (of, count) = (groups(input, 32, is_scattered), input.div_ceil(32));
    let weights = json!({"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32,
        "symmetric": is_symmetric});
    let mut random = Random(1);
    let codes = fields(out, input, bits, || random.below(1 << bits));
    let words = codes.shape()[1];
    let mut parts = vec![
        (".weight_packed", codes),
        (".weight_scale", scales(DType::BF16, &[out, count], 0.5_f64.powi(bits as i32 - 1))),
        (".weight_shape", integers(DType::I64, &[out, input])),
    ];
    if !is_symmetric {
        let down = fields(count, out, bits, || random.below(1 << bits));
        let height = down.shape()[1];
        let byte =
            |at: usize| down.bytes()[(at / 4 % count * height + at / 4 / count) * 4 + at % 4];
        parts.push((".weight_zero_point", bytes(DType::I32, &[height, count], byte)));
    }
    parts.extend(is_scattered.then(|| (".weight_g_idx", integers(DType::I32, &of))));
    Layout {
        name: format!("packed {bits} bits, symmetric {is_symmetric}, scattered {is_scattered}"),
        settings: compressed("pack-quantized", weights),
        parts,
        levels: even(bits),
        read: Box::new(move |parts, o, i| {
            let zero =
                if is_symmetric { 1 << (bits - 1) } else { parts[3].field(of[i], count, bits, o) };
            (parts[0].field(o * words, 1, bits, i), zero as f64, parts[1].1[o * count + of[i]])
        }),
    }
}

pub fn gptq([out, input]: [usize; 2], bits: usize, extra: Value) -> Layout {
    let settings = json!({"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": false, "desc_act": false});
    let settings = merged(settings, extra);
    let size = settings["group_size"].as_u64().map_or(input, |size| size as usize);
    let (of, count) = (groups(input, size, settings["desc_act"] == true), input / size);
    let less = usize::from(settings["checkpoint_format"] != "gptq_v2");
    let (mut random, is_symmetric) = (Random(2), settings["sym"] == true);
    let zero =
        || if is_symmetric { (1 << (bits - 1)) - less } else { random.below((1 << bits) - less) };
    let zeros = fields(count, out, bits, zero);
    // AutoRound's symmetric grids have scales of both signs.
    let mut sizes = Nd::of(&scales(DType::F16, &[count, out], 0.5_f64.powi(bits as i32 - 1)));
    sizes.values.iter_mut().step_by(3).filter(|_| is_symmetric).for_each(|size| *size = -*size);
    Layout {
        name: settings.to_string(),
        settings,
        parts: vec![
            (".qweight", noise(DType::I32, &[input * bits / 32, out], 1)),
            (".qzeros", zeros),
            (".scales", sizes.tensor(DType::F16)),
            (".g_idx", integers(DType::I32, &of)),
        ],
        levels: even(bits),
        read: Box::new(move |parts, o, i| {
            let zero = parts[1].field(of[i] * (out * bits).div_ceil(32), 1, bits, o) + less;
            assert!(zero < 1 << bits, "decoders disagree about this zero point");
            (parts[0].field(o, out, bits, i), zero as f64, parts[2].1[of[i] * out + o])
        }),
    }
}

pub fn awq([out, input]: [usize; 2]) -> Layout {
    Layout {
        name: "awq".into(),
        settings: json!({"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": true, "version": "GEMM"}),
        parts: vec![
            (".qweight", noise(DType::I32, &[input, out / 8], 1)),
            (".qzeros", noise(DType::I32, &[input / 32, out / 8], 2)),
            (".scales", scales(DType::F16, &[input / 32, out], 0.125)),
        ],
        levels: even(4),
        read: Box::new(move |parts, o, i| {
            let nibble = [0, 2, 4, 6, 1, 3, 5, 7].iter().position(|it| *it == o % 8).unwrap();
            let at = |part: &Raw, row: usize| part.field((row * out + o) / 8, 1, 4, nibble);
            (at(&parts[0], i), at(&parts[1], i / 32) as f64, parts[2].1[i / 32 * out + o])
        }),
    }
}

/// `kind` is `nf4` or `fp4`. The tables are only like the real ones: uneven, and FP4's unsorted.
pub fn bitsandbytes(
    [out, input]: [usize; 2],
    kind: &str,
    is_nested: bool,
    storage: DType,
) -> Layout {
    let (count, offset) = ((out * input).div_ceil(64), 0.875);
    let curve = |at: i32, half: f64| (f64::from(at) / half).abs().powf(1.5).copysign(at.into());
    let table = match kind {
        "nf4" => (-7..9).map(|at| curve(at, if at < 0 { 7.0 } else { 8.0 })).collect(),
        _ => signed([0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0].map(|it| it / 12.0).into()),
    };
    let table = Nd { shape: vec![16], values: table }.f32();
    let mut state = json!({"quant_type": kind, "blocksize": 64, "shape": [out, input]});
    let mut codes = noise(DType::U8, &[(out * input).div_ceil(2)], 1).bytes().to_vec();
    *codes.last_mut().unwrap() &= if out * input % 2 == 1 { 0xf0 } else { 0xff };
    let codes =
        Tensor::from_bytes(storage, &[codes.len() * 8 / storage.bits(), 1], &codes).unwrap();
    let mut parts = vec![(".weight", codes), (".weight.quant_map", table.clone())];
    if is_nested {
        state = merged(state, json!({"nested_blocksize": 256, "nested_offset": offset}));
        let table =
            Nd { shape: vec![256], values: (-127..129).map(|at| curve(at, 128.0)).collect() };
        parts.push((".weight.absmax", noise(DType::U8, &[count], 2)));
        parts.push((".weight.nested_absmax", scales(DType::F32, &[count.div_ceil(256)], 0.25)));
        parts.push((".weight.nested_quant_map", table.f32()));
    } else {
        parts.push((".weight.absmax", scales(DType::F32, &[count], 1.0)));
    }
    let (state, endings) = (
        state.to_string(),
        [".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4"],
    );
    parts.push((
        endings[usize::from(kind == "fp4")],
        bytes(DType::U8, &[state.len()], |at| state.as_bytes()[at]),
    ));
    Layout {
        name: format!("{kind} as {storage}, nested {is_nested}"),
        settings: json!({"quant_method": "bitsandbytes", "load_in_4bit": true}),
        parts,
        levels: Nd::of(&table).values,
        read: Box::new(move |parts, o, i| {
            let (at, run) = (o * input + i, (o * input + i) / 64);
            let nested =
                || parts[4].1[usize::from(parts[2].0[run])] * parts[3].1[run / 256] + offset;
            let code = parts[0].0[at / 2] >> (4 - at % 2 * 4) & 15;
            (code.into(), 0.0, if is_nested { nested() } else { parts[2].1[run] })
        }),
    }
}

pub fn llm_int8([out, input]: [usize; 2]) -> Layout {
    let mut random = Random(1);
    Layout {
        name: "LLM.int8".into(),
        settings: json!({"quant_method": "bitsandbytes", "load_in_8bit": true}),
        parts: vec![
            (
                ".weight",
                bytes(DType::I8, &[out, input], |_| (random.below(255) as u8).wrapping_sub(127)),
            ),
            (".SCB", scales(DType::F32, &[out], 1.0)),
        ],
        levels: (0..=255_u8)
            .map(|code| if code == 128 { f64::NAN } else { f64::from(code as i8) })
            .collect(),
        read: Box::new(move |parts, o, i| {
            (parts[0].0[o * input + i].into(), 0.0, parts[1].1[o] / 127.0)
        }),
    }
}

/// `out` counts the outputs of all the experts together.
pub fn gpt_oss(experts: usize, [out, input]: [usize; 2]) -> Layout {
    let cells = [experts, out / experts, input / 32];
    Layout {
        name: "mxfp4".into(),
        settings: json!({"quant_method": "mxfp4"}),
        parts: vec![
            ("_blocks", noise(DType::U8, &[&cells[..], &[16]].concat(), 1)),
            ("_scales", bytes(DType::U8, &cells, |at| 124 + (at % 3 / 2) as u8)),
        ],
        levels: signed(vec![0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]),
        read: Box::new(move |parts, o, i| {
            let scale = 2f64.powi(i32::from(parts[1].0[(o * input + i) / 32]) - 127);
            (parts[0].field(0, 1, 4, o * input + i), 0.0, scale)
        }),
    }
}

/// Every variant of a linear layer. Each axis must be a multiple of 96.
pub fn all(shape: [usize; 2]) -> Vec<Layout> {
    vec![
        fp8(shape, [128, 128], DType::F32),
        fp8(shape, [32, 64], DType::F8E8M0),
        fp8(shape, [1, shape[1]], DType::BF16),
        fp8(shape, shape, DType::F32),
        int8_by_channel(shape, true),
        int8_by_channel(shape, false),
        packed(shape, 4, true, false),
        packed(shape, 4, false, true),
        packed(shape, 8, false, false),
        packed(shape, 3, false, false),
        gptq(shape, 4, json!({"desc_act": true})),
        gptq(shape, 4, json!({"sym": true, "group_size": 96})),
        gptq(shape, 3, json!({"checkpoint_format": "gptq_v2"})),
        gptq(shape, 2, json!({})),
        gptq(shape, 8, json!({"group_size": -1})),
        awq(shape),
        bitsandbytes(shape, "nf4", true, DType::U8),
        bitsandbytes(shape, "fp4", false, DType::BF16),
        llm_int8(shape),
    ]
}
