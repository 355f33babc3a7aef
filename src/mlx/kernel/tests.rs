//! The quantized kernels against MLX's own decoding, and the checks in front of all kernels.

use super::*;
use crate::common::error::ErrorKind;
use crate::common::part::Part;
use crate::mlx::Array;

const ROWS: usize = 13;
const COLS: usize = 384;
const F32: Format = Format::Dense(DType::F32);

fn noise(count: usize, seed: u64) -> Vec<u8> {
    (0..count)
        .map(|at| xxhash_rust::xxh3::xxh3_64_with_seed(&at.to_le_bytes(), seed) as u8)
        .collect()
}

fn floats(shape: &[usize], size: f32, seed: u64) -> Tensor {
    let values: Vec<_> = noise(shape.iter().product(), seed)
        .iter()
        .map(|byte| (f32::from(*byte) - 127.5) / 127.5 * size)
        .collect();
    Tensor::from_f32(&values, shape).unwrap()
}

fn convert(tensor: &Tensor, dtype: DType) -> Tensor {
    tensor.to_array().unwrap().astype(dtype).unwrap().eval().unwrap()
}

fn affine_formats() -> impl Iterator<Item = Format> {
    let groups = [(32, DType::F32), (64, DType::BF16), (128, DType::F16)];
    AFFINE_BITS
        .into_iter()
        .flat_map(move |bits| groups.map(|(group, real)| Format::Affine { bits, group, real }))
}

/// MLX's name for a format, its bits and its group size.
fn settings(format: Format) -> (&'static str, usize, usize) {
    match format {
        Format::Affine { bits, group, .. } => ("affine", bits, group),
        Format::Mxfp4 => ("mxfp4", 4, 32),
        Format::Mxfp8 => ("mxfp8", 8, 32),
        Format::Nvfp4 => ("nvfp4", 4, 16),
        Format::Dense(_) | Format::Ggml(_) => unreachable!("MLX does not quantize to {format:?}"),
    }
}

/// The arrays that MLX holds a block in: codes, scales and perhaps biases.
fn parts(format: Format) -> Vec<Part> {
    let (mode, bits, group) = settings(format);
    let part = |dtype, cols| Part { name: String::new(), dtype, shape: vec![ROWS, cols] };
    let of_groups = if mode == "affine" { vec![format.real(); 2] } else { vec![DType::U8] };
    let of_groups = of_groups.into_iter().map(|dtype| part(dtype, COLS / group));
    [part(DType::U32, COLS * bits / 32)].into_iter().chain(of_groups).collect()
}

/// Random codes, with scales of both signs.
fn random_block(format: Format) -> Block {
    let part = |(at, part): (usize, &Part)| match part.dtype {
        // 0x7f and 0xff are not numbers in e4m3, and exponents stay within f32's range.
        DType::U32 => noise(part.bytes() as usize, 1)
            .iter()
            .map(|byte| if format == Format::Mxfp8 && byte & 0x7f == 0x7f { 0 } else { *byte })
            .collect(),
        DType::U8 => noise(part.bytes() as usize, 2)
            .iter()
            .map(|byte| if format == Format::Nvfp4 { byte % 0x7f } else { 100 + byte % 50 })
            .collect(),
        real => convert(&floats(&part.shape, 0.05, at as u64), real).bytes().to_vec(),
    };
    let bytes: Vec<u8> = parts(format).iter().enumerate().flat_map(part).collect();
    Block {
        rows: ROWS,
        cols: COLS,
        format,
        data: Tensor::from_bytes(DType::U8, &[bytes.len()], &bytes).unwrap(),
    }
}

fn decode_with_mlx(format: Format, mut bytes: &[u8]) -> Vec<f32> {
    let mut parts = parts(format).into_iter().map(|part| {
        let tensor = Tensor::from_bytes(
            part.dtype,
            &part.shape,
            bytes.split_off(..part.bytes() as usize).unwrap(),
        )
        .unwrap();
        // MLX computes in the type of the scales.
        if part.dtype.is_real() { convert(&tensor, DType::F32) } else { tensor }.share().unwrap()
    });
    let (codes, scales, biases) = (
        parts.next().unwrap(),
        parts.next().unwrap(),
        parts.next().unwrap_or_else(UniquePtr::null),
    );
    let (mode, bits, group) = settings(format);
    let decoded =
        ffi::dequantize(&codes, &scales, &biases, group as i32, bits as i32, mode).unwrap();
    Array::leaf(decoded, DType::F32).unwrap().eval().unwrap().to_f32().unwrap()
}

fn as_f32(fused: &Fused) -> Vec<f32> {
    fused.data.bytes().chunks(4).map(bytemuck::pod_read_unaligned).collect()
}

#[test]
fn every_format_decodes_as_mlx_decodes_it() {
    for format in affine_formats().chain([Format::Mxfp4, Format::Mxfp8, Format::Nvfp4]) {
        let block = random_block(format);
        let want = decode_with_mlx(format, block.data.bytes());
        for &set in InstructionSet::available() {
            let got = as_f32(
                &fuse(set, block.clone(), &Terms::default(), F32, &Rounding::default()).unwrap(),
            );
            assert_eq!(got.len(), want.len());
            for (got, want) in got.iter().zip(&want) {
                // MLX may fuse its multiplication and addition.
                assert!(
                    (got - want).abs() <= 1e-6 * want.abs().max(0.05),
                    "{format:?} on {set:?}: {got} should be {want}"
                );
            }
        }
    }
}

#[test]
fn mlx_decodes_what_we_encode_and_all_instruction_sets_agree() {
    for (at, from) in affine_formats().enumerate() {
        let Format::Affine { bits, group, real } = from else { unreachable!() };
        let block = random_block(from);
        let before = decode_with_mlx(from, block.data.bytes());
        let anchors = Tensor::from_bytes(
            DType::I16,
            &[COLS / group],
            bytemuck::cast_slice(&[5_i16, -1, 31].repeat(4)[..COLS / group]),
        )
        .unwrap();
        let rounding = Rounding { seed: 9, first_row: 3, anchors: Some(anchors) };
        for (new_bits, size) in [(bits, 0.002), (bits, 3.0), (AFFINE_BITS[at % 6], 0.002)] {
            let (to, extra) =
                (Format::Affine { bits: new_bits, group, real }, floats(&[ROWS, COLS], size, 7));
            let terms = Terms { extra: Some(extra.clone()), ..Terms::default() };
            let on = |set| fuse(set, block.clone(), &terms, to, &rounding).unwrap();
            let fused = on(InstructionSet::Baseline);
            assert!(
                InstructionSet::available().iter().all(|set| on(*set).data == fused.data),
                "{from:?} to {to:?}"
            );

            let (after, change) =
                (decode_with_mlx(to, fused.data.bytes()), extra.to_f32().unwrap());
            let targets: Vec<_> =
                before.iter().zip(&change).map(|(weight, change)| weight + change).collect();
            for (got, want) in after.chunks(group).zip(targets.chunks(group)) {
                let (low, high) = want.iter().fold((f32::MAX, f32::MIN), |(low, high), value| {
                    (low.min(*value), high.max(*value))
                });
                let levels = ((1 << new_bits) - 1) as f32;
                let allowed =
                    (high - low) / levels * (1.0 + 2.0 / levels) + 0.02 * low.abs().max(high.abs());
                assert!(
                    got.iter().zip(want).all(|(got, want)| (got - want).abs() <= allowed),
                    "{from:?} to {to:?}"
                );
            }
            let kept: f64 = (0..after.len())
                .map(|at| f64::from(after[at] - before[at]) * f64::from(change[at]))
                .sum();
            assert!(
                (fused.sums.kept - kept).abs() <= 1e-2 * fused.sums.update,
                "{from:?} to {to:?}"
            );
        }
    }
}

#[test]
fn mlx_decodes_the_small_floats_that_we_encode_and_all_instruction_sets_agree() {
    let (narrow, wide) = (Format::Mxfp4, Format::Mxfp8);
    for (from, to) in
        [(narrow, narrow), (wide, wide), (Format::Nvfp4, Format::Nvfp4), (narrow, wide)]
    {
        let block = random_block(from);
        let before = decode_with_mlx(from, block.data.bytes());
        // Shrinking a row, or growing it, makes its groups change their scales.
        for gain in [0.01, 0.7, 0.99] {
            let change = floats(&[ROWS, COLS], 0.002, 7);
            let row_gain = Tensor::from_f32(&[gain; ROWS], &[ROWS, 1]).ok();
            let terms = Terms { extra: Some(change.clone()), row_gain, ..Terms::default() };
            let on = |set| fuse(set, block.clone(), &terms, to, &Rounding::default()).unwrap();
            let fused = on(InstructionSet::Baseline);
            assert!(fused.is_finite);
            assert!(InstructionSet::available().iter().all(|set| on(*set).data == fused.data));

            let (after, group) = (decode_with_mlx(to, fused.data.bytes()), to.group_size());
            let targets = before.iter().zip(change.to_f32().unwrap());
            let targets: Vec<_> = targets.map(|(weight, change)| weight * gain + change).collect();
            for (got, want) in after.chunks(group).zip(targets.chunks(group)) {
                let size = want.iter().fold(0.0, |size, value| value.abs().max(size));
                let gap = |value: f32| match to {
                    Format::Mxfp8 => (value.abs() / 8.0).max(size / 65536.0),
                    Format::Nvfp4 => (value.abs() / 2.0).max(size / 6.0).max(1.0 / 1024.0),
                    _ => (value.abs() / 2.0).max(size / 6.0),
                };
                assert!(
                    got.iter().zip(want).all(|(got, want)| (got - want).abs() <= gap(*want)),
                    "{from:?} to {to:?}: {got:?} should be {want:?}"
                );
            }
        }
    }
}

#[test]
fn square_sums_of_a_quantized_block_are_those_of_its_values() {
    for format in affine_formats().chain([Format::Nvfp4]) {
        let block = random_block(format);
        let values = decode_with_mlx(format, block.data.bytes());
        for (by_column, count) in [(false, ROWS), (true, COLS)] {
            let mut want = vec![0.0; count];
            for (at, value) in values.iter().enumerate() {
                want[if by_column { at % COLS } else { at / COLS }] += f64::from(*value).powi(2);
            }
            let on = |set| square_sums(set, &block, &Terms::default(), by_column).unwrap();
            let got = on(InstructionSet::Baseline);
            assert!(InstructionSet::available().iter().all(|set| on(*set) == got));
            assert!(got.iter().zip(want).all(|(got, want)| (got / want - 1.0).abs() < 1e-5));
        }
    }
}

#[test]
fn sizes_that_do_not_fit_never_reach_a_kernel() {
    let (set, plain) = (InstructionSet::best(), Rounding::default());
    let dense = Block { rows: 2, cols: 64, format: F32, data: floats(&[2, 64], 1.0, 1) };
    let affine = |bits, group| Format::Affine { bits, group, real: DType::F32 };
    let some = |shape: &[usize]| Some(floats(shape, 1.0, 2));
    let product = |left: &[usize], right: &[usize]| Terms {
        product: some(left).zip(some(right)),
        ..Terms::default()
    };
    assert!(
        fuse(set, dense.clone(), &product(&[2, 3], &[1, 3, 64]), affine(4, 64), &plain).is_ok()
    );

    let bad_terms = [
        product(&[3, 3], &[1, 3, 64]),
        product(&[2, 3], &[1, 2, 64]),
        product(&[2, 3], &[3, 64]),
        product(&[2, 0], &[1, 0, 64]),
        Terms { row_gain: some(&[1, 1]), ..Terms::default() },
        Terms { col_gain: some(&[1, 63]), ..Terms::default() },
        Terms {
            extra: some(&[2, 64]).map(|extra| convert(&extra, DType::F16)),
            ..Terms::default()
        },
    ];
    for terms in bad_terms {
        assert_eq!(
            fuse(set, dense.clone(), &terms, F32, &plain).err().unwrap().kind(),
            ErrorKind::InvalidArgument
        );
        assert!(square_sums(set, &dense, &terms, true).is_err());
    }
    let attempt = |block: Block, to, rounding: &Rounding| {
        fuse(set, block, &Terms::default(), to, rounding).is_err()
    };
    for to in [
        affine(7, 64),
        affine(16, 64),
        affine(4, 0),
        affine(4, 48),
        affine(4, 128),
        Format::Dense(DType::U8),
    ] {
        assert!(attempt(dense.clone(), to, &plain), "{to:?}");
    }
    assert!(attempt(Block { rows: 3, ..dense.clone() }, F32, &plain));
    assert!(attempt(Block { cols: 0, ..dense.clone() }, F32, &plain));
    assert!(attempt(random_block(affine(4, 64)), affine(4, 32), &plain));
    assert!(attempt(random_block(Format::Mxfp4), affine(4, 32), &plain));
    assert!(attempt(random_block(Format::Mxfp4), Format::Nvfp4, &plain));
    for anchors in [&[64_i16][..], &[0, 0]] {
        let anchors = Some(
            Tensor::from_bytes(DType::I16, &[anchors.len()], bytemuck::cast_slice(anchors))
                .unwrap(),
        );
        assert!(attempt(
            dense.clone(),
            affine(4, 64),
            &Rounding { anchors, ..Rounding::default() }
        ));
    }
}

#[test]
fn a_buffer_hands_out_each_byte_once_and_must_be_filled() {
    let write = |buffer: &Buffer, start, len| {
        buffer.fill(start, len, |bytes| {
            bytes.fill(start as u8);
            Ok(())
        })
    };
    let half_full = || {
        Buffer::new(DType::U8, &[4])
            .and_then(|buffer| write(&buffer, 1, 2).map(|()| buffer))
            .unwrap()
    };
    assert!(
        [(0, 2), (2, 1), (3, 2), (usize::MAX, 2)].iter().all(|(start, len)| write(
            &half_full(),
            *start,
            *len
        )
        .is_err())
    );
    assert!(half_full().finish().is_err());
    let buffer = half_full();
    write(&buffer, 3, 1).and_then(|()| write(&buffer, 0, 1)).unwrap();
    assert_eq!(buffer.finish().unwrap().bytes(), [0, 1, 1, 3]);
}
