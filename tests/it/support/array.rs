use half::{bf16, f16};
use lorafuse::{DType, Tensor};

/// A seeded stream of numbers (SplitMix64).
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.next() % end as u64) as usize
    }

    /// Uniform in -1..1.
    pub fn value(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 52) as f64 - 1.0
    }

    /// Values that f32 holds exactly, of at most this size.
    pub fn array(&mut self, shape: &[usize], size: f64) -> Nd {
        let values = (0..shape.iter().product()).map(|_| f64::from((self.value() * size) as f32));
        Nd { shape: shape.into(), values: values.collect() }
    }

    /// Orthonormal rows, by Gram and Schmidt.
    pub fn orthonormal(&mut self, rows: usize, cols: usize) -> Nd {
        let mut done: Vec<Nd> = Vec::new();
        for _ in 0..rows {
            let drawn = self.array(&[1, cols], 1.0);
            let row = done
                .iter()
                .fold(drawn, |row, other| row.plus(-row.dot(&other.t()).values[0], other));
            done.push(row.plus(1.0 / row.energy().sqrt() - 1.0, &row));
        }
        Nd::from_fn(rows, cols, |row, col| done[row].values[col])
    }

    /// The factors `U Σ` and `Vᵀ` of a matrix with these singular values.
    pub fn with_spectrum(&mut self, [rows, cols]: [usize; 2], values: &[f64]) -> (Nd, Nd) {
        let u = self.orthonormal(values.len(), rows);
        let scaled = Nd::from_fn(rows, values.len(), |row, k| u.at(k, row) * values[k]);
        (scaled, self.orthonormal(values.len(), cols))
    }
}

/// The product of the first columns of one factor and the first rows of the other.
pub fn truncated((b, a): &(Nd, Nd), rank: usize) -> Nd {
    Nd::from_fn(b.rows(), a.cols(), |row, col| (0..rank).map(|k| b.at(row, k) * a.at(k, col)).sum())
}

/// A row-major array. As a matrix, it is its first axis against all the others.
#[derive(Clone, Debug, PartialEq)]
pub struct Nd {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Nd {
    pub fn from_fn(rows: usize, cols: usize, value: impl Fn(usize, usize) -> f64) -> Self {
        Self {
            shape: vec![rows, cols],
            values: (0..rows * cols).map(|at| value(at / cols, at % cols)).collect(),
        }
    }

    pub fn of(tensor: &Tensor) -> Self {
        Self {
            shape: tensor.shape().into(),
            values: tensor.to_f32().unwrap().into_iter().map(f64::from).collect(),
        }
    }

    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    pub fn cols(&self) -> usize {
        self.values.len() / self.rows()
    }

    pub fn at(&self, row: usize, col: usize) -> f64 {
        self.values[row * self.cols() + col]
    }

    pub fn t(&self) -> Self {
        Self::from_fn(self.cols(), self.rows(), |row, col| self.at(col, row))
    }

    pub fn dot(&self, other: &Self) -> Self {
        assert_eq!(self.cols(), other.rows());
        Self::from_fn(self.rows(), other.cols(), |row, col| {
            (0..other.rows()).map(|k| self.at(row, k) * other.at(k, col)).sum()
        })
    }

    /// `self + scale * other`, in this array's shape.
    pub fn plus(&self, scale: f64, other: &Self) -> Self {
        assert_eq!((self.rows(), self.cols()), (other.rows(), other.cols()));
        Self {
            shape: self.shape.clone(),
            values: self.values.iter().zip(&other.values).map(|(a, b)| a + scale * b).collect(),
        }
    }

    /// The sum of the squares of the values.
    pub fn energy(&self) -> f64 {
        self.values.iter().map(|value| value * value).sum()
    }

    /// The norm of the difference, as a share of `expected`'s.
    pub fn distance(&self, expected: &Self) -> f64 {
        (self.plus(-1.0, expected).energy() / expected.energy()).sqrt()
    }

    pub fn reshaped(&self, shape: &[usize]) -> Self {
        assert_eq!(self.values.len(), shape.iter().product::<usize>());
        Self { shape: shape.into(), values: self.values.clone() }
    }

    pub fn tensor(&self, dtype: DType) -> Tensor {
        let encode = |&value: &f64| match dtype {
            DType::F32 => (value as f32).to_le_bytes().to_vec(),
            DType::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
            DType::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
            _ => panic!("{dtype} is not a float type"),
        };
        Tensor::from_bytes(
            dtype,
            &self.shape,
            &self.values.iter().flat_map(encode).collect::<Vec<_>>(),
        )
        .unwrap()
    }

    pub fn f32(&self) -> Tensor {
        self.tensor(DType::F32)
    }
}

/// Asserts that every element is the exact value rounded once, give or take f32's own error.
#[track_caller]
pub fn assert_rounded(got: &Tensor, want: &Nd) {
    assert_eq!(got.shape(), want.shape);
    let (fraction_bits, least_exponent) = match got.dtype() {
        DType::F16 => (10, -14),
        DType::BF16 => (7, -126),
        _ => (23, -126),
    };
    let slack = 2e-6 * want.values.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
    for (at, (got, want)) in Nd::of(got).values.iter().zip(&want.values).enumerate() {
        let half_ulp =
            2f64.powi((want.abs().log2().floor() as i32).max(least_exponent) - fraction_bits - 1);
        assert!(
            (got - want).abs() <= half_ulp + slack,
            "element {at} is {got}, and should be {want}"
        );
    }
}
