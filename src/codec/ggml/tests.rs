//! The kernels for ggml's types against the decoders here, with which they share nothing.
//! tests/interop/test_ggml.py checks both against gguf-py.

use super::*;
use crate::common::error::ErrorKind;
use crate::common::ggml::FUSABLE;
use crate::mlx::Tensor;
use crate::mlx::kernel::{Block, Fused, InstructionSet, Rounding, Terms, fuse};

const ROWS: usize = 37;
/// A row is wider than a tile, and its blocks end at every place in a word.
const COLS: usize = 2304;
const F32: Format = Format::Dense(DType::F32);

fn hashes(count: usize, seed: u64) -> impl Iterator<Item = [u8; 8]> {
    let hash = move |at: usize| xxhash_rust::xxh3::xxh3_64_with_seed(&at.to_le_bytes(), seed);
    (0..count).map(move |at| hash(at).to_le_bytes())
}

/// Values in a bell curve about zero, with this standard deviation.
fn bell(count: usize, size: f32, seed: u64) -> Vec<f32> {
    let value = |bytes: [u8; 8]| (bytes.map(f32::from).iter().sum::<f32>() - 1020.0) / 209.0 * size;
    hashes(count, seed).map(value).collect()
}

fn block(format: Format, rows: usize, bytes: &[u8]) -> Block {
    let fill = |into: &mut [u8]| {
        into.copy_from_slice(bytes);
        Ok(())
    };
    Block::read(rows, COLS, format, fill).unwrap()
}

fn adding(update: &[f32]) -> Terms {
    let extra = Tensor::from_f32(update, &[update.len() / COLS, COLS]).unwrap();
    Terms { extra: Some(extra), ..Terms::default() }
}

/// Fuses with every instruction set, and checks that they agree.
fn fuse_alike(block: &Block, terms: &Terms, to: Format, rounding: &Rounding) -> Fused {
    let sets = InstructionSet::available().iter();
    let mut all = sets.map(|set| fuse(*set, block.clone(), terms, to, rounding).unwrap());
    let first = all.next().unwrap();
    assert!(all.all(|other| other.data == first.data), "{:?} to {to:?}", block.format);
    first
}

/// A quantized weight, and its values.
struct Weight {
    codec: Ggml,
    block: Block,
    values: Vec<f64>,
}

impl Weight {
    fn of(ggml: &'static GgmlType, fused: &Fused) -> Self {
        assert!(fused.is_finite);
        let (codec, bytes) = (Ggml(ggml), fused.data.bytes());
        let block = block(codec.kernel_format(), ROWS, bytes);
        Self { codec, block, values: codec.decode_blocks(bytes).unwrap() }
    }

    /// Its first rows are zero, positive, negative, tiny, and tiny in every other group.
    fn new(ggml: &'static GgmlType) -> Self {
        let mut dense = bell(ROWS * COLS, 0.05, 1);
        for (at, value) in dense[..5 * COLS].iter_mut().enumerate() {
            let uneven = if at / 32 % 2 == 0 { *value } else { *value * 1e-3 };
            *value = [0.0, value.abs() + 0.1, -value.abs() - 0.1, *value * 1e-5, uneven][at / COLS];
        }
        let source = block(F32, ROWS, bytemuck::cast_slice(&dense));
        let to = Format::Ggml(ggml);
        let weight = Self::of(ggml, &fuse_alike(&source, &Terms::default(), to, &seeded()));
        weight.assert_is_near(&Vec::from_iter(dense.into_iter().map(f64::from)));
        weight
    }

    /// Every value must be within the bound that verification allows.
    fn assert_is_near(&self, wanted: &[f64]) {
        let (mut bounds, mut steps) = (vec![0.0; wanted.len()], vec![0.0; wanted.len()]);
        self.codec.allow_for_grid(wanted, 2f64.powi(-10), &mut bounds, &mut steps);
        for (at, ((got, want), bound)) in self.values.iter().zip(wanted).zip(bounds).enumerate() {
            assert!((got - want).abs() <= bound + 1e-30, "{}, {at}: {got} for {want}", self.codec);
        }
    }

    /// Fuses terms whose effect is `update`. Returns the retained share and each value's error.
    fn fuse(
        &self,
        to: &'static GgmlType,
        terms: &Terms,
        update: &[f32],
        rounding: &Rounding,
    ) -> (f64, Vec<f64>) {
        let fused = fuse_alike(&self.block, terms, Format::Ggml(to), rounding);
        let (after, update) =
            (Self::of(to, &fused), Vec::from_iter(update.iter().map(|d| f64::from(*d))));
        let wanted: Vec<_> = self.values.iter().zip(&update).map(|(old, d)| old + d).collect();
        after.assert_is_near(&wanted);
        let errors: Vec<_> =
            after.values.iter().zip(wanted).map(|(got, want)| got - want).collect();
        let retained = 1.0 + dot(&errors, &update) / dot(&update, &update);
        let reported = fused.sums.kept / fused.sums.update;
        assert!((reported - retained).abs() < 1e-3, "{}: {reported} for {retained}", self.codec);
        let reported = fused.sums.error / dot(&errors, &errors);
        assert!((reported - 1.0).abs() < 1e-2, "{}: {reported} of the error", self.codec);
        (retained, errors)
    }
}

fn dot(one: &[f64], other: &[f64]) -> f64 {
    one.iter().zip(other).map(|(one, other)| one * other).sum()
}

fn seeded() -> Rounding {
    Rounding { seed: 9, ..Rounding::default() }
}

#[test]
fn the_kernels_decode_random_bytes_as_verification_does() {
    for ggml in &FUSABLE {
        let bytes: Vec<_> = hashes(ggml.bytes(ROWS * COLS), 2).map(|hash| hash[0]).collect();
        let source = block(Format::Ggml(ggml), ROWS, &bytes);
        let wanted = Ggml(ggml).decode_blocks(&bytes).unwrap();
        for &set in InstructionSet::available() {
            let fused = fuse(set, source.clone(), &Terms::default(), F32, &seeded()).unwrap();
            let values = fused.data.bytes().chunks(4).map(bytemuck::pod_read_unaligned::<f32>);
            for (got, want) in values.zip(wanted.iter().map(|want| *want as f32)) {
                // The largest scale of MXFP4 is infinite in f32.
                let is_lost = !got.is_finite() && (!want.is_finite() || ggml.name == "MXFP4");
                assert!(got == want || is_lost, "{} on {set:?}: {got} for {want}", ggml.name);
            }
        }
    }
}

#[test]
fn an_update_of_any_size_survives_in_the_same_type_and_in_q8_0() {
    for ggml in &FUSABLE {
        let weight = Weight::new(ggml);
        for (to, size) in [(ggml, 0.002), (ggml, 0.012), (ggml, 0.2), (&Q8_0, 0.0005)] {
            let update = bell(ROWS * COLS, size, 3);
            let (retained, _) = weight.fuse(to, &adding(&update), &update, &seeded());
            assert!((retained - 1.0).abs() < 0.05, "{} at {size}: {retained}", ggml.name);
        }
    }
}

#[test]
fn a_block_keeps_its_bytes_if_its_update_is_zero() {
    for ggml in &FUSABLE {
        let (weight, size) = (Weight::new(ggml), ggml.block_size);
        let mut update = bell(ROWS * COLS, 0.02, 3);
        update.chunks_mut(size).step_by(2).for_each(|block| block.fill(0.0));
        let rounding = anchored(ggml, 7);
        let fused = fuse_alike(&weight.block, &adding(&update), Format::Ggml(ggml), &rounding);
        let blocks = |bytes| <[u8]>::chunks(bytes, ggml.block_bytes);
        let pairs = blocks(fused.data.bytes()).zip(blocks(weight.block.data.bytes()));
        for (at, (new, old)) in pairs.enumerate() {
            assert_eq!(new == old, at % 2 == 0, "{}, block {at}", ggml.name);
        }
    }
}

fn anchored(ggml: &GgmlType, position: usize) -> Rounding {
    let anchors = vec![position as i16; COLS / ggml.block_size];
    let anchors = Tensor::from_bytes(DType::I16, &[anchors.len()], bytemuck::cast_slice(&anchors));
    Rounding { anchors: Some(anchors.unwrap()), ..seeded() }
}

fn with_anchors() -> impl Iterator<Item = &'static GgmlType> {
    FUSABLE.iter().filter(|ggml| Ggml(ggml).anchor_group().is_some())
}

#[test]
fn an_anchor_has_less_noise_than_other_columns() {
    for ggml in with_anchors() {
        let (weight, position) = (Weight::new(ggml), ggml.block_size - 3);
        let update = bell(ROWS * COLS, 0.02 / (1 << ggml.bits) as f32, 3);
        let noise = |rounding: Rounding| {
            let (_, errors) = weight.fuse(ggml, &adding(&update), &update, &rounding);
            let column = errors[5 * COLS + position..].iter().step_by(ggml.block_size);
            column.map(|error| error * error).sum::<f64>()
        };
        let share = noise(anchored(ggml, position)) / noise(seeded());
        assert!(share < 0.15, "{}: {share}", ggml.name);
    }
}

#[test]
fn the_scales_carry_a_rows_gain() {
    for ggml in with_anchors() {
        let weight = Weight::new(ggml);
        let gains: Vec<_> = bell(ROWS, 0.8, 4).iter().map(|change| 1.0 + change).collect();
        let change = |(at, value): (usize, &f64)| *value as f32 * (gains[at / COLS] - 1.0);
        let update: Vec<_> = weight.values.iter().enumerate().map(change).collect();
        let row_gain = Some(Tensor::from_f32(&gains, &[ROWS, 1]).unwrap());
        let terms = Terms { row_gain, ..Terms::default() };
        let (_, errors) = weight.fuse(ggml, &terms, &update, &seeded());
        // Rounding afresh would leave about 2^-bits of the weights.
        let noise = (dot(&errors, &errors) / dot(&weight.values, &weight.values)).sqrt();
        assert!(noise < 0.6 / f64::from(1 << ggml.bits), "{}: {noise}", ggml.name);
    }
}

#[test]
fn a_row_is_rounded_alike_in_any_block() {
    for ggml in &FUSABLE {
        let (weight, format) = (Weight::new(ggml), Format::Ggml(ggml));
        let update = bell(ROWS * COLS, 0.01, 3);
        let whole = fuse_alike(&weight.block, &adding(&update), format, &seeded());
        let (first_row, start) = (11, ggml.bytes(11 * COLS));
        let rest = block(format, ROWS - first_row, &weight.block.data.bytes()[start..]);
        let terms = adding(&update[first_row * COLS..]);
        let rest = fuse_alike(&rest, &terms, format, &Rounding { first_row, ..seeded() });
        assert!(rest.data.bytes() == &whole.data.bytes()[start..], "{}", ggml.name);
    }
}

#[test]
fn a_value_that_no_scale_can_hold_is_reported() {
    for ggml in &FUSABLE {
        let weight = Weight::new(ggml);
        let too_large = if ggml.name == "MXFP4" { f32::INFINITY } else { 1e12 };
        for bad in [too_large, -too_large, f32::NAN] {
            let mut update = vec![0.0; ROWS * COLS];
            update[9 * COLS + 300] = bad;
            let (block, to) = (weight.block.clone(), Format::Ggml(ggml));
            let fused = fuse(InstructionSet::best(), block, &adding(&update), to, &seeded());
            assert!(!fused.unwrap().is_finite, "{}: {bad}", ggml.name);
        }
    }
}

#[test]
fn other_types_and_widths_are_refused_by_name() {
    let (q4_k, iq2_xs) = (storage(12).unwrap(), storage(17).unwrap());
    assert_eq!(q4_k.updated(Some(4)).unwrap(), q4_k);
    assert_eq!(id(q4_k.updated(Some(8)).unwrap()), Some(8));
    for (error, name) in [
        (q4_k.updated(Some(6)).unwrap_err(), "Q4_K"),
        (q4_k.check(288).unwrap_err(), "Q4_K"),
        (iq2_xs.updated(None).unwrap_err(), "IQ2_XS"),
        (iq2_xs.check(256).unwrap_err(), "IQ2_XS"),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains(name), "{error}");
    }
    assert!(Block::read(1, 256, iq2_xs.kernel_format(), |_| Ok(())).is_err());
    assert_eq!((entry(q4_k, &[2, 288]), storage(4)), (None, None));
}
