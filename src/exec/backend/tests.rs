//! Every instruction set that this machine has, against MLX's stock operations and against f64.

use half::{bf16, f16};

use super::*;

const REALS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// Asymmetric values in -1..1 that every float type holds exactly.
fn values(count: usize, seed: usize) -> Vec<f32> {
    let value = |at: usize| {
        (xxhash_rust::xxh3::xxh3_64_with_seed(&at.to_le_bytes(), seed as u64) % 255) as f32 / 128.0
            - 0.9921875
    };
    (0..count).map(value).collect()
}

fn dense(values: &[f32], rows: usize, dtype: DType) -> Block {
    let cols = values.len() / rows;
    let data =
        Array::from_f32(values, &[rows, cols]).unwrap().astype(dtype).unwrap().eval().unwrap();
    Block { rows, cols, format: Format::Dense(dtype), data }
}

fn decode(fused: &Fused, dtype: DType, count: usize) -> Vec<f32> {
    Tensor::from_bytes(dtype, &[count], fused.data.bytes()).unwrap().to_f32().unwrap()
}

fn kernels() -> impl Iterator<Item = Backend> {
    InstructionSet::available().iter().map(|set| Backend::Kernel(*set))
}

fn backends() -> impl Iterator<Item = Backend> {
    let devices = [Device::Cpu, Device::Gpu].into_iter().filter(|device| device.is_available());
    kernels().chain(devices.map(Backend::Stock))
}

struct Case {
    rows: usize,
    cols: usize,
    rank: usize,
    weight: Vec<f32>,
    left: Vec<f32>,
    right: Vec<f32>,
    row_gain: Option<Vec<f32>>,
    col_gain: Option<Vec<f32>>,
    extra: Option<Vec<f32>>,
}

impl Case {
    /// The bits of `parts` say which of the optional terms there are.
    fn new(rows: usize, cols: usize, rank: usize, parts: usize) -> Self {
        // Dividing by 3 gives the factors a full f32 mantissa.
        let fine =
            |count, seed| values(count, seed).iter().map(|value| value / 3.0).collect::<Vec<_>>();
        Self {
            rows,
            cols,
            rank,
            weight: values(rows * cols, 1),
            left: fine(rows * rank, 2),
            right: fine(rank * cols, 3),
            row_gain: (parts & 1 > 0).then(|| fine(rows, 4)),
            col_gain: (parts & 2 > 0).then(|| fine(cols, 5)),
            extra: (parts & 4 > 0).then(|| fine(rows * cols, 6)),
        }
    }

    fn terms(&self, backend: Backend) -> Terms {
        let tensor =
            |values: &Vec<f32>, rows, cols| Tensor::from_f32(values, &[rows, cols]).unwrap();
        let right = || {
            backend
                .right_factor(&self.right.chunks(self.cols).collect::<Vec<_>>(), self.cols)
                .unwrap()
        };
        Terms {
            product: (self.rank > 0).then(|| (tensor(&self.left, self.rows, self.rank), right())),
            row_gain: self.row_gain.as_ref().map(|gains| tensor(gains, self.rows, 1)),
            col_gain: self.col_gain.as_ref().map(|gains| tensor(gains, 1, self.cols)),
            extra: self.extra.as_ref().map(|extra| tensor(extra, self.rows, self.cols)),
            magnitudes: None,
        }
    }

    fn exact(&self) -> Vec<f64> {
        let value = |at: usize| {
            let (row, col) = (at / self.cols, at % self.cols);
            let entry = |values: &Option<Vec<f32>>, at: usize| {
                values.as_ref().map(|values| f64::from(values[at]))
            };
            let gain = entry(&self.row_gain, row)
                .into_iter()
                .chain(entry(&self.col_gain, col))
                .reduce(|a, b| a + b);
            let product = (0..self.rank).map(|k| {
                f64::from(self.left[row * self.rank + k])
                    * f64::from(self.right[k * self.cols + col])
            });
            f64::from(self.weight[at]) * gain.unwrap_or(1.0)
                + product.sum::<f64>()
                + entry(&self.extra, at).unwrap_or(0.0)
        };
        (0..self.weight.len()).map(value).collect()
    }

    fn fuse(&self, backend: Backend, from: DType, to: DType) -> Fused {
        let block = dense(&self.weight, self.rows, from);
        backend.fuse(block, &self.terms(backend), Format::Dense(to), &Rounding::default()).unwrap()
    }
}

/// Shapes around every tile, vector, panel and strip size, with each mixture of terms in turn.
fn cases() -> impl Iterator<Item = Case> {
    let shapes = [1, 2, 5, 6, 7, 12, 13, 25]
        .into_iter()
        .flat_map(|rows| [1, 3, 8, 15, 17, 64, 65, 191].map(|cols| (rows, cols)));
    shapes.enumerate().flat_map(|(at, (rows, cols))| {
        [
            Case::new(rows, cols, [1, 2, 16, 67, 5][at % 5], 0),
            Case::new(rows, cols, at % 3, 1 + at % 7),
        ]
    })
}

#[track_caller]
fn assert_close(got: f64, want: f64, scale: f64) {
    assert!((got - want).abs() <= 1e-4 * scale + 1e-9, "{got} should be {want}");
}

#[test]
fn every_backend_rounds_the_exact_result_once_and_measures_it() {
    for (at, case) in cases().enumerate() {
        let exact = case.exact();
        for (from, to) in REALS
            .map(|real| (real, real))
            .into_iter()
            .chain([(REALS[at % 3], REALS[(at + 1 + at / 3 % 2) % 3])])
        {
            let half_ulp = |value: f64| {
                value.abs()
                    * if to == DType::BF16 {
                        2f64.powi(-8)
                    } else if to == DType::F16 {
                        2f64.powi(-11)
                    } else {
                        0.0
                    }
            };
            for backend in backends() {
                let fused = case.fuse(backend, from, to);
                let mut sums = Sums::default();
                for ((got, want), weight) in
                    decode(&fused, to, exact.len()).iter().zip(&exact).zip(&case.weight)
                {
                    let (moved, change) =
                        (f64::from(*got) - f64::from(*weight), want - f64::from(*weight));
                    assert!(
                        (moved - change).abs() <= half_ulp(*want) + 1e-6,
                        "{backend:?}, case {at}, {from} to {to}: {got} should be {want}"
                    );
                    sums += Sums {
                        kept: moved * change,
                        update: change * change,
                        error: (moved - change).powi(2),
                    };
                }
                assert!(fused.is_finite);
                assert_close(fused.sums.kept, sums.kept, sums.update);
                assert_close(fused.sums.update, sums.update, sums.update);
                assert_close(fused.sums.error, sums.error, 100.0 * sums.error);
            }
        }
    }
}

#[test]
fn all_instruction_sets_give_the_same_bytes_and_norms() {
    for case in cases() {
        for real in REALS {
            let outcome = |backend: Backend| {
                let norms = [false, true].map(|by_column| {
                    backend
                        .square_sums(
                            &dense(&case.weight, case.rows, real),
                            &case.terms(backend),
                            by_column,
                        )
                        .unwrap()
                });
                (case.fuse(backend, real, real).data, norms)
            };
            let first = outcome(Backend::Kernel(InstructionSet::Baseline));
            assert!(
                kernels().all(|backend| outcome(backend) == first),
                "{} x {} in {real}",
                case.rows,
                case.cols
            );
        }
    }
}

#[test]
fn square_sums_agree_with_f64() {
    for case in cases() {
        let exact = case.exact();
        for (backend, by_column) in
            backends().flat_map(|backend| [(backend, false), (backend, true)])
        {
            let mut want = vec![0.0; if by_column { case.cols } else { case.rows }];
            for (at, value) in exact.iter().enumerate() {
                want[if by_column { at % case.cols } else { at / case.cols }] += value * value;
            }
            let got = backend
                .square_sums(
                    &dense(&case.weight, case.rows, DType::F16),
                    &case.terms(backend),
                    by_column,
                )
                .unwrap();
            assert_eq!(got.len(), want.len());
            got.iter().zip(want).for_each(|(got, want)| assert_close(*got, want, want.max(0.01)));
        }
    }
}

#[test]
fn a_lone_dora_in_one_pass_agrees_with_f64() {
    for case in cases().step_by(2).filter(|case| case.cols > 1) {
        let (exact, lengths) = (case.exact(), values(case.rows, 8));
        for backend in kernels() {
            let magnitudes = Some((Tensor::from_f32(&lengths, &[case.rows, 1]).unwrap(), -0.75));
            let (block, terms) = (
                dense(&case.weight, case.rows, DType::F32),
                Terms { magnitudes, ..case.terms(backend) },
            );
            assert!(
                backend
                    .fuse(block.clone(), &terms, Format::Dense(DType::F16), &Rounding::default())
                    .is_err()
            );
            let fused = backend
                .fuse(block, &terms, Format::Dense(DType::F32), &Rounding::default())
                .unwrap();
            for (at, got) in decode(&fused, DType::F32, exact.len()).into_iter().enumerate() {
                let (row, weight) = (at / case.cols, f64::from(case.weight[at]));
                let norm = exact[row * case.cols..][..case.cols]
                    .iter()
                    .map(|value| value * value)
                    .sum::<f64>()
                    .sqrt();
                assert_close(
                    got.into(),
                    weight - 0.75 * (f64::from(lengths[row]) * exact[at] / norm - weight),
                    0.05,
                );
            }
        }
    }
}

#[test]
fn narrowing_is_to_nearest_even_for_every_tie_and_subnormal() {
    // Each 16-bit pattern as the top of an f32, with the bits below it just under, at and over half.
    let lows = [0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001];
    let all: Vec<_> = (0..1 << 16)
        .flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low)))
        .filter(|value| value.is_finite())
        .collect();
    for backend in kernels() {
        let cast = |to| {
            backend
                .fuse(
                    dense(&all, 8, DType::F32),
                    &Terms::default(),
                    Format::Dense(to),
                    &Rounding::default(),
                )
                .unwrap()
        };
        assert!(
            cast(DType::BF16)
                .data
                .bytes()
                .iter()
                .copied()
                .eq(all.iter().flat_map(|value| bf16::from_f32(*value).to_le_bytes()))
        );
        assert!(
            cast(DType::F16)
                .data
                .bytes()
                .iter()
                .copied()
                .eq(all.iter().flat_map(|value| f16::from_f32(*value).to_le_bytes()))
        );
    }
}

#[test]
fn overflow_and_nan_are_seen_in_any_position() {
    for backend in backends() {
        for at in [0, 18, 3 * 19 - 1] {
            let mut case = Case::new(3, 19, 2, 4);
            case.extra.as_mut().unwrap()[at] = 65600.0;
            assert!(!case.fuse(backend, DType::F16, DType::F16).is_finite);
            assert!(case.fuse(backend, DType::F16, DType::BF16).is_finite);
            let mut case = Case::new(3, 19, 2, 0);
            case.weight[at] = f32::from_bits(0x7fff_ffff);
            assert!(!case.fuse(backend, DType::F32, DType::BF16).is_finite);
            assert!(!case.fuse(backend, DType::BF16, DType::BF16).is_finite);
        }
    }
}

#[test]
fn a_cast_keeps_infinities_but_makes_none() {
    for backend in kernels() {
        let cast = |value| {
            backend
                .fuse(
                    dense(&[1.0, value], 1, DType::F32),
                    &Terms::default(),
                    Format::Dense(DType::F16),
                    &Rounding::default(),
                )
                .unwrap()
        };
        assert!(cast(f32::NEG_INFINITY).is_finite);
        assert_eq!(decode(&cast(f32::NEG_INFINITY), DType::F16, 2), [1.0, f32::NEG_INFINITY]);
        assert!(!cast(-1e9).is_finite);
    }
}

#[test]
fn a_block_is_overwritten_only_if_nobody_else_holds_it() {
    let (case, backend) = (Case::new(13, 65, 4, 0), Backend::for_device(Device::Cpu));
    let fuse = |block| {
        backend
            .fuse(block, &case.terms(backend), Format::Dense(DType::F32), &Rounding::default())
            .unwrap()
            .data
    };
    let read = || {
        Block::read(13, 65, Format::Dense(DType::F32), |bytes| {
            bytes.copy_from_slice(bytemuck::cast_slice(&case.weight));
            Ok(())
        })
    };
    let block = read().unwrap();
    let address = block.data.bytes().as_ptr();
    assert_eq!(fuse(block).bytes().as_ptr(), address);
    let held = read().unwrap();
    assert_ne!(fuse(held.clone()).bytes(), held.data.bytes());
    assert_eq!(held.data.to_f32().unwrap(), case.weight);
}

#[test]
fn a_block_grows_to_the_next_row_at_which_it_may_end() {
    let blocks = |may_end: fn(usize) -> bool| Vec::from_iter(cut(8..41, 12, may_end));
    assert_eq!(blocks(|_| true), [8..20, 20..32, 32..41]);
    assert_eq!(blocks(|row| row % 8 == 0), [8..24, 24..40, 40..41]);
    assert_eq!(blocks(|row| row == 19 || row == 30), [8..30, 30..41]);
}
