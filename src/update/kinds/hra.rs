//! HRA: `W · H₁ ⋯ Hᵣ`, where `H = I − 2uuᵀ` reflects the inputs along a trained unit vector. With
//! `apply_GS`, the vectors are made orthogonal to each other first.

use super::{Kind, Method, Reader};
use crate::common::error::{Result, ensure};
use crate::common::extremes::{greater, largest};
use crate::common::limits;
use crate::io::fields::Fields;
use crate::linalg;
use crate::update::factor::cache::Cache;
use crate::update::factor::matrix::Matrix;
use crate::update::module::expect_shape;
use crate::update::reference::{self, Blocks, Leeway, Reference, dot};
use crate::update::target::Frame;
use crate::update::term::{Product, Term};
use crate::update::{Axis, Update, Usage};

const VECTORS: &str = "hra_u";
/// With less of its length left than this, the direction of a vector is f32's rounding error.
const LEAST_LEFT: f64 = 1e-6;

pub const KIND: Kind = Kind {
    method: Method::Hra,
    peft_type: ("HRA", None),
    tensors: &[VECTORS],
    alpha_field: None,
    is_add_on: false,
    reader,
};

fn reader(fields: &mut Fields, stated: Option<Method>) -> Reader {
    let is_orthogonal = (stated == Some(Method::Hra)).then(|| {
        fields.ignore(&["init_weights"]);
        fields.flag("apply_GS")
    });
    Box::new(move |module| {
        let is_orthogonal = is_orthogonal.ok_or_else(|| module.needs("apply_GS"))?;
        let [vectors] = module.take([VECTORS])?;
        expect_shape(&vectors, vectors.shape.len() == 2, "[in, rank]")?;
        let (key, rank, limit) = (&vectors.name, vectors.shape[1], limits::REFLECTIONS);
        ensure!(rank <= limit, Limit, "{key} has {rank} reflections, past the limit of {limit}");
        module.unscaled(Hra { vectors: Matrix::of(&vectors).t(), is_orthogonal }, Frame::Flat)
    })
}

#[derive(Clone, Debug)]
struct Hra {
    /// `[rank, in]`
    vectors: Matrix,
    is_orthogonal: bool,
}

impl Hra {
    /// The unit vectors as rows, and the least share of its length that any of them kept.
    fn units(&self, usage: Usage) -> Result<(linalg::Matrix, f64)> {
        let Matrix { rows, cols, .. } = self.vectors;
        let mut units =
            linalg::Matrix { rows, cols, values: reference::read(&self.vectors, usage)? };
        for vector in units.values.chunks_mut(cols) {
            let length = dot(vector, vector).sqrt();
            ensure!(
                length > 0.0,
                NotFinite,
                "{} has a vector of zeros, which reflects along no direction; use an earlier checkpoint of the adapter",
                self.vectors.key()
            );
            vector.iter_mut().for_each(|value| *value /= length);
        }
        if !self.is_orthogonal {
            return Ok((units, 1.0));
        }
        let (q, r) = units.transposed()?.qr()?;
        let left = (0..r.rows).map(|at| r.at(at, at).abs()).fold(1.0, f64::min);
        ensure!(
            rows <= cols && left > LEAST_LEFT,
            Unsupported,
            "apply_GS is set and the vectors of {} depend on each other, as they do before training, so rounding decides the result; use a trained checkpoint of the adapter",
            self.vectors.key()
        );
        Ok((q.transposed()?, left))
    }
}

impl Update for Hra {
    fn name(&self) -> &'static str {
        "HRA"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [None, Some(self.vectors.cols)]
    }

    fn rank(&self) -> Option<usize> {
        Some(self.vectors.rows)
    }

    fn tensor(&self) -> &Matrix {
        &self.vectors
    }

    /// Training starts from pairs of equal vectors, whose reflections undo each other.
    fn is_untrained(&self) -> Option<bool> {
        let vectors = self.vectors.read(&Cache::default()).ok()?;
        let mut pairs = vectors.values.chunks(2 * vectors.cols).map(|it| it.split_at(vectors.cols));
        Some(!self.is_orthogonal && pairs.all(|(one, other)| one == other))
    }

    fn can_be_cut(&self) -> bool {
        false
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        // Reflection `k` adds `−2 (W y) uᵀ`, where `y` is its `u` after the reflections before it.
        let units = self.units(usage)?.0;
        let overlaps = linalg::Matrix::product(units.view(), units.t())?;
        let mut turned = units.clone();
        for k in 1..units.rows {
            let (earlier, rest) = turned.values.split_at_mut(k * units.cols);
            for (other, overlap) in earlier.chunks(units.cols).zip(overlaps.row(k)) {
                rest.iter_mut().zip(other).for_each(|(own, other)| *own -= 2.0 * overlap * other);
            }
        }
        turned.values.iter_mut().for_each(|value| *value *= -2.0);
        let (turned, units) = (turned.transposed()?.to_f32()?, units.to_f32()?);
        Ok(Term::Derived(Box::new(move |weight| {
            Product::computed([weight.times(Axis::In, &turned)?, units], weight.usage)
        })))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        Ok(self.reference_with_leeway(usage, weight)?.0)
    }

    fn reference_with_leeway<'a>(
        &'a self,
        usage: Usage<'a>,
        weight: Blocks,
    ) -> Result<(Reference<'a>, Leeway)> {
        let ((units, left), mut most) = (self.units(usage)?, 0.0);
        let steepest = largest(&units.values);
        let mut weight = weight.inspect(|block| {
            most = block.iter().fold(most, |most, (_, values)| greater(most, largest(values)));
        });
        let reference = reference::by_output(usage, &mut weight, move |_, old| {
            let mut new = old.to_vec();
            for unit in units.values.chunks(units.cols) {
                let along = dot(&new, unit);
                new.iter_mut().zip(unit).for_each(|(value, unit)| *value -= 2.0 * along * unit);
            }
            new
        })?;
        weight.try_for_each(|block| block.map(drop))?;
        // Reflections nearly undo each other, and each is rounded at its own size.
        let size = 2.0 * most * steepest;
        let absolute = 4.0 * f64::from(f32::EPSILON) * size / left;
        Ok((reference, Leeway { terms: vec![size; usage.rows], absolute }))
    }

    /// A tool may round the product of the reflections, and its product with the weight.
    fn weight_roundings(&self) -> u8 {
        2
    }
}
